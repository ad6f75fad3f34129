import pytest

from llm_users.clients.detect import api_hint, detect_api
from llm_users.config import load_config
from llm_users.errors import InputError
from tests.support.mock import CLOSE, HANG, Mock, response

OPENAI = {"/v1/models": response(200, {"data": [{"id": "m"}]})}
TGI = {"/info": response(200, {"model_id": "m"})}
REFUSED, INVALID, MISSING = response(401, {"error": "no key"}), response(422), response(404)


def detect(url, progress=lambda _: None, **target):
    return detect_api(load_config(None, {"target": {"url": url, **target}}).target, progress)


def routes(answers):
    return lambda seen: answers.get(seen.path, MISSING)


@pytest.mark.parametrize(
    ("pages", "path", "api"),
    [
        (TGI | OPENAI, "", "tgi"),
        (TGI | OPENAI, "/v1", "tgi"),
        (TGI | OPENAI, "/v1/chat/completions", "openai-chat"),
        (OPENAI, "", "openai-chat"),
        (OPENAI, "/generate_stream", "tgi"),
        (OPENAI | {"/info": response(200, {"version": "1"})}, "", "openai-chat"),
        (OPENAI | {"/info": REFUSED}, "", "openai-chat"),
        (
            {"/info": response(200, {"model_id": "m", "model_type": {"embedding": {}}})},
            "",
            "openai-embeddings",
        ),
        ({"/info": response(200, {"model_id": "m", "model_type": {"reranker": {}}})}, "", "tei-rerank"),
    ],
)
def test_pages_tell_the_api_with_no_request_that_may_generate(pages, path, api):
    with Mock(pages=pages) as mock:
        assert detect(mock.url + path) == api
    assert not mock.posts
    assert "/health" not in [seen.path for seen in mock.requests]


@pytest.mark.parametrize(
    ("answers", "pages", "api"),
    [
        ({"/generate_stream": INVALID, "/v1/chat/completions": INVALID}, {}, "tgi"),
        ({"/generate_stream": [CLOSE]}, {}, "tgi"),
        ({"/generate_stream": [HANG]}, {}, "tgi"),
        ({"/generate_stream": INVALID}, {"/info": REFUSED}, "tgi"),
        ({"/generate_stream": INVALID}, {"/info": [HANG]}, "tgi"),
        ({"/": INVALID}, {}, "tgi"),
        ({"/v1/chat/completions": INVALID, "/": INVALID}, {}, "openai-chat"),
        ({"/generate_stream": response(403), "/v1/chat/completions": response(400)}, {}, "openai-chat"),
    ],
)
def test_a_server_without_pages_is_told_by_its_routes(answers, pages, api):
    with Mock(routes(answers), pages) as mock:
        assert detect(mock.url, timeout=2) == api
    assert {seen.body for seen in mock.posts} == {b"{}"}


@pytest.mark.parametrize(
    ("script", "pages", "words", "key"),
    [
        (MISSING, {}, "answers, but not as TGI", "target.api"),
        (REFUSED, {"/v1/models": REFUSED}, "answered 401: no key. Put the key", "target.api_key_env"),
        (
            [CLOSE],
            dict.fromkeys(("/info", "/v1/models", "/v2", "/health"), (CLOSE,)),
            "No answer",
            "target.url",
        ),
        (MISSING, {"/info": response(503)}, "was not ready after 0 s", ""),
    ],
)
def test_a_server_that_cannot_be_told_gets_one_message(script, pages, words, key):
    with Mock(script, pages) as mock, pytest.raises(InputError, match=words) as caught:
        detect(mock.url, ready_timeout=0)
    assert caught.value.key == key


@pytest.mark.parametrize("loading", ["/info", "/v1/models", "/health"])
def test_a_server_that_is_loading_is_waited_for(loading):
    with Mock(MISSING, {loading: response(503, {"error": "Loading model"})}) as mock:

        def loaded(wait):
            assert wait.reason == "status 503, Loading model"
            mock.pages = OPENAI | {"/health": response(200)}

        assert detect(mock.url, loaded) == "openai-chat"


def test_without_preflight_it_is_tgi_and_nothing_is_asked():
    with Mock(pages=OPENAI) as mock:
        assert detect(mock.url, preflight=False) == "tgi"
    assert not mock.connections


@pytest.mark.parametrize(
    ("pages", "api", "named"),
    [
        (OPENAI, "tgi", "openai-chat"),
        (TGI, "openai-chat", "tgi"),
        ({"/v2": response(200, {"extensions": []})}, "tgi", "triton-hf or triton-vllm or triton-trtllm"),
        (TGI | OPENAI, "openai-chat", None),
        (OPENAI, "openai-completions", None),
        (TGI, "tgi", None),
        ({}, "tgi", None),
    ],
)
def test_another_api_is_named_only_where_the_server_shows_no_sign_of_ours(pages, api, named):
    with Mock(pages=pages) as mock:
        hint = api_hint(load_config(None, {"target.url": mock.url, "target.api": api}), None)
    assert hint == (f" The server looks like one for {named}; set target.api to that." if named else "")
