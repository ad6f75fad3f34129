"""Logs with a record for each call: LiteLLM's payloads and spend logs, and lines with OpenAI's `usage`."""

from llm_users.datatypes.untyped import WireObject
from llm_users.workload.files.data_file import BadRecord, field_name, to_fields
from llm_users.workload.files.trace_formats import time_columns
from llm_users.workload.logs.call import Call, Values, as_object, check_call, decoded, text_in
from llm_users.workload.logs.fingerprint import fingerprint

LITELLM_LAYERS = _PAYLOAD, _SPEND_LOG = "payload", "spend log"
_OTHER_TIMES = ("ts", "created", "createdat")
_TENANTS = ("tenant", "tenantid", "teamid", "apikey", "user", "userid")


def is_litellm(names: list[str]) -> bool:
    return "starttime" in names and "prompttokens" in names and ("calltype" in names or "requestid" in names)


def row_call(record: WireObject, values: Values) -> Call | None:
    """None for a record of another kind."""
    fields = to_fields(record)
    metadata, response = as_object(fields.get("metadata")), as_object(fields.get("response"))
    request = as_object(fields.get("proxyserverrequest") or fields.get("request")) or record
    if is_litellm(list(fields)):
        layer = _SPEND_LOG if "requestid" in fields and "id" not in fields else _PAYLOAD
        usage = as_object(metadata.get("usage_object") or metadata.get("additional_usage_values"))
        usage = usage | {
            "prompt_tokens": fields["prompttokens"],
            "completion_tokens": fields.get("completiontokens"),
        }
    elif "usage" in fields or "usage" in response:
        layer, usage = "usage", as_object(fields.get("usage") or response.get("usage"))
    else:
        return None
    status = text_in(fields, "status", "statuscode").lower()
    check_call(text_in(fields, "calltype"), status.startswith(("fail", "error", "4", "5")))
    start = _start(record, response, values)
    input_tokens, output_tokens, cached_tokens = _lengths(usage, values)
    request_id = text_in(fields, "requestid")
    reply_id = request_id if layer == _SPEND_LOG else text_in(fields, "id") or text_in(response, "id")
    call_id = text_in(fields, "litellmcallid") or text_in(metadata, "litellm_call_id")
    # A spend log's session_id is the trace id, which LiteLLM makes up where the client gives none.
    session = "" if layer == _SPEND_LOG else text_in(fields, "sessionid", "conversationid")
    return Call(
        start=start,
        end=max(values.time("endTime", fields["endtime"]), start) if fields.get("endtime") else start,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=cached_tokens,
        text=fingerprint(
            request.get("tools") or as_object(fields.get("modelparameters")).get("tools"),
            request.get("system") or request.get("instructions"),
            decoded(fields.get("messages"))
            or next(filter(None, map(request.get, ("messages", "prompt", "input"))), None),
            input_tokens,
        ),
        model=text_in(fields, "modelgroup", "model") or text_in(response | request, "model"),
        tenant=text_in(metadata, "user_api_key_team_id", "user_api_key_hash", "user_api_key_alias")
        or text_in(fields, *_TENANTS),
        session=session,
        trace=text_in(fields, "traceid", "sessionid"),
        layer=layer,
        record_id=(reply_id or request_id) + call_id,
        response_id=reply_id.partition("_cache_hit")[0],
        other_ids=tuple(filter(None, (call_id, request_id))),
        cache_hit=text_in(fields, "cachehit").lower() == "true",
    )


def _start(record: WireObject, response: WireObject, values: Values) -> int:
    written = {field_name(name): name for name in record}
    times = ["starttime"] if "starttime" in written else [*time_columns(list(written)), *_OTHER_TIMES]
    if name := next((written[each] for each in times if each in written), None):
        return values.time(name, record[name])
    if "created" in response:
        return values.time("created", response["created"])
    raise BadRecord("the record has no time; add `timestamp`, as Unix time or as 2024-01-31T18:15:46.68Z")


def _lengths(usage: WireObject, values: Values) -> tuple[int, int, int | None]:
    """The input, the output, and the cached part of the input."""
    details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    cached = values.tokens(usage | details, "cached_tokens", "cache_read_input_tokens")
    inputs = values.tokens(usage, "prompt_tokens", "input_tokens") or 0
    if "prompt_tokens" not in usage:  # Anthropic's input_tokens leaves out the use of its cache.
        inputs += sum(values.tokens(usage, f"cache_{use}_input_tokens") or 0 for use in ("read", "creation"))
    return inputs, values.tokens(usage, "completion_tokens", "output_tokens") or 0, cached
