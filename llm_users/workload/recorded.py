"""Jobs from a trace or a prompt file, which are read and counted ahead in another thread."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from itertools import chain, count, islice

from msgspec.structs import replace

from llm_users.config import Config, Scenario, Workload
from llm_users.datatypes.messages import all_text, media_parts
from llm_users.errors import Fix, InputError
from llm_users.workload.files import DataFile, read_prompts, read_trace
from llm_users.workload.job import Events, Job, Turn, Uncounted, requests_of
from llm_users.workload.layout import Layout
from llm_users.workload.lengths import longest_without_tail, sampler
from llm_users.workload.read_ahead import ReadAhead
from llm_users.workload.token_limits import TokenLimits
from llm_users.workload.tokenizer import Tokenizer

_DEFAULT_OUTPUT: int = Workload.model_fields["output_tokens"].default
_TURN_SIZE = 30
"""Sizes are in tokens of text. A turn takes about as much work and memory as this many."""
_BYTES_A_TOKEN = 32
"""For media and block ids."""
_AHEAD = 100_000
_CHECKED = 300_000
"""How much of a file is checked against the server's limits before the load begins."""
_KEPT = 2_000_000
"""A file of no more than this is read once, and then kept in memory."""
MOST_AT_ONCE = 10_000
"""How many conversations without a recorded start can be played side by side."""


class Recorded:
    """Plays a trace once at its own times, or goes round a trace or a file without end."""

    def __init__(
        self,
        config: Config,
        scenario: Scenario,
        limits: TokenLimits,
        stream: Callable[[str], random.Random],
        counts: Events,
        tokenizer: Tokenizer,
    ) -> None:
        workload, target = config.workload, config.target_of(scenario)
        self._file: DataFile
        if scenario.file:
            self._file = read_prompts(scenario.file, target.description)
        else:
            self._file = read_trace(
                workload.trace or "", workload.window, workload.block_size, target.description
            )
            self._file.template_tokens = Layout(workload, target, tokenizer).template_tokens()
        self._name = self._file.path.name
        self._scenario = scenario
        self._speed = workload.speed if config.plays_trace else None
        self._limits = limits
        self._counts = counts
        self._tokenizer = tokenizer
        self._generates = target.description.takes == "prompt"
        self._outputs = scenario.output_tokens or _DEFAULT_OUTPUT if self._generates else 0
        self._output = sampler(self._outputs, stream("output"))
        self._turns = sampler(scenario.turns, stream("turns")) if scenario.file and scenario.turns else None
        self._dealt = 0
        self._found = _check_pacing(config, self._file)
        if self._file.has_short_answers and self._generates and not scenario.output_tokens:
            self._found.append(
                f"Many recorded answers in {self._name} are a word or two, as in a quiz, so their requests "
                "ask for only that many tokens. Set `workload.output_tokens` for longer replies."
            )
        self._has_one_model = bool(target.model)
        self.names_models = self._file.has_models and not target.model
        if self._file.has_models and target.model:
            self._found.append(
                f"Every request goes to {target.model}. "
                f"Remove target.model to use the models that {self._name} names."
            )
        self._repeats = False
        spread = config.plays_trace and not self._file.has_times
        jobs = map(self._measure, self._spread(config.load.ramp * workload.speed) if spread else self._file)
        self._ahead = ReadAhead(
            self._repeat(chain(self._check(jobs), jobs) if limits.limited else jobs), _AHEAD
        )
        self._file.pause = self._ahead.pause

    @property
    def warnings(self) -> list[str]:
        return [*self._found, *self._file.warnings]

    def __next__(self) -> Job:
        # What happened to a job is counted when it is dealt, as those read ahead may never be.
        job, events = next(self._ahead)
        self._counts.update(events)
        if job.lap and job.turns[0].text is not None and not self._repeats:
            self._repeats = True
            warning = Uncounted(
                f"The {self._dealt} prompts of {self._name} are used up and have begun to repeat. "
                "A server with a prefix cache answers them faster; add prompts, or turn the cache off."
            )
            self._counts[warning] += 1
        self._dealt += 1
        return job

    def _spread(self, seconds: float) -> list[Job]:
        """Start the conversations one after another within that time."""
        jobs = list(islice(self._file, MOST_AT_ONCE + 1))
        if len(jobs) > MOST_AT_ONCE:
            raise InputError(
                f"{self._name} has over {MOST_AT_ONCE:,} conversations, too many to play side by side. "
                "Set `load.users` or `load.rate`.",
                key="load.users",
            )
        for place, job in enumerate(jobs):
            job.at = seconds * place / len(jobs)
        return jobs

    def _measure(self, job: Job) -> tuple[Job, int]:
        """Count the text of a job, and give its size."""
        job.tools_tokens = self._tokenizer.count_all([job.tools])[0] if job.tools else 0
        size = job.tools_tokens
        for turn in requests_of(job.turns):
            if not self._generates:
                turn.output_tokens, turn.reply = 0, None
            parts = [*turn.media, *media_parts(said for said, _ in turn.history)]
            held = len(turn.new_blocks) + sum(len(part["media"].base64) for part in parts if "media" in part)
            size += _TURN_SIZE + held // _BYTES_A_TOKEN + (0 if turn.text is None else self._count(turn))
        return job, size

    def _count(self, turn: Turn) -> int:
        count_all, messages = self._tokenizer.count_all, [said for said, _ in turn.history]
        reply = None if turn.output_tokens or self._scenario.output_tokens else turn.reply
        turn.input_tokens, reply_tokens, *lengths = count_all(
            [turn.text or "", reply or "", *map(all_text, messages)]
        )
        turn.output_tokens, turn.reply = turn.output_tokens or reply_tokens, None
        turn.history = tuple(zip(messages, lengths, strict=True))
        if texts := [text or "" for text, _ in turn.batch]:
            turn.batch = tuple(zip(texts, count_all(texts), strict=True))
        self._file.pause()
        return turn.input_tokens + reply_tokens + sum(lengths) + sum(tokens for _, tokens in turn.batch)

    def _repeat(self, first_lap: Iterator[tuple[Job, int]]) -> Iterator[tuple[tuple[Job, Events], int]]:
        kept: list[tuple[Job, int]] = []
        total = 0
        events: Events = Counter()
        for lap in range(1) if self._speed else count():
            usable = False
            for read, size in (kept or map(self._measure, self._file)) if lap else first_lap:
                if lap == 0 and not self._speed:
                    kept.append((read, size))
                    if (total := total + size) > _KEPT:
                        kept.clear()
                if self._limits.fit(job := self._draw(read, lap), events):
                    yield (job, events), size
                    usable, events = True, Counter()
            if not usable:
                why = f" that fits: {self._limits.describe()}" if events else ""
                raise InputError(f"{self._name} holds no prompt{why}. Check the file.")

    def _draw(self, read: Job, lap: int) -> Job:
        """A copy, with what the file leaves to the config."""
        turns = _copies(read.turns[: self._turns() if self._turns else None])
        for turn in requests_of(turns):
            turn.output_tokens = turn.output_tokens or self._output()
            turn.model = None if self._has_one_model else turn.model
        at = (read.at or 0) / self._speed if self._speed else None
        name = self._scenario.name if self._scenario.file else read.scenario
        return replace(read, turns=turns, at=at, scenario=name, lap=lap)

    def _check(self, jobs: Iterator[tuple[Job, int]]) -> list[tuple[Job, int]]:
        """Check the first jobs against the server's limits, and give them back."""
        limits, checked, total = self._limits, [], 0
        while total < _CHECKED and (measured := next(jobs, None)):
            checked.append(measured)
            total += measured[1]
        usual_output = longest_without_tail(self._outputs, 1e-3)
        lengths = [
            (tokens, output or usual_output) for job, _ in checked for tokens, output in limits.lengths(job)
        ]
        these = f"{'the first ' * (total >= _CHECKED)}{len(lengths)} requests of {self._name}"
        if over := [(number, *each) for number, each in enumerate(lengths, 1) if limits.spare(*each) < 0]:
            number, *worst = min(over, key=lambda each: limits.spare(*each[1:]))
            self._found.append(
                limits.refuse_or_warn(f"{len(over)} of {these} are too long; number {number} has", *worst)
            )
        elif total >= _CHECKED:
            self._found.append(
                f"Only {these} were held against the server's limits. "
                "A later one that is too long will be clipped."
            )
        return checked


def _copies(turns: list[Turn]) -> list[Turn]:
    return [
        replace(turn, agents=tuple(map(_copies, turn.agents))) if turn.agents else copy(turn)
        for turn in turns
    ]


def _check_pacing(config: Config, file: DataFile) -> list[str]:
    """Settings that have no effect on this kind of trace: the error, or the warnings."""
    workload, found = config.workload, []
    if config.plays_trace and not (file.has_times or file.has_pauses):
        raise InputError(
            f"{file.path.name} has lengths but no times, so it cannot set the pace. "
            "Set `load.users` or `load.rate`, or give the file a column named timestamp_s.",
            key="load.users",
        )
    if workload.speed != 1 and not (config.plays_trace or file.has_pauses):
        raise InputError(
            "workload.speed has no effect, as `load` sets the pace and the trace gives lengths only;",
            Fix.REMOVE_OR,
            "remove users, rate and stages",
            key="workload.speed",
        )
    if workload.window and not file.has_times:
        raise InputError(f"workload.window cannot be used, as {file.path.name} has no start times; remove it")
    if workload.max_pause is not None and not file.has_pauses:
        found.append(f"workload.max_pause is not used, as {file.path.name} has no conversations with pauses.")
    if config.load.ramp > 1 and config.plays_trace and file.has_times:
        found.append(f"load.ramp is not used, as {file.path.name} says when each request leaves.")
    return found
