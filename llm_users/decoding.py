"""Text files as people save them: gzip, a byte-order mark, UTF-16, a Windows code page, any line end."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from llm_users.errors import InputError
from llm_users.limits import MIB

_BLOCK = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextFile:
    """A file that is decoded piece by piece, as often as it is asked for."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def chunks(self) -> Iterator[str]:
        yield self.path.read_text()
