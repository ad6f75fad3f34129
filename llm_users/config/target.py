"""The `target` section: the server, and how to speak to it."""

import difflib
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_serializer,
    model_validator,
)

from llm_users.config.http_values import (
    has_authorization,
    to_gpu_metrics_url,
    to_header_name,
    to_headers,
    to_metrics_url,
    to_route,
    to_url,
    to_variable,
)
from llm_users.config.literals import restore
from llm_users.config.values import (
    WORD,
    Name,
    Params,
    Period,
    Problem,
    Seconds,
    Section,
    Share,
    Switch,
    to_word,
)
from llm_users.datatypes.api import Api, api_names, find_api
from llm_users.limits import REPLICAS

AUTO = "auto"
"""As `api`: it is yet to be found from the server, and the checks that depend on it wait for that."""
ANY_API = "any API"
"""As a key of pydantic's context: the config is only read, so its API need not be installed."""

_HeaderName = Annotated[str | Literal[False], BeforeValidator(to_header_name)]
_URLS = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]})


def _known_api(written: str, info: ValidationInfo) -> str:
    for name in (written, to_word(written)):
        if name == AUTO or find_api(name):
            return name
    if ANY_API in (info.context or ()):
        return written
    near = difflib.get_close_matches(to_word(written[:40]), api_names(), 1)
    hint = f"did you mean {near[0]}?" if near else "for an HttpApi of your own, add its file with -f"
    raise Problem(f"must be one of {', '.join(api_names())}, or auto; {hint}")


class Target(Section):
    """The server, and how to speak to it."""

    api: Annotated[Name, AfterValidator(_known_api)] = Field(
        default=AUTO,
        description="What the server speaks, or the name of your own `HttpApi`. "
        "`auto` [asks the server](servers.md#finding-the-api).",
    )
    url: Annotated[str, _URLS] = Field(
        description="The server, with any path prefix, or a list of its replicas. Triton also takes "
        "`grpc://` and `grpcs://`; where `api` names it, a bare host is its HTTP port, 8000."
    )
    path: Annotated[str, BeforeValidator(to_route)] | None = Field(
        default=None, description="The route exactly as written, in place of the API's own."
    )
    model: Name | None = Field(
        default=None, description="The model's name. Asked of the server where left out."
    )
    api_key_env: Annotated[str, BeforeValidator(to_variable)] | None = Field(
        default=None,
        description="The environment variable that holds the key.",
    )
    stream: Switch = Field(default=True, description="Ask for tokens as they are made, where the API can.")
    client: Annotated[Literal["fast", "stock"], WORD] = Field(
        default="fast",
        description="`stock` sends through the vendor's own client (TGI, or Triton over gRPC).",
    )
    timeout: Period = Field(default=600.0, description="The time allowed for a whole request.")
    stall_timeout: Period = Field(
        default=120.0, description="The time allowed between tokens, from the first on."
    )
    ready_timeout: Seconds = Field(
        default=600.0, description="How long to wait for a server that is still waking."
    )
    headers: Annotated[dict[str, str], BeforeValidator(to_headers)] = Field(
        default={},
        description="Sent with every request.",
    )
    params: Params = Field(
        default={},
        description="Fields of the request, sent as they are. `null` removes one that would be sent.",
    )
    ca_file: Name | None = Field(default=None, description="A PEM file of the certificates to trust.")
    verify_tls: Switch = Field(default=True, description="Check the server's certificate.")
    cert_file: Name | None = Field(default=None, description="A client certificate, as a PEM file.")
    key_file: Name | None = Field(default=None, description="Its private key, if that is not in `cert_file`.")
    ignore_eos: Switch = Field(
        default=False, description="Force replies to their full length, where a server can."
    )
    ttft_probe: Share = Field(
        default=0.0,
        description="Without streaming: the share of requests sent for one token, to estimate TTFT.",
    )
    metrics_url: Annotated[str | Literal[False] | None, BeforeValidator(to_metrics_url)] = Field(
        default=None,
        description="The server's Prometheus page. Looked for where left out; `false` turns it off.",
    )
    gpu_metrics_url: Annotated[str | list[str] | None, BeforeValidator(to_gpu_metrics_url)] = Field(
        default=None,
        description=f"The page of DCGM's or AMD's exporter, or a list of up to {REPLICAS}, for "
        "[energy](metrics.md#energy). It is sent no key, header or certificate.",
    )

    preflight: Switch = Field(default=True, description="Ask for the model and limits before the run.")
    session_header: _HeaderName = Field(default=False, description="Carries the conversation's id.")
    request_id_header: _HeaderName = Field(default="X-Request-Id", description="Carries the request's id.")

    _more_urls: tuple[str, ...] = PrivateAttr(())
    _literals: dict[str, str] = PrivateAttr({})
    """Secrets that were written in the config, by the ${NAME} that stands in their place."""
    _scenario_params: tuple[dict[str, Any], ...] = PrivateAttr(())
    """The params of the scenarios that use this target, whose secrets its errors may repeat."""
    _scenario_secrets: tuple[tuple[str, str], ...] = PrivateAttr(())
    """The same for their headers and keys: each key of the config, and a text with ${NAME} in it."""

    @property
    def description(self) -> Api:
        """What the API can do. For `auto` it is TGI's, which a run takes where it may not ask."""
        return find_api("tgi" if self.api == AUTO else self.api) or Api()

    @property
    def streams(self) -> bool:
        return self.stream and self.description.streams

    @property
    def urls(self) -> list[str]:
        """One for each replica. `url` is the first."""
        return [self.url, *self._more_urls]

    @property
    def gpu_metrics_urls(self) -> list[str]:
        return [self.gpu_metrics_url] if isinstance(self.gpu_metrics_url, str) else self.gpu_metrics_url or []

    @property
    def urls_with_secrets(self) -> list[str]:
        return [restore(url, self._literals) for url in self.urls]

    @property
    def replicas(self) -> list[Self]:
        """A target for each URL."""
        copies = [self.model_copy(update={"url": url}) for url in self.urls]
        for copy in copies:
            copy._more_urls = ()
        return copies

    @model_serializer(mode="wrap")
    def _list_urls(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        data: dict[str, Any] = dump(self)
        return data | {"url": self.urls} if self._more_urls and "url" in data else data

    @field_validator("url", mode="before")
    @classmethod
    def _check_url(cls, value: Any, info: ValidationInfo) -> str:
        api = find_api(info.data.get("api", "")) or Api()
        return to_url(value, ("http", "https", "grpc", "grpcs"), api.default_port)

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        grpc, api = self.url.startswith("grpc"), self.description
        is_known = self.api != AUTO
        if is_known and grpc and not api.grpc:
            speakers = ", ".join(name for name in api_names() if (find_api(name) or Api()).grpc)
            raise Problem(
                f"is gRPC, which `api: {self.api}` does not speak; use http://, "
                f"or set target.api to one of {speakers}",
                "url",
                blames="target.api",
            )
        if self.path and (grpc or self.client == "stock"):
            raise Problem("is a route of HTTP, which gRPC and `client: stock` do not take; remove it", "path")
        if self.ttft_probe and not api.has_output:
            raise Problem(f"is for generated text, which {self.api} does not give; remove it", "ttft_probe")
        if is_known and self.client == "stock" and not (api.stock and grpc == api.grpc):
            raise Problem("can be `stock` only for tgi, and for Triton over grpc://; remove it", "client")
        if is_known and self.ttft_probe and self.streams:
            raise Problem(
                "is for replies that are not streamed; here TTFT is measured, so remove it", "ttft_probe"
            )
        if self.ttft_probe == 1:
            raise Problem("leaves no ordinary request; use a share such as 0.1", "ttft_probe")
        return self

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.key_file and not self.cert_file:
            raise Problem("needs target.cert_file; add the certificate that the key belongs to", "key_file")
        if self.ca_file and not self.verify_tls:
            raise Problem("is not used with `verify_tls: false`; remove one of them", "ca_file")
        ways = {
            "api_key_env": self.api_key_env,
            "headers": has_authorization(self.headers),
            "url": "@" in urlsplit(self.url).netloc,
        }
        if len(used := [key for key, given in ways.items() if given]) > 1:
            raise Problem(f"sets the Authorization header, and so does target.{used[1]}; keep one", used[0])
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _check_each_url(cls, data: Any, check: ModelWrapValidatorHandler[Self]) -> Self:
        urls = data.get("url") if isinstance(data, dict) else None
        if not isinstance(urls, list):
            return check(data)
        if not 1 <= len(urls) <= REPLICAS:
            raise Problem(f"must list from 1 to {REPLICAS} replicas", "url")
        checked = tuple(check(data | {"url": url}).url for url in urls)
        for index, url in enumerate(checked):
            if url in checked[:index]:
                raise Problem("is listed twice; remove one", "url", index)
        target = check(data | {"url": urls[0]})
        target._more_urls = checked[1:]
        return target
