"""What makes a comparison of runs unfair: other work, other definitions, or a faulty run."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from llm_users.config import Config
from llm_users.datatypes.figures import label_of
from llm_users.metrics.answers.changes import value_of
from llm_users.metrics.summary import DEFINITIONS, Summary
from llm_users.text.wording import number

_LENGTHS_DIFFER = 0.1
_MUCH_LESS = 0.75


class Result(NamedTuple):
    name: str
    summary: Summary
    config: Config | None = None


def _settings(config: Config, with_load: bool) -> dict[str, Any]:
    """What makes the work differ. The server, the model, the seed and the run's length do not."""
    load = {"users", "rate", "arrivals", "burstiness", "stages"} if with_load else {"arrivals", "burstiness"}
    sections = {
        "target": config.target.model_dump(include={"api", "stream", "client", "params", "ignore_eos"}),
        "workload": config.workload.model_dump(exclude={"salt"}),
        "load": {key: value for key, value in config.load.model_dump().items() if key in load},
    }
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def differing_settings(results: Sequence[Result], *, with_load: bool) -> list[str]:
    found = [_settings(result.config, with_load) for result in results if result.config]
    keys = dict.fromkeys(key for each in found for key in each)
    return [key for key in keys if any(each.get(key) != found[0].get(key) for each in found)]


def differing_work(sides: Sequence[tuple[str, Sequence[Result]]]) -> Iterator[str]:
    for metric in ("input_tokens", "output_tokens"):
        means = [
            (fmean(values), name)
            for name, results in sides
            if (values := [v for result in results if (v := value_of(result.summary, f"{metric}.mean"))])
        ]
        if means and max(means)[0] > min(means)[0] * (1 + _LENGTHS_DIFFER):
            (first, here), (second, there) = sorted((min(means), max(means)), key=means.index)
            yield (
                f"The work done differs: a mean of {number(first)} {label_of(metric)} in {here}, "
                f"and {number(second)} in {there}."
            )


def lighter_work(base: Sequence[Result], new: Sequence[Result]) -> str | None:
    """A server that cuts prompts or replies short looks fast, only because it does less."""
    if differing_settings([*base, *new], with_load=False):
        return None
    for metric in ("input_tokens", "output_tokens"):
        means = [[value_of(result.summary, f"{metric}.mean") for result in side] for side in (base, new)]
        before, after = ([value for value in side if value is not None] for side in means)
        if before and after and fmean(after) < _MUCH_LESS * fmean(before):
            return f"{number(fmean(after))} {label_of(metric)} a request, against {number(fmean(before))}"
    return None


def caveats(result: Result) -> Iterator[str]:
    name, summary, _ = result
    requests = summary.requests
    if not summary.generator.trusted:
        yield f"{name} is not to be trusted. {summary.generator.message}"
    if summary.status != "complete":
        yield f"{name} is an {summary.status} run."
    if (cut := summary.unfinished) > 0.05 * requests.sent:
        yield f"{name} has {cut:,} requests that were cut off, and its latencies leave them out."
    if older := summary.uncorrected:
        how = "its records" if summary.definitions == DEFINITIONS else "a summary without records"
        yield (
            f"{name} was measured by older definitions. These could not be corrected from {how}: "
            f"{'; '.join(older)}. Run it again to compare like with like."
        )
