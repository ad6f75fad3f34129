"""Gathers the prompts of a scenario into requests for embeddings or a rerank."""

from collections.abc import Callable

from llm_users.limits import REQUEST_TOKENS
from llm_users.workload.job import Job, Turn
from llm_users.workload.sizes import check_size

QUERY_TOKENS = 16
"""The length of a rerank's random query."""


def next_batch(next_job: Callable[[], Job], size: int, with_query: bool, from_trace: bool) -> Job:
    """A record with texts of its own stays as it is. A row of a trace gives the length of every text."""
    job = next_job()
    first = job.turns[0]
    if first.batch:
        return job
    turn, texts = Turn(), [(first.text, first.input_tokens)]
    if with_query:
        turn.text, turn.input_tokens = (None, QUERY_TOKENS) if first.text is None else texts.pop()
    tokens = first.input_tokens
    while len(texts) < size:
        other = first if from_trace else next_job().turns[0]
        more = (other.batch or ((other.text, other.input_tokens),))[: size - len(texts)]
        texts += more
        tokens += sum(length for _, length in more)  # Those of a file or a trace are known only now.
        check_size("the start of a `batch`", tokens, REQUEST_TOKENS, "tokens")
    turn.batch = tuple(texts)
    job.turns = [turn]
    return job
