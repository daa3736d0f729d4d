"""Significance tests: a paired bootstrap over sentences, plus the variance over seeds."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from rnnlab.errors import require

Counts = NDArray[np.float64]  # [seeds, sentences, K]: the sufficient statistics of a score
Score = Callable[[NDArray[np.float64]], float]  # from the K totals

RESAMPLES = 2000
MIN_SENTENCES = 10  # with fewer, the resamples understate the variance too much

_CONFIDENCE = 0.95


class Comparison(NamedTuple):
    a: float  # the mean over its seeds
    b: float
    difference: float  # a - b
    low: float
    high: float
    p: float  # two-sided


def compute_perplexity_from_totals(totals: NDArray[np.float64]) -> float:
    """Return the perplexity for `totals` = (nats, token count)."""
    return math.exp(totals[0] / max(totals[1], 1))


def run_paired_bootstrap(
    a: Counts, b: Counts, score: Score, resamples: int = RESAMPLES, seed: int = 0
) -> Comparison:
    """Compare `a` and `b` by `score` on each resample of the sentences (Koehn 2004).

    With several seeds, the variance of their mean is added to the bootstrap's, and the interval
    is Student's with Satterthwaite's degrees of freedom: a bootstrap of three seeds is too narrow.
    They are capped at the seeds' own, since seeds that agree by chance would inflate them.
    """
    count = a.shape[1]
    require(count > 1, f"a confidence interval requires at least two sentences, got {count}")

    def score_seeds(system: Counts, weights: NDArray[np.float64]) -> list[float]:
        return list(map(score, weights @ system))

    def compute_difference(indices: NDArray[np.int64]) -> float:
        weights = np.bincount(indices, minlength=count).astype(np.float64)
        return float(np.mean(score_seeds(a, weights)) - np.mean(score_seeds(b, weights)))

    seed_scores = [score_seeds(system, np.ones(count)) for system in (a, b)]
    mean_a, mean_b = (float(np.mean(scores)) for scores in seed_scores)
    difference = mean_a - mean_b
    options = {"n_resamples": resamples, "batch": 50, "method": "percentile", "vectorized": False}
    result = stats.bootstrap([np.arange(count)], compute_difference, rng=seed, **options)

    # Variance components: (variance of the mean, degrees of freedom).
    components = [(np.var(x, ddof=1) / len(x), len(x) - 1) for x in seed_scores if len(x) > 1]
    if any(variance for variance, _ in components):
        seed_dof = sum(dof for _, dof in components)
        components.append((result.standard_error**2, count - 1))
        total = sum(variance for variance, _ in components)
        total_dof = total**2 / sum(variance**2 / dof for variance, dof in components)
        student = stats.t(min(total_dof, seed_dof), scale=total**0.5)
        margin = student.interval(_CONFIDENCE)[1]
        low, high = difference - margin, difference + margin
        p = 2 * student.sf(abs(difference))
    else:
        samples = result.bootstrap_distribution
        low, high = result.confidence_interval
        p = min(1.0, 2 * (min((samples <= 0).sum(), (samples >= 0).sum()) + 1) / (resamples + 1))
    return Comparison(mean_a, mean_b, difference, float(low), float(high), float(p))


def adjust_by_holm(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted to bound the family-wise error rate (Holm 1979)."""
    adjusted, largest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        adjusted[index] = largest = max(largest, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted


def compare_with_baseline(
    systems: Sequence[Counts],
    baseline: Counts,
    score: Score,
    level: float,
    resamples: int = RESAMPLES,
) -> list[tuple[Comparison, float]]:
    """Compare each of `systems` with `baseline`, and return that with its Holm-adjusted p-value."""
    # A bootstrap's smallest p-value is 2 / resamples, which must be able to reach `level`.
    resamples = max(resamples, math.ceil(4 * len(systems) / level))
    comparisons = [run_paired_bootstrap(system, baseline, score, resamples) for system in systems]
    return list(zip(comparisons, adjust_by_holm([c.p for c in comparisons]), strict=True))
