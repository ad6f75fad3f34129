"""The live figures of the current run, for its page, its report so far and /metrics.

In a single process these share the loop that reads tokens. So the run is read once a second, whoever is
watching, and every viewer gets the same encoded answer.
"""

import copy
import logging

import gevent
import msgspec

from llm_users.config import dump_config
from llm_users.plugin.master.control import Master
from llm_users.plugin.master.run import Run
from llm_users.plugin.ui import pages
from llm_users.plugin.ui.fields import note_in_form_words
from llm_users.reports.exports import prometheus
from llm_users.reports.html import live as live_page
from llm_users.reports.html import pages as report_pages
from llm_users.reports.html import steps
from llm_users.reports.html.chart import Chart
from llm_users.reports.live import WINDOW, Reading, TokenRate, has_output, server_load
from llm_users.reports.text import headline, tables
from llm_users.reports.text.groups import lead_of

logger = logging.getLogger(__name__)

_TICK = 1.0
_YIELD = 0.002
"""A pause between slices of work, in which the loop reads the tokens that have come meanwhile."""


class _PageState(msgspec.Struct):
    """What assets/live.js shows. `top`, `steps` and `failures` are HTML."""

    run: float
    running: bool
    title: str
    facts: str
    rate: float | None
    top: str
    failures: str
    charts: list[Chart]
    steps: str
    step_charts: list[Chart]


class Monitor:
    """Follows the latest run, and keeps its history from one load of the page to the next."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._follow(None)

    def _follow(self, run: Run | None) -> None:
        self._run, self._history, self._arrivals = run, live_page.History(), TokenRate()
        self._reading: Reading | None = None
        self._state: bytes | None = None

    def run(self) -> Run | None:
        if self._master.run is not self._run:
            self._follow(self._master.run)
        return self._run

    def watch(self) -> None:
        while True:
            try:
                if (run := self.run()) and run.running:
                    self._read(run)
            except Exception:
                logger.exception("The live page could not read the run")
            self.refresh()
            gevent.sleep(_TICK)

    def refresh(self) -> None:
        self._state = None

    def _read(self, run: Run) -> Reading:
        now = run.now()
        elapsed = now - run.info.start
        self._reading = Reading(
            recent=run.tally.recent(WINDOW),
            server=server_load(run.server_samples, now),
            generator=run.tally.generator(),
            in_flight=run.in_flight,
            cpu=run.cpu,
            silent_s=run.silent_s,
        )
        if has_output(run.config):
            self._reading.recent.throughput.output_tokens_per_s = self._arrivals.add(
                elapsed, run.tokens_arrived
            )
        if elapsed > 0:
            self._history.add(elapsed, self._reading)
        return self._reading

    def metrics(self) -> bytes:
        run, status = self.run(), self._master.status()
        reading = (self._reading or self._read(run)) if run and run.running else None
        return prometheus.exposition(
            run.tally if run else None, reading, status.state.name.lower(), status.phase
        )

    def outcome(self, run: Run) -> str:
        """The verdict, the findings and the warnings; during a run, the warnings so far."""
        if run.summary:
            return pages.outcome(run.summary, run.search)
        message = self._reading.generator.message if self._reading and run is self._run else None
        notes = [("Search", steps.progress(run.searching))] if run.searching else []
        return pages.so_far(notes, [text for text in (message, *run.info.warnings) if text])

    def state(self) -> bytes:
        run = self.run()
        if self._state is None:
            self._state = msgspec.json.encode(self._describe(run) if run else {"run": None})
        return self._state

    def _describe(self, run: Run) -> _PageState:
        tiles, scope = [], ""
        if run.running:
            reading = self._reading or self._read(run)
            tiles = live_page.tiles(reading, run.config, run.tally.counts)
        elif run.summary:
            tiles, scope = headline.tiles(run.summary, run.search), lead_of(run.summary, run.search).scope
        tiles = [tile._replace(detail=note_in_form_words(tile.detail)) for tile in tiles]
        config, parts = run.config, vars(report_pages.templates().get_template("parts.html").module)
        model = [config.target.model] if config.label and config.target.model else []
        search = run.searching
        urls = [url for each in (config.target, *config.targets.values()) for url in each.urls]
        return _PageState(
            run=run.info.start,
            running=run.running,
            title=config.label or config.target.model or "Live run",
            facts=" · ".join([*model, config.target.api, *dict.fromkeys(urls)]),
            rate=run.rate if run.running else None,
            top=self.outcome(run) + str(parts["top"](None, "", [], tiles, scope=scope)),
            failures=str(
                parts["section"]("Failures", tables.failures(run.tally.errors, run.tally.counts, {}))
            ),
            charts=live_page.charts(self._history, config, run.info),
            steps=str(parts["table"](steps.table(search))) if search else "",
            step_charts=steps.closing_in(search, config.search.over) if search and config.search else [],
        )


def report_so_far(run: Run) -> str:
    # Seen as a run that was stopped just now; as `incomplete`, it would warn of lost records.
    tally, end = copy.copy(run.tally), run.info.measured_to
    over = end is not None and end < run.now()
    tally.run = msgspec.structs.replace(run.info, status="interrupted", measured_to=end if over else None)
    summary = tally.summary()
    if run.running:
        summary.verdict = "The run is still going: these are the figures of the requests that have ended."
        summary.status = "running"
    gevent.sleep(_YIELD)
    charts = tally.charts()
    gevent.sleep(_YIELD)
    config = dump_config(run.config)
    gevent.sleep(_YIELD)
    source = report_pages.Source(run.folder.path, run.config, run.info.command)
    return report_pages.render(summary, charts, config, list(run.server_samples), source=source)
