"""Builds workloads, and plays them without a server."""

from itertools import islice

from llm_users.config import Config
from llm_users.workload import Source, Tokenizer, Writer


def configure(api="tgi", target=None, load=None, seed=1, **workload):
    return Config.model_validate(
        {
            "target": {"url": "http://localhost:8080", "api": api, "model": "m", **(target or {})},
            "seed": seed,
            "workload": {"salt": 7, **workload},
            "load": load or {},
        }
    )


def converse(writer, job, reply=lambda request: " fine"):
    """Every request of a job."""
    generator = writer.requests(job)
    requests = [next(generator)]
    for _ in job.turns[1:]:
        requests.append(generator.send(reply(requests[-1])))
    return requests


def play(config, jobs, tokenizer=None, **limits):
    """The requests of the first jobs."""
    tokenizer = tokenizer or Tokenizer()
    writer = Writer(config, tokenizer)
    source = Source(config, tokenizer, **limits)
    return [request for job in islice(source, jobs) for request in converse(writer, job)]


def ids(backend, text):
    """By a `tokenizers.Tokenizer` itself, not by our wrapper."""
    return backend.encode(text, add_special_tokens=False).ids
