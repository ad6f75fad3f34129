"""What is found out about a Triton server before a run."""

import time

import pytest

from llm_users.clients import check_server
from llm_users.clients.apis.triton import checks
from llm_users.clients.apis.triton.checks import WrongBackendError
from llm_users.config import Target
from llm_users.errors import InputError
from tests.support.grpc_mock import GrpcMock, status
from tests.support.mock import Mock, response
from tests.support.simulator import Simulator

CONFIG = "/v2/models/m/config"
UNKNOWN = response(404, {"error": "Request for unknown model: 'm' is not found"})
RESTRICTED = response(403, {"error": "This API is restricted"})
NEMO = response(
    200,
    {"max_batch_size": 8, "input": [{"name": "prompts"}, {"name": "max_length", "data_type": "TYPE_INT64"}]},
)


@pytest.fixture(scope="module")
def sim():
    with Simulator() as server:
        yield server


@pytest.fixture(params=["url", "grpc_url"])
def url(request, sim):
    return getattr(sim, request.param)


def check(url, api="triton-hf", progress=lambda _: None, **fields):
    return check_server(Target(url=url, api=api, **fields), progress)


@pytest.mark.parametrize(
    ("api", "model"), [("triton-hf", "hf"), ("triton-vllm", "vllm"), ("triton-trtllm", "ensemble")]
)
def test_the_model_is_found_and_nothing_is_generated(sim, url, api, model):
    server = check(url, api)
    assert (server.model, server.warnings) == (model, [])
    assert sim.log() == []


def test_a_misspelt_model_is_reported_at_once(url):
    began = time.monotonic()
    with pytest.raises(InputError, match=r"has no model vlm .* Did you mean vllm\?"):
        check(url, "triton-vllm", model="vlm")
    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": "vllm"}, "Set target.api to triton-vllm"),
        ({"params": {"temprature": 1}}, "Did you mean temperature"),
        ({"params": {"repetition_penalty": 1}}, "no input called repetition_penalty"),
        ({"params": {"top_k": 0.5}}, "top_k of the model hf is INT64"),
        ({"params": {"top_k": True}}, "is INT64"),
        ({"params": {"output_logits": "no"}}, "is BOOL"),
        ({"params": {"temperature": {"a": 1}}}, "is FP32"),
    ],
)
def test_what_the_model_cannot_take_is_refused(url, fields, words):
    with pytest.raises(InputError, match=words):
        check(url, **fields)


def test_ignore_eos_is_not_dropped_in_silence(sim):
    assert "ignore_eos does nothing" in check(sim.url, ignore_eos=True).warnings[0]


def test_a_model_that_is_not_decoupled_cannot_stream():
    config = {"input": [{"name": "text_input"}, {"name": "max_tokens", "data_type": "TYPE_INT32"}]}
    with Mock(pages={CONFIG: response(200, config)}) as mock:
        with pytest.raises(InputError, match="not deployed as decoupled"):
            check(mock.url, "triton-trtllm", model="m")
        assert check(mock.url, "triton-trtllm", model="m", stream=False).model == "m"


@pytest.mark.parametrize("wire", ["url", "grpc_url"])
def test_a_waking_server_is_waited_for(simulator, wire):
    with pytest.raises(InputError, match="was not ready after"):
        check(getattr(simulator("--wake-up", 600), wire), model="hf", ready_timeout=0.1)


def test_a_model_that_is_loading_is_waited_for():
    configs, told = iter([UNKNOWN, UNKNOWN, NEMO]), []
    with Mock(response(200, [{"name": "m", "state": "LOADING"}]), {CONFIG: lambda _: next(configs)}) as mock:
        assert check(mock.url, model="m", progress=told.append).details["config"]["max_batch_size"] == 8
    assert "m is loading" in told[0]


def test_a_model_that_failed_to_load_is_reported_with_the_reason():
    index = response(200, [{"name": "m", "state": "UNAVAILABLE", "reason": "out of memory"}])
    with Mock(index, {CONFIG: UNKNOWN}) as mock, pytest.raises(InputError, match="out of memory"):
        check(mock.url, model="m")


def test_a_server_without_the_routes_is_still_tested():
    with Mock(response(404)) as http, GrpcMock() as grpc:
        for url in (http.url, grpc.url):
            assert "usual inputs" in check(url, model="m").warnings[0]
            with pytest.raises(InputError, match=r"Set target\.model"):
                check(url)


def test_a_refused_key_is_reported():
    with Mock(pages={CONFIG: response(401)}) as http, GrpcMock(pages={"ModelConfig": [status(16)]}) as grpc:
        for url in (http.url, grpc.url):
            with pytest.raises(InputError, match="api_key_env"):
                check(url, model="m")


def test_a_model_of_another_backend_has_an_error_of_its_own(sim):
    with pytest.raises(WrongBackendError, match="triton-vllm"):
        check(sim.url, model="vllm")


def test_the_wrong_scheme_for_the_port_is_explained(sim):
    with pytest.raises(InputError, match="http://"):
        check(sim.url.replace("http", "grpc"), model="hf")
    with pytest.raises(InputError, match="grpc://"):
        check(sim.grpc_url.replace("grpc", "http"), model="hf")


def test_metrics_are_found_on_their_usual_port_and_name_a_model_that_the_index_hides(monkeypatch):
    page = response(200, b'nv_inference_count{model="m",version="1"} 0\n')
    with Mock(RESTRICTED, {CONFIG: NEMO}) as triton, Mock(pages={"/metrics": page}) as metrics:
        assert check(triton.url, model="m").metrics_url is None
        monkeypatch.setattr(checks, "METRICS_PORTS", {triton.port: metrics.port})
        server = check(triton.url)
        assert (server.model, server.metrics_url) == ("m", f"{metrics.url}/metrics")
        asked = len(metrics.requests)
        assert check(triton.url, model="m", metrics_url=False).metrics_url is None
        assert len(metrics.requests) == asked
