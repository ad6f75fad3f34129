"""The schema for others to read: JSON Schema for editors, and the manual's reference page."""

import inspect
import json
from importlib.resources import files
from string import Template
from typing import Any

from llm_users import limits
from llm_users.config.explain import sections_in
from llm_users.config.lengths import DISTRIBUTIONS
from llm_users.config.schema import Config
from llm_users.config.target import AUTO
from llm_users.config.values import Section
from llm_users.config.workload import IN_PLACE, Scenario
from llm_users.datatypes.api import api_names
from llm_users.datatypes.untyped import WireObject

_FIXED: WireObject = {
    "type": "object",
    "properties": {"dist": {"const": "fixed"}, "value": {"type": "integer", "minimum": 1}},
    "required": ["value"],
    "additionalProperties": False,
}
_WEIGHTS: WireObject = {"type": "object", "additionalProperties": {"type": "number", "minimum": 0}}
_WORDS = {"integer": "whole number", "string": "text", "boolean": "true, false", "object": "mapping"}


def json_schema() -> WireObject:
    """The schema of a file as it is written, which allows more spellings than a loaded Config has."""
    schema = _loosen(Config.model_json_schema())
    sections = schema["$defs"]
    for section, key, spelling in (
        ("Choice", "values", _WEIGHTS),
        ("Empirical", "histogram", _WEIGHTS),
        ("Empirical", "histogram", {"type": "array", "items": {"type": "array"}}),
    ):
        strict = sections[section]["properties"][key]
        about = strict.pop("description")
        sections[section]["properties"][key] = {"anyOf": [strict, spelling], "description": about}
    sections["Target"]["properties"]["api"]["anyOf"] = [{"enum": [AUTO, *api_names()]}, {"type": "string"}]
    for key in ("users", "rate"):
        forms = sections["Load"]["properties"][key]["anyOf"]
        forms.append({"type": "array", "items": forms[0]})
    sections["Target"]["properties"]["headers"]["additionalProperties"] = {
        "type": ["string", "number", "boolean"]
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "llm-users config"}


def _loosen(node: Any) -> Any:
    """`dist` may be left out, so a length may fit more than one distribution."""
    if isinstance(node, list):
        return [_loosen(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _loosen(value) for key, value in node.items() if key not in ("title", "discriminator")}
    if options := node.pop("oneOf", None):
        node["anyOf"] = [*options, _FIXED] if {"$ref": "#/$defs/Normal"} in options else options
    return node


def markdown() -> str:
    """docs/config.md: the prose of reference.md, with tables made from the schema and the limits."""
    schema = json_schema()
    return Template(files(__package__).joinpath("reference.md").read_text("utf-8")).safe_substitute(
        keys="\n\n".join([_table(Config, schema, "## Top level"), *_tables_below(Config, schema, "")]),
        **{
            name: f"{value // limits.MIB} MiB" if name.endswith("BYTES") else f"{value:,}"
            for name, value in vars(limits).items()
            if name.isupper()
        },
    )


def _has_table(section: type[Section], key: str) -> bool:
    """Lengths and pauses are told in words. Scenarios and further targets repeat keys that have a table."""
    inner = next(sections_in(section.model_fields[key].annotation), None)
    return (
        bool(inner)
        and inner not in DISTRIBUTIONS.values()
        and section is not Scenario
        and key not in ("targets", "think_time")
    )


def _tables_below(section: type[Section], schema: WireObject, above: str) -> list[str]:
    tables = []
    for name, field in section.model_fields.items():
        if _has_table(section, name):
            inner = next(sections_in(field.annotation))
            tables.append(_table(inner, schema, f"{'###' if above else '##'} {above}{name}"))
            tables += _tables_below(inner, schema, f"{above}{name}.")
    return tables


def _table(section: type[Section], schema: WireObject, heading: str) -> str:
    properties = schema["$defs"].get(section.__name__, schema)["properties"]
    rows = [
        heading,
        "",
        inspect.getdoc(section) or "",
        "",
        "| key | value | default | meaning |",
        "|---|---|---|---|",
    ]
    inherited = [name for name, field in section.model_fields.items() if field.description == IN_PLACE]
    for name, field in section.model_fields.items():
        if name not in inherited and not _has_table(section, name):
            default = "required" if field.is_required() else _default(properties[name].get("default"))
            rows.append(f"| `{name}` | {_kind(properties[name])} | {default} | {field.description} |")
    if inherited:
        rows.append(f"| {', '.join(f'`{name}`' for name in inherited)} | | | {IN_PLACE} |")
    return "\n".join(rows)


def _default(value: Any) -> str:
    if value is None or value in ([], {}):
        return ""
    return f"`{json.dumps(value).strip(chr(34)).removesuffix('.0')}`"


def _kind(schema: WireObject) -> str:
    options = [option for option in schema.get("anyOf", []) if option.get("type") != "null"]
    if _FIXED in options:
        return "[length](#lengths)"
    if "x-kind" in schema:
        return str(schema["x-kind"])
    if options:
        return ", ".join(dict.fromkeys(", ".join(map(_kind, options)).split(", ")))
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return ", ".join(map(_default, choices))
    kind = schema.get("type", "object")
    return "list" if kind == "array" else _WORDS.get(kind, str(kind))
