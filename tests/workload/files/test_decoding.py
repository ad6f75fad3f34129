import gzip

import pytest

from llm_users.errors import InputError
from llm_users.text import decoding
from llm_users.text.decoding import TextFile

LINES = ["Où est “mon” café ?", "", "Größe: 5 €", "end"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_lines(save, encoding, end):
    content = end.join(LINES).encode(encoding)
    assert list(TextFile(save(content)).lines()) == LINES
    assert list(TextFile(save(gzip.compress(content))).lines()) == LINES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_characters_and_line_ends_may_span_blocks(save, monkeypatch, encoding):
    for size in range(4, 12):
        monkeypatch.setattr(decoding, "_CHUNK", size)
        assert "".join(TextFile(save("\r\n".join(LINES).encode(encoding))).chunks()) == "\n".join(LINES)


WESTERN = ["Não há ação sem reação.", "Hyvää päivää", "Það er gott veður í dag, ég á þrjú börn og bý úti."]
TOO_LITTLE_TO_TELL = [
    *("très", "€5", "“25°C”", "ÄÖÜ ß", "déjà vu", "è così"),
    "Well… “save £500” — or €40? • Add ½ cup at 180°C in a café™. © 2024, 12 ÷ 7",
]


@pytest.mark.parametrize("text", [*WESTERN, *TOO_LITTLE_TO_TELL])
@pytest.mark.parametrize("before", [0, 20_000])
def test_western_text_is_told_from_utf8_wherever_it_first_shows(save, text, before):
    file = TextFile(save(b"plain\n" * before + text.encode()))
    assert (list(file.lines())[-1], file.warnings) == (text, [])
    file = TextFile(save(b"plain\n" * before + text.encode("cp1252")))
    read = list(file.lines())[-1]
    assert "is not UTF-8, so it was read as" in file.warnings[0]
    if text in WESTERN and not before:
        assert read == text
        assert "code page 1252" in file.warnings[0]


@pytest.mark.parametrize(
    "start", ["ID3 tags", "GIF89a", "\x1b$B", "# coding: cp1252\n", '<meta charset="gbk">']
)
@pytest.mark.parametrize("rest", ["", "é", "x" * 70_000 + "é"], ids=len)
def test_utf8_is_never_taken_for_what_it_starts_like(save, start, rest):
    file = TextFile(save((start + rest).encode()))
    assert ("".join(file.chunks()), file.warnings) == (start + rest, [])


@pytest.mark.parametrize("before", [199_998, 199_999, 200_000, 500_000])
def test_utf8_may_first_show_at_the_end_of_the_sample_or_beyond(save, before):
    assert "".join(TextFile(save(b"a" * before + "你".encode())).chunks()) == "a" * before + "你"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Объясни, пожалуйста, как работает нейронная сеть, и приведи пример."),
        ("cp1254", "Bir sinir ağının nasıl çalıştığını açıkla."),  # noqa: RUF001
        ("cp1253", "Εξήγησε πώς λειτουργεί ένα νευρωνικό δίκτυο και δώσε ένα παράδειγμα."),
        (
            "cp1250",
            "Wyjaśnij, proszę, jak działa sieć neuronowa. Pokaż różne przykłady, które są ważne. Śmiało!",
        ),
        ("cp874", "ช่วยอธิบายว่าโครงข่ายประสาทเทียมทำงานอย่างไร และยกตัวอย่างให้ดูหน่อย"),
        ("cp932", "ニューラルネットワークの仕組みを説明して、例を挙げてください。"),
        ("gb18030", "请解释一下神经网络是如何工作的。我们需要一个简单的例子来说明这个问题。"),
        ("big5hkscs", "請問香港有咩好食嘅嘢。我哋想去旺角、請你介紹一下當地的餐廳和交通。"),
        ("cp949", "신경망이 어떻게 작동하는지 설명하고 예를 들어 주세요."),
    ],
)
def test_other_code_pages_are_found_and_announced(save, encoding, text):
    file = TextFile(save(b"plain\n" + text.encode(encoding)))
    assert list(file.lines())[-1] == text
    assert encoding.removeprefix("cp") in file.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_sample_never_ends_inside_a_character(save, monkeypatch, encoding):
    for size in range(8, 40, 4):
        monkeypatch.setattr(decoding, "_SAMPLE_BYTES", size)
        assert list(TextFile(save(("你好😀a" * 9).encode(encoding))).lines()) == ["你好😀a" * 9]


def test_joined_files(save):
    assert list(TextFile(save("\ufeffa\n\ufeffb\n\x1a")).lines()) == ["a", "b", ""]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (("é\n" * 70_000).encode() + "é\n".encode("cp1252"), "save it as UTF-8"),
        (b"plain\n" * 50_000 + "é\n".encode("cp1252"), "save it as UTF-8"),
        (b"one\ntwo\0\n", "line 2 holds a NUL"),
        (gzip.compress(b"a\n" * 99, mtime=0)[:-9], "cut short"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
    ],
)
def test_what_is_not_text_is_named(save, content, words):
    with pytest.raises(InputError, match=words):
        list(TextFile(save(content)).lines())


def test_an_endless_line_is_refused(save, monkeypatch):
    monkeypatch.setattr(decoding, "PROMPT_BYTES", 1 << 20)
    with pytest.raises(InputError, match="line 2 is longer than 1 MiB"):
        list(TextFile(save(gzip.compress(b"a\n" + b"x" * (3 << 20)))).lines())
