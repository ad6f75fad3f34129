"""The flags that `run` and `search` share, and how they reach Locust."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from llm_users.cli import command_parser
from llm_users.datatypes.untyped import UserData

if TYPE_CHECKING:
    from llm_users.plugin.launch import Launched


def load_parser(command: str, file_required: bool, web: bool = False) -> argparse.ArgumentParser:
    parser = command_parser(command)
    parser.epilog = (
        "Any other flag goes to Locust, such as -u 8, -t 30s, --csv PREFIX, -f LOCUSTFILE, or "
        "--master --expect-workers 4 --master-bind-host 0.0.0.0. Put FILE before them."
    )
    add = parser.add_argument
    add("--out", metavar="DIR", help="where to write the results (results/<timestamp>)")
    add("--url", help="the server; the same as --set target.url=URL")
    add("--api", help="the server's API, else found from it; the same as --set target.api=API")
    add("--label", help="names the run in every report; the same as --set label=LABEL")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key, as in load.users=8")
    add(
        "--processes",
        metavar="N",
        type=_processes,
        help="auto (the default without -f), N workers, or 0 for none",
    )
    add("--allow-untrusted", action="store_true", help="warn of an untrusted run, instead of status 3")
    if web:
        add("--web", action="store_true", help="serve Locust's web UI, and start from its form")
    add("file", metavar="FILE", nargs=None if file_required else "?", help="the YAML config")
    return parser


def _processes(text: str) -> str:
    if text not in ("auto", "-1") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give auto or a number of workers, not {text!r:.40}")
    return text


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Our flags, and Locust's as `locust`.

    Left to itself, argparse would take the value of a Locust flag for FILE. Here a word belongs to the flag
    before it, unless it is a YAML file that the flag cannot mean.
    """
    ours: list[str] = []
    theirs: list[str] = []
    side, previous = ours, ""
    for word in argv:
        is_flag = word.startswith("-") and not word[1:].isdigit() and word != "-"
        if is_flag:
            side = ours if word.partition("=")[0] in parser._option_string_actions else theirs
        is_file = not is_flag and word.lower().endswith((".yaml", ".yml")) and not previous.endswith("config")
        (ours if is_file else side).append(word)
        previous = word
    return parser.parse_args(ours, argparse.Namespace(locust=theirs))


def start(args: argparse.Namespace, search: bool = False) -> tuple[int, Path | None]:
    """Run in this process. Gives the status and the results folder."""
    launched = launch_with_flags(args, {}, search)
    return launched.status, launched.folder


def launch_with_flags(args: argparse.Namespace, config: UserData, search: bool = False) -> "Launched":
    """The flags are laid over `config`."""
    from llm_users.plugin.launch import launch  # isort: skip  (Locust patches the process, so it goes first)
    from llm_users.config import parse_setting

    flags = {"target.url": args.url, "target.api": args.api, "label": args.label}
    overrides = {**config, **dict(map(parse_setting, args.set))}
    return launch(
        overrides | {key: value for key, value in flags.items() if value},
        config_file=args.file,
        out=args.out,
        locust_args=args.locust,
        processes=args.processes,
        web=getattr(args, "web", False),
        search=search,
        allow_untrusted=args.allow_untrusted,
    )
