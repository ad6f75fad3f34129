"""tritonclient's own gRPC client against the simulator."""

import json
import queue

import numpy as np
import pytest
import requests
import tritonclient.grpc as triton
import trustme
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from llm_users.simulator import words
from tests.support.simulator import Simulator


def connect(sim, **options):
    # gRPC's channels share their connections, so a new one could get the one that a fault has just reset.
    settings = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return triton.InferenceServerClient(sim.grpc_url.partition("://")[2], channel_args=settings, **options)


def tensors(shape, **values):
    inputs = []
    for name, value in values.items():
        array = np.array(value.encode(), object) if isinstance(value, str) else np.array(value)
        inputs.append(triton.InferInput(name, shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array.reshape(shape))
    return inputs


def stream(sim, model, inputs, headers=None, **options):
    """Every result or error of one request."""
    seen = []
    with connect(sim) as client:
        client.start_stream(lambda result, error: seen.append(error or result), headers=headers)
        client.async_stream_infer(model, inputs, **options)
        client.stop_stream()
    return seen


def texts(results):
    return [result.as_numpy("text_output")[0].decode() for result in results]


def finals(results):
    return [result.get_response().parameters["triton_final_response"].bool_param for result in results]


def vllm(count, **more):
    sampling = json.dumps({"max_tokens": count})
    return tensors([1], **{"text_input": "a b", "stream": True, "sampling_parameters": sampling} | more)


def trtllm(**more):
    return tensors([1, 1], text_input="a b", stream=True, max_tokens=np.int32(3), **more)


def test_describes_itself(sim):
    with connect(sim) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("hf")
        assert not client.is_model_ready("misspelt")
        assert client.get_server_metadata().name == "triton"
        for model in client.get_model_repository_index().models:
            config = client.get_model_config(model.name).config
            assert config.model_transaction_policy.decoupled == (model.name != "hf")
        inputs = client.get_model_metadata("hf").inputs
        assert [list(item.shape) for item in inputs if item.name == "max_length"] == [[-1, -1]] * 2
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*'misspelt' is not found"):
            client.get_model_config("misspelt")


def test_nemo_gives_text_and_logits_beyond_the_flow_control_window(sim):
    with connect(sim) as client:
        inputs = tensors([1, 1], prompts="héllo " * 50_000, max_length=40_000, output_logits=True)
        result = client.infer("hf", inputs)
    assert result.as_numpy("sentences").tolist() == [[words.text(40_000).encode()]]
    assert result.as_numpy("scores") is None
    chosen = result.as_numpy("logits")[0].argmax(axis=1)
    assert "".join(words.WORDS[index] for index in chosen) == words.text(40_000)
    assert sim.log()[-1]["input_tokens"] == 50_000


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("hf", tensors([1], prompts="a"), "INVALID_ARGUMENT.*unexpected shape"),
        ("hf", tensors([1, 1], prompts="a", max_length=np.int32(1)), "data-type is 'INT32'"),
        ("hf", tensors([1, 1], prompts="a", min_length=1), "unexpected inference input 'min_length'"),
        ("hf", tensors([1, 1], max_length=1), "missing required input"),
        ("vllm", vllm(1), "UNIMPLEMENTED.*decoupled"),
    ],
)
def test_refusals(sim, model, inputs, message):
    with connect(sim) as client, pytest.raises(InferenceServerException, match=message):
        client.infer(model, inputs)


def test_vllm_streams_deltas_and_counts(sim):
    flags = {f"return_{name}": True for name in ("finish_reason", "num_input_tokens", "num_output_tokens")}
    results = stream(sim, "vllm", vllm(40, **flags), request_id=words.PLACEHOLDER)
    assert texts(results) == [words.word(index) for index in range(40)]
    assert finals(results) == [False] * 39 + [True]
    assert [result.as_numpy("finish_reason")[0] for result in results] == [b"None"] * 39 + [b"length"]
    assert sum(result.as_numpy("num_output_tokens")[0] for result in results) == 40
    assert results[0].as_numpy("num_input_tokens").tolist() == 2
    assert results[0].get_response().id == words.PLACEHOLDER
    assert (sim.log()[-1]["api"], sim.log()[-1]["transport"]) == ("triton-vllm", "grpc")


def test_vllm_echoes_only_when_not_streaming(sim):
    assert texts(stream(sim, "vllm", vllm(2, stream=False))) == ["a b when rain"]
    (error,) = stream(sim, "vllm", vllm(2, exclude_input_in_output=False))
    assert "not allowed" in error.message()


def test_tensorrt_llm_echoes_unless_told(sim):
    assert texts(stream(sim, "ensemble", trtllm())) == ["a b when", " rain", " came"]
    assert texts(stream(sim, "ensemble", trtllm(exclude_input_in_output=True))) == [" when", " rain", " came"]


def test_bls_accumulates_and_sends_its_empty_end_only_on_request(sim):
    inputs = trtllm(exclude_input_in_output=True)
    unasked = stream(sim, "tensorrt_llm_bls", inputs)
    assert texts(unasked) == [" when", " when rain", " when rain came"]
    assert not any(finals(unasked))
    asked = stream(sim, "tensorrt_llm_bls", inputs, enable_empty_final_response=True)
    assert finals(asked) == [False, False, False, True]
    assert not asked[-1].get_response().outputs


def test_errors_come_in_a_message_unless_a_status_is_asked_for(sim):
    bad = vllm(1, sampling_parameters='{"max_new_tokens": 1}')
    (error,) = stream(sim, "vllm", bad)
    assert error.status() is None and "NoneType" in error.message()
    (error,) = stream(sim, "vllm", bad, headers={"triton_grpc_error": "true"})
    assert error.status() == "StatusCode.INTERNAL"
    (error,) = stream(sim, "misspelt", bad, headers={"triton_grpc_error": "true"})
    assert error.status() is None and "unknown model" in error.message()


def test_many_requests_share_a_call_and_outrun_the_window(sim):
    seen = []
    with connect(sim) as client:
        client.start_stream(lambda result, error: seen.append(error or result))
        for number in range(20):
            client.async_stream_infer("vllm", vllm(150), request_id=str(number))
        client.stop_stream()
    for number in range(20):
        own = [result for result in seen if result.get_response().id == str(number)]
        assert "".join(texts(own)) == words.text(150)


def test_a_cancel_frees_the_slot(simulator):
    sim = simulator("--slots", 1, "--ttft-ms", 0, "--tpot-ms", 60_000)
    seen = queue.Queue()
    with connect(sim) as client:
        client.start_stream(lambda result, error: seen.put(error or result))
        client.async_stream_infer("vllm", vllm(5))
        seen.get(timeout=30)
        assert "tgi_batch_current_size 1" in requests.get(sim.url + "/metrics").text
        client.stop_stream(cancel_requests=True)
        assert texts(stream(sim, "vllm", vllm(1))) == [" when"]
    assert [(line["outcome"], line["output_tokens"]) for line in sim.log()] == [("cancelled", 1), ("ok", 1)]


def test_faults(simulator):
    statuses = {"429": "RESOURCE_EXHAUSTED", "503": "UNAVAILABLE", "cut": "INTERNAL", "reset": "UNAVAILABLE"}
    kinds = [*statuses, "overloaded", "error", "empty"]
    sim = simulator("--ttft-ms", 0, "--tpot-ms", 1, *(f"--fault={kind}=0.142857142" for kind in kinds))
    met = set()
    while met != set(kinds):
        seen = stream(sim, "vllm", vllm(4))
        line = sim.log()[-1]
        met.add(kind := line["error"])
        assert line["outcome"] == "failed"
        if kind in statuses:
            assert seen[-1].status() == f"StatusCode.{statuses[kind]}"
        elif kind == "error":
            assert texts(seen[:-1]) == [" when", " rain"] and "out of memory" in seen[-1].message()
        elif kind == "overloaded":
            assert [error.message() for error in seen] == ["Exceeds maximum queue size"]
        else:
            assert seen == []


def test_tls_and_a_key_on_both_ports(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    flags = ("--tls-cert", tmp_path / "cert.pem", "--api-key-env", "KEY", "--ttft-ms", 0, "--tpot-ms", 0)
    key = {"authorization": "Bearer made-up"}
    with Simulator(*flags, env={"KEY": "made-up"}) as sim:
        assert sim.url.startswith("https://") and sim.grpc_url.startswith("grpcs://")
        body = {"inputs": "a " * 100_000, "parameters": {"max_new_tokens": 3}}
        with pytest.raises(requests.exceptions.SSLError):
            requests.get(sim.url + "/health")
        assert requests.get(sim.url + "/health", verify=ca).status_code == 200
        refused = requests.post(sim.url + "/generate", json=body, verify=ca)
        assert (refused.status_code, refused.content) == (401, b"")
        assert requests.post(sim.url + "/tokenize", json=body, verify=ca).status_code == 401
        reply = requests.post(sim.url + "/generate_stream", json=body, verify=ca, headers=key)
        assert reply.text.count("data: ") == 3

        with connect(sim, ssl=True, root_certificates=ca) as client:
            inputs = tensors([1, 1], prompts="a", max_length=1)
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.infer("hf", inputs)
            assert client.infer("hf", inputs, headers=key).as_numpy("sentences")[0, 0] == b" when"
        assert [line["error"] for line in sim.log()] == ["401", None, "401", None]
