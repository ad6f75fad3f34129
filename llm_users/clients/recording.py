"""Turns a finished Reply into a Record: counts, latencies, and how far they can be trusted."""

from collections.abc import Callable

from llm_users.clients import failures
from llm_users.clients.api import prompt_text
from llm_users.clients.reply import Reply
from llm_users.record import TOUCHED_MS, CountedBy, Record, Status, pack_gaps
from llm_users.request import Request
from llm_users.text import one_line

Count = Callable[[str], int | None]

_BURST = 10
"""This many events at once are more than speculative decoding gives."""
_BURST_SECONDS = 0.001
_SURELY_MERGED = 0.025
_MESSAGE_CHARS = 400
_MOST_TOKENS = 10**9


def make_record(
    request: Request, reply: Reply, epoch: float, count: Count, exact: bool, scrub: Callable[[str], str]
) -> Record:
    _drop_wild_counts(reply)
    failure, times = reply.failure, reply.times
    status: Status = "ok"
    if failure is not None:
        status = "cut_off" if failure.name in (failures.CUT_OFF, failures.ABANDONED) else "failed"
    text = _valid("".join(reply.pieces) if reply.text is None else reply.text)
    output_tokens, counted_by = _output_tokens(reply, status, text, count, exact)
    prompt_tokens = request.input_tokens
    if prompt_tokens is None:
        prompt_tokens = count(_valid(prompt_text(request)))
    streamed = (output_tokens or 0) - (0 if reply.thoughts else reply.hidden_tokens)
    late_ms = _ms(lateness(reply))
    never_left = reply.sent is None and status == "cut_off"
    return Record(
        status=status,
        error=failure.name if failure else None,
        message=one_line(scrub(failure.message), _MESSAGE_CHARS) if failure else None,
        start=round(reply.start + epoch, 6),
        send_lag_ms=_ms(reply.lag),
        connect_ms=None if reply.connect is None else _ms(reply.connect),
        ttft_ms=_ms(times[0] - reply.start) if times else None,
        tpot_ms=_ms((times[-1] - times[0]) / (streamed - 1)) if len(times) > 1 and streamed > 1 else None,
        e2e_ms=None if never_left else _ms(reply.ended - reply.start),
        input_tokens=prompt_tokens if reply.input_tokens is None else reply.input_tokens,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        requested_tokens=request.max_tokens,
        cached_tokens=reply.cached_tokens,
        counted_by=counted_by,
        finish_reason=reply.finish_reason and one_line(scrub(reply.finish_reason), 40),
        gaps=pack_gaps(times),
        scenario=request.scenario,
        turn=request.turn,
        touched=late_ms > TOUCHED_MS,
        late_ms=late_ms,
        buffered=looks_buffered(reply),
        retried=reply.retried,
        probe=request.probe,
        text=text,
    )


def _drop_wild_counts(reply: Reply) -> None:
    """A count such as -1 or 2**64 - 1 stands for "unknown", and would wreck every sum."""
    reply.input_tokens, reply.output_tokens, reply.cached_tokens = (
        count if count is not None and 0 <= count <= _MOST_TOKENS else None
        for count in (reply.input_tokens, reply.output_tokens, reply.cached_tokens)
    )
    if not 0 <= reply.hidden_tokens <= (reply.output_tokens or 0):
        reply.hidden_tokens = 0


def _ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1000 if seconds > 0 else 0.0


def _valid(text: str) -> str:
    """Join the halves of surrogate pairs that came in different events, and replace lone ones."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _output_tokens(
    reply: Reply, status: Status, text: str, count: Count, exact: bool
) -> tuple[int | None, CountedBy | None]:
    events = len(reply.times)
    # Some gateways send a usage block of zeros beside real output.
    if reply.output_tokens or (reply.output_tokens == 0 and not (events or text)):
        return reply.output_tokens, "server"
    if events and reply.token_per_event and not (exact and status == "ok"):
        return events, "events"
    if status == "ok" or (status == "cut_off" and events):
        counts = [count(part) for part in (text, _valid("".join(reply.thoughts))) if part]
        if None not in counts and (counts or not events):
            total = sum(filter(None, counts))
            amended = reply.amend_count(total) if reply.amend_count else total
            return amended, "tokenizer" if exact else "estimate"
    return (events, "events") if events else (None, None)


def lateness(reply: Reply) -> float:
    """The most seconds by which we may have moved the send, the first token or the last."""
    times, worst = reply.times, reply.lag
    for first, count, unwatched, stamped, _ in reply.late_reads:
        is_last = first + count == len(times)
        if not stamped:
            if (count and first == 0) or is_last:
                worst = max(worst, unwatched)
        elif count > 1 and (first == 0 or is_last):
            # Events that the server sent together did not need the pause to meet in one read.
            apart = (count - 1) * (times[-1] - times[0]) / (len(times) - 1)
            if unwatched > min(apart / 2, _SURELY_MERGED):
                worst = max(worst, unwatched)
        elif is_last and first > 1:
            # The last token has the time of the closing events. That is off only if they trailed it,
            # which would show as a last gap longer than any other.
            longest = max(times[index] - times[index - 1] for index in range(1, first))
            worst = max(worst, min(unwatched, times[first] - times[first - 1] - longest))
    return worst


def looks_buffered(reply: Reply) -> bool:
    """Whether much of the stream came in large bursts that were not of our own making."""
    times = reply.times
    starts = range(0, len(times) - _BURST + 1, len(times) // 24 + 1)
    bursts = [start for start in starts if times[start + _BURST - 1] - times[start] < _BURST_SECONDS]
    for read in reply.late_reads if bursts else ():
        if read.segments is None or read.events < _BURST * read.segments:
            bursts = [start for start in bursts if not read.first - _BURST < start < read.first + read.events]
    return bool(bursts) and 4 * len(bursts) >= len(starts)
