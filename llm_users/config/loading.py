"""From a file and command-line settings to a Config, and back."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from llm_users.config.explain import KNOWN_KEYS, Origins, dotted, explain
from llm_users.config.moved_files import digest_comments, locate
from llm_users.config.schema import Config
from llm_users.config.target import ANY_API, AUTO, Target
from llm_users.config.values import Key
from llm_users.config.yaml_text import Document, YamlError, read_yaml, write_yaml
from llm_users.datatypes.untyped import UserData
from llm_users.errors import InputError
from llm_users.limits import CONFIG_BYTES, CONFIG_DEPTH
from llm_users.text.decoding import TextFile

_FREE_FORM = ("params", "headers", "tools", "json_schema")

Detect = Callable[[str, Target], str]
"""Gives the API of a target, from its name under `targets` ("" for `target`) and its settings."""


def load_config(
    path: str | Path | None,
    overrides: UserData | None = None,
    defaults: UserData | None = None,
    *,
    written: UserData | None = None,
    any_api: bool = False,
    detect: Detect | None = None,
) -> Config:
    """Read `path`, with `overrides` laid over it and `defaults` under it. Both have dotted keys.

    An override of None removes its key, but inside `params` it is a null, as it is in the file.
    `written` has dotted keys too, and counts as a part of the file, so its paths are relative to that.
    `any_api` is for a stored config, whose API may be one that only its locustfile knew.
    Such a config is only shown, so the files that it names are not looked for.
    With `detect`, each `api: auto` is replaced, and the config is checked against the APIs that it gives.
    """
    document, text = (Document({}, {}), "") if path is None else _read(Path(path))
    origins = Origins(path, document.lines)
    data = _tidy(document.data)
    for name, value in (written or {}).items():
        _put(data, _split(name), value)
    for name, value in (defaults or {}).items():
        if value is not None and _find(data, _split(name)) is None:
            _put(data, _split(name), value)
            origins.settings.append(_split(name))
    for name, value in (overrides or {}).items():
        _put(data, _split(name), value)
        if value is not None:
            origins.settings.append(_split(name))
    data = _tidy(data)
    data.setdefault("target", {})
    context = [ANY_API] if any_api else []
    try:
        Config.model_validate(data, context=context)
        for key, file in _named_files(data):
            if path and not any_api and _find(document.data, key) == str(file):  # No setting has replaced it.
                _put(data, key, str(locate(file, dotted(key), text, Path(path).absolute().parent)))
        _resolve_paths(data, origins)
        config = Config.model_validate(data, context=context)
        return Config.model_validate(_with_apis(data, config, detect)) if detect else config
    except ValidationError as error:
        raise explain(error, origins) from None


def _with_apis(data: UserData, config: Config, detect: Detect) -> UserData:
    sections = [data["target"], *data.get("targets", {}).values()]
    for section, (name, target) in zip(sections, [("", config.target), *config.targets.items()], strict=True):
        if target.api == AUTO:
            # The URLs that were asked are kept, as Triton's APIs would give a bare host another port.
            section |= {"api": detect(name, target), "url": target.urls_with_secrets}
    return data


def parse_setting(setting: str) -> tuple[str, Any]:
    """Split `load.users=8` into its key and its value, which is YAML."""
    name, equals, text = setting.partition("=")
    if not equals or not re.fullmatch(r"[\w.\[\]-]+", name := name.strip()):
        raise InputError("--set takes KEY=VALUE, such as --set load.users=8")
    if not text.lstrip().startswith(("{", "[", '"', "'")) and re.search(r"[\s:#]|^[^\w~.+-]|^-+$", text):
        return name, text.strip()  # Prose, a URL or a path, in which YAML would find comments and keys.
    try:
        return name, read_yaml(text).data
    except YamlError as error:
        key = dotted(_split(name))
        raise InputError(f"{key} {error}", key=key, in_setting=True) from None


def dump_config(config: Config, *, digests: bool = False) -> str:
    """YAML that loads to an equal Config from any folder.

    `digests` adds a comment for each file that it names, by which a copy of that file is recognised.
    """
    data = _tidy(config.model_dump(mode="json"))
    return write_yaml(data) + digest_comments(path for _, path in _named_files(data) if digests)


def files_of(config: Config) -> set[Path]:
    """The files and folders that a run of it reads."""
    named = {path for _, path in _named_files(config.model_dump(mode="json"))}
    # A tokenizer that is no path from its config's folder may be one from the current folder.
    name = config.tokenizer
    return named | {Path(name)} if name and name != "words" and os.path.exists(name) else named  # noqa: PTH110


def _read(path: Path) -> tuple[Document, str]:
    file = TextFile(path)
    text = file.read(CONFIG_BYTES, "a config. Prompts go in a file of their own, named by workload.file.")
    try:
        document = read_yaml(text)
    except YamlError as error:
        raise InputError(error.cause, place=f"{path}, line {error.line}") from None
    if not str(document.data).isascii():  # A wrong guess at the encoding cannot matter in comments.
        for warning in file.warnings:
            logging.getLogger(__name__).warning(warning)
    if document.data is None:
        return Document({}, {}), text
    if not isinstance(document.data, dict):
        raise InputError(
            "a config is a YAML mapping, such as `target: {url: http://localhost:8080}`.",
            "`llm-users init` writes one.",
            place=f"{path}, line 1:",
        )
    return document, text


def _tidy(data: Any, verbatim: bool = False, depth: int = 0) -> Any:
    """A copy that shares nothing through aliases, and has no key whose value was left empty."""
    if depth > 2 * CONFIG_DEPTH:
        raise InputError(f"a setting is nested more than {CONFIG_DEPTH} deep, the limit; flatten it")
    if isinstance(data, BaseModel):
        data = data.model_dump(mode="json")
    if isinstance(data, Mapping):
        return {
            key: _tidy(value, verbatim or key in _FREE_FORM, depth + 1)
            for key, value in data.items()
            if value is not None or verbatim or key not in KNOWN_KEYS
        }
    if isinstance(data, list | tuple):
        return [_tidy(item, verbatim, depth + 1) for item in data]
    return str(data) if isinstance(data, Path) else data


def _split(name: str) -> Key:
    parts = re.split(r"(?<!_ms\.p\d\d)\.", re.sub(r"\[(\d+)\]", r".\1", name))  # p99.9 is one key.
    # A number is a place in a list, except among a request's own fields, such as logit_bias.
    free = next((index for index, part in enumerate(parts) if part in _FREE_FORM), len(parts))
    return tuple(
        int(part) if index < free and re.fullmatch("[0-9]{1,9}", part) else part
        for index, part in enumerate(parts)
    )


def _find(data: Any, key: Key) -> Any:
    for part in key:
        if isinstance(data, list) and isinstance(part, int) and part < len(data):
            data = data[part]
        else:
            data = data.get(part) if isinstance(data, dict) else None
    return data


def _put(data: Any, key: Key, value: Any) -> None:
    removes = value is None and "params" not in key[:-1]
    if removes and _find(data, key) is None and (key[-1] in KNOWN_KEYS or "headers" in key):
        return
    for depth, part in enumerate(key):
        if isinstance(data, list) and not (isinstance(part, int) and part < len(data)):
            raise InputError(
                f"{dotted(key)}: {dotted(key[:depth])} is a list of {len(data)};",
                "name an entry by its place, counting from 0, or set the whole list",
                key=dotted(key),
                in_setting=True,
            )
        if depth < len(key) - 1:
            if not isinstance(_find(data, (part,)), dict | list):
                data[part] = {}
            data = data[part]
        elif removes and _find(data, (part,)) is not None:
            del data[part]
        else:
            data[part] = _tidy(value, any(part in _FREE_FORM for part in key))


def _path_keys(data: UserData) -> Iterator[Key]:
    for target in [("target",), *(("targets", name) for name in data.get("targets", ()))]:
        yield from ((*target, name) for name in ("ca_file", "cert_file", "key_file"))
    yield "workload", "trace"
    scenarios = range(len(_find(data, ("workload", "scenarios")) or ()))
    for section in [("workload",), *(("workload", "scenarios", index) for index in scenarios)]:
        yield from (
            (*section, *key) for key in (("file",), ("corpus",), ("tools",), ("checks", "json_schema"))
        )


def _named_files(data: UserData) -> Iterator[tuple[Key, Path]]:
    for key in (*_path_keys(data), ("tokenizer",)):
        if isinstance(written := _find(data, key), str) and Path(written).is_absolute():
            yield key, Path(written)


def _resolve_paths(data: UserData, origins: Origins) -> None:
    for key in _path_keys(data):
        if not isinstance(written := _find(data, key), dict | list | None):
            _put(data, key, _absolute(str(written).strip(), origins.folder(key)))
    if "tokenizer" in data:
        data["tokenizer"] = _tokenizer(str(data["tokenizer"]).strip(), origins.folder(("tokenizer",)))


def _tokenizer(name: str, folder: Path) -> str:
    if name.lower() == "words":
        return "words"
    path = _absolute(name, folder)
    spelt_as_path = name.startswith((".", "~", "/")) or name.endswith(".json") or name.count("/") > 1
    return path if spelt_as_path or os.path.exists(path) else name  # noqa: PTH110 (this one never raises)


def _absolute(written: str, folder: Path) -> str:
    path = folder / os.path.expanduser(written)  # noqa: PTH111 (this one never raises)
    if "\\" in written and not os.path.exists(path):  # noqa: PTH110
        path = folder / written.replace("\\", "/")  # Written on Windows.
    return os.path.realpath(path) if ".." in path.parts else str(path)
