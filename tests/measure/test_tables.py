"""The predictions for the tables that only `measure` writes."""

from pathlib import Path

import pytest

import moesim
from moesim.base.files import shipped

FIXTURE = Path(__file__).parents[1] / "fixtures" / "measured-v1"
LAYER = "hidden,expert_width,experts,top_k,tokens,tokens_per_expert"


@pytest.fixture
def predict(tmp_path):
    def run(header, *rows):
        (path := tmp_path / "table.csv").write_text("\n".join([header, *rows]))
        return [row.get("reason") or row["predicted"] for row in moesim.validate(path, "h100").rows]

    return run


def matrix(rows):
    return " / ".join(" ".join(map(str, row)) for row in rows)


@pytest.mark.parametrize("gpus", [4, 32])
def test_an_even_matrix_costs_what_the_collective_does(predict, gpus):
    [skewed] = predict("gpus,sent_kib", f"{gpus},{matrix([[8192] * gpus] * gpus)}")
    [even] = predict("gpus,op,bytes_per_rank", f"{gpus},alltoall,{8192 * 1024 * gpus}")
    assert skewed == pytest.approx(even)


def test_the_busiest_link_sets_the_time(predict):
    hot, everywhere = [[2**20, *[2**18] * 7]] * 8, [[2**20] * 8] * 8
    rows = [f"8,{matrix(each)}" for each in (hot, zip(*hot, strict=True), everywhere)]
    into, out_of, even = predict("gpus,sent_kib", *rows)
    assert into == pytest.approx(even) and out_of == pytest.approx(even)


def test_a_large_layer_on_one_rank_costs_its_kernels(predict):
    row = f"7168,2048,8,4,16384,{matrix([[8192] * 8])}"
    assert predict(f"ep,{LAYER}", f"1,{row}")[0] == pytest.approx(predict(LAYER, row)[0], rel=0.01)


def test_skew_slows_the_parallel_layer_and_overlap_hides_part_of_its_all_to_all(predict):
    even, skewed = (f"7168,2048,16,4,4096,{matrix([counts])}" for counts in ([1024] * 16, [4024, *[824] * 15]))
    one, slow, two = predict(f"ep,micro_batches,{LAYER}", f"16,1,{even}", f"16,1,{skewed}", f"16,2,{even}")
    assert slow["fwd_us"] > 2 * one["fwd_us"]
    assert 1.1 < two["fwd_bwd_us"] / one["fwd_bwd_us"] < 1.9
    assert two["saved_bytes"] == 2 * one["saved_bytes"]


def test_held_sms_slow_products_but_not_memory_bound_kernels(predict):
    rows = [f"{op},{held}" for op in ("gemm_4096x4096x4096", "swiglu_4096x4096") for held in (0, "NCCL", 40)]
    times = [each["time_us"] for each in predict("op,sms_held", *rows)]
    assert times[0] < times[1] < times[2] and times[3] == times[5]


def test_launch_times_calibrate_the_measuring_stack_alone(tmp_path):
    (table := tmp_path / "launch.csv").write_text("gpu,operator,time_us\nh100,linear,36\nh100,sync,30\n")
    calibration = moesim.calibrate(table)
    assert calibration.changes.keys() == {"pytorch.launch_us", "pytorch.sync_us"}
    assert calibration.after[0].mean_error < 0.05


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("gpus,sent_kib", "2,1 2 / 3", "2 groups of 2"),
        ("op,sms_held", "gemm_4x4,8", "gemm_MxNxK"),
        ("op,sms_held", "gemm_4x4x4,132", "leaves none"),
        (f"ep,{LAYER}", "2,64,64,4,1,8,2 2 2", "3 counts for 4 experts"),
        (f"ep,{LAYER}", "3,64,64,4,1,8,2 2 2 2", "ep = 3"),
    ],
)
def test_a_bad_row_says_why(predict, header, row, cause):
    assert cause in predict(header, row)[0]


def test_a_folder_of_version_1_is_still_predicted():
    validation = moesim.validate(FIXTURE)
    assert not validation.unpredicted
    assert {row["table"] for row in validation.rows} == {path.stem for path in FIXTURE.glob("*.csv")}


def test_skewed_all_to_alls_over_rate_limited_links_are_predicted_from_even_ones():
    folder = shipped("validation") / "rate-limited" / "duplex"
    fitted = moesim.calibrate(folder / "collectives.csv").topology
    [score] = moesim.validate(folder / "skewed_alltoall.csv", fitted).scores
    assert score.rows >= 12 and score.mean_error < 0.15
