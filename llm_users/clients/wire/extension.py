"""The optional C extension. All of it exists in Python too, which `LLM_USERS_READER=python` picks."""

import os
from importlib import import_module
from typing import Any


def _load() -> Any:
    if os.environ.get("LLM_USERS_READER") == "python":
        return None
    try:
        return import_module("llm_users.clients._reader")
    except ImportError:
        return None


EXTENSION = _load()
