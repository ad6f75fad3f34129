"""What was tested, and a run's counts, as named lines of text."""

from collections.abc import Sequence

from llm_users.config import Config
from llm_users.datatypes.figures import label_of, names_of
from llm_users.metrics.answers.cost import COST_UNIT
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.setups import SideBySide
from llm_users.metrics.judge.offered import why_untrusted
from llm_users.metrics.summary import (
    Canaries,
    Cost,
    RequestSlo,
    RunGenerator,
    Slo,
    Summary,
    Throughput,
    Tokens,
)
from llm_users.reports.text.groups import lead_of, steps_of
from llm_users.text.wording import first_few, loads_of_tenants, number, percent, plural

_MOST_NAMED, _MOST_SLOS = 12, 5
_COUNTED_BY = {
    "server": "by the server",
    "tokenizer": "by our tokenizer",
    "estimate": "as words, an estimate",
    "events": "as stream events, an estimate",
}


def _listed(names: list[str]) -> str:
    return first_few(names, _MOST_NAMED)


def server(summary: Summary) -> str:
    target = summary.target
    return f"{target.api} at {_listed(target.urls)}"


def _served(summary: Summary, said: str = "") -> str:
    """The label, unless it has been said, the model and the server."""
    label, model = summary.label, summary.target.model
    return (
        (f"{label}: " if label and label != said else "")
        + (f"{model} on " if model else "")
        + server(summary)
    )


def heading(summary: Summary) -> str:
    return f"{_served(summary)}: {summary.load} for {number(summary.duration_s)} s"


def _workload(summary: Summary, config: Config | None) -> str:
    means = [
        f"{number(float(format(stats.mean, '.2g')))} {label_of(name)}"
        for name in ("input_tokens", "output_tokens")
        if (stats := summary.metrics[name]) and stats.max
    ]
    parts = [f"about {' and '.join(means)} a request"] if means else []
    if len(summary.scenarios) > 1:
        parts.append(f"scenarios {_listed(list(summary.scenarios))}")
    if summary.turns:
        parts.append(f"conversations that reached turn {summary.turns[-1].turn}")
    if config:
        sections = [config.workload, *config.workload.scenarios]
        sources = [str(getattr(s, key, None) or "") for s in sections for key in ("file", "trace")]
        if names := [name.rstrip("/").rpartition("/")[2] for name in dict.fromkeys(sources) if name]:
            parts.append(f"from {_listed(names)}")
        extras = {"prefix": "shared prefixes", "tools": "tools", "images": "images", "audio": "audio"}
        if used := [word for key, word in extras.items() if any(getattr(s, key, None) for s in sections)]:
            parts.append(f"with {', '.join(used)}")
    return "; ".join(parts)


def _bounds(slo: Slo) -> str:
    return ", ".join(f"{label_of(name)} {number(bound)} ms" for name, bound in slo.bounds.items())


def _terms(slo: Slo, scenario: str | None = None) -> str:
    share = f"{percent(slo.required_attainment)} " if slo.required_attainment else ""
    parts = [f"{share}within {_bounds(slo)}"] if slo.bounds else []
    parts += [
        f"{label_of(bound.metric)} p{bound.percent:g} within {number(bound.bound)} ms"
        for bound in slo.percentiles
        if not bound.scenario or bound.scenario == scenario
    ]
    if isinstance(slo, RequestSlo):
        most = slo.max_error_rate
        parts.append(f"at most {percent(most)} may fail" if most else "no request may fail")
    return "; ".join(parts)


def _own_slos(summary: Summary) -> dict[str, str]:
    """Those of the flows, and of the scenarios that differ from the run's. Of many, like ones are joined."""
    shared = _terms(summary.slo)
    slos = [
        *((name, each.slo) for name, each in summary.scenarios.items()),
        *((name, each.slo) for name, each in summary.flows.items()),
    ]
    own = {name: terms for name, slo in slos if slo.bounded and (terms := _terms(slo, name)) != shared}
    if len(own) <= _MOST_SLOS:
        return own
    names = [[name for name in own if own[name] == terms] for terms in dict.fromkeys(own.values())]
    joined = {
        "each of " * (len(alike) > 1) + first_few(alike, 3): own[alike[0]] for alike in names[:_MOST_SLOS]
    }
    more = sum(map(len, names[_MOST_SLOS:]))
    return joined | ({f"each of {more:,} more": "what config.yaml says"} if more else {})


def about(summary: Summary, search: SearchResult | None, config: Config | None) -> dict[str, str]:
    """What a reader needs beside the verdict, to know what it is about."""
    steps = steps_of(summary, search)
    loads = [step.load for step in steps]
    if len({step.users is None for step in steps}) == 1 and len(loads) <= _MOST_NAMED:
        loads[:-1] = [load.rpartition(" ")[0] for load in loads[:-1]]  # The unit is said once.
    load = _listed(loads) if len(loads) > 1 else summary.load
    if search and len(steps) > 1:
        load = f"{len(steps)} steps from {steps[0].load} to {steps[-1].load}"
    if config and config.workload.tenants and len(loads) > 1:
        load += f" beside {loads_of_tenants(config.workload.tenants)}"
    warmup = f", after {number(summary.warmup_s)} s of warm-up" if summary.warmup_s else ""
    terms = _terms(summary.slo)
    if spikes := [stage.load for stage in summary.stages if not stage.judge]:
        recovery = config and config.slo.recovery
        terms += f"; not judged at {_listed(spikes)}" + (
            f", or for {number(recovery)} s after" if recovery else ""
        )
    found = {
        "Workload": _workload(summary, config),
        "Load": f"{load}; {number(summary.duration_s)} s measured{warmup}",
        "SLO": terms if summary.has_slo else f"no bound on latency; {terms}",
        **{f"SLO of {name}": own for name, own in _own_slos(summary).items()},
        "Price": f"{number(summary.cost.per_hour)} an hour, {COST_UNIT}" if summary.cost else "",
    }
    return {name: text for name, text in found.items() if text}


def about_sides(sides: Sequence[tuple[str, Sequence[Result]]]) -> list[tuple[str, str]]:
    """Facts that are the same for all sides come first, and then a line for each side with the rest."""
    firsts = [results[0] for _, results in sides]
    known = [about(r.summary, None, r.config) for r in firsts]
    shared = {key: text for key, text in known[0].items() if all(each.get(key) == text for each in known)}
    lines = list(shared.items())
    for (name, results), own in zip(sides, known, strict=True):
        folders = _listed([result.name for result in results])
        parts = [f"{_served(results[0].summary, name)}, in {folders}"]
        parts += [f"{key}: {text}" for key, text in own.items() if key not in shared]
        lines.append((name, ". ".join(parts)))
    return lines


def about_setups(sides: SideBySide, results: Sequence[Sequence[Result]]) -> list[tuple[str, str]]:
    return about_sides([(setup.name, own) for setup, own in zip(sides.setups, results, strict=True)])


def _requests(summary: Summary) -> str:
    counts = summary.requests
    line = f"{counts.sent:,} sent = {counts.ok:,} ok + {counts.failed:,} failed + {counts.cut_off:,} cut off"
    others = {
        "of those hung": counts.hung,
        "abandoned on purpose": summary.abandoned,
        "of the failed were retried": counts.superseded,
        "dropped": counts.dropped,
        "in warm-up": counts.warmup,
        "sent again on a new connection": summary.retried,
        "were probes": summary.probes.sent if summary.probes else 0,
    }
    return "; ".join([line, *(f"{count:,} {what}" for what, count in others.items() if count)])


def _retries(summary: Summary) -> str:
    attempts, counts = summary.attempts, summary.requests
    if not (attempts and counts.superseded):
        return ""
    added = percent(counts.superseded / counts.begun)
    each = f"{number(attempts.mean)} attempts a request, and at most {attempts.max}"
    return f"{each}; they added {added} to the load"


def _throughput(rates: Throughput) -> str:
    return ", ".join(
        f"{number(rate)} {label_of(name)}" for name in names_of("rate") if (rate := rates.of(name))
    )


def _cost(cost: Cost | None) -> str:
    if not cost or cost.per_million_tokens is None:
        return ""
    output, both = cost.per_million_output_tokens, number(cost.per_million_tokens)
    if output is None:
        return f"{both} a million tokens, {COST_UNIT}"
    return f"{number(output)} a million output tokens, {COST_UNIT}; {both} a million, input included"


def _attainment(slo: RequestSlo) -> str:
    if not slo.bounds or (slo.attainment is None and not slo.unjudged):
        return ""
    return (
        f"{percent(slo.attainment)} within {_bounds(slo)} ({percent(slo.required_attainment)} needed); "
        f"goodput {number(slo.goodput_per_s)}/s"
    ) + (f"; {slo.unjudged:,} unjudged" if slo.unjudged else "")


def _counted(tokens: Tokens) -> str:
    counts = tokens.counted_by
    how = [
        _COUNTED_BY[way]
        + (f" ({tokens.tokenizer})" if way == "tokenizer" and tokens.tokenizer else "")
        + (f" for {count:,}" if len(counts) > 1 else "")
        for way, count in counts.items()
    ]
    return f"counted {', '.join(how)}" if how else ""


def _cache(tokens: Tokens) -> str:
    cached, ideal = tokens.cached_share, tokens.ideal_cached_share
    if not cached and not ideal:
        return ""
    if cached is None:
        return f"{percent(ideal)} of input could have been cached; the server does not say"
    source = ", by the server's metrics" if tokens.cached_from == "metrics" else ""
    could = "" if ideal is None else f"; {percent(ideal)} could have been"
    return f"{percent(cached)} of input was cached{source}{could}"


def _canaries(canary: Canaries | None) -> str:
    return f"{canary.returned:,} of {canary.sent:,} returned their own code" if canary else ""


def _counts(counts: dict[str, int]) -> str:
    return _listed([f"{name} ({count:,})" for name, count in counts.items()])


def _tester(generator: RunGenerator) -> str:
    trust = "trusted" if generator.trusted else f"NOT trusted ({why_untrusted(generator)})"
    parts = [trust, plural(generator.processes, "process")]
    if generator.cpu_max is not None:
        parts.append(f"peak CPU {generator.cpu_max:.0%}")
    if generator.send_lag_p99_ms is not None:
        parts.append(f"p99 send lag {generator.send_lag_p99_ms:.1f} ms")
    if generator.clock != "kernel":
        parts.append("no kernel timestamps")
    return ", ".join(parts)


def facts(summary: Summary, search: SearchResult | None) -> dict[str, str]:
    """For a sweep or a search, the throughput, attainment and cost are those of one load, which is named."""
    (group, scope), calls = lead_of(summary, search), summary.tool_calls
    of_load = {
        "Throughput": _throughput(group.throughput),
        "SLO": _attainment(group.slo),
        "Cost": _cost(group.cost),
    }
    scopes = dict.fromkeys(of_load, scope)
    if len({stage.judge for stage in summary.stages}) > 1:
        scopes["SLO"] = "in the time that was judged"
    found = {
        "Requests": _requests(summary),
        "Retries": _retries(summary),
        **{
            name: f"{scopes[name]}: {text}" if scopes[name] and text else text
            for name, text in of_load.items()
        },
        "Own SLOs": ". ".join(f"{name} needs {terms}" for name, terms in _own_slos(summary).items()),
        "Tokens": _counted(summary.tokens),
        "Cache": _cache(summary.tokens),
        "Finished": _counts(summary.finish_reasons),
        "Models": _counts(summary.models) if summary.models.keys() - {summary.target.model} else "",
        "Tool calls": f"{calls.count:,}, of which {calls.broken:,} were broken" if calls.count else "",
        "Canaries": _canaries(summary.canary),
        "Failed too": _counts(summary.other_failures),
        "Uncorrected": "; ".join(summary.uncorrected),
        "Tester": "" if search else _tester(summary.generator),
    }
    return {name: text for name, text in found.items() if text}
