"""Follows statements. Where a condition is unknown it follows both ways, and merges the variables that they leave."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import count, pairwise
from typing import NamedTuple

from moesim.interop.launch.shell import conditions
from moesim.interop.launch.shell.assignments import assign, declare
from moesim.interop.launch.shell.expansion import Expander
from moesim.interop.launch.shell.syntax import Node, ShellSyntaxError, parse, words_of
from moesim.interop.launch.shell.unknowns import OPAQUE, Truth, both, either, marks, negated, without_marks
from moesim.interop.launch.shell.variables import ARGUMENTS, OUTPUT, SHIFTED, STATEMENT_WORK, State, Variables, as_array

MAX_WHILE_TURNS = 1000
TURNS_IN_DOUBT = 2
"""Of a loop whose length is unknown. The second shows what depends on the first."""

Action = Callable[[], Truth]


class Jump(NamedTuple):
    kind: str
    """exit, return, break or continue."""
    loops: int = 1


class _Path(NamedTuple):
    """A branch that has jumped, and waits to be merged where it lands."""

    jump: Jump
    state: State
    cause: str
    status: Truth


@dataclass
class Shell:
    variables: Variables
    run_command: Callable[["Shell", list[str], Node], Truth]
    """Takes every simple command other than a function or a test."""
    functions: dict[str, Action] = field(default_factory=dict)
    doubt: str = ""
    """What decides whether the current statement runs."""
    jump: Jump | None = None
    last_exit: Node | None = None
    launches: int = 0
    input: str = OPAQUE
    _waiting: list[_Path] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.expander = Expander(self.variables, self._output_of)

    def run_text(self, text: str) -> Truth:
        # The parser's time grows with the square of a pipeline's length.
        self.variables.spend(4 * len(text) + text.count("|") ** 2 // 4 + STATEMENT_WORK)
        self.variables.option_lists.update(re.findall(r"""(?<!\w)(\w++)\+?=[("'\s\\]*+--""", text))
        return self.run(parse(text))

    def run(self, node: Node) -> Truth:
        self.variables.spend(STATEMENT_WORK)
        with self.variables.deeper():
            status = self._statement(node)
        self.variables.state["?"] = {"0": status if isinstance(status, str) else "0" if status else "1"}
        return status

    def write(self, text: str) -> None:
        """To standard output, which matters only while it is captured."""
        if OUTPUT in self.variables.state:
            self.variables.set_text(OUTPUT, self.variables.text(OUTPUT) + text)

    def subshell(self, action: Action) -> Truth:
        """Only output and files outlast it."""
        before, functions = self.variables.snapshot(), dict(self.functions)
        status = self.until(("exit", "return", "break", "continue"), action)
        written = {name: value for name, value in self.variables.state.items() if name.startswith(OUTPUT)}
        self.variables.state, self.functions = before | written, functions
        return status

    def until(self, kinds: Sequence[str], action: Action) -> Truth:
        """Runs an action at whose end these kinds of jump land."""
        earlier = len(self._waiting)
        status = action()
        paths, self._waiting = self._waiting[earlier:], self._waiting[:earlier]
        self.jump = _after_landing(self.jump, kinds)
        for path in paths:
            if jump := _after_landing(path.jump, kinds):
                self._waiting.append(path._replace(jump=jump))
            else:
                status = self._join(None, path.state, path.cause, path.status, status)
        return status

    @contextmanager
    def with_arguments(self, arguments: list[str], command: Node) -> Iterator[None]:
        # `main "$@"` passes on the script's own arguments, which may not have been given.
        passes_on = not arguments and re.search(r"\$\{?[@*]", command.text)
        with self.variables.scope(*(() if passes_on else (ARGUMENTS, SHIFTED))):
            self.variables.state[ARGUMENTS] = as_array(arguments)
            yield

    def _statement(self, node: Node) -> Truth:
        match node.kind:
            case "command":
                return self._command(node, [])
            case "redirected":
                return self._redirected(node.children[0], node.children[1:])
            case "variable_assignment":
                self.variables.state["substitution status"] = {"0": "0"}
                assign(self.expander, node)
                status = self.variables.text("substitution status")
                return marks(status) or status == "0"
            case "declaration_command":
                declare(self.expander, node)
            case "unset_command":
                return self._call(["unset", *self.expander.fields(words_of(node.parts))], node)
            case "function_definition":
                self._define(node.fields("name")[0].text, partial(self.run, node.fields("body")[0]))
            case "list":
                left, sign, right = node.children
                rest, same = partial(self.run, right), lambda: sign.kind == "||"
                return self._branch(partial(self.run, left), *((rest, same) if sign.kind == "&&" else (same, rest)))
            case "negated_command":
                return negated(self.run(node.parts[0]))
            case "pipeline":
                return self._pipeline(node.parts)
            case "subshell":
                return self.subshell(partial(self._sequence, node.children))
            case "if_statement":
                return self._if([node, *(part for part in node.parts if part.kind in ("elif_clause", "else_clause"))])
            case "case_statement":
                items = [part for part in node.parts if part.kind == "case_item"]
                return self._case(self.expander.text(words_of(node.fields("value"))[0]), items)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return self.until(("break",), partial(self._for if node.kind == "for_statement" else self._while, node))
            case "compound_statement" if node.text.startswith("(("):
                return self._is_nonzero(node, node.start + 2, node.end - 2)
            case "program" | "compound_statement" | "do_group" | "variable_assignments":
                return self._sequence(node.children)
            case _:
                return self.variables.unknown_result(node.text)
        return True

    def _sequence(self, nodes: Sequence[Node]) -> Truth:
        status: Truth = True
        for node, following in zip(nodes, [*nodes[1:], None], strict=False):
            if node.named and not self.jump:
                in_background = following is not None and following.kind == "&"
                status = self.subshell(partial(self.run, node)) if in_background else self.run(node)
        return status

    def _branch(self, condition: Action, if_true: Action, if_false: Action) -> Truth:
        tests = self.variables.emptiness_tests
        truth = condition()
        if self.jump:
            return truth
        if isinstance(truth, str):
            return self._either(truth, if_true, if_false)
        taken, other = (if_true, if_false) if truth else (if_false, if_true)
        if self.variables.emptiness_tests == tests:
            return taken()
        before, launches = self.variables.snapshot(), self.launches
        status = taken()
        if self.jump == Jump("exit") and self.launches == launches:
            # A check for a missing argument or variable, which a real run passes.
            self.variables.state, self.jump = before, None
            return other()
        return status

    def _either(self, cause: str, first: Action, second: Action) -> Truth:
        before, doubt = self.variables.snapshot(), self.doubt
        self.doubt = marks(doubt, cause)
        first_status = first()
        jump, state = self.jump, self.variables.state
        self.jump, self.variables.state = None, before
        second_status = second()
        self.doubt = doubt
        return self._join(jump, state, cause, first_status, second_status)

    def _join(self, jump: Jump | None, state: State, cause: str, status: Truth, own_status: Truth) -> Truth:
        """Joins another path with the current one."""
        if jump == self.jump:
            self.variables.merge(state, cause)
            return status if status == own_status else marks(cause, str(status), str(own_status))
        if jump is None:
            jump, self.jump = self.jump, None
            state, self.variables.state = self.variables.state, state
            status, own_status = own_status, status
        assert jump
        self._waiting.append(_Path(jump, state, marks(self.doubt, cause), status))
        return own_status

    def _if(self, clauses: list[Node]) -> Truth:
        if not clauses:
            return True
        nodes = [child for child in clauses[0].children if child.kind not in ("elif_clause", "else_clause")]
        if clauses[0].kind == "else_clause":
            return self._sequence(nodes)
        then = next(at for at, node in enumerate(nodes) if node.kind == "then")
        condition, body = partial(self._sequence, nodes[:then]), partial(self._sequence, nodes[then:])
        with self.variables.deeper():
            return self._branch(condition, body, partial(self._if, clauses[1:]))

    def _case(self, subject: str, items: list[Node]) -> Truth:
        for at, item in enumerate(items):
            truth: Truth = False
            for word in words_of(item.fields("value")):
                truth = either(truth, conditions.matches(subject, self.expander.pattern(word), self.variables))
            if truth is False:
                continue
            body = partial(self._case_body, subject, items[at:])
            if isinstance(truth, str):
                with self.variables.deeper():
                    return self._either(truth, body, partial(self._case, subject, items[at + 1 :]))
            return body()
        return True

    def _case_body(self, subject: str, items: list[Node]) -> Truth:
        status = self._sequence([child for child in items[0].children if child.field != "value"])
        ending = items[0].children[-1].kind
        if ending not in (";&", ";;&") or len(items) == 1:
            return status
        with self.variables.deeper():
            return (self._case_body if ending == ";&" else self._case)(subject, items[1:])

    def _for(self, node: Node) -> Truth:
        name, words = node.fields("variable")[0].text, words_of(node.fields("value"))
        has_list = any(child.kind == "in" for child in node.children)

        def turn(item: str) -> Truth:
            self.variables.set_text(name, self.variables.unknowns.named_after(name, item))
            return self.until(("continue",), partial(self.run, node.fields("body")[0]))

        items = self.expander.fields(words) if has_list else self.variables.arguments()
        if node.children[0].kind == "select" or any(re.search(r"""^[^"'{(]*[*?]""", word.text) for word in words):
            items = [self.variables.unknown_output(" ".join(word.text for word in words))]
        for item in items:
            if self.jump:
                break
            if item and not without_marks(item):  # it may stand for any number of items
                self._repeat_in_doubt(marks(item), partial(turn, marks(item)))
            else:
                turn(item)
        return True

    def _while(self, node: Node) -> Truth:
        condition: Action = partial(self._sequence, node.fields("condition"))
        step: Action = lambda: True  # noqa: E731
        if node.kind == "c_style_for_statement":
            first, second = [child for child in node.children if child.kind == ";"][:2]
            closing = next(child for child in node.children if child.kind == "))")
            self._is_nonzero(node, node.children[1].end, first.start)
            condition = partial(self._is_nonzero, node, first.end, second.start)
            step = partial(self._is_nonzero, node, second.end, closing.start)

        def turn() -> Truth:
            self.until(("continue",), partial(self.run, node.fields("body")[0]))
            return True if self.jump else step()

        earlier_jumps = len(self._causes_of_jumps())
        for turns in count():
            truth = negated(condition()) if node.children[0].kind == "until" else condition()
            if truth is False or self.jump:
                break
            jumps = self._causes_of_jumps()[earlier_jumps:]
            if turns == MAX_WHILE_TURNS or (jumps and turns >= TURNS_IN_DOUBT and self.launches):  # a loop of retries
                truth = marks(str(truth), *jumps)
                truth = truth or self.variables.unknown_result(node.text.partition("\n")[0])
            if isinstance(truth, str):
                self._repeat_in_doubt(truth, turn)
            if truth is not True:
                break
            before = self.variables.snapshot()
            turn()
            if self.jump or self.variables.state == before:
                break
        return True

    def _repeat_in_doubt(self, cause: str, turn: Action) -> None:
        for _ in range(TURNS_IN_DOUBT):
            if not self.jump:
                self._either(cause, turn, lambda: True)

    def _is_nonzero(self, node: Node, start: int, end: int) -> Truth:
        value = self.expander.number(node, start, end) if node.source[start:end].strip() else "1"
        return marks(value) or value != "0"

    def _causes_of_jumps(self) -> list[str]:
        """Of the branches that skip the current statement and go on later."""
        self.variables.spend(len(self._waiting))
        return [path.cause for path in self._waiting if path.jump.kind != "exit"]

    def _define(self, name: str, body: Action) -> None:
        doubt = marks(self.doubt, *self._causes_of_jumps())
        if doubt and name in self.functions:
            body = partial(self._either, doubt, body, self.functions[name])
        self.functions[name] = body

    def _command(self, node: Node, further_words: Iterable[Node]) -> Truth:
        words = words_of([*node.fields("name", "argument"), *further_words])
        if words and words[0].text == "[[":
            texts = [
                self.expander.pattern(word) if before.text in conditions.PATTERN_OPERATORS else self.expander.text(word)
                for before, word in pairwise(words[:-1])
            ]
            return conditions.evaluate(texts, self.variables, node.text)
        fields = self.expander.fields(words)
        action = partial(self._call, fields, node)
        if redirects := [part for part in node.parts if part.kind.endswith("_redirect")]:
            action = partial(self._with_redirects, redirects, action)
        assignments = [part for part in node.parts if part.kind == "variable_assignment"]
        if not assignments:
            return action()
        with self.variables.scope():
            for assignment in assignments:
                assign(self.expander, assignment, local=bool(fields), attributes="x" if fields else "")
            return action()

    def _call(self, words: list[str], node: Node) -> Truth:
        if not words:
            return True
        if words[0] == "time":
            return self._call(words[2:] if words[1:2] == ["-p"] else words[1:], node)
        if words[0] in ("[", "test"):
            return conditions.evaluate(words[1 : -1 if words[0] == "[" else None], self.variables, node.text)
        if words[0] not in self.functions:
            return self.run_command(self, words, node)
        with self.with_arguments(words[1:], node):
            return self.until(("return",), self.functions[words[0]])

    def _redirected(self, body: Node, redirects: Sequence[Node]) -> Truth:
        # The grammar takes the arguments that follow a redirect for more of its targets.
        further = [word for each in redirects for word in words_of(each.fields("destination"))[1:]]
        further += [word for each in redirects for word in each.fields("argument")]
        action = partial(self._command, body, further) if body.kind == "command" else partial(self.run, body)
        return self._with_redirects(redirects, action)

    def _with_redirects(self, redirects: Sequence[Node], action: Action) -> Truth:
        given, target, appends = self.input, None, False
        for redirect in redirects:
            if redirect.kind == "heredoc_redirect":
                given = self._heredoc({child.kind: child for child in redirect.children})
            elif redirect.kind == "herestring_redirect":
                given = self.expander.text(words_of(redirect.parts[-1:])[0]) + "\n"
            elif redirect.text.startswith("<"):
                given = OPAQUE
            elif re.match("[1&]?>", redirect.text) and (targets := words_of(redirect.fields("destination"))):
                target, appends = self.expander.text(targets[0]), bool(re.match("[1&]?>>", redirect.text))
        if target is None:
            return self._with_input(given, action)
        status, output = self._captured(partial(self._with_input, given, action))
        self.variables.write_file(target, output, appends)
        return status

    def _heredoc(self, parts: Mapping[str, Node]) -> str:
        if not (body := parts.get("heredoc_body")):
            return ""
        text = (
            body.text if re.search(r"""['"\\]""", parts["heredoc_start"].text) else self.expander.text(body, "heredoc")
        )
        return re.sub(r"(?m)^\t+", "", text) if "<<-" in parts else text

    def _with_input(self, text: str, action: Action) -> Truth:
        outer, self.input = self.input, text
        try:
            return action()
        finally:
            self.input = outer

    def _captured(self, action: Action) -> tuple[Truth, str]:
        with self.variables.scope(OUTPUT):
            self.variables.set_text(OUTPUT, "")
            return action(), self.variables.text(OUTPUT)

    def _pipeline(self, stages: list[Node]) -> Truth:
        text, statuses = self.input, []
        for stage in stages:
            run = partial(self._with_input, text, partial(self.subshell, partial(self.run, stage)))
            status, text = self._captured(run)
            statuses.append(status)
        self.write(text)
        return reduce(both, statuses) if self.variables.has("p", "set") else statuses[-1]

    def _output_of(self, substitution: str) -> str:
        code = re.sub(r"\\([$`\\])", r"\1", substitution[1:-1]) if substitution[0] == "`" else substitution[2:-1]

        def run() -> Truth:
            try:
                return self.run_text(f"cat {code}" if code.lstrip().startswith("<") else code)
            except ShellSyntaxError:
                self.write(OPAQUE)
                return self.variables.unknown_result(code)

        status, output = self._captured(partial(self.subshell, run))
        self.variables.state["substitution status"] = {"0": status if isinstance(status, str) else str(int(not status))}
        return self.variables.unknown_output(substitution) if OPAQUE in output else output.rstrip("\n")


def _after_landing(jump: Jump | None, kinds: Sequence[str]) -> Jump | None:
    """What is left of a jump at the end of a block: `break 2` goes on as `break 1`."""
    if jump and jump.loops > 1 and "exit" not in kinds:
        return jump._replace(loops=jump.loops - 1) if "break" in kinds else jump
    return None if jump is None or jump.kind in kinds else jump
