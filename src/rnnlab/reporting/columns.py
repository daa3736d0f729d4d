"""Leaderboard columns: their JSON and CSV values, and their formatted cells."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from rnnlab.errors import require
from rnnlab.reporting.leaderboard import (
    SIGNIFICANCE_LEVEL,
    Leaderboard,
    LeaderboardEntry,
    MetricSummary,
)
from rnnlab.reporting.records import TRAIN_PERPLEXITY
from rnnlab.reporting.summary import DYNAMIC_BLEU_NOTE
from rnnlab.runs.results import get_dynamic_rule
from rnnlab.system.console import format_duration, format_number

# A detail column qualifies the metric column before it.
ColumnCategory = Literal["metadata", "metric", "detail", "setting"]
Getter = Callable[[Any], Any]

_DETAIL_HEADINGS = {"static": "static baseline", "tokens": "adapted tokens", "gain": "gain"}


def _to_key(name: str) -> str:
    return re.sub("[ /]", "_", name.lower())


@dataclass(frozen=True)
class Column:
    name: str
    category: ColumnCategory
    get_value: Callable[[LeaderboardEntry], Any]
    spec: str = ""
    is_tested: bool = False  # whether its cells carry the marks of a baseline comparison

    @classmethod
    def from_setting(cls, key: str) -> "Column":
        """Return a column that shows the value of the setting `key`."""
        return cls(key, "setting", lambda entry: entry.representative.settings.get(key))

    @property
    def heading(self) -> str:
        """A detail column follows its metric, so its heading omits the metric's name."""
        return _DETAIL_HEADINGS[self.name.split()[-1]] if self.category == "detail" else self.name

    @property
    def key(self) -> str:
        return self.name if self.category == "setting" else _to_key(self.name)

    def to_dict(self, entry: LeaderboardEntry) -> dict[str, Any]:
        value = self.get_value(entry)
        if self.category != "metric":
            return {self.key: value}
        row = dict(zip((self.key, f"{self.key}_std", f"{self.key}_seeds"), value, strict=True))
        if self.is_tested:
            p, adjusted_p, _ = entry.significance or (None, None, None)
            row |= {f"{self.key}_p": p, f"{self.key}_p_holm": adjusted_p}
        return row

    def format_cell(self, entry: LeaderboardEntry) -> str:
        value = self.get_value(entry)
        if not isinstance(value, MetricSummary):
            return format_number(value, self.spec)
        std = "" if value.std is None else f" ± {value.std:{self.spec}}"
        seeds = f" ({value.seed_count})" if 0 < value.seed_count < len(entry.finished) else ""
        mark = entry.significance.mark if self.is_tested and entry.significance else ""
        return format_number(value.mean, self.spec) + std + mark + seeds


def make_metric_getter(split: str, key: str) -> Getter:
    """Return a function that reads the metric `key` of `split` from a run's results."""
    return lambda results: (results[split] or {}).get(key)


def _make_metric_column(name: str, split: str, key: str, spec: str = ".2f") -> Column:
    getter = make_metric_getter(split, key)
    return Column(name, "metric", lambda entry: entry.summarize_metric(getter), spec)


def _make_mean_column(name: str, category: ColumnCategory, getter: Getter, spec: str) -> Column:
    return Column(name, category, lambda entry: entry.summarize_metric(getter).mean, spec)


def get_comparable_perplexity(results: Any, split: str, stage: str) -> float | None:
    """Return the static perplexity of the tokens of `split` that `stage` evaluated."""
    metrics = results[split] or {}
    if not metrics.get(f"{stage}_perplexity"):
        return None
    return metrics.get(f"{stage}_comparable_perplexity") or metrics["perplexity"]


def _make_stage_columns(split: str, stage: str) -> list[Column]:
    def compute_gain(results: Any) -> float | None:
        static = get_comparable_perplexity(results, split, stage)
        return static and 1 - results[split][f"{stage}_perplexity"] / static

    get_static = make_metric_getter(split, f"{stage}_comparable_perplexity")
    bits_name = f"{split} {stage} bits/char"
    get_token_count = make_metric_getter(split, f"{stage}_adapted_tokens")
    return [
        _make_metric_column(f"{split} {stage}", split, f"{stage}_perplexity"),
        _make_mean_column(f"{split} {stage} static", "detail", get_static, ".2f"),
        _make_mean_column(f"{split} {stage} tokens", "detail", get_token_count, ",.0f"),
        _make_mean_column(f"{split} {stage} gain", "detail", compute_gain, ".1%"),
        _make_metric_column(bits_name, split, f"{stage}_bits_per_character", ".3f"),
    ]


def _make_dynamic_bleu_columns(split: str) -> list[Column]:
    name, get_static = f"{split} dynamic BLEU", make_metric_getter(split, "comparable_bleu")
    return [
        _make_metric_column(name, split, "dynamic_bleu"),
        _make_mean_column(f"{name} static", "detail", get_static, ".2f"),
    ]


def _format_progress(entry: LeaderboardEntry) -> str | None:
    for record in entry.records:
        if record.results["status"] == "running" and (step := record.history.step) is not None:
            total_steps = record.results.get("total_steps")
            if step == total_steps:
                return "evaluating"
            perplexity = record.history.get_latest(TRAIN_PERPLEXITY)
            remaining = record.history.estimate_remaining_seconds(total_steps)
            text = f"step {step:,}" + (f"/{total_steps:,}" if total_steps else "")
            text += "" if perplexity is None else f", perplexity {perplexity:.1f}"
            return text + ("" if remaining is None else f", {format_duration(remaining)} left")
    return None


def _get_seed(entry: LeaderboardEntry) -> int | None:
    return entry.representative.seed if len(entry.records_by_seed) == 1 else None


def _format_dynamic_rules(entry: LeaderboardEntry) -> str | None:
    """Name the update rules of `entry`, without the values that are tuned for each seed."""
    rules = filter(None, (get_dynamic_rule(record.results) for record in entry.finished))
    names = (re.sub(r"(, (?!with)| at lr )[^,;]+", "", rule) for rule in rules)
    return "; ".join(dict.fromkeys(names)) or None


_RULE_COLUMN = Column("dynamic rule", "metadata", _format_dynamic_rules)
_COLUMNS = [
    Column("run", "metadata", lambda entry: str(entry.representative.run.path)),
    _make_metric_column("valid", "valid", "perplexity"),
    _make_metric_column("test", "test", "perplexity"),
    _make_metric_column("valid BLEU", "valid", "bleu"),
    _make_metric_column("test BLEU", "test", "bleu"),
    *_make_dynamic_bleu_columns("valid"),
    *_make_dynamic_bleu_columns("test"),
    _make_metric_column("test chrF", "test", "chrf"),
    _make_metric_column("test CIDEr", "test", "cider", ".3f"),
    _make_metric_column("valid bits/char", "valid", "bits_per_character", ".3f"),
    _make_metric_column("test bits/char", "test", "bits_per_character", ".3f"),
    *_make_stage_columns("valid", "cache"),
    *_make_stage_columns("valid", "dynamic"),
    *_make_stage_columns("test", "cache"),
    *_make_stage_columns("test", "dynamic"),
    _RULE_COLUMN,
    Column("seeds", "metadata", lambda entry: len(entry.finished)),
    Column("status", "metadata", lambda entry: entry.status),
    Column("progress", "metadata", _format_progress),
    Column("context", "metadata", lambda entry: entry.representative.results["context"]),
    Column("parameters", "metadata", lambda entry: entry.representative.results["parameters"], ","),
    _make_mean_column("seconds", "metadata", lambda results: results["train_seconds"], ".0f"),
    Column("started", "metadata", lambda entry: f"{entry.representative.started:%Y-%m-%d %H:%M}"),
]
_SEED_COLUMN = Column("seed", "metadata", _get_seed)
_OPTIONAL_COLUMNS = [_SEED_COLUMN, _make_metric_column("test known", "test", "known_perplexity")]


def get_all_columns(leaderboard: Leaderboard) -> list[Column]:
    """Return every column of `leaderboard`, so that JSON and CSV rows have the same keys."""
    settings = map(Column.from_setting, leaderboard.differing_settings)
    return [*_COLUMNS, *_OPTIONAL_COLUMNS, *settings]


def get_nonempty_columns(leaderboard: Leaderboard) -> list[Column]:
    """Return the default columns that have a value for some entry of `leaderboard`."""
    columns = []
    for column in _COLUMNS:
        if leaderboard.is_by_seed and column.name == "seeds":
            column = _SEED_COLUMN
        if any(column.format_cell(entry) != "-" for entry in leaderboard.entries):
            columns.append(column)
    return [*columns, *map(Column.from_setting, leaderboard.differing_settings)]


def select_columns(leaderboards: Sequence[Leaderboard], names: Sequence[str]) -> list[Column]:
    """Return the columns that `names` select: built-in columns or settings of `leaderboards`."""
    entries = [entry for leaderboard in leaderboards for entry in leaderboard.entries]
    settings = {key for entry in entries for key in entry.representative.settings}
    builtin = {column.key: column for column in (*_COLUMNS, *_OPTIONAL_COLUMNS)}
    columns = []
    for name in map(str.strip, names):
        key = _to_key(name)
        message = f"--columns has no column {name!r}; use a setting or one of {', '.join(builtin)}"
        require(name in settings or key in builtin, message)
        columns.append(builtin.get(key) or Column.from_setting(name))
        # A metric on a prefix of the split is always shown with the static metric on that prefix.
        for detail in (builtin.get(f"{key}_static"), builtin.get(f"{key}_tokens")):
            if detail and any(map(detail.get_value, entries)):
                columns.append(detail)
    return list(dict.fromkeys(columns))


def mark_tested_column(leaderboard: Leaderboard, columns: Sequence[Column]) -> list[Column]:
    """Return `columns`, with the marks of any baseline comparison in `leaderboard`."""
    if not leaderboard.comparison:
        return list(columns)
    name = leaderboard.comparison.column_name
    message = f"--baseline tests the column {_to_key(name)}; add it to --columns"
    require(any(column.name == name for column in columns), message)
    return [replace(column, is_tested=column.name == name) for column in columns]


def get_visible_columns(leaderboard: Leaderboard, selected: Sequence[Column]) -> list[Column]:
    """Return the `selected` columns, or if there are none the defaults, for `leaderboard`."""
    return mark_tested_column(leaderboard, selected or get_nonempty_columns(leaderboard))


def _iter_significance_notes(leaderboard: Leaderboard) -> Iterator[str]:
    if not leaderboard.comparison:
        return
    baseline, name, sentence_count, test_count = leaderboard.comparison
    metric = name if "BLEU" in name else f"{name} perplexity"
    yield (
        f"* marks a {metric} that differs from that of the baseline, "
        f"{leaderboard.format_label(baseline)}, at a level of {SIGNIFICANCE_LEVEL:.0%}: a paired "
        f"bootstrap over {sentence_count:,} sentences plus the variance over seeds, with Holm's "
        f"correction for {test_count} comparison{'s' * (test_count != 1)}."
    )
    if any(e.significance and not e.significance.has_replicates for e in leaderboard.entries):
        yield (
            "\u2020 replaces * where the row or the baseline has one seed: the difference holds "
            "for those trained models, but another seed may change it."
        )


def get_footnotes(leaderboard: Leaderboard, columns: Sequence[Column]) -> list[str]:
    """Return the footnotes that explain the notation in `columns`."""
    metrics = [column for column in columns if column.category == "metric"]
    cells = [column.format_cell(entry) for column in metrics for entry in leaderboard.entries]
    lines = []
    if any("±" in cell for cell in cells):
        lines.append("Metrics are means over seeds, ± their sample standard deviation.")
    if any("(" in cell for cell in cells):
        lines.append("Parentheses give the seed count of a metric with fewer seeds than its row.")
    if any(column.name.endswith("dynamic BLEU") for column in columns):
        lines.append(DYNAMIC_BLEU_NOTE)
    if any(column.name.endswith(" tokens") for column in columns):
        lines.append("Where adaptation ran on a prefix, its gain is over the static model on it.")
    if any(e.objective is not None and e.measured_objective is None for e in leaderboard.entries):
        lines.append("An n-gram does not adapt, so its static perplexity ranks it.")
    return [*lines, *_iter_significance_notes(leaderboard)]
