"""The YAML config: its schema, and loading it with errors that say what to put right."""

from llm_users.config.content import Audio, Checks
from llm_users.config.lengths import Bin, Choice, Empirical, Length, Lognormal, Normal, Uniform
from llm_users.config.load import Load, Stage
from llm_users.config.loading import dump_config, load_config, parse_setting
from llm_users.config.schema import Config
from llm_users.config.slo import SLO
from llm_users.config.target import Target
from llm_users.config.usable import can_use
from llm_users.config.workload import Models, Pause, Retries, Scenario, TraceWindow, Workload

__all__ = [
    "SLO", "Audio", "Bin", "Checks", "Choice", "Config", "Empirical", "Length", "Load", "Lognormal", "Models",
    "Normal", "Pause", "Retries", "Scenario", "Stage", "Target", "TraceWindow", "Uniform", "Workload",
    "can_use", "dump_config", "load_config", "parse_setting",
]  # fmt: skip
