"""What an import found, in sentences. They are shown, and written to no file."""

import sqlite3
from collections.abc import Iterator

from llm_users.text.wording import duration, number, percent, plural
from llm_users.workload.files.times import MICROSECONDS
from llm_users.workload.logs.conversations import Conversations
from llm_users.workload.logs.sharing import Prefixes

_TOTALS = """
SELECT count(*), min(start), max(start), sum(input), sum(cached), sum(input * (cached IS NOT NULL)),
    count(DISTINCT nullif(model, '')), count(DISTINCT nullif(tenant, '')), max(start % 1000000) FROM calls
"""
_PEAK = "SELECT count(*) FROM calls GROUP BY (start - ?) / ? ORDER BY 1 DESC LIMIT 1"
_NOTABLE_GAP = 0.05


def describe_calls(
    database: sqlite3.Connection, conversations: Conversations, prefixes: Prefixes
) -> Iterator[str]:
    calls, first, last, tokens, cached, counted, models, tenants, has_fractions = database.execute(
        _TOTALS
    ).fetchone()
    seconds = (last - first) / MICROSECONDS
    named = f"{plural(models, 'model')} and {plural(tenants, 'tenant')}"
    yield f"Found {plural(calls, 'call')} in {duration(seconds)}. The logs name {named}."
    if seconds:
        (second,), (minute,) = (
            database.execute(_PEAK, (first, span * MICROSECONDS)).fetchone() for span in (1, 60)
        )
        sustained = f", {number(minute / 60)} in the busiest minute" if seconds > 60 else ""
        rate = number(min((calls - 1) / seconds if has_fractions else calls / (seconds + 1), second))
        yield f"Rate: {rate} requests/s{sustained}; the peak is {second:,} in one second."
        if second > 1 and not has_fractions:
            yield "The times are whole seconds, so the calls of each second will leave at once."
    for column in ("input", "output"):
        mean, most = database.execute(f"SELECT avg({column}), max({column}) FROM calls").fetchone()
        (median,) = database.execute(
            f"SELECT {column} FROM calls ORDER BY 1 LIMIT 1 OFFSET ?", (calls // 2,)
        ).fetchone()
        yield f"{column.title()} tokens: mean {number(mean)}, median {median:,}, max {most:,}."
    yield (
        f"Turns: mean {number(calls / conversations.count)}, max {conversations.most_turns:,}, "
        f"in {plural(conversations.count, 'conversation')}."
    )
    share = prefixes.shared_tokens / tokens
    logged = f"; the server had cached {percent(cached / counted)}" if counted else ""
    yield f"Cacheable: {percent(share)} of the input tokens{logged}."
    sources = (
        f"{evidence} for {plural(count, 'call')}"
        for evidence, count in prefixes.evidence.most_common()
        if evidence != "nothing"
    )
    if known := ", and from ".join(sources):
        yield f"Shared prefixes are known from {known}."
    if unknown := prefixes.evidence["nothing"]:
        yield f"No prefix is shared by {plural(unknown, 'call')} with neither text nor a cached count."
    if counted and cached / counted > share + _NOTABLE_GAP:
        yield (
            "The replay will hit the cache less than production did: it starts with a cold cache, and its "
            "prompts do not hold the server's own replies."
        )
