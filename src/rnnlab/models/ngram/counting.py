"""Count the n-grams of a text in bounded memory.

Positions are grouped by the word before the predicted one. An n-gram shares that word with the
other n-grams of its context, with its suffix and with its extensions to the left. So a block of
positions yields final Kneser-Ney counts on its own, and its pruned n-grams are never stored.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rnnlab.data.encoded import Ids
from rnnlab.data.vocabulary import END_ID
from rnnlab.models.ngram.table import Integers
from rnnlab.system.streaming import map_in_threads

# One word with more occurrences exceeds these.
_VALUES_PER_PASS = 1 << 27  # positions * (order + 1), collected by one pass over the text
_POSITIONS_PER_BLOCK = 1 << 16
_POSITIONS_PER_SCAN = 1 << 20

Uint32 = NDArray[np.uint32]


class Ngrams(NamedTuple):
    """The retained n-grams of one order in one block, sorted by context and last word."""

    words: Uint32
    counts: Uint32  # of distinct preceding words, except at the highest order and after <s>
    suffixes: Uint32  # an index in the block's next lower order; for a bigram, its word
    first_ends: Uint32  # where the first occurrence ends, which identifies the n-gram
    # For each context:
    context_first_ends: Uint32
    context_totals: Uint32  # of `counts`, with those of the pruned n-grams
    context_sizes: Uint32  # the number of retained n-grams


class BlockCounts(NamedTuple):
    levels: list[Ngrams]  # from the bigrams up
    # The rest includes the pruned n-grams.
    count_histograms: Integers  # [order - 1, 5]: how many n-grams have the counts 0 to 4
    bigram_words: Uint32


class _Occurrences(NamedTuple):
    """The distinct n-grams of one order in one block, before pruning."""

    contexts: Integers  # numbered from 0
    words: Uint32
    counts: Uint32
    suffixes: Uint32
    first_positions: Uint32


def iter_block_counts(
    ids: Ids, word_counts: Integers, thresholds: Sequence[int]
) -> Iterator[BlockCounts]:
    """Count `ids`, which start and end with a sentence end. There is one threshold per order."""
    order = len(thresholds)
    map_items = partial(map_in_threads, thread_count=torch.get_num_threads())
    for first, stop in _partition_words(word_counts, _VALUES_PER_PASS // (order + 1)):
        offsets = np.append(0, word_counts[first:stop].cumsum())
        windows, filled_count = np.empty((offsets[-1], order + 1), np.uint32), 0
        scan = partial(_collect_windows, ids, order, first, stop)
        for rows in map_items(scan, range(0, len(ids), _POSITIONS_PER_SCAN)):
            windows[filled_count:][: len(rows)] = rows
            filled_count += len(rows)
        if stop - first == 1:  # it may be very frequent, so avoid a copy
            yield _count_block(windows, thresholds)
            continue
        ranks = _argsort(windows[:, 2].astype(np.int64))
        spans = _partition_words(word_counts[first:stop], _POSITIONS_PER_BLOCK)
        blocks = (ranks[offsets[start] : offsets[end]] for start, end in spans)
        yield from map_items(partial(_count_rows, windows, thresholds), blocks)


def _partition_words(counts: Integers, max_total: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of words whose `counts` sum to at most `max_total`, or else single words."""
    totals, start = np.append(0, counts.cumsum()), 0
    while totals[start] < totals[-1]:
        stop = max(start + 1, int(totals.searchsorted(totals[start] + max_total, "right")) - 1)
        if totals[stop] > totals[start]:
            yield start, stop
        start = stop


def _collect_windows(ids: Ids, order: int, first: int, stop: int, start: int) -> Uint32:
    """Return a row for each position from `start` that has a word in `range(first, stop)`.

    A row is the position, the next word, and the words from the position backwards.
    """
    chunk = ids[:-1][start : start + _POSITIONS_PER_SCAN]
    positions = start + np.flatnonzero((chunk >= first) & (chunk < stop))
    windows = np.empty((len(positions), order + 1), np.uint32)
    windows[:, 0] = positions
    for column in range(1, order + 1):
        windows[:, column] = ids.take(positions + (2 - column), mode="clip")
    return windows


def _count_rows(windows: Uint32, thresholds: Sequence[int], rows: Integers) -> BlockCounts:
    return _count_block(windows.take(rows, axis=0), thresholds)


def _count_block(windows: Uint32, thresholds: Sequence[int]) -> BlockCounts:
    """Count the n-grams of `windows`, which have all the occurrences of their words."""
    levels, histograms, bigram_words = [], [], windows[:0, 1]
    new_indices = None  # of the lower order's n-grams, after pruning
    occurrences = pairwise(_iter_occurrences(windows, len(thresholds)))
    for threshold, (level, longer) in zip(thresholds[1:], occurrences, strict=True):
        preceding = np.bincount(longer.suffixes, minlength=len(level.counts)).astype(np.uint32)
        counts = np.where(preceding > 0, preceding, level.counts)
        histograms.append(np.bincount(np.minimum(counts, 5), minlength=6)[:5])

        keep_mask = level.counts > threshold
        retained, starts = np.flatnonzero(keep_mask), _find_run_starts(level.contexts)
        sizes = np.add.reduceat(keep_mask, starts, dtype=np.uint32)
        suffixes = level.suffixes[retained]
        if new_indices is None:
            bigram_words = level.words
        ngrams = Ngrams(
            level.words[retained],
            counts[retained],
            suffixes if new_indices is None else new_indices[suffixes],
            level.first_positions[retained] + 1,
            np.minimum.reduceat(level.first_positions, starts)[sizes > 0],
            np.add.reduceat(counts, starts, dtype=np.uint32)[sizes > 0],
            sizes[sizes > 0],
        )
        levels.append(ngrams)
        new_indices = keep_mask.cumsum(dtype=np.uint32) - 1
    return BlockCounts(levels, np.array(histograms), bigram_words)


def _iter_occurrences(windows: Uint32, order: int) -> Iterator[_Occurrences]:
    """Yield the n-grams of `windows` for each length from 2 to `order`, and then an empty level."""
    rows = np.arange(len(windows), dtype=np.uint32)
    contexts, suffixes = np.zeros_like(rows), windows[:, 1]
    for length in range(2, order + 1):
        # Extend each context by a word to the left, unless it already starts a sentence.
        if length > 2:
            retained = np.flatnonzero(_gather(windows, rows, length - 1) != END_ID)
            rows, contexts, suffixes = (
                rows.take(retained),
                contexts.take(retained),
                suffixes.take(retained),
            )
        ranks, starts = _group_pairs(contexts, _gather(windows, rows, length))
        rows, suffixes = rows.take(ranks), suffixes.take(ranks)
        contexts = _number_runs(starts, len(rows))

        ranks, starts = _group_pairs(contexts, _gather(windows, rows, 1))
        rows, suffixes = rows.take(ranks), suffixes.take(ranks.take(starts))
        yield _Occurrences(
            contexts.take(starts),
            _gather(windows, rows.take(starts), 1),
            np.diff(starts, append=np.uint32(len(rows))),
            suffixes,
            np.minimum.reduceat(_gather(windows, rows, 0), starts),
        )
        suffixes = _number_runs(starts, len(rows))
    yield _Occurrences._make([rows[:0]] * len(_Occurrences._fields))


def _gather(windows: Uint32, rows: Uint32, column: int) -> Uint32:
    """Return `windows[rows, column]`, about twice as fast."""
    return windows.ravel()[column:].take(np.multiply(rows, windows.shape[1], dtype=np.intp))


def _group_pairs(first: Uint32, second: Uint32) -> tuple[Uint32, Uint32]:
    """Return the permutation that sorts the pairs, and where each distinct pair then starts."""
    keys = first.astype(np.int64)
    keys *= int(second.max(initial=0)) + 1
    keys += second
    ranks = _argsort(keys)
    return ranks, _find_run_starts(keys)


def _argsort(keys: NDArray[np.int64]) -> Uint32:
    """Sort `keys` in place, and return the permutation."""
    index_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > 63:
        ranks = keys.argsort().astype(np.uint32)
        keys[:] = keys[ranks]
        return ranks
    # Sorting numbers is several times faster than sorting their indices.
    keys <<= index_bits
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    ranks = keys.astype(np.uint32) & np.uint32((1 << index_bits) - 1)
    keys >>= index_bits
    return ranks


def _find_run_starts(values: Integers) -> Uint32:
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return np.flatnonzero(is_start).astype(np.uint32)


def _number_runs(starts: Uint32, length: int) -> Uint32:
    """Return the index of its run for each of `length` elements."""
    is_start = np.zeros(length, np.uint32)
    is_start[starts[1:]] = 1
    return is_start.cumsum(dtype=np.uint32)
