"""Reads the calls in log files, and counts the records that it skips."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError
from llm_users.text.decoding import TextFile
from llm_users.text.safe import one_line
from llm_users.text.wording import plural
from llm_users.workload.files.data_file import CHECKED_RECORDS, Ambiguous, BadRecord, Unusable
from llm_users.workload.files.tables import open_records
from llm_users.workload.logs.call import Call, Values
from llm_users.workload.logs.rows import is_litellm, row_call
from llm_users.workload.logs.spans import span_call, spans_in

Skipped = Counter[str]
"""Counts by their reason, which completes "skipped 3 records ..."."""

_EXPECTED = (
    "give LiteLLM's logs, OpenTelemetry's GenAI spans as JSON, JSON lines with a time and OpenAI's `usage`, "
    "or a server's metrics page. A trace needs no import: name it in workload.trace"
)
_NO_CALL = "of another kind than a call"


def read_calls(path: Path, skipped: Skipped) -> Iterator[Call]:
    """As in a trace, a bad record among the first is an error, and a later one is skipped."""
    file = TextFile(path)
    if (records := open_records(file, is_litellm, may_be_torn=True)) is None:
        raise InputError(f"{path} is not a log that can be imported; {_EXPECTED}.")
    values, is_known, first_bad = Values(records.dots_may_group), False, ""
    for entry in records.entries():
        try:
            if (calls := _calls(records.record(entry), values, skipped)) is None:
                raise Unusable(_NO_CALL)
            is_known = True
            yield from calls
        except Unusable as why:
            skipped[str(why)] += 1
        except (BadRecord, RecursionError) as error:
            cause = error if isinstance(error, BadRecord) else "the record is nested too deeply; remove it"
            if entry[0] < CHECKED_RECORDS or isinstance(error, Ambiguous):
                raise file.error(entry[1], cause) from None
            first_bad = first_bad or f"that could not be read (the first at {file.error(entry[1], cause)})"
            skipped[first_bad] += 1
    if not is_known:
        line, names = records.names()
        raise file.error(line, f"found {one_line(', '.join(names), 120) or 'nothing'}; {_EXPECTED}.")


def describe_skipped(skipped: Skipped) -> list[str]:
    return [f"Skipped {plural(count, 'record')} {why}." for why, count in sorted(skipped.items()) if count]


def _calls(record: WireObject, values: Values, skipped: Skipped) -> list[Call] | None:
    """None for a record of an unknown kind."""
    spans, calls = spans_in(record), []
    for each in [record] if spans is None else spans:
        try:
            if (call := (row_call if spans is None else span_call)(each, values)) is None:
                return None
            calls.append(call)
        except Unusable as why:
            skipped[str(why)] += 1
    return calls
