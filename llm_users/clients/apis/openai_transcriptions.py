"""OpenAI's transcriptions: a sound goes in as a form's file, and its text comes out."""

import base64
import secrets
from typing import Any

import msgspec

from llm_users.clients import failures
from llm_users.clients.api import Destination
from llm_users.clients.apis._openai import OpenAiLike, Usage
from llm_users.clients.failures import Failure
from llm_users.clients.json_codec import NoStream, decoder, encode_json, error_or_unexpected, overlay
from llm_users.clients.media_parts import audio_format
from llm_users.clients.reply import Reply
from llm_users.clients.wire.http1 import Headers, HttpCall
from llm_users.datatypes.messages import media_parts
from llm_users.datatypes.request import Request

_BOUNDARY = secrets.token_hex(16)
_HEADERS = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
_PLAIN_FORMATS = ("text", "srt", "vtt")


class Transcriptions(OpenAiLike):
    name, route, takes = "openai-transcriptions", "/audio/transcriptions", "audio"
    streams = ignore_eos = False
    media = frozenset({"audio"})

    def call(self, to: Destination, request: Request, reply: Reply) -> HttpCall:
        fields = overlay({"model": request.model or to.model}, to.params_of(request), {"stream": None})
        sound, extension, mime = _sound(request)
        form = b"".join(_field(name, value) for name, value in fields.items())
        form += _head(f'name="file"; filename="audio.{extension}"\r\nContent-Type: {mime}')
        parser = Parser(reply, is_plain=fields.get("response_format") in _PLAIN_FORMATS)
        body = [form, sound, f"\r\n--{_BOUNDARY}--\r\n".encode()]
        return HttpCall(to.path, body, parser, fields.get("model"), _HEADERS)


def _sound(request: Request) -> tuple[bytes, str, str]:
    """Its bytes, its format and its media type."""
    try:
        (part,) = media_parts(request.messages or ())
        if media := part.get("media"):
            return base64.b64decode(media.base64), audio_format(media.mime), media.mime
        extension = part["input_audio"]["format"]
        return base64.b64decode(part["input_audio"]["data"]), extension, f"audio/{extension}"
    except (LookupError, TypeError, ValueError):
        raise Failure(
            failures.INVALID_REQUEST, "A transcription takes exactly one sound, in Base64"
        ) from None


def _head(disposition: str) -> bytes:
    return f"--{_BOUNDARY}\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode()


def _field(name: str, value: Any) -> bytes:
    if isinstance(value, list):
        return b"".join(_field(f"{name.removesuffix('[]')}[]", each) for each in value)
    text = value.encode(errors="replace") if isinstance(value, str) else encode_json(value)
    return _head(f"name={encode_json(name).decode()}") + text + b"\r\n"


class _Transcript(msgspec.Struct, gc=False):
    text: str | None = None
    duration: float | None = None
    usage: Usage | None = None


_decode = decoder(_Transcript)


class Parser(NoStream):
    """An empty text is a success, as a sound need hold no speech."""

    def __init__(self, reply: Reply, is_plain: bool = False) -> None:
        self._reply, self._is_plain = reply, is_plain

    def document(self, body: bytes, headers: Headers) -> None:
        reply = self._reply
        is_text = self._is_plain and not body.startswith(b"{")
        found = _Transcript(body.decode(errors="replace")) if is_text else _decode(body)
        if found.text is None:
            raise error_or_unexpected(body)
        usage = found.usage or Usage()
        usage.count(reply)
        reply.text, reply.audio_seconds, reply.streamed = found.text, found.duration or usage.seconds, False
        reply.end()
