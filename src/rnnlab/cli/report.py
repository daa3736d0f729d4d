"""`rnnlab report`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rnnlab.cli.flags import add_imports, add_option, add_repeatable, add_switch
from rnnlab.errors import UserError, require
from rnnlab.system.console import log_info, sanitize_text
from rnnlab.system.files import check_output_path
from rnnlab.system.user_imports import import_user_code

_HINTS = {
    "dynamic": "; add it with: rnnlab evaluate run=RUN adapt=dynamic 'adapt.splits=[valid,test]'",
    "bleu": ", since it is a language model",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUNS", help="directories of runs")
    formats = parser.add_mutually_exclusive_group()
    for name in ("latex", "csv", "markdown", "json"):
        flag, summary = f"--{name}", f"print {name}"
        formats.add_argument(flag, dest="format", action="store_const", const=name, help=summary)
    objectives, summary = ("static", "dynamic", "bleu"), "validation metric to rank by"
    parser.add_argument("--by", choices=objectives, default="static", help=summary)
    add_repeatable(parser, "--where", "KEY=VALUE", "filter the runs; also KEY!=VALUE and KEY=A,B")
    add_repeatable(parser, "--baseline", "KEY=VALUE", "mark the rows that differ from this one")
    parser.add_argument("--columns", metavar="A,B", help="such as model.dropout,valid,test")
    add_switch(parser, "--each-seed", "one row per seed")
    add_option(parser, "--html", Path, "also write a self-contained dashboard")
    add_option(parser, "--plot", Path, "also plot the learning curves as .pdf, .svg or .png")
    parser.add_argument("--against", choices=("steps", "seconds"), default="steps", help="x axis")
    add_imports(parser)


def run_command(options: Namespace) -> None:
    from rnnlab.reporting import curves, latex, tables
    from rnnlab.reporting.columns import select_columns
    from rnnlab.reporting.filtering import filter_records
    from rnnlab.reporting.grouping import build_leaderboards
    from rnnlab.reporting.leaderboard import OBJECTIVE_NAMES
    from rnnlab.reporting.plots import check_plot_path
    from rnnlab.reporting.records import read_runs

    require(
        not (options.baseline and options.each_seed),
        "--baseline compares means over seeds, so omit --each-seed",
    )
    require(bool(options.baseline or not options.imports), "--import needs --baseline")
    if options.html:
        check_output_path(options.html, b"<title>rnnlab report</title>")
    if options.plot:
        check_plot_path(options.plot, curves.CURVE_PLOT_TITLE, "--plot")
    records = filter_records(read_runs(options.runs), options.where or ())
    leaderboards = build_leaderboards(records, options.by, options.each_seed)
    # A test metric must not replace a missing validation metric in model selection.
    entries = (entry for leaderboard in leaderboards for entry in leaderboard.entries)
    unranked = [entry for entry in entries if entry.finished and entry.objective is None]
    if unranked and options.by in _HINTS:
        path, metric = unranked[0].representative.run.path, OBJECTIVE_NAMES[options.by]
        raise UserError(f"{path} has no {metric} to rank by{_HINTS[options.by]}")
    columns = select_columns(leaderboards, options.columns.split(",")) if options.columns else []
    if options.baseline:
        from rnnlab.jobs.baseline import add_significance

        import_user_code(options.imports or ())
        add_significance(leaderboards, options.baseline)
    formatters = {
        None: tables.format_terminal_report,
        "csv": tables.format_csv_report,
        "markdown": tables.format_markdown_report,
        "json": tables.format_json_report,
        "latex": latex.format_latex_report,
    }
    print(formatters[options.format](leaderboards, columns), flush=True)
    if options.format:
        for line in tables.collect_problems(leaderboards):
            log_info(sanitize_text(line))
    if options.plot:
        curves.plot_curves(leaderboards, options.against, options.plot)
        log_info(f"wrote {options.plot}")
    if options.html:
        from rnnlab.reporting.dashboard import write_dashboard

        write_dashboard(leaderboards, columns, options.html)
        log_info(f"wrote {options.html}")
