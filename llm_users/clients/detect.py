"""Tells which APIs an HTTP server speaks, by the pages that it has."""

from contextlib import suppress

from llm_users.clients.apis._openai import OpenAiLike, api_path
from llm_users.clients.failures import error_words
from llm_users.clients.inspection import CHECK_TIMEOUT, json_object, key_refused
from llm_users.clients.net.address import target_address
from llm_users.clients.preflight import fetch
from llm_users.config import Config, Target
from llm_users.datatypes.api import Api, api_names, find_api
from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError

TRITON_APIS = ("triton-hf", "triton-vllm", "triton-trtllm")
_HINT_TIMEOUT = 2.0


def detect_apis(target: Target, timeout: float = CHECK_TIMEOUT) -> tuple[str, ...]:
    """Those to try, in order. Raises InputError."""
    address = target_address(target)
    refusals: list[str] = []

    def page(path: str) -> WireObject:
        status, body = _get(target, path, timeout)
        if status == 401:
            refusals.append(error_words(body))
        return json_object(status, body)

    routes = {name: route for name in api_names() if (route := (find_api(name) or Api()).route)}
    if named := [name for name, route in routes.items() if address.path.endswith(route)]:
        return (max(named, key=lambda name: len(routes[name])),)
    root = address.path.removesuffix("/generate").removesuffix("/generate_stream")
    if "model_id" in (info := page(f"{root}/info")):
        kind = str(info.get("model_type"))  # Only Text Embeddings Inference has that key.
        if "reranker" in kind:
            return ("tei-rerank",)
        return ("openai-embeddings",) if "embedding" in kind else ("tgi",)
    if "data" in page(f"{api_path(target)}/models"):
        return ("openai-chat",)
    if "extensions" in page(f"{root}/v2"):
        return TRITON_APIS
    if refusals:
        raise key_refused(target, f"{address.url} answered 401", refusals[0])
    raise InputError(
        f"{address.url} answers, but not as TGI (/info), an OpenAI-compatible server (/v1/models) or "
        "Triton (/v2) would. Check the URL, or name the API with --api."
    )


def api_hint(config: Config, name: str | None) -> str:
    """A sentence for a server that lacks the API's route, if it shows another API. `name` is a target's."""
    target, key = (config.targets[name], f"targets.{name}") if name else (config.target, "target")
    with suppress(InputError):
        if not target.preflight or target.api in (apis := detect_apis(target, _HINT_TIMEOUT)):
            return ""
        # One that lists models has many of OpenAI's routes, and answers 404 to a wrong model too.
        if (
            isinstance(target.description, OpenAiLike)
            and _get(target, f"{api_path(target)}/models")[0] == 200
        ):
            return ""
        return f" The server looks like one for {' or '.join(apis)}; set {key}.api to that."
    return ""


def _get(target: Target, path: str, timeout: float = _HINT_TIMEOUT) -> tuple[int, bytes]:
    address = target_address(target)
    return fetch(target, address._replace(path=path).url + address.query, timeout)
