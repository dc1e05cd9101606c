"""No command loses a file."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.main import get_command

import moesim
from moesim.base.errors import InputError
from moesim.base.files import atomic_output, reserve_output, running_command, shipped
from moesim.cli import app

PLAN = "{global_batch: 16, seq_len: 512, ep: 8, tp: 1, pp: 1, cp: 1, etp: 1, micro_batch: 1, zero: 1, recompute: none}"
# A command up to its output, the output's name, the slow function behind it, and a file that it reads.
COMMANDS = {
    "simulate": ("simulate run.yaml --timeline", "out.json", "simulate", "cluster.yaml"),
    "search": ("search run.yaml --top 1 -o", "out.yaml", "search_plans", "cluster.yaml"),
    "sweep": ("sweep run.yaml --vary plan.ep=4,8 -o", "out.csv", "search.sweeps._run_point", "cluster.yaml"),
    "place": ("place run.yaml -o", "out.yaml", "place", "cluster.yaml"),
    "export": ("export run.yaml -o", "out.sh", "interop.export.export_launch", "cluster.yaml"),
    "import": ("import launch.sh -o", "out.yaml", "import_launch", "launch.sh"),
    "validate": ("validate tables --topology cluster.yaml --report", "out.html", "validate", "tables/runs.csv"),
    "calibrate": ("calibrate tables --topology cluster.yaml -o", "out.yaml", "calibrate", "tables/runs.csv"),
    "generate": ("trace generate olmoe-1b-7b --tokens 64 --seq-len 64 -o", "out.npz", "generate_trace", None),
    "convert": ("trace convert trace.npz -o", "out.parquet", "read_trace", "trace.npz"),
}
each_command = pytest.mark.parametrize("name", COMMANDS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cluster.yaml").write_text("base: h100\n")
    Path("run.yaml").write_text(
        f"model: {{base: olmoe-1b-7b, layers: 2}}\ntopology: cluster.yaml\ngpus: 8\nplan: {PLAN}"
    )
    Path("launch.sh").write_bytes((shipped("examples") / "megatron-launch.sh").read_bytes())
    Path("trace.npz").write_bytes((Path(__file__).parents[1] / "fixtures/trace-v1.npz").read_bytes())
    Path("tables").mkdir()
    columns = "model,gpus,global_batch,seq_len,ep,routing,step_time_s"
    Path("tables/runs.csv").write_text(f"{columns}\nolmoe-1b-7b,8,16,512,8,balanced,0.5\n")


@each_command
def test_a_bad_destination_is_an_error_before_any_work(cli, monkeypatch, name):
    command, output, work, _ = COMMANDS[name]
    monkeypatch.setattr(f"moesim.{work}", lambda *args, **options: pytest.fail("the work began"))
    Path(output).write_text("mine")
    existing = cli(*command.split(), output)
    Path(output).chmod(0o444)
    read_only = cli(*command.split(), output, "--overwrite")
    nowhere = cli(*command.split(), f"missing/{output}")
    assert (existing.code, read_only.code, nowhere.code, Path(output).read_text()) == (2, 2, 2, "mine")
    assert "--overwrite" in existing.err
    assert "read-only" in read_only.err
    assert "no folder" in nowhere.err


@each_command
def test_overwrite_goes_through_a_symlink_and_keeps_the_mode(cli, name):
    command, output, _, _ = COMMANDS[name]
    (target := Path("tables/.kept")).write_text("mine")
    target.chmod(0o750)
    Path(output).symlink_to(target)
    before = set(Path().rglob("*"))
    done = cli(*command.split(), output, "--overwrite")
    assert done.code == 0, done.err
    assert (Path(output).is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o750)
    assert target.stat().st_size > 100
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize("name", [name for name, (*_, source) in COMMANDS.items() if source])
def test_an_input_is_never_replaced_under_any_name(cli, name):
    command, output, _, source = COMMANDS[name]
    Path(output).symlink_to(source)
    before = Path(source).read_bytes()
    done = cli(*command.split(), output, "--overwrite")
    assert (done.code, Path(source).read_bytes()) == (2, before)
    assert "is an input" in done.err


@pytest.mark.parametrize("command", ["validate tables --topology h100 --report", "calibrate tables --topology h100 -o"])
def test_a_trace_that_a_tables_row_names_is_an_input_too(cli, command):
    moesim.write_trace(moesim.generate_trace("olmoe-1b-7b", "zipf", 64, 64), trace := Path("tables/trace.npz"))
    Path("tables/runs.csv").write_text(Path("tables/runs.csv").read_text().replace("balanced", trace.name))
    before = trace.read_bytes()
    done = cli(*command.split(), trace, "--overwrite")
    assert (done.code, trace.read_bytes()) == (2, before)
    assert "is an input" in done.err


@pytest.mark.parametrize("name", ["export", "sweep", "convert"])
def test_a_pipe_gets_what_a_file_would_once(cli, monkeypatch, name):
    monkeypatch.setattr("moesim.search.sweeps.SAVE_EVERY_S", 0)
    command, output, _, _ = COMMANDS[name]
    os.mkfifo(pipe := Path(f"pipe-{output}"))
    reading = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reading, True)
    with open(reading, "rb") as reader, ThreadPoolExecutor() as pool, pipe.open("wb"):  # held open until all is sent
        received = pool.submit(reader.read)
        codes = [cli(*command.split(), path).code for path in (pipe, output)]
    assert (codes, pipe.is_fifo(), received.result()) == ([0, 0], True, Path(output).read_bytes())


def test_every_command_with_an_output_takes_overwrite():
    commands = get_command(app).commands
    for name, command in (commands | commands["trace"].commands).items():
        options = {option for parameter in command.params for option in parameter.opts}
        writes = name == "examples" or bool(options & {"-o", "--report", "--timeline", "--plot"})
        assert ("--overwrite" in options) == writes


def test_a_file_that_appears_during_the_work_is_kept():
    with running_command():
        reserve_output(path := Path("late.txt"), overwrite=False)
        path.write_text("mine")
        with pytest.raises(InputError, match="already exists"), atomic_output(path):
            pass
    assert path.read_text() == "mine"


def test_an_interrupted_write_leaves_the_old_file_alone():
    def write():
        with atomic_output(Path("cluster.yaml")) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    before = set(Path().rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        write()
    assert (Path("cluster.yaml").read_text(), set(Path().rglob("*"))) == ("base: h100\n", before)


def test_python_calls_replace_their_output_but_no_input_or_read_only_file():
    result = moesim.simulate("run.yaml")
    (path := Path("timeline.json")).write_text("old")
    result.write_timeline(path)
    assert "traceEvents" in path.read_text()
    path.chmod(0o444)
    for target, cause in {path: "read-only", "cluster.yaml": "is an input"}.items():
        with pytest.raises(InputError, match=cause):
            result.write_timeline(target)


def test_a_search_that_finds_nothing_fails_and_disowns_the_old_file(cli):
    Path("best.yaml").write_text("old")
    done = cli("search", "run.yaml", "--set", "topology.memory_gib=3", "-o", "best.yaml", "--overwrite")
    assert (done.code, Path("best.yaml").read_text()) == (1, "old")
    assert "not this search's answer" in done.err


def test_examples_replace_nothing_unless_told_to(cli):
    Path("copies").mkdir()
    (edited := Path("copies/mixtral.yaml")).write_text("mine")
    assert (cli("examples", "copies").code, list(Path("copies").iterdir()), edited.read_text()) == (2, [edited], "mine")
    assert cli("examples", "copies", "--overwrite").code == 0
    assert edited.read_text() == (shipped("examples") / "mixtral.yaml").read_text()


@pytest.mark.parametrize(
    "command",
    [
        *("simulate run.yaml", "compare run.yaml run.yaml", "what-if run.yaml", "search run.yaml", "place run.yaml"),
        *("export run.yaml", "export run.yaml --framework torchtitan", "layer run.yaml --layer 9", "model olmoe-1b-7b"),
    ],
)
def test_escape_codes_in_names_never_reach_the_terminal(cli, command):
    fields = ["model.name"] if command.startswith("model") else ["name", "model.name", "topology.name"]
    done = cli(*command.split(), *(rf'--set={field}="a\e]0;b\a\x9b2J\r\u202ec"' for field in fields))
    shown = done.out + done.err
    assert shown.replace("\n", "").isprintable()
    assert command.startswith("export") or r"\x1b" in shown


def test_capture_checks_its_output_before_it_loads_a_model(cli, monkeypatch):
    monkeypatch.setattr("moesim.capture_trace", lambda *args, **options: pytest.fail("the work began"))
    Path("model").mkdir()
    for name in ("model/config.json", "text.txt", "out.npz"):
        Path(name).write_text("mine")
    command = ("trace", "capture", "model", "--text", "text.txt", "-o")
    assert "--overwrite" in cli(*command, "out.npz").err
    assert "no folder" in cli(*command, "missing/out.npz").err
    for name in ("model/config.json", "text.txt"):
        assert "is an input" in cli(*command, name, "--overwrite").err
