"""What an InputError carries besides its message."""

import pickle

import pytest

from llm_users.config import load_config
from llm_users.errors import Fix, InputError

URL = {"target.url": "http://127.0.0.1:1"}


def refusal(path, settings):
    with pytest.raises(InputError) as raised:
        load_config(path, URL | settings)
    return raised.value


def test_an_error_in_a_file_has_its_key_and_its_place(tmp_path):
    path = tmp_path / "test.yaml"
    path.write_text("load:\n  users: 0\n")
    error = refusal(path, {})
    assert (error.key, error.place, error.in_setting) == ("load.users", f"{path}, line 2:", False)
    assert str(error) == f"{path}, line 2: load.users must be at least 1"


def test_settings_that_exclude_each_other_say_how_to_remove_one():
    error = refusal(None, {"load.users": 1, "load.rate": 1})
    assert (error.key, error.fix, error.in_setting) == ("load.rate", (Fix.SET_TO_NULL,), True)


@pytest.mark.parametrize("settings", [{"load.users": 0}, {"load.users": 0, "seed": "x"}])
def test_an_error_can_be_sent_to_another_process(settings):
    error = refusal(None, settings)
    copy = pickle.loads(pickle.dumps(error))
    assert str(copy) == str(error)
    assert {problem.key for problem in copy.problems} == set(settings)


def test_an_error_of_a_further_target_names_its_keys_and_leaves_hosts_alone():
    error = InputError("http://target.test did not answer.", "Check target.url.", key="target.url")
    moved = error.about_target("judge")
    assert str(moved) == "http://target.test did not answer. Check targets.judge.url."
    assert moved.key == "targets.judge.url"
