"""Finding and reading the runs under a folder, and nothing outside it."""

import shutil

import pytest

from llm_users.cli import main
from llm_users.errors import InputError
from llm_users.reports.folder.stored import Store
from llm_users.reports.text import headline
from tests.support import nights
from tests.support.pages import Page
from tests.support.records import failure, run_of, synthetic_run
from tests.support.reports import report_of
from tests.support.runs import ROOT

FIXTURES = ROOT / "tests/fixtures"


def copies(root, *names):
    for name in names:
        shutil.copytree(FIXTURES / "results-with-checks", root / name)


def test_the_runs_of_every_earlier_release_are_found_and_read():
    store = Store(FIXTURES)
    stored = {path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("summary.json")}
    assert set(store.names()) == stored
    assert {name for name in stored if store.read(name).search} == {
        name for name in stored if "search" in name
    }


def test_with_out_only_that_folder_and_its_successors_count(tmp_path):
    copies(tmp_path, "a", "a-2", "a-b", "other")
    store = Store.of_output(str(tmp_path / "a"))
    assert sorted(store.names()) == ["a", "a-2"]
    with pytest.raises(InputError, match="no such run"):
        store.folder("other")


def test_no_path_or_link_leads_outside(tmp_path):
    root = tmp_path / "results"
    copies(tmp_path, "outside", "results/own", "results/linked-file")
    (root / "linked").symlink_to(tmp_path / "outside")
    (root / "up").symlink_to(tmp_path)
    (root / "linked-file/report.html").symlink_to(tmp_path / "outside/run.json")
    store = Store(root)
    assert sorted(store.names()) == ["linked-file", "own"]
    outside = ("../outside", "own/../../outside", str(tmp_path / "outside"), "linked", "up/outside")
    for name in (*outside, "", ".", "a\0", "x" * 5000):
        with pytest.raises(InputError, match="no such run"):
            store.files(name)
    with pytest.raises(InputError, match=r"report\.html is a link"):
        store.files("linked-file")


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 1}', '{"format": 2}', "[" * 100_000])
def test_a_damaged_summary_is_an_error_with_its_fix(tmp_path, content):
    copies(tmp_path, "a")
    (tmp_path / "a/summary.json").write_text(content)
    with pytest.raises(InputError, match=r"Restore|upgrade|llm-users report"):
        Store(tmp_path).read("a")


def test_a_refused_run_says_so_when_it_is_read_or_built_again(tmp_path):
    cause = "the server refused the first requests (http_401): no key."
    folder = run_of([failure(0, "http_401")], status="interrupted", refusal=cause).write(tmp_path / "a")
    assert main(["report", str(folder)]) == 0
    summary = Store(tmp_path).read("a").summary
    assert (headline.badge(summary).word, summary.verdict.lower()) == ("REFUSED", cause)


def test_unlabelled_runs_are_named_by_what_differs(tmp_path):
    def names(*variants):
        made = [nights.run(0, 1, {"label": None, **each}, duration=3) for each in variants]
        folders = [str(nights.store(run, tmp_path / "run", day)) for day, run in enumerate(made)]
        assert main(["report", *folders, "--html", str(tmp_path / "page.html")]) == 0
        source = (tmp_path / "page.html").read_text()
        return [row[0] for row in Page(source).rows[1 : len(variants) + 1]]

    assert names({"target.model": "a"}, {"target.model": "b"}) == ["a", "b"]
    first, second, third = names(
        {"target.url": "http://h:1"}, {"target.url": "http://h:1"}, {"target.url": "http://h:2"}
    )
    assert (first[:4], first[-3:], first != second, third) == ("h:1 ", "UTC", True, "h:2")


def test_a_timeline_breaks_only_where_requests_were_sent_and_gave_no_figure():
    run = synthetic_run(rate=1.6)
    run.records = [failure(each.elapsed) if 30 <= each.elapsed < 36 else each for each in run.records]
    chart = Page(report_of(run)).chart("TTFT")
    gaps = [at for at, value in enumerate(chart["series"][0]["values"]) if value is None]
    breaks = [chart["x"][at] for at in gaps if at not in chart["idle"]]
    assert len(gaps) > len(breaks) + 5
    assert breaks
    assert all(30 < time < 36 for time in breaks)
