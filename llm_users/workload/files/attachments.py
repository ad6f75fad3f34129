"""The images and sounds of a prompt file. The master reads and checks them, so workers need no files."""

import io
import os
import re
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from llm_users.datatypes.messages import Media, MediaKind
from llm_users.datatypes.untyped import UserData, WireObject
from llm_users.limits import MIB
from llm_users.workload.files.data_file import BadRecord, shown

MEDIA_BYTES = 32 * MIB

_LONGEST_PATH = 1024
_IMAGES = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_SOUNDS = {
    rb"(?s)RIFF....WAVE": "audio/wav",
    rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "audio/mpeg",
    rb"fLaC": "audio/flac",
    rb"OggS": "audio/ogg",
    rb"(?s)....ftyp": "audio/mp4",
}


def source_of(part: UserData) -> Any:
    """The address, path or Base64 in a part, as OpenAI, Anthropic, vLLM or Hugging Face write one."""
    keys = ("image_url", "input_audio", "audio_url", "source", "image", "audio", "url", "path", "data")
    found = next((part[key] for key in keys if part.get(key)), None)
    return source_of(found) if isinstance(found, dict) else found


def media_part(kind: MediaKind, source: Any, folder: Path) -> WireObject:
    """A part of a message. An http address is left for the server to fetch."""
    source = source_of(source) if isinstance(source, dict) else source
    if not isinstance(source, str):
        raise BadRecord(f"the {kind} is {shown(source)}; give a path, or a data: address")
    if re.match("https?://", source):
        return {"type": f"{kind}_url", f"{kind}_url": {"url": source}}
    is_inline = source.startswith("data:") or len(source) > _LONGEST_PATH or _is_base64(source, folder)
    path = folder / (unquote(source[7:]) if source.startswith("file://") else source)
    what = f"the inline {kind}" if is_inline else f"the {kind} {path}"
    try:
        data = b64decode(source.rpartition(",")[2]) if is_inline else _read(path)
    except OSError as error:
        raise BadRecord(f"{what} cannot be read ({error.strerror}); a path counts from {folder}") from None
    except ValueError:
        raise BadRecord(f"{what} is neither Base64 nor a path; encode it again") from None
    if len(data) > MEDIA_BYTES:
        raise BadRecord(f"{what} is over {MEDIA_BYTES // MIB} MiB, the limit; make it smaller")
    try:
        mime, seconds = (_image_type(data), None) if kind == "image" else _sound_type(data)
    except Exception:  # A decoder may fail in any way on damaged data.
        formats = "PNG, JPEG, WebP, GIF, BMP or TIFF" if kind == "image" else "WAV, MP3, FLAC, Ogg or M4A"
        raise BadRecord(
            f"{what} is damaged, or is not {formats}; save it again, or remove the record"
        ) from None
    return {"type": "media", "media": Media(kind, mime, b64encode(data), seconds)}


def _is_base64(source: str, folder: Path) -> bool:
    return re.fullmatch(r"[A-Za-z0-9+/]{40,}=*", source) is not None and not os.path.exists(folder / source)  # noqa: PTH110


def _read(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # A pipe would never end.
        raise OSError(0, "it is not a file")
    with path.open("rb") as file:
        return file.read(MEDIA_BYTES + 1)


def _image_type(data: bytes) -> str:
    from PIL import Image

    with Image.open(io.BytesIO(data), formats=_IMAGES) as image:
        if image.format == "PNG":
            image.verify()  # Its checksums show damage sooner than decoding would.
        else:
            image.draft(None, (1, 1))
            image.load()
        return "image/jpeg" if image.format == "MPO" else Image.MIME[image.format or ""]


def _sound_type(data: bytes) -> tuple[str, float]:
    from tinytag import TinyTag

    (mime,) = (mime for start, mime in _SOUNDS.items() if re.match(start, data))
    sound = TinyTag.get(file_obj=io.BytesIO(data), tags=False)
    if not sound.duration:
        raise ValueError
    stated = sound.duration * (sound.bitrate or 0) * 125 if mime == "audio/wav" else 0
    if stated > 2**30:  # Written to a pipe, a WAV states the most bytes that it can.
        return mime, sound.duration * len(data) / stated
    if stated > 1.01 * len(data):  # It was cut short.
        raise ValueError
    return mime, sound.duration
