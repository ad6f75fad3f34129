"""`HttpApi`: a gateway of the user's own."""

import json

import pytest

import llm_users
from llm_users.datatypes import api as registry
from llm_users.datatypes.api import api_names, find_api
from llm_users.datatypes.request import Request
from llm_users.errors import InputError
from tests.support.clients import body_for, parse, play, send
from tests.support.docs import blocks
from tests.support.mock import Mock, event, response, stream
from tests.support.runs import ROOT

END = event({"done": True})


@pytest.fixture(autouse=True)
def gateway(monkeypatch):
    api_names()
    monkeypatch.setattr(registry, "_defined", {name: dict(each) for name, each in registry._defined.items()})

    class Gateway(llm_users.HttpApi):
        name, path = "gateway", "/ask"

        def body(self, request):
            return {"q": request.prompt, "n": request.max_tokens}

        def on_event(self, data, reply):
            event = json.loads(data)
            reply.end() if event.get("done") else reply.token(event["piece"])

    return Gateway


def piece(text):
    return event({"piece": text})


def variant(gateway, **attributes):
    type("Variant", (gateway,), {"name": "variant", **attributes})
    return "variant"


def test_a_gateway_that_streams():
    with Mock(stream(0.05, piece("a"), 0.02, piece(" b"), b"event: ping\ndata: {}\n\n", END)) as mock:
        record = send(f"{mock.url}/team", "gateway", params={"tenant": "a"})
    assert (mock.posts[0].path, mock.posts[0].json) == (
        "/team/ask",
        {"q": "one two three", "n": 5, "tenant": "a"},
    )
    assert (record.status, record.text, record.output_tokens, len(record.gaps_ms)) == ("ok", "a b", 2, 1)
    assert record.ttft_ms >= 50


def test_the_manuals_gateway_runs_on_workers_under_its_own_name(runs):
    (example,) = blocks("python", [ROOT / "docs/servers.md"])
    with Mock(stream(0.02, piece("a"), 0.02, piece(" b"), END)) as mock:
        config = runs.config(mock.url, "gateway", load={"users": 2, "requests": 4})
        flags = "-f", runs.write("gateway.py", example.text), "--processes", "2", "--allow-untrusted"
        summary = runs.run(config, *flags).wait(0).summary
    assert (summary["target"]["api"], summary["requests"]["ok"], len(mock.posts)) == ("gateway", 4, 4)
    assert summary["metrics"]["ttft_ms"]["p50"] >= 20


def test_a_gateway_that_answers_in_one_piece():
    record = parse(response(200, {"piece": "a b"}), "gateway")
    assert (record.status, record.text, record.ttft_ms, record.no_tpot) == ("ok", "a b", None, "not_streamed")


def test_a_conversation_reaches_a_gateway_that_reads_only_the_prompt():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert body_for("gateway", Request(messages=messages))["q"] == "Be brief.\n\nHi"


def test_reasoning_usage_named_events_and_state_for_each_reply(gateway):
    def on_event(self, data, reply):
        self.seen = getattr(self, "seen", 0) + 1
        if reply.event == "end":
            reply.end("stop")
            reply.usage(input_tokens=7, output_tokens=self.seen - 1)
        else:
            (reply.reasoning if reply.event == "think" else reply.token)(data.decode())

    api = variant(gateway, on_event=on_event)
    for _ in range(2):
        record = parse(
            stream(b"event: think\ndata: hm\n\n", 0.02, b"data: a\n\n", b"event: end\ndata: .\n\n"), api
        )
        assert (record.reasoning, record.first_answer_ms, record.tpot_ms) == ("hm", 20, 20)
        assert (record.input_tokens, record.output_tokens, record.finish_reason) == (7, 2, "stop")


def test_a_stream_is_whole_only_if_the_api_says_so(gateway):
    record = parse(stream(piece("a")), "gateway")
    assert (record.error, "reply.end()" in record.message) == ("stream_cut", True)
    assert parse(stream(END), "gateway").error == "empty_reply"
    assert parse(stream(piece("a")), variant(gateway, on_end=lambda self, reply: reply.end())).status == "ok"


@pytest.mark.parametrize(
    ("attributes", "error", "words"),
    [
        ({}, "bad_reply", "Variant.on_event raised KeyError: 'piece' (line"),
        ({"on_event": lambda self, data, reply: reply.token(data)}, "bad_reply", "must be a str, not bytes"),
        ({"on_event": lambda self, data, reply: reply.fail("No GPU")}, "server_error", "No GPU"),
        ({"body": lambda self, request: request.query}, "tester_bug", "Variant.body raised AttributeError"),
        ({"body": lambda self, request: None}, "tester_bug", "Add `return`"),
    ],
)
def test_code_that_raises_fails_that_request_and_says_where(gateway, attributes, error, words):
    record = play(stream(b"event: odd\n" + event({"other": 1}), END), variant(gateway, **attributes))
    assert record.error == error
    assert words in record.message


async def later(self, request):
    return {}


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"on_event": llm_users.HttpApi.on_event}, r"def on_event\(self, data, reply\)"),
        ({"on_event": lambda self, data: None}, r"def on_event\(self, data, reply\)"),
        ({"body": later}, r"plain method `def body"),
        ({"path": "http://host/ask"}, "target.url"),
        ({"path": None}, "text for its name and its path"),
        ({"__init__": lambda self, key: None}, "__init__"),
        ({"name": "tgi"}, "both have the name 'tgi'"),
    ],
)
def test_a_class_that_is_written_wrongly(gateway, attributes, words):
    variant(gateway, **attributes)
    with pytest.raises(InputError, match=words):
        find_api(attributes.get("name", "variant"))


def test_an_installed_package_and_a_broken_one(tmp_path, monkeypatch):
    code = "import llm_users\nclass A(llm_users.HttpApi):\n name = 'acme'\n body = on_event = lambda *_: 1\n"
    (tmp_path / "acme_api.py").write_text(code)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[llm_users.apis]\nacme = acme_api:A\nbroken = no_such_module:B\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_entry_points", registry._entry_points.__wrapped__)
    assert {"acme", "broken"} <= set(api_names())
    assert (find_api("unknown"), find_api("acme").name) == (None, "acme")
    with pytest.raises(InputError, match=r"broken = no_such_module:B.*ModuleNotFoundError"):
        find_api("broken")
