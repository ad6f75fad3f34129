"""The runs that are stored under one folder. No link is followed, so nothing outside it is read."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llm_users.config import load_config
from llm_users.errors import InputError
from llm_users.limits import MIB, REPEATS, STORED_DEPTH, STORED_FOLDERS, SUMMARY_BYTES, TREND_RUNS
from llm_users.metrics.answers.differences import Result
from llm_users.reports.folder.files import CONFIG, DATA, REPORT, REQUESTS, RUN, SEARCH, SUMMARY, TUNE
from llm_users.reports.folder.load import read_search, repeats_in, stored_summary


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _is_a_run(entries: list[os.DirEntry[str]]) -> bool:
    return any(entry.name in (REQUESTS, SUMMARY, RUN) for entry in entries)


@dataclass(frozen=True)
class Store:
    """A run's name is the path of its folder from `root`, which lasts as long as the folder does."""

    root: Path
    only: str = ""
    """Where set, of the folders in `root` only this one counts, and those that were numbered after it."""

    @classmethod
    def of_output(cls, out: str | None) -> "Store":
        """Where `claim_folder` puts the runs of a process that was given this `--out`."""
        if not out:
            return cls(Path("results"))
        first = Path(out).expanduser()
        first = first.resolve() if first.name in ("", "..") else first
        return cls(first.parent, first.name)

    def _may_enter(self, parts: tuple[str, ...]) -> bool:
        if len(parts) > STORED_DEPTH or parts[-1] == "..":
            return False
        if self.only and not re.fullmatch(rf"{re.escape(self.only)}(-\d+)?", parts[0]):
            return False
        # The operator named `only`, so that may be a link, as `root` may.
        return parts == (self.only,) or not os.path.islink(self.root.joinpath(*parts))  # noqa: PTH114

    def names(self) -> Iterator[str]:
        """Of the runs, whole or not. Later names come first, so that a limit leaves out the oldest."""
        waiting: deque[tuple[str, ...]] = deque([()])
        for _ in range(STORED_FOLDERS):
            if not waiting:
                return
            parts = waiting.popleft()
            entries = _entries(self.root.joinpath(*parts))
            if parts and _is_a_run(entries):
                yield "/".join(parts)
                continue
            inside = [(*parts, entry.name) for entry in entries if os.path.isdir(entry)]  # noqa: PTH112
            waiting += sorted(filter(self._may_enter, inside), reverse=True)

    def name_of(self, folder: Path) -> str | None:
        return folder.relative_to(self.root).as_posix() if folder.is_relative_to(self.root) else None

    def folder(self, name: str) -> Path:
        """The folder of a run, none of whose files is a link. Raises InputError."""
        parts = PurePosixPath(name).parts
        inside = parts and not re.search(r"^/|\\|\0", name)
        inside = inside and all(self._may_enter(parts[: end + 1]) for end in range(len(parts)))
        entries = _entries(self.root / name) if inside else []
        if not _is_a_run(entries):
            raise InputError("There is no such run.", "Choose one from the list of runs.")
        if links := [each.name for each in entries if each.name in (REPORT, *DATA) and each.is_symlink()]:
            raise InputError(f"{links[0]} is a link, which is not followed.", "Copy the file in its place.")
        return self.root / name

    def files(self, name: str) -> dict[str, os.stat_result]:
        """Those of a run's own files that it has. Raises InputError."""
        folder, found = self.folder(name), {}
        for file in (REPORT, *DATA):
            with suppress(OSError):
                if (folder / file).is_file():
                    found[file] = (folder / file).stat()
        return found

    def read(self, name: str) -> Result:
        """A run as it was summed up when it ended, without its config. Raises InputError."""
        files, folder = self.files(name), self.root / name
        if any(files[each].st_size > SUMMARY_BYTES for each in (SUMMARY, SEARCH) if each in files):
            raise InputError(f"Its summary is over {SUMMARY_BYTES // MIB} MiB, the limit.", "Restore it.")
        summary = stored_summary(folder)
        if summary is None or not 0 <= summary.start < 1e11:
            can_rebuild = REQUESTS in files and CONFIG in files
            fix = (
                f"If the run has ended, llm-users report {folder} writes one."
                if can_rebuild
                else "Restore it."
            )
            raise InputError(f"It has no whole {SUMMARY}.", fix)
        return Result(name, summary, search=read_search(folder))


def holds_a_series(folder: Path) -> bool:
    """Whether its runs are neither repeats nor a tune's. A number too high for a repeat is a date."""
    entries = _entries(folder)
    if _is_a_run(entries) or any(entry.name == TUNE for entry in entries):
        return False
    return all(int(each.name) > REPEATS for each in repeats_in(folder)) and any(Store(folder).names())


def read_series(names: Sequence[str]) -> tuple[list[Result], list[str]]:
    """The runs in the named folders, each with its config, and a warning for each that is left out."""
    places: dict[Path, tuple[Store, str]] = {}
    for name in names:
        store = Store.of_output(name) if _is_a_run(_entries(Path(name))) else Store(Path(name))
        if not (inside := [store.only] if store.only else list(store.names())):
            raise InputError(f"{name} holds no run.", "Name a folder of runs, such as results.")
        places |= {(store.root / each).resolve(): (store, each) for each in inside}
    runs, warnings = [], []
    for store, name in places.values():
        try:
            runs.append((store.read(name), store.root / name / CONFIG))
        except InputError as error:
            warnings.append(f"{name} is left out: {error}")
    runs.sort(key=lambda run: -run[0].summary.start)
    if len(runs) > TREND_RUNS:
        warnings.append(f"Only the newest {TREND_RUNS:,} of the {len(runs):,} runs are shown.")
    found = []
    for run, config in runs[:TREND_RUNS]:
        try:
            found.append(run._replace(config=load_config(config, any_api=True)) if config.is_file() else run)
        except InputError as error:
            warnings.append(f"{run.name} is left out: {error}")
    if not found:
        raise InputError(f"no run can be read. {warnings[0]}")
    return found, warnings
