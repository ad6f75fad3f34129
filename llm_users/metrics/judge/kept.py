"""The first question: were all the results kept? Lost records may have been the failures."""

from msgspec.structs import replace

from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.checks import Check, Kind
from llm_users.metrics.judge.evidence import RUN
from llm_users.metrics.summary import Generator, Summary


def records(summary: Summary, waived: bool = False) -> Check:
    reason = "records were lost" if summary.status == "incomplete" else None
    return RUN.check(Kind.RECORDS, reason, waived=waived)


def stored(problem: str) -> Check:
    """Nothing waives this, as whoever reads the status will look for the results."""
    return RUN.check(Kind.STORED, f"the results could not be stored: {problem}")


def workers(run: RunInfo, waived: bool) -> Check:
    """For a search, whose steps do not show a worker that was lost between or after them."""
    lost = run.deserted or any(worker.lost for worker in run.workers.values())
    reason = "a worker was lost or left, so this is not to be trusted" if lost else None
    return RUN.check(Kind.RECORDS, reason, waived=waived)


def after_losses(generator: Generator, run: RunInfo) -> Generator:
    """A run that lost records or its last worker cannot show that it delivered the load."""
    if not run.deserted and run.status != "incomplete":
        return generator
    lost = "The last worker left, which ended the run early." if run.deserted else "Records were lost."
    message = " ".join(filter(None, (generator.message, lost)))
    return replace(generator, trusted=False, delivered=False, verdict_holds=False, message=message)
