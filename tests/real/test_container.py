"""The container files, as far as they can be tried with no container engine.

The Dockerfile's own commands run under a folder that stands for the image's root, as a user other than root.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from llm_users import __version__
from llm_users.config import load_config
from tests.support import runs
from tests.support.needs import need

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

REPO = Path(__file__).parents[2]
KUBERNETES = REPO / "deploy/kubernetes"
KUSTOMIZATION = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())
MANIFESTS = [
    manifest
    for name in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((KUBERNETES / name).read_text())
]
PODS = {
    pod["containers"][0]["name"]: pod
    for pod in (each["spec"]["template"]["spec"] for each in MANIFESTS if each["kind"] == "Deployment")
}
INSTRUCTIONS = re.findall(r"(?m)^([A-Z]+) (.*)", (REPO / "Dockerfile").read_text().replace("\\\n", ""))
USER_ID = int(dict(INSTRUCTIONS)["USER"].partition(":")[0])
PORTS = dict(INSTRUCTIONS)["EXPOSE"].split()
KEY = "made-up-key"


def tool(name):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    need(path, f"{name} is not on PATH; .ci/run shows how to get it")
    return path


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_services(*flags):
    command = [tool("docker-compose"), *flags, "config", "--format", "json"]
    return json.loads(call(*command, cwd=REPO, env={"PATH": os.environ["PATH"]}))["services"]


def test_the_dockerfile_passes_hadolint():
    call(tool("hadolint"), "--failure-threshold", "info", REPO / "Dockerfile")


def test_compose_publishes_on_loopback_and_keeps_tgi_behind_a_profile():
    assert set(compose_services()) == {"master", "worker", "simulator"}
    services = compose_services("--profile", "tgi")
    assert "text-generation-inference" in services["tgi"]["image"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert not {"ports", "container_name"} & set(services["worker"]), "workers could not be scaled"


def test_the_manifests_fit_the_kubernetes_schema():
    files = [KUBERNETES / name for name in KUSTOMIZATION["resources"]]
    assert call(tool("kubernetes-validate"), "--strict", *files).count(" passed ") == len(MANIFESTS)


def test_pods_get_the_key_from_a_secret_and_time_to_drain():
    config = load_config(KUBERNETES / "load-test.yaml")
    assert set(PODS) == {"master", "worker"}
    for pod in PODS.values():
        env = {variable["name"]: variable for variable in pod["containers"][0]["env"]}
        assert "secretKeyRef" in env[config.target.api_key_env]["valueFrom"]
        assert pod["terminationGracePeriodSeconds"] > config.load.drain
    assert KUSTOMIZATION["images"][0]["newTag"] == __version__


class Image:
    """Follows the Dockerfile, with every absolute path moved under `root`."""

    def __init__(self, root):
        self.root = self.workdir = root
        self.entrypoint = []
        self.user = {"user": USER_ID, "group": USER_ID, "extra_groups": []} if os.geteuid() == 0 else {}
        for folder in ("bin", "tmp"):
            (root / folder).mkdir()
        (root / "bin/python").symlink_to(self._python())
        self.env = {"PATH": f"{root}/bin:/usr/bin:/bin"}
        for name, rest in INSTRUCTIONS:
            self._follow(name, re.sub(r"(?<=[ =])/(?=\w)", f"{root}/", f" {rest}").strip())

    def _python(self):
        """One that the image's user may run, which a Python in root's home is not."""
        check = "import ensurepip, sys; sys.exit(sys.version_info < (3, 11))"
        for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
            with suppress(OSError):
                if subprocess.run([python, "-c", check], capture_output=True, **self.user).returncode == 0:
                    return python
        need(False, "no Python 3.11 with venv that a user other than root can run; install python3-venv")

    def _follow(self, name, rest):
        if name == "FROM" and self.workdir != self.root:
            shutil.rmtree(self.workdir)  # The next stage has only what it copies.
            self.workdir = self.root
        elif name == "WORKDIR":
            self.workdir = Path(rest)
            self.workdir.mkdir(exist_ok=True)
        elif name == "COPY":
            self._copy(*rest.split())
        elif name == "ENV":
            self.env |= dict(pair.split("=") for pair in rest.replace("$PATH", self.env["PATH"]).split())
        elif name == "ENTRYPOINT":
            self.entrypoint = json.loads(rest)
        elif name == "RUN":
            if self.user:
                call("chown", "-hR", f"{USER_ID}:{USER_ID}", self.root)
            # Compiling every module of every dependency would double the test's time.
            env = os.environ | self.env | {"HOME": f"{self.root}/tmp", "PIP_COMPILE": "false"}
            call("sh", "-c", rest, cwd=self.workdir, env=env, **self.user)

    def _copy(self, *words):
        *sources, destination = words
        if sources[0].startswith("--from"):
            assert sources[1:] == [destination] and Path(destination).is_dir()
            return
        for source in sources:
            assert f"!{source}" in (REPO / ".dockerignore").read_text().split(), f"{source} is ignored"
            if (REPO / source).is_dir():
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(REPO / source, self.workdir / destination, ignore=ignore)
            else:
                shutil.copy(REPO / source, self.workdir / destination)


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory(prefix="image-") as root:  # pytest's own folders are private.
        Path(root).chmod(0o755)
        yield Image(Path(root))


@pytest.fixture
def start(image, tmp_path):
    """Starts the image's entry point. Hosts become loopback, and the well-known ports free ones."""
    with ExitStack() as stack:
        sockets = {port: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for port in PORTS}
        ports = {port: str(sock.getsockname()[1]) for port, sock in sockets.items()}

    def local(text):
        text = re.sub(
            r"(^|=|//)(0\.0\.0\.0|simulator|tgi|(llm-users-)?master)(?=$|:)", r"\g<1>127.0.0.1", text
        )
        text = re.sub(r"\b\d{4}\b", lambda match: ports.get(match[0], match[0]), text)
        return text.replace("/config/", f"{image.root}/")

    def start(arguments):
        log = tmp_path / f"{arguments[0]}-{len(processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*image.entrypoint, *map(local, arguments)],
                cwd=image.workdir,
                env=image.env | {"LLM_API_KEY": KEY, "HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **image.user,
            )
        processes[process] = log
        return process

    processes, start.local = {}, local
    yield start
    for process, log in processes.items():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()
        print(log.name, log.read_text())
    shutil.rmtree(image.workdir / "results", ignore_errors=True)
    assert not [log for log in processes.values() if "Traceback" in log.read_text()]


def wait_for(process, url, condition=lambda _: True):
    def met():
        assert process.poll() is None, f"{process.args} has ended"
        status, text = runs.http(url)
        return status == 200 and condition(json.loads(text))

    runs.wait_for(met, 120, url)


def stop(process):
    process.terminate()
    return process.wait(PODS["master"]["terminationGracePeriodSeconds"])


def test_the_image_has_the_command_and_runs_as_no_root(image):
    assert USER_ID != 0
    assert __version__ in call(*image.entrypoint, "--version", env=image.env, cwd=image.workdir, **image.user)


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
def test_simulator_master_and_workers_run_and_stop_on_sigterm(image, start, platform):
    commands = {name: service["command"] for name, service in compose_services().items()}
    if platform == "kubernetes":
        commands |= {name: pod["containers"][0]["args"] for name, pod in PODS.items()}
        commands["simulator"] += ["--api-key-env", "LLM_API_KEY"]
        config = (KUBERNETES / "load-test.yaml").read_text()
        (image.root / "load-test.yaml").write_text(start.local(config))
    web = start.local("http://master:8089")

    simulator = start(commands["simulator"])
    worker, spare = start(commands["worker"]), start(commands["worker"])
    master = start(commands["master"])
    wait_for(simulator, start.local("http://simulator:8080/info"))
    wait_for(master, f"{web}/stats/requests", lambda stats: len(stats["workers"]) == 2)
    assert stop(spare) in (0, 143)

    assert runs.http(f"{web}/swarm", {"user_count": 4, "spawn_rate": 4})[0] == 200
    wait_for(master, f"{web}/stats/requests", lambda stats: stats["stats"][-1]["num_requests"] > 0)
    assert stop(master) == 143
    assert worker.wait(30) == 0, "a worker leaves with its master"
    assert stop(simulator) == 0

    (results,) = image.workdir.glob("results/*")
    summary = json.loads((results / "summary.json").read_text())
    assert summary["status"] == "interrupted"
    assert summary["requests"]["sent"] == summary["requests"]["ok"] >= 4
    assert (results / "report.html").stat().st_uid != 0
