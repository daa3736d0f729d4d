"""Read runs back from their directories: config, results and `metrics.csv`."""

import csv
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from rnnlab.errors import UserError, format_error, require
from rnnlab.runs.evaluations import merge_evaluations
from rnnlab.runs.results import Results, create_empty_results, is_same_probe
from rnnlab.runs.run_directory import DERIVED_KEYS, Run, flatten_dict, is_abandoned
from rnnlab.runs.unused_settings import Rule, iter_unused_rules, match_rules

TRAIN_PERPLEXITY, VALID_PERPLEXITY = "train/perplexity", "valid/perplexity"

_RECENT_POINT_COUNT = 10


class Point(NamedTuple):
    step: int
    seconds: float
    value: float


class History:
    """The perplexity curves in a run's `metrics.csv`."""

    def __init__(self, file: Path) -> None:
        self.curves: dict[str, list[Point]] = {TRAIN_PERPLEXITY: [], VALID_PERPLEXITY: []}
        self.problem: str | None = None
        text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
        rows = csv.DictReader(text.split("\n")[:-1])  # the last line may be incomplete
        try:
            for row in rows:
                try:
                    self._add_row(row)
                except (KeyError, TypeError, ValueError):
                    self.problem = f"line {rows.line_num} of {file.name} cannot be read"
        except csv.Error:
            self.problem = f"{file.name} cannot be read past line {rows.line_num}"

    def _add_row(self, row: dict[str, str]) -> None:
        step = int(row["step"])
        for column, points in self.curves.items():
            if row.get(column) and math.isfinite(value := float(row[column])):
                points.append(Point(step, float(row["seconds"]), value))

    @property
    def step(self) -> int | None:
        return max((points[-1].step for points in self.curves.values() if points), default=None)

    def get_latest(self, column: str) -> float | None:
        return self.curves[column][-1].value if self.curves[column] else None

    def estimate_remaining_seconds(self, total_steps: int | None) -> float | None:
        """Extrapolate the time until `total_steps` from the most recent points."""
        points = [Point(0, 0.0, 0.0), *self.curves[TRAIN_PERPLEXITY]][-_RECENT_POINT_COUNT:]
        first, last = points[0], points[-1]
        if not total_steps or last.step <= first.step:
            return None
        remaining_steps = max(0, total_steps - last.step)
        return remaining_steps * (last.seconds - first.seconds) / (last.step - first.step)


Objective: TypeAlias = Literal["static", "dynamic", "bleu"]

# These do not change what a run learns, so runs that differ only in them are replicates.
_IGNORED_KEYS = ("seed", "run_dir", "resume", "trial", "sweep", "logger", "imports")
_IGNORED_PREFIXES = (
    "callbacks.checkpoint",
    "trainer.log_every",
    "trainer.enable_progress",
)


def get_objective_value(results: Mapping[str, Any], objective: Objective) -> float | None:
    """Return the validation metric for `objective`; an n-gram's is always the static one."""
    is_adapted = objective == "dynamic" and results["family"] != "ngram"
    key = "bleu" if objective == "bleu" else "dynamic_perplexity" if is_adapted else "perplexity"
    return (results["valid"] or {}).get(key)


def to_loss(value: float | None, objective: Objective) -> float:
    """Convert a `value` of `objective` to a number for which lower is better."""
    return math.inf if value is None else -value if objective == "bleu" else value


@dataclass
class RunRecord:
    run: Run
    config: dict[str, Any]
    results: Results

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The config by dotted key, without the settings that had no effect on this run."""
        fields = flatten_dict(self.config)
        rules: list[Rule] = []
        with suppress(KeyError):  # a mixture has no model, and an early release lacks settings
            rules.extend(iter_unused_rules(self.config, self.config["model"]["family"]))
        unused = match_rules(rules, fields)
        if not self.results.get("data_fingerprint"):  # it failed before it could derive them
            unused |= {key: "" for key in DERIVED_KEYS if fields.get(key) is None}
        return {key: value for key, value in fields.items() if key not in unused}

    @cached_property
    def settings(self) -> dict[str, str]:
        """The `fields` that change what the run learns, other than its seed."""
        settings = {
            key: str(value)
            for key, value in self.fields.items()
            if key.partition(".")[0] not in _IGNORED_KEYS and not key.startswith(_IGNORED_PREFIXES)
        }
        return settings or {"directory": str(self.run.path)}

    @property
    def validates_whole_split(self) -> bool:
        """Whether the validation curve is on the same tokens as the final validation metric."""
        return str(self.fields.get("trainer.limit_val_batches", 1.0)) == "1.0"

    def get_token_limit(self, split: str, stage: str) -> int | None:
        """Return the number of tokens of `split` that `stage` evaluated, unless that is all."""
        metrics: Any = dict(self.results).get(split) or {}
        count = metrics.get(f"{stage}_adapted_tokens")
        return count if count and count < metrics["tokens"] else None

    @property
    def seed(self) -> int | None:
        return self.config.get("seed")

    @cached_property
    def history(self) -> History:
        return History(self.run.metrics_file)

    @cached_property
    def started(self) -> datetime:
        """The local start time, or if none is stored the oldest file's modification time."""
        if stored := self.results.get("started"):
            return datetime.fromisoformat(stored).astimezone()
        files = (path.lstat().st_mtime for path in self.run.path.iterdir())
        return datetime.fromtimestamp(min(files)).astimezone()

    @property
    def problems(self) -> list[str]:
        error = self.results.get("error")
        lines = [f"{self.run.path} {self.results['status']}: {error}"] if error else []
        if self.history.problem:
            lines.append(f"{self.run.path}: {self.history.problem}")
        return lines


def read_runs(paths: Iterable[Path]) -> list[RunRecord]:
    """Return a record for each run directory at or below `paths`."""
    directories: dict[Path, Path] = {}
    for path in paths:
        if not path.is_file():  # a glob such as `runs/sweep/*` also matches log files
            matches = {match.resolve(): match for match in _find_run_directories(path)}
            require(bool(matches), f"there is no run in {path}")
            directories |= matches
    require(bool(directories), "expected run directories, got only files")
    records = [_read_record(Run(directory)) for directory in directories.values()]
    _add_code_versions(records)
    return records


def _add_code_versions(records: list[RunRecord]) -> None:
    """Add the setting `code_version` where one model was trained with different user code."""
    groups: dict[object, list[RunRecord]] = defaultdict(list)
    for record in records:
        if record.results.get("code_probe"):
            settings = record.settings.items()
            model_settings = frozenset(item for item in settings if item[0].startswith("model."))
            corpus_key = record.results.get("data_fingerprint"), record.results["vocab_size"]
            groups[model_settings, record.results["context"], corpus_key].append(record)
    for group in groups.values():
        versions: list[list[RunRecord]] = []  # in order of their first run
        for record in sorted(group, key=lambda record: record.started):
            probe = record.results["code_probe"]
            for version in versions:
                if is_same_probe(probe, version[0].results["code_probe"]):
                    version.append(record)
                    break
            else:
                versions.append([record])
        for number, version in enumerate(versions if len(versions) > 1 else [], 1):
            for record in version:
                record.settings["code_version"] = str(number)


def _find_run_directories(path: Path) -> Iterator[Path]:
    for directory, children, files in os.walk(path):
        children.sort(key=lambda name: (len(name), name) if name.isdigit() else (1 << 30, name))
        if "results.json" in files or "config.yaml" in files:
            children.clear()
            yield Path(directory)


def _read_record(run: Run) -> RunRecord:
    try:
        config = run.config
        results = create_empty_results() | run.results
        if results["status"] == "running" and is_abandoned(run.path):
            results = create_empty_results() | run.results  # it may have ended just now
            if results["status"] == "running":
                hint = f"continue with: rnnlab train {run.format_override('resume')}"
                results |= {"status": "dead", "error": f"its process has exited; {hint}"}
        return RunRecord(run, *merge_evaluations(run, config, results))
    except (UserError, OSError, KeyError, TypeError, ValueError) as error:
        results = create_empty_results() | {"status": "unreadable", "error": format_error(error)}
        return RunRecord(run, {}, results)
