"""The YAML config: its schema, and loading it with errors that say what to put right."""

from llm_users.config.lengths import Bin, Choice, Empirical, Length, Lognormal, Normal, Uniform
from llm_users.config.load import Load, Stage
from llm_users.config.loading import dump_config, load_config, parse_setting
from llm_users.config.schema import Config
from llm_users.config.slo import SLO, Search
from llm_users.config.target import Api, Target
from llm_users.config.workload import Abandon, Pause, Prefix, Scenario, ThinkTime, Window, Workload

__all__ = [
    "SLO", "Abandon", "Api", "Bin", "Choice", "Config", "Empirical", "Length", "Load", "Lognormal", "Normal",
    "Pause", "Prefix", "Scenario", "Search", "Stage", "Target", "ThinkTime", "Uniform", "Window", "Workload",
    "dump_config", "load_config", "parse_setting",
]  # fmt: skip
