"""Jobs whose lengths are drawn from the config's distributions."""

import random
from collections import Counter
from collections.abc import Callable

from llm_users.config import Length, Scenario
from llm_users.workload.job import Job, Turn
from llm_users.workload.lengths import longest_but, sampler
from llm_users.workload.token_limits import TokenLimits

_NEGLIGIBLE = 1e-3
"""A bell curve's tail of this share is clipped, never refused."""
_UNSEEN = 1e-7
"""A tail of this share is not worth a warning until it is drawn."""


class Synthetic:
    def __init__(
        self,
        scenario: Scenario,
        limits: TokenLimits,
        stream: Callable[[str], random.Random],
        counts: Counter[str],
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
        usual = longest_but(inputs, _NEGLIGIBLE), longest_but(outputs, _NEGLIGIBLE)
        if limits.spare(*usual) < 0:
            return [limits.judge(f"{what} draws up to", *usual)]
        if limits.spare(longest_but(inputs, _UNSEEN), longest_but(outputs, _UNSEEN)) < 0:
            return [f"The rare longest draws of {what} will be clipped to fit: {limits.describe()}."]
        return []
