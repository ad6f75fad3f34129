from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.runs import Runs  # noqa: E402
from tests.support.simulator import Simulator  # noqa: E402


@pytest.fixture
def simulator():
    """Starts simulators, given their flags, and stops them after the test."""
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(Simulator(*flags))


@pytest.fixture
def runs(tmp_path):
    """Starts `locust` and `llm-users` in a folder of their own, and kills what is left after the test."""
    with closing(Runs(tmp_path)) as started:
        yield started
