"""One query to NeMo's Hugging Face model on Triton, answered as NeMo's own client answers it."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import gevent
import gevent.monkey
import numpy as np

from llm_users.clients.apis.triton.answers import NemoAnswer, Outputs, sentences
from llm_users.clients.apis.triton.backends import NEMO, Inference
from llm_users.clients.apis.triton.checks import endpoint, wait_for_start
from llm_users.clients.failures import Failure, is_refusal
from llm_users.clients.inspection import Progress, run_once
from llm_users.clients.json_codec import overlay
from llm_users.clients.preflight import check_server
from llm_users.clients.reply import Reply
from llm_users.clients.scrubbing import scrubber
from llm_users.config import Target, load_config
from llm_users.datatypes.untyped import UserData, WireObject
from llm_users.errors import InputError
from llm_users.text.safe import one_line

T = TypeVar("T")

_starting = threading.Lock()


class QueryError(RuntimeError):
    """The server failed the query. `name` is the failure's, and the message has the server's words."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name, self.message = name, message

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"


def query_llm(
    url: str,
    model_name: str,
    prompts: Iterable[str],
    max_output_len: int = 128,
    top_k: int = 1,
    top_p: float = 0.0,
    temperature: float = 1.0,
    output_logits: bool = False,
    output_scores: bool = False,
    init_timeout: float = 60.0,
) -> WireObject:
    """Send the prompts as one batch, as `query_llm` in NeMo's query_inframework_hf.py does.

    `["choices"][0]["text"]` of the result is an array of shape [prompts, 1]; `logits` and `scores`, when
    asked for, have the shape [prompts, steps, vocabulary]. Raises InputError for a bad argument, a
    server that is not there or a model that it does not have, and QueryError when the server fails.
    """
    batch = [prompts] if isinstance(prompts, str) else list(prompts)
    if not batch or not all(isinstance(prompt, str) for prompt in batch):
        raise InputError("prompts must be a list of one or more strings.")
    target = query_target({"url": url, "model": model_name, "ready_timeout": init_timeout})
    fields = {
        "max_length": max_output_len,
        "top_k": top_k,
        "top_p": top_p,
        "temperature": temperature,
        "output_logits": bool(output_logits),
        "output_scores": bool(output_scores),
    }
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in fields.items()}
    return _in_the_loop(lambda: ask_nemo(target, batch, plain)[0])


def query_target(fields: UserData) -> Target:
    """The target with these fields. As in NeMo's client, Triton over http:// with no port is on 8000."""
    fields = {"api": NEMO.api, "metrics_url": False} | fields
    target = load_config(None, {f"target.{name}": value for name, value in fields.items()}).target
    url = urlsplit(target.url)
    if target.api == NEMO.api and url.scheme == "http" and url.port is None:
        return target.model_copy(update={"url": url._replace(netloc=f"{url.netloc}:8000").geturl()})
    return target


def ask_nemo(
    target: Target, prompts: list[str], fields: UserData, progress: Progress = lambda _: None
) -> tuple[WireObject, float]:
    """NeMo's dict, and the milliseconds from the request to the end of its reply."""
    wait_for_start(target, progress)
    model = NEMO.model_of(check_server(target, progress))
    rows = {name: [[value]] * len(prompts) for name, value in overlay(fields).items()}
    try:
        inputs = model.tensors({"prompts": [[prompt] for prompt in prompts]} | rows)
    except Failure as failure:
        raise InputError(failure.message) from None
    reply = Reply(timeout=target.timeout)
    reply.streamed = False
    batch = _Batch(reply)
    run_once(endpoint(target).transport(lambda *_: Inference(model.name, inputs, batch)), reply)
    if reply.failure is not None:
        raise query_error(reply.failure.name, one_line(scrubber(target)(reply.failure.message), 1000))
    now = int(time.time())
    answer = {
        "id": f"cmpl-{now}",
        "object": "text_completion",
        "created": now,
        "model": model.name,
        "choices": [{"text": batch.outputs["sentences"]}],
    }
    for name in ("logits", "scores"):
        if fields.get(f"output_{name}") and name in batch.outputs:
            answer[name] = batch.outputs[name].copy()  # The original is a read-only view of the reply.
    return answer, round((reply.ended - reply.start) * 1000, 3)


def query_error(name: str, message: str) -> Exception:
    """A refused key, URL or model is the user's to put right; any other failure is the server's."""
    if is_refusal(name):
        return InputError(f"The server refused the query. {name}: {message}")
    return QueryError(name, message)


class _Batch(NemoAnswer):
    """Keeps the outputs as they came: an echo or an empty text is what NeMo's client shows too."""

    def take(self, outputs: Outputs) -> None:
        sentences(outputs)
        self.outputs = outputs
        self.reply.end()


def _in_the_loop(work: Callable[[], T]) -> T:
    """The connections belong to one event loop, so calls from any number of threads are run in one."""
    if gevent.monkey.is_module_patched("threading"):
        return work()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    with _starting:
        hub = _background_hub(os.getpid())
    callers: list[Any] = []
    hub.loop.run_callback_threadsafe(lambda: callers.append(gevent.spawn(run)))
    try:
        return outcome.result()
    finally:
        # After Ctrl-C in a notebook, the server should stop generating.
        hub.loop.run_callback_threadsafe(lambda: callers[0].kill(block=False))


@cache
def _background_hub(pid: int) -> Any:
    """One for each process, as a thread does not survive a fork."""
    started: Future[Any] = Future()

    def serve() -> None:
        started.set_result(gevent.get_hub())
        while True:
            gevent.sleep(3600)

    threading.Thread(target=serve, name=f"llm-users-{pid}", daemon=True).start()
    return started.result()
