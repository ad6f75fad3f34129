import csv
import gzip
import io
import json
import os
from dataclasses import replace
from itertools import count, takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

import pytest

from llm_users.cli import main
from llm_users.config import load_config
from llm_users.workload import Source, Tokenizer, load_tokenizer
from llm_users.workload.lengths import average
from tests.support import tokenizers
from tests.support.logs import MARKER, Call, chats, flat_span, lines, otlp, payload, spend_log, usage_line
from tests.support.mock import Mock, response
from tests.support.runs import ROOT
from tests.support.workloads import play

CHATS = chats()


class Imported(NamedTuple):
    folder: Path
    said: str

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "trace.jsonl").read_text().splitlines()]

    def column(self, name):
        return [row.get(name) for row in self.rows]

    def config(self, **settings):
        usual = {"target.url": "http://localhost:8080", "workload.salt": 1}
        return load_config(self.folder / "config.yaml", usual | settings)


@pytest.fixture
def imported(tmp_path, capsys):
    """Imports sources, each given as a file's text, bytes or records, or as a path or URL."""
    numbers = count()

    def saved(source):
        if isinstance(source, Path) or (isinstance(source, str) and source.startswith("http")):
            return str(source)
        content = source if isinstance(source, str | bytes) else lines(source)
        path = tmp_path / f"{MARKER}-{next(numbers)}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def run(*sources, status=0):
        out = tmp_path / f"out-{next(numbers)}" / "import"
        ended = main(["import", *map(saved, sources), "--out", str(out)])
        said = "".join(capsys.readouterr())
        assert ended == status, said
        if status:
            assert said.startswith("error: ") and said.count("\n") == 1
            assert not out.parent.exists()
        else:
            assert {path.name for path in out.iterdir()} <= {"config.yaml", "trace.jsonl"}
            assert not any(MARKER in path.read_text() for path in out.iterdir())
        return Imported(out, said)

    return run


def table(records):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def hits(sequences):
    """How many items each sequence shares with the start of an earlier one."""
    return [
        max((len(list(takewhile(bool, map(eq, own, other)))) for other in sequences[:place]), default=0)
        for place, own in enumerate(sequences)
    ]


def cached_in(result):
    size = result.config().workload.block_size
    return [size * blocks for blocks in hits([ids or [] for ids in result.column("hash_ids")])]


FORMS = {
    "payloads": lambda calls: map(payload, calls),
    "spend logs": lambda calls: json.dumps({"data": list(map(spend_log, calls))}),
    "spend logs as CSV": lambda calls: table(list(map(spend_log, calls))),
    "usage": lambda calls: map(usage_line, calls),
    "OTLP": lambda calls: json.dumps(otlp(*reversed(calls)), indent=1),
    "OTLP lines": lambda calls: map(otlp, calls),
    "flat spans": lambda calls: json.dumps({"spans": list(map(flat_span, calls))}),
    "flat lines": lambda calls: map(flat_span, calls),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "known", [{"cached": None, "session": ""}, {"messages": None}], ids=["text", "counts"]
)
def test_every_form_keeps_times_lengths_conversations_and_prefixes(imported, form, known):
    result = imported(FORMS[form]([replace(call, **known) for call in CHATS]))
    assert result.column("timestamp") == [call.start * 1000 for call in CHATS]
    assert result.column("total_input_length") == [call.tokens for call in CHATS]
    assert result.column("output_length") == [call.output for call in CHATS]
    assert result.column("session_id") == [int(call.session[-1]) + 1 for call in CHATS]
    assert cached_in(result) == pytest.approx([call.cached for call in CHATS], abs=24)
    assert result.config().target.model == "m1"


def test_a_real_log_is_summed_up(imported):
    said = imported(ROOT / "configs" / "litellm-log.jsonl").said
    assert "Found 6 calls in 1.32 s" in said
    assert "Rate: 3.80 requests/s; the peak is 4 in one second." in said
    assert "Input tokens: mean 646, median 646, max 778." in said
    assert "Turns: mean 3, max 3, in 2 conversations." in said
    assert "Cacheable: 70.2% of the input tokens; the server had cached 69.8%." in said


def test_the_replay_shares_the_text_that_production_shared_and_warns_of_nothing(imported):
    config = imported(map(payload, CHATS)).config(
        **{"target.api": "openai-completions", "target.model": None}
    )
    prompts = [request.prompt.split() for request in play(config, 100)]
    assert sorted(map(len, prompts)) == sorted(call.tokens for call in CHATS)
    assert sum(hits(prompts)) == pytest.approx(sum(call.cached for call in CHATS), rel=0.03)
    source = Source(config, Tokenizer())
    assert (len(list(source)), source.warnings) == (6, [])


def test_the_chat_template_is_counted_once_in_lengths_and_in_prefixes(imported, tmp_path):
    template = "one two three four five six seven eight " * 2 + tokenizers.CHATML
    tokenizer = load_tokenizer(tokenizers.save(tmp_path / "tokenizer", template=template), None)
    backend = tokenizers.trained("byte_bpe")
    calls = [Call(0, 900, cached=0), Call(2, 900, cached=480), Call(4, 100), Call(6, 3)]
    config = imported(map(payload, calls)).config(**{"target.api": "openai-chat"})
    requests = play(config, 4, tokenizer)
    seen = [backend.encode(tokenizer.chat(request.as_messages())).ids for request in requests]
    assert list(map(len, seen[:3])) == [900, 900, 100]
    assert hits(seen)[1] == pytest.approx(480, abs=16)
    assert requests[3].input_tokens == 1


def test_each_row_names_its_model_unless_the_config_names_one(imported):
    calls = [Call(0, model="a", session="s"), Call(2, model="b", session="s"), Call(3, model="b")]
    result = imported(map(payload, calls))
    assert [request.model for request in play(result.config(), 2)] == ["a", "b", "b"]
    one = result.config(**{"target.model": "c"})
    assert [request.model for request in play(one, 2)] == [None] * 3
    assert "Every request goes to c." in Source(one, Tokenizer()).warnings[0]


def test_models_share_no_prefix(imported):
    result = imported(
        payload(replace(CHATS[0], start=at, model=model, number=at)) for at, model in enumerate("aba")
    )
    assert cached_in(result) == [0, 0, pytest.approx(CHATS[0].tokens, abs=16)]


def test_tenants_are_numbered_and_the_smallest_are_grouped(imported):
    teams = ["rare", *(str(team) for team in range(20) for _ in range(2))]
    scenarios = imported(payload(Call(at, team=team)) for at, team in enumerate(teams)).column("scenario")
    assert scenarios == ["other-tenants", *(f"tenant-{team + 1}" for team in range(20) for _ in range(2))]


def test_other_text_of_the_same_shape_gives_the_same_files(imported):
    """So no number in them can confirm a guess of the text or of an id."""
    log = lines(map(payload, CHATS))
    results = imported(log), imported(log.replace(MARKER, MARKER[::-1]))
    assert results[0].rows == results[1].rows
    assert len({(each.folder / "config.yaml").read_text() for each in results}) == 1


TWINS = [Call(0.25), Call(0.25), Call(0.5), Call(5)]
"""Equal calls, two of them at the same instant."""
NO_ID = ("gen_ai.response.id",)


def server_span(call, **more):
    usage = {"gen_ai.usage.prompt_tokens": call.tokens, "gen_ai.usage.completion_tokens": call.output}
    return flat_span(call.inside(0.02), "llm_request", ("gen_ai", "user"), usage, **more)


LAYERS = {
    "one log": [map(payload, TWINS)],
    "a file twice": [list(map(payload, TWINS))] * 2,
    "a file without ids twice": [list(map(usage_line, TWINS))] * 2,
    "files that overlap": [map(usage_line, TWINS[:3]), map(usage_line, TWINS[2:])],
    "a batch sent again": [[otlp(*TWINS)] * 2],
    "payloads and spend logs": [map(payload, TWINS), map(spend_log, TWINS)],
    "by the reply's id, with a clock 9 s off": [
        map(otlp, TWINS),
        [payload(replace(call, start=call.start + 9)) for call in TWINS],
    ],
    "by lengths and times": [map(usage_line, TWINS), [payload(call.inside(0.01)) for call in TWINS]],
    "three in one trace": [
        [flat_span(call, without=NO_ID, trace_id="t") for call in TWINS],
        [flat_span(call.inside(0.01), "litellm_request", NO_ID, trace_id="t") for call in TWINS],
        [server_span(call, trace_id="t") for call in TWINS],
    ],
    "a server with traces of its own": [
        map(flat_span, TWINS),
        [server_span(call, trace_id=call.id("own")) for call in TWINS],
    ],
    "a child that looks like its parent": [
        [flat_span(call, without=NO_ID) for call in TWINS],
        [flat_span(call, without=NO_ID, span_id="c", parent_span_id=call.id("chat")) for call in TWINS],
    ],
    "an application that logs no usage": [
        [flat_span(call, without=("gen_ai.usage",)) for call in TWINS],
        map(server_span, TWINS),
    ],
}


@pytest.mark.parametrize("case", LAYERS)
def test_a_call_counts_once_and_equal_calls_stay_apart(imported, case):
    result = imported(*LAYERS[case])
    assert result.column("timestamp") == [0, 0, 250, 4750]
    assert result.column("total_input_length") == [800] * 4


def test_equal_calls_of_two_programs_stay_apart(imported):
    assert len(imported([payload(Call(0))], [flat_span(Call(0))]).rows) == 2
    assert len(imported([flat_span(Call(0), name, NO_ID) for name in ("chat", "openai.chat")]).rows) == 2


def test_layers_add_up_what_they_know(imported):
    application = [flat_span(replace(call, cached=None, messages=None, tokens=9)) for call in CHATS]
    gateway = [payload(replace(call.inside(0.01), session="", messages=None)) for call in CHATS]
    assert (
        imported(application, gateway).rows == imported(otlp(replace(c, messages=None)) for c in CHATS).rows
    )


def test_a_gateways_cache_hit_is_left_out_in_every_layer(imported):
    first = Call(0)
    hit = replace(first, start=0.5, seconds=0.01)
    gateway = [payload(first), payload(hit, id=f"{first.id('reply')}_cache_hit17.5", cache_hit=True)]
    spans = [flat_span(first), flat_span(hit, trace_id="again")]
    for sources in (
        [gateway],
        [gateway, spans],
        [spans],
        [[spend_log(first), spend_log(Call(9)) | {"cache_hit": "True"}]],
    ):
        result = imported(*sources)
        assert len(result.rows) == 1
        assert "Skipped 1 record of calls that a gateway answered from its own cache." in result.said


def test_calls_that_ran_side_by_side_in_a_session_are_not_replayed_one_after_another(imported):
    calls = [Call(start, session="s") for start in (0, 2, 2.125, 2.25, 4)]
    assert imported(map(payload, calls)).column("session_id") == [1, 1, 2, 3, 3]


def test_without_text_or_counts_only_a_longer_turn_shares_its_history(imported):
    calls = [Call(0, 320, session="s"), Call(2, 640, session="s"), Call(4, 160, session="s"), Call(6, 640)]
    assert cached_in(imported(map(payload, calls))) == [0, 320, 0, 0]


@pytest.mark.parametrize(
    "text", ["redacted-by-litellm", "[hidden]", "word " * 900 + "(litellm_truncated skipped 9 chars)"]
)
def test_equal_placeholders_are_no_shared_prefix(imported, text):
    messages = [{"role": "user", "content": text}]
    calls = [Call(0, 160, cached=0, messages=messages), Call(2, 160, cached=32, messages=messages)]
    assert cached_in(imported(map(payload, calls))) == [0, 32]


def test_tools_come_before_the_messages_and_an_images_size_does_not_count(imported):
    def call(at, tool, image):
        picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": image * 50_000}}]}
        record = payload(Call(at, 900, messages=[CHATS[0].messages[0], picture]))
        return record | {"model_parameters": {"tools": [{"name": tool}]}}

    found = cached_in(imported([call(0, "a", "x"), call(2, "a", "y"), call(4, "b", "x")]))
    assert found == [0, pytest.approx(450, abs=40), 0]


def test_other_spellings_of_usage_and_of_messages(imported):
    anthropic = {"input_tokens": 100, "cache_read_input_tokens": 320, "output_tokens": 5}
    responses = {"input_tokens": 500, "input_tokens_details": {"cached_tokens": 160}, "output_tokens": 6}
    result = imported(
        [
            {"response": {"created": 1798761600, "usage": {"prompt_tokens": 400, "completion_tokens": 4}}},
            {"ts": 1798761601000, "usage": anthropic},
            {"@timestamp": "2027-01-01T01:00:02+01:00", "usage": responses},
        ]
    )
    assert result.column("timestamp") == [0, 1000, 2000]
    assert (result.column("total_input_length"), cached_in(result)) == ([400, 420, 500], [0, 320, 160])

    def numbered(call):
        said = enumerate(call.messages)
        attributes = {f"gen_ai.prompt.{place}.{key}": each[key] for place, each in said for key in each}
        return flat_span(replace(call, messages=None, cached=None), attributes=attributes)

    assert imported(map(numbered, CHATS)).rows == imported(map(payload, CHATS)).rows


def test_what_is_skipped_is_counted_with_its_reason(imported):
    records = [
        payload(Call(0)),
        payload(Call(1), status="failure"),
        flat_span(Call(2), status={"code": "STATUS_CODE_ERROR"}),
        payload(Call(3), call_type="aembedding"),
        flat_span(Call(4), attributes={"gen_ai.operation.name": "invoke_agent"}),
        flat_span(Call(5), "GET", ("gen_ai",)),
        usage_line(Call(6)) | {"usage": None},
        {"level": "info"},
    ]
    result = imported(lines(records) + '{"id": "torn')
    assert len(result.rows) == 1
    for reason in (
        "2 records of failed calls",
        "2 records of other work than generating text",
        "1 record of spans that are no model calls",
        "1 record without token counts",
        "1 record of another kind",
        "1 record cut short",
    ):
        assert f"Skipped {reason}" in result.said


@pytest.mark.parametrize("form", ["payloads", "OTLP", "spend logs as CSV"])
def test_another_encoding_or_line_end_gives_the_same_trace(imported, form):
    text = FORMS[form](CHATS[:3])
    text = (text if isinstance(text, str) else lines(text)).replace("\r\n", "\n")
    rows = imported(text).rows
    for saved in (
        text.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(text.replace("\n", "\r").encode()),
    ):
        assert imported(saved).rows == rows


def test_a_folder_stands_for_its_files(imported, tmp_path):
    for call in CHATS[:3]:
        (tmp_path / "bucket" / call.session).mkdir(parents=True)
        (tmp_path / "bucket" / call.session / "call.json").write_text(json.dumps(payload(call), indent=4))
    (tmp_path / "bucket" / ".DS_Store").write_bytes(b"\0")
    assert len(imported(tmp_path / "bucket").rows) == 3


def page(scale, started=1e9, name="vllm:request_prompt_tokens"):
    """Two engines. For each unit of `scale`, 100 prompts of 610 tokens, and replies of 30 in the mean."""
    histograms = {
        name: ({"200.0": 0, "500.0": 15, "1000.0": 50, "+Inf": 50}, 30_500),
        "vllm:request_generation_tokens": ({"10.0": 40, "20.0": 40, "+Inf": 50}, 1500),
    }
    text = f"# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {started}\n"
    for metric, (buckets, total) in histograms.items():
        for labels in (f'engine="{engine}",model_name="m1",pod="{MARKER}"' for engine in (0, 1)):
            text += "".join(
                f'{metric}_bucket{{{labels},le="{le}"}} {n * scale}\n' for le, n in buckets.items()
            )
            text += f"{metric}_sum{{{labels}}} {total * scale}\n"
    return text


def test_a_metrics_page_gives_its_buckets_and_its_means(imported):
    with Mock(pages={"/metrics": response(200, page(1).encode())}) as server:
        live = imported(f"{server.url}/metrics")
        assert "status 404" in imported(f"{server.url}/other", status=2).said
    assert str(server.port) not in (live.folder / "config.yaml").read_text()
    saved = imported(page(1).replace("\n", "\r\n").encode("utf-16"))
    assert "cannot tell" in saved.said and "The rate is not known" in saved.said
    workload = saved.config().workload
    assert workload == live.config().workload
    short, long = workload.input_tokens.histogram
    assert (short.weight, long.weight) == (30, 70) and 200 < short.min <= short.max <= 500 < long.min
    assert [average(workload.input_tokens), average(workload.output_tokens)] == pytest.approx(
        [610, 30], abs=0.5
    )


def test_of_two_copies_the_earlier_is_subtracted(imported, tmp_path):
    for name, scale, time in (("early", 2, 1000), ("late", 5, 1060)):
        (tmp_path / name).write_text(page(scale))
        os.utime(tmp_path / name, (time, time))
    config = imported(tmp_path / "late", tmp_path / "early").config()
    assert [bar.weight for bar in config.workload.input_tokens.histogram] == [90, 210]
    assert config.load.rate == 5


def test_a_recorded_page_of_tgi(imported):
    workload = imported(ROOT / "tests/fixtures/captures/tgi-metrics.http").config().workload
    assert average(workload.input_tokens) == pytest.approx(388 / 25, abs=0.5)


GOOD = lines([payload(Call(0))])


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([""], "is not a log that can be imported"),
        (["127.0.0.1 - - [01/Jan/2027] GET / 200\n"], "is not a log that can be imported; give LiteLLM's"),
        ([GOOD, '{"timestamp": 0, "input_length": 5}\n'], "line 1: found timestamp, input_length; give"),
        ([GOOD + "{oops\n" + GOOD], "line 2: this is not valid JSON"),
        ([[payload(Call(0), prompt_tokens="many")]], "line 1: prompt_tokens is `many`; write a whole number"),
        ([[payload(Call(0), prompt_tokens=10**8)]], "from 1 to 10,000,000"),
        ([[payload(Call(0), startTime="01/02/2027 10:00:00")]], "whose day could be its month"),
        ([[{"usage": {"prompt_tokens": 5, "completion_tokens": 5}}]], "has no time; add `timestamp`"),
        ([[{"resourceSpans": [{"scopeSpans": 5}]}]], "`scopeSpans` is not a list of objects"),
        ([[flat_span(Call(0), without=("gen_ai.usage",))]], "Skipped 1 record without token counts"),
        ([gzip.compress(GOOD.encode())[:-9]], "damaged gzip file"),
        ([Path("no-such-log")], "does not exist"),
        ([GOOD, page(1)], "cannot be joined with logs"),
        ([page(1, name="other")], "has no intact histograms of input and output tokens"),
        ([page(1).replace("} 15", "} 99")], "has no intact histograms"),
        (
            [[payload(Call(0)), payload(Call(1), endTime=1e25)]],
            "line 2: endTime is `1e+25`, which is no Unix",
        ),
        ([page(1), page(1)], "counted no request"),
        ([page(1), page(2, started=2e9)], "it restarted between them"),
        ([page(1)] * 3, "two copies"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_or_foreign_source_gives_one_message_and_leaves_nothing(imported, sources, message):
    assert message in imported(*sources, status=2).said


def test_an_earlier_file_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "log").write_text(GOOD)
    (tmp_path / "config.yaml").write_text("mine")
    assert main(["import", str(tmp_path / "log"), "--out", str(tmp_path)]) == 2
    assert "config.yaml is there already" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "mine"
    assert not (tmp_path / "trace.jsonl").exists()


def test_spans_with_text_and_no_usage_get_estimates_and_that_is_said(imported):
    call = Call(0)
    span = flat_span(call, without=("gen_ai.usage",))
    asked = json.dumps([{"role": "user", "content": "four" * 100}])
    span["attributes"] |= {"gen_ai.input.messages": asked, "gen_ai.output.text": "four" * 30}
    result = imported([span])
    assert (result.column("total_input_length"), result.column("output_length")) == ([108], [30])
    assert "The lengths of 1 call are estimates" in result.said
    assert imported([span, flat_span(call, "gateway")]).column("total_input_length") == [800]
