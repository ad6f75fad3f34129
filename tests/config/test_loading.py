import gzip
import time

import pytest

from llm_users import limits
from llm_users.config import dump_config, load_config, parse_setting
from llm_users.errors import InputError


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "seed: 1\nworkload:\n  input_tokens:\n    mean: 5\n    stdev: 1",
            "test.yaml, line 5: workload.input_tokens.stdev is not a known key; did you mean stddev?",
        ),
        ("workload:\n  input_tokens: {meen: 5, stdev: 1}", "did you mean mean?"),
        ("users: 4", "line 1: users is not a known key; did you mean load.users?"),
        ("load:\n  concurrency: 4", "did you mean users?"),
        ("load:\n  zzz:", "the keys here are users, rate"),
        ("load: {users:4}", "space after the colon"),
        ("load.users: 4", "on its own line"),
        ("load: 4", "load must be a mapping, with keys such as users"),
        (
            "load:\n  stages:\n  - {users: 1, duration: 1}\n  - {users: 1}",
            "line 4: load.stages[1].duration is missing",
        ),
        ("target:\n  url: localhost\n  api: openai", "did you mean openai-chat?"),
        ("target:", "target.url is missing"),
        ("load:\n\tusers: 4", "line 2 is indented with a tab"),
        ("load:\n  users: 1\n  users: 2", "line 3 has a duplicate of load.users from line 2"),
        ("seed: 1\n---\nseed: 2", "line 3 begins a second YAML document"),
        ("seed: !!python/object/apply:os.getcwd []", "line 1 has a YAML tag"),
        ("seed: *nowhere", "no anchor"),
        ("seed: &self [*self]", "no anchor"),
        ("seed: 1\ntokenizer: a\x07", "line 2 holds a control character"),
        ('tokenizer: "C:\\Users\\me"', "'single quotes'"),
        ('workload: {file: "C:\\temp\\new.txt"}', "'single quotes'"),
        ("target: {url: localhost, headers: {X-Key: ${KEY}}}", 'quotes around "${NAME}"'),
        ("load:\n  rate: 1,5", "without a comma"),
        ("workload: {input_tokens: {values: [1,024]}}", "comma inside a number"),
    ],
)
def test_messages(refusal, text, words):
    assert words in refusal(text)


def test_yaml_guesses_nothing(load):
    config = load(
        "target:\n  url: localhost\n  model: 1.10\n  stream: no\n"
        "  headers: {X-Version: 010, X-Day: 2024-01-02}\n"
        "  params: {stop: [no, 1:30, '1e3'], max_new_tokens: 1e3, top_p: 0.50, do_sample: True, seed: null}\n"
        "seed: 010\nworkload:\n  scenarios: [{name: no}]\nload:\n"
    )
    assert (config.target.model, config.target.stream, config.seed) == ("1.10", False, 10)
    assert config.target.headers == {"X-Version": "010", "X-Day": "2024-01-02"}
    assert repr(config.target.params) == repr(
        {"stop": ["no", "1:30", "1e3"], "max_new_tokens": 1000, "top_p": 0.5, "do_sample": True, "seed": None}
    )
    assert config.workload.scenarios[0].name == "no"


def test_yaml_copied_from_a_web_page(load):
    config = load("workload:\n\xa0\xa0system:\xa0Oui\xa0!")
    assert config.workload.system == "Oui\xa0!"


def test_merges_and_aliases_share_nothing_with_a_setting(load):
    text = "workload:\n  scenarios:\n  - &a {name: a, weight: 2, params: {x: 1}}\n  - {<<: *a, name: b}"
    a, b = load(text, {"workload.scenarios[1].params.x": 5}).workload.scenarios
    assert (a.params, b.params, b.name, b.weight) == ({"x": 1}, {"x": 5}, "b", 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("#" * (limits.CONFIG_BYTES + 1), "the limit for a config", id="size"),
        pytest.param("".join(f"k{n}: 1\n" for n in range(10_000)), "and 9995 more", id="unknown keys"),
        pytest.param("seed: " + "[" * 100_000, "nested more than 32", id="depth"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50)),
            "nested more than 32",
            id="depth by aliases",
        ),
        pytest.param("a: &a x\nb: [" + "*a, " * 101 + "]", "100 aliases", id="aliases"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 4}]\n" for n in range(24)),
            "expand past",
            id="expansion",
        ),
    ],
)
def test_limits_are_met_quickly(refusal, text, words):
    began = time.process_time()
    assert words in refusal(text)
    assert time.process_time() - began < 5


def test_files_that_are_not_configs(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "list").write_text("- a\n")
    for name, words in {
        "empty": "url is missing",
        "list": "mapping",
        "gone": "not exist",
        "": "folder",
    }.items():
        with pytest.raises(InputError, match=words):
            load_config(tmp_path / name)
    assert load_config(tmp_path / "empty", {"target.url": "localhost"}).target.url == "http://localhost"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings(tmp_path, caplog, encoding, pack):
    path = tmp_path / "c.yaml"
    system = "Sois très brève, je te prie, et réponds en français."
    text = f"target:\r\n  url: localhost\r\nworkload:\r\n  system: {system}\r\n"
    path.write_bytes(pack(text.encode(encoding)))
    assert load_config(path).workload.system == system
    assert ("code page 1252" in caplog.text) == (encoding == "cp1252")


def test_settings_lie_over_the_file_and_defaults_under_it(load):
    config = load(
        "seed: 5\nload: {rate: 2}",
        {"load.rate": None, "load.users": 8, "target.params.seed": None, "search.min": None},
        {"seed": 6, "target.api": "openai-chat"},
    )
    assert (config.seed, config.target.api, config.load.users, config.load.rate) == (
        5,
        "openai-chat",
        8,
        None,
    )
    assert (config.target.params, config.search) == ({"seed": None}, None)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("load.users=many", "the setting load.users must be a number"),
        ("lod.users=2", "the setting lod is not a known key; did you mean load?"),
        ("load.usrs=null", "did you mean users?"),
        ("load.stages.3.users=2", "load.stages is a list of 1"),
    ],
)
def test_a_bad_setting_is_named(refusal, setting, words):
    assert words in refusal("load: {stages: [{users: 1, duration: 1}]}", dict([parse_setting(setting)]))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("8", 8),
        ("null", None),
        ("false", False),
        ("{min: 1, max: 2}", {"min": 1, "max": 2}),
        ("http://localhost:1/?a=b", "http://localhost:1/?a=b"),
        ("Rule #1: be brief", "Rule #1: be brief"),
        ("${KEY}", "${KEY}"),
    ],
)
def test_parse_setting(text, value):
    assert parse_setting(f"a.b={text}") == ("a.b", value)


@pytest.mark.parametrize("setting", ["load.users", "=3", "a={b"])
def test_malformed_settings(setting):
    with pytest.raises(InputError, match="set"):
        parse_setting(setting)


def test_paths_are_relative_to_where_they_were_written(load, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "tok").mkdir()
    monkeypatch.chdir(elsewhere)
    text = "tokenizer: tok\nworkload: {scenarios: [{name: a, file: 'data\\p.txt'}]}"
    config = load(text, {"target.ca_file": "ca.pem"})
    assert config.tokenizer == str(tmp_path / "tok")
    assert config.workload.scenarios[0].file == str(tmp_path / "data" / "p.txt")
    assert config.target.ca_file == str(elsewhere / "ca.pem")
    assert load("tokenizer: org/model").tokenizer == "org/model"
    assert load("tokenizer: ./gone").tokenizer == str(tmp_path / "gone")

    (elsewhere / "again.yaml").write_text(dump_config(config))
    assert load_config("again.yaml") == config
