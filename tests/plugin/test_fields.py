"""The start form's rules, without Locust: what is shown is what runs, and what is wrong is said beside it."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from llm_users.datatypes.api import api_names
from llm_users.errors import Fix, InputError
from llm_users.plugin.settings import Settings
from llm_users.plugin.ui.fields import FIELDS, in_form_words, note_in_form_words
from llm_users.plugin.ui.form import STORED, Form
from tests.support.records import record, run_of
from tests.support.runs import ROOT

URL, OTHER = "http://127.0.0.1:1", "http://127.0.0.1:2"
STAGES = {"stages": [{"users": 2, "duration": 5}, {"rate": 1, "to": 9, "duration": 5}]}


class Model:
    _apis, workload = (), None
    _has_tasks = staticmethod(bool)


@pytest.fixture
def fill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fill(config=None, given=None, user=Model, **typed):
        config = config or {}
        target = {"url": URL, "api": "openai-chat", **config.get("target", {})}
        Path("test.yaml").write_text(yaml.safe_dump(config | {"target": target}))
        form = Form(Settings("test.yaml", **given or {}))
        return form.fill(typed, [user])

    return fill


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_an_untouched_form_runs_the_config(path):
    filled = Form(Settings(str(path))).fill({}, [Model])
    assert filled.errors == {}
    expected = Settings(str(path), search=filled.settings.search).configs([Model])["Model"].model_dump()
    found = filled.config.model_dump()
    assert found["load"].pop("ramp") == pytest.approx(expected["load"].pop("ramp"))
    assert found == expected


def test_every_field_that_is_offered_reaches_the_config(fill):
    typed = {"host": f"{URL} {OTHER}", "llm_api": "openai-chat", "llm_model": "007", "llm_label": "a: #1"}
    typed |= {
        "user_count": "20",
        "spawn_rate": "4",
        "run_time": "2m",
        "llm_warmup": "3s",
        "llm_requests": "9",
    }
    typed |= {"llm_input_tokens": "{dist: uniform, min: 3, max: 9}", "llm_output_tokens": "7"}
    typed |= {"llm_turns": "3", "llm_system_tokens": "200", "llm_think_time": "2s", "llm_audio": "3s"}
    typed |= {"llm_images": "2", "llm_image_width": "64", "llm_image_height": "32", "llm_canary": "2%"}
    typed |= {"llm_ttft": "p95: 800, p99: 2000", "llm_tpot": "50", "llm_e2e": "9000", "llm_itl": "{p99: 70}"}
    typed |= {"llm_first_answer": "3000", "llm_attainment": "90%", "llm_max_error_rate": "1%"}
    typed |= {"llm_cost": "4.5", "llm_save_text": "true"}
    filled = fill(**typed)
    assert filled.errors == {}
    assert set(filled.offered) <= set(typed)
    config = filled.config
    assert (config.target.urls, config.target.model, config.label) == ([URL, OTHER], "007", "a: #1")
    assert (config.load.users, config.load.ramp, config.load.duration) == (20, 5, 120)
    assert config.slo.percentiles == [("ttft_ms", 95, 800), ("ttft_ms", 99, 2000), ("itl_ms", 99, 70)]
    unchanged = fill(llm_api="tgi").config.model_dump()
    for name in filled.offered:
        new, old = config.model_dump(), unchanged
        for part in FIELDS[name].key.split("."):
            new, old = new[part], (old or {}).get(part)
        assert new != old, name


def test_a_ramp_up_that_was_left_alone_is_used(fill):
    filled = fill(user_count="20")
    assert (filled.values["spawn_rate"], filled.config.load.ramp) == ("1", 20)
    assert filled.notes["plan"] == "20 users, started over 20 s, for 60 s."


@pytest.mark.parametrize(
    ("config", "typed", "plan"),
    [
        ({"load": {"rate": 5, "arrivals": "constant"}}, {}, "5 requests/s for 60 s."),
        ({"load": {"rate": 5, "arrivals": "constant"}}, {"llm_load": "users"}, "1 user for 60 s."),
        (
            {"load": {"users": 8}},
            {"llm_load": "rate", "llm_rate": "3", "run_time": ""},
            "3 requests/s until Stop.",
        ),
        ({"load": STAGES}, {"run_time": "1h"}, "2 stages in 10 s: 2 users → 1 to 9 requests/s."),
        ({"load": STAGES}, {"llm_load": "users", "run_time": "1h"}, "1 user for 1 h."),
        (
            {"load": {"requests": 9}},
            {"user_count": "1, 4", "run_time": "9"},
            "2 stages in 18 s: 1 user → 4 users.",
        ),
        ({"load": {"rate": [1, 2], "duration": 9}}, {"llm_rate": "7"}, "7 requests/s for 9 s."),
        ({"load": {"requests": 9, "warmup": 2}}, {}, "1 user for 9 requests, after a warm-up of 2 s."),
        ({"search": {"max": 8}, "slo": {"ttft_ms": 9}}, {}, "Searches for the highest rate that holds"),
    ],
)
def test_one_choice_sets_the_load(fill, config, typed, plan):
    filled = fill(config, **typed)
    assert filled.notes["plan"].startswith(plan)
    assert filled.settings.search == ("search" in config)
    assert ("run_time" in filled.offered) == (filled.values["llm_load"] in ("users", "rate"))


def test_a_trace_plays_at_its_times_or_gives_lengths_alone(fill):
    config = {"workload": {"trace": "trace.csv", "speed": 4}}
    filled = fill(config)
    assert (filled.config.plays_trace, filled.offered["llm_speed"]) == (True, "4")
    assert "llm_input_tokens" not in filled.offered
    paced = fill(config, llm_load="users", llm_speed="").config
    assert (paced.plays_trace, paced.workload.speed) == (False, 1)


def test_locusts_flags_are_what_the_form_starts_with(fill):
    filled = fill({"load": {"users": 2}}, {"users": 8, "spawn_rate": 4, "run_time": 90})
    assert [filled.values[name] for name in ("user_count", "spawn_rate", "run_time")] == ["8", "4", "90s"]
    assert fill({}, {"users": 8, "run_time": 90}, user_count="3", run_time="5").config.load.duration == 5


def test_auto_is_shown_and_left_for_the_run_unless_the_class_has_an_api(fill):
    config = {"target": {"api": "auto"}, "workload": {"images": {}}}
    filled = fill(config)
    assert (filled.values["llm_api"], filled.config.target.api, filled.errors) == ("auto", "auto", {})
    found = filled.settings.configs([Model], detect=lambda *_: "openai-chat")["Model"]
    assert (found.target.api, found.workload.images.count) == ("openai-chat", 1)

    class Chat(Model):
        _apis = ("openai-chat", "openai-responses")

    filled = fill(config, user=Chat)
    assert (filled.values["llm_api"], filled.config.target.api) == ("openai-chat", "openai-chat")


def test_only_what_the_api_can_use_is_offered_or_kept(fill):
    config = {"workload": {"images": {}, "turns": 3}, "slo": {"ttft_ms": 100, "e2e_ms": 900}}
    filled = fill(config, llm_api="openai-embeddings", llm_batch="16", llm_output_tokens="5")
    assert list(filled.choices["llm_api"]) == ["auto", *api_names()]
    assert not {"llm_output_tokens", "llm_turns", "llm_images", "llm_ttft"} & set(filled.offered)
    assert (filled.config.workload.batch, filled.config.slo.limits) == (16, {"e2e_ms": 900})
    assert filled.config.warnings == []
    assert "llm_batch" not in fill(config).offered


def test_what_would_be_overruled_is_not_offered(fill):
    filled = fill({"workload": {"scenarios": [{"name": "a", "input_tokens": 9}, {"name": "b"}]}})
    assert ("llm_input_tokens" in filled.offered, "llm_output_tokens" in filled.offered) == (False, True)
    assert filled.notes["workload"] == "From the config's scenarios: input tokens."
    own = type("Own", (Model,), {"workload": [], "_apis": ("openai-chat",)})
    filled = fill(user=own)
    assert not [name for name in filled.offered if FIELDS[name].key.startswith("workload")]
    assert list(filled.choices["llm_api"]) == ["openai-chat"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("host", "", "no server"),
        ("host", "ftp://x", "Host must begin with"),
        ("host", OTHER + "?k=${HOME}", "cannot name a variable"),
        ("llm_api", "os:system", "API must be one of"),
        ("llm_config", "/etc/hostname", "not on offer"),
        ("user_count", "", "Number of users is needed"),
        ("user_count", "2.5", "Number of users must be"),
        ("user_count", "null", "Number of users must be"),
        ("user_count", "1,500", "unclear"),
        ("spawn_rate", "0", "Ramp up must be a number above 0"),
        ("run_time", "soon", "Run time must be"),
        ("llm_input_tokens", "{dist: normal}", "Input tokens: mean is missing"),
        ("llm_input_tokens", "{dist: normal", "Input tokens"),
        ("llm_ttft", "p101: 5", "TTFT: p101 is not a percentile"),
        ("llm_label", "x" * 101, "Label"),
        ("llm_canary", "200%", "Canaries must be a share"),
    ],
)
def test_an_error_stands_beside_its_field_in_its_words(fill, name, text, words):
    filled = fill(**{name: text})
    assert filled.settings is None
    assert list(filled.errors) == [name]
    assert words in filled.errors[name]
    assert FIELDS.get(name, FIELDS["host"]).key + " " not in filled.errors[name]


def test_a_config_with_a_typo_is_listed_with_its_error_and_loses_nothing_typed(fill):
    Path("configs").mkdir()
    Path("configs/typo.yaml").write_text("target: {url: x}\nlaod: {users: 2}\n")
    filled = fill(llm_config="configs/typo.yaml", host=OTHER)
    assert "line 2" in filled.errors["llm_config"]
    assert (filled.values["host"], filled.settings) == (OTHER, None)


@pytest.mark.parametrize(
    "config",
    [
        {"target": {"api_key_env": "TEAM_KEY"}},
        {"target": {"headers": {"X-Team": "${TEAM_KEY}"}}},
        {"target": {"params": {"user": "${TEAM_KEY}"}}},
        {"target": {"params": {"api_key": "written-in-the-config"}}},
        {"workload": {"scenarios": [{"name": "a", "api_key_env": "TEAM_KEY"}, {"name": "b"}]}},
        {"workload": {"scenarios": [{"name": "a", "headers": {"X-Team": "${TEAM_KEY}"}}]}},
        {"workload": {"scenarios": [{"name": "a", "params": {"user": "${TEAM_KEY}"}}]}},
    ],
)
@pytest.mark.parametrize("host", [OTHER, f"{URL} {OTHER}"])
def test_no_credential_goes_to_a_new_host(fill, monkeypatch, config, host):
    monkeypatch.setenv("TEAM_KEY", "s3cr3t-0123456789")
    assert "key" in fill(config, host=host).errors["host"]
    assert fill(config, host=URL + "/prefix").errors == {}


def test_a_models_name_never_leads_to_a_file(fill):
    assert fill(llm_model="test.yaml").config.tokenizer == "words"
    assert fill(llm_model="org/model").config.tokenizer is None


def test_advice_about_a_key_is_a_command_that_needs_no_second_try(fill, monkeypatch):
    error = InputError("x answered 401.", Fix.NAME_KEY, key="target.api_key_env")
    name, text = in_form_words(error, FIELDS, Form(Settings()).fill({"host": OTHER}, [Model]).restart)
    assert name == "llm_key"
    command = f"llm-users run --web --url {OTHER} --set target.api_key_env=API_KEY"
    assert shlex.split(text.rpartition(": ")[2]) == command.split()
    monkeypatch.setenv("API_KEY", "s3cr3t-0123456789")
    refused = fill({"target": {"api_key_env": "API_KEY"}}, host=f"{URL} {OTHER}").errors["host"]
    assert refused.endswith(f"llm-users run test.yaml --web --set 'target.url=[{URL}, {OTHER}]'")


def test_all_errors_are_shown_at_once_each_beside_its_own_field(fill):
    wrong = dict.fromkeys(("spawn_rate", "run_time", "llm_warmup", "llm_requests", "llm_turns"), "abc")
    wrong |= dict.fromkeys(("llm_ttft", "llm_tpot", "llm_e2e", "llm_cost", "llm_canary", "llm_itl"), "abc")
    wrong |= {"host": "ftp://x", "user_count": "many", "llm_input_tokens": "{dist: normal", "llm_api": "x"}
    assert set(fill(**wrong).errors) == set(wrong)


def test_a_warning_has_the_forms_words():
    said = note_in_form_words(
        "Set load.warmup or `tokenizer`; load.max_in_flight stopped 2. See search.json."
    )
    assert said == "Set Warm-up or “tokenizer”; “max in flight” in the config stopped 2. See search.json."
    assert note_in_form_words("in the unit of `cost_per_hour`") == "in the unit of “Cost of an hour”"


def test_every_target_is_shown(fill):
    scenarios = [{"name": "a"}, {"name": "b", "target": "rank"}]
    filled = fill({"targets": {"rank": {"url": OTHER, "api": "tgi"}}, "workload": {"scenarios": scenarios}})
    assert filled.notes["targets"] == f"The config also sends to rank at {OTHER} (tgi)."


@pytest.mark.parametrize(("over", "unit"), [("users", "users"), ("rate", "requests/s")])
def test_the_capacity_is_found_with_no_config(fill, over, unit):
    typed = {"host": URL, "llm_load": "search", "llm_over": over, "llm_peak": "40", "llm_ttft": "p95: 800"}
    filled = Form(Settings()).fill(typed, [Model])
    config = filled.config
    assert (filled.settings.search, config.search.over, config.search.peak) == (True, over, 40)
    assert (config.target.api, config.slo.percentiles) == ("auto", [("ttft_ms", 95, 800)])
    assert filled.notes["plan"].endswith(f"within the SLO, and plans for a peak of 40 {unit}.")
    assert Form(Settings()).fill(typed | {"llm_load": "users"}, [Model]).config.search is None
    assert Form(Settings(search=True)).fill({}, [Model]).values["llm_load"] == "search"
    assert list(Form(Settings()).fill(typed | {"llm_peak": "-1"}, [Model]).errors) == ["llm_peak"]


@pytest.mark.parametrize(
    ("name", "load"),
    [("results-format-1", None), ("search-format-1", "search"), ("results-definitions-2/search", "search")],
)
def test_a_run_of_an_earlier_release_is_loaded_without_the_command_lines_values(fill, name, load):
    shutil.copytree(ROOT / "tests/fixtures" / name, "results/old")
    stored = yaml.safe_load(Path("results/old/config.yaml").read_text())
    filled = fill(given={"overrides": {"target.url": OTHER}, "users": 77}, llm_config=STORED + "old")
    assert (filled.errors, filled.config.target.url) == ({}, stored["target"]["url"])
    assert filled.settings.search == (load == "search")
    assert filled.config.load.users != 77


@pytest.mark.parametrize(
    ("stored", "refusal"),
    [
        ({"target.url": URL, "target.api_key_env": "TEAM_KEY"}, None),
        ({"target.url": OTHER}, None),
        ({"target.url": OTHER, "target.api_key_env": "TEAM_KEY"}, f"sends a key to {OTHER}"),
        ({"target.url": [URL, OTHER], "target.api_key_env": "TEAM_KEY"}, f"sends a key to {OTHER}"),
        ({"target.url": URL, "target.api_key_env": "HOME"}, f"sends a key to {URL}"),
        ({"target.url": URL, "target.params": {"user": "${HOME}"}}, "sends a key"),
        ({"target.url": URL, "target.metrics_url": OTHER + "/metrics?k=${TEAM_KEY}"}, "sends a key"),
        ({"target.url": URL, "target.api_key_env": "TEAM_KEY", "target.verify_tls": False}, "sends a key"),
        ({"targets": {"b": {"url": OTHER, "api_key_env": "TEAM_KEY"}}}, f"sends a key to {OTHER}"),
        ({"workload.scenarios": [{"name": "a", "api_key_env": "TEAM_KEY"}, {"name": "b"}]}, "sends a key"),
        ({"workload.file": "private.txt"}, "private.txt, which no config on offer names"),
    ],
)
def test_a_stored_run_may_do_only_what_the_operators_configs_do(fill, monkeypatch, stored, refusal):
    monkeypatch.setenv("TEAM_KEY", "s3cr3t-0123456789")
    Path("private.txt").write_text("private")
    run_of([record()], {"target.url": OTHER, **stored}).write("results/a", finish=False)
    filled = fill({"target": {"api_key_env": "TEAM_KEY"}}, llm_config=STORED + "a")
    assert (filled.settings is None) == bool(refusal)
    assert not refusal or refusal in filled.errors["llm_config"]


def test_a_stored_run_outside_the_results_is_not_loaded(fill):
    run_of([record()]).write("elsewhere", finish=False)
    Path("results").mkdir()
    assert "no such run" in fill(llm_config=STORED + "../elsewhere").errors["llm_config"]


def test_advice_to_remove_a_key_becomes_advice_to_empty_its_field(fill):
    filled = fill(llm_load="rate", llm_rate="3", llm_think_time="2s")
    assert "; leave it empty, or use " in filled.errors["llm_think_time"]


def test_an_error_is_placed_by_its_key_and_not_by_its_words():
    error = InputError("the server said: bad api_key_env, line 3", key="target.model")
    assert in_form_words(error, FIELDS)[0] == "llm_model"
