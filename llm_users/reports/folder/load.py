"""Reading a results folder back."""

import glob
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import msgspec

from llm_users.config import Config, load_config
from llm_users.datatypes.run_info import Phase, RunInfo
from llm_users.datatypes.untyped import WireObject
from llm_users.errors import InputError
from llm_users.metrics.answers.differences import Result
from llm_users.metrics.answers.search import SearchResult
from llm_users.metrics.server import GpuSample, History, ServerSample
from llm_users.metrics.summary import FORMAT, Summary
from llm_users.metrics.tally import Tally
from llm_users.reports.folder import read_flows, read_records, upgrade
from llm_users.reports.folder.files import (
    BYPASS,
    CONFIG,
    FLOWS,
    GPUS,
    REQUESTS,
    RUN,
    SEARCH,
    SERVER,
    SUMMARY,
    read_lines,
)
from llm_users.text.safe import one_line

S = TypeVar("S", ServerSample, GpuSample)

_MOST_STAGES = 10_000
_WRONG_SHAPE = (msgspec.ValidationError, KeyError, TypeError, AttributeError)


def _read_json(path: Path) -> WireObject | None:
    """None if the file is missing or empty. One of a later format is refused."""
    if not path.is_file() or not (text := b"\n".join(read_lines(path)).strip()):
        return None
    try:
        content = msgspec.json.decode(text, type=WireObject)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {one_line(str(error))}. Restore it, or delete it.") from None
    if content.get("format", FORMAT) != FORMAT:
        raise InputError(
            f"{path} is in format {one_line(str(content['format']), 20)}, and this version of llm-users "
            f"reads format {FORMAT}. It was written by a newer version: upgrade llm-users."
        )
    return content


def read_search(folder: Path) -> SearchResult | None:
    stored = _read_json(folder / SEARCH)
    try:
        return None if stored is None else upgrade.search(stored)
    except _WRONG_SHAPE:
        raise InputError(
            f"{folder / SEARCH} is not the result of a search. Restore it, or delete it."
        ) from None


def stored_summary(folder: Path) -> Summary | None:
    """summary.json as it was written, with its findings. None if it is missing or not whole."""
    stored = _read_json(folder / SUMMARY)
    try:
        return None if stored is None else upgrade.summary(stored)
    except _WRONG_SHAPE:
        return None


def _read_samples(path: Path, kind: type[S]) -> Iterator[S]:
    """A bad line is passed over, like a scrape that failed."""
    for line in read_lines(path) if path.is_file() else ():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield msgspec.json.decode(line, type=kind)


def read_server_samples(folder: Path) -> list[ServerSample]:
    """Thinned as they were in the run."""
    history = History[ServerSample]()
    for sample in _read_samples(folder / SERVER, ServerSample):
        history.add(sample)
    return history.samples


def _planned_stages(config: Config, start: float) -> list[Phase]:
    stages = config.load.stages
    edges = list(accumulate((stage.duration for stage in stages), initial=start))
    return [
        Phase(start=begin, end=end, users=stage.users, rate=stage.rate, to=stage.to, judge=stage.judge)
        for stage, begin, end in zip(stages, edges, edges[1:], strict=False)
    ]


def _recover(folder: Path, config: Config, run: RunInfo | None) -> RunInfo:
    """Work out from the config and the records what a lost or stale run.json does not say."""
    began, spans, definitions = math.inf, dict[int, tuple[float, float]](), 1
    for batch in read_records(folder):
        for record in batch:
            began = min(began, record.start - record.elapsed)
            definitions = max(definitions, upgrade.definitions_of(record))
            if record.stage is not None and record.stage < _MOST_STAGES:
                first, last = spans.get(record.stage, (record.start, record.start))
                spans[record.stage] = min(first, record.start), max(last, record.start)
    if run is None:
        start, load = began if math.isfinite(began) else 0.0, config.load
        run = RunInfo(start=start, measured_from=start + load.warmup, definitions=definitions)
        run.warnings.append(
            f"{RUN} is missing, so the measured time was worked out from the config and records."
        )
        if load.stages:
            run.measured_to = run.measured_from + sum(stage.duration for stage in load.stages)
        elif not spans and load.duration:
            run.measured_to = run.measured_from + load.duration
    planned = _planned_stages(config, run.measured_from)
    for index in range(len(run.stages), max(spans, default=-1) + 1):
        begin = run.stages[-1].end or run.stages[-1].start if run.stages else run.measured_from
        first, last = spans.get(index, (begin, begin))
        run.stages.append(planned[index] if index < len(planned) else Phase(start=first, end=last))
    return run


def load(path: str | Path) -> Tally:
    """Tally a results folder again from its records, however the run ended."""
    folder = results_folder(path)
    stored = _read_json(folder / RUN)
    if stored is None and (folder / SUMMARY).is_file():
        _read_json(folder / SUMMARY)  # Only to refuse a later format.
    for name in (REQUESTS, CONFIG):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}, from which the figures are built. Restore it.")
    config = load_config(folder / CONFIG, any_api=True)
    try:
        run = None if stored is None else msgspec.convert(stored, RunInfo, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / RUN} is damaged: {error}. Restore it, or delete it.") from None
    if run is None or (run.status == "incomplete" and (config.load.stages or config.search)):
        run = _recover(folder, config, run)
    tally, found = Tally(config, run), 0
    torn: dict[str, list[int]] = {REQUESTS: [], FLOWS: []}
    for batch in upgrade.records(read_records(folder, torn[REQUESTS])):
        tally.add(batch)
        found += len(batch)
    for flows in read_flows(folder, torn[FLOWS]):
        tally.add_flows(flows)
    for sample in _read_samples(folder / SERVER, ServerSample):
        tally.server.add(sample)
    for update in _read_samples(folder / GPUS, GpuSample):
        tally.server.add(update)
    if stored and isinstance(written := stored.get("records"), int) and found < written:
        run.status = "incomplete"
        run.warnings.append(f"{REQUESTS} holds only {found:,} of the {written:,} records written to it.")
    for name, numbers in torn.items():
        if numbers:
            run.status = "incomplete"
            run.warnings.append(f"The last line of {name}, line {numbers[0]}, is torn and was left out.")
    return tally


def load_result(path: str | Path) -> Result:
    """One side of a comparison. A baseline may be kept as its summary.json alone."""
    folder = results_folder(path)
    if (folder / REQUESTS).is_file():
        tally = load(folder)
        return Result(str(path), tally.summary(), tally.config, read_search(folder))
    if (summary := stored_summary(folder)) is None:
        raise InputError(f"{folder} has neither {REQUESTS} nor a whole {SUMMARY}. Restore one of them.")
    config = load_config(folder / CONFIG, any_api=True) if (folder / CONFIG).is_file() else None
    return Result(str(path), summary, config, read_search(folder))


def read_summary(folder: Path) -> Summary:
    """Of a run that has just ended: as it was written, or else from its records."""
    return stored_summary(folder) or load_result(folder).summary


def _holds_a_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (REQUESTS, SUMMARY, RUN))


def repeats_in(folder: Path) -> list[Path]:
    """DIR/1, DIR/2 and so on, in their order."""
    with suppress(OSError):  # `results_folder` says what is wrong.
        found = [entry for entry in folder.iterdir() if entry.name.isdecimal() and entry.is_dir()]
        if not _holds_a_run(folder):
            return sorted(found, key=lambda entry: int(entry.name))
    return []


def run_folders(names: Sequence[str]) -> list[str]:
    """The runs that are named, each once. A folder of repeats stands for DIR/1, DIR/2 and so on."""
    found = [each for name in names for each in [*map(str, repeats_in(Path(name)))] or [name]]
    places = [results_folder(name).resolve() for name in found]
    if twice := [name for name, place in zip(found, places, strict=True) if places.count(place) > 1]:
        raise InputError(
            f"{twice[-1]} is given twice, which would make the noise look smaller. Give it once."
        )
    return found


def later_run(name: str, start: float) -> Path | None:
    """The folder of the last run since the Unix time `start` that was to go to `name`, but found it used."""
    folder, later = Path(name).resolve(), []
    for marker in folder.parent.glob(f"{glob.escape(folder.name)}-[0-9]*/{BYPASS}"):
        with suppress(OSError, ValueError):
            if (
                marker.parent.name.rpartition("-")[0] == folder.name
                and (at := float(marker.read_text())) > start
            ):
                later.append((at, Path(name).parent / marker.parent.name))
    return max(later)[1] if later else None


def results_folder(path: str | Path) -> Path:
    """The folder that `path` is, or is one of the files of."""
    folder = Path(path)
    try:
        if folder.name in (REQUESTS, SUMMARY) and folder.is_file():
            return folder.parent
        if _holds_a_run(folder):
            return folder
        inside = sorted(folder.glob(f"*/{REQUESTS}"))
        what = "is not a results folder" if folder.exists() else "does not exist"
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    hint = f"such as {inside[-1].parent}" if inside else f"the one that holds {REQUESTS}"
    raise InputError(f"{folder} {what}. Name the folder of one run, {hint}.")
