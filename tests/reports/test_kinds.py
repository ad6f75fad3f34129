"""What the reports show of agents, applications, sweeps and findings."""

import csv
import io
import json

import msgspec
import pytest

from llm_users.cli import main
from llm_users.metrics.finding import Pauses
from llm_users.metrics.findings import Found
from llm_users.metrics.findings.picture import PausePicture, StreamPicture
from llm_users.reports import build
from llm_users.reports.folder import read_records
from llm_users.text.wording import number, percent
from tests.support.pages import Page
from tests.support.records import record, run_of
from tests.support.reports import REPLICAS, agents, batching, embeddings, report_of, samples, sweep, write


def opened(folder):
    return json.loads((folder / "summary.json").read_text()), Page(
        (folder / "report.html").read_text("utf-8")
    )


@pytest.fixture(scope="module")
def agent_folder(tmp_path_factory):
    scraped = [*samples(range(50), url=REPLICAS[0]), *samples(range(50), url=REPLICAS[1], batch=24)]
    return write(agents(), tmp_path_factory.mktemp("agents"), server=scraped)


def test_hung_requests_are_marked_in_their_records_and_shown(agent_folder):
    _, page = opened(agent_folder)
    stored = [record for batch in read_records(agent_folder) for record in batch]
    assert [record.id for record in stored if record.hung] == ["stuck-0", "stuck-1", "stuck-2"]
    assert [msgspec.structs.replace(record, hung=False) for record in stored] == agents().records
    assert page.row("hung")[1] == "3"
    assert "3 cut off; 3 of those hung" in page.text


def test_the_commonest_messages_and_finish_reasons_have_counts(agent_folder):
    _, page = opened(agent_folder)
    assert [row[1::2] for row in page.rows if row[0] == "http_500"] == [
        ["4", "out of memory"],
        ["1", "hiccup"],
    ]
    assert "tool_calls (180), stop (60)" in page.text


def test_reasoning_replicas_and_the_cache(agent_folder):
    summary, page = opened(agent_folder)
    assert page.row("reasoning tokens")[1] == "30"
    assert page.row("first answer, ms")[1].startswith(number(summary["metrics"]["first_answer_ms"]["mean"]))
    assert [page.row(url)[1] for url in REPLICAS] == ["123", "125"]
    batches = page.chart("Server batch")["series"]
    assert [(line["label"], line["values"][5]) for line in batches] == [(REPLICAS[0], 16), (REPLICAS[1], 24)]
    last = summary["turns"][-1]["tokens"]
    assert f"{percent(last['cached_share'])} 75%" in " ".join(page.row("4"))
    assert f"{percent(summary['tokens']['ideal_cached_share'])} could" in page.text
    hits = page.chart("Cache hits")["series"][0]["values"]
    waits = page.chart("age of the prefix")["series"][0]["values"]
    assert (hits[0], hits[-1]) == (100, 0) and waits[-1] > 1.5 * waits[0]


def test_the_slowest_requests_have_their_ids(agent_folder):
    summary, page = opened(agent_folder)
    assert len(summary["slowest"]) == 10
    for request in summary["slowest"]:
        row = next(row for row in page.rows if row[0].split()[:1] == [request["id"]])
        assert (request["server_id"] or "") in row[0] and request["url"] in row[1]


def test_percentile_bounds_are_in_a_table_and_on_the_charts(agent_folder):
    _, page = opened(agent_folder)
    assert page.row("TTFT p90")[1::3] == ["800", "met"]
    assert page.row("TTFT p99")[-1].startswith(("undecided", "missed"))
    assert [bound["label"] for bound in page.chart("(TTFT)")["bounds"]] == [
        "SLO p90 800 ms",
        "SLO p99 2,000 ms",
    ]


def test_the_report_names_its_files_and_has_no_link_that_a_download_would_break(agent_folder):
    _, page = opened(agent_folder)
    assert not [attrs for tag, attrs in page.tags if tag == "a"]
    assert all(path.name in page.text for path in agent_folder.iterdir() if path.name != "report.html")
    assert "flows.jsonl" not in page.text
    assert f"llm-users run {agent_folder}/config.yaml" in page.text


def test_how_to_repeat_is_the_runs_own_command(tmp_path):
    command = ["locust", "-f", "my rag.py", "--llm-config", "config.yaml", "--processes", "4"]
    _, page = opened(write(run_of([record()], command=command), tmp_path))
    assert f"locust -f 'my rag.py' --llm-config {tmp_path}/config.yaml --processes 4" in page.text


def test_embeddings_leave_out_what_does_not_apply_and_flows_survive_a_rebuild(tmp_path, capsys):
    summary, page = opened(write(embeddings(), tmp_path))
    assert main(["report", str(tmp_path), "--csv", str(tmp_path / "out.csv")]) == 0
    for text in (
        page.text.partition("How to repeat")[0],
        capsys.readouterr().out,
        str([c["title"] for c in page.charts]),
    ):
        assert not any(
            word in text for word in ("TTFT", "TPOT", "ITL", "output tokens", "Output", "streamed")
        )
    assert "320 items/s" in page.text
    assert page.row("rag")[1:3] == ["400", "0.2%"]
    assert page.row("flow rag")[1:] == ["1", "0.2%", "check_failed"]
    assert opened(tmp_path)[0] == summary
    last = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))[-1]
    assert (last["group"], float(last["flow_ms_p50"])) == (
        "flow",
        summary["flows"]["rag"]["metrics"]["flow_ms"]["p50"],
    )


def test_a_sweep_leads_with_its_curve_and_keeps_a_stage_that_failed_wholly():
    run = batching("a100", users=(1, 4, 16, 32, 64), broken=64, seconds=10)
    page, stages = Page(report_of(run)), run.summary().stages
    lead = page.charts[0]
    assert lead["title"] == "Throughput against load"
    assert [(point["x"], point["colour"]) for point in lead["points"]] == [
        *((users, "good") for users in (1, 4, 16)),
        *((users, "bad") for users in (32, 64)),
    ]
    assert [(bound["label"], bound["value"]) for bound in lead["bounds"]] == [("the bend", 16)]
    assert page.headings[:3] == ["What each load gave", "Stages", "Figures at 16 users"]
    assert page.row("TTFT, ms")[3].startswith(number(stages[2].metrics["ttft_ms"].p50))
    assert page.row("64 users")[2] == "100%"


def test_a_curve_shows_the_percentile_that_is_bounded():
    curve = Page(report_of(batching("a100", seconds=5, **{"slo.ttft_ms": {"p50": 400}}))).chart("(TTFT)")
    assert [line["label"] for line in curve["series"]] == ["p50"]
    assert [bound["label"] for bound in curve["bounds"]] == ["SLO p50 400 ms"]


def test_a_scenarios_own_slo_is_shown(tmp_path, capsys):
    main(["report", str(write(sweep(), tmp_path))])
    for text in (opened(tmp_path)[1].text, capsys.readouterr().out):
        assert "rag needs 95% within TTFT 400 ms" in text and "chat needs" not in text
    assert "SLO of rag" in opened(tmp_path)[1].text


def test_findings_follow_the_verdict_and_the_pause_is_drawn(tmp_path, capsys, monkeypatch):
    stream = StreamPicture(cause=True, wait_ms=(0, 390), tokens_ms=[390, 410])
    picture = PausePicture(at_s=4, pause_ms=380, from_ms=-600, to_ms=980, cause_tokens=8000, streams=[stream])

    def find(read, summary, config, software, stages, samples):
        return Found(
            [Pauses(f"Seen in {sum(map(len, read()))} records.", 3, 300, 380, 0.1, 1, "prefill")], picture
        )

    monkeypatch.setattr(build, "find", find)
    summary, page = opened(write(run_of([record(), record(1)]), tmp_path))
    main(["report", str(tmp_path)])
    for text in (page.text, capsys.readouterr().out):
        assert text.index(summary["verdict"]) < text.index("Seen in 2 records.")
    assert page.chart("each stream")["streams"][0]["tokens_ms"] == [390, 410]


def test_a_fault_in_the_findings_costs_no_results(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "find", lambda *_, **__: 1 / 0)
    summary, _ = opened(write(run_of([record()]), tmp_path))
    assert (summary["requests"]["ok"], summary["findings"]) == (1, [])
    assert "ZeroDivisionError" in summary["warnings"][-1]
