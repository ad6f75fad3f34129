"""Made-up traffic, and the records that each kind of log would hold of it."""

import json
import random
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import count

MARKER = "zqsecret"
"""It is in every text and id."""
EPOCH = 1_798_761_600
_numbers = count()


@dataclass
class Call:
    start: float
    tokens: int = 800
    output: int = 20
    seconds: float = 1.0
    cached: int | None = None
    messages: list | None = None
    session: str = ""
    team: str = "a"
    model: str = "m1"
    number: int = field(default_factory=lambda: next(_numbers))

    def id(self, kind):
        return f"{kind}-{MARKER}-{self.number:012}"

    @property
    def usage(self):
        details = None if self.cached is None else {"cached_tokens": self.cached}
        return {
            "prompt_tokens": self.tokens,
            "completion_tokens": self.output,
            "prompt_tokens_details": details,
        }

    def inside(self, margin):
        """As the next layer sees it."""
        return replace(self, start=self.start + margin, seconds=self.seconds - 2 * margin)


def chats(conversations=6, turns=3, system=400, seed=1):
    """Conversations that share a system prompt. A word is a token, and `cached` is an ideal cache's count."""
    rng, calls = random.Random(seed), []

    def said(role, words):
        text = [MARKER, *("".join(rng.choices("abcdefgh", k=rng.randint(2, 7))) for _ in range(words - 1))]
        return {"role": role, "content": " ".join(text)}

    opening = said("system", system)
    for conversation in range(conversations):
        messages, cached = [opening], system * bool(conversation)
        for turn in range(turns):
            messages = [*messages, *[said("assistant", 20)] * bool(turn), said("user", rng.randint(80, 160))]
            tokens = sum(len(each["content"].split()) for each in messages)
            start = 0.375 * conversation + 2 * turn
            calls.append(
                Call(start, tokens, cached=cached, messages=messages, session=f"{MARKER}{conversation}")
            )
            cached = tokens
    return sorted(calls, key=lambda call: call.start)


def _date(seconds):
    return datetime.fromtimestamp(EPOCH + seconds, UTC).isoformat()


def payload(call, **more):
    return {
        "id": call.id("reply"),
        "litellm_call_id": call.id("call"),
        "trace_id": call.session or call.id("made-up"),
        "call_type": "acompletion",
        "status": "success",
        "cache_hit": False,
        "startTime": EPOCH + call.start,
        "endTime": EPOCH + call.start + call.seconds,
        "model": f"hosted_vllm/{MARKER}",
        "model_group": call.model,
        "prompt_tokens": call.tokens,
        "completion_tokens": call.output,
        "messages": call.messages or [{"role": "user", "content": "redacted-by-litellm"}],
        "end_user": MARKER,
        "api_base": f"http://{MARKER}",
        "metadata": {"user_api_key_team_id": MARKER + call.team, "usage_object": call.usage},
    } | more


def spend_log(call):
    return {
        "request_id": call.id("reply"),
        "call_type": "acompletion",
        "session_id": call.session or call.id("made-up"),
        "startTime": _date(call.start).replace("T", " ").removesuffix("+00:00"),
        "endTime": _date(call.start + call.seconds).replace("T", " ").removesuffix("+00:00"),
        "model_group": call.model,
        "prompt_tokens": call.tokens,
        "completion_tokens": call.output,
        "cache_hit": "None",
        "team_id": MARKER + call.team,
        "messages": "{}",
        "proxy_server_request": json.dumps({"messages": call.messages} if call.messages else {}),
        "metadata": json.dumps({"usage_object": call.usage}),
    }


def usage_line(call):
    known = {"messages": call.messages, "session_id": call.session, "user": MARKER + call.team}
    return {"timestamp": _date(call.start), "model": call.model, "usage": call.usage, **known}


def _attributes(call):
    parts = [
        {"role": each["role"], "parts": [{"type": "text", "content": each["content"]}]}
        for each in call.messages or ()
    ]
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": call.model,
        "gen_ai.response.id": call.id("reply"),
        "gen_ai.conversation.id": call.session or None,
        "gen_ai.input.messages": json.dumps(parts) if parts else None,
        "gen_ai.usage.input_tokens": call.tokens,
        "gen_ai.usage.output_tokens": call.output,
        "gen_ai.usage.cache_read.input_tokens": call.cached,
        "user.id": MARKER + call.team,
    }
    return {key: value for key, value in attributes.items() if value is not None}


def flat_span(call, name="chat", without=(), attributes=None, **more):
    own = {key: value for key, value in _attributes(call).items() if not key.startswith(without)}
    return {
        "trace_id": call.id("trace"),
        "span_id": call.id(name),
        "name": f"{name} {call.model}",
        "start_time": _date(call.start),
        "end_time": _date(call.start + call.seconds),
        "attributes": own | (attributes or {}),
    } | more


def otlp(*calls):
    def typed(value):
        return {"intValue" if isinstance(value, int) else "stringValue": str(value)}

    spans = [
        {
            "traceId": call.id("trace"),
            "spanId": call.id("span"),
            "name": f"chat {call.model}",
            "kind": 3,
            "startTimeUnixNano": str(EPOCH * 10**9 + round(call.start * 1e9)),
            "endTimeUnixNano": str(EPOCH * 10**9 + round((call.start + call.seconds) * 1e9)),
            "status": {},
            "attributes": [{"key": key, "value": typed(value)} for key, value in _attributes(call).items()],
        }
        for call in calls
    ]
    resource = {"attributes": [{"key": "service.name", "value": typed(MARKER)}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": spans}]}]}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
