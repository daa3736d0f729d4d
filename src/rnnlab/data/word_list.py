"""A recognizer's word list as the vocabulary: one word per line, or Kaldi's `words.txt`."""

import re
from collections.abc import Iterable
from pathlib import Path

from rnnlab.data.tokenizers import clean_text
from rnnlab.data.vocabulary import END, START, UNKNOWN
from rnnlab.errors import UserError, require
from rnnlab.system.files import is_arpa_name, read_lines

# Symbols of a decoding graph, which no sentence contains.
_GRAPH_SYMBOL = re.compile(r"<eps>|<blk>|<blank>|#\d+")
_ENTRY = re.compile(r"(\S+)(?: (\d+))?")


def is_word_list(vocabulary: str | None) -> bool:
    """Return whether the setting `data.vocabulary` names a word list rather than a model."""
    path = Path(vocabulary or "").expanduser()
    return path.is_file() and not is_arpa_name(path)


def read_word_list(path: Path) -> dict[str, int]:
    """Return each symbol of `path` with its id: the line's index, unless the file has ids.

    A second column that does not number the words from 0 has counts, and is ignored.
    """
    entries: dict[str, int | None] = {}
    for line_number, line in enumerate(read_lines(path, setting="iconv, as UTF-8"), 1):
        # Cleaning would remove <s> and </s>.
        text = " ".join(word if word in (START, END) else clean_text(word) for word in line.split())
        if match := _ENTRY.fullmatch(text):
            word = UNKNOWN if match[1] == UNKNOWN.upper() else match[1]
            entries.setdefault(word, None if match[2] is None else int(match[2]))
        elif text:
            expected = "one word, and optionally its id"
            raise UserError(f"{path}, line {line_number}: expected {expected}, got {text[:40]!r}")
    require(bool(select_words(entries)), f"{path} lists no words")
    ids = {word: number for word, number in entries.items() if number is not None}
    if len(set(ids.values())) == len(entries) and 0 in ids.values():
        return ids
    return {word: index for index, word in enumerate(entries)}


def select_words(symbols: Iterable[str]) -> list[str]:
    """Return the `symbols` that a language model predicts, apart from its own two."""
    markers = START, END, UNKNOWN
    return [word for word in symbols if word not in markers and not _GRAPH_SYMBOL.fullmatch(word)]
