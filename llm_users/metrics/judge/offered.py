"""The second question: did the tester offer the load that was asked for, and on time?"""

from msgspec.structs import replace

from llm_users.metrics.checks import Check, Kind
from llm_users.metrics.judge.evidence import Subject
from llm_users.metrics.summary import Generator, OnTime

_CAUSES: dict[str | None, str] = {
    "process": ", as its process was full",
    "machine": ", as the machine was busy",
}


def why_untrusted(generator: Generator) -> str:
    if generator.delivered is None:
        return "the tester could not keep up"
    if not generator.delivered:
        return "the tester did not deliver the load"
    late = " and ".join(generator.late) or "reads"
    return f"the tester's {late} were late{_CAUSES.get(generator.cause, '')}"


def load(subject: Subject, generator: Generator, lateness_matters: bool, waived: bool = False) -> list[Check]:
    """Lateness is weighed only where the load was delivered."""
    why = why_untrusted(generator)
    if not generator.delivered:
        return [subject.check(Kind.LOAD, why, waived=waived)]
    late = why if lateness_matters and not generator.trusted else None
    return [
        subject.check(Kind.LOAD, None),
        subject.check(Kind.LATENESS, late, value=generator.touched_share, waived=waived),
    ]


def weigh_lateness(
    generator: Generator, met: bool, met_on_time: dict[OnTime, bool], bounded: bool, flows_met: bool
) -> Generator:
    """Say whether the SLO's verdict is the same without the tester's lateness.

    Without a bound on latency the figures themselves are the result, so no verdict can hold.
    """
    same = all(each == met for each in met_on_time.values())
    holds = not generator.trusted and bool(generator.delivered) and bounded and same
    return replace(generator, verdict_holds=holds, met_on_time=met_on_time["least"] and flows_met)
