"""Weka's recordings of Claude Code: the lengths, pauses and block ids of each call, and sub-agents."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw

from llm_users.limits import MIB, PROMPT_BYTES, PROMPT_TOKENS
from llm_users.workload import blocks
from llm_users.workload.files.data_file import BadRecord, DataFile, Entry, Unusable
from llm_users.workload.files.json_records import JsonRecords
from llm_users.workload.job import Job, Turn

T = TypeVar("T")
_Tokens = Annotated[int, Meta(ge=0, le=PROMPT_TOKENS)]
_Seconds = Annotated[float, Meta(ge=-1e10, le=1e10)]

_DEEPEST = 8
_DESCRIPTIONS = set(
    "id models tool_tokens system_tokens totals model input_types output_types stop ttft agent_id "  # noqa: SIM905
    "subagent_type status duration_ms total_tokens tool_use_count".split()
)
"""Keys of the format that only describe what was recorded."""


class _Trace(msgspec.Struct):
    requests: list[Raw]
    """Decoded one at a time, so that a long conversation never keeps the GIL for long."""
    block_size: Annotated[int, Meta(ge=1, le=PROMPT_TOKENS)] = 64
    hash_id_scope: str = "local"


class _Step(msgspec.Struct, rename={"tokens_in": "in"}):
    """A call, or a sub-agent."""

    type: str = ""
    t: _Seconds | None = None
    tokens_in: _Tokens | None = None
    out: _Tokens | None = None
    hash_ids: list[int] | None = None
    api_time: _Seconds | None = None
    think_time: _Seconds | None = None
    requests: list[Raw] | None = None


class WekaFile(DataFile):
    """One conversation, or one on each line, or an array of them."""

    has_pauses = True

    def __init__(self, path: str | Path, block_size: int | None) -> None:
        super().__init__(path)
        self._block_size = block_size

    def check(self) -> None:
        next(iter(self), None)

    def __iter__(self) -> Iterator[Job]:
        return self._parse_all(self._entries(), self._parse)

    def _entries(self) -> Iterator[Entry]:
        lines = JsonRecords(self._file).lines()
        if (first := next(lines, None)) and first[2].startswith("{") and first[2].endswith("}"):
            yield first
            yield from lines
            return
        text = bytearray()
        for chunk in self._file.chunks():
            self.pause()
            text += chunk.encode()
            if len(text) > PROMPT_BYTES:
                cause = f"over {PROMPT_BYTES // MIB} MiB, the limit; write a conversation a line"
                raise self._file.error(1, cause)
        found: list[Raw | bytearray] = [text]
        with suppress(ValueError, RecursionError):
            found = [*msgspec.json.decode(text, type=list[Raw])]
        yield from ((place, 1, each) for place, each in enumerate(found))

    def _parse(self, entry: Entry) -> Job:
        trace = self._decode(entry[2], _Trace, "the conversation")
        if not (turns := self._turns(trace.requests, entry, 0)):
            raise Unusable("with no request")
        size = self._block_size or trace.block_size
        return Job(0, turns, block_size=size, local_blocks=trace.hash_id_scope != "global")

    def _decode(self, text: Raw | str, kind: type[T], what: str) -> T:
        try:
            keys = msgspec.json.decode(text, type=dict[str, Raw]).keys()
            self._note_unused(sorted(keys - _DESCRIPTIONS - {*kind.__struct_encode_fields__}))  # type: ignore[attr-defined]
            return msgspec.json.decode(text, type=kind, strict=False)
        except (ValueError, RecursionError) as error:
            raise BadRecord(
                f"{what} is not as Weka writes it ({error}); correct it, or copy it again"
            ) from None

    def _turns(self, steps: list[Raw], entry: Entry, depth: int) -> list[Turn]:
        if depth > _DEEPEST:
            raise BadRecord(f"sub-agents are nested over {_DEEPEST} deep, the limit; remove the deepest")
        turns: list[Turn] = []
        before, ids = _Step(t=0.0 if depth == 0 else None), b""
        for number, text in enumerate(steps, 1):
            self.pause()
            step = self._decode(text, _Step, f"request {number}")
            since_reply = 0.0
            if step.t is not None and before.t is not None:
                since_reply = step.t - before.t - (before.api_time or 0)
            if step.type == "subagent" or step.requests is not None:
                if agent := self._turns(step.requests or [], entry, depth + 1):
                    agent[0].pause = max(since_reply, 0)
                    if not (turns and turns[-1].agents):
                        turns.append(Turn())
                    turns[-1].agents += (agent,)
                continue
            if step.tokens_in is None or step.out is None:
                raise BadRecord(f"request {number} lacks `in` or `out`; fill it in or remove the request")
            if not step.tokens_in:
                self._count("left out a call with no tokens in, in #", entry)
                continue
            turn = Turn(step.tokens_in, max(step.out, 1))
            earlier_ids, ids = ids, blocks.pack(step.hash_ids or ())
            turn.kept_blocks, turn.new_blocks = blocks.difference(earlier_ids, ids)
            if turns:
                turn.pause = max(since_reply if step.think_time is None else step.think_time, 0)
                turn.pause_from_start = step.think_time is None and before.api_time is None
            turns.append(turn)
            before = step
        return turns
