"""Encode a file of sentences into a file of token ids."""

from array import array
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rnnlab.data.encoded import Ids
from rnnlab.data.sentences import NEW_DOCUMENT, SentenceFile
from rnnlab.data.vocabulary import END_ID

Encode = Callable[[str], Iterable[int]]

_BYTES_PER_BLOCK = 1 << 23
_CACHED_WORDS = 1 << 18


def write_ids(sentences: SentenceFile, encode: Encode, by_word: bool, file: Path) -> dict[str, Any]:
    """Write the ids of `sentences` to `file`, and return the other fields of their `Split`.

    With `by_word`, `encode` must treat each space-separated word independently.
    """
    encode_block = _build_word_encoder(encode) if by_word else _build_line_encoder(encode)
    documents = {0: None}  # an ordered set of start offsets
    target_count = character_count = 0
    with file.open("wb") as output:
        output.write(np.int32(END_ID).tobytes())
        for block in sentences.read_blocks(_BYTES_PER_BLOCK):
            parts = block.split(NEW_DOCUMENT)
            text = "".join(parts)
            ids = encode_block(text)
            if len(parts) > 1:
                line_starts = np.append(0, np.flatnonzero(ids == END_ID) + 1) + target_count
                line_indices = np.cumsum([part.count("\n") for part in parts[:-1]])
                documents |= dict.fromkeys(line_starts[line_indices].tolist())
            output.write(ids.data)
            target_count, character_count = target_count + len(ids), character_count + len(text)
    ratio = sentences.character_ratio
    return {"documents": list(documents), "characters": ratio and round(ratio * character_count)}


def _build_line_encoder(encode: Encode) -> Callable[[str], Ids]:
    def encode_lines(text: str) -> Ids:
        ids = array("i")
        for line in text[:-1].split("\n"):
            ids += array("i", encode(line))  # faster than `extend`
            ids.append(END_ID)
        return np.frombuffer(ids, np.int32)

    return encode_lines


def _build_word_encoder(encode: Encode) -> Callable[[str], Ids]:
    """Return a function that calls `encode` only for each distinct word of its text."""
    import pyarrow as pa
    import pyarrow.compute as pc

    @lru_cache(_CACHED_WORDS)
    def encode_word(word: str) -> bytes:
        return array("i", [END_ID] if word == "\n" else encode(word)).tobytes()

    def encode_words(text: str) -> Ids:
        words = pc.split_pattern(pa.array([text.replace("\n", " \n ")]), " ").flatten()
        words = words.dictionary_encode()
        distinct = pa.array(list(map(encode_word, words.dictionary.to_pylist())), pa.binary())
        encoded = distinct.take(words.indices)
        return np.frombuffer(encoded.buffers()[2], np.int32, encoded.total_values_length // 4)

    return encode_words
