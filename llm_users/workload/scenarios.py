"""Scenarios, with what they leave out filled in from the workload."""

from llm_users.config import Scenario, Workload
from llm_users.request import DEFAULT_SCENARIO

_INHERITED = ("input_tokens", "output_tokens", "prefix", "system", "turns", "think_time", "file")
_IN_FILES = ("output_tokens", "turns")


def resolve_scenarios(workload: Workload) -> list[Scenario]:
    """A workload with no scenarios is one scenario.

    Under a `file`, `output_tokens` and `turns` stay None unless written, as its records have their own.
    """
    resolved = []
    for scenario in workload.scenarios or [Scenario.model_validate({"name": DEFAULT_SCENARIO})]:
        reads = scenario.file or workload.file
        inherited = {
            key: getattr(workload, key)
            for key in _INHERITED
            if getattr(scenario, key) is None
            and not (reads and key in _IN_FILES and key not in workload.model_fields_set)
        }
        resolved.append(scenario.model_copy(update=inherited))
    return resolved
