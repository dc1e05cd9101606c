from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesim import InputError
from moesim.accuracy.nccl_log import OPS, parse_nccl_log, read_nccl_log

TABLES = Path(__file__).parents[1] / "fixtures/tables"


def figure(value, width):
    """As many decimals as the column has room for, and then an exponent."""
    return next((text for places in (2, 1, 0) if len(text := f"{value:.{places}f}") <= width), f"{value:.1e}")


def test_rates_over_1000_gb_per_s_are_read():
    log = read_nccl_log(TABLES / "nccl-over-1000.log")
    assert (len(log.rows), log.rows[-1], log.topology) == (6, ("all_gather", 2, 2, 2**30, 909.78), "b200")


def test_host_times_are_never_taken_for_the_collective_s(cli, tmp_path):
    code, _, err = cli("calibrate", TABLES / "nccl-cputime.log", "-o", tmp_path / "mine.yaml")
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert "cputime" in err
    with pytest.raises(InputError, match=r"6\.1 us is not the 59\.25 GB/s"):
        parse_nccl_log((TABLES / "nccl-cputime.log").read_text().replace("cputime", "time"))


@given(st.sampled_from(OPS), st.sampled_from([2, 8, 64]), st.integers(10, 34), st.floats(-1, 4.2), st.booleans())
def test_a_row_is_read_at_any_rate_with_or_without_a_root_column(op, gpus, size_power, rate_power, has_root):
    size, algbw = 2**size_power, 10**rate_power
    time_us = max(size / algbw / 1e3, 1)
    algbw = size / time_us / 1e3
    busbw = algbw * {"sendrecv": 1, "all_reduce": 2 - 2 / gpus}.get(op, 1 - 1 / gpus)
    count = size // 4 // (1 if op in ("sendrecv", "all_reduce") else gpus)
    timing = f"{figure(time_us, 7)} {figure(algbw, 6)} {figure(busbw, 6)} 0"
    lines = [
        f"# size count type redop {'root' if has_root else ''} time algbw busbw #wrong time algbw busbw #wrong",
        f"{size} {count} float {'sum' if 'reduce' in op else 'none'} {-1 if has_root else ''} {timing} {timing}",
        "# Avg bus bandwidth : 1",
    ]
    assert parse_nccl_log("\n".join(lines), op, gpus, 2).rows == ((op, gpus, 2, size, float(figure(time_us, 7))),)
