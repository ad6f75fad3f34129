"""The package as people get it: installed into an empty environment, and used far from the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from llm_users import __version__
from tests.support.docs import blocks
from tests.support.needs import need

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

REPO = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]


READER = "from llm_users.clients.net.reader import READER; print(READER)"


def call(*command, cwd, stdin="", **variables):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env |= variables
    done = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source distribution, so that one is tried too."""
    folder = tmp_path_factory.mktemp("dist")
    call(*UV, "build", "--python", sys.executable, "--out-dir", folder, REPO, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The bin folder of an environment with nothing else in it, and none of our pinned versions."""
    if request.param == "git":
        need((REPO / ".git").exists(), "this is not a git checkout")
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{REPO.as_uri()}"
    venv = tmp_path_factory.mktemp(request.param) / "venv"
    call(*UV, "venv", "--python", sys.executable, venv, cwd=venv.parent)
    call(*UV, "pip", "install", "--python", venv, source, cwd=venv.parent)
    return venv / "bin"


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    files = (path for path in (REPO / "llm_users").rglob("*") if path.is_file())
    expected = {path.relative_to(REPO).as_posix() for path in files if "__pycache__" not in path.parts}
    assert {name for name in names if ".dist-info/" not in name} == expected | {
        "llm_users/clients/_reader.abi3.so"
    }
    assert "llm_users/py.typed" in names
    assert any(name.startswith("llm_users/reports/html/assets/") for name in names)
    assert "-cp311-abi3-linux_" in wheel.name


def test_dependencies_resolve_with_the_newest_locust_and_no_torch(installed, tmp_path):
    versions = call(*UV[:-1], "pip", "freeze", "--python", installed.parent, cwd=tmp_path).split()
    newest = call(*UV[:-1], "pip", "compile", "--no-deps", "--no-header", "--no-annotate", "-",
                  "--python", installed.parent, cwd=tmp_path, stdin="locust")  # fmt: skip
    assert newest.strip() in versions
    assert not [name for name in versions if name.startswith(("torch", "nvidia"))]
    call(*UV, "pip", "check", "--python", installed.parent, cwd=tmp_path)
    call(installed / "python", "-c", "import tritonclient.grpc, text_generation", cwd=tmp_path)


def test_the_command_is_the_installed_one(installed, tmp_path):
    assert call(installed / "llm-users", "--version", cwd=tmp_path).split() == ["llm-users", __version__]
    home = call(installed / "python", "-c", "import llm_users; print(llm_users.__file__)", cwd=tmp_path)
    assert Path(home.strip()).is_relative_to(installed.parent)
    assert call(installed / "python", "-c", READER, cwd=tmp_path).strip() == "c"


def test_without_a_compiler_python_reads(tmp_path):
    call(
        *UV,
        "build",
        "--wheel",
        "--python",
        sys.executable,
        "-o",
        tmp_path,
        REPO,
        cwd=tmp_path,
        CC="no-such-cc",
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert call(sys.executable, "-c", READER, cwd=tmp_path).strip() == "python"


def test_the_manuals_way_into_an_environment_keeps_its_newest_packages(simulator, tmp_path):
    venv, newest = tmp_path / "venv", ("transformers", "huggingface-hub", "protobuf")
    call(*UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    call(*UV, "pip", "install", "--python", venv, *newest, "pandas", cwd=tmp_path)

    def versions():
        found = call(*UV[:-1], "pip", "freeze", "--python", venv, cwd=tmp_path).replace("_", "-").split()
        return [line for line in found if line.partition("==")[0] in newest]

    before = versions()
    (command,) = (block.text for block in blocks("sh") if "--override" in block.text)
    call(*UV, *command.split()[1:], "--python", venv, cwd=REPO)
    assert versions() == before
    assert len(before) == 3

    sim = simulator("--ttft-ms", "20", "--tpot-ms", "2")
    targets = [
        {"api": api, "url": url, "client": client}
        for api, url in (("tgi", sim.url), ("triton-vllm", sim.grpc_url))
        for client in ("fast", "stock")
    ]
    script = f"""
import llm_users, pandas
for target in {[*targets, {"api": "openai-chat", "url": sim.url}]}:
    config = dict(target=target, tokenizer="words", load=dict(requests=2))
    result = llm_users.run(config | dict(workload=dict(output_tokens=7)), flags=["--allow-untrusted"])
    assert result.exit_status == 0
    assert list(pandas.DataFrame(result.records()).output_tokens) == [7, 7]
"""
    call(venv / "bin/python", "-c", script, cwd=tmp_path)
    assert [line["outcome"] for line in sim.log()] == ["ok"] * 10


def test_demo(installed, tmp_path):
    assert "simulated" in call(installed / "llm-users", "demo", cwd=tmp_path).lower()
    (folder,) = tmp_path.glob("results/*")
    assert json.loads((folder / "summary.json").read_text())["requests"]["ok"] > 0
    assert "<script" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "llm-users run test.yaml --out out",
        "locust --headless --llm-config test.yaml --llm-out out",
    ],
)
def test_a_load_test(installed, command, simulator, tmp_path):
    server = simulator("--ttft-ms", "20", "--tpot-ms", "2")
    (tmp_path / "locustfile.py").write_text("from llm_users import LLMUser\nclass Model(LLMUser): pass\n")
    (tmp_path / "test.yaml").write_text(
        f"target: {{url: '{server.url}'}}\ntokenizer: words\n"
        "workload: {input_tokens: 30, output_tokens: 10}\nload: {users: 2, requests: 6}\nslo: {e2e_ms: 30s}\n"
    )
    program, *arguments = command.split()
    call(installed / program, *arguments, cwd=tmp_path)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["requests"]["ok"] == len(server.log()) == 6
    assert summary["metrics"]["output_tokens"]["mean"] == 10
