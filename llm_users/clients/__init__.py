"""Sends a Request to a server, and gives back a Record."""

from llm_users.clients.api import ServerInfo
from llm_users.clients.checks import check_server, fetch
from llm_users.clients.client import Client
from llm_users.clients.failures import is_refusal

__all__ = ["Client", "ServerInfo", "check_server", "fetch", "is_refusal"]
