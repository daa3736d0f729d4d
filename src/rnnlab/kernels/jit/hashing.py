"""An open-addressing index over distinct 64-bit keys, word hashes, and a back-off n-gram scorer.

A lookup costs two reads from main memory. Keys are therefore looked up in blocks, with one pass
per read, and each pass prefetches for the next. The loops have no branch to mispredict.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange
from numba.extending import intrinsic, overload, register_jitable
from numpy.typing import NDArray

from rnnlab.kernels import backoff
from rnnlab.kernels.jit import Array, compile_inline, compile_parallel, compile_serial

u64 = np.uint64  # numba checks a signed index for being negative

_BLOCK_SIZE = 1024  # keys per block: prefetched entries stay in the cache until they are used

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_FNV_OFFSET, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_SPACE = ord(" ")


def _build_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    address, integer = builder.gep(array.data, [arguments[1]]), ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [address.type, integer, integer, integer])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
    builder.call(function, [address, integer(0), integer(3), integer(1)])  # read, keep, data


prefetch: Any = intrinsic(lambda _, array, index: (numba.void(array, index), _build_prefetch))


@compile_inline
def _hash_to_slot(key: Any, slots: Array) -> Any:
    return ((u64(key) * u64(_GOLDEN_RATIO)) >> u64(32)) * u64(len(slots)) >> u64(32)


@compile_inline
def _get_next_slot(slot: Any, slots: Array) -> Any:
    return u64(0) if slot + u64(1) == u64(len(slots)) else slot + u64(1)


@compile_serial
def insert_keys(slots: Array, keys: Array) -> None:
    """Store the index of each of `keys[1:]` in zeroed uint32 `slots`, where 0 means free."""
    for index in range(1, len(keys)):
        prefetch(slots, _hash_to_slot(keys[min(index + 32, len(keys) - 1)], slots))
        slot = _hash_to_slot(keys[index], slots)
        while slots[slot]:
            slot = _get_next_slot(slot, slots)
        slots[slot] = index


@compile_serial
def find_keys(keys: Array, slots: Array, query_keys: Array, indices: Array) -> None:
    """Write to `indices` the index in `keys` of each of `query_keys`, or 0 if it is absent."""
    probed, pending = np.empty(_BLOCK_SIZE, np.uint64), np.empty(_BLOCK_SIZE, np.uint32)
    for start in range(0, len(query_keys), _BLOCK_SIZE):
        queries = query_keys[start : start + _BLOCK_SIZE]
        results = indices[start : start + _BLOCK_SIZE]
        for query in range(len(queries)):
            probed[query], pending[query] = _hash_to_slot(queries[query], slots), query
            prefetch(slots, probed[query])
        pending_count = u64(len(queries))
        while pending_count:
            for index in range(pending_count):
                query = pending[index]
                results[query] = slots[probed[query]]
                prefetch(keys, u64(results[query]))
            retry_count = u64(0)
            for index in range(pending_count):
                query = pending[retry_count] = pending[index]
                probed[query] = _get_next_slot(probed[query], slots)
                retry_count += u64((results[query] != 0) & (keys[results[query]] != queries[query]))
            pending_count = retry_count


@compile_serial
def hash_words(text: Array) -> tuple[Array, Array]:
    """Return the FNV-1a hash and end offset of each space-terminated word in the bytes `text`."""
    hashes, ends = np.empty(len(text) // 2 + 1, np.uint64), np.empty(len(text) // 2 + 1, np.int64)
    value, word_count, is_in_word = u64(_FNV_OFFSET), u64(0), False
    for position in range(len(text)):
        hashes[word_count], ends[word_count] = value, position
        is_space = text[position] == _SPACE
        word_count += u64(is_space & is_in_word)
        value = u64(_FNV_OFFSET) if is_space else (value ^ u64(text[position])) * u64(_FNV_PRIME)
        is_in_word = not is_space
    return hashes[:word_count].view(np.int64), ends[:word_count]


# Slots per key. Fewer collisions justify 16 bytes per key, until the keys fill much of the memory.
_SPARSE_SLOTS, _DENSE_SLOTS, _MAX_SPARSE_KEYS = 4.0, 1.5, 1 << 26


class KeyIndex:
    """A hash table from distinct keys to their indices. The first key is never found."""

    def __init__(self, keys: NDArray[np.int64]) -> None:
        self.keys = keys
        slot_count = max(_SPARSE_SLOTS * min(len(keys), _MAX_SPARSE_KEYS), _DENSE_SLOTS * len(keys))
        self.slots = np.zeros(int(slot_count), np.uint32)
        insert_keys(self.slots, keys)

    def find(self, query_keys: NDArray[np.int64]) -> NDArray[np.uint32]:
        """Return the index of each of `query_keys`, or 0 if it is absent."""
        indices = np.empty(len(query_keys), np.uint32)
        find_keys(self.keys, self.slots, query_keys, indices)
        return indices


@overload(backoff.find_ngrams, strict=False)
def _overload_find_ngrams(keys: Any, slots: Any, query_keys: Any, ends: Any) -> Any:
    def find_by_hash(keys: Array, slots: Array, query_keys: Array, ends: Array) -> Any:
        nodes, hit_count = np.empty(len(query_keys), np.int64), u64(0)
        find_keys(keys, slots, query_keys, nodes)
        for index in range(len(nodes)):
            nodes[hit_count], ends[hit_count] = nodes[index], ends[index]
            hit_count += u64(nodes[index] != 0)
        return nodes[:hit_count], ends[:hit_count]

    return find_by_hash


register_jitable(backoff.extend_matches)
register_jitable(backoff.score_with_backoff)


@compile_parallel
def score_tokens(
    ids: Array, keys: Array, log_probs: Array, backoffs: Array, slots: Array, size: int, order: int
) -> Array:
    """Apply `score_with_backoff` to blocks of `ids`. `size` is the vocabulary size."""
    scores, step = np.empty(len(ids), np.float32), _BLOCK_SIZE - order
    for block in prange(-(-len(ids) // step)):
        start = block * step
        history = min(start, order - 1)
        block_ids, table = ids[start - history : start + step], (keys, log_probs, backoffs)
        block_scores = backoff.score_with_backoff(block_ids, table, slots, size, order)
        scores[start : start + step] = block_scores[history:]
    return scores
