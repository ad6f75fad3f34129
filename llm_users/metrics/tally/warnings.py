"""What a reader of the figures should know about them, each thing once, unless a failed check says it."""

from collections import Counter
from collections.abc import Iterator

from llm_users.config import Config
from llm_users.datatypes.record import DOUBTS, NO_TPOT
from llm_users.datatypes.run_info import RunInfo
from llm_users.metrics.checks import Kind, State
from llm_users.metrics.judge.tester import advice, lateness_at, lateness_message
from llm_users.metrics.judge.verdict import MANY_UNFINISHED
from llm_users.metrics.summary import Summary
from llm_users.metrics.tally.details import Details, commonest
from llm_users.metrics.tally.load_label import replies_were_short
from llm_users.metrics.tally.totals import Totals
from llm_users.text.wording import first_few, number, percent, plural

_NOTABLE_LOSS = 0.02
_FEW_REQUESTS = 100
_MORE_THAN_IDEAL = 0.5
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


def warnings(
    summary: Summary, totals: Totals[float], details: Details, config: Config, run: RunInfo
) -> Iterator[str]:
    yield from _about_lost_records(summary)
    yield from about_lateness(summary)
    yield from _about_the_load(summary)
    if summary.requests.ok:
        yield from _about_the_parts(summary)
    rows = [each.name for each in config.workload.scenarios if config.workload.trace and not each.is_tenant]
    if unused := [name for name in rows if name not in summary.scenarios]:
        yield f"No row of the trace that was played names the scenario {first_few(unused, _MOST_NAMED)}."
    yield from _about_the_streams(summary, totals, details)
    yield from _about_the_replies(summary, totals, details)
    yield from _about_the_tokens(summary, totals, config, run)


def _about_lost_records(summary: Summary) -> Iterator[str]:
    missing = summary.missing
    if missing.workers or missing.requests:
        lost = f"Lost {plural(len(missing.workers), 'worker')} ({', '.join(missing.workers)}). "
        yield (
            f"{lost if missing.workers else ''}The records of {plural(missing.requests, 'request')} "
            "are missing, and of any sent after the last report, so counts and throughput may be too low."
        )
    elif summary.status == "incomplete" and summary.allow_untrusted:
        yield "The results are incomplete: requests that were still open or not yet written are missing."


def about_lateness(summary: Summary) -> Iterator[str]:
    generator = summary.generator
    if generator.message:
        if generator.verdict_holds:
            yield from (generator.message, "The verdict is the same with and without that lateness.")
        elif not summary.outcome.untrusted:
            yield from (generator.message, "So these figures are not to be trusted (--allow-untrusted).")
        return
    spoiled = {check.stage for check in summary.outcome.tester_faults}
    if said := lateness_at([stage for stage in summary.stages if stage.index in spoiled]):
        yield said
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


def _about_the_load(summary: Summary) -> Iterator[str]:
    requests, silence, outcome = summary.requests, summary.silence, summary.outcome
    applied, may_fail = summary.generator.applied_share, not outcome.missed(Kind.ERROR_RATE)
    if (
        applied is not None
        and applied <= 1 - _NOTABLE_LOSS
        and outcome.passed
        and summary.generator.delivered
    ):
        yield f"Only {percent(applied)} of the planned load was applied, so the throughput is lower for it."
    if stopped := summary.users_stopped:
        yield f"{plural(stopped, 'user')} stopped early, by StopUser or an error."
    if requests.dropped:
        yield f"load.max_in_flight stopped {plural(requests.dropped, 'request')} from being sent."
    if requests.hung and may_fail:
        yield f'{plural(requests.hung, "request")} hung, and have "hung": true in requests.jsonl.'
    cut = summary.unfinished - requests.hung
    in_verdict = outcome.passed and requests.ok and cut > MANY_UNFINISHED * requests.sent
    if cut > 0 and not (in_verdict or outcome.missed(Kind.FINISHED, "scenario")):
        longer = "; a longer load.drain lets them finish" if summary.status == "complete" else ""
        yield (
            f"Cut off {plural(cut, 'request')} still open at the end. The latencies leave them out, "
            f"and they may have been the slowest{longer}."
        )
    if silence.longest_at_s is not None and not outcome.missed(Kind.SILENCE):
        cold = " If it was still loading, set load.warmup." if silence.longest_at_s < 1 else ""
        yield (
            f"The whole server sent nothing for {number(silence.total_s)} s while requests were open; the "
            f"longest silence began after {silence.longest_at_s:.0f} s.{cold}"
        )
    if 0 < requests.ok < _FEW_REQUESTS and not any(check.needed for check in outcome.unmet):
        yield f"Only {plural(requests.ok, 'request')} succeeded: too few samples for the high percentiles."


def _about_the_parts(summary: Summary) -> Iterator[str]:
    """A part with no figures is easily overlooked beside the others."""
    named = {check.name for check in summary.outcome.unmet if check.scope == "scenario"}
    for kind, groups in (("scenario", summary.scenarios), ("URL", summary.urls)):
        counts = {name: group.requests for name, group in groups.items() if name not in named}
        if bare := [name for name, each in counts.items() if each.sent and not each.ok]:
            yield f"No request succeeded for the {kind} {first_few(bare, _MOST_NAMED)}."
    if unsettled := [s.load for s in summary.stages if s.settling and not s.settling.settled]:
        yield (
            f"The stages at {first_few(unsettled, _MOST_NAMED)} were too short to settle: the ramp and one "
            "slow request take over half of each. Lengthen load.duration, or shorten load.ramp."
        )


def _about_the_streams(summary: Summary, totals: Totals[float], details: Details) -> Iterator[str]:
    if totals.held_for_ack > _NOTABLE * totals.ok:
        yield (
            f"In {percent(totals.held_for_ack / totals.ok)} of replies the first events came at once, 40 ms "
            "late, on a reused connection. The server probably waits for our delayed ACK, as it does not set "
            "TCP_NODELAY. That raises TTFT and lowers TPOT for any client that keeps its connections."
        )
    if buffered := totals.buffered > _NOTABLE * totals.ok:
        yield (
            f"The stream looks buffered in {percent(totals.buffered / totals.ok)} of replies: their "
            "tokens came all at once, so TTFT reads too high and TPOT and ITL too low. Turn off buffering in "
            "any proxy on the way (nginx: proxy_buffering off)."
        )
    told = any(
        check.state is State.UNDECIDED
        and check.kind in (Kind.ATTAINMENT, Kind.PERCENTILE)
        and not check.needed
        for check in summary.outcome.unmet
    )
    if (told and totals.unmeasured["tpot_ms"]) or (buffered and set(details.no_tpot) == {"at_once"}):
        return
    if reasons := list(commonest(details.no_tpot).items())[:_MOST_NAMED]:
        why = "; ".join(
            NO_TPOT.get(name, name) + (f" ({count:,})" if reasons[1:] else "") for name, count in reasons
        )
        count = f"{details.no_tpot.total():,} of {plural(totals.ok, 'request')}"
        yield f"TPOT could not be measured for {count}, because {why}."


def _about_the_replies(summary: Summary, totals: Totals[float], details: Details) -> Iterator[str]:
    ok, outcome = summary.requests.ok, summary.outcome
    hollow = outcome.missed(Kind.CONTENT)
    if totals.no_text > _NOTABLE * ok and not hollow:
        yield (
            f"{percent(totals.no_text / ok)} of replies held no text. Check the model and its template, "
            "or whether all went to hidden reasoning."
        )
    for doubt, count in commonest(details.doubts).items():
        # Now and then a model does repeat itself, or refuse.
        if count > _NOTABLE * ok * (doubt in ("one_word", "refused")) and not (hollow and doubt == "refused"):
            yield f"{count:,} of {ok:,} replies {DOUBTS[doubt]}."
    if totals.broken_calls and not outcome.missed(Kind.TOOL_CALLS):
        yield (
            f"{totals.broken_calls:,.0f} of {plural(totals.calls, 'tool call')} had torn arguments, no name, "
            "or the name of a tool that was not offered."
        )
    cached, ideal = summary.tokens.cached_share, summary.tokens.ideal_cached_share
    if (
        cached
        and ideal is not None
        and summary.tokens.cached_from == "usage"
        and cached > ideal + _MORE_THAN_IDEAL
    ):
        yield (
            f"The server says that {percent(cached)} of the input was cached, but only {percent(ideal)} "
            "repeated an earlier prompt of this run. Its count is wrong, or it has seen these prompts before."
        )


def _about_the_tokens(summary: Summary, totals: Totals[float], config: Config, run: RunInfo) -> Iterator[str]:
    if (cut := totals.prompts_cut) and not summary.outcome.missed(Kind.PROMPTS):
        yield (
            f"The server counted only {totals.cut_tokens_read / cut:,.0f} tokens of the "
            f"{totals.cut_tokens_sent / cut:,.0f} sent, on average over {plural(cut, 'prompt')}. Unless it "
            "leaves out cached tokens, raise its context length (Ollama: num_ctx), or check `tokenizer`."
        )
    if replies_were_short(totals) and not summary.outcome.missed(Kind.CONTENT):
        target = config.target
        params = [target.params, *(each.params for each in config.workload.scenarios)]
        is_on = target.ignore_eos or any(each.get("ignore_eos") for each in params)
        if target.description.ignore_eos and run.server_forces_length and not is_on:
            fix = "target.ignore_eos: true forces the length where the server allows it."
        else:
            fix = "This server does not force a length: use prompts that draw long ones."
        yield f"Replies were much shorter than asked for, so the load was lighter than configured. {fix}"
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
