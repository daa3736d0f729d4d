"""The data of the dashboard's charts. A chart has metrics of one kind, split and set of tokens."""

import colorsys
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from rnnlab.reporting.columns import get_comparable_perplexity, make_metric_getter
from rnnlab.reporting.curves import PALETTE, compute_mean_curve, compute_y_range
from rnnlab.reporting.importance import collect_setting_results
from rnnlab.reporting.leaderboard import Leaderboard, LeaderboardEntry
from rnnlab.reporting.records import TRAIN_PERPLEXITY, VALID_PERPLEXITY

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon")
_SPLIT_NAMES = {"test": "test", "valid": "validation"}
_GOLDEN_FRACTION = 0.618034


class _BarPair(NamedTuple):
    metric: str
    static: float
    adapted: float


def get_color(rank: int) -> str:
    """Return the color of the entry at `rank`. Past the palette, neighbors have distant hues."""
    if rank < len(PALETTE):
        return PALETTE[rank]
    rgb = colorsys.hls_to_rgb(rank * _GOLDEN_FRACTION % 1, 0.3 + 0.1 * (rank % 3), 0.75)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def build_series(leaderboard: Leaderboard, rank: int) -> dict[str, Any]:
    """Return the label, the style and the learning curves of the entry at `rank`."""
    entry = leaderboard.entries[rank]

    def serialize_curve(column: str) -> dict[str, list[float]]:
        curve = compute_mean_curve(entry, column)._asdict()
        return {key: [round(value, 3) for value in values] for key, values in curve.items()}

    train, valid = map(serialize_curve, (TRAIN_PERPLEXITY, VALID_PERPLEXITY))
    has_steps = bool(train["steps"]) or (bool(valid["steps"]) and not entry.is_ngram)
    static = entry.summarize_metric(make_metric_getter("valid", "perplexity")).mean
    y_range = compute_y_range(entry)
    notes = [] if entry.status == "finished" else [entry.status]
    if has_steps and not y_range:
        notes.append("off the axis")
    if not entry.representative.validates_whole_split:
        notes.append("validated on part of the split")
    return {
        "label": leaderboard.format_label(entry),
        "note": ", ".join(notes),
        "color": get_color(rank),
        "symbol": _SYMBOLS[rank % len(_SYMBOLS)],
        "train": train,
        "valid": valid,
        "baseline": None if has_steps else static,
        "range": y_range,
    }


def build_bar_charts(leaderboard: Leaderboard) -> list[dict[str, Any]]:
    """Return a chart of static against adapted values for each metric, split, stage and length."""
    charts = defaultdict(list)
    for split, stage in product(_SPLIT_NAMES, ("dynamic", "cache")):
        for index, entry in enumerate(leaderboard.entries):
            limit = entry.representative.get_token_limit(split, stage)
            tokens = f", first {limit:,} tokens" if limit else ""
            for metric, *values in _iter_bar_pairs(entry, split, stage):
                charts[stage, f"{_SPLIT_NAMES[split]} {metric}{tokens}"].append([index, *values])
    return [{"stage": stage, "axis": axis, "bars": bars} for (stage, axis), bars in charts.items()]


def _iter_bar_pairs(entry: LeaderboardEntry, split: str, stage: str) -> Iterator[_BarPair]:
    def get_mean(key: str) -> float | None:
        return entry.summarize_metric(make_metric_getter(split, key)).mean

    if stage == "dynamic" and (bleu := get_mean("dynamic_bleu")) is not None:
        static_bleu = get_mean("comparable_bleu")
        yield _BarPair("BLEU", get_mean("bleu") or 0 if static_bleu is None else static_bleu, bleu)
    static = entry.summarize_metric(partial(get_comparable_perplexity, split=split, stage=stage))
    if static.mean and (adapted := get_mean(f"{stage}_perplexity")):
        if (bits := get_mean(f"{stage}_bits_per_character")) and adapted > 1:
            yield _BarPair("bits per character", bits * math.log(static.mean, adapted), bits)
        yield _BarPair("perplexity", static.mean, adapted)


def build_setting_charts(leaderboard: Leaderboard, keys: list[str]) -> list[dict[str, Any]]:
    """Return a chart of the objective for each of `keys` that has two values to show."""
    results = {key: collect_setting_results(leaderboard, key) for key in keys}
    return [
        {"key": key, "results": points}
        for key, points in results.items()
        if len({point.value for point in points}) > 1
    ]
