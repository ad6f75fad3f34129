"""Everything that touches Locust. Importing this package monkey-patches the process, so it goes first."""

import locust  # noqa: F401

from llm_users.plugin import events

__all__ = ["events"]
