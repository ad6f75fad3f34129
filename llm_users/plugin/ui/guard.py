"""The form takes no secret to a host, and reads no file, that the operator did not name."""

from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from llm_users.config import Config
from llm_users.config.http_values import VARIABLE
from llm_users.config.loading import files_of
from llm_users.config.secrets import credentials
from llm_users.config.target import Target
from llm_users.errors import Fix, InputError


def secrets_of(target: Target) -> set[str]:
    """The names of all that is secret in its requests. One written in the config is a ${NAME} by now."""
    texts = [
        target.model_dump(exclude={"url", "metrics_url", "gpu_metrics_url"}),
        target.url,
        target._scenario_params,
        target._scenario_secrets,
    ]
    found = {*VARIABLE.findall(str(texts)), *filter(None, (target.api_key_env, target.cert_file))}
    if not found and "Authorization" in credentials(target).headers:
        return {"the hub's token"}
    return found


def _deliveries(config: Config) -> Iterator[tuple[str, str, object]]:
    """Each secret with each host that may get it, and how that host is verified."""
    for target in (config.target, *config.targets.values()):
        for replica in target.replicas:
            for url in filter(None, (replica.url, replica.metrics_url or "", *replica.gpu_metrics_urls)):
                host = f"{urlsplit(url).scheme}://{urlsplit(url).netloc}"
                for name in secrets_of(replica).union(VARIABLE.findall(url)):
                    yield name, host, (target.verify_tls, target.ca_file)


def check_typed_host(asked: Config, written: Config) -> None:
    known = [urlsplit(url)[1::2] for url in written.target.urls]  # The host and the query.
    if any("${" in url and urlsplit(url)[1::2] not in known for url in asked.target.urls):
        raise InputError(
            "target.url cannot name a variable or hold a secret here.",
            "Put that URL in the config.",
            key="target.url",
        )
    if not set(_deliveries(asked)) <= set(_deliveries(written)):
        raise InputError(
            "target.url would be sent a key, and this page cannot send one anywhere new.",
            Fix.NAME_HOST,
            key="target.url",
        )


def check_stored(stored: Config, offered: Iterable[Config], command: str) -> None:
    """Results may come from anywhere, so their config may do only what one of the operator's own does."""
    offered, fix = list(offered), f"If you trust its config, start again with: {command}"
    for _, host, _ in set(_deliveries(stored)).difference(*map(_deliveries, offered)):
        raise InputError(f"That run sends a key to {host}, and no config on offer sends the same there.", fix)
    for file in files_of(stored).difference(*map(files_of, offered)):
        raise InputError(f"That run reads {file}, which no config on offer names.", fix)
