"""Triton Inference Server: NeMo's Hugging Face model, and the vLLM and TensorRT-LLM backends.

What speaks to a server is imported when it is first needed, so that these descriptions load no gevent.
"""

from functools import partial
from typing import TYPE_CHECKING

from llm_users.clients.api import Adapter, ServerInfo
from llm_users.clients.apis.triton.backends import NEMO, TRTLLM, VLLM, inference
from llm_users.clients.reply import Transport
from llm_users.config import Target

if TYPE_CHECKING:
    from llm_users.clients.inspection import ServerInspector


class TritonVllm(Adapter):
    name, backend = VLLM.api, VLLM
    grpc, stock, default_port = True, True, 8000

    def check(self, inspector: "ServerInspector") -> ServerInfo:
        from llm_users.clients.apis.triton.checks import check

        return check(self.backend, self.destination(inspector.target, ServerInfo()), inspector.progress)

    def transport(self, target: Target, server: ServerInfo) -> Transport:
        from llm_users.clients.apis.triton.checks import endpoint

        model, to = self.backend.model_of(server, target.model), self.destination(target, server)
        return endpoint(target).transport(partial(inference, self.backend, model, to))


class TritonTrtllm(TritonVllm):
    name, backend = TRTLLM.api, TRTLLM


class TritonHf(TritonVllm):
    name, backend = NEMO.api, NEMO
    streams, fixed_length, ignore_eos = False, True, False
