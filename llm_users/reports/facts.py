"""What was tested, and a run's counts, as named lines of text."""

from collections.abc import Sequence

from llm_users.config import Config
from llm_users.metrics.compare import Result
from llm_users.metrics.histogram import Json
from llm_users.metrics.verdict import why_untrusted
from llm_users.reports.groups import has_any_slo, has_slo, lead_of, rate_name, steps_of
from llm_users.text.wording import LABELS, number, percent, plural

_MOST_NAMED = 12
_COUNTED_BY = {
    "server": "by the server",
    "tokenizer": "by our tokenizer",
    "estimate": "as words, an estimate",
    "events": "as stream events, an estimate",
}


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def server(summary: Json) -> str:
    target = summary["target"]
    return f"{target['api']} at {_listed(target.get('urls') or [target['url']])}"


def _served(summary: Json, said: str = "") -> str:
    """The label, unless it has been said, the model and the server."""
    label, model = summary.get("label"), summary["target"]["model"]
    return (
        (f"{label}: " if label and label != said else "")
        + (f"{model} on " if model else "")
        + server(summary)
    )


def heading(summary: Json) -> str:
    return f"{_served(summary)}: {summary['load']} for {number(summary['duration_s'])} s"


def _workload(summary: Json, config: Config | None) -> str:
    means = [
        f"{number(float(format(stats['mean'], '.2g')))} {LABELS[name]}"
        for name in ("input_tokens", "output_tokens")
        if (stats := summary["metrics"][name]) and stats["max"]
    ]
    parts = [f"about {' and '.join(means)} a request"] if means else []
    if len(summary["scenarios"]) > 1:
        parts.append(f"scenarios {_listed(list(summary['scenarios']))}")
    if summary["turns"]:
        parts.append(f"conversations that reached turn {summary['turns'][-1]['turn']}")
    if config:
        sections = [config.workload, *config.workload.scenarios]
        sources = [str(getattr(s, key, None) or "") for s in sections for key in ("file", "trace")]
        if names := [name.rstrip("/").rpartition("/")[2] for name in dict.fromkeys(sources) if name]:
            parts.append(f"from {_listed(names)}")
        extras = {"prefix": "shared prefixes", "tools": "tools", "images": "images", "audio": "audio"}
        if used := [word for key, word in extras.items() if any(getattr(s, key, None) for s in sections)]:
            parts.append(f"with {', '.join(used)}")
    return "; ".join(parts)


def _bounds(slo: Json) -> str:
    return ", ".join(f"{LABELS[name]} {number(bound)} ms" for name, bound in slo["bounds"].items())


def _terms(slo: Json, scenario: str | None = None) -> str:
    share = f"{percent(slo['required_attainment'])} " if slo.get("required_attainment") else ""
    parts = [f"{share}within {_bounds(slo)}"] if slo["bounds"] else []
    parts += [
        f"{LABELS[bound['metric']]} p{bound['percent']:g} within {number(bound['bound'])} ms"
        for bound in slo["percentiles"]
        if bound.get("scenario") in (None, scenario)
    ]
    if "max_error_rate" in slo:
        most = slo["max_error_rate"]
        parts.append(f"at most {percent(most)} may fail" if most else "no request may fail")
    return "; ".join(parts)


def _own_slos(summary: Json) -> dict[str, str]:
    """Those of the flows, and of the scenarios that differ from the run's."""
    shared = _terms(summary["slo"])
    return {
        name: terms
        for name, group in (*summary["scenarios"].items(), *summary["flows"].items())
        if has_slo(group) and (terms := _terms(group["slo"], name)) != shared
    }


def about(summary: Json, search: Json | None, config: Config | None) -> dict[str, str]:
    """What a reader needs beside the verdict, to know what it is about."""
    steps = steps_of(summary, search)
    loads = [step["load"] for step in steps]
    if len({step["users"] is None for step in steps}) == 1 and len(loads) <= _MOST_NAMED:
        loads[:-1] = [load.rpartition(" ")[0] for load in loads[:-1]]  # The unit is said once.
    load = _listed(loads) if len(loads) > 1 else summary["load"]
    warmup = f", after {number(summary['warmup_s'])} s of warm-up" if summary["warmup_s"] else ""
    terms = _terms(summary["slo"])
    found = {
        "Workload": _workload(summary, config),
        "Load": f"{load}; {number(summary['duration_s'])} s measured{warmup}",
        "SLO": terms if has_any_slo(summary) else f"no bound on latency; {terms}",
        **{f"SLO of {name}": own for name, own in _own_slos(summary).items()},
        "Price": f"{number(summary['cost']['per_hour'])} an hour" if summary["cost"] else "",
    }
    return {name: text for name, text in found.items() if text}


def about_sides(sides: Sequence[tuple[str, Sequence[Result]]]) -> list[tuple[str, str]]:
    """What all share is said once. A lone summary that the first version wrote gives only its server."""
    firsts = [results[0] for _, results in sides]
    known = [about(r.summary, None, r.config) if "definitions" in r.summary else {} for r in firsts]
    shared = {key: text for key, text in known[0].items() if all(each.get(key) == text for each in known)}
    lines = list(shared.items())
    for (name, results), own in zip(sides, known, strict=True):
        folders = _listed([result.name for result in results])
        parts = [f"{_served(results[0].summary, name)}, in {folders}"]
        parts += [f"{key}: {text}" for key, text in own.items() if key not in shared]
        lines.append((name, ". ".join(parts)))
    return lines


def about_setups(sides: Json, results: Sequence[Sequence[Result]]) -> list[tuple[str, str]]:
    return about_sides([(setup["name"], own) for setup, own in zip(sides["setups"], results, strict=True)])


def _requests(summary: Json) -> str:
    counts = summary["requests"]
    line = "{sent:,} sent = {ok:,} ok + {failed:,} failed + {cut_off:,} cut off".format(**counts)
    others = {
        "of those hung": counts["hung"],
        "abandoned on purpose": summary["abandoned"],
        "dropped": counts["dropped"],
        "in warm-up": counts["warmup"],
        "sent again on a new connection": summary["retried"],
        "were probes": summary["probes"] and summary["probes"]["sent"],
    }
    return "; ".join([line, *(f"{count:,} {what}" for what, count in others.items() if count)])


def _throughput(rates: Json) -> str:
    keys = ("output_tokens_per_s", "items_per_s", "audio_s_per_s", "input_tokens_per_s", "requests_per_s")
    return ", ".join(f"{number(rates[key])} {rate_name(key)}" for key in keys if rates.get(key))


def _cost(cost: Json | None) -> str:
    if not cost or cost["per_million_tokens"] is None:
        return ""
    output, both = cost["per_million_output_tokens"], number(cost["per_million_tokens"])
    if output is None:
        return f"{both} a million tokens"
    return f"{number(output)} a million output tokens; {both} a million, input included"


def _attainment(slo: Json) -> str:
    if not slo["bounds"] or (slo["attainment"] is None and not slo["unjudged"]):
        return ""
    return (
        f"{percent(slo['attainment'])} within {_bounds(slo)} ({percent(slo['required_attainment'])} needed); "
        f"goodput {number(slo['goodput_per_s'])}/s"
    ) + (f"; {slo['unjudged']:,} unjudged" if slo["unjudged"] else "")


def _counted(tokens: Json) -> str:
    counts = tokens["counted_by"]
    how = [
        _COUNTED_BY[way]
        + (f" ({tokens['tokenizer']})" if way == "tokenizer" and tokens["tokenizer"] else "")
        + (f" for {count:,}" if len(counts) > 1 else "")
        for way, count in counts.items()
    ]
    return f"counted {', '.join(how)}" if how else ""


def _cache(tokens: Json) -> str:
    cached, ideal = tokens["cached_share"], tokens["ideal_cached_share"]
    if not cached and not ideal:
        return ""
    if cached is None:
        return f"{percent(ideal)} of input could have been cached; the server does not say"
    source = ", by the server's metrics" if tokens["cached_from"] == "metrics" else ""
    could = "" if ideal is None else f"; {percent(ideal)} could have been"
    return f"{percent(cached)} of input was cached{source}{could}"


def _canaries(canary: Json | None) -> str:
    return f"{canary['returned']:,} of {canary['sent']:,} returned their own code" if canary else ""


def _counts(counts: Json) -> str:
    return _listed([f"{name} ({count:,})" for name, count in counts.items()])


def _tester(generator: Json) -> str:
    trust = "trusted" if generator["trusted"] else f"NOT trusted ({why_untrusted(generator)})"
    parts = [trust, plural(generator["processes"], "process")]
    if generator["cpu_max"] is not None:
        parts.append(f"peak CPU {generator['cpu_max']:.0%}")
    if generator["send_lag_p99_ms"] is not None:
        parts.append(f"p99 send lag {generator['send_lag_p99_ms']:.1f} ms")
    if generator["clock"] != "kernel":
        parts.append("no kernel timestamps")
    return ", ".join(parts)


def facts(summary: Json, search: Json | None) -> dict[str, str]:
    """For a sweep or a search, the throughput, attainment and cost are those of one load, which is named."""
    group, scope = lead_of(summary, search)
    of_load = {
        "Throughput": _throughput(group["throughput"]),
        "SLO": _attainment(group["slo"]),
        "Cost": _cost(group["cost"]),
    }
    found = {
        "Requests": _requests(summary),
        **{name: f"{scope}: {text}" if scope and text else text for name, text in of_load.items()},
        "Own SLOs": ". ".join(f"{name} needs {terms}" for name, terms in _own_slos(summary).items()),
        "Tokens": _counted(summary["tokens"]),
        "Cache": _cache(summary["tokens"]),
        "Finished": _counts(summary["finish_reasons"]),
        "Canaries": _canaries(summary["canary"]),
        "Failed too": _counts(summary["other_failures"]),
        "Uncorrected": "; ".join(summary["uncorrected"]),
        "Tester": "" if search else _tester(summary["generator"]),
    }
    return {name: text for name, text in found.items() if text}
