"""Builds workloads, and plays them without a server."""

import json
from contextlib import suppress
from itertools import islice

import msgspec

from llm_users.config import Config
from llm_users.datatypes.conversation import Parallel
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request
from llm_users.workload import Job, Source, Tokenizer, Writer


def configure(api="tgi", target=None, load=None, seed=1, targets=None, **workload):
    return Config.model_validate(
        {
            "target": {"url": "http://localhost:8080", "api": api, "model": "m", **(target or {})},
            "targets": targets or {},
            "seed": seed,
            "workload": {"salt": 7, **workload},
            "load": load or {},
        }
    )


def steps(conversation, reply=lambda request: " fine"):
    """What a conversation yields, with lists for a Parallel. `reply` gives text, or a Record's fields."""
    found, record = [], None
    with suppress(StopIteration):
        while True:
            step, record = conversation.send(record), None
            if isinstance(step, Request):
                answer = reply(step)
                record = Record(
                    **{"status": "ok", "start": 0} | ({"text": answer} if isinstance(answer, str) else answer)
                )
            found.append(
                [steps(each, reply) for each in step.conversations] if isinstance(step, Parallel) else step
            )
    return found


def requests_in(found):
    if isinstance(found, list):
        return [request for step in found for request in requests_in(step)]
    return [found] if isinstance(found, Request) else []


def converse(writer, job, reply=lambda request: " fine"):
    """Every request of a job, once it has travelled to a worker."""
    job = msgspec.msgpack.decode(msgspec.msgpack.encode(job), type=Job)
    return requests_in(steps(writer.conversation(job), reply))


def play(config, jobs, tokenizer=None, reply=lambda request: " fine", **limits):
    """The requests of the first jobs."""
    tokenizer = tokenizer or Tokenizer()
    writer = Writer(config, tokenizer)
    source = Source(config, tokenizer, **limits)
    return [request for job in islice(source, jobs) for request in converse(writer, job, reply)]


def jsonl(folder, records, name="data.jsonl"):
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder / name)


def ids(backend, text):
    """By a `tokenizers.Tokenizer` itself, not by our wrapper."""
    return backend.encode(text, add_special_tokens=False).ids
