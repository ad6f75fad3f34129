"""`llm-users run`"""

import argparse
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm_users.cli._child import Child, child_run
from llm_users.cli._load_flags import load_parser, parse, start
from llm_users.errors import Exit, InputError
from llm_users.limits import REPEATS

_Ended = tuple[int, Path | None]
"""A run's exit status, and its folder if it has one."""


def run_parser() -> argparse.ArgumentParser:
    parser = load_parser("run", file_required=False, web=True)
    add = parser.add_argument
    add("--repeat", type=int, metavar="N", help="run N times, into DIR/1, DIR/2 and so on")
    add("--junit", metavar="FILE", help="write the verdict as JUnit XML")
    return parser


def main(argv: list[str]) -> int:
    args = parse(run_parser(), argv)
    if args.repeat is not None and not 1 <= args.repeat <= REPEATS:
        raise InputError(f"--repeat is {args.repeat}; give a number from 1 to {REPEATS}.")
    if args.repeat and (args.web or "--master" in args.locust):
        raise InputError("--repeat cannot go with --web or --master, as each repeat is a process of its own.")
    if args.junit:
        _remove_old_junit(Path(args.junit))
    parent = None
    if args.repeat:
        status, parent, ended = _repeat(args)
    else:
        status, folder = start(args)
        ended = [(status, folder)] if status or folder else []
    if args.junit or args.repeat:
        _report(ended, args.junit, parent)
    return status


def _remove_old_junit(path: Path) -> None:
    """Finds a bad path before the load, and keeps an earlier pass from standing for a run that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if str(path) != "-":
            path.write_bytes(b"")
        if path.is_file() and not path.is_symlink():
            path.unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Give --junit another path.") from None


def _repeat(args: argparse.Namespace) -> tuple[int, Path, list[_Ended]]:
    """A repeat that was never begun has the status of whatever prevented it."""
    from llm_users.metrics.answers.repeats import worst_status
    from llm_users.reports.folder.files import BYPASS
    from llm_users.reports.folder.write import claim_folder

    parent = claim_folder(args.out)
    folders: list[Path | None] = []
    statuses: list[int] = []
    signals: list[int] = []
    children: list[Child] = []

    def pass_on(number: int, _frame: Any) -> None:
        signals.append(number)
        for child in children[-1:]:
            child.process.send_signal(number)

    handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    while len(statuses) < args.repeat and not signals and Exit.BAD_INPUT not in statuses:
        number = len(statuses) + 1
        print(f"Repeat {number} of {args.repeat}", flush=True)
        # A salt of the config's would send the same text again, to a cache that is warm by then.
        own = {"out": str(parent / str(number)), "set": args.set + ["workload.salt=null"] * (number > 1)}
        with child_run(argparse.Namespace(**vars(args) | own)) as child:
            children.append(child)
            status = child.process.wait()
            statuses.append(status if status >= 0 else Exit.UNTRUSTED)  # Killed, and so incomplete.
            folders.append(child.folder)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if all(entry.name == BYPASS for entry in parent.iterdir()):
        (parent / BYPASS).unlink(missing_ok=True)
        parent.rmdir()
    status = 128 + signals[0] if signals else worst_status(statuses)
    not_begun: list[_Ended] = [(status, None)] * (args.repeat - len(statuses))
    return status, parent, [*zip(statuses, folders, strict=True), *not_begun]


def _report(ended: list[_Ended], junit: str | None, parent: Path | None) -> None:
    from llm_users.reports import console
    from llm_users.reports.exports.junit import RunEnding, runs_junit
    from llm_users.reports.folder import files
    from llm_users.reports.folder.load import read_summary

    runs = []
    for status, folder in ended:
        summary = None
        with suppress(InputError):
            summary = read_summary(folder) if folder else None
        runs.append(RunEnding(status, str(folder or ""), summary))
    if parent and len(runs) > 1:
        console.print_spread(
            [run.summary for run in runs if run.summary], [not run.status for run in runs], parent
        )
    if runs:
        files.export((junit, lambda: runs_junit(runs)))
