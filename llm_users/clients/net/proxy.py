"""The proxy that the environment names for a server."""

import base64
import os
from typing import NamedTuple
from urllib.parse import unquote

from llm_users.clients.net.address import Address, parse_address
from llm_users.errors import InputError


class Proxy(NamedTuple):
    address: Address
    variable: str
    url: str
    authorization: str
    """A whole header line, or nothing."""
    secrets: tuple[str, ...]


def find_proxy(address: Address) -> Proxy | None:
    from requests.utils import get_environ_proxies  # It imports ssl, which Locust must patch first.

    scheme = "https" if address.tls else "http"
    # requests takes neither `*.name` nor spaces between the entries.
    exempt = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).replace("*.", ".").split()
    proxies = get_environ_proxies(f"{scheme}://{address.host_port}", ",".join(exempt))
    key = scheme if scheme in proxies else "all"
    if key not in proxies:
        return None
    url, variable = proxies[key].strip(), f"{key}_proxy"
    variable = variable if variable in os.environ else variable.upper()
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
