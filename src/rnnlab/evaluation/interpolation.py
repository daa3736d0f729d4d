"""Fit the weights of an n-gram merge on a text, and evaluate its models on the same tokens."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rnnlab.data.codec import Codec
from rnnlab.data.vocabulary import END_ID, UNKNOWN_ID
from rnnlab.errors import require
from rnnlab.inference.oov import warn_if_many_unknown
from rnnlab.inference.perplexity import PerplexityAccumulator
from rnnlab.models import NgramLM
from rnnlab.models.mixture import fit_weights
from rnnlab.models.ngram.merging import NgramInterpolator


class MergeMetrics(NamedTuple):
    oov_rate: float  # of all tokens
    perplexity: float  # on the tokens that every model knows


class MergeTuner:
    def __init__(
        self, interpolator: NgramInterpolator, codec: Codec, lines: Iterable[str], path: Path
    ) -> None:
        """Score `lines`, which are from `path`, with each model of `interpolator`."""
        self.path, ids = path, codec.encode_all(list(filter(codec.is_sentence, lines)))
        is_word = ids != END_ID
        require(bool(is_word.any()), f"{path} contains no text")
        order = max(model.order for model in interpolator.models)
        padded_ids = np.pad(ids, (order - 1, 0), constant_values=END_ID)
        self._ngrams = np.lib.stride_tricks.sliding_window_view(padded_ids, order)
        self._log_probs = interpolator.score_ngrams(self._ngrams)  # [models, tokens]
        self._is_known = interpolator.is_known[:, ids]
        self._is_shared = self._is_known.all(0)
        require(bool((ids[is_word] != UNKNOWN_ID).any()), f"no model knows any word of {path}")
        warn_if_many_unknown(int((ids == UNKNOWN_ID).sum()), int(is_word.sum()))

    def fit_weights(self) -> list[float]:
        """Return the weights that maximize the likelihood of the words that any model knows."""
        return fit_weights(torch.from_numpy(self._log_probs[:, self._is_known.any(0)]))

    def evaluate_models(self, merged: NgramLM) -> list[MergeMetrics]:
        """Return the metrics of each model, and then those of `merged`."""
        all_log_probs = [*self._log_probs, merged.score_ngrams(self._ngrams)]
        all_known = [*self._is_known, self._is_known.any(0)]
        metrics = []
        for log_probs, is_known in zip(all_log_probs, all_known, strict=True):
            perplexity = PerplexityAccumulator()
            perplexity.update(torch.from_numpy(log_probs), torch.from_numpy(self._is_shared))
            metrics.append(MergeMetrics(float(1 - is_known.mean()), float(perplexity.compute())))
        return metrics

    def describe_tokens(self) -> str:
        """Return the sentence that says which tokens the perplexities cover."""
        counts = f"{self._is_shared.sum():,} of the {len(self._is_shared):,} tokens"
        return f"Perplexity is on the {counts} of {self.path} that every model knows."
