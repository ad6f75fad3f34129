"""The web UI in real Chromium."""

import json
import os
import re
import shlex
import shutil
import signal
import time

import pytest
from playwright.sync_api import expect

from tests.real.servers import install, openai_like
from tests.support import nights
from tests.support.docs import blocks
from tests.support.needs import need
from tests.support.reports import MARKUP
from tests.support.runs import LOCUSTFILE, ROOT, Results, free_port, http, wait_for

pytestmark = pytest.mark.real
expect.set_options(timeout=60_000)

FAST = ("--ttft-ms", 30, "--tpot-ms", 5)
PROCESSES = pytest.mark.parametrize("flags", [(), ("--processes", 2)], ids=["one process", "two workers"])


@pytest.fixture
def page(browser, runs):
    """Its console must stay free of errors, and it may ask nothing of another host.

    It takes `runs` so that it is closed before the web UI that it polls is killed.
    """
    problems, elsewhere = [], re.compile(r"^(?!http://127\.0\.0\.1:|data:)")
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(60_000)
        context.on("console", lambda message: message.type == "error" and problems.append(message.text))
        context.on("weberror", lambda failure: problems.append(failure.error.stack))
        context.route(
            elsewhere,
            lambda route: (problems.append(route.request.url), route.abort()),
        )
        yield context.new_page()
    assert problems == []


def visit(page, web, flags=()):
    wait_for(
        lambda: f'"worker_count": {len(flags)}' in http(f"{web.url}/worker-count")[1], what="the workers"
    )
    page.goto(web.url)
    expect(field(page, "API")).not_to_have_value("")


def field(page, label):
    return page.locator(".llm-field").get_by_label(label, exact=True)


def beside(page, label):
    return page.locator(".llm-field", has=page.get_by_label(label, exact=True)).locator(".llm-error")


def type_in(page, values):
    for label, value in values.items():
        field(page, label).fill(value)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def new_run(page):
    press(page, "New")
    expect(field(page, "API")).not_to_have_value("")


def expect_state(page, title, facts=""):
    """Both at once, as the run before may have had the title, and a drain has the facts of the end."""
    expect(page.locator(".llm-state")).to_have_text(re.compile(rf"^\s*{title}\s.*{facts}", re.DOTALL))


def chart(page, title):
    return page.locator("figure", has_text=title).first


@PROCESSES
def test_what_the_form_shows_is_what_runs_and_is_kept(page, runs, simulator, flags):
    sim = simulator(*FAST)
    web = runs.web(runs.config(f"{sim.url}/to-be-replaced", load={"duration": 600}), *flags)
    visit(page, web, flags)
    second_tab = page.context.new_page()
    visit(second_tab, web, flags)

    field(page, "API").select_option("openai-chat")
    typed = {"Host": sim.url, "Model": "typed", "Label": MARKUP, "Number of users": "3", "Run time": "9m"}
    type_in(page, typed | {"Output tokens": "{dist: normal}"})
    press(page, "Start")
    expect(beside(page, "Output tokens")).to_contain_text("Output tokens: mean is missing")
    expect(page.locator(".llm-foot")).not_to_contain_text("3 users")
    field(second_tab, "Output tokens").fill("12")
    expect(field(page, "Output tokens")).to_have_value("12")
    expect(field(second_tab, "Label")).to_have_value(MARKUP)
    press(page, "Start")
    expect_state(page, "running", r"3 users · \d:\d\d left")
    expect(page.locator("#llm-results")).to_contain_text(web.folder.name)

    expect(second_tab.get_by_role("cell", name="TTFT").first).to_be_visible()  # It follows by itself.
    second_tab.close()
    press(page, "Edit")
    expect(field(page, "API")).to_have_count(0)
    type_in(page, {"Number of users": "many", "Ramp up (users/s)": "fast"})
    press(page, "Update")
    expect(beside(page, "Number of users")).to_contain_text("whole number")
    expect(beside(page, "Ramp up (users/s)")).to_contain_text("above 0")
    type_in(page, {"Number of users": "2", "Ramp up (users/s)": "1"})
    press(page, "Update")
    expect_state(page, "running", "2 users")
    expect(page.locator("#llm-outcome")).to_contain_text("from 3 to 2")
    sim.log(at_least=1)
    press(page, "Stop")
    expect_state(page, "ended", "it was stopped")
    expect(page.locator("#llm-outcome .verdict")).to_contain_text(web.summary["verdict"])
    with page.expect_download() as download:
        page.get_by_role("link", name="summary.json").first.click()
    assert download.value.path().read_bytes() == (web.folder / "summary.json").read_bytes()
    assert {(line["api"], line["model"], line["output_tokens"]) for line in sim.log()} == {
        ("openai-chat", "typed", 12)
    }
    assert web.summary["load_changed"]
    assert "ramp: 3" in (web.folder / "config.yaml").read_text()  # Ramp up was left at 1 a second.

    expect(page.get_by_role("button", name="New")).to_be_visible()
    page.reload()
    new_run(page)
    for label, value in (typed | {"Number of users": "2"}).items():
        expect(field(page, label)).to_have_value(value)
    type_in(page, {"Requests/s": "5, 10", "Run time": "1s", "Label": "sweep"})
    expect(page.get_by_role("radio", name="Rate")).to_be_checked()
    press(page, "Start")
    expect_state(page, "ended", "its time was up")
    assert [stage["load"] for stage in Results(f"{web.folder}-2").summary["stages"]] == [
        "5 requests/s",
        "10 requests/s",
    ]

    page.get_by_role("link", name="All runs").click()
    expect(page.locator(".run b")).to_have_text(["sweep", MARKUP])
    for box in page.get_by_role("checkbox").all():
        box.check()
    button, sign = ("Did it get slower?", "TTFT") if flags else ("Show side by side", "sweep")
    with page.expect_popup() as popup:
        press(page, button)
    expect(popup.value.locator("body")).to_contain_text(sign)
    expect(popup.value.locator(".verdict").first).to_be_visible()


@PROCESSES
def test_every_state_is_in_sight_and_can_be_stopped(page, runs, simulator, flags):
    waking, slow = simulator("--wake-up", 900), simulator("--ttft-ms", 30, "--tpot-ms", 50)
    stages = [{"users": 4, "duration": 600}, {"rate": 2, "duration": 60}]
    load = {"stages": stages, "warmup": 4, "drain": 600}
    web = runs.web(runs.config(waking.url, workload={"output_tokens": 9000}, load=load), *flags)
    visit(page, web, flags)
    expect(page.get_by_role("radio", name="The config's stages")).to_be_checked()
    expect(field(page, "Run time")).to_be_hidden()
    press(page, "Start")
    expect_state(page, "waiting for the server", "503")
    press(page, "Stop")
    expect_state(page, "ended", "it was stopped")

    field(page, "Host").fill(slow.url)
    press(page, "Start")
    expect_state(page, "warming up", "4 users")
    page.get_by_role("link", name="LLM live charts").click()
    expect_state(page, "running", r"stage 1 of 2 · 4 users · 10:\d\d left")
    # No reply has ended, and four streams bring 20 tokens a second each.
    output = page.locator(".tile", has_text="Output").locator(".value")
    expect(output).to_have_text(re.compile(r"^(7[5-9]|8[0-4])(\.\d)?tokens/s"))
    slow.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#llm-alarm")).to_contain_text("the server has sent nothing")
    finally:
        slow.process.send_signal(signal.SIGCONT)
    expect(page.locator("#llm-alarm")).to_be_empty()
    press(page, "Stop")
    expect_state(page, "draining", "waiting for 4 open requests")
    page.get_by_role("link", name="Back to Locust").click()
    press(page, "Stop now")
    expect_state(page, "ended")
    expect(page.get_by_role("button", name="New")).to_be_visible()
    assert web.summary["status"] == "interrupted"


def test_choosing_a_config_keeps_what_was_typed_and_shows_a_typo(page, runs, simulator):
    sim = simulator(*FAST)
    scenarios = {"scenarios": [{"name": "short", "input_tokens": 30}], "output_tokens": 7}
    other = runs.config("http://127.0.0.1:1", "openai-completions", None, scenarios, load={"requests": 9})
    runs.write("configs/other.yaml", other.read_text())
    runs.write("configs/typo.yaml", "target: {url: x}\nlaod: {users: 2}\n")
    web = runs.web(None)
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, web)
    press(page, "Start")
    expect(beside(page, "Host")).to_be_in_viewport()
    field(page, "Host").fill(sim.url)
    field(page, "Config").select_option("configs/typo.yaml")
    expect(beside(page, "Config")).to_contain_text("line 2: laod is not a known key")
    field(page, "Config").select_option("configs/other.yaml")
    expect(field(page, "Output tokens")).to_have_value("7")
    expect(field(page, "Host")).to_have_value(sim.url)
    expect(field(page, "Input tokens")).to_be_hidden()
    field(page, "API").select_option("openai-embeddings")
    expect(field(page, "Batch")).to_be_visible()
    expect(field(page, "TTFT (ms)")).to_be_hidden()
    page.locator("[data-field=llm_api]").get_by_text("reset").click()
    expect(field(page, "API")).to_have_value("openai-completions")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    press(page, "Start")
    expect_state(page, "ended", "all its requests were sent")
    assert [(line["api"], line["output_tokens"]) for line in sim.log()] == [("openai-completions", 7)] * 9


def test_the_live_page_draws_changes_the_rate_and_keeps_its_history(page, runs, simulator):
    sim = simulator(*FAST, "--fault", "429=0.1", "--fault", "error=0.1")
    web = runs.web(runs.config(sim.url, slo={"ttft_ms": 500}, load={"rate": 10, "duration": 600}))
    page.goto(f"{web.url}/llm/")
    expect_state(page, "idle")
    page.get_by_role("link", name="Start one in Locust").click()
    press(page, "Start")
    expect_state(page, "running", "10 requests/s")
    expect(page.locator("header").get_by_text("Users", exact=True)).to_be_hidden()
    press(page, "Edit")
    field(page, "Requests/s").fill("12.0")
    press(page, "Update")
    expect_state(page, "running", "12 requests/s")
    page.get_by_role("link", name="LLM live charts").click()
    for title in ("TTFT", "TPOT", "ITL", "throughput", "in flight", "SLO", "http_429", "Server queue", "CPU"):
        expect(chart(page, title).locator("canvas")).to_be_visible()
    page.get_by_label("Requests/s").fill("25")
    press(page, "Set rate")
    expect(page.locator("#top")).to_contain_text("from 12 to 25 requests/s")
    expect(page.locator("#top").get_by_text("The rate was changed")).to_have_count(2)

    def times():
        answer = page.wait_for_event("response", lambda response: response.url.endswith("/llm/state"))
        return answer.json()["charts"][0]["x"]

    history = times()
    page.reload()
    expect(page.get_by_label("Requests/s")).to_have_value("25")
    assert times()[: len(history)] == history
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")
    press(page, "Stop")
    expect_state(page, "ended")
    expect(page.locator("#top .verdict")).to_contain_text(web.summary["verdict"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download report").click()
    assert download.value.path().read_bytes() == (web.folder / "report.html").read_bytes()


def test_locusts_class_picker_shapes_and_custom_parameters_work_beside_our_fields(page, runs, simulator):
    others = """
from locust import LoadTestShape, events

@events.init_command_line_parser.add_listener
def _(parser):
    parser.add_argument("--crowd", type=int, default=1)

class Crowd(LoadTestShape):
    def tick(self):
        return self.runner.environment.parsed_options.crowd, 10
"""
    locustfile = runs.write("picked.py", LOCUSTFILE.read_text() + others)
    web = runs.web(runs.config(simulator(*FAST).url), "--class-picker", locustfile=locustfile)
    visit(page, web)
    page.locator("select[name=shapeClass]").select_option("Crowd")
    expect(page.get_by_role("radio", name="The shape Crowd")).to_be_checked()
    expect(field(page, "Number of users")).to_be_hidden()
    page.get_by_text("Custom parameters").click()
    page.locator("input[name=crowd]").fill("3")
    press(page, "Start")
    expect_state(page, "running", "the shape Crowd")
    wait_for(lambda: '"user_count": 3' in http(f"{web.url}/stats/requests")[1], what="the shape's users")
    press(page, "Stop")
    expect_state(page, "ended")
    assert f"-f {locustfile} --crowd 3" in (web.folder / "report.html").read_text()


def serve(runs, *words, env=None):
    """An `llm-users` command with its web UI at `.url`, and its results in the default folder."""
    port = free_port()
    web = runs.cli(*words, "--web-port", port, env=env)
    web.url = f"http://127.0.0.1:{port}"
    wait_for(lambda: http(web.url)[0] or web.process.poll() is not None, what="the web UI")
    assert web.process.poll() is None, web.output
    return web


@PROCESSES
def test_the_fields_and_the_state_follow_the_class_pickers_ticks(page, runs, simulator, flags):
    classes = """
from locust import User, constant, task
from llm_users import LLMUser, OpenAIUser

class Model(LLMUser):
    pass

class Own(OpenAIUser):
    @task
    def ask(self):
        self.client.generate("Hi", max_tokens=2)

class Plain(User):
    wait_time = constant(1)
    tasks = [lambda user: None]
"""
    sim = simulator(*FAST)
    config = runs.config(sim.url, load={"requests": 2})
    web = runs.web(config, "--class-picker", *flags, locustfile=runs.write("picked.py", classes))
    visit(page, web, flags)

    def tick(name):
        rows = page.locator("tbody tr:has([type=checkbox])")
        rows.filter(has_text=name).get_by_role("checkbox").check()
        for row in rows.filter(has_not_text=name).all():
            row.get_by_role("checkbox").uncheck()

    tick("Own")
    expect(field(page, "Output tokens")).to_be_hidden()
    expect(field(page, "API").locator("option[value=tgi]")).to_have_count(0)
    press(page, "Start")
    expect_state(page, "ended", "all its requests were sent")
    new_run(page)
    tick("Model")
    field(page, "API").select_option("tgi")
    field(page, "Output tokens").fill("7")
    press(page, "Start")
    expect(page.locator("#llm-results")).to_contain_text(re.compile(f"are in {web.folder.name}-2"))
    assert [(line["api"], line["output_tokens"]) for line in sim.log()] == [("openai-chat", 2)] * 2 + [
        ("tgi", 7)
    ] * 2

    expect(page.locator("#llm-outcome .verdict")).to_be_visible()
    new_run(page)
    tick("Plain")
    expect(page.locator("[data-field]:visible")).to_have_count(4)
    field(page, "Number of users").fill("2")
    press(page, "Start")
    expect_state(page, "running", "2 users · no LLM user")
    expect(page.locator("#llm-outcome .verdict")).to_have_count(0)
    page.get_by_role("link", name="LLM live charts").click()
    press(page, "Stop")
    expect_state(page, "ended")


@PROCESSES
def test_the_capacity_is_found_with_no_config_and_outlasts_a_restart(page, runs, simulator, flags):
    sim = simulator("--ttft-ms", 20, "--tpot-ms", 20, "--slots", 4)
    web = serve(runs, "search" if flags else "run", "--web", *flags)
    visit(page, web, flags)
    if not flags:
        page.get_by_role("radio", name="Find the capacity").check()
    field(page, "Measured in").select_option("users")
    typed = {"Host": sim.url, "Label": "small", "Peak": "20", "Highest load": "16", "Shortest step": "0.5s"}
    typed |= {"Input tokens": "20", "Output tokens": "10", "TTFT (ms)": "{p90: 150}"}
    type_in(page, typed)
    press(page, "Start")
    expect_state(page, "running", r"step \d")
    page.get_by_role("link", name="LLM live charts").click()
    expect(page.locator("#top")).to_contain_text(re.compile(r"After \d+ steps?, the capacity is"))
    expect(chart(page, "Closing in").locator("canvas")).to_be_visible()
    expect(page.locator("#steps")).to_contain_text("missed")
    expect_state(page, "ended", "the search was done")
    (stored,) = runs.folder.glob("results/*/search.json")
    search = json.loads(stored.read_text())
    assert 2 <= search["capacity"]["value"] <= 4  # A fifth user waits for a slot.
    expect(page.locator("#top .verdict")).to_contain_text(
        f"OK The server holds {search['capacity']['value']} users"
    )
    expect(page.locator("#top")).to_contain_text(
        f"{search['plan']['replicas']} replicas for a peak of 20 users"
    )
    expect(page.locator("#steps tbody tr")).to_have_count(len(search["steps"]))
    link = page.get_by_role("link", name="report.html").get_attribute("href")
    page.goto("about:blank")
    web.signal(signal.SIGINT)
    web.wait(0)

    web = serve(runs, "run", "--web")
    assert http(web.url + link[1:])[1] == stored.with_name("report.html").read_text()
    page.goto(f"{web.url}/llm/runs")
    expect(page.locator(".run")).to_contain_text(
        re.compile(r"small.*a search over users.*127.*OK The", re.DOTALL)
    )
    press(page, "Run again")
    expect(page.get_by_role("radio", name="Find the capacity")).to_be_checked()
    for label, value in typed.items():
        expect(field(page, label)).to_have_value(value)


def test_stored_runs_are_opened_compared_trended_and_run_again(page, runs, simulator):
    sim, root = simulator(*FAST), runs.folder / "results"
    for day in range(8):
        made = nights.run(
            day,
            1.5 if day > 4 else 1,
            {"label": MARKUP, "target.url": sim.url, "tokenizer": "words", "target.model": None},
        )
        nights.store(made, root / f"-night #{day}", day)
    shutil.copytree(ROOT / "tests/fixtures/results-format-1", root / "old")
    shutil.copytree(root / "old", runs.folder / "outside")
    (root / "link").symlink_to(runs.folder / "outside")
    runs.write("results/broken/summary.json", "{")
    web = serve(runs, "run", "--web")
    for name in ("link", "..%2Foutside", "old/..%2F..%2Foutside", "%2F" + str(runs.folder / "outside")):
        assert http(f"{web.url}/llm/runs/{name}/summary.json")[0] == 404
    assert http(f"{web.url}/llm/compare?run=old&run=../outside")[0] == 400

    page.goto(f"{web.url}/llm/runs")
    rows = page.locator(".run:visible")
    expect(rows).to_have_count(10)
    expect(rows.filter(has_text="DAMAGED")).to_contain_text("summary.json is damaged")
    page.get_by_role("link", name="old", exact=True).click()
    expect(chart(page, "TTFT").locator("canvas")).to_be_visible()
    assert not (root / "old/report.html").exists()
    page.go_back()
    page.get_by_label("Filter").fill("night #")
    expect(rows).to_have_count(8)
    for day in (0, 7):
        page.get_by_label(f"Tick -night #{day}").check()
    with page.expect_popup() as popup:
        press(page, "Did it get slower?")
    expect(popup.value.locator(".verdict")).to_contain_text("It got worse")
    page.get_by_role("link", name="Trend").first.click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".verdict")).to_contain_text("WORSE It last changed")
    expect(chart(page, "TPOT").locator("canvas")).to_be_visible()

    for _ in range(2):  # The second time, Locust's page shows the last run, and the form is its dialog.
        page.goto(f"{web.url}/llm/runs")
        rows.filter(has_text="#3").get_by_role("button", name="Run again").click()
        expect(field(page, "Requests/s")).to_have_value("5")
        expect(field(page, "Run time")).to_have_value("60s")
        field(page, "Run time").fill("1s")
        press(page, "Start")
        expect(page.locator(".llm-form")).to_have_count(0)
        expect(page.get_by_role("button", name="New")).to_be_visible()
    wait_for(lambda: len(list(root.glob("2*/summary.json"))) == 2, what="both runs")


def test_a_thousand_runs_list_at_once(page, runs):
    first = nights.run(0).write(runs.folder / "results/0")
    for number in range(1, 1000):
        shutil.copytree(first, first.with_name(str(number)), copy_function=os.link)
    web = serve(runs, "run", "--web")
    for _ in range(2):
        began = time.monotonic()
        page.goto(f"{web.url}/llm/runs")
        expect(page.locator(".run")).to_have_count(1000)
        print(f"listed in {(took := time.monotonic() - began):.2f} s")
    assert took < 5


def test_a_tab_that_is_behind_does_not_start_what_it_did_not_show(page, runs, simulator):
    sim = simulator(*FAST)
    web = runs.web(runs.config(sim.url, load={"duration": 600}))
    visit(page, web)
    page.evaluate(
        "Object.defineProperty(document, 'hidden', {value: true, configurable: true})"
    )  # It stops asking.
    page.wait_for_timeout(300)
    http(f"{web.url}/llm/settings", {"user_count": 3})
    press(page, "Start")
    expect(page.locator(".llm-foot")).to_contain_text("changed in another tab")
    expect(field(page, "Number of users")).to_have_value("3")
    assert sim.log() == []
    page.evaluate("delete document.hidden")
    press(page, "Start")
    expect_state(page, "running", "3 users")
    press(page, "Edit")
    field(page, "Number of users").fill("0")
    press(page, "Update")
    expect_state(page, "running", "0 users")


def test_the_manuals_login_keeps_out_all_but_its_password(page, runs, simulator):
    (recipe,) = blocks("python", [ROOT / "docs/dashboard.md"])
    nights.run(0).write(runs.folder / "results/a")
    flags = ("-f", runs.write("login.py", recipe.text), "--web-login", "--web-base-path", "/team")
    web = serve(runs, "run", "--web", *flags, env={"WEB_PASSWORD": "made-up"})
    base = f"{web.url}/team"
    for route in ("/llm/runs", "/llm/runs/a/summary.json", "/llm/trend?label=nightly", "/metrics"):
        assert "nightly" not in (answer := http(base + route)[1])
        assert "llm_users_" not in answer
    assert "llm_users_running" in http(f"{base}/metrics", headers={"Authorization": "Bearer made-up"})[1]
    page.goto(f"{base}/llm/runs")
    for password in ("wrong", "made-up"):
        page.locator("[name=username]").fill("me")
        page.locator("[name=password]").fill(password)
        press(page, "Login")
        if password == "wrong":
            expect(page.get_by_text("Wrong password")).to_be_visible()
    page.get_by_role("link", name="All runs").click()
    page.get_by_role("link", name="nightly").click()
    expect(page.locator(".verdict")).to_contain_text("OK")
    page.go_back()
    press(page, "Run again")
    expect(field(page, "Label")).to_have_value("nightly")


def test_a_real_server_with_a_wrong_api_and_a_missing_key(page, runs, tmp_path):
    need(install.is_installed(install.llama_cpp), "llama.cpp is missing: run tests/real/servers/install.py")
    key = "made-up-0123456789"
    with openai_like.llama_cpp(tmp_path, "--api-key", key) as server:
        small = {"workload": {"input_tokens": 8, "output_tokens": 2}, "load": {"requests": 2}}
        keyed = runs.config(server.url, "tgi", {"api_key_env": "TEAM_KEY"}, **small)
        runs.write("configs/keyed.yaml", keyed.read_text())
        web = runs.web(runs.config(server.url, "openai-chat", **small), env={"TEAM_KEY": key})
        visit(page, web)
        press(page, "Start")
        expect(page.locator("#llm-problem")).to_contain_text(re.compile("401.*This page takes no key"))
        expect_state(page, "refused")
        expect(page.locator("#llm-outcome .verdict")).to_contain_text(re.compile("REFUSED.*401"))
        new_run(page)
        expect(beside(page, "API key")).to_contain_text("This page takes no key")

        field(page, "Config").select_option("configs/keyed.yaml")
        expect(field(page, "API key")).to_have_text("From $TEAM_KEY")
        press(page, "Start")
        expect(page.locator("#llm-problem")).to_contain_text(re.compile("404.*Check API"))
        new_run(page)
        expect(beside(page, "API")).to_contain_text("Check API, Host and Model")
        field(page, "API").select_option("openai-chat")
        press(page, "Start")
        expect_state(page, "ended", "all its requests were sent")
        assert Results(f"{web.folder}-3").summary["requests"]["ok"] == 2
        assert key not in page.content()
        page.goto("about:blank")

        # With no config, the first refusal says all that a second start needs.
        visit(page, web := serve(runs, "run", "--web"))
        brief = {"Input tokens": "8", "Output tokens": "2", "Request limit": "2"}
        type_in(page, {"Host": server.url} | brief)
        press(page, "Start")
        expect(page.locator("#llm-problem")).to_contain_text("API_KEY")
        command = shlex.split(page.locator("#llm-problem").text_content().rpartition(": ")[2])
        visit(page, serve(runs, *command[1:], env={"API_KEY": key}))
        type_in(page, brief)
        press(page, "Start")
        expect(page.locator("#llm-outcome .verdict")).to_contain_text("2 requests succeeded")
        page.get_by_role("link", name="All runs").click()
        expect(page.locator(".run .badge").last).to_have_text("REFUSED")
        page.get_by_role("button", name="Run again").first.click()
        expect(field(page, "API key")).to_have_text("From $API_KEY")
        page.goto(f"{web.url}/llm/runs")  # This process was not told to send a key there.
        page.get_by_role("button", name="Run again").first.click()
        expect(beside(page, "Config")).to_contain_text("That run sends a key")
