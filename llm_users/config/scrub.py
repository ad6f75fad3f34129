"""Hides secrets in what a server says, also where it repeats them cut short or escaped."""

import html
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

_HIDDEN = "***"
_RUN = 8
"""This many of a secret's characters in a row are recognisable."""
_BESIDE_MASK = 3
"""This many are recognisable next to a mask, as in `sk-***xyz`."""
_MASK = re.compile(r"\*+|\.{3,}|[…•]+|x{4,}|X{4,}")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([/\"']))")


class Scrubber:
    def __init__(self, secrets: Iterable[str]) -> None:
        bare = {re.sub(r"(?i)^(bearer|basic|token) +", "", secret) for secret in secrets}
        self._secrets = {form for secret in bare for form in (secret, _unescaped(secret)) if form}
        self._runs = {each[at : at + _RUN] for each in self._secrets for at in range(len(each) - _RUN + 1)}

    def __call__(self, text: str) -> str:
        """Text that held a secret comes back unescaped; any other is left as it is."""
        if self._secrets:
            for form in (_unescaped(text), text):
                if spans := sorted(self._spans(form)):
                    return _blank(form, spans)
        return text

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for run in self._runs:
            at = -1
            while (at := text.find(run, at + 1)) >= 0:
                yield at, at + _RUN
        for secret in self._secrets:
            if len(secret) >= _RUN:
                yield from _beside_masks(text, secret)
            else:
                # A placeholder key such as `x` must not be blanked out of every word that holds it.
                whole = re.escape(secret) if len(secret) >= 6 else rf"(?<!\w){re.escape(secret)}(?!\w)"
                yield from (match.span() for match in re.finditer(whole, text))


def _beside_masks(text: str, secret: str) -> Iterator[tuple[int, int]]:
    for mask in _MASK.finditer(text):
        for size in range(_BESIDE_MASK, _RUN):
            if text.endswith(secret[:size], 0, mask.start()):
                yield mask.start() - size, mask.end()
            if text.startswith(secret[-size:], mask.end()):
                yield mask.start(), mask.end() + size


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda match: match[3] or chr(int(match[1] or match[2], 16)), text)
    return unquote(unquote(html.unescape(text))).replace("\\\\", "\\")


def _blank(text: str, spans: list[tuple[int, int]]) -> str:
    parts: list[str] = []
    done = 0
    for start, end in spans:
        if start > done or not parts:
            parts += [text[done:start], _HIDDEN]
        done = max(done, end)
    return "".join(parts) + text[done:]
