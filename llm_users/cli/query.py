"""`llm-users query`: NeMo's query_inframework_hf.py, and a quick check of any other API."""

import argparse
import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from llm_users.cli import command_parser
from llm_users.datatypes.api import Api, api_names, find_api
from llm_users.datatypes.figures import FIGURES, LATENCIES
from llm_users.datatypes.request import Request
from llm_users.errors import Exit, Fix, InputError, InputErrors, rename_keys
from llm_users.limits import PROMPT_BYTES
from llm_users.text.safe import printable

if TYPE_CHECKING:
    from llm_users.clients import Client
    from llm_users.config import Target
    from llm_users.datatypes.record import Record

NEMO = "triton-hf"
NEMO_URL = "0.0.0.0"
NEMO_SAMPLING = {"top_k": 1, "top_p": 0.0, "temperature": 1.0}

_FIGURES = (
    *(name for name in LATENCIES if FIGURES[name].column),
    *("input_tokens", "output_tokens", "reasoning_tokens", "counted_by", "finish_reason"),
)
# The config's messages name its keys; here the user typed flags.
_FLAGS = {
    "target.url": "--url",
    "target.model": "--model_name",
    "target.ready_timeout": "--init_timeout",
    "target.api_key_env": "--api-key-env",
    "target.api": "--api",
    "target.ca_file": "--ca-file",
}
_FIXES: dict[str, str] = {Fix.TRUST_CA: "Name its CA in --ca-file."}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = command_parser("query")
    parser.allow_abbrev = True  # As in NeMo's script.
    add = parser.add_argument
    add("-u", "--url", help=f"the server; a bare host is Triton's HTTP port, 8000 (default: {NEMO_URL})")
    add(
        "-mn",
        "--model_name",
        help="the model's name on the server (required without --url)",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", help="the prompt")
    source.add_argument("-pf", "--prompt_file", help="a file that holds the prompt")
    add("-mol", "--max_output_len", type=int, default=128, help="the most tokens to generate (default: 128)")
    add("-tk", "--top_k", type=int, help="sample among this many tokens (NeMo's default: 1)")
    add("-tpp", "--top_p", type=float, help="sample within this probability (NeMo's default: 0.0)")
    add("-t", "--temperature", type=float, help="(NeMo's default: 1.0)")
    add(
        "-it", "--init_timeout", type=float, default=60.0, help="seconds to wait for the server (default: 60)"
    )
    add("-ol", "--output_logits", action="store_true", help="return the logits too")
    add("-os", "--output_scores", action="store_true", help="return the scores too")
    add("--api", help="the server's API, else found from it; any but NeMo's prints TTFT and TPOT")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds the server's key")
    add("--ca-file", metavar="FILE", help="a PEM file of the certificates to trust")
    add("--json", action="store_true", help="print JSON, with timings")
    args = parser.parse_args(argv)
    needs_nemo = args.url is None or args.output_logits or args.output_scores
    if args.api in (None, "auto"):
        args.api = NEMO if needs_nemo else None
    if args.api is not None and not _answers_prompts(find_api(args.api)):
        names = ", ".join(name for name in api_names() if _answers_prompts(find_api(name)))
        parser.error(f"--api must be one that answers a prompt with text: {names}")
    if args.api == NEMO and not args.model_name:
        parser.error("the following arguments are required: -mn/--model_name")
    if args.api != NEMO and (args.output_logits or args.output_scores):
        parser.error(f"only NeMo's model returns logits and scores; remove -ol and -os, or --api {args.api}")
    if args.url is None and (find_api(args.api) or Api()).default_port is None:
        parser.error(f"--api {args.api} needs -u/--url")
    if args.max_output_len < 1:
        parser.error("-mol/--max_output_len must be at least 1")
    for name in ("top_p", "temperature"):
        if not 0 <= (getattr(args, name) or 0) < 1e30:
            parser.error(f"--{name} must be a number, 0 or more")
    args.url = NEMO_URL if args.url is None else args.url
    return args


def _answers_prompts(api: Api | None) -> bool:
    return api is not None and api.has_output and api.takes == "prompt"


def main(argv: list[str]) -> int:
    args = parse(argv)
    import gevent

    from llm_users.clients.query import QueryError, query_target

    gevent.get_hub().NOT_ERROR += (KeyboardInterrupt,)  # Else the loop reports Ctrl-C as it passes it on.
    prompt = args.prompt if args.prompt_file is None else _read(args.prompt_file)
    typed = {name: value for name in NEMO_SAMPLING if (value := getattr(args, name)) is not None}
    fields = {name: getattr(args, name) for name in ("api", "url", "api_key_env", "ca_file")}
    fields |= {"model": args.model_name, "ready_timeout": args.init_timeout}
    try:
        fields |= {} if args.api else _detect(fields)
        if fields["api"] == NEMO:
            _ask_nemo(query_target(fields), prompt, NEMO_SAMPLING | typed, args)
        else:
            _stream(query_target(fields | {"params": typed}), prompt, args)
    except InputError as error:
        raise InputErrors([_with_flags(problem) for problem in error.problems]) from None
    except QueryError as error:
        if args.json:
            print(json.dumps({"error": error.name, "message": error.message}))
        _tell(f"error: {error}")
        return Exit.FELL_SHORT
    return Exit.OK


def _detect(fields: dict[str, Any]) -> dict[str, str]:
    """The API, and the URL at which it was found: NeMo's rule for the port may have been applied."""
    from llm_users.clients.detect import detect_api
    from llm_users.clients.query import query_target

    api, as_nemo = NEMO, fields["model"] or "://" not in fields["url"]
    target = query_target(fields | {"api": NEMO if as_nemo else None})
    if fields["model"]:  # These are the flags of NeMo's script, which expects Triton and waits for it itself.
        with suppress(InputError):
            api = detect_api(target.model_copy(update={"ready_timeout": 0}), expects_triton=True)
    else:
        api = detect_api(target, _tell)
    if not _answers_prompts(find_api(api)):
        raise InputError(f"The server speaks {api}, which answers no prompt. Test it with `llm-users run`.")
    if api != NEMO:
        _tell(f"The API is {api} (found from the server).")
    return {"api": api, "url": target.urls_with_secrets[0]}


def _with_flags(error: InputError) -> InputError:
    """There is no config here, so the error's place in one is left out."""
    text = rename_keys(error.advice(_FIXES), lambda key: _FLAGS.get(key, key))
    return InputError(text, in_setting=error.in_setting)


def _read(path: str) -> str:
    from llm_users.text.decoding import TextFile

    file = TextFile(path)
    prompt = file.read(PROMPT_BYTES, "a prompt. Shorten it.")
    for warning in file.warnings:
        _tell(f"warning: {warning}")
    return prompt


def _ask_nemo(target: "Target", prompt: str, sampling: dict[str, Any], args: argparse.Namespace) -> None:
    from llm_users.clients.query import ask_nemo

    extras = {"output_logits": args.output_logits, "output_scores": args.output_scores}
    answer, e2e_ms = ask_nemo(
        target, [prompt], {"max_length": args.max_output_len} | sampling | extras, _tell
    )
    if args.json:
        _print_json(answer, {"ttft_ms": None, "tpot_ms": None, "e2e_ms": e2e_ms})
    else:
        _write(f"{answer}\n")


def _stream(target: "Target", prompt: str, args: argparse.Namespace) -> None:
    from llm_users.clients import Client, check_server
    from llm_users.clients.query import query_error
    from llm_users.config.secrets import credentials

    keys, server = credentials(target), check_server(target, _tell)
    for line in (*keys.notes, *(f"warning: {warning}" for warning in keys.warnings + server.warnings)):
        _tell(line)
    client = Client(target, server, count=None)
    try:
        record = _send_and_show(client, Request(prompt, args.max_output_len), quiet=args.json)
    finally:
        client.close()
    if record.error is not None:
        raise query_error(record.error, record.message or "")
    if record.buffered:
        _tell("warning: The stream looks buffered on its way, so its timings are not the server's.")
    if args.json:
        choice = {"text": record.text} | ({"reasoning": record.reasoning} if record.reasoning else {})
        answer = {"object": "text_completion", "model": server.model, "choices": [choice]}
        _print_json(answer, {name: getattr(record, name) for name in _FIGURES})
        return
    times = (record.ttft_ms, record.tpot_ms, record.e2e_ms)
    ttft, tpot, e2e = ("-" if ms is None else f"{ms:.1f} ms" for ms in times)
    unit = "events" if record.counted_by == "events" else "tokens"
    count = f", {record.output_tokens} {unit}" if record.output_tokens else ""
    thinks = record.reasoning and record.first_answer_ms is not None
    answered = f", first answer {record.first_answer_ms:.1f} ms" if thinks else ""
    print(f"\nTTFT {ttft}{answered}, TPOT {tpot}, e2e {e2e}{count}")


def _send_and_show(client: "Client", request: Request, quiet: bool) -> "Record":
    """Print the text as it arrives. The token callback only queues it, as it runs in the event loop."""
    import gevent
    from gevent.queue import Queue

    pieces = Queue()
    sender = gevent.spawn(client.send, request, on_token=lambda text, _, kind: pieces.put((kind, text)))
    sender.link(lambda _: pieces.put(StopIteration))
    shown = None
    for kind, text in () if quiet else pieces:
        _write(text if shown in (None, kind) else f"\n\n{text}")  # Reasoning stands apart from the answer.
        shown = kind
    record: Record = sender.get()
    if not quiet and (record.text or record.ttft_ms is not None):
        _write((record.text if record.ttft_ms is None else "") + "\n")
    return record


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _print_json(answer: dict[str, Any], figures: dict[str, Any]) -> None:
    import msgspec

    # msgspec writes null for the infinite scores of tokens that top_k ruled out; json would break the format.
    encoded = msgspec.json.encode(answer | figures, enc_hook=lambda array: array.tolist()).decode()
    print(encoded if encoded.isascii() else json.dumps(json.loads(encoded)))


def _tell(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
