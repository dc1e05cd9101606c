"""Scripts that this file generates are run by bash and followed by moesim. Both must pass the same arguments."""

import os
import random
import subprocess

import pytest

from moesim.interop.launch.script import Script
from moesim.interop.launch.shell.unknowns import marks

SCRIPTS = int(os.environ.get("MOESIM_BASH_SCRIPTS", "120"))
NUMBERS, TEXTS = "ABC", "ST"
START = "A=1 B=2 C=3 S=a.b T='x y' L=(p q)\ndeclare -A M=([k]=5 [j]=6)\nf() { :; }\n"
END = '\nrecord train.py --num-layers $A ${B} "$C" "$S" $T "${L[@]}" ${#L[@]} ${M[k]} "$@"\n'


class Generator:
    def __init__(self, seed, hidden):
        self.random, self.hidden = random.Random(seed), hidden

    def fill(self, forms, depth=0):
        pick = self.random.choice
        parts = {
            "n": lambda: pick(NUMBERS),
            "t": lambda: pick(TEXTS),
            "d": lambda: str(self.random.randint(1, 4)),
            "e": lambda: self.fill(SUMS if depth < 4 else SUMS[:3], depth + 2),
            "w": lambda: self.fill(WORDS, depth + 1),
            "c": lambda: self.fill(TESTS + self.hidden, depth + 1),
            "s": lambda: self.fill(SIMPLE + BLOCKS if depth < 2 else SIMPLE, depth + 1),
            "p": lambda: self.fill(SIMPLE, depth + 1),
            "i": lambda: f"i{depth}",
        }
        first, *rest = pick(forms).split("§")
        return first + "".join(parts[part[0]]() + part[1:] for part in rest)

    def script(self):
        return START + "\n".join(self.fill(SIMPLE + BLOCKS) for _ in range(8)) + END


SUMS = [
    "§d",
    "§n",
    "$§n",
    "§e + §e",
    "§e * §e",
    "-§d + §e",
    "(§e - §e) / §d",
    "§e % §d",
    "§e < §e ? §e : §e",
    "2 ** §d",
]
WORDS = [
    "v§d", "$§n-$§n/${§n}_$§n.e", '"$§t §d"', "'$§t'", "${U:-§d}", '${§t:+"y z"}', "${§t%.*}", "${§t#*.}", "${§t/a/bb}",
    "${§t^^}", "${§t:1:2}", "${#§t}", "$((§e))", "$(echo $§n)", "`echo §d`x`echo $§n`", '"${L[*]}"', "${L[1]}", "a\\ b",
    '"${1:-none}"', "${U:-$((§e))}", '"a\\"b\\$"', "$(expr $§n + §d)", '"$(printf "%s-" $§n §d)"', "a\\\nb", '""',
    "${§t//[a.]/z}", "${§t/?./-}", '"$(seq §d)"', "$[§e]", "$'a\\tb'",
]  # fmt: skip
TESTS = [
    "[ $§n -gt §d ]", '[ "$§t" = a.b ]', "[[ $§t == a* || $§n -le §d ]]", "(( §e > §d ))", '[ -z "$§t" ]',
    "! [ x$§n = x§d ]", '[ $§n -ne §d -a -n "$§t" ]', "true", "[[ ! ( $§n -eq §d ) && -n $§t ]]", "test $# -ge 2",
]  # fmt: skip
SIMPLE = [
    "§n=$((§e))", "((§n += §d))", "((§n++))", 'let "§n = §e"', "§t=§w", "§t+=§w", "export §t=§w", "L+=(§w §w)",
    "L=(§w)", "L[1]=§w", "M[k]=§d", "f §w §d", "§n=§d true", "eval '§n=§d'", "set -- §w §d", "shift", ": ${§t:=§d}",
    "§n=§d | cat", 'L=("${L[@]:1}" {1..2})', "§t=$(cat <<END\n$§n $((§e)) \\$x\nEND\n)",
    "L=({a..c} {e..d})", "read -r §n §t <<< '§d x'", "IFS=, read -ra L <<< §d,§d", "command export §n=§d",
    "{ echo §n=§d > vars; . ./vars; }", "{ R=§n; §t=${!R}; }", "{ L=(a b c); unset L[2]; }", "printf -v §t %s. §w",
]  # fmt: skip
BLOCKS = [
    "if §c; then §s; fi", "if §c\nthen §s\nelif §c; then §s\nelse §s; fi", "§c && §p || §p", "( §s )", "{ §s; } >&2",
    "case $§n in 1|2) §s;; 3) §s;& *) §s;; esac", "for §i in 1 2; do §s; §c && continue; §s; done",
    "for ((§i = 0; §i < 3; §i++)); do §c && break; §s; done", "§i=0; while [ $§i -lt 2 ]; do §s; §i=$((§i + 1)); done",
    'g() { local §n=§d; §t="$1"; §c && return; §n=§d; }; f() { g "$@"; §n=§d; }',
]  # fmt: skip


def by_bash(script, folder, succeeds=True):
    functions = f'record() {{ printf "%s\\0" "$@"; }}\nprobe() {{ {str(succeeds).lower()}; }}\n'
    command = ["bash", "-fc", functions + script, "bash", "one", "t wo"]
    output = subprocess.run(command, capture_output=True, text=True, cwd=folder, env={"PATH": os.environ["PATH"]})
    return output.stdout.split("\0")[1:-1]


def by_moesim(script, **fixed):
    return Script(None, fixed, False).find_launch(script, ["one", "t wo"]).arguments


@pytest.mark.parametrize("first", range(3))
def test_arguments_are_those_that_bash_passes(first, tmp_path):
    for seed in range(first, SCRIPTS, 3):
        script = Generator(seed, []).script()
        assert by_moesim(script) == by_bash(script, tmp_path), script


def test_an_unknown_condition_is_never_guessed(tmp_path):
    differing = 0
    for seed in range(SCRIPTS // 2):
        script = Generator(seed, ["probe"] * 8).script()
        outcomes = {answer: by_bash(script, tmp_path, answer == "true") for answer in ("true", "false")}
        followed = by_moesim(script)
        known = next((at for at, word in enumerate(followed) if marks(word)), None)
        differing += outcomes["true"] != outcomes["false"]
        for answer, arguments in outcomes.items():
            assert followed[:known] == arguments[:known], script
            assert by_moesim(script, result_of_probe=answer) == arguments, script
    assert differing > SCRIPTS // 20
