"""YAML to plain data and back, without YAML 1.1's guesses and within the limits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from llm_users.config.explain import dotted
from llm_users.config.values import Bare, Key
from llm_users.errors import InputError
from llm_users.limits import CONFIG_ALIASES, CONFIG_BYTES, CONFIG_DEPTH

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "Null": None, "NULL": None, "true": True, "false": False}
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.I)
_LAYOUT = re.compile(r"^[- \xa0]*+([\w.-]++:[ \xa0]+)?", re.M)
_TOO_DEEP = f"is nested more than {CONFIG_DEPTH} deep, the limit; flatten it"
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")
_PLAIN_TAGS = {None, *(f"tag:yaml.org,2002:{tag}" for tag in ("int", "float", "bool", "null", "map", "seq"))}


class YamlError(InputError):
    """Text that is not YAML, or is past a limit. It never quotes the text, which may hold a secret."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Document:
    data: Any
    lines: dict[Key, int]
    """The line of each key and list item."""


def read_yaml(text: str) -> Document:
    if "\xa0" in text:  # YAML that was copied from a web page is laid out with non-breaking spaces.
        text = _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), text)
    try:
        return _DocumentBuilder(text).document()
    except yaml.MarkedYAMLError as error:
        raise _explain_syntax(error, text.split("\n")) from None
    except (yaml.YAMLError, UnicodeError):
        bad = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, bad.start() if bad else 0) + 1
        raise YamlError(line, "holds a control character, which YAML does not allow; remove it") from None


def _explain_syntax(error: yaml.MarkedYAMLError, lines: list[str]) -> YamlError:
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    numbers = [min(mark.line + 1, len(lines)) for mark in marks] or [1]
    number, line = numbers[0], lines[numbers[0] - 1]
    if re.match(r" *\t", line):
        return YamlError(number, "is indented with a tab, which YAML does not allow; use spaces")
    if line.startswith("```"):
        return YamlError(number, "is a Markdown fence; remove the ``` lines")
    if "nesting depth" in (error.problem or ""):  # The parser looks ahead, and has a limit of its own.
        return YamlError(number, _TOO_DEEP)
    problem = re.sub(r",? but (got|found) .*| ['\"].{2,}['\"]$", "", error.problem or "bad syntax")
    if "${" in line and "flow" in (error.context or ""):
        fix = 'inside { } or [ ], put quotes around "${NAME}"'
    elif "escape" in problem or "hexdecimal" in problem:
        fix = "write text with backslashes, such as a Windows path, in 'single quotes'"
    elif numbers[-1] != number and "block" not in (error.context or ""):
        fix = f"look for a missing colon, quote or bracket from line {numbers[-1]} on"
    else:
        fix = "check the indentation and the space after each colon, and quote text that holds `: `"
    return YamlError(number, f"is not valid YAML ({problem}); {fix}")


def _scalar(text: str) -> Any:
    """What an unquoted scalar means. Where that depends on its key, the schema decides."""
    if text in _WORDS:
        return _WORDS[text]
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    if re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]{1,18})?", text):
        number = float(text) if "." in text else int(text)
        if str(number) == text:
            return number
    return Bare(text)


class _DocumentBuilder:
    """Builds the data from the parser's events, so that a limit is met before memory is spent."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        self._lines: dict[Key, int] = {}
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._aliases = 0
        self._size = 0
        self._deepest = 0

    def document(self) -> Document:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                found = self._node(event, ())
                if data is not None and found is not None:
                    raise YamlError(_line(event), "begins a second YAML document; remove the `---` above it")
                data = data if found is None else found
        return Document(data, self._lines)

    def _node(self, event: Any, key: Key) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, len(key))
        if event.tag not in _PLAIN_TAGS and event.tag not in _TEXT_TAGS:
            raise YamlError(
                _line(event), "has a YAML tag, which is not supported; quote text that begins with !"
            )
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._grow(event, max(1, len(getattr(event, "value", ""))), len(key))
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag in _TEXT_TAGS or (event.style and event.tag is None)
            value = event.value if quoted else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(key)
        else:
            value = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._size - size, self._deepest - len(key))
        self._deepest = max(deepest, self._deepest)
        return value

    def _grow(self, event: Any, size: int, depth: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if depth > CONFIG_DEPTH:
            raise YamlError(_line(event), _TOO_DEEP)
        if self._size > CONFIG_BYTES:
            raise YamlError(_line(event), f"has aliases that expand past {CONFIG_BYTES:,} bytes; use fewer")

    def _alias(self, event: Any, depth: int) -> Any:
        self._aliases += 1
        if self._aliases > CONFIG_ALIASES:
            raise YamlError(_line(event), f"is past the limit of {CONFIG_ALIASES} aliases; use fewer")
        if event.anchor not in self._anchors:
            raise YamlError(
                _line(event), "has an alias with no anchor before it; quote text that begins with *"
            )
        value, size, height = self._anchors[event.anchor]
        self._grow(event, size, depth + height)
        return value

    def _sequence(self, key: Key) -> list[Any]:
        items: list[Any] = []
        end = -2
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            if event.start_mark.index == end + 1 and re.fullmatch(r"0\d\d", getattr(event, "value", "")):
                raise YamlError(
                    _line(event), "has a comma inside a number, which splits it in two; remove it"
                )
            end = event.end_mark.index
            self._lines[*key, len(items)] = _line(event)
            items.append(self._node(event, (*key, len(items))))
        return items

    def _mapping(self, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merges = False
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise YamlError(
                    _line(event), "has a key that is not plain text; quote text that begins with {"
                )
            self._node(event, key)
            here = (*key, event.value)
            if event.value in own:
                raise YamlError(
                    _line(event), f"has a duplicate of {dotted(here)} from line {self._lines[here]}; keep one"
                )
            self._lines[here] = _line(event)
            merges = merges or (event.value == "<<" and not event.style)
            own[event.value] = self._node(next(self._events), here)
        merged = own.pop("<<") if merges else []
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise YamlError(
                    self._lines[*key, "<<"], "merges something that is not a mapping; remove `<<`"
                )
            own = base | own
        return own


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote text that `_scalar` or the schema could take for something else."""
        style = "'" if re.match(r"[-+.\d]|(true|false)$", data, re.I) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def write_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
