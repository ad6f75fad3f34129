"""Makes a results folder's summary.json and report.html, at the end of a run or again from its records."""

from llm_users.config import dump_config
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.findings import Found, find
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally import Tally
from llm_users.reports.folder import files, read_records, upgrade
from llm_users.reports.folder.load import read_server_samples
from llm_users.reports.folder.write import ResultsFolder
from llm_users.reports.html import pages


def finish(folder: ResultsFolder, tally: Tally, search: SearchResult | None = None) -> Summary:
    """Write all that is left to write when a run has ended."""
    folder.close(tally.run)
    if search is not None:
        folder.replace(files.SEARCH, files.json_text(search))
    summary = tally.summary()
    if summary.requests.hung:
        folder.mark_hung(tally.is_hung)
    if folder.problem and not folder.unwritten:
        summary.warnings.append(folder.problem)
    write_reports(folder, tally, summary, search)
    return summary


def write_reports(folder: ResultsFolder, tally: Tally, summary: Summary, search: SearchResult | None) -> str:
    """Add the findings to `summary`, write it and the report, and return the report."""
    try:
        found = find(
            lambda: upgrade.records_for_findings(read_records(folder.path), tally.run), summary, tally.config
        )
    except Exception as error:  # A fault in the findings must not cost the results of a long run.
        found = Found([], None)
        summary.warnings.append(f"The findings could not be worked out: {error!r}.")
    summary.findings = found.findings
    written = folder.replace(files.SUMMARY, files.json_text(summary))
    source = pages.Source(folder.path, tally.config, tally.run.command)
    samples = read_server_samples(folder.path)
    page = pages.render(
        summary, tally.charts(), dump_config(tally.config), samples, search, source, found.picture
    )
    if not (folder.replace(files.REPORT, page) and written):
        summary.warnings.append(f"{folder.problem} Put that right, then run: llm-users report {folder.path}")
    return page
