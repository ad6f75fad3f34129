"""The commands of each page, in order, and the example workloads, all shortened and against the simulator."""

import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.support.docs import PAGES, README, Reader, blocks, commands

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != README and commands(page)], ids=lambda page: page.name
)
def test_a_pages_commands_run(page, runs, simulator):
    reader = Reader(runs, simulator, seconds=2)
    for command in commands(page):
        reader.shell(command)


@pytest.mark.parametrize(
    ("name", "shows"),
    [
        ("chat", lambda summary: len(summary["turns"]) >= 2),
        ("rag", lambda summary: summary["tokens"]["cached_share"] > 0),
        ("mix", lambda summary: set(summary["scenarios"]) == {"chat", "summarise", "classify"}),
        (
            "agent",
            lambda summary: (
                summary["finish_reasons"]["tool_calls"]
                and summary["turns"][1]["tokens"]["cached_share"] > 0.8
            ),
        ),
        ("embeddings", lambda summary: summary["scenarios"]["rank"]["throughput"]["items_per_s"] > 0),
        ("vision", lambda summary: summary["metrics"]["input_tokens"]["min"] > 256),
        ("tenants", lambda summary: set(summary["scenarios"]) == {"chat", "batch"}),
        ("sweep", lambda summary: [stage["rate"] for stage in summary["stages"]] == [1, 2, 4, 8]),
        (
            "trace",
            lambda summary: (
                summary["metrics"]["input_tokens"]["min"] < summary["metrics"]["input_tokens"]["max"]
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_example_workload_runs(name, shows, runs, simulator):
    reader = Reader(runs, simulator, seconds=4)
    reader.shell(f"llm-users run configs/{name}.yaml")

    (summary,) = reader.summaries()
    assert shows(summary), summary
    assert summary["requests"]["ok"] + summary["requests"]["warmup"] == len(reader.sim.log())


def test_the_ci_job_passes_an_equal_server_and_fails_a_slower_one(runs, simulator):
    (job,) = (steps for block in blocks("yaml") if isinstance(steps := yaml.safe_load(block.text), list))
    run, compare = (step["run"] for step in job if step.get("run", "").startswith("llm-users"))
    env = {"GITHUB_STEP_SUMMARY": "step.md", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def release(ttft_ms):
        sim = simulator("--ttft-ms", ttft_ms, "--tpot-ms", 100)
        workload, load = {"input_tokens": 20, "output_tokens": 6}, {"users": 12, "duration": 5}
        runs.config(sim.url, workload=workload, load=load, slo={"ttft_ms": 5000}).rename(
            runs.folder / "release.yaml"
        )
        runs.start(["bash", "-c", run], env=env).wait(0)
        assert ElementTree.parse(runs.folder / "run.xml").findall(".//failure") == []

    def verdict(status):
        runs.start(["bash", "-c", f"{compare} --allow-untrusted"], env=env).wait(status)
        return ElementTree.parse(runs.folder / "compare.xml").findall(".//failure")

    release(400)
    shutil.copytree(runs.folder / "results/new", runs.folder / "baseline")
    assert not verdict(0)
    shutil.rmtree(runs.folder / "results/new")
    release(800)
    assert verdict(1)
    assert "TTFT" in (runs.folder / "step.md").read_text()
