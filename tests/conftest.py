from contextlib import ExitStack

import pytest


@pytest.fixture
def simulator():
    """Starts simulators, given their flags, and stops them after the test."""
    from tests.support.simulator import Simulator

    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(Simulator(*flags))
