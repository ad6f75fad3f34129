"""Text files as people save them: gzip, a byte-order mark, UTF-16, a Windows code page, any line end."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from llm_users.errors import InputError
from llm_users.limits import MIB, PROMPT_BYTES

_BLOCK = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    rb"PAR1\x15|ARROW1\0": "a Parquet or Arrow file; export it as JSONL or CSV",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, but not with gzip; unpack it",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page; download the raw file instead",
}
_CODE_PAGES = [f"cp{page}" for page in (1250, 1251, 1253, 1254, 1255, 1256, 874, 932, 936, 949, 950)]


class TextFile:
    """A file that is decoded piece by piece, as often as it is asked for. Every line end becomes LF."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.code_page: str | None = None
        """The guess, once the file has turned out not to be Unicode."""

    @property
    def kind(self) -> str:
        """What the name says that it is, such as `csv` for `a.CSV.gz`."""
        return self.path.name.lower().removesuffix(".gz").rpartition(".")[2]

    @property
    def warnings(self) -> list[str]:
        if self.code_page is None:
            return []
        return [
            f"{self.path} is not UTF-8, so it was read as Windows code page {self.code_page[2:]}. "
            "If its letters come out wrong, save it as UTF-8."
        ]

    def chunks(self) -> Iterator[str]:
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        try:
            for decoded in self._decode(self._blocks()):
                text = newlines.decode(decoded)
                if (nul := text.find("\0")) >= 0:
                    line += text.count("\n", 0, nul)
                    raise InputError(f"{self.path}, line {line} holds a NUL byte; save it as UTF-8 text")
                line += text.count("\n")
                yield text
            yield newlines.decode("", final=True)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise InputError(
                f"{self.path}, line {line}: the text is damaged, or in another encoding than the lines "
                "before it; save the whole file as UTF-8"
            ) from None

    def lines(self) -> Iterator[str]:
        """The lines, without their ends."""
        unfinished: list[str] = []
        count = size = 0
        for chunk in self.chunks():
            # Files that were joined with `cat` have a byte-order mark at each seam.
            *whole, rest = chunk.replace("\n\ufeff", "\n").split("\n")
            if whole:
                whole[0] = "".join([*unfinished, whole[0]]).lstrip("\ufeff")
                unfinished, size, count = [], 0, count + len(whole)
                yield from whole
            unfinished.append(rest)
            if (size := size + len(rest)) > PROMPT_BYTES:
                raise InputError(
                    f"{self.path}, line {count + 1} is longer than {PROMPT_BYTES // MIB} MiB, the limit; "
                    "put each record on a line of its own"
                )
        if last := "".join(unfinished).rstrip("\x1a"):  # DOS marks the end of a file with Ctrl-Z.
            yield last

    def _blocks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                yield from iter(lambda: stream.read(_BLOCK), b"")
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(
                f"{self.path} is a gzip file that is damaged or cut short; copy it again"
            ) from None
        except FileNotFoundError:
            raise InputError(f"{self.path} does not exist; check the path") from None
        except IsADirectoryError:
            raise InputError(f"{self.path} is a folder; name a file in it") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.path} cannot be read ({cause}); check the path and its rights") from None

    def _decode(self, blocks: Iterator[bytes]) -> Iterator[str]:
        block = next(blocks, b"")
        for start, kind in _NOT_TEXT.items():
            if re.match(start, block):
                raise InputError(f"{self.path} is {kind}")
        encoding = _unicode_encoding(block)
        decoder = codecs.getincrementaldecoder(encoding)()
        undecided = encoding == "utf-8"  # ASCII alone does not tell UTF-8 from a code page.
        first = True
        while True:
            pending = decoder.getstate()[0]
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError:
                if not undecided or _is_mostly_utf8(pending + block):
                    raise
                self.code_page = self.code_page or _guess_code_page(pending + block)
                decoder, undecided = codecs.getincrementaldecoder(self.code_page)(), False
                text = decoder.decode(pending + block, final=not block)
            undecided = undecided and text.isascii()
            yield text.lstrip("\ufeff") if first else text
            if not block:
                return
            block, first = next(blocks, b""), False


def _unicode_encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero bytes of its spaces, digits and line ends.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(start) // 40, 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_mostly_utf8(block: bytes) -> bool:
    """Tell damaged UTF-8 from a code page, a few of whose byte pairs are valid UTF-8 by chance."""
    text = block.decode("utf-8", "replace")
    damaged = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - damaged >= damaged


def _guess_code_page(block: bytes) -> str:
    sample = b"\n".join(line for line in block.splitlines() if not line.isascii())
    # Western text has an accent here and there; other scripts have whole words of high bytes.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    western = in_runs * 4 < len(sample) - len(sample.decode("ascii", "ignore"))
    # In Central European text, these signs of the Western page are letters inside words.
    odd = re.search(rb"[\x81\x8d\x8f\x90\x9d]|[a-z][\xa3\xa5\xb3\xb9\xbe\xbf][a-z]", sample)
    if western and not odd:
        return "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=_CODE_PAGES, preemptive_behaviour=False).best()
    guess = best.encoding if best else "cp1252"
    return "cp1250" if western and b"\x81" not in sample else {"gbk": "cp936"}.get(guess, guess)
