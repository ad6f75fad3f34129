"""What is kept of a run: its folder, its tally and run.json."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gevent
import msgspec
from gevent.lock import Semaphore

from llm_users import __version__
from llm_users.datatypes.record import Flow, Record
from llm_users.datatypes.run_info import RunInfo
from llm_users.heap import return_memory
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.server import GpuSample, ServerSample, cached_share
from llm_users.metrics.summary import DEFINITIONS, Summary
from llm_users.metrics.tally import Tally
from llm_users.plugin.master.preparation import Prepared
from llm_users.plugin.master.workers import Workers
from llm_users.plugin.messages import LOCAL, MAIN_TARGET, Batch
from llm_users.plugin.schedule import Schedule
from llm_users.plugin.settings import Settings
from llm_users.plugin.system import off_loop, yield_to_loop
from llm_users.reports import build
from llm_users.reports.folder.write import ResultsFolder
from llm_users.workload.prefixes import PrefixTree

_BATCH = 900
"""Records to collect before tallying them unasked. A small batch costs nearly as much as a large one."""
_LONG_RUN = 10_000


class Results:
    def __init__(
        self,
        prepared: Prepared,
        settings: Settings,
        schedule: Schedule,
        workers: Workers,
        spawn: Callable[[Callable[[], None]], Any],
    ) -> None:
        """`spawn` gives a greenlet that is never killed, and whose failure fails the run."""
        self._spawn = spawn
        self._prepared, self._schedule, self._workers = prepared, schedule, workers
        self.folder = ResultsFolder.create(settings.out, prepared.config)
        self.info = RunInfo(
            definitions=DEFINITIONS,
            version=__version__,
            start=schedule.start,
            measured_from=schedule.measured_from,
            salt=prepared.salt,
            tokenizer=prepared.tokenizer.name,
            server_software=prepared.servers[MAIN_TARGET].software,
            server_version=prepared.servers[MAIN_TARGET].version,
            server_forces_length=prepared.servers[MAIN_TARGET].forces_length,
            command=settings.repeat_command(),
            allow_untrusted=settings.allow_untrusted,
        )
        self._tally = Tally(prepared.config, self.info)
        self.server_samples = self._tally.server.samples
        self._untallied: list[Record] = []
        self._flows: list[Flow] = []
        self._prefixes = PrefixTree()
        self._tallying = Semaphore()
        # In a single process, the loop must also read tokens.
        self._pace = (yield_to_loop, 512) if LOCAL in workers.all else (gevent.sleep, 2048)

    def add(self, batch: Batch) -> None:
        for record, fingerprint in zip(batch.records, batch.fingerprints, strict=True):
            if fingerprint:
                self._prefixes.add(record, fingerprint)
        if batch.records:
            self.folder.add(batch.records)
        if batch.texts:
            self.folder.add_texts([msgspec.Raw(line) for line in batch.texts])
        if batch.flows:
            self.folder.add_flows(batch.flows)
        self._untallied += batch.records
        self._flows += batch.flows
        if len(self._untallied) + len(self._flows) >= _BATCH and not self._tallying.locked():
            self._spawn(self._catch_up)

    def add_sample(self, sample: ServerSample | GpuSample) -> None:
        self._tally.server.add(sample)
        self.folder.append_server(sample)

    def tally(self) -> Tally:
        """The up-to-date tally. Another greenlet updates it, so a killed caller cannot lose half a batch."""
        if self._untallied or self._flows or self._tallying.locked():
            self._spawn(self._catch_up).join()
        return self._tally

    def _catch_up(self) -> None:
        with self._tallying:
            records, flows, self._untallied, self._flows = self._untallied, self._flows, [], []
            self._tally.add(records, *self._pace)
            self._tally.add_flows(flows)

    def save(self, warnings: list[str]) -> None:
        info, schedule = self.info, self._schedule
        workers = [worker for worker in self._workers.all.values() if worker.prepared]
        info.measured_from, info.measured_to = schedule.measured_from, schedule.measured_to
        info.stages = [phase for phase in schedule.phases if phase.stage is not None]
        info.workers = {worker.name: worker.info for worker in workers}
        info.clock = "process" if any(worker.report.clock == "process" for worker in workers) else "kernel"
        begun = sum(worker.report.jobs.taken + worker.report.jobs.arrived for worker in workers)
        info.warnings = warnings + self._prepared.source.warnings_of(begun)
        self.folder.save_run(info)

    def finish(self, search: SearchResult | None) -> Summary:
        """Write the reports, and give the summary."""
        tally, self._prefixes = self.tally(), PrefixTree()  # The findings need its memory.
        self.info.server_cached_share = cached_share(self.server_samples, self.info.measured_from)
        return_memory()
        write = partial(build.finish, self.folder, tally, search)
        # The findings read every record again, and workers and pages must be answered meanwhile.
        return off_loop(write) if tally.counts.sent > _LONG_RUN else write()
