from itertools import pairwise

import pytest
from msgspec.structs import replace

from llm_users.metrics.server import ServerSample
from llm_users.reports.html import live
from llm_users.reports.live import ServerLoad, TokenRate, server_load
from tests.support.pages import reading_of
from tests.support.records import as_json, failure, record, run_of
from tests.support.reports import SLO


def chart(history, run, title):
    return next(
        chart for chart in as_json(live.charts(history, run.config, run.info)) if title in chart["title"]
    )


def test_a_long_history_stays_small_even_and_current():
    run, history = run_of([record(1)]), live.History()
    reading = reading_of(run)
    for second in range(1, 5000):
        history.add(second, replace(reading, in_flight=second))
        assert history.times[-1] == second
        assert len(history.times) <= 360
    flying = chart(history, run, "in flight")
    assert flying["series"][0]["values"] == flying["x"]
    assert flying["x"][0] == 1
    assert {after - before for before, after in pairwise(flying["x"][:-1])} == {16}


def test_tokens_count_as_they_arrive_and_a_silence_shows():
    tokens = TokenRate()
    rates = [tokens.add(second, 398 * min(second, 30)) for second in range(1, 42)]
    assert set(rates[:30]) == {398}
    assert (rates[34], rates[-1]) == (199, 0)


def test_replicas_are_added_up_and_an_old_sample_is_a_gap():
    samples = [{"time": 1, "url": "c", "queue": 50}, {"time": 7, "url": "a", "queue": 9, "cache": 0.9}]
    samples += [
        {"time": 8, "url": "a", "queue": 1, "cache": 0.25},
        {"time": 9, "url": "b", "queue": 2, "cache": 0.75},
    ]
    samples = [ServerSample(**sample) for sample in samples]
    assert server_load(samples, 10) == ServerLoad(queue=3, batch=None, cache=0.5)
    assert server_load(samples, 20).queue is None


def test_an_api_without_output_shows_its_input():
    run = run_of([record(1, ttft_ms=None, tpot_ms=None)], {"target.api": "openai-embeddings"})
    tally, history = run.tally(), live.History()
    history.add(1, reading_of(run))
    labels = [tile.label for tile in live.tiles(reading_of(run), run.config, tally.counts)]
    assert labels[:2] == ["e2e, median", "Input"]
    assert chart(history, run, "throughput")["title"] == "Input throughput"


def test_thinning_loses_no_burst_of_failures():
    run, history = run_of([record(1)]), live.History()
    reading = reading_of(run)
    for second in range(1, 5000):
        history.add(
            second,
            replace(
                reading, recent=replace(reading.recent, errors={"timeout": 80} if 100 <= second < 110 else {})
            ),
        )
    failures = chart(history, run, "Failures")
    spans = [after - before for before, after in pairwise([0, *failures["x"]])]
    rates = failures["series"][0]["values"]
    assert sum(rate * span for rate, span in zip(rates, spans, strict=True)) == pytest.approx(80, abs=0.5)


def test_a_time_without_replies_is_a_gap_not_a_zero():
    run, history = run_of([record(1)], SLO), live.History()
    for second, reading in enumerate([reading_of(run_of([])), reading_of(run), reading_of(run_of([]))], 1):
        history.add(second, reading)
    ttft = chart(history, run, "TTFT")
    assert ttft["series"][0]["values"] == [None, pytest.approx(100, rel=0.01), None]
    assert ttft["bounds"][0]["value"] == 250
    assert chart(history, run, "SLO")["series"][0]["values"] == [None, 100, None]


@pytest.mark.parametrize(
    ("cpu", "touched", "state"), [(0.2, False, "healthy"), (0.95, False, "busy"), (0.2, True, "too slow")]
)
def test_tiles_tell_the_testers_health(cpu, touched, state):
    records = [
        record(at / 10, touched=touched, late_ms=80 * touched, late_first_ms=80 * touched) for at in range(49)
    ]
    run = run_of([*records, failure(2)])
    tally = run.tally()
    tiles = live.tiles(reading_of(run, cpu=cpu), run.config, tally.counts)
    values = {tile.label: tile.value for tile in tiles}
    assert (values["Tester"], values["Failed"]) == (state, "2%")
