"""`attention_kernel: eager` against transformers' own, and when it is the default."""

from dataclasses import replace

import pytest
import torch
import transformers

import moesim
from moesim.train.counts import trained_flops_per_token
from moesim.train.step import prepare

from . import transformers_layers
from .sizes import Sizes
from .totals import assert_close, counted, job_of, model_of, predicted


def eager_job(sizes, kernel="eager", **changes):
    return job_of(model_of(sizes, "dense", **changes), sizes, "transformers", "latest", attention_kernel=kernel)


def core(job):
    block = job.blocks[1]
    return replace(block, operators=tuple(op for op in block.operators if op.name == "attention"), input_bytes=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("tokens", "kv_heads", "sequences"), [(256, 2, 1), (384, 4, 1), (256, 2, 2)])
def test_it_launches_moves_and_saves_what_transformers_does(family, tokens, kv_heads, sequences):
    sizes = Sizes(tokens=tokens, hidden=64, heads=4, kv_heads=kv_heads, head_dim=16)
    model = model_of(sizes, "dense", sinks=family == "gpt_oss")
    batch = {"micro_batch": sequences, "global_batch": sequences}
    job = job_of(model, sizes, "transformers", "latest", attention_kernel="eager", **batch)
    theirs = counted(transformers_layers.eager_attention(family, sizes, sequences), "AccumulateGrad")
    assert_close(predicted(core(job)), theirs, bytes=0.03, launches=0.1, flops=0, saved=0.02, peak=0.1)


def test_a_window_spares_it_nothing_and_mfu_counts_only_the_models_scores():
    sizes = Sizes(tokens=1024)
    windowed = eager_job(sizes, window=64)
    assert predicted(core(windowed)) == predicted(core(eager_job(sizes)))
    assert trained_flops_per_token(windowed) == trained_flops_per_token(eager_job(sizes, "flash2", window=64))


@pytest.mark.parametrize(("preset", "config"), [("gpt-oss-20b", "GptOssConfig"), ("qwen3-30b-a3b", "Qwen3MoeConfig")])
@pytest.mark.parametrize("framework", ["transformers", "deepspeed"])
def test_the_default_is_the_one_that_transformers_picks(preset, config, framework):
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(getattr(transformers, config)(num_hidden_layers=2))
    assert default_kernel(preset, framework=framework) == theirs.config._attn_implementation


def default_kernel(preset, topology="h100", **plan):
    plan["global_batch"] = 8
    document = {"model": {"base": preset, "layers": 2}, "topology": topology, "gpus": 8, "plan": plan}
    return prepare(moesim.load(document)).job.plan.attention_kernel


@pytest.mark.parametrize(("topology", "kernel"), [("h100", "flash3"), ("b200", "flash4"), ("a100", "eager")])
def test_packed_documents_take_a_flash_kernel_that_has_sinks(topology, kernel):
    assert default_kernel("gpt-oss-20b", topology, framework="transformers", packed=True) == kernel


@pytest.mark.parametrize("framework", ["torchtitan", "automodel", "deepseek", "pytorch"])
def test_frameworks_with_fused_attention_alone_do_not_offer_it(framework):
    job = job_of(model_of(Sizes(), "dense"), Sizes(), framework, "latest", attention_kernel="eager")
    assert f"{framework} has no attention_kernel: eager" in job.setup.unsupported(job.plan)
