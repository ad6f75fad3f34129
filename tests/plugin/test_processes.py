"""`--processes auto`: what it chooses, and that a small load is the same from many workers as from one."""

import json
import math
import os
import signal
import socket
import stat
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from llm_users.config import load_config
from llm_users.plugin.machine import Machine, is_this_machine, this_machine
from llm_users.plugin.processes import choose, processes_needed
from llm_users.plugin.schedule import Schedule
from tests.support import tokenizers
from tests.support.runs import ROOT, free_port, http, master_flags, wait_for

QUICK = ("--ttft-ms", 20, "--tpot-ms", 2)
LARGE = Machine(cores=64, memory=256 * 10**9)
IMAGES = {"workload.images": {"count": 4, "width": 1920, "height": 1080}}
EMBEDDINGS = {"target.api": "openai-embeddings", "workload.input_tokens": 128}


def chosen(settings, machine=LARGE, local=False, searching=False):
    config = load_config(None, {"target.url": "http://gpu:8000", "target.api": "openai-chat", **settings})
    return choose(config, processes_needed(config, searching), machine, local)


@pytest.mark.parametrize(
    "settings",
    [
        {"load.users": 256},
        {"load.rate": 100},
        {"load.users": 2000, "workload.think_time": 30},
        {"load.users": 5000, "load.requests": 200},
        {"load.rate": 5000, "load.requests": 200},
        {"load.users": 8, **EMBEDDINGS},
        {"load.users": 1, "workload.output_tokens": 1, **IMAGES},
    ],
    ids=str,
)
def test_a_small_load_stays_in_one_process(settings):
    assert chosen(settings) == (0, "Sending from 1 process, enough for this load.")


@pytest.mark.parametrize(
    ("base", "more"),
    [
        ({"load.users": 2000}, {"load.users": 4000}),
        ({"load.users": 2000}, {"load.users": [10, 4000]}),
        ({"load.users": 2000}, {"target.url": "https://gpu"}),
        ({"load.users": 2000}, IMAGES),
        ({"load.users": 2000}, {"workload.input_tokens": 100_000}),
        ({"load.users": 2000}, {"workload.scenarios": [{"name": "a"}, {"name": "batch", "rate": 500}]}),
        ({"load.rate": 500}, {"workload.output_tokens": 1000}),
        ({"load.rate": 500}, {"workload.turns": 4}),
        ({"load.rate": 500, "target.stream": False}, {"target.stream": True}),
        ({"load.rate": 2000, **EMBEDDINGS}, {"workload.batch": 16}),
    ],
    ids=str,
)
def test_what_costs_more_gets_more_workers(base, more):
    assert chosen(base | more).workers > max(chosen(base).workers, 1)


@pytest.mark.parametrize(
    ("cores", "local", "workers"),
    [(1, False, 0), (1, True, 0), (2, True, 0), (2, False, 2), (4, True, 3), (16, False, 15), (16, True, 11)],
)
def test_ten_thousand_streams_take_the_cores_that_the_server_and_the_master_leave(cores, local, workers):
    choice = chosen({"load.users": 10_000}, LARGE._replace(cores=cores), local)
    assert choice.workers == workers
    assert f"has {cores} usable core" in choice.note
    assert ("left for the server" in choice.note) == (local and cores > 1)


def test_a_search_or_a_trace_is_given_what_its_highest_load_may_need(tmp_path):
    sixteen, trace = LARGE._replace(cores=16), tmp_path / "trace.jsonl"
    row = '{"timestamp": 0, "input_length": 5, "output_length": 5}\n'
    trace.write_text(row * 20)
    assert chosen({"workload.trace": str(trace)}, sixteen).workers == 0
    trace.write_text(row * 5000)
    assert chosen({"search.over": "rate"}, sixteen, searching=True).workers == 15
    assert chosen({"search.over": "users"}, sixteen, searching=True).workers == 15
    assert chosen({"workload.trace": str(trace)}, sixteen).workers == 15
    assert chosen({"search.over": "users", "search.max": 64}, sixteen, searching=True).workers == 0


@pytest.mark.parametrize(
    ("settings", "machine", "workers", "why"),
    [
        ({}, LARGE, 32, "the most"),
        ({}, LARGE._replace(memory=2 * 10**9), 4, "2.0 GB of memory"),
        ({}, LARGE._replace(memory=10**8), 0, "0.1 GB of memory"),
        ({"load.max_in_flight": 400}, LARGE, 0, "load.max_in_flight"),
    ],
)
def test_an_open_ended_load_says_what_limits_its_workers(settings, machine, workers, why):
    config = load_config(None, {"target.url": "http://gpu:8000", "load.users": 1, **settings})
    choice = choose(config, math.inf, machine, False)
    assert choice.workers == workers and why in choice.note


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, 2, 4096),
        ("0::/", {"cpu.max": "50000 100000"}, 1, None),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "800000 100000"}, 4, None),
        (
            "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "8192",
            },
            3,
            8192,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
        (None, {}, 64, None),
    ],
)
def test_the_lowest_limit_of_any_cgroup_holds(tmp_path, monkeypatch, groups, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    found = this_machine(tmp_path)
    assert found.cores == cores
    assert found.memory == memory if memory else found.memory > 10**8


def test_a_server_is_known_to_be_local_by_any_of_this_machines_names():
    addresses = [each.address for own in psutil.net_if_addrs().values() for each in own]
    assert all(
        map(is_this_machine, ["localhost", "127.0.0.2", "::1", "0.0.0.0", socket.gethostname(), *addresses])
    )
    assert not any(map(is_this_machine, ["gpu.example", "203.0.113.7"]))


@pytest.fixture
def six_cores(tmp_path):
    """An environment in which a command sees room for three workers beside a local server."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import llm_users.plugin.machine as m; m.this_machine = lambda: m.Machine(6, 10**11)"
    )
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_the_default_is_auto_without_a_locustfile_and_a_repeat_chooses_again(runs, simulator, six_cores):
    url = simulator(*QUICK).url
    # Few users, so that the test is light, but with images that make them dear.
    dear = {"output_tokens": 1, "images": {"width": 4000, "height": 4000}}
    large = runs.config(url, "openai-chat", workload=dear, load={"users": 3, "requests": 3})
    cases = [
        (runs.config(url, load={"users": 3, "requests": 3}), (), 1, []),
        (large, (), 3, []),
        (large, ("--processes", 0), 1, ["0"]),
        (large, ("-f", ROOT / "locustfile.py"), 1, []),
        (large, ("-f", ROOT / "locustfile.py", "--processes", "auto"), 3, ["auto"]),
    ]
    for config, flags, processes, repeated in cases:
        run = runs.run(config, *flags, env=six_cores).wait(0)
        assert run.summary["generator"]["processes"] == processes, run.output
        assert (f"Sending from {processes} process" in run.output) == (not flags or "auto" in flags)
        command = json.loads((run.folder / "run.json").read_text())["command"]
        assert [after for word, after in pairwise(command) if word == "--processes"] == repeated


def test_the_web_ui_has_workers_for_whatever_its_form_may_ask(runs, six_cores):
    port = free_port()
    web = runs.cli("run", "--web", "--web-port", port, env=six_cores)

    def workers():
        status, text = http(f"http://127.0.0.1:{port}/stats/requests")
        return status == 200 and len(json.loads(text)["workers"])

    wait_for(lambda: workers() == 3, what="three workers")
    assert "Sending from 3 processes, as this machine has 6 usable cores" in web.output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--processes", "lots"), "give auto or a number"),
        (("--processes", "auto", "--master"), "one machine"),
    ],
)
def test_a_wrong_use_of_the_flag_is_explained(runs, flags, words):
    assert words in runs.run(runs.config("http://127.0.0.1:9"), *flags).wait(2).output


def test_forked_workers_open_no_port_and_leave_nothing_behind(runs, simulator, tmp_path):
    (long := tmp_path / ("t" * 100)).mkdir()
    config = runs.config(simulator(*QUICK).url, load={"users": 2, "duration": 300})
    run = runs.run(config, "--processes", 2, env={"TMPDIR": str(long)})
    wait_for(lambda: run.records, what="a record")
    master = psutil.Process(run.process.pid)
    assert not [each for each in master.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    (link,) = {Path(each.laddr) for each in master.net_connections("unix") if each.laddr}
    assert stat.S_IMODE(link.parent.stat().st_mode) == 0o700
    master.terminate()
    run.wait(143)
    assert not link.parent.exists()


@pytest.mark.parametrize("named_by", ["config", "server"])
def test_workers_build_no_tokenizer_of_their_own(runs, simulator, tmp_path, named_by):
    folder, log = tokenizers.save(tmp_path / "tiny"), tmp_path / "built.txt"
    runs.write(
        "site/sitecustomize.py",
        "import llm_users.workload.backend as b, llm_users.workload.tokenizer as t\n"
        f"t.open_backend = lambda d: (print('built', file=open({str(log)!r}, 'a')), b.open_backend(d))[1]\n",
    )
    sim = simulator(*QUICK, "--model", folder)
    config = runs.config(sim.url, tokenizer=folder if named_by == "config" else None, load={"requests": 4})
    run = runs.run(config, "--processes", 3, env={"PYTHONPATH": str(tmp_path / "site")}).wait(0)
    assert json.loads((run.folder / "run.json").read_text())["tokenizer"] == folder
    assert log.read_text().split() == ["built"]
    assert [record["prompt_tokens"] for record in run.records] == [20] * 4


def test_workers_start_their_users_in_turn(runs, simulator):
    config = runs.config(simulator("--ttft-ms", 1000).url, load={"users": 3, "ramp": 1, "requests": 3})
    _, second, third = sorted(each["elapsed"] for each in runs.run(config, "--processes", 3).wait(0).records)
    assert second > 0.3 and third > 0.6  # A busy machine can only make them later.


def test_a_slow_ramp_is_not_spread_a_second_time():
    assert first_turns(workers=5, spacing=0.6) == [0] * 5
    assert first_turns(workers=5, spacing=0.5) == [0, 0.5, 0, 0.5, 0]
    assert first_turns(workers=3, spacing=0.01) == [0, 0.01, 0.02]


def first_turns(workers, spacing):
    schedule = Schedule(workers=workers, spacing=spacing)
    return [schedule.stagger(place) for place in range(workers)]


def forks_of(process):
    master = psutil.Process(process.process.pid)
    while not (forks := master.children()):  # Without a pause, as the forks take milliseconds.
        assert process.process.poll() is None, process.output
    return forks


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_amid_the_forks_ends_the_command(runs, simulator, number):
    run = runs.run(runs.config(simulator(*QUICK).url, load={"duration": 300}), "--processes", 4)
    forks = forks_of(run)
    run.signal(number, group=number == signal.SIGINT)
    run.wait(128 + number)
    wait_for(lambda: all(map(has_ended, forks)), what="the end of the workers")


def test_no_worker_outlives_a_master_that_could_not_start_or_was_killed_at_rest(runs):
    flags = "--url", "http://127.0.0.1:9", "--set", "tokenizer=words", "--processes", 2
    failed = runs.cli("run", *flags, "--csv", runs.write("file", "") / "stats")
    forks = forks_of(failed)
    failed.wait(2)
    web = runs.cli("run", *flags, "--web", "--web-port", port := free_port())
    wait_for(lambda: http(f"http://127.0.0.1:{port}/stats/requests")[1].count("cpu_usage") == 2)
    forks += forks_of(web)
    web.signal(signal.SIGKILL)
    wait_for(lambda: all(map(has_ended, forks)), 30, "the end of the workers")


def test_a_flag_that_only_prints_starts_no_worker(runs, six_cores):
    run = runs.cli("search", "--url", "http://127.0.0.1:9", "--list", env=six_cores).wait(0)
    assert run.output.count("Available Users") == 1


def test_a_master_without_forks_is_repeated_as_a_master(runs, simulator):
    config, port = runs.config(simulator(*QUICK).url, load={"requests": 2}), free_port()
    master = runs.run(config, *master_flags(port, 1), "--processes", 0)
    runs.worker(port)
    assert "--master" in json.loads((master.wait(0).folder / "run.json").read_text())["command"]


def test_another_worker_can_join_the_forks_once_a_host_is_named(runs, simulator):
    config, port = runs.config(simulator(*QUICK).url, load={"users": 2, "duration": 300}), free_port()
    link = "--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port
    run = runs.run(config, "--processes", 1, *link)
    wait_for(lambda: run.records, what="a record")
    runs.worker(port)
    wait_for(
        lambda: len({record["worker"] for record in run.records}) == 2, what="the second worker's record"
    )
