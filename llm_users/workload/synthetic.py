"""Jobs whose lengths are drawn from the config's distributions."""

import random
from collections import Counter
from collections.abc import Callable

from llm_users.config import Length, Scenario
from llm_users.workload.job import Job, Turn
from llm_users.workload.lengths import longest_but, sampler
from llm_users.workload.room import CLIPPED, Room

_NEGLIGIBLE = 1e-3
"""A bell curve's tail of this share is clipped, never refused."""
_UNSEEN = 1e-7
"""A tail of this share is not worth a warning until it is drawn."""


class Synthetic:
    def __init__(
        self, scenario: Scenario, room: Room, stream: Callable[[str], random.Random], counts: Counter[str]
    ) -> None:
        assert scenario.input_tokens and scenario.output_tokens and scenario.turns
        self._input = sampler(scenario.input_tokens, stream("input"))
        self._output = sampler(scenario.output_tokens, stream("output"))
        self._turns = sampler(scenario.turns, stream("turns"))
        self._name = scenario.name
        self._room = room
        self._counts = counts
        self.warnings = self._check(scenario.input_tokens, scenario.output_tokens)

    def __next__(self) -> Job:
        job = Job(0, [Turn(self._input(), self._output()) for _ in range(self._turns())], scenario=self._name)
        room, first = self._room, job.turns[0]
        if room.limited:
            if room.spare(first.input_tokens, first.output_tokens) < 0:
                first.input_tokens, first.output_tokens = room.clip(first.input_tokens, first.output_tokens)
                self._counts[CLIPPED] += 1
            room.end_in_time(job, 0, self._counts)
        return job

    def _check(self, inputs: Length, outputs: Length) -> list[str]:
        room, what = self._room, f"scenario {self._name}"
        usual = longest_but(inputs, _NEGLIGIBLE), longest_but(outputs, _NEGLIGIBLE)
        if room.spare(*usual) < 0:
            return [room.judge(f"{what} draws up to", *usual)]
        if room.spare(longest_but(inputs, _UNSEEN), longest_but(outputs, _UNSEEN)) < 0:
            return [f"The rare longest draws of {what} will be clipped to fit: {room.describe()}."]
        return []
