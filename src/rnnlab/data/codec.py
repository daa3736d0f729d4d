"""Convert between raw text and token ids. The codec is stored with the model."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rnnlab.config.validation import to_jsonable
from rnnlab.data import tokenizers
from rnnlab.data.table_reader import split_lines
from rnnlab.data.tokenizers import (
    Tokenizer,
    WhitespaceTokenizer,
    clean_characters,
    clean_text,
    normalize_quotes,
)
from rnnlab.data.vocabulary import END, END_ID, UNKNOWN, UNKNOWN_ID, Vocabulary

# A convention normalizes raw text to match a pre-tokenized corpus. It maps each raw word to one
# string of zero or more tokens. Words in the vocabulary are unchanged, so it is idempotent.
ConventionName: TypeAlias = Literal["ptb", "brown"]

_PIECE = re.compile(r"<unk>|'?[^\W_]+(?:(?:[-'./&]|(?<=\d)[,:](?=\d))[^\W_]+)*\.?|--|\S")
_NUMBER = re.compile(r"\d[\d.,:/-]*")
_CONTRACTION = re.compile(r"(.+?)(n't|'s|'re|'ve|'ll|'d|'m)")
_PTB_SYMBOLS = {"$": "$", "&": "&", "#": "#", "%": "N", "cannot": "can not"}


def _to_ptb(piece: str, known: Container[str], is_last: bool) -> str:
    lowered = piece if piece == "N" else piece.lower()
    if lowered in _PTB_SYMBOLS:
        return _PTB_SYMBOLS[lowered]
    if not any(map(str.isalnum, lowered)):
        return ""
    # A final period ends the sentence: `ill.` in that position is not Illinois.
    stripped = piece.strip(".'")
    if lowered in known and not (is_last and lowered.endswith(".") and stripped.lower() in known):
        return lowered
    if stripped != piece:
        return _to_ptb(stripped, known, is_last=False)
    if _NUMBER.fullmatch(lowered):
        return "N"
    if contraction := _CONTRACTION.fullmatch(lowered):
        return f"{_to_ptb(contraction[1], known, is_last=False)} {contraction[2]}"
    return lowered


def normalize_ptb(words: list[str], known: Container[str]) -> list[str]:
    """Lowercase `words`, replace numbers with `N`, split contractions and drop punctuation."""
    normalized = []
    for position, word in enumerate(words, 1):
        is_last = position == len(words)
        if word not in known or (is_last and word.endswith(".")):
            pieces = _PIECE.findall(normalize_quotes(word))
            word = " ".join(filter(None, (_to_ptb(piece, known, is_last) for piece in pieces)))
        normalized.append(word)
    return normalized


def _to_brown(word: str, known: Container[str]) -> str:
    tokens: list[str] = []
    for piece in _PIECE.findall(re.sub('^"', "``", normalize_quotes(word))):
        if piece not in known and len(piece) > 1 and piece.endswith("."):
            tokens += [piece[:-1], "."]
        else:
            tokens.append("''" if piece == '"' else piece)
    return " ".join(tokens).replace("` `", "``")


def normalize_brown(words: list[str], known: Container[str]) -> list[str]:
    """Split punctuation from `words`, and write quotation marks as `` and ''."""
    return [word if word in known else _to_brown(word, known) for word in words]


CONVENTIONS = {"ptb": normalize_ptb, "brown": normalize_brown}
Case: TypeAlias = Literal["lower", "upper"] | None


def fold_case(text: str, case: Case) -> str:
    """Convert `text` to `case`, keeping `<unk>` intact. None leaves it unchanged."""
    if case == "upper":
        return text.upper().replace(UNKNOWN.upper(), UNKNOWN)
    return text.lower() if case == "lower" else text


def detect_case(texts: Iterable[str]) -> Case:
    """Return the case that all `texts` are in, or None. Later input is folded to it."""
    cases: list[Case] = ["lower", "upper"]
    for text in texts:
        cases = [case for case in cases if fold_case(text, case) == text]
        if not cases:
            return None
    return cases[0]


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    case: Case = None
    convention: ConventionName | None = None
    keeps_blank_lines: bool = False
    word_list: dict[str, int] | None = None  # `data.vocabulary=FILE`: a recognizer's ids

    @property
    def is_lossless(self) -> bool:
        return type(self.tokenizer) is tokenizers.ByteTokenizer

    def is_sentence(self, line: str) -> bool:
        """Return whether `line` counts as a sentence."""
        return self.keeps_blank_lines or self.is_lossless or bool(clean_text(line))

    def tokenize(self, text: str) -> list[str]:
        """Return the tokens of `text`, after the training text's cleaning, case and convention."""
        if self._unclean_words:
            return [token for _, tokens in self._tokenize_words(text) for token in tokens]
        if type(self.tokenizer) is not WhitespaceTokenizer:  # the only one with a convention
            cleaned = text if self.is_lossless else fold_case(clean_text(text), self.case)
            return self.tokenizer.split(cleaned)
        words = fold_case(clean_characters(text), self.case).split()
        normalized = self._apply_convention(words)
        return words if normalized is words else " ".join(normalized).split()

    def encode(self, text: str) -> list[int]:
        """Return the token ids of the sentence `text`, without `END_ID`."""
        return list(self._look_up_ids(self.tokenize(text)))

    def encode_prompt(self, text: str) -> list[int]:
        """Encode the lines of `text`. The last gets no `END_ID`, and keeps a trailing space."""
        *lines, last = split_lines(f"{text}\n")
        ids = self.encode_all(list(filter(self.is_sentence, lines))).tolist() + self.encode(last)
        if last[-1:].isspace() and last.strip():
            ids += self.vocabulary.encode(self.tokenizer.get_word_break_tokens())
        return ids

    def encode_all(self, texts: list[str]) -> NDArray[np.int64]:
        """Return the token ids of `texts` in one array, with `END_ID` after each sentence."""
        tokens: list[str] = []
        ends = []
        for text in texts:
            tokens += self.tokenize(text)
            ends.append(len(tokens))
            tokens.append(END)
        ids = np.fromiter(self._look_up_ids(tokens), np.int64, len(tokens))
        ids[ends] = END_ID  # a lookup never gives it
        return ids

    @property
    def splits_at_spaces(self) -> bool:
        """Whether the tokenizer processes each whitespace-separated word independently."""
        return tokenizers.splits_at_spaces(self.tokenizer)

    def align(self, text: str) -> list[tuple[str, list[int]]]:
        """Return each raw word of `text` with its slice of `encode(text)`."""
        return [(word, [*self._look_up_ids(tokens)]) for word, tokens in self._tokenize_words(text)]

    def _tokenize_words(self, text: str) -> Iterator[tuple[str, list[str]]]:
        if self.is_lossless:  # a word has the spaces before it, and the last also those after it
            spans = re.findall(r"\s*\S+(?:\s+\Z)?|\s+", text)
            yield from ((span.strip(), self.tokenizer.split(span)) for span in spans)
            return
        for span in re.findall(r"[^ \t]+", text) if self._unclean_words else [text]:
            cleaned = clean_text(span)
            if token := self._unclean_words.get(span) or self._unclean_words.get(cleaned):
                yield span, [token]
            else:
                words = self._apply_convention(fold_case(cleaned, self.case).split())
                yield from zip(cleaned.split(), self.tokenizer.split_words(words), strict=True)

    def _apply_convention(self, words: list[str]) -> list[str]:
        if self.convention is None or self._known_tokens.issuperset(words):
            return words
        return CONVENTIONS[self.convention](words, self._known_tokens)

    def _look_up_ids(self, tokens: list[str]) -> Iterator[int]:
        return map(self._input_ids.get, tokens, repeat(UNKNOWN_ID))

    @cached_property
    def _input_ids(self) -> dict[str, int]:
        """The id of each token in a sentence, where a lowercased `</S>` must not end it."""
        return self.vocabulary.ids | {END: UNKNOWN_ID}

    @cached_property
    def _known_tokens(self) -> frozenset[str]:
        return frozenset(self.vocabulary.words)

    @cached_property
    def _unclean_words(self) -> dict[str, str]:
        """The imported words that `clean_text` changes, by both raw and cleaned form."""
        ids = self.vocabulary.ids
        if type(self.tokenizer) is not WhitespaceTokenizer or "".join(ids).isascii():
            return {}
        words = [word for word in ids if not word.isascii() and clean_text(word) != word]
        # `New York` with a plain space is two words, so that form is never looked up.
        cleaned = {clean_text(word): word for word in words if clean_text(word) not in ids}
        cleaned.pop("", None)
        return cleaned | {word: word for word in words}

    @cached_property
    def word_starts(self) -> frozenset[int]:
        """For a subword tokenizer, the ids of the tokens that can only follow a word boundary."""
        if not self.tokenizer.is_subword:
            return frozenset()
        join = self.tokenizer.join
        spaced = (index for word, index in self.vocabulary.ids.items() if " " in join(["a", word]))
        return frozenset([END_ID, *spaced])

    def decode(self, ids: list[int]) -> str:
        """Return the text of the token `ids`."""
        return self.tokenizer.join(self.vocabulary.decode(ids))

    def to_json(self) -> dict[str, Any]:
        """Serialize the codec to a JSON-compatible dict."""
        self.tokenizer.require_storable()
        return {
            "tokenizer": self.tokenizer.registered_name,
            "settings": to_jsonable(self.tokenizer.settings, "data.tokenizer_settings"),
            "definition": self.tokenizer.definition(),
            "case": self.case,
            "convention": self.convention,
            "keeps_blank_lines": self.keeps_blank_lines,
            "words": self.vocabulary.words,
            "counts": self.vocabulary.counts,
        } | ({"word_list": self.word_list} if self.word_list else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Codec":
        """Restore a codec from `stored`, the output of `to_json`."""
        tokenizer = Tokenizer.create(stored["tokenizer"], stored.get("settings"), "data.tokenizer")
        if stored["definition"] is not None:
            tokenizer.restore(stored["definition"])
        elif isinstance(tokenizer, tokenizers.WordTokenizer):
            tokenizer.restore(tokenizers.FORMAT_2_WORD_PATTERN)
        vocabulary = Vocabulary(stored["words"], stored.get("counts"))
        optional = stored.get("keeps_blank_lines", False), stored.get("word_list")
        return cls(tokenizer, vocabulary, stored["case"], stored["convention"], *optional)
