"""Tells which API a server speaks, by its URL, its pages or its routes, without generating anything."""

from contextlib import suppress
from typing import cast

from llm_users.clients.api import Adapter
from llm_users.clients.apis._openai import OpenAiLike, api_path
from llm_users.clients.apis.tgi import base_address
from llm_users.clients.apis.triton.checks import WrongBackendError, endpoint
from llm_users.clients.inspection import Progress, ServerInspector, key_refused
from llm_users.clients.net.address import target_address
from llm_users.clients.preflight import check_server, explained
from llm_users.config import Config, Target
from llm_users.datatypes.api import Api, api_names, find_api
from llm_users.errors import InputError

TRITON_APIS = ("triton-hf", "triton-vllm", "triton-trtllm")
_NO_SUCH_ROUTE = (401, 403, 404, 405, 501, *range(300, 400))
"""A gateway may answer 401 or 403 for a route that it does not pass on."""
_HINT_TIMEOUT = 2.0


def detect_api(target: Target, progress: Progress = lambda _: None, expects_triton: bool = False) -> str:
    """What `api: auto` stands for. Waits for a server that is waking. Raises InputError.

    With `expects_triton`, a server is taken for Triton unless its pages show that it is none.
    """
    if not target.preflight:
        return "tgi"
    target = target.replicas[0]
    with explained(target, progress) as tell:
        inspector, apis = ServerInspector(target, tell), apis_in_url(target)
        if expects_triton:
            apis = apis or _triton_page(inspector) or _by_pages(inspector) or TRITON_APIS
        else:
            apis = apis or _by_pages(inspector) or _by_routes(inspector)
    return _fitting_backend(target, progress) if apis == TRITON_APIS else apis[0]


def apis_in_url(target: Target) -> tuple[str, ...]:
    """Those that the scheme or the route shows, if any."""
    address = target_address(target)
    path = target.path or address.path
    is_generate = path.endswith(("/generate", "/generate_stream"))
    if address.grpc or (is_generate and "/v2/models/" in path):
        return TRITON_APIS
    if is_generate:
        return ("tgi",)
    routes = {name: route for name in api_names() if (route := (find_api(name) or Api()).route)}
    named = [name for name, route in routes.items() if path.endswith(route)]
    return (max(named, key=lambda name: len(routes[name])),) if named else ()


def _by_pages(inspector: ServerInspector) -> tuple[str, ...]:
    target = inspector.target
    if "model_id" in (info := inspector.json(f"{base_address(target).path}/info", waits=True)):
        kind = str(info.get("model_type"))  # Only Text Embeddings Inference has that key.
        if "reranker" in kind:
            return ("tei-rerank",)
        return ("openai-embeddings",) if "embedding" in kind else ("tgi",)
    if "data" in inspector.json(f"{api_path(target)}/models", waits=True):
        return ("openai-chat",)
    return _triton_page(inspector)


def _triton_page(inspector: ServerInspector) -> tuple[str, ...]:
    page = inspector.json(f"{endpoint(inspector.target).address.path}/v2", waits=True)
    return TRITON_APIS if "extensions" in page else ()


def _by_routes(inspector: ServerInspector) -> tuple[str, ...]:
    """For a server without pages. An empty request is refused as invalid by a route that exists."""
    target, url = inspector.target, target_address(inspector.target).url
    root = base_address(target).path
    if inspector.ask(f"{root}/health", waits=True)[0] == 200 and (apis := _by_pages(inspector)):
        return apis  # Its pages came only once it had loaded.
    routes = [(api, cast(Adapter, find_api(api)).request_path(target)) for api in ("tgi", "openai-chat")]
    for api, path in (*routes, ("tgi", root)):  # Some hosts of TGI pass on only the URL itself.
        status, _ = inspector.ask(path, waits=True, post=b"{}")
        if not inspector.has_answered:
            fix = "Check target.url, and that the server is running."
            raise InputError(f"No answer from {url}.", fix, key="target.url")
        if not status and inspector.refusal:
            break
        if status not in _NO_SUCH_ROUTE:  # Even with no answer: a route that is missing says so at once.
            return (api,)
    if inspector.refusal:
        raise key_refused(target, f"{url} answered {inspector.refusal[0]}", inspector.refusal[1])
    raise InputError(
        f"{url} answers, but not as TGI (/info), an OpenAI-compatible server (/v1/models) or "
        "Triton (/v2) would.",
        "Check target.url, or name the API with --api.",
        key="target.api",
    )


def _fitting_backend(target: Target, progress: Progress) -> str:
    """The first of Triton's APIs whose inputs the model has."""
    errors = []
    for api in TRITON_APIS:
        try:
            check_server(target.model_copy(update={"api": api}), progress)
            return api
        except WrongBackendError as error:
            errors.append(error)
    raise errors[0]


def api_hint(config: Config, name: str | None) -> str:
    """A sentence for a server that lacks the route of the API that was named. `name` is a target's."""
    target, key = (config.targets[name], f"targets.{name}") if name else (config.target, "target")
    hasty = target.model_copy(update={"timeout": _HINT_TIMEOUT, "ready_timeout": 0})
    with suppress(InputError), explained(hasty, lambda _: None) as tell:
        inspector = ServerInspector(hasty, tell)
        apis = (apis_in_url(target) or _by_pages(inspector)) if target.preflight else ()
        # One that lists models has many of OpenAI's routes, and answers 404 to a wrong model too.
        if (
            isinstance(target.description, OpenAiLike)
            and apis
            and inspector.json(f"{api_path(target)}/models")
        ):
            return ""
        if apis and target.api not in apis:
            return f" The server looks like one for {' or '.join(apis)}; set {key}.api to that."
    return ""
