"""Takes a run's records, in any order and any number, and keeps what its figures need in bounded memory."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from llm_users.config import Config
from llm_users.datatypes.figures import LATENCIES
from llm_users.datatypes.record import Flow, Record
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.stats.arrays import Ints
from llm_users.metrics.tally.batch import Batch
from llm_users.metrics.tally.bounds import Slos
from llm_users.metrics.tally.cache import CacheAges
from llm_users.metrics.tally.details import Details, Names
from llm_users.metrics.tally.flows import Flows
from llm_users.metrics.tally.group import Breakdown, GroupTally
from llm_users.metrics.tally.growth import Growth
from llm_users.metrics.tally.hung import SUSPECT, Suspects, Waits, classify, suspects_of
from llm_users.metrics.tally.outages import Outages
from llm_users.metrics.tally.recent import LastMinute
from llm_users.metrics.tally.sample import Sample
from llm_users.metrics.tally.server_view import ServerTally
from llm_users.metrics.tally.service import ServiceTimes
from llm_users.metrics.tally.silence import SilenceTracker, Span, joined
from llm_users.metrics.tally.stage import SETTLING_SHARES, StageTally
from llm_users.metrics.tally.timeline import Series, Timeline

MOST_TURNS = 32
_MOST_SUSPECT_BATCHES = 1000
_FLOWS = -1
"""Their number among the loads, beside 0 for the main load and those of the tenants."""
_GAP_BYTES = 80
"""Gaps of this size are as much work as a record."""


def _servers_of_loads(config: Config) -> Ints:
    """A number for the main load and each tenant. It is the same where their targets and models are.

    One server's replies must not hide that another is silent.
    """
    loads = [config.main_scenarios, *([each] for each in config.workload.tenants)]
    served_by = [{(each.target, *each.models) for each in load} for load in loads]
    return np.array([next(at for at, other in enumerate(served_by) if own <= other) for own in served_by])


class Collector:
    """`run` may change between calls, as stages begin and end. Times are seconds since the load began."""

    def __init__(self, config: Config, run: RunInfo, clock: Callable[[], float] = time.time) -> None:
        """`clock` gives the Unix time."""
        self.config = config
        self.run = run
        self._clock = clock
        self._slos = Slos(config)
        self._probing = any(target.ttft_probe > 0 for target in (config.target, *config.targets.values()))
        self._scenario_names = Names([scenario.name for scenario in config.workload.scenarios])
        self._url_names = Names()
        self._whole = GroupTally()
        self._breakdowns = {name: Breakdown(self._whole) for name in ("scenario", "turn", "url")}
        self._stages: dict[int, StageTally] = {}
        self._suspects = [np.zeros(0, SUSPECT)]
        self._service_times = ServiceTimes()
        self._scenario_series = defaultdict[int, Series](partial(Series, len(LATENCIES)))
        self._flows = Flows(config.slo)
        self._details = Details()
        self._waits = Waits()
        self._servers = _servers_of_loads(config)
        self._silences = defaultdict[int, SilenceTracker](SilenceTracker)
        self._growth = Growth()
        self._outages = Outages()
        self._may_mostly_fail = {
            number
            for number, each in enumerate(config.workload.tenants, 1)
            if each.slo and each.slo.max_error_rate >= 0.5 > config.slo.max_error_rate
        }
        """Tenants that are meant to be turned away, so that it is no outage."""
        self._cache_ages = CacheAges()
        self._timeline = Timeline()
        self.server = ServerTally(config.target, run, self._timeline.tokens_between)
        self._last_minute = LastMinute()
        self._sample = Sample()
        self._last_start = self._last_end = 0.0
        self._new_prompts_cut = 0

    def add(
        self, records: Sequence[Record], pause: Callable[[], object] = lambda: None, at_a_time: int = 2048
    ) -> None:
        """`pause` is called between steps, for an event loop to run. It must not add records.

        A step takes up to 4 µs for each of `at_a_time`, and the more there are, the less each costs.
        """
        size = max(len(records), sum([len(record.gaps) for record in records]) / _GAP_BYTES)
        chunks = math.ceil(size / at_a_time)
        for first, last in pairwise(np.linspace(0, len(records), min(chunks, len(records)) + 1, dtype=int)):
            if first:
                pause()
            batch = Batch(
                records[first:last],
                self.run,
                self._slos,
                self._probing,
                self._scenario_names.number,
                self._service_times,
                pause,
            )
            pause()
            self._add(batch, pause)

    @property
    def _has_steady_rate(self) -> bool:
        config = self.config
        of_tenants = config.has_only_tenants and any(each.rate for each in config.workload.tenants)
        return bool(config.load.rate or of_tenants) and not self.run.stages

    def add_flows(self, flows: Sequence[Flow]) -> None:
        self._flows.add(flows, self.run)
        self._outages.add(_FLOWS, *self._flows.for_outages(flows, self.run.start))

    def _add(self, batch: Batch, pause: Callable[[], object]) -> None:
        everything = np.ones(len(batch.records), bool)
        keys = {
            "scenario": batch.scenario,
            "url": batch.numbered("url", lambda url: self._url_names.number(url or "")),
            "turn": batch.numbered("turn", lambda turn: min(turn, MOST_TURNS)),
            "stage": batch.numbered("stage", lambda stage: -1 if stage is None else stage),
        }
        for name, breakdown in self._breakdowns.items():
            breakdown.add(batch, keys[name], everything)
        self._whole.add(batch, everything)
        if self.run.stages:
            self._add_to_stages(batch, keys["stage"])
        elif self._has_steady_rate:
            self._growth.add(batch, everything, self.run.measured_from - self.run.start)
        if batch.cut_off.any() or batch.warmup.any():
            self._add_suspects(suspects_of(batch, keys, self.run.measured_from - self.run.start))
        errors = self._details.add(batch)
        pause()
        self._timeline.add(batch, errors)
        for scenario in set(batch.scenario.tolist()):
            self._scenario_series[scenario].add_requests(batch, batch.measured & (batch.scenario == scenario))
        self._last_minute.add(batch, errors)
        pause()
        self._waits.add(batch, keys["scenario"], keys["stage"])
        servers = self._servers[batch.tenant]
        for server in set(servers.tolist()):
            self._silences[server].add(batch, servers == server)
        known, missed = batch.for_outages()
        for tenant in set(batch.tenant.tolist()) - self._may_mostly_fail:
            its = known & (batch.tenant == tenant)
            self._outages.add(tenant, batch.start[its], missed[its])
        self._cache_ages.add(batch)
        self._new_prompts_cut += batch.new_prompts_cut()
        self._sample.add(batch, keys)
        self._last_start = max(self._last_start, float(batch.start.max()))
        self._last_end = max(self._last_end, float(batch.end.max()))

    def _add_suspects(self, rows: Suspects) -> None:
        """A run may abandon any number of requests, so now and then those that did not hang are let go."""
        if len(rows):
            self._suspects.append(rows)
        if len(self._suspects) > _MOST_SUSPECT_BATCHES:
            rows = self._classified_suspects()
            self._suspects = [rows[rows["hung"] | ~rows["abandoned"]]]

    def _add_to_stages(self, batch: Batch, stages: Ints) -> None:
        present, earliest, latest = set(stages.tolist()), batch.start.min(), batch.end.max()
        for index in range(len(self.run.stages)):
            begin, end = self._span_of(index)
            if index in present:
                self._stage(index).add_requests(batch, stages == index, begin)
            if begin <= latest and earliest < end:
                self._stage(index).add_work(batch, begin, end)

    def _stage(self, index: int) -> StageTally:
        if index not in self._stages:
            load = self.config.load
            shares = SETTLING_SHARES if load.sweep and index < len(load.stages) else ()
            self._stages[index] = StageTally([share * load.stages[index].duration for share in shares] or [0])
        return self._stages[index]

    def _span_of(self, index: int) -> tuple[float, float]:
        """A stage's share of the measured time."""
        run, phase = self.run, self.run.stages[index]
        ends = [phase.end, run.measured_to, *(later.start for later in run.stages[index + 1 : index + 2])]
        end = min((end for end in ends if end is not None), default=math.inf)
        return max(phase.start, run.measured_from) - run.start, end - run.start

    def _measured(self) -> tuple[float, float]:
        run = self.run
        begin = run.measured_from - run.start
        end = self._last_end if run.measured_to is None else run.measured_to - run.start
        return begin, max(min(end, self._last_end) if run.status == "incomplete" else end, begin)

    def _classified_suspects(self) -> Suspects:
        """Whether one hung depends on all the successes, so it is worked out when it is asked for."""
        rows = np.concatenate(self._suspects)
        # Requests cut off after the last one started were ended by the interrupt. Earlier ones were
        # ended by the drain of a search's step.
        interrupted_after = self._last_start if self.run.status == "interrupted" else math.inf
        classify(rows, self._waits, interrupted_after)
        return rows

    def _silent_spans(self) -> list[Span]:
        starts = [phase.start - self.run.start for phase in self.run.stages]
        return joined(
            span
            for each in self._silences.values()
            for span in each.spans(self._waits, lambda at: int(np.searchsorted(starts, at, "right")) - 1)
        )
