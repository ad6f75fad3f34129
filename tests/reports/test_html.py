import re
import shutil
import tempfile

import pytest
from msgspec.structs import replace

from llm_users.config import dump_config
from llm_users.datatypes.run_info import WorkerInfo
from llm_users.metrics.answers.changes import Change
from llm_users.metrics.answers.compare import compare
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.server import ServerSample
from llm_users.reports.html.pages import render, render_comparison, templates
from llm_users.text.wording import number
from tests.support.pages import Page
from tests.support.records import START, as_json, failure, record, run_of, synthetic_run
from tests.support.reports import MARKUP, SLO, report_of, samples, searched, sweep, with_markup


@pytest.fixture(scope="module")
def swept():
    run = sweep()
    return as_json(run.summary()), Page(report_of(run, samples(range(60))))


def verdict_class(page):
    return next(attrs["class"] for _, attrs in page.tags if attrs.get("class", "").startswith("verdict"))


def test_compiled_templates_are_kept_where_they_can_be_and_change_nothing(tmp_path, monkeypatch):
    def afresh():
        templates.cache_clear()
        return templates()

    run = run_of([record()])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    afresh()
    page = report_of(run)
    monkeypatch.setattr(afresh(), "compile", None)
    assert report_of(run) == page
    for compiled in tmp_path.glob("*/*"):
        compiled.write_bytes(compiled.read_bytes()[:30])
    afresh()
    assert report_of(run) == page  # They are damaged.
    afresh()
    shutil.rmtree(tmp_path)
    assert report_of(run) == page  # It cannot write there.
    afresh()
    assert report_of(run) == page  # It has no folder.


def test_the_verdict_comes_first_and_the_sections_in_order(swept):
    summary, page = swept
    assert page.text.index(summary["verdict"]) < page.text.index("Workload")
    assert page.headings == [
        "What each load gave",
        "Stages",
        "Figures at 20 requests/s",
        "Failures",
        "More curves",
        "Scenarios, all loads together",
        "Turns of the conversations, all loads together",
        "Scenarios in each stage",
        "Timelines",
        "The server's view",
        "Latency distributions",
        "Latency against length",
        "The slowest requests",
        "For the record",
        "How to repeat this run",
    ]
    assert "llm-users run config.yaml" in page.text
    assert "workload.salt=0" in page.text


def test_nothing_is_loaded_from_elsewhere(swept):
    addresses = [attrs[key] for _, attrs in swept[1].tags for key in ("src", "href") if key in attrs]
    assert addresses == ["data:,"]
    assert not re.search(r"@import|url\(", report_of(run_of([record()])))


def test_headline_figures_have_intervals_unless_they_pool_several_loads():
    run = synthetic_run(duration=30)
    median, interval = run.summary().metrics["ttft_ms"].p50, run.summary().intervals["ttft_ms.p50"]
    expected = f"{number(median)} {number(interval.low)} to {number(interval.high)}"
    assert Page(report_of(run)).row("TTFT, ms")[3] == expected
    run = synthetic_run(rates=(5, 10), duration=15)
    run.info.stages[1].to = 20
    page = Page(report_of(run))
    assert "Figures of all stages together" in page.headings
    assert page.row("TTFT, ms")[3] == number(run.summary().metrics["ttft_ms"].p50)


def test_tables_hold_the_summarys_figures_and_mark_few_samples(swept):
    summary, page = swept
    few, many = (stage["metrics"]["ttft_ms"]["p99"] for stage in summary["stages"][::3])
    assert f"{number(few)}*" in page.row("5/s")
    assert number(many) in page.row("30/s")
    assert page.row("5/s")[-1] == "met"
    assert page.row("30/s")[-1].startswith("missed")
    assert page.row("rag")[1] == str(summary["scenarios"]["rag"]["requests"]["sent"])
    assert page.row("http_429")[1::2] == [str(summary["requests"]["failed"]), "Model is overloaded"]


def test_the_curve_has_a_point_for_each_stage_and_the_slo(swept):
    summary, page = swept
    curve = page.chart("(TTFT)")
    assert [(point["x"], point["y"]) for point in curve["points"]] == [
        (stage["throughput"]["output_tokens_per_s"], stage["metrics"]["ttft_ms"]["p95"])
        for stage in summary["stages"]
    ]
    assert [point["colour"] for point in curve["points"]] == ["good", "good", "good", "bad"]
    assert [bound["value"] for bound in curve["bounds"]] == [250]


def test_the_curve_bends_back_where_more_load_gave_less_throughput():
    run = sweep()
    tally = run.tally()
    summary = tally.summary()
    for stage, speed in zip(summary.stages, (100, 200, 400, 300), strict=True):
        stage.throughput.output_tokens_per_s = speed
    curve = Page(render(summary, tally.charts(), "", [], None)).chart("(TTFT)")
    assert curve["x"] == sorted(curve["x"])
    assert [curve["x"][index] for index in curve["series"][0]["path"]] == [100, 200, 400, 300]


def test_the_servers_view_shares_the_time_axis_and_its_marks(swept):
    queue, ttft = swept[1].chart("Server queue"), swept[1].chart("(TTFT)", 1)
    assert (queue["x_range"], queue["spans"]) == (ttft["x_range"], ttft["spans"])
    assert [(span["label"], span["start"]) for span in ttft["spans"]][1::3] == [
        ("10 requests/s", 15),
        ("drain", 60),
    ]
    assert (queue["x"][10], queue["series"][0]["values"][10]) == (10, 3)
    assert set(swept[1].chart("KV cache")["series"][0]["values"][:60]) == {25}


def test_failed_scrapes_leave_a_hole_and_unknown_figures_no_chart():
    scraped = [ServerSample(time=START + at, queue=2) for at in (-5, 0, 1, 2, 8, 9)]
    page = Page(report_of(run_of([record(at) for at in range(10)]), scraped))
    assert page.chart("Server queue")["series"][0]["values"] == [2, 2, 2, *[None] * 5, 2, 2]
    assert [chart["title"] for chart in page.charts if "Server" in chart["title"]] == ["Server queue"]


def test_warm_up_is_shaded_and_not_drawn_as_failing():
    page = Page(report_of(run_of([record(at, warmup=at < 3) for at in range(8)], warmup=3, duration=5)))
    rate = page.chart("Request rate")
    assert rate["spans"][0] == {"label": "warm-up", "start": 0, "end": 3, "shaded": True}
    assert [series["values"] for series in rate["series"]] == [[1] * 8, [None] * 3 + [1] * 5]


def test_a_search_leads_with_its_capacity_and_the_figures_at_that_load():
    run, search = searched()
    page = Page(report_of(run, search=search))
    assert search.verdict in page.text
    assert run.summary().verdict not in page.text
    held, (low, high) = search.steps[search.best], search.capacity.interval
    assert page.headings[:3] == ["What each load gave", "Steps of the search", f"Figures at {held.load}"]
    assert page.row("TTFT, ms")[8] == str(held.requests.ok) == page.row(f"{held.value:g}/s, held")[1]
    assert re.search(rf"Capacity\s+{held.value:g}requests/s\s+true: {low:g} to {high:g}", page.text)
    plan = f"{search.plan.replicas} replicas for a peak of 100 requests/s"
    order = [search.verdict, plan, "If one is lost", "Cost a month", "routed evenly", "What each load gave"]
    assert sorted(order, key=page.text.index) == order
    assert "llm-users search config.yaml" in page.text


def test_a_run_of_failures_shows_no_latency():
    page = Page(report_of(run_of([failure(at, f"http_{500 + at}") for at in range(9)], SLO)))
    assert verdict_class(page) == "verdict bad"
    assert not [chart for chart in page.charts if chart["unit"] == "ms"]
    kinds = page.chart("Failures by kind")["series"]
    assert kinds[-1]["label"] == "others"
    assert sum(sum(kind["values"]) for kind in kinds) == 9


def test_a_run_that_does_not_stream_shows_what_it_can_measure():
    page = Page(report_of(synthetic_run(streams=False, duration=10)))
    assert "Not streamed, so no TTFT, TPOT or ITL" in page.text
    assert page.row("e2e per token, ms")
    assert page.chart("e2e against prompt length")["x"]
    assert not [chart for chart in page.charts if re.search("TTFT|TPOT|ITL", chart["title"])]


@pytest.mark.parametrize(
    ("records", "info", "tone"),
    [
        ([record()], {}, "good"),
        ([], {}, "bad"),
        ([record()], {"status": "interrupted"}, "warn"),
        ([record()], {"status": "incomplete", "workers": {"a": WorkerInfo(lost=True)}}, "warn"),
        ([record(at / 10, touched=True, late_ms=80, late_first_ms=80) for at in range(50)], {}, "warn"),
    ],
)
def test_only_a_whole_trusted_run_is_green(records, info, tone):
    run = run_of(records, **info)
    page, summary = Page(report_of(run)), as_json(run.summary())
    assert verdict_class(page) == f"verdict {tone}"
    assert all(
        warning in page.text for warning in [*summary["warnings"], summary["generator"]["message"] or ""]
    )
    assert not re.search(r"\b(None|nan|inf)\b", page.text)


def test_text_from_servers_and_users_stays_text():
    page = Page(report_of(with_markup()))
    assert "img" not in [tag for tag, _ in page.tags]
    assert page.row(MARKUP)
    assert page.chart("Failures by kind")["series"][0]["label"] == MARKUP
    assert not re.search("[\u202e\x1b]", page.text)


def test_the_size_is_bounded_however_long_and_varied_the_run():
    """Past the size of every sample and table, more requests add only digits."""
    day = 86_400
    records = [record(at * 8, 50 + at % 997, scenario=f"s{at % 6}", turn=1 + at % 40) for at in range(10_000)]
    records += [failure(at * 80, f"kind_{at}", "x" * 5000) for at in range(1000)]
    run = run_of(records, duration=day)
    tally = run.tally()
    source = render(
        tally.summary(), tally.charts(), dump_config(run.config), samples(range(0, day, 20)), None
    )
    assert len(source.encode()) < 1_000_000
    assert 400 < len(Page(source).chart("Server queue")["x"]) <= 500


def test_a_comparison_shows_each_change_with_its_interval():
    figure = Change(
        name="ttft_ms.p50",
        label="TTFT p50",
        unit="ms",
        stage=None,
        base=100,
        new=120,
        tolerance=0.05,
        relative=True,
        higher_is_better=False,
        required=True,
    )
    figures = [replace(figure, change=0.2, low=0.1, high=0.3, verdict="worse"), replace(figure, stage=MARKUP)]
    base, new = ([Result(name, sweep().summary())] for name in (MARKUP, "b"))
    comparison = replace(
        compare(base, new), result="worse", exit_status=1, warnings=["The workloads differ."], figures=figures
    )
    page = Page(render_comparison(comparison, base, new))
    assert all(page.text.count(text) == 1 for text in ("Workload", "95% within TTFT 250 ms", "4.50 an hour"))
    assert verdict_class(page) == "verdict bad"
    assert "The workloads differ." in page.text
    assert page.rows[1][:5] == ["TTFT p50, ms", "100", "120", "+20.0%", "+10.0% to +30.0%"]
    assert [attrs["d"] for _, attrs in page.tags if attrs.get("class") == "range"] == ["M31.7 0H95"]
    assert not {"img", "script"} & {tag for tag, _ in page.tags}
