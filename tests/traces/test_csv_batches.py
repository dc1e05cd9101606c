import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesim import InputError, read_trace
from moesim.routing.formats import csv_files


@pytest.fixture(autouse=True, scope="module")
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_files, "BATCH_CHARACTERS", 700)
        yield


def table(ids, layout, per_sequence=None):
    token, layer = np.indices(ids.shape[:2]).reshape(2, -1)
    flat, rows = ids.reshape(len(token), -1), pd.DataFrame({"token": token, "layer": layer + 1})
    if per_sequence:
        rows = rows.assign(sequence=[f"req-{9 - at}" for at in token // per_sequence], token=token % per_sequence)
    if layout == "wide":
        return rows.join(pd.DataFrame(flat).add_prefix("expert_"))
    rows["topk_ids"] = list(flat) if layout == "arrays" else flat.tolist()
    return rows.explode("topk_ids").rename(columns={"topk_ids": "expert"}) if layout == "long" else rows


LAYOUTS = ["wide", "lists", "arrays", "long"]


@given(
    st.sampled_from(LAYOUTS), st.sampled_from(["token", "layer", None]), st.sampled_from(",;\t|"), st.integers(0, 99)
)
def test_rows_may_come_in_any_order(tmp_path_factory, layout, order, separator, seed):
    random, path = np.random.default_rng(seed), tmp_path_factory.mktemp("csv") / "t.csv"
    ids = random.integers(1, random.choice([8, 256, 400]), (20, 3, random.integers(1, 5)))
    ids[7, 1, -1] = random.choice([-1, 1])
    rows = table(ids, layout)
    rows = rows.sort_values(order, kind="stable") if order else rows.sample(frac=1, random_state=seed)
    rows.to_csv(path, sep=separator, index=False)
    trace = read_trace(path)
    assert np.array_equal(np.sort(trace.ids), np.sort(ids))
    assert trace.layer_ids == (1, 2, 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sequences_keep_their_order_and_positions_may_restart(tmp_path, ids, layout):
    rows = table(ids[:40], layout, per_sequence=16).assign(text='a "line",\nand more')
    rows.to_csv(tmp_path / "named.csv", index=False)
    rows.drop(columns="sequence").to_csv(tmp_path / "unnamed.csv", index=False)
    named, unnamed = read_trace(tmp_path / "named.csv"), read_trace(tmp_path / "unnamed.csv")
    assert np.array_equal(named.ids, ids[:40])
    assert np.array_equal(unnamed.ids, ids[:40])
    assert named.seq_lens.tolist() == [16, 16, 8]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plain_rows_are_not_parsed_one_by_one(tmp_path, monkeypatch, ids, layout):
    table(ids[:40], layout, per_sequence=16).to_csv(tmp_path / "t.csv")
    monkeypatch.delattr(csv_files, "_any_batch")
    assert np.array_equal(read_trace(tmp_path / "t.csv").ids, ids[:40])


def test_later_batches_skip_what_is_no_row_and_name_the_line_at_fault(tmp_path, ids):
    lines = table(ids, "wide").to_csv().splitlines()
    lines[900:900] = [lines[0], "", ",,,,"]
    lines[500:500] = ["# old,0,1,5,6"]
    (path := tmp_path / "t.csv").write_text("\n".join(lines))
    assert np.array_equal(read_trace(path).ids, ids)
    path.write_text("\n".join([*lines[:1200], "0,0,1,x,3", *lines[1200:]]))
    with pytest.raises(InputError, match="line 1201: 'x' in expert_0"):
        read_trace(path)


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_a_missing_row_is_an_error(tmp_path, ids, layout):
    table(ids[:40], layout).reset_index(drop=True).drop(100).to_csv(tmp_path / "t.csv")
    with pytest.raises(InputError, match="missing or repeated"):
        read_trace(tmp_path / "t.csv")


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   "])
def test_a_matrix_may_have_a_title_and_any_separator(tmp_path, counts, separator):
    np.savetxt(tmp_path / "t.csv", counts, "%5d", separator, header="Loads of run 3\n", comments="")
    assert np.array_equal(read_trace(tmp_path / "t.csv").counts[0], counts)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (",2,3\n4,5,6", "line 1: '' in column 1"),
        ("1,2,3\n4,nan,6", "line 2: 'nan'"),
        ("1,x,3\n4,5,6", "line 1 is neither"),
    ],
)
def test_a_matrix_with_a_bad_cell_is_an_error(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_trace(tmp_path / "t.csv")
