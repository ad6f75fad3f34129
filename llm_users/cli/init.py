"""`llm-users init`: a commented config and a locustfile, filled in from the server."""

import sys
import textwrap
from itertools import count
from pathlib import Path

from llm_users.cli import command_parser
from llm_users.clients import ServerInfo, check_server
from llm_users.clients.detect import TRITON_APIS, detect_api
from llm_users.config import Target, can_use, load_config, parse_setting
from llm_users.config.target import AUTO
from llm_users.config.yaml_text import write_yaml
from llm_users.datatypes.api import api_names
from llm_users.errors import Exit, InputError
from llm_users.text.safe import printable

CONFIG = Path("load-test.yaml")
LOCUSTFILE = Path("locustfile.py")
USER_CLASS = "from llm_users import LLMUser\nclass Model(LLMUser): pass\n"
TEMPLATE_TOKENS = 50
"""Tokens left free in a prompt for the chat template and special tokens."""

_TEXT = """\
# Run it with `llm-users run {name}`; add --web for Locust's web UI.
# `llm-users schema` describes every key.
target:
{apis}
{target}

# tokenizer: openai-community/gpt2  # a hub name, a folder or a tokenizer.json; default: the model's

workload:{limits}
{workload}

load:
  users: 8  # each waits for its reply; or `rate: 2` requests a second, however slow the server is
  duration: 60s

# A run that misses these ends with status 1.
# slo: {{{bounds}, max_error_rate: 0.01}}
"""
_TARGET_HINTS = {
    "model": "my-model  # asked of the server where left out",
    "api_key_env": "MY_KEY  # the variable that holds the key, never the key itself",
    "params": "{temperature: 0.7}  # sent as they are",
}


def main(argv: list[str]) -> int:
    parser = command_parser("init")
    parser.epilog = f"It writes {CONFIG} and {LOCUSTFILE} in the current folder, and overwrites nothing."
    parser.add_argument(
        "server", nargs="?", metavar="URL", help="a server to ask for its API, model and limits"
    )
    parser.add_argument("--url", help="the same as URL")
    parser.add_argument("--api", help="the server's API, where it cannot be detected or has several")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="target.KEY=VALUE",
        help="what it takes to reach the server, such as target.api_key_env=MY_KEY",
    )
    args = parser.parse_args(argv)
    if args.server and args.url:
        raise InputError("The URL is given twice. Keep one.")
    flags = {"target.api": args.api, "target.url": args.server or args.url}
    settings = dict(map(parse_setting, args.set)) | {key: value for key, value in flags.items() if value}
    if other := [key for key in settings if not key.startswith("target.")]:
        raise InputError(f"init sets only keys of target. Write {other[0]} in {CONFIG} afterwards.")

    if "target.url" in settings:
        target = load_config(None, settings, detect=_detect).target
        server = check_server(target, _tell)
    else:
        usual = "grpc://localhost:8001" if args.api in TRITON_APIS else "http://localhost:8080"
        target, server = load_config(None, settings | {"target.url": usual}).target, ServerInfo()
    for warning in server.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)

    names = (CONFIG.with_stem(f"{CONFIG.stem}-{n}") if n > 1 else CONFIG for n in count(1))
    config = next(name for name in names if _create(name, _config_text(name, target, server)))
    about = f"{target.api} at {target.url}" + (f", model {server.model}" if server.model else "")
    print(printable(f"Wrote {config}: {about}."))
    is_new = _create(LOCUSTFILE, USER_CLASS)
    print(f"Wrote {LOCUSTFILE}." if is_new else f"Kept the {LOCUSTFILE} that is there.")
    print(f"\nNext: llm-users run {config}\n  or: locust --llm-config {config}")
    return Exit.OK


def _tell(line: str) -> None:
    print(line, file=sys.stderr)


def _detect(_name: str, target: Target) -> str:
    """TGI has OpenAI's routes too, and a new config gets those where the URL points at them."""
    api = detect_api(target, _tell)
    return "openai-chat" if api == "tgi" and target.url.rstrip("/").endswith("/v1") else api


def _config_text(name: Path, target: Target, server: ServerInfo) -> str:
    given = target.model_dump(mode="json", exclude_defaults=True)
    named = {"model": server.model} if server.model and not server.exact_model else {}
    keys = {"api": target.api, "url": target.url} | named | given
    lines = write_yaml(keys).splitlines()
    lines += [f"# {key}: {hint}" for key, hint in _TARGET_HINTS.items() if key not in keys]
    if target.api == AUTO:  # With no server to ask, the workload is one that any text model takes.
        target = target.model_copy(update={"api": "tgi"})

    total = server.max_total_tokens
    output = (max(1, min(150, total // 4)) if total else 150) if can_use(target, "output_tokens") else 0
    limits = {"in a prompt": server.max_input_tokens, "with the answer": total}
    stated = " and ".join(f"{tokens} tokens {what}" for what, tokens in limits.items() if tokens)
    room = min(server.max_input_tokens or sys.maxsize, total - output if total else sys.maxsize)
    room //= 2 if target.description.takes == "query and texts" else 1
    longest = max(1, min(850 if output else 256, max(room - TEMPLATE_TOKENS, room // 2)))
    mean, stddev, shortest = (max(1, tokens * longest // 850) for tokens in (550, 150, 250))
    bell = f"mean: {mean}, stddev: {stddev}, min: {shortest}, max: {longest}"
    workload = {
        "input_tokens": f"input_tokens: {{dist: normal, {bell}}}",
        "output_tokens": f"output_tokens: {output}",
        "turns": "# turns: 4  # conversations, each turn with the history so far",
        "batch": "batch: 16  # texts in a request, each of input_tokens",
        "tools": "# tools: tools.json  # in OpenAI's chat form; a call is answered in the next turn",
        "images": "# images: {count: 1, width: 768, height: 512}",
        "audio": ("# " if output else "") + "audio: {seconds: 10}",
    }
    return _TEXT.format(
        name=name,
        apis=textwrap.indent(
            textwrap.fill(", ".join([AUTO, *api_names()]), 96, break_on_hyphens=False), "  # "
        ),
        workload="\n".join(f"  {line}" for key, line in workload.items() if can_use(target, key)),
        target="\n".join(f"  {line}" for line in lines),
        limits=f"\n  # The server takes up to {stated}." if stated else "",
        bounds="ttft_ms: 500, tpot_ms: 50" if target.streams else "e2e_ms: 10000",
    )


def _create(path: Path, text: str) -> bool:
    """False if the file is there already."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Run init in another folder.") from None
    return True
