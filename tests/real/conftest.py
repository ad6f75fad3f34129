"""Real servers, each started once for the session. `python tests/real/servers/install.py` installs them."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.real.servers import install, launch, openai_like
from tests.support.needs import need


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    need(path, "Chromium is not installed")
    quiet = [f"--disable-{each}" for each in ("background-networking", "component-update", "sync", "quic")]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


def start(recipe, launcher, tmp_path_factory):
    need(install.is_installed(recipe), f"{recipe.__name__} is missing: run tests/real/servers/install.py")
    with launcher(tmp_path_factory.mktemp(recipe.__name__)) as server:
        yield server


@pytest.fixture(scope="session")
def nemo_server(tmp_path_factory):
    """Triton running NeMo's HuggingFaceLLMDeploy with distilgpt2, as the model `hf`."""
    yield from start(install.nemo, launch.nemo, tmp_path_factory)


@pytest.fixture(scope="session")
def stream_server(tmp_path_factory):
    """Triton running stand-ins for the models `vllm`, `ensemble` and `tensorrt_llm_bls`."""
    yield from start(install.triton, launch.stream_models, tmp_path_factory)


@pytest.fixture(scope="session")
def openai_server(tmp_path_factory):
    """SmolLM2 on llama.cpp, or on `transformers serve` where micromamba was missing."""
    if install.is_installed(install.transformers_serve) and not install.is_installed(install.llama_cpp):
        yield from start(install.transformers_serve, openai_like.transformers_serve, tmp_path_factory)
    else:
        yield from start(install.llama_cpp, openai_like.llama_cpp, tmp_path_factory)
