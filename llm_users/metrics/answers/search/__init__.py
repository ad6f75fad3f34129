"""The highest load that holds. This chooses the steps and gives the answer, and the plugin runs the steps.

`planner` says which load is next, `evidence` pools all steps by the `curves` that it fits to them, `search`
judges each step as it runs, and `answer` makes the `result`, with its `plan` and `verdict`.
docs/capacity.md has the method.
"""

from llm_users.metrics.answers.search.result import SearchResult, Step
from llm_users.metrics.answers.search.search import Search

__all__ = ["Search", "SearchResult", "Step"]
