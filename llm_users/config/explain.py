"""pydantic's errors, reworded to give the place, the key, the cause and the fix."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llm_users.config.http_values import KEY_SHAPE
from llm_users.config.lengths import DISTRIBUTIONS
from llm_users.config.schema import Config
from llm_users.config.values import Conflict, Key, Problem, Section
from llm_users.errors import Fix, InputError, InputErrors

_MOST_SHOWN = 5
_OTHER_TOOLS_WORDS = {
    "std": "stddev",
    "sigma": "stddev",
    "type": "dist",
    "distribution": "dist",
    "bins": "histogram",
    "choices": "values",
    "host": "url",
    "base_url": "url",
    "endpoint": "url",
    "token": "api_key_env",
    "api_key": "api_key_env",
    "concurrency": "users",
    "rps": "rate",
    "qps": "rate",
    "run_time": "duration",
    "max_tokens": "output_tokens",
    "max_new_tokens": "output_tokens",
    "prompt_tokens": "input_tokens",
    "dataset": "file",
    "batch_size": "batch",
    "replicas": "url",
    "urls": "url",
    "temperature": "params",
    "top_p": "params",
    "top_k": "params",
}
_BOUNDS = {
    "greater_than": "above",
    "greater_than_equal": "at least",
    "less_than": "below",
    "less_than_equal": "at most",
}


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """The sections that a field of this type may hold."""
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from sections_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation


def _all_keys(section: type[Section], above: Key = ()) -> Iterator[Key]:
    for name, info in section.model_fields.items():
        yield (*above, name)
        for inner in sections_in(info.annotation):
            yield from _all_keys(inner, (*above, name))


ALL_KEYS = sorted(_all_keys(Config), key=len)
KNOWN_KEYS = frozenset(key[-1] for key in ALL_KEYS)


@dataclass
class Origins:
    """Where each key was written: on a line of the file, or in a setting."""

    path: str | Path | None
    lines: dict[Key, int]
    settings: list[Key] = field(default_factory=list)

    def _is_setting(self, key: Key) -> bool:
        return any(key[: len(setting)] == setting for setting in self.settings)

    def folder(self, key: Key) -> Path:
        """What a relative path under `key` is relative to."""
        return Path.cwd() if self.path is None or self._is_setting(key) else Path(self.path).absolute().parent

    def in_setting(self, key: Key) -> bool:
        made_by_setting = key not in self.lines and any(each[: len(key)] == key for each in self.settings)
        return self._is_setting(key) or made_by_setting

    def place(self, key: Key) -> str:
        if self.path is None or self.in_setting(key):
            return ""
        line = next(
            (self.lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.lines), None
        )
        return f"{self.path}, line {line}:" if line else f"{self.path}:"


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{_shown(part)}" for part in key).lstrip(".")


def _shown(name: str) -> str:
    """A key as it was written, up to where a value may have run into it, as in `api_key:abc`."""
    start = re.split(r"[^\w.-]", name, maxsplit=1)[0]
    if KEY_SHAPE.search(start) or len(start) > 40 or re.search(r"(?=[^_.-]*\d)[^\W_]{16}", start):
        start = ""
    return start if start == name else f"{start}…"


def explain(error: ValidationError, origins: Origins) -> InputError:
    details = error.errors(include_url=False)
    # A misspelt key also leaves the right one missing, which needs no message of its own.
    unknown = [detail for detail in details if detail["type"] == "extra_forbidden"]
    if unknown:
        details = unknown + [each for each in details if each["type"] not in ("extra_forbidden", "missing")]
    problems = [_explain_one(detail, origins) for detail in details[:_MOST_SHOWN]]
    if len(details) > _MOST_SHOWN:
        problems.append(InputError(f"and {len(details) - _MOST_SHOWN} more"))
    problems = list({str(problem): problem for problem in problems}.values())
    return problems[0] if len(problems) == 1 else InputErrors(problems)


def _explain_one(detail: ErrorDetails, origins: Origins) -> InputError:
    raised = detail.get("ctx", {}).get("error")
    problem = raised if isinstance(raised, Problem) else Problem("")
    key = tuple(part for part in detail["loc"] if not re.fullmatch(r"<[a-z]+>", str(part))) + problem.key
    return InputError(
        f"{dotted(key)} {_cause(detail)}",
        *problem.fix,
        *([Fix.SET_TO_NULL] if origins.settings and isinstance(problem, Conflict) else []),
        key=problem.blames or dotted(key),
        place=origins.place(key),
        in_setting=origins.in_setting(key),
    )


def _cause(detail: ErrorDetails) -> str:
    kind, context, location = detail["type"], detail.get("ctx", {}), detail["loc"]
    if kind == "value_error":
        return str(context["error"])
    if kind in _BOUNDS:
        return f"must be {_BOUNDS[kind]} {next(iter(context.values())):.12g}"
    if kind in ("extra_forbidden", "invalid_key"):
        return f"is not a known key; {_suggest(location)}"
    if kind == "missing" and location == ("target", "url"):
        return "is missing; give the address, like http://localhost:8080, in a config or by --url"
    if kind == "literal_error":
        allowed = re.findall(r"'([^']+)'", context["expected"])
        near = difflib.get_close_matches(str(detail["input"])[:40], allowed, 1)
        return f"must be one of {', '.join(allowed)}" + (f"; did you mean {near[0]}?" if near else "")
    if kind == "model_type" and isinstance(detail["input"], str) and re.match(r"\w+:[^\s/]", detail["input"]):
        return "must be a mapping, written as `key: value`; put a space after the colon"
    if kind == "model_type":
        return (
            f"must be a mapping, with keys such as {', '.join(list(_section_at(location).model_fields)[:4])}"
        )
    return {
        "missing": "is missing; add it",
        "dict_type": "must be a mapping, such as {name: value}",
        "list_type": "must be a list, with each entry after a `- ` or all inside [ ]",
        "too_long": f"has more than {context.get('max_length')} entries, the limit",
        "string_too_long": f"is longer than {context.get('max_length')} characters; shorten it",
        "too_short": "is empty; give at least one entry",
    }.get(kind, f"is not valid: {detail['msg']}")


def _section_at(location: Key) -> type[Section]:
    section: type[Section] = Config
    for part in location:
        if part in section.model_fields:
            section = next(sections_in(section.model_fields[str(part)].annotation), section)
        else:
            section = DISTRIBUTIONS.get(str(part).strip("<>"), section)
    return section


def _suggest(location: Key) -> str:
    allowed = list(_section_at(location[:-1]).model_fields)
    written = str(location[-1])[:60].lower().replace("-", "_")
    if ":" in written:
        return "put a space after the colon"
    if written.isdigit():
        return "write a number without commas"
    if "." in written:
        return "in a file, write each part of a dotted key on its own line, indented under the one before"
    name = _OTHER_TOOLS_WORDS.get(written, written)
    near = difflib.get_close_matches(name, allowed, 1)
    homes = [key for key in ALL_KEYS if key[-1] == name]
    if name not in allowed and homes and (len(homes[0]) <= 2 or (len(homes) == 1 and not near)):
        return f"did you mean {dotted(homes[0])}?"
    return f"did you mean {near[0]}?" if near else f"the keys here are {', '.join(allowed)}"
