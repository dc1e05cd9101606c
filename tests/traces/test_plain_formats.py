import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from moesim import InputError, generate_trace, read_trace, write_trace
from moesim.routing.formats import cleaning


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def rows(ids):
    return [{"token": t, "layer": n + 1, "topk_ids": ids[t, n].tolist()} for n in range(7) for t in range(len(ids))]


def wide(ids):
    return pd.DataFrame(
        [{"Token": r["token"], "Layer": r["layer"], "E0": r["topk_ids"][0], "E1": r["topk_ids"][1]} for r in rows(ids)]
    )


def save_pt(path, data):
    torch = pytest.importorskip("torch")
    torch.save(torch.tensor(data) if isinstance(data, np.ndarray) else data, path)


ID_FILES = {
    "plain.npy": np.save,
    "fortran.npy": lambda path, ids: np.save(path, np.asfortranarray(ids)),
    "packed.npz": lambda path, ids: np.savez_compressed(path, topk_ids=ids.astype(np.uint8)),
    "tensor.pt": save_pt,
    "rows.jsonl": lambda path, ids: lines(path, [{"type": "meta", "top_k": 2}, *rows(ids)]),
    "tokens.jsonl": lambda path, ids: lines(path, [{"topk_ids": token} for token in ids.tolist()]),
    "rows.parquet": lambda path, ids: pd.DataFrame(rows(ids)).to_parquet(path),
    "lists.csv": lambda path, ids: pd.DataFrame(rows(ids)).to_csv(path),
    "long.csv": lambda path, ids: (
        pd.DataFrame(rows(ids)).explode("topk_ids").rename(columns={"topk_ids": "expert"}).to_csv(path)
    ),
    "excel.CSV": lambda path, ids: path.write_text(
        "Run 3\r\n\r\n" + wide(ids).to_csv(sep=";", index=False), "utf-8-sig"
    ),
}
COUNT_FILES = {
    "loads.npy": np.save,
    "eplb.pt": lambda path, counts: save_pt(path, counts.astype(np.float32)),
    "matrix.json": lambda path, counts: path.write_text(json.dumps(counts.tolist())),
    "matrix.csv": lambda path, counts: np.savetxt(path, counts, delimiter=","),
    "pandas.csv": lambda path, counts: pd.DataFrame(counts).to_csv(path),
    "wide.csv": lambda path, counts: pd.DataFrame(counts).add_prefix("expert_").rename_axis("layer").to_csv(path),
}


@pytest.mark.parametrize("name", ID_FILES)
def test_ids_are_read_with_or_without_a_model(tmp_path, name, ids, counts, model):
    ID_FILES[name](tmp_path / name, ids)
    for trace in (read_trace(tmp_path / name), read_trace(tmp_path / name, model)):
        assert np.array_equal(trace.ids, ids)
        assert np.array_equal(trace.counts.sum(0), counts)
    assert trace.layer_ids == model.moe_layer_ids


@pytest.mark.parametrize("name", COUNT_FILES)
def test_counts_are_read_with_or_without_a_model(tmp_path, name, counts, model):
    COUNT_FILES[name](tmp_path / name, counts)
    for trace in (read_trace(tmp_path / name), read_trace(tmp_path / name, model)):
        assert trace.ids is None
        assert np.array_equal(trace.counts[0], counts)


@pytest.mark.parametrize("name", ["plain.npy", "packed.npz", "tensor.pt", "rows.jsonl", "rows.parquet", "excel.CSV"])
def test_a_truncated_file_is_an_error(tmp_path, name, ids):
    ID_FILES[name](path := tmp_path / name, ids)
    path.write_bytes(path.read_bytes()[:-101])
    with pytest.raises(InputError, match=name):
        read_trace(path)


@pytest.mark.parametrize("name", ["own", "t.npz", "t.npy", "t.csv", "t.parquet", "t.json"])
def test_convert_keeps_the_routing(tmp_path, cli, name, ids, counts):
    ids[5, 2, 1] = -1
    for source, array in (("ids.npy", ids), ("counts.npy", counts)):
        np.save(tmp_path / source, array)
        assert (
            cli("trace", "convert", tmp_path / source, "-o", tmp_path / name, "--overwrite", "--json").json["layers"]
            == 7
        )
        before, after = read_trace(tmp_path / source), read_trace(tmp_path / name)
        assert np.array_equal(before.counts.sum(0), after.counts.sum(0))
        assert name == "t.json" or np.array_equal(before.ids, after.ids)
    assert cli("trace", "convert", tmp_path / source, "-o", tmp_path / source).code == 2


def test_version_1_stays_readable_and_a_later_one_is_an_error(tmp_path):
    trace = read_trace(Path(__file__).parents[1] / "fixtures/trace-v1.npz")
    assert trace.ids.tolist() == [[[0, 1], [2, 3]], [[1, 2], [3, 0]], [[4, 1], [0, 2]]]
    assert (trace.experts, trace.layer_ids, trace.seq_lens.tolist()) == (8, (1, 2), [2, 1])
    np.savez(tmp_path / "new.npz", moesim_trace_version=2, topk_ids=trace.ids)
    with pytest.raises(InputError, match="version 2"):
        read_trace(tmp_path / "new.npz")


@pytest.mark.parametrize("name", ["a.pkl", "a.pt", "bare.pt", "a.npy", "a.npz"])
def test_a_pickle_is_never_run(tmp_path, name):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    savers = {"a.pt": save_pt, "a.npy": np.save, "a.npz": np.savez}
    savers.get(name, lambda path, x: path.write_bytes(pickle.dumps(x)))(tmp_path / name, Marker())
    with pytest.raises(InputError, match="pickle"):
        read_trace(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_an_archive_that_unpacks_hugely_is_an_error(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("topk_ids.npy", b"")
        archive.filelist[0].file_size = 2**30
    with pytest.raises(InputError, match="unpacks to 1,024 MiB"):
        read_trace(tmp_path / "a.npz")


def test_a_long_trace_is_sampled_but_counted_and_converted_whole(tmp_path, monkeypatch, ids, counts):
    np.save(tmp_path / "long.npy", np.pad(ids, ((0, 0), (1, 0), (0, 0))))
    with monkeypatch.context() as patch:
        patch.setattr(cleaning, "RUN_TOKENS", 16)
        patch.setattr(cleaning, "KEPT_IDS", 4 * 16 * 8 * 2)
        trace = read_trace(tmp_path / "long.npy")
    assert np.array_equal(trace.ids, ids.reshape(16, 16, 7, 2)[[0, 5, 10, 15]].reshape(64, 7, 2))
    assert np.array_equal(trace.counts.sum(0), counts)
    write_trace(trace, tmp_path / "own")
    assert np.array_equal(read_trace(tmp_path / "own").ids, ids)


def test_padding_saved_as_255_is_left_out(tmp_path, ids, model):
    np.save(tmp_path / "t.npy", np.concatenate([ids, np.full_like(ids[:9], -1)]).astype(np.uint8))
    assert np.array_equal(read_trace(tmp_path / "t.npy", model).ids, ids)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npy", ".npz", ".json"])
@pytest.mark.parametrize("per_token", [False, True])
def test_layers_that_were_not_recorded_stay_an_error_after_converting(tmp_path, suffix, per_token):
    whole = generate_trace("olmoe-1b-7b", "zipf", 64, 64)
    values = (whole.ids if per_token else whole.counts).copy()
    values[:, 8:] = 0
    np.savez(tmp_path / "half.npz", **{"topk_ids" if per_token else "logical_count": values})
    half = read_trace(tmp_path / "half.npz")
    write_trace(half, converted := tmp_path / f"converted{suffix}")
    with pytest.raises(InputError, match=r"routing\.adapt"):
        read_trace(converted, "olmoe-1b-7b")
    assert np.array_equal(read_trace(converted).counts.sum(0), half.counts.sum(0))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_keeps_a_number_of_experts_that_its_ids_do_not_reach(tmp_path, suffix):
    np.save(tmp_path / "low.npy", generate_trace("olmoe-1b-7b", "zipf", 64, 64).ids)
    write_trace(read_trace(tmp_path / "low.npy", experts=128), tmp_path / f"stated{suffix}")
    assert read_trace(tmp_path / f"stated{suffix}").experts == 128
