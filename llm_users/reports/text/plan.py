"""A search's plan, in words for whoever pays for the servers."""

from llm_users.metrics.answers.cost import COST_UNIT
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.answers.search.plan import HOURS_A_MONTH
from llm_users.metrics.summary import Summary
from llm_users.reports.text.groups import lead_of
from llm_users.text.wording import load_of, number, percent, plural


def plan_lines(summary: Summary, search: SearchResult) -> list[tuple[str, str]]:
    """Each with a heading."""
    plan, capacity = search.plan, search.capacity
    if not (plan and capacity.value):
        return []

    def load(value: float) -> str:
        return load_of(capacity.over, float(f"{value:.4g}") if capacity.over == "rate" else -(-value // 1))

    size = (
        f"{plural(plan.replicas, 'replica')} for a peak of {load_of(capacity.over, plan.peak)}, "
        f"with {percent(round(plan.headroom, 2))} headroom."
    )
    if search.limit in ("max", "tester"):
        size += " Fewer may do, as the server's limit was not reached."
    loss = "Nothing is left to serve."
    if plan.load_after_loss:
        loss = (
            f"At the peak, each of the others gets {load(plan.load_after_loss)}, which is more than was held."
        )
    loss += f" With a spare, {plural(plan.replicas + 1, 'replica')} in all, the peak is still served."
    lines = [("Plan", size), ("If one is lost", loss)]
    if plan.cost_per_month is not None:
        spare = plan.cost_per_month * (plan.replicas + 1) / plan.replicas
        cost = f"{number(plan.cost_per_month)} for {HOURS_A_MONTH} hours, or {number(spare)} with the spare"
        lines.append(("Cost a month", f"{cost}, {COST_UNIT}."))
    return [*lines, ("It assumes", _assumptions(summary, search))]


def _assumptions(summary: Summary, search: SearchResult) -> str:
    cached, urls = lead_of(summary, search).group.tokens.cached_share, len(summary.target.urls)
    tested = f"all {urls} servers that were tested, together" if urls > 1 else "the server that was tested"
    hits = f" ({percent(round(cached, 2))} of input)" if cached else ""
    text = (
        f"A replica is like {tested}; requests are routed evenly; and each replica has the same mix of "
        f"requests and the same cache hits{hits} as in this test."
    )
    return text if summary.has_slo else f"{text} No bound on latency was set."
