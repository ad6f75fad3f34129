"""Lengths: a number, or a distribution of whole numbers."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from llm_users.config.values import NonNegative, Problem, Section, to_number, to_whole
from llm_users.limits import PROMPT_TOKENS

Tokens = Annotated[int, Field(ge=1, le=PROMPT_TOKENS), BeforeValidator(to_whole)]
_Mean = Annotated[float, Field(ge=1, le=PROMPT_TOKENS), BeforeValidator(to_number)]
_Spread = Annotated[float, Field(ge=0, le=PROMPT_TOKENS), BeforeValidator(to_number)]

_LEAST_SHARE_KEPT = 0.001
"""A draw outside the bounds is drawn again, so bounds that keep less than this would take too long."""


def check_order(low: float, high: float | None) -> None:
    if high is not None and high < low:
        raise Problem(f"is below min ({low:.12g}); swap them or raise max", "max")


class _Bell(Section):
    dist: str
    mean: _Mean = Field(description="The mean of the lengths themselves.")
    stddev: _Spread = Field(description="The standard deviation of the lengths themselves.")
    min: Tokens = Field(default=1, description="A shorter draw is drawn again.")
    max: Tokens | None = Field(default=None, description="A longer draw is drawn again.")

    def _score(self, length: float) -> float:
        return (length - self.mean) / self.stddev

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        check_order(self.min, self.max)
        high = self.max or PROMPT_TOKENS
        if self.stddev < 1e-6 * self.mean:
            kept = float(self.min <= round(self.mean) <= high)
        else:
            edges = [math.erf(self._score(edge) / math.sqrt(2)) for edge in (self.min - 0.5, high + 0.5)]
            kept = (edges[1] - edges[0]) / 2
        if kept < _LEAST_SHARE_KEPT:
            raise Problem(
                f"almost no draw with mean {self.mean:g} and stddev {self.stddev:g} falls from {self.min} "
                f"to {high}; widen min and max, or move the mean between them"
            )
        return self


class Normal(_Bell):
    """A bell curve."""

    dist: Literal["normal"] = Field(default="normal", description="The distribution.")


class Lognormal(_Bell):
    """Many short lengths and a long tail, as in most real traffic."""

    dist: Literal["lognormal"] = Field(default="lognormal", description="The distribution.")

    def _score(self, length: float) -> float:
        variance = math.log1p((self.stddev / self.mean) ** 2)
        return (math.log(length / self.mean) + variance / 2) / math.sqrt(variance)


class _Range(Section):
    min: Tokens = Field(description="The shortest length.")
    max: Tokens = Field(description="The longest length, itself included.")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        check_order(self.min, self.max)
        return self


class Uniform(_Range):
    """Every length in a range, equally often."""

    dist: Literal["uniform"] = Field(default="uniform", description="The distribution.")


def _split_weights(data: Any) -> Any:
    if isinstance(data, dict) and isinstance(values := data.get("values"), dict):
        if data.get("weights") is not None:
            raise Problem("repeats the weights that `values` maps to; remove one of them", "weights")
        return {**data, "values": list(values), "weights": list(values.values())}
    return data


class Choice(Section):
    """One of a few lengths."""

    dist: Literal["choice"] = Field(default="choice", description="The distribution.")
    values: list[Tokens] = Field(
        min_length=1, description="The lengths: a list, or a mapping of each length to its weight."
    )
    weights: list[NonNegative] | None = Field(
        default=None, description="How often each is drawn, on any scale. Equal where left out."
    )

    _split = model_validator(mode="before")(_split_weights)

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.values):
            counts = f"has {len(self.weights)} entries for {len(self.values)} values"
            raise Problem(f"{counts}; give one weight for each value", "weights")
        if self.weights is not None and not any(self.weights):
            raise Problem("are all 0; give at least one value a weight", "weights")
        return self


class Bin(_Range):
    """A bar of a histogram. Every length in it is equally likely."""

    weight: NonNegative = Field(description="How often the bar is drawn, on any scale.")


def _to_bin(entry: Any) -> Any:
    if not isinstance(entry, list | tuple):
        return entry
    if len(entry) == 3:
        return dict(zip(("min", "max", "weight"), entry, strict=True))
    if len(entry) != 2:
        raise Problem("takes bars such as `100-199: 5`, [100, 199, 5] or {min: 100, max: 199, weight: 5}")
    span = re.fullmatch(r"(\d+) *(?:-|\.\.) *(\d+)", str(entry[0]))
    low, high = span.groups() if span else (entry[0], entry[0])
    # The first bar of a histogram usually begins at 0, which is no length.
    return {"min": 1 if span and not low.strip("0") else low, "max": high, "weight": entry[1]}


def _to_bins(value: Any) -> Any:
    entries = list(value.items()) if isinstance(value, dict) else value
    return [_to_bin(entry) for entry in entries] if isinstance(entries, list | tuple) else value


class Empirical(Section):
    """Lengths as they were counted in real traffic."""

    dist: Literal["empirical"] = Field(default="empirical", description="The distribution.")
    histogram: Annotated[list[Bin], Field(min_length=1), BeforeValidator(_to_bins)] = Field(
        description="Lengths or ranges, each with its weight: `{1-99: 70, 100-999: 25, 4096: 5}`. "
        "A list of `{min, max, weight}` is the same."
    )

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not any(bar.weight for bar in self.histogram):
            raise Problem("has no weight above 0; give at least one bar a weight", "histogram")
        return self


DISTRIBUTIONS: dict[str, type[Section]] = {
    "normal": Normal,
    "lognormal": Lognormal,
    "uniform": Uniform,
    "choice": Choice,
    "empirical": Empirical,
}
_TELLING_KEYS = {
    "value": "fixed",
    "values": "choice",
    "histogram": "empirical",
    "mean": "normal",
    "stddev": "normal",
    "min": "uniform",
    "max": "uniform",
}


def _name_distribution(value: Any) -> Any:
    if isinstance(value, list):
        raise Problem("must be a number or a distribution; write {min: A, max: B} or {values: [A, B]}")
    if not isinstance(value, dict):
        return value
    implied = next((dist for key, dist in _TELLING_KEYS.items() if key in value), "normal")
    dist = re.sub("[-_ ]", "", str(value.get("dist") or implied).lower())
    if dist == "empirical" and "values" in value:
        dist = "choice"  # Observed lengths, each drawn as often as it is listed.
    if dist == "fixed":
        for key in value:
            if key not in ("dist", "value"):
                raise Problem("is not a key of a fixed length, which takes `value` alone", key)
        if "value" not in value:
            raise Problem("is missing; add it, or write the number alone", "value")
        return to_whole(value["value"])
    if dist not in DISTRIBUTIONS:
        raise Problem(f"must be one of fixed, {', '.join(DISTRIBUTIONS)}", "dist")
    return {**value, "dist": dist}


def _tag(value: Any) -> str:
    dist = value.get("dist") if isinstance(value, dict) else getattr(value, "dist", "fixed")
    return f"<{dist}>"


Length = Annotated[
    Annotated[Tokens, Tag("<fixed>")]
    | Annotated[Normal, Tag("<normal>")]
    | Annotated[Lognormal, Tag("<lognormal>")]
    | Annotated[Uniform, Tag("<uniform>")]
    | Annotated[Choice, Tag("<choice>")]
    | Annotated[Empirical, Tag("<empirical>")],
    Discriminator(_tag),
    BeforeValidator(_name_distribution),
]


def longest(length: Length) -> int:
    """The most that a draw can be."""
    match length:
        case int():
            return length
        case Choice():
            return max(length.values)
        case Empirical():
            return max(bar.max for bar in length.histogram)
    return length.max or PROMPT_TOKENS
