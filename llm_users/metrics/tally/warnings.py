"""What a reader of the figures should know about them, each thing once."""

from collections import Counter
from collections.abc import Iterator

from llm_users.config import Config
from llm_users.datatypes.record import NO_TPOT, known_finish
from llm_users.metrics.judge.tester import advice, idle_message, lateness_message, stall_message
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally.details import OTHER, Details, commonest
from llm_users.metrics.tally.totals import Totals
from llm_users.text.wording import first_few, number, percent, plural

_NOTABLE_IDLE = 0.02
_FEW_REQUESTS = 100
_SHORT_REPLIES = 0.8
_NOTABLE = 0.05
_IN_P99 = 0.01
_MOST_NAMED = 3


def why_no_gaps(reasons: Counter[str], totals: Totals[float]) -> str:
    """The commonest reason why TPOT or ITL could not be measured, as the end of a clause."""
    if totals.buffered + totals.held_for_ack > reasons.total():
        return ", because their tokens were held back and came at once"
    name = next(iter(commonest(reasons)), None)
    if not name and totals.late_gaps:
        return ", because the tester's pauses hid their gaps"
    return f", because {NO_TPOT.get(name, name)}" if name else ", because fewer than two events held tokens"


def warnings(summary: Summary, totals: Totals[float], details: Details, config: Config) -> Iterator[str]:
    yield from _about_the_tester(summary)
    yield from _about_the_load(summary)
    if summary.requests.ok:
        yield from _about_the_parts(summary, config)
    yield from _about_the_streams(summary, totals, details)
    yield from _about_the_tokens(totals, config)


def _about_the_tester(summary: Summary) -> Iterator[str]:
    generator, missing = summary.generator, summary.missing
    if missing.workers or missing.requests:
        lost = f"Lost {plural(len(missing.workers), 'worker')} ({', '.join(missing.workers)}). "
        yield (
            f"{lost if missing.workers else ''}The records of {plural(missing.requests, 'request')} "
            "are missing, and of any sent after the last report, so counts and throughput may be too low."
        )
    elif summary.status == "incomplete":
        yield "The results are incomplete: requests that were still open or not yet written are missing."
    if generator.message:
        if generator.verdict_holds:
            yield from (generator.message, "The verdict is the same with and without that lateness.")
        elif not summary.outcome.untrusted:
            yield from (generator.message, "So these figures are not to be trusted (--allow-untrusted).")
        return
    gaps = f"{plural(generator.late_gaps, 'gap')} that the tester's pauses explain"
    itl = summary.metrics["itl_ms"]
    many_gaps = generator.late_gaps > _IN_P99 * (itl.count if itl else 0)
    if generator.touched:
        effect = "too little to move the mean, p50 or p90, but it may show in p99 and max"
        if generator.met_on_time and summary.outcome.slo_misses:
            effect = "the SLO may have been missed only for that"
        left_out = f" ITL leaves out {gaps}." if many_gaps else ""
        late = lateness_message(generator, summary.requests.sent)
        notable = many_gaps or (generator.touched_share or 0) >= _IN_P99 or summary.outcome.slo_misses
        yield f"{late}: {effect}.{left_out} {advice(generator)}" if notable else f"{late}."
    elif many_gaps:
        yield f"ITL leaves out {gaps}. {advice(generator)}"
    if generator.idle_share and generator.idle_share >= _NOTABLE_IDLE:
        yield idle_message(generator.idle_share)
    if generator.stalled_s >= 1:
        yield stall_message(generator.stalled_s)


def _about_the_load(summary: Summary) -> Iterator[str]:
    requests, silence = summary.requests, summary.silence
    if stopped := summary.users_stopped:
        yield (
            f"{plural(stopped, 'user')} stopped early, by StopUser or an error, so the load was lower than "
            "asked for."
        )
    if requests.dropped:
        yield (
            f"load.max_in_flight stopped {plural(requests.dropped, 'request')} from being sent. "
            "They count as failures."
        )
    if requests.hung:
        yield (
            f"{plural(requests.hung, 'request')} hung: the server had long sent nothing for them when the "
            'run ended. They count as failures, and have "hung": true in requests.jsonl.'
        )
    if cut := summary.unfinished - requests.hung:
        longer = "; a longer load.drain lets them finish" if summary.status == "complete" else ""
        yield (
            f"Cut off {plural(cut, 'request')} still open at the end. The latencies leave them out, "
            f"and they may have been the slowest{longer}."
        )
    if silence.total_s and silence.longest_at_s is not None:
        cold = " If it was still loading, set load.warmup." if silence.longest_at_s < 1 else ""
        yield (
            f"The whole server sent nothing for {number(silence.total_s)} s while requests were open; the "
            f"longest silence began after {silence.longest_at_s:.0f} s.{cold}"
        )
    if 0 < requests.ok < _FEW_REQUESTS:
        yield f"Only {plural(requests.ok, 'request')} succeeded: too few samples for the high percentiles."


def _about_the_parts(summary: Summary, config: Config) -> Iterator[str]:
    """A part with no figures is easily overlooked beside the others."""
    for kind, groups in (("scenario", summary.scenarios), ("URL", summary.urls)):
        counts = {name: group.requests for name, group in groups.items()}
        if bare := [name for name, each in counts.items() if each.sent and not each.ok]:
            yield f"No request succeeded for the {kind} {first_few(bare, _MOST_NAMED)}."
    if unsent := [s.name for s in config.workload.scenarios if s.slo and s.name not in summary.scenarios]:
        names = first_few(unsent, _MOST_NAMED)
        yield f"No request was sent for the scenario {names}, so its SLO was not judged."
    if unsettled := [s.load for s in summary.stages if s.settling and not s.settling.settled]:
        yield (
            f"The stages at {first_few(unsettled, _MOST_NAMED)} were too short to settle: the ramp and one "
            "slow request take over half of each. Lengthen load.duration, or shorten load.ramp."
        )


def _about_the_streams(summary: Summary, totals: Totals[float], details: Details) -> Iterator[str]:
    if crossed := summary.errors.get("crosstalk"):
        yield f"The server gave {plural(crossed.count, 'request')} the text of another (crosstalk)."
    if totals.no_text > _NOTABLE * totals.ok:
        yield (
            f"{percent(totals.no_text / totals.ok)} of replies held no text, though the server counted "
            "tokens. Check the model and its template, or whether all went to hidden reasoning."
        )
    if totals.held_for_ack > _NOTABLE * totals.ok:
        yield (
            f"In {percent(totals.held_for_ack / totals.ok)} of replies the first events came at once, 40 ms "
            "late, on a reused connection. The server probably waits for our delayed ACK, as it does not set "
            "TCP_NODELAY. That raises TTFT and lowers TPOT for any client that keeps its connections."
        )
    if totals.buffered > _NOTABLE * totals.ok:
        yield (
            f"The stream looks buffered in {percent(totals.buffered / totals.ok)} of replies: their "
            "tokens came all at once, so TTFT reads too high and TPOT and ITL too low. Turn off buffering in "
            "any proxy on the way (nginx: proxy_buffering off)."
        )
    if reasons := list(commonest(details.no_tpot).items())[:_MOST_NAMED]:
        why = "; ".join(
            NO_TPOT.get(name, name) + (f" ({count:,})" if reasons[1:] else "") for name, count in reasons
        )
        count = f"{details.no_tpot.total():,} of {plural(totals.ok, 'request')}"
        yield f"TPOT could not be measured for {count}, because {why}."
    counts, accepted = summary.finish_reasons, details.finished_well - {OTHER}
    if unknown := [
        f"{name} ({counts[name]:,})" for name in counts if name in accepted and not known_finish(name)
    ]:
        yield (
            f"Replies with an unknown finish reason count as successes: {first_few(unknown, _MOST_NAMED)}. "
            "Check that they are whole."
        )


def _about_the_tokens(totals: Totals[float], config: Config) -> Iterator[str]:
    if cut := totals.prompts_cut:
        yield (
            f"The server did not do the work that was asked for: it cut {plural(cut, 'prompt')} short, "
            f"counting {totals.cut_tokens_read / cut:,.0f} tokens of the "
            f"{totals.cut_tokens_sent / cut:,.0f} sent, on average. Raise its context length "
            "(Ollama: num_ctx), or check `tokenizer`."
        )
    if totals.tokens_answered < _SHORT_REPLIES * totals.tokens_asked:
        if config.target.description.ignore_eos:
            fix = "target.ignore_eos: true forces the length where the server allows it."
        else:
            fix = "This server cannot force a length: use prompts that draw long ones."
        yield (
            f"Replies were much shorter than asked for ({totals.tokens_answered / totals.tokens_asked:.0%} "
            f"of the tokens), so the load was lighter than configured. {fix}"
        )
    if guessed := totals.counted_by["estimate"] + totals.counted_by["events"]:
        how = "words" if totals.counted_by["estimate"] >= totals.counted_by["events"] else "stream events"
        yield (
            f"Token counts are estimates for {plural(guessed, 'request')}: the server gave none, so "
            f"{how} were counted. Set `tokenizer` to the model's for exact counts, TPOT and throughput."
        )
    if totals.long_probes or totals.shortened:
        yield (
            "The server's batching mixed up lengths. Left out of the figures: "
            f"{plural(totals.long_probes, 'probe')} that got more than one token, and "
            f"{plural(totals.shortened, 'ordinary request')} that got only one."
        )
