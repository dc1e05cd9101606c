"""`test`, `[ ]`, `[[ ]]` and the patterns of `case`."""

import operator
import re
from fnmatch import fnmatchcase

from moesim.interop.launch.shell.arithmetic import calculate
from moesim.interop.launch.shell.expansion import is_plain_pattern
from moesim.interop.launch.shell.unknowns import Truth, both, either, marks, negated
from moesim.interop.launch.shell.variables import Variables, is_empty

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")}
PATTERN_OPERATORS = ("=", "==", "!=")


def matches(text: str, pattern: str, variables: Variables) -> Truth:
    if pattern == "*":
        return True
    if not is_plain_pattern(pattern):
        return marks(text, pattern) or variables.unknown_result(f"{text} == {pattern}")
    variables.spend(len(text) * len(pattern))
    return marks(text, pattern) or fnmatchcase(text, pattern)


def evaluate(words: list[str], variables: Variables, code: str) -> Truth:
    """Of the expanded words between the brackets. `code` is the test as written."""
    variables.spend(len(words))
    double = code.startswith("[[")
    for sign, combine in (("||" if double else "-o", either), ("&&" if double else "-a", both)):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word == sign and depth == 0 and 0 < at < len(words) - 1:
                with variables.deeper():
                    return combine(evaluate(words[:at], variables, code), evaluate(words[at + 1 :], variables, code))
    match words:
        case [left, "=" | "==" | "!=" as sign, right]:
            same = matches(left, right, variables) if double else marks(left, right) or left == right
            return negated(same) if sign == "!=" else same
        case [left, sign, right] if sign in _NUMERIC:
            if double:
                left, right = calculate(left, variables), calculate(right, variables)
            are_numbers = all(re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", side) for side in (left, right))
            return marks(left, right) or (are_numbers and _NUMERIC[sign](int(left), int(right)))
        case ["!", *rest] if rest:
            with variables.deeper():
                return negated(evaluate(rest, variables, code))
        case ["(", *inner, ")"]:
            with variables.deeper():
                return evaluate(inner, variables, code)
        case []:
            return False
        case ["-n", text] if marks(text) and not double and re.search(r"-n\s+\$", code):
            return marks(text)  # without quotes it holds even for an empty variable
        case ["-z" | "-n", text] | [text]:
            variables.emptiness_tests += 1
            return is_empty(text) if len(words) == 2 and words[0] == "-z" else negated(is_empty(text))
        case ["-v", name] if name.isidentifier():
            variables.emptiness_tests += 1
            value = variables.get(name)
            return value is not None and (marks(*value.values()) or True)
        case [_, sign] | [sign, _] if not double and (sign in _NUMERIC or sign in PATTERN_OPERATORS):
            return False  # an operand was empty, which is an error
        case [sign, path] if re.fullmatch("-[A-Za-z]", sign):  # the cluster's files are not these
            return variables.unknown_result(f"{sign} {path}" if not marks(path) else code)
    return marks(*words) or variables.unknown_result(code)
