"""Images and sounds that are new in every request, even once decoded, and cost little more than a copy."""

import io
import math
import re
import wave
from base64 import b64encode
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from llm_users.datatypes.messages import Media
from llm_users.workload.random_text import PauseHook, noise

_TILE = 16
"""The side of the squares in which JPEG codes a picture."""
_TILES_A_SIDE = 64
_FEWEST_TILES = 8
"""Fewer would give too few different images."""
_TILES_AT_ONCE = 2048

_RATE = 16_000
_PIECE = 4000
"""Samples that are copied from one place in the pool."""
_PIECES_AT_ONCE = 16
_NEW_SAMPLES = 16


class Images:
    """An image is a JPEG of tiles drawn from a pool.

    Encoding a photo's worth of pixels takes milliseconds. But the data between JPEG's restart markers stands
    by itself, so the pool is encoded once, with a marker after each tile, and tiles are then only joined.
    """

    def __init__(self, salt: int, pause: PauseHook) -> None:
        self._salt = salt
        self._pause = pause
        side = _TILES_A_SIDE * _TILE
        # Smooth enough to take the bytes of a photo.
        coarse = Image.frombytes("RGB", (side // 4, side // 4), noise(salt, "tiles", 3 * (side // 4) ** 2))
        pool = _encode(coarse.resize((side, side)), "JPEG", subsampling="4:2:0", restart_marker_blocks=1)
        scan = pool.index(b"\xff\xda")
        data = scan + 2 + int.from_bytes(pool[scan + 2 : scan + 4])
        size = pool.index(b"\xff\xc0") + 5
        self._around_size = pool[:size], pool[size + 4 : data]
        self._tiles = re.split(rb"\xff[\xd0-\xd7]", pool[data:-2])
        # Markers count from 0 to 7, over and over.
        marked = [[tile + bytes((0xFF, 0xD0 + marker)) for tile in self._tiles] for marker in range(8)]
        self._marked = np.array(marked, dtype=object)

    def make(self, key: str, width: int, height: int) -> Media:
        tiles = math.ceil(width / _TILE) * math.ceil(height / _TILE)
        if tiles < _FEWEST_TILES:
            pixels = Image.frombytes("RGB", (width, height), noise(self._salt, key, 3 * width * height))
            return Media("image", "image/png", b64encode(_encode(pixels, "PNG")))
        return Media("image", "image/jpeg", _base64(self._jpeg(key, width, height, tiles), self._pause))

    def _jpeg(self, key: str, width: int, height: int, tiles: int) -> Iterator[bytes]:
        start = (height.to_bytes(2) + width.to_bytes(2)).join(self._around_size)
        for first in range(0, tiles, _TILES_AT_ONCE):
            size = min(_TILES_AT_ONCE, tiles - first)
            picks = np.frombuffer(noise(self._salt, f"{key} {first}", 2 * size), "<u2") % len(self._tiles)
            parts = self._marked[np.arange(size) % 8, picks].tolist()
            if first + size == tiles:
                parts[-1] = self._tiles[picks[-1]] + b"\xff\xd9"
            yield b"".join([start, *parts])
            start = b""


class Sounds:
    """A sound is a mono WAV of 16 bits at 16 kHz: pieces from random places in a pool of tones over noise."""

    def __init__(self, salt: int, pause: PauseHook) -> None:
        self._salt = salt
        self._pause = pause
        hiss = np.frombuffer(noise(salt, "sound", (1 << 16) + _PIECE), "i1")
        pitch = np.repeat(300.0 + hiss[:70], 1000)[: len(hiss)]
        self._pool = (
            (6000 * np.sin(np.cumsum(pitch) * 2 * np.pi / _RATE) + hiss * 4.0).astype("<i2").tobytes()
        )

    def make(self, key: str, seconds: float) -> Media:
        samples = round(seconds * _RATE)
        return Media("audio", "audio/wav", _base64(self._wav(key, samples), self._pause), samples / _RATE)

    def _wav(self, key: str, samples: int) -> Iterator[bytes]:
        with wave.open(header := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, _RATE, samples, "NONE", ""))
            writer.writeframesraw(noise(self._salt, key, 2 * _NEW_SAMPLES))  # Even the shortest is new.
            parts = [header.getvalue()]  # Taken now, as closing corrects it to the samples that were written.
        starts = range(_NEW_SAMPLES, samples, _PIECE)
        places = np.frombuffer(noise(self._salt, f"{key} places", 2 * len(starts)), "<u2").tolist()
        for start, place in zip(starts, places, strict=True):
            if len(parts) == _PIECES_AT_ONCE:
                yield b"".join(parts)
                parts = []
            parts.append(self._pool[2 * place : 2 * (place + min(_PIECE, samples - start))])
        yield b"".join(parts)


def _encode(image: Image.Image, kind: str, **options: int | str) -> bytes:
    image.save(saved := io.BytesIO(), kind, **options)
    return saved.getvalue()


def _base64(pieces: Iterable[bytes], pause: PauseHook) -> bytes:
    """Pauses after each piece."""
    encoded, rest = [], b""
    for piece in pieces:
        data = rest + piece
        whole = len(data) - len(data) % 3
        encoded.append(b64encode(memoryview(data)[:whole]))
        rest = data[whole:]
        pause()
    return b"".join([*encoded, b64encode(rest)])
