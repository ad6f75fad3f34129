"""Holds requests within the limits that a server states."""

import sys
from collections import Counter
from dataclasses import dataclass

from llm_users.errors import InputError
from llm_users.workload.job import Job

CLIPPED = "clipped"
ENDED_EARLY = "ended early"
LEFT_OUT = "left out"


@dataclass(frozen=True)
class Room:
    """The server's limits, as they bear on one scenario."""

    max_input: int | None
    max_total: int | None
    first: int
    """Tokens that the server sees in a first request beyond the prompt itself."""
    further: int
    """The same, for each later turn."""
    refuses: bool

    @property
    def limited(self) -> bool:
        return bool(self.max_input or self.max_total)

    def spare(self, input_tokens: int, output_tokens: int) -> int:
        """How many more tokens the prompt could have; negative when it is too long."""
        most = min(self.max_input or sys.maxsize, (self.max_total or sys.maxsize) - output_tokens)
        return most - self.first - input_tokens

    def clip(self, input_tokens: int, output_tokens: int) -> tuple[int, int]:
        """Lengths that fit. The prompt gives way first, but keeps up to half of the total."""
        if self.max_total:
            kept = min(input_tokens, max((self.max_total - self.first) // 2, 1), self.spare(0, 1))
            output_tokens = min(output_tokens, self.max_total - self.first - kept)
        return min(input_tokens, self.spare(0, output_tokens)), output_tokens

    def end_in_time(self, job: Job, carried: int, counts: Counter[str]) -> None:
        """Drop the turns that would outgrow the limit, were every reply as long as was asked."""
        for number, turn in enumerate(job.turns):
            carried += turn.input_tokens
            spare = self.spare(carried, turn.output_tokens)
            if number and spare < 0:
                del job.turns[number:]
                counts[ENDED_EARLY] += 1
                return
            if number:
                job.spare = spare if job.spare is None else min(job.spare, spare)
            carried += turn.output_tokens + self.further

    def check_usable(self) -> None:
        if self.spare(1, 1) < 0:
            raise InputError(
                f"the system prompt, prefix and template take {self.first} tokens, which leaves no room "
                f"for a prompt: {self.describe()}. Shorten `workload.system` or `workload.prefix`."
            )

    def judge(self, what: str, input_tokens: int, output_tokens: int) -> str:
        """Refuse lengths that do not fit, or give the warning that they will be clipped."""
        added = f" (and {self.first} for special tokens, template and system prompt)" if self.first else ""
        problem = (
            f"{what} {input_tokens} input tokens{added} with {output_tokens} output tokens, "
            f"but {self.describe()}"
        )
        if self.refuses:
            raise InputError(
                f"refused: {problem}. Shorten the lengths, or set `workload.over_limit: clip` to cut them."
            )
        return f"Lengths will be clipped to fit: {problem}."

    def describe(self) -> str:
        limits = [(self.max_input, "input tokens"), (self.max_total, "tokens in all")]
        return "the server takes at most " + " and ".join(f"{most} {unit}" for most, unit in limits if most)
