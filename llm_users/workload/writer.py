"""Turns jobs into conversations, on a worker."""

import math
from collections.abc import Callable, Mapping
from time import monotonic

from msgspec.structs import replace

from llm_users.config import Config, Scenario, Workload
from llm_users.config.secrets import filled_params
from llm_users.datatypes.conversation import Conversation, Parallel, Wait
from llm_users.datatypes.messages import message
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request
from llm_users.workload.corpus import Corpus, CorpusText, read_corpora
from llm_users.workload.counting import TokenCounter
from llm_users.workload.job import CountedMessage, Job, Turn
from llm_users.workload.layout import Layout
from llm_users.workload.random_text import PauseHook, RandomText
from llm_users.workload.scenarios import resolve_scenarios
from llm_users.workload.tokenizer import Tokenizer
from llm_users.workload.turns import ScenarioSetup, TurnWriter


def _only(request: Request) -> Conversation:
    yield request


class Writer:
    """Calls `pause` between slices of long work, so that the loop can read tokens meanwhile."""

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        pause: PauseHook = lambda: None,
        corpora: Mapping[str, Corpus] | None = None,
        headers: Callable[[Scenario], dict[str, str] | None] = lambda _: None,
    ) -> None:
        """`corpora` are a Source's. Without them, it reads their files itself.

        `headers` gives those that a scenario sends in place of its target's.
        """
        workload = self._workload = config.workload
        if (salt := workload.salt) is None:
            raise ValueError("workload.salt must be set before prompts are written")
        self._tokenizer = tokenizer
        self._texts: dict[str | None, RandomText] = {None: RandomText(tokenizer.lexicon, salt, pause)}
        """By the path of the corpus."""
        for path, corpus in (read_corpora(workload, tokenizer) if corpora is None else corpora).items():
            self._texts[path] = CorpusText(corpus, tokenizer.lexicon, salt, pause)
        targets = [(None, config.target), *config.targets.items()]
        self._layouts = {name: Layout(workload, target, tokenizer) for name, target in targets}
        self._system = self._system_message(workload, "system")
        scenarios = resolve_scenarios(config)
        images = sounds = None
        if any(each.images or each.audio for each in scenarios):
            from llm_users.workload.media import Images, Sounds

            images = Images(salt, pause) if any(each.images for each in scenarios) else None
            sounds = Sounds(salt, pause)
        self._setups = {
            each.name: ScenarioSetup(
                scenario=each,
                layout=self._layouts[each.target],
                params=filled_params(config.target_of(each), each.params),
                headers=headers(each),
                system=self._system_of(each),
                prefix_series="prefix" if each.prefix is workload.prefix else f"prefix of {each.name}",
                prefix_text=self._texts[workload.corpus if each.prefix is workload.prefix else each.corpus],
                salt=salt,
                random=self._texts[each.corpus],
                counter=TokenCounter(tokenizer, pause),
                images=images,
                sounds=sounds,
            )
            for each in scenarios
        }
        self._default = self._setups[scenarios[0].name]
        for each in workload.scenarios:
            if workload.trace and not each.is_tenant:  # It applies to the rows that name it.
                params = filled_params(config.target, each.params)
                self._setups[each.name] = self._default._replace(params=params, headers=headers(each))

    def conversation(self, job: Job) -> Conversation:
        """The steps of a job. It ends after a turn that did not succeed.

        This call never pauses, and writes a plain prompt at once: several in a row cost far less each.
        """
        setup = self._setups.get(job.scenario, self._default)  # A trace names scenarios of its own.
        request = setup.plain_request(job)
        return _only(request) if request else self._play(setup, job, job.turns, "")

    def finish(self, request: Request) -> Request:
        """Apply the workload's system prompt and `chat_template` to a request from the user's own code."""
        layout = self._layouts.get(request.target)  # The client explains a name that is not there.
        if layout is None or layout.takes != "prompt" or not (self._system or layout.templated):
            return request
        messages = request.messages
        if not messages or (request.prompt and not layout.chat):
            messages = [message("user", request.prompt)]
        if self._system and messages[0].get("role") != "system":
            messages = [self._system[0], *messages]
        if layout.chat:
            return replace(request, prompt="", messages=messages, input_tokens=None)
        text, media = layout.text_and_media(messages)
        if media:
            return replace(request, prompt="", messages=[layout.one_message(text, media)], input_tokens=None)
        return replace(request, prompt=text, messages=None, input_tokens=None)

    def _play(self, setup: ScenarioSetup, job: Job, turns: list[Turn], agent: str) -> Conversation:
        writer = TurnWriter(setup, job, agent)
        record, waited = None, 0.0
        for place, turn in enumerate(turns):
            if turn.agents:
                began, agents = monotonic(), enumerate(turn.agents)
                yield Parallel([self._play(setup, job, each, f"{agent}{place}.{n} ") for n, each in agents])
                waited = monotonic() - began
                continue
            if turn.pause and (pause := self._pause(turn, record) - waited) > 0:
                yield Wait(pause)
            if (request := writer.request(turn, record)) is None:
                return
            record, waited = (yield request), 0.0
            if turn.think_time:
                yield Wait(turn.think_time)
            if record is None or record.status != "ok":
                return

    def _pause(self, turn: Turn, before: Record | None) -> float:
        taken = (before.e2e_ms or 0) / 1000 if before and turn.pause_from_start else 0
        most = self._workload.max_pause
        return min(turn.pause / self._workload.speed - taken, math.inf if most is None else most)

    def _system_of(self, scenario: Scenario) -> CountedMessage | None:
        if (scenario.system, scenario.system_tokens) == (self._workload.system, self._workload.system_tokens):
            return self._system
        return self._system_message(scenario, f"system of {scenario.name}")

    def _system_message(self, section: Workload | Scenario, series: str) -> CountedMessage | None:
        text, tokens = section.system, section.system_tokens
        if tokens:
            return message("system", self._texts[section.corpus].span(series, 0, tokens, opens=True)), tokens
        return None if text is None else (message("system", text), self._tokenizer.count(text))
