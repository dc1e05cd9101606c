"""The harness against closed forms."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .cuda_kernels import as_on_cuda
from .harness import count
from .sizes import activations, initialized

ROWS, WIDTH = 64, 32
X = activations(ROWS, WIDTH)
X_BYTES = 2 * ROWS * WIDTH


def test_swiglu_moves_five_tensors_forward_and_nine_backward():
    counted = count(lambda gate, up: functional.silu(gate) * up, X, X)
    assert (counted.launches("forward"), counted.moved_bytes("forward")) == (2, 5 * X_BYTES)
    assert (counted.launches("backward"), counted.moved_bytes("backward")) == (3, 9 * X_BYTES)
    assert counted.saved_bytes() == 3 * X_BYTES


def test_views_are_free_and_a_broadcast_is_read_once():
    row = activations(1, WIDTH).expand(ROWS, WIDTH)
    counted = count(lambda x: x.t().unsqueeze(0)[0].t() + row, X)
    assert [kernel.name for kernel in counted.select("forward")] == ["add"]
    assert counted.moved_bytes("forward") == 2 * X_BYTES + 2 * WIDTH
    assert counted.saved_bytes() == 0


def test_a_view_keeps_its_whole_storage_once():
    assert count(lambda x: x[:1].sin() + x[1:2].sin(), X).saved_bytes() == X_BYTES


def test_gemms_are_kept_apart_and_parameters_are_left_out():
    linear = initialized(torch.nn.Linear(WIDTH, 8 * WIDTH, bias=False))
    counted = count(linear, X)
    assert counted.launches() == counted.launches(kind="gemm", site="Linear") == 3
    assert counted.flops("backward") == 2 * counted.flops("forward") == 4 * ROWS * WIDTH * 8 * WIDTH
    assert counted.saved_bytes() == X_BYTES
    assert counted.peak_bytes == 2 * (1 + 8) * X_BYTES


def test_indexing_touches_only_the_rows_named():
    rows = torch.arange(ROWS // 4)
    counted = count(lambda x: x[rows], X)
    assert counted.moved_bytes("forward") == 2 * X_BYTES // 4 + rows.nbytes
    assert counted.moved_bytes("backward") == X_BYTES + 3 * X_BYTES // 4 + rows.nbytes


def test_recomputation_is_its_own_phase():
    mlp = initialized(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.SiLU(), torch.nn.SiLU()))
    plain = count(mlp, X)
    mlp.zero_grad()
    rerun = count(lambda x: checkpoint(mlp, x, use_reentrant=False, preserve_rng_state=False), X)
    assert (plain.saved_bytes(), rerun.saved_bytes()) == (3 * X_BYTES, X_BYTES)
    # PyTorch stops once it has what backward needs.
    assert [kernel.name for kernel in rerun.select("recompute")] == ["addmm", "silu"]
    assert rerun.select("backward") == plain.select("backward")


def test_norm_and_attention_are_fused_as_on_cuda():
    norm, heads = initialized(torch.nn.RMSNorm(WIDTH)), X.view(1, 1, ROWS, WIDTH)
    with as_on_cuda():
        normed, attended = count(norm, X), count(functional.scaled_dot_product_attention, heads, heads, heads)
    assert (normed.launches("forward"), normed.launches("backward")) == (1, 2)
    assert normed.moved_bytes() == pytest.approx(7 * X_BYTES, rel=0.05)
    assert attended.launches() == attended.launches(kind="attention") == 2
    assert attended.saved_bytes() == 3 * X_BYTES + 4 * ROWS
