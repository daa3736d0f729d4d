"""Leaderboards as booktabs tables for a paper, without run paths."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from rnnlab.errors import require
from rnnlab.reporting.columns import Column, get_footnotes, get_nonempty_columns, mark_tested_column
from rnnlab.reporting.leaderboard import Leaderboard, LeaderboardEntry, shorten_setting_names

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # special after a row's \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "\u2020": r"\dag{}",
    **dict.fromkeys(map(chr, [*range(32), *range(127, 160)]), " "),
}
_MAX_SETTING_COLUMNS = 3
_MAX_CAPTION_SETTINGS = 6
PREAMBLE_COMMENT = r"% Needs \usepackage{booktabs}. With graphicx, a wide table is scaled to fit."


class LatexTable(NamedTuple):
    head: list[str]
    rows: list[str]  # a line for each finished entry
    tail: list[str]


def escape_latex(text: str) -> str:
    """Escape `text` so that LaTeX typesets it literally."""
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_ESCAPES)))


def format_latex_report(leaderboards: list[Leaderboard], columns: Sequence[Column] = ()) -> str:
    """Return a LaTeX table of the finished entries of each leaderboard."""
    tables = list(filter(None, (build_latex_table(each, columns) for each in leaderboards)))
    require(bool(tables), "no run has finished, so there is no table")
    return "\n\n".join([PREAMBLE_COMMENT, *("\n".join(chain(*table)) for table in tables)])


def build_latex_table(leaderboard: Leaderboard, columns: Sequence[Column]) -> LatexTable | None:
    """Return the table of the finished entries of `leaderboard`, if it has any."""
    finished = replace(leaderboard, entries=[e for e in leaderboard.entries if e.finished])
    if not finished.entries:
        return None
    return _format_table(
        finished, mark_tested_column(finished, columns or _get_default_columns(finished))
    )


def _get_default_columns(leaderboard: Leaderboard) -> list[Column]:
    def is_visible(column: Column) -> bool:
        if column.name in ("seeds", "context"):
            return len(set(map(column.format_cell, leaderboard.entries))) > 1
        return column.name in ("parameters", "seed")

    keys = leaderboard.naming_settings
    is_ablation = 0 < len(keys) <= _MAX_SETTING_COLUMNS and "model.family" not in keys
    model = Column("model", "setting", replace(leaderboard, is_by_seed=False).format_label)
    labels = map(Column.from_setting, keys) if is_ablation else [model]
    nonempty = get_nonempty_columns(leaderboard)
    metrics = [column for column in nonempty if column.category in ("metric", "detail")]
    return [*labels, *filter(is_visible, nonempty), *metrics]


def _format_table(leaderboard: Leaderboard, columns: Sequence[Column]) -> LatexTable:
    keys = [column.name for column in columns if column.category == "setting"]
    names = shorten_setting_names(keys)
    titles = [names.get(column.name, column.heading) for column in columns]
    titles = ["learning rate" if title == "lr" else title.replace("_", " ") for title in titles]
    header = [escape_latex(title[:1].upper() + title[1:]) for title in titles]
    entries = leaderboard.entries
    rows = [[_format_cell(leaderboard, column, entry) for column in columns] for entry in entries]
    alignment = "".join("l" if column.name in (*keys, "run") else "r" for column in columns)
    header_line, *lines = (f"    {' & '.join(row)} \\\\" for row in (header, *rows))
    head = [
        r"\begin{table}[t]",
        r"  \centering\small",
        rf"  \caption{{{escape_latex(_format_caption(leaderboard, columns))}}}",
        rf"  \sbox0{{\begin{{tabular}}{{{alignment}}}",
        *(r"    \toprule", header_line, r"    \midrule"),
    ]
    tail = [
        r"    \bottomrule",
        r"  \end{tabular}}",
        r"  \ifdefined\resizebox\ifdim\wd0>\linewidth"
        r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"  \usebox0",
        r"\end{table}",
    ]
    return LatexTable(head, lines, tail)


def _format_cell(leaderboard: Leaderboard, column: Column, entry: LeaderboardEntry) -> str:
    text, value = escape_latex(column.format_cell(entry)), column.get_value(entry)
    if text == "-":
        return "--"
    if column.name == "parameters" and value >= 1e4:
        return f"{value / 1e6:.1f}M" if value >= 1e6 else f"{value / 1e3:.0f}k"
    # Bold marks the best validation entry; test metrics must not be used for model selection.
    is_best = _has_bold_row(leaderboard) and entry is leaderboard.entries[0]
    return rf"\textbf{{{text}}}" if is_best and column.category == "metric" else text


def _has_bold_row(leaderboard: Leaderboard) -> bool:
    return len(leaderboard.entries) > 1 and not leaderboard.is_by_seed


def _format_caption(leaderboard: Leaderboard, columns: Sequence[Column]) -> str:
    has_bleu = any("BLEU" in column.name for column in columns)
    has_bits = any("bits/char" in column.name for column in columns)
    metrics = ["Perplexity", *["bits per character"] * has_bits, *["BLEU"] * has_bleu]
    sentences = [f"{' and '.join(metrics)} on {leaderboard.title}."]
    if _has_bold_row(leaderboard):
        sentences.append(f"The bold row has the best {leaderboard.objective_name}.")
    seed_count, *other_counts = {len(entry.finished) for entry in leaderboard.entries}
    if not other_counts and not leaderboard.is_by_seed:
        seeds = "one seed" if seed_count == 1 else f"{seed_count} seeds"
        sentences.append(f"Each row has {seeds}.")
    names = {column.name for column in columns}
    visible = names | set(leaderboard.naming_settings if "model" in names else ())
    if hidden := [key for key in leaderboard.differing_settings if key not in visible]:
        more = " and more" if len(hidden) > _MAX_CAPTION_SETTINGS else ""
        sentences.append(f"Rows also differ in {', '.join(hidden[:_MAX_CAPTION_SETTINGS])}{more}.")
    return " ".join([*sentences, *get_footnotes(leaderboard, columns)])
