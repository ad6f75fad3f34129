"""Requests from a user's own code, and their texts."""

import json

import numpy as np
import pytest

from llm_users.datatypes.messages import Media
from llm_users.datatypes.record import Record
from llm_users.datatypes.request import Request
from llm_users.plugin.own_request import checked
from llm_users.plugin.worker.texts import text_line


def test_numpys_values_become_plain_ones():
    odd = Request(np.str_("a"), np.float32(4), scenario=np.int8(5), params={"stop": np.array([1, 2])})
    odd.texts, odd.headers, odd.input_tokens = np.array(["x"]), {"X-Tenant": 7}, np.uint16(3)
    plain = Request(
        "a", 4, scenario="5", params={"stop": [1, 2]}, texts=["x"], headers={"X-Tenant": "7"}, input_tokens=3
    )
    assert repr(checked(odd)) == repr(plain)


@pytest.mark.parametrize(
    ("fields", "clue"),
    [
        ({"max_tokens": 3.5}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": float("nan")}, "max_tokens"),
        ({"input_tokens": 2**64}, "input_tokens"),
        ({"prompt": b"a"}, "prompt"),
        ({"messages": ["a"]}, "messages"),
        ({"texts": "a"}, "texts"),
        ({"params": {"seed": object()}}, "params"),
        ({"headers": {"X-A": "b\r\nX-C: d"}}, "X-A"),
        ({"headers": {"X A": "b"}}, "X A"),
        ({"abandon_after": -1}, "abandon_after"),
    ],
)
def test_a_value_that_cannot_be_sent_is_named(fields, clue):
    with pytest.raises((TypeError, ValueError), match=clue):
        checked(Request(**fields))


def test_saved_texts_hold_no_secret_and_no_media():
    parts = [
        {"type": "text", "text": "My key is s3cr3t"},
        {"type": "media", "media": Media("image", "image/png", b"QUJDRA==")},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJDRA=="}},
        {"type": "input_audio", "input_audio": {"data": "QUJDRA==", "format": "wav"}},
    ]
    request = Request(
        messages=[{"role": "user", "content": parts}], headers={"X-Key": "own"}, params={"key": "own"}
    )
    record = Record(status="ok", start=0, id="r1", text="It is s3cr3t \ud800", reasoning="Hm")
    line = text_line(request, record, lambda text: text.replace("s3cr3t", "***"))

    assert not [word for word in (b"s3cr3t", b"QUJDRA", b"own") if word in line]
    saved = json.loads(line)
    assert (saved["id"], saved["reply"]) == ("r1", {"text": "It is *** ?", "reasoning": "Hm"})
    assert saved["request"]["messages"][0]["content"][0]["text"] == "My key is ***"
