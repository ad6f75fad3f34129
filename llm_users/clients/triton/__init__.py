"""Triton Inference Server: NeMo's Hugging Face model, and the vLLM and TensorRT-LLM backends."""

from llm_users.clients.api import ServerInfo, Transport
from llm_users.clients.triton.backends import inference
from llm_users.clients.triton.checks import check
from llm_users.clients.triton.model import Model
from llm_users.clients.triton.wires import wire
from llm_users.config import Target

__all__ = ["check", "transport"]


def transport(target: Target, server: ServerInfo) -> Transport:
    model = Model.of(target, server)
    return wire(target).transport(target, lambda request, reply: inference(target, model, request, reply))
