"""How figures are named and written, the same in every report."""

from llm_users.datatypes.run_info import Phase

LABELS = {
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "itl_ms": "ITL",
    "e2e_ms": "e2e",
    "ms_per_output_token": "e2e per token",
    "first_answer_ms": "first answer",
    "flow_ms": "flow time",
    "ttft_est_ms": "TTFT (estimate)",
    "tpot_est_ms": "TPOT (estimate)",
    "input_tokens": "input tokens",
    "output_tokens": "output tokens",
    "cached_tokens": "cached tokens",
    "reasoning_tokens": "reasoning tokens",
    "user_tokens_per_s": "tokens/s for each user",
    "connect_ms": "connect",
    "send_lag_ms": "send lag",
    "output_tokens_per_s": "output tokens/s",
    "requests_per_s": "requests/s",
    "items_per_s": "items/s",
    "error_rate": "error rate",
    "cut_off_rate": "cut off",
    "silent_share": "time silent",
}


def number(value: float | None) -> str:
    """At least three significant digits, and no decimals on a whole number."""
    if value is None:
        return "-"
    size = abs(value)
    if size >= 99.95 or value == int(value):
        return f"{value:,.0f}"
    if size >= 0.001:
        return f"{value:#.3g}"
    return f"{value:.6f}"


def percent(share: float | None) -> str:
    """Never rounded to 0% or 100%, which would hide the one request that failed."""
    if share is None:
        return "-"
    for decimals in range(1, 8):
        text = f"{share * 100:.{decimals}f}"
        if share in (0, 1) or float(text) not in (0, 100):
            break
    return text.removesuffix(".0") + "%"


def plural(count: float, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,.0f} {noun}{ending}"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def load_of(over: str, value: float) -> str:
    return plural(value, "user") if over == "users" else f"{value:,.5g} requests/s"


def load_of_window(window: Phase) -> str:
    over, value = ("users", window.users) if window.users is not None else ("rate", window.rate)
    if value is None:
        return "a trace"
    return load_of(over, value) if window.to is None else f"{value:,.5g} to {load_of(over, window.to)}"
