"""`llm-users search`"""

from llm_users.cli._load_flags import load_parser, parse, start


def main(argv: list[str]) -> int:
    status, _ = start(parse(load_parser("search", file_required=False, web=True), argv), search=True)
    return status
