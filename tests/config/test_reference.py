import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from llm_users.cli import main
from llm_users.config import dump_config, load_config
from llm_users.config.reference import json_schema
from llm_users.workload.files import read_trace

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(json_schema())


def test_the_command_prints_a_json_schema(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(schema)
    for section in (schema, *schema["$defs"].values()):
        assert all("description" in field or "$ref" in field for field in section["properties"].values())


def test_the_reference_page_is_current(capsys):
    assert main(["schema", "--markdown"]) == 0
    page = (ROOT / "docs" / "config.md").read_text("utf-8")
    assert page == capsys.readouterr().out, "run: llm-users schema --markdown > docs/config.md"


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_loads_and_suits_an_editor(path, validator):
    config = load_config(path)
    assert config.warnings == []
    validator.validate(yaml.safe_load(path.read_text()))
    validator.validate(yaml.safe_load(dump_config(config)))
    if config.workload.trace:
        assert len(list(read_trace(config.workload.trace))) == 60


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("workload: {input_tokens: {dist: fixed, value: 5}}", True),
        ("workload: {turns: {values: {2: 1}}}", True),
        ("load: {duration: 1h30m}", True),
        ("load: {duration: soon}", False),
        ("load: {users: 0}", False),
        ("load: {user: 1}", False),
        ("workload: {input_tokens: {mean: 5, stdev: 1}}", False),
    ],
)
def test_what_an_editor_marks(validator, text, valid):
    assert validator.is_valid({"target": {"url": "localhost"}, **yaml.safe_load(text)}) == valid
