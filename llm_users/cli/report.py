"""`llm-users report`: build a run's reports again, put several set-ups side by side, or show a trend."""

import argparse
from pathlib import Path

from llm_users.cli import command_parser
from llm_users.errors import Exit, InputError
from llm_users.limits import SETUPS


def main(argv: list[str]) -> int:
    parser = command_parser("report")
    about = "one run, whose summary.json and report.html are written again; or several, to set side by side"
    parser.add_argument("folders", metavar="DIR", nargs="+", help=f"{about}. A DIR may hold repeats")
    about = "show the runs in the DIRs over time; the default for one DIR of runs that are not repeats"
    parser.add_argument("--trend", action="store_true", help=about)
    for flag, what in (("html", "the page"), ("csv", "the figures as CSV"), ("markdown", "Markdown")):
        about = f"also write {what}; - or no FILE is standard output"
        parser.add_argument(f"--{flag}", metavar="FILE", nargs="?", const="-", help=about)
    args = parser.parse_intermixed_args(argv)

    from llm_users.reports.folder import load, stored

    if args.trend or (len(args.folders) == 1 and stored.holds_a_series(Path(args.folders[0]))):
        _trend(args)
        return Exit.OK
    if len(args.folders) > SETUPS:
        raise InputError(f"one page holds at most {SETUPS} set-ups. Name fewer folders, or add --trend.")
    setups = [load.run_folders([name]) for name in args.folders]
    if len(setups) == len(setups[0]) == 1:
        _one_run(setups[0][0], args)
    else:
        _side_by_side(setups, args)
    return Exit.OK


def _one_run(name: str, args: argparse.Namespace) -> None:
    from llm_users.reports import build, console
    from llm_users.reports.exports import csv, markdown
    from llm_users.reports.folder import files, load
    from llm_users.reports.folder.write import ResultsFolder
    from llm_users.reports.text import headline

    path = load.results_folder(name)
    search, tally = load.read_search(path), load.load(path)
    results, summary = ResultsFolder(path), tally.summary()
    page = build.write_reports(results, tally, summary, search)
    exported = files.export(
        (args.html, lambda: page),
        (args.csv, lambda: csv.summary_csv(summary)),
        (args.markdown, lambda: markdown.summary_markdown(summary, search)),
    )
    if exported:
        console.print_warnings(headline.warnings(summary, search))
    else:
        console.print_summary(summary, path, search)
    if results.problem:
        raise InputError(f"{results.problem}. Make room, or copy the folder to where it can be written.")


def _trend(args: argparse.Namespace) -> None:
    from llm_users.metrics.answers.trend import trends_of
    from llm_users.reports import console
    from llm_users.reports.folder import files, stored
    from llm_users.reports.html import trend

    if args.csv or args.markdown:
        raise InputError("a trend is written only as a page. Use --html, or name the runs one by one.")
    runs, warnings = stored.read_series(args.folders)
    trends = trends_of(runs)
    console.print_warnings(warnings)
    if not files.export((args.html, lambda: trend.render(trends, warnings))):
        console.print_trends(trends, args.html)


def _side_by_side(folders: list[list[str]], args: argparse.Namespace) -> None:
    from llm_users.metrics.answers.setups import side_by_side
    from llm_users.reports import console
    from llm_users.reports.exports import csv, markdown
    from llm_users.reports.folder import files, load
    from llm_users.reports.html import pages

    setups = [[load.load_result(name) for name in repeats] for repeats in folders]
    sides = side_by_side(setups, args.folders)
    exported = files.export(
        (args.html, lambda: pages.render_setups(sides, setups)),
        (args.csv, lambda: csv.setups_csv(sides)),
        (args.markdown, lambda: markdown.setups_markdown(sides, setups)),
    )
    if len(setups) > 1 and not exported:
        console.print_setups(sides, args.html)
        return
    console.print_warnings(sides.warnings)
    if not exported:
        summaries = [result.summary for result in setups[0]]
        console.print_spread(summaries, [summary.passed_in_full for summary in summaries])
