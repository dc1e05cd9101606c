"""A script's syntax tree, from tree-sitter-bash."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

import tree_sitter
import tree_sitter_bash

from moesim.base.errors import InputError

MAX_TREE_DEPTH = 150
MAX_TREE_NODES = 100_000
_CHUNK_BYTES = 256


def _balanced(opening: str, closing: str) -> str:
    """A pattern for text on one line, without quotes, whose brackets pair up."""
    plain = rf"""[^\{opening}\{closing}'"`\n]"""
    pattern = f"{plain}*+"
    for _ in range(5):
        pattern = rf"(?:{plain}|\{opening}{pattern}\{closing})*+"
    return pattern


ESCAPE_OR_EXPANSION = (
    r"\\[\s\S]|\$(?:[A-Za-z_][A-Za-z_0-9]*|[0-9@*#?$!-])"
    rf"|\$\{{{_balanced('{', '}')}\}}|\$\({_balanced('(', ')')}\)|\$\[{_balanced('[', ']')}\]"
    r"""|`(?:#[^`\n]*|(?:[^`'"\\\n]|\\.|'[^'`\n]*'|"[^"`\n]*")*+)`"""
)
_ARITHMETIC_COMMAND = re.compile(rf"(?<![$\w])\(\(({_balanced('(', ')')})\)\)")
_DOUBLE_BRACKETS = re.compile(r"(?<![^\s;&|(])\[\[\s(?:[\\&|]\n|.){0,500}?\s\]\]")
_CONTINUED_WORD = re.compile(r"(?m)^([^#\n]*[^\s;&|()\\])\\\n(?=[^\s;&|()])")
_SINGLE_BRACKET = re.compile(r"(?<![^\s;&|(])\[(?=\s)")
_READ_AS_TEXT = ("command_substitution", "expansion", "arithmetic_expansion", "heredoc_body")


@dataclass(frozen=True, slots=True)
class Node:
    kind: str
    source: str
    start: int
    end: int
    children: tuple["Node", ...] = ()
    field: str | None = None
    named: bool = True

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    @property
    def parts(self) -> list["Node"]:
        """The children, less keywords and punctuation."""
        return [child for child in self.children if child.named]

    def fields(self, *names: str) -> list["Node"]:
        return [child for child in self.children if child.field in names]

    def find(self, kinds: Iterable[str]) -> Iterator["Node"]:
        """The outermost nodes of these kinds below this one."""
        for child in self.children:
            if child.kind in kinds:
                yield child
            else:
                yield from child.find(kinds)


class ShellSyntaxError(InputError):
    pass


def parse(source: str) -> Node:
    text, reads = _simplified(source).encode() + b"\n", count()
    most_reads = len(text) // 2 + 1000

    def read(offset: int, _: tree_sitter.Point) -> bytes:
        # On some broken scripts the parser reads the rest again for each token. An empty chunk stops it.
        return text[offset : offset + _CHUNK_BYTES] if next(reads) < most_reads else b""

    root = _parser().parse(read).root_node
    if next(reads) > most_reads or root.descendant_count > MAX_TREE_NODES:
        raise InputError("it is too tangled, or has too many words, to follow. Check that it is a launch script.")
    return _convert(root, None, source, 0, True)


def words_of(nodes: Iterable[Node]) -> list[Node]:
    """Joins the nodes that no blank separates: the grammar splits words such as `L[1]`, and bash does not."""
    groups: list[list[Node]] = []
    for node in nodes:
        if groups and not node.source[groups[-1][-1].end : node.start].replace("\\\n", ""):
            groups[-1].append(node)
        else:
            groups.append([node])
    return [_group("word", *group) for group in groups]


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _simplified(source: str) -> str:
    """ASCII of the same length, with plain words in place of what the grammar misreads.

    It splits `x=$a-$b/c` in two, runs one pair of backticks into the next, and rejects `[ x$a = x ]` and `$((10#$a))`.
    Nodes take their text from the source, so nothing is lost.
    """
    text = re.sub(r"[^\t\n -~]", "_", source)
    text = re.sub(ESCAPE_OR_EXPANSION, lambda found: found[0] if found[0] == "\\\n" else _blank(found[0]), text)
    text = _CONTINUED_WORD.sub(r"\1__", text)
    text = _ARITHMETIC_COMMAND.sub(lambda found: f"(({re.sub('[^;]', '_', found[1])}))", text)
    text = _DOUBLE_BRACKETS.sub(_as_command, text)
    return _SINGLE_BRACKET.sub("_", text)


def _blank(text: str) -> str:
    # Within single quotes a backslash escapes nothing, and a backslash quotes a here-document's delimiter.
    return text if re.fullmatch(r"\\['\w]", text) else "_" * len(text)


def _as_command(test: re.Match[str]) -> str:
    text = re.sub(r"\$\([^()]*\)|[][&|()<>=]", lambda found: found[0] if len(found[0]) > 1 else "_", test[0])
    return re.sub(r"(?<!\\)\n", " ", text)


def _convert(node: tree_sitter.Node, field: str | None, source: str, depth: int, strict: bool) -> Node:
    start, end = min(node.start_byte, len(source)), min(node.end_byte, len(source))
    if depth > MAX_TREE_DEPTH:
        raise InputError(f"it is nested over {MAX_TREE_DEPTH} deep. Check that it is a launch script.")
    strict = strict and node.type not in _READ_AS_TEXT
    children = tuple(_convert(child, name, source, depth + 1, strict) for child, name in _children(node))
    if strict and (node.is_error or node.is_missing):
        line = source.count("\n", 0, start)
        raise ShellSyntaxError(
            f"bash's syntax breaks at or after line {line + 1}, {source.split(chr(10))[line].strip()[:60]!r}. "
            "Check its quotes and brackets, and that the script is not cut short."
        )
    while node.type != "heredoc_body" and start < end and source[start].isspace():
        start += 1
    converted = Node(node.type, source, start, end, children, field, node.is_named)
    if node.type == "redirected_statement" and converted.fields("body"):
        return replace(_redirected(children[0], children[1:]), field=field)
    return replace(_piped(*converted.parts), field=field) if node.type == "pipeline" else converted


def _children(node: tree_sitter.Node) -> Iterator[tuple[tree_sitter.Node, str | None]]:
    """With their fields. A cursor takes linear time, where asking for each child's field does not."""
    cursor = node.walk()
    more = cursor.goto_first_child()
    while more:
        if cursor.node and cursor.node.type != "comment":
            yield cursor.node, cursor.field_name
        more = cursor.goto_next_sibling()


def _group(kind: str, *children: Node) -> Node:
    return Node(kind, children[0].source, children[0].start, children[-1].end, children)


def _redirected(body: Node, redirects: tuple[Node, ...]) -> Node:
    """The grammar redirects all of `a && b > file`, and puts what follows `<<END` on its line inside the redirect."""
    if body.kind in ("list", "pipeline", "negated_command"):
        return _group(body.kind, *body.children[:-1], _redirected(body.children[-1], redirects))
    inner = [child for redirect in redirects for child in redirect.children]
    statement = _group("redirected", body, *redirects, *(child for child in inner if child.field == "redirect"))
    for at, child in enumerate(inner):
        if child.kind == "pipeline":
            return _piped(statement, *child.parts)
        if child.field == "right":
            return _group("list", statement, inner[at - 1], child)
    return statement


def _piped(first: Node, *rest: Node) -> Node:
    if first.kind == "list" and rest:
        return _group("list", *first.children[:-1], _piped(first.children[-1], *rest))
    return _group("pipeline", first, *rest)
