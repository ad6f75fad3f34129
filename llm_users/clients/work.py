"""Whether the server did the work that a request asked for. A reply that ended well may fail here."""

from collections.abc import Iterator

from llm_users.clients import failures
from llm_users.clients.api import positive
from llm_users.clients.failures import Failure
from llm_users.clients.reply import Reply
from llm_users.datatypes.messages import all_text, is_json_object, media_kind, media_parts
from llm_users.datatypes.record import CUT_SHARE, CUT_TOKENS, WHOLLY_CACHED, Record, known_finish
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import UserData, WireObject

_OF_AN_ESTIMATE = 0.5
"""The least share of a count that is expected where either side of the comparison is only an estimate."""
_OF_A_FORCED_LENGTH = 0.9
_LEAST_FOR_IMAGE, _LEAST_FOR_AUDIO_SECOND = 32, 4
_LOOP_CHARS, _LONGEST_WORD = 99, 16


def check_work(request: Request, params: UserData, reply: Reply, record: Record, exact: bool) -> None:
    """Fail a success that falls short, or else note its doubts. `exact` says if our tokenizer is real."""
    limit = _limit(request, params, reply)
    tools = params.get("tools") or request.tools
    tools = [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    _count_calls(tools, record, limit)
    failure = (
        _cut_prompt(request, reply, record, exact)
        or _cut_reply(params, reply, record, limit)
        or (_missing_call(params.get("tool_choice"), record, limit) if tools else None)
    )
    if failure:
        record.status, record.error, record.message = "failed", failure.name, failure.message
    else:
        record.doubts = tuple(_doubts(request, reply, record, limit))


def _limit(request: Request, params: UserData, reply: Reply) -> int | None:
    """The most tokens that were asked for each choice. `params` may have replaced the request's own limit."""
    if request.probe:
        return 1
    if isinstance(reply.limit, int):
        return reply.limit // reply.choices
    return positive(params.get("max_new_tokens") or params.get("max_tokens")) or request.max_tokens


def _too_low(read: int, expected: float, share: float) -> bool:
    return read < min(share * expected, expected - CUT_TOKENS)


def _cut_prompt(request: Request, reply: Reply, record: Record, exact: bool) -> Failure | None:
    read, sent, share = reply.input_tokens, record.prompt_tokens, CUT_SHARE if exact else _OF_AN_ESTIMATE
    if not (read and sent and _too_low(read, sent, share)):
        return None
    if not _too_low(read, _least_count(request, reply, sent), share):
        return None
    return Failure(
        failures.PROMPT_CUT,
        f"The server counted {read:,} tokens of the {sent:,} that were sent.",
        "Raise its context length (Ollama: num_ctx), or check `tokenizer`.",
    )


def _least_count(request: Request, reply: Reply, sent: int) -> float:
    """The fewest tokens that a server may count for a prompt that it has read whole.

    Its count may leave out what it had cached, a template may drop the reasoning of earlier turns, and a
    reranker may count the query only once.
    """
    if request.texts:
        documents = sum(map(len, request.texts))
        return sent * documents / max(documents + len(request.prompt) * len(request.texts), 1)
    messages = request.as_messages()
    sizes = [len(all_text(said)) for said in messages]
    per_character = sent / max(sum(sizes), 1)
    if reply.cached_tokens is not None:
        kept = sum(
            size for size, said in zip(sizes, messages, strict=True) if said.get("role") != "assistant"
        )
        return kept * per_character - reply.cached_tokens
    if request.new_tokens is not None:
        return request.new_tokens
    return 0 if (reply.input_tokens or 0) <= WHOLLY_CACHED else sizes[-1] * per_character


def _cut_reply(params: UserData, reply: Reply, record: Record, limit: int | None) -> Failure | None:
    tokens, reason = record.output_tokens or 0, record.finish_reason
    if not reason or (limit and tokens >= limit):
        return None
    if not (reply.any_reason or known_finish(reason)):
        return Failure(
            failures.SERVER_ERROR, f"The reply ended early, with the unknown finish_reason {reason}"
        )
    forced = positive(params.get("min_tokens")) if not params.get("ignore_eos") else limit
    if not (forced and limit and record.cut_by_length):
        return None
    if record.counted_by == "server":
        short = tokens + 1 < _OF_A_FORCED_LENGTH * min(forced, limit)
    else:
        most = max(tokens, len(reply.times) + len(reply.silences), len(record.text + record.reasoning) / 4)
        short = most < _OF_AN_ESTIMATE * min(forced, limit)
    if not short:
        return None
    return Failure(
        failures.REPLY_CUT,
        f"The reply ended at a limit ({reason}) after {tokens:,} of the {forced:,} tokens that were forced.",
        "Raise the server's limit on output, or its context length.",
    )


def _reached_limit(record: Record, limit: int | None) -> bool:
    """Some servers give the reason `tool_calls` there too."""
    return record.cut_by_length or (limit is not None and (record.output_tokens or 0) >= limit)


def _name_of(tool: WireObject) -> object:
    """Of a tool or a choice of one, in any API's form."""
    inner = tool.get("function") or tool.get("custom")
    return (inner if isinstance(inner, dict) else tool).get("name")


def _missing_call(choice: object, record: Record, limit: int | None) -> Failure | None:
    kind, name = (choice.get("type"), _name_of(choice)) if isinstance(choice, dict) else (choice, None)
    if kind not in ("required", "any", "function", "tool") or _reached_limit(record, limit):
        return None
    if any(name in (None, _name_of(call)) for call in record.tool_calls):
        return None
    return Failure(
        failures.BAD_TOOL_CALL,
        f"tool_choice requires a call of {'that' if name else 'a'} tool, and none came.",
        "Check that the server has a tool parser for this model.",
    )


def _count_calls(tools: list[WireObject], record: Record, limit: int | None) -> None:
    """The last call of a reply that reached its limit may be torn through no fault of the server's."""
    if not record.tool_calls:
        return
    offered = list(map(_name_of, tools))
    takes_any_text = any(tool.get("type") == "custom" for tool in tools)
    broken = [
        not each["name"]
        or (bool(offered) and each["name"] not in offered)
        or not (takes_any_text or is_json_object(each["arguments"] or "{}"))
        for each in (call["function"] for call in record.tool_calls)
    ]
    record.calls, record.cut_calls = len(broken), int(broken[-1] and _reached_limit(record, limit))
    record.broken_calls = sum(broken) - record.cut_calls


def _doubts(request: Request, reply: Reply, record: Record, limit: int | None) -> Iterator[str]:
    """Keys of `DOUBTS`."""
    shown = (record.output_tokens or 0) - (record.reasoning_tokens or 0)
    if reply.refused or (record.finish_reason or "").lower() in ("refusal", "content_filter"):
        yield "refused"
    if limit and shown > 1.5 * limit * reply.choices + 8:
        yield "too_long"
    elif record.text and not record.tool_calls and record.no_tpot != "uncounted":
        size = len((record.text + record.reasoning).encode())  # No token is shorter than a byte.
        if shown > 2 * reply.choices * size + len(reply.silences) + CUT_TOKENS:
            yield "overcounted"
    tail = record.text[-_LOOP_CHARS:]
    if len(tail) == _LOOP_CHARS and tail.find(tail[:-_LONGEST_WORD], 1) > 0:
        yield "one_word"
    if request.messages and reply.input_tokens and record.prompt_tokens is not None:
        least = sum(map(_least_tokens, media_parts(request.messages)))
        if least and reply.input_tokens < record.prompt_tokens + least:
            yield "media_uncounted"


def _least_tokens(part: UserData) -> float:
    if media_kind(part) == "audio":
        return _LEAST_FOR_AUDIO_SECOND * (getattr(part.get("media"), "seconds", None) or 0)
    return _LEAST_FOR_IMAGE
