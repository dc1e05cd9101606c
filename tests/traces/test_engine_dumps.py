import base64
import io
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from moesim import InputError, read_trace

# Four replicas, and a different order in every layer.
SLOTS = np.array([np.roll(np.arange(20) % 16, layer) for layer in range(8)])


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_sglang_stat_loses_its_dense_rows_and_unused_steps(tmp_path, counts, model):
    torch = pytest.importorskip("torch")
    buffer = torch.zeros(50, 8, 16, dtype=torch.int32)
    buffer[:2, 1:] = torch.tensor(counts)
    dump = {"rank": 0, "logical_count": buffer, "average_utilization_rate_over_window": None}
    torch.save(dump, tmp_path / "expert_distribution_recorder_1700000000.5.pt")
    assert np.array_equal(read_trace(tmp_path, model).counts, [counts, counts])


@pytest.mark.parametrize("per_token", [False, True])
def test_sglang_ranks_are_joined_and_slots_translated(tmp_path, per_token, ids, counts):
    torch = pytest.importorskip("torch")
    physical = np.full((8, 256, 8), -1)
    for layer in range(1, 8):
        physical[layer, :, :2] = (ids[:, layer - 1, :, None] == SLOTS[layer]).argmax(-1)
    for rank, part in enumerate(np.split(physical, 2, axis=1)):
        record = {
            "forward_pass_id": 1,
            "global_physical_count": torch.tensor((part[..., None] == np.arange(20)).sum((1, 2))),
        }
        if per_token:
            padded = np.pad(part, ((0, 0), (0, 3), (0, 0)), constant_values=-1)
            record |= {"topk_ids_of_layer": torch.tensor(padded).int(), "input_ids": [5] * 131, "misc_objects": []}
        path = tmp_path / f"expert_distribution_recorder_170000000{rank}.25_{rank}.pt"
        torch.save({"records": [record], "last_physical_to_logical_map": torch.tensor(SLOTS)}, path)
    trace = read_trace(path)
    assert np.array_equal(trace.counts.sum(0), counts)
    assert np.array_equal(trace.ids, ids if per_token else None)


def test_responses_lose_their_dense_layers(tmp_path, ids, model):
    def saved(part):
        np.save(file := io.BytesIO(), part.astype(np.uint8))
        return base64.b64encode(file.getvalue()).decode()

    parts = np.split(np.pad(ids, ((0, 0), (1, 0), (0, 0))), [100])
    lines(tmp_path / "v.jsonl", [{"choices": [{"routed_experts": each}]} for each in (*map(saved, parts), None)])
    lines(
        tmp_path / "s.jsonl", [{"meta_info": {"routed_experts": base64.b64encode(p.tobytes()).decode()}} for p in parts]
    )
    for trace in (read_trace(tmp_path / "v.jsonl"), read_trace(tmp_path / "s.jsonl", model)):
        assert np.array_equal(trace.ids, ids)
        assert trace.seq_lens.tolist() == [100, 156]
    with pytest.raises(InputError, match="--model"):
        read_trace(tmp_path / "s.jsonl")


def test_tensorrt_slots_need_their_placement(tmp_path, counts, model):
    (tmp_path / "meta_info.json").write_text('{"num_experts": 20, "num_experts_per_token": 2}')
    loads = {f"100_{n}": (counts[n - 1] * 2 // np.bincount(SLOTS[n]))[SLOTS[n]].astype(np.int32) for n in range(1, 8)}
    for rank in range(2):
        save_file(loads, tmp_path / f"rank{rank}.safetensors")
    placement = {"num_slots": 20, "initial_global_assignments": dict(enumerate(SLOTS.tolist()))}
    (tmp_path / "map.json").write_text(json.dumps(placement))
    with pytest.raises(InputError, match=r"20 experts against 16.*--slot-map"):
        read_trace(tmp_path, model)
    assert np.array_equal(read_trace(tmp_path, model, slot_map=tmp_path / "map.json").counts[0], 4 * counts)


def megatron_trace(folder, ids, pp, vpp, recompute=False):
    """Two ranks a stage, four micro-batches of 32 tokens each, in the interleaved schedule's forward order."""
    size, batches = 8 // (pp * vpp), ids.reshape(4, 2, 32, 7, 2)
    for rank in range(2 * pp):
        records = [
            {"step": 0, "stage": "pre_dispatch", "block": "decoder", "layer": local, "num_tokens": 32, "topk": 2}
            | {"top_indices": batches[batch, rank % 2, :, layer - 1].tolist()}
            for group in range(0, 4, pp)
            for chunk in range(vpp)
            for batch in range(group, min(group + pp, 4))
            for local in range(size)
            if (layer := (chunk * pp + rank // 2) * size + local)
        ]
        lines(folder / f"router_trace_rank{rank}.jsonl", records * (1 + recompute))


@pytest.mark.parametrize(
    ("pp", "vpp", "recompute"), [(1, 1, False), (2, 1, True), (4, 1, False), (8, 1, False), (2, 2, True)]
)
def test_megatron_layers_are_recovered(tmp_path, ids, model, pp, vpp, recompute):
    megatron_trace(tmp_path, ids, pp, vpp, recompute)
    options = {}
    if vpp > 1:
        with pytest.raises(InputError, match="--layout"):
            read_trace(tmp_path, model)
        options = {"pp": 2, "layout": "Ett|tt|tt|ttL"}
    assert np.array_equal(read_trace(tmp_path / "router_trace_rank1.jsonl", model, **options).ids, ids)


@pytest.mark.parametrize("stages", [[[], range(1, 8)], [[], range(1, 5), range(5, 8)], [[], range(1, 8), []]])
def test_megatron_stages_without_moe_layers_leave_empty_files(tmp_path, counts, model, stages):
    for rank, layers in enumerate(stages):
        records = [{"iter": 1, "layer": at, "tpe": [counts[layer - 1].tolist()]} for at, layer in enumerate(layers)]
        lines(tmp_path / f"rank{rank}.jsonl", records)
    for trace in (read_trace(tmp_path / "rank0.jsonl", model), read_trace(tmp_path, pp=len(stages))):
        assert np.array_equal(trace.counts[0], counts)


def test_an_empty_file_of_a_rank_that_routes_is_an_error(tmp_path, ids, model):
    megatron_trace(tmp_path, ids, pp=4, vpp=1)
    for rank in (2, 3):
        (tmp_path / f"router_trace_rank{rank}.jsonl").write_text("")
        with pytest.raises(InputError, match="none on rank 2"):
            read_trace(tmp_path, model)
    np.save(tmp_path / "t_rank0.npy", ids)
    (tmp_path / "t_rank1.npy").touch()
    with pytest.raises(InputError, match=r"t_rank1\.npy is empty"):
        read_trace(tmp_path / "t_rank0.npy")


def test_megatron_tokens_per_expert_are_gathered_from_the_ranks(tmp_path, counts, model):
    for rank in range(8):  # EP4 in each of two data-parallel groups, of which the second saw twice as much
        local = counts[:, rank % 4 * 4 :][:, :4] * (1 + rank // 4)
        records = [
            {"iter": 9, "block": "decoder", "layer": n + 1, "tpe": [row]} for n, row in enumerate(local.tolist())
        ]
        lines(tmp_path / f"rank{rank}.jsonl", [*records, {"iter": 9, "block": "mtp", "layer": 1, "tpe": [[1] * 4]}])
    assert np.array_equal(read_trace(tmp_path, model).counts[0], 3 * counts)
    (tmp_path / "rank7.jsonl").unlink()
    with pytest.raises(InputError, match="every rank's file"):
        read_trace(tmp_path, model)
