"""URLs, headers and the names of variables, none of which may hold a secret."""

import re
from typing import Any
from urllib.parse import unquote, urlsplit

from llm_users.config.secret_names import Place, is_secret_name
from llm_users.config.values import Problem, as_switch, to_name, to_text
from llm_users.limits import REPLICAS

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
KEY_SHAPE = re.compile(r"\b(hf_[A-Za-z0-9]{16}|(sk|nvapi)-[\w-]{16}|gsk_\w{16}|eyJ[\w-]{16})")
"""The beginnings of well-known kinds of key."""

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HOLDS_PASSWORD = "holds a password; put it in an environment variable and write user:${NAME}@host"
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
    if KEY_SHAPE.search(value) or (is_secret_name(name, Place.HEADER) and _is_literal(value)):
        raise Problem(
            "looks like a credential, and a config is copied into results. Put the secret in an environment "
            'variable and write "${NAME}" or "Bearer ${NAME}" here'
        )


def to_headers(value: Any) -> dict[str, str]:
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


def has_authorization(headers: dict[str, str]) -> bool:
    return "authorization" in map(str.lower, headers)


def to_variable(value: Any) -> str:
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


def to_url(value: Any, schemes: tuple[str, ...], bare_port: int | None = None) -> str:
    written = to_name(value)
    url = written if "://" in written else f"http://{written}"
    example = "write it as http://host:8080"
    if re.match(r"[^?]*,\s*\w+://", url):
        raise Problem("holds several addresses; write replicas as a list, [http://a:8000, http://b:8000]")
    if re.match(r"[^/]*//[^/@:]*:(?!\d*[/?#])[^@]*[/?#][^@]*@", url):
        raise Problem(_HOLDS_PASSWORD)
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
        raise Problem(_HOLDS_PASSWORD)
    for name, _, text in (pair.partition("=") for pair in parts.query.split("&")):
        credential = is_secret_name(unquote(name), Place.QUERY)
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


def to_metrics_url(value: Any) -> Any:
    if value is None or as_switch(value):
        return None
    if "${" in str(value).partition("?")[0]:
        raise Problem("takes ${NAME} only in its query; on the target's host, it is sent the target's key")
    return False if as_switch(value) is False else to_url(value, ("http", "https"))


def to_gpu_metrics_url(value: Any) -> Any:
    """One URL, or a list."""
    if value is None or value == []:
        return None
    urls = value if isinstance(value, list) else [value]
    if len(urls) > REPLICAS:
        raise Problem(f"may list at most {REPLICAS} exporters")
    if any(as_switch(url) is not None for url in urls):
        raise Problem("must be the URL of an exporter, such as http://node:9400/metrics; or remove it")
    if any(re.match(r"[^?]*(\$\{|@)", str(url)) for url in urls):
        raise Problem("takes no user or password, and ${NAME} only in its query")
    checked = [to_url(url, ("http", "https")) for url in urls]
    if len(set(checked)) < len(checked):
        raise Problem("lists an exporter twice; remove one")
    return checked if isinstance(value, list) else checked[0]


def to_route(value: Any) -> str:
    path = to_name(value)
    if "://" in path or re.search(r"[^!-~]|[?#]", path):
        raise Problem("must be a route alone, such as /invocations; the host and any query go in `url`")
    return path if path.startswith("/") else f"/{path}"


def to_header_name(value: Any) -> Any:
    """A header that we fill in. `false` sends none."""
    if as_switch(value):
        raise Problem("must be a header's name, such as X-Session-ID, or false")
    if as_switch(value) is False:
        return False
    name = to_name(value)
    if not _HEADER_NAME.fullmatch(name) or name.lower() in (*_FRAMING_HEADERS, "host", "authorization"):
        raise Problem("must be the name of a header that is free for an id, such as X-Session-ID")
    return name
