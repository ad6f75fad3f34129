"""OpenTelemetry's GenAI spans, in OTLP's JSON or flat."""

import re
from collections.abc import Iterator
from typing import Any

from llm_users.datatypes.untyped import WireObject
from llm_users.workload.files.data_file import BadRecord, Unusable, field_name, to_fields
from llm_users.workload.logs.call import Call, Values, as_object, check_call, decoded, text_in
from llm_users.workload.logs.fingerprint import estimated_tokens, fingerprint

_NUMBERED_MESSAGE = re.compile(r"gen_ai\.prompt\.(\d{1,6})\.(.+)")
"""OpenLLMetry gives each field of each message an attribute."""
_REPLIES = ("gen_ai.output.messages", "gen_ai.output.text", "gen_ai.completion.0.content")
_AROUND_MESSAGE = 4
"""The tokens of a usual chat template."""
_TENANTS = (
    "metadata.user_api_key_team_id",
    "metadata.user_api_key_hash",
    "litellm.team.id",
    "tenant.id",
    "enduser.id",
    "user.id",
)


def spans_in(record: WireObject) -> Iterator[WireObject] | None:
    """Each has its resource and scope. None for a record of another kind."""
    if "resourceSpans" in record or "resource_spans" in record:
        return (
            span | {"resource": resource.get("resource"), "scope": scope.get("scope")}
            for resource in _objects(record, "resourceSpans", "resource_spans")
            for scope in _objects(resource, "scopeSpans", "scope_spans")
            for span in _objects(scope, "spans")
        )
    if "spans" in record:
        session = {key: record[key] for key in ("trace_id", "session_id") if key in record}
        return (session | span for span in _objects(record, "spans"))
    is_span = "attributes" in record and not record.keys().isdisjoint(("start_time", "startTimeUnixNano"))
    return iter([record]) if is_span else None


def span_call(span: WireObject, values: Values) -> Call:
    fields = to_fields(span | as_object(span.get("context")))
    attributes = _attributes(fields.get("attributes"))
    usage = {
        key.removeprefix("gen_ai.usage."): value for key, value in attributes.items() if ".usage." in key
    }
    kind = text_in(attributes, "gen_ai.operation.name", "llm.request.type")
    if not (kind or usage or "gen_ai.request.model" in attributes):
        raise Unusable("of spans that are no model calls")
    status = text_in(as_object(fields.get("status")), "code", "status_code").upper()
    check_call(kind, status == "2" or status.endswith("ERROR") or "error.type" in attributes)
    times = {field_name(name)[:3]: name for name in span if re.match("(start|end)time", field_name(name))}
    if "sta" not in times:
        raise BadRecord("a span has no start time; export it with startTimeUnixNano or start_time")
    start, end = (values.time(name, span[name]) for name in (times["sta"], times.get("end", times["sta"])))
    resource = _attributes(
        fields.get("resourceattributes") or as_object(fields.get("resource")).get("attributes")
    )
    name = text_in(fields, "name").partition(" ")[0]  # The rest is the model.
    layer = text_in(resource, "service.name"), text_in(as_object(fields.get("scope")), "name"), name
    trace, own, parent = (
        text_in(fields, *names).lower().removeprefix("0x")
        for names in (["traceid"], ["spanid"], ["parentspanid", "parentid"])
    )
    input_tokens = values.tokens(usage, "input_tokens", "prompt_tokens") or 0
    output_tokens = values.tokens(usage, "output_tokens", "completion_tokens") or 0
    tools, system = (
        decoded(attributes.get(f"gen_ai.{key}")) for key in ("tool.definitions", "system_instructions")
    )
    messages, estimates = _messages(attributes), (0, 0)
    if (text := fingerprint(tools, system, messages, input_tokens)) and not (input_tokens and output_tokens):
        reply = decoded(next(filter(None, map(attributes.get, _REPLIES)), None))
        estimates = (
            estimated_tokens(tools, system, messages) + _AROUND_MESSAGE * (len(messages) + 1),
            estimated_tokens(reply),
        )
    return Call(
        start=start,
        end=max(start, end),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=values.tokens(usage, "cache_read.input_tokens", "cache_read_input_tokens"),
        text=text,
        estimates=estimates,
        model=text_in(attributes, "gen_ai.request.model", "gen_ai.response.model"),
        tenant=text_in(attributes, *_TENANTS),
        session=text_in(attributes, "gen_ai.conversation.id", "session.id") or text_in(fields, "sessionid"),
        # vLLM begins a trace of its own where the caller passes none on.
        trace="" if name == "llm_request" and not parent else trace,
        layer=" ".join(["span", *layer, text_in(fields, "kind")]),
        record_id=own and f"{trace} {own}",
        response_id=text_in(attributes, "gen_ai.response.id"),
        other_ids=tuple(
            filter(None, (text_in(attributes, key) for key in ("gen_ai.request.id", "litellm.call_id")))
        ),
        parent=parent and f"{trace} {parent}",
    )


def _objects(record: WireObject, *names: str) -> list[WireObject]:
    found: Any = next(filter(None, map(record.get, names)), [])
    if not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
        raise BadRecord(f"`{names[0]}` is not a list of objects; export the spans again, as OTLP JSON")
    return found


def _attributes(given: Any) -> WireObject:
    """OTLP has a list of keys and typed values."""
    if not isinstance(given, list):
        return as_object(given)
    return {str(pair.get("key")): _plain(pair.get("value")) for pair in map(as_object, given)}


def _plain(typed: Any) -> Any:
    kind, value = next(iter(typed.items()), ("", None)) if isinstance(typed, dict) else ("", typed)
    if kind.startswith("array"):
        return [_plain(each) for each in _objects(as_object(value), "values")]
    return _attributes(_objects(as_object(value), "values")) if kind.startswith("kvlist") else value


def _messages(attributes: WireObject) -> list[Any]:
    """None are given where a limit on an attribute's length has cut their JSON."""
    if isinstance(listed := decoded(attributes.get("gen_ai.input.messages")), list):
        return listed
    numbered: dict[int, WireObject] = {}
    for match in filter(None, map(_NUMBERED_MESSAGE.fullmatch, attributes)):
        numbered.setdefault(int(match[1]), {})[match[2]] = attributes[match[0]]
    return [numbered[number] for number in sorted(numbered)]
