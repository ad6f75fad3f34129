"""A run's figures: live, for a stage, and as summary.json."""

import math
from functools import cached_property

import numpy as np
from msgspec import convert
from msgspec.structs import asdict, replace

from llm_users import __version__
from llm_users.datatypes.figures import LATENCIES
from llm_users.datatypes.record import Record
from llm_users.metrics.answers.cost import cost_of
from llm_users.metrics.answers.sweep import sweep_of
from llm_users.metrics.checks import Check, Scope
from llm_users.metrics.judge import conditions, kept, recovery
from llm_users.metrics.judge.conditions import Judged
from llm_users.metrics.judge.evidence import RUN, SloEvidence, Subject, TesterEvidence, WindowEvidence
from llm_users.metrics.judge.tester import judge_tester
from llm_users.metrics.judge.verdict import verdict
from llm_users.metrics.stats.arrays import tidy
from llm_users.metrics.stats.tails import tail_of
from llm_users.metrics.summary import (
    DEFINITIONS,
    FORMAT,
    UNCORRECTED,
    Attempts,
    Counts,
    ErrorGroup,
    FlowGroup,
    Generator,
    Group,
    Missing,
    OnTime,
    OnTimeFigures,
    Probes,
    Queue,
    RunGenerator,
    Settling,
    Stage,
    Summary,
    Tails,
    TargetFacts,
    ToolCalls,
    Turn,
    Window,
    Worker,
)
from llm_users.metrics.tally import charts, evidence
from llm_users.metrics.tally.applied import load_evidence
from llm_users.metrics.tally.batch import ON_TIME
from llm_users.metrics.tally.collector import Collector
from llm_users.metrics.tally.columns import SILENCE_MS
from llm_users.metrics.tally.details import commonest
from llm_users.metrics.tally.group import Breakdown, GroupTally, Requests
from llm_users.metrics.tally.group_figures import group_figures, token_figures
from llm_users.metrics.tally.hung import Suspects
from llm_users.metrics.tally.intervals import intervals, latency_intervals
from llm_users.metrics.tally.load_label import label_of_run, label_of_stage
from llm_users.metrics.tally.recent import Recent
from llm_users.metrics.tally.sample import SAMPLED
from llm_users.metrics.tally.silence import Span, silence_figures
from llm_users.metrics.tally.totals import Work, counts_of
from llm_users.metrics.tally.warnings import warnings, why_no_gaps


def _tails(group: Group, requests: Requests) -> Tails:
    return {name: tail_of(requests.histograms, name) for name in LATENCIES if group.metrics[name]}


def _remove_checks(*groups: Group | FlowGroup) -> None:
    for group in groups:
        group.checks, group.slo = [], replace(group.slo, met=None, undecided=False, reasons=[])


class Tally(Collector):
    @property
    def counts(self) -> Counts:
        """So far. Which requests hung is known only at the end."""
        return counts_of(self._whole.totals)

    @property
    def work(self) -> Work[float]:
        """In the measured time so far."""
        return self._whole.totals.work

    @property
    def errors(self) -> dict[str, ErrorGroup]:
        return self._details.errors

    @property
    def elapsed(self) -> float:
        """Seconds since the load began."""
        return max(self._clock() - self.run.start, 0)

    def recent(self, seconds: float) -> Recent:
        """Live figures, of the requests that ended in about the last `seconds` (a minute at most)."""
        return self._last_minute.figures(seconds, self.elapsed)

    def generator(self) -> Generator:
        """How far the figures so far can be trusted."""
        return judge_tester(
            self._tester(Requests(self._whole, self._suspects[0][:0]), None, self._measured())
        )

    def stage(self, index: int) -> Stage:
        """A stage's figures so far, without intervals and tails. It has `scenarios` only beside tenants."""
        suspects = self._classified_suspects()
        stage, _ = self._stage_figures(index, self.elapsed, suspects, self._silent_spans())
        stage.scenarios = self._scenarios_of(stage, suspects) if self._slos.tenants else {}
        return stage

    def scenario_checks(self, index: int) -> list[Check]:
        """Each scenario of a stage by itself. The stage's own checks have only the misses that are proved."""
        suspects = self._classified_suspects()
        split = self._split(self._stage(index).scenarios, "scenario", suspects[suspects["stage"] == index])
        return [
            check
            for name, requests in (split.items() if len(self.config.sent_scenarios) > 1 else ())
            for subject in [Subject("scenario", name)]
            for check in conditions.judge_group(subject, self._evidence(subject, requests)).checks
        ]

    def is_hung(self, record: Record) -> bool:
        """Ask once all records have been added."""
        waited = max(record.e2e_ms or 0, (record.silent_ms or 0) + record.retry_wait_ms)
        return record.status == "cut_off" and (record.start - self.run.start, waited) in self._hung

    @cached_property
    def _hung(self) -> set[tuple[float, float]]:
        rows = self._classified_suspects()
        return set(rows[rows["hung"]][["start", "waited"]].tolist())

    def _tester(self, requests: Requests, stage: int | None, span: Span) -> TesterEvidence:
        load = load_evidence(requests, self.run, stage, span, self._measured()[1])
        return evidence.tester_evidence(requests, self.run, load)

    def _evidence(
        self, subject: Subject, requests: Requests, case: OnTime | None = None
    ) -> list[SloEvidence]:
        why = why_no_gaps(self._details.no_tpot, requests.totals)
        return evidence.slo_evidence(subject, requests, self._slos, why, case)

    def _group(
        self,
        requests: Requests,
        work: Work[float],
        seconds: float,
        judged: Judged,
        slo: int = 0,
        **where: int,
    ) -> Group:
        """`slo` is the index of the SLO whose terms the group quotes."""
        whole = self._whole.totals
        return group_figures(
            requests,
            work,
            seconds,
            judged=judged,
            slo=self._slos.slos[slo],
            bounds=self._slos.limits[slo],
            estimates=self._sample.estimates(requests.histograms, **where)
            if self._probing or whole.probes
            else {},
            cache_reported=whole.cache_reports > 0,
        )

    def _window(
        self,
        subject: Subject,
        requests: Requests,
        scenarios: dict[str, Requests],
        work: Work[float],
        span: Span,
        silent: list[Span],
        stage: int | None,
    ) -> Window:
        """Its checks are those of the SLO's terms alone."""
        (begin, end), is_judged = span, stage is None or self.run.stages[stage].judge
        unjudged = self.run.unjudged_spans(self.config.slo.recovery) if is_judged else []
        silence = silence_figures(silent, *span, unjudged)
        flows_from = begin if stage is None else self._span_of(stage)[0]
        # A flow may wait for a large request, which is judged by its size.
        excused_ms = requests.suspects["textless"][~requests.suspects["hung"]].max(initial=0) + SILENCE_MS / 2
        flows = self._flows.figures(
            stage, flows_from, end, math.inf if self.run.status == "interrupted" else excused_ms
        )
        tester = self._tester(requests, stage, span)
        cases = [None, *ON_TIME] if tester.touched else [None]
        shared = {name: its for name, its in scenarios.items() if name not in self._slos.index}
        leaks = self._details.leaks
        judged, generator = conditions.judge_window(
            WindowEvidence(
                subject=subject,
                slo=self.config.slo,
                parts={case: self._evidence(subject, requests, case) for case in cases},
                scenarios={
                    case: [
                        part
                        for name, its in (shared.items() if len(shared) > 1 else ())
                        for part in self._evidence(Subject("scenario", name), its, case)
                    ]
                    for case in cases
                },
                undrawn=[
                    each.name
                    for each in self.config.workload.scenarios
                    if each.slo and not (each.name in scenarios and scenarios[each.name].judged.counts.sent)
                ],
                main_load_sent=self.config.has_only_tenants
                or not scenarios
                or any(name not in self._slos.tenants for name in scenarios),
                new_prompts_cut=self._new_prompts_cut > 0,
                leaks=leaks.total() if stage is None else leaks[stage],
                flows=list(flows.values()),
                silence=silence,
                tester=tester,
            )
        )
        group = self._group(
            requests, work, end - begin, judged, **({} if stage is None else {"stage": stage})
        )
        return Window(
            **asdict(group),
            abandoned=int(requests.totals.abandoned),
            abandoned_waiting=int(requests.totals.abandoned_waiting),
            cost=cost_of(self.config.cost_per_hour, group.throughput),
            silence=silence,
            flows=flows,
            generator=generator,
            queue=self._queue(stage),
            server=self.server.view(span, stage, self._last_end, group.throughput.output_tokens_per_s),
        )

    def _queue(self, stage: int | None) -> Queue | None:
        if stage is not None:
            return self._stage(stage).growth.figures()
        return self._growth.figures() if self._has_steady_rate else None

    def _stage_figures(
        self, index: int, until: float, suspects: Suspects, silent: list[Span]
    ) -> tuple[Stage, Requests]:
        tally, phase, load = self._stage(index), self.run.stages[index], self.config.load
        began, end = self._span_of(index)
        first, settling = 0, None
        if len(tally.offsets) > 1:
            first, settled = tally.settling((load.ramp if phase.users else 0) - (0 if index else load.warmup))
            settling = Settling(tidy(tally.offsets[first]), tally.sent_before(first), settled)
        begin = began + tally.offsets[first]
        end = max(min(end, until), begin)
        group, work = tally.since(first)
        its = suspects[(suspects["stage"] == index) | suspects["warmup"]]
        settled_in = (its["start"] - began >= tally.offsets[first]) | its["warmup"] | (not first)
        requests, scenarios = Requests(group, its[settled_in]), self._split(tally.scenarios, "scenario", its)
        label = label_of_stage(self.run, index, phase, began if index else -math.inf, begin, end)
        window = self._window(
            Subject("stage", label.load), requests, scenarios, work, (begin, end), silent, index
        )
        window.users_held = label.users_held
        stage = Stage(
            **asdict(window),
            index=index,
            load=label.load,
            users_stopped=label.users_stopped,
            users=phase.users,
            rate=phase.rate,
            to=phase.to,
            start_s=tidy(begin),
            duration_s=tidy(end - begin),
            settling=settling,
            judge=phase.judge,
            main_load=self._main_load(index, its, end - began) if self._slos.tenants else None,
        )
        stage.checks = conditions.judge_stage(stage, window.checks, requests.giving)
        if not phase.judge:
            _remove_checks(stage, *stage.flows.values())
        return stage, requests

    def _main_load(self, index: int, suspects: Suspects, seconds: float) -> Group:
        tally, numbers = self._stage(index), self._scenario_names.numbers
        own = [number for name, number in numbers.items() if name not in self._slos.tenants]
        group = GroupTally(each for number, each in tally.scenarios.groups.items() if number in own)
        requests = Requests(group, suspects[np.isin(suspects["scenario"], own)])
        return self._group(requests, tally.work_of(own), seconds, Judged([], []), stage=index)

    def _scenarios_of(self, stage: Stage, suspects: Suspects) -> dict[str, Group]:
        tally, found = self._stage(stage.index), {}
        seconds = stage.duration_s + (stage.settling.seconds if stage.settling else 0)
        split = self._split(tally.scenarios, "scenario", suspects[suspects["stage"] == stage.index])
        for name, requests in split.items():
            subject, number = Subject("scenario", name), self._scenario_names.numbers[name]
            judged = conditions.judge_group(subject, self._evidence(subject, requests))
            work, slo = tally.work_of([number]), self._slos.index.get(name, 0)
            found[name] = self._group(
                requests, work, seconds, judged, slo, stage=stage.index, scenario=number
            )
            if not stage.judge:
                _remove_checks(found[name])
        return found

    def _split(self, breakdown: Breakdown, scope: Scope, suspects: Suspects) -> dict[str, Requests]:
        """The scenarios, turns or URLs that had requests, by name and in the order of the reports."""
        if scope == "scenario":
            keys = self._scenario_names.numbers
        elif scope == "url":
            keys = {name: key for name, key in sorted(self._url_names.numbers.items()) if name}
        else:
            keys = {str(turn): turn for turn in sorted(breakdown.groups) if max(breakdown.groups) > 1}
        groups = breakdown.groups
        return {
            name: Requests(groups[key], suspects[suspects[scope] == key])
            for name, key in keys.items()
            if key in groups
        }

    def _groups(self, scope: Scope, split: dict[str, Requests], span: Span) -> dict[str, Group]:
        found = {}
        for name, requests in split.items():
            subject, slo = Subject(scope, name), 0
            if scope == "scenario":
                key, slo = self._scenario_names.numbers[name], self._slos.index.get(name, 0)
            else:
                key = int(name) if scope == "turn" else self._url_names.numbers[name]
            judged = conditions.judge_group(subject, self._evidence(subject, requests))
            group = self._group(
                requests, requests.totals.work, span[1] - span[0], judged, slo, **{scope: key}
            )
            if scope == "scenario" and len(split) > 1:
                group.intervals = latency_intervals(
                    group.metrics, LATENCIES, self._scenario_series[key], *span
                )
                group.tails = _tails(group, requests)
            found[name] = group
        return found

    def _add_uncertainty(self, window: Window, requests: Requests, hung: Suspects, *span: float) -> None:
        """What `compare` needs, and a running step of a search does not."""
        histograms = requests.histograms
        window.intervals = intervals(window, self._timeline, hung, *span)
        window.tails = _tails(window, requests)
        if window.generator.met_on_time is not None:
            window.generator.on_time = {
                case: OnTimeFigures(
                    evidence.on_time_metrics(histograms, case),
                    {figure: tail_of(histograms, series) for figure, series in names.items()},
                )
                for case, names in ON_TIME.items()
            }

    def _run_generator(self, generator: Generator) -> RunGenerator:
        run = self.run
        readers = {worker.reader for worker in run.workers.values() if worker.reader}
        return RunGenerator(
            **asdict(kept.after_losses(generator, run)),
            clock=run.clock,
            reader=" and ".join(sorted(readers)) or None,
            workers={name: convert(info, Worker, from_attributes=True) for name, info in run.workers.items()},
        )

    def summary(self) -> Summary:
        run, config, target = self.run, self.config, self.config.target
        suspects, silent, (begin, end) = self._classified_suspects(), self._silent_spans(), self._measured()
        requests = Requests(self._whole, suspects)
        totals, seconds = requests.totals, end - begin
        scopes: tuple[Scope, ...] = ("scenario", "turn", "url")
        splits = {scope: self._split(self._breakdowns[scope], scope, suspects) for scope in scopes}
        groups = {scope: self._groups(scope, split, (begin, end)) for scope, split in splits.items()}
        window = self._window(RUN, requests, splits["scenario"], totals.work, (begin, end), silent, None)
        self._add_uncertainty(window, requests, requests.hung, begin, end)
        stages, judged = [], []
        for index in range(len(run.stages)):
            stage, its = self._stage_figures(index, end, suspects, silent)
            self._add_uncertainty(stage, its, requests.hung, stage.start_s, stage.start_s + stage.duration_s)
            stage.scenarios = self._scenarios_of(stage, suspects) if len(groups["scenario"]) > 1 else {}
            stages.append(stage)
            judged.append(int(its.judged.totals.judged))
        label = label_of_run(config, run, stages, totals, begin, end)
        window = replace(
            window,
            tokens=token_figures(window.tokens, totals, run),
            generator=self._run_generator(window.generator),
            users_held=label.users_held,
        )
        summary = Summary(
            **asdict(window),
            format=FORMAT,
            definitions=DEFINITIONS,
            uncorrected=list(UNCORRECTED) if run.definitions < 2 else [],
            version=run.version or __version__,
            label=config.label,
            status=run.status,
            verdict="",
            allow_untrusted=run.allow_untrusted,
            target=TargetFacts(
                target.api,
                target.url,
                list(target.urls),
                target.model,
                target.streams,
                target.description.has_output,
            ),
            load=label.load,
            load_asked=label.asked,
            users_stopped=label.users_stopped,
            start=run.start,
            warmup_s=tidy(begin),
            duration_s=tidy(seconds),
            errors=self.errors,
            other_failures=dict(run.other_failures),
            finish_reasons=commonest(self._details.finish_reasons),
            models=commonest(self._details.models),
            tool_calls=ToolCalls(int(totals.calls), int(totals.broken_calls)),
            hollow_replies=int(totals.no_text + totals.refusals) if run.definitions >= 3 else None,
            retried=int(totals.retried),
            probes=Probes(int(totals.probes), int(totals.long_probes), int(totals.shortened))
            if self._probing or totals.probes
            else None,
            seed=config.seed,
            salt=run.salt,
            missing=Missing(
                workers=[name for name, worker in run.workers.items() if worker.lost],
                requests=sum(worker.missing for worker in run.workers.values()),
            ),
            warnings=[],
            slowest=self._details.slowest,
            sweep=sweep_of(stages) if config.load.stages else None,
            stages=stages,
            scenarios=groups["scenario"],
            turns=[Turn(**asdict(group), turn=int(turn)) for turn, group in groups["turn"].items()],
            urls=groups["url"],
            attempts=Attempts(tidy(counts.sent / counts.begun), self._details.most_attempts)
            if (counts := requests.counts).begun > 0
            else None,
            outages=self._outages.found(),
            load_changed=self.run.load_changed,
            refusal=self.run.refusal,
        )
        recovered = recovery.judge_spikes(summary, config.slo.recovery, judged)
        summary.checks = [
            *conditions.judge_run(summary, [*window.checks, *recovered], requests.giving),
            *conditions.missed_in_stages(summary, config.load.sweep),
        ]
        summary.warnings = list(
            dict.fromkeys([*run.warnings, *warnings(summary, totals, self._details, config, run)])
        )
        summary.verdict = verdict(summary)
        return summary

    def charts(self) -> charts.ChartData:
        histograms = Requests(self._whole, self._suspects[0][:0]).histograms
        sample, names = self._sample.columns, list(self._scenario_names.numbers)
        return charts.ChartData(
            timeline=charts.timeline_data(self._timeline, self.run.start, *self._measured()),
            distributions={
                name: charts.distribution(histograms, name) for name in LATENCIES if histograms.count(name)
            },
            scatter=charts.Scatter(
                scenarios=[names[int(index)] for index in sample["scenario"]],
                figures={name: charts.listed(sample[name]) for name in SAMPLED},
            ),
            cache=self._cache_ages.bins(),
        )
