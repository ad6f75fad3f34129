"""`llm-users query` and `query_llm`, against the simulator."""

import json
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llm_users import query_llm
from llm_users.cli import main
from llm_users.cli.query import parse
from llm_users.clients.query import QueryError, query_target
from llm_users.errors import InputError
from llm_users.simulator.words import WORDS, text
from tests.support.mock import DONE, Mock, chat, response, stream
from tests.support.simulator import Simulator


@pytest.fixture(scope="module")
def sim():
    with Simulator("--ttft-ms", 20, "--tpot-ms", 25, "--log-prompts") as server:
        yield server


@pytest.fixture(params=["url", "grpc_url"])
def url(request, sim):
    return getattr(sim, request.param)


@pytest.fixture
def query(capsys):
    def run(*words):
        try:
            status = main(["query", *map(str, words)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_nemos_defaults_are_sent_and_its_dict_is_printed(query, sim, url):
    status, out, _ = query("-u", url.removeprefix("http://"), "-mn", "hf", "-p", "Hello")
    created = int(re.search(r"'created': (\d+)", out)[1])
    expected = {"id": f"cmpl-{created}", "object": "text_completion", "created": created, "model": "hf"}
    assert (status, out) == (0, f"{expected | {'choices': [{'text': np.array([[text(128)]])}]}}\n")
    sampling = {"max_length": 128, "top_k": 1, "top_p": 0.0, "temperature": 1.0}
    assert sim.log()[-1]["params"] == sampling | {"output_logits": False, "output_scores": False}


def test_a_url_with_no_port_means_what_it_does_to_nemo():
    args = parse(["--model", "hf", "-p", "x"])
    assert (args.url, args.model_name, args.init_timeout) == ("0.0.0.0", "hf", 60)
    assert query_target({"url": args.url}).url == "http://0.0.0.0:8000"
    assert query_target({"url": "http://triton.test"}).url == "http://triton.test:8000"


def test_json_has_the_arrays_and_the_timings(query, sim, url):
    flags = ["-mol", 2, "-tk", 5, "-tpp", 0.5, "-t", 0.25, "-ol", "-os", "--json"]
    answer = json.loads(query("-u", url, "-mn", "hf", "-p", "Hello", *flags)[1])
    assert answer["choices"] == [{"text": [[text(2)]]}]
    assert np.shape(answer["logits"]) == np.shape(answer["scores"]) == (1, 2, len(WORDS))
    assert answer["ttft_ms"] is None
    assert answer["e2e_ms"] > 20
    assert [sim.log()[-1]["params"][name] for name in ("top_k", "top_p", "temperature")] == [5, 0.5, 0.25]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_file_is_sent_whole(query, sim, tmp_path, encoding):
    (path := tmp_path / "prompt.txt").write_bytes("Café au lait\r\nplease\r\n".encode(encoding))
    assert query("-u", sim.url, "-mn", "hf", "-pf", path, "-mol", 1)[0] == 0
    assert sim.log()[-1]["prompt"] == "Café au lait\nplease\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--api triton-hf -p x", "--model_name"),
        ("-mn hf", "--prompt"),
        ("-mn hf -p x -pf y", "not allowed"),
        ("-mn hf -pf missing.txt", "missing.txt"),
        ("-mn hf -p x -mol 0", "at least 1"),
        ("-mn hf -p x -t nan", "--temperature"),
        ("-mn hf -p x -it -1", "--init_timeout"),
        ("-mn hff -p x", "Did you mean hf?"),
        ("--api triton-hf -mn vllm -p x", "Set --api to triton-vllm"),
        ("--api tgi -p x -ol", "only NeMo"),
    ],
)
def test_bad_input_gives_status_2_and_the_fix(query, sim, flags, words):
    status, out, err = query("-u", sim.url, *flags.split())
    assert (status, out) == (2, "")
    assert words in err


def test_the_api_is_found_and_a_models_name_means_triton_where_there_is_one(query, sim):
    for flags, api in ([], "tgi"), (["-mn", "vllm"], "triton-vllm"):
        status, _, err = query("-u", sim.url, *flags, "-p", "x", "-mol", 2)
        assert (status, sim.log()[-1]["api"]) == (0, api)
        assert f"The API is {api}" in err
    pages = {"/v1/models": response(200, {"data": [{"id": "m"}]})}
    with Mock(stream(chat("Hi"), chat(finish="stop"), DONE), pages) as mock:
        assert query("-u", mock.url, "-mn", "m", "-p", "x")[0] == 0
    assert [seen.path for seen in mock.posts] == ["/v1/chat/completions"]


def test_a_server_error_gives_status_1(query, url):
    status, out, err = query("-u", url, "-mn", "hf", "-p", "")
    assert (status, out) == (1, "")
    assert err.startswith("error: server_error: An error occurred: ")


def test_a_dead_server_is_waited_for_until_init_timeout(query):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        status, _, err = query("-u", f"127.0.0.1:{held.getsockname()[1]}", "-mn", "hf", "-p", "x", "-it", 0.2)
    assert status == 2
    assert "Waiting for the server" in err
    assert re.search(r"not ready after 0.2 s: Cannot connect.*--init_timeout", err)


def test_a_server_that_starts_late_is_queried(simulator):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
    starter = threading.Timer(0.2, simulator, ("--port", port))
    starter.start()
    try:
        assert query_llm(f"127.0.0.1:{port}", "hf", ["x"], 2)["choices"][0]["text"] == text(2)
    finally:
        starter.join()


@pytest.mark.parametrize(
    "api",
    [
        "tgi",
        "openai-responses",
        "anthropic-messages",
        "openai-chat",
        "openai-completions",
        "triton-vllm",
        "triton-trtllm",
    ],
)
def test_another_api_streams_with_only_the_typed_sampling_flags(query, sim, api):
    status, out, _ = query("--api", api, "-u", sim.url, "-p", "Hello", "-mol", 4, "-t", 0.5)
    assert status == 0
    assert re.fullmatch(rf"{text(4)}\n\nTTFT [\d.]+ ms, TPOT [\d.]+ ms, e2e [\d.]+ ms, 4 \w+\n", out)
    sent = json.dumps(sim.log()[-1]["params"])
    assert '"temperature": 0.5' in sent
    assert "top_" not in sent


def test_reasoning_is_shown_apart_from_the_answer(query):
    with Mock(stream(chat(reasoning="Hm."), chat("Yes."), chat(finish="stop"), DONE)) as mock:
        flags = ["--api", "openai-chat", "-u", mock.url, "-mn", "m", "-p", "x"]
        assert re.match(r"Hm\.\n\nYes\.\n\nTTFT [\d.]+ ms, first answer [\d.]+ ms", query(*flags)[1])
        assert json.loads(query(*flags, "--json")[1])["choices"] == [{"text": "Yes.", "reasoning": "Hm."}]


@pytest.mark.parametrize("api", ["openai-embeddings", "nonsense"])
def test_an_api_that_gives_no_text_for_a_prompt_is_refused(query, sim, api):
    status, _, err = query("--api", api, "-u", sim.url, "-p", "x")
    assert (status, "anthropic-messages" in err, "rerank" in err) == (2, True, False)


def test_another_api_prints_json_too(query, sim):
    answer = json.loads(query("--api", "tgi", "-u", sim.url, "-p", "Hello", "-mol", 4, "--json")[1])
    assert (answer["choices"][0]["text"], answer["output_tokens"]) == (text(4), 4)
    assert answer["ttft_ms"] > 19


def test_a_streams_text_cannot_drive_the_terminal_and_its_failure_is_told(query):
    with Mock(stream(chat("\x1b[2Jhi"), chat(finish="stop"), DONE)) as mock:
        flags = ["--api", "openai-chat", "-u", mock.url, "-mn", "m", "-p", "x"]
        assert query(*flags)[1].startswith("\\x1b[2Jhi\n")
        for code, expected in ((500, 1), (401, 2)):
            mock.script = response(code, {"error": "nope"})
            status, _, err = query(*flags)
            assert (status, f"http_{code}: nope" in err) == (expected, True)


def test_query_llm_sends_a_batch(url):
    answer = query_llm(url, "hf", ["a", "b c", "é"], max_output_len=3, top_k=np.int64(2), output_scores=True)
    assert answer["choices"][0]["text"].tolist() == [[text(3)]] * 3
    assert (answer["scores"].shape, answer["scores"].dtype) == ((3, 3, len(WORDS)), np.float32)
    assert answer["scores"].argmax(axis=2).tolist() == [[0, 1, 2]] * 3
    assert "logits" not in answer


def test_query_llm_raises_what_went_wrong(url):
    with pytest.raises(QueryError, match="batch-size must be <= 8"):
        query_llm(url, "hf", ["x"] * 9)
    with pytest.raises(InputError, match="top_k"):
        query_llm(url, "hf", ["x"], top_k="many")
    with pytest.raises(InputError, match="one or more strings"):
        query_llm(url, "hf", [])


def test_query_llm_may_be_called_from_many_threads(url):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda count: query_llm(url, "hf", ["x"], count), range(1, 17))
        assert [answer["choices"][0]["text"] for answer in answers] == [text(count) for count in range(1, 17)]


def test_query_llm_leaves_the_process_as_it_was(sim):
    code = (
        "import sys, llm_users, gevent.monkey\n"
        "llm_users.query_llm(sys.argv[1], 'hf', ['x'], 1)\n"
        "print({'locust', 'grpc'} & set(sys.modules), gevent.monkey.is_anything_patched())"
    )
    done = subprocess.run([sys.executable, "-c", code, sim.grpc_url], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set() False\n", "")
