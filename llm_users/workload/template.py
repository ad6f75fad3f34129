"""Chat templates, read and rendered as transformers does it, without importing transformers."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from llm_users.datatypes.messages import Message
from llm_users.errors import InputError
from llm_users.text.safe import one_line

if TYPE_CHECKING:
    import jinja2

Messages = Sequence[Message]


class ChatTemplate(msgspec.Struct, frozen=True):
    source: str
    tokens: dict[str, str]
    """`bos_token` and its kind, which templates name."""

    def render(self, messages: Messages) -> str:
        """The conversation as the model expects it, ending where the model's reply begins."""
        try:
            return _compile(self.source).render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self.tokens
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(
                f"the tokenizer's chat template failed: {one_line(str(error))}. Change the messages "
                "(some models take no `system`), or set `workload.chat_template: false`."
            ) from error


def read_template(folder: Path) -> ChatTemplate | None:
    """The template among a tokenizer's files, in any of the places where transformers has kept it."""
    settings = _settings(folder / "tokenizer_config.json")
    own_file = folder / "chat_template.jinja"
    if own_file.is_file():
        source: Any = own_file.read_text(encoding="utf-8-sig")
    else:
        source = settings.get("chat_template")
        source = source or _settings(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not source:
        return None
    # Where the settings list their added tokens, transformers does not read the older file.
    older = {} if "added_tokens_decoder" in settings else _settings(folder / "special_tokens_map.json")
    tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in (settings | older).items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    return msgspec.convert({"source": source, "tokens": tokens}, ChatTemplate)


def _settings(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


@lru_cache(maxsize=4)
def _compile(source: str) -> "jinja2.Template":
    from jinja2 import ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the replies for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    # A template comes with the model, so it is untrusted code.
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
