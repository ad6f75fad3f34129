"""Writes the calls of some logs as a Mooncake trace. They wait in a database, so memory stays bounded."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec

from llm_users.errors import InputError
from llm_users.limits import IMPORTED_TENANTS
from llm_users.text.wording import plural
from llm_users.workload import blocks
from llm_users.workload.logs.call import Call
from llm_users.workload.logs.conversations import Conversations
from llm_users.workload.logs.copies import group_copies, joined
from llm_users.workload.logs.figures import describe_calls
from llm_users.workload.logs.reading import Skipped, describe_skipped, read_calls
from llm_users.workload.logs.rows import LITELLM_LAYERS
from llm_users.workload.logs.sharing import Prefixes

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -65536;
CREATE TABLE records (start, end, layer, call);
CREATE TABLE calls (start, input, output, cached, model, tenant, call);
CREATE TABLE replies (id, input, output, PRIMARY KEY (id, input, output)) WITHOUT ROWID;
"""
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16)
_BLOCKS_IN_A_PROMPT = 32
"""The least in a prompt of the mean length, so that rounding a prefix to blocks moves it by under 2%."""
_UNIQUE_ID = 20
"""The characters from which a reply's id is taken to be unique. Ollama's shorter ones repeat."""
_NO_USAGE = "without token counts; have usage logged, for a stream with stream_options.include_usage"
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Call).decode


class _Row(msgspec.Struct, omit_defaults=True):
    timestamp: int
    """Milliseconds since the first call."""
    session_id: int
    total_input_length: int
    output_length: int
    includes_template: bool
    scenario: str | None = None
    model: str | None = None
    hash_ids: list[int] = []


@dataclass
class Found:
    """What the logs held."""

    skipped: Skipped = field(default_factory=Skipped)
    figures: list[str] = field(default_factory=list)
    model: str | None = None
    """The only one. If there are several, each row names its own."""
    block_size: int = 0
    estimated: int = 0
    """The calls whose lengths are from their text."""


def write_trace(paths: Iterable[Path], out: BinaryIO) -> Found:
    found = Found()
    # SQLite unlinks a database without a name as it makes it, so not even a killed import leaves it behind.
    with closing(sqlite3.connect("")) as database:
        try:
            database.executescript(_TABLES)
            database.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", _records(paths, found.skipped))
            database.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?)", _calls(database, found))
            _write(database, out, found)
        except sqlite3.OperationalError as error:
            raise InputError(
                f"cannot write a temporary file ({error}). Set TMPDIR to a folder with room."
            ) from None
    return found


def _records(paths: Iterable[Path], skipped: Skipped) -> Iterator[tuple[int, int, str, bytes]]:
    for number, path in enumerate(paths):
        for call in read_calls(path, skipped):
            call.file = number
            yield call.start, call.end, call.layer, _encode(call)


def _calls(database: sqlite3.Connection, found: Found) -> Iterator[tuple[object, ...]]:
    """Each call that reached a server, once, in time order."""
    skipped = found.skipped
    (has_layers,) = database.execute("SELECT min(layer) < max(layer) FROM records").fetchone()
    database.execute("CREATE INDEX by_time ON records (start, end DESC)")
    records = database.execute("SELECT call FROM records ORDER BY start, end DESC")
    for copies in group_copies((_decode(record) for (record,) in records), has_layers):
        skipped["of calls that were logged more than once, and count once"] += len(copies) - 1
        if (call := joined(copies)).cache_hit or _repeats_a_reply(database, call, copies):
            skipped["of calls that a gateway answered from its own cache"] += 1
        elif not (all(call.lengths) or all(call.estimates)):
            skipped[_NO_USAGE] += 1
        else:
            if not all(call.lengths):
                found.estimated += 1
                call.input_tokens = call.input_tokens or call.estimates[0]
                call.output_tokens = call.output_tokens or call.estimates[1]
            yield call.start, *call.lengths, call.cached_tokens, call.model, call.tenant, _encode(call)


def _repeats_a_reply(database: sqlite3.Connection, call: Call, copies: list[Call]) -> bool:
    """Only LiteLLM's own logs mark a cache hit. In others, it shows as a reply with an earlier one's id."""
    if len(call.response_id) < _UNIQUE_ID or any(each.layer in LITELLM_LAYERS for each in copies):
        return False
    reply = call.response_id, *call.lengths
    return not database.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)", reply).rowcount


def _write(database: sqlite3.Connection, out: BinaryIO, found: Found) -> None:
    origin, mean_input = database.execute("SELECT min(start), avg(input) FROM calls").fetchone()
    if origin is None:
        raise InputError("the logs hold no call that can be replayed.", *describe_skipped(found.skipped))
    fitting = (size for size in _BLOCK_SIZES if size * _BLOCKS_IN_A_PROMPT <= mean_input)
    found.block_size = next(fitting, _BLOCK_SIZES[-1])
    models, tenants = _commonest(database, "model", 2), _commonest(database, "tenant", IMPORTED_TENANTS)
    found.model = models[0] if len(models) == 1 else None
    scenarios: dict[str, str] = {}
    conversations, prefixes = Conversations(), Prefixes(database, found.block_size)
    for (stored,) in database.execute("SELECT call FROM calls ORDER BY rowid"):
        call = _decode(stored)
        previous = conversations.previous(call)
        turn = conversations.add(call, previous, prefixes.block_ids(call, previous))
        row = _Row(
            round((call.start - origin) / 1000), turn.conversation, *call.lengths, includes_template=True
        )
        row.model = None if found.model else call.model or None
        row.hash_ids = blocks.unpack(turn.block_ids)
        if len(tenants) > 1:
            named = call.tenant in tenants
            row.scenario = (
                scenarios.setdefault(call.tenant, f"tenant-{len(scenarios) + 1}")
                if named
                else "other-tenants"
            )
        out.write(msgspec.json.encode(row) + b"\n")
    found.figures = list(describe_calls(database, conversations, prefixes))
    if found.estimated:
        calls = plural(found.estimated, "call")
        found.figures.append(f"The lengths of {calls} are estimates from the text, as no usage was logged.")


def _commonest(database: sqlite3.Connection, column: str, most: int) -> list[str]:
    counted = f"SELECT {column} FROM calls WHERE {column} != '' GROUP BY 1 ORDER BY count(*) DESC, min(rowid)"
    return [name for (name,) in database.execute(f"{counted} LIMIT {most}")]
