"""From a config file and what overrides it, to the config of each User class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

from llm_users.config import Config, Stage, load_config
from llm_users.config.load import DEFAULT_DURATION
from llm_users.config.loading import Detect
from llm_users.config.target import AUTO
from llm_users.datatypes.untyped import UserData
from llm_users.errors import InputError


class _User(Protocol):
    """The parts of LLMUser that are used here. Importing the class itself would import Locust."""

    _apis: ClassVar[tuple[str, ...]]
    workload: Any

    @classmethod
    def _has_tasks(cls) -> bool: ...


UserClass = type[_User]


@dataclass(frozen=True)
class Settings:
    """`users`, `spawn_rate` and `run_time` are Locust's -u, -r and -t, or their fields in the form."""

    file: str | None = None
    overrides: UserData = field(default_factory=dict)
    out: str | None = None
    hosts: Mapping[str, str | None] = field(default_factory=dict)
    """Each class's own `host`, noted before Locust writes over it."""
    users: int | None = None
    spawn_rate: float | None = None
    run_time: float | None = None
    endless: bool = False
    search: bool = False
    allow_untrusted: bool = False
    repeat_flags: Callable[[], list[str]] = list
    """Locust's flags that shape the test, as they stand when the run starts."""

    def overridden(self, overrides: UserData) -> "Settings":
        kept = {key: value for key, value in self.overrides.items() if key not in overrides}
        return replace(self, overrides={**kept, **overrides})  # They are applied in order.

    def repeat_command(self) -> list[str]:
        """Runs the same test again from the config.yaml of its results."""
        command = ["llm-users", "search" if self.search else "run", "config.yaml", *self.repeat_flags()]
        return command + ["--allow-untrusted"] * self.allow_untrusted

    @property
    def names_a_server(self) -> bool:
        return bool(self.file or self.overrides.get("target.url") or any(self.hosts.values()))

    def configs(
        self, classes: Sequence[UserClass], shaped: bool = False, detect: Detect | None = None
    ) -> dict[str, Config]:
        """A config for each class. They differ in API and URL at most, and the run uses the first.

        Without `detect`, no server is asked, and an API may be left as `auto`.
        """
        if not self.names_a_server:
            raise InputError(
                "no server was named. Give a config (llm-users run FILE, or locust --llm-config FILE) "
                "or a URL (llm-users run --url URL, or locust -H URL).",
                key="target.url",
            )
        sends_own = any(each._has_tasks() or each.workload is not None for each in classes)
        return {
            each.__name__: self._with_locust_flags(
                self._for_class(each, classes, detect=detect), shaped, sends_own
            )
            for each in classes
        }

    def as_written(self, classes: Sequence[UserClass], default_url: str) -> Config:
        """The first class's config, before Locust's flags and the defaults of `load`."""
        return self._for_class(classes[0], classes, default_url)

    def _for_class(
        self,
        user_class: UserClass,
        classes: Sequence[UserClass],
        url: str | None = None,
        detect: Detect | None = None,
    ) -> Config:
        name, apis = user_class.__name__, user_class._apis
        overrides = (
            {"target.url": host, **self.overrides} if (host := self.hosts.get(name)) else self.overrides
        )
        defaults = {"target.url": url, "search.over": "rate" if self.search else None}
        if apis:
            api = load_config(self.file, overrides, {**defaults, "target.api": apis[0]}).target.api
            if api != AUTO and not any(not each._apis or api in each._apis for each in classes):
                raise InputError(
                    f"target.api is {api}, but {name} speaks {' or '.join(apis)}. "
                    f"Change target.api, or derive {name} from LLMUser, which speaks any.",
                    key="target.api",
                )
            overrides = {**overrides, "target.api": api if api in apis else apis[0]}
        return load_config(self.file, overrides, defaults, detect=detect)

    def _with_locust_flags(self, config: Config, shaped: bool, sends_own: bool) -> Config:
        """Lay Locust's flags and the defaults over `load`. `sends_own`: a class has requests of its own."""
        load = config.load
        changes: UserData
        if shaped or self.search:
            if self.search and (shaped or self.users or self.run_time):
                raise InputError("a search sets the load and its length itself. Remove -u, -t and any shape.")
            # With `users` set, a trace gives only lengths. The shape or the search sets the real number.
            changes = {"users": 1, "rate": None, "stages": [], "duration": None, "requests": None}
            if config.search and self.search and config.search.over == "rate":
                changes |= {"users": None, "rate": config.search.min or 1.0}
            elif shaped:
                changes |= {"arrivals": "poisson", "burstiness": 1.0}
            return _with_load(config, changes)
        paced_by = "load.rate" if load.rate else "load.stages" if load.stages else None
        paced_by = "workload.trace" if config.plays_trace else paced_by
        if paced_by and self.users is not None:
            other = " To take only its lengths, use --set load.users=N." if config.plays_trace else ""
            raise InputError(
                f"a number of users was given, but {paced_by} sets the load. Remove one of them.{other}",
                key=paced_by,
            )
        if self.users is not None and self.users < 1:
            raise InputError(f"the number of users must be at least 1, not {self.users}.")
        if self.spawn_rate is not None and not self.spawn_rate > 0:
            raise InputError(f"the spawn rate must be above 0, not {self.spawn_rate:g}.")
        if self.run_time is not None and not 0 < self.run_time < 1e9:
            raise InputError("the run time must be above 0 and under 30 years, such as -t 30s.")
        changes = {}
        if not paced_by and (self.users or sends_own or not config.has_only_tenants):
            changes["users"] = users = self.users or load.users or 1
            if self.spawn_rate:
                changes["ramp"] = users / self.spawn_rate
        if load.sweep and self.run_time:
            changes["stages"] = [each.model_copy(update={"duration": self.run_time}) for each in load.stages]
        elif load.stages:
            changes["stages"] = _shortened(load.stages, self.run_time)
        elif self.run_time or self.endless:
            changes["duration"] = self.run_time
        elif load.duration is None and load.requests is None and not config.plays_trace:
            changes["duration"] = DEFAULT_DURATION
        return _with_load(config, changes)


def _with_load(config: Config, changes: UserData) -> Config:
    return config.model_copy(update={"load": config.load.model_copy(update=changes)})


def _shortened(stages: Sequence[Stage], seconds: float | None) -> Sequence[Stage]:
    """The stages that fit in `seconds`. A ramp that is cut short keeps its slope."""
    if seconds is None:
        return stages
    kept = []
    for stage in stages:
        if seconds >= stage.duration:
            kept.append(stage)
        elif seconds > 0:
            first, to = stage.users or stage.rate or 0, stage.to
            if to is not None:
                to = first + (to - first) * seconds / stage.duration
                to = to if stage.users is None else round(to)
            kept.append(stage.model_copy(update={"duration": seconds, "to": to}))
        seconds -= stage.duration
    return kept
