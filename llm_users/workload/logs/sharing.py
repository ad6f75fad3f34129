"""Gives each prompt the ids of its blocks: those that it shares with an earlier prompt, and then new ones.

Ids count up in the order of appearance, so they say nothing about the text.
"""

import sqlite3
from collections import Counter

from llm_users.workload import blocks
from llm_users.workload.files.times import MICROSECONDS
from llm_users.workload.logs.call import Call
from llm_users.workload.logs.conversations import LastTurn
from llm_users.workload.logs.fingerprint import common_length

_RECENT = 300 * MICROSECONDS
"""A prompt of this age is taken to be still in the server's cache."""
_ENOUGH = 0.9
"""The share of a cached count that the turn before must be able to explain."""
_TABLES = """
CREATE TABLE prompts (parent, inherited, length, tokens, ids);
CREATE TABLE texts (model, checksums, prompt, PRIMARY KEY (model, checksums)) WITHOUT ROWID;
CREATE TABLE lengths (model, blocks, ids, end, PRIMARY KEY (model, blocks)) WITHOUT ROWID;
"""
# In sorted order, the text with the longest common start is one of the two neighbours.
_NEIGHBOURS = """
SELECT * FROM (SELECT * FROM texts WHERE model = ?1 AND checksums <= ?2 ORDER BY checksums DESC LIMIT 1)
UNION ALL
SELECT * FROM (SELECT * FROM texts WHERE model = ?1 AND checksums > ?2 ORDER BY checksums LIMIT 1)
"""
_PROMPT = "SELECT * FROM prompts WHERE rowid = ?"
_LONG_ENOUGH = """
SELECT ids FROM (SELECT * FROM lengths WHERE model = ? AND blocks >= ? ORDER BY blocks LIMIT 16)
ORDER BY end NOT BETWEEN ? AND ?, blocks LIMIT 1
"""
_LONGEST = "SELECT ids FROM lengths WHERE model = ? ORDER BY blocks DESC LIMIT 1"


class Prefixes:
    """Takes calls in time order. Each model has a cache of its own."""

    def __init__(self, database: sqlite3.Connection, block_size: int) -> None:
        database.executescript(_TABLES)
        self._run, self._block_size = database.execute, block_size
        self._next_id = 0
        self.shared_tokens = 0
        self.evidence = Counter[str]()
        """How many calls had their prefix from each kind of evidence."""

    def block_ids(self, call: Call, previous: LastTurn | None) -> bytes:
        count = call.input_tokens // self._block_size
        if call.text:
            evidence, (shared, parent, common) = "the text", self._by_text(call, call.text.checksums)
        elif call.cached_tokens is not None:
            wanted = min(round(call.cached_tokens / self._block_size), count)
            evidence, shared = "cached counts", self._by_count(call, wanted, previous)
        elif previous and call.input_tokens > previous.input_tokens:
            evidence, shared = "the turn before", previous.block_ids
        else:
            evidence, shared = "nothing", b""
        kept = min(blocks.count(shared), count)
        ids = blocks.first(shared, kept) + blocks.pack(range(self._next_id, self._next_id + count - kept))
        self._next_id += count - kept
        self.shared_tokens += kept * self._block_size
        self.evidence[evidence] += 1
        self._run("REPLACE INTO lengths VALUES (?, ?, ?, ?)", (call.model, count, ids, call.end))
        if call.text:
            prompt = parent, common, len(call.text.checksums), call.input_tokens, ids
            row = self._run("INSERT INTO prompts VALUES (?, ?, ?, ?, ?)", prompt).lastrowid
            self._run("INSERT OR IGNORE INTO texts VALUES (?, ?, ?)", (call.model, call.text.checksums, row))
        return ids

    def _by_text(self, call: Call, own: bytes) -> tuple[bytes, int, int]:
        """The shared ids, the row of the prompt that they come from, and the length that the two share.

        That prompt is the first that began so. Which one is a neighbour depends on the checksums' values,
        and those must not show in the result.
        """
        neighbours = self._run(_NEIGHBOURS, (call.model, own))
        common, row = max(((common_length(own, other), row) for _, other, row in neighbours), default=(0, 0))
        while common:
            parent, inherited, length, tokens, ids = self._run(_PROMPT, (row,)).fetchone()
            if inherited < common:
                # Tokens are taken to be spread evenly over a text. The shorter leaves less to estimate.
                length, tokens = min((length, tokens), (len(own), call.input_tokens))
                return blocks.first(ids, round(tokens * common / length / self._block_size)), row, common
            row = parent
        return b"", 0, 0

    def _by_count(self, call: Call, wanted: int, previous: LastTurn | None) -> bytes:
        """A count does not say whose prefix was hit. Any recent prompt that is long enough gives that hit."""
        ids = previous.block_ids if previous else b""
        if blocks.count(ids) < _ENOUGH * wanted:
            found = self._run(_LONG_ENOUGH, (call.model, wanted, call.start - _RECENT, call.start)).fetchone()
            ids = max(ids, *(found or self._run(_LONGEST, (call.model,)).fetchone() or [b""]), key=len)
        return blocks.first(ids, wanted)
