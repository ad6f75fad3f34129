"""The flags that `run` and `search` share, and how they reach Locust."""

import argparse
from typing import Any

from llm_users.cli import command_parser


def load_parser(command: str, file_required: bool) -> argparse.ArgumentParser:
    parser = command_parser(command)
    parser.epilog = (
        "Any other flag goes to Locust, such as -u 8, -t 30s, --csv PREFIX, -f LOCUSTFILE, or "
        "--master --expect-workers 4 --master-bind-host 0.0.0.0. Put FILE before them."
    )
    parser.add_argument("--out", metavar="DIR", help="where to write the results (results/<timestamp>)")
    parser.add_argument("--url", help="the server; the same as --set target.url=URL")
    parser.add_argument("--api", help="the server's API; the same as --set target.api=API")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting, such as load.users=8",
    )
    parser.add_argument("--processes", metavar="N", help="send from N processes; -1 for one a core")
    parser.add_argument("file", metavar="FILE", nargs=None if file_required else "?", help="the YAML config")
    return parser


def start(parser: argparse.ArgumentParser, argv: list[str], search: bool = False) -> int:
    # Left to itself, argparse would take the value of a Locust flag for FILE.
    ours, theirs = _split(parser, argv)
    args = parser.parse_args(ours)

    from llm_users.plugin.launch import launch  # isort: skip  (Locust patches the process, so it goes first)
    from llm_users.config import parse_setting

    overrides: dict[str, Any] = dict(map(parse_setting, args.set))
    overrides |= {f"target.{key}": value for key in ("url", "api") if (value := getattr(args, key))}
    theirs += ["--processes", args.processes] if args.processes else []
    web = getattr(args, "web", False)
    return launch(
        overrides, config_file=args.file, out=args.out, locust_args=theirs, web=web, search=search
    ).status


def _split(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[list[str], list[str]]:
    """A word belongs to the flag before it, unless it is a YAML file that the flag cannot mean."""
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
    return ours, theirs
