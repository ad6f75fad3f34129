"""The second question: was the load that was planned really applied, and on time?"""

from collections.abc import Iterator

from msgspec.structs import replace

from llm_users.metrics.checks import Check, Kind
from llm_users.metrics.judge.evidence import LoadEvidence, Subject
from llm_users.metrics.stats.arrays import tidy
from llm_users.metrics.summary import Generator, OnTime
from llm_users.text.safe import one_line
from llm_users.text.wording import percent

NEEDED = 0.95
_GRACE_S = 1.0
"""This much of the whole load may be lost, however short the run."""
_CAUSES: dict[str | None, str] = {
    "process": ", as its process was full",
    "machine": ", as the machine was busy",
}


def applied_share(load: LoadEvidence) -> float | None:
    return tidy(max(1 - (load.tester_s + load.server_s) / load.seconds, 0)) if load.seconds else None


def _allowed_s(load: LoadEvidence) -> float:
    return max((1 - NEEDED) * load.seconds, _GRACE_S)


def tester_fell_short(load: LoadEvidence) -> bool:
    """Where only the two losses together are too much, the larger one is to blame."""
    allowed = _allowed_s(load)
    return load.tester_s + load.server_s > allowed and load.tester_s > min(load.server_s, allowed)


def held_off(subject: Subject, load: LoadEvidence) -> Iterator[Check]:
    if not load.server_s:
        return
    allowed, share, reason = _allowed_s(load), applied_share(load), None
    if load.tester_s + load.server_s > allowed and load.server_s >= min(load.tester_s, allowed):
        cause = one_line(max(load.held_s, key=load.held_s.__getitem__), 60)
        reason = f"it held the load off ({cause}), so only {percent(share)} of it was applied"
    yield subject.check(Kind.HELD_OFF, reason, value=share, limit=NEEDED)


def why_untrusted(generator: Generator) -> str:
    if generator.delivered is None:
        return "the tester could not keep up"
    if not generator.delivered:
        share = generator.applied_share
        applied = f" (only {percent(share)} of it)" if share is not None and share < NEEDED else ""
        return f"the tester did not deliver the load{applied}"
    late = " and ".join(generator.late) or "reads"
    return f"the tester's {late} were late{_CAUSES.get(generator.cause, '')}"


def load(subject: Subject, generator: Generator, lateness_matters: bool, waived: bool = False) -> list[Check]:
    """Lateness is weighed only where the load was delivered."""
    why = why_untrusted(generator)
    delivered = subject.check(
        Kind.LOAD,
        None if generator.delivered else why,
        value=generator.applied_share,
        limit=NEEDED,
        waived=waived,
    )
    if not generator.delivered:
        return [delivered]
    late = why if lateness_matters and not generator.trusted else None
    return [delivered, subject.check(Kind.LATENESS, late, value=generator.touched_share, waived=waived)]


def weigh_lateness(
    generator: Generator, met: bool, met_on_time: dict[OnTime, bool], bounded: bool, flows_met: bool
) -> Generator:
    """Say whether the SLO's verdict is the same without the tester's lateness.

    Without a bound on latency the figures themselves are the result, so no verdict can hold.
    """
    same = all(each == met for each in met_on_time.values())
    holds = not generator.trusted and bool(generator.delivered) and bounded and same
    return replace(generator, verdict_holds=holds, met_on_time=met_on_time["least"] and flows_met)
