import random

import pytest

import moesim
from moesim.base.schema import parse
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.support import unsupported

CHOICES = {
    "tp": [1, 1, 2], "cp": [1, 1, 2], "pp": [1, 2, 4], "ep": [1, 4, 8], "etp": [1, 1, 2], "vp": [None, None, 2],
    "schedule": [None] * 5 + ["zb1p", "zbv", "dualpipev", "gpipe"], "zero": [None] * 5 + [0, 2, 3],
    "fsdp": [None] * 6 + [8], "precision": ["bf16", "bf16", "fp8", "fp8-blockwise"], "cp_comm": ["ring", "a2a"],
    "dispatcher": ["alltoall", "allgather", "deepep", "hybridep"], "a2a_overlap": [False, False, True],
    "shared_expert_overlap": [False, False, True], "dp_overlap": [True, True, False], "tp_overlap": [None, True],
    "recompute": ["none", "full", "selective", "layernorm+moe_act", "core_attn+moe"], "micro_batch": [1, 2],
    "cuda_graphs": ["none"] * 4 + ["on", "attn+moe_router", "full_iteration"],
    "grad_precision": ["fp32", "bf16"], "optimizer_precision": ["fp32", "bf16"],
}  # fmt: skip
SWITCH_CHOICES = {
    "attention_kernel": ["cudnn", "flash2", "flash3", "flash4", "flex", "eager"],
    "loss_kernel": ["plain", "fused", "chunked"],
    "expert_kernel": ["grouped", "loop"], "permute_fusion": [False, True], "master_weights": [False, True],
    "unfused": ["none", "router", "router+activation+rope+mla_rope", "upcast+rope", "router+mla_rope"],
    "fp8_param_gather": [False, True], "cpu_binding": [False, True],
    "layout": ["auto", "even", "count-embedding-and-loss"],
}  # fmt: skip
FINE_TUNING = {
    "optimizer": ["adam", "muon"], "optimizer_precision": ["fp32", "bf16", "int8"], "packed": [True],
    "offload": ["optimizer", "activations", "parameters", "optimizer+activations"], "offload_share": [0.25, 1],
    "activation_offload_share": [0.1, 0.5, 1], "mean_document_len": [300], "lora_rank": [4, 16],
    "lora_targets": ["attention", "all-linear", "with-experts"], "base_weights": ["bf16", "fp32"],
}  # fmt: skip
DEGREES = ("tp", "pp", "ep")


@pytest.fixture
def exports():
    """Seeded random scenarios that a framework accepts, each with its export."""

    def draw(framework, models, count, routings=("balanced",), fine_tuning=()):
        """Each plan takes the next of the fields in `fine_tuning`, and some other fields of that kind."""
        rng, h100 = random.Random(0), moesim.load_topology("h100")
        for turn in range(count):
            model = moesim.load_model(models[turn % len(models)])
            for _ in range(200_000):
                plan = {field: rng.choice(CHOICES[field]) for field in (*DEGREES, *rng.sample(list(CHOICES), 7))}
                plan |= {field: rng.choice(SWITCH_CHOICES[field]) for field in rng.sample(list(SWITCH_CHOICES), 4)}
                if fine_tuning:
                    fields = (fine_tuning[turn % len(fine_tuning)], *rng.sample(list(FINE_TUNING), 3))
                    plan |= {field: rng.choice(FINE_TUNING[field]) for field in fields}
                plan |= {"global_batch": 256, "seq_len": 1024, "framework": framework}
                document = {"model": model, "topology": "h100", "gpus": 32, "plan": plan}
                try:
                    complete = complete_plan(parse(moesim.Plan, plan), model, h100, 32)
                    if unsupported(complete, model, h100, 32, drops_tokens=framework == "megatron"):
                        continue
                    scenario = moesim.load(document | {"routing": rng.choice(routings)})
                    launch = moesim.export_launch(scenario, allow_oom=True)
                except moesim.InputError:
                    continue
                yield scenario, launch
                break
            else:
                raise AssertionError(f"{framework} accepts no plan of {model}")

    return draw
