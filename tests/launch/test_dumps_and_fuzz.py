from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moesim import InputError
from moesim.accuracy.nccl_log import parse_nccl_log
from moesim.base.files import shipped
from moesim.hardware.slurm import parse_slurm
from moesim.interop.discover import draft_topology, parse_matrix
from moesim.interop.launch.importing import parse_launch
from moesim.model.layout import format_layout, parse_layout

LOG, SCRIPT = ((shipped("examples") / name).read_text() for name in ("nccl-alltoall.log", "megatron-launch.sh"))
MATRIX = "\tGPU0\tGPU1\tNIC0\tNIC1\tCPU Affinity\nGPU0\t X \tNV18\tPIX\tSYS\t0-7\nGPU1\tNV18\t X \tNODE\tSYS\t0-7\n"
SLURM = "SwitchName=top Switches=s[0-1]\nSwitchName=s0 Nodes=r[1-2]n[01-03,07]\nswitchname=s1 nodes=a[1-7],b\n"
PIECES = [*"\n \"'\\$(){}[]|;&*#=,-09`<\0", "$((", "${", "fi", "if ", "case ", "99999999999", "nan", "--"]


def test_log_rows_and_questions():
    log = parse_nccl_log(LOG)
    assert (len(log.rows), log.rows[0], log.topology) == (13, ("alltoall", 16, 8, 2**20, 73.1), "h100")
    assert len(parse_nccl_log(LOG + LOG).rows) == 26
    unnamed = LOG.replace("alltoall_perf", "")
    assert parse_nccl_log(unnamed, op="all-to-all").rows == log.rows
    for text, op, message in (
        (unnamed, None, "--op"),
        (unnamed, "all_reduce", "not those"),
        (LOG[:-400], None, "trunc"),
    ):
        with pytest.raises(InputError, match=message):
            parse_nccl_log(text, op)


def test_dumps_draft_a_topology(tmp_path):
    (path := tmp_path / "dumps.txt").write_text(MATRIX + SLURM)
    topology = draft_topology([path], "H200").topology
    assert (topology.gpus_per_node, topology.nics_per_node, topology.nodes_per_leaf) == (2, 1, 8)
    with pytest.raises(InputError, match="--topology"):
        draft_topology([path])


def test_a_dump_names_its_gpu_or_is_asked_for_one(tmp_path):
    (path := tmp_path / "dumps.txt").write_text(matrix := MATRIX.replace("NV18", "NV12"))
    assert draft_topology([path]).document["base"] == "a100"
    path.write_text(f"GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-0)\n{matrix}")
    assert draft_topology([path]).topology.memory_gib < 40
    path.write_text(f"GPU 0: NVIDIA H100 NVL (UUID: GPU-0)\n{matrix}")
    with pytest.raises(InputError, match="no preset has the NVIDIA H100 NVL"):
        draft_topology([path])


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_nccl_log, LOG),
        (parse_launch, SCRIPT),
        (parse_matrix, MATRIX),
        (parse_slurm, SLURM),
        (parse_layout, "Et*3|(tt|)*2,L"),
    ],
    ids=["log", "script", "matrix", "slurm", "layout"],
)
@settings(max_examples=150)
@given(st.data())
def test_damaged_text_is_read_or_refused(parse, text, data):
    for _ in range(data.draw(st.integers(1, 3))):
        at, cut = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([0, 1, 5, 80, 9999]))
        text = text[:at] + data.draw(st.sampled_from(PIECES) | st.text(max_size=3)) + text[at + cut :]
    with suppress(InputError):
        assert parse(text) != ()


@given(st.lists(st.text("EtmL", max_size=6), min_size=1, max_size=12))
def test_layouts_read_back(stages):
    assert parse_layout(format_layout(tuple(stages))) == tuple(stages)
