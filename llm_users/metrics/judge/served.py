"""The third question: did the server do the work that it was asked for?"""

from collections.abc import Iterator

from llm_users.metrics.checks import Check, Kind
from llm_users.metrics.judge.evidence import RUN, SloEvidence, Subject, WindowEvidence
from llm_users.metrics.stats.arrays import ratio, tidy
from llm_users.metrics.summary import Queue, Stage, Window
from llm_users.text.safe import one_line
from llm_users.text.wording import number, percent, plural

GROWING = 0.02
"""A queue grows if latency gains more seconds a second than this. Less is within a search's precision."""
_MOST_UNFINISHED = 0.1


def successes(subject: Subject, window: Window, reason: str = "no request succeeded") -> Check:
    ok = window.requests.ok
    return subject.check(Kind.SUCCESSES, None if ok else reason, count=ok)


def error_rate(part: SloEvidence) -> Iterator[Check]:
    if ended := part.ok + part.failures:
        share, allowed = part.failures / ended, part.slo.max_error_rate
        reason = _too_many_failures(part, share, ended) if share > allowed else None
        yield part.subject.check(Kind.ERROR_RATE, reason, value=tidy(share), limit=allowed, count=ended)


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


def stuck_users(window: WindowEvidence) -> Iterator[Check]:
    """These requests are in no figure, but each kept its user out of the run, so they count as failures."""
    failures, allowed = sum(part.failures for part in window.parts), window.slo.max_error_rate
    ended = failures + sum(part.ok for part in window.parts)
    for kind, count, noun, fate in (
        (Kind.HUNG_WARMUPS, window.hung_warmups, "warm-up request", "hung until the end"),
        (
            Kind.STALLED_STREAMS,
            window.stalled_streams,
            "stream",
            "stalled in a scenario or stage with no success",
        ),
    ):
        if count:
            share = (failures + count) / (ended + count)
            reason = f"{plural(count, noun)} {fate}" if share > allowed else None
            yield window.subject.check(kind, reason, value=tidy(share), limit=allowed, count=count)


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


def queue_of_step(subject: Subject, rate: float, found: Queue, most_served: float | None) -> Check:
    """Random arrivals come a little faster or slower than asked, which must not decide a search's step.

    So the step's rate is compared with what the server completes: in this step if its queue grew, and
    otherwise `most_served`, the most in any earlier step whose queue grew, unless this step did better.
    """
    served, reason = found.served_per_s or 0, None
    if found.growing:
        if served < rate:
            reason = f"the queue kept growing (latency gained {(found.growth or 0) * 1000:,.0f} ms a second)"
    elif most_served is not None and found.arrived_per_s and served <= most_served * (1 + GROWING) < rate:
        reason = f"the queue would grow, as the server completes only {number(most_served)} requests/s"
    return subject.check(Kind.QUEUE, reason, value=found.growth, limit=GROWING)


def unfinished(subject: Subject, window: Window) -> Check:
    sent = window.requests.sent
    share, reason = ratio(window.unfinished, sent), None
    if (share or 0) > _MOST_UNFINISHED:
        reason = f"{percent(share)} of requests were still open after load.drain"
    return subject.check(Kind.UNFINISHED, reason, value=share, limit=_MOST_UNFINISHED, count=sent)
