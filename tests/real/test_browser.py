"""The web UI and the reports in real Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.needs import need
from tests.support.pages import MARKUP, Page, every_report
from tests.support.runs import wait_for

pytestmark = pytest.mark.real
expect.set_options(timeout=60_000)

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PICTURE = "canvas => canvas.toDataURL()"
COLOURED_PIXELS = """canvases => canvases.map(canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, at) => at % 4 == 0 && Math.abs(red - data[at + 2]) > 40).length;
})"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    need(path, "Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    """A page whose console must stay free of errors, and which may ask nothing of another host."""
    problems, own = [], ("http://127.0.0.1:", "file:", "data:")
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.route(
            lambda url: not url.startswith(own),
            lambda route: (problems.append(route.request.url), route.abort()),
        )
        yield page
    assert problems == []


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    for name, source in every_report().items():
        (folder / f"{name}.html").write_text(source, encoding="utf-8")
    return folder


def chart(page, title):
    return page.locator("figure", has_text=title).first


def polled_times(page):
    answer = page.wait_for_event("response", lambda response: response.url.endswith("/llm/state"))
    return answer.json()["charts"][0]["x"]


def assert_drawn(page, path):
    page.goto(path.as_uri())
    expect(page.locator("canvas")).to_have_count(len(Page(path.read_text(encoding="utf-8")).charts))
    assert all(page.locator("canvas").evaluate_all(COLOURED_PIXELS))


@pytest.mark.parametrize("name", ["sweep", "search", "failures", "one", "none", "unstreamed", "markup"])
def test_every_kind_of_report_draws_offline_and_fits_a_phone(page, reports, name):
    page.context.set_offline(True)
    assert_drawn(page, reports / f"{name}.html")
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 380")
    page.wait_for_function("[...document.querySelectorAll('canvas')].every(c => c.clientWidth < 380)")


def test_markup_from_a_server_is_shown_not_run(page, reports):
    page.goto((reports / "markup.html").as_uri())
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(chart(page, "Failures by kind")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_timelines_zoom_together(page, reports):
    page.goto((reports / "sweep.html").as_uri())
    ttft, queue = chart(page, "Time to first token").locator(".u-over"), chart(page, "Server queue")

    def first_second():
        queue.locator(".u-over").hover(position={"x": 1, "y": 40})
        return expect(queue.locator(".u-value").first)

    first_second().to_have_text("0 s")
    ttft.drag_to(ttft, source_position={"x": 100, "y": 40}, target_position={"x": 200, "y": 40}, steps=5)
    first_second().to_have_text(re.compile(r"^[12]\d s$"))
    ttft.dblclick()
    first_second().to_have_text("0 s")


def test_the_report_follows_the_colour_scheme(page, reports):
    page.goto((reports / "one.html").as_uri())
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    light = page.locator("canvas").first.evaluate(PICTURE)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")
    page.wait_for_function("light => document.querySelector('canvas').toDataURL() != light", arg=light)


def test_a_run_from_the_form_to_the_report(page, runs, simulator, tmp_path):
    sim = simulator("--ttft-ms", "50", "--tpot-ms", "5", "--fault", "429=0.1")
    web = runs.web(runs.config(f"{sim.url}/to-be-replaced", slo={"ttft_ms": 500}, load={"duration": 600}))
    page.goto(web.url)
    link, status = page.get_by_role("link", name="LLM live charts"), page.locator("#status")
    link.click()
    expect(status).to_have_text("idle")
    page.get_by_role("link", name="Start one in Locust").click()

    page.locator("select[name=llmApi]").select_option("openai-chat")
    typed = {"host": sim.url, "llmModel": "typed", "llmInputTokens": "33", "llmOutputTokens": "12"}
    for name, value in {**typed, "llmRate": "10"}.items():
        page.locator(f"input[name={name}]").fill(value)
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    link.click()
    expect(status).to_have_text("running")
    for title in ("TTFT", "TPOT", "ITL", "throughput", "in flight", "SLO", "http_429", "Server queue", "CPU"):
        expect(chart(page, title).locator("canvas")).to_be_visible()
    ttft = chart(page, "TTFT").locator("canvas")
    for _ in range(2):
        before = ttft.evaluate(PICTURE)
        wait_for(lambda before=before: ttft.evaluate(PICTURE) != before, what="a moving chart")
    expect(page.locator(".tile", has_text="Tester")).to_contain_text("CPU")

    page.get_by_label("Requests/s").fill("25")
    page.get_by_role("button", name="Set rate").click()
    expect(page.locator("#top")).to_contain_text("from 10 to 25 requests/s")
    history = polled_times(page)
    page.reload()
    expect(page.get_by_label("Requests/s")).to_have_value("25")
    assert polled_times(page)[: len(history)] == history

    page.get_by_role("link", name="Back to Locust").click()
    page.get_by_role("button", name="Stop").click()
    link.click()
    expect(status).to_have_text("ended")
    summary = web.summary
    expect(page.locator("#top .verdict")).to_have_text(summary["verdict"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download report").click()
    download.value.save_as(tmp_path / "downloaded.html")
    assert_drawn(page, tmp_path / "downloaded.html")
    expect(page.locator(".verdict")).to_have_text(summary["verdict"])
    expect(page.locator("h1")).to_contain_text("typed")

    served = [line for line in sim.log() if line["outcome"] == "ok"]
    assert len(served) == summary["requests"]["ok"]
    assert {(line["api"], line["model"], line["output_tokens"]) for line in served} == {
        ("openai-chat", "typed", 12)
    }
    assert summary["metrics"]["input_tokens"]["min"] >= 33


def test_choosing_a_config_fills_in_the_form_and_only_changed_fields_override_it(page, runs, simulator):
    sim = simulator("--ttft-ms", "10", "--tpot-ms", "1")
    workload = {"input_tokens": {"dist": "uniform", "min": 30, "max": 40}, "output_tokens": 7}
    offered = runs.config(
        sim.url, "openai-completions", {"model": "other"}, workload, load={"users": 3, "requests": 9}
    )
    runs.write("configs/other.yaml", offered.read_text())
    web = runs.web(None)
    page.goto(web.url)
    expect(page.locator("select[name=llmConfig]")).to_be_visible()
    page.locator("select[name=llmConfig]").select_option("configs/other.yaml")
    filled = {"host": sim.url, "userCount": "3", "llmApi": "openai-completions", "llmModel": "other"}
    for name, value in {**filled, "llmOutputTokens": "7"}.items():
        expect(page.locator(f"form [name={name}]")).to_have_value(value)
    page.locator("input[name=llmOutputTokens]").fill("5")
    page.get_by_role("button", name="Start").click()

    wait_for((web.folder / "summary.json").exists, what="the summary")
    served = sim.log()
    assert [(line["api"], line["model"], line["output_tokens"]) for line in served] == [
        ("openai-completions", "other", 5)
    ] * 9
    assert all(30 <= line["input_tokens"] <= 40 for line in served)
    assert web.summary["load"] == "3 users"
