"""Runs that are cut short, and workers that come and go."""

import json
import signal
import time
from collections import Counter

import psutil
import pytest

from tests.support.runs import LOCUSTFILE, STRICT, free_port, master_flags, wait_for

pytestmark = pytest.mark.real

SECOND_LONG = ("--ttft-ms", 100, "--tpot-ms", 100)
QUICK = ("--ttft-ms", 100, "--tpot-ms", 10)
LONG_RUN = {"users": 6, "duration": 300, "ramp": 0}
STAGES = {"stages": [{"users": 6, "duration": 100}, {"rate": 5, "duration": 100}], "ramp": 0}


def assert_all_accounted_for(run, sim):
    requests = run.summary["requests"]
    served = Counter(line["outcome"] for line in sim.log(at_least=requests["sent"]))
    assert requests["sent"] == len(run.records) == served.total() > 0
    assert (requests["ok"], requests["cut_off"]) == (served["ok"], served["cancelled"] + served["failed"])
    assert int(run.rows["", "Aggregated"]["Request Count"]) == requests["sent"]


@pytest.mark.parametrize(
    ("number", "group", "flags", "load"),
    [
        (signal.SIGINT, False, (), LONG_RUN),
        (signal.SIGTERM, False, (), STAGES),
        (signal.SIGINT, True, ("--processes", 2), STAGES),
        (signal.SIGTERM, True, ("--processes", 2), {"rate": 10, "duration": 300}),
        (signal.SIGTERM, False, ("--processes", 2), LONG_RUN),
    ],
)
def test_a_signal_drains_and_saves_the_results(runs, simulator, number, group, flags, load):
    sim = simulator(*SECOND_LONG)
    run = runs.locust(runs.config(sim.url, load=load), "--html", "locust.html", *flags)
    wait_for(lambda: run.records)
    workers = psutil.Process(run.process.pid).children()
    run.signal(number, group)
    run.wait(128 + number, seconds=25)

    assert (run.summary["status"], run.summary["requests"]["cut_off"]) == ("interrupted", 0)
    assert_all_accounted_for(run, sim)
    assert (runs.folder / "locust.html").exists()
    wait_for(lambda: not any(map(_alive, workers)), 20, "the workers' end")


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_under_a_shape_saves_the_results(runs, simulator, number):
    sim = simulator(*SECOND_LONG)
    shape = "from locust import LoadTestShape\nclass Flat(LoadTestShape):\n    def tick(self): return 3, 10\n"
    locustfile = runs.write("shaped.py", LOCUSTFILE.read_text() + shape)
    run = runs.locust(runs.config(sim.url), locustfile=locustfile)
    wait_for(lambda: run.records)
    run.signal(number)
    assert run.wait(128 + number).summary["status"] == "interrupted"
    assert_all_accounted_for(run, sim)


@pytest.mark.parametrize("flags", [(), ("--processes", 2)])
def test_ctrl_c_under_the_web_ui_drains_and_saves_the_results(runs, simulator, flags):
    sim = simulator(*SECOND_LONG)
    run = runs.web(runs.config(sim.url, load=LONG_RUN), "--autostart", *flags)
    wait_for(lambda: run.records)
    run.signal(signal.SIGINT, group=True)
    run.wait(130, seconds=25)
    assert (run.summary["status"], run.summary["requests"]["cut_off"]) == ("interrupted", 0)
    assert_all_accounted_for(run, sim)


def test_ctrl_c_on_a_separate_worker_loses_no_record(runs, simulator):
    sim, port = simulator(*SECOND_LONG), free_port()
    run = runs.run(runs.config(sim.url, load=LONG_RUN), *master_flags(port, 2))
    leaving, _ = runs.worker(port), runs.worker(port)
    wait_for(lambda: len({record["worker"] for record in run.records}) == 2)
    leaving.signal(signal.SIGINT)
    leaving.wait(0)
    run.signal(signal.SIGINT)
    assert run.wait(130).summary["status"] == "interrupted"
    assert_all_accounted_for(run, sim)


def test_a_stream_that_stalls_for_good_is_cut_off_after_the_drain(runs, simulator):
    sim = simulator(*QUICK, "--fault", "stall=0.3")
    load = {"rate": 15, "arrivals": "constant", "duration": 1, "drain": 2}
    run = runs.run(runs.config(sim.url, load=load)).wait(0, 1, seconds=40)
    assert 0 < run.summary["requests"]["cut_off"] < 15
    assert_all_accounted_for(run, sim)


def test_a_second_ctrl_c_ends_at_once(runs, simulator):
    sim = simulator(*QUICK, "--fault", "stall=0.5")
    run = runs.run(runs.config(sim.url, load={**LONG_RUN, "users": 12, "drain": 100}), "--processes", 2)
    wait_for(lambda: run.records)
    run.signal(signal.SIGINT, group=True)
    wait_for(lambda: "Ctrl-C again" in run.output)
    time.sleep(0.5)
    run.signal(signal.SIGINT, group=True)
    requests = run.wait(130, seconds=25).summary["requests"]
    # A reply that ends just as it is cut off is whole to the server alone, so only the totals must agree.
    assert requests["ok"] + requests["cut_off"] == len(sim.log(at_least=requests["sent"])) == len(run.records)
    assert requests["cut_off"] > 0


def test_a_signal_ends_the_wait_for_a_server_or_for_workers(runs, simulator):
    config = runs.config(simulator("--wake-up", 500).url)
    waking, lonely = runs.run(config), runs.locust(config, *master_flags(free_port(), 1))
    wait_for(lambda: "503" in waking.output and "Waiting for workers" in lonely.output)
    for run in (waking, lonely):
        run.signal(signal.SIGTERM)
        run.wait(143, seconds=20)


def test_the_masters_totals_equal_the_servers_under_a_stop_timeout(runs, simulator):
    sim = simulator(*SECOND_LONG)
    flags = ("--processes", 2, "--stop-timeout", 100, "-u", 6, "-r", 100, "-t", "2s")
    run = runs.locust(runs.config(sim.url), *flags).wait(0, seconds=60)

    assert_all_accounted_for(run, sim)
    row = run.rows["TOKENS_OUT", "default"]
    tokens = int(row["Request Count"]) * float(row["Average Response Time"])
    assert tokens == sum(line["output_tokens"] for line in sim.log())


def test_a_killed_workers_users_move_to_the_others_and_the_loss_is_told(runs, simulator):
    sim, port = simulator(*QUICK), free_port()
    run = runs.run(runs.config(sim.url, load=LONG_RUN), *master_flags(port, 2))
    doomed, _ = runs.worker(port), runs.worker(port)
    wait_for(lambda: len({record["worker"] for record in run.records}) == 2)
    doomed.kill()
    killed = time.time()
    wait_for(lambda: any(line["received"] > killed + 1 and line["open_requests"] == 6 for line in sim.log()))
    run.signal(signal.SIGINT)

    summary = run.wait(130).summary
    assert summary["status"] == "incomplete"
    assert len(summary["missing"]["workers"]) == 1
    assert any(summary["missing"]["workers"][0] in warning for warning in summary["warnings"])


def test_workers_that_join_late_freeze_and_leave_in_order_lose_nothing(runs, simulator):
    sim, port = simulator(*QUICK), free_port()
    run = runs.run(
        runs.config(sim.url, load={"rate": 20, "arrivals": "constant", "duration": 300}),
        *master_flags(port, 1),
    )
    first = runs.worker(port)
    name = wait_for(lambda: run.records)[0]["worker"]

    def latest_workers():
        return {record["worker"] for record in run.records[-10:]}

    runs.worker(port)
    wait_for(lambda: len(latest_workers()) == 2, what="the late worker's share")
    first.signal(signal.SIGSTOP)
    wait_for(lambda: name not in latest_workers())
    time.sleep(5)  # Long enough for Locust to find it missing.
    first.signal(signal.SIGCONT)
    thawed = time.time()
    wait_for(lambda: any(r["worker"] == name and r["start"] > thawed for r in run.records), what="its return")
    first.signal(signal.SIGTERM)
    first.wait(0)
    run.signal(signal.SIGINT)

    assert run.wait(130).summary["status"] == "interrupted"
    assert_all_accounted_for(run, sim)
    times = sorted(record["elapsed"] for record in run.records if record["start"] < thawed)
    assert len(times) == round(times[-1] * 20) + 1  # No arrival was skipped.


def test_workers_stop_when_the_master_is_killed_and_the_report_is_rebuilt(runs, simulator):
    sim = simulator(*QUICK)
    run = runs.run(runs.config(sim.url, load=LONG_RUN), "--processes", 2)
    wait_for(lambda: run.records)
    workers = psutil.Process(run.process.pid).children()
    run.signal(signal.SIGKILL)
    wait_for(lambda: not any(map(_alive, workers)), 40, "the workers' end")
    saved = len(run.records)
    with (run.folder / "requests.jsonl").open("a") as file:
        file.write('{"status":"ok","err')

    runs.cli("report", run.folder).wait(0)
    assert (run.summary["status"], run.summary["requests"]["sent"]) == ("incomplete", saved)


def test_a_workers_clock_may_be_minutes_off(runs, simulator):
    sim, port = simulator(*QUICK), free_port()
    skewed = runs.write(
        "skewed.py",
        f"import time\nreal = time.time\ntime.time = lambda: real() - 600\n{LOCUSTFILE.read_text()}",
    )
    load = {"rate": 8, "arrivals": "constant", "duration": 2}
    run = runs.run(runs.config(sim.url, load=load), *master_flags(port, 2))
    runs.worker(port), runs.worker(port, "-f", skewed)
    run.wait(0)

    starts = sorted(record["start"] for record in run.records)
    assert starts == pytest.approx(sorted(line["received"] for line in sim.log()), abs=5)
    assert sum(record["measured_tokens"] for record in run.records) > 0.6 * 160
    assert float(run.rows["", "Aggregated"]["Requests/s"]) > 0.5


def test_a_worker_of_another_version_is_refused(runs, simulator):
    sim, port = simulator(), free_port()
    old = runs.write("old.py", f"import llm_users\nllm_users.__version__ = '0.0.1'\n{LOCUSTFILE.read_text()}")
    run = runs.run(runs.config(sim.url), *master_flags(port, 1))
    worker = runs.locust(None, "--worker", "--master-port", port, locustfile=old, headless=False)
    assert "0.0.1" in run.wait(2).output
    assert "0.0.1" in worker.wait(2).output
    assert sim.log() == []


def test_a_worker_without_the_key_stops_the_start(runs, simulator):
    sim, port = simulator(), free_port()
    config = runs.config(sim.url, target={"api_key_env": "TEAM_KEY"})
    run = runs.run(config, *master_flags(port, 1), env={"TEAM_KEY": "made-up-key"})
    runs.worker(port)
    assert "TEAM_KEY" in run.wait(2).output.partition("cannot start")[2]


def test_a_worker_leaves_the_temporary_folder_as_it_found_it(runs, simulator):
    port, theirs = free_port(), runs.write("shared/locustfile.py", "# Of another run.")
    run = runs.run(runs.config(simulator().url, load={"requests": 2}), *master_flags(port, 1))
    worker = runs.worker(port, env={"TMPDIR": str(theirs.parent)})
    run.wait(0), worker.wait(0)
    assert (list(theirs.parent.iterdir()), theirs.read_text()) == ([theirs], "# Of another run.")


def test_slow_loading_loses_no_worker_and_is_outside_the_measured_time(runs, simulator):
    sim = simulator(*QUICK)
    prompts = runs.write(
        "prompts.jsonl", "".join(json.dumps({"prompt": f"Story {n}"}) + "\n" for n in range(500))
    )
    slow = """
from gevent.monkey import get_original
from llm_users.plugin.master import preparation

def slowly(load):
    def loader(*args):
        with open("loads", "a") as file:
            print(load.__name__, file=file)
        get_original("time", "sleep")(3)
        return load(*args)
    return loader

preparation.load_tokenizer = slowly(preparation.load_tokenizer)
preparation.Source = slowly(preparation.Source)
"""
    config = runs.config(
        sim.url, workload={"file": str(prompts), "output_tokens": 2}, load={"users": 128, "duration": 2}
    )
    locustfile = runs.write("slow.py", slow + LOCUSTFILE.read_text())
    run = runs.locust(config, "--processes", 2, locustfile=locustfile).wait(0)

    assert (runs.folder / "loads").read_text().split() == ["load_tokenizer", "Source"]
    assert "(128 total users)" in run.output
    assert "missing" not in run.output
    assert run.summary["duration_s"] == pytest.approx(2)
    assert_all_accounted_for(run, sim)


@pytest.mark.parametrize("flags", [(), ("--processes", 1)])
def test_a_listener_may_quit_the_runner(runs, simulator, flags):
    sim = simulator(*QUICK)
    quitter = """
from locust import events

@events.init.add_listener
def on_init(environment, **_):
    calls = iter([environment.runner.quit])
    events.request.add_listener(lambda **_: next(calls, lambda: None)())
"""
    locustfile = runs.write("quitter.py", LOCUSTFILE.read_text() + quitter)
    config = runs.config(sim.url, load={**LONG_RUN, "drain": 200})
    run = runs.locust(config, *flags, locustfile=locustfile).wait(0, seconds=60)
    assert run.summary["status"] == "interrupted"
    assert_all_accounted_for(run, sim)


def test_a_frozen_master_stalls_the_load_and_the_run_is_not_trusted(runs, simulator):
    sim = simulator("--ttft-ms", 20, "--tpot-ms", 0)
    run = runs.run(runs.config(sim.url, load=LONG_RUN), "--processes", 1)
    wait_for(lambda: run.records)
    run.signal(signal.SIGSTOP)
    time.sleep(5.5)
    run.signal(signal.SIGCONT)
    seen = len(sim.log())
    sim.log(at_least=seen + 1)
    run.signal(signal.SIGINT)

    assert "sent nothing for" in run.wait(130).summary["generator"]["message"]
    assert_all_accounted_for(run, sim)


def test_what_a_killed_worker_had_not_sent_goes_to_the_others(runs, simulator):
    sim, port = simulator(*QUICK), free_port()
    workload = {"input_tokens": 20, "output_tokens": 10, "turns": 4}
    config = runs.config(sim.url, workload=workload, load={"users": 8, "requests": 120})
    run = runs.run(config, *master_flags(port, 2), env=STRICT)
    doomed, _ = runs.worker(port), runs.worker(port)
    wait_for(lambda: run.records)
    doomed.kill()

    summary = run.wait(3).summary
    assert summary["requests"]["sent"] + summary["missing"]["requests"] == 120
    assert summary["missing"]["requests"] <= 4
    assert summary["requests"]["sent"] <= len(sim.log())


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, "incomplete"), (signal.SIGTERM, "interrupted")]
)
def test_losing_the_last_worker_ends_the_run_and_does_not_pass(runs, simulator, number, status):
    sim, port = simulator(*QUICK), free_port()
    run = runs.run(runs.config(sim.url, load=LONG_RUN), *master_flags(port, 1), env=STRICT)
    worker = runs.worker(port)
    wait_for(lambda: run.records)
    worker.signal(number)
    assert run.wait(3, seconds=40).summary["status"] == status
    assert "last worker" in run.output


def test_a_slow_test_start_on_the_workers_is_outside_the_measured_time(runs, simulator):
    slow = """
import time
from locust import events

@events.test_start.add_listener
def on_start(environment, **_):
    if environment.parsed_options.worker:
        time.sleep(2.5)
"""
    locustfile = runs.write("slow.py", LOCUSTFILE.read_text() + slow)
    config = runs.config(simulator(*QUICK).url, load={"users": 2, "duration": 2})
    assert runs.locust(config, "--processes", 1, locustfile=locustfile).wait(0).summary["requests"]["ok"] >= 2
