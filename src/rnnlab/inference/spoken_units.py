"""The units of a transcript that an error rate counts, without case and punctuation."""

import regex

from rnnlab.data.sentences import UNSPACED_SCRIPT
from rnnlab.data.tokenizers import clean_text, normalize_quotes

# A character of a script without spaces; or a word, with only the punctuation that is inside it.
_LETTERS = rf"[[^\p{{P}}\s]--{UNSPACED_SCRIPT}]+"
_SPOKEN_UNIT = regex.compile(
    rf"[{UNSPACED_SCRIPT}--\p{{P}}]|{_LETTERS}(?:(?:'|(?<=\d)[.,](?=\d)){_LETTERS})*", regex.V1
)
_UNSPACED = regex.compile(UNSPACED_SCRIPT)


def split_spoken_units(text: str) -> list[str]:
    """Return the words of `text`, and each character of Chinese, Japanese or Thai."""
    return _SPOKEN_UNIT.findall(normalize_quotes(clean_text(text)).lower())


def is_mostly_unspaced(units: list[str]) -> bool:
    """Return whether most `units` are characters of a script without spaces."""
    return 2 * sum(1 for unit in units if _UNSPACED.match(unit)) > len(units)
