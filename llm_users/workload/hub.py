"""Gets a tokenizer's files from the Hugging Face hub, or from its cache without touching the network."""

import os
import re
import threading
from pathlib import Path
from typing import Any

from llm_users.config.secrets import ApiKey, hub_token
from llm_users.errors import InputError
from llm_users.text.safe import one_line

REACH_SECONDS = 5.0
"""How long the hub has to give a first answer."""

_NAME = re.compile(r"(?!.*(\.\.|--))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MAIN = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_BESIDE = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json")
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.txt", "vocab.json")


def is_hub_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None and not name.endswith((".json", ".gguf"))


def has_vocabulary(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (_MAIN, *_VOCABULARIES))


def cached(name: str) -> Path | None:
    """The repository's folder in the hub's cache, if it has a vocabulary."""
    paths = (_look_up(name, file) for file in (_MAIN, *_VOCABULARIES))
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def _look_up(name: str, file: str) -> object:
    """A cached file's path, a marker if the hub is known to lack it, or None if it was never fetched."""
    if not is_hub_name(name):
        return None
    try:
        return _library().try_to_load_from_cache(name, file)
    except (OSError, ValueError):  # The cache cannot be read, or the library refuses the name.
        return None


def fetch(name: str, notes: list[str], warnings: list[str]) -> Path:
    """The folder that holds the repository's tokenizer. Raises InputError with the reason alone."""
    folder = cached(name)
    # Some tools fetch only the vocabulary, which leaves out the chat template.
    if folder and _look_up(name, _SETTINGS) is not None:
        return folder
    token = hub_token()
    warnings += token.warnings if token else []
    try:
        folder = _download(name, token)
    except InputError:
        if folder is None:
            raise
    else:
        source = f" with the token from {token.source}" if token else ""
        notes.append(f"Downloaded tokenizer {name}{source}.")
    return folder


def _library() -> Any:
    """Imported late: it is slow, and it imports ssl, which Locust must patch first."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import huggingface_hub.constants

    return huggingface_hub


def _download(name: str, token: ApiKey | None) -> Path:
    constants = _library().constants
    if constants.HF_HUB_OFFLINE:
        raise InputError("it is not in the hub's cache, and offline mode (HF_HUB_OFFLINE) is on")
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
    page = re.sub(r"//[^/]*@", "//", f"{endpoint}/{name}")

    def attempt(call: Any, *args: Any, **options: Any) -> Any:
        """None for a success, the response for a refusal, and the cause as text for any other failure."""
        try:
            call(*args, token=token.value if token else False, **options)
        except Exception as error:  # Which HTTP library's errors these are depends on the version.
            for each in (error, error.__cause__):
                if (response := getattr(each, "response", None)) is not None:
                    return response
            return getattr(error, "strerror", None) or type(error).__name__
        return None

    # The library retries for long, and no socket timeout covers a name look-up, so we ask once first.
    answers, url = [f"no answer in {REACH_SECONDS:g} s"], hf_hub_url(name, _MAIN, endpoint=endpoint)
    first = threading.Thread(target=lambda: answers.append(attempt(get_hf_file_metadata, url)), daemon=True)
    first.start()
    first.join(REACH_SECONDS)
    refusal: Any = answers[-1]
    if isinstance(refusal, str):
        raise InputError(f"the hub at {page.removesuffix(f'/{name}')} cannot be reached ({refusal})")
    if refusal is not None and refusal.status_code != 404:
        raise InputError(_explain(refusal, page, token))
    # The settings come last: a cache that has them is taken to be complete.
    older = (*_VOCABULARIES, "merges.txt", "added_tokens.json", "config.json")
    for file in (*((_MAIN,) if refusal is None else older), *_BESIDE, _SETTINGS):
        failure = attempt(hf_hub_download, name, file, endpoint=endpoint)
        if isinstance(failure, str):
            raise InputError(f"the download of {file} failed ({one_line(failure)})")
        if failure is not None and (file == _MAIN or failure.status_code not in (403, 404)):
            raise InputError(_explain(failure, page, token))
    if folder := cached(name):
        return folder
    raise InputError(f"{page} does not exist, or holds no tokenizer files")


def _explain(response: Any, page: str, token: ApiKey | None) -> str:
    status = response.status_code
    if response.headers.get("X-Error-Code") == "GatedRepo":
        if token:
            return f"it is gated, and the token from {token.source} has no access; ask for access at {page}"
        return f"it is gated; ask for access at {page} and put your token in HF_TOKEN"
    if status not in (401, 403, 404):
        return f"the hub answered HTTP {status}"
    need = f"the token from {token.source} gives no access" if token else "needs a token in HF_TOKEN"
    return f"{page} does not exist, or is private or gated and {need} (HTTP {status})"
