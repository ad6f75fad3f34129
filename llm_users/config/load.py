"""The `load` section: how much is sent, and for how long."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from llm_users.config.values import (
    WORD,
    Conflict,
    Count,
    NonNegative,
    Period,
    Positive,
    Problem,
    Seconds,
    Section,
    Switch,
    to_number,
    to_whole,
)
from llm_users.limits import SWEEP_STEPS

DEFAULT_DURATION = 60.0


class Stage(Section):
    """A step, or with `to` a linear ramp. Each stage gets its own figures."""

    users: Annotated[int, Field(ge=0), BeforeValidator(to_whole)] | None = Field(
        default=None, description="Users, in a closed loop."
    )
    rate: NonNegative | None = Field(default=None, description="Requests a second, in an open loop.")
    to: NonNegative | None = Field(default=None, description="The users or the rate at the stage's end.")
    duration: Period = Field(description="The stage's length.")
    judge: Switch = Field(
        default=True, description="`false` gives it figures and no checks, as [a spike](production.md) needs."
    )

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.users is None) == (self.rate is None):
            raise Problem("needs either `users` or `rate`, such as {rate: 10, duration: 30}")
        if self.users is not None and self.to is not None and self.to != int(self.to):
            raise Problem("must be a whole number of users", "to")
        return self


class Load(Section):
    """How much is sent, and for how long. Give one of `users`, `rate` and `stages`; else one user."""

    users: Count | None = Field(
        default=None, description="Closed loop: users, who each wait for their reply. A list is a sweep."
    )
    rate: Positive | None = Field(
        default=None, description="Open loop: requests a second. A list is a sweep."
    )
    arrivals: Annotated[Literal["poisson", "constant", "gamma"], WORD] = Field(
        default="poisson", description="How the requests of a rate are spaced."
    )
    burstiness: Annotated[float, Field(ge=0.001, le=1e6), BeforeValidator(to_number)] = Field(
        default=1.0,
        description="The shape of `gamma` arrivals: below 1 is burstier than Poisson, above 1 steadier.",
    )
    duration: Period | None = Field(
        default=None,
        description="The measured time, or each step's in a sweep. Where left out: 60 s, but no limit with "
        "`requests` or a trace.",
    )
    requests: Count | None = Field(default=None, description="End after exactly this many, over all workers.")
    ramp: Seconds = Field(
        default=1.0,
        description="The time over which users start, or recorded conversations that have no times.",
    )
    warmup: Seconds = Field(
        default=0.0, description="Load before the measured time. Its requests are only counted."
    )
    drain: Seconds = Field(default=30.0, description="The time that open requests get at the end.")
    max_in_flight: Count = Field(
        default=20_000,
        description="Open loop: a request due while this many are open is `dropped`, a failure.",
    )
    stages: list[Stage] = Field(default=[], description="Steps and ramps, one after the other.")

    _sweep: bool = PrivateAttr(False)

    @property
    def sweep(self) -> bool:
        """The stages were written as a list of users or of rates."""
        return self._sweep and bool(self.stages)

    @model_serializer(mode="wrap")
    def _list_sweep(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        data: dict[str, Any] = dump(self)
        if self.sweep and len({stage.duration for stage in self.stages}) == 1:
            key = "rate" if self.stages[0].users is None else "users"
            steps = [getattr(stage, key) for stage in self.stages]
            data |= {key: steps, "duration": self.stages[0].duration, "stages": []}
        return data

    @property
    def peak_users(self) -> int:
        peaks = [max(stage.users, stage.to or 0) for stage in self.stages if stage.users is not None]
        return int(max([self.users or 0, *peaks]))

    @property
    def has_open_loop(self) -> bool:
        """Whether a rate or a trace's times set the pace. Valid once the default of one user is applied."""
        return bool(self.peak_rate or not self.peak_users)

    @property
    def peak_rate(self) -> float:
        peaks = [max(stage.rate, stage.to or 0) for stage in self.stages if stage.rate is not None]
        return max([self.rate or 0, *peaks])

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kinds = [key for key in ("users", "rate", "stages") if getattr(self, key)]
        if len(kinds) > 1:
            raise Conflict(f"load.{kinds[0]}; remove one of them", kinds[1])
        if self.stages and self.duration is not None:
            raise Conflict("load.stages, which have their own; remove it", "duration")
        if self.stages and not any(stage.users or stage.rate or stage.to for stage in self.stages):
            raise Problem("send nothing; give a stage users or a rate above 0", "stages")
        if self.burstiness != 1 and self.arrivals != "gamma":
            raise Problem("applies to gamma arrivals; add `arrivals: gamma`, or remove it", "burstiness")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _expand_sweep(cls, data: Any, check: ModelWrapValidatorHandler[Self]) -> Self:
        written = data if isinstance(data, dict) else {}
        key = next((key for key in ("users", "rate") if isinstance(written.get(key), list)), None)
        if key is None:
            return check(data)
        if not 1 <= len(data[key]) <= SWEEP_STEPS:
            raise Problem(f"must list from 1 to {SWEEP_STEPS} loads", key)
        if key == "users" and data.get("rate") is not None:
            raise Conflict("load.users; remove one of them", "rate")
        if data.get("requests") is not None:
            raise Conflict("a sweep, whose steps each last `duration`; remove it", "requests")
        stages = []
        for step in data[key]:
            alone = check(data | {key: step})
            stages.append(
                Stage(users=alone.users, rate=alone.rate, duration=alone.duration or DEFAULT_DURATION)
            )
        load = check(data | {key: None, "duration": None, "stages": stages})
        load._sweep = True
        return load
