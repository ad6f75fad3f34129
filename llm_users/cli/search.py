"""`llm-users search`"""

from llm_users.cli._load_flags import load_parser, start


def main(argv: list[str]) -> int:
    return start(load_parser("search", file_required=True), argv, search=True)
