"""Finds the tokenizer that a config means: a file, a folder, a hub name, or none."""

import codecs
import os
import re
import threading
from functools import lru_cache
from pathlib import Path

from llm_users.errors import InputError
from llm_users.text.safe import one_line
from llm_users.workload import hub
from llm_users.workload.template import read_template
from llm_users.workload.tokenizer import WORDS, Tokenizer

_OWNERLESS = re.compile(r"(distil)?(gpt2|bert|roberta)|t5-|xlm-")
"""The hub's old names that have no owner. Other bare names, such as `ensemble`, are a server's own."""

_loading = threading.Lock()


def load_tokenizer(name: str | None, model: str | None) -> Tokenizer:
    """The tokenizer that was named, else the model's, else `words`. Loaded once a process."""
    with _loading:
        return _named(name) if name else _inferred(model)


@lru_cache(maxsize=4)
def _named(name: str) -> Tokenizer:
    if name == WORDS:
        return Tokenizer()
    try:
        return _load(name)
    except InputError as error:
        raise InputError(
            f"cannot load tokenizer {name}: {error}. Or set `tokenizer` to another hub name, a folder or a "
            "tokenizer.json; `tokenizer: words` needs no files and estimates the lengths."
        ) from error


@lru_cache(maxsize=4)
def _inferred(model: str | None) -> Tokenizer:
    problem = "No model or tokenizer is named"
    if model:
        name = model.removesuffix("@main")  # As `transformers serve` names it.
        try:
            if "/" in name or _OWNERLESS.match(name) or _local(name) or hub.cached(name):
                return _load(name)
            raise InputError("it is not a hub name")
        except InputError as error:
            problem = f"No tokenizer for model {one_line(model)}: {error}"
    tokenizer = Tokenizer()
    tokenizer.warnings.append(
        f"{problem}. Prompt lengths are estimates, at one token a word. For exact lengths set `tokenizer` "
        "to a hub name, a folder or a tokenizer.json."
    )
    return tokenizer


def _local(name: str) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib's raise on names that servers may give)
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def _load(name: str) -> Tokenizer:
    """Raises InputError with the reason alone."""
    notes: list[str] = []
    warnings: list[str] = []
    try:
        if (path := _local(name)) is None:
            if not hub.is_hub_name(name):
                raise InputError("there is no such file or folder, and it is not a hub name")
            path = hub.fetch(name, notes, warnings)
        folder = path if path.is_dir() else path.parent
        tokenizer = Tokenizer(name, _definition(path), read_template(folder))
    except InputError:
        raise
    except Exception as error:  # tokenizers raises a bare Exception, and transformers all kinds.
        raise InputError(f"its files cannot be read ({one_line(str(error), 200)})") from error
    tokenizer.notes += notes
    tokenizer.warnings += warnings
    return tokenizer


def _definition(path: Path) -> bytes:
    """The content of a tokenizer.json: the one that is there, or one made from older files."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if file.is_file():
        with file.open("rb") as stream:
            # A model's weights may be named by mistake, and are too large to read to find that out.
            start = stream.read(4096).removeprefix(codecs.BOM_UTF8)
            if not start.lstrip().startswith(b"{"):
                raise InputError(f"{file.name} is not a tokenizer.json")
            return start + stream.read()
    if not hub.has_vocabulary(path):
        raise InputError("the folder holds no tokenizer.json and no other vocabulary file")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would say that torch is missing.
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(str(path), local_files_only=True, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError(f"{type(loaded).__name__} cannot be converted to a tokenizer.json")
    return str(loaded.backend_tokenizer.to_str()).encode()
