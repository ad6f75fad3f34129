"""Refuses settings that are each within their limit, but whose product would not fit in memory.

The config's schema leaves this to a run, so that a stored config opens whatever its sizes.
"""

import math

from llm_users import limits
from llm_users.config import Scenario
from llm_users.errors import InputError
from llm_users.workload.lengths import average, longest_without_tail

_RARE = 1e-3
"""The share of a bell curve's largest counts that is left out."""


def check_size(what: str, size: float, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"{what} comes to {size:,.0f} {unit};", f"keep it within {limit:,}, the limit.")


def check_request_size(scenario: Scenario, server_tokens: int | None) -> None:
    """Of a conversation's last request, which holds every turn. Text is cut to fit `server_tokens`."""
    # A file or a trace has lengths of its own, and `turns` only shortens its conversations.
    turns = 1 if scenario.file else longest_without_tail(scenario.turns or 1, _RARE)
    where = f"in scenario {scenario.name},"
    check_size(f"{where} `turns`", turns, limits.TURNS, "requests in a conversation")
    inputs = 0 if scenario.file else average(scenario.input_tokens or 0)
    text = min(turns * inputs + (turns - 1) * average(scenario.output_tokens or 0), server_tokens or math.inf)
    what = "batch x input_tokens" if scenario.batch else "turns x (input_tokens + output_tokens)"
    tokens = longest_without_tail(scenario.batch or 1, _RARE) * text
    check_size(f"{where} {what}", tokens, limits.REQUEST_TOKENS, "tokens in a request")
    where += " turns x" * (turns > 1)
    if images := scenario.images:
        count = turns * longest_without_tail(images.count, _RARE)
        check_size(f"{where} images.count", count, limits.REQUEST_IMAGES, "images in a request")
        pixels = count * average(images.width) * average(images.height)
        check_size(f"{where} images.count x width x height", pixels, limits.REQUEST_PIXELS, "pixels")
    if audio := scenario.audio:
        check_size(f"{where} audio.seconds", turns * audio.seconds, limits.REQUEST_AUDIO_SECONDS, "seconds")
