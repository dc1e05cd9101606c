"""Writes the reference pages and the JSON Schemas from the code. A test fails when they are out of date."""

import inspect
import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from typer.main import get_command

from moesim.base.units import setting
from moesim.cli import app
from moesim.hardware.topology import Slowdown, Topology, topology_presets
from moesim.model.architecture import Model
from moesim.model.layers import KINDS
from moesim.model.load import Derivation, model_presets
from moesim.routing.spec import POLICIES, Routing
from moesim.scenario.scenario import ScenarioFile
from moesim.scenario.serving import ServingFile
from moesim.serve.fields import Deployment, Workload
from moesim.software.frameworks import FRAMEWORKS, release_of
from moesim.train.budget.fields import Budget, Phase, Ramp
from moesim.train.plan.fields import SWITCHES, Plan

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Written by `python scripts/reference.py`. -->"
_WORDS = {"integer": "whole number", "string": "text", "boolean": "true, false", "number": "number", "array": "list"}


def _table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _properties(record: type[BaseModel]) -> dict[str, Any]:
    """Each field's schema, with references resolved and bounds under JSON Schema's names."""
    schema = record.model_json_schema()
    bounds = {"gt": "exclusiveMinimum", "ge": "minimum", "le": "maximum"}

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(each) for each in node]
        if not isinstance(node, dict):
            return node
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] | node if "$ref" in node else node
        return {bounds.get(key, key): plain(value) for key, value in node.items() if key not in ("$ref", "title")}

    return {name: plain(each) for name, each in schema["properties"].items() if not record.model_fields[name].exclude}


def _values(schema: dict[str, Any]) -> str:
    schema = schema | schema.get("anyOf", [{}])[0]
    if names := schema.get("enum") or schema.get("items", {}).get("enum"):
        return ("any of " if "items" in schema else "") + ", ".join(f"`{name}`" for name in names)
    limit = f" up to {schema['maximum']:,}" if schema.get("maximum", 1e18) < 1e18 else ""
    return _WORDS.get(schema.get("type", ""), "") + limit


def _fields(*records: type[BaseModel], without: Container[str] = ()) -> str:
    rows = []
    for record in records:
        for name, schema in _properties(record).items():
            if name in without:
                continue
            field = record.model_fields[name]
            default = "required" if field.is_required() else setting(None if field.default_factory else field.default)
            rows.append([f"`{name}`", _values(schema), default, field.description or ""])
    return _table(["Field", "Values", "Default", "Meaning"], rows)


def _kinds() -> str:
    """A kind that extends another lists only the fields that it adds."""
    sections = []
    for name, kind in KINDS.items():
        inherited = {field for base in kind.__mro__[1:] if base in KINDS.values() for field in _properties(base)}
        sections += [f"## `{name}`", inspect.cleandoc(kind.__doc__ or ""), _fields(kind, without=inherited)]
    return "\n\n".join(sections)


def _part_schema() -> dict[str, Any]:
    """Without `kind`, an entry changes some sizes of the base's part."""
    kinds = []
    for name, kind in KINDS.items():
        required = tuple(field for field, about in kind.model_fields.items() if about.is_required())
        is_kind = {"properties": {"kind": {"const": name}}, "required": ["kind"]}
        kinds.append({"if": is_kind, "then": _object({"kind": {}} | _properties(kind), required)})
    return {"type": "object", "properties": {"kind": {"enum": list(KINDS)}}, "allOf": kinds}


def _software() -> str:
    """Each framework's defaults, with those of its older releases."""
    rows = []
    for name, framework in FRAMEWORKS.items():
        usual = release_of(name, "latest").defaults
        cells = []
        for switch in SWITCHES:
            older = [
                f"before {date}: {setting(tuple(value) if isinstance(value, list) else value)}"
                for date, changes in sorted(framework.before.items(), reverse=True)
                if (value := changes.get("defaults", {}).get(switch)) is not None
            ]
            cells.append("<br>".join([setting(usual.get(switch, Plan.model_fields[switch].default)), *older]))
        rows.append(cells)
    return _table(
        ["Switch", *FRAMEWORKS], [[f"`{switch}`", *own] for switch, *own in zip(SWITCHES, *rows, strict=True)]
    )


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    return ", ".join(parameter.opts + parameter.secondary_opts)


def _commands(command: Any, name: str) -> list[str]:
    if hasattr(command, "commands"):
        return [part for key, each in command.commands.items() for part in _commands(each, f"{name} {key}")]
    rows = [
        [
            f"`{_spelling(each)}`",
            "required" if each.required else setting(each.default or None),
            each.help or "",
        ]
        for each in command.params
    ]
    return [f"## {name}", " ".join(command.help.split()), _table(["Argument", "Default", "Meaning"], rows)]


def _object(properties: dict[str, Any], required: tuple[str, ...] = ()) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _schemas() -> tuple[dict[str, Any], dict[str, Any]]:
    def named(names: Any) -> dict[str, Any]:
        return {"anyOf": [{"enum": list(names)}, {"type": "string"}]}

    def either(field: dict[str, Any], names: Any, fields: dict[str, Any]) -> dict[str, Any]:
        return field | {"anyOf": [*named(names)["anyOf"], fields]}

    cluster = _properties(Topology) | {"base": named(topology_presets())}
    cluster["constants"] = {"type": "object", "additionalProperties": {"type": "number"}}
    cluster["slow"] = {"anyOf": [cluster["slow"], cluster["slow"]["items"]]}
    cluster["topology_conf"] = {"type": "string", "description": "Slurm's topology.conf, which gives `leaf_hosts`."}
    cluster["allocation"]["type"] = ["string", "array"]
    cluster["oversubscription"]["type"] = ["number", "string"]
    plan = _properties(Plan)
    for name in ("recompute", "cuda_graphs"):
        plan[name] = either({"description": plan[name]["description"]}, plan[name]["items"]["enum"], plan[name])
    plan["release"]["type"] = ["string", "integer"]
    top = _properties(ScenarioFile) | {"plan": _object(plan, ("global_batch",))}
    model = _properties(Model) | _properties(Derivation) | {"base": named(model_presets())}
    model["parts"] |= {"default": {}, "additionalProperties": _part_schema()}
    for name in ("pattern", "mtp_pattern"):
        model[name]["type"] = ["array", "string"]
    top["model"] = either(top["model"], model_presets(), _object(model))
    top["topology"] = either(top["topology"], topology_presets(), _object(cluster))
    top["routing"] = either(top["routing"], POLICIES, _object(_properties(Routing)))
    budget, ramp, phase = map(_properties, (Budget, Ramp, Phase))
    for tokens in (top["train_tokens"], ramp["tokens"], phase["tokens"]):
        tokens.pop("anyOf", None)
        tokens["type"] = ["number", "string"]  # YAML 1.1 reads 1e12 as text
    phase["name"]["type"] = ["string", "number"]
    budget["ramp"] = {"description": budget["ramp"]["description"]} | _object(ramp, ("start_batch", "tokens"))
    budget["phases"]["items"] = _object(phase)
    top["budget"] = {"description": top["budget"]["description"]} | _object(budget)
    serve = _properties(Deployment)
    serve["release"]["type"] = ["string", "integer"]
    serving = _properties(ServingFile) | {name: top[name] for name in ("model", "topology", "routing")}
    serving |= {"serve": _object(serve), "workload": _object(_properties(Workload))}
    needed = ("model", "topology", "gpus")
    is_serving = {"anyOf": [{"required": ["serve"]}, {"required": ["workload"]}]}
    scenario = {"if": is_serving, "then": _object(serving, needed), "else": _object(top, (*needed, "plan"))}
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return draft | scenario, draft | _object(cluster)


def pages() -> dict[Path, str]:
    text = Path(__file__).with_name("reference.md").read_text(encoding="utf-8")
    scenario, topology = text.format(
        notice=NOTICE,
        top=_fields(ScenarioFile),
        plan=_fields(Plan),
        software=_software(),
        model=_fields(Derivation, Model),
        routing=_fields(Routing),
        budget=_fields(Budget),
        ramp=_fields(Ramp),
        phase=_fields(Phase),
        topology=_fields(Topology),
        serving=_fields(ServingFile, without=("version", "name", "model", "topology")),
        serve=_fields(Deployment),
        workload=_fields(Workload),
        slow=_fields(Slowdown),
        models=", ".join(f"`{name}`" for name in model_presets()),
        topologies=", ".join(f"[`{name}`](../topologies/{name}.yaml)" for name in topology_presets()),
    ).split("\n---\n\n")
    preface = (
        "With `--json` a command prints one JSON object and nothing else on standard output. Bad input exits 2. A plan "
        "that does not fit in memory is a result, not an error. [Output files and caveats](outputs.md) says what a "
        "command may replace."
    )
    commands = "\n\n".join(["# Commands", NOTICE, preface, *_commands(get_command(app), "moesim")]) + "\n"
    schemas = (json.dumps(schema, indent=1) + "\n" for schema in _schemas())
    layers = Path(__file__).with_name("layers.md").read_text(encoding="utf-8").format(notice=NOTICE, kinds=_kinds())
    names = ("scenario.md", "topology.md", "cli.md", "layers.md", "scenario.schema.json", "topology.schema.json")
    texts = (scenario, topology, commands, layers, *schemas)
    return dict(zip((ROOT / "docs" / name for name in names), texts, strict=True))


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
