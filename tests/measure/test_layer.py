import csv
from inspect import unwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import moesim
from moesim.base.errors import InputError
from moesim.base.files import shipped
from moesim.measure import fused, operators
from moesim.measure.layer import Mlp, MoeLayer, Weights
from moesim.measure.transformer import Trainer, Transformer
from moesim.model.architecture import Model
from moesim.train.step import prepare

SCRIPT = Path(__file__).with_name("layer_checks.py")
FP32 = Weights(dtype=torch.float32)


def on(kind, gpus=1):
    skip = kind == "cuda" and torch.cuda.device_count() < gpus
    return pytest.mark.skipif(skip, reason=f"needs {gpus} GPU(s)")


DEVICES = [pytest.param(kind, marks=on(kind)) for kind in ("cpu", "cuda")]


@pytest.mark.parametrize("kind", DEVICES)
def test_without_peers_it_equals_the_naive_layer(checks, kind):
    checks.check_outputs_and_gradients(None, torch.device(kind))


@pytest.mark.parametrize("kind", DEVICES)
def test_a_group_of_one(checks, kind):
    checks.check_everything(kind)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [pytest.param(kind, ranks, marks=on(kind, ranks)) for kind in ("cpu", "cuda") for ranks in (2, 4)],
)
def test_outputs_gradients_and_bytes_over_several_processes(run_ranks, kind, ranks):
    run_ranks(ranks, SCRIPT, kind)


def test_fused_kernels_trace_whole_and_once_for_any_number_of_rows(checks, monkeypatch):
    graphs, compile_ = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda kernel, **options: compile_(kernel, backend=counting, **options))
    monkeypatch.setattr(fused, "_compiled", fused.cache(fused._compiled.__wrapped__))
    trainer, counts = Trainer(Transformer(checks.MODEL, FP32)), []
    with fused.fusing(True):
        for length in (11, 14, 23):
            trainer.step([torch.randint(32, (2, length))])
            counts.append(len(graphs))
    assert 10 <= counts[0] == counts[-1]


def test_alone_it_never_reads_the_device_so_a_graph_can_capture_it(checks):
    """Fake tensors hold no values, and raise on anything that needs one."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer = MoeLayer(checks.MODEL.replace(groups=4, top_groups=2), placement=checks.REPLICATED)
        tokens = torch.empty(64, 16, dtype=torch.bfloat16, requires_grad=True)
        gradients = torch.autograd.grad(layer(tokens).values.sum(), [tokens, *layer.parameters()])
    assert gradients[0].shape == tokens.shape


def test_grouped_gemms_keep_to_the_gpu_kernels_alignment_rules(checks):
    """CUTLASS needs 16-byte groups only where they are cut along the contiguous axis; the CPU kernel never asks."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._grouped_mm.default:
                seen.append(args)
            return function(*args, **(kwargs or {}))

    layer, tokens = MoeLayer(checks.MODEL), torch.randn(13, 16, dtype=torch.bfloat16, requires_grad=True)
    with Watch():
        layer(tokens).values.sum().backward()
    assert len(seen) == 6
    for left, right, ends in seen:
        cut_strides = [left.stride(0)] if right.ndim == 3 else [left.stride(1), right.stride(0)]
        assert all(stride * left.itemsize % 16 == 0 for stride in cut_strides)
        assert (ends.dtype, left.data_ptr() % 16, right.data_ptr() % 16) == (torch.int32, 0, 0)


def test_it_saves_what_the_measured_h100_layer_saves():
    with (shipped("validation") / "moe_layer.csv").open() as file:
        rows = {row["shape_of"]: row for row in csv.DictReader(file)}.values()
    for row in rows:
        sizes = {name: int(row[name]) for name in ("hidden", "expert_width", "experts", "top_k")}
        with FakeTensorMode():
            layer = MoeLayer(Model(layers=1, vocab=1, heads=1, **sizes))
            tokens = torch.empty(int(row["tokens"]), sizes["hidden"], dtype=torch.bfloat16, requires_grad=True)
            with operators.saved_storages(layer) as saved:
                layer(tokens)
        assert sum(saved.values()) == pytest.approx(int(row["saved_bytes"]), rel=0.01)


def test_the_transformer_has_the_simulators_parameters_and_activations(monkeypatch):
    # Like the GPU's fused norm, this saves only its input. The CPU's saves FP32 copies.
    monkeypatch.setattr("moesim.measure.transformer._norm", torch.mul)
    sizes = {"hidden": 2048, "heads": 16, "kv_heads": 4, "experts": 8, "top_k": 4, "expert_width": 1408}
    model = Model(layers=2, vocab=32768, **sizes)
    with FakeTensorMode():
        transformer = Transformer(model, Weights())
        with operators.saved_storages(transformer) as saved:
            transformer(torch.zeros(2, 4097, dtype=torch.int64))
    plan = {"global_batch": 2, "micro_batch": 2, "framework": "pytorch"}
    scenario = moesim.load({"model": model, "topology": "h100", "gpus": 1, "plan": plan, "routing": "balanced"})
    predicted = prepare(scenario).memory[0].parts_bytes
    assert predicted["weights"] == sum(weight.nbytes for weight in transformer.parameters())
    assert sum(saved.values()) == pytest.approx(predicted["activations"], rel=0.02)


def test_upcycled_experts_start_as_the_dense_mlp(checks):
    model, tokens, dense = checks.MODEL.replace(shared_experts=0), torch.randn(9, 16), Mlp(16, 8, FP32.part(7))
    torch.testing.assert_close(MoeLayer(model, FP32, upcycled=dense)(tokens).values, dense(tokens))
    assert len(MoeLayer(model, FP32, upcycled=True).up.unique(dim=0)) == 1
    assert len(MoeLayer(model, FP32).up.unique(dim=0)) == model.experts


def test_written_out_gradients_equal_autograds():
    logits, labels = torch.randn(7, 11, requires_grad=True), torch.randint(11, (7,))
    found, wanted = (
        operators.cross_entropy(logits * 1, labels),
        torch.nn.CrossEntropyLoss(reduction="none")(logits, labels),
    )
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), logits) for each in (found, wanted)))

    qkv, angles = torch.randn(5, 8, 4, requires_grad=True), torch.randn(5, 1, 2)
    both = [rotate(qkv, angles.cos(), angles.sin(), 2) for rotate in (operators.rotary, unwrap(fused.split_and_rotate))]
    outer = [torch.randn_like(each) for each in both[0]]
    torch.testing.assert_close(*(torch.autograd.grad(each, qkv, outer) for each in both))


def test_the_trainer_steps_as_pytorchs_adam_does(checks):
    ours, theirs = (Transformer(checks.MODEL, FP32) for _ in range(2))
    trainer, adam = Trainer(ours, 0.01), torch.optim.Adam(theirs.parameters(), 0.01, fused.ADAM_BETAS)
    for text in torch.randint(32, (4, 2, 9), generator=torch.Generator().manual_seed(0)):
        wanted = theirs(text).language
        adam.zero_grad()
        wanted.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adam.step()
        torch.testing.assert_close(trainer.step([text])[0].language, wanted.detach(), rtol=1e-3, atol=0)


def test_unsupported_settings_are_errors(checks):
    layer = MoeLayer(checks.MODEL, FP32)
    for attempt, cause in (
        (lambda: MoeLayer(checks.MODEL.replace(expert_width=12)), "multiples of 8"),
        (lambda: MoeLayer(checks.MODEL.replace(gated=False)), "SwiGLU"),
        (lambda: MoeLayer(checks.MODEL, upcycled=Mlp(16, 16, FP32)), "expert_width"),
        (lambda: Transformer(checks.MODEL.replace(qk_norm=True), FP32), "qk_norm"),
        (lambda: layer.replay(np.zeros((4, 2), int)), r"\[tokens, 3\]"),
        (lambda: layer(torch.zeros(5, 16), layer.replay(np.zeros((4, 3), int))), "4 tokens"),
    ):
        with pytest.raises(InputError, match=cause):
            attempt()


@pytest.mark.parametrize(
    "change",
    [
        {"pattern": "ssm+moe, attention+moe", "parts": {"ssm": {"kind": "mamba2", "heads": 2}}},
        {"pattern": "attention+mlp+moe"},
        {"latent_width": 32},
        {"zero_experts": 4},
        {"residual_streams": 2},
        {"output_gate": True},
    ],
)
def test_a_mechanism_that_is_not_built_is_an_error(change):
    sizes = {"layers": 2, "hidden": 64, "vocab": 64, "heads": 2, "dense_width": 64, "experts": 4, "top_k": 2}
    model = moesim.load_model(sizes | {"expert_width": 64} | change)
    for build in (Transformer, MoeLayer) if change.keys() & {"latent_width", "zero_experts"} else (Transformer,):
        with pytest.raises(InputError, match=next(iter(change))):
            build(model, FP32)
