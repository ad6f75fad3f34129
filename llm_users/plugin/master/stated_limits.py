"""Holds a config against the limits that its servers state. Those on a prompt's length are the workload's."""

import random
from collections.abc import Iterator
from itertools import islice

from llm_users.clients import ServerInfo
from llm_users.config import Config, Length, Scenario, Target
from llm_users.errors import InputError
from llm_users.plugin.messages import MAIN_TARGET
from llm_users.workload.lengths import longest_without_tail, sampler
from llm_users.workload.scenarios import resolve_scenarios

_RARE = 1e-3


def check_stated_limits(config: Config, servers: dict[str, ServerInfo], uses_workload: bool) -> Iterator[str]:
    """Gives warnings. Raises InputError where requests are sure to be refused."""
    scenarios = resolve_scenarios(config) if uses_workload else []
    all_weights = sum(each.weight for each in scenarios if not each.is_tenant)
    for name, server in servers.items():
        own = [each for each in scenarios if (each.target or MAIN_TARGET) == name]
        weight = sum(each.weight for each in own if not each.is_tenant)
        share = weight / all_weights if all_weights else name == MAIN_TARGET
        users = round(share * config.load.peak_users) + sum(each.users or 0 for each in own)
        who = f"The server of targets.{name}" if name else "The server"
        if server.max_requests and users > server.max_requests:
            yield (
                f"{who} takes {server.max_requests:,} requests at once (max_concurrent_requests) and refuses "
                f"the rest, but gets up to {users:,} users. Raise its --max-concurrent-requests, "
                "or lower the load."
            )
        for scenario in own:
            yield from _check_scenario(scenario, config.target_of(scenario), server, who)


def _check_scenario(scenario: Scenario, target: Target, server: ServerInfo, who: str) -> Iterator[str]:
    if server.max_batch and (batch := _largest_batch(scenario, target)) > server.max_batch:
        raise InputError(
            f"{who} takes {server.max_batch:,} texts in a request (max_client_batch_size), but a batch has "
            f"up to {batch:,}. Use smaller ones, or raise the server's --max-client-batch-size.",
            key="workload.batch",
        )
    least, most, outputs = server.min_output_tokens, server.max_output_tokens, scenario.output_tokens
    if least and target.ttft_probe:
        raise InputError(
            f"target.ttft_probe asks for one token, but {target.api} takes no limit under {least}. "
            "Remove it and stream, or use openai-chat.",
            key="target.ttft_probe",
        )
    if least and outputs and (shortest := _shortest(outputs)) < least:
        yield (
            f"Replies as short as {shortest} tokens are asked for, but on {target.api} OpenAI refuses "
            f"a limit under {least}, and LiteLLM raises it. For those, ask for {least} or more."
        )
    if most and outputs and (longest := longest_without_tail(outputs, _RARE)) > most:
        yield f"{who} gives at most {most:,} output tokens, but up to {longest:,} are asked for. Lower that."
    if scenario.tools and not server.parses_tools:
        yield f"{who} has no tool parser, so tool calls come as text. Start it with --tool-call-parser."


def _shortest(length: Length) -> int:
    draw = sampler(length, random.Random(0))
    return min(draw() for _ in range(round(1 / _RARE)))


def _largest_batch(scenario: Scenario, target: Target) -> int:
    """A file's records may be batches of their own. Only the first are looked at."""
    if target.description.has_output:
        return 0
    drawn = longest_without_tail(scenario.batch or 1, _RARE)
    if not scenario.file:
        return drawn
    # Only the runs that read files wait for these.
    from llm_users.workload.files import read_prompts
    from llm_users.workload.files.data_file import CHECKED_RECORDS

    jobs = islice(read_prompts(scenario.file, target.description), CHECKED_RECORDS)
    return max((len(job.turns[0].batch) or drawn for job in jobs), default=0)
