"""What a run shows in the terminal."""

import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import gevent
from locust.env import Environment

from llm_users.datatypes.figures import MAIN, label_of
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.summary import Summary
from llm_users.plugin.master.lifecycle import State, Status
from llm_users.plugin.master.run import Run
from llm_users.plugin.ui import state
from llm_users.reports.console import print_summary
from llm_users.reports.live import WINDOW, TokenRate
from llm_users.text.safe import printable
from llm_users.text.wording import number

_CLEAR_LINE = "\r\x1b[K"
_REDRAW = 1.0
_PIPED_EVERY = 5.0


def _show(text: str) -> None:
    """A terminal or a pipe that has closed must not end the run."""
    with suppress(OSError):
        print(end=text, file=sys.stderr, flush=True)


class _Plain(logging.Handler):
    """Log lines without Locust's time and host, clear of the progress line."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        clear = _CLEAR_LINE if sys.stderr.isatty() else ""
        _show(f"{clear}{label}{printable(self.format(record))}\n")


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


def _progress(status: Status, run: Run, tokens: TokenRate) -> list[str]:
    """The state, the counts so far, and the means of the last seconds. What matters most comes first."""
    described, elapsed = state.describe(status, run), run.now() - run.info.start
    counts, recent = run.tally.counts, run.tally.recent(WINDOW)
    title = "" if status.state is State.RUNNING else described.title
    parts = [state.clock(int(elapsed)), title, described.alarm, *described.facts]
    if status.state in state.SENDING:
        parts.append(f"{run.in_flight:,} open")
    if status.state is not State.WARMING_UP:
        parts += [f"{counts.ok:,} ok", f"{counts.failures:,} failed"]
    parts += [
        f"{label_of(name)} {number(stats.mean)} ms" for name in MAIN if (stats := recent.metrics[name])
    ][:2]
    if output := tokens.add(elapsed, run.tokens_arrived):
        parts.append(f"{number(output)} tok/s")
    return [part for part in parts if part]


class Terminal:
    """Under plain `locust`, our summary follows Locust's output. Under `llm-users`, only ours is shown."""

    def __init__(self, environment: Environment, from_our_command: bool) -> None:
        assert environment.parsed_options
        self._options = options = environment.parsed_options
        self._plain = from_our_command and options.headless and not options.print_stats
        self._held: tuple[Summary, Path, SearchResult | None] | None = None
        self.errors: list[str] = []
        """The errors that were shown."""
        self.status: Callable[[], Status] = Status
        environment.events.quit.add_listener(self._release)
        for name, logger in logging.root.manager.loggerDict.items():
            if name.startswith("llm_users.") and isinstance(logger, logging.Logger):
                logger.addFilter(_made_printable)
        if self._plain:
            options.only_summary = True
            logging.getLogger("locust.stats_logger").disabled = True
        if self._plain and not options.logfile and options.loglevel == "WARNING":
            ours = logging.getLogger("llm_users")
            ours.handlers, ours.propagate = [_Plain()], False
            ours.setLevel(logging.INFO)

    def error(self, message: str) -> None:
        self.errors.append(printable(message))
        _show(f"error: {self.errors[-1]}\n")

    @contextmanager
    def progress(self, run: Run) -> Iterator[None]:
        drawer = gevent.spawn(self._draw, run) if self._plain else None
        try:
            yield
        finally:
            if drawer is not None:
                drawer.kill()
                _show(_CLEAR_LINE if sys.stderr.isatty() else "")

    def _draw(self, run: Run) -> None:
        live, tokens = sys.stderr.isatty(), TokenRate()
        while True:
            gevent.sleep(_REDRAW if live else _PIPED_EVERY)
            parts = _progress(self.status(), run, tokens)
            while live and len(parts) > 1 and len("  ".join(parts)) >= shutil.get_terminal_size().columns:
                parts.pop()
            line = printable("  ".join(parts))
            _show(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1] if live else line + "\n")

    def summary(self, summary: Summary, path: Path, search: SearchResult | None) -> None:
        """Print the summary. In a headless run it is held until Locust has printed its own tables."""
        self._held = summary, path, search
        if not self._options.headless:
            self._release()

    def _release(self, **_: Any) -> None:
        held, self._held = self._held, None
        if held:
            # With --json, standard output is for a program to read.
            # rich answers a closed pipe with SystemExit, which would replace the run's status.
            with (
                suppress(OSError, SystemExit),
                redirect_stdout(sys.stderr if self._options.json else sys.stdout),
            ):
                print_summary(*held)
