"""`llm-users init` tells real servers apart."""

import pytest

from llm_users.cli import main
from llm_users.config import load_config

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("fixture", "address", "flags", "api"),
    [
        ("openai_server", "url", [], "openai-chat"),
        ("nemo_server", "url", ["--set", "target.model=hf"], "triton-hf"),
        ("nemo_server", "grpc_url", ["--set", "target.model=hf"], "triton-hf"),
        ("stream_server", "url", [], "triton-vllm"),
    ],
)
def test_the_api_is_detected(request, fixture, address, flags, api, tmp_path, monkeypatch):
    url = getattr(request.getfixturevalue(fixture), address)
    monkeypatch.chdir(tmp_path)
    assert main(["init", url, *flags]) == 0
    target = load_config("load-test.yaml").target
    assert (target.api, target.url) == (api, url)
    assert target.model
