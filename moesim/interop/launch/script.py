"""Follows a script through `source`, `eval`, `bash -c` and `sbatch` to the command that starts Megatron."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moesim.base.errors import InputError
from moesim.base.files import locate, read_text
from moesim.interop.launch.flags import Arguments
from moesim.interop.launch.launcher import sbatch_options, slurm_variables
from moesim.interop.launch.shell.builtins import run_builtin
from moesim.interop.launch.shell.interpreter import Jump, Shell
from moesim.interop.launch.shell.syntax import Node, ShellSyntaxError
from moesim.interop.launch.shell.unknowns import MARK, OPAQUE, OUTPUT_PREFIX, RESULT_PREFIX, Truth, marks, without_marks
from moesim.interop.launch.shell.variables import ARGUMENTS, ON_DISK, SHIFTED, Variables, as_array
from moesim.interop.launch.spelling import megatron_flag_names

MAX_SCRIPT_BYTES = 2**18
_MEGATRON_FLAG = re.compile(r"--(?:num-layers|hidden-size|tensor-model-parallel-size|global-batch-size)(?![\w-])")
_PROGRAM = re.compile(r"(?:^|/)(?:pre|post)?train\w*\.py$")
_HYBRID_PROGRAM = re.compile(r"(?:^|[/_.])(mamba|hybrid)(?:_\w+)?(?:\.py)?$")
_OTHER_MODELS = re.compile(
    r"(?:^|[/_.])(bert|t5|ict|retro|vision|vlm)(?:_\w+)?(?:\.py)?$|^--(bert|t5)-|^--(decoder)-(?:seq-length|num-layers)"
)
# These prepare Python and libraries. Like the environment that a script starts in, they are taken to set no size.
_ENVIRONMENT_SETUP = re.compile(
    r"""[/\s](activate|conda\.sh|mamba\.sh|\.?bashrc|\.(bash_)?profile|etc/profile(\.d/\S+)?|init/(ba)?sh)["']?(\s|$)"""
    r"|(conda|mamba)\S* '?shell|pyenv init|spack/setup-env|ssh-agent"
)
_TORCHRUN_DEFAULTS = ("PET_NNODES", "PET_NPROC_PER_NODE")
_RUNTIME_VARIABLES = ("CUDA_DEVICE_MAX_CONNECTIONS", "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN")
_SHELLS = ("bash", "sh", "zsh", "dash")


class Launch(NamedTuple):
    launcher: list[str]
    """The words before the training program, with those of any command that wraps it, and torchrun's variables."""
    program: str
    arguments: list[str]
    sbatch: list[str]
    doubt: str
    """The marks that decide whether it is this command that runs."""
    environment: dict[str, str]
    """The variables that change how the job runs; empty where they are not set."""


class Script:
    def __init__(self, path: Path | None, fixed: Mapping[str, str], skip_unread: bool) -> None:
        """Without a `path`, no file is read."""
        self.path = path
        self.variables = Variables(fixed, skip_unread)
        self.unknowns = self.variables.unknowns
        self.shell = Shell(self.variables, self._run_command)
        self.notes: list[str] = []
        self._launches: list[Launch] = []
        self._texts: list[str] = []
        self._wrappers: list[str] = []
        self._sbatch: list[str] = []
        self._last_launch: Node | None = None
        self._unread_script = ""

    def find_launch(self, text: str, arguments: Sequence[str] | None) -> Launch:
        if any(map(MARK.search, [*self.variables.fixed.values(), *(arguments or ())])):
            raise InputError("a value given to --var or --args holds a private-use character. Remove it.")
        path = (self.path or Path("script")).absolute()
        self.variables.set_text("PWD", str(path.parent))
        self.variables.set(ARGUMENTS, as_array(arguments or ()))
        if arguments is None:
            self.variables.set_text(SHIFTED, "")
        self._submit([], text)
        try:
            self._run_file(str(path), self._checked(text), ("0", "BASH_SOURCE"))
        except RecursionError:
            raise InputError("its calls and blocks are nested too deep. Check the script.") from None
        for name in self.variables.fixed:
            used = any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for text in self._texts)
            if not used and not name.startswith((OUTPUT_PREFIX, RESULT_PREFIX)):
                raise InputError(f"the script never uses ${name}. Check the name given to --var.")
        self.notes += [f"{code} cannot be read, and is taken to set nothing" for code in self.variables.skipped]
        return self._only_launch()

    def _only_launch(self) -> Launch:
        distinct: dict[str, Launch] = {}
        for launch in self._launches:
            flags = list(_flags(launch.arguments))
            has_pattern = any(re.match("--hybrid-(layer|override)-pattern", flag) for flag in flags)
            if _HYBRID_PROGRAM.search(launch.program) and not has_pattern:
                raise InputError("a Mamba or hybrid model is read from its --hybrid-layer-pattern. Add that flag.")
            if other := next(filter(None, map(_OTHER_MODELS.search, [launch.program, *flags])), None):
                raise InputError(
                    f"{without_marks(other.string)[-60:]} is not for a GPT-style model. moesim costs decoder-only "
                    "models, not BERT, T5 or other kinds. Give a script that runs pretrain_gpt.py or its like."
                )
            sizes = [word for word in launch.launcher + launch.sbatch if re.search(r"(^|=|:)[0-9]{1,4}$", word)]
            distinct.setdefault(repr((Arguments(launch.arguments).significant(), sizes)), launch)
        if len(distinct) == 1:
            return self._launches[0]._replace(doubt="")
        if doubt := marks(*(launch.doubt for launch in self._launches)):
            unknown = [Arguments(launch.arguments).unknown for launch in distinct.values()]
            return self._launches[0]._replace(doubt=marks(doubt, *unknown))
        if distinct:
            raise InputError(
                f"it runs {len(distinct)} different Megatron commands. Keep the one to import, or fix a loop's "
                "variable with --var."
            )
        if self.shell.jump and (stop := self.shell.last_exit):
            line = stop.source.count("\n", 0, stop.start) + 1
            raise InputError(f"it exits at line {line}, before it starts Megatron. Check --var and --args.")
        advice = (
            "Give the launch script. If a checkpoint or a config holds the model's sizes, write a scenario instead."
        )
        if self._unread_script:
            advice = f"It starts {self._unread_script}, which is missing or is changed by a program. {advice}"
        raise InputError(f"no command in it passes Megatron's arguments, such as --num-layers. {advice}")

    def _checked(self, text: str) -> str:
        if re.search(r"[ \t]\\\n?\Z", text) and not text.rstrip("\n").rpartition("\n")[2].lstrip().startswith("#"):
            raise InputError("its last line ends in a backslash, so it may be cut short. Give the whole script.")
        self._texts.append(text := without_marks(text).replace("\0", "").replace("\r\n", "\n"))
        return text

    def _run_command(self, shell: Shell, words: list[str], node: Node) -> Truth:
        name = words[0]
        if name in ("command", "builtin", "exec") and words[1:] and not words[1].startswith("-"):
            outcome = self._run_command(shell, words[1:], node)
            if name == "exec":
                shell.jump, shell.last_exit = Jump("exit"), node
            return outcome
        if (status := run_builtin(shell, words, node)) is not None:
            return status
        if name in ("source", ".") and words[1:]:
            return self._source(words[1], words[2:], node)
        if name == "eval":
            return self._eval(" ".join(words[1:]), node)
        if name.startswith("--"):
            self._continue_launch(words, node)
        elif (status := self._run_inner_script(words, node)) is not None:
            return status
        else:
            self._note_launch(words, node)
        shell.write(OPAQUE)
        return self.variables.unknown_result(node.text)

    def _note_launch(self, words: list[str], node: Node) -> None:
        plain = [without_marks(word) for word in words]
        first = next((at for at, word in enumerate(plain) if _MEGATRON_FLAG.match(word)), None)
        if first is None:  # all its flags may be in an unknown variable
            program = next((at for at, word in enumerate(plain) if _PROGRAM.search(word)), None)
            if program is None or not any(word and not without_marks(word) for word in words[program:]):
                return
        else:
            program = max((at for at in range(first) if plain[at].endswith(".py")), default=None)
        if program is None:  # a module, or an unknown file
            names = megatron_flag_names()
            flags = (
                at for at, word in enumerate(plain) if word.startswith("--") and word[2:].partition("=")[0] in names
            )
            program = max(next(flags, 0) - 1, 0)
        environment = {name: self.variables.text(name) for name in _RUNTIME_VARIABLES}
        defaults = [f"{name}={value}" for name in _TORCHRUN_DEFAULTS if (value := self.variables.text(name))]
        launcher = self._wrappers + words[:program] + defaults
        launch = Launch(launcher, words[program], words[program + 1 :], self._sbatch, self.shell.doubt, environment)
        self._launches.append(launch)
        self._last_launch = node
        self.shell.launches += 1

    def _continue_launch(self, words: list[str], node: Node) -> None:
        """A line that starts with a flag: either a command pasted without its backslashes, or a broken one."""
        last = self._last_launch
        if last and last.source is node.source and "\\\n" not in node.source[last.start : node.start]:
            self._launches[-1].arguments.extend(words)
        elif last or any(map(_MEGATRON_FLAG.match, words)):
            line = node.source.count("\n", 0, node.start) + 1
            raise InputError(
                f"line {line} starts with {without_marks(words[0])[:40]}, which bash would not pass to Megatron: the "
                "line before does not end in a backslash. Add it, or remove the comment or blank that follows it."
            )

    def _eval(self, text: str, node: Node) -> Truth:
        launches = self.shell.launches
        status = self._run_code(text)
        if _hides_code(text) and launches == self.shell.launches and not _ENVIRONMENT_SETUP.search(node.text):
            self.variables.forget_all(node.text)
        return status

    def _run_code(self, text: str) -> Truth:
        try:
            return self.shell.run_text(text)
        except ShellSyntaxError as error:
            if marks(text) and not _MEGATRON_FLAG.search(text):
                return marks(text)
            raise InputError(f"in the text that it gives to eval or another shell, {error}") from None

    def _source(self, name: str, arguments: list[str], node: Node) -> Truth:
        if _ENVIRONMENT_SETUP.search(node.text):
            return True
        if not (file := self._read(name)) or (_hides_code(file[1]) and not _MEGATRON_FLAG.search(file[1])):
            self.variables.forget_all(node.text)
            return True
        action = partial(self.shell.until, ("return",), partial(self._run_file, *file, ("BASH_SOURCE",)))
        if not arguments:
            return action()
        with self.shell.with_arguments(arguments, node):
            return action()

    def _read(self, name: str) -> tuple[str, str] | None:
        """The path and text of a file that the script wrote, or that lies beside it or in the current folder."""
        text = self.variables.file(name)
        if not text or OPAQUE in text:
            return None
        if ON_DISK in text and self.path and not marks(name):
            for folder in (Path(self.variables.text("PWD")), Path.cwd()):
                if os.path.isfile(path := locate(name, folder)):
                    if (note := f"{path} was read too") not in self.notes:
                        self.notes.append(note)
                    return str(path), text.replace(ON_DISK, self._checked(read_text(path, MAX_SCRIPT_BYTES)), 1)
        return None if text == ON_DISK else (name, text.replace(ON_DISK, ""))

    def _run_file(self, path: str, text: str, names: Sequence[str]) -> Truth:
        """`names` are the variables that hold its path meanwhile."""
        outer = {name: self.variables.state.get(name, {}) for name in names}
        self.variables.state |= {name: {"0": path} for name in names}
        try:
            status = self.shell.run_text(text)
        except ShellSyntaxError as error:
            raise InputError(f"in {without_marks(path)}, {error}" if outer["BASH_SOURCE"] else str(error)) from None
        self.variables.state |= outer
        return status

    def _run_inner_script(self, words: list[str], node: Node) -> Truth | None:
        """Follows a script that the command starts: in a word, on standard input or in a file. None if it has none."""
        names = [os.path.basename(word) for word in words]
        starter = next((at for at, name in enumerate(names) if name in (*_SHELLS, "sbatch", "srun")), len(names))
        for at, word in enumerate(words):
            is_code = at > 1 and names[at - 2] in _SHELLS and re.fullmatch("-[a-z]*c", words[at - 1])
            if is_code or (at and _MEGATRON_FLAG.search(word) and len(word.split()) > 2):  # as ssh takes it
                code = word.removeprefix("--wrap=")
                return self._in_new_shell(words[:at], (words[at + 1 :] or ["bash"])[0], code, words[at + 2 :], node)
            if _MEGATRON_FLAG.match(without_marks(word)) or word.endswith(".py"):
                return None
            is_script = word.endswith((".sh", ".slurm", ".sbatch", ".sub")) or self.variables.file(word) != ON_DISK
            if is_script and (at == 0 or at > starter):
                if file := self._read(word):
                    return self._in_new_shell(words[:at], *file, words[at + 1 :], node)
                self._unread_script = without_marks(word)[-60:]
        if {*_SHELLS, "sbatch", "ssh"} & set(names) and OPAQUE not in self.shell.input:
            return self._in_new_shell(words, "bash", self.shell.input, [], node)
        return None

    def _in_new_shell(self, wrapper: list[str], path: str, text: str, arguments: list[str], node: Node) -> Truth:
        def run() -> Truth:
            self.variables.keep_exported()
            self.shell.input = OPAQUE
            for word in wrapper:  # as env, docker -e and srun --export pass them
                for name, value in re.findall(r"(?:^|^--export=|,)([A-Za-z_]\w*)=([^,]*)", word):
                    self.variables.set_text(name, value)
                    self.variables.give("x", name)
            if "sbatch" in wrapper:
                self._submit(wrapper, text)
            with self.shell.with_arguments(arguments, node):
                return self._run_file(path, text, ("0", "BASH_SOURCE"))

        outer = self._wrappers, self._sbatch, self.shell.input
        self._wrappers = self._wrappers + ([] if "sbatch" in wrapper else wrapper)
        status = self.shell.subshell(run)
        self._wrappers, self._sbatch, self.shell.input = outer
        return status

    def _submit(self, command: list[str], text: str) -> None:
        self._sbatch = sbatch_options(text) + command
        for name, value in slurm_variables(self._sbatch).items():
            self.variables.set_text(name, value)


def _hides_code(text: str) -> bool:
    """Whether one of its commands starts with an unknown word."""
    return any(not without_marks(line.split()[0]) for line in re.split("[\n;]", text) if line.split())


def _flags(words: list[str]) -> list[str]:
    return [word for word in words if word.startswith("--") and "=" not in word]
