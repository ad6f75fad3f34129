import pytest

from llm_users.config import dump_config, load_config
from llm_users.errors import InputError

EVERYTHING = """
label: h100-tp2
save_text: true
target:
  api: openai-chat
  url: [http://a:8000, b:8000]
  path: /invocations
  preflight: false
  session_header: X-Session-ID
  request_id_header: false
targets:
  embedder: {api: openai-embeddings, url: "http://e:8080", ca_file: ca.pem}
workload:
  system_tokens: 2000
  tools: [{type: function, function: {name: f, parameters: {properties: {model: {default: null}}}}}]
  turns: 8
  images: {count: {min: 1, max: 4}, width: 768, height: {mean: 512, stddev: 100}}
  audio: {seconds: 10}
  batch: 16
  checks: {json_schema: schema.json, regex: "a+", canary: 2%}
  scenarios: [{name: chat}, {name: index, target: embedder, batch: 32}]
load: {users: [1, 4, 16], duration: 30s}
slo:
  ttft_ms: {p95: 800, P99.9: 2s}
  first_answer_ms: 5000
  e2e_ms: 9000
"""


def test_every_key_is_read_and_survives_a_dump(load, tmp_path):
    config = load(EVERYTHING)
    assert config.warnings == []
    assert (config.target.url, config.target.urls) == ("http://a:8000", ["http://a:8000", "http://b:8000"])
    assert [each.urls for each in config.target.replicas] == [["http://a:8000"], ["http://b:8000"]]
    assert config.targets["embedder"].ca_file == str(tmp_path / "ca.pem")
    assert config.workload.checks.json_schema == str(tmp_path / "schema.json")
    assert config.workload.tools[0]["function"]["parameters"]["properties"] == {"model": {"default": None}}
    assert config.load.sweep
    assert [(stage.users, stage.duration) for stage in config.load.stages] == [(1, 30), (4, 30), (16, 30)]
    assert config.slo.percentiles == [("ttft_ms", 95, 800), ("ttft_ms", 99.9, 2000)]
    assert load(dump_config(config)) == config


def test_a_scenario_inherits_no_bound_that_its_api_cannot_use(load):
    config = load(EVERYTHING)
    chat, index = config.workload.scenarios
    assert (chat.slo, config.target_of(index).api) == (None, "openai-embeddings")
    assert (index.slo.limits, index.slo.percentiles) == ({"e2e_ms": 9000}, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target: {url: [a, b, a]}", "target.url[2] is listed twice"),
        ("target: {url: []}", "from 1 to 64 replicas"),
        ("target: {url: [a, 'ftp://b']}", "target.url must begin with"),
        ("target: {url: a, path: 'http://a/b'}", "a route alone"),
        ("target: {url: a, session_header: true}", "a header's name"),
        ("target: {url: a, api: openai-embedding}", "did you mean openai-embeddings?"),
        ("target: {url: a, api: rerank}\nslo: {itl_ms: {p99: 5}}", "rerank does not stream"),
        ("targets: {e: {url: a, modle: b}}", "targets.e.modle is not a known key; did you mean model?"),
        ("target: {url: a}\nworkload: {scenarios: [{name: a, target: b}]}", "is not a name in `targets`"),
        ("workload: {images: {width: 100000}}", "width must be at most 8,192"),
        ("workload: {system: Hi, system_tokens: 5}", "system_tokens cannot go with `system`"),
        ("workload: {max_pause: 5}", "max_pause applies to a trace"),
        ("workload: {checks: {regex: '('}}", "regex is not a regular expression"),
        ("load: {users: [1, 0]}", "load.users must be at least 1"),
        ("load: {users: [1, 2], rate: 3}", "cannot go with load.users"),
        ("load: {users: [1, 2], rate: [1, 2]}", "cannot go with load.users"),
        ("target: {url: 'http://a:1,http://b:2'}", "write replicas as a list"),
        ("load: {rate: [1, 2], requests: 3}", "requests cannot go with a sweep"),
        ("slo: {ttft_ms: {p100: 5}}", "slo.ttft_ms.p100 is not a percentile"),
        ("slo: {ttft_ms: {p95: soon}}", "slo.ttft_ms.p95 must be a number"),
    ],
)
def test_refusals(refusal, text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(
    ("text", "fits", "unfit", "message"),
    [
        ("workload: {batch: 4}", "rerank", "tgi", "workload.batch cannot go with `api: tgi`"),
        ("workload: {scenarios: [{name: a, audio: {}}]}", "openai-chat", "tgi", "audio cannot go with"),
        ("workload: {chat_template: true}", "tgi", "openai-chat", "applies the template itself"),
        ("slo: {ttft_ms: 5}", "tgi", "triton-hf", "triton-hf does not stream"),
        ("target: {url: a, ttft_probe: 0.1}", "triton-hf", "tgi", "not streamed"),
        ("target: {url: 'grpc://a', client: stock}", "triton-vllm", "tgi", "is gRPC"),
    ],
)
def test_auto_is_checked_against_the_api_that_is_found(load, tmp_path, text, fits, unfit, message):
    assert load(text).target.api == "auto"
    assert load_config(tmp_path / "test.yaml", detect=lambda *_: fits).target.api == fits
    with pytest.raises(InputError, match=rf"test\.yaml, line 1: .*{message}"):
        load_config(tmp_path / "test.yaml", detect=lambda *_: unfit)


def test_only_auto_is_found_and_its_urls_stay_those_that_were_asked():
    targets = {"a.1": {"url": "c"}, "named": {"url": "d", "api": "rerank"}}
    found = {"": "triton-vllm", "a.1": "openai-embeddings"}
    config = load_config(
        None, {"target.url": ["a", "b"], "targets": targets}, detect=lambda name, _: found[name]
    )
    assert (config.target.api, config.target.urls) == ("triton-vllm", ["http://a", "http://b"])
    assert [each.api for each in config.targets.values()] == ["openai-embeddings", "rerank"]


def test_a_length_that_the_api_has_no_use_for_is_named(load):
    (warning,) = load("target: {url: a, api: rerank}\nworkload: {output_tokens: 9}").warnings
    assert warning.startswith("workload.output_tokens is not used")


def test_a_stored_config_opens_without_its_api(tmp_path):
    (tmp_path / "config.yaml").write_text("target: {url: a, api: my_gateway}\nworkload: {images: {}}")
    assert load_config(tmp_path / "config.yaml", any_api=True).target.api == "my_gateway"


def test_a_percentile_with_a_point_can_be_set(load):
    assert load("", {"slo.ttft_ms.p99.9": 5}).slo.percentiles == [("ttft_ms", 99.9, 5)]
