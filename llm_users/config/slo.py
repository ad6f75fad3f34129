"""The `slo` and `search` sections: what counts as good, and where to look for the limit."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, create_model, model_validator

from llm_users.config.lengths import check_order
from llm_users.config.values import WORD, Milliseconds, Period, Positive, Problem, Seconds, Section, Share
from llm_users.datatypes.figures import BOUNDED, FIGURES


def _name_percentiles(bounds: dict[Any, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, bound in bounds.items():
        match = re.fullmatch(r"p(\d\d?(\.\d{1,3})?)", str(key).lower().replace("median", "p50"))
        if not (match and float(match[1])):
            raise Problem("is not a percentile; write one such as p50, p95 or p99.9", str(key))
        if (name := f"p{float(match[1]):g}") in named:
            raise Problem("is given twice; keep one", str(key))
        named[name] = bound
    return named


Bound = Annotated[
    Annotated[Milliseconds, Tag("<each>")]
    | Annotated[
        dict[str, Milliseconds], Field(min_length=1), BeforeValidator(_name_percentiles), Tag("<percentiles>")
    ],
    Discriminator(lambda value: "<percentiles>" if isinstance(value, dict) else "<each>"),
]


if TYPE_CHECKING:
    _Bounds = Section
else:
    _Bounds = create_model(
        "Bounds",
        __base__=Section,
        **{name: (Bound | None, Field(None, description=f"{FIGURES[name].about}.")) for name in BOUNDED},
    )


class PercentileBound(NamedTuple):
    figure: str
    percent: float
    limit: float

    @property
    def too_slow(self) -> float:
        """From when a single request misses it. Under a low percentile, many lie over the limit by design."""
        return self.limit if self.percent >= 90 else 2 * self.limit


class SLO(_Bounds):
    """A miss gives exit status 1. A bound is one time for each request, or times by percentile."""

    attainment: Share = Field(
        default=0.99, description="The share of requests that must be within every bound."
    )
    max_error_rate: Share = Field(default=0.0, description="The share of requests that may fail.")
    recovery: Seconds | None = Field(
        default=None, description="After a stage with `judge: false`, the SLO must hold again within this."
    )

    def bound(self, figure: str) -> float | dict[str, float] | None:
        bound: float | dict[str, float] | None = getattr(self, figure)
        return bound

    @property
    def limits(self) -> dict[str, float]:
        """The bounds that hold for each request, by figure."""
        return {name: bound for name in BOUNDED if isinstance(bound := self.bound(name), float)}

    @property
    def percentiles(self) -> list[PercentileBound]:
        """The bounds that hold for a percentile."""
        return [
            PercentileBound(name, float(key[1:]), bound)
            for name in BOUNDED
            if isinstance(bounds := self.bound(name), dict)
            for key, bound in bounds.items()
        ]


class Search(Section):
    """Where `llm-users search` looks for the highest load that meets the SLO. It may be left out."""

    over: Annotated[Literal["rate", "users"], WORD] = Field(default="rate", description="What is varied.")
    min: Positive | None = Field(
        default=None,
        description="The first load to try, and the lowest. Where left out, the first replies suggest one.",
    )
    max: Positive = Field(default=10_000.0, description="The highest load to try.")
    step_duration: Period | None = Field(
        default=None,
        description="The shortest time for which a load is tried, which also sets how long the search may "
        "take. Where left out, it follows from the replies and the SLO.",
    )
    peak: Annotated[Positive, Field(le=1e9)] | None = Field(
        default=None, description="The load to plan replicas for, in the unit of `over`."
    )

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        check_order(self.min or 0, self.max)
        for key, load in (("min", self.min), ("max", self.max), ("peak", self.peak)):
            if self.over == "users" and load and load != int(load):
                raise Problem("must be a whole number of users", key)
        return self
