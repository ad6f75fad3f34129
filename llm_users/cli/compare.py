"""`llm-users compare`: say whether it got slower, beyond noise."""

import argparse
import math
from pathlib import Path

from llm_users.cli import command_parser
from llm_users.errors import InputError


def _tolerance(text: str) -> tuple[str, float]:
    """The figure, if one is named, and the share. 5 and 5% are the same."""
    figure, _, amount = text.rpartition("=")
    try:
        value = float(amount.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 5% or ttft_ms.p99=20%")
    if 0 < value < 1 and "%" not in amount:
        raise argparse.ArgumentTypeError(f"{text!r} is ambiguous: write {value:g}% or {value * 100:g}%")
    return figure.strip(), value / 100


def main(argv: list[str]) -> int:
    parser = command_parser("compare")
    parser.add_argument(
        "folders", metavar="DIR", nargs="*", help="the base, then the new; each is a run, or holds repeats"
    )
    for side in ("base", "new"):
        about = f"repeats of the {side} run"
        parser.add_argument(f"--{side}", metavar="DIR", nargs="+", action="extend", default=[], help=about)
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        action="append",
        default=[],
        metavar="[FIGURE=]PERCENT",
        help="the largest change that is no regression (5%%); again for single figures, as ttft_ms.p99=20%%",
    )
    parser.add_argument(
        "--strict", action="store_true", help="status 1 when there is too little data to tell"
    )
    parser.add_argument(
        "--allow-untrusted", action="store_true", help="a warning, not status 3, when the tester was late"
    )
    for flag, what in (("markdown", "Markdown"), ("junit", "JUnit XML"), ("html", "HTML"), ("json", "JSON")):
        about = f"also write {what}; - or no FILE is standard output"
        parser.add_argument(f"--{flag}", metavar="FILE", nargs="?", const="-", help=about)
    args = parser.parse_intermixed_args(argv)
    if len(args.folders) == 2 and not args.base and not args.new:
        args.base, args.new = args.folders[:1], args.folders[1:]
    elif args.folders or not args.base or not args.new:
        raise InputError("compare takes two results folders, BASE_DIR NEW_DIR, or --base DIR... --new DIR...")

    from llm_users.metrics.answers.compare import TOLERANCE, compare
    from llm_users.reports import console
    from llm_users.reports.exports import junit, markdown
    from llm_users.reports.folder import files, load
    from llm_users.reports.html import pages

    sides = [load.run_folders(names) for names in (args.base, args.new)]
    base, new = ([load.load_result(name) for name in names] for names in sides)
    named, stale = {Path(name).resolve() for name in (*args.base, *args.new)}, []
    for names, results in ((args.base, base), (args.new, new)):
        for name in names:
            later = load.later_run(name, max(result.summary.start for result in results))
            if later and later.resolve() not in named:
                stale.append(f"{name} was in use when a later run was to go there, so that is in {later}.")
                if results is new:
                    raise InputError(stale[-1], f"Compare {later}, or remove it to compare {name}.")
    tolerances = dict(args.tolerance)
    comparison = compare(
        base,
        new,
        tolerance=tolerances.pop("", TOLERANCE),
        tolerances=tolerances,
        strict=args.strict,
        allow_untrusted=args.allow_untrusted,
    )
    comparison.warnings += stale
    exported = files.export(
        (args.markdown, lambda: markdown.comparison_markdown(comparison)),
        (args.junit, lambda: junit.comparison_junit(comparison)),
        (args.html, lambda: pages.render_comparison(comparison, base, new)),
        (args.json, lambda: files.json_text(comparison)),
    )
    if exported:
        console.print_warnings(comparison.warnings)
    else:
        console.print_comparison(comparison)
    return comparison.exit_status
