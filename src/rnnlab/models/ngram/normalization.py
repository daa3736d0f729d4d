"""Recompute back-off weights, so that every context's distribution sums to 1."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnnlab.models.ngram.model import NgramLM
from rnnlab.models.ngram.table import ZERO_LOG_PROB, Floats, Integers

MIN_MASS = 1e-6  # a smaller remainder of float32 probabilities is rounding error


class ContextMasses(NamedTuple):
    """An entry for each n-gram `h w` of a chunk of one order. h' is h less its first word."""

    nodes: slice
    contexts: Integers
    log_probs: Floats  # log p(w | h)
    lower_log_probs: Floats  # log p(w | h')
    remainders: Floats  # 1 - the sum of p(v | h) over the stored n-grams h v
    lower_remainders: Floats  # 1 - the sum of p(v | h') over the same words


def iter_context_masses(model: NgramLM) -> Iterator[ContextMasses]:
    """Yield the n-grams of `model` from the bigrams up, each from the table as it then is."""
    table = model.table
    for length, level in enumerate(table.get_levels()[1:], 2):
        for nodes in table.iter_chunks(level):
            contexts = table.get_contexts(nodes)
            indices = contexts - contexts[0]
            log_probs = table.log_probs[nodes].astype(float)
            lower = model.score_ngrams(table.get_ngrams(nodes, length)[:, 1:]).astype(float)
            remainders = (1 - np.bincount(indices, np.exp(x))[indices] for x in (log_probs, lower))
            yield ContextMasses(nodes, contexts, log_probs, lower, *remainders)


def normalize_model(model: NgramLM) -> None:
    """Set backoff(h) = remainder(h) / lower remainder(h) in `model`, from the lowest order up."""
    table = model.table
    unigrams = table.log_probs[: model.vocab_size]
    unigrams -= np.log(np.exp(unigrams, dtype=float).sum())
    table.backoffs[:] = 0
    for chunk in iter_context_masses(model):
        # If no mass is left, or no word to give it to, the stored n-grams are scaled to sum to 1.
        backs_off = (chunk.remainders > 0) & (chunk.lower_remainders > MIN_MASS)
        remainders = np.where(backs_off, chunk.remainders, np.exp(ZERO_LOG_PROB))
        table.backoffs[chunk.contexts] = np.log(remainders / chunk.lower_remainders.clip(MIN_MASS))
        table.log_probs[chunk.nodes] -= np.log(np.where(backs_off, 1, 1 - chunk.remainders))
