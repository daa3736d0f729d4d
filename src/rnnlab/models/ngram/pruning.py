"""Relative-entropy pruning of a back-off model (Stolcke 1998)."""

import numpy as np
from numpy.typing import NDArray

from rnnlab.errors import require
from rnnlab.models.ngram.model import NgramLM
from rnnlab.models.ngram.normalization import MIN_MASS, iter_context_masses, normalize_model
from rnnlab.models.ngram.table import NgramTable


def prune_by_threshold(model: NgramLM, threshold: float) -> NgramLM:
    """Remove the n-grams whose removal raises perplexity by a fraction under `threshold`."""
    entropies, cutoff = compute_relative_entropies(model), np.log1p(threshold)
    _protect_dependencies(model.table, entropies, cutoff)
    return _build_pruned_model(model.table, entropies >= cutoff)


def prune_to_size(model: NgramLM, ngram_count: int) -> NgramLM:
    """Keep the `ngram_count` n-grams whose removal would cost most."""
    require(ngram_count >= model.vocab_size, f"the {model.vocab_size:,} unigrams are always kept")
    entropies = compute_relative_entropies(model)
    removed_count = max(0, len(entropies) - ngram_count)
    cutoff = np.partition(entropies, removed_count)[removed_count]
    _protect_dependencies(model.table, entropies, cutoff)
    cutoff = np.partition(entropies, removed_count)[removed_count]
    keep_mask = entropies > cutoff
    # Of tied n-grams the shorter come first, so none is kept without its context and its suffix.
    keep_mask[np.flatnonzero(entropies == cutoff)[: ngram_count - keep_mask.sum()]] = True
    return _build_pruned_model(model.table, keep_mask)


def compute_relative_entropies(model: NgramLM) -> NDArray[np.float32]:
    """Return for each n-gram `h w` the relative entropy of the model without it, in nats.

    Removing it changes p(w | h) to a'(h) p(w | h'), and the back-off weight from a(h) to a'(h):

        -p(h) (p(w | h) log(a'(h) p(w | h') / p(w | h)) + remainder(h) log(a'(h) / a(h)))
    """
    table = model.table
    entropies = np.full(len(table.keys), np.inf, np.float32)  # unigrams are never removed
    # log p(h w), by the chain rule. That of <s> is that of </s>, which shares its node.
    joint_log_probs = table.log_probs.copy()
    for chunk in iter_context_masses(model):
        log_p_h = joint_log_probs[chunk.contexts].astype(float)
        joint_log_probs[chunk.nodes] = log_p_h + chunk.log_probs
        p, remainder = np.exp(chunk.log_probs), chunk.remainders.clip(MIN_MASS)
        lower_remainder = chunk.lower_remainders.clip(MIN_MASS)
        log_a = np.log(remainder / lower_remainder)
        new_log_a = np.log((remainder + p) / (lower_remainder + np.exp(chunk.lower_log_probs)))
        change = p * (new_log_a + chunk.lower_log_probs - chunk.log_probs)
        change += remainder * (new_log_a - log_a)
        entropies[chunk.nodes] = (-np.exp(log_p_h) * change).clip(0)
    return entropies


def _protect_dependencies(table: NgramTable, entropies: NDArray[np.float32], cutoff: float) -> None:
    """Give the context and the suffix of each n-gram that reaches `cutoff` at least its entropy.

    The context holds a back-off weight. KenLM refuses a model that lacks many suffixes.
    """
    levels = list(enumerate(table.get_levels(), 1))
    for length, level in reversed(levels[2:]):
        for chunk in table.iter_chunks(level):
            nodes = chunk.start + np.flatnonzero(entropies[chunk] >= cutoff)
            np.maximum.at(entropies, table.get_contexts(nodes), entropies[nodes])
            suffixes, indices = table.find_nodes(table.get_ngrams(nodes, length)[:, 1:])
            np.maximum.at(entropies, suffixes, entropies[nodes[indices]])


def _build_pruned_model(table: NgramTable, keep_mask: NDArray[np.bool_]) -> NgramLM:
    model = NgramLM.from_table(table.select_nodes(keep_mask))
    normalize_model(model)
    return model
