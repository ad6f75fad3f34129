"""MLPerf's agentic conversations: a message on each line, with real text and tool calls."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from llm_users.datatypes.api import Api
from llm_users.datatypes.messages import Message, all_text
from llm_users.workload.files.data_file import (
    CHECKED_RECORDS,
    BadRecord,
    DataFile,
    Entry,
    Unusable,
    as_key,
    field_name,
    shown,
    take,
    to_fields,
)
from llm_users.workload.files.dialogues import Dialogues, as_text, next_turn, with_system
from llm_users.workload.files.json_records import JsonRecords
from llm_users.workload.files.numbers import Numbers
from llm_users.workload.job import Job, Turn


class _LoggedMessage(NamedTuple):
    entry: Entry
    conversation: str
    number: float
    messages: list[Message]
    pause: float
    system: str
    tools: str | None


class MessageLog(DataFile):
    """Each `user` or `tool` line is a request, whose history holds the recorded replies."""

    has_pauses = True

    def __init__(self, path: str | Path, api: Api | None) -> None:
        super().__init__(path)
        self._records = JsonRecords(self._file)
        self._dialogues = Dialogues(self.path.parent, api, self._note_unused)
        self._numbers = Numbers(dots_may_group=False)

    def check(self) -> None:
        sum(1 for _ in self._jobs(islice(self._records.entries(), CHECKED_RECORDS)))

    def __iter__(self) -> Iterator[Job]:
        return self._jobs(self._records.entries())

    def _jobs(self, entries: Iterator[Entry]) -> Iterator[Job]:
        parsed = self._parse_all(entries, self._line)
        groups = (list(lines) for _, lines in groupby(parsed, lambda line: line.conversation))
        return self._parse_all(((*lines[0].entry[:2], lines) for lines in groups), self._job)

    def _line(self, entry: Entry) -> _LoggedMessage:
        record = self._records.record(entry)
        fields = to_fields(record)
        if (conversation := take(fields, "conversationid")) is None or not fields.get("role"):
            raise Unusable("without `conversation_id` and `role`")
        number = self._numbers.number(take(fields, "turn") or 0, "turn")
        pause = max(self._numbers.number(take(fields, "delayseconds") or 0, "delay_seconds"), 0)
        system = as_text(take(fields, "system"), "system")
        tools = self._dialogues.tools(take(fields, "tools"))
        written = {name: value for name, value in record.items() if field_name(name) in fields}
        results = written.pop("tool_results", None) or [{}]
        if not (isinstance(results, list) and all(isinstance(each, dict) for each in results)):
            raise BadRecord(f"tool_results is {shown(results)}; write a list of `tool_call_id` and `content`")
        messages = [self._dialogues.message(written | each) for each in results]
        return _LoggedMessage(
            (*entry[:2], None), as_key(conversation), number, messages, pause, system, tools
        )

    def _job(self, entry: Entry) -> Job:
        lines: list[_LoggedMessage] = sorted(entry[2], key=lambda line: line.number)
        if lines[0].number > 1:
            raise BadRecord(
                f"conversation {shown(lines[0].conversation)} begins at turn {lines[0].number:g}; "
                "keep the lines of each conversation together"
            )
        turns: list[Turn] = []
        pending: list[Message] = []
        for line, following in zip(lines, [*lines[1:], None], strict=True):
            pending += line.messages
            role = line.messages[0]["role"]
            # Results that are on a line each answer one reply together.
            more_results = following is not None and following.messages[0]["role"] == "tool"
            if role == "assistant" and turns:
                turns[-1].reply = all_text(line.messages[0])
            elif role == "user" or (role == "tool" and not more_results):
                turns.append(next_turn(pending))
                turns[-1].pause, pending = line.pause if len(turns) > 1 else 0, []
        if not turns:
            raise Unusable("with no user turn")
        if system := next((line.system for line in lines if line.system), None):
            with_system(turns[0], system)
        tools = next((line.tools for line in lines if line.tools), None)
        return Job(0, turns, tools=tools, recorded_replies=True)
