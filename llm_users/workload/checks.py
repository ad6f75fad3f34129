"""Whether a reply is right: `workload.checks`."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from time import thread_time
from types import SimpleNamespace
from typing import Any, TypeVar

from llm_users.config import Checks, Config, Scenario, Workload
from llm_users.datatypes.messages import text_of
from llm_users.datatypes.record import CROSSTALK, Record
from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from llm_users.limits import CHECK_BYTES, MIB
from llm_users.text.safe import one_line
from llm_users.workload import canary

CHECK_FAILED = "check_failed"

Check = Callable[[str], str | None]
"""Says what is wrong with a reply's text, if anything is."""
_Section = TypeVar("_Section", Workload, Scenario)

_REGEX_SECONDS = 2.0
_DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)
"""While a reply is held against a schema: the thread's CPU time at which all its patterns must be done."""


def read_schemas(config: Config) -> Config:
    """The config with each JSON Schema checked, and in place of its file, so that workers need none."""
    scenarios = [_with_schema(each) for each in config.workload.scenarios]
    workload = _with_schema(config.workload).model_copy(update={"scenarios": scenarios})
    return config.model_copy(update={"workload": workload})


def _with_schema(section: _Section) -> _Section:
    checks = section.checks
    if checks is None or checks.json_schema is None:
        return section
    written = checks.json_schema
    name, schema = (written, _read(written)) if isinstance(written, str) else ("checks.json_schema", written)
    _check_schema(schema, name)
    try:
        Checks(json_schema=schema)  # As a worker will.
    except ValueError:
        raise InputError(f"{name} has a number beyond 2^63 or is nested too deep. Simplify it.") from None
    return section.model_copy(update={"checks": checks.model_copy(update={"json_schema": schema})})


def _read(path: str) -> Any:
    try:
        with Path(path).open("rb") as file:
            data = file.read(CHECK_BYTES + 1)
        if len(data) > CHECK_BYTES:
            raise InputError(f"{path} is larger than {CHECK_BYTES // MIB} MiB, the limit for a schema.")
        return json.loads(data)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check checks.json_schema.") from None
    except UnicodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Correct it there.") from None


def _check_schema(schema: Any, name: str) -> None:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, dict):
        raise InputError(f'{name} must hold a JSON Schema, such as {{"type": "object"}}.')
    try:
        kind = validators.validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
        resolver = Registry().resolver_with_root(Resource.from_contents(schema, DRAFT202012))
        for reference in _references(schema):
            resolver.lookup(reference)
    except SchemaError as error:
        problem = f"at {error.json_path}, {one_line(error.message)}"
        raise InputError(f"{name} is not a valid JSON Schema: {problem}. Correct it there.") from None
    except Unresolvable as error:
        raise InputError(
            f"{name} refers to {one_line(error.ref)}, which is not in it. Put that under $defs."
        ) from None
    except (RecursionError, TypeError, AttributeError):
        raise InputError(f"{name} is not a valid JSON Schema. Check its $schema and its nesting.") from None
    if not schema.keys() & kind.VALIDATORS.keys():
        raise InputError(
            f"{name} has no keyword such as `type` at its top, so every reply would pass. "
            "Give the schema itself, without a `response_format` around it."
        )


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _references(inner)


def _search_until_deadline(pattern: str, text: str) -> object:
    import regex

    if (deadline := _DEADLINE.get()) is None:  # A locustfile's own use of jsonschema.
        return re.search(pattern, text)
    if (seconds := deadline - thread_time()) <= 0:
        raise TimeoutError
    return regex.search(pattern, text, concurrent=True, timeout=seconds)


def _limit_schema_patterns() -> None:
    """Replace `re.search` inside jsonschema, which has no option for that.

    A validator with keywords of our own would not do: jsonschema drops it at each `$schema` that it meets.
    """
    for name, module in sys.modules.copy().items():
        if name.startswith("jsonschema.") and vars(module).get("re") is re:
            vars(module)["re"] = SimpleNamespace(**vars(re) | {"search": _search_until_deadline})


def _schema_check(schema: Any) -> Check:
    from jsonschema import Draft202012Validator, validators
    from msgspec.json import decode
    from referencing import Registry

    _limit_schema_patterns()
    # With a registry of its own, it never fetches a reference.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())

    def check(text: str) -> str | None:
        before = _DEADLINE.set(thread_time() + _REGEX_SECONDS)
        try:
            error = next(validator.iter_errors(decode(text)), None)
        except (ValueError, RecursionError):
            return "The reply is not JSON"
        except TimeoutError:
            return f"checks.json_schema took over {_REGEX_SECONDS:g} s on the reply; simplify its patterns"
        finally:
            _DEADLINE.reset(before)
        # The reply's own values stay out, so that failures of one kind are counted together.
        place = error and "/".join(map(str, error.absolute_schema_path))
        return None if error is None else f"The reply does not meet checks.json_schema at {place}"

    return check


def _regex_check(pattern: str) -> Check:
    import regex  # Unlike `re`, it lets other threads run, and can be given a time limit.

    search = regex.compile(pattern).search

    def check(text: str) -> str | None:
        try:
            found = search(text, concurrent=True, timeout=_REGEX_SECONDS)
        except TimeoutError:
            return f"checks.regex took over {_REGEX_SECONDS:g} s on the reply; simplify the pattern"
        return None if found else "The reply does not match checks.regex"

    return check


def _text_checks(checks: Checks | None) -> list[Check]:
    if checks is None:
        return []
    found = [_schema_check(checks.json_schema)] if checks.json_schema else []
    return [*found, _regex_check(checks.regex)] if checks.regex else found


def fail(record: Record, error: str, message: str) -> None:
    """Turn a success into a failure."""
    if error == CHECK_FAILED and record.cut_by_length:
        message += " (it was cut by its length limit; raise output_tokens or max_tokens)"
    record.status, record.error, record.message = "failed", error, one_line(message, 400)


class Checker:
    """Takes a config from `read_schemas`, with its salt. `check` may run in any thread."""

    def __init__(self, config: Config) -> None:
        workload = config.workload
        self._salt = workload.salt or 0
        self._default = _text_checks(workload.checks)
        self._checks = {each.name: _text_checks(each.checks) for each in workload.scenarios if each.checks}
        written = [workload.checks, *(each.checks for each in workload.scenarios)]
        self._canaries = any(checks and checks.canary for checks in written)

    def is_slow(self, request: Request) -> bool:
        """Whether `check` should run off the loop."""
        return bool(self._checks.get(request.scenario, self._default))

    def check(self, request: Request, record: Record) -> None:
        """Fails the record of a reply that is wrong."""
        is_canary = self._canaries and self._check_codes(request, record)
        if not (checks := self._checks.get(request.scenario, self._default)):
            return
        is_call = request.tools and record.tool_calls
        generates = request.texts is None and not request.probe
        if record.status != "ok" or not generates:
            return
        if is_canary or is_call:  # A canary's reply begins with its code, and a call is not the answer yet.
            record.doubts += ("unchecked",)
        elif problem := next(filter(None, (check(record.text) for check in checks)), None):
            fail(record, CHECK_FAILED, problem)

    def _check_codes(self, request: Request, record: Record) -> bool:
        """True if the request was a canary."""
        codes = canary.codes_in(f"{record.text} {record.reasoning} {record.tool_calls}", self._salt)
        is_canary = (request.id or "").startswith(canary.request_id(""))
        if is_canary and record.status == "ok":
            record.canary = any(canary.request_id(code) == request.id for code in codes)
        if codes:
            prompt = " ".join([request.prompt, *map(text_of, request.messages or ())]).upper()
            if foreign := next((code for code in codes if code not in prompt), None):
                owner = canary.request_id(foreign)
                fail(record, CROSSTALK, f"The reply to {record.id} holds the code of request {owner}")
        return is_canary
