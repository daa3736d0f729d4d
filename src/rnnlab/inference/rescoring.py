"""Rescore the n-best lists of a speech recognizer or a translator with language models."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlab.data.codec import detect_case
from rnnlab.errors import require
from rnnlab.inference.nbest import Utterance
from rnnlab.inference.oov import compute_default_oov_penalty
from rnnlab.inference.predictor import Predictor
from rnnlab.inference.spoken_units import split_spoken_units

Table = NDArray[np.float64]  # [utterances, max list size]

DEFAULT_LM_WEIGHT = 0.3  # of all models together
DEFAULT_ACOUSTIC_SCALE = 1 / 12  # Kaldi's
_CASE_SAMPLE_SIZE = 20


class RescoringWeights(NamedTuple):
    """total = first pass + word_bonus * words + the sum over the models of their terms.

    A model's term is lm_weight * (log_prob - unknown_penalty * oov).
    """

    lm_weight: tuple[float, ...]
    word_bonus: float
    unknown_penalty: tuple[float, ...]
    acoustic_scale: float  # of Kaldi's acoustic costs, in the first pass


class ModelScores(NamedTuple):
    """What one model gives each hypothesis of all lists."""

    log_probs: list[float]
    oov_counts: list[int]
    default_penalty: float


class Rescored(NamedTuple):
    id: str | int
    text: str
    total: float
    first_pass: float
    log_prob: float  # of the first model
    log_probs: list[float]  # of each model


def score_hypotheses(predictor: Predictor, utterances: Sequence[Utterance]) -> ModelScores:
    """Score the hypotheses of `utterances` with `predictor`, which tokenizes them in its way."""
    require(not predictor.model.is_adaptive, "rescoring requires a static model")
    texts = [text for utterance in utterances for text in utterance.hypotheses]
    # Many recognizers write only capitals, which a model of mixed-case text has hardly seen.
    if predictor.codec.case is None and detect_case(texts) == "upper":
        texts = _choose_likelier_case(predictor, texts)
    scores = list(predictor.iter_scores(texts, chunk_size=len(texts)))
    penalty = compute_default_oov_penalty(predictor.model)
    return ModelScores([s.log_prob for s in scores], [s.oov for s in scores], penalty)


def _choose_likelier_case(predictor: Predictor, texts: list[str]) -> list[str]:
    """Return `texts` as they are or in sentence case, whichever the model prefers on a sample."""
    sample = texts[:: len(texts) // _CASE_SAMPLE_SIZE + 1]

    def rate_case(convert: Callable[[str], str]) -> tuple[int, float]:
        scorer = predictor.create_scorer()
        scores, _ = scorer.score_chunk(list(map(convert, sample)))
        return -sum(score.oov for score in scores), sum(score.log_prob for score in scores)

    return list(map(max((str.upper, str.capitalize), key=rate_case), texts))


class NbestRescorer:
    """Ranks scored n-best lists under any weights. A tie selects the first hypothesis."""

    def __init__(self, utterances: Sequence[Utterance], scores: Sequence[ModelScores]) -> None:
        self.utterances = utterances
        sizes = np.array([len(utterance.hypotheses) for utterance in utterances])
        self.mask = np.arange(sizes.max()) < sizes[:, None]
        self.base_scores = self.pad_values([s for u in utterances for s in u.scores], -np.inf)
        acoustic = [score for utterance in utterances for score in utterance.acoustic or ()]
        self.acoustic = self.pad_values(acoustic) if acoustic else None
        self.log_probs = np.stack([self.pad_values(model.log_probs) for model in scores])
        self.oov_counts = np.stack([self.pad_values(model.oov_counts) for model in scores])
        texts = (text for utterance in utterances for text in utterance.hypotheses)
        self.hypothesis_units = list(map(split_spoken_units, texts))
        self.word_counts = self.pad_values(list(map(len, self.hypothesis_units)))
        lm_weights = (DEFAULT_LM_WEIGHT / len(scores),) * len(scores)
        penalties = tuple(model.default_penalty for model in scores)
        self.default_weights = RescoringWeights(lm_weights, 0.0, penalties, DEFAULT_ACOUSTIC_SCALE)

    def select_best_hypotheses(self, weights: RescoringWeights) -> list[Rescored]:
        """Return the hypothesis of each utterance with the highest total under `weights`."""
        totals, first_pass = self.compute_totals(weights), self.compute_first_pass(weights)
        results = []
        for index, (utterance, rank) in enumerate(
            zip(self.utterances, totals.argmax(1), strict=True)
        ):
            scores = float(totals[index, rank]), float(first_pass[index, rank])
            log_probs = self.log_probs[:, index, rank].tolist()
            text = utterance.hypotheses[rank]
            results.append(Rescored(utterance.id, text, *scores, log_probs[0], log_probs))
        return results

    def compute_first_pass(self, weights: RescoringWeights) -> Table:
        """Return the recognizer's scores, with -inf past the end of a list."""
        if self.acoustic is None:
            return self.base_scores
        return self.base_scores + weights.acoustic_scale * self.acoustic

    def compute_totals(self, weights: RescoringWeights) -> Table:
        """Return the scores that rank the hypotheses, with -inf past the end of a list."""
        totals = self.compute_first_pass(weights) + weights.word_bonus * self.word_counts
        terms = weights.lm_weight, self.log_probs, weights.unknown_penalty, self.oov_counts
        for weight, log_probs, penalty, oov_counts in zip(*terms, strict=True):
            totals += weight * (log_probs - penalty * oov_counts)
        return totals

    def pad_values(self, values: Any, padding: float = 0.0) -> Table:
        """Arrange `values` [hypotheses, ...] as [utterances, max list size, ...]."""
        table = np.full((*self.mask.shape, *np.shape(values)[1:]), padding)
        table[self.mask] = values
        return table
