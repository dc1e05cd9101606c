"""The Python expressions of Megatron's layer patterns, such as `[0]*3+[1]*58`."""

import ast
from collections.abc import Sequence
from itertools import groupby

from moesim.base.errors import InputError
from moesim.interop.launch.flags import Arguments

MAX_TEXT_LENGTH = 8192
MAX_OPERATORS = 200
MAX_LIST_LENGTH = 4096
MAX_NUMBER = 2**63

Value = int | list[int]


def write_pattern(pattern: Sequence[int]) -> str:
    pattern = [int(value) for value in pattern]
    sizes = (size for size in range(1, len(pattern) + 1) if len(pattern) % size == 0)
    period = next(pattern[:size] for size in sizes if pattern[:size] * (len(pattern) // size) == pattern)
    runs = [f"[{value}]*{len(list(run))}" for value, run in groupby(period)]
    if len(runs) > 16:
        return f"[{','.join(map(str, pattern))}]"
    return "+".join(runs) if period == pattern else f"({'+'.join(runs)})*{len(pattern) // len(period)}"


def read_pattern(arguments: Arguments, name: str, layers: int) -> int | list[bool] | None:
    if (text := arguments.get(name)) is None:
        return None
    value = calculate(text)
    if isinstance(value, int) and value > 0:
        return value
    if isinstance(value, list) and len(value) == layers:
        return [bool(each) for each in value]
    raise InputError(f"--{name} {text[:60]} is not a count or a list of {layers} zeros and ones, as [0]*3+[1]*58 is.")


def calculate(text: str) -> Value | None:
    """Whole numbers and lists of them under + - and *. None for anything else, or for too large a result."""
    if len(text) > MAX_TEXT_LENGTH or sum(map(text.count, "+-*(")) > MAX_OPERATORS:
        return None
    if set(text) - set("0123456789+-*()[], \t"):
        return None
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, MemoryError):
        return None


def _value(node: ast.expr) -> Value:
    match node:
        case ast.Constant(int(number)) if number < MAX_NUMBER:
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return _combine(0, ast.Sub(), _value(operand))
        case ast.List(items):
            numbers = [value for value in map(_value, items) if isinstance(value, int)]
            if len(numbers) == len(items):
                return numbers
        case ast.BinOp(left, operator, right):
            return _combine(_value(left), operator, _value(right))
    raise ValueError


def _combine(left: Value, operator: ast.operator, right: Value) -> Value:
    match left, operator, right:
        case (list(items), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(items)):
            if 0 <= times * max(len(items), 1) <= MAX_LIST_LENGTH:
                return items * times
        case list(first), ast.Add(), list(second) if len(first) + len(second) <= MAX_LIST_LENGTH:
            return first + second
        case int(a), ast.Add(), int(b):
            return a + b
        case int(a), ast.Sub(), int(b):
            return a - b
        case int(a), ast.Mult(), int(b) if abs(a * b) < MAX_NUMBER:
            return a * b
    raise ValueError
