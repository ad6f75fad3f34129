"""One request to the model. Each API says how it is read and answered; the engine says when."""

from abc import ABC, abstractmethod
from typing import Any

from llm_users.datatypes.untyped import WireObject
from llm_users.simulator import words
from llm_users.simulator.cache import Blocks
from llm_users.simulator.net.channel import Channel, Refusal
from llm_users.simulator.options import Options

# The status with which TGI reports that the model itself broke down. Other APIs translate it.
MODEL_FAILED = 424


class Inference(ABC):
    api = ""
    # Prompts that may share one slot, and with it the first one's length.
    batch_limit = 1

    def __init__(self, channel: Channel, options: Options) -> None:
        self.channel = channel
        self.options = options

        # Filled in by `read`.
        self.model = options.model
        self.params: WireObject = {}
        self.prompt = ""
        self.messages: Any = None
        self.prompts = 1
        self.streams = False
        self.input_tokens = 0
        self.attachments = 0
        self.blocks: Blocks | None = None  # for the APIs that have a prefix cache
        self.requested_tokens: int | None = None
        self.length = 0
        self.finish_reason = "length"
        self.model_error: str | None = None  # the error that the model will raise when it runs
        self.model_error_status = MODEL_FAILED

        # Filled in by the engine. Times are monotonic.
        self.open_requests = 0
        self.fault: str | None = None
        self.code: str | None = None  # a canary's, which takes the place of the answer's first word
        self.cached_tokens = 0
        self.started: float | None = None
        self.first_write: float | None = None
        self.last_write: float | None = None
        self.sent = 0

    @property
    def output_tokens(self) -> int:
        return self.sent * self.prompts

    def word(self, index: int) -> str:
        return self.code if self.code and not index else words.word(index)

    def text(self, count: int) -> str:
        """The answer's first `count` tokens."""
        return self.word(0) + words.text(count)[words.WORD_CHARS :] if count > 0 else ""

    def plan(self, requested: int | None, stops: str | list[str] | None = None, reasoning: int = 0) -> None:
        """Settle how many tokens the reply has, and why it ends. Only the answer can end it early."""
        self.requested_tokens = requested
        room = max(1, self.options.max_total_tokens - self.input_tokens)
        self.length = min(reasoning + words.NATURAL_LENGTH if requested is None else requested, room)
        if requested is None and self.length < room:
            self.finish_reason = "eos_token"
        stop = words.stop_after([stops] if isinstance(stops, str) else stops or [])
        if stop and reasoning + stop <= self.length:
            self.length, self.finish_reason = reasoning + stop, "stop_sequence"

    def check_context(self, status: int) -> None:
        """Refuse what does not fit, in the manner of vLLM."""
        most, total = self.options.max_input_tokens, self.options.max_total_tokens
        if self.input_tokens > most:
            raise Refusal(status, f"The prompt has {self.input_tokens} tokens; this model takes {most}.")
        if (asked := self.input_tokens + (self.requested_tokens or 0)) > total:
            raise Refusal(
                status, f"This model's maximum context length is {total} tokens, but {asked} were requested."
            )

    @abstractmethod
    def read(self) -> None:
        """Parse and check the request, or raise Refusal."""

    @abstractmethod
    def token(self, index: int) -> None:
        """Stream a token other than the last."""

    @abstractmethod
    def finish(self) -> None:
        """Stream the last token and end, or send the whole answer."""

    @abstractmethod
    def fail(self, status: int, message: str) -> None:
        """End with an error, in the API's form for this point of the reply."""

    def can_show_code(self) -> bool:
        """Whether the reply has an answer, in which a canary's code could stand."""
        return True

    def history_tokens(self) -> list[str]:
        """The reply, as the next turn's prompt will hold it."""
        return []

    def start_batch(self, batch: list["Inference"]) -> None:  # noqa: B027
        """Apply the effects of batching to the requests that share a slot. This one is the first."""

    def begin(self) -> None:  # noqa: B027
        """Send whatever leaves before the queue."""

    def keep_alive(self) -> None:  # noqa: B027
        """Keep the connection alive through a long silence."""
