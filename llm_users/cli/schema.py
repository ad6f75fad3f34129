"""`llm-users schema`: the config's JSON Schema, or its reference page."""

import json

from llm_users.cli import command_parser
from llm_users.errors import Exit


def main(argv: list[str]) -> int:
    parser = command_parser("schema")
    parser.add_argument("--markdown", action="store_true", help="print the reference page instead")
    args = parser.parse_args(argv)

    from llm_users.config.reference import json_schema, markdown

    print(markdown().rstrip() if args.markdown else json.dumps(json_schema(), indent=2))
    return Exit.OK
