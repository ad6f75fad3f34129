"""Where a series of runs changed. `python -m tests.support.nights` measures the error rates."""

from msgspec.structs import replace

from llm_users.cli import main
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.trend import trend_of
from llm_users.metrics.checks import Kind
from llm_users.metrics.judge.evidence import RUN
from llm_users.reports.html.trend import render
from llm_users.reports.text.trend import verdict
from tests.support import nights
from tests.support.nights import dated, night
from tests.support.pages import Page
from tests.support.records import synthetic_run
from tests.support.reports import MARKUP, searched


def series(*slowdowns):
    return [night(seed, slowdown) for seed, slowdown in enumerate(slowdowns)]


def shifts(runs, name=None):
    lines = [line for line in trend_of(dated(runs)).lines if name in (None, line.name)]
    return sorted({(shift.run, shift.worse) for line in lines for shift in line.shifts})


def test_a_step_and_a_bad_spell_are_found_where_they_begin_and_end():
    assert shifts(series(*[1] * 6, *[1.3] * 6)) == [(6, True)]
    assert shifts(series(*[1] * 6, 1.3, 1.3, *[1] * 4), "tpot_ms.p50") == [(6, True), (8, False)]
    assert shifts(series(*[1] * 11, 1.3), "tpot_ms.p50") == [(11, True)]


def test_nights_that_scatter_are_no_change_and_three_cannot_tell():
    assert shifts(series(*[1] * 12)) == shifts(series(1, 1.3, 1, 1, 1.3, 1, 1.3, 1.3, 1, 1.3)) == []
    assert verdict(trend_of(dated(series(*[1] * 12))))[0].word == "STEADY"
    assert verdict(trend_of(dated(series(1, 1, 1.3))))[0].word == "UNDECIDED"


def test_failures_that_begin_are_a_change():
    failing = [night(seed, failures=0.1) for seed in range(3)]
    assert shifts(series(*[1] * 6) + failing, "error_rate") == [(6, True)]


def test_other_work_and_untrusted_runs_make_no_change():
    usual, slow = series(*[1] * 6), series(*[1] * 6, *[1.3] * 6)[6:]
    late = RUN.check(Kind.LATENESS, "the tester was late")
    for others in (
        [each._replace(summary=replace(each.summary, checks=[late])) for each in slow],
        [each._replace(summary=replace(each.summary, load_changed=True)) for each in slow],
        [each._replace(summary=replace(each.summary, status="interrupted")) for each in slow],
        [
            each._replace(summary=replace(each.summary, load_asked="9 requests/s"), config=None)
            for each in slow
        ],
        [each._replace(config=nights.run(0, 1, {"workload.turns": 2}, duration=1).config) for each in slow],
        [night(seed, output_tokens=15) for seed in range(4)],
    ):
        assert shifts(usual + others) == []


def test_a_new_model_is_a_change_only_under_a_label():
    def runs(label):
        return [
            each._replace(
                summary=replace(
                    each.summary, label=label, target=replace(each.summary.target, model=str(day < 6))
                )
            )
            for day, each in enumerate(series(*[1] * 6, *[1.3] * 6))
        ]

    assert (shifts(runs("nightly")), shifts(runs(None))) == ([(6, True)], [])


def test_sweeps_are_read_at_one_load_and_searches_at_their_capacity():
    sweep = synthetic_run(rates=(2, 4), duration=10)
    assert trend_of(dated([Result("", sweep.summary(), sweep.config)] * 2)).loads[0].endswith("requests/s")
    run, search = searched()
    found, (low, high) = Result("", run.summary(), run.config, search), search.capacity.interval

    def scaled(by):
        capacity = replace(search.capacity, value=search.capacity.value * by, interval=(low * by, high * by))
        return found._replace(search=replace(search, capacity=capacity))

    assert shifts([found] * 3 + [scaled(0.5)] * 2, "capacity") == [(3, True)]
    assert shifts([found] * 3 + [scaled((low / high) ** 0.9)] * 2) == []


def test_a_label_stays_text():
    runs = [each._replace(summary=replace(each.summary, label=MARKUP)) for each in dated(series(1, 1))]
    page = Page(render([trend_of(runs)], [MARKUP]))
    assert MARKUP in page.text
    assert "img" not in [tag for tag, _ in page.tags]


def test_report_gives_the_trend_of_a_folder_of_nights_and_the_spread_of_repeats(tmp_path, capsys):
    root, out = tmp_path / "nightly", tmp_path / "trend.html"
    for day in range(7):
        nights.store(nights.run(day, 2 if day > 3 else 1, duration=30), root / f"2027010{day}", day)
    (root / "broken").mkdir()
    (root / "broken/summary.json").write_text("{")
    assert main(["report", str(root), "--html", str(out)]) == 0
    said, page = capsys.readouterr(), Page(out.read_text())
    assert "WORSE: It last changed" in said.out
    assert "broken is left out" in said.err
    chart = page.chart("TPOT")
    assert [bound["value"] for bound in chart["bounds"]] == [3.5]
    assert [dot["interval"][0] <= dot["y"] <= dot["interval"][1] for dot in chart["points"]] == [True] * 7
    assert main(["report", str(root), "--csv"]) == 2

    for day in range(7):
        (root / f"2027010{day}").rename(root / str(day + 1))
    assert main(["report", str(root)]) == 0
    assert "7 repeats passed" in capsys.readouterr().out
    assert main(["report", str(root), "--trend"]) == 0
    assert "WORSE" in capsys.readouterr().out


def test_a_trend_is_not_green_if_its_newest_run_could_not_be_compared():
    badge, text = verdict(trend_of(dated([*series(*[1] * 6), night(7, output_tokens=3)])))
    assert badge.word == "UNDECIDED"
    assert text.startswith("The newest run could not be compared, as too few others did the same work.")
