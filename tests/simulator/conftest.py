import pytest

from tests.support.simulator import Simulator


@pytest.fixture(scope="session")
def sim():
    """A quick simulator, shared by the tests that need no flags of their own."""
    with Simulator("--ttft-ms", 2, "--tpot-ms", 0, "--log-prompts") as simulator:
        yield simulator


@pytest.fixture(scope="session")
def strict():
    """One with small limits, named models, and the echo of old releases."""
    limits = ("--max-input-tokens", 10, "--max-total-tokens", 20)
    with Simulator(
        "--ttft-ms", 2, "--tpot-ms", 0, *limits, "--model=base", "--model=lora", "--echo"
    ) as simulator:
        yield simulator
