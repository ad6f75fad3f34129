"""Gets a tokenizer's files from the Hugging Face hub, or from its cache without touching the network."""

import os
import re
import threading
from pathlib import Path
from typing import Any

from llm_users.config.secrets import HubToken, hub_token
from llm_users.errors import InputError
from llm_users.text import one_line

REACH_SECONDS = 5.0
"""How long the hub has to give a first answer."""

_NAME = re.compile(r"(?!.*(\.\.|--))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MAIN = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_BESIDE = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json")
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.txt", "vocab.json")


def is_hub_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and not name.endswith((".json", ".gguf"))


def fetch(name: str, notes: list[str], warnings: list[str]) -> Path:
    """The folder that holds the repository's tokenizer. Raises InputError with the reason alone."""
    folder = cached(name)
    if folder and _is_complete(folder):
        return folder
    try:
        offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
        if offline.lower() in ("1", "true", "yes", "on"):
            raise InputError("it is not in the hub's cache, and offline mode (HF_HUB_OFFLINE) is on")
        token = hub_token()
        if token:
            warnings += token.warnings
        folder = _download(name, token, _has_main(name, token))
    except InputError:
        if folder is None:
            raise
    else:
        notes.append(
            f"Downloaded tokenizer {name}" + (f" with the token from {token.source}." if token else ".")
        )
    return folder


def cached(name: str) -> Path | None:
    """The snapshot in the cache, if it has a vocabulary. Importing huggingface_hub would take longer."""
    repository = _cache() / f"models--{name.replace('/', '--')}"
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return folder if has_vocabulary(folder) else None


def has_vocabulary(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (_MAIN, *_VOCABULARIES))


def _is_complete(folder: Path) -> bool:
    """Some tools fetch only the vocabulary, which leaves out the chat template."""
    known_absent = folder.parent.parent / ".no_exist" / folder.name
    return (folder / _SETTINGS).is_file() or (known_absent / _SETTINGS).exists()


def _cache() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _shown_endpoint() -> str:
    return re.sub(r"//[^/]*@", "//", _endpoint())


def _has_main(name: str, token: HubToken | None) -> bool:
    """Whether the repository has a tokenizer.json. Raises InputError if it cannot be read at all."""
    response = _ask(name, _MAIN, token)
    if response.ok:
        return True
    # A mirror answers 404 alike for a missing file and a missing repository.
    if response.status_code == 404 and any(_ask(name, file, token).ok for file in (_SETTINGS, "config.json")):
        return False
    raise InputError(_refusal(name, token, response))


def _ask(name: str, file: str, token: HubToken | None) -> Any:
    """huggingface_hub retries for long, and no socket timeout covers a name look-up, so we ask first."""
    import requests

    outcome: list[Any] = []

    def ask() -> None:
        url = f"{_endpoint()}/{name}/resolve/main/{file}"
        headers = {"Authorization": f"Bearer {token.value}"} if token else {}
        try:
            outcome.append(requests.head(url, headers=headers, timeout=REACH_SECONDS, allow_redirects=True))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(REACH_SECONDS)
    if not outcome or isinstance(outcome[0], Exception):
        cause = type(outcome[0]).__name__ if outcome else f"no answer in {REACH_SECONDS:g} s"
        raise InputError(f"the hub at {_shown_endpoint()} cannot be reached ({cause})")
    return outcome[0]


def _refusal(name: str, token: HubToken | None, response: Any) -> str:
    status, page = response.status_code, f"{_shown_endpoint()}/{name}"
    if response.headers.get("X-Error-Code") == "GatedRepo":
        if token:
            return f"it is gated, and the token from {token.source} has no access; ask for access at {page}"
        return f"it is gated; ask for access at {page} and put your token in HF_TOKEN"
    if response.headers.get("X-Error-Code") == "EntryNotFound":
        return f"{page} holds no tokenizer files"
    if status not in (401, 403, 404):
        return f"the hub answered HTTP {status}"
    need = f"the token from {token.source} gives no access" if token else "needs a token in HF_TOKEN"
    return f"{page} does not exist, or is private or gated and {need} (HTTP {status})"


def _download(name: str, token: HubToken | None, has_main: bool) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import hf_hub_download

    # The settings come last: a cache that has them is taken to be complete.
    wanted = (_MAIN,) if has_main else (*_VOCABULARIES, "merges.txt", "added_tokens.json", "config.json")
    for file in (*wanted, *_BESIDE, _SETTINGS):
        try:
            hf_hub_download(
                name, file, cache_dir=_cache(), endpoint=_endpoint(), token=token.value if token else False
            )
        except Exception as error:  # Which HTTP library's errors these are depends on the version.
            response = getattr(error, "response", None)
            if response is None:
                response = getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", None)
            if status in (403, 404) and file != _MAIN:
                continue
            if status:
                raise InputError(_refusal(name, token, response)) from error
            cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            raise InputError(f"the download of {file} failed ({one_line(str(cause))})") from error
    if folder := cached(name):
        return folder
    raise InputError(f"{_shown_endpoint()}/{name} holds no tokenizer files")
