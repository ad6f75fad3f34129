"""No answer from noise: the bend, the best load and the winner, against a model of a server."""

import os
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from llm_users.datatypes.run_info import Phase, WorkerInfo
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.ranking import cheapest
from llm_users.metrics.answers.search.result import Capacity, Step
from llm_users.metrics.answers.setups import side_by_side
from llm_users.metrics.answers.sweep import Served, bend_of, best_stage, served_by
from llm_users.reports.exports.csv import setups_csv
from llm_users.reports.exports.markdown import setups_markdown
from llm_users.reports.folder.load import load_result
from llm_users.reports.html.pages import render_setups
from tests.support import served
from tests.support.docs import SAMPLE_RESULTS
from tests.support.pages import Page
from tests.support.records import START, failure, record, run_of, sweep_run, synthetic_run

PAIRS = int(os.environ.get("PAIRS", "10"))
"""docs/results.md quotes the counts for 1,000."""
SEARCH = SAMPLE_RESULTS.with_name("search-format-1")


def played(seed, seconds=60, faster=1.0, settings=None, **server):
    """Replies of 10 to 120 tokens, at a server whose speed wanders by 5%. `seconds` is for each load."""
    times = {"base": 40 / faster, "per_token": 0.05 / faster, "step": 20 / faster}
    key, loads = ("users", server["users"]) if "users" in server else ("rate", server["rates"])
    end = seconds * len(loads)
    server = {"outputs": (10, 121), **times, **server}
    records = served.Served(np.random.default_rng(seed), duration=end * 1000, **server).run()
    for each in records:
        each.stage = each.stage if loads[1:] else None
        each.measured_tokens = each.tokens_between(START, START + end)
    stages = [
        Phase(start=START + at * seconds, end=START + (at + 1) * seconds, stage=at, **{key: load})
        for at, load in enumerate(loads if loads[1:] else ())
    ]
    load = {key: list(loads) if stages else loads[0], "duration": seconds}
    settings = {"load": load, "cost_per_hour": 4, **(settings or {})}
    return run_of(records, settings, duration=end, stages=stages)


def results_of(*runs):
    return [
        [run if isinstance(run, Result) else Result(name, run.summary(), run.config)]
        for name, run in zip("abcdefgh", runs, strict=False)
    ]


def sides_of(*runs):
    return side_by_side(results_of(*runs), "abcdefgh"[: len(runs)])


def names_any(sides):
    """Whether any set-up is put first: as the winner, as the cheapest, or as ahead somewhere."""
    return (
        len(sides.leaders) == 1 or len(cheapest(sides.setups, sides.speed)) == 1 or "ahead" in sides.verdict
    )


@pytest.mark.parametrize(
    "load", [{"rates": (5,), "seconds": 60}, {"users": (8,), "seconds": 51}], ids=["rate", "users"]
)
def test_equal_set_ups_have_no_winner_and_one_that_is_15_percent_faster_wins(load):
    counts = Counter()
    for pair in range(PAIRS):
        shorter = {"seconds": load["seconds"] / 1.15} if "users" in load else {}  # Still 300 requests.
        runs = played(3 * pair, **load), played(3 * pair + 1, **load)
        [one], [equal], [faster] = results_of(*runs, played(3 * pair + 2, faster=1.15, **load | shorter))
        counts["requests"] += one.summary.requests.ok / PAIRS
        counts["false winners"] += names_any(sides_of(one, equal))
        counts["won"] += sides_of(one, faster).leaders == [1]
    print(f"in {PAIRS} pairs each: {dict(counts)}")
    assert counts["false winners"] <= 0.05 * PAIRS and counts["won"] >= 0.9 * PAIRS


def test_among_eight_equal_set_ups_none_is_left_out():
    groups = max(PAIRS // 8, 1)
    found = [sides_of(*(played(8 * n + at, rates=(5,)) for at in range(8))) for n in range(groups)]
    winners, left_out = sum(map(names_any, found)), sum(len(sides.leaders) < 8 for sides in found)
    print(f"in {groups} groups: {winners} had a winner, and {left_out} left a set-up out")
    assert max(winners, left_out) <= 0.05 * groups
    assert found[0].verdict.startswith("a, b, c, d, e, f, g and h cannot be told apart")


def test_the_luck_of_passing_at_the_edge_of_the_slo_makes_no_winner():
    def run(seed):
        return played(seed, rates=(5,), slots=10, settings={"slo.ttft_ms": {"p90": 250}})

    found = [sides_of(run(2 * pair), run(2 * pair + 1)) for pair in range(PAIRS)]
    split = [sides for sides in found if sides.points[0].met != sides.points[1].met]
    winners = sum(map(names_any, found))
    print(f"in {PAIRS} pairs: only one passed in {len(split)}, and {winners} had a winner")
    assert split and winners <= 0.05 * PAIRS


def test_the_bend_of_a_sweep_of_rates_is_near_the_capacity():
    def bend(seed, **server):
        return played(seed, 20, rates=(1, 2, 4, 8), **server).summary().sweep.bend

    seeds = range(max(PAIRS // 5, 4))
    full = Counter(bend(seed, slots=8, outputs=(150, 151)) for seed in seeds)  # It serves 2.6 a second.
    unlimited = Counter(bend(seed, outputs=(10, 291)) for seed in seeds)
    print(f"the bend's stage with 8 slots: {dict(full)}; with no limit: {dict(unlimited)}")
    assert full[1] + full[2] >= 0.95 * len(seeds) and unlimited[None] >= 0.95 * len(seeds)


def test_a_bend_is_judged_by_the_load_that_arrived_and_only_beyond_noise():
    by_chance = [Served(1.2, 1.2, 0.1), Served(1.47, 1.4, 0.08)]
    assert bend_of(by_chance) is None
    assert bend_of([Served(8, 2.6, 0.03), *by_chance, Served(4, 2.6, 0.05)]) == 3
    assert [bend_of([Served(4, 100, error), Served(8, 130, error)]) for error in (0.01, 0.1)] == [0, None]
    assert bend_of([]) is bend_of([Served(0, 0, 0), Served(1, 0, 0), Served(2, 0, 0)]) is None


def test_a_running_stage_has_a_point_too():
    tally = played(0, 10, users=(4, 8)).tally()
    running, ended = served_by(tally.stage(1)), served_by(tally.summary().stages[1])
    assert running[:2] == ended[:2] and 0.01 < running.error < 0.05


@pytest.mark.parametrize("load", [{"rates": (2, 4, 8, 16)}, {"users": (2, 8, 16, 32)}])
def test_twice_the_slots_win_a_sweep_at_the_same_speed_for_each_user(load):
    sides = sides_of(played(0, 10, slots=8, **load), played(1, 10, slots=16, **load))
    assert sides.leaders == [1] and sides.verdict.startswith("b serves the most without failures")


def test_without_an_slo_the_best_load_is_the_bend():
    for settings, best in (({}, 2), ({"slo.ttft_ms": 9000}, 3)):
        [[result]] = results_of(sweep_run(settings, duration=4))
        assert best_stage(result.summary) == sides_of(result).setups[0].best == best


@pytest.mark.parametrize("load", [{"rates": (5,)}, {"users": (4,)}, {"users": (1, 4, 16)}])
def test_a_run_that_was_interrupted_does_not_lose_by_that(load):
    cut = played(1, 20, **load)
    end = 28 if cut.info.stages else 9
    cut.records = [each for each in cut.records if each.elapsed + each.e2e_ms / 1000 < end]
    cut.info = replace(cut.info, status="interrupted", measured_to=START + end, stages=cut.info.stages[:2])
    sides = sides_of(played(0, 20, **load), cut)
    assert "a and b cannot be told apart" in sides.verdict and not names_any(sides)


def test_a_lead_begins_where_the_curve_before_it_ends():
    def ending_at(pace, users):
        return sweep_run(users=users, slots=users[-1], tpot_ms=1000 / pace / (1 + users[0] / 32), duration=4)

    verdict = sides_of(ending_at(50, (16, 24)), ending_at(100, (4, 6)), ending_at(200, (1, 2))).verdict
    assert verdict.endswith(
        "a is ahead up to 50 tokens/s for each user, b from 50 to 100 and c from 100 to 200."
    )


def routed(seed, ttft_ms, hits, tpot_ms=20, tokens=30, settings=None, stalls=0.0):
    rng = np.random.default_rng(seed)
    records = [
        record(
            at,
            ttft_ms * rng.lognormal(0, 0.2) + 5000 * (rng.random() < stalls),
            tpot_ms * rng.lognormal(0, 0.03),
            tokens,
            input_tokens=1000,
            cached_tokens=int(1000 * hits),
        )
        for at in np.sort(rng.uniform(0, 60, 300)).tolist()
    ]
    return run_of(records, {"load.rate": 5, "cost_per_hour": 4, **(settings or {})}, duration=60)


def test_what_differs_is_said_and_shown_with_the_bounded_percentile_and_the_unit_of_cost():
    slo = {"slo.ttft_ms": {"p95": 900}, "slo.e2e_ms": {"p75": 5000}}
    results = results_of(routed(0, 396, 0.5, settings=slo), routed(1, 284, 0.7, settings=slo))
    sides = side_by_side(results)
    assert sides.verdict.startswith("b is the fastest within the SLO")
    assert "b is better in TTFT p50 (28" in sides.verdict and "cache hits (70% against 50%)" in sides.verdict
    markdown, page = setups_markdown(sides, results), Page(render_setups(sides, results))
    for words in ("TTFT p50", "TTFT p95", "e2e p75", "cache hits"):
        assert markdown.count(f"| {words}") == 2
    assert "TTFT p99" not in markdown and "70%" in page.row("b")
    assert (
        "in the unit of `cost_per_hour`" in sides.verdict
        and "Prices and costs are in the unit of" in page.text
    )
    assert {'"ttft_ms_p95"', '"e2e_ms_p75"', '"cached_share"'} < set(
        setups_csv(sides).split("\n")[0].split(",")
    )


def test_a_broken_server_does_not_win_by_its_quick_medians():
    slo = {"slo.max_error_rate": 0.2}
    healthy, refusing = routed(0, 400, 0, settings=slo), routed(1, 200, 0, settings=slo)
    [[healthy]] = results_of(healthy)
    assert sides_of(healthy, refusing).leaders == [1]
    refusing.records += [failure(at * 2) for at in range(30)]
    starved = routed(1, 200, 0)
    starved.info.workers = {"gone": WorkerInfo(lost=True, missing=100)}
    starved.info.status = "incomplete"
    short, stalling = routed(1, 200, 0, tokens=10), routed(1, 200, 0, stalls=0.15)
    for broken in (refusing, short, stalling, starved):
        assert 0 in sides_of(healthy, broken).leaders
    assert 0 in sides_of(starved, healthy).leaders  # What the tester lost is not held against the server.


def test_a_trade_has_no_winner_and_a_clear_miss_loses():
    verdict = sides_of(routed(0, 400, 0), routed(1, 200, 0, tpot_ms=30)).verdict
    assert verdict.startswith("There is no winner among a and b") and verdict.count("is better in") == 2
    slo = {"slo.tpot_ms": 20.5, "slo.attainment": 0.7}
    sides = sides_of(routed(0, 400, 0, settings=slo), routed(1, 400, 0, tpot_ms=20.8, settings=slo))
    assert sides.verdict.startswith("Only a has a load within the SLO")


def test_at_one_rate_only_the_price_makes_a_set_up_cheaper():
    runs = (synthetic_run({"cost_per_hour": price}, seed=price, rate=5, duration=30) for price in (4, 6))
    assert "a is the cheapest" in sides_of(*runs).verdict


def searched(rates, best, interval):
    """The first stage is a probe, and no step."""
    run, stored = synthetic_run(rates=(1, *rates), duration=5), load_result(SEARCH).search
    summary = run.summary()
    steps = [
        Step(**asdict(stage), value=stage.rate, passed=True, ended_early=False, reason=None)
        for stage in summary.stages[1:]
    ]
    capacity = Capacity("rate", rates[best], rates[best], None, interval)
    search = replace(stored, steps=steps, best=best, capacity=capacity, limit="server")
    return Result("search", summary, run.config, search)


def test_searches_are_ranked_by_their_own_capacities():
    low = searched((8, 16, 10, 10), 2, (9.5, 12))
    sides = sides_of(low, searched((8, 12), 1, (11, 14)))
    assert [point.rate for point in sides.setups[0].points] == [8, 10, 16]
    assert sides.setups[0].best_point.windows[0].index == 3
    assert sides.verdict.startswith("a and b cannot be told apart") and not names_any(sides)
    higher = sides_of(low, searched((8, 14), 1, (13, 15)))
    assert "at 14 requests/s, against 10 requests/s for a" in higher.verdict and higher.leaders == [1]
    assert "| 10/s | 9.50 to 12 |" in setups_markdown(higher, [[low], [low]])


def test_a_search_of_an_older_release_keeps_its_capacity():
    result = load_result(SEARCH)
    sides = sides_of(result, result)
    assert sides.setups[0].best_point.size == result.search.capacity.value and sides.leaders == [0, 1]
