"""Imports Locust for our own commands, whose process is ours to set up, without what few runs need."""

import ctypes
import os
import sys
from contextlib import suppress
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

_WEB = "locust.web"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _web_ui(*args: Any, **kwargs: Any) -> Any:
    return import_module(_WEB).WebUI(*args, **kwargs)


def _attribute(name: str) -> ModuleType:
    if name != "web":
        raise AttributeError(f"module 'locust' has no attribute {name!r}")
    return import_module(_WEB)


def _import_locust() -> None:
    # Its web UI takes 5 MB and 0.15 s with Flask, so that is left until it is asked for.
    stand_in = sys.modules[_WEB] = ModuleType(_WEB)
    vars(stand_in).update(WebUI=_web_ui)
    # gevent would search every installed package for plugins 25 times as it patches, which takes 0.3 s.
    search = metadata.entry_points
    vars(metadata).update(entry_points=search().select)
    try:
        vars(import_module("locust")).setdefault("__getattr__", _attribute)
    finally:
        del sys.modules[_WEB]
        vars(metadata).update(entry_points=search)


# numpy would start a thread for each core, which spins for a while and which we give no work.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
    _mallopt = ctypes.CDLL(None).mallopt
    # With one heap for all threads, streams can use what loading the tokenizer has freed.
    _mallopt(_M_ARENA_MAX, 1)
    # The tally's arrays would be handed back after each batch, and be faulted in again for the next.
    _mallopt(_M_MMAP_THRESHOLD, 2 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 32 << 20)
if "locust" not in sys.modules:
    _import_locust()
