import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict

from llm_users.metrics.stats.histogram import Histograms, Samples, stats_of
from llm_users.metrics.stats.quantiles import PERCENTILES, quantile, quantiles
from llm_users.metrics.stats.significance import binomial_tail, fisher, student_t
from llm_users.text.wording import number, percent

samples = st.lists(st.tuples(st.integers(0, 1), st.floats(0.01, 1e7)), max_size=60)


def filled(pairs):
    histograms = Histograms(["a", "b"])
    histograms.add(Samples(np.array([s for s, _ in pairs], np.intp), np.array([v for _, v in pairs], float)))
    return histograms


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(samples, min_size=1, max_size=4))
def test_merged_parts_equal_the_whole_and_are_within_one_percent(parts):
    merged = Histograms(["a", "b"])
    for part in reversed(parts):
        merged.merge(filled(part))
    everything = [pair for part in parts for pair in part]
    for series, name in enumerate("ab"):
        values = [value for each, value in everything if each == series]
        stats = merged.stats(name)
        if not values:
            assert stats is None
            continue
        assert asdict(stats) == pytest.approx(asdict(filled(everything).stats(name)), abs=2e-6)
        exact = [len(values), np.mean(values), min(values), max(values)]
        assert [stats.of(key) for key in ("count", "mean", "min", "max")] == pytest.approx(exact, abs=2e-6)
        for key, share in PERCENTILES.items():
            assert stats.of(key) == pytest.approx(np.quantile(values, share), rel=0.01)


@pytest.mark.parametrize("method", ["linear", "inverted_cdf"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9, 0.99, 1])
def test_quantiles_of_counted_values_are_numpys_of_the_values_written_out(method, share):
    rng = np.random.default_rng(2)
    ordered, rows = np.sort(rng.lognormal(3, 1, 30)), rng.integers(0, 4, (20, 30))
    expected = [np.quantile(np.repeat(ordered, counts), share, method=method) for counts in rows]
    assert quantiles(ordered, share, rows, method) == pytest.approx(expected)
    assert quantiles(ordered, share, rows[0], method) == pytest.approx(expected[0])
    assert quantile(rng.permutation(ordered), share) == pytest.approx(np.quantile(ordered, share))


def test_a_large_skewed_sample():
    values = np.random.default_rng(1).lognormal(5, 1.5, 200_000)
    stats = stats_of(values)
    for key, share in PERCENTILES.items():
        assert stats.of(key) == pytest.approx(np.quantile(values, share), rel=0.01)


@pytest.mark.parametrize(
    ("values", "median"),
    [
        ([7.5], 7.5),
        ([100, 300], 200),
        ([1, 2, 9], 2),
        ([550] * 99, 550),
        ([128, 513, 513, 2048], 513),
        ([0] * 3, 0),
    ],
)
def test_tiny_and_fixed_samples_show_as_themselves(values, median):
    stats = stats_of(np.array(values, float))
    assert stats.p50 == median
    assert min(values) == stats.min <= stats.p90 <= stats.p99 <= stats.max == max(values)


@pytest.mark.parametrize(
    ("confidence", "freedom", "tabled"),
    [(0.95, 1, 12.706), (0.95, 9, 2.262), (0.999, 4, 8.610), (0.95, math.inf, 1.96)],
)
def test_student_t_agrees_with_the_tables(confidence, freedom, tabled):
    assert student_t(confidence, freedom) == pytest.approx(tabled, rel=0.002)


def test_exact_tests_agree_with_known_values():
    assert binomial_tail(8, 10, 0.5) == pytest.approx(56 / 1024)
    assert fisher(4, 4, 0, 4) == pytest.approx(1 / 70)  # Fisher's tea cups.
    assert fisher(3, 4, 1, 4) == pytest.approx(17 / 70)
    assert (binomial_tail(0, 0, 0.5), fisher(0, 5, 3, 5)) == (1, pytest.approx(1))


def test_rounding_hides_no_failure():
    assert [percent(s) for s in (0, 1e-5, 0.25, 0.99999, 1, None)] == [
        "0%",
        "0.001%",
        "25%",
        "99.999%",
        "100%",
        "-",
    ]
    assert [number(v) for v in (0, 0.0123, 20.04, 99.96, 12345.6, None)] == [
        "0",
        "0.0123",
        "20.0",
        "100",
        "12,346",
        "-",
    ]
