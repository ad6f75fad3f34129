"""Jobs whose lengths are drawn from the config's distributions."""

import random
from collections.abc import Callable

from llm_users.config import Length, Scenario
from llm_users.workload.job import Events, Job, Turn
from llm_users.workload.lengths import longest_without_tail, sampler
from llm_users.workload.token_limits import TokenLimits

_CLIPPED_TAIL = 1e-3
"""A bell curve's tail of this share is clipped, never refused."""
_WARNED_TAIL = 1e-7
"""A tail that is too long gets a warning in advance only if it is more likely than this."""


class Synthetic:
    def __init__(
        self,
        scenario: Scenario,
        limits: TokenLimits,
        stream: Callable[[str], random.Random],
        counts: Events,
    ) -> None:
        # A length that the scenario's API has no use for is 0.
        inputs, outputs = scenario.input_tokens or 0, scenario.output_tokens or 0
        self._input = sampler(inputs, stream("input"))
        self._output = sampler(outputs, stream("output"))
        self._turns = sampler(scenario.turns or 1, stream("turns"))
        self._name = scenario.name
        self._limits = limits
        self._counts = counts
        self.warnings = self._check(inputs, outputs)

    def __next__(self) -> Job:
        job = Job(0, [Turn(self._input(), self._output()) for _ in range(self._turns())], scenario=self._name)
        self._limits.fit(job, self._counts)
        return job

    def _check(self, inputs: Length, outputs: Length) -> list[str]:
        limits, what = self._limits, f"scenario {self._name}"
        usual = longest_without_tail(inputs, _CLIPPED_TAIL), longest_without_tail(outputs, _CLIPPED_TAIL)
        if limits.spare(*usual) < 0:
            return [limits.refuse_or_warn(f"{what} draws up to", *usual)]
        if (
            limits.spare(
                longest_without_tail(inputs, _WARNED_TAIL), longest_without_tail(outputs, _WARNED_TAIL)
            )
            < 0
        ):
            return [f"The rare longest draws of {what} will be clipped to fit: {limits.describe()}."]
        return []
