"""`llm-users tune`: measure every cell, then the leaders again, and name the best."""

import argparse
import re
import signal
from pathlib import Path
from typing import Any

from llm_users.cli.tune import folder as store
from llm_users.cli.tune.measure import measure, tell
from llm_users.cli.tune.plan import Planned, plan
from llm_users.cli.tune.server import refuse_used_port
from llm_users.errors import Exit, InputError
from llm_users.metrics.answers.tune.contest import FINALISTS, contests, next_cell
from llm_users.metrics.answers.tune.result import TuneResult, result_of
from llm_users.reports.console import print_tune
from llm_users.reports.folder import files
from llm_users.reports.folder.write import claim_folder
from llm_users.reports.html.tune import render_tune
from llm_users.reports.text.tune import outcome_of
from llm_users.text.safe import printable
from llm_users.text.wording import duration, plural


def _next_folder(out: Path, planned: Planned) -> Path:
    """Found by its digest, as a cell gets another name when other values are added."""
    count, words = len(planned.cell.runs), re.sub(r"[^A-Za-z0-9.=]+", "_", planned.cell.name)[:80]
    first = min(out.glob(f"*-{planned.digest}"), default=out / f"{words}-{planned.digest}")
    return first.with_name(f"{first.name}.{count + 1}") if count else first


def _resume(out: Path, cells: list[Planned]) -> None:
    """If no server ever started, the fault was not in the values, and may have been put right since."""
    if any(store.read_result(_next_folder(out, each)) for each in cells):
        for each in cells:
            while run := store.finished_run(_next_folder(out, each), each.config.target.ready_timeout):
                each.cell.add(run)


def _announce(cells: list[Planned]) -> None:
    print(f"{plural(len(cells), 'cell')}:")
    for number, each in enumerate(cells, 1):
        failed = next((run.folder for run in each.cell.runs if run.failure), None)
        note = f"its server failed; to try again, delete {failed}" if failed else "measured before"
        print(f"{number:>4}  {each.cell.name}{f'  ({note})' * bool(each.cell.runs)}")
    left = [each.seconds for each in cells if not each.cell.runs]
    if not left:
        return
    starts = f", and {plural(len(left), 'start')} of the server" * bool(cells[0].command)
    known = [seconds for seconds in left if seconds]
    load = f"about {duration(sum(known))} of load" if known == left else "as long as the requests take"
    again = f" Then the leaders, usually 2 to {FINALISTS}, are measured again." * (len(cells) > 1)
    print(f"Expected time: {load}{starts}.{again}", flush=True)


def _save(out: Path, planned: list[Planned], complete: bool) -> TuneResult:
    cells = [each.cell for each in planned]
    groups = contests(cells)
    result = result_of(cells, groups, complete)
    files.write_whole(out / files.TUNE, files.json_text(result))
    files.write_whole(out / files.REPORT, render_tune(result, groups))
    if complete:
        print_tune(result, groups, out / files.REPORT)
    return result


def _measure_all(out: Path, planned: list[Planned], args: argparse.Namespace, lock: int) -> None:
    cells = [each.cell for each in planned]
    while cell := next_cell(cells):
        _save(out, planned, complete=False)
        own = planned[index := cells.index(cell)]
        print(f"Cell {index + 1} of {len(cells)}{', again' * bool(cell.runs)}: {cell.name}", flush=True)
        cell.add(run := measure(own, _next_folder(out, own), args, lock))
        print(f"  {printable(outcome_of(run))}", flush=True)
        if own.command:
            refuse_used_port(own.config.target, after_stop=True)


class _Signalled(KeyboardInterrupt):
    pass


def _stop(number: int, _frame: Any) -> None:
    raise _Signalled(number)


def tune(args: argparse.Namespace) -> int:
    planned = plan(args)
    out = Path(args.out).expanduser() if args.out else claim_folder(None)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    try:
        with store.locked(out) as lock:
            _resume(out, planned)
            for each in planned:
                if each.command and not each.cell.runs:
                    refuse_used_port(each.config.target)
            _announce(planned)
            _measure_all(out, planned, args, lock)
            return _save(out, planned, complete=True).exit_status or Exit.OK
    except _Signalled as stop:
        tell(f"The tune was interrupted. To go on from here, run it again with --out {out}")
        return 128 + int(stop.args[0])
    except OSError as error:
        fix = "Put that right and run the tune again, or name another folder with --out."
        raise InputError(f"cannot write the tune's results in {out}: {error.strerror}.", fix) from None
