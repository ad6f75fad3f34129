"""The `target` section: the server, and how to speak to it."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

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
    to_name,
    to_text,
)

Api = Literal["tgi", "triton-hf", "triton-vllm", "triton-trtllm", "openai-chat", "openai-completions"]

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
KEY_SHAPE = re.compile(r"\b(hf_[A-Za-z0-9]{16}|(sk|nvapi)-[\w-]{16}|gsk_\w{16}|eyJ[\w-]{16})")
"""The beginnings of well-known kinds of key."""

_CREDENTIAL = re.compile(r"auth(?!or(?!i[sz]ation))|cookie|key|token(?!s|iz)|secret|passw|credential", re.I)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
# What may stand beside ${NAME} in a credential: a scheme, or the names of cookies.
_AROUND_SECRET = re.compile(r"^[A-Za-z][\w-]{0,19} +|[\w.-]+=(?=\$)|[ ;,:]")


def _is_literal(value: str) -> bool:
    return bool(VARIABLE.sub("", _AROUND_SECRET.sub("", value))) or not VARIABLE.search(value)


def _check_header(name: str, value: str) -> None:
    if name.lower() in _FRAMING_HEADERS:
        raise Problem("is set by the client for each request; remove it")
    if re.search(r"[^\t\x20-\x7e]", value):
        raise Problem("holds a line break or a character that is not ASCII; remove or percent-encode it")
    if "${" in VARIABLE.sub("", value):
        raise Problem("has a ${ that is not a variable; write ${NAME}, with letters, digits and _")
    if KEY_SHAPE.search(value) or (_CREDENTIAL.search(name) and _is_literal(value)):
        raise Problem(
            "looks like a credential, and a config is copied into results. Put the secret in an environment "
            'variable and write "${NAME}" or "Bearer ${NAME}" here'
        )


def _to_headers(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise Problem("must map each header's name to its value, such as {X-Team: search}")
    headers: dict[str, str] = {}
    for name, written in value.items():
        if not _HEADER_NAME.fullmatch(name := to_text(name)) or KEY_SHAPE.search(name):
            raise Problem(
                "has a name that HTTP does not allow; write `Name: value`, with a space after the colon"
            )
        if name.lower() in map(str.lower, headers):
            raise Problem("is given twice, as letter case does not count; remove one", name)
        try:
            headers[name] = to_text(written).strip(" \t")
            _check_header(name, headers[name])
        except Problem as problem:
            raise Problem(str(problem), name) from None
    return headers


def _to_variable(value: Any) -> str:
    name = to_name(value)
    name = match[1] if (match := VARIABLE.fullmatch(name)) else name.removeprefix("$")
    unbroken = max(name.split("_"), key=len)
    random = len(unbroken) >= 16 and not (unbroken.isalpha() and unbroken.isupper())
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or random:
        raise Problem(
            "must be the name of an environment variable, not the key itself. "
            "Run `export MY_KEY=...` and write MY_KEY here"
        )
    return name


def _to_url(value: Any, schemes: tuple[str, ...], bare_port: int | None = None) -> str:
    written = to_name(value)
    url = written if "://" in written else f"http://{written}"
    example = "write it as http://host:8080"
    if re.match(r"[^/]*//[^/@:]*:(?!\d*[/?#])[^@]*[/?#][^@]*@", url):
        raise Problem("holds a password; put it in an environment variable and write user:${NAME}@host")
    try:
        parts = urlsplit(url)
        port = parts.port
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise Problem(f"has a bad host or port; {example}, or an IPv6 address as http://[::1]:8080") from None
    if parts.scheme not in schemes:
        raise Problem(f"must begin with one of {', '.join(f'{scheme}://' for scheme in schemes)}")
    secret = parts.username if parts.password is None else parts.password
    if secret and not VARIABLE.fullmatch(secret):
        raise Problem("holds a password; put it in an environment variable and write user:${NAME}@host")
    for name, _, text in (pair.partition("=") for pair in parts.query.split("&")):
        credential = _CREDENTIAL.search(unquote(name)) or name.lower() in ("sig", "signature", "code")
        if KEY_SHAPE.search(text) or (credential and text and not VARIABLE.fullmatch(text)):
            raise Problem(
                "has a credential in its query; put it in an environment variable and write =${NAME}"
            )
    if "${" in parts.netloc.rpartition("@")[2] + parts.path:
        raise Problem(
            "takes ${NAME} only for a password or in its query; give the address itself, or use --url"
        )
    if not re.fullmatch(r"[\w.:%-]+", parts.hostname or "") or port == 0 or re.search(r"[\s#]", url):
        raise Problem(f"is not a server's address; {example}, with no space and no #")
    if parts.hostname in schemes and parts.path:
        raise Problem(f"has no :// after its scheme; {example}")
    if "://" not in written and port is None and bare_port:
        parts = parts._replace(netloc=f"{parts.netloc.rstrip(':')}:{bare_port}")
    return parts.geturl()


def _to_metrics_url(value: Any) -> Any:
    word = str(value).lower()
    if value is None or word in ("true", "yes", "on"):
        return None
    if "${" in word:
        raise Problem("takes no ${NAME}; on the target's own host, it is sent the target's credentials")
    return False if word in ("false", "no", "off") else _to_url(value, ("http", "https"))


class Target(Section):
    """The server, and how to speak to it."""

    api: Annotated[Api, WORD] = Field(default="tgi", description="The protocol that the server speaks.")
    url: str = Field(
        description="The server, with any path prefix. Triton also takes `grpc://` and `grpcs://`, and a "
        "bare host is its HTTP port, 8000. A password or a key in the query is written `${NAME}`."
    )
    model: Name | None = Field(
        default=None, description="The model's name. Asked of the server where left out."
    )
    api_key_env: Annotated[str, BeforeValidator(_to_variable)] | None = Field(
        default=None,
        description="The name of the environment variable whose value is sent as a bearer token.",
    )
    stream: Switch = Field(
        default=True, description="Ask for tokens as they are made. `triton-hf` never streams."
    )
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
    headers: Annotated[dict[str, str], BeforeValidator(_to_headers)] = Field(
        default={},
        description="Sent with every request. A secret is written `${NAME}`; a literal one is refused.",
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
    metrics_url: Annotated[str | Literal[False] | None, BeforeValidator(_to_metrics_url)] = Field(
        default=None,
        description="The server's Prometheus page. Looked for where left out; `false` turns it off.",
    )

    @property
    def streams(self) -> bool:
        return self.stream and self.api != "triton-hf"

    @field_validator("url", mode="before")
    @classmethod
    def _check_url(cls, value: Any, info: ValidationInfo) -> str:
        triton = info.data.get("api", "").startswith("triton")
        return _to_url(value, ("http", "https", "grpc", "grpcs"), 8000 if triton else None)

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        grpc = self.url.startswith("grpc")
        if grpc and not self.api.startswith("triton"):
            raise Problem(
                f"is gRPC, which `api: {self.api}` does not speak; use http://, "
                "or set target.api to triton-hf, triton-vllm or triton-trtllm",
                "url",
            )
        if self.client == "stock" and not (grpc or self.api == "tgi"):
            raise Problem("can be `stock` only for tgi, and for Triton over grpc://; remove it", "client")
        if self.ttft_probe and self.streams:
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
            "headers": "authorization" in map(str.lower, self.headers),
            "url": "@" in urlsplit(self.url).netloc,
        }
        if len(used := [key for key, given in ways.items() if given]) > 1:
            raise Problem(f"sets the Authorization header, and so does target.{used[1]}; keep one", used[0])
        return self
