"""Before a run: finds the model, waits for it, and checks the target against the model's config."""

import difflib
import re
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from llm_users.clients import failures
from llm_users.clients.api import Destination, ServerInfo
from llm_users.clients.apis.triton.answers import names_unknown_model
from llm_users.clients.apis.triton.backends import NEMO, TRTLLM, VLLM, Backend, full_length, inference
from llm_users.clients.apis.triton.model import Model, ModelConfig
from llm_users.clients.apis.triton.over_http import HttpEndpoint
from llm_users.clients.failures import Failure, NotHttp1, ProtocolFailure
from llm_users.clients.inspection import Progress, get, key_refused, wait_until_ready
from llm_users.clients.net.address import Address, parse_address, target_address
from llm_users.clients.reply import Reply
from llm_users.clients.scrubbing import scrubber
from llm_users.config import Target
from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from llm_users.text.safe import one_line

if TYPE_CHECKING:
    from llm_users.clients.apis.triton.over_grpc import GrpcEndpoint

T = TypeVar("T")

METRICS_PORTS = {8000: 8002, 8001: 8002}
"""Triton's usual ports. For any other port, the port of the metrics is unknown."""

_WAKING = ("http_503", "grpc_unavailable")
_NO_KEY = ("http_401", "grpc_unauthenticated")
_UNREACHABLE = (failures.CONNECT_FAILED, failures.TLS_ERROR, failures.PROXY_ERROR, failures.OUT_OF_FILES)
_MOST_MODELS = 100


class WrongBackendError(InputError):
    """The model, or every model on the server, lacks the inputs of the Triton API that was asked for."""


class _Listed(msgspec.Struct):
    name: str
    state: str = ""
    reason: str = ""


def endpoint(target: Target) -> "HttpEndpoint | GrpcEndpoint":
    """Triton at the target's URL with any prefix, but without Triton's own route if that was pasted too."""
    address = target_address(target)
    address = address._replace(path=re.sub(r"/v2(/models(/[^/]+(/\w+)?)?)?$", "", address.path))
    if not address.grpc:
        return HttpEndpoint(target, address)
    from llm_users.clients.apis.triton.over_grpc import GrpcEndpoint  # Protobuf is slow to import.

    return GrpcEndpoint(target, address)


def check(backend: Backend, to: Destination, progress: Progress) -> ServerInfo:
    target = to.target
    server, finder = ServerInfo(ready=True), _ModelFinder(backend, target)
    wait_until_ready(target, progress, finder.not_ready)
    assert finder.name is not None
    server.model = finder.name
    model = backend.model(finder.name, finder.config)
    if finder.config is None:
        server.warnings.append(
            f"The server did not show the config of {model.name} ({finder.why_no_config}), "
            f"so the usual inputs of {target.api} are assumed."
        )
    else:
        server.details["config"] = msgspec.to_builtins(finder.config)
    if target.model is None:
        server.notes.append(f"The model is {model.name}; target.model would choose another.")
    server.warnings += _check_fit(backend, to, model)
    if target.ignore_eos and not (backend is VLLM or full_length(model, 1)):
        server.warnings.append(
            f"The model {model.name} has no input that forces a length, so target.ignore_eos does nothing."
        )
    if target.metrics_url is None:
        server.metrics_url = _metrics_page(target)[0]
    return server


def wait_for_start(target: Target, progress: Progress) -> None:
    """Wait for a server that is not listening yet, as NeMo's client does. `check` reports other faults."""
    was_down = False

    def not_up() -> str | None:
        nonlocal was_down
        try:
            endpoint(target).config(target.model or "")
        except Failure as failure:
            was_down |= failure.name == failures.CONNECT_FAILED
            # PyTriton opens its ports first, and loads the model afterwards.
            if was_down and (failure.name == failures.CONNECT_FAILED or names_unknown_model(failure)):
                return one_line(scrubber(target)(failure.message))
        return None

    wait_until_ready(target, progress, not_up)


class _ModelFinder:
    """Looks for the model and its config, again and again while the server wakes."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend, self._target, self._triton = backend, target, endpoint(target)
        self._url = target_address(target).url
        self._waited = False
        self.name = target.model
        self.config: ModelConfig | None = None
        self.why_no_config = ""

    def not_ready(self) -> str | None:
        try:
            reason = self._look()
        except Failure as failure:
            if failure.name in _NO_KEY:
                raise key_refused(self._target, f"{self._url} refused", failure.message) from None
            if failure.name not in _WAKING and not self._waited:
                raise
            reason = failure.message
        self._waited = reason is not None
        return reason

    def _look(self) -> str | None:
        if self.name is None:
            if (name := self._choose()) is None:
                return "Triton is loading its models"
            self.name = name
        try:
            self.config = self._config(self.name)
        except Failure as failure:
            if names_unknown_model(failure) or failure.name == "grpc_not_found":
                return self._explain_missing(self.name, failure)
            self._raise_if_fatal(failure)
            self.why_no_config = f"{failure.name}: {failure.message[:100]}"
            if failure.name == failures.TIMEOUT:
                return None
        return None if self._is_ready(self.name) else f"the model {self.name} is not ready"

    def _raise_if_fatal(self, failure: Failure) -> None:
        """Raise unless this only means that the server lacks the route, or restricts it."""
        if failure.name in (*_UNREACHABLE, *_WAKING, *_NO_KEY):
            raise failure
        if failure.name == failures.CONNECTION_RESET and self._triton.address.grpc:
            advice = "If that port speaks HTTP or TLS, write http:// or grpcs://"
            raise Failure(failure.name, f"{self._url} does not answer in gRPC: {failure.message}. {advice}")
        if isinstance(failure, ProtocolFailure):
            advice = ". If that is Triton's gRPC port, write grpc://" if isinstance(failure, NotHttp1) else ""
            raise Failure(failure.name, failure.summary + advice)

    def _config(self, name: str) -> ModelConfig:
        config = _convert(self._triton.config(name), ModelConfig)
        if not config.input:
            raise Failure(failures.BAD_REPLY, "it lists no inputs")
        return config

    def _is_ready(self, name: str | None) -> bool:
        try:
            return self._triton.is_ready(name)
        except Failure as failure:
            self._raise_if_fatal(failure)
            return True

    def _listed(self) -> list[_Listed]:
        try:
            return _convert(self._triton.index(), list[_Listed])
        except Failure as failure:
            # PyTriton restricts the index, which gRPC reports as UNAVAILABLE. Its metrics name the models.
            if "restricted" not in failure.message:
                self._raise_if_fatal(failure)
        names = re.findall(r'^nv_inference_count\{model="([^"]+)"', _metrics_page(self._target)[1], re.M)
        return [_Listed(name, "READY") for name in names]

    def _explain_missing(self, name: str, failure: Failure) -> str:
        """The reason to wait, if the model may yet come."""
        listed = self._listed()
        own = [entry for entry in listed if entry.name == name]
        if any(entry.state == "LOADING" for entry in own):
            return f"the model {name} is loading"
        if own and all(entry.state != "READY" for entry in own):
            why = own[0].reason or "it has not been loaded"
            raise InputError(f"The model {name} is unavailable on {self._url}: {why}. Load it first.")
        if own or (not listed and not self._is_ready(None)):
            return failure.message
        names = sorted({entry.name for entry in listed})
        near = difflib.get_close_matches(name, names, 1)
        advice = f"Did you mean {near[0]}?" if near else "Give the name under which Triton serves the model."
        served = f" It serves: {', '.join(names[:20])}." if names else ""
        raise InputError(f"{self._url} has no model {name} ({failure.name}: {failure}).{served} {advice}")

    def _choose(self) -> str | None:
        listed = self._listed()
        if any(entry.state == "LOADING" for entry in listed) or not (listed or self._is_ready(None)):
            return None
        names = sorted({entry.name for entry in listed if entry.state == "READY"})
        suited = [name for name in names[:_MOST_MODELS] if self._suits(name)]
        if set(suited) == {"ensemble", "tensorrt_llm_bls"}:
            return "ensemble"  # Two fronts to the same engine.
        if len(suited) == 1:
            return suited[0]
        if suited:
            raise InputError(
                f"{self._url} serves {', '.join(suited)}. Choose one in target.model.", key="target.model"
            )
        if names:
            raise WrongBackendError(
                f"No model on {self._url} has the inputs of {self._target.api}. It serves: "
                f"{', '.join(names[:20])}. Check target.api, or set target.model.",
                key="target.api",
            )
        raise InputError(f"{self._url} does not list its models. Set target.model.", key="target.model")

    def _suits(self, name: str) -> bool:
        try:
            return self._backend.serves(Model(name, self._config(name)))
        except Failure as failure:
            self._raise_if_fatal(failure)
            return False


def _convert(found: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(found, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Failure(failures.BAD_REPLY, f"not what Triton sends: {error}") from None


def _check_fit(backend: Backend, to: Destination, model: Model) -> list[str]:
    """Raise InputError for what cannot work, and return warnings for what may not."""
    if not backend.serves(model):
        right = next((other.api for other in (NEMO, VLLM, TRTLLM) if other.serves(model)), None)
        fix = f"Set target.api to {right}." if right else f"Its inputs are: {', '.join(model.inputs)}."
        raise WrongBackendError(
            f"The model {model.name} does not have the inputs of {backend.api}.",
            fix,
            key="target.api" if right else "",
        )
    if to.target.streams and not model.decoupled:
        raise InputError(
            f"The model {model.name} is not deployed as decoupled, so it cannot stream. "
            "Deploy it with decoupled_mode on, or set target.stream to false."
        )
    try:
        sent = {tensor.name for tensor in inference(backend, model, to, Request("x", 1), Reply()).inputs}
    except Failure as failure:
        raise InputError(failure.message, place="target.params:") from None
    missing = ", ".join(name for name, entry in model.inputs.items() if not (entry.optional or name in sent))
    return [f"The config of {model.name} requires {missing}. Set that in target.params."] if missing else []


def _metrics_page(target: Target) -> tuple[str | None, str]:
    """The URL and text of Triton's metrics, beside its HTTP routes or on their usual port."""
    if target.metrics_url is False:
        return None, ""
    own = endpoint(target).address
    places = [] if own.grpc else [own._replace(path=f"{own.path}/metrics", query="")]
    if target.metrics_url:
        places = [parse_address(target.metrics_url)]
    elif own.port in METRICS_PORTS:
        places.insert(0, Address("http", own.host, METRICS_PORTS[own.port], "/metrics"))
    for place in places:
        try:
            status, body = get(target, place, timeout=1)
        except Failure:
            continue
        if status == 200 and re.search(rb"^(nv_|vllm:)", body, re.M):
            return place.url, body.decode(errors="replace")
    return None, ""
