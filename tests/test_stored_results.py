"""Folders that releases wrote must open in every later one. Never make these fixtures again.

results-format-1 and search-format-1 were written by 0.1.0, results-definitions-2 by 0.2.0, and
results-with-checks by 0.3.0.
"""

import json
import shutil
from pathlib import Path

import pytest

from llm_users.cli import main
from llm_users.errors import Exit, InputError
from llm_users.metrics.checks import Outcome
from llm_users.reports.folder.load import load, load_result, read_search, stored_summary
from tests.support.records import as_json

FIXTURES = Path(__file__).with_name("fixtures")
STATUSES = {
    "results-format-1": Exit.OK,
    "search-format-1": Exit.FELL_SHORT,  # Its steps together, some of which missed by design.
    "results-definitions-2/sweep": Exit.FELL_SHORT,
    "results-definitions-2/search": Exit.FELL_SHORT,
    "results-definitions-2/flows": Exit.OK,
    "results-with-checks": Exit.OK,
}


def read(path):
    return json.loads(path.read_text("utf-8"))


def flat(value, path=""):
    """Every value by its path, without the checks."""
    if isinstance(value, dict | list) and value:
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            k: v for key, part in parts if key != "checks" for k, v in flat(part, f"{path}/{key}").items()
        }
    return {path: value}


@pytest.mark.parametrize("kind", ["sweep", "search", "flows"])
def test_a_report_on_results_of_definitions_2_changes_no_figure_of_streams_and_adds_checks(kind, tmp_path):
    folder = shutil.copytree(FIXTURES / "results-definitions-2" / kind, tmp_path / kind)
    old = flat(read(folder / "summary.json"))
    assert main(["report", str(folder)]) == 0
    summary = read(folder / "summary.json")
    new = flat(summary)
    assert (old.pop("/definitions"), new["/definitions"]) == (2, 3)
    for path, value in old.items():
        # Sentences may be reworded. An interval's ends are resampled, so another NumPy may move them.
        # The cost of a prompt token is given only where the prompts' lengths show it.
        reworked = (
            "/intervals/",
            "/verdict",
            "/warnings",
            "/reasons",
            "/text",
            "/prefill_ms_per_1000_tokens",
        )
        if not any(key in path for key in reworked):
            assert new[path] == (pytest.approx(value, abs=2e-6) if isinstance(value, float) else value), path
    groups = [summary, *summary["stages"], *summary["scenarios"].values(), *summary["flows"].values()]
    assert all(group["checks"] for group in groups)


@pytest.mark.parametrize("name", STATUSES)
def test_a_stored_summary_opens_whole_and_is_judged_as_its_records_are(name):
    folder = FIXTURES / name
    stored, again = stored_summary(folder), load(folder).summary()
    old = flat(read(folder / "summary.json"))
    assert flat(as_json(stored)).items() >= {k: v for k, v in old.items() if k != "/uncorrected"}.items()
    assert stored.outcome.status == again.outcome.status == STATUSES[name]
    assert [stage.outcome.result for stage in stored.stages] == [
        stage.outcome.result for stage in again.stages
    ]


@pytest.mark.parametrize("name", ["search-format-1", "results-definitions-2/search"])
def test_a_stored_search_keeps_its_steps_and_its_answer(name, tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "search")
    search = read_search(folder)
    assert flat(as_json(search)).items() >= flat(read(folder / "search.json")).items()
    assert [(step.value, step.outcome.result) for step in search.steps] == [(2, True), (4, False), (3, True)]
    assert Outcome(search.checks).status == search.exit_status == Exit.OK
    assert main(["report", str(folder)]) == 0
    assert "OK: The highest load that meets the SLO is 3 users" in capsys.readouterr().out


@pytest.mark.parametrize("status", [Exit.FELL_SHORT, Exit.UNTRUSTED])
def test_a_stored_search_that_failed_outside_its_steps_has_a_check_that_says_so(status, tmp_path):
    search = read(FIXTURES / "results-definitions-2/search/search.json") | {"exit_status": status}
    (tmp_path / "search.json").write_text(json.dumps(search))
    assert Outcome(read_search(tmp_path).checks).status == status


@pytest.mark.parametrize("name", STATUSES)
def test_a_summary_alone_is_a_baseline_and_a_set_up(name, tmp_path):
    alone = shutil.copytree(FIXTURES / name, tmp_path / "alone", ignore=lambda *_: ["requests.jsonl"])
    pair = [str(alone), str(FIXTURES / name)]
    assert main(["compare", *pair, "--allow-untrusted", "--html", str(tmp_path / "change.html")]) == 0
    assert main(["report", *pair, "--html", str(tmp_path / "sides.html")]) == 0


@pytest.mark.parametrize("damage", [{"stages": 3}, {"generator": None}, {"requests": {"ok": "many"}}])
def test_a_summary_of_the_wrong_shape_is_refused(damage, tmp_path):
    summary = read(FIXTURES / "results-format-1" / "summary.json") | damage
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match=r"nor a whole summary\.json"):
        load_result(tmp_path)


def test_the_throughput_of_replies_that_were_not_streamed_is_corrected_from_records_or_else_named():
    folder = FIXTURES / "results-with-checks"
    stored, again = stored_summary(folder), load(folder).summary()
    # The server had two slots, and took 50 ms and then 10 ms a token for a mean of 24 tokens.
    assert again.throughput.requests_per_s == pytest.approx(2 / 0.28, rel=0.06)
    assert stored.throughput.requests_per_s > 8.5
    assert (len(stored.uncorrected), again.uncorrected) == (1, [])


@pytest.mark.parametrize("kind", ["hung_warmups", "stalled_streams"])
def test_a_stored_check_of_a_kind_that_is_gone_still_fails_its_run(kind, tmp_path):
    summary = read(FIXTURES / "results-with-checks" / "summary.json")
    summary["checks"].append({"kind": kind, "scope": "run", "state": "failed", "reason": "it hung"})
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert stored_summary(tmp_path).outcome.status == Exit.FELL_SHORT
