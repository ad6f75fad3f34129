"""A run's figures: live, for a stage, and as summary.json."""

import math
from functools import cached_property

from msgspec import convert
from msgspec.structs import asdict, replace

from llm_users import __version__
from llm_users.datatypes.figures import LATENCIES
from llm_users.datatypes.record import Record
from llm_users.metrics.answers.cost import cost_of
from llm_users.metrics.answers.sweep import sweep_of
from llm_users.metrics.checks import Scope
from llm_users.metrics.judge import conditions, kept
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
    Counts,
    ErrorGroup,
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
    TargetFacts,
    Turn,
    Window,
    Worker,
)
from llm_users.metrics.tally import charts, evidence
from llm_users.metrics.tally.batch import ON_TIME
from llm_users.metrics.tally.collector import Collector
from llm_users.metrics.tally.details import commonest
from llm_users.metrics.tally.group import Requests
from llm_users.metrics.tally.group_figures import group_figures, token_figures
from llm_users.metrics.tally.hung import CutOffs
from llm_users.metrics.tally.intervals import intervals
from llm_users.metrics.tally.load_label import label_of_run, label_of_stage
from llm_users.metrics.tally.recent import Recent
from llm_users.metrics.tally.sample import SAMPLED
from llm_users.metrics.tally.silence import Span, silence_figures
from llm_users.metrics.tally.totals import Work, counts_of
from llm_users.metrics.tally.warnings import warnings, why_no_gaps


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
        return judge_tester(self._tester(Requests(self._whole, self._cut_offs[0]), self._measured()))

    def stage(self, index: int) -> Stage:
        """A stage's figures so far, without intervals and tails."""
        return self._stage_figures(index, self.elapsed, self._classified_cut_offs(), self._silent_spans())[0]

    def is_hung(self, record: Record) -> bool:
        """Ask once all records have been added."""
        return record.status == "cut_off" and (record.start - self.run.start, record.e2e_ms) in self._hung

    @cached_property
    def _hung(self) -> set[tuple[float, float]]:
        rows = self._classified_cut_offs()
        return set(rows[rows["hung"]][["start", "e2e"]].tolist())

    def _tester(self, requests: Requests, span: Span) -> TesterEvidence:
        return evidence.tester_evidence(requests, self.run, *span, self._measured()[1])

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
        work: Work[float],
        span: Span,
        silent: list[Span],
        stage: int | None,
    ) -> Window:
        """Its checks are those of the SLO's terms alone."""
        (begin, end), silence = span, silence_figures(silent, *span)
        flows_from = begin if stage is None else self._span_of(stage)[0]
        flows = self._flows.figures(stage, flows_from, end, self.run.status == "interrupted")
        judged, generator = conditions.judge_window(
            WindowEvidence(
                subject=subject,
                slo=self.config.slo,
                parts=self._evidence(subject, requests),
                parts_on_time={case: self._evidence(subject, requests, case) for case in ON_TIME},
                flows=list(flows.values()),
                silence=silence,
                hung_warmups=requests.hung_warmups,
                stalled_streams=int(requests.cut_offs["stalled"].sum()),
                tester=self._tester(requests, span),
            )
        )
        group = self._group(
            requests, work, end - begin, judged, **({} if stage is None else {"stage": stage})
        )
        return Window(
            **asdict(group),
            abandoned=int(requests.totals.abandoned),
            cost=cost_of(self.config.cost_per_hour, group.throughput),
            silence=silence,
            flows=flows,
            generator=generator,
            queue=self._queue(stage),
        )

    def _queue(self, stage: int | None) -> Queue | None:
        if stage is not None:
            return self._stage(stage).growth.figures()
        return self._growth.figures() if self.config.load.rate and not self.run.stages else None

    def _stage_figures(
        self, index: int, until: float, cut_offs: CutOffs, silent: list[Span]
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
        settled_in = (cut_offs["start"] - began >= tally.offsets[first]) | (not first)
        requests = Requests(group, cut_offs[(cut_offs["stage"] == index) & settled_in])
        label = label_of_stage(self.run, phase, began if index else -math.inf, begin, end)
        window = self._window(Subject("stage", label.load), requests, work, (begin, end), silent, index)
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
        )
        stage.checks = conditions.judge_stage(stage, window.checks)
        return stage, requests

    def _breakdown(
        self, scope: Scope, names: dict[int, str], cut_offs: CutOffs, seconds: float
    ) -> dict[str, Group]:
        """The groups that had requests, in the order of `names`."""
        found, groups = {}, self._breakdowns[scope].groups
        for key, name in names.items():
            if group := groups.get(key):
                requests, subject = Requests(group, cut_offs[cut_offs[scope] == key]), Subject(scope, name)
                judged = conditions.judge_group(subject, self._evidence(subject, requests))
                slo = next(iter(group.parts)) if scope == "scenario" and len(group.parts) == 1 else 0
                found[name] = self._group(
                    requests, requests.totals.work, seconds, judged, slo, **{scope: key}
                )
        return found

    def _add_uncertainty(self, window: Window, requests: Requests, hung: CutOffs, *span: float) -> None:
        """What `compare` needs, and a running step of a search does not."""
        histograms = requests.histograms
        window.intervals = intervals(window, self._timeline, hung, *span)
        window.tails = {name: tail_of(histograms, name) for name in LATENCIES if window.metrics[name]}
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
        cut_offs, silent, (begin, end) = self._classified_cut_offs(), self._silent_spans(), self._measured()
        requests = Requests(self._whole, cut_offs)
        totals, seconds = requests.totals, end - begin
        window = self._window(RUN, requests, totals.work, (begin, end), silent, None)
        self._add_uncertainty(window, requests, requests.hung, begin, end)
        stages = []
        for index in range(len(run.stages)):
            stage, its = self._stage_figures(index, end, cut_offs, silent)
            self._add_uncertainty(stage, its, requests.hung, stage.start_s, stage.start_s + stage.duration_s)
            stages.append(stage)
        turn_numbers = sorted(self._breakdowns["turn"].groups)
        turns = {turn: str(turn) for turn in turn_numbers if turn_numbers[-1] > 1}
        scenarios = {key: name for name, key in self._scenario_names.numbers.items()}
        urls = {key: name for name, key in sorted(self._url_names.numbers.items()) if name}
        label = label_of_run(config, run, stages, begin, end)
        window = replace(
            window,
            tokens=token_figures(window.tokens, totals, run),
            generator=self._run_generator(window.generator),
        )
        summary = Summary(
            **asdict(window),
            format=FORMAT,
            definitions=DEFINITIONS,
            uncorrected=list(UNCORRECTED) if run.definitions < DEFINITIONS else [],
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
            users_stopped=label.users_stopped,
            start=run.start,
            warmup_s=tidy(begin),
            duration_s=tidy(seconds),
            errors=self.errors,
            other_failures=dict(run.other_failures),
            finish_reasons=commonest(self._details.finish_reasons),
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
            scenarios=self._breakdown("scenario", scenarios, cut_offs, seconds),
            turns=[
                Turn(**asdict(group), turn=int(turn))
                for turn, group in self._breakdown("turn", turns, cut_offs, seconds).items()
            ],
            urls=self._breakdown("url", urls, cut_offs, seconds),
        )
        summary.checks = conditions.judge_run(summary, window.checks)
        summary.warnings = list(
            dict.fromkeys([*run.warnings, *warnings(summary, totals, self._details, config)])
        )
        summary.verdict = verdict(summary)
        return summary

    def charts(self) -> charts.ChartData:
        histograms = Requests(self._whole, self._cut_offs[0]).histograms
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
