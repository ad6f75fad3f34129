"""Reads a model's outputs into a Reply, whichever way they travelled."""

import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_users.clients import failures
from llm_users.clients.apis.triton.echo import SURE_CHARS, echo_length
from llm_users.clients.apis.triton.model import NUMBERS
from llm_users.clients.failures import Failure, reported
from llm_users.clients.reply import Reply

Outputs = dict[str, NDArray[Any]]

_NEMO_ERROR = "An error occurred: "


def model_failure(error: Any) -> Failure:
    """For an error that came under a success status."""
    failure = reported(error)
    return Failure(failures.UNKNOWN_MODEL, failure.message) if names_unknown_model(failure) else failure


def names_unknown_model(failure: Failure) -> bool:
    """The status that goes with these words differs between Triton's releases."""
    return "unknown model" in failure.message.lower()


def strings(raw: bytes | memoryview) -> list[str]:
    """The elements of a BYTES tensor."""
    found, at = [], 0
    while at < len(raw):
        start = at + 4
        at = start + int.from_bytes(raw[at:start], "little")
        if at > len(raw):
            raise Failure(failures.BAD_REPLY, "A BYTES tensor ends in the middle of an element")
        found.append(str(raw[start:at], "utf-8", "replace"))
    return found


def array(datatype: str, shape: list[int], content: bytes | memoryview | list[Any]) -> NDArray[Any]:
    """An output tensor, from its raw bytes or its values."""
    try:
        if datatype == "BYTES":
            return np.array(content if isinstance(content, list) else strings(content), str).reshape(shape)
        kind = f"<{NUMBERS[datatype]}"
        values = np.array(content, kind) if isinstance(content, list) else np.frombuffer(content, kind)
        return values.reshape(shape)
    except (KeyError, ValueError, TypeError, OverflowError):
        raise Failure(failures.BAD_REPLY, f"An output is not the {datatype} {shape} that it claims") from None


def sentences(outputs: Outputs) -> list[str]:
    """NeMo's replies, one for each prompt. It reports its errors among them."""
    found = outputs.get("sentences")
    if found is None or found.dtype.kind != "U" or not found.size:
        raise Failure(failures.BAD_REPLY, f"The reply has no sentences. It has: {', '.join(outputs)}")
    texts: list[str] = found.ravel().tolist()
    for text in texts:
        if text.startswith(_NEMO_ERROR):
            raise Failure(failures.SERVER_ERROR, text)
    return texts


class NemoAnswer:
    """The one response of NeMo's model. It states no counts."""

    def __init__(self, reply: Reply, prompt: str = "", limit: int | None = None) -> None:
        self.reply, self._prompt, self._limit = reply, prompt, limit

    def take(self, outputs: Outputs) -> None:
        text = sentences(outputs)[0]
        self.reply.text = text = text[echo_length(text, self._prompt) :]
        if not text:
            raise Failure(failures.EMPTY_REPLY, "The reply was empty: the model generated no text")
        self.reply.amend_count = partial(_amend_count, text, self._limit or 0)
        self.reply.end()


def _amend_count(text: str, limit: int, count: int) -> int:
    """A model may write one at a time the newlines that its tokenizer would join.

    Where that explains the whole shortfall, the reply ran to its limit.
    """
    joinable = sum(len(run) - 1 for run in re.findall("\n\n+", text))
    return limit if count < limit <= count + joinable + text.isspace() else max(count, 1)


class TextAnswer:
    """The responses of the vLLM or TensorRT-LLM backend."""

    def __init__(self, reply: Reply, prompt: str, excluded: bool, accumulates: bool) -> None:
        self.reply = reply
        # If the server was told to leave the prompt out, look only for an echo too long to be chance.
        self._prompt = "" if excluded and len(prompt) < SURE_CHARS else prompt
        self._may_echo = bool(self._prompt)
        self._held: list[tuple[float, str]] = []
        self._so_far = "" if accumulates and reply.streamed else None
        self._growing: str | None = ""
        """The latest text, for as long as each has begun with the one before."""
        self._echoed = self._unfinished = False
        self._counted = self._events = 0

    def take(self, text: str, finish: str | None, inputs: int | None, outputs: int | None) -> bool:
        """One response. True if it was a plain token, so that others like it may take the fast path."""
        reply, plain = self.reply, False
        if self._so_far is not None and text:
            # U+FFFD at the end stands for the first bytes of a character, and is replaced in the next text.
            self._so_far, text = text, text[len(self._so_far.rstrip("\ufffd")) :]
        self._counted += outputs or 0
        if not reply.streamed:
            reply.text = (reply.text or "") + text
        elif self._may_echo and (text or self._held):
            self._look_for_echo(text)
        elif text or outputs:
            self._token(text)
            one_each = (outputs, self._counted) in ((None, 0), (1, self._events))
            plain = bool(text) and one_each and self._so_far is None and self._growing is None
        if finish is not None:
            self._unfinished = finish in ("None", "")
        finishes = finish is not None and not self._unfinished
        reply.usage(inputs)
        self._count(by_events=plain and not finishes)
        if finish and finishes:
            reply.finish(finish)
        return plain and not finishes

    def end(self) -> None:
        """The server has sent its last response."""
        reply = self.reply
        self._release_held()
        if self._so_far or not reply.streamed:
            text = self._so_far or reply.text or ""
            reply.text = text[self._drop_echo(text) :]
        elif self._growing and self._events > 2:
            reply.text = self._growing  # The text accumulates, though the config did not say so.
        self._count(by_events=False)
        if self._unfinished:
            raise Failure(failures.STREAM_CUT, "The stream ended with no finish_reason")
        reply.end_whole()

    def _count(self, by_events: bool) -> None:
        """Responses on the fast path are not seen here, and each is one token."""
        reply = self.reply
        known = self._counted > 0 and not self._echoed  # The server's count holds an echoed prompt too.
        reply.output_tokens, reply.token_per_event = None, known and by_events
        if known and not by_events:
            reply.usage(output_tokens=self._counted + len(reply.times) - self._events)

    def _token(self, text: str) -> None:
        self.reply.token(text)
        self._events += 1
        before = self._growing
        self._growing = text if before is not None and text != before and text.startswith(before) else None

    def _look_for_echo(self, text: str) -> None:
        """Hold responses back for as long as they may be the start of the prompt."""
        self._held.append((self.reply.now, text))
        seen = "".join(piece for _, piece in self._held)
        prompt, start = self._prompt.strip(), seen.strip()
        if start and len(prompt) >= max(SURE_CHARS, len(start) + 1) and prompt.startswith(start):
            return
        if length := self._drop_echo(seen):
            self._held = [(self.reply.now, seen[length:])] if seen[length:] else []
        self._release_held()
        self._may_echo = False

    def _drop_echo(self, text: str) -> int:
        length = echo_length(text, self._prompt)
        self._echoed |= length > 0
        return length

    def _release_held(self) -> None:
        reply, now = self.reply, self.reply.now
        for reply.now, text in self._held:
            if text:
                self._token(text)
        reply.now, self._held = now, []
