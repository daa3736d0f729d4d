"""Tune rescoring weights by annealed minimum-risk training (Smith and Eisner 2006).

A metric of the top hypotheses is a noisy step function of the weights. That of the expected
statistics under a softmax of the totals is smooth, and approaches it as the softmax sharpens.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import softmax

from rnnlab.evaluation.nbest_metrics import NbestMetric
from rnnlab.inference.rescoring import NbestRescorer, RescoringWeights, Table

_SHARPNESSES = (2, 8, 32)  # inverse temperatures, for totals with a std of 1 within a list
_PENALTY_UNIT = 10.0  # nats
_ACOUSTIC_SCALES = (0.05, 0.125, 0.25, 0.5, 1.0)  # from which a search may start
_ACOUSTIC_SCALE_RANGE = (0.01, 1.0)
_MAX_ITERATIONS = 40


def tune_weights(rescorer: NbestRescorer, metric: NbestMetric) -> RescoringWeights:
    """Return weights whose `metric` is no worse than the default weights' or the first pass's."""

    def compute_loss(weights: RescoringWeights) -> float:
        return metric.sign * metric.evaluate_ranking(rescorer.compute_totals(weights))

    default = rescorer.default_weights
    first_pass = default._replace(lm_weight=(0.0,) * len(default.lm_weight))
    scaled = [default._replace(acoustic_scale=scale) for scale in _ACOUSTIC_SCALES]
    start = min(default, *scaled, key=compute_loss)
    annealed = map(_round_weights, _iter_annealed_weights(rescorer, metric, start))
    return min(*annealed, start, first_pass, key=compute_loss)


def _iter_annealed_weights(
    rescorer: NbestRescorer, metric: NbestMetric, start: RescoringWeights
) -> Iterator[RescoringWeights]:
    """Yield the weights with the lowest risk at each sharpness. Each search continues the last."""
    mask, model_count = rescorer.mask, len(rescorer.log_probs)

    def compute_mean_std(scores: Table) -> float:
        return float(scores.std(1, where=mask).mean()) or 1.0

    # The search is in units that make every weight about 1, whatever the recognizer's scale.
    first_pass_std = compute_mean_std(np.where(mask, rescorer.compute_first_pass(start), 0))
    lm_units = [first_pass_std / compute_mean_std(scores) for scores in rescorer.log_probs]
    bonus_unit = first_pass_std / compute_mean_std(rescorer.word_counts)
    units = np.array([*lm_units, *[_PENALTY_UNIT] * model_count, bonus_unit, start.acoustic_scale])

    def build_weights(point: NDArray[np.float64]) -> RescoringWeights:
        *per_model, bonus, scale = (point * units).tolist()
        return RescoringWeights(
            tuple(per_model[:model_count]), bonus, tuple(per_model[model_count:]), scale
        )

    def compute_risk(point: NDArray[np.float64], sharpness: float) -> float:
        totals = rescorer.compute_totals(build_weights(point))
        posteriors = softmax(totals * (sharpness / compute_mean_std(np.where(mask, totals, 0))), 1)
        expectations = np.tensordot(posteriors, metric.statistics)
        return metric.sign * metric.compute_from_expectations(expectations)

    penalties = np.divide(start.unknown_penalty, _PENALTY_UNIT)
    point = np.array([*[0.5 / model_count] * model_count, *penalties, 0, 1])
    scale_bounds = tuple(np.divide(_ACOUSTIC_SCALE_RANGE, start.acoustic_scale))
    # Beside a stronger model, a negative weight cancels the recognizer's internal language model.
    weight_bounds = (0 if model_count == 1 else None, None)
    bounds = [
        *[weight_bounds] * model_count,
        *[(0, None)] * model_count,
        (None, None),
        scale_bounds,
    ]
    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-6}
    for sharpness in _SHARPNESSES:
        point = minimize(compute_risk, point, (sharpness,), bounds=bounds, options=options).x
        yield build_weights(point)


def _round_weights(weights: RescoringWeights) -> RescoringWeights:
    """Round to 4 significant digits, so that the printed weights give the same result."""

    def round_value(value: float) -> float:
        return float(f"{value:.4g}")

    return RescoringWeights._make(
        tuple(map(round_value, value)) if isinstance(value, tuple) else round_value(value)
        for value in weights
    )
