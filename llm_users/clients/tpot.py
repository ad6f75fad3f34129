"""TPOT: the time from the first token to the last, divided by the tokens after the first.

Events are not tokens. A token may have no text and no event, several may share an event, and reasoning may
be counted and never sent. So the events, their text and the token count are compared, to make the time and
the count cover the same tokens. Where that cannot be done, the result is a key of `record.NO_TPOT`.
"""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from llm_users.clients.reply import EventRun, Reply

Count = Callable[[str], int | None]

_TOKEN_LIKE = re.compile(r"[A-Za-z]{1,12}|\d{1,3}|[^\w\s]{1,3}|\n+|\S")
_SAMPLE_CHARS = 4000
_AT_ONCE = (0.0002, 0.001)
"""The least and the most seconds between events that count as having come together."""
_TOLERANCE = 1.05
_TOKENIZERS_DIFFER = 1.3
_TEXTS_DIFFER = 2.5
"""How far a server's count may lie above our tokenizer's, or above `_guess_tokens`."""


class Stream(NamedTuple):
    """The events of one choice, and the tokens that it has."""

    times: Sequence[float]
    places: Sequence[int]
    """For each event, the place in `Reply.times` of the latest event with text."""
    tokens: int
    runs: list[EventRun]
    end: float
    """When its finish reason came."""


def first_choice(reply: Reply, tokens: int) -> Stream:
    """The choice that began first. `tokens` are those of all choices."""
    if not reply.silences and (len(reply.runs) == 1 or not any(run.choice for run in reply.runs)):
        end = reply.finishes.get(reply.runs[0].choice, 0.0) if reply.runs else 0.0
        return Stream(reply.times, range(len(reply.times)), tokens, reply.runs, end)
    choices = dict.fromkeys([run.choice for run in reply.runs] or [reply.silences[0][1]])
    first, *others = [_stream(reply, choice, with_reasoning=True) for choice in choices]
    if others and tokens <= len(reply.times):
        tokens = round(tokens * len(first.times) / len(reply.times))
    elif others:
        # Choices are decoded side by side, so each has tokens in proportion to its time.
        whole = sum(map(_duration, (first, *others)))
        tokens = max(len(first.times), round(tokens * _duration(first) / whole) if whole else 0)
    return _with_silent(reply, first._replace(tokens=tokens), next(iter(choices)))


def without_summary(reply: Reply, stream: Stream) -> Stream:
    """Leave out reasoning whose text is too short for its count, as a summary's is."""
    thoughts = [run for run in reply.runs if run.kind == "reasoning"]
    if not (thoughts and reply.reasoning_tokens and reply.output_tokens):
        return stream
    seen = max(reply.events("reasoning"), _guess_tokens(_text(thoughts)) * _TOKENIZERS_DIFFER)
    if seen * _TOLERANCE >= reply.reasoning_tokens:
        return stream
    answer = _stream(reply, stream.runs[0].choice, with_reasoning=False)
    share = stream.tokens / reply.output_tokens
    tokens = round(share * (reply.output_tokens - reply.reasoning_tokens))
    return _with_silent(reply, answer._replace(tokens=tokens), stream.runs[0].choice, since_first=True)


def seconds_per_token(stream: Stream, exact_count: Count | None) -> float | str:
    """TPOT, or why there is none. `exact_count` is a real tokenizer, used only where it is needed."""
    times, tokens, events = stream.times, stream.tokens, len(stream.times)
    if events < 2:
        # One token and the end-of-sequence token are the only two that can be told apart.
        tail = stream.end - times[0] if events else 0.0
        is_token = tokens == 2 and tail > _AT_ONCE[1] and len(_text(stream.runs).split()) <= 1
        return tail if is_token else "one_event"
    together = _first_burst(times)
    if together == events:
        return "at_once"
    span = times[-1] - times[together - 1]
    if tokens == events:
        return span / (events - together)
    text = _text(stream.runs)
    words = len(text.split())
    if tokens < events:
        later = tokens - max(1, round(together * tokens / events))
        is_possible = later > 0 and min(events, words) <= tokens * _TOLERANCE
        return span / later if is_possible else "miscounted"
    if stream.runs and stream.runs[0].call and tokens > max(events, words) * _TOLERANCE + 1:
        return _tool_call_tpot(stream, text, together)

    tail, tokens = _silent_tail(stream, text, span / (events - together), exact_count)
    first = together
    if share := _first_share(stream, text, together, exact_count):
        with_text = tokens * span / (span + tail * (1 - share))
        first = max(together, min(round(share * with_text), tokens - (events - together)))
    pace = (span + tail) / (tokens - first)
    gaps = sorted(later - earlier for earlier, later in pairwise(times[together - 1 :]))
    one_token_steps = pace * _TOLERANCE >= gaps[len(gaps) // 4]
    return (
        pace
        if one_token_steps or _is_plausible_count(text, events, tokens - tail / pace, exact_count)
        else "uncounted"
    )


def _stream(reply: Reply, choice: int, with_reasoning: bool) -> Stream:
    runs, places = [], {}
    for run, end in reply.run_ends():
        if run.choice == choice and (with_reasoning or run.kind != "reasoning"):
            runs.append(run)
            places.update(dict.fromkeys(range(run.first, max(end, run.first + 1))))
    times = [reply.times[place] for place in places]
    return Stream(times, list(places), len(times), runs, reply.finishes.get(choice, 0.0))


def _duration(stream: Stream) -> float:
    """From one step before the first event to the finish."""
    times = stream.times
    return max(stream.end, times[-1]) - times[0] + (times[-1] - times[0]) / max(1, len(times) - 1)


def _with_silent(reply: Reply, stream: Stream, choice: int, since_first: bool = False) -> Stream:
    """Take in the events without text, if the count shows that they are tokens."""
    start = stream.times[0] if stream.times else 0.0
    silent = [time for time, its in reply.silences if its == choice]
    later = [time for time in silent if time >= start]
    spare = stream.tokens - len(stream.times) - len(later)
    if not silent or spare < 0:
        return stream
    # Those before the first text are outside the span, so they leave the count too.
    earlier = 0 if since_first else min(spare, len(silent) - len(later))
    stream = stream._replace(tokens=stream.tokens - earlier)
    if spare - earlier > 1:
        return stream
    merged = sorted([*zip(stream.times, stream.places, strict=True), *((time, -1) for time in later)])
    places = accumulate((place for _, place in merged), max)
    return stream._replace(times=[time for time, _ in merged], places=list(places))


def _first_burst(times: Sequence[float]) -> int:
    """The events that came together with the first."""
    apart = min(max((times[-1] - times[0]) / (len(times) - 1) / 20, _AT_ONCE[0]), _AT_ONCE[1])
    count = 1
    while count < len(times) and times[count] - times[count - 1] < apart:
        count += 1
    return count


def _tool_call_tpot(stream: Stream, text: str, together: int) -> float | str:
    """A tool call's TPOT, if its arguments came a token at a time. The markup around it has no events."""
    names = {run.first for run in stream.runs}
    events = list(zip(stream.times, stream.places, strict=True))[together - 1 :]
    gaps = [end - begin for (begin, one), (end, other) in pairwise(events) if names.isdisjoint((one, other))]
    later_text = text[len(stream.runs[0].pieces[0]) :]
    if len(gaps) < 2 or not any(gaps) or _guess_tokens(later_text) > (len(stream.times) - 1) * _TOLERANCE:
        return "tool_call"
    return sum(gaps) / len(gaps)


def _silent_tail(stream: Stream, text: str, step: float, exact_count: Count | None) -> tuple[float, int]:
    """The seconds that tokens without an event took after the last one, and the tokens that are timed."""
    times, tokens = stream.times, stream.tokens
    tail, events = max(0.0, stream.end - times[-1]), len(times)
    seen = max(events, len(text.split()))
    if seen > events and exact_count and tail > step * events * (_TOLERANCE - 1):
        seen = max(seen, min(exact_count(text) or 0, tokens - 1))
    if tail <= 3 * (tokens - seen) * step * events / seen:
        return tail, tokens
    # The finish reason was late for some other cause. An end-of-sequence token then has no time.
    return 0.0, min(tokens, seen) if tokens - seen <= 1 else tokens


def _first_share(stream: Stream, text: str, together: int, exact_count: Count | None) -> float | None:
    """The share of the text that had come when the span began. None if that was one token an event."""
    events, words = len(stream.times), len(text.split())
    opening = stream.runs[0].pieces[0] if stream.runs else ""
    spaced = words * 2.5 >= events
    if not text or (spaced and (words <= events if together > 1 else len(opening.split()) <= 1)):
        return None
    if together > 1:
        return together / events
    if exact_count and (counted := exact_count(text) or 0) >= events:
        return min(exact_count(opening) or 0, counted - 1) / counted
    return len(opening.split()) / words if spaced else len(opening) / len(text)


def _is_plausible_count(text: str, events: int, tokens: float, exact_count: Count | None) -> bool:
    """Whether the text of these events can be so many tokens."""
    guess = _guess_tokens(text)
    if tokens <= max(events, guess) * _TOLERANCE:
        return True
    if exact_count and (counted := exact_count(text)) is not None:
        is_bundled = counted > events * _TOLERANCE
        return is_bundled and tokens <= counted * _TOKENIZERS_DIFFER
    if len(text.split()) <= 1:
        return tokens <= len(text.encode(errors="replace"))
    # Allow more tokens than events only as far as the text suggests that events held several.
    return tokens <= min(guess * _TEXTS_DIFFER, events + 8 * (guess - events))


def _guess_tokens(text: str) -> float:
    """A little under what most tokenizers give."""
    return len(_TOKEN_LIKE.findall(text[:_SAMPLE_CHARS])) * max(1, len(text) / _SAMPLE_CHARS)


def _text(runs: list[EventRun]) -> str:
    return "".join(piece for run in runs for piece in run.pieces)
