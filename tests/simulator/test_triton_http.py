import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_users.simulator import words
from tests.support.simulator import events


def infer(sim, prompts, max_length):
    shape = [len(prompts), 1]
    inputs = [
        {"name": "prompts", "shape": shape, "datatype": "BYTES", "data": prompts},
        {"name": "max_length", "shape": shape, "datatype": "INT64", "data": [[max_length]] * len(prompts)},
    ]
    return requests.post(sim.url + "/v2/models/hf/infer", json={"inputs": inputs})


def generate(sim, model, action="generate_stream", **body):
    return requests.post(f"{sim.url}/v2/models/{model}/{action}", json=body)


def test_describes_itself(sim):
    def get(path):
        return requests.get(f"{sim.url}/v2{path}")

    ready = ("", "/health/live", "/health/ready", "/models/hf/ready", "/models/hf/versions/1/ready")
    assert {get(path).status_code for path in ready} == {200}
    assert (get("/models/no/ready").status_code, get("/models/no/config").status_code) == (400, 404)
    config = get("/models/hf/config").json()
    assert config["max_batch_size"] == 8
    assert config["input"][0] == {
        "name": "prompts",
        "data_type": "TYPE_STRING",
        "dims": [-1],
        "optional": False,
    }
    assert get("/models/vllm").json()["inputs"][0] == {
        "name": "text_input",
        "datatype": "BYTES",
        "shape": [1],
    }


def test_json_tensors(sim):
    assert infer(sim, ["a", "b c"], 2).json() == {
        "model_name": "hf",
        "model_version": "1",
        "outputs": [{"name": "sentences", "datatype": "BYTES", "shape": [2, 1], "data": [" when rain"] * 2}],
    }
    assert (sim.log()[-1]["input_tokens"], sim.log()[-1]["output_tokens"]) == (3, 4)
    assert "batch-size must be <= 8" in infer(sim, ["a"] * 9, 2).json()["error"]


def test_binary_tensors(sim):
    raws = {"prompts": b"\x02\0\0\0hi", "max_length": struct.pack("<q", 2), "output_scores": b"\x01"}
    inputs = [
        {"name": name, "datatype": datatype, "shape": [1, 1], "parameters": {"binary_data_size": len(raw)}}
        for (name, raw), datatype in zip(raws.items(), ("BYTES", "INT64", "BOOL"), strict=True)
    ]
    outputs = [
        {"name": name, "parameters": {"binary_data": True}} for name in ("sentences", "logits", "scores")
    ]
    head = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
    body, headers = head + b"".join(raws.values()), {"Inference-Header-Content-Length": str(len(head))}
    reply = requests.post(sim.url + "/v2/models/hf/infer", body, headers=headers)
    split = int(reply.headers["Inference-Header-Content-Length"])
    sentences, scores = json.loads(reply.content[:split])["outputs"]
    assert (sentences["parameters"], scores["shape"]) == ({"binary_data_size": 14}, [1, 2, 32])
    assert reply.content[split : split + 14] == b"\x0a\0\0\0 when rain"
    assert len(reply.content) == split + 14 + 2 * 32 * 4
    assert requests.post(sim.url + "/v2/models/hf/infer", body[:-3], headers=headers).status_code == 400


@pytest.mark.parametrize(("prompt", "max_length"), [("a", 0), ("", 1), ("a " * 11, 1)])
def test_nemo_fails_under_200(strict, prompt, max_length):
    reply = infer(strict, [prompt], max_length)
    assert reply.status_code == 200 and reply.json()["outputs"][0]["data"][0].startswith(
        "An error occurred: "
    )
    assert strict.log()[-1]["outcome"] == "failed"
    assert infer(strict, ["fine", prompt], max_length).status_code == 500


def test_old_releases_echo(strict):
    assert generate(strict, "hf", "generate", prompts="a b", max_length=1).json()["sentences"] == "a b when"
    assert "exclude_input_in_output" not in requests.get(strict.url + "/v2/models/ensemble/config").text
    reply = generate(strict, "ensemble", text_input="a b", max_tokens=2, stream=True)
    assert [event["text_output"] for event in events(reply.text)] == ["a b when", " rain"]


def test_a_batch_has_its_first_requests_length_and_shares_its_failure(simulator):
    sim = simulator("--slots", 1, "--ttft-ms", 0, "--tpot-ms", 5)

    def queued_together(*asks):
        blocker = requests.post(
            sim.url + "/generate_stream",
            json={"inputs": "a", "parameters": {"max_new_tokens": 10**5}},
            stream=True,
        )
        with ThreadPoolExecutor(len(asks)) as pool, blocker:
            replies = []
            for ask in asks:
                replies.append(pool.submit(infer, sim, *ask))
                while f"tgi_queue_size {len(replies)}\n" not in requests.get(sim.url + "/metrics").text:
                    time.sleep(0.002)
        return [reply.result() for reply in replies]

    replies = queued_together((["a"], 2), (["b"], 12), (["c"] * 6, 6), (["the ninth prompt"], 5))
    assert [reply.json()["outputs"][0]["data"][0] for reply in replies] == [
        words.text(n) for n in (2, 2, 2, 5)
    ]
    assert sim.log()[-1]["e2e_ms"] - sim.log()[-1]["queue_ms"] >= 4 * 5
    assert [reply.status_code for reply in queued_together((["a"], 2), ([""], 2))] == [500, 500]


def test_vllm_streams_flat_events_with_no_end_marker(sim):
    parameters = {"stream": True, "max_tokens": 2, "return_num_output_tokens": True}
    reply = generate(sim, "vllm", text_input="a", parameters=parameters)
    event = 'data: {"model_name":"vllm","model_version":"1","num_output_tokens":1,"text_output":"%s"}\n\n'
    assert reply.text == event % " when" + event % " rain"


def test_the_forms_of_an_error(sim, simulator):
    assert generate(sim, "no", text_input="a").status_code == 404
    assert generate(sim, "vllm", "infer", inputs=[]).status_code == 501
    assert "invalid type" in generate(sim, "vllm", text_input="a", stop=["a"]).json()["error"]
    several = generate(sim, "vllm", "generate", text_input="a", stream=True)
    assert several.status_code == 200 and "error" in several.json()
    at_first = generate(sim, "vllm", text_input="a", unknown=1)
    assert at_first.status_code == 400 and "NoneType" in events(at_first.text)[0]["error"]
    later = generate(simulator("--fault", "error=1", "--tpot-ms", 0), "vllm", text_input="a", stream=True)
    assert later.status_code == 200 and ["error" in event for event in events(later.text)] == [False] * 8 + [
        True
    ]


_NAMES = (
    "inputs parameters max_new_tokens stop truncate stream prompt messages role content max_tokens model "
    "prompts max_length text_input sampling_parameters stop_words name datatype shape data outputs"
)
_KEYS = st.sampled_from(_NAMES.split())
_VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1, 3, 10**30, 0.5, "", "a b", "{}", "BYTES", "prompts"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=4,
)
_GOOD = {
    "/": {"inputs": "a"},
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v2/models/hf/infer": {
        "inputs": [{"name": "prompts", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}]
    },
    "/v2/models/hf/generate": {"prompts": "a"},
    "/v2/models/vllm/generate_stream": {"text_input": "a"},
    "/v2/models/ensemble/generate_stream": {"text_input": "a", "max_tokens": 2},
}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(_GOOD)), st.dictionaries(_KEYS, _VALUES, max_size=2))
def test_any_body_gets_an_answer(strict, path, changes):
    assert requests.post(strict.url + path, json=_GOOD[path] | changes).status_code in (
        200,
        400,
        404,
        422,
        500,
    )
