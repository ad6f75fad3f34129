"""A run's figures: live, for a stage, and as summary.json."""

import math
from functools import cached_property

from llm_users import __version__
from llm_users.datatypes.record import Record
from llm_users.metrics import charts
from llm_users.metrics.batch import LATENCIES, WORK, Totals
from llm_users.metrics.collector import Collector
from llm_users.metrics.details import commonest
from llm_users.metrics.figures import cost_figures, group_figures, token_figures
from llm_users.metrics.group import Requests, request_counts
from llm_users.metrics.histogram import Json, tidy
from llm_users.metrics.hung import CutOffs
from llm_users.metrics.intervals import intervals
from llm_users.metrics.silence import Span, silence_figures
from llm_users.metrics.slo import Judgement, outcome
from llm_users.metrics.sweep import sweep_figures
from llm_users.metrics.tails import tail_of
from llm_users.metrics.trust import on_time_figures, stalled_seconds, trust, worker_figures
from llm_users.metrics.verdict import verdict
from llm_users.metrics.warnings import no_tpot_clause, warnings
from llm_users.metrics.window import load_that_ran, losses, shortfalls, weigh_lateness
from llm_users.text.wording import load_of, load_of_window, plural

FORMAT = 1
DEFINITIONS = 2
UNCORRECTED = (
    "TPOT of replies with silent, bundled or hidden tokens, or several choices",
    "ITL across pauses of the tester",
    "which requests were retried",
)
"""What the records of definitions 1 do not allow to be worked out again."""


class Tally(Collector):
    @property
    def counts(self) -> dict[str, int]:
        return request_counts(self._whole.totals)

    @property
    def tokens(self) -> tuple[float, float]:
        """Input and output tokens in the measured time so far."""
        totals = self._whole.totals
        return totals["input_tokens"], totals["output_tokens"]

    @property
    def errors(self) -> Json:
        return self._details.errors

    @property
    def elapsed(self) -> float:
        """Seconds since the load began."""
        return max(self._clock() - self.run.start, 0)

    def recent(self, seconds: float) -> Json:
        """Live figures, of the requests that ended in about the last `seconds` (a minute at most)."""
        return self._recent.figures(seconds, self.elapsed)

    def generator(self) -> Json:
        """How far the figures so far can be trusted."""
        begin, end = self._measured()
        found = self._trust(Requests(self._whole, self._cut_offs[0]), begin, end)
        return found | worker_figures(self.run)

    def stage(self, index: int) -> Json:
        """A stage's figures so far."""
        return self._stage_figures(index, self.elapsed, self._judged_cut_offs(), self._silent_spans())[0]

    def is_hung(self, record: Record) -> bool:
        """Ask once all records have been added."""
        return record.status == "cut_off" and (record.start - self.run.start, record.e2e_ms) in self._hung

    @cached_property
    def _hung(self) -> set[tuple[float, float]]:
        rows = self._judged_cut_offs()
        return set(rows[rows["hung"]][["start", "e2e"]].tolist())

    def _trust(self, requests: Requests, begin: float, end: float) -> Json:
        run, workers = self.run, self.run.workers.values()
        stalled = stalled_seconds(workers, run.start + begin, run.start + end)
        # A stall whose time is not known is held against the whole run.
        placed = all(worker.stalls or not worker.stalled_s for worker in workers)
        return trust(requests, workers, stalled, end - begin if placed else self._measured()[1])

    def _figures(self, requests: Requests, work: Totals, seconds: float, slo: int = 0, **where: int) -> Json:
        whole = self._whole.totals
        probed = self._probing or whole["probes"]
        estimates = self._sample.estimates(requests.histograms, **where) if probed else {}
        figures = group_figures(requests, work, seconds, estimates, whole["cache_reports"] > 0)
        return figures | {"slo": self._judge(requests).figures(work, seconds, slo)}

    def _judge(self, requests: Requests, case: str | None = None) -> Judgement:
        return Judgement(
            self._objectives, requests, no_tpot_clause(self._details.no_tpot, requests.totals), case
        )

    def _window_figures(
        self, requests: Requests, figures: Json, span: Span, silent: list[Span], stage: int | None
    ) -> Json:
        slo, silence = self.config.slo, silence_figures(silent, *span)
        began = span[0] if stage is None else self._window(stage)[0]
        flows = self._flows.figures(stage, began, span[1], self.run.status == "interrupted")
        own, judged = list(shortfalls(slo, requests, silence, flows)), figures["slo"]
        of_flows = [reason for flow in flows.values() for reason in flow["slo"]["reasons"]]
        judged |= outcome([*own, *judged["reasons"], *of_flows], judged["judged"] > 0 or bool(flows))

        generator = self._trust(requests, *span) | {"met_on_time": None}
        if generator["touched"] or not generator["trusted"]:
            # How late a flow was is not known, so only its failures are sure to be the server's.
            sure = bool(own) or any(map(self._flows.failed_too_often, flows.values()))
            bounded = slo.flow_ms is not None or any(map(self._objectives.bounded, requests.parts))
            generator |= weigh_lateness(
                generator,
                judged["met"],
                bounded,
                lambda case: not (sure or self._judge(requests, case).reasons),
            )
            generator["met_on_time"] = generator["met_on_time"] and not of_flows
        return figures | {
            "abandoned": int(requests.totals["abandoned"]),
            "cost": cost_figures(self.config.cost_per_hour, figures["throughput"]),
            "silence": silence,
            "flows": flows,
            "generator": generator,
        }

    def _stops(self, since: float = -math.inf) -> list[float]:
        return [at - self.run.start for at in self.run.users_stopped if at - self.run.start >= since]

    def _stage_figures(
        self, index: int, until: float, cut_offs: CutOffs, silent: list[Span]
    ) -> tuple[Json, Requests]:
        stage, phase, load = self._stage(index), self.run.stages[index], self.config.load
        began, end = self._window(index)
        first, settling = 0, None
        if len(stage.offsets) > 1:
            first, settled = stage.settling((load.ramp if phase.users else 0) - (0 if index else load.warmup))
            settling = {
                "seconds": tidy(stage.offsets[first]),
                "requests": stage.sent_before(first),
                "settled": settled,
            }
        begin = began + stage.offsets[first]
        end = max(min(end, until), begin)
        group, work = stage.since(first)
        mine = (cut_offs["stage"] == index) & (
            (cut_offs["start"] - began >= stage.offsets[first]) | (not first)
        )
        requests = Requests(group, cut_offs[mine])
        figures = self._figures(requests, dict(zip(WORK, work, strict=True)), end - begin, stage=index)
        stops = self._stops(began) if index else self._stops()
        return {
            "index": index,
            **load_that_ran(load_of_window(phase), phase.users, stops, begin, end),
            "users": phase.users,
            "rate": phase.rate,
            "to": phase.to,
            "start_s": tidy(begin),
            "duration_s": tidy(end - begin),
            "settling": settling,
            **self._window_figures(requests, figures, (begin, end), silent, index),
            "queue": stage.growth.figures(),
        }, requests

    def _load(self, stages: list[Json], begin: float, end: float) -> Json:
        load = self.config.load
        stopped = sum(stage["users_stopped"] for stage in stages)
        if self.run.shape:
            return {"load": f"the shape {self.run.shape}", "users_stopped": len(self.run.users_stopped)}
        if stages:
            words = stages[0]["load"] if len(stages) == 1 else plural(len(stages), "stage")
            return {"load": words, "users_stopped": stopped}
        if load.rate is not None or self.config.plays_trace:
            return {
                "load": "a trace" if load.rate is None else load_of("rate", load.rate),
                "users_stopped": 0,
            }
        return load_that_ran(load_of("users", load.users or 1), load.users or 1, self._stops(), begin, end)

    def _breakdown(self, dimension: str, cut_offs: CutOffs, seconds: float) -> dict[int, Json]:
        found = {}
        for key, group in sorted(self._breakdowns[dimension].groups.items()):
            requests = Requests(group, cut_offs[cut_offs[dimension] == key])
            slo = next(iter(group.parts)) if len(group.parts) == 1 else 0
            found[key] = self._figures(
                requests, requests.totals, seconds, slo if dimension == "scenario" else 0, **{dimension: key}
            )
        return found

    def _add_evidence(self, figures: Json, requests: Requests, hung: CutOffs, *span: float) -> None:
        """What `compare` needs, and a running step of a search does not."""
        generator, histograms = figures["generator"], requests.histograms
        generator["on_time"] = None if generator["met_on_time"] is None else on_time_figures(histograms)
        figures["intervals"] = intervals(figures, self._timeline, hung, *span)
        figures["tails"] = {name: tail_of(histograms, name) for name in LATENCIES if figures["metrics"][name]}

    def summary(self) -> Json:
        """summary.json."""
        run, config, target = self.run, self.config, self.config.target
        cut_offs, silent, (begin, end) = self._judged_cut_offs(), self._silent_spans(), self._measured()
        requests = Requests(self._whole, cut_offs)
        totals, hung = requests.totals, requests.cut_offs[requests.cut_offs["hung"]]
        figures = self._window_figures(
            requests, self._figures(requests, totals, end - begin), (begin, end), silent, None
        )
        self._add_evidence(figures, requests, hung, begin, end)
        stages = []
        for index in range(len(run.stages)):
            stage, its = self._stage_figures(index, end, cut_offs, silent)
            self._add_evidence(stage, its, hung, stage["start_s"], stage["start_s"] + stage["duration_s"])
            stages.append(stage)
        scenarios, turns, urls = (
            self._breakdown(name, cut_offs, end - begin) for name in ("scenario", "turn", "url")
        )
        probes = {"sent": totals["probes"], "too_long": totals["too_long"], "shortened": totals["shortened"]}
        summary: Json = {
            "format": FORMAT,
            "definitions": DEFINITIONS,
            "uncorrected": list(UNCORRECTED) if run.definitions < DEFINITIONS else [],
            "version": run.version or __version__,
            "label": config.label,
            "status": run.status,
            "verdict": "",
            "allow_untrusted": run.allow_untrusted,
            "target": {
                **{name: getattr(target, name) for name in ("api", "url", "urls", "model", "streams")},
                "has_output": target.description.has_output,
            },
            **self._load(stages, begin, end),
            "start": run.start,
            "warmup_s": tidy(begin),
            "duration_s": tidy(end - begin),
            **figures,
            "tokens": token_figures(figures["tokens"], totals, run),
            "generator": figures["generator"] | worker_figures(self.run) | losses(run, figures["generator"]),
            "queue": self._growth.figures() if config.load.rate and not stages else None,
            "errors": self.errors,
            "other_failures": dict(run.other_failures),
            "finish_reasons": commonest(self._details.finish_reasons),
            "retried": int(totals["retried"]),
            "probes": {key: int(n) for key, n in probes.items()} if self._probing or probes["sent"] else None,
            "seed": config.seed,
            "salt": run.salt,
            "missing": {
                "workers": [name for name, worker in run.workers.items() if worker.lost],
                "requests": sum(worker.missing for worker in run.workers.values()),
            },
            "warnings": [],
            "slowest": self._details.slowest,
            "sweep": sweep_figures(stages) if config.load.stages else None,
            "stages": stages,
            "scenarios": {
                name: scenarios[key] for name, key in self._scenario_names.numbers.items() if key in scenarios
            },
            "turns": [{"turn": turn, **each} for turn, each in turns.items() if max(turns) > 1],
            "urls": {name: urls[key] for name, key in sorted(self._url_names.numbers.items()) if name},
        }
        summary["warnings"] = list(
            dict.fromkeys([*run.warnings, *warnings(summary, totals, self._details, config)])
        )
        summary["verdict"] = verdict(summary)
        return summary

    def charts(self) -> Json:
        begin, end = self._measured()
        histograms = Requests(self._whole, self._cut_offs[0]).histograms
        sample, names = self._sample.columns(), list(self._scenario_names.numbers)
        lengths = ("input_tokens", "output_tokens")
        return {
            "timeline": {
                "start": self.run.start,
                "measured_from_s": tidy(begin),
                "measured_to_s": tidy(end),
                **charts.timeline_chart(self._timeline),
            },
            "distributions": {name: charts.distribution(histograms, name) for name in (*LATENCIES, *lengths)},
            "scatter": {
                **{name: charts.listed(sample[name]) for name in (*lengths, "ttft_ms", "e2e_ms")},
                "scenario": [names[int(index)] for index in sample["scenario"]],
            },
            "cache": self._cache_ages.chart(),
        }
