"""`$(( ))`. tree-sitter-bash reads `-1 + 2` as `-(1 + 2)`, so the operators are applied here, in bash's order."""

import operator
import re
from collections.abc import Callable

from moesim.interop.launch.shell.unknowns import marks
from moesim.interop.launch.shell.variables import Variables

_TOKEN = re.compile(
    r"[A-Za-z_]\w*(?:\[[^][]*\])?|[0-9][\w#]*|(?<=[\w\]])(?:\+\+|--)(?!\s*[\w(])|(?<![\w)\]])(?:\+\+|--)(?=[A-Za-z_])"
    r"|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S"
)
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %", "**")
_PRECEDENCE = {name: level for level, names in enumerate(_LEVELS) for name in names.split()}


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise ValueError
    return pow(a, b, 2**64)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b),
    "**": _power, "<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "&&": lambda a, b: bool(a and b), "||": lambda a, b: bool(a or b),
}  # fmt: skip
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "!": operator.not_, "~": operator.invert}
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^="}


def calculate(text: str, variables: Variables) -> str:
    """The result, or the marks that it depends on. Whatever an unknown expression assigns is unknown too."""
    variables.spend(20 * len(text))
    tokens = _TOKEN.findall(text)
    names = [token.partition("[")[0] for token in tokens if re.match("[A-Za-z_]", token)]
    targets = [
        token.partition("[")[0]
        for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False)
        if re.match("[A-Za-z_]", token) and (after in _ASSIGNMENTS or {before, after} & {"++", "--"})
    ]
    if not (cause := marks(text)):
        try:
            return str(_Expression(tokens, variables).whole())
        except (ValueError, ZeroDivisionError, _UnknownOperandError):
            pass
    for name in names:
        value = variables.get(name)
        if value is not None or name not in targets:
            cause += marks(*value.values()) if value is not None else variables.unset_value(name)
    cause = marks(cause) or variables.unknown_output(f"$(({text}))")
    for name in targets:
        variables.set_text(name, variables.unknowns.named_after(name, cause))
    return cause


class _UnknownOperandError(Exception):
    pass


class _Expression:
    """Each method reads one part. With `live` false, as after `0 &&`, it neither assigns nor divides."""

    def __init__(self, tokens: list[str], variables: Variables) -> None:
        self.ahead = ["", "", *reversed(tokens)]
        self.variables = variables

    def whole(self) -> int:
        value = self._sequence(True) if self.ahead[-1] else 0
        self._expect("")
        return value

    def _take(self, *tokens: str) -> str:
        return self.ahead.pop() if self.ahead[-1] in tokens else ""

    def _expect(self, token: str) -> None:
        if self.ahead.pop() != token:
            raise ValueError

    def _sequence(self, live: bool) -> int:
        value = self._assignment(live)
        while self._take(","):
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        with self.variables.deeper():
            if self.ahead[-2] in _ASSIGNMENTS:
                name, sign = self.ahead.pop(), self.ahead.pop()[:-1]
                before = self._read(name, live, default="0") if sign else 0
                value = self._assignment(live)
                return self._write(name, _apply(sign, before, value, live) if sign else value, live)
            value = self._binary(0, live)
            if not self._take("?"):
                return value
            if_true = self._sequence(live and value != 0)
            self._expect(":")
            if_false = self._assignment(live and value == 0)
            return if_true if value else if_false

    def _binary(self, lowest: int, live: bool) -> int:
        value = self._operand(live)
        while (level := _PRECEDENCE.get(self.ahead[-1], -1)) >= lowest:
            sign = self.ahead.pop()
            decided = (sign == "&&" and not value) or (sign == "||" and value != 0)
            with self.variables.deeper():
                right = self._binary(level if sign == "**" else level + 1, live and not decided)
            value = _apply(sign, value, right, live)
        return value

    def _operand(self, live: bool) -> int:
        if sign := self._take(*_UNARY):
            with self.variables.deeper():
                return int(_UNARY[sign](self._operand(live)))
        if self._take("("):
            value = self._sequence(live)
            self._expect(")")
            return value
        step_before = self._take("++", "--")
        token = self.ahead.pop()
        if token[:1].isdigit():
            base, _, digits = token.rpartition("#")
            return _wrapped(int(digits, int(base) if base else 8 if re.fullmatch("0[0-9]+", digits) else 0))
        step = step_before or self._take("++", "--")
        value = self._read(token, live, default="0" if step else None)
        if step:
            stepped = self._write(token, value + (1 if step == "++" else -1), live)
            return stepped if step_before else value
        return value

    def _place(self, token: str) -> tuple[str, str]:
        name, _, index = token.rstrip("]").partition("[")
        if not name.isidentifier():
            raise ValueError
        return name, (index if self.variables.has("A", name) else str(self._nested(index)))

    def _nested(self, text: str) -> int:
        if marks(text):
            raise _UnknownOperandError
        self.variables.spend(20 * len(text))
        with self.variables.deeper():
            return _Expression(_TOKEN.findall(text), self.variables).whole()

    def _read(self, token: str, live: bool, default: str | None) -> int:
        name, key = self._place(token)
        if not live:
            return 0
        value = self.variables.get(name)
        return self._nested(default or self.variables.unset_value(name) if value is None else value.get(key, ""))

    def _write(self, token: str, value: int, live: bool) -> int:
        name, key = self._place(token)
        if live:
            self.variables.set_text(name, str(value), key)
        return value


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _apply(sign: str, left: int, right: int, live: bool) -> int:
    return _wrapped(_BINARY[sign](left, right)) if live else 0
