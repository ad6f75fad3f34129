"""What a test needs from the machine."""

import os

import pytest


def need(condition, why):
    """Skip a test that cannot run here. In CI, which installs everything, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
