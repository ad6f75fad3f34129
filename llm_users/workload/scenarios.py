"""Scenarios, with what they leave out filled in from the workload."""

from llm_users.config import Audio, Config, Scenario, can_use

_SYSTEM = ("system", "system_tokens")
_IN_FILES = ("output_tokens", "turns")
_INHERITED = (
    *_SYSTEM,
    *_IN_FILES,
    "input_tokens",
    "prefix",
    "think_time",
    "file",
    "corpus",
    "tools",
    "images",
    "audio",
    "batch",
    "checks",
)


def resolve_scenarios(config: Config) -> list[Scenario]:
    """The main load's, and then the tenants. What a scenario's API cannot use stays None.

    So do `output_tokens` and `turns` under a file or a trace unless written, as records have their own.
    """
    workload, resolved = config.workload, []
    for scenario in config.sent_scenarios:
        target = config.target_of(scenario)
        reads = scenario.file or workload.file or (workload.trace and not scenario.is_tenant)
        has_system = scenario.system is not None or scenario.system_tokens
        inherited = {
            key: getattr(workload, key)
            for key in _INHERITED
            if getattr(scenario, key) is None
            and can_use(target, key)
            and not (has_system and key in _SYSTEM)
            and not (reads and key in _IN_FILES and key not in workload.model_fields_set)
        }
        if target.description.takes == "audio" and not (reads or scenario.audio or workload.audio):
            inherited["audio"] = Audio()
        resolved.append(scenario.model_copy(update=inherited))
    return resolved
