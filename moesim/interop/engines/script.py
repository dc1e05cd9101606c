"""One bash script for the whole service. Its first argument says which part to start."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from moesim.base.documents import to_comments
from moesim.interop.engines import sglang
from moesim.interop.engines.commands import ROUTER_HOST, ROUTER_PORT, Command, option_lines, quoted
from moesim.interop.engines.load import Load
from moesim.interop.engines.nodes import Server
from moesim.routing.placement_files import write_placement_file
from moesim.serve.pools import Pool
from moesim.serve.service import Service

STARTUP_S = 1800  # for which the router waits, while servers load their weights
_POOL_NAMES = {"both": "server", "prefill": "prefill_server", "decode": "decode_server"}


def launch_script(name: str, service: Service, engine: ModuleType, servers: Sequence[Server], load: Load) -> str:
    """`engine` is the module that spells its commands."""
    nodes, leaders = servers[-1].node + 1, [server for server in servers if not server.node_rank]
    has_router = len(leaders) > 1
    usage = f"node {'0' if nodes == 1 else f'0..{nodes - 1}'} | {'router | ' if has_router else ''}benchmark"
    lines = [
        "#!/usr/bin/env bash",
        to_comments([f"{name}: {service.model.name} on {service.gpus} GPUs, for {engine.RELEASE}."]) + "#",
        f"# Usage: MODEL=checkpoint NODES='address ...' bash THIS_FILE {usage}",
        "# Further arguments go to the commands. The servers ask for no key: keep NODES on a private network.",
        "set -euo pipefail",
        "",
        *_settings(service, nodes, has_router),
    ]
    placed = [pool for pool in service.pools if engine is sglang and sglang.needs_placement_file(service, pool)]
    for pool in service.pools:
        lines += _function(_POOL_NAMES[pool.role], engine.pool_command(service, pool))
    lines += _node_function(engine, servers, bool(placed))
    front = [("host", ROUTER_HOST), ("port", ROUTER_PORT)]
    if has_router:
        workers = [("worker-urls", [leader.url for leader in leaders])]
        options = [
            *front,
            ("prometheus-host", ROUTER_HOST),
            ("policy", "round_robin"),
            ("worker-startup-timeout-secs", STARTUP_S),
            *(engine.pools_router_options(leaders) if service.prefill_pool else workers),
        ]
        lines += _function("router", Command(engine.ROUTER, options))
    else:
        front = [("host", leaders[0].host), ("port", leaders[0].port)]
    benchmark = engine.benchmark(load)
    lines += _function("benchmark", Command(benchmark.program, [*front, *benchmark.options]))
    if placed:
        lines += ["", "write_placements() {", *(_placement_writer(service, pool) for pool in placed), "}"]
    lines += [
        "",
        'case "${1:-}" in',
        f'  node | {"router | " if has_router else ""}benchmark) "$@" ;;',
        f'  *) echo "Usage: $0 {usage}" >&2; exit 2 ;;',
        "esac",
    ]
    return "\n".join(lines) + "\n"


def _settings(service: Service, nodes: int, has_router: bool) -> Iterator[str]:
    yield f': "${{MODEL:?Set it to the folder or hub name of the {service.serve.weights} checkpoint.}}"'
    yield f'read -r -d "" -a HOSTS <<< "${{NODES:-{"127.0.0.1" if nodes == 1 else ""}}}" || true'
    yield f"if (( ${{#HOSTS[@]}} != {nodes} )); then"
    yield f'  echo "Set NODES to the addresses of {nodes} node{"s" if nodes > 1 else ""}, with spaces between." >&2'
    yield "  exit 2"
    yield "fi"
    if has_router:
        yield "ROUTER_HOST=${ROUTER_HOST:-127.0.0.1}"


def _assignments(environment: Mapping[str, Any]) -> list[str]:
    return [f"{name}={quoted(value)}" for name, value in environment.items()]


def _function(name: str, command: Command) -> list[str]:
    """It ends in `exec`, so that a signal reaches the program."""
    words = [*_assignments(command.environment), f"exec {command.program}", *option_lines(command.options), '"$@"']
    return ["", f"{name}() {{", "  " + " \\\n    ".join(words), "}"]


def _node_function(engine: ModuleType, servers: Sequence[Server], has_placements: bool) -> Iterator[str]:
    yield from ("", "node() {", "  PIDS=()")
    stop = 'kill "${PIDS[@]}" 2>/dev/null || true'
    if has_placements:
        yield from ("  PLACEMENTS=$(mktemp -d)", f"  trap '{stop}; rm -r \"$PLACEMENTS\"' EXIT", "  write_placements")
    else:
        yield f"  trap '{stop}' EXIT"
    yield '  case "${1:-}" in'
    for node, on_node in groupby(servers, lambda server: server.node):
        yield f"    {node})"
        for server in on_node:
            own = engine.server_command(server)
            words = _assignments(own.environment)
            if len(server.gpus) < server.gpus_per_node:
                words.append(f"CUDA_VISIBLE_DEVICES={','.join(map(str, server.gpus))}")
            words += [_POOL_NAMES[server.pool.role], *option_lines(own.options), '"${@:2}" &']
            yield from (f"      {' '.join(words)}", '      PIDS+=("$!")')
        yield "      ;;"
    yield f'    *) echo "Give the number of this node in NODES, from 0 to {servers[-1].node}." >&2; exit 2 ;;'
    yield from ("  esac", '  for pid in "${PIDS[@]}"; do wait "$pid"; done', "}")


def _placement_writer(service: Service, pool: Pool) -> str:
    """The script holds the placement, so that no node needs a further file."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "placement.json")
        write_placement_file(path, service.costs(pool).prices.placed.placement.slots, service.model, pool.ep, "sglang")
        return f"  cat > {quoted(sglang.placement_variable(pool))} <<'END'\n{path.read_text(encoding='utf-8')}END"
