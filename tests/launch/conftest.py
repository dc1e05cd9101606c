import random

import pytest

import moesim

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


@pytest.fixture
def exports():
    """Seeded random scenarios that a framework accepts, each with its export."""

    def draw(framework, models, count, routings=("balanced",)):
        rng = random.Random(0)
        for turn in range(count):
            model = models[turn % len(models)]
            for _ in range(20_000):
                plan = {field: rng.choice(values) for field, values in CHOICES.items()}
                plan |= {"global_batch": 256, "seq_len": 1024, "framework": framework}
                document = {"model": model, "topology": "h100", "gpus": 32, "plan": plan}
                try:
                    scenario = moesim.load(document | {"routing": rng.choice(routings)})
                    launch = moesim.export_launch(scenario)
                except moesim.InputError:
                    continue
                yield scenario, launch
                break
            else:
                raise AssertionError(f"{framework} accepts no plan of {model}")

    return draw
