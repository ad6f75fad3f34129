"""The `llm-users` command. Each subcommand is a module with `main(argv) -> int`, imported when called."""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module

from llm_users import __version__
from llm_users.cli._stdout import flush_stdout, guard_stdout
from llm_users.errors import Exit, InputError
from llm_users.heap import reuse_memory
from llm_users.text.safe import printable

COMMANDS = {
    "demo": "a short run against the simulator, with a report; needs no network",
    "init": "write a commented config and a locustfile",
    "import": "turn production's logs, spans or metrics into a config and a trace",
    "run": "run a load test",
    "worker": "send load for a master; needs no files",
    "search": "find the highest load that a server holds, and plan replicas",
    "tune": "try a server with other flags, and name the best beyond noise",
    "compare": "say whether it got slower, beyond noise",
    "report": "build a run's reports again, or show runs side by side or over time",
    "prompts": "show what would be sent",
    "query": "send one query, with the flags of NeMo's query_inframework_hf.py",
    "llmperf": "run with the flags and result files of llmperf",
    "simulate": "serve as a stand-in for TGI, Triton and OpenAI-compatible servers",
    "schema": "print the config's JSON Schema, for editors",
}


def command_parser(name: str) -> argparse.ArgumentParser:
    """The parser to which a subcommand adds its flags."""
    about = COMMANDS[name]
    return argparse.ArgumentParser(
        prog=f"llm-users {name}", description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False
    )


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="llm-users",
        description="Load-test LLM servers.\n\ncommands:\n"
        + "\n".join(f"  {name:<10}{about}" for name, about in COMMANDS.items()),
        epilog="`llm-users COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"llm-users {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    command = parser.parse_args(argv[:1] or ["--help"]).command
    return run_command(lambda: import_module(f"{__name__}.{command}").main(argv[1:]))


def run_command(command: Callable[[], int]) -> int:
    """Gives the exit status, and shows bad input without a traceback."""
    guard_stdout()
    reuse_memory()
    try:
        status = command()
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        return Exit.SIGINT
    return flush_stdout(status)
