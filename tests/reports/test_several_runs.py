"""Set-ups side by side, repeats, and JUnit files of runs."""

import csv
import io
import shutil
from xml.etree import ElementTree

import pytest

from llm_users.cli import main
from llm_users.reports.exports.junit import RunEnding, runs_junit
from llm_users.text.wording import number
from tests.support.docs import SAMPLE_RESULTS
from tests.support.pages import Page
from tests.support.records import failure, record, run_of, synthetic_run
from tests.support.reports import MARKUP, batching, write


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("setups")
    write(batching("fast", 8, seconds=10), root / "fast")
    write(batching(f"={MARKUP}", 16, seconds=10), root / "slow")
    for repeat in (1, 2, 10):
        synthetic_run(seed=repeat, duration=20, drift=0).write(root / "repeats" / str(repeat))
    synthetic_run(slowdown=1.3, duration=20, drift=0).write(root / "slower")
    return root


@pytest.fixture(autouse=True)
def _inside(root, monkeypatch):
    monkeypatch.chdir(root)


def test_set_ups_side_by_side_in_every_format(tmp_path, capsys):
    flags = [word for kind in ("html", "csv", "markdown") for word in (f"--{kind}", str(tmp_path / kind))]
    assert main(["report", "fast", "slow", *flags]) == 0
    page, markdown = Page((tmp_path / "html").read_text("utf-8")), (tmp_path / "markdown").read_text("utf-8")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "csv").read_text("utf-8"))))

    assert [row["label"] for row in rows] == ["fast"] * 4 + [f"'={MARKUP}"] * 4
    best = next(row for row in rows if row["best"] == "True")
    assert best["load"] == "16 users"
    cost = number(4 / 3600 * 1e6 / float(best["output_tokens_per_s"]))
    assert page.row("fast")[1] == "16 users" and page.row("fast")[-1] == cost
    assert cost in markdown and cost in capsys.readouterr().out

    lead = page.charts[0]
    assert [line["label"] for line in lead["series"]] == ["the frontier", "fast", f"={MARKUP}"]
    assert {(point["x"], point["y"]) for point in lead["points"]} == {
        (float(row["user_tokens_per_s"]), float(row["output_tokens_per_s"])) for row in rows
    }
    assert {lead["x"][at] for at in lead["series"][0]["path"]} == {
        float(row["user_tokens_per_s"]) for row in rows if row["frontier"] == "True"
    }
    assert "img" not in [tag for tag, _ in page.tags] and "<img" not in markdown


def test_a_summary_of_the_first_version_can_stand_beside_others(tmp_path):
    old = shutil.copytree(SAMPLE_RESULTS, tmp_path / "old", ignore=lambda *_: ["requests.jsonl"])
    assert (
        main(["report", str(old), "fast", "--html", str(tmp_path / "html"), "--csv", "--markdown", "md"]) == 0
    )
    assert "differ" in Page((tmp_path / "html").read_text("utf-8")).text


def test_a_folder_of_repeats_shows_their_spread(capsys):
    assert main(["report", "repeats"]) == 0
    shown = capsys.readouterr().out
    medians = [
        synthetic_run(seed=n, duration=20, drift=0).summary().metrics["ttft_ms"].p50 for n in (1, 2, 10)
    ]
    row = next(line for line in shown.splitlines() if line.startswith("TTFT p50"))
    assert shown.endswith("3 of 3 repeats passed.\n")
    assert "Between 3 repeats" in shown and row.split()[-3:-1] == [number(min(medians)), number(max(medians))]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("repeats slower", 1),
        ("repeats slower --tolerance 60% --tolerance ttft_ms.p50=10%", 1),
        (
            "repeats slower" + "".join(f" --tolerance {n}_ms=60" for n in ("ttft", "tpot", "e2e", "itl")),
            0,
        ),
        ("repeats slower --tolerance ttft.p50=10%", 2),
        ("--base repeats repeats/2 --new slower", 2),
    ],
)
def test_compare_takes_repeats_and_a_tolerance_for_each_figure(words, status, capsys):
    assert main(["compare", *words.split()]) == status
    assert status == 2 or "repeats/1, repeats/2, repeats/10" in capsys.readouterr().out


@pytest.mark.parametrize("tolerance", ["ttft_ms.p99=x", "ttft_ms=", "nan"])
def test_a_tolerance_that_is_no_percentage_is_refused(tolerance, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "repeats", "slower", "--tolerance", tolerance])
    assert "is not a percentage" in capsys.readouterr().err


def test_junit_of_runs_fails_exactly_where_a_run_does():
    many = [record(at / 100) for at in range(500)]
    runs = {
        "met": run_of(many, {"slo.ttft_ms": {"p95": 200}}),
        "missed": run_of(many, {"slo.ttft_ms": {"p95": 50}}),
        "undecided": run_of(many[:20], {"slo.ttft_ms": {"p99": 200}}),
        MARKUP + "\x01": run_of([failure(message=MARKUP)]),
    }
    summaries = [(name, run.summary()) for name, run in runs.items()]
    suites = ElementTree.fromstring(
        runs_junit([RunEnding(s.outcome.status, name, s) for name, s in summaries])
    )
    failed = [[case.get("name") for case in suite if case.find("failure") is not None] for suite in suites]
    assert failed == [
        [],
        ["the verdict", "TTFT p95 within 50 ms"],
        ["the verdict", "TTFT p99 within 200 ms"],
        ["the verdict"],
    ]
    assert [bool(names) for names in failed] == [bool(summary.outcome.status) for _, summary in summaries]
    assert suites[1].get("name") == "llm-users run, repeat 2"
    assert [int(suite.get("failures")) for suite in suites] == list(map(len, failed))


def test_a_repeat_without_results_or_with_a_bad_status_is_a_failure():
    good = run_of([record()]).summary()
    runs = [RunEnding(0, "1", good), RunEnding(2, "", None), RunEnding(3, "3", good)]
    assert [suite.get("failures") for suite in ElementTree.fromstring(runs_junit(runs))] == ["0", "1", "1"]
