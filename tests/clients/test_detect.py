import pytest

from llm_users.clients.detect import api_hint
from llm_users.config import load_config
from tests.support.mock import Mock, response

OPENAI = {"/v1/models": response(200, {"data": [{"id": "m"}]})}
TGI = {"/info": response(200, {"model_id": "m"})}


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
