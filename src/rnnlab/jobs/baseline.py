"""`report --baseline`: compare each row of a leaderboard with one of them."""

from collections.abc import Sequence

from rnnlab.errors import require
from rnnlab.evaluation.significance import compare_with_baseline
from rnnlab.jobs.compare import Measurement, RunComparer, stack_counts
from rnnlab.reporting.filtering import filter_records
from rnnlab.reporting.leaderboard import (
    SIGNIFICANCE_LEVEL,
    BaselineComparison,
    Leaderboard,
    LeaderboardEntry,
    Significance,
)
from rnnlab.system.console import show_progress


def add_significance(leaderboards: list[Leaderboard], conditions: Sequence[str]) -> None:
    """Test each finished entry against the one that meets `conditions`, in each leaderboard."""
    records = [record for leaderboard in leaderboards for record in leaderboard.records]
    selected = {record.run for record in filter_records(records, conditions, "--baseline")}
    pairs = []
    for leaderboard in leaderboards:
        entries = [e for e in leaderboard.entries if selected & {r.run for r in e.finished}]
        labels = "; ".join(map(leaderboard.format_label, entries[:3]))
        message = f"--baseline matches {len(entries)} rows, such as {labels}"
        require(len(entries) < 2, f"{message}; repeat it with more conditions")
        pairs += [(leaderboard, entry) for entry in entries]
    require(bool(pairs), f"no run with {' '.join(conditions)} has finished")
    for leaderboard, baseline in pairs:
        _compare_entries(leaderboard, baseline)


def _compare_entries(leaderboard: Leaderboard, baseline: LeaderboardEntry) -> None:
    others = [entry for entry in leaderboard.entries if entry.finished and entry is not baseline]
    records = [record for entry in (baseline, *others) for record in entry.finished]
    # A search tests only its best trial, and the others must not meet the test split here.
    split = "test" if all(record.results["test"] for record in records) else "valid"
    is_dynamic = baseline.ranked_by == "dynamic"
    for record in records if is_dynamic else ():
        metrics = dict(record.results["test" if split == "test" else "valid"] or {})
        message = f"{record.run.path} did not adapt over its whole {split} split, as the test does"
        require(bool(metrics.get("dynamic_perplexity")), f"{message}; omit --by dynamic")
        require("dynamic_adapted_tokens" not in metrics, f"{message}; omit --by dynamic")

    comparer = RunComparer(split, dynamic=is_dynamic)
    measurements: list[Measurement] = []
    with show_progress("scoring", len(records), "runs") as update_progress:
        for measurement in comparer.iter_measurements([record.run for record in records]):
            measurements.append(measurement)
            update_progress(1)
    first = measurements[0]
    counts = stack_counts(measurements, [len(entry.finished) for entry in (baseline, *others)])
    comparisons = compare_with_baseline(counts[1:], counts[0], first.score, SIGNIFICANCE_LEVEL)
    for entry, (comparison, adjusted_p) in zip(others, comparisons, strict=True):
        has_replicates = entry.has_replicates and baseline.has_replicates
        entry.significance = Significance(comparison.p, adjusted_p, has_replicates)
    name = f"{split} dynamic" if is_dynamic else split
    if first.metric == "BLEU":
        name += " BLEU"
    leaderboard.comparison = BaselineComparison(baseline, name, len(first.counts), len(others))
