"""A shell's variables, and the limit on the work of following a script."""

import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from moesim.base.errors import InputError
from moesim.interop.launch.shell.unknowns import (
    OPAQUE,
    OUTPUT_PREFIX,
    RESULT_PREFIX,
    Truth,
    Unknown,
    Unknowns,
    in_doubt,
    is_unset,
    marks,
    one_of,
)

MAX_WORK = 2**23
"""In characters expanded. A statement counts as STATEMENT_WORK of them."""
STATEMENT_WORK = 150
MAX_DEPTH = 100

Value = Mapping[str, str]
"""By index or key; a plain variable is its item "0". A value is replaced, never changed, so states can share it."""
State = dict[str, Value]
"""Variables, and under names that no variable can have, all else that two branches may leave differently."""

ARGUMENTS, SHIFTED, OUTPUT, UNREAD = "@", "shifted by", ">", "unread code"
ON_DISK = "\0"
"""In a file's text, whatever it held before the script ran."""
_ATTRIBUTES = "xAirnlu"
_SET_BY_THE_SYSTEM = re.compile("SLURM_.*|PWD|IFS|BASH_SOURCE|OPTIND")


def as_array(items: Iterable[str]) -> Value:
    return {str(index): item for index, item in enumerate(items)}


class Variables:
    def __init__(self, fixed: Mapping[str, str], skip_unread: bool = False) -> None:
        """`fixed` values win over the script's own assignments."""
        self.fixed = fixed
        self.skip_unread = skip_unread
        self.skipped: dict[str, None] = {}
        self.state: State = {}
        self.unknowns = Unknowns()
        self.option_lists: set[str] = set()
        """Variables that the script sets to flags somewhere, so they are empty on a path that does not."""
        self.emptiness_tests = 0
        self._scopes: list[dict[str, Value | None]] = []
        self._work = 0
        self._depth = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise InputError(
                f"its variables and loops expand past {MAX_WORK:,} characters. Check that it is a launch script."
            )

    @contextmanager
    def deeper(self) -> Iterator[None]:
        if self._depth == MAX_DEPTH:
            raise InputError(f"its calls, blocks or variables are nested over {MAX_DEPTH} deep. Check the script.")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def get(self, name: str) -> Value | None:
        name = self._target(name)
        if name.isdigit() and name != "0":
            return self._argument(int(name[:9]))
        if name in self.fixed:
            return {"0": self.fixed[name]}
        if name not in self.state and UNREAD in self.state and name.isidentifier() and not self.has("-", name):
            return {"0": self._may_be_set(name)}
        return self.state.get(name)

    def text(self, name: str, default: str = "") -> str:
        """Of the interpreter's own entries, and of variables such as IFS that only the script sets."""
        return self.state.get(name, {}).get("0", default)

    def absolute(self, path: str) -> str:
        return posixpath.normpath(path if marks(path[:1]) else posixpath.join(self.text("PWD"), path))

    def file(self, path: str) -> str:
        return self.text(f"{OUTPUT} {self.absolute(path)}", ON_DISK)

    def write_file(self, path: str, text: str, appends: bool = False) -> None:
        self.set_text(f"{OUTPUT} {self.absolute(path)}", self.file(path) + text if appends else text)

    def arguments(self) -> list[str]:
        return list(self.state.get(ARGUMENTS, {}).values())

    def unset_value(self, name: str) -> str:
        """What `$name` gives where nothing has set it: the environment or the command line may."""
        if name.isdigit():
            if SHIFTED not in self.state:
                return ""
            position = int(name[:9]) + len(self.text(SHIFTED))
            return self.unknowns.mark(Unknown(str(position), f"argument {position}", provisional=True), unset=True)
        if name in self.option_lists or self.has("-", name):
            return ""
        return self.unknowns.mark(Unknown(name), unset=True)

    def set(self, name: str, value: Value) -> None:
        name = self._target(name)
        self.spend(sum(map(len, value.values())) + len(value))
        if not self.has("r", name):
            self.state[name] = value
            if self.has("a", "set"):
                self.give("x", name)

    def set_text(self, name: str, text: str, key: str = "0") -> None:
        self.set(name, {**self.state.get(self._target(name), {}), key: text})

    def set_unknown(self, name: str, origin: str) -> None:
        self.set(name, {"0": self.unknowns.mark(Unknown(name, origin))})

    def unknown_output(self, code: str) -> str:
        """Of an expansion that only a run would resolve. It is named after its text, so that --var can give it."""
        name = OUTPUT_PREFIX + _as_name(code)
        return self.fixed.get(name, self.unknowns.mark(Unknown(name, _excerpt(code), provisional=True)))

    def unknown_result(self, code: str) -> Truth:
        """Whether a command succeeds."""
        name = RESULT_PREFIX + _as_name(code)
        if name not in self.fixed:
            return self.unknowns.mark(Unknown(name, f"true or false, for {_excerpt(code)}", provisional=True))
        if self.fixed[name] not in ("true", "false"):
            raise InputError(f"--var {name} takes true or false.")
        return self.fixed[name] == "true"

    def unset(self, name: str) -> None:
        for entry in _entries(name):
            self.state.pop(entry, None)
        self.give("-", name)

    def give(self, attribute: str, name: str, value: str = "") -> None:
        """An attribute is one of `declare`'s letters, or "-" for a variable that is known to be unset."""
        self.state[f"-{attribute} {name}"] = {"0": value}

    def has(self, attribute: str, name: str) -> bool:
        return f"-{attribute} {name}" in self.state

    @contextmanager
    def scope(self, *local_names: str) -> Iterator[None]:
        self._scopes.append({})
        for name in local_names:
            self.make_local(name)
        try:
            yield
        finally:
            for entry, value in self._scopes.pop().items():
                self.state.pop(entry, None)
                if value is not None:
                    self.state[entry] = value

    def make_local(self, name: str) -> None:
        if self._scopes and name not in self._scopes[-1]:
            self._scopes[-1] |= {entry: self.state.get(entry) for entry in _entries(name)}
            exported = self.has("x", name)
            self.unset(name)
            if exported:
                self.give("x", name)

    def snapshot(self) -> State:
        self.spend(len(self.state))
        return dict(self.state)

    def keep_exported(self) -> None:
        """Leaves what a new shell inherits."""
        for name in [name for name in self.state if name.isidentifier() and not _SET_BY_THE_SYSTEM.fullmatch(name)]:
            if not self.has("x", name):
                self.unset(name)
            elif cause := marks(self.text(f"-x {name}")):
                self.state[name] = {"0": in_doubt(self.text(name), cause)}
        self.state.pop("IFS", None)

    def merge(self, other: State, cause: str) -> None:
        """The state is now either this one or `other`, and `cause` decides which."""
        self.spend(len(self.state))
        uneven = len(self.arguments()) != len(other.get(ARGUMENTS, {}))
        for name in self.state | other:
            ours, theirs = self.state.get(name), other.get(name)
            if ours == theirs:
                continue
            if name == UNREAD:
                self.state[name] = ours or theirs or {}
                continue
            if name.startswith(f"{OUTPUT} ") and not (ours and theirs):  # a file that only one branch writes
                self.state[name] = {"0": OPAQUE}
                continue
            values = [value or {} for value in (ours, theirs)]
            self.spend(sum(len(item) + len(cause) for value in values for item in value.values()))
            if all(value.keys() <= {"0"} for value in values):
                text = _one_text(values[0].get("0"), values[1].get("0"), cause)
                self.state[name] = {"0": self.unknowns.named_after(name, text) if name.isidentifier() else text}
            elif self.has("A", name) or f"-A {name}" in other:
                keys = {**values[0], **values[1]}
                self.state[name] = {key: _one_text(values[0].get(key), values[1].get(key), cause) for key in keys}
            else:
                self.state[name] = as_array(one_of(list(values[0].values()), list(values[1].values()), cause))
        if uneven:
            self.give("-", ARGUMENTS, marks(cause, self.arguments_doubt()))

    def arguments_doubt(self) -> str:
        """The marks that decide which argument is at which position."""
        return marks(self.text(SHIFTED), self.text(f"-- {ARGUMENTS}"))

    def forget_all(self, culprit: str) -> None:
        """Code that cannot be read may have set any variable."""
        if self.skip_unread:
            self.skipped[_excerpt(culprit)] = None
            return
        self.state[UNREAD] = {_excerpt(culprit): ""}
        for name, value in self.snapshot().items():
            if name.isidentifier() and not _SET_BY_THE_SYSTEM.fullmatch(name):
                self.set(name, {key: in_doubt(item, self._may_be_set(name)) for key, item in value.items()})

    def _may_be_set(self, name: str) -> str:
        return self.unknowns.mark(Unknown(name, unread=next(iter(self.state[UNREAD]))))

    def _target(self, name: str) -> str:
        return self.text(f"-n {name}", name)

    def _argument(self, position: int) -> Value | None:
        arguments = self.arguments()
        if doubt := self.arguments_doubt():
            return {"0": doubt}
        if position <= len(arguments):
            return {"0": arguments[position - 1]}
        name = str(position + len(self.text(SHIFTED)))
        return {"0": self.fixed[name]} if SHIFTED in self.state and name in self.fixed else None


def is_empty(text: str) -> Truth:
    """A variable that nothing sets is empty to `-z` and `${NAME:-default}`, which are there for that case."""
    return not text or is_unset(text) or marks(text) or False


def _as_name(code: str) -> str:
    words = "_".join(re.findall("[A-Za-z0-9]+", code))
    return words if len(words) <= 40 else f"{words[:32]}_{zlib.crc32(words.encode()):08x}"


def _excerpt(code: str) -> str:
    text = "".join(char if char.isprintable() else "?" for char in " ".join(code[:200].split()))
    return text if len(text) <= 50 else text[:47] + "..."


def _entries(name: str) -> list[str]:
    return [name, *(f"-{attribute} {name}" for attribute in _ATTRIBUTES + "-")]


def _one_text(first: str | None, second: str | None, cause: str) -> str:
    if first == second:
        return first or ""
    words = [(text or "").replace("\\\n", "").split() for text in (first, second)]
    if words[0] == words[1]:
        return (first or "") if words[0] else cause
    text = " ".join(one_of(words[0], words[1], cause))
    return f" {text} " if "--" in text else text
