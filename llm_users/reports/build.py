"""Makes a results folder's summary.json and report.html, at the end of a run or again from its records."""

from llm_users.config import dump_config
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.checks import Kind, Outcome
from llm_users.metrics.findings import Found, find, speculation
from llm_users.metrics.judge import kept
from llm_users.metrics.judge.verdict import verdict
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally import Tally
from llm_users.reports.folder import files, read_records, upgrade
from llm_users.reports.folder.load import read_server_samples
from llm_users.reports.folder.write import ResultsFolder
from llm_users.reports.html import pages
from llm_users.text.wording import sentence

_ESSENTIAL = {files.REQUESTS, files.FLOWS, files.RUN, files.SUMMARY, files.SEARCH}


def finish(folder: ResultsFolder, tally: Tally, search: SearchResult | None = None) -> Summary:
    """Write all that is left to write when a run has ended. A run that cannot be stored does not pass."""
    summary = _write(folder, tally, search, None)
    # Records that were lost cannot be saved elsewhere either.
    if files.SUMMARY in folder.failed or (folder.failed & _ESSENTIAL and not folder.unwritten):
        problem = folder.problem
        folder.move(tally.config)
        summary = _write(folder, tally, search, problem)
    folder.close()
    return summary


def _write(folder: ResultsFolder, tally: Tally, search: SearchResult | None, problem: str | None) -> Summary:
    """`problem` is why the results could not be stored where they were to go."""
    folder.save_end(tally.run)
    summary = tally.summary()
    if problem := problem or (folder.problem if folder.failed & _ESSENTIAL else None):
        lost = kept.stored(problem)
        summary.checks.insert(0, lost)
        summary.verdict = verdict(summary)
    elif folder.failed:
        summary.warnings.append(f"{folder.problem}.")
    if search is not None:
        _carry_over(summary, search)
        folder.replace(files.SEARCH, files.json_text(search))
    if summary.requests.hung:
        folder.mark_hung(tally.is_hung)
    write_reports(folder, tally, summary, search)
    if search and search.limited_by and summary.findings:
        search.limited_by.finding = str(summary.findings[0].__struct_config__.tag)
        folder.replace(files.SEARCH, files.json_text(search))
    return summary


def _carry_over(summary: Summary, search: SearchResult) -> None:
    """Steps are meant to miss, but a leak in any of them fails the search, as do results that were lost."""
    if summary.refusal:
        search.verdict = summary.verdict
    for kind in (Kind.LEAKS, Kind.STORED):
        if (check := summary.outcome.missed(kind)) and not Outcome(search.checks).missed(kind):
            search.checks.append(check)
            lead = "the server fell short: " * (kind is Kind.LEAKS)
            search.verdict = f"{sentence(lead + (check.reason or ''))} {search.verdict}"
            search.exit_status = Outcome(search.checks).status


def write_reports(folder: ResultsFolder, tally: Tally, summary: Summary, search: SearchResult | None) -> str:
    """Add the findings to `summary`, write it and the report, and return the report."""
    limited_by = search.limited_by if search else None
    samples = read_server_samples(folder.path)
    try:
        found = find(
            lambda: upgrade.records_for_findings(read_records(folder.path), tally.run),
            summary,
            tally.config,
            tally.run.server_software,
            stages=limited_by.stages if limited_by else None,
            samples=samples,
        )
        if speculation.on_random_words(read_records(folder.path), summary, tally.config):
            summary.warnings.append(speculation.WARNING)
    except Exception as error:  # A fault in the findings must not cost the results of a long run.
        found = Found([], None)
        summary.warnings.append(f"The findings could not be worked out: {error!r}.")
    summary.findings = found.findings
    written = folder.replace(files.SUMMARY, files.json_text(summary))
    source = pages.Source(folder.path, tally.config, tally.run.command)
    page = pages.render(
        summary, tally.charts(), dump_config(tally.config), samples, search, source, found.picture
    )
    if not (folder.replace(files.REPORT, page) and written):
        summary.warnings.append(f"{folder.problem}. Put that right, then run: llm-users report {folder.path}")
    return page
