"""What a summary comes to: its sentence and its exit status. The two always agree."""

from collections.abc import Iterator

from llm_users.errors import Exit
from llm_users.metrics.histogram import Json
from llm_users.metrics.slo import UNDECIDED
from llm_users.metrics.sweep import overloaded, passed
from llm_users.text.safe import one_line
from llm_users.text.wording import LABELS, number, percent, plural, sentence

_MANY_UNFINISHED = 0.25
_CAUSES = {"process": ", as its process was full", "machine": ", as the machine was busy"}


def distrusted(summary: Json) -> bool:
    """Whether the tester's own faults could have changed the verdict."""
    generator = summary["generator"]
    return summary["status"] == "incomplete" or not (generator["trusted"] or generator.get("verdict_holds"))


def exit_status(summary: Json, allow_untrusted: bool = False) -> Exit:
    if distrusted(summary) and not (allow_untrusted or summary.get("allow_untrusted")):
        return Exit.UNTRUSTED
    met = summary["slo"]["met"] and summary["requests"]["ok"] and not summary.get("other_failures")
    return Exit.OK if met else Exit.FELL_SHORT


def why_untrusted(generator: Json) -> str:
    if not generator["delivered"]:
        return "the tester did not deliver the load"
    late = " and ".join(generator["late"]) or "reads"
    return f"the tester's {late} were late{_CAUSES.get(generator['cause'], '')}"


def verdict(summary: Json) -> str:
    lead = "" if summary["status"] == "complete" else f"In this {summary['status']} run, "
    if exit_status(summary) != Exit.UNTRUSTED:
        first, *others = *_findings(summary), *_about_the_load(summary)
        return " ".join(map(sentence, (lead + first, *others)))
    why = "records were lost" if summary["status"] == "incomplete" else why_untrusted(summary["generator"])
    return sentence(f"{lead}{why}, so these figures are not to be trusted")


def _findings(summary: Json) -> list[str]:
    """The exit status follows all stages together. A sweep is run to find its limit, so that comes first."""
    stages, sweep, whole = summary["stages"], summary["sweep"], _finding(summary)
    if not summary["requests"]["ok"]:
        return [whole]
    if sweep is None:
        short = [
            s["load"] for s in stages if s["slo"]["reasons"] and passed(s) is False and summary["slo"]["met"]
        ]
        return [whole, *(f"taken alone, the stage of {load} did not pass" for load in short[:1])]
    found = [whole]
    if sweep["missed"] is not None:
        missed = stages[sweep["missed"]]
        best = None if sweep["best"] is None else stages[sweep["best"]]["load"]
        limit = f"the highest load that passed is {best}" if best else "no load was shown to pass"
        otherwise = "the queue kept growing" if missed["requests"]["ok"] else "no request succeeded"
        limit += f"; at {missed['load']}, {', and '.join(missed['slo']['reasons']) or otherwise}"
        found = [limit, whole] if missed["settling"] else [whole, limit]
    if undecided := [stage["load"] for stage in stages if stage["slo"]["undecided"]]:
        found.append(f"there were too few samples to decide at {', '.join(undecided)}")
    return found


def _pooled(summary: Json) -> str:
    return f", over the {count} stages together" if (count := len(summary["stages"])) > 1 else ""


def _finding(summary: Json) -> str:
    requests, slo, others = summary["requests"], summary["slo"], others_failed(summary["other_failures"])
    if not requests["ok"]:
        if not requests["sent"] and not requests["dropped"]:
            return "no request was measured" + "".join(f", and {each}" for each in others)
        kinds = {"failed": "failed", "dropped": "dropped", "cut_off": "cut off"}
        fates = ", ".join(f"{requests[key]:,} {word}" for key, word in kinds.items() if requests[key])
        cause = next(iter(summary["errors"]), None)
        return f"no request succeeded: {fates}" + (f" (most often {cause})" if cause else "")
    if slo["reasons"]:
        unproven = all("could not be" in reason or UNDECIDED in reason for reason in slo["reasons"])
        lead = "the SLO is not met, for lack of evidence" if unproven else "the server fell short"
        return f"{lead}{_pooled(summary)}: " + ", and ".join([*slo["reasons"], *others])
    if slo["met"] is None:
        return "no request was measured that the SLO applies to"
    return next(others, None) or _success(summary)


def others_failed(failures: dict[str, int]) -> Iterator[str]:
    if failures:
        what = one_line(max(failures, key=failures.__getitem__))
        times = plural(sum(failures.values()), "time")
        yield f"the locustfile's own calls or tasks failed {times} (most often {what})"


def _success(summary: Json) -> str:
    requests, slo, metrics, throughput = (
        summary[key] for key in ("requests", "slo", "metrics", "throughput")
    )
    flows = [flow["slo"] for flow in summary["flows"].values()]
    if slo["judged"] and any(each["slo"]["bounds"] for each in (summary, *summary["scenarios"].values())):
        outcome = f"the SLO was met, by {percent(slo['attainment'])} of {plural(slo['judged'], 'request')}"
    elif slo["percentiles"] or any(each["bounds"] or each["percentiles"] for each in flows):
        outcome = f"the SLO was met, with {plural(requests['sent'], 'request')}"
    elif requests["ok"] == requests["sent"] > 1 and not requests["dropped"]:
        outcome = f"all {requests['ok']:,} requests succeeded"
    else:
        outcome = (
            f"{requests['ok']:,} of {plural(requests['sent'] + requests['dropped'], 'request')} succeeded"
        )
    outcome += _pooled(summary)
    shown = [name for name in ("ttft_ms", "tpot_ms", "e2e_ms") if metrics[name]][:2]
    facts = [f"median {LABELS[name]} {number(metrics[name]['p50'])} ms" for name in shown]
    timed = [(name, flow["metrics"]["flow_ms"]) for name, flow in summary["flows"].items() if flow["ok"]]
    facts[:0] = [f"median {one_line(name, 40)} flow {number(stats['p50'])} ms" for name, stats in timed[:2]]
    units = {
        "audio_s_per_s": "s of audio a second",
        "output_tokens_per_s": "output tokens/s",
        "items_per_s": "items/s",
    }
    facts += [
        f"{number(throughput[key])} {unit}" for key, unit in units.items() if throughput.get(key) is not None
    ][:1]
    return f"{outcome}: {', '.join(facts)}" if facts else outcome


def _about_the_load(summary: Json) -> Iterator[str]:
    requests, stages = summary["requests"], summary["stages"]
    unfinished = requests["cut_off"] - summary["abandoned"] - requests["hung"]
    if summary["slo"]["met"] and requests["ok"] and unfinished > _MANY_UNFINISHED * requests["sent"]:
        yield f"but {unfinished:,} of the {requests['sent']:,} requests were cut off before they ended"
    bare = [
        name
        for name, each in summary["scenarios"].items()
        if each["requests"]["sent"] and not each["requests"]["ok"]
    ]
    if bare and summary["slo"]["met"] and requests["ok"]:
        yield f"no request of the scenario {one_line(bare[0], 40)} succeeded"
    for group in (summary, *stages):
        if overloaded(group, queue := group["queue"] or {}):
            yield (
                f"the queue kept growing at {group['load']}: the server completed only about "
                f"{number(queue['served_per_s'])} a second, so it cannot keep this load up"
            )
            break
