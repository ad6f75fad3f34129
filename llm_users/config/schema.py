"""The whole config, and the checks that span its sections."""

from collections.abc import Iterator
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from llm_users.config.http_values import has_authorization
from llm_users.config.literals import Literals, map_texts, restore
from llm_users.config.load import Load
from llm_users.config.slo import SLO, Search
from llm_users.config.target import Target
from llm_users.config.tune import Tune
from llm_users.config.usable import API_KEYS, ESSENTIAL_KEYS, can_use, why_unmeasurable
from llm_users.config.values import Conflict, Name, NonNegative, Problem, Section, Switch, Whole
from llm_users.config.workload import Scenario, Workload
from llm_users.datatypes.figures import BOUNDED
from llm_users.datatypes.request import DEFAULT_SCENARIO
from llm_users.datatypes.untyped import UserData
from llm_users.errors import Fix
from llm_users.limits import TARGETS


class Config(Section):
    """A load test. Only `target.url` is required."""

    label: Name | None = Field(default=None, max_length=100, description="Names the run in every report.")
    target: Target = Field(description="The server.")
    targets: dict[Name, Target] = Field(
        default={}, max_length=TARGETS, description="Further servers by name, each like `target`."
    )
    tokenizer: Name | None = Field(
        default=None,
        description="A hub name, a folder or a `tokenizer.json`; the model's where left out. "
        "`words` needs no download, and marks lengths as estimates.",
    )
    seed: Whole = Field(
        default=1, description="Fixes lengths and arrival times. Prompt text is new on every run."
    )
    workload: Workload = Field(default_factory=Workload, description="What is sent.")
    load: Load = Field(default_factory=Load, description="How much is sent, and for how long.")
    slo: SLO = Field(default_factory=SLO, description="What counts as good.")
    search: Search | None = Field(default=None, description="What `llm-users search` varies, and plans for.")
    # It is in no dump, so a command reaches neither the workers nor a results folder.
    tune: Tune | None = Field(default=None, exclude=True, description="What `llm-users tune` varies.")
    cost_per_hour: NonNegative | None = Field(
        default=None, description="The server's cost, from which that of a million tokens is worked out."
    )
    save_text: Switch = Field(default=False, description="Keep prompts and replies, in `texts.jsonl`.")

    def target_of(self, scenario: Scenario | None) -> Target:
        return self.targets[scenario.target] if scenario and scenario.target else self.target

    def dump_with_secrets(self) -> UserData:
        """The config for workers, with any secrets that were written in it, as they have no other source."""
        data: UserData = restore(self.model_dump(mode="json"), self.target._literals)
        return data

    @property
    def plays_trace(self) -> bool:
        """Requests leave at a trace's own times."""
        return bool(self.workload.trace) and not (self.load.users or self.load.rate or self.load.stages)

    @property
    def has_only_tenants(self) -> bool:
        """Every scenario has a load of its own, and `load` names none, so there is no main load."""
        load, workload = self.load, self.workload
        paced = load.users or load.rate or load.stages or workload.trace
        return not paced and 0 < len(workload.tenants) == len(workload.scenarios)

    @property
    def main_scenarios(self) -> list[Scenario]:
        """What the main load is drawn from. Where no scenario is left for that, it is the workload itself."""
        mix = [each for each in self.workload.scenarios if not (each.is_tenant or self.workload.trace)]
        return [] if self.has_only_tenants else mix or [Scenario.model_validate({"name": DEFAULT_SCENARIO})]

    @property
    def sent_scenarios(self) -> list[Scenario]:
        """Those that requests are drawn from."""
        return [*self.main_scenarios, *self.workload.tenants]

    @property
    def warnings(self) -> list[str]:
        """Settings that are allowed, but do not do here what their author may hope."""
        found = []
        if names := ", ".join(self.target._literals):
            found.append(
                "The config holds a secret. It is sent, to any workers too, but neither stored nor shown: "
                f"the results name a variable in its place ({names}). Write ${{NAME}} in the config instead."
            )
        found += [
            f"workload.{key} is not used, as {self._first_api} has no use for it."
            for key in self._unused_keys()
        ]
        if self.load.ramp > 1 and self.load.rate:
            found.append(
                "load.ramp is for users, and a rate is not ramped. "
                "To ramp a rate, use a stage such as {rate: 1, to: 20, duration: 60}."
            )
        is_timed = self.search or any(tenant.rate for tenant in self.workload.tenants)
        if self.load.users and self.load.max_in_flight != Load().max_in_flight and not is_timed:
            found.append("load.max_in_flight is for a rate or a trace; each user has one request open.")
        if self.slo.recovery is not None and all(stage.judge for stage in self.load.stages):
            found.append("slo.recovery is not used, as no stage that runs has `judge: false`.")
        return found

    @property
    def _first_api(self) -> str:
        return self.target_of(self.sent_scenarios[0]).api

    def _unused_keys(self) -> list[str]:
        targets = [self.target_of(each) for each in self.sent_scenarios]
        return [
            key
            for key in API_KEYS
            if getattr(self.workload, key) != Workload.model_fields[key].default
            and not any(can_use(target, key) for target in targets)
        ]

    @model_validator(mode="after")
    def _check_apis(self) -> Self:
        """Refuse what no API of the run can use."""
        workload = self.workload
        for index, scenario in enumerate(workload.scenarios):
            self._check_scenario(scenario, "workload", "scenarios", index)
        for key in self._unused_keys():
            if key in ESSENTIAL_KEYS:
                raise _not_taken(self._first_api, "workload", key)
        targets = [self.target, *self.targets.values()]
        for figure in BOUNDED:
            reasons = [why_unmeasurable(target, figure) for target in targets]
            if self.slo.bound(figure) and all(reasons):
                raise Problem(f"cannot be measured, as {reasons[0]}; bound e2e_ms instead", "slo", figure)
        if workload.chat_template and all(target.description.chat for target in targets):
            raise Problem(
                f"is for raw-prompt APIs, and an {self.target.api} server applies the template itself; "
                "remove it",
                "workload",
                "chat_template",
            )
        return self

    def _check_scenario(self, scenario: Scenario, *here: str | int) -> None:
        if scenario.target and scenario.target not in self.targets:
            known = f"the names there are {', '.join(self.targets)}" if self.targets else "add it there"
            raise Problem(f"is not a name in `targets`; {known}", *here, "target")
        target = self.target_of(scenario)
        for key in API_KEYS:
            if getattr(scenario, key) is not None and not can_use(target, key):
                raise _not_taken(target.api, *here, key)
        for figure in BOUNDED:
            if scenario.slo and scenario.slo.bound(figure) and (why := why_unmeasurable(target, figure)):
                raise Problem(f"cannot be measured, as {why}; bound e2e_ms instead", *here, "slo", figure)
        if scenario.slo and scenario.slo.bound("flow_ms") not in (None, self.slo.bound("flow_ms")):
            raise Problem(
                "bounds flows, not a scenario's requests; move it to `slo`", *here, "slo", "flow_ms"
            )
        if scenario.slo and scenario.slo.recovery not in (None, self.slo.recovery):
            raise Problem("holds for the whole run; move it to `slo`", *here, "slo", "recovery")
        has_key = scenario.api_key_env or has_authorization(scenario.headers)
        if has_key and "@" in urlsplit(target.url).netloc:
            raise Problem("has a key, and its target's URL has a password; keep one", *here)
        if scenario.is_tenant and scenario.name == DEFAULT_SCENARIO:
            raise Problem("is the name of the main load's requests; give a tenant another", *here, "name")

    @model_validator(mode="after")
    def _complete_scenario_slos(self) -> Self:
        """Merge `slo` into each scenario's. Done on loading, as a dump does not show which keys were set."""
        scenarios = []
        for scenario in self.workload.scenarios:
            target = self.target_of(scenario)
            unusable = {
                name: None for name in BOUNDED if self.slo.bound(name) and why_unmeasurable(target, name)
            }
            if scenario.slo or unusable:
                own = scenario.slo.model_dump(exclude_unset=True, exclude_none=True) if scenario.slo else {}
                scenario = scenario.model_copy(update={"slo": self.slo.model_copy(update=own | unusable)})
            scenarios.append(scenario)
        self._set_scenarios(scenarios)
        return self

    def _set_scenarios(self, scenarios: list[Scenario]) -> None:
        if scenarios:
            object.__setattr__(self, "workload", self.workload.model_copy(update={"scenarios": scenarios}))

    @model_validator(mode="after")
    def _hide_literal_secrets(self) -> Self:
        literals = Literals()
        literals.values |= self.target._literals
        scenarios = [
            each.model_copy(update={"params": literals.hide("", each.params)})
            for each in self.workload.scenarios
        ]

        def hidden(target: Target, name: str | None) -> Target:
            target = _with_a_key(target, [each for each in self.sent_scenarios if each.target == name])
            url, *more = map(literals.hide_query, target.urls)
            metrics_url = target.metrics_url and literals.hide_query(target.metrics_url)
            fields = {key: literals.hide("", getattr(target, key)) for key in ("headers", "params")}
            fields["gpu_metrics_url"] = map_texts(
                target.gpu_metrics_url, lambda url, _: literals.hide_query(url)
            )
            target = target.model_copy(update={"url": url, "metrics_url": metrics_url, **fields})
            target._more_urls, target._literals = tuple(more), literals.values
            target._scenario_params = tuple(each.params for each in scenarios if each.target == name)
            target._scenario_secrets = tuple(_secrets_of(scenarios, name))
            return target

        self._set_scenarios(scenarios)
        object.__setattr__(self, "target", hidden(self.target, None))
        object.__setattr__(self, "targets", {name: hidden(each, name) for name, each in self.targets.items()})
        return self

    @model_validator(mode="after")
    def _check_pacing(self) -> Self:
        load, workload = self.load, self.workload
        has_rate = load.rate or any(stage.rate is not None for stage in load.stages)
        has_rate = has_rate or any(tenant.rate for tenant in workload.tenants)
        if load.arrivals != "poisson" and not (has_rate or (self.search and self.search.over == "rate")):
            raise Problem(
                "applies to a rate; add load.rate, or remove it", "load", "arrivals", blames="load.rate"
            )
        converses = workload.turns != 1 or workload.file or workload.scenarios
        if workload.think_time and not converses and (load.rate or self.plays_trace) and not self.search:
            raise Problem(
                "has no effect, as a rate or a trace says when requests leave;",
                "workload",
                "think_time",
                fix=(Fix.REMOVE_OR, "use load.users or workload.turns"),
            )
        return self


def _with_a_key(target: Target, scenarios: list[Scenario]) -> Target:
    """Where only its scenarios have keys, a target borrows the first, to ask for the model and the limits."""
    has_key = target.api_key_env or has_authorization(target.headers)
    if has_key or not scenarios or not all(each.api_key_env for each in scenarios):
        return target
    return target.model_copy(update={"api_key_env": scenarios[0].api_key_env})


def _secrets_of(scenarios: list[Scenario], target: str | None) -> Iterator[tuple[str, str]]:
    for index, scenario in enumerate(scenarios):
        if scenario.target == target:
            here = f"workload.scenarios[{index}]"
            yield from ((f"{here}.headers.{name}", value) for name, value in scenario.headers.items())
            if scenario.api_key_env:
                yield f"{here}.api_key_env", f"${{{scenario.api_key_env}}}"


def _not_taken(api: str, *key: str | int) -> Problem:
    return Conflict(f"`api: {api}`, which does not take it; remove it", *key, blames="target.api")
