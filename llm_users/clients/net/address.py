"""A server's URL, taken apart."""

from typing import NamedTuple
from urllib.parse import quote, urlsplit

from llm_users.config import Target
from llm_users.config.secrets import credentials
from llm_users.errors import InputError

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


def target_address(target: Target) -> Address:
    """The target's URL, with any ${NAME} in its query filled in."""
    address = parse_address(target.url)
    query = f"?{credentials(target).query}".replace(" ", "%20") if address.query else ""
    return address._replace(query=query)
