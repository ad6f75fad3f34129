"""Every kind of report in real Chromium: on a wide screen, on a phone, in the dark and on paper."""

import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from llm_users.cli import main
from tests.support.needs import need
from tests.support.pages import Page
from tests.support.reports import MARKUP, batching, searched, write, write_every_kind

pytestmark = pytest.mark.real
expect.set_options(timeout=60_000)

KINDS = """plain sweep broken search agents crowded embeddings paused failures one none unstreamed markup
    setups comparison"""
PICTURE = "canvas => canvas.toDataURL()"
COLOURED_PIXELS = """canvases => canvases.map(canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, at) => at % 4 == 0 && Math.abs(red - data[at + 2]) > 40).length;
})"""
OUT_OF_SIGHT = """() => [...document.querySelectorAll("td, .tile, canvas, dd, pre")]
  .filter(each => each.getBoundingClientRect().right > document.body.getBoundingClientRect().right + 1)
  .map(each => each.outerHTML)"""


@pytest.fixture
def page(browser):
    """Offline, and with a console that must stay free of errors."""
    problems = []
    with browser.new_context(viewport={"width": 1280, "height": 900}, offline=True) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        yield page
    assert problems == []


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    found = {name: folder / "report.html" for name, folder in write_every_kind(root).items()}
    sides = [str(write(batching(name, tpot_ms), root / name)) for name, tpot_ms in (("tp2", 8), ("tp1", 12))]
    found |= {name: root / f"{name}.html" for name in ("setups", "comparison")}
    assert main(["report", *sides, "--html", str(found["setups"])]) == 0
    assert main(["compare", *sides, "--html", str(found["comparison"])]) == 1
    return found


def chart(page, title):
    return page.locator("figure", has_text=title).first


def printed(page, tmp_path):
    """The text of each A4 page."""
    need(shutil.which("pdftotext"), "poppler-utils is not installed")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    command = ["pdftotext", "-raw", tmp_path / "report.pdf", "-"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return ["".join(sheet.split()) for sheet in text.split("\f")]


@pytest.mark.parametrize("kind", KINDS.split())
def test_it_draws_offline_and_nothing_is_out_of_sight_on_a_phone_or_on_paper(page, reports, kind):
    page.goto(reports[kind].as_uri())
    expect(page.locator("canvas")).to_have_count(len(Page(reports[kind].read_text("utf-8")).charts))
    assert all(page.locator("canvas").evaluate_all(COLOURED_PIXELS))

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("[...document.querySelectorAll('canvas')].every(each => each.clientWidth < 360)")
    assert page.evaluate(OUT_OF_SIGHT) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.set_viewport_size({"width": 1280, "height": 900})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(OUT_OF_SIGHT) == []
    assert all(
        width > 300
        for width in page.locator("canvas:visible").evaluate_all("all => all.map(c => c.clientWidth)")
    )


@pytest.mark.parametrize("kind", ["plain", "sweep", "search", "agents"])
def test_the_first_printed_page_stands_alone_and_the_config_is_printed(page, reports, kind, tmp_path):
    page.goto(reports[kind].as_uri())
    first, *others = printed(page, tmp_path)
    for text in page.locator(".verdict, .tile .value, .tiles + dl dd").all_inner_texts():
        assert "".join(text.split()) in first
    assert all(word in first for word in ("Workload", "SLO"))
    assert ("4.50anhour" in first) == (kind in ("sweep", "search"))
    assert ("Throughputagainstload" in first) == (kind in ("sweep", "search"))
    if kind == "search":
        assert "replicasforapeakof100requests/s" in first and "routedevenly" in first and not any(others)
    else:
        assert "stall_timeout:" in "".join(others)


@pytest.mark.parametrize("warnings", [0, 1, 2, 3, 8])
def test_a_search_prints_on_one_page_however_much_it_says(page, tmp_path, warnings):
    run, search = searched()
    search.warnings = [f"{number}: {'Something is amiss. ' * 10}" for number in range(warnings)]
    page.goto((write(run, tmp_path / "search", search=search) / "report.html").as_uri())
    for paper in ("A4", "Letter"):
        assert page.pdf(format=paper).count(b"/Type /Page\n") == 1


def test_markup_from_a_server_is_shown_not_run(page, reports):
    page.goto(reports["markup"].as_uri())
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(chart(page, "Failures by kind")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_timelines_zoom_together(page, reports):
    page.goto(reports["plain"].as_uri())
    ttft, queue = chart(page, "Time to first token").locator(".u-over"), chart(page, "Server queue")

    def first_second():
        queue.locator(".u-over").hover(position={"x": 1, "y": 40})
        return expect(queue.locator(".u-value").first)

    first_second().to_have_text("0 s")
    ttft.drag_to(ttft, source_position={"x": 150, "y": 40}, target_position={"x": 250, "y": 40}, steps=5)
    first_second().to_have_text(re.compile(r"^1\d s$"))
    ttft.dblclick()
    first_second().to_have_text("0 s")


def test_the_report_follows_the_colour_scheme_and_prints_light(page, reports):
    page.goto(reports["one"].as_uri())
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    light = page.locator("canvas").first.evaluate(PICTURE)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")
    page.wait_for_function("light => document.querySelector('canvas').toDataURL() != light", arg=light)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate("Marks.colour('card')") == "#fff"
