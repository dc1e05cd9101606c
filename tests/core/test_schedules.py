"""Schedules on the event engine, with equal stages, free links and F = W = B/2."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from moesim.sim.events import Activity, Deadlock, Send, Simulation, Step, Worker
from moesim.sim.links import Flow
from moesim.train.program import compile_program, peak_held
from moesim.train.schedules import SCHEDULES

F, B, W = 1, 2, 1


def run(schedule, pp, vp, count, overlap=False, pair=F + B):
    """The idle time of the idlest rank, and the most activations that a rank holds."""
    program = compile_program(schedule, pp, vp, count, overlap)
    lengths = {"F": F, "B": B - W, "W": W, "BW": B, "F&B": pair}
    free = Send(Flow("link", 0))
    activities = [Activity([lengths[kind.name]], sends=(free,) * len(kind.sends)) for kind in program.kinds]
    starts, ends, _ = Simulation().run([Worker(rank.steps, activities) for rank in program.ranks])
    idle = max(max(map(max, ends)) - sum(own_ends) + sum(own) for own, own_ends in zip(starts, ends, strict=True))
    return idle, max(peak_held(rank, [np.ones((1, 1))] * 2 * vp, np.ones(1), np.zeros(1))[0] for rank in program.ranks)


@pytest.mark.parametrize("stages", [2, 4, 8, 16])
def test_bubbles_and_activations_match_the_published_formulas(stages):
    count = 4 * stages
    assert run("gpipe", stages, 1, count) == ((stages - 1) * (F + B), count)
    assert run("1f1b", stages, 1, count) == ((stages - 1) * (F + B), stages)
    assert run("zb1p", stages, 1, count) == ((stages - 1) * (F + B - 2 * W), stages)
    dualpipe = ((stages / 2 - 1) * (F + B + B - 3 * W), stages + 1)
    assert run("dualpipe", stages, 2, count, overlap=True) == dualpipe
    assert run("dualpipev", stages // 2, 2, count, overlap=True) == dualpipe


@pytest.mark.parametrize(("pp", "vp"), [(2, 2), (4, 3), (8, 4)])
def test_interleaving_keeps_the_bubble_of_one_chunk(pp, vp):
    assert run("interleaved", pp, vp, 4 * pp) == ((pp - 1) * (F + B), pp * vp + pp - 1)


@pytest.mark.parametrize("pp", [2, 4, 8])
def test_zbv_idles_only_while_the_first_forward_arrives(pp):
    assert run("zbv", pp, 2, 4 * pp) == ((pp - 1) * F, 2 * pp)


@pytest.mark.parametrize(("pp", "count"), [(2, 4), (4, 8), (4, 12), (3, 9)])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("interleaved", "ScheduleInterleaved1F1B"), ("zbv", "ScheduleZBVZeroBubble"), ("dualpipev", "ScheduleDualPipeV")],
)
def test_orders_match_pytorch(ours, theirs, pp, count):
    from torch.distributed.pipelining import schedules

    reference = object.__new__(getattr(schedules, theirs))
    vars(reference).update(
        pp_group_size=pp, n_local_stages=2, num_stages=2 * pp, _n_microbatches=count, microbatches_per_round=pp
    )
    for rank in range(pp):
        expected = []
        for action in filter(None, reference._calculate_single_rank_operations(rank)):
            expected += [
                (a.computation_type.value, a.stage_index, a.microbatch_index) for a in action.sub_actions or [action]
            ]
        found = []
        for action in SCHEDULES[ours].write(rank, pp, 2, count, ours == "dualpipev").actions:
            found += [("F", *action.forward)] if action.forward else []
            if chunk := action.backward or action.weight:
                found.append(({"B": "I", "W": "W"}.get(action.kind, "B"), *chunk))
        assert found == expected


@given(st.sampled_from(list(SCHEDULES)), st.integers(1, 7), st.integers(2, 4), st.integers(1, 24), st.booleans())
def test_no_legal_schedule_deadlocks_or_skips_work(schedule, pp, vp, count, overlap):
    vp = vp if schedule == "interleaved" else 2 if schedule in ("zbv", "dualpipe", "dualpipev") else 1
    pp += pp % 2 if schedule == "dualpipe" else 0
    count = {
        "interleaved": -(-count // pp) * pp,
        "dualpipe": 2 * (pp + count - 1),
        "dualpipev": 2 * pp + count - 1,
    }.get(schedule, count)
    assume(schedule != "interleaved" or pp > 1)
    run(schedule, pp, vp, count, overlap)
    actions = [action for rank in compile_program(schedule, pp, vp, count, overlap).ranks for action in rank.actions]
    stages = pp if schedule == "dualpipe" else pp * vp
    for phase in range(3):
        done = Counter(action[phase] for action in actions if action[phase])
        assert done == Counter((stage, batch) for stage in range(stages) for batch in range(count))


@pytest.mark.parametrize(("pp", "count"), [(8, 4), (8, 20), (4, 1), (4, 7), (4, 15)])
@pytest.mark.parametrize("overlap", [False, True])
def test_interleaving_in_pytorchs_uneven_rounds_finishes(pp, count, overlap):
    assert run("interleaved", pp, 3, count, overlap)[0] >= (pp - 1) * (F + B)


def test_the_engine_reports_a_deadlock():
    activities = [Activity([1], sends=(Send(Flow("link", 1)),))]
    with pytest.raises(Deadlock):
        Simulation().run([Worker([Step(0, 0, (0,), (1,))], activities), Worker([Step(0, 0, (1,), (0,))], activities)])
