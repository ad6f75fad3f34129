"""Start the servers with OpenAI's routes that install.py installed, and Prometheus."""

import contextlib
import ctypes
import json
import os
import secrets
import subprocess
from pathlib import Path

from tests.real.servers.install import HERE, ROOT
from tests.real.servers.launch import HOST, Server, free_ports, running

SMOL = ROOT / "llama_cpp/model"
_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def own_network():
    """Move this thread, and all that it starts, to a network with nothing but loopback. Needs root."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as home:
        if libc.unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def llama_server(folder, model, *flags, tokenizer=SMOL):
    (port,) = free_ports(1)
    command = [ROOT / "llama_cpp/server/bin/llama-server", "-m", model, "--alias", "smollm2", "--metrics"]
    command += ["--host", HOST, "--port", port, "--offline", "--no-webui", "-t", 1, *flags]
    with running(command, folder, port, "/health", MKL_NUM_THREADS="1"):
        url = f"http://{HOST}:{port}"
        yield Server(url, "smollm2", str(tokenizer), metrics_url=f"{url}/metrics")


def llama_cpp(folder, *flags):
    return llama_server(folder, ROOT / "llama_cpp/model.gguf", "-c", 4096, "-np", 2, *flags)


def llama_cpp_with_tools(folder):
    """The model's own template drops them."""
    return llama_cpp(folder, "--chat-template-file", HERE / "tools.jinja")


def agent_model(folder):
    """Make the model that always reasons and calls a tool, and give its file."""
    command = [
        ROOT / "llama_cpp/converter/bin/python",
        HERE / "make_agent_gguf.py",
        SMOL,
        folder / "agent.gguf",
    ]
    subprocess.run(command, check=True)
    return command[-1]


def llama_cpp_agent(folder):
    return llama_server(folder, agent_model(folder), "-np", 1, "--chat-template-file", HERE / "tools.jinja")


def embedder(folder):
    home = ROOT / "encoders"
    return llama_server(folder, home / "embedder.gguf", "--embeddings", tokenizer=home / "embedder")


def ranker(folder):
    home = ROOT / "encoders"
    return llama_server(folder, home / "ranker.gguf", "--reranking", tokenizer=home / "ranker")


@contextlib.contextmanager
def transformers_serve(folder):
    home = ROOT / "transformers_serve"
    (port,) = free_ports(1)
    command = [home / "bin/transformers", "serve", home / "model", "--host", HOST, "--port", port]
    command += ["--device", "cpu", "--dtype", "float32", "--max-model-len", 2048]
    with running(command, folder, port, "/health"):
        yield Server(f"http://{HOST}:{port}", str(home / "model"), str(home / "model"))


@contextlib.contextmanager
def dynamo(folder, blocks=16384, slots=16, speed=0.25):
    """The frontend and its mocker, which caches `blocks` of 16 tokens.

    Some of its ports listen on every address, so start it inside `own_network`.
    """
    (port,) = free_ports(1)
    python = ROOT / "dynamo/bin/python"
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
    variables = dict.fromkeys(hosts, HOST) | {"DYN_FILE_KV": str(folder / "kv"), "HOME": str(folder)}
    planes = ["--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq"]
    frontend = [python, "-m", "dynamo.frontend", *planes, "--http-host", HOST, "--http-port", port]
    mocker = [python, "-m", "dynamo.mocker", *planes, "--model-path", SMOL, "--model-name", "smollm2"]
    mocker += ["--block-size", 16, "--max-num-seqs", slots, "--max-model-len", 8192]
    mocker += ["--num-gpu-blocks-override", blocks, "--speedup-ratio", speed]
    with (
        running([*frontend, "--enable-anthropic-api"], folder, port, "/v1/models", **variables),
        running(mocker, folder, port, "/v1/models", "smollm2", **variables),
    ):
        url = f"http://{HOST}:{port}"
        yield Server(url, "smollm2", str(SMOL), metrics_url=f"{url}/metrics")


@contextlib.contextmanager
def ollama(folder, model=ROOT / "llama_cpp/model.gguf", template=None, context=256):
    """Beyond its context, it cuts a prompt without a word."""
    (port,) = free_ports(1)
    program = ROOT / "ollama/server/bin/ollama"
    variables = {"HOME": str(folder), "OLLAMA_HOST": f"{HOST}:{port}", "OLLAMA_NO_CLOUD": "1"}
    variables |= {"OLLAMA_CONTEXT_LENGTH": str(context), "OLLAMA_NUM_PARALLEL": "1"}
    template = f'TEMPLATE """{template.read_text()}"""\n' if template else ""
    (folder / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_thread 1\n{template}")
    with running([program, "serve"], folder, port, "/api/version", **variables):
        create = [program, "create", "smollm2", "-f", "Modelfile"]
        subprocess.run(create, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
        yield Server(f"http://{HOST}:{port}", "smollm2", str(SMOL), log_file=folder / "output-0.log")


def ollama_agent(folder):
    return ollama(folder, agent_model(folder), HERE / "tools.gotmpl", 2048)


@contextlib.contextmanager
def litellm(folder, backend, *callbacks):
    """In front of the Server `backend`. Gives its own Server, and its key."""
    (port,) = free_ports(1)
    model = {"model": f"hosted_vllm/{backend.model}", "api_base": f"{backend.url}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": backend.model, "litellm_params": model}],
        "litellm_settings": {"callbacks": ["prometheus", *callbacks]},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    key = f"sk-{secrets.token_hex(32)}"
    fetched = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in fetched}
    variables |= {"LITELLM_MASTER_KEY": key, "LITELLM_TELEMETRY_DISABLED": "true"}
    command = [ROOT / "litellm/bin/litellm", "--config", "litellm.yaml", "--host", HOST, "--port", port]
    with running(command, folder, port, "/health/liveliness", **variables):
        yield Server(f"http://{HOST}:{port}", backend.model, backend.tokenizer), key


@contextlib.contextmanager
def prometheus(folder, config):
    """Gives its URL."""
    (port,) = free_ports(1)
    (folder / "prometheus.yml").write_text(config)
    command = [ROOT / "prometheus/server/bin/prometheus", "--config.file=prometheus.yml"]
    command += ["--storage.tsdb.path=data", f"--web.listen-address={HOST}:{port}"]
    with running(command, folder, port, "/-/ready"):
        yield f"http://{HOST}:{port}"
