"""`NAME=value`, arrays, `declare` and its kin, and `unset`."""

import re

from moesim.interop.launch.shell.arithmetic import calculate
from moesim.interop.launch.shell.expansion import Expander, next_index
from moesim.interop.launch.shell.syntax import Node, words_of
from moesim.interop.launch.shell.unknowns import in_doubt, marks
from moesim.interop.launch.shell.variables import Variables

DECLARERS = {"export": "x", "readonly": "r", "declare": "", "typeset": "", "local": ""}
"""With the attribute that each gives."""


def assign(expander: Expander, node: Node, local: bool = False, attributes: str = "") -> None:
    variables, target, appends = expander.variables, node.children[0], node.children[1].kind == "+="
    written_name = target.children[0] if target.kind == "subscript" else target
    name = expander.text(written_name)
    value = Node("word", node.source, node.children[1].end, node.end, node.children[2:])
    if marks(name):
        variables.forget_all(node.text)
    elif value.children and value.children[0].kind == "array":
        if "A" in attributes:
            _give(variables, name, local, "A")
        items = _array(expander, name, value.children[0], dict(variables.get(name) or {}) if appends else {})
        _give(variables, name, local, attributes.replace("r", ""))
        variables.set(name, items)
        _give(variables, name, False, attributes)
    elif target.kind == "subscript":
        _store(
            variables,
            name,
            expander.text(value),
            appends,
            expander.key(name, target, written_name.end + 1, target.end - 1),
        )
    else:
        _declare_text(variables, name, expander.text(value), appends, local, attributes)


def declare(expander: Expander, node: Node) -> None:
    command, attributes = node.children[0].kind, ""
    for word in words_of(node.parts):
        if word.children[0].kind == "variable_assignment":
            assign(expander, word.children[0], _is_local(command, attributes), DECLARERS[command] + attributes)
        else:
            attributes = declare_words(expander.variables, command, expander.fields([word]), node.text, attributes)


def declare_words(variables: Variables, command: str, words: list[str], code: str, options: str = "") -> str:
    """Returns the letters of the options so far."""
    for text in words:
        local, attributes = _is_local(command, options), DECLARERS[command] + options
        if text.startswith("-"):
            options += "X" if (command, text) == ("export", "-n") else text[1:]
        elif found := re.fullmatch(r"(\w+)(\+?)=(.*)", text, re.DOTALL):
            _declare_text(variables, found[1], found[3], bool(found[2]), local, attributes)
        elif marks(text):
            variables.forget_all(code)
        elif not {"f", "p"} & set(attributes):
            _give(variables, text, local, attributes)
            if "A" in attributes or "a" in attributes:
                variables.set(text, variables.get(text) or {})
    return options


def _is_local(command: str, options: str) -> bool:
    return not DECLARERS[command] and "g" not in options


def set_named(variables: Variables, target: str, text: str) -> None:
    """As `read` and `printf -v` do. The target may be an array's item."""
    name, _, index = target.rstrip("]").partition("[")
    key = index if variables.has("A", name) else calculate(index, variables)
    _store(variables, name, text, False, key or "0")


def unset(variables: Variables, words: list[str]) -> None:
    for word in words:
        name, _, index = word.rstrip("]").partition("[")
        if not index:
            variables.unset(name)
            continue
        value = variables.get(name) or {}
        key = index if variables.has("A", name) else calculate(index, variables)
        key = str(next_index(value) + int(key)) if re.fullmatch("-[0-9]+", key) else key
        cause = marks(key)
        variables.set(name, {at: in_doubt(item, cause) if cause else item for at, item in value.items() if at != key})


def _give(variables: Variables, name: str, local: bool, attributes: str) -> None:
    if local:
        variables.make_local(name)
    for attribute in set(attributes) & set("xAirlu"):
        variables.give(attribute, name)
    if "X" in attributes:
        variables.state.pop(f"-x {name}", None)


def _declare_text(variables: Variables, name: str, text: str, appends: bool, local: bool, attributes: str) -> None:
    if variables.get(name) is None and text != variables.unset_value(name):
        text = text.replace(variables.unset_value(name), "")  # ARGS="$ARGS ..." starts a list
    _give(variables, name, local, attributes.replace("r", ""))
    if "n" in attributes:
        variables.give("n", name, text)
    else:
        _store(variables, name, text, appends, "0")
    _give(variables, name, False, attributes)


def _store(variables: Variables, name: str, text: str, appends: bool, key: str) -> None:
    value = variables.get(name) or {}
    before = value.get(key, "") if appends else ""
    if variables.has("i", name):
        before, text = "", calculate(f"{before or 0}+({text or 0})", variables)
    text = text.lower() if variables.has("l", name) else text.upper() if variables.has("u", name) else text
    if cause := marks(key):
        variables.set(name, {at: in_doubt(f"{item} {text}", cause) for at, item in (value or {"0": ""}).items()})
    elif key == "0":
        variables.set_text(name, variables.unknowns.named_after(name, before + text))
    elif variables.has("A", name) or key.isdecimal():
        variables.set_text(name, before + text, key)


def _array(expander: Expander, name: str, array: Node, items: dict[str, str]) -> dict[str, str]:
    index = next_index(items)
    for word in words_of(array.parts):
        if keyed := re.match(r"\[([^]]*)\]=", word.text):
            key = expander.key(name, word, word.start + 1, word.start + keyed.end(1))
            text = expander.text(Node("word", word.source, word.start + keyed.end(), word.end, word.children))
            if expander.variables.has("A", name) or key.isdecimal():
                items[key], index = text, next_index([key])
                continue
        for item in [in_doubt(text, marks(key))] if keyed else expander.fields([word]):
            items[str(index)] = item
            index += 1
    return items
