"""Runs ranked by a validation metric, aggregated over seeds."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from rnnlab.reporting.records import Objective, RunRecord, get_objective_value, to_loss
from rnnlab.system.console import format_number

OBJECTIVE_NAMES = {
    "static": "validation perplexity",
    "dynamic": "dynamic validation perplexity",
    "bleu": "validation BLEU",
}

SIGNIFICANCE_LEVEL = 0.05

_MODEL_TYPE_KEYS = ("model.family", "model.cell")


class MetricSummary(NamedTuple):
    mean: float | None
    std: float | None  # the sample standard deviation
    seed_count: int


class Significance(NamedTuple):
    """An entry's difference from the baseline."""

    p: float
    adjusted_p: float  # by Holm's method
    has_replicates: bool  # if not, the test knows no variance over seeds

    @property
    def mark(self) -> str:
        if self.adjusted_p > SIGNIFICANCE_LEVEL:
            return ""
        return "*" if self.has_replicates else "\u2020"


class BaselineComparison(NamedTuple):
    baseline: "LeaderboardEntry"
    column_name: str  # of the metric that was tested
    sentence_count: int
    test_count: int


@dataclass(eq=False)
class LeaderboardEntry:
    """The runs that share all settings but the seed."""

    records: list[RunRecord]
    ranked_by: Objective
    significance: Significance | None = None

    @cached_property
    def finished(self) -> list[RunRecord]:
        """One finished run per seed (a rerun is no replicate): most test metrics, then latest."""

        def get_priority(record: RunRecord) -> tuple[int, object]:
            metrics = (record.results["test"] or {}).values()
            return sum(value is not None for value in metrics), record.started

        finished = [record for record in self.records if record.results["status"] == "finished"]
        by_seed = {record.seed: record for record in sorted(finished, key=get_priority)}
        return [record for record in finished if by_seed[record.seed] is record]

    @property
    def conflicting_reruns(self) -> list[str]:
        """A line for each finished run that a rerun with another validation result replaces."""
        displayed = {record.seed: record for record in self.finished}
        lines = []
        for record in self.records:
            if record.results["status"] == "finished":
                rerun = displayed[record.seed]
                value, other = (
                    format_number(get_objective_value(run.results, "static"))
                    for run in (record, rerun)
                )
                if value != other:
                    lines.append(
                        f"{record.run.path} is not shown: {rerun.run.path} has the same settings "
                        f"and seed, but validation perplexity {other} for its {value}"
                    )
        return lines

    @property
    def representative(self) -> RunRecord:
        return (self.finished or self.records)[0]

    @property
    def records_by_seed(self) -> list[RunRecord]:
        """One run per seed, finished if possible. These are the runs whose curves are shown."""
        by_seed = {record.seed: record for record in self.records}
        return list((by_seed | {record.seed: record for record in self.finished}).values())

    @property
    def status(self) -> str:
        statuses = Counter(record.results["status"] for record in self.records_by_seed)
        if len(statuses) == 1:
            return next(iter(statuses))
        return ", ".join(f"{count} {name}" for name, count in statuses.items())

    @property
    def objective(self) -> float | None:
        return self.summarize_metric(partial(get_objective_value, objective=self.ranked_by)).mean

    @property
    def is_ngram(self) -> bool:
        return self.representative.results["family"] == "ngram"

    @property
    def measured_objective(self) -> float | None:
        """The objective, unless it is an n-gram's static perplexity in a dynamic ranking."""
        return None if self.is_ngram and self.ranked_by == "dynamic" else self.objective

    @property
    def has_replicates(self) -> bool:
        """Whether the variance over seeds can be estimated, or is zero."""
        return len(self.finished) > 1 or self.is_ngram

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """The sort key. An entry with a diverged seed ranks below those without one."""
        diverged = any(record.results["status"] == "diverged" for record in self.records_by_seed)
        return self.objective is None, diverged, to_loss(self.objective, self.ranked_by)

    def summarize_metric(self, getter: Callable[[Any], float | None]) -> MetricSummary:
        """Summarize `getter(results)` over the finished seeds, skipping None."""
        values = [getter(record.results) for record in self.finished]
        samples = [value for value in values if value is not None]
        std = statistics.stdev(samples) if len(samples) > 1 else None
        return MetricSummary(statistics.fmean(samples) if samples else None, std, len(samples))


@dataclass
class Leaderboard:
    """Runs on the same tokens; perplexities on another text or vocabulary are not comparable."""

    entries: list[LeaderboardEntry]
    is_by_seed: bool = False
    corpus_name: str = ""  # tells its corpus from those of the report's other leaderboards
    comparison: BaselineComparison | None = None

    @property
    def records(self) -> list[RunRecord]:
        return [record for entry in self.entries for record in entry.records]

    @property
    def objective_name(self) -> str:
        return OBJECTIVE_NAMES[self.entries[0].ranked_by]

    @cached_property
    def corpus_metadata(self) -> dict[str, Any]:
        record = max(self.records, key=lambda record: record.results["valid"] is not None)
        valid, data = record.results["valid"], record.config.get("data") or {}
        is_custom = data.get("corpus") in ("text", "parallel", "captions")
        corpus = data.get("name") or (is_custom and data.get("path")) or data.get("train")
        return {
            "corpus": corpus or data.get("corpus"),
            "languages": data.get("source") and f"{data['source']} to {data.get('target')}",
            "tokenizer": record.results.get("tokenizer") or data.get("tokenizer"),
            "vocab_size": record.results["vocab_size"],
            "unknown_rate": valid and valid["oov"] / valid["tokens"],
        }

    @property
    def title(self) -> str:
        _, languages, tokenizer, vocab_size, oov_rate = self.corpus_metadata.values()
        best = self.entries[0]
        token_limit = best.representative.get_token_limit("valid", best.ranked_by)
        fields = [
            self.corpus_name,
            languages,
            tokenizer and f"{tokenizer} tokenizer",
            vocab_size and f"vocabulary of {vocab_size:,}",
            oov_rate and f"validation OOV rate {oov_rate:.1%}",
            f"ranked on the first {token_limit:,} validation tokens" if token_limit else None,
        ]
        return ", ".join(filter(None, fields))

    @cached_property
    def differing_settings(self) -> list[str]:
        values = defaultdict(set)
        for entry in self.entries:
            for key, value in entry.representative.settings.items():
                values[key].add(value)
        return [key for key, seen in values.items() if len(seen) > 1 and key != "directory"]

    @cached_property
    def naming_settings(self) -> list[str]:
        """A small set of settings that distinguishes the entries, starting with the model type."""
        configs = [entry.representative.settings for entry in self.entries]

        def count_distinct(keys: list[str]) -> int:
            return len({tuple(map(config.get, keys)) for config in configs})

        keys = [key for key in (*_MODEL_TYPE_KEYS, "model.head") if key in self.differing_settings]
        while count_distinct(keys) < count_distinct(self.differing_settings):
            keys.append(max(self.differing_settings, key=lambda key: count_distinct([*keys, key])))
        return keys

    def format_label(self, entry: LeaderboardEntry) -> str:
        """Return what tells `entry` from the other entries: its settings, or else its name."""
        label = self._format_settings(entry)
        return (
            f"{label} ({entry.representative.run.path.name})"
            if self._label_counts[label] > 1
            else label
        )

    @cached_property
    def _label_counts(self) -> Counter[str]:
        return Counter(map(self._format_settings, self.entries))

    def _format_settings(self, entry: LeaderboardEntry) -> str:
        record = entry.representative
        settings, names = record.settings, shorten_setting_names(self.naming_settings)
        cell = settings.get("model.cell") if settings.get("model.family") == "recurrent" else None
        model = (
            cell or record.results["family"] or settings.get("model.family") or record.run.path.name
        )
        if record.results.get("source") and "model.cell" in names:
            model = f"{model} {settings.get('model.cell')}"
        keys = [key for key in names if key in settings and key not in _MODEL_TYPE_KEYS]
        labels = [f"{names[key]}={_shorten_value(settings[key])}" for key in keys]
        if not labels or names.keys() & set(_MODEL_TYPE_KEYS):
            labels.insert(0, model)
        return ", ".join([*labels, f"seed {record.seed}"] if self.is_by_seed else labels)


def _shorten_value(text: str) -> str:
    """Round a sampled number to 4 digits, and reduce an absolute path to its name."""
    if re.fullmatch(r"\d+\.\d{5,}(e-?\d+)?", text):
        return f"{float(text):.4g}"
    return Path(text).name if Path(text).is_absolute() else "null" if text == "None" else text


def shorten_setting_names(keys: list[str]) -> dict[str, str]:
    """Map each of the dotted `keys` to its last component, if that is unambiguous."""
    leaves = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(leaves[key] for key in keys)
    unique = {leaf for leaf, count in counts.items() if count == 1 and leaf != "name"}
    return {key: leaf if leaf in unique else key for key, leaf in leaves.items()}
