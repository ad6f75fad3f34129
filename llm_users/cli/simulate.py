"""`llm-users simulate`: the stand-in server."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable

from llm_users.cli import command_parser
from llm_users.errors import Exit, InputError
from llm_users.simulator.net.connection import KERNEL_CLOCK
from llm_users.simulator.options import FAULTS, Options
from llm_users.simulator.server import Server


def _number(kind: type[int] | type[float], low: int, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high or value == math.inf:
            bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {bounds}")
        return value

    return parse


def _fault(text: str) -> tuple[str, float]:
    kind, equals, share = text.partition("=")
    if kind not in FAULTS or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KIND=SHARE with a kind among {', '.join(FAULTS)}")
    return kind, _number(float, 0, 1)(share)


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("simulate")
    port, count, amount = _number(int, 0, 65535), _number(int, 1), _number(float, 0)

    def flag(name: str, metavar: str, about: str, parse: Callable[[str], object] = str) -> None:
        default = getattr(Options, name.replace("-", "_"), None)
        shown = "" if default is None else " (default: %(default)s)"
        parser.add_argument(f"--{name}", metavar=metavar, type=parse, default=default, help=about + shown)

    flag("host", "ADDRESS", "where to listen")
    flag("port", "PORT", "for every API over HTTP; 0 takes a free one", port)
    flag("grpc-port", "PORT", "for Triton over gRPC; 0 takes a free one", port)
    flag("ttft-ms", "MS", "time to the first token, once a request has a slot", amount)
    flag("tpot-ms", "MS", "time between tokens", amount)
    flag(
        "prefill-ms-per-token",
        "MS",
        "added to the first token's time for each prompt token that is not cached",
        amount,
    )
    flag(
        "tpot-ms-per-request", "MS", "added to the time between tokens for each other running request", amount
    )
    parser.add_argument(
        "--blocking-prefill",
        action="store_true",
        help="prefill one prompt at a time, and decode nothing meanwhile",
    )
    flag("cache-tokens", "N", "size of the prefix cache; 0 turns it off", _number(int, 0))
    flag("reasoning-tokens", "N", "reason for this long before each chat answer", _number(int, 0))
    flag("slots", "N", "requests that run at once while the rest queue (default: no limit)", count)
    parser.add_argument(
        "--model",
        metavar="NAME",
        action="append",
        default=[],
        help="serve this name and refuse others on the OpenAI routes; may be repeated (default: any name)",
    )
    flag("max-input-tokens", "N", "longest prompt (default: one less than the total)", count)
    flag("max-total-tokens", "N", "longest prompt and answer together", _number(int, 2))
    parser.set_defaults(max_input_tokens=None)
    parser.add_argument(
        "--echo", action="store_true", help="repeat the prompt, as old NeMo and TensorRT-LLM releases do"
    )
    parser.add_argument(
        "--fault",
        metavar="KIND=SHARE",
        type=_fault,
        action="append",
        default=[],
        help=f"spoil a share of the requests; may be repeated. Kinds: {', '.join(FAULTS)}",
    )
    flag("seed", "N", "decides which requests get the faults", int)
    flag("wake-up", "SECONDS", "answer 503 for this long after the start", amount)
    flag("api-key-env", "VARIABLE", "demand the key in this environment variable")
    flag("tls-cert", "FILE", "serve TLS on both ports, with this PEM certificate")
    flag("tls-key", "FILE", "the certificate's key, if it is in a file of its own")
    flag("log", "FILE", "append a line of JSON for each request, with its true timings")
    parser.add_argument("--log-prompts", action="store_true", help="put whole prompts in the log")
    return parser


def _options(argv: list[str]) -> Options:
    given = vars(_parser().parse_args(argv))
    variable = given.pop("api_key_env")
    key = os.environ.get(variable, "").strip() if variable else None
    if key == "":
        raise InputError("The variable named by --api-key-env is not set. Export it with the key to demand.")
    faults = tuple(given.pop("fault"))
    if sum(share for _, share in faults) > 1 + 1e-9:
        raise InputError("The shares of --fault add up to more than 1. Lower them.")
    total = given["max_total_tokens"]
    given["max_input_tokens"] = given["max_input_tokens"] or total - 1
    if given["max_input_tokens"] >= total:
        raise InputError(
            f"--max-input-tokens leaves no room for an answer. Raise --max-total-tokens ({total})."
        )
    if given["tls_key"] and not given["tls_cert"]:
        raise InputError("--tls-key is of no use without a certificate. Add --tls-cert.")
    if given["log_prompts"] and not given["log"]:
        raise InputError("--log-prompts is of no use without a log. Add --log FILE.")
    if not given["host"]:
        raise InputError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for all of them.")
    models = tuple(given.pop("model"))
    return Options(**given, api_key=key, faults=faults, models=models)


def main(argv: list[str]) -> int:
    options = _options(argv)
    server = Server(options)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())
    if options.log and not KERNEL_CLOCK:
        print("note: this system has no kernel timestamps; the log counts from each read.", file=sys.stderr)
    print(f"Simulating an LLM server at {server.url} and {server.grpc_url}", flush=True)
    server.run()
    return Exit.OK
