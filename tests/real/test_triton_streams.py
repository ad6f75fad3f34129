"""Decoupled models on real Triton, which follow the contracts of the vLLM and TensorRT-LLM backends."""

from contextlib import closing
from itertools import accumulate
from statistics import mean

import pytest

from llm_users.clients import Client, check_server
from llm_users.config import Target
from llm_users.datatypes.request import Request
from tests.support.clients import count_words

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
every_wire = pytest.mark.parametrize(
    ("wire", "client"), [("url", "fast"), ("grpc_url", "fast"), ("grpc_url", "stock")]
)


def peak(log):
    changes = sorted([(entry["began"], 1) for entry in log] + [(entry["ended"], -1) for entry in log])
    return max(accumulate(change for _, change in changes))


def connect(server, wire, client, model, **fields):
    api = "triton-vllm" if model == "vllm" else "triton-trtllm"
    target = Target(api=api, url=getattr(server, wire), model=model, client=client, **fields)
    info = check_server(target)
    assert info.warnings == []
    return closing(Client(target, info, count_words))


@every_wire
@pytest.mark.parametrize("flags", [(), ("--processes", 2)], ids=["one process", "two workers"])
def test_200_streams_overlap_and_count_right(runs, stream_server, wire, client, flags):
    before, users = len(stream_server.log()), 200 if client == "fast" else 30
    total = 2 * users
    target = {"client": client, "params": {"wait_for": users, "seed": before}}
    workload, load = {"input_tokens": 30, "output_tokens": 10}, {"users": users, "requests": total}
    config = runs.config(getattr(stream_server, wire), "triton-vllm", target, workload, load=load)
    run = runs.locust(config, *flags).wait(0)
    log, metrics = stream_server.log(before + total)[before:], run.summary["metrics"]
    assert run.summary["requests"]["ok"] == len(log) == total
    assert peak(log) == users
    assert {(entry["outcome"], entry["output_tokens"]) for entry in log} == {("ok", 10)}
    counts = {(each["input_tokens"], each["output_tokens"], each["counted_by"]) for each in run.records}
    assert counts == {(30, 10, "server")}
    assert len({record["worker"] for record in run.records}) == (2 if flags else 1)
    gaps = total * 9 - sum(len(record.get("late_gaps", ())) for record in run.records)
    assert metrics["itl_ms"]["count"] == int(run.rows["ITL", "default"]["Request Count"]) == gaps
    assert metrics["ttft_ms"]["min"] >= 200
    assert metrics["tpot_ms"]["mean"] == pytest.approx(mean(entry["tpot_ms"] for entry in log), rel=0.25)


@every_wire
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("model", ["vllm", "ensemble", "tensorrt_llm_bls"])
def test_each_contract_gives_the_new_text_alone(stream_server, wire, client, model, streamed):
    params = {"temperature": 0.5} | ({} if model == "vllm" else {"seed": 7, "stop_words": ["x", "y"]})
    with connect(stream_server, wire, client, model, stream=streamed, params=params) as sender:
        record = sender.send(Request("Is this prompt repeated?", 3))
    assert (record.message, record.text, record.output_tokens) == (None, " t0 t1 t2", 3)
    assert len(record.gaps_ms) == 2 * streamed


@every_wire
def test_a_cancel_reaches_the_model_and_an_error_reaches_us(stream_server, wire, client):
    with connect(stream_server, wire, client, "vllm") as sender:
        before = len(stream_server.log())
        abandoned = sender.send(Request("x", 1000, abandon_after=1))
        assert (abandoned.error, stream_server.log(before + 1)[-1]["outcome"]) == ("abandoned", "cancelled")
        failed = sender.send(Request("fail", 10))
        assert (failed.error, failed.message) == ("server_error", "the engine is dead")
        large = sender.send(Request("word " * 300_000, 2))
        assert (large.status, large.input_tokens) == ("ok", 300_000)
        assert sender.send(Request("x", 2, model="missing")).error in ("unknown_model", "http_404")
        if (wire, client) == ("grpc_url", "fast"):
            assert failed.connect_ms is large.connect_ms is None
