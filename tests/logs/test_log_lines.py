import gzip
import random
import tracemalloc
from contextlib import suppress

import pytest

from moesim import InputError
from moesim.base.files import shipped
from moesim.interop.logs import is_training_log, lines, read_log

from . import log_texts as texts

NOISE = "node7:123:456 [0] NCCL INFO Channel 00/0 : 1[1] -> 2[2] via P2P/CUMEM\n"


def each_line(change):
    return lambda text: "".join(change(at, line) for at, line in enumerate(text.splitlines(keepends=True)))


VARIANTS = {
    "torchrun": each_line(lambda at, line: f"[default0]:{line}"),
    "srun": each_line(lambda at, line: f"  0: {line}  1: {line}"),
    "pdsh": each_line(lambda at, line: f"node-01: {line}node-02: {NOISE}"),
    "mpirun": each_line(lambda at, line: f"[1,0]<stdout>:{line}"),
    "ray": each_line(lambda at, line: f"\x1b[36m(Worker pid=12, ip=192.0.2.1)\x1b[0m {line}"),
    "kubectl": each_line(lambda at, line: f"2025-09-03T10:00:{at % 60:02}.{at:09}Z {line}"),
    "noise": each_line(lambda at, line: line + NOISE),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "growing gzip": lambda text: gzip.compress(text.encode())[:-8],
    "twice": lambda text: text + text,
}


def told(run):
    run.document["plan"].pop("release", None)
    return run.document, run.missing, run.step_times_s, run.measured()


@pytest.mark.parametrize("text", texts.EVERY)
def test_launchers_change_nothing(read, log_file, text, monkeypatch):
    expected = told(read(text()))
    for name, variant in VARIANTS.items():
        assert is_training_log(log_file(variant(text()))), name
        assert told(read(variant(text()))) == expected, name
    monkeypatch.setattr(lines, "BLOCK_BYTES", 400)
    assert told(read(text())) == expected


@pytest.mark.parametrize("text", texts.EVERY)
def test_a_log_cut_anywhere_tells_nothing_false(log_file, text):
    whole, chance = read_log(log_file(text())), random.Random(0)
    for end in chance.sample(range(len(text())), 25):
        if is_training_log(path := log_file(text()[:end])):
            run = read_log(path)
            assert run.step_times_s == whole.step_times_s[: len(run.step_times_s)]
            assert run.peak_reserved_gib in (None, whole.peak_reserved_gib)
            assert run.document.get("gpus") in (None, whole.document.get("gpus"))


@pytest.mark.parametrize("text", texts.EVERY)
def test_garbled_logs_raise_only_input_errors(read, text):
    chance = random.Random(1)
    for _ in range(15):
        words = text().split(" ")
        for at in chance.sample(range(len(words)), 8):
            words[at] = chance.choice(["0", "-1", "None", "[1, [", "1e99", "x", "True"]) + "\n" * ("\n" in words[at])
        with suppress(InputError):
            read(" ".join(words)).scenario({"topology": "h100"})


def test_the_last_start_with_steady_steps_counts(read):
    second = texts.arguments(micro_batch_size=2) + texts.iterations([9e4, 4e4, 3e3, 3e3], range(501, 505))
    run = read(texts.megatron() + second + texts.arguments(micro_batch_size=4) + texts.iteration(505, 9e4))
    assert (run.document["plan"]["micro_batch"], run.step_time_s, run.peak_reserved_gib) == (2, 3.0, None)
    assert "started 3 times; all figures are of start 2" in run.notes[0]


def test_a_start_keeps_nothing_of_the_one_before(read):
    run = read(texts.torchtitan("Applied full activation checkpointing to the model") + texts.torchtitan())
    assert "recompute" not in run.document["plan"]


def test_a_return_to_a_checkpoint_is_a_new_start(read):
    run = read(texts.megatron() + texts.iterations([2e4, 7e3, 6e3, 6e3], range(5, 9)))
    assert (run.step_time_s, run.document["gpus"]) == (6.0, 64)


def test_nodes_logs_may_be_joined_in_any_order(read):
    run = read(texts.iterations() + texts.arguments())
    assert (run.step_time_s, run.document["gpus"]) == (5.0, 64)


@pytest.mark.parametrize(
    ("numbers", "times_ms", "warmup"),
    [
        ([1], [9e3], 1),
        ([1, 2], [9e3, 5e3], 2),
        ([1, 2, 3, 4], [9e3, 1010, 1e3, 1e3], 1),
        ([10, 20, 30], [2e3, 1100, 1e3], 1),
        ([1, 10, 20, 30], [9e3, 1400, 1e3, 1e3], 2),
        (range(1, 9), [9e3, 5e3, 4e3, 1e3, 1e3, 1e3, 1e3, 1e3], 3),
    ],
)
def test_warm_up(read, numbers, times_ms, warmup):
    run = read(texts.iterations(times_ms, numbers))
    assert run.warmup_steps == warmup
    assert run.step_time_s == (pytest.approx(1, abs=0.06) if len(times_ms) > warmup else None)


def test_only_the_last_batch_of_a_ramp_counts(read):
    ramp = [texts.iteration(number, 1e3, 64) for number in range(1, 20)]
    run = read(texts.arguments() + "".join(ramp) + texts.iteration(20, 2e3, 128))
    assert (run.step_time_s, run.document["plan"]["global_batch"]) == (2.0, 128)


def test_other_files_are_not_logs(log_file, tmp_path):
    assert not any(map(is_training_log, [*shipped("examples").glob("*.sh"), *shipped("examples").glob("*.yaml")]))
    assert not any(map(is_training_log, [shipped("examples") / "nccl-alltoall.log", tmp_path, tmp_path / "absent"]))
    script = log_file('grep "elapsed time per iteration (ms):" out\ntorchrun -m torchtitan.train --module llama3\n')
    assert not is_training_log(script)
    with pytest.raises(InputError, match="no configuration or steps"):
        read_log(script)


def test_a_long_log_is_streamed(log_file):
    path = log_file(texts.arguments() + NOISE * 300_000 + "x" * 2**22 + "\n" + texts.iterations())
    read_log(log_file(texts.megatron(), "short.log"))  # loads the presets
    tracemalloc.start()
    run = read_log(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.step_time_s == 5.0
    assert peak_bytes < path.stat().st_size / 4
