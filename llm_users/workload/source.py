"""The master's stream of jobs."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import count, takewhile
from typing import TYPE_CHECKING, Self

from llm_users.config import Config, Models, Pause, Scenario
from llm_users.limits import REQUEST_TOKENS
from llm_users.workload.batches import QUERY_TOKENS, next_batch
from llm_users.workload.corpus import read_corpora
from llm_users.workload.counting import TokenCounter
from llm_users.workload.job import Events, Job, Turn, Uncounted, requests_of
from llm_users.workload.layout import SEPARATOR, Layout
from llm_users.workload.lengths import sampler, weighted
from llm_users.workload.scenarios import resolve_scenarios
from llm_users.workload.sizes import check_request_size, check_size
from llm_users.workload.synthetic import Synthetic
from llm_users.workload.token_limits import TokenLimits
from llm_users.workload.tokenizer import Tokenizer
from llm_users.workload.tools import read_tools

if TYPE_CHECKING:
    from llm_users.workload.recorded import Recorded

ServerLimits = tuple[int | None, int | None]
"""The most input tokens, and the most in all, that a server says it takes."""

_ALL_PREFIX = "Prompts no longer than their prefix, which so repeat word for word"
_CORPUS_TOO_SHORT = (
    "Prompts that need a longer corpus, as text may repeat in them, which flatters speculative decoding"
)
_CANARY_TOKENS = 32
"""Enough for a canary's sentence, which is added to a prompt from a file."""
_MOST_DRAWN_AHEAD = 100_000


class Source:
    """The main load's jobs, without end unless a trace is played once. They depend on the seed alone.

    Building one refuses lengths beyond the server's limits, or warns that they will be clipped.
    """

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        max_input_tokens: int | None = None,
        max_total_tokens: int | None = None,
        target_limits: Mapping[str, ServerLimits] | None = None,
    ) -> None:
        self._index = 0
        self._counts: Events = Counter()
        self._events: Events = Counter()
        """What happened to the job that is being drawn, such as being clipped."""
        self._latest: deque[tuple[int, dict[str | Uncounted, int]]] = deque(maxlen=_MOST_DRAWN_AHEAD)
        """The events of the latest jobs, by their index."""
        self._found: list[str] = []
        if config.workload.chat_template and tokenizer.template is None:
            self._found.append(
                f"Tokenizer {tokenizer.name} has no chat template, so prompts are sent as they are."
            )
        # Each thing drawn has its own stream, so that changing one setting leaves the other draws alone.
        streams: dict[str, random.Random] = {}

        def stream(name: str) -> random.Random:
            return streams.get(name) or streams.setdefault(name, random.Random(f"{config.seed} {name}"))

        stated: dict[str | None, ServerLimits] = {None: (max_input_tokens, max_total_tokens)}
        stated.update((target_limits or {}).items())
        systems = sum(each.system_tokens or 0 for each in config.workload.scenarios)  # Workers hold them all.
        check_size("the sum of the scenarios' system_tokens", systems, REQUEST_TOKENS, "tokens")
        scenarios = resolve_scenarios(config)
        self._scenarios = [
            _ScenarioJobs(
                config, each, tokenizer, stated.get(each.target, (None, None)), stream, self._events
            )
            for each in scenarios
        ]
        self.names_models = any(each.names_models for each in self._scenarios)
        """Whether a trace's rows say which model each request is for."""
        self.corpora = read_corpora(config.workload, tokenizer)
        self._found += [warning for corpus in self.corpora.values() for warning in corpus.warnings]
        mix = [each for each in self._scenarios if not each.scenario.is_tenant]
        weights = [each.scenario.weight for each in mix]
        self._draw = weighted(mix, weights, stream("scenario")) if mix else None
        tenants = self._scenarios[len(mix) :]
        self._loads = 1 + len(tenants)
        """The loads take turns in numbering their jobs, so that a job's text does not depend on timing."""
        self.tenants = {each.scenario.name: self._of_tenant(each, at) for at, each in enumerate(tenants, 1)}
        """The jobs of each scenario that has a load of its own."""

    @property
    def warnings(self) -> list[str]:
        return self.warnings_of(self._index)

    def warnings_of(self, jobs: int) -> list[str]:
        """The warnings, with counts for the first `jobs` only, as later ones may never have been sent."""
        counts = self._counts.copy()
        for _, events in takewhile(lambda each: each[0] >= jobs, reversed(self._latest)):
            counts.subtract(events)
        found = [*self._found, *(warning for each in self._scenarios for warning in each.feed.warnings)]
        if len({length for each in self._scenarios for length in each.fixed_lengths}) > 1:
            found.append(
                "Output lengths vary, but NeMo gives a whole batch its first request's max_length, so "
                "replies will not have the lengths asked for. Use one fixed `workload.output_tokens`."
            )
        found += [
            event.text if isinstance(event, Uncounted) else f"{event}: {times}."
            for event, times in (+counts).items()
        ]
        return list(dict.fromkeys(found))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Job:
        if self._draw is None:
            raise StopIteration
        job, events = self._next_of(self._draw())
        job.index = self._index * self._loads
        if job.scenario in self.tenants:  # A row's name, under which its figures would mix with the tenant's.
            job.scenario += " (trace)"
        if events:
            self._latest.append((self._index, events))
        self._index += 1
        return job

    def _of_tenant(self, jobs: "_ScenarioJobs", place: int) -> Iterator[Job]:
        for index in count(place, self._loads):
            job, _ = self._next_of(jobs)
            job.index, job.of_tenant = index, True
            yield job

    def _next_of(self, jobs: "_ScenarioJobs") -> tuple[Job, dict[str | Uncounted, int]]:
        job, scenario = next(jobs), jobs.scenario
        if scenario.corpus and self.corpora[scenario.corpus].may_repeat_in(job, scenario.system_tokens or 0):
            self._events[_CORPUS_TOO_SHORT] += 1
        if events := dict(self._events):
            self._counts.update(events)
            self._events.clear()
        return job, events


def _for_tenant(config: Config) -> Config:
    """The config without its trace, which belongs to the main load."""
    workload = config.workload.model_copy(update={"trace": None, "speed": 1.0, "block_size": None})
    return config.model_copy(update={"workload": workload})


class _ScenarioJobs:
    """Takes lengths or prompts from a feed, and draws the rest."""

    def __init__(
        self,
        config: Config,
        scenario: Scenario,
        tokenizer: Tokenizer,
        stated: ServerLimits,
        stream: Callable[[str], random.Random],
        counts: Events,
    ) -> None:
        def own(name: str) -> random.Random:
            return stream(f"{scenario.name} {name}")

        config = _for_tenant(config) if scenario.is_tenant else config
        self._workload = config.workload
        self.scenario = scenario
        self._target = config.target_of(scenario)
        self._api = self._target.description
        self._stream = own if scenario.is_tenant else stream
        zipf = scenario.model.zipf if isinstance(scenario.model, Models) else 0
        weights = [place**-zipf for place in range(1, len(scenario.models) + 1)]
        self._model = weighted(scenario.models, weights, own("model")) if weights else None
        self._counts = counts
        self._batches = self._api.takes in ("texts", "query and texts")
        self._events: Events = Counter() if self._batches else counts
        """What happened to the texts of a batch counts once for its request."""
        check_request_size(scenario, min(filter(None, stated), default=None))
        self._tools = read_tools(scenario.tools)
        self._canaries = scenario.checks.canary if scenario.checks and self._api.takes == "prompt" else 0
        self._limits = self._token_limits(tokenizer, stated)
        self._batch = sampler(scenario.batch or 1, own("batch"))
        sizes = (
            (scenario.images.count, scenario.images.width, scenario.images.height) if scenario.images else ()
        )
        self._images = [sampler(each, own(f"image {n}")) for n, each in enumerate(sizes)]
        self.feed: Synthetic | Recorded
        self.names_models = False
        if config.workload.trace or scenario.file:
            from llm_users.workload import recorded  # Only the runs that read files wait for this.

            self.feed = recorded.Recorded(config, scenario, self._limits, own, self._events, tokenizer)
            self.names_models = self.feed.names_models
        else:
            self.feed = Synthetic(scenario, self._limits, own, self._events)
        self.fixed_lengths: set[int] = set()
        """The output lengths, for an API that gives a whole batch one. A file's are added as they come."""
        if self._api.fixed_length and scenario.output_tokens:
            draw = sampler(scenario.output_tokens, random.Random(0))
            self.fixed_lengths = {draw() for _ in range(100)}

    def __next__(self) -> Job:
        scenario, takes = self.scenario, self._api.takes
        if self._batches:
            job = next_batch(self.feed.__next__, self._batch(), takes != "texts", bool(self._workload.trace))
            self._limits.fit(job, self._events)
            self._counts.update(list(self._events))
            self._events.clear()
        else:
            job = next(self.feed)
        job.tools = job.tools or self._tools
        if scenario.prefix and not job.block_size:
            job.prefix = self._stream("prefix").randrange(scenario.prefix.count)
            if (
                takes == "prompt"
                and not scenario.file
                and job.turns[0].input_tokens <= scenario.prefix.tokens
            ):
                self._counts[_ALL_PREFIX] += 1
        model = self._model() if self._model else None
        for turn in requests_of(job.turns):
            turn.model = model or turn.model
            self._draw_request(turn)
        pause = scenario.think_time
        for turn in job.turns:
            if pause:
                turn.think_time = (
                    self._stream("think").uniform(pause.min, pause.max) if isinstance(pause, Pause) else pause
                )
            if self._canaries and self._stream("canary").random() < self._canaries:
                turn.canary = not turn.probe and turn.text != ""
        return job

    def _draw_request(self, turn: Turn) -> None:
        probes, abandon = self._target.ttft_probe, self._workload.abandon
        if self._api.fixed_length:
            self.fixed_lengths.add(turn.output_tokens)
        if self._images:
            images, width, height = self._images
            turn.images = tuple((width(), height()) for _ in range(images()))
        if probes and self._stream("probe").random() < probes:
            turn.probe, turn.output_tokens = True, 1
        elif abandon and self._stream("abandon").random() < abandon.share:
            turn.abandon_after = abandon.after

    def _token_limits(self, tokenizer: Tokenizer, stated: ServerLimits) -> TokenLimits:
        scenario = self.scenario
        system = scenario.system_tokens or tokenizer.count(scenario.system or "")
        layout = Layout(self._workload, self._target, tokenizer)
        first, further = layout.overhead(
            tokenizer.lexicon.openers[0] if scenario.system_tokens else scenario.system
        )
        first += (scenario.system_tokens or 1) - 1 + tokenizer.count(self._tools or "")
        if scenario.file:
            first += scenario.prefix.tokens + len(SEPARATOR) + 2 if scenario.prefix else 0
            first, further = (each + _CANARY_TOKENS * bool(self._canaries) for each in (first, further))
        if layout.takes == "query and texts":
            first += 2 + (0 if scenario.file else QUERY_TOKENS)  # 2 for the separator before a document.
        refuses = self._workload.over_limit == "refuse"
        stated = (None, None) if layout.takes == "audio" else stated
        limits = TokenLimits(*stated, first, further, system, refuses, TokenCounter(tokenizer).shorten)
        limits.check_usable()
        return limits
