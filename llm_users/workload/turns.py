"""Writes the requests of one conversation, turn by turn."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from llm_users.config import Scenario
from llm_users.datatypes.messages import all_text, message
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import UserData, WireObject
from llm_users.workload import canary
from llm_users.workload.blocks import BlockText
from llm_users.workload.counting import Counted, TokenCounter
from llm_users.workload.history import History, user_message
from llm_users.workload.job import CountedMessage, Job, Turn
from llm_users.workload.layout import SEPARATOR, Layout
from llm_users.workload.random_text import SLICE_TOKENS, RandomText

if TYPE_CHECKING:  # Pillow is imported only by the runs that need it.
    from llm_users.workload.media import Images, Sounds

_RESULT_TOKENS = 16
"""The length of a tool's result where the next turn is a file's, so that no length was drawn."""
_AROUND_RESULT = 16
"""An allowance for what a template puts around a call and its result."""


class ScenarioSetup(NamedTuple):
    """What the conversations of one scenario share."""

    scenario: Scenario
    layout: Layout
    params: UserData
    headers: dict[str, str] | None
    system: CountedMessage | None
    prefix_series: str
    prefix_text: RandomText
    """The workload's, where the prefix is inherited, so that all scenarios share it."""
    salt: int
    random: RandomText
    counter: TokenCounter
    images: "Images | None"
    sounds: "Sounds | None"

    def request(self, job: Job, turn: Turn, number: int) -> Request:
        """With no content yet. `number` counts from 0."""
        return Request(
            max_tokens=turn.output_tokens or None,
            scenario=job.scenario,
            model=turn.model,
            params=self.params.copy(),
            turn=number + 1,
            abandon_after=turn.abandon_after,
            probe=turn.probe,
            tools=_tools(job.tools) if job.tools else None,
            headers=self.headers,
            target=self.scenario.target,
            conversation=f"{self.salt:x}-{job.index}",
            continues=turn is not job.turns[-1] and not job.block_size,
        )

    def plain_request(self, job: Job) -> Request | None:
        """Most jobs are one short prompt of random text. A fast path for them, equal to TurnWriter."""
        turn, layout = job.turns[0], self.layout
        if len(job.turns) > 1 or job.prefix is not None or job.block_size:
            return None
        if self.system or self.scenario.audio or layout.takes != "prompt" or layout.templated:
            return None
        if turn != Turn(turn.input_tokens, turn.output_tokens, model=turn.model):
            return None
        if not 0 < turn.input_tokens <= SLICE_TOKENS:
            return None
        request = self.request(job, turn, 0)
        request.prompt = self.random.prompt("turn 0", job.index, turn.input_tokens)
        request.input_tokens = request.new_tokens = turn.input_tokens
        return request


@lru_cache(maxsize=16)
def _tools(encoded: str) -> list[WireObject]:
    return list(json.loads(encoded))


class TurnWriter:
    def __init__(self, setup: ScenarioSetup, job: Job, agent: str) -> None:
        """`agent` sets a sub-agent's text apart from that of the job's other conversations."""
        self._setup = setup
        self._job = job
        self._agent = agent
        self._random = setup.random
        self._history = History(setup.layout, setup.counter)
        self._blocks = BlockText(job, setup.random) if job.block_size else None
        self._spare = job.spare
        self._number = -1
        prefix = setup.scenario.prefix
        self._prefix_tokens = prefix.tokens if prefix and job.prefix is not None else 0
        self._shared_chars = len(self._prefix(self._prefix_tokens)) if setup.layout.marks_cache else 0

    def request(self, turn: Turn, before: Record | None) -> Request | None:
        """The next request, after the reply `before`. None if that reply has left no room for it."""
        self._number += 1
        request, takes = self._setup.request(self._job, turn, self._number), self._setup.layout.takes
        if takes == "audio":
            request.messages = [user_message(("", 0), self._media(turn))[0]]
        elif takes != "prompt":
            self._fill_batch(request, turn)
        elif self._add_turn(request, turn, before):
            self._history.fill(request)
            request.new_tokens = self._new_tokens(request, turn)
            request.shared_chars = self._shared_chars
        else:
            return None
        return request

    def _new_tokens(self, request: Request, turn: Turn) -> int | None:
        """None for a prompt that is a file's text alone, which may have been sent before."""
        if self._blocks:
            return self._blocks.unshared(turn)
        if turn.text is None:
            shared = self._prefix_tokens if self._number == 0 else 0
            return min(turn.input_tokens - shared, self._history.messages[-1][1])
        return turn.input_tokens if turn.input_tokens < (request.input_tokens or 0) else None

    def _name(self, what: str) -> tuple[str, int]:
        """The series and number of a span that is this turn's alone."""
        return f"{what} {self._agent}{self._number}", self._job.index

    def _fill_batch(self, request: Request, turn: Turn) -> None:
        request.texts = [
            self._own_text(f"text {place}", tokens, self._prefix_tokens) if text is None else text
            for place, (text, tokens) in enumerate(turn.batch)
        ]
        request.prompt = turn.text or self._own_text("query", turn.input_tokens)
        # A reranker reads the query with each document.
        request.input_tokens = sum(turn.input_tokens + tokens for _, tokens in turn.batch)

    def _add_turn(self, request: Request, turn: Turn, before: Record | None) -> bool:
        if self._blocks:
            self._history = History(self._setup.layout, self._setup.counter)
        elif before and not self._job.recorded_replies:
            calls = self._add_reply(before)
            fits = not before.sent_back or (self._spare or 0) >= 0
            if not (self._add_results(calls, turn) if calls else fits):
                return False
            if calls and turn.text is None:
                return True
        history, opens = self._history, not self._history.messages
        history.add_recorded(turn.history)
        question, media = self._question(request, turn), self._media(turn)
        if question[0] or media:
            history.messages.append(user_message(question, media))
        if opens:
            if turn.text is not None and self._prefix_tokens:
                history.add_prefix((self._prefix(self._prefix_tokens), self._prefix_tokens))
            history.add_system(self._setup.system)
        return True

    def _add_reply(self, reply: Record) -> list[WireObject]:
        """Add the server's reply, and give its tool calls."""
        counter, asked = self._setup.counter, self._job.turns[self._number - 1].output_tokens
        room = None if self._spare is None else self._spare + asked
        said = reply.as_message()
        calls: list[WireObject] = said.get("tool_calls", [])
        for place, call in enumerate(calls):
            call["id"] = call.get("id") or f"call{self._number:03}{place:02}"
        tokens = counter.count(all_text(said))
        # Encoded again, a reply can be longer than it was asked to be. One in a tool loop must stay whole.
        if room is not None and not (calls or reply.sent_back):
            text, tokens = counter.shorten((said["content"], tokens), max(room, 1))
            said["content"] = text if text.strip() else "..."
        self._history.messages.append((said, tokens))
        self._spare = None if room is None else room - tokens
        return calls

    def _add_results(self, calls: list[WireObject], turn: Turn) -> bool:
        """Answer each call. Only one result was planned for, so under a limit they may have to be shorter."""
        planned = turn.input_tokens if turn.text is None else 0
        tokens = planned or _RESULT_TOKENS
        if self._spare is not None:
            room = self._spare + planned - _AROUND_RESULT * (len(calls) - bool(planned))
            if (tokens := min(tokens, room // len(calls))) < 1:
                return False
            self._spare = room - tokens * len(calls)
        for place, call in enumerate(calls):
            result = message("tool", self._own_text(f"result {place}", tokens))
            self._history.messages.append((result | {"tool_call_id": call["id"]}, tokens))
        return True

    def _question(self, request: Request, turn: Turn) -> Counted:
        """The text of the new message."""
        shared = self._prefix_tokens if self._number == 0 else 0
        if turn.canary:
            code = canary.make_code(self._setup.salt, self._job.index, self._number)
            request.id, sentence = canary.request_id(code), SEPARATOR + canary.instruction(code)
            if turn.text:
                text = turn.text + sentence
                return text, self._setup.counter.count(text, (turn.text, turn.input_tokens))
            # A word comes first, as the full stop could merge with punctuation at which a corpus was cut.
            opener, word = (self._random.span("word", 0, 1, opens) for opens in (True, False))
            closing = f"{word}.{sentence}", self._setup.counter.count(f"{opener}{word}.{sentence}") - 1
        elif turn.text is not None:
            return turn.text, turn.input_tokens
        elif self._blocks:  # The instruction must not replace words that other prompts share.
            closing = self._random.closing(self._blocks.unshared(turn))
        else:
            closing = self._random.closing(turn.input_tokens - shared)
        words = max(turn.input_tokens - closing[1], 1)
        if self._blocks:
            return self._blocks.write(turn, words, self._name("turn"), closing[0]), words + closing[1]
        return self._own_text("turn", words, shared) + closing[0], words + closing[1]

    def _own_text(self, what: str, tokens: int, shared: int = 0) -> str:
        """Its first `shared` tokens are the prefix."""
        shared = min(shared, tokens)
        own = self._random.own_span(*self._name(what), tokens - shared, opens=not shared)
        return self._prefix(shared) + own

    def _prefix(self, tokens: int) -> str:
        series, which = self._setup.prefix_series, self._job.prefix or 0
        return self._setup.prefix_text.span(series, which, tokens, opens=True) if tokens else ""

    def _media(self, turn: Turn) -> list[WireObject]:
        setup, media = self._setup, []
        if setup.images:
            media += [
                setup.images.make(f"{self._name('image')} {n}", *size) for n, size in enumerate(turn.images)
            ]
        if setup.sounds and setup.scenario.audio and not (turn.media and setup.layout.takes == "audio"):
            media.append(setup.sounds.make(f"{self._name('sound')}", setup.scenario.audio.seconds))
        return [*turn.media, *({"type": "media", "media": each} for each in media)]
