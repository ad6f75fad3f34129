"""What a million tokens cost, in the unit of `cost_per_hour`."""

from llm_users.metrics.stats.arrays import ratio
from llm_users.metrics.summary import Cost, Throughput

COST_UNIT = "in the unit of `cost_per_hour`"


def cost_of(per_hour: float | None, throughput: Throughput) -> Cost | None:
    if per_hour is None:
        return None
    tokens_in, tokens_out = throughput.input_tokens_per_s, throughput.output_tokens_per_s
    if tokens_out is None and throughput.items_per_s is not None:
        both = tokens_in
    else:
        both = None if tokens_in is None or tokens_out is None else tokens_in + tokens_out
    per_million = per_hour / 3600 * 1e6
    return Cost(per_hour, ratio(per_million, tokens_out), ratio(per_million, both))
