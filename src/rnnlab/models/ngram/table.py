"""The three flat arrays that store a back-off model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlab.kernels.backoff import find_ngrams

MAX_ORDER = 16
MAX_NGRAMS = 2_000_000_000  # a node must fit in an int32
LN10 = math.log(10)
ZERO_LOG10 = -100.0  # what KenLM gives a missing <unk>
ZERO_LOG_PROB = ZERO_LOG10 * LN10

_NODES_PER_CHUNK = 1 << 18

Integers = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]


class NgramTable(NamedTuple):
    """A trie, one entry per n-gram, shortest first. An entry's index is its node.

    A key is `context node * vocab_size + word`, with -1 as the context of a unigram, so
    the keys ascend and word w is node w. The sentence-end node is `<s>` when it is a context.
    """

    keys: NDArray[np.int64]
    log_probs: NDArray[np.float32]  # natural logs
    backoffs: NDArray[np.float32]

    @classmethod
    def from_keys(cls, keys: NDArray[np.int64]) -> "NgramTable":
        """Return a table with these `keys`, and logs of 0."""
        return cls(keys, np.zeros(len(keys), np.float32), np.zeros(len(keys), np.float32))

    @property
    def vocab_size(self) -> int:
        return -int(self.keys[0])

    def get_levels(self) -> list[slice]:
        """Return the nodes of each order that has n-grams, from the unigrams up."""
        levels = [slice(0, self.vocab_size)]
        while (start := levels[-1].stop) < len(self.keys):
            levels.append(slice(start, int(self.keys.searchsorted(start * self.vocab_size))))
        return levels

    def get_contexts(self, nodes: slice | Integers) -> Integers:
        """Return the node of each of `nodes` without its last word."""
        return self.keys[nodes] // self.vocab_size

    def get_ngrams(self, nodes: slice | Integers, length: int) -> NDArray[np.int32]:
        """Return the token ids [N, length] of `nodes`, which all have that `length`."""
        keys = self.keys[nodes]
        ngrams = np.empty((len(keys), length), np.int32)
        for column in reversed(range(length)):
            contexts = keys // self.vocab_size
            ngrams[:, column] = keys - contexts * self.vocab_size
            keys = self.keys[contexts]
        return ngrams

    def find_nodes(self, ngrams: Integers) -> tuple[Integers, Integers]:
        """Return the nodes of the `ngrams` [N, length] that are stored, and their row indices."""
        nodes, indices = ngrams[:, 0].astype(np.int64), np.arange(len(ngrams))
        for words in ngrams.T[1:]:
            query_keys = nodes * self.vocab_size + words[indices]
            nodes, indices = find_ngrams(self.keys, None, query_keys, indices)
        return nodes, indices

    def iter_chunks(self, level: slice) -> Iterator[slice]:
        """Split `level` into chunks that bound memory. A context's n-grams stay in one chunk."""
        start = level.start
        while start < level.stop:
            last_node = min(start + _NODES_PER_CHUNK, level.stop) - 1
            last_context = self.keys[last_node] // self.vocab_size
            stop = int(self.keys.searchsorted((last_context + 1) * self.vocab_size))
            yield slice(start, stop)
            start = stop

    def select_nodes(self, keep_mask: NDArray[np.bool_]) -> "NgramTable":
        """Return the n-grams in `keep_mask`, which must include the unigrams and every context."""
        nodes = np.flatnonzero(keep_mask)
        keys, contexts = self.keys[nodes], self.get_contexts(nodes[self.vocab_size :])
        keys[self.vocab_size :] -= (contexts - nodes.searchsorted(contexts)) * self.vocab_size
        return NgramTable(keys, self.log_probs[nodes], self.backoffs[nodes])
