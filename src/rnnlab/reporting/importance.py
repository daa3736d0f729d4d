"""How much of a leaderboard's ranking each setting explains."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from rnnlab.reporting.leaderboard import Leaderboard, LeaderboardEntry
from rnnlab.reporting.records import VALID_PERPLEXITY, to_loss

_MAX_BIN_COUNT = 4
_STOPPED_STATUSES = ("pruned", "diverged", "failed")


class SettingResult(NamedTuple):
    entry_index: int  # in the leaderboard
    value: float | str | None  # of the setting
    metric: float | None  # None if the entry stopped without a value of the objective
    status: str


def collect_setting_results(leaderboard: Leaderboard, key: str) -> list[SettingResult]:
    """Pair each entry's metric with its value of `key`: all numbers or None, or all strings."""
    results = [
        result._replace(value=settings[key])
        for result in _collect_results(leaderboard)
        if key in (settings := leaderboard.entries[result.entry_index].representative.settings)
    ]
    try:
        return [result._replace(value=_parse_number(str(result.value))) for result in results]
    except ValueError:
        return results


def rank_settings_by_importance(leaderboard: Leaderboard) -> list[str]:
    """Return the settings that differ in `leaderboard`, in descending order of importance."""
    results, objective = _collect_results(leaderboard), leaderboard.entries[0].ranked_by
    losses = [to_loss(result.metric, objective) for result in results]
    ranks = {  # ties share a rank, and an entry without a metric is last
        result.entry_index: sum((other < loss) + (other == loss) / 2 for other in losses)
        for result, loss in zip(results, losses, strict=True)
    }

    def compute_importance(key: str) -> float:
        return _compute_explained_variation(collect_setting_results(leaderboard, key), ranks)

    return sorted(leaderboard.differing_settings, key=compute_importance, reverse=True)


def _collect_results(leaderboard: Leaderboard) -> list[SettingResult]:
    """Return a result without a value for each entry that has ended."""
    results = []
    for index, entry in enumerate(leaderboard.entries):
        status = entry.representative.results["status"]
        if entry.finished and (metric := entry.measured_objective) is not None:
            results.append(SettingResult(index, None, metric, status))
        elif status in _STOPPED_STATUSES:
            results.append(SettingResult(index, None, _get_pruned_metric(entry), status))
    return results


def _get_pruned_metric(entry: LeaderboardEntry) -> float | None:
    """Return the best point of a pruned trial's curve, if that curve measures the objective."""
    record = entry.representative
    is_objective = entry.ranked_by == "static" and record.validates_whole_split
    if record.results["status"] != "pruned" or not is_objective:
        return None
    return min((point.value for point in record.history.curves[VALID_PERPLEXITY]), default=None)


def _parse_number(text: str) -> float | None:
    if text == "None":
        return None
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _compute_explained_variation(results: list[SettingResult], ranks: dict[int, float]) -> float:
    """Return the sum of squares of `ranks` between the setting's values, less that due to chance.

    This is the numerator of omega squared, so a setting of few of the runs explains little.
    """
    numbers = sorted({result.value for result in results if isinstance(result.value, float)})
    bin_count = min(_MAX_BIN_COUNT, max(2, len(results) // 2))
    bins: dict[object, object] = {
        number: index * bin_count // len(numbers) for index, number in enumerate(numbers)
    }
    groups = defaultdict(list)
    for result in results:
        groups[bins.get(result.value, result.value)].append(ranks[result.entry_index])
    if len(groups) < 2:
        return -math.inf
    if len(groups) == len(results):
        return 0.0
    total = statistics.pvariance([ranks[result.entry_index] for result in results]) * len(results)
    within = sum(statistics.pvariance(group) * len(group) for group in groups.values())
    return total - within - (len(groups) - 1) * within / (len(results) - len(groups))
