"""Read ARPA files, the text format of KenLM, SRILM and Kaldi."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from rnnlab.data.vocabulary import END, END_ID, START, UNKNOWN, UNKNOWN_ID, Vocabulary
from rnnlab.errors import UserError
from rnnlab.models.ngram.model import NgramLM
from rnnlab.models.ngram.table import (
    LN10,
    MAX_NGRAMS,
    MAX_ORDER,
    ZERO_LOG10,
    ZERO_LOG_PROB,
    Integers,
    NgramTable,
)
from rnnlab.system.files import read_blocks
from rnnlab.system.streaming import map_in_threads

_PREAMBLE_LINES = 1000
_ENCODING_FLAG = "rnnlab import --encoding"
_TOLERANCE = 1e-5  # by which toolkits' log-probabilities can exceed 0
_START_ID = -1
_MARKERS = {START: _START_ID, END: END_ID, UNKNOWN: UNKNOWN_ID, UNKNOWN.upper(): UNKNOWN_ID}
_COUNT = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)")
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_Floats = NDArray[np.float32]


class _Entries(NamedTuple):
    """A chunk of the n-grams of one order."""

    words: pa.Array  # [N * order]
    values: _Floats  # [N, 2]: log-probability and back-off weight, as natural logs
    line_numbers: Integers


class _LineReader:
    """Reads non-blank lines, and tracks the last line number."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.number = path, 0
        self._blocks, self._lines_seen = read_blocks(path, encoding, setting=_ENCODING_FLAG), 0
        self._pending, self._numbers = pa.array([], pa.string()), np.empty(0, np.int64)

    def iter_chunks(self, count: int) -> Iterator[tuple[pa.Array, Integers]]:
        """Yield up to `count` lines and their line numbers, in chunks."""
        while count and self._refill_buffer():
            lines, self._pending = self._pending[:count], self._pending[count:]
            numbers, self._numbers = self._numbers[:count], self._numbers[count:]
            count, self.number = count - len(lines), numbers[-1]
            yield lines, numbers

    def read_line(self) -> str | None:
        return next((lines[0].as_py() for lines, _ in self.iter_chunks(1)), None)

    def make_error(self, message: str, number: int | None = None) -> UserError:
        return UserError(f"{self.path}, line {number or self.number}: {message}")

    def expect_line(self, expected: str, actual: str | None = None) -> None:
        if (actual := actual or self.read_line()) != expected:
            detail = f"found {actual[:40]}" if actual else "the file ends"
            raise self.make_error(f"expected {expected} but {detail}")

    def _refill_buffer(self) -> bool:
        while not len(self._pending):
            if (block := next(self._blocks, None)) is None:
                self.number = self._lines_seen
                return False
            lines = pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").flatten()
            lines = pc.ascii_trim_whitespace(lines)
            non_blank = np.flatnonzero(pc.binary_length(lines))
            self._pending, self._numbers = lines.take(non_blank), non_blank + self._lines_seen + 1
            self._lines_seen += len(lines)
        return True


def read_arpa(path: Path, encoding: str = "utf-8") -> tuple[NgramLM, Vocabulary]:
    """Read the model and its vocabulary from the ARPA file `path`."""
    lines = _LineReader(path, encoding)
    counts, heading = _read_counts(lines)
    lines.expect_line("\\1-grams:", heading)
    trie = _TrieBuilder(list(_read_section(lines, 1, counts[0])), lines)
    heading = lines.read_line()
    for order, count in enumerate(counts[1:], 2):
        if count or heading == f"\\{order}-grams:":  # an empty order may have no heading
            lines.expect_line(f"\\{order}-grams:", heading)
            trie.add_order(_read_section(lines, order, count))
            heading = lines.read_line()
    lines.expect_line("\\end\\", heading)
    return trie.build_model(len(counts)), trie.vocabulary


def _read_counts(lines: _LineReader) -> tuple[list[int], str | None]:
    for _ in range(_PREAMBLE_LINES):
        if (line := lines.read_line()) == "\\data\\":
            break
        if line and re.match(r"[iq]ARPA\b", line):
            message = f"this is IRSTLM's {line[:5]}, whose numbers are not ARPA's"
            raise lines.make_error(f"{message}; convert it with compile-lm --text=yes")
    else:
        raise UserError(f"{lines.path} is not an ARPA file: it has no \\data\\ line")
    counts: list[int] = []
    while (line := lines.read_line()) and (match := _COUNT.fullmatch(line)):
        counts.append(int(match[2]))
    if not 1 <= len(counts) <= MAX_ORDER or sum(counts) > MAX_NGRAMS:
        limits = f"1 to {MAX_ORDER} orders, at most {MAX_NGRAMS:,} in total"
        raise lines.make_error(f"expected counts for {limits}, got {counts}")
    return counts, line


def _read_section(lines: _LineReader, order: int, count: int) -> Iterator[_Entries]:
    def parse_chunk(chunk: tuple[pa.Array, Integers]) -> _Entries:
        texts, numbers = chunk
        rows = pc.ascii_split_whitespace(texts)  # a word may contain non-ASCII whitespace
        fields, offsets = rows.flatten(), rows.offsets.to_numpy()
        starts, backoff_counts = offsets[:-1], np.diff(offsets) - order - 1
        has_backoff = backoff_counts == 1
        log_probs, backoffs = _parse_floats(fields.take(starts)), np.zeros(len(texts))
        backoffs[has_backoff] = _parse_floats(fields.take(starts[has_backoff] + order + 1))
        is_valid = (backoff_counts == 0) | has_backoff
        is_valid &= (log_probs <= _TOLERANCE) & np.isfinite(backoffs)
        if not is_valid[first := is_valid.argmin()]:
            message = f"expected a log-probability and {order} words: {texts[first].as_py()[:40]}"
            raise lines.make_error(message, numbers[first])
        words = fields.take((starts[:, None] + np.arange(1, order + 1)).ravel())
        values = np.stack([log_probs.clip(ZERO_LOG10, 0), backoffs], 1) * LN10
        return _Entries(words, values.astype(np.float32), numbers)

    read_count = 0
    for entries in map_in_threads(parse_chunk, lines.iter_chunks(count), torch.get_num_threads()):
        read_count += len(entries.values)
        yield entries
    if read_count < count:
        raise lines.make_error(f"the file ends after {read_count} of {count} {order}-grams")


def _parse_floats(texts: pa.Array) -> NDArray[np.float64]:
    """Parse `texts`, with NaN for each invalid number."""
    try:
        return texts.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:  # the exception has no index
        sanitized = pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, "nan")
        return sanitized.cast(pa.float64()).to_numpy()


class _TrieBuilder:
    """Builds an `NgramTable`, one order at a time."""

    def __init__(self, unigrams: list[_Entries], lines: _LineReader) -> None:
        words = dict.fromkeys(word for chunk in unigrams for word in chunk.words.to_pylist())
        self.vocabulary = Vocabulary([END, UNKNOWN, *(w for w in words if w not in _MARKERS)])
        word_ids = self.vocabulary.ids | _MARKERS
        self._words, self._ids = pa.array(list(word_ids)), np.array(list(word_ids.values()))
        self._lines, size = lines, len(self.vocabulary)

        table = np.tile(np.array([ZERO_LOG_PROB, 0], np.float32), (size, 1))
        start_backoff = 0
        for chunk in unigrams:
            ids = self._lookup_ids(chunk)[:, 0]
            table[ids[ids >= 0]] = chunk.values[ids >= 0]
            start_backoff += chunk.values[ids == _START_ID, 1].sum()
        table[END_ID, 1] = start_backoff
        self.keys, self.values = np.arange(-size, 0), [table]

    def build_model(self, order: int) -> NgramLM:
        table = NgramTable(self.keys, *np.concatenate(self.values).T.copy())
        return NgramLM.from_table(table, order)

    def add_order(self, section: Iterator[_Entries]) -> None:
        chunks, orphans = [], []
        indexed = map_in_threads(self._index_entries, section, torch.get_num_threads())
        for ids, values, numbers, keys in indexed:
            has_context = keys >= 0
            chunks.append((keys[has_context], values[has_context], numbers[has_context]))
            if not has_context.all():
                orphans.append((ids[~has_context], values[~has_context]))
        if chunks:
            keys, values, numbers = map(np.concatenate, zip(*chunks, strict=True))
            chunks.clear()
            permutation = keys.argsort(kind="stable")
            keys = keys[permutation]
            if (is_duplicate := np.diff(keys) == 0).any():
                line_number = numbers[permutation[1:][is_duplicate][0]]
                raise self._lines.make_error("this n-gram is listed twice", line_number)
            self.keys = np.concatenate([self.keys, keys])
            self.values.append(values[permutation])
        if orphans:
            self._insert_orphans(*map(np.concatenate, zip(*orphans, strict=True)))

    def _insert_orphans(self, ids: Integers, values: _Floats) -> None:
        """Add n-grams whose contexts were pruned, and those contexts at their backed-off value."""
        for length in range(2, ids.shape[1]):
            contexts = np.unique(ids[:, :length], axis=0)
            scores = self.build_model(length).score_ngrams(contexts)
            self._insert_ngrams(contexts, np.stack([scores, np.zeros_like(scores)], 1))
        self._insert_ngrams(ids, values)

    def _insert_ngrams(self, ids: Integers, values: _Floats) -> None:
        """Insert the new n-grams of `ids`, shifting later nodes and their children's keys."""
        keys, first = np.unique(self._compute_keys(ids), return_index=True)
        is_new = ~np.isin(keys, self.keys)
        indices, size = self.keys.searchsorted(keys[is_new]), len(self.vocabulary)
        self.values = [np.insert(np.concatenate(self.values), indices, values[first][is_new], 0)]
        self.keys = np.insert(self.keys, indices, keys[is_new])
        self.keys += size * indices.searchsorted(self.keys // size, "right")

    def _lookup_ids(self, entries: _Entries) -> Integers:
        """Return the token ids [N, order] of `entries`."""
        indices = pc.index_in(entries.words, self._words)
        order = len(indices) // len(entries.values)
        if indices.null_count:
            first = pc.index(indices.is_null(), True).as_py()
            message = f"the word {entries.words[first].as_py()!r} is not among the 1-grams"
            raise self._lines.make_error(message, entries.line_numbers[first // order])
        return self._ids[indices.to_numpy()].reshape(-1, order)

    def _index_entries(self, entries: _Entries) -> tuple[NDArray[Any], ...]:
        """Return the ids, values, line numbers and keys of the reachable `entries`."""
        ids = self._lookup_ids(entries)
        # Some toolkits list n-grams that cross a sentence boundary. No query reaches them.
        reachable = (ids[:, :-1] != END_ID).all(1) & (ids[:, 1:] != _START_ID).all(1)
        ids, values = ids[reachable].clip(END_ID), entries.values[reachable]
        values[ids[:, -1] == END_ID, 1] = 0  # as a context, that node would mean <s>
        return ids, values, entries.line_numbers[reachable], self._compute_keys(ids)

    def _compute_keys(self, ids: Integers) -> Integers:
        """Return the keys of `ids` [N, order], with -1 where the context is not in the table."""
        table = NgramTable(self.keys, *self.values[0].T)  # only the keys are used
        contexts, indices = table.find_nodes(ids[:, :-1])
        keys = np.full(len(ids), -1)
        keys[indices] = contexts * len(self.vocabulary) + ids[indices, -1]
        return keys
