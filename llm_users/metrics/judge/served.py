"""The third question: did the server do the work that it was asked for?"""

from collections.abc import Iterator

from llm_users.metrics.checks import Check, Kind
from llm_users.metrics.judge.evidence import RUN, SloEvidence, Subject, WindowEvidence
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.summary import Stage, Window
from llm_users.text.safe import one_line
from llm_users.text.wording import number, percent, plural

GROWING = 0.02
"""A queue grows if latency gains more seconds a second than this."""
_MOST_UNFINISHED = 0.1
FEWEST_ALIKE = 10
"""When this many replies all have the same defect, it is not the chance of their prompts."""


def successes(
    subject: Subject, window: Window, giving: int = 0, reason: str = "no request succeeded"
) -> Check:
    """`giving` are the unfinished requests that were still giving text, which are no failures."""
    counts = window.requests
    reason_if_none = None if counts.ok or giving else reason
    return subject.check(
        Kind.SUCCESSES, reason_if_none, undecided=not (counts.sent or counts.dropped), count=counts.ok
    )


def leaks(subject: Subject, count: int) -> Iterator[Check]:
    """No error rate allows for one, and one in the warm-up counts too."""
    if count:
        reason = f"it gave {plural(count, 'request')} the text of another (crosstalk)"
        yield subject.check(Kind.LEAKS, reason, count=count)


def content(part: SloEvidence, fewest: int = 1) -> Iterator[Check]:
    """A reply may be empty or a refusal, but not every one of `fewest` or more that came to an end."""
    replies = part.replies
    if part.ok >= fewest and replies.without_text + replies.refusals >= part.ok > part.giving:
        what = "held no text" if replies.without_text > replies.refusals else "were refused or filtered"
        yield part.subject.check(
            Kind.CONTENT, f"the replies to all {part.ok:,} {part.noun} {what}", count=part.ok
        )


def prompts(window: WindowEvidence) -> Iterator[Check]:
    """A low count is excused by a cache only as long as new prompts are counted in full."""
    for part in window.parts[None] if window.new_prompts_cut else ():
        if low := part.replies.prompts_low:
            reason = f"it counted too few tokens in {plural(low, 'prompt')}, new ones too (prompt_cut)"
            yield _as_failures(part, Kind.PROMPTS, low, reason)


def _as_failures(part: SloEvidence, kind: Kind, count: int, reason: str) -> Check:
    """Successes that only the run as a whole shows to have failed."""
    share, allowed = (part.failures + count) / (part.failures + part.ok), part.slo.max_error_rate
    return part.subject.check(
        kind, reason if share > allowed else None, value=tidy(share), limit=allowed, count=count
    )


def tool_calls(part: SloEvidence) -> Iterator[Check]:
    """Small models break some calls. If all are broken, it is the server's parser, and they are failures."""
    replies = part.replies
    if replies.broken_calls == replies.calls >= FEWEST_ALIKE:
        reason = f"all {replies.calls:,} tool calls of the {part.noun} were broken (bad_tool_call)"
        yield _as_failures(part, Kind.TOOL_CALLS, replies.with_broken_call, reason)


def error_rate(part: SloEvidence) -> Iterator[Check]:
    """A request that was still giving text is among those that did not fail."""
    if ended := part.ok + part.failures + part.giving:
        share, allowed = part.failures / ended, part.slo.max_error_rate
        reason = _too_many_failures(part, share, ended) if share > allowed else None
        misses = part.failures, ended, allowed
        yield part.subject.check(
            Kind.ERROR_RATE, reason, value=tidy(share), limit=allowed, count=ended, misses=misses
        )


def _too_many_failures(part: SloEvidence, share: float, ended: int) -> str:
    fates = {"failed": part.failed, "were dropped": part.dropped, "hung": part.hung}
    how = " or ".join(word for word, count in fates.items() if count)
    allowed = f"{percent(part.slo.max_error_rate)} allowed"
    if part.hung and part.subject.scope != "flow":
        if part.hung == part.failures:
            return f"{part.hung:,} of {ended:,} {part.noun} hung ({percent(share)}; {allowed})"
        allowed += f"; {part.hung:,} hung"
    return f"{percent(share)} of {part.noun} {how} ({allowed})"


def silence(window: WindowEvidence) -> Check:
    """A frozen server delays only the few requests that are open, so no percentile shows it."""
    share, allowed, reason = window.silence.share, 1 - window.slo.attainment, None
    if (share or 0) > allowed:
        reason = (
            f"it sent nothing for {number(window.silence.total_s)} s with requests open, "
            f"{percent(share)} of the time ({percent(tidy(allowed))} allowed)"
        )
    return window.subject.check(Kind.SILENCE, reason, value=share, limit=tidy(allowed))


def other_failures(failures: dict[str, int]) -> Check:
    """Those of a locustfile's own calls and tasks, which have no record."""
    count, reason = sum(failures.values()), None
    if failures:
        commonest = one_line(max(failures, key=failures.__getitem__))
        reason = (
            f"the locustfile's own calls or tasks failed {plural(count, 'time')} (most often {commonest})"
        )
    return RUN.check(Kind.OTHER_FAILURES, reason, count=count)


def queue(subject: Subject, window: Window) -> Iterator[Check]:
    """Only at a steady rate: with users, or in a ramp, rising latency does not show an overload."""
    steady = not isinstance(window, Stage) or (window.users is None and window.to is None)
    if steady and window.queue and window.queue.growing is not None:
        reason = "the queue kept growing" if window.queue.growing else None
        yield subject.check(Kind.QUEUE, reason, value=window.queue.growth, limit=GROWING)


def overloaded(window: Window) -> bool:
    return not all(check.passed for check in queue(RUN, window))


def unfinished(subject: Subject, window: Window) -> Check:
    sent = window.requests.begun
    share, reason = ratio(window.unfinished, sent), None
    if (share or 0) > _MOST_UNFINISHED:
        reason = f"{percent(share)} of requests were still open after load.drain"
    return subject.check(Kind.UNFINISHED, reason, value=share, limit=_MOST_UNFINISHED, count=sent)
