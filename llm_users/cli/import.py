"""`llm-users import`: production's logs, spans or metrics in; a config, and a trace if there is one, out."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from llm_users.cli import command_parser
from llm_users.cli.import_metrics import import_pages, is_page, is_url
from llm_users.config.yaml_text import write_yaml
from llm_users.datatypes.untyped import UserData
from llm_users.errors import Exit, InputError
from llm_users.text.safe import printable
from llm_users.workload.files.detect import refuse_pipe
from llm_users.workload.logs.reading import describe_skipped
from llm_users.workload.logs.trace import write_trace

CONFIG, TRACE = "config.yaml", "trace.jsonl"
_HEADING = f"""\
# Run it with `llm-users run {CONFIG} --url URL`.
# tokenizer: my-org/my-model  # for exact lengths, where the model's name is not a hub name
"""


def main(argv: list[str]) -> int:
    parser = command_parser("import")
    parser.epilog = (
        "What it writes holds no text, key, user, address or id of the sources, only the models' names."
    )
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="LiteLLM's logs, OpenTelemetry spans, JSON lines with `usage`, or a folder of them; "
        "or a metrics page's URL, or one or two saved copies of it",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help=f"where to write {CONFIG} and {TRACE}")
    args = parser.parse_args(argv)
    out = Path(args.out).expanduser()
    if there := [name for name in (CONFIG, TRACE) if os.path.lexists(out / name)]:
        raise InputError(f"{out / there[0]} is there already; remove it, or give --out another folder.")
    sources = [each for source in args.sources for each in _files(source)]
    pages = [source for source in sources if is_page(source)]
    if 0 < len(pages) < len(sources):
        raise InputError("a metrics page cannot be joined with logs; import each into a folder of its own.")
    with _all_or_nothing(out) as folder:
        config, found = import_pages(pages) if pages else _import_logs(sources, folder)
        (folder / CONFIG).write_text(_HEADING + write_yaml(config), encoding="utf-8")
    written = f"{out / CONFIG}" if pages else f"{out / CONFIG} and {out / TRACE}"
    next_step = f"Next: llm-users run {shlex.quote(str(out / CONFIG))} --url URL"
    print(printable("\n".join([*found, "", f"Wrote {written}.", next_step])))
    return Exit.OK


def _files(source: str) -> list[str]:
    """A folder stands for its files, those of the folders in it too."""
    refuse_pipe(source)
    if is_url(source) or not os.path.isdir(source):  # noqa: PTH112 (pathlib's raises on too long a name)
        return [source]
    paths = (path for path in Path(source).rglob("*") if path.is_file())
    found = sorted(str(path) for path in paths if "/." not in f"/{path.relative_to(source).as_posix()}")
    if not found:
        raise InputError(f"{source} holds no file; name a log, or a folder of logs.")
    return found


def _import_logs(sources: list[str], folder: Path) -> tuple[UserData, list[str]]:
    with (folder / TRACE).open("wb") as trace:
        found = write_trace(map(Path, sources), trace)
    target = {"ignore_eos": True} | ({"model": found.model} if found.model else {})
    config = {"target": target, "workload": {"trace": TRACE, "block_size": found.block_size}}
    return config, [*found.figures, *describe_skipped(found.skipped)]


@contextmanager
def _all_or_nothing(out: Path) -> Iterator[Path]:
    """Gives a folder whose files are moved to `out` if the block ends well."""
    made = [folder for folder in (out, *out.parents) if not os.path.lexists(folder)]
    try:
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".importing-", dir=out) as folder:
            yield Path(folder)
            for file in sorted(Path(folder).iterdir(), reverse=True):  # The config goes last.
                file.rename(out / file.name)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}. Give --out another folder.") from None
    finally:
        with suppress(OSError):  # Only those that are still empty go.
            for empty in made:
                empty.rmdir()
