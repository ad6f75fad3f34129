import pytest

from llm_users.config import load_config
from llm_users.errors import InputError


@pytest.fixture
def load(tmp_path):
    """Load YAML text. Without a `target` of its own, it gets one on its last line."""

    def load(text, *settings):
        path = tmp_path / "test.yaml"
        path.write_text(
            text if "target:" in text else f"{text}\ntarget: {{url: 'http://localhost:8080'}}\n", "utf-8"
        )
        return load_config(path, *settings)

    return load


@pytest.fixture
def refusal(load):
    def refusal(text, *settings):
        with pytest.raises(InputError) as caught:
            load(text, *settings)
        return str(caught.value)

    return refusal
