"""The load that a run or a stage held, in words, such as "8 users" or "7 of 20 users"."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_users.config import Config
from llm_users.datatypes.run_info import Phase, RunInfo
from llm_users.metrics.summary import Stage
from llm_users.metrics.tally.totals import Totals
from llm_users.text.wording import load_of, load_of_window, loads_of_tenants, plural

_NOTABLE_STOPS = 0.05
_SHORT_REPLIES = 0.8


class LoadLabel(NamedTuple):
    load: str
    asked: str
    users_stopped: int = 0
    users_held: int | None = None
    """Where that is fewer than were asked for."""


def _of_users(
    run: RunInfo, users: int, most: int | None, stage: int | None, since: float, begin: float, end: float
) -> LoadLabel:
    """Users that stopped before `since` were replaced when the stage began. `most` is `load.requests`."""
    asked = load_of("users", users)
    stops = [at - run.start for at in run.users_stopped if since <= at - run.start < end]
    lost = sum(end - max(at, begin) for at in stops) / (end - begin) if end > begin else 0
    reached = next(
        (each.reached for each in run.user_time if (each.stage, each.tenant) == (stage, None)), None
    )
    held = min(users if reached is None else reached, most or users)
    if lost < _NOTABLE_STOPS * users:
        stops = []
    elif (held := held - len(stops)) < 1:  # None was left at the end, so the mean says more.
        held = max(round(users - lost), 1)
    if held >= users:
        return LoadLabel(asked, asked, len(stops))
    return LoadLabel(f"{held:,} of {asked}", asked, len(stops), held)


def label_of_stage(
    run: RunInfo, index: int, phase: Phase, since: float, begin: float, end: float
) -> LoadLabel:
    if phase.users and phase.to is None:
        return _of_users(run, phase.users, None, index, since, begin, end)
    return LoadLabel(load_of_window(phase), load_of_window(phase))


def _of_run(config: Config, run: RunInfo, stages: Sequence[Stage], begin: float, end: float) -> LoadLabel:
    load, stopped = config.load, sum(stage.users_stopped for stage in stages)
    if run.shape:
        words, stopped = f"the shape {run.shape}", len(run.users_stopped)
    elif len(stages) == 1:
        return LoadLabel(stages[0].load, load_of_window(stages[0]), stopped, stages[0].users_held)
    elif stages:
        words = plural(len(stages), "stage")
    elif load.rate is not None:
        words = load_of("rate", load.rate)
    elif config.has_only_tenants:
        words = loads_of_tenants(config.workload.tenants)
    elif config.plays_trace:
        words = "a trace"
    else:
        return _of_users(run, load.users or 1, load.requests, None, float("-inf"), begin, end)
    return LoadLabel(words, words, stopped)


def replies_were_short(totals: Totals[float]) -> bool:
    return totals.tokens_answered < _SHORT_REPLIES * totals.tokens_asked


def label_of_run(
    config: Config, run: RunInfo, stages: Sequence[Stage], totals: Totals[float], begin: float, end: float
) -> LoadLabel:
    label = _of_run(config, run, stages, begin, end)
    if config.workload.tenants and not config.has_only_tenants:
        beside = f" beside {loads_of_tenants(config.workload.tenants)}"
        label = label._replace(load=label.load + beside, asked=label.asked + beside)
    if not replies_were_short(totals):
        return label
    got, asked = (tokens / totals.with_limit for tokens in (totals.tokens_answered, totals.tokens_asked))
    return label._replace(load=f"{label.load} with replies of {got:,.0f} of the {asked:,.0f} tokens asked")
