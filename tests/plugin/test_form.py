"""POST /swarm, as a script posts it. The page itself is in tests/real/test_browser.py."""

import json
import re
import signal

import pytest

from llm_users.plugin.ui.form import NAMES
from tests.support.runs import LOCUSTFILE, Results, free_port, http, wait_for

QUICK = ("--ttft-ms", 50, "--tpot-ms", 5)


def page_args(web):
    page = http(web.url)[1]
    return json.JSONDecoder().raw_decode(page[re.search(r"templateArgs = ", page).end() :])[0]


def submit(web, **changes):
    args = page_args(web)
    form = {name: field["default_value"] for name, field in args["extra_options"].items()}
    form |= {
        "user_count": args["num_users"],
        **{name: args[name] for name in ("spawn_rate", "host", "run_time")},
    }
    return json.loads(http(f"{web.url}/swarm", form | changes)[1])


def stats(web):
    return json.loads(http(f"{web.url}/stats/requests")[1])


def requests_shown(web):
    return stats(web)["stats"][-1]["num_requests"]


def stop(web):
    assert http(f"{web.url}/stop", {})[0] == 200
    wait_for(lambda: stats(web)["state"] == "stopped")


def test_with_no_config_it_starts_stops_starts_again_and_resets(runs, simulator):
    sim, web = simulator(*QUICK), runs.web(None, "--processes", 2)
    wait_for(lambda: len(stats(web)["workers"]) == 2)
    assert "no server" in submit(web)["message"]
    closed = f"http://127.0.0.1:{free_port()}"
    assert closed in submit(web, host=closed)["message"]
    assert json.loads(http(f"{web.url}/llm/status")[1])["problem"]["field"] == "host"

    lengths = {"llm_input_tokens": "{dist: uniform, min: 11, max: 12}", "llm_output_tokens": "4"}
    assert submit(web, host=sim.url, user_count=4, spawn_rate=100, llm_api="openai-chat", **lengths)[
        "success"
    ]
    wait_for(lambda: requests_shown(web))
    stop(web)
    first = sim.log()
    assert web.summary["requests"]["ok"] == len(first) == wait_for(lambda: requests_shown(web))
    assert {(line["api"], line["output_tokens"]) for line in first} == {("openai-chat", 4)}
    assert {"TTFT", "TPOT", "ITL"} < {row["method"] for row in stats(web)["stats"]}

    assert submit(web, host=sim.url, llm_rate="10", run_time="1s", llm_output_tokens="2")["success"]
    second = Results(f"{web.folder}-2")
    wait_for(lambda: (second.folder / "report.html").exists() and stats(web)["state"] == "stopped")
    assert second.summary["status"] == "complete"
    wait_for(lambda: second.summary["requests"]["ok"] == len(sim.log()) - len(first) == requests_shown(web))
    http(f"{web.url}/stats/reset", {})
    wait_for(lambda: requests_shown(web) == 0)
    web.signal(signal.SIGINT)
    web.wait(0, 3)


def test_a_page_opened_just_after_a_run_is_not_told_that_it_still_runs(runs, simulator):
    """Locust's page would close its form. Locust caches its figures, with their state, for two seconds."""
    sim, web = simulator(*QUICK), runs.web(None)
    assert submit(web, host=sim.url, llm_api="openai-chat", llm_output_tokens="2")["success"]
    wait_for(lambda: requests_shown(web))
    assert http(f"{web.url}/llm/stop", {})[0] == 200
    wait_for(lambda: page_args(web)["state"] == "stopped")
    shown = stats(web)
    assert (shown["state"], shown["stats"][-1]["num_requests"]) == ("stopped", len(sim.log()))


def test_posted_fields_override_the_config_and_the_rate_can_be_edited(runs, simulator):
    sim = simulator(*QUICK)
    load = {"rate": 5, "arrivals": "constant", "duration": 200}
    workload = {"input_tokens": {"dist": "choice", "values": [7]}, "output_tokens": 3}
    web = runs.web(runs.config(sim.url, "openai-completions", workload=workload, load=load))
    assert (page_args(web)["host"], page_args(web)["run_time"]) == (sim.url, "200s")
    assert "load.rate" in submit(web, user_count=9)["message"]

    assert submit(web, llm_output_tokens="2")["success"]
    wait_for(lambda: len(web.records) > 1)
    assert "under way" in submit(web, llm_rate="50", host=sim.url + "/other")["message"]
    assert submit(web, llm_rate="50")["success"]
    wait_for(lambda: len(web.records) > 40)
    stop(web)

    assert {(line["input_tokens"], line["output_tokens"]) for line in sim.log()} == {(7, 2)}
    times = sorted(record["elapsed"] for record in web.records)
    assert (times[1] - times[0], times[-1] - times[-2]) == pytest.approx((0.2, 0.02), abs=1e-3)
    assert page_args(web)["extra_options"]["llm_rate"]["default_value"] == "50"
    assert page_args(web)["run_time"] == "200s"
    assert any("from 5 to 50" in warning for warning in web.summary["warnings"])
    assert web.summary["load_changed"]


def test_the_form_reads_no_file_or_variable_and_takes_no_key_elsewhere(runs, simulator):
    named, other = simulator(*QUICK), simulator(*QUICK)
    config = runs.config(named.url, target={"api_key_env": "TEAM_KEY"}, load={"requests": 2})
    runs.write("configs/open.yaml", f"target: {{url: '{named.url}'}}\n")
    private = runs.write("private.yaml", f"target: {{url: '{other.url}'}}\n")
    web = runs.web(config, env={"TEAM_KEY": "s3cr3t-0123456789"})
    assert page_args(web)["extra_options"]["llm_config"]["choices"] == [config.name, "configs/open.yaml"]

    def post(**fields):
        return json.loads(http(f"{web.url}/swarm", fields)[1])

    assert "not on offer" in submit(web, llm_config=str(private))["message"]
    assert "key" in submit(web, host=other.url)["message"]
    assert "no use for it" in post(llm_api="tgi", llm_batch=4)["message"]
    assert "batch cannot go with `api: tgi`" in post(llm_api="auto", llm_batch=4)["message"]
    http(f"{web.url}/llm/settings", {"reset": " ".join(NAMES)})
    assert (
        "variable"
        in submit(web, llm_config="configs/open.yaml", host=other.url + "?k=${TEAM_KEY}")["message"]
    )
    assert submit(web, llm_out="elsewhere", html_file="elsewhere.html")["success"]
    wait_for(lambda: (web.folder / "report.html").exists())
    pages = [
        http(web.url + path)[1]
        for path in ("/", "/llm/state", "/llm/settings", "/llm/report.html", "/stats/report", "/logs")
    ]
    web.signal(signal.SIGINT)
    web.wait(0)

    assert (len(named.log()), other.log()) == (2, [])
    assert not list(runs.folder.glob("elsewhere*"))
    assert "s3cr3t-" not in "".join(pages)


def test_the_class_picker_decides_whose_settings_apply(runs, simulator):
    sim = simulator(*QUICK)
    others = """
from locust import LoadTestShape, User, constant

class Idle(User):
    wait_time, tasks = constant(1), [id]

class Two(LoadTestShape):
    def tick(self):
        return 2, 10
"""
    locustfile = runs.write("picked.py", LOCUSTFILE.read_text() + others)
    web = runs.web(runs.config(sim.url), "--class-picker", locustfile=locustfile)
    for picked, shape, users in (("Model", "Two", 2), ("Model", "Default", 5), ("Idle", "Default", 7)):
        assert submit(web, user_classes=picked, shape_class=shape, user_count=users, spawn_rate=50)["success"]
        wait_for(lambda users=users: stats(web)["user_count"] == users)
        stop(web)
    assert page_args(web)["num_users"] == "5"


def test_a_run_time_over_stages_cuts_them_short_or_is_refused(runs, simulator):
    web = runs.web(runs.config(simulator(*QUICK).url, load={"stages": [{"users": 2, "duration": 600}]}))
    assert "load.stages" in submit(web, run_time="1h")["message"]
    assert submit(web, run_time="1s")["success"]
    wait_for(lambda: stats(web)["state"] == "stopped")
    assert [stage["duration_s"] for stage in web.summary["stages"]] == [pytest.approx(1)]


def test_a_web_port_that_is_taken_is_bad_input(runs, simulator):
    assert "--web-port" in runs.run(None, "--web", "--web-port", simulator().port).wait(2).output


def test_a_locust_whose_pages_lack_what_we_rely_on_is_named_at_start_up(runs):
    changed = """
import locust.web
from llm_users.plugin import locust_compat

locust_compat.PAGE_NAMES["users"] = "numberOfUsers"
create = locust.web.WebUI.__init__

def without_swarm(web_ui, *args, **kwargs):
    create(web_ui, *args, **kwargs)
    del web_ui.app.view_functions["locust.swarm"], web_ui.template_args["extra_options"]

locust.web.WebUI.__init__ = without_swarm
"""
    locustfile = runs.write("changed.py", LOCUSTFILE.read_text() + changed)
    flags = ("--web-host", "127.0.0.1", "--web-port", free_port())
    output = runs.locust(None, *flags, locustfile=locustfile, headless=False).wait(2).output
    assert "lacks locust.swarm, extra_options, numberOfUsers" in " ".join(output.split())
