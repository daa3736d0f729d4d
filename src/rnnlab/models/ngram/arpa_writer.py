"""Write ARPA files."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from rnnlab.data.vocabulary import END_ID, START, Vocabulary
from rnnlab.errors import UserError
from rnnlab.models.ngram.model import NgramLM
from rnnlab.models.ngram.table import LN10, NgramTable
from rnnlab.system.files import open_bytes, write_atomically
from rnnlab.system.streaming import map_in_threads

ARPA_SIGNATURE = b"# Written by rnnlab\n"  # marks a file that a later export may overwrite

_START_LOG10 = -99  # the conventional log10-probability of <s>


def count_arpa_ngrams(model: NgramLM) -> list[int]:
    """Return the count of each order of `model`, with <s> as a unigram of its own."""
    counts = [level.stop - level.start for level in model.table.get_levels()]
    return [counts[0] + 1, *counts[1:], *[0] * (model.order - len(counts))]


def write_arpa(model: NgramLM, vocabulary: Vocabulary, path: Path) -> None:
    """Write `model` to `path` atomically, in ARPA format."""
    if invalid_words := [word for word in vocabulary.words if re.search(r"[ \t\n]|^$", word)]:
        raise UserError(f"an ARPA file cannot contain the token {invalid_words[0]!r}")
    with write_atomically(path) as temp_path, open_bytes(temp_path, "wb", like=path) as file:
        file.writelines(_serialize_model(model, vocabulary))


def _serialize_model(model: NgramLM, vocabulary: Vocabulary) -> Iterator[Any]:
    yield ARPA_SIGNATURE + b"\\data\\\n"
    for order, count in enumerate(count_arpa_ngrams(model), 1):
        yield f"ngram {order}={count}\n".encode()

    table, levels = model.table, model.table.get_levels()
    # A tokenizer's own <s> is never in a text, and must not be mistaken for the sentence start.
    words = _to_strings([f"<{word}>" if word == START else word for word in vocabulary.words])
    first_words = pa.concat_arrays([_to_strings([START]), words[1:]])
    log10_probs = table.log_probs[levels[0]] / LN10
    yield f"\n\\1-grams:\n{log10_probs[END_ID]!s}\t{words[END_ID]}\n".encode()
    log10_probs[END_ID] = _START_LOG10  # one node represents both <s> and </s>
    backoffs = [table.backoffs[levels[0]] / LN10] if model.order > 1 else []
    yield _format_lines([log10_probs, first_words, *backoffs])

    for length in range(2, model.order + 1):
        yield f"\n\\{length}-grams:\n".encode()
        if length <= len(levels):
            format_chunk = partial(_format_chunk, table, first_words, words, length, model.order)
            chunks = table.iter_chunks(levels[length - 1])
            yield from map_in_threads(format_chunk, chunks, torch.get_num_threads())
    yield b"\n\\end\\\n"


def _format_chunk(
    table: NgramTable, first_words: pa.Array, words: pa.Array, length: int, order: int, nodes: slice
) -> pa.Buffer:
    first_ids, *other_ids = table.get_ngrams(nodes, length).T
    texts = _join_columns(" ", first_words.take(first_ids), *map(words.take, other_ids))
    backoffs = [table.backoffs[nodes] / LN10] if length < order else []
    return _format_lines([table.log_probs[nodes] / LN10, texts, *backoffs])


def _format_lines(columns: list[Any]) -> pa.Buffer:
    lines = _join_columns("\t", *map(_to_strings, columns))
    lines = pa.concat_arrays([lines, _to_strings([""])])  # for the last line feed
    line_list = pa.LargeListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join(line_list, _to_strings(["\n"])[0])[0].as_buffer()


def _to_strings(values: Any) -> pa.Array:
    return pa.array(values).cast(pa.large_string())


def _join_columns(separator: str, *columns: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*columns, _to_strings([separator])[0])
