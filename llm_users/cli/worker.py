"""`llm-users worker`"""

from llm_users.cli import command_parser


def main(argv: list[str]) -> int:
    parser = command_parser("worker")
    parser.epilog = "Any other flag goes to Locust. Keys are read from this process's own environment."
    parser.add_argument("--master-host", metavar="HOST", help="where the master runs (127.0.0.1)")
    parser.add_argument("--master-port", metavar="PORT", help="the master's port (5557)")
    parser.add_argument("--processes", metavar="N", help="start N workers; -1 for one a core")
    parser.parse_known_args(argv)  # For --help: these are Locust's own flags.

    from llm_users.plugin.launch import launch_worker

    return launch_worker(argv)
