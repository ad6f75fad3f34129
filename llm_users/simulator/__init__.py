"""A stand-in for TGI, Triton, OpenAI-compatible and Anthropic servers, whose timing is known."""

from llm_users.simulator.options import FAULTS, Options
from llm_users.simulator.server import Server

__all__ = ["FAULTS", "Options", "Server"]
