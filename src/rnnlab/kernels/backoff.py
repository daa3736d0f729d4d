"""The back-off rule, with which n-gram models are scored, merged and pruned.

    p(w | h) = the stored probability of the n-gram h w, if there is one
             = backoff(h) p(w | h without its first word) otherwise

It runs in NumPy for short inputs. For long ones, `jit.hashing` compiles this same function. numba's
cache tracks only that file, so touch it after an edit here.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def find_ngrams(keys: Array, slots: Any, query_keys: Array, ends: Array) -> tuple[Array, Array]:
    """Return the nodes of the `query_keys` that are in `keys`, and their `ends`.

    This is a binary search. Compiled code replaces it by a lookup in the hash table `slots`.
    """
    ranks = query_keys.argsort()  # searches in order of their keys stay in the cache
    query_keys = query_keys[ranks]
    nodes = keys[:-1].searchsorted(query_keys)
    hits = np.flatnonzero(keys[nodes] == query_keys)
    return nodes[hits], ends[ranks[hits]]


def extend_matches(
    ids: Array, nodes: Array, ends: Array, keys: Array, slots: Any, vocab_size: int
) -> tuple[Array, Array]:
    """Extend the n-grams `nodes`, which end at `ends` in `ids`, by their next token if possible."""
    next_ends = ends + 1
    return find_ngrams(keys, slots, nodes * vocab_size + ids[next_ends], next_ends)


def score_with_backoff(ids: Array, table: Any, slots: Any, vocab_size: int, order: int) -> Array:
    """Return the log-probability of each of `ids`, given at most `order - 1` preceding ones."""
    keys, log_probs, backoffs = table
    # Each iteration extends the matches by a token. The padding keeps them in bounds.
    padded_ids = np.zeros(len(ids) + order, np.int64)
    padded_ids[: len(ids)] = ids
    # For each position: the longest match that ends there, and the weights of longer contexts.
    longest, backoff_sums = padded_ids.copy(), np.zeros(len(padded_ids), np.float32)
    nodes, ends = padded_ids[: len(ids)], np.arange(len(ids))
    for _ in range(1, order):
        backoff_sums[ends + 1] += backoffs[nodes]
        nodes, ends = extend_matches(padded_ids, nodes, ends, keys, slots, vocab_size)
        longest[ends], backoff_sums[ends] = nodes, 0
    return (log_probs[longest] + backoff_sums)[: len(ids)]
