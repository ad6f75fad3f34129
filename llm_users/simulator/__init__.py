"""A stand-in for TGI, Triton and OpenAI-compatible servers, whose timing is known."""

from llm_users.simulator.server import Server
from llm_users.simulator.settings import FAULTS, Settings

__all__ = ["FAULTS", "Server", "Settings"]
