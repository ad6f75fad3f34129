"""Load-test LLM servers from Locust.

Names load on first use: importing locust monkey-patches the process, and a notebook that only
reads results or calls `query_llm` should be spared that.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.9.0"

if TYPE_CHECKING:
    from llm_users.cli.running import run
    from llm_users.clients.custom import HttpApi
    from llm_users.clients.query import query_llm
    from llm_users.datatypes.record import Record
    from llm_users.datatypes.request import Request
    from llm_users.errors import InputError
    from llm_users.plugin import events
    from llm_users.plugin.users import LLMUser, OpenAIUser, TGIUser, TritonHFUser, TritonStreamUser

__all__ = [
    "HttpApi",
    "InputError",
    "LLMUser",
    "OpenAIUser",
    "Record",
    "Request",
    "TGIUser",
    "TritonHFUser",
    "TritonStreamUser",
    "events",
    "query_llm",
    "run",
]

_HOMES = {
    "query_llm": "clients.query",
    "Record": "datatypes.record",
    "Request": "datatypes.request",
    "InputError": "errors",
    "run": "cli.running",
    "HttpApi": "clients.custom",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "events":
        return import_module(f"{__name__}.plugin.events")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'plugin.users')}"), name)
