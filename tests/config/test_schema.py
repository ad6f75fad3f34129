import pytest

from llm_users.config import SLO, Bin, Choice, Config, Empirical, Lognormal, Normal, Pause, Uniform


def test_defaults(load):
    config = load("")
    assert (config.target.api, config.target.streams, config.target.timeout) == ("auto", True, 600)
    assert (config.workload.input_tokens, config.workload.output_tokens) == (550, 150)
    assert (config.load.users, config.load.duration, config.load.ramp, config.load.drain) == (
        None,
        None,
        1,
        30,
    )
    assert (config.slo.attainment, config.slo.max_error_rate) == (0.99, 0)
    assert config.warnings == []


@pytest.mark.parametrize(
    ("written", "length"),
    [
        ("1e3", 1000),
        ("{dist: fixed, value: 7}", 7),
        ("{mean: 5, stddev: 0}", Normal(mean=5, stddev=0)),
        ("{dist: Log-Normal, mean: 50, stddev: 80, max: 99}", Lognormal(mean=50, stddev=80, max=99)),
        ("{min: 1, max: 9}", Uniform(min=1, max=9)),
        ("{values: {8: 3, 16: 1}}", Choice(values=[8, 16], weights=[3, 1])),
        ("{dist: empirical, values: [8, 8, 9]}", Choice(values=[8, 8, 9])),
        ("{histogram: {0-9: 2}}", Empirical(histogram=[Bin(min=1, max=9, weight=2)])),
        ("{histogram: [[5, 2]]}", Empirical(histogram=[Bin(min=5, max=5, weight=2)])),
        ("{histogram: [[5, 8, 2]]}", Empirical(histogram=[Bin(min=5, max=8, weight=2)])),
    ],
)
def test_spellings_of_a_length(load, written, length):
    assert load(f"workload:\n  input_tokens: {written}").workload.input_tokens == length


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("90", 90), ("90s", 90), ("500ms", 0.5), ("1h30m", 5400), ("2 min", 120), ("1e2", 100)],
)
def test_times(load, written, seconds):
    assert load(f"load: {{duration: {written}}}").load.duration == seconds


def test_units_and_ranges(load):
    config = load(
        "slo: {ttft_ms: 2s, tpot_ms: 50, attainment: 99.9%}\nworkload: {think_time: {min: 1, max: 2s}}"
    )
    assert (config.slo.ttft_ms, config.slo.tpot_ms, config.slo.attainment) == (2000, 50, 0.999)
    assert config.workload.think_time == Pause(min=1, max=2)


@pytest.mark.parametrize(
    ("api", "written", "url"),
    [
        ("tgi", "localhost:8080", "http://localhost:8080"),
        ("tgi", "HTTP://[::1]:80/team/a/", "http://[::1]:80/team/a/"),
        ("triton-hf", "localhost", "http://localhost:8000"),
        ("Triton_vLLM", "grpcs://localhost:8001", "grpcs://localhost:8001"),
    ],
)
def test_urls(load, api, written, url):
    assert load(f"target: {{api: {api}, url: '{written}'}}").target.url == url


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("load: {users: true}", "load.users must be a number"),
        ("load: {users: 2.5}", "load.users must be a whole number"),
        ("load: {users: 0}", "load.users must be at least 1"),
        ("load: {rate: .nan}", "load.rate must be a finite number"),
        ("load: {rate: 1e999}", "load.rate must be a finite number"),
        ("load: {duration: 1:30}", "1m30s or 1h30m"),
        ("load: {duration: soon}", "such as 500ms"),
        ("load: {users: 2, rate: 1}", "load.rate cannot go with load.users"),
        (
            "load: {duration: 5, stages: [{users: 1, duration: 5}]}",
            "load.duration cannot go with load.stages",
        ),
        ("load: {stages: [{duration: 5}]}", "load.stages[0] needs either"),
        ("load: {stages: [{users: 1, to: 2.5, duration: 5}]}", "load.stages[0].to must be a whole number"),
        ("load: {stages: [{rate: 0, duration: 5}]}", "send nothing"),
        ("load: {users: 2, arrivals: constant}", "load.arrivals applies to a rate"),
        ("load: {rate: 2, burstiness: 0.5}", "arrivals: gamma"),
        ("load: {rate: 2}\nworkload: {think_time: 1}", "workload.think_time has no effect"),
        ("slo: {attainment: 99}", "from 0 to 1"),
        ("search: {min: 9, max: 3}", "search.max is below min"),
        ("search: {over: users, min: 0.5}", "whole number of users"),
        ("workload: {speed: 2}", "applies to a trace"),
        ("workload: {trace: t.csv, input_tokens: 550}", "cannot go with a trace"),
        ("workload: {trace: t.csv, window: {start: 5, end: 5}}", "must be after start"),
        ("workload: {file: p.txt, input_tokens: 5}", "cannot go with `file`"),
        ("workload: {file: p.txt, scenarios: [{name: a, input_tokens: 5}]}", "scenarios[0].input_tokens"),
        ("workload: {scenarios: [{name: a}, {name: a}]}", "scenarios[1].name"),
        ("workload: {prefix: {tokens: 1024}}", "raise input_tokens above 1024"),
        ("workload: {input_tokens: {mean: 50, stddev: 5, min: 500}}", "almost no draw"),
        ("workload: {input_tokens: {mean: 50, stddev: 0, max: 49}}", "almost no draw"),
        ("workload: {input_tokens: {dist: lognormal, mean: 50, stddev: 5, max: 9}}", "almost no draw"),
        ("workload: {input_tokens: {dist: zipf}}", "must be one of fixed, normal"),
        ("workload: {input_tokens: [1, 9]}", "{min: A, max: B}"),
        ("workload: {input_tokens: {values: [1, 2], weights: [1]}}", "1 entries for 2 values"),
        ("workload: {input_tokens: {values: [1], weights: [0]}}", "are all 0"),
        ("workload:\n  input_tokens:5", "put a space after the colon"),
        ("workload: {input_tokens: 1e9}", "at most 10000000"),
        ("target: {url: 'grpc://localhost:1', api: tgi}", "triton-hf"),
        ("target: {url: 'ftp://localhost'}", "must begin with"),
        ("target: {url: 'http:/localhost'}", "http://host:8080"),
        ("target: {url: 'localhost:99999'}", "bad host or port"),
        ("target: {url: localhost, api: openai-chat, client: stock}", "only for tgi"),
        ("target: {url: localhost, api: tgi, ttft_probe: 0.1}", "not streamed"),
        ("target: {url: localhost, key_file: k.pem}", "needs target.cert_file"),
        ("target: {url: localhost, ca_file: c.pem, verify_tls: false}", "remove one"),
        ("target: {url: localhost, api_key_env: A, headers: {authorization: '${B}'}}", "keep one"),
        ("target: {url: localhost, params: {a: [.inf]}}", "target.params.a[0] must be a finite"),
        ('target: {url: localhost, headers: {X-A: "a\\r\\nX-B: b"}}', "line break"),
        ('target: {url: localhost, headers: {"X-A\\nX-B": b}}', "HTTP does not allow"),
        ("target: {url: localhost, headers: {Content-Length: 5}}", "set by the client"),
        ("target: {url: localhost, headers: {X-A: 1, x-a: 2}}", "given twice"),
        ("target: {url: localhost, api: triton-hf}\nslo: {ttft_ms: 5}", "slo.ttft_ms cannot be measured"),
        (
            "target: {url: localhost, stream: no}\nworkload: {scenarios: [{name: a, slo: {tpot_ms: 5}}]}",
            "scenarios[0].slo.tpot_ms cannot be measured",
        ),
        ("target: {url: localhost, api: openai-chat}\nworkload: {chat_template: true}", "raw-prompt"),
    ],
)
def test_refusals(refusal, text, words):
    message = refusal(text)
    assert words in message
    assert "test.yaml, line " in message


def test_settings_that_do_not_apply_are_pointed_out(load):
    assert "not ramped" in load("load: {rate: 5, ramp: 30}").warnings[0]
    assert "max_in_flight" in load("load: {users: 5, max_in_flight: 3}").warnings[0]


def test_a_scenario_slo_is_laid_over_the_main_one(load):
    config = load("slo: {ttft_ms: 5, attainment: 0.9}\nworkload: {scenarios: [{name: a, slo: {e2e_ms: 9}}]}")
    assert config.workload.scenarios[0].slo == SLO(ttft_ms=5, e2e_ms=9, attainment=0.9)


def test_a_trace_plays_at_its_own_times_unless_load_sets_the_pace(load):
    assert load("workload: {trace: t.csv}\nload: {duration: 5}").plays_trace
    assert not load("workload: {trace: t.csv}\nload: {users: 5}").plays_trace


@pytest.mark.parametrize("written", ["", ", output_tokens: 150, turns: 1"])
def test_a_worker_can_tell_a_default_from_a_length_that_was_written(load, written):
    sent = load(f"workload: {{file: p.json{written}}}").model_dump(mode="json")
    received = Config.model_validate(sent).workload.model_fields_set
    assert ("output_tokens" in received) == ("turns" in received) == bool(written)
