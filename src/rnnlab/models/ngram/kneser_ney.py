"""Estimate interpolated modified Kneser-Ney (Chen and Goodman 1998).

The discounts depend on all counts, so the retained n-grams are first spilled to disk. They then
enter the table one order at a time.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlab.data.cache import create_temporary_directory
from rnnlab.data.encoded import Ids, Split
from rnnlab.data.vocabulary import END_ID
from rnnlab.errors import require
from rnnlab.models.ngram.counting import Ngrams, Uint32, iter_block_counts
from rnnlab.models.ngram.table import MAX_NGRAMS, Floats, Integers, NgramTable
from rnnlab.system.hardware import get_memory_bytes

MAX_TOKENS = 4_000_000_000  # a position must fit in a uint32
FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)

_BYTES_PER_NGRAM = 32  # the table, and the index of its longest n-grams
_MAX_UNSPILLED_BYTES = 1 << 26  # for each order


class Estimate(NamedTuple):
    table: NgramTable
    fallback_orders: list[int]  # orders with too little data to estimate discounts


class _SpilledLevel:
    """The blocks of one order, in a temporary `file`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.block_count, self.ngram_count = file, 0, 0

    def append(self, block: Ngrams) -> None:
        pickle.dump(block, self.file, pickle.HIGHEST_PROTOCOL)
        self.block_count += 1
        self.ngram_count += len(block.words)

    def __iter__(self) -> Iterator[Ngrams]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.block_count))


class _Placement(NamedTuple):
    """Where the n-grams of one order are in the table."""

    nodes: slice
    block_nodes: list[Uint32]
    node_index: NDArray[np.uint64]  # sorted: the end of the first occurrence << 32 | node


def check_size(token_count: int) -> None:
    """Raise `UserError` if `token_count` tokens are too many for an n-gram model."""
    limit = f"at most {MAX_TOKENS:,} training tokens"
    require(token_count <= MAX_TOKENS, f"model=ngram supports {limit}, got {token_count:,}")


def estimate_kneser_ney(
    ids: Ids, vocab_size: int, order: int, prune: Sequence[int] = (0,)
) -> Estimate:
    """Estimate a table from `ids`, which starts with a sentence end. `prune[-1]` repeats."""
    check_size(len(ids) - 1)
    if ids[-1] != END_ID:  # as in a file of bytes without a final line feed
        ids = np.append(ids, np.int32(END_ID))
    thresholds = [prune[min(index, len(prune) - 1)] for index in range(order)]
    with create_temporary_directory() as directory, ExitStack() as stack:
        open_temporary_file = partial(
            SpooledTemporaryFile, _MAX_UNSPILLED_BYTES, dir=str(directory)
        )
        levels = [
            _SpilledLevel(stack.enter_context(open_temporary_file())) for _ in range(1, order)
        ]
        unigram_counts, histograms = _count_ngrams(ids, vocab_size, thresholds, levels)
        estimates = list(map(_estimate_discounts, histograms))
        discounts = [np.array([0, *(estimate or FALLBACK_DISCOUNTS)]) for estimate in estimates]

        keys = np.empty(vocab_size + sum(level.ngram_count for level in levels), np.int64)
        keys[:vocab_size] = np.arange(-vocab_size, 0)
        table = NgramTable.from_keys(keys)
        context = np.array([unigram_counts.sum()]), np.array([vocab_size])
        uniform = np.full(vocab_size, 1 / vocab_size)
        log_probs, _ = _interpolate(unigram_counts, *context, discounts[0], uniform)
        table.log_probs[:vocab_size] = log_probs
        placement = _Placement(slice(0, vocab_size), [], np.empty(0, np.uint64))
        for level, level_discounts in zip(levels, discounts[1:], strict=True):
            placement = _insert_level(table, level, placement, level_discounts, ids)
    return Estimate(table, [length for length, values in enumerate(estimates, 1) if not values])


def _count_ngrams(
    ids: Ids, vocab_size: int, thresholds: list[int], levels: list[_SpilledLevel]
) -> tuple[Integers, Integers]:
    """Fill `levels`. Return the unigrams' counts, and each order's histogram of counts."""
    counts = Split(ids).count_tokens(vocab_size)
    histograms = np.zeros((len(thresholds), 5), np.int64)
    if levels:
        blocks, counts = iter_block_counts(ids, counts, thresholds), np.zeros_like(counts)
        for block in blocks:
            np.add.at(counts, block.bigram_words, 1)
            histograms[1:] += block.count_histograms
            for level, ngrams in zip(levels, block.levels, strict=True):
                level.append(ngrams)
            _check_table_size(sum(level.ngram_count for level in levels))
    histograms[0] = np.bincount(counts.clip(max=5), minlength=6)[:5]
    return counts, histograms


def _check_table_size(ngram_count: int) -> None:
    limit = int(min(MAX_NGRAMS, get_memory_bytes() / _BYTES_PER_NGRAM))
    require(
        ngram_count <= limit,
        f"the model would have over {limit:,} n-grams, the limit for this machine's memory; "
        "set a higher model.prune, such as [0,1,1], or a lower model.order",
    )


def _estimate_discounts(n: Integers) -> tuple[float, ...] | None:
    """Return the discounts for counts of 1, 2 and more; n[k] n-grams have the count k."""
    if not (n[1] and n[2] and n[3]):
        return None
    ratio = n[1] / (n[1] + 2 * n[2])
    discounts = tuple(k - (k + 1) * ratio * n[k + 1] / n[k] for k in (1, 2, 3))
    return discounts if min(discounts) > 0 else None


def _interpolate(
    counts: Integers, totals: Integers, sizes: Integers, discounts: Floats, lower: Floats
) -> tuple[Floats, Floats]:
    """Return the logs of p and gamma, for contexts that have `sizes` of the `counts` each.

    p(w | h) = (count(h w) - discount) / total(h) + gamma(h) p(w | h without its first word)

    gamma(h) is the mass that discounting and pruning leave.
    """
    contexts = np.arange(len(sizes)).repeat(sizes)
    discounted = counts - discounts.take(counts, mode="clip")
    gamma = (totals - np.bincount(contexts, discounted, len(sizes))) / totals
    return np.log(discounted / totals[contexts] + gamma[contexts] * lower), np.log(gamma)


def _insert_level(
    table: NgramTable, level: _SpilledLevel, shorter: _Placement, discounts: Floats, ids: Ids
) -> _Placement:
    """Write the n-grams of `level` and the back-off weights of their contexts to `table`."""
    ends, sizes = map(
        np.concatenate,
        zip(*((b.context_first_ends, b.context_sizes) for b in level), strict=True),
    )
    contexts = _find_nodes(shorter.node_index, ends) if shorter.block_nodes else ids[ends]
    first_nodes = np.zeros(shorter.nodes.stop - shorter.nodes.start, np.uint32)
    first_nodes[contexts - shorter.nodes.start] = sizes
    first_nodes = first_nodes.cumsum(dtype=np.uint32) - first_nodes + shorter.nodes.stop

    level_nodes = slice(shorter.nodes.stop, shorter.nodes.stop + level.ngram_count)
    is_longest = level_nodes.stop == len(table.keys)
    index = np.empty(0 if is_longest else level.ngram_count, np.uint64)
    block_nodes = []
    for block_index, block in enumerate(level):
        sizes = block.context_sizes.astype(np.int64)
        block_contexts, contexts = contexts[: len(sizes)].astype(np.int64), contexts[len(sizes) :]
        offsets = first_nodes[block_contexts - shorter.nodes.start] - (sizes.cumsum() - sizes)
        nodes = offsets.repeat(sizes) + np.arange(len(block.words))
        suffixes = block.suffixes
        if shorter.block_nodes:
            suffixes = shorter.block_nodes[block_index][suffixes]
        lower = np.exp(table.log_probs[suffixes], dtype=np.float64)
        table.keys[nodes] = (block_contexts * table.vocab_size).repeat(sizes) + block.words
        table.log_probs[nodes], table.backoffs[block_contexts] = _interpolate(
            block.counts, block.context_totals, sizes, discounts, lower
        )
        block_nodes.append(nodes[: 0 if is_longest else None].astype(np.uint32))
        if not is_longest:
            index[nodes - level_nodes.start] = _pack(block.first_ends, nodes)
    index.sort()
    return _Placement(level_nodes, block_nodes, index)


def _pack(high: Integers, low: Integers) -> NDArray[np.uint64]:
    return high.astype(np.uint64) << 32 | low.astype(np.uint32)


def _find_nodes(index: NDArray[np.uint64], first_ends: Uint32) -> Uint32:
    """Return the nodes that `index` has for `first_ends`. Sorted searches stay in the cache."""
    queries, nodes = _pack(first_ends, np.arange(len(first_ends))), np.empty_like(first_ends)
    queries.sort()
    nodes[queries.astype(np.uint32)] = index[index.searchsorted(queries >> 32 << 32)]
    return nodes
