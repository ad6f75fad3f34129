"""What comes out of a client, whatever the API: one line of requests.jsonl."""

import base64
import json
import struct
from collections.abc import Sequence
from contextlib import suppress
from operator import sub
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_users.datatypes.messages import Message, arguments_of
from llm_users.datatypes.request import DEFAULT_SCENARIO
from llm_users.datatypes.untyped import WireObject

Status = Literal["ok", "failed", "cut_off", "dropped"]
CountedBy = Literal["server", "tokenizer", "estimate", "events"]

TOUCHED_MS = 5.0
"""A request is marked as `touched` if the tester's own delay may have moved a time by more than this."""

TESTER_ERRORS = frozenset({"tester_out_of_files", "tester_out_of_ports", "tester_bug"})
"""Failure names that are the tester's fault, not the server's."""

CROSSTALK = "crosstalk"

NO_TPOT = {
    "not_streamed": "the server answered in one piece, though it was asked to stream",
    "one_event": "the reply came in one event",
    "at_once": "all of the reply's events came at once",
    "read_late": "the tester read all of the reply's events at once",
    "hidden_reasoning": "nearly all of the output was reasoning that the server did not stream",
    "tool_call": "the server held back the start of a tool call, and sent the rest in larger pieces",
    "uncounted": "the server counted far more tokens than it streamed, as with hidden reasoning",
    "miscounted": "the server counted fewer tokens than it streamed",
}
"""The values of `Record.no_tpot`, each with a clause that follows "because"."""

DOUBTS = {
    "refused": "were refusals, or were stopped by a content filter",
    "too_long": "were far longer than asked for. Check that the server applies the limit on tokens",
    "overcounted": (
        "were counted as far more tokens than their text can hold. Unless that is hidden reasoning, "
        "the throughput reads too high"
    ),
    "one_word": "repeated one word over and over. Check the model and its sampling settings",
    "media_uncounted": (
        "were counted as if their prompts had no images or audio. Check that the model takes them"
    ),
    "unchecked": "were not held to workload.checks, as they were tool calls or began with a canary's code",
}
"""The values of `Record.doubts`, each with the words that follow "5 of 9 replies"."""

CUT_SHARE, CUT_TOKENS = 0.75, 64
"""A server's count of a prompt that is this far below ours is more than two tokenizers differ by."""
WHOLLY_CACHED = 32
"""A server that counts only what it had not cached gives at most this for a prompt that it has seen."""

GAVE_UP = {
    **dict.fromkeys(("insufficient_system_resource", "overloaded", "resource_exhausted"), "overloaded"),
    **dict.fromkeys(
        (
            *("abort", "aborted", "cancelled", "canceled", "timeout", "timed_out", "not_finished", "unload"),
            *("queued", "in_progress", "server_interrupted", "server_timeout"),
            *("malformed_response", "missing_thought_signature"),
            *("unexpected_tool_call", "too_many_tool_calls"),
            *("error", "failed", "server_error", "internal_error", "engine_error", "network_error"),
            *("malformed_function_call", "schema_enforcement_failed", "reasoning_deadline_exceeded"),
        ),
        "server_error",
    ),
}
"""The finish reasons by which a server gives up, in any API, each with the name of that failure."""

_AT_LIMIT = (
    *("length", "max_tokens", "max_output_tokens", "max_length", "token_limit", "limit"),
    *("model_length", "model_context_window_exceeded"),
)
_FINISHED = (
    *("stop", "eos", "eos_token", "end_id", "end_turn", "completed", "stop_sequence", "stop_words"),
    *("end", "end_of_turn", "end_of_text", "eot", "complete", "finished", "done", "word", "tool_call"),
    *("tool_calls", "function_call", "tool_use", "pause_turn", "content_filter", "refusal", "repetition"),
    *("compaction", "max_messages"),
)

TICKS_PER_MS = 100
_to_ticks = (1000.0 * TICKS_PER_MS).__mul__
_FEW_GAPS = 300
"""Up to this many gaps are packed faster without numpy. In a run, numpy's code is seldom in the CPU's cache,
so a microbenchmark shows the opposite."""
_CARRY = 0xFFFF


class Record(msgspec.Struct, kw_only=True, gc=False):
    """The result of one request. What could not be measured is None."""

    status: Status
    error: str | None = None
    """A short, stable name such as `http_429`; None when the request succeeded."""
    message: str | None = None
    """The cause in the server's own words, on one line."""
    start: float
    """Unix seconds, on the master's clock."""
    elapsed: float = 0.0
    """`start`, in seconds since the load began."""
    send_lag_ms: float = 0.0
    connect_ms: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    """For a request that did not succeed, the time until it failed or was cut off."""
    input_tokens: int | None = None
    """The server's count where it gives one, else `prompt_tokens`."""
    prompt_tokens: int | None = None
    """The length of the text that was sent, by our tokenizer."""
    output_tokens: int | None = None
    requested_tokens: int | None = None
    cached_tokens: int | None = None
    measured_tokens: float = 0
    """The output tokens that arrived inside the measured time."""
    counted_by: CountedBy | None = None
    finish_reason: str | None = None
    gaps: bytes = b""
    """The gaps between token events, packed by `pack_gaps`; `gaps_ms` unpacks them."""
    worker: str = "local"
    scenario: str = DEFAULT_SCENARIO
    stage: int | None = None
    turn: int = 1
    warmup: bool = False
    touched: bool = False
    late_ms: float = 0.0
    """The most that the tester's own delay may have moved the send, the first token or the last."""
    idle_ms: float = 0.0
    """How long the user stood waiting for the tester since its last reply, without its own pauses."""
    buffered: bool = False
    """Many events came all at once, as if something on the way had held them back."""
    retried: bool = False
    """Sent again on a new connection, because the server had closed the idle one."""
    probe: bool = False
    id: str | None = None
    """As sent in `target.request_id_header`."""
    server_id: str | None = None
    conversation: str | None = None
    url: str | None = None
    first_answer_ms: float | None = None
    """Start to the first token of the answer or of a tool call, after any reasoning."""
    reasoning_tokens: int | None = None
    ideal_cached_tokens: int | None = None
    """The input that repeats the start of an earlier prompt, or of its prompt and reply."""
    prefix_age_s: float | None = None
    """The time since all of that start was last used."""
    attempt: int = 1
    first_id: str | None = None
    """Under `workload.retries`, the `id` of the request's first attempt."""
    hung: bool = False
    silent_ms: float | None = None
    """For a request that was cut off, how long the server had then sent nothing for it."""
    no_tpot: str | None = None
    """Why a success of more than one token has no `tpot_ms`, as a short, stable name."""
    late_first_ms: float = 0.0
    """The most that late reads of ours may have moved the first token."""
    late_last_ms: float = 0.0
    """The same for the last token, and the end."""
    late_gaps: tuple[int, ...] = ()
    """The places in `gaps` that a pause of ours explains, which are left out of ITL."""
    items: int | None = None
    """The texts that were embedded, or the documents that were ranked."""
    audio_s: float | None = None
    canary: bool | None = None
    """For a prompt with a code of its own, whether the reply held it."""
    held_for_ack: bool = False
    """The server sent no more until our delayed ACK, as one without TCP_NODELAY does."""
    no_text: bool = False
    """A success that held no text, reasoning or tool call, though it had room for several tokens."""
    retry_after_s: float | None = None
    """How long a server that refused the request asked us to wait."""
    model: str | None = None
    """The model that the reply names."""
    calls: int = 0
    """The tool calls in the reply. Those that are broken or cut are among them."""
    broken_calls: int = 0
    """With torn arguments, no name, or the name of a tool that was not offered."""
    cut_calls: int = 0
    """Torn because the reply reached its limit."""
    doubts: tuple[str, ...] = ()
    """What is odd about a success, as short, stable names."""
    fresher_prefixes: tuple[tuple[int, float], ...] = ()
    """The tokens and the age of each shorter start that was used since, such as a shared system prompt."""
    retry_wait_ms: float = 0.0
    """From the first attempt until this one was due. `start` is the first's, so the latencies include it."""
    superseded: bool = False
    """It failed and another attempt followed, so it is not judged."""
    text: str = ""
    """The reply, without reasoning. Like the fields after it, it is not stored."""
    reasoning: str = ""
    tool_calls: list[WireObject] = []
    """In OpenAI's chat form, whatever the API."""
    sent_back: WireObject = {}
    """In a tool loop, the fields that `as_message` adds, as the server wants its turn back whole."""
    watch_ms: float = 0.0
    """How long it waited to see if the server keeps its connections. Like connecting, it is not idle."""
    body: bytes = b""
    """The JSON that `vectors` and `scores` are read from."""

    def without_reply(self) -> "Record":
        """A copy to send or store."""
        return msgspec.structs.replace(
            self, text="", reasoning="", tool_calls=[], sent_back={}, watch_ms=0.0, body=b""
        )

    def timed_from(self, wait_ms: float) -> "Record":
        """A copy whose `start` is `wait_ms` before this attempt was due, with latencies to match."""
        shift = wait_ms - self.retry_wait_ms
        latencies = {
            name: round(ms + shift, 3)
            for name in ("ttft_ms", "first_answer_ms", "e2e_ms")
            if (ms := getattr(self, name)) is not None
        }
        start, elapsed = (round(time - shift / 1000, 6) for time in (self.start, self.elapsed))
        return msgspec.structs.replace(
            self, start=start, elapsed=elapsed, retry_wait_ms=round(wait_ms, 3), **latencies
        )

    def as_message(self) -> Message:
        """The reply as the assistant's turn in a history. It is never empty, which servers refuse."""
        if self.tool_calls:
            calls = [
                call | {"function": call["function"] | {"arguments": arguments_of(call)}}
                for call in self.tool_calls
            ]
            return {"role": "assistant", "content": self.text or None, "tool_calls": calls} | self.sent_back
        said = next((text for text in (self.text, self.reasoning) if text.strip()), "...")
        return {"role": "assistant", "content": said} | self.sent_back

    @property
    def vectors(self) -> list[list[float]]:
        """The embedding of each text, in the order sent. They are decoded on each call."""
        vectors = [result.get("embedding") for result in self._results("data") if "embedding" in result]
        return [
            np.frombuffer(base64.b64decode(each), "<f4").tolist() if isinstance(each, str) else each
            for each in vectors
        ]

    @property
    def scores(self) -> list[float | None]:
        """The relevance of each document, in the order sent. None for those that `top_n` left out."""
        scores = {
            each["index"]: each.get("relevance_score", each.get("score")) for each in self._results("results")
        }
        return [scores.get(index) for index in range(self.items or 0)] if scores else []

    def _results(self, key: str) -> list[Any]:
        found = json.loads(self.body or b"[]")
        results = found if isinstance(found, list) else found.get(key) or found.get("data") or []
        return sorted(results, key=lambda result: result.get("index") or 0)

    @property
    def cut_by_length(self) -> bool:
        """Whether the reply ended at its limit. Some servers' Responses say `completed` there too."""
        if self.finish_reason in (None, "completed") and self.output_tokens and self.requested_tokens:
            return self.output_tokens >= self.requested_tokens
        return (self.finish_reason or "").lower() in _AT_LIMIT

    @property
    def gaps_ms(self) -> NDArray[np.float64]:
        return unpack_gaps(self.gaps)

    @property
    def ms_per_output_token(self) -> float | None:
        """e2e over output tokens: the nearest thing to TPOT where a reply is not streamed."""
        if self.e2e_ms is None or not self.output_tokens:
            return None
        return self.e2e_ms / self.output_tokens

    def tokens_between(self, begin: float, end: float) -> float:
        """The output tokens that arrived from `begin` to `end`, in Unix seconds.

        Tokens are shared evenly over the events; a reply that was not streamed arrives at its end.
        """
        if not self.output_tokens or self.e2e_ms is None:
            return 0
        last = self.start + self.e2e_ms / 1000
        first = last if self.ttft_ms is None else self.start + self.ttft_ms / 1000
        if begin <= first and last <= end:
            return self.output_tokens
        if last < begin or first > end:
            return 0
        times = first + np.concatenate(([0.0], np.cumsum(self.gaps_ms))) / 1000
        return self.output_tokens * int(np.count_nonzero((times >= begin) & (times <= end))) / len(times)


class Flow(msgspec.Struct, kw_only=True, gc=False):
    """Several calls of one user, timed as a whole: one line of flows.jsonl."""

    name: str
    status: Literal["ok", "failed", "cut_off"]
    error: str | None = None
    """The name of the first failure inside it."""
    start: float
    elapsed: float = 0.0
    flow_ms: float
    silent_ms: float | None = None
    """For a flow that was cut off, how long it had then gone without a token or a finished call."""
    worker: str = "local"
    stage: int | None = None
    warmup: bool = False


def known_finish(reason: str) -> bool:
    """Whether we know if a reply that ends for this reason has succeeded."""
    return reason.lower() in (*_FINISHED, *_AT_LIMIT, *GAVE_UP)


def pack_gaps(times: Sequence[float]) -> bytes:
    """Pack the gaps between `times` (seconds) as little-endian 16-bit counts of 10 µs.

    A word of 65,535 is added to the word that follows it, so a gap may be of any length.
    """
    if len(times) < 2:
        return b""
    if len(times) <= _FEW_GAPS:
        few = list(map(float.__round__, map(_to_ticks, times)))
        with suppress(struct.error):  # A gap is too long for one word, or negative.
            if _CARRY not in (short := list(map(sub, few[1:], few))):
                return struct.pack(f"<{len(short)}H", *short)
    ticks = np.rint(np.asarray(times) * (1000 * TICKS_PER_MS))
    gaps = np.maximum(ticks[1:] - ticks[:-1], 0)
    if gaps.max() < _CARRY:
        return bytes(gaps.astype("<u2"))
    carries, rests = np.divmod(gaps.astype(np.int64), _CARRY)
    words = np.full(len(gaps) + carries.sum(), _CARRY, "<u2")
    words[np.cumsum(carries + 1) - 1] = rests
    return words.tobytes()


def unpack_ticks(packed: bytes) -> NDArray[np.integer]:
    """Gaps in counts of 10 µs. The packed gaps of many records may be joined and unpacked at once."""
    words = np.frombuffer(packed, "<u2")
    ends = words != _CARRY
    return words if ends.all() else np.diff(np.cumsum(words, dtype=np.int64)[ends], prepend=0)


def unpack_gaps(packed: bytes) -> NDArray[np.float64]:
    """Gaps in milliseconds."""
    return unpack_ticks(packed).astype(np.float64) / TICKS_PER_MS
