"""The load of a run or a stage in words, such as "8 users"."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_users.config import Config
from llm_users.datatypes.run_info import Phase, RunInfo
from llm_users.metrics.summary import Stage
from llm_users.text.wording import load_of, load_of_window, plural

_NOTABLE_STOPS = 0.05


class LoadLabel(NamedTuple):
    load: str
    users_stopped: int = 0


def _less_stopped_users(
    load: str, users: int | None, stops: list[float], begin: float, end: float
) -> LoadLabel:
    """`stops` are the times at which users stopped by themselves."""
    stops = [at for at in stops if at < end]
    lost = sum(end - max(at, begin) for at in stops) / (end - begin) if end > begin else 0
    if not users or lost < _NOTABLE_STOPS * users:
        return LoadLabel(load)
    return LoadLabel(
        f"{max(users - lost, 0):,.1f} users on average ({len(stops):,} of {users:,} stopped early)",
        len(stops),
    )


def label_of_stage(run: RunInfo, phase: Phase, since: float, begin: float, end: float) -> LoadLabel:
    """Users that stopped before `since` were replaced when the stage began."""
    stops = [at - run.start for at in run.users_stopped if at - run.start >= since]
    return _less_stopped_users(load_of_window(phase), phase.users, stops, begin, end)


def label_of_run(
    config: Config, run: RunInfo, stages: Sequence[Stage], begin: float, end: float
) -> LoadLabel:
    load = config.load
    if run.shape:
        return LoadLabel(f"the shape {run.shape}", len(run.users_stopped))
    if stages:
        words = stages[0].load if len(stages) == 1 else plural(len(stages), "stage")
        return LoadLabel(words, sum(stage.users_stopped for stage in stages))
    if load.rate is not None:
        return LoadLabel(load_of("rate", load.rate))
    if config.plays_trace:
        return LoadLabel("a trace")
    users, stops = load.users or 1, [at - run.start for at in run.users_stopped]
    return _less_stopped_users(load_of("users", users), users, stops, begin, end)
