"""Hides a target's secrets in text that will be shown or stored."""

from collections.abc import Callable

from llm_users.clients.net.address import target_address
from llm_users.clients.net.proxy import find_proxy
from llm_users.config import Target
from llm_users.config.secrets import credentials

OPTION_SCRUBS: list[Callable[[str], str]] = []
"""These hide the secrets among a locustfile's options, which a task may send to any target."""


def scrubber(target: Target) -> Callable[[str], str]:
    """Takes the target's secrets, the proxy's and the options' out of a text."""
    scrubs = [credentials(replica).scrub for replica in target.replicas]
    proxies = filter(None, (find_proxy(target_address(replica)) for replica in target.replicas))
    secrets = {secret for proxy in proxies for secret in proxy.secrets}

    def scrub_all(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        for scrub in (*scrubs, *OPTION_SCRUBS):
            text = scrub(text)
        return text

    return scrub_all
