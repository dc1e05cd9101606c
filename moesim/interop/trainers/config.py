"""One file's keys, read by type. It remembers which were read, so that none is dropped unseen."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import RootModel

from moesim.base.errors import InputError, suggest_name
from moesim.base.schema import parse, tidy_keys
from moesim.base.units import setting

T = TypeVar("T")
MISSPELLING_RATIO = 0.93  # about one slip in a key of a dozen letters


class Origin(NamedTuple):
    path: Path
    key: str
    value: Any

    def __str__(self) -> str:
        return f"{self.path} has " + (f"no {self.key}" if self.value is None else f"{self.key}: {self.written}")

    @property
    def written(self) -> str:
        return setting(self.value)[:80]


@cache
def _harmless_patterns() -> list[str]:
    lines = Path(__file__).with_name("harmless_keys.txt").read_text("utf-8").splitlines()
    return [pattern for line in lines if not line.startswith("#") for pattern in line.split()]


def is_harmless(key: str) -> bool:
    return any(fnmatchcase(key.rpartition(".")[2], pattern) for pattern in _harmless_patterns())


def words_of(value: Any) -> list[str]:
    """Of a list, or of text with commas or blanks between them."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text.lower().replace(",", " ").split()


class Config:
    """A key that is empty counts as absent. Where a method takes several keys, the first that is present counts."""

    def __init__(self, path: Path, values: Mapping[Any, Any], prefix: str = "", optional_prefix: str = "") -> None:
        self.path, self._prefix = path, prefix
        try:
            tidy = tidy_keys(values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        self._values = {key.removeprefix(optional_prefix): value for key, value in tidy.items() if value is not None}
        self.empty_keys = {key for key, value in tidy.items() if value is None}
        self._asked: set[str] = set()
        self._sections: dict[str, Config] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def peek(self, key: str) -> Any:
        """Without counting the key as read."""
        return self._values.get(key)

    def origin(self, *keys: str) -> Origin:
        key = next((key for key in keys if key in self), keys[0])
        return Origin(self.path, self._prefix + key, self._values.get(key))

    def raw(self, *keys: str) -> Any:
        self._asked.update(keys)
        return self.origin(*keys).value

    def get(self, kind: Any, *keys: str) -> Any:
        """None for "auto" too, which leaves a value to another file."""
        if (value := self.raw(*keys)) is None or self.word(*keys) == "auto":
            return None
        return parse(RootModel[kind], value, f"{self.path}: {self.origin(*keys).key}").root

    def is_on(self, *keys: str, default: bool = False) -> bool:
        value = self.get(bool, *keys)
        return default if value is None else bool(value)

    def word(self, *keys: str) -> str:
        """In lower case; empty if absent. YAML reads `no` and `off` as `false`."""
        value = self.raw(*keys)
        return "" if value is None else str(value).strip().lower()

    def words(self, *keys: str) -> list[str]:
        return words_of(self.raw(*keys) or [])

    def choice(self, known: Mapping[str, T], *keys: str) -> T | None:
        if not (word := self.word(*keys)):
            return None
        if word not in known:
            raise InputError(f"{self.origin(*keys)}, which moesim cannot cost. {suggest_name(word, known)}")
        return known[word]

    def section(self, *keys: str, optional_prefix: str = "") -> "Config":
        values, key = self.raw(*keys) or {}, self.origin(*keys).key
        if not isinstance(values, Mapping):
            raise InputError(f"{self.origin(*keys)}, but it should be a set of `key: value` lines.")
        return self._sections.setdefault(key, Config(self.path, values, f"{key}.", optional_prefix))

    def unread_values(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._asked}

    def unread(self) -> Iterator[Origin]:
        """Once all is read. A misspelling of a key that was asked for is an error, as its default would stand in."""
        for key in self.unread_values():
            close = get_close_matches(key[:100], self._asked - self._values.keys(), 1, MISSPELLING_RATIO)
            if close and not is_harmless(key):
                raise InputError(f"{self.path}: {self._prefix}{key} is not known. Did you mean {close[0]}? Correct it.")
            yield self.origin(key)
        for section in self._sections.values():
            yield from section.unread()
