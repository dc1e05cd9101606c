"""Builtins, and the few utilities with which scripts compute a value."""

import posixpath
import re
from collections.abc import Callable

from moesim.base.errors import InputError
from moesim.interop.launch.shell.arithmetic import calculate
from moesim.interop.launch.shell.assignments import DECLARERS, declare_words, set_named, unset
from moesim.interop.launch.shell.expansion import unescaped
from moesim.interop.launch.shell.interpreter import Jump, Shell
from moesim.interop.launch.shell.syntax import Node
from moesim.interop.launch.shell.unknowns import OPAQUE, Truth, in_doubt, marks
from moesim.interop.launch.shell.variables import ARGUMENTS, ON_DISK, SHIFTED, Variables, as_array

_SILENT = (":", "true", "mkdir", "touch", "chmod", "sleep", "wait", "trap", "ulimit", "umask")
_WHOLE_NUMBER = re.compile("-?[0-9]{1,9}")


def run_builtin(shell: Shell, words: list[str], node: Node) -> Truth | None:
    """None for any other command."""
    variables = shell.variables
    match words:
        case [name, *_] if name in _SILENT:
            pass
        case [name, *rest] if name in DECLARERS:
            declare_words(variables, name, rest, node.text)
        case ["unset", "-f", *names]:
            shell.functions = {name: body for name, body in shell.functions.items() if name not in names}
        case ["unset", *names]:
            unset(variables, names)
        case ["shopt", *options]:
            if "-s" in options and (changed := sorted({"lastpipe", "nocasematch"} & set(options))):
                raise InputError(
                    f"moesim does not follow `shopt -s {changed[0]}`. Remove it if the sizes stay the same."
                )
        case ["rm", *paths]:
            for path in paths:
                variables.write_file(path, "")
        case ["cp" | "mv" | "ln", *_, source, target]:
            variables.write_file(target, _cat(shell, [source]))
        case ["sed" | "perl", *rest] if any(re.match("-[A-Za-z]*i|--in-place", word) for word in rest):
            for path in rest:
                variables.write_file(path, OPAQUE)
        case ["false", *_]:
            return False
        case ["exit" | "return" as kind, *given]:
            shell.jump = Jump(kind)
            shell.last_exit = node if kind == "exit" else shell.last_exit
            code = given[0] if given else variables.text("?", "0")
            return marks(code) or code == "0"
        case ["break" | "continue" as kind, *given]:
            shell.jump = Jump(kind, _count(given))
        case ["shift", *given]:
            return _shift(variables, given)
        case ["set", *options]:
            _set(variables, options)
        case ["let", *expressions] if expressions:
            last = [calculate(expression, variables) for expression in expressions][-1]
            return marks(last) or last != "0"
        case ["cd" | "pushd", *_, folder]:
            variables.set_text("PWD", marks(folder) or variables.absolute(folder))
        case ["getopts", letters, name]:
            return _next_option(variables, letters, name)
        case ["read" | "mapfile" | "readarray", *rest]:
            if words[0] == "read" and "<<<" in node.text and _read_line(variables, rest, shell.input):
                return True
            for target in [word for word in rest if word.partition("[")[0].isidentifier()] or ["REPLY", "MAPFILE"]:
                variables.set_unknown(target.partition("[")[0], f"set by {words[0]}")
            return variables.unknown_result(node.text)
        case ["printf", "-v", name, *rest]:
            set_named(variables, name, _printf(shell, rest) or variables.unknown_output(node.text))
        case [name, *rest] if name in _PRINTERS:
            output = _PRINTERS[name](shell, rest)
            shell.write(OPAQUE if output is None else output)
            return True if output is not None else variables.unknown_result(node.text)
        case _:
            return None
    return True


def _count(given: list[str]) -> int:
    return int(given[0]) if given and re.fullmatch("[0-9]{1,3}", given[0]) else 1


def _shift(variables: Variables, given: list[str]) -> Truth:
    arguments, count = variables.arguments(), _count(given)
    if doubt := marks(variables.arguments_doubt(), *given):
        variables.set(ARGUMENTS, as_array(in_doubt(argument, doubt) for argument in arguments))
        variables.give("-", ARGUMENTS, doubt)
        return doubt
    if SHIFTED in variables.state:
        variables.set_text(SHIFTED, variables.text(SHIFTED) + "." * count)
    if count <= len(arguments):
        variables.set(ARGUMENTS, as_array(arguments[count:]))
    return count <= len(arguments) or SHIFTED in variables.state


def _set(variables: Variables, words: list[str]) -> None:
    for at, word in enumerate(words):
        if word == "--" or not (word.startswith(("-", "+")) or (at and words[at - 1].endswith("o"))):
            variables.state.pop(SHIFTED, None)
            variables.unset(ARGUMENTS)
            variables.set(ARGUMENTS, as_array(words[at + (word == "--") :]))
            return
        if re.fullmatch(r"[-+]\w*a\w*|allexport|pipefail", word):
            letter = "p" if word == "pipefail" else "a"
            variables.state.pop(f"-{letter} set", None)
            if (words[at - 1] if word.isalpha() else word).startswith("-"):
                variables.give(letter, "set")


def _next_option(variables: Variables, letters: str, name: str) -> Truth:
    position = _count([variables.text("OPTIND")])
    option, *rest = variables.arguments()[position - 1 :] or [""]
    if not re.match("-[^-]", option):
        return marks(option) or False
    takes_value, joined = f"{option[1]}:" in letters, option[2:]
    if joined and not takes_value:
        variables.set_unknown(name, "set by getopts")
    else:
        variables.set_text(name, option[1] if option[1] in letters else "?")
    variables.set_text("OPTARG", (joined or "".join(rest[:1])) if takes_value else "")
    variables.set_text("OPTIND", str(position + (2 if takes_value and not joined else 1)))
    return True


def _read_line(variables: Variables, words: list[str], text: str) -> bool:
    """`read` from a here-string, with a name for each field or an array. False for whatever is less plain."""
    options = "".join(word[1:] for word in words if word.startswith("-"))
    names, separators = [word for word in words if not word.startswith("-")], variables.text("IFS", " \t\n")
    line = text.partition("\n")[0]
    if marks(line, separators) or "\\" in line or options.strip("ra") or not names or not separators:
        return False
    fields = line.split() if separators == " \t\n" else re.split(f"[{re.escape(separators)}]", line)
    if not all(fields) or ("a" not in options and len(fields) != len(names)):
        return False
    if "a" in options:
        variables.set(names[0], as_array(fields))
    else:
        for name, field in zip(names, fields, strict=True):
            set_named(variables, name, field)
    return True


def _echo(_: Shell, words: list[str]) -> str:
    options = words[0] if words and re.fullmatch("-[neE]+", words[0]) else ""
    text = " ".join(words[1:] if options else words)
    return (unescaped(text) if "e" in options else text) + ("" if "n" in options else "\n")


def _printf(shell: Shell, words: list[str]) -> str | None:
    """Formats of %s and %d alone."""
    template, *values = (words[1:] if words[:1] == ["--"] else words) or [""]
    texts = re.split("%[sd]", unescaped(template))
    if any("%" in text for text in texts):
        return None
    slots = len(texts) - 1
    shell.variables.spend(len(template) * len(values))
    output = ""
    for first in range(0, max(len(values), 1), slots) if slots else [0]:
        filled = [*values[first : first + slots], *[""] * len(texts)]
        output += "".join(text + value for text, value in zip(texts, filled, strict=False))
    return output


def _cat(shell: Shell, words: list[str]) -> str:
    return "".join(map(shell.variables.file, words)).replace(ON_DISK, OPAQUE) if words else shell.input


def _tee(shell: Shell, words: list[str]) -> str:
    for path in words:
        shell.variables.write_file(path, shell.input, appends="-a" in words)
    return shell.input


def _whole_number_sum(shell: Shell, text: str) -> str | None:
    if re.search(r"[^-+*/%()0-9\s]|\b0[0-9]", text) and not marks(text):
        return None
    return OPAQUE if OPAQUE in text else (marks(text) or calculate(text, shell.variables)) + "\n"


def _seq(shell: Shell, words: list[str]) -> str | None:
    if not 0 < len(words) <= 3 or not all(map(_WHOLE_NUMBER.fullmatch, words)):
        return marks(*words) or None
    first, last = int(words[0]) if len(words) > 1 else 1, int(words[-1])
    if not (step := int(words[1]) if len(words) == 3 else 1):
        return None
    numbers = range(first, last + (1 if step > 0 else -1), step)
    shell.variables.spend(10 * len(numbers))
    return "".join(f"{number}\n" for number in numbers)


def _of_path(change: Callable[[Variables, str], str]) -> Callable[[Shell, list[str]], str | None]:
    def printer(shell: Shell, words: list[str]) -> str | None:
        paths = [word for word in words if not word.startswith("-")]
        return (marks(*paths) or change(shell.variables, paths[0])) + "\n" if len(paths) == 1 else None

    return printer


_PRINTERS: dict[str, Callable[[Shell, list[str]], str | None]] = {
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "tee": _tee,
    "seq": _seq,
    "expr": lambda shell, words: _whole_number_sum(shell, " ".join(words)),
    "bc": lambda shell, words: None if words else _whole_number_sum(shell, shell.input),
    "pwd": lambda shell, _: shell.variables.text("PWD", OPAQUE) + "\n",
    "dirname": _of_path(lambda _, path: posixpath.dirname(path.rstrip("/")) or "."),
    "basename": _of_path(lambda _, path: posixpath.basename(path.rstrip("/"))),
    "realpath": _of_path(Variables.absolute),
    "readlink": _of_path(Variables.absolute),
}
