"""What users build on. Anything here may gain members; a removal or a rename must fail a test."""

import argparse
import inspect
import json
import shutil
import signal
from importlib import import_module

import msgspec
import pytest

import llm_users
from llm_users import Record, Request
from llm_users.cli import COMMANDS, main
from llm_users.clients import failures
from llm_users.clients.query import QueryError
from llm_users.config import load_config
from llm_users.config.reference import json_schema
from llm_users.errors import Exit, InputError
from llm_users.reports.folder import read_records
from llm_users.workload import checks
from tests.support.docs import SAMPLE_RESULTS
from tests.support.runs import http, wait_for

EXPORTS = """LLMUser TGIUser OpenAIUser TritonHFUser TritonStreamUser Request Record events query_llm
    HttpApi InputError run"""
REQUEST_FIELDS = "prompt max_tokens messages scenario model params input_tokens turn abandon_after probe"
RECORD_FIELDS = """status error message start elapsed send_lag_ms connect_ms ttft_ms tpot_ms e2e_ms
    input_tokens prompt_tokens output_tokens requested_tokens cached_tokens measured_tokens counted_by
    finish_reason gaps worker scenario stage turn warmup touched late_ms idle_ms buffered retried probe
    text gaps_ms ms_per_output_token id server_id conversation url first_answer_ms reasoning_tokens
    ideal_cached_tokens hung reasoning tool_calls as_message vectors scores fresher_prefixes
    attempt first_id retry_wait_ms superseded"""
FLAGS = {
    "demo": "--out",
    "init": "--url --api --set",
    "import": "--out",
    "run": "--out --url --api --set --processes --web --repeat --label --junit --allow-untrusted",
    "worker": "--master-host --master-port --processes",
    "search": "--out --url --api --set --processes --web --label --allow-untrusted",
    "tune": "--out --url --api --set --processes --label --allow-untrusted",
    "compare": "--base --new --tolerance --strict --markdown --junit --html --json --allow-untrusted",
    "report": "--csv --markdown --html --trend",
    "prompts": "-n --jsonl --set",
    "query": """-u --url -mn --model_name -p --prompt -pf --prompt_file -mol --max_output_len -tk --top_k -tpp
        --top_p -t --temperature -it --init_timeout -ol --output_logits -os --output_scores --api
        --api-key-env --ca-file --json""",
    "llmperf": """--model --mean-input-tokens --stddev-input-tokens --mean-output-tokens
        --stddev-output-tokens --num-concurrent-requests --timeout --max-num-completed-requests
        --additional-sampling-params --results-dir --llm-api --metadata --tokenizer --print-config""",
    "simulate": """--host --port --grpc-port --ttft-ms --tpot-ms --prefill-ms-per-token --slots --model
        --max-input-tokens --max-total-tokens --echo --fault --seed --wake-up --api-key-env --tls-cert
        --tls-key --log --log-prompts --reasoning-tokens --cache-tokens --blocking-prefill
        --tpot-ms-per-request""",
    "schema": "--markdown",
}
LENGTH = "dist value mean stddev min max values weights histogram"
SLO = "ttft_ms tpot_ms e2e_ms attainment max_error_rate first_answer_ms itl_ms flow_ms"
KEYS = {
    "": "target tokenizer seed workload load slo search cost_per_hour label save_text targets tune",
    "tune": "command stop values",
    "target": """api url model api_key_env stream client timeout stall_timeout ready_timeout headers params
        ca_file verify_tls cert_file key_file ignore_eos ttft_probe metrics_url path preflight session_header
        request_id_header gpu_metrics_url""",
    "target.api": """tgi triton-hf triton-vllm triton-trtllm openai-chat openai-completions openai-responses
        anthropic-messages openai-embeddings rerank tei-rerank openai-transcriptions""",
    "target.client": "fast stock",
    "workload": """input_tokens output_tokens prefix system turns think_time file trace speed window abandon
        chat_template over_limit salt scenarios system_tokens tools images audio batch block_size max_pause
        checks corpus retries""",
    "workload.retries": "attempts backoff",
    "workload.images": "count width height",
    "workload.audio": "seconds",
    "workload.checks": "json_schema regex canary",
    "workload.input_tokens": LENGTH,
    "workload.input_tokens.dist": "fixed normal lognormal uniform choice empirical",
    "workload.input_tokens.histogram": "min max weight",
    "workload.output_tokens": LENGTH,
    "workload.turns": LENGTH,
    "workload.prefix": "tokens count",
    "workload.think_time": "min max",
    "workload.window": "start end",
    "workload.abandon": "share after",
    "workload.over_limit": "refuse clip",
    "workload.scenarios": """name weight input_tokens output_tokens prefix system turns think_time file
        model params slo target system_tokens tools images audio batch checks corpus rate users headers
        api_key_env""",
    "workload.scenarios.model": "values zipf",
    "workload.scenarios.slo": SLO,
    "load": "users rate arrivals burstiness duration requests ramp warmup drain max_in_flight stages",
    "load.arrivals": "poisson constant gamma",
    "load.stages": "users rate to duration judge",
    "slo": f"{SLO} recovery",
    "search": "over min max step_duration peak",
    "search.over": "rate users",
}
"""The keys under each key, or the words that it takes."""
FAILURES = """connect_failed proxy_error tls_error connection_reset timeout stalled stream_cut empty_reply
    bad_reply too_large server_error overloaded invalid_request unknown_model cut_off abandoned
    tester_out_of_files tester_out_of_ports tester_bug check_failed crosstalk"""
QUERY_LLM = {
    "url": ...,
    "model_name": ...,
    "prompts": ...,
    "max_output_len": 128,
    "top_k": 1,
    "top_p": 0.0,
    "temperature": 1.0,
    "output_logits": False,
    "output_scores": False,
    "init_timeout": 60.0,
}

UNDER_LOCUST = """
import inspect, json, llm_users, locust.argument_parser
from llm_users import events
from llm_users.plugin.user_client import UserClient

parameters = inspect.signature(UserClient.generate).parameters.values()
exported = {name: getattr(llm_users, name) for name in llm_users.__all__}
flags = locust.argument_parser.get_parser()._option_string_actions
print(json.dumps({
    "users": [name for name, each in exported.items() if locust.User in getattr(each, "__mro__", ())],
    "events": [name for name, hook in vars(events).items() if hasattr(hook, "add_listener")],
    "generate": [str(p.replace(annotation=p.empty)) + " " + p.kind.name for p in parameters],
    "options": {flag: action.env_var for flag, action in flags.items() if "llm" in flag},
}))
"""


def missing(pinned, found):
    return set(pinned.split()) - set(found)


def test_exported_names():
    assert not missing(EXPORTS, llm_users.__all__)
    assert issubclass(InputError, Exception) and issubclass(QueryError, Exception)


def test_request_and_record_fields():
    # Request's fields may be given by position, so their order is pinned too.
    assert " ".join(Request.__struct_fields__).startswith(REQUEST_FIELDS)
    assert not missing(RECORD_FIELDS, dir(Record))


def test_query_llms_signature():
    parameters = inspect.signature(llm_users.query_llm).parameters.values()
    found = [(each.name, ... if each.default is each.empty else each.default) for each in parameters]
    assert found[: len(QUERY_LLM)] == list(QUERY_LLM.items())
    assert all(default is not ... for _, default in found[len(QUERY_LLM) :])


def test_user_classes_events_generates_signature_and_locusts_options(runs):
    found = json.loads(runs.python(UNDER_LOCUST).wait(0).output)

    assert not missing("LLMUser TGIUser OpenAIUser TritonHFUser TritonStreamUser", found["users"])
    assert not missing("record token", found["events"])
    assert found["generate"][1:3] == ["prompt POSITIONAL_OR_KEYWORD", "max_tokens=None POSITIONAL_OR_KEYWORD"]
    keywords = {"name='default' KEYWORD_ONLY", "model=None KEYWORD_ONLY", "**params VAR_KEYWORD"}
    assert keywords <= set(found["generate"])
    assert (
        found["options"].items()
        >= {"--llm-config": "LOCUST_LLM_CONFIG", "--llm-out": "LOCUST_LLM_OUT"}.items()
    )


@pytest.mark.parametrize("command", FLAGS)
def test_commands_and_their_flags(command, monkeypatch):
    assert command in COMMANDS
    found = []

    def note_flags(parser):
        found.extend(parser._option_string_actions)
        return ""

    monkeypatch.setattr(argparse.ArgumentParser, "format_help", note_flags)
    with pytest.raises(SystemExit):
        import_module(f"llm_users.cli.{command}").main(["--help"])
    assert not missing(FLAGS[command], found)


@pytest.mark.parametrize("path", KEYS)
def test_config_keys_and_their_words(path):
    schema = json_schema()

    def forms(node):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        inner = [*node.get("anyOf", ()), *([node["items"]] if "items" in node else ())]
        return [node, *(form for each in inner for form in forms(each))]

    nodes = [schema]
    for key in filter(None, path.split(".")):
        nodes = [form for node in nodes for form in forms(node.get("properties", {}).get(key, {}))]
    found = [
        word
        for node in nodes
        for word in (*node.get("properties", ()), *node.get("enum", ()), node.get("const"))
    ]
    assert not missing(KEYS[path], found)


def test_failure_names_and_exit_statuses():
    names = [*vars(failures).values(), *vars(checks).values()]
    assert not missing(FAILURES, [name for name in names if isinstance(name, str)])
    statuses = {"OK": 0, "FELL_SHORT": 1, "BAD_INPUT": 2, "UNTRUSTED": 3, "SIGINT": 130, "SIGTERM": 143}
    assert {each.name: each.value for each in Exit}.items() >= statuses.items()


def test_web_routes_and_locusts_row_types(runs, simulator):
    sim = simulator("--ttft-ms", 20, "--tpot-ms", 2)
    locustfile = runs.write(
        "rows.py",
        "from llm_users import LLMUser, Request\n"
        "class Model(LLMUser):\n"
        "    workload = [Request('Hi', 5), Request('Hi', 5000, abandon_after=0.1)]\n",
    )
    streamed = runs.web(runs.config(sim.url), "--autostart", locustfile=locustfile)
    whole = runs.locust(runs.config(sim.url, "triton-hf", load={"requests": 1}))
    wait_for(lambda: (streamed.folder / "report.html").exists())

    for route in ("/llm/", "/llm/runs", "/llm/report.html", "/metrics"):
        assert http(streamed.url + route)[0] == 200, route
    assert http(streamed.url + "/llm/rate", {"rate": 1})[0] == 409  # The route is there, and no rate is.
    rows = json.loads(http(streamed.url + "/stats/requests")[1])["stats"]
    assert not missing("LLM TTFT TPOT ITL TOKENS_IN TOKENS_OUT CUT_OFF", [row["method"] for row in rows])
    assert ("MS_PER_TOKEN", "default") in whole.wait(0).rows
    streamed.signal(signal.SIGINT)
    streamed.wait()


@pytest.fixture
def sample(tmp_path):
    """A copy of a folder that version 0.1.0 wrote. Never make it again: a new format gets a new folder."""
    return shutil.copytree(SAMPLE_RESULTS, tmp_path / "sample")


def test_importing_help_and_report_leave_locust_out(runs, sample):
    script = f"""
import contextlib, sys
import llm_users
from llm_users.cli import main

with contextlib.suppress(SystemExit):
    main(["--help"])
assert main(["report", {str(sample)!r}]) == 0
assert not {{"locust", "gevent"}} & set(sys.modules)
"""
    assert "commands:" in runs.python(script).wait(0).output


def assert_holds(new, old, path="summary"):
    """Every old key is there, with its figure. Sentences may be reworded, and an interval's ends
    are resampled, so another NumPy may move them.
    """
    if isinstance(old, dict):
        assert not set(old) - set(new), path
        for key in set(old) - {"verdict", "warnings", "reasons", "message", "low", "high", "stderr"}:
            assert_holds(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{path}.{index}")
    else:
        assert new == (pytest.approx(old, rel=1e-6, abs=2e-6) if isinstance(old, float) else old), path


def test_report_gives_the_same_figures_from_a_folder_of_format_1(sample):
    old = json.loads((sample / "summary.json").read_text())
    (sample / "summary.json").unlink()
    assert main(["report", str(sample)]) == 0

    new = json.loads((sample / "summary.json").read_text())
    # The one correction that these records allow: a request counts by the work done inside the time.
    groups = [old, *old["stages"], old["scenarios"]["chat"], old["turns"][0]]
    for group, rate in zip(groups, (16.25, 23.555556, 8.944444, 13.0, 10.5), strict=True):
        group["throughput"]["requests_per_s"] = group["slo"]["goodput_per_s"] = rate
    assert_holds(new, old)
    assert len(new["warnings"]) == len(old["warnings"])
    assert (new["format"], new["requests"]["sent"], set(new["errors"])) == (1, 84, {"http_429", "stream_cut"})
    assert "Model is overloaded" in (sample / "report.html").read_text("utf-8")


def test_every_stored_field_of_format_1_is_still_read():
    lines = (SAMPLE_RESULTS / "requests.jsonl").read_text().splitlines()
    records = [msgspec.to_builtins(record) for batch in read_records(SAMPLE_RESULTS) for record in batch]
    for record, line in zip(records, lines, strict=True):
        assert record.items() >= json.loads(line).items()


def test_compare_opens_a_folder_of_format_1(sample, tmp_path, capsys):
    rebuilt = shutil.copytree(sample, tmp_path / "rebuilt", ignore=lambda *_: ["summary.json"])
    assert main(["compare", str(sample), str(rebuilt), "--json"]) == 0

    comparison = json.loads(capsys.readouterr().out)
    assert {figure["stage"] for figure in comparison["figures"]} == {"2 users", "5 to 12 requests/s"}
    assert all(figure["base"] == figure["new"] is not None for figure in comparison["figures"])
    stored = json.loads((sample / "summary.json").read_text())["stages"][0]["metrics"]
    median = next(figure for figure in comparison["figures"] if figure["name"] == "ttft_ms.p50")
    assert median["base"] == stored["ttft_ms"]["p50"]


def test_the_config_of_format_1_loads():
    config = load_config(SAMPLE_RESULTS / "config.yaml")
    assert [scenario.name for scenario in config.workload.scenarios] == ["chat", "rag"]
    assert [(stage.users, stage.rate, stage.to) for stage in config.load.stages] == [
        (2, None, None),
        (None, 5, 12),
    ]
