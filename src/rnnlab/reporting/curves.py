"""Learning curves averaged over seeds, and their plot."""

import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnlab.errors import require
from rnnlab.reporting.columns import make_metric_getter
from rnnlab.reporting.leaderboard import Leaderboard, LeaderboardEntry
from rnnlab.reporting.plots import create_figure
from rnnlab.reporting.records import TRAIN_PERPLEXITY, VALID_PERPLEXITY, Point

CURVE_PLOT_TITLE = "rnnlab: learning curves"

# Okabe and Ito's colors, which color-blind readers can tell apart.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")

_MARKERS = "osD^vP*X"
_MAX_POINTS = 150
_MAX_RANGE_RATIO = 10
_get_valid_perplexity = make_metric_getter("valid", "perplexity")
_PANEL_INCHES = (5.5, 3.3)


class Curve(NamedTuple):
    steps: list[int]
    seconds: list[float]
    means: list[float]
    stds: list[float]  # the sample standard deviation over seeds, or 0 for one seed


def compute_mean_curve(entry: LeaderboardEntry, column: str) -> Curve:
    """Average `column` over the seeds of `entry` (finished ones, if any) at their common steps."""
    by_step: dict[int, list[Point]] = defaultdict(list)
    for record in entry.finished or entry.records_by_seed:
        for point in {point.step: point for point in record.history.curves[column]}.values():
            by_step[point.step].append(point)
    seed_count = max(map(len, by_step.values()), default=0)
    steps = sorted(step for step, points in by_step.items() if len(points) == seed_count)
    steps = steps[:: -(1 + len(steps) // _MAX_POINTS)][::-1]  # subsample, keeping the last step
    values = [[point.value for point in by_step[step]] for step in steps]
    seconds = [statistics.fmean(point.seconds for point in by_step[step]) for step in steps]
    stds = [statistics.stdev(samples) if seed_count > 1 else 0.0 for samples in values]
    return Curve(steps, seconds, list(map(statistics.fmean, values)), stds)


def compute_y_range(entry: LeaderboardEntry) -> tuple[float, float] | None:
    """Return the perplexities that an axis should show of `entry`, or None if it diverged."""
    valid, train = (
        compute_mean_curve(entry, c).means for c in (VALID_PERPLEXITY, TRAIN_PERPLEXITY)
    )
    values = [*valid, *train]
    if not train and (static := entry.summarize_metric(_get_valid_perplexity).mean):
        return static, static
    results = entry.representative.results
    is_diverged = results["status"] == "diverged"
    if not values or is_diverged or min(values) > 2 * (results["vocab_size"] or math.inf):
        return None
    # The loss of the first steps, or a spike, would flatten the rest of every curve.
    high = max([*(1.3 * value for value in valid), *train[len(train) // 6 :]])
    return min(values), min(high, _MAX_RANGE_RATIO * min(valid or train))


def plot_curves(leaderboards: list[Leaderboard], x_axis: str, path: Path) -> None:
    """Plot the best entries of each leaderboard against `x_axis`, "steps" or "seconds"."""
    leaderboards = list(filter(_get_validated_entries, leaderboards))
    require(bool(leaderboards), "no run has validated yet, so there is no curve to plot")
    width, height = _PANEL_INCHES
    with create_figure(path, CURVE_PLOT_TITLE, (width, height * len(leaderboards))) as figure:
        panels = figure.subplots(len(leaderboards), squeeze=False)[:, 0]
        for axes, leaderboard in zip(panels, leaderboards, strict=True):
            _draw_panel(axes, leaderboard, x_axis)


def _get_validated_entries(leaderboard: Leaderboard) -> list[LeaderboardEntry]:
    entries = leaderboard.entries
    return [entry for entry in entries if compute_mean_curve(entry, VALID_PERPLEXITY).steps]


def _draw_panel(axes: Any, leaderboard: Leaderboard, x_axis: str) -> None:
    entries = _get_validated_entries(leaderboard)
    lines, labels, y_ranges, has_band = [], [], [], False
    for entry, color, marker in zip(entries, PALETTE, _MARKERS, strict=False):
        valid = compute_mean_curve(entry, VALID_PERPLEXITY)
        train = compute_mean_curve(entry, TRAIN_PERPLEXITY)
        lines.append(_draw_entry(axes, valid, train, x_axis, color, marker))
        y_ranges.append(y_range := compute_y_range(entry))
        labels.append(leaderboard.format_label(entry) + ("" if y_range else " (diverged)"))
        has_band |= any(valid.stds)

    title = "Validation" + (" ± s.d. over seeds" if has_band else "")
    title += f", best {len(lines)} of {len(entries)}" if len(entries) > len(lines) else ""
    lines += axes.plot([], [], color="grey", lw=0.7, ls="--")
    style = {"frameon": False, "fontsize": 7.5, "title_fontsize": 7.5, "alignment": "left"}
    axes.legend(lines, [*labels, "training"], title=title, **style)
    axes.set_title(leaderboard.title, fontsize=8, loc="left")
    axes.set_xlabel("Training time (s)" if x_axis == "seconds" else "Training step")
    _format_axes(axes, [value for y_range in y_ranges for value in y_range or ()])


def _draw_entry(axes: Any, valid: Curve, train: Curve, x_axis: str, color: str, marker: str) -> Any:
    """Draw the `valid` and `train` curves, and return the line for the legend."""
    if not train.steps:  # an n-gram model has no training steps
        return axes.axhline(valid.means[-1], color=color, lw=1.2, ls=":")
    axes.plot(getattr(train, x_axis), train.means, color=color, lw=0.7, ls="--", alpha=0.5)
    x, means = getattr(valid, x_axis), np.array(valid.means)
    band = means - valid.stds, means + valid.stds
    if len(x) > 1:
        axes.fill_between(x, *band, color=color, alpha=0.25, lw=0)
    else:  # a band around one point has no area
        axes.vlines(x, *band, color=color, alpha=0.25, lw=5)
    marker_style = {"marker": marker, "ms": 3.5, "markevery": 1 + len(x) // 15}
    return axes.plot(x, means, color=color, lw=1.4, **marker_style)[0]


def _format_axes(axes: Any, y_limits: list[float]) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

    axes.set(yscale="log", xlim=(0, None), ylabel="Perplexity")
    low, high = axes.set_ylim((min(y_limits) / 1.05, max(y_limits) * 1.05) if y_limits else None)
    axes.yaxis.set_major_locator(MaxNLocator(6) if high < 8 * low else LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", lw=0.4, alpha=0.4)
