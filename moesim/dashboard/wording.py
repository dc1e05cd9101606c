"""The library's messages name the command line's remedies. Here they get the page's."""

import re
from collections.abc import Mapping

LACKS = "What the files lack"
"""The control that stands for `--set`, on a page of uploaded files."""
_IN_PAGE_WORDS = (
    (
        r"Change those fields with --set, or run `moesim search` with --set plan\.framework=(\w+)",
        r"Change those fields, or search with \1 as the framework",
    ),
    (
        r"Find one that does with `moesim search( --open all)?`, or export it as it is with --allow-oom",
        'Search for one that does, or turn on "Even if it does not fit"',
    ),
    (r"With --open all,", "With nothing held fixed,"),
    (r"Use --open all|Open fields with --open(, or pass --any-framework)?", "Hold fewer fields fixed"),
    (
        r"--(ttft|tpot)-ms ([\d.e+]*\d)( (?=--))?",
        lambda m: f"a {m[1].upper()} limit of {m[2]} ms{' and ' if m[3] else ''}",
    ),
    (r"`moesim search` looks", "The Search page looks"),
    (r"`moesim place` prices", "The Routing page prices"),
    (r"`moesim diagnose` says", "The Diagnose page says"),
    (r"`moesim budget` adds", '"The whole run" on the Plan page adds'),
    (r"Run `moesim place` again|run `moesim place` again", "Optimise the placement again"),
    (r"that `moesim simulate` shows", "in the sidebar"),
    (r"--framework (\w+)", r"\1"),
    (r",? or pass (--any-framework to search regardless|--open [\w,]+)", ""),
    (r"pass --exhaustive( and raise --max-simulations)?|raise --max-simulations", "search on the command line"),
    (r"Raise --max-simulations", "Set more of the plan, or search on the command line"),
    (r", or give --keep-repeats to `moesim trace`", ""),
    (r"Give --topology(, such as --topology \w+)?\.", "Choose its cluster."),
    (r"\. --topology chooses another", ". Choose another cluster for those"),
    (r", as in --vary \S+?\.(?=\s|$)", "."),
    (r"(Add|Give) --set ([\w.]+)=", r"Set \2 to "),
    (r"--set ([\w.]+)=", r"\1 set to "),
    (r" with --set\b", ""),
    (r"(?<=\. )Check the path\.", "Check its name, or upload it together with the scenario."),
)
_OF_TRACE_CONVERT = re.compile(r"(?<![\w-])--(pp|layout|model|experts)\b")
_AS_ASSIGNMENTS = {
    r"--gpus( N)?\b": "--set gpus=N",
    r"--topology( NAME)?\b": "--set topology=NAME",
    r"--set \S+=[\w-]+( --set \S+=[\w-]+)*": lambda found: f'{found[0].replace("--set ", "")} under "{LACKS}"',
    r"--set\b": f'"{LACKS}"',
}


def naming(controls: Mapping[str, str], message: str) -> str:
    """On a page of uploaded files. `controls` has its words for some patterns; other options become assignments."""
    for pattern, words in (*controls.items(), *_AS_ASSIGNMENTS.items()):
        message = re.sub(pattern, words, message)  # type: ignore[call-overload]
    return message


def in_page_words(message: str) -> str:
    for pattern, words in _IN_PAGE_WORDS:
        message = re.sub(pattern, words, message)
    if _OF_TRACE_CONVERT.search(message) and "trace convert" not in message:
        message += " Those are options of `moesim trace convert`, whose output can be uploaded here."
    return message
