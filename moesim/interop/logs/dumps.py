"""Configurations that are printed over many lines, between which other ranks may write."""

import re
from typing import Any

from moesim.interop.logs.values import Settings, parse_value

MAX_DUMP_LINES = 200_000
MAX_FOREIGN_LINES = 2_000
"""In a row, before a dump that has no last line is taken to be over."""
_TIMES = re.compile(r"\d{4}[-/]?\d\d[-/]?\d\d|\d\d:\d\d:\d\d(?:[.,]\d+)?")


class Dump:
    """Takes the lines that follow its first for as long as it `is_open`."""

    def __init__(self) -> None:
        self.settings: Settings = {}
        self.is_open = True
        self.is_whole = False
        self._lines = self._foreign = 0

    def take(self, line: str) -> None:
        if line.endswith("\n") and not line.isspace():
            self._lines += 1
            self._foreign = 0 if self._read(line.rstrip()) else self._foreign + 1
            self.is_open &= self._lines < MAX_DUMP_LINES and self._foreign < MAX_FOREIGN_LINES

    def _read(self, line: str) -> bool:
        """Whether the line is the dump's own."""
        raise NotImplementedError


class ArgumentDump(Dump):
    """Megatron's `  name ...... value`, whatever precedes it."""

    NAME_WIDTH = 48
    _ARGUMENT = re.compile(r"(?<!\S)(\w{1,99}) (\.*)(?: (.*)|$)")

    def _read(self, line: str) -> bool:
        if "end of arguments" in line:
            self.is_open, self.is_whole = False, True
        at = 0
        while found := self._ARGUMENT.search(line, at):
            name, dots, value = found.groups("")
            if len(dots) >= 3 or len(name + dots) >= self.NAME_WIDTH:
                self.settings[name] = parse_value(value)
                return True
            at = found.end(1)
        return False


class IndentedDump(Dump):
    """YAML or indented JSON by dotted name, from the lines that have the launcher's `prefix` and `least_indent`."""

    _KEY = re.compile(r'( *)"?([a-z_][\w.]*)"?:(?: (.*?),?)?')
    _ITEM = re.compile(r'( *)(?:(- )?- (.*)|(".*"),?)')

    def __init__(self, prefix: str, least_indent: int = 0) -> None:
        super().__init__()
        self._prefix, self._least_indent = _TIMES.sub("", prefix), least_indent
        self._parents: list[tuple[int, str]] = []
        self._list_indent = 0

    def _read(self, line: str) -> bool:
        before, prefix, text = _TIMES.sub("", line).partition(self._prefix) if self._prefix else ("", "", line)
        is_own = not before.strip() and prefix == self._prefix and self._read_text(text)
        self.is_whole = not is_own  # something else has followed
        return is_own

    def _read_text(self, text: str) -> bool:
        if key := self._KEY.fullmatch(text):
            indent, opens = len(key[1]), key[3] in (None, "{", "[")
            if indent < self._least_indent or not (indent or opens):
                return False
            self._parents = [parent for parent in self._parents if parent[0] < indent]
            if opens:
                self._parents.append((indent, key[2]))
            else:
                self.settings.setdefault(".".join([*self._names(), key[2]]), parse_value(key[3]))
            return True
        if (item := self._ITEM.fullmatch(text)) and self._parents and len(item[1]) >= self._parents[-1][0]:
            items = self.settings.setdefault(".".join(self._names()), [])
            if isinstance(items, list):
                self._append(items, len(item[1]), bool(item[2]), parse_value(item[3] or item[4] or ""))
            return True
        return False

    def _names(self) -> list[str]:
        return [name for _, name in self._parents]

    def _append(self, items: list[Any], indent: int, starts_list: bool, value: Any) -> None:
        if not items:
            self._list_indent = indent
        if indent > self._list_indent and isinstance(items[-1], list):
            items[-1].append(value)
        else:
            items.append([value] if starts_list else value)


class SummaryDump(IndentedDump):
    """Megatron-Bridge's `[section]` and `  name: value  (Mcore default: other)`."""

    _SECTION = re.compile(r"\[(\w+)\](?::| Non-default values \(vs Mcore (\w+)\):)")

    def _read_text(self, text: str) -> bool:
        if heading := self._SECTION.fullmatch(text):
            self.settings[f"{heading[1]}._mcore_"] = heading[2]
            text = f"{heading[1]}:"
        elif text.startswith("=====") and self.settings:
            self.is_open = False
            return False
        return super()._read_text(text.partition("  (Mcore default: ")[0])
