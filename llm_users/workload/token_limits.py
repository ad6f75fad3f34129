"""Keeps requests within the token limits that a server states."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from llm_users.errors import InputError
from llm_users.workload.counting import Counted
from llm_users.workload.job import Events, Job, Turn, requests_of

_CLIPPED = "Requests clipped to fit the server's limits"
_ENDED_EARLY = "Conversations ended early, before they could outgrow the server's limits"
_LEFT_OUT = "Prompts left out, because their history alone is beyond the server's limits"
_MARGIN = 2
"""Tokens that clipping leaves free. SGLang refuses a total that equals the limit that it states."""


@dataclass(frozen=True)
class TokenLimits:
    """The server's token limits, and the tokens that one scenario adds to every prompt."""

    max_input: int | None
    max_total: int | None
    first: int
    """Tokens that the server sees in a first request beyond the prompt itself."""
    further: int
    """The same, for each later turn."""
    system: int
    """The part of `first` that a record's own system prompt takes the place of."""
    refuses: bool
    shorten: Callable[[Counted, int], Counted]

    @property
    def limited(self) -> bool:
        return bool(self.max_input or self.max_total)

    def spare(self, input_tokens: int, output_tokens: int) -> int:
        """How many more tokens the prompt could have; negative when it is too long."""
        return self._spare(input_tokens, output_tokens, 0 if self.refuses else _MARGIN)

    def _spare(self, input_tokens: int, output_tokens: int, margin: int = _MARGIN) -> int:
        most = min(self.max_input or sys.maxsize, (self.max_total or sys.maxsize) - margin - output_tokens)
        return most - self.first - input_tokens

    def prompt_tokens(self, turn: Turn) -> int:
        """The length of what a turn adds, with what a template puts around its history."""
        if turn.batch and turn.text is None:
            return 0  # A random query is part of `first`.
        tokens = turn.input_tokens + sum(length + (self.further + 1) // 2 for _, length in turn.history)
        return tokens - (self.system if turn.history and turn.history[0][0]["role"] == "system" else 0)

    def lengths(self, job: Job) -> list[tuple[int, int]]:
        """The input and output lengths that must fit. Later turns with a history are dropped instead."""
        turns = requests_of(job.turns) if job.block_size else job.turns[:1]
        return [
            (
                job.tools_tokens
                + self.prompt_tokens(turn)
                + max((tokens for _, tokens in turn.batch), default=0),
                turn.output_tokens,
            )
            for turn in turns
        ]

    def fit(self, job: Job, counts: Events) -> bool:
        """Clip what is too long, and drop turns that would outgrow the limit. False if nothing is left."""
        if not self.limited:
            return True
        for turn, (tokens, output) in zip(requests_of(job.turns), self.lengths(job), strict=False):
            if self.spare(tokens, output) >= 0:
                continue
            if not (self._clip_batch(turn) if turn.batch else self._clip_turn(turn, tokens)):
                counts[_LEFT_OUT] += 1
                return False
            counts[_CLIPPED] += 1
        if not job.block_size:
            self._drop_turns_over_limit(job, counts)
        return True

    def _clip_turn(self, turn: Turn, tokens: int) -> bool:
        """Shorten the prompt first, down to half of the total limit, and then the output."""
        if self.max_total and turn.output_tokens:
            total = self.max_total - _MARGIN - self.first
            kept = min(tokens, max(total // 2, 1), self._spare(0, 1))
            turn.output_tokens = min(turn.output_tokens, total - kept)
        most = turn.input_tokens + min(self._spare(tokens, turn.output_tokens), 0)
        if turn.text:
            turn.text, turn.input_tokens = self.shorten((turn.text, turn.input_tokens), max(most, 0))
            return bool(turn.text)
        turn.input_tokens = most
        return most >= (turn.text is None)

    def _clip_batch(self, turn: Turn) -> bool:
        most = self._spare(0, 0)
        if turn.text:
            turn.text, turn.input_tokens = self.shorten((turn.text, turn.input_tokens), max(most // 2, 1))
            most -= turn.input_tokens
        turn.batch = tuple(
            (None, min(tokens, most)) if text is None else self.shorten((text, tokens), most)
            for text, tokens in turn.batch
        )
        return True

    def _drop_turns_over_limit(self, job: Job, counts: Events) -> None:
        """Drop the turns that would outgrow the limit, were every reply as long as was asked."""
        carried = job.tools_tokens
        for number, turn in enumerate(job.turns):
            carried += self.prompt_tokens(turn)
            spare = self._spare(carried, turn.output_tokens)
            if number and spare < 0:
                del job.turns[number:]
                counts[_ENDED_EARLY] += 1
                return
            if number:
                job.spare = spare if job.spare is None else min(job.spare, spare)
            carried += self.further // 2 if job.recorded_replies else turn.output_tokens + self.further

    def check_usable(self) -> None:
        if self._spare(1, 1) < 0:
            raise InputError(
                f"the system prompt, prefix, tools and template take {self.first} tokens, which leaves "
                f"no room for a prompt: {self.describe()}. Shorten one of them."
            )

    def refuse_or_warn(self, what: str, input_tokens: int, output_tokens: int) -> str:
        """Refuse lengths that do not fit, or give the warning that they will be clipped."""
        added = (
            f" (and {self.first} for special tokens, template, tools and system prompt)" if self.first else ""
        )
        output = f" with {output_tokens} output tokens" if output_tokens else ""
        problem = f"{what} {input_tokens} input tokens{added}{output}, but {self.describe()}"
        if self.refuses:
            raise InputError(
                f"refused: {problem}. Shorten the lengths, or set `workload.over_limit: clip` to cut them."
            )
        return f"Lengths will be clipped to fit: {problem}."

    def describe(self) -> str:
        limits = [(self.max_input, "input tokens"), (self.max_total, "tokens in all")]
        return "the server takes at most " + " and ".join(f"{most} {unit}" for most, unit in limits if most)
