"""`llm-users run`"""

from llm_users.cli._load_flags import load_parser, start


def main(argv: list[str]) -> int:
    parser = load_parser("run", file_required=False)
    parser.add_argument("--web", action="store_true", help="serve Locust's web UI, and start from its form")
    return start(parser, argv)
