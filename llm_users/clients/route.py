"""The way to a server: its address, the proxy if there is one, and the TLS settings."""

import base64
import ipaddress
import os
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from llm_users.config import Target
from llm_users.errors import InputError

if TYPE_CHECKING:
    import ssl

_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 8001}
_URL_SAFE = "/%:@!$&'()*+,;=~?"


class Address(NamedTuple):
    """A URL without its user and password. `path` has no last slash; `query` has its `?`."""

    scheme: str
    host: str
    port: int
    path: str = ""
    query: str = ""

    @property
    def tls(self) -> bool:
        return self.scheme in ("https", "grpcs")

    @property
    def grpc(self) -> bool:
        return self.scheme in ("grpc", "grpcs")

    @property
    def host_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        usual = not self.grpc and self.port == _PORTS[self.scheme]
        return self.host_port.rpartition(":")[0] if usual else self.host_port

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def url(self) -> str:
        """For messages. The query is left out, as it may hold a key."""
        return self.origin + self.path


def parse_address(url: str) -> Address:
    scheme, _, rest = (url if "://" in url else f"http://{url}").strip().partition("://")
    authority, slash, tail = rest.partition("/")
    shown = f"{scheme}://{authority.rpartition('@')[2]}{slash}{tail}"
    try:
        parts = urlsplit(shown)
        host = (parts.hostname or "").encode("idna").decode()
        if parts.scheme not in _PORTS or not host or not host.isprintable() or " " in host:
            raise ValueError("it needs a host, after http://, https://, grpc:// or grpcs://")
        port = parts.port or _PORTS[parts.scheme]
    except ValueError as error:
        raise InputError(f"Cannot use the URL {shown.partition('?')[0]}: {error}.") from None
    query = f"?{quote(parts.query, _URL_SAFE)}" if parts.query else ""
    return Address(parts.scheme, host, port, quote(parts.path, _URL_SAFE).rstrip("/"), query)


class Proxy(NamedTuple):
    address: Address
    variable: str
    url: str
    authorization: str
    """A whole header line, or nothing."""
    secrets: tuple[str, ...]


def find_proxy(address: Address) -> Proxy | None:
    """The proxy that the usual variables name for `address`. Lower case wins, as in curl."""
    names = ["https_proxy" if address.tls else "http_proxy", "all_proxy"]
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    variable = next((name for name in spellings if os.environ.get(name)), None)
    if variable is None or _exempt(address, os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")):
        return None
    url = os.environ[variable].strip()
    if "://" in url and not url.lower().startswith("http://"):
        raise InputError(
            f"{variable} names a proxy that is not http://, the only kind that is supported. "
            f"Change it, or add {address.host} to NO_PROXY."
        )
    login, _, place = url.split("://", 1)[-1].rpartition("@")
    if not login:
        return Proxy(parse_address(place), variable, url, "", ())
    user, _, password = map(unquote, login.partition(":"))
    basic = base64.b64encode(f"{user}:{password}".encode()).decode()
    secrets = (basic, password) if password else (basic,)
    return Proxy(parse_address(place), variable, url, f"Proxy-Authorization: Basic {basic}\r\n", secrets)


def _exempt(address: Address, no_proxy: str) -> bool:
    for entry in no_proxy.lower().replace(",", " ").split():
        bare_ipv6 = entry.count(":") > 1 and not entry.startswith("[")
        name = entry if bare_ipv6 else entry.lstrip("*.").removesuffix(f":{address.port}").strip("[]")
        if entry == "*" or address.host == name or address.host.endswith(f".{name}"):
            return True
        try:
            if ipaddress.ip_address(address.host) in ipaddress.ip_network(name, strict=False):
                return True
        except ValueError:
            continue
    return False


class Route:
    """How to reach `address` with the target's settings. Raises InputError for a bad file or proxy."""

    def __init__(self, target: Target, address: Address) -> None:
        self.address = address
        self.proxy = find_proxy(address)
        self.tunnel = self.proxy is not None and (address.tls or address.grpc)
        self.context: ssl.SSLContext | None = None
        if address.tls:
            protocol = "h2" if address.grpc else "http/1.1"
            self.context = _context(
                target.ca_file, target.verify_tls, target.cert_file, target.key_file, protocol
            )


@lru_cache(maxsize=8)
def _context(
    ca_file: str | None, verify: bool, cert_file: str | None, key_file: str | None, protocol: str
) -> "ssl.SSLContext":
    import ssl  # Not before it is needed: Locust must be able to patch it first.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols([protocol])
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise InputError(
                f"Cannot read target.ca_file {ca_file}: {error.strerror}. It must hold PEM certificates."
            ) from None
    else:
        context.load_default_certs()
        if not context.cert_store_stats()["x509_ca"]:
            import certifi

            context.load_verify_locations(certifi.where())
    if cert_file:
        try:
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise InputError(
                f"Cannot use target.cert_file {cert_file}: {error.strerror}. It needs a PEM certificate, "
                "and its unencrypted key there or in target.key_file."
            ) from None
    return context
