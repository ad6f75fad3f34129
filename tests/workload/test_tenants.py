"""Tenants and lists of models: the config, and the jobs that are drawn."""

from collections import Counter
from itertools import islice

import pytest

from llm_users.config import Config, dump_config, load_config
from llm_users.config.secrets import as_scenario, credentials
from llm_users.errors import InputError
from llm_users.workload import Source, Tokenizer, Writer
from tests.support.records import config_with
from tests.support.workloads import configure, converse, jsonl, play

LENGTHS = {"input_tokens": {"min": 10, "max": 90}, "think_time": {"min": 0, "max": 1}}


def test_models_are_drawn_by_zipfs_law_and_a_conversation_keeps_its_own():
    scenario = {"name": "lora", "model": {"values": list("abcd"), "zipf": 1.1}}
    jobs = list(islice(Source(configure(turns=2, scenarios=[scenario]), Tokenizer()), 5000))
    counts, weights = Counter(job.turns[0].model for job in jobs), [place**-1.1 for place in (1, 2, 3, 4)]
    assert [counts[name] / 5000 for name in "abcd"] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.02
    )
    assert all(job.turns[0].model == job.turns[1].model for job in jobs)
    assert {each.model for each in play(configure(input_tokens=9, scenarios=[scenario]), 50)} == set("abcd")


def test_a_tenant_leaves_the_main_loads_draws_alone_and_shares_no_text_with_it():
    alone = Source(configure(load={"users": 1}, **LENGTHS), Tokenizer())
    config = configure(load={"users": 1}, scenarios=[{"name": "batch", "rate": 1}], **LENGTHS)
    source, writer = Source(config, Tokenizer()), Writer(config, Tokenizer())
    pairs = list(islice(zip(source, source.tenants["batch"], strict=False), 20))

    assert [main.turns for main, _ in pairs] == [job.turns for job in islice(alone, 20)]
    assert {(job.scenario, job.of_tenant) for pair in pairs for job in pair} == {
        ("default", False),
        ("batch", True),
    }
    assert len({converse(writer, job)[0].prompt[:25] for pair in pairs for job in pair}) == 40


def test_a_scenario_applies_to_the_rows_of_a_trace_that_name_it(tmp_path):
    rows = [{"timestamp_s": at, "input_tokens": 9, "output_tokens": 2, "scenario": f"t{at}"} for at in (0, 1)]
    config = configure(trace=jsonl(tmp_path, rows), scenarios=[{"name": "t1", "params": {"priority": 1}}])
    assert [(each.scenario, each.params) for each in play(config, 5)] == [("t0", {}), ("t1", {"priority": 1})]


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        ({"scenarios": [{"name": "a", "rate": 1, "users": 1}]}, "scenarios[0].rate cannot go with `users`"),
        ({"scenarios": [{"name": "a", "rate": 1, "weight": 2}]}, "weight cannot go with a load of its own"),
        ({"scenarios": [{"name": "default", "rate": 1}]}, "give a tenant another"),
        ({"scenarios": [{"name": f"t{n}", "rate": 1} for n in range(33)]}, "at most 32"),
        ({"scenarios": [{"name": "a", "headers": {"X-Api-Key": "abc"}}]}, "looks like a credential"),
        ({"scenarios": [{"name": "a", "model": ["x", "y"]}]}, "with keys such as values"),
        ({"scenarios": [{"name": "a", "slo": {"recovery": 5}}]}, "move it to `slo`"),
        ({"scenarios": [{"name": "a", "turns": 2}], "trace": "t.csv"}, "turns cannot go with a trace"),
        ({"retries": {"attempts": 21}}, "attempts must be at most 20"),
    ],
)
def test_refusals(workload, words):
    with pytest.raises(InputError) as caught:
        config_with({"workload": workload})
    assert words in str(caught.value)


def test_a_scenarios_key_is_needed_hidden_and_sent_as_the_api_wants_it(monkeypatch, tmp_path):
    scenarios = [{"name": name, "rate": 1, "api_key_env": f"KEY_{name}"} for name in "AB"]
    config = config_with({"target.api": "anthropic-messages", "workload.scenarios": scenarios})
    monkeypatch.setenv("KEY_A", "first-secret")
    with pytest.raises(InputError, match=r"scenarios\[1\].api_key_env names .* not set"):
        credentials(config.target)
    monkeypatch.setenv("KEY_B", "second-secret")

    assert credentials(config.target).headers == {"Authorization": "Bearer first-secret"}
    assert "secret" not in credentials(config.target).scrub("first-secret and second-secret")
    own = as_scenario(config.target, config.workload.scenarios[1])
    assert own.description.headers(own)["x-api-key"] == "second-secret"
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert (
        load_config(tmp_path / "config.yaml") == config == Config.model_validate(config.dump_with_secrets())
    )


def test_rows_with_a_tenants_name_are_kept_apart_from_it(tmp_path):
    rows = [{"timestamp_s": 0, "input_tokens": 9, "output_tokens": 2, "scenario": "batch"}]
    config = configure(trace=jsonl(tmp_path, rows), scenarios=[{"name": "batch", "rate": 1}])
    assert [each.scenario for each in play(config, 5)] == ["batch (trace)"]
