"""What the APIs of OpenAI's family share: where their routes lie, the list of models, and usage."""

import re
from typing import TYPE_CHECKING, Any

import msgspec

from llm_users.clients.api import Adapter, ServerInfo, positive
from llm_users.clients.net.address import target_address
from llm_users.clients.reply import Reply
from llm_users.config import Target
from llm_users.config.secrets import is_hub_url
from llm_users.datatypes.untyped import WireObject

if TYPE_CHECKING:
    from llm_users.clients.inspection import ServerInspector

_ROUTE = re.compile(r"/((chat/)?completions|responses|messages|embeddings|rerank|audio/transcriptions)$")
_VERSION = re.compile(r"/v\d+(alpha|beta)?\d*(/openai)?$")
_LIMITS = ("max_model_len", "context_window", "context_length", "max_context_length")
_STRICT_HOSTS = ("api.openai.com", "api.anthropic.com")
_MODELS_NAMED = 5


def api_path(target: Target) -> str:
    """The path under which the API's routes lie, such as /team/a/v1."""
    path = target_address(target).path.removesuffix("/invocations")
    base, whole_route = _ROUTE.subn("", path)
    return base if whole_route or _VERSION.search(base) or "/deployments/" in base else f"{base}/v1"


class OpenAiLike(Adapter):
    def full_path(self, target: Target) -> str:
        path = target_address(target).path
        return path if path.endswith("/invocations") else api_path(target) + self.route

    def check(self, inspector: "ServerInspector") -> ServerInfo:
        target, base = inspector.target, api_path(inspector.target)
        root = _VERSION.sub("", base)
        listed = inspector.first_page(f"{base}/models", "data", health=f"{root}/health").get("data")
        entries = [each for each in (listed if isinstance(listed, list) else ()) if isinstance(each, dict)]
        server = _choose_model(
            target, {each["id"]: each for each in entries if isinstance(each.get("id"), str)}
        )
        is_tgi = server.max_total_tokens is None and _read_limits(inspector, root, server)
        address = target_address(target)
        if target.ignore_eos and (is_tgi or address.host in _STRICT_HOSTS or is_hub_url(address.origin)):
            verb = "cannot" if is_tgi else "may not be able to"
            server.warnings.append(f"This server {verb} force a length, whatever target.ignore_eos says.")
        pages = [f"{root}/metrics", f"{root}/v1/metrics", f"{root}/prometheus/metrics"]
        # Reading trtllm-serve's /metrics takes its figures away from whoever else collects them.
        is_trtllm = any(each.get("owned_by") == "tensorrt_llm" for each in entries)
        server.metrics_url = inspector.metrics_url(*(reversed(pages) if is_trtllm else pages))
        return server


def _choose_model(target: Target, models: dict[str, WireObject]) -> ServerInfo:
    server = ServerInfo(model=target.model or next(iter(models), None))
    name = server.model or ""
    # Ollama adds a tag, Gemini a folder, and Hugging Face's router takes a provider after a colon.
    spellings = (name, f"{name}:latest", f"models/{name}", name.rpartition(":")[0])
    entry = next((models[spelling] for spelling in spellings if spelling in models), {})
    names = ", ".join(list(models)[:_MODELS_NAMED]) + (", …" if len(models) > _MODELS_NAMED else "")
    if models and not entry:
        server.warnings.append(f"The server does not list the model {name}. It lists {names}.")
    elif len(models) > 1 and not target.model:
        server.warnings.append(f"The server lists {names}. The first is used: set target.model to choose.")
    origin = models.get(entry["parent"], entry) if isinstance(entry.get("parent"), str) else entry
    hint = origin.get("root") or origin.get("id")
    server.tokenizer_hint = hint if isinstance(hint, str) and re.fullmatch(r"[\w.-]+/[\w.-]+", hint) else None
    server.max_total_tokens = next(filter(None, (positive(origin.get(key)) for key in _LIMITS)), None)
    server.max_input_tokens = positive(origin.get("max_input_tokens"))
    return server


def _read_limits(inspector: "ServerInspector", root: str, server: ServerInfo) -> bool:
    """From llama.cpp's /props, or the /info of TGI and TEI. True if it is one of the last two."""
    settings = inspector.json(f"{root}/props").get("default_generation_settings")
    if isinstance(settings, dict):
        server.max_total_tokens = positive(settings.get("n_ctx"))
        return False
    info = inspector.json(f"{root}/info")
    stated = positive(info.get("max_input_tokens") or info.get("max_input_length"))
    server.max_input_tokens = stated or server.max_input_tokens
    server.max_total_tokens = positive(info.get("max_total_tokens"))
    return "model_id" in info


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    """Chat's names, then those of Responses, then other servers' own."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cached_tokens: int | None = None  # Moonshot, Together
    num_cached_tokens: int | None = None  # Mistral
    cache_read_input_tokens: int | None = None  # Gateways to Anthropic
    reasoning_tokens: int | None = None  # SGLang
    seconds: float | None = None

    def count(self, reply: Reply) -> None:
        prompt, output = self.prompt_tokens or self.input_tokens, self.completion_tokens or self.output_tokens
        of_input = self.prompt_tokens_details or self.input_tokens_details
        of_output = self.completion_tokens_details or self.output_tokens_details
        cached = _stated(
            of_input and of_input.cached_tokens,
            self.prompt_cache_hit_tokens,
            self.cached_tokens,
            self.num_cached_tokens,
            self.cache_read_input_tokens,
        )
        reasoning = _stated(of_output and of_output.reasoning_tokens, self.reasoning_tokens)
        # Only the total holds the reasoning of xAI and Gemini, and the cached input of some gateways.
        rest = self.total_tokens - (prompt or 0) - (output or 0) if self.total_tokens else 0
        if prompt and rest > 0 and rest == cached != reasoning:
            prompt += rest
        elif prompt and rest > 0 and (rest == reasoning or (output and not reasoning)):
            output, reasoning = (output or 0) + rest, rest
        reply.usage(prompt, output, cached, reasoning)


def _stated(*counts: Any) -> int | None:
    """The largest count, as a gateway may send 0 for the fields that its backend does not use."""
    stated: list[int] = [count for count in counts if count is not None]
    return max(stated) if stated else None
