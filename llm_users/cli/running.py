"""`llm_users.run`: a load test from a notebook, a script or pytest."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import IO, Any

import msgspec

from llm_users.cli._child import child_run
from llm_users.cli._load_flags import load_parser, parse
from llm_users.datatypes.untyped import UserData, WireObject
from llm_users.errors import Exit, InputError
from llm_users.reports.folder import read_records
from llm_users.reports.folder.load import read_summary

_NOT_STORED = ("text", "reasoning", "tool_calls", "body", "gaps")


@dataclass(frozen=True)
class Result:
    exit_status: int
    """As `llm-users run` would end: 0, 1 where the server fell short, or 3 where the run is untrusted."""
    folder: Path
    summary: WireObject = field(repr=False)
    """The content of summary.json."""

    def records(self) -> list[WireObject]:
        """One dict for each request, as `pandas.DataFrame` takes them. `gaps_ms` holds its token gaps."""
        return [
            {key: value for key, value in msgspec.structs.asdict(record).items() if key not in _NOT_STORED}
            | {"gaps_ms": record.gaps_ms.tolist()}
            for batch in read_records(self.folder)
            for record in batch
        ]


def run(
    config: str | os.PathLike[str] | UserData,
    *,
    out: str | os.PathLike[str] | None = None,
    flags: Sequence[str] = (),
) -> Result:
    """Run a config, given as a file or a dict, in a child process. Raises InputError for bad input.

    `flags` are those of `llm-users run` and Locust, such as `["-f", "locustfile.py", "--processes", "2"]`.
    """
    if isinstance(flags, str) or not isinstance(config, Mapping | str | os.PathLike):
        raise InputError("run() takes a config's path or a dict, and `flags` as a list of words.")
    parser = load_parser("run", file_required=False)
    try:
        args = parse(parser, [str(word) for word in flags])
    except SystemExit:
        raise InputError("`flags` are not those of `llm-users run`; see the message above.") from None
    args.file = None if isinstance(config, Mapping) else os.fspath(config)
    args.out = args.out if out is None else os.fspath(out)

    last_lines: list[str] = []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    with child_run(
        args, _plain(config) if isinstance(config, Mapping) else {}, env=environment, **pipes
    ) as child:
        copies = [
            Thread(target=_copy, args=(child.process.stdout, sys.stdout, None), daemon=True),
            Thread(target=_copy, args=(child.process.stderr, sys.stderr, last_lines), daemon=True),
        ]
        for thread in copies:
            thread.start()
        status, folder, error = child.process.wait(), child.folder, child.error
    for thread in copies:
        thread.join(5)
    if status == Exit.BAD_INPUT:
        # Without an error of ours, Locust has refused a flag or a locustfile has raised.
        raise InputError(error or "".join(last_lines).strip())
    if folder is None:
        raise RuntimeError(f"The run ended with status {status} and no results.\n{''.join(last_lines)}")
    return Result(status, folder, msgspec.to_builtins(read_summary(folder)))


def _plain(config: UserData) -> UserData:
    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping | range):
            return dict(value) if isinstance(value, Mapping) else list(value)
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
            return value.tolist()
        raise InputError(f"the config holds a {type(value).__name__}. Use text, numbers, lists and dicts.")

    plain = {str(key): value for key, value in msgspec.to_builtins(config, enc_hook=convert).items()}
    # As `--url` and `--api` would give them, which is how a User class learns of them.
    target = plain.pop("target") if isinstance(plain.get("target"), dict) else {}
    return plain | {f"target.{key}": value for key, value in target.items()}


def _copy(source: IO[str], sink: IO[str], kept: list[str] | None) -> None:
    """Copy the child's output, as a notebook shows only what goes through `sys.stdout` and `sys.stderr`."""
    with source:
        for line in source:
            sink.write(line)
            if kept is not None:
                kept[:] = [*kept[-19:], line]
