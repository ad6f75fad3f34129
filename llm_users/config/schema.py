"""The whole config, and the checks that span its sections."""

from typing import Self

from pydantic import Field, model_validator

from llm_users.config.load import Load
from llm_users.config.slo import SLO, Search
from llm_users.config.target import Target
from llm_users.config.values import Key, Name, NonNegative, Problem, Section, Whole
from llm_users.config.workload import Workload


class Config(Section):
    """A load test. Only `target.url` is required."""

    target: Target = Field(description="The server.")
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
    search: Search | None = Field(default=None, description="The range of `llm-users search`.")
    cost_per_hour: NonNegative | None = Field(
        default=None, description="The server's cost, from which that of a million tokens is worked out."
    )

    @property
    def plays_trace(self) -> bool:
        """Requests leave at a trace's own times."""
        return bool(self.workload.trace) and not (self.load.users or self.load.rate or self.load.stages)

    @property
    def warnings(self) -> list[str]:
        """Settings that are allowed, but do not do here what their author may hope."""
        found = []
        if self.load.ramp > 1 and (self.load.rate or self.plays_trace):
            found.append(
                "load.ramp is for users, and a rate or a trace is not ramped. "
                "To ramp a rate, use a stage such as {rate: 1, to: 20, duration: 60}."
            )
        if self.load.users and self.load.max_in_flight != Load().max_in_flight and not self.search:
            found.append("load.max_in_flight is for a rate or a trace; each user has one request open.")
        return found

    @model_validator(mode="after")
    def _check_measurable(self) -> Self:
        slos: dict[Key, SLO | None] = {("slo",): self.slo}
        for index, scenario in enumerate(self.workload.scenarios):
            slos["workload", "scenarios", index, "slo"] = scenario.slo
        why = "triton-hf does not stream" if self.target.api == "triton-hf" else "target.stream is false"
        for key, slo in slos.items():
            for bound in ("ttft_ms", "tpot_ms"):
                if not self.target.streams and getattr(slo, bound, None):
                    raise Problem(f"cannot be measured, as {why}; bound e2e_ms instead", *key, bound)
        if self.workload.chat_template and self.target.api == "openai-chat":
            raise Problem(
                "is for raw-prompt APIs, and an openai-chat server applies the template itself; remove it",
                "workload",
                "chat_template",
            )
        return self

    @model_validator(mode="after")
    def _complete_scenario_slos(self) -> Self:
        """Done on loading, as a dump no longer tells what a scenario's SLO had left out."""
        scenarios = []
        for scenario in self.workload.scenarios:
            if scenario.slo:
                own = scenario.slo.model_dump(exclude_unset=True, exclude_none=True)
                scenario = scenario.model_copy(update={"slo": self.slo.model_copy(update=own)})
            scenarios.append(scenario)
        if scenarios:
            object.__setattr__(self, "workload", self.workload.model_copy(update={"scenarios": scenarios}))
        return self

    @model_validator(mode="after")
    def _check_pacing(self) -> Self:
        load, workload = self.load, self.workload
        has_rate = load.rate or any(stage.rate is not None for stage in load.stages)
        if load.arrivals != "poisson" and not (has_rate or (self.search and self.search.over == "rate")):
            raise Problem("applies to a rate; add load.rate, or remove it", "load", "arrivals")
        if workload.speed != 1 and not self.plays_trace:
            raise Problem(
                "has no effect, as `load` sets the pace and the trace gives lengths only; "
                "remove it, or remove users, rate and stages",
                "workload",
                "speed",
            )
        converses = workload.turns != 1 or workload.file or workload.scenarios
        if workload.think_time and not converses and (load.rate or self.plays_trace) and not self.search:
            raise Problem(
                "has no effect, as a rate or a trace says when requests leave; "
                "remove it, or use load.users or workload.turns",
                "workload",
                "think_time",
            )
        return self
