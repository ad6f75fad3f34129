import json
import re
import urllib.request

from tests.support.pages import Page, prometheus_samples
from tests.support.runs import free_port, http, master_flags, wait_for

FAST = ("--ttft-ms", "30", "--tpot-ms", "2")
LOGIN = """
from flask_login import UserMixin
from locust import events
from llm_users import LLMUser

class Model(LLMUser):
    pass

class Person(UserMixin):
    id = "person"

@events.init.add_listener
def let_in(web_ui, **_):
    web_ui.app.secret_key = "made up"
    web_ui.login_manager.request_loader(lambda request: Person() if "X-Person" in request.headers else None)
"""


def start(url, headers=None):
    answer = json.loads(http(f"{url}/swarm", {}, headers)[1])
    assert answer["success"], answer


def state(web):
    return json.loads(http(f"{web.url}/llm/state")[1])


def drawn(web, title):
    """The known values of a live chart's first line."""
    charts = [chart for chart in state(web).get("charts", ()) if title in chart["title"]]
    return [value for chart in charts for value in chart["series"][0]["values"] if value is not None]


def metrics(web):
    return prometheus_samples(http(f"{web.url}/metrics")[1])


def stop(web):
    http(f"{web.url}/stop", {})
    wait_for(lambda: not state(web)["running"], what="the end of the run")


def test_the_master_shows_its_workers_figures_and_a_new_run_starts_afresh(runs, simulator):
    sim, port = simulator(*FAST, "--fault", "429=0.2"), free_port()
    config = runs.config(sim.url, load={"users": 2, "duration": 600}, slo={"ttft_ms": 60_000})
    web = runs.web(config, *master_flags(port, 2))
    runs.worker(port), runs.worker(port)
    assert 'href="./llm/"' in http(web.url)[1]
    assert state(web) == {"run": None}
    assert metrics(web) == {"running": 0, 'state{state="idle"}': 1}
    assert http(f"{web.url}/llm/report.html")[0] == 404

    wait_for(lambda: json.loads(http(f"{web.url}/worker-count")[1])["worker_count"] == 2, what="two workers")
    start(web.url)
    for title in ("TTFT", "TPOT", "ITL", "throughput", "in flight", "SLO", "Failures", "batch", "CPU"):
        wait_for(lambda title=title: any(drawn(web, title)), what=f"the {title} chart")
    assert min(drawn(web, "TTFT")) >= 29
    assert metrics(web)['ttft_seconds{percentile="50"}'] >= 0.029
    assert state(web)["rate"] is None
    assert http(f"{web.url}/llm/rate", {"rate": 5})[0] == 409
    so_far = Page(http(f"{web.url}/llm/report.html")[1])
    assert "still going" in so_far.text
    assert "did not end in order" not in so_far.text
    assert so_far.row("TTFT, ms")

    stop(web)
    first, summary, served = state(web), web.summary, [line["outcome"] for line in sim.log()]
    assert len(summary["generator"]["workers"]) == 2
    assert summary["verdict"] in Page(first["top"]).text
    assert Page(first["failures"]).row("http_429")[1] == f"{served.count('failed'):,}"
    assert metrics(web)['requests_total{status="ok"}'] == served.count("ok")
    report = http(f"{web.url}/llm/report.html")[1]
    assert report == (web.folder / "report.html").read_text(encoding="utf-8")
    assert Page(report).chart("Server batch")["x"]
    assert http(f"{web.url}/llm/runs/{web.folder.name}/report.html")[1] == report
    (web.folder / "notes.txt").write_text("private")
    for missing in (f"{web.folder.name}/notes.txt", f"{web.folder.name}/..%2F{config.name}", "1/report.html"):
        assert http(f"{web.url}/llm/runs/{missing}")[0] == 404
    assert http(f"{web.url}/llm/compare?run=1&run=1")[0] == 400

    start(web.url)
    second = wait_for(lambda: (now := state(web))["run"] != first["run"] and now["charts"] and now)
    assert second["running"]
    assert second["charts"][0]["x"][:2] != first["charts"][0]["x"][:2]


def test_the_terminal_shows_the_stage_its_load_and_the_time_left(runs, simulator):
    stages = [{"users": 2, "duration": 300}, {"users": 3, "duration": 300}]
    run = runs.run(runs.config(simulator("--ttft-ms", 90_000).url, load={"stages": stages}))
    line = r"\d:\d\d  the server has sent nothing for \d+ s  stage 1 of 2  2 users  9:\d\d left  2 open  0 ok"
    wait_for(lambda: re.search(line, run.output), what="a progress line")


def test_only_our_own_page_or_a_script_can_change_a_run(runs, simulator):
    sim = simulator(*FAST)
    web = runs.web(runs.config(sim.url, load={"rate": 0.01, "arrivals": "constant", "duration": 600}))
    route = f"{web.url}/llm/rate"
    assert http(route, {"rate": 5})[0] == 409
    start(web.url)
    wait_for(lambda: state(web).get("rate"))

    for elsewhere in ("http://other.invalid", "null", web.url + "0"):
        for path in ("rate", "load", "stop", "settings", "again"):
            assert http(f"{web.url}/llm/{path}", {"rate": 5, "llm_rate": 5}, {"Origin": elsewhere})[0] == 403
    assert http(route, {"rate": 5}, {"Sec-Fetch-Site": "same-site"})[0] == 403
    assert http(f"{route}?rate=5")[0] == 405
    for bad in ("", "0", "-1", "nan", "inf", "fast"):
        assert http(route, {"rate": bad})[0] == 400
    assert state(web)["rate"] == 0.01

    assert http(route, {"rate": 20}, {"Origin": web.url})[0] == 200
    assert state(web)["rate"] == 20
    sim.log(at_least=10)

    asked = urllib.request.Request(f"{web.url}/llm/state", headers={"Origin": "http://other.invalid"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked) as reply:
        assert reply.headers.get_all("Access-Control-Allow-Origin") == [web.url]


def test_every_route_obeys_the_login_and_the_base_path(runs, simulator):
    config = runs.config(simulator(*FAST).url, load={"rate": 5, "duration": 600})
    flags = ("--web-login", "--web-base-path", "/team")
    web = runs.web(config, *flags, locustfile=runs.write("login.py", LOGIN))
    base, person = f"{web.url}/team", {"X-Person": "yes"}
    wait_for(lambda: "llm-live" in http(f"{base}/", headers=person)[1])
    start(base, person)
    for route, form, sign in [
        ("/llm/", None, "llm-users live"),
        ("/llm/state", None, '"run":'),
        ("/llm/status", None, '"changeable":'),
        ("/llm/settings", None, '"offered":'),
        ("/llm/settings", {}, '"offered":'),
        ("/llm/load", {"llm_rate": 7}, '"errors":'),
        ("/swarm", {"llm_rate": 8}, "The load was changed"),
        ("/llm/runs/9/run.json", None, "no such run"),
        ("/llm/runs", None, "RUNNING"),
        ("/llm/trend", None, "No stored run"),
        ("/llm/again", {}, "no such run"),
        ("/llm/compare", None, "Choose two runs"),
        ("/llm/report.html", None, "How to repeat"),
        ("/llm/rate", {"rate": 6}, "The rate is now 6"),
        ("/metrics", None, "llm_users_running 1"),
        ("/llm/stop", {}, '"success":'),
    ]:
        wait_for(lambda: sign in http(base + route, form, person)[1], what=route)  # noqa: B023
        stranger = http(base + route, form)[1]
        assert "authArgs" in stranger
        assert sign not in stranger
        assert http(web.url + route, form, person)[0] == 404
