"""The two kinds of untyped dict that may pass between modules. Data of our own gets a type of its own."""

from typing import Any

WireObject = dict[str, Any]
"""An object whose keys another program defines: a server's protocol, Locust's messages, llmperf's files."""

UserData = dict[str, Any]
"""An object whose keys the user chooses: a config as written, `params`, or a row of their file."""
