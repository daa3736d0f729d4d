"""Leaderboards as plain text, Markdown, CSV or JSON Lines. Empty `columns` selects the defaults."""

import html
import io
import json
import re
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from rnnlab.reporting.columns import (
    Column,
    get_all_columns,
    get_footnotes,
    get_visible_columns,
    mark_tested_column,
)
from rnnlab.reporting.leaderboard import Leaderboard
from rnnlab.system.console import CsvWriter, format_table, format_wrapped_table, sanitize_text


def _format_rows(leaderboard: Leaderboard, columns: Sequence[Column]) -> list[list[str]]:
    return [[column.format_cell(entry) for column in columns] for entry in leaderboard.entries]


def collect_problems(leaderboards: list[Leaderboard]) -> list[str]:
    """Return a line for each failed run, unreadable file or conflicting rerun."""
    entries = [entry for leaderboard in leaderboards for entry in leaderboard.entries]
    problems = [line for entry in entries for record in entry.records for line in record.problems]
    return problems + [line for entry in entries for line in entry.conflicting_reruns]


def format_terminal_report(leaderboards: list[Leaderboard], columns: Sequence[Column] = ()) -> str:
    """Format `leaderboards` as aligned tables that fit the terminal's width."""
    width = shutil.get_terminal_size((sys.maxsize, 0)).columns
    blocks = []
    for leaderboard in leaderboards:
        visible = get_visible_columns(leaderboard, columns)
        header, rows = [column.heading for column in visible], _format_rows(leaderboard, visible)
        table = format_table(header, rows)
        if max(map(len, table.splitlines())) > width:
            starts = [index for index, column in enumerate(visible) if column.category != "detail"]
            table = format_wrapped_table(header, rows, width, starts)
        lines = [
            sanitize_text(leaderboard.title),
            table,
            *map(sanitize_text, get_footnotes(leaderboard, visible)),
        ]
        blocks.append("\n".join(lines))
    blocks.append("\n".join(map(sanitize_text, collect_problems(leaderboards))))
    return "\n\n".join(filter(None, blocks))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(sanitize_text(text), quote=False))


def format_markdown_report(leaderboards: list[Leaderboard], columns: Sequence[Column] = ()) -> str:
    """Format `leaderboards` as Markdown tables."""
    blocks = []
    for leaderboard in leaderboards:
        visible = get_visible_columns(leaderboard, columns)
        header = [column.heading for column in visible]
        rows = [header, ["---"] * len(visible), *_format_rows(leaderboard, visible)]
        table = "\n".join(f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
        footnotes = _escape_markdown(" ".join(get_footnotes(leaderboard, visible)))
        blocks += [f"### {_escape_markdown(leaderboard.title)}", table, footnotes]
    return "\n\n".join(filter(None, blocks))


def _build_rows(leaderboards: list[Leaderboard], columns: Sequence[Column]) -> list[dict[str, Any]]:
    rows = []
    for leaderboard in leaderboards:
        for entry in leaderboard.entries:
            row: dict[str, Any] = {}
            for column in mark_tested_column(leaderboard, columns or get_all_columns(leaderboard)):
                row |= column.to_dict(entry)
            if not columns:
                row |= {"runs": row["seeds"]} | leaderboard.corpus_metadata
            rows.append(row)
    return rows


def format_json_report(leaderboards: list[Leaderboard], columns: Sequence[Column] = ()) -> str:
    """Format the entries of `leaderboards` as JSON Lines."""
    rows = _build_rows(leaderboards, columns)
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def format_csv_report(leaderboards: list[Leaderboard], columns: Sequence[Column] = ()) -> str:
    """Format the entries of `leaderboards` as one CSV table."""
    return "\n".join(format_csv_records(leaderboards, columns))


def format_csv_records(leaderboards: list[Leaderboard], columns: Sequence[Column]) -> list[str]:
    """Return the CSV header, and then a record for each entry of `leaderboards`."""
    rows, output = _build_rows(leaderboards, columns), io.StringIO()
    writer = CsvWriter(output, [key for row in rows for key in row])
    ends = [0, output.tell()]
    for row in rows:
        writer.write(row)
        ends.append(output.tell())
    text = output.getvalue()
    return [text[start : end - 1] for start, end in pairwise(ends)]
