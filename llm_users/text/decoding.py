"""Text files as people save them: gzipped or not, in Unicode or a Windows code page, with any line ends."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm_users.errors import InputError
from llm_users.limits import GZIP_LINES, GZIP_LINES_A_BYTE, MIB, PROMPT_BYTES

_CHUNK = 1 << 16
_SAMPLE_BYTES = 200_000
"""How much of a file its encoding is guessed from, with the rest of that line."""
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs"),
    *("iso8859-2", "koi8-r", "cp866", "euc-jp"),
)
"""The candidates: Unicode, the code pages of Windows, and a few others that are still in use."""
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    rb"PAR1\x15|ARROW1\0": "a Parquet or Arrow file; export it as JSONL or CSV",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, but not with gzip; unpack it",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page; download the raw file instead",
}


class _Gzip(gzip.GzipFile):
    """Refuses a file that unpacks to far more lines than its size can account for, as each takes time."""

    fileobj: Any
    _lines = 0

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        self._lines += max(data.count(b"\n"), data.count(b"\r"))
        if self._lines > GZIP_LINES + GZIP_LINES_A_BYTE * self.fileobj.tell():
            raise InputError(
                f"{self.name} unpacks to over {GZIP_LINES:,} lines that are nearly all empty or the same, "
                "which is the limit; remove them"
            )
        return data


class TextFile:
    """A file that is decoded piece by piece, as often as it is asked for. Every line end becomes LF."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._encoding: str | None = None

    @property
    def kind(self) -> str:
        """What the name says that it is, such as `csv` for `a.CSV.gz`."""
        return self.path.name.lower().removesuffix(".gz").rpartition(".")[2]

    @property
    def warnings(self) -> list[str]:
        if self._encoding is None or self._encoding.startswith("utf"):
            return []
        guess = self._encoding.replace("cp", "Windows code page ")
        return [
            f"{self.path} is not UTF-8, so it was read as {guess}. "
            "If its letters come out wrong, save it as UTF-8."
        ]

    @property
    def named_json(self) -> bool:
        return self.kind in ("json", "jsonl", "ndjson")

    def error(self, line: int, cause: object) -> InputError:
        return InputError(str(cause), place=f"{self.path}, line {line}:")

    def read(self, limit: int, advice: str) -> str:
        """The whole text, of at most `limit` characters. `advice` ends the message for a longer one."""
        text = ""
        for chunk in self.chunks():
            text += chunk
            if len(text) > limit:
                raise InputError(f"{self.path} is larger than {limit:,} bytes, the limit for {advice}")
        return text

    def chunks(self) -> Iterator[str]:
        with self._open() as stream:
            line, chunk = 1, stream.read(_CHUNK).lstrip("\ufeff")
            while chunk:
                if (nul := chunk.find("\0")) >= 0:
                    line += chunk.count("\n", 0, nul)
                    raise InputError(
                        "holds a NUL byte; save it as UTF-8 text", place=f"{self.path}, line {line}"
                    )
                yield chunk
                line, chunk = line + chunk.count("\n"), stream.read(_CHUNK)

    def lines(self) -> Iterator[str]:
        """The lines, without their ends."""
        with self._open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(PROMPT_BYTES + 1), ""), 1):
                if "\0" in line:
                    raise InputError(
                        "holds a NUL byte; save it as UTF-8 text", place=f"{self.path}, line {number}"
                    )
                if len(line) > PROMPT_BYTES:
                    raise InputError(
                        f"is longer than {PROMPT_BYTES // MIB} MiB, the limit; "
                        "put each record on a line of its own",
                        place=f"{self.path}, line {number}",
                    )
                # Files joined with `cat` have a byte-order mark at each seam, and DOS ends one with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\n\x1a")

    @contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        try:
            with self.path.open("rb") as file:
                stream = _Gzip(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                if not file.seekable():  # A pipe, such as a config on stdin.
                    stream = io.BufferedReader(io.BytesIO(stream.read(PROMPT_BYTES + 1)))
                self._encoding = self._encoding or self._guess_encoding(stream)
                stream.seek(0)
                with io.TextIOWrapper(stream, self._encoding) as text:
                    yield text
        except UnicodeError:
            raise InputError(f"{self.path} is damaged, or in an unusual encoding; save it as UTF-8") from None
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{self.path} is a damaged gzip file, or cut short; copy it again") from None
        except FileNotFoundError:
            raise InputError(f"{self.path} does not exist; check the path") from None
        except IsADirectoryError:
            raise InputError(f"{self.path} is a folder; name a file in it") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.path} cannot be read ({cause}); check the path and its rights") from None

    def _guess_encoding(self, stream: io.BufferedIOBase) -> str:
        sample = stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)
        for start, kind in _NOT_TEXT.items():
            if re.match(start, sample):
                raise InputError(f"{self.path} is {kind}")
        if sample.isascii() and b"\0" not in sample:
            return "utf-8"
        import chardet  # It takes 35 MB and 0.1 s, which a run with only ASCII files is spared.

        guess = chardet.detect(
            sample, max_bytes=len(sample), include_encodings=_ENCODINGS, compat_names=False
        )
        return guess["encoding"] or "utf-8"
