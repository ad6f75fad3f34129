"""A spike beside a tenant, with retries, held against Dynamo's own counts and its queue."""

import json
import os
import shutil

import pytest

from tests.real.servers import install, openai_like
from tests.real.servers.counters import counted
from tests.support.needs import need

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


def test_the_outage_ends_when_the_servers_queue_does(runs, tmp_path):
    need(install.is_installed(install.dynamo) and openai_like.SMOL.exists(), "Dynamo or its model is missing")
    need(os.geteuid() == 0 and shutil.which("ip"), "a network namespace needs root and iproute2")
    workload = {"input_tokens": 50, "output_tokens": 20, "retries": {"attempts": 2}}
    workload["scenarios"] = [{"name": "batch", "rate": 0.5}]
    stages = [
        {"rate": 1.5, "duration": 4},
        {"rate": 20, "duration": 3, "judge": False},
        {"rate": 1.5, "duration": 20},
    ]
    sections = {"load": {"stages": stages, "arrivals": "constant"}, "slo": {"ttft_ms": 1500, "recovery": 14}}
    with (
        openai_like.own_network(),
        openai_like.dynamo(tmp_path, slots=4) as dynamo,
        counted(dynamo) as counts,
    ):
        config = runs.config(dynamo.url, "openai-chat", {"timeout": 3}, workload, **sections)
        run = runs.run(config, "--processes", 2).wait(0)

    summary = run.summary
    (outage,) = summary["outages"]
    samples = map(json.loads, (run.folder / "server.jsonl").read_text().splitlines())
    queued = [each["time"] - summary["start"] for each in samples if (each["queue"] or 0) > 3]
    print(summary["verdict"], summary["requests"], counts["requests_total"], queued[0], queued[-1])
    assert summary["requests"]["superseded"] > 0
    assert summary["requests"]["sent"] == counts["requests_total"]
    # The last request that waits too long leaves the queue about one bound after it started.
    assert outage["from_s"] == pytest.approx(queued[0], abs=1.5)
    assert outage["to_s"] + 1.5 == pytest.approx(queued[-1], abs=2.5)
