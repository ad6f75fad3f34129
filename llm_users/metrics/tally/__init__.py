"""Records in, a Summary out, in bounded memory."""

from llm_users.metrics.tally.tally import Tally

__all__ = ["Tally"]
