import json
import time

import jsonschema
import pytest

from llm_users import Record, Request
from llm_users.config import Config, load_config
from llm_users.errors import InputError
from llm_users.workload import canary, checks
from llm_users.workload.checks import Checker, read_schemas

SCHEMA = {
    "type": "object",
    "required": ["age"],
    "properties": {"age": {"$ref": "#/$defs/age"}},
    "$defs": {"age": {"type": "integer"}},
}


def checker(**workload):
    settings = {f"workload.{key}": value for key, value in workload.items()}
    config = read_schemas(load_config(None, {"target.url": "localhost", "workload.salt": 7, **settings}))
    return Checker(Config.model_validate(config.dump_with_secrets()))


def checked(checker, text, request=None, **fields):
    record = Record(status="ok", start=0, text=text, id="victim", **fields)
    checker.check(request or Request("Hi"), record)
    return record


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_from_a_file_that_workers_do_not_have(tmp_path, encoding):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA), encoding)
    check = checker(checks={"json_schema": str(path)})
    path.unlink()
    assert checked(check, ' {"age": 3}\n').status == "ok"
    wrong = checked(check, '{"age": "three"}')
    assert (wrong.status, wrong.error) == ("failed", "check_failed")
    assert wrong.message.endswith("at properties/age/type")
    assert checked(check, '{"age": NaN}').message == "The reply is not JSON"
    assert "cut by its length limit" in checked(check, '{"age', finish_reason="length").message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("{'type': 'object'}", "is not JSON"),
        ("[]", "must hold a JSON Schema"),
        ('{"type": "obejct"}', "at $.type"),
        ('{"$schema": [], "type": "object"}', "not a valid JSON Schema"),
        ('{"$ref": "other.json"}', "refers to other.json"),
        ('{"items": {"$ref": "#/$defs/gone"}}', "which is not in it"),
        ('{"name": "reply", "schema": {"type": "object"}}', "every reply would pass"),
        (" " * 2**20 + "{}", "the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_schema_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "schema.json").write_text(text)
    with pytest.raises(InputError) as caught:
        checker(checks={"json_schema": str(tmp_path / "schema.json")})
    assert message in str(caught.value)


def test_a_scenarios_checks_replace_the_workloads():
    check = checker(checks={"regex": "yes"}, scenarios=[{"name": "a", "checks": {"regex": "^no$"}}])
    assert [checked(check, text).error for text in ("oh yes", "no")] == [None, "check_failed"]
    assert checked(check, "no", Request(scenario="a")).error is None
    assert checked(check, "", Request(texts=["a"])).error is None
    assert checked(check, "", Request(tools=[{}]), tool_calls=[{}]).error is None
    assert checked(check, "", tool_calls=[{}]).error == "check_failed"


def test_canaries():
    check = checker(checks={"canary": 0.5, "regex": "^never$"})
    own, other = canary.make_code(7, 1, 1), canary.make_code(7, 2, 1)
    request = Request(canary.instruction(own), id=canary.request_id(own))

    def outcome(text):
        record = checked(check, text, request)
        return record.error, record.canary

    assert outcome(f"{own.lower()} Hello") == (None, True)
    assert outcome("Hello") == (None, False)
    assert outcome(f"{canary.make_code(8, 2, 1)} is of another run, ZQ0123456789ABCD made up") == (
        None,
        False,
    )
    assert outcome(f"{own} {other}") == ("crosstalk", True)
    victim = checked(check, "never", reasoning=other)
    assert victim.message == f"The reply to victim holds the code of request {canary.request_id(other)}"


def test_a_reply_that_the_checks_pass_over_is_marked_as_unchecked():
    check = checker(checks={"canary": 0.5, "regex": "yes"})
    code = canary.make_code(7, 1, 1)
    assert checked(check, code, Request(canary.instruction(code), id=canary.request_id(code))).doubts == (
        "unchecked",
    )
    assert checked(check, "", Request(tools=[{}]), tool_calls=[{}]).doubts == ("unchecked",)
    assert checked(check, "yes", Request(tools=[{}])).doubts == ()


SLOW = r"^(\w|\w\w|\s)+$"
"""Both `re` and `regex` try every way to split the words before they give up on SENTENCE."""
SENTENCE = (
    "The quick brown fox jumps over the lazy dog and runs far away into the deep dark forest beyond " * 2
    + "!"
)
DRAFT_7, DRAFT_2019 = (
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2019-09/schema",
)


@pytest.mark.parametrize(
    ("schema", "reply"),
    [
        ({"pattern": SLOW}, SENTENCE),
        ({"not": {"pattern": SLOW}}, SENTENCE),
        ({"propertyNames": {"pattern": SLOW}}, {SENTENCE: 1}),
        ({"patternProperties": {SLOW: {}}}, {SENTENCE: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {SENTENCE: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: {}}}, {SENTENCE: 1}),
        (
            {"$schema": DRAFT_2019, "unevaluatedProperties": False, "patternProperties": {SLOW: {}}},
            {SENTENCE: 1},
        ),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"pattern": SLOW}}}, [SENTENCE]),
        ({"$schema": DRAFT_7, "items": {"$ref": "#"}, "pattern": SLOW}, [SENTENCE]),
        ({"items": {"not": {"pattern": SLOW}}}, ["a" * 18 + "!"] * 5000),  # Each is far within the limit.
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_patterns_of_a_schema_share_a_time_limit(monkeypatch, schema, reply):
    monkeypatch.setattr(checks, "_REGEX_SECONDS", 0.1)
    check, began = checker(checks={"json_schema": schema}), time.thread_time()
    record = checked(check, json.dumps(reply))
    assert time.thread_time() - began < 1
    assert record.error == "check_failed" and "json_schema took over 0.1 s" in record.message


def test_words_that_backtrack_fail_a_sentence_and_the_next_reply_has_its_own_time(monkeypatch):
    monkeypatch.setattr(checks, "_REGEX_SECONDS", 0.2)
    check = checker(checks={"json_schema": {"pattern": r"^(\w+\s?)+$"}})
    errors = [checked(check, json.dumps(text)).error for text in (SENTENCE, "Just words", "?")]
    assert errors == ["check_failed", None, "check_failed"]


def test_a_locustfiles_own_jsonschema_has_no_time_limit(monkeypatch):
    monkeypatch.setattr(checks, "_REGEX_SECONDS", 0)
    assert checked(checker(checks={"json_schema": {"pattern": "a"}}), '"a"').error == "check_failed"
    jsonschema.validate("a", {"pattern": "a"})
