"""The `slo` and `search` sections: what counts as good, and where to look for the limit."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from llm_users.config.lengths import check_order
from llm_users.config.values import WORD, Milliseconds, Period, Positive, Problem, Section, Share


class SLO(Section):
    """What a good request is, and how many must be good. A miss gives exit status 1."""

    ttft_ms: Milliseconds | None = Field(default=None, description="The longest time to the first token.")
    tpot_ms: Milliseconds | None = Field(
        default=None, description="The longest mean time for each later token."
    )
    e2e_ms: Milliseconds | None = Field(default=None, description="The longest time to the end of the reply.")
    attainment: Share = Field(
        default=0.99, description="The share of requests that must be within every bound."
    )
    max_error_rate: Share = Field(default=0.0, description="The share of requests that may fail.")


class Search(Section):
    """Where `llm-users search` looks for the highest load that meets the SLO."""

    over: Annotated[Literal["rate", "users"], WORD] = Field(default="rate", description="What is varied.")
    min: Positive = Field(default=1.0, description="The lowest load to try.")
    max: Positive = Field(default=100.0, description="The highest load to try.")
    step_duration: Period = Field(default=30.0, description="How long each load is held.")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        check_order(self.min, self.max)
        for key, load in (("min", self.min), ("max", self.max)):
            if self.over == "users" and load != int(load):
                raise Problem("must be a whole number of users", key)
        return self
