"""Checks of the layer that every rank of a group runs. As a script under torchrun, it runs them on gloo or NCCL."""

import dataclasses
import sys
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import silu

import moesim
from moesim.measure.exchange import Peers
from moesim.measure.layer import MoeLayer, Weights
from moesim.measure.ranks import choose_device, joined
from moesim.measure.router import RouterOptions
from moesim.measure.transformer import Trainer, Transformer
from moesim.model.architecture import Model
from moesim.routing.capacity import drop_overflow
from moesim.routing.placement import Placement
from moesim.routing.policies.select import top_k_experts
from moesim.routing.trace import Trace

TOKENS = 12
MODEL = Model(layers=1, vocab=32, heads=2, hidden=16, experts=8, top_k=3, expert_width=8, shared_experts=1)
REPLICATED = Placement(np.array([[5, 0, 7, 0, 3, 1, 0, 2, 6, 4, 5, 1]]))


def random_ids(ranks, experts, seed=0):
    scores = np.random.default_rng(seed).random((ranks, TOKENS, len(experts)))
    return np.array(experts)[scores.argsort()[..., : MODEL.top_k]]


def naive(whole, tokens, ids, capacity):
    """Token by token and expert by expert, with nothing of the layer but its weights."""

    def mlp(token, up, down):
        switch, value = (up @ token).chunk(2)
        return down @ (silu(switch) * value)

    model, logits = whole.model, tokens @ whole.router.weight.t()
    if ids is None:
        ids = top_k_experts(logits.detach().numpy(), model.top_k, model.score, None, model.groups, model.top_groups)
    kept = drop_overflow(ids, model.experts, capacity or len(tokens))
    outputs = []
    for token, own_logits, selected, admitted in zip(tokens, logits, ids, kept, strict=True):
        scores = own_logits.softmax(0) if model.score == "softmax" else own_logits.sigmoid()
        output = mlp(token, whole.shared.up, whole.shared.down)
        for expert in admitted[admitted >= 0].tolist():
            gate = scores[expert] / sum(scores[each] for each in selected[selected >= 0].tolist())
            output = output + gate * mlp(token, whole.up[expert], whole.down[expert])
        outputs.append(output)
    return torch.stack(outputs)


def check_against_naive(peers, device, model=MODEL, ids=None, placement="contiguous", capacity=None, micro_batches=1):
    rank = peers.group.rank() if peers else 0
    dtype, tolerance = (torch.bfloat16, 0.04) if device.type == "cuda" else (torch.float32, 1e-5)
    factor = capacity and (capacity - 0.5) * model.experts / (TOKENS * model.top_k)
    layer = MoeLayer(model, Weights(device, dtype), RouterOptions(capacity_factor=factor), peers, placement)
    whole = MoeLayer(model, Weights(device, dtype)).to("cpu", torch.float32)
    shape, random = (2, micro_batches, TOKENS, model.hidden), torch.Generator().manual_seed(rank)
    inputs, gradients = torch.randn(shape, generator=random).to(dtype).float()
    inputs, ids = inputs.clone().requires_grad_(), None if ids is None else ids[rank]
    expected = torch.stack([naive(whole, tokens, ids, capacity) for tokens in inputs])
    expected.backward(gradients)

    own = inputs.detach().to(device, dtype).requires_grad_()
    replays = [None if ids is None else layer.replay(ids)] * micro_batches
    outputs = torch.stack([output.values for output in layer.overlapped(list(own), replays)])
    outputs.backward(gradients.to(device, dtype))

    def assert_close(found, wanted):
        scale = float(wanted.detach().abs().max()) + 1e-6
        torch.testing.assert_close(found.float().cpu(), wanted, rtol=0, atol=tolerance * scale)

    assert_close(outputs, expected)
    assert_close(own.grad, inputs.grad)
    for name, weight in layer.named_parameters():
        total, wanted = weight.grad.float(), whole.get_parameter(name).grad
        wanted = torch.zeros_like(whole.get_parameter(name)) if wanted is None else wanted
        if name in ("up", "down"):
            held = torch.tensor(layer.local_experts, device=device)
            total = total.new_zeros(wanted.shape).index_add_(0, held, total)
        if peers:
            dist.all_reduce(total, group=peers.group)
            dist.all_reduce(wanted)
        assert_close(total, wanted)


def check_outputs_and_gradients(peers, device):
    ranks = peers.group.size() if peers else 1
    with_gaps = random_ids(ranks, range(-1, 8))
    with_gaps[-1, 1:] = -1
    nothing_from_rank_0 = random_ids(ranks, range(8))
    nothing_from_rank_0[0] = -1 if ranks > 1 else nothing_from_rank_0[0]
    for changes in (
        {},
        {"model": MODEL.replace(score="sigmoid", groups=4, top_groups=2)},
        {"model": MODEL.replace(experts=4)},
        {"capacity": 3},
        {"micro_batches": 2, "placement": "round-robin"},
        {"ids": random_ids(ranks, range(8)), "placement": REPLICATED, "micro_batches": 2},
        {"ids": random_ids(ranks, range(3))},  # leaves experts, and whole ranks, without a token
        {"ids": with_gaps, "capacity": 2},
        {"ids": nothing_from_rank_0},
    ):
        check_against_naive(peers, device, **changes)


def check_bytes_sent(peers, device):
    """What reaches `all_to_all_single`, against the simulator's matrix for the same trace and placement."""
    rank, ranks = peers.group.rank(), peers.group.size()
    ids = random_ids(ranks, range(-1, 8), seed=2)
    counts = np.bincount(ids[ids >= 0], minlength=8).astype(float)[None, None]
    trace = Trace("made up", counts, (0,), MODEL.top_k, ids.reshape(-1, 1, MODEL.top_k))
    plan = {"global_batch": ranks, "seq_len": TOKENS, "ep": ranks, "framework": "pytorch"}
    for placement, factor in (("contiguous", None), ("round-robin", 0.8), (REPLICATED, None)):
        routing = {"trace": trace, "capacity_factor": factor}
        scenario = moesim.load({"model": MODEL, "topology": "h100", "gpus": ranks, "plan": plan, "routing": routing})
        scenario = dataclasses.replace(scenario, placement=placement)
        matrix = moesim.layer(scenario).traffic_bytes
        layer = MoeLayer(MODEL, Weights(device), RouterOptions(capacity_factor=factor), peers, placement)
        tokens = torch.randn(TOKENS, MODEL.hidden, dtype=torch.bfloat16, device=device, requires_grad=True)
        with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            layer(tokens, layer.replay(ids[rank])).values.sum().backward()
        payloads = [call.args for call in spy.call_args_list if call.args[1].dtype == torch.bfloat16]
        sent = [[rows * outbox.shape[1] * outbox.itemsize for rows in splits] for _, outbox, _, splits, _ in payloads]
        assert sent == [matrix[rank].tolist(), matrix[:, rank].tolist()] * 2
        assert [outbox.nbytes for _, outbox, *_ in payloads] == list(map(sum, sent))
        assert spy.call_count == 4 + 3  # besides them: the counts, the gates, and the gates' gradients


def check_overlap(peers, device):
    """Both micro-batches' transfers are under way before either is waited for, in forward and in backward."""
    events, real = [], dist.all_to_all_single

    class Logged:
        def __init__(self, work):
            self.work = work
            events.append("start")

        def wait(self):
            events.append("wait")
            return self.work.wait()

    def logged(inbox, outbox, *rest, **options):
        work = real(inbox, outbox, *rest, **options)
        return Logged(work) if outbox.dtype == torch.bfloat16 else work

    layer = MoeLayer(MODEL, Weights(device), peers=peers)
    inputs = [torch.randn(TOKENS, 16, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(2)]
    with patch.object(dist, "all_to_all_single", logged):
        sum(output.values.sum() for output in layer.overlapped(inputs)).backward()
    assert events == ["start", "start", "wait", "start", "wait", "start", "wait", "wait"] * 2


def check_training(peers):
    """A step over the ranks equals one process stepping through their batches."""
    rank, ranks = peers.group.rank(), peers.group.size()
    text = torch.randint(MODEL.vocab, (ranks, 2, 9), generator=torch.Generator().manual_seed(3))
    options = RouterOptions(expert_loss=0.1, bias_rate=0.01)
    spread, alone = (Transformer(MODEL, Weights(dtype=torch.float32), options, each) for each in (peers, None))
    trainers = Trainer(spread, 0.01), Trainer(alone, 0.01)
    for _ in range(3):
        loss, wanted = trainers[0].step([text[rank]])[0], trainers[1].step(list(text))[rank]
        torch.testing.assert_close(loss.language, wanted.language, rtol=1e-4, atol=0)
    torch.testing.assert_close(spread.moe_layers[0].router.bias, alone.moe_layers[0].router.bias)


def check_everything(kind):
    with joined(choose_device(kind), timeout_s=300) as ranks:
        peers = Peers(ranks.group(ranks.size))
        for check in (check_outputs_and_gradients, check_bytes_sent, check_overlap):
            check(peers, ranks.device)
        if kind == "cpu":
            check_training(peers)


if __name__ == "__main__":
    check_everything(sys.argv[1])
