"""JSON for the APIs: request bodies that hold media without copying it, and replies as servers write them."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from llm_users.clients import failures
from llm_users.clients.failures import Failure, reported, unexpected
from llm_users.datatypes.messages import Media
from llm_users.datatypes.untyped import WireObject

T = TypeVar("T")


def overlay(fields: WireObject, *layers: WireObject) -> WireObject:
    """Later layers win, and None removes a field."""
    merged = dict(fields)
    for layer in layers:
        merged.update(layer)
    return {name: value for name, value in merged.items() if value is not None}


def _as_list_or_number(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # As numpy's values have.
        raise TypeError(f"a {type(value).__name__} has no form in JSON")
    return value.tolist()


_encode = msgspec.json.Encoder(enc_hook=_as_list_or_number).encode


def encode_json(body: Any) -> bytes:
    try:
        return _encode(body)
    except UnicodeEncodeError:
        return _encode(_escaped(body))
    except TypeError as error:
        raise Failure(failures.INVALID_REQUEST, f"The request cannot be sent: {error}") from None


def _escaped(value: Any) -> Any:
    """Half a surrogate pair has no UTF-8, but JSON can escape it."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return msgspec.Raw(json.dumps(value)) if isinstance(value, str) else value


class Attachments:
    """The media of one body. Each has a placeholder in the JSON: its number between two NUL bytes."""

    __slots__ = ("_media",)

    def __init__(self) -> None:
        self._media: list[bytes] = []

    def base64(self, media: Media, before: str = "") -> msgspec.Raw:
        """A value for the body: the string of `before` and the media's Base64."""
        self._media.append(media.base64)
        return msgspec.Raw(b'%s\0%d\0"' % (_encode(before)[:-1], len(self._media) - 1))

    def data_url(self, media: Media) -> msgspec.Raw:
        return self.base64(media, f"data:{media.mime};base64,")

    def encode(self, body: Any) -> bytes | list[bytes]:
        encoded = encode_json(body)
        if not self._media:
            return encoded
        pieces = encoded.split(b"\0")
        pieces[1::2] = [self._media[int(number)] for number in pieces[1::2]]
        return pieces


def decoder(kind: type[T]) -> Callable[[bytes], T]:
    """Raises Failure. It takes what msgspec refuses and servers do send: NaN, broken UTF-8, half a pair."""
    strictly = msgspec.json.Decoder(kind, strict=False).decode

    def decode(data: bytes) -> T:
        try:
            return strictly(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            try:
                return msgspec.convert(json.loads(data.decode("utf-8-sig", "replace")), kind, strict=False)
            except (ValueError, RecursionError, msgspec.ValidationError):
                raise unexpected(data) from None

    return decode


decode_object = decoder(WireObject)


def is_blank_or_done(data: bytes) -> bool:
    """Whether an event holds nothing, or the `[DONE]` that ends OpenAI's streams."""
    return data[:1] != b"{" and data.strip() in (b"", b"[DONE]")


def stated_error(data: bytes) -> Failure | None:
    """The error that an unexpected JSON reply reports, if any. Servers put errors under many keys."""
    fields = decode_object(data)
    if error := fields.get("error") or fields.get("errors"):
        return reported(error, fields.get("error_type"))
    is_flat = "message" in fields and ("code" in fields or "status" in fields)
    is_error = is_flat or "error" in (fields.get("object"), fields.get("type")) or "detail" in fields
    return reported(fields) if is_error else None


def error_or_unexpected(data: bytes) -> Failure:
    return stated_error(data) or unexpected(data)


class NoStream:
    """The part of a parser for a reply that is always one document."""

    def event(self, data: bytes, name: bytes) -> None:
        raise error_or_unexpected(data)

    def end(self) -> None:
        raise Failure(failures.EMPTY_REPLY, "The reply was an empty stream")
