"""Records in, figures out. Nothing here reads or writes a file or a socket."""

from llm_users.metrics.tally import Tally
from llm_users.metrics.verdict import exit_status

__all__ = ["Tally", "exit_status"]
