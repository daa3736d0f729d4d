"""One self-contained HTML page for a set of runs. Its scripts draw what this prepares."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from rnnlab.reporting import charts
from rnnlab.reporting.columns import Column, get_all_columns, get_footnotes, get_visible_columns
from rnnlab.reporting.filtering import FilterIndex
from rnnlab.reporting.importance import rank_settings_by_importance
from rnnlab.reporting.latex import PREAMBLE_COMMENT, build_latex_table
from rnnlab.reporting.leaderboard import Leaderboard, LeaderboardEntry, MetricSummary
from rnnlab.reporting.tables import collect_problems, format_csv_records
from rnnlab.system.files import write_bytes

# The columns that follow a row's label, by objective. The first is the one that ranks.
_LEADING_COLUMNS = {
    "static": ("valid", "test", "valid BLEU", "test BLEU", "test bits/char"),
    "dynamic": ("valid dynamic", "test dynamic"),
    "bleu": ("valid BLEU", "test BLEU"),
}
_ABSOLUTE_PATH = re.compile(r"(^|')(/|\w:\\)")  # alone, or in a list


def write_dashboard(leaderboards: list[Leaderboard], columns: Sequence[Column], path: Path) -> None:
    """Render `leaderboards` to the HTML file `path`. Empty `columns` selects the defaults."""
    loader = jinja2.PackageLoader("rnnlab.reporting", "")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("dashboard.html")
    page = template.render(
        sections=[_build_section(leaderboard, columns) for leaderboard in leaderboards],
        run_count=sum(len(leaderboard.records) for leaderboard in leaderboards),
        objective=leaderboards[0].objective_name,
        problems=collect_problems(leaderboards),
        plotly=get_plotlyjs(),
    )
    write_bytes(path, page.encode(errors="replace"))


def _build_section(leaderboard: Leaderboard, selected: Sequence[Column]) -> dict[str, Any]:
    entries, settings = leaderboard.entries, rank_settings_by_importance(leaderboard)
    columns = [c for c in get_visible_columns(leaderboard, selected) if c.name != "run"]
    columns = columns if selected else _order_columns(columns, entries[0].ranked_by, settings)
    paths = [entry.representative.run.path.absolute() for entry in entries]
    root = os.path.commonpath([path.parent for path in paths])
    rows = [
        {
            "name": str(path.relative_to(root)),
            "label": leaderboard.format_label(entry),
            "cells": [column.format_cell(entry) for column in columns],
        }
        for path, entry in zip(paths, entries, strict=True)
    ]
    return {
        "title": leaderboard.title,
        "columns": columns,
        "rows": rows,
        "footnotes": get_footnotes(leaderboard, columns),
        "data": {
            "objective": leaderboard.objective_name,
            "entries": [
                charts.build_series(leaderboard, index)
                | {"sortKeys": [_get_sort_key(entry, column) for column in columns]}
                for index, entry in enumerate(entries)
            ],
            "bars": charts.build_bar_charts(leaderboard),
            "settings": charts.build_setting_charts(leaderboard, settings),
            "filter": _build_filter(leaderboard),
            "exports": _build_exports(leaderboard, selected),
        },
    }


def _order_columns(columns: list[Column], objective: str, settings: list[str]) -> list[Column]:
    """Put the main metrics first and then `settings`, so that both are on the first screen."""
    order, ranks = [*_LEADING_COLUMNS[objective], "status", *settings], {}
    rank = len(order)
    for column in columns:
        if column.category != "detail":  # which stays after its metric
            rank = order.index(column.name) if column.name in order else len(order)
        ranks[column.name] = rank
    return sorted(columns, key=lambda column: ranks[column.name])


def _get_sort_key(entry: LeaderboardEntry, column: Column) -> tuple[int, Any] | None:
    """Return the cell's group and value. A metric of fewer tokens is in a later group."""
    value = column.get_value(entry)
    if (value := value.mean if isinstance(value, MetricSummary) else value) is None:
        return None
    split, stage, *_ = [*column.name.split(), ""]
    is_metric = column.category in ("metric", "detail")
    return (is_metric and entry.representative.get_token_limit(split, stage)) or 0, value


def _build_filter(leaderboard: Leaderboard) -> dict[str, Any]:
    rows = [row for row, entry in enumerate(leaderboard.entries) for _ in entry.records]
    # A page is shared, so it gets no logger's options, and only the paths that its table shows.
    settings = (item for record in leaderboard.records for item in record.settings.items())
    public_keys = {key for key, value in settings if not _ABSOLUTE_PATH.search(value)}
    index = FilterIndex(
        leaderboard.records, {"seed", *public_keys, *leaderboard.differing_settings}
    )
    return {"rows": rows, "keysByName": index.keys_by_name, "indices": index.indices}


def _build_exports(leaderboard: Leaderboard, columns: Sequence[Column]) -> dict[str, Any]:
    """Return the lines of each format, with one in `rows` for each entry or else None."""
    header, *records = format_csv_records([leaderboard], columns or get_all_columns(leaderboard))
    exports: dict[str, Any] = {"csv": {"head": [header], "rows": records, "tail": []}}
    if table := build_latex_table(leaderboard, columns):
        lines = iter(table.rows)
        rows = [next(lines) if entry.finished else None for entry in leaderboard.entries]
        head = [PREAMBLE_COMMENT, "", *table.head]
        exports["tex"] = {"head": head, "rows": rows, "tail": table.tail}
    return exports
