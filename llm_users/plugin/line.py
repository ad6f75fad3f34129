"""The way from a User class to its server."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import gevent

from llm_users.clients import Client
from llm_users.config import Config
from llm_users.plugin.messages import Setup
from llm_users.workload import Tokenizer, Writer

_PAUSE = 1e-4
"""A sleep of 0 would let other greenlets run, but not let the loop read."""


class Line(NamedTuple):
    config: Config
    client: Client
    writer: Writer


def open_line(setup: Setup, tokenizer: Tokenizer, scratch: Path) -> Line:
    config = Config.model_validate(setup.config)
    target = config.target
    if setup.ca_text is not None:
        with tempfile.NamedTemporaryFile("w", dir=scratch, suffix=".pem", delete=False) as file:
            file.write(setup.ca_text)
        target = target.model_copy(update={"ca_file": file.name})
    client = Client(target, setup.server, tokenizer.count, tokenizer.exact)
    return Line(config, client, Writer(config, tokenizer, lambda: gevent.sleep(_PAUSE)))
