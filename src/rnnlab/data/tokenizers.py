"""Tokenizers and text cleaning."""

import base64
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import ClassVar

import regex

from rnnlab.config.registry import Component
from rnnlab.data.vocabulary import END, START, UNKNOWN
from rnnlab.errors import require

# Byte-order marks, zero-width spaces, word joiners, soft hyphens and direction marks. The
# zero-width joiner and non-joiner stay, since they are part of Persian and Indic orthography.
_INVISIBLE = re.compile(r"[\ufeff\u200b\u2060\xad\u200e\u200f]")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def clean_text(text: str) -> str:
    """Return `clean_characters(text)` with single spaces between its words."""
    text = clean_characters(text)
    # The space is the only printable whitespace, and most lines need no splitting.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def clean_characters(text: str) -> str:
    """Normalize `text` to NFC, without invisible characters, `<s>` and `</s>`."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return text.replace(START, " ").replace(END, " ") if "s>" in text else text


def normalize_quotes(text: str) -> str:
    """Replace the curly quotation marks in `text` with straight ones."""
    return text if text.isascii() else text.translate(_STRAIGHT_QUOTES)


class Tokenizer(Component, ABC, component_type="tokenizer"):
    """Base class. A subclass implements `split`; its constructor arguments are its settings."""

    fast_paths: ClassVar = {"split_words": ("split",)}

    is_subword: ClassVar[bool] = False
    """Whether tokens are subwords, which makes bits per character meaningful."""

    @abstractmethod
    def split(self, text: str) -> list[str]:
        """Tokenize `text`, which is already cleaned."""

    def split_words(self, words: list[str]) -> list[list[str]]:
        """Return the sentence's tokens, grouped by `words`. Override only for speed."""
        tokens = self.split(" ".join(words))
        counts = [len(self.split(" ".join(words[:end]))) for end in range(1, len(words))]
        boundaries = [0, *accumulate(counts, max), len(tokens)]
        return [tokens[start:end] for start, end in pairwise(boundaries)][: len(words)]

    def join(self, tokens: list[str]) -> str:
        """Detokenize `tokens`."""
        return " ".join(tokens)

    def get_word_break_tokens(self) -> list[str]:
        """Return the tokens for a trailing space, if spaces are tokens."""
        return []

    def learn(self, sentences: Iterable[str], size: int | None) -> None:
        """Fit to the training `sentences`, with `data.max_vocab` as `size`. Called once."""

    def definition(self) -> str | None:
        """Return the learned state or the rules, which are saved with the model."""
        return None

    def restore(self, definition: str) -> None:
        """Load the learned state from `definition`."""

    def get_required_tokens(self) -> Iterable[str]:
        """Return the tokens that the vocabulary must include even if they never occur."""
        return ()


class WhitespaceTokenizer(Tokenizer, name="whitespace"):
    def split(self, text: str) -> list[str]:
        return text.split()

    def split_words(self, words: list[str]) -> list[list[str]]:
        return list(map(self.split, words))


def _build_word_pattern(letter: str) -> str:
    return rf"{UNKNOWN}|{letter}+(?:(?:['-]|(?<=\d)[.,](?=\d)){letter}+)*|--+|\.\.\.|\S"


# Runs of formats 1 and 2 store no pattern. Theirs splits words at U+200C and U+200D.
FORMAT_2_WORD_PATTERN = _build_word_pattern(r"[\p{L}\p{M}\p{N}]")


class WordTokenizer(WhitespaceTokenizer, name="word"):
    """Splits off punctuation; keeps `don't`, `well-known` and `1,000.5` whole."""

    _pattern = regex.compile(_build_word_pattern(r"[\p{L}\p{M}\p{N}\u200c\u200d]"))

    def split(self, text: str) -> list[str]:
        return self._pattern.findall(normalize_quotes(text))

    def definition(self) -> str:
        return self._pattern.pattern

    def restore(self, definition: str) -> None:
        self._pattern = regex.compile(definition)

    def keep_whole(self, words: Iterable[str]) -> None:
        """Never split any of `words` where it stands between spaces."""
        if splittable := [regex.escape(word) for word in words if len(self.split(word)) > 1]:
            self.restore(rf"(?<!\S)(?:{'|'.join(splittable)})(?!\S)|{self.definition()}")


def splits_at_spaces(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` processes each whitespace-separated word independently."""
    return type(tokenizer) in (WhitespaceTokenizer, WordTokenizer)


class CharTokenizer(Tokenizer, name="char"):
    is_subword = True
    _SPACE = "<space>"  # tokens in an ARPA file cannot contain whitespace

    def split(self, text: str) -> list[str]:
        return [self._SPACE if character == " " else character for character in text]

    def split_words(self, words: list[str]) -> list[list[str]]:
        return [self.split(f" {word}" if index else word) for index, word in enumerate(words)]

    def get_word_break_tokens(self) -> list[str]:
        return [self._SPACE]

    def join(self, tokens: list[str]) -> str:
        return "".join(" " if token == self._SPACE else token for token in tokens)


BYTE_TOKENS = [chr(byte) if 32 < byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]


class ByteTokenizer(Tokenizer, name="byte"):
    """The bytes of the text, without any cleaning. A line feed is the sentence end."""

    is_subword = True
    _BYTES: ClassVar = {token: bytes([byte]) for byte, token in enumerate(BYTE_TOKENS)}

    def split(self, text: str) -> list[str]:
        return [BYTE_TOKENS[byte] for byte in text.encode(errors="surrogatepass")]

    def join(self, tokens: list[str]) -> str:
        content = b"".join(self._BYTES.get(token) or token.encode() for token in tokens)
        return content.decode(errors="replace")


class HuggingFaceTokenizer(Tokenizer, name="huggingface"):
    """A `tokenizer.json` tokenizer, without its special tokens, padding or truncation."""

    is_subword = True

    def restore(self, definition: str) -> None:
        import tokenizers

        self._model = tokenizers.Tokenizer.from_str(definition)
        self._model.no_padding()
        self._model.no_truncation()
        self.tokens_by_id = {token_id: token for token, token_id in self._model.get_vocab().items()}
        model = json.loads(definition)["model"]
        unknown = model.get("unk_token") or self.tokens_by_id.get(model.get("unk_id"))
        if (token_id := self._model.token_to_id(unknown or UNKNOWN)) is not None:
            self.tokens_by_id[token_id] = UNKNOWN

    def definition(self) -> str:
        return self._model.to_str()

    def split(self, text: str) -> list[str]:
        encoding = self._model.encode(text, add_special_tokens=False)
        return [self.tokens_by_id[token_id] for token_id in encoding.ids]

    def split_words(self, words: list[str]) -> list[list[str]]:
        encoding = self._model.encode(" ".join(words), add_special_tokens=False)
        word_ends = [end - 1 for end in accumulate(len(word) + 1 for word in words)]
        word_tokens: list[list[str]] = [[] for _ in words]
        token_ends = accumulate((end for _, end in encoding.offsets), max)
        for token_id, end in zip(encoding.ids, token_ends, strict=True):
            word_tokens[bisect_left(word_ends, end)].append(self.tokens_by_id[token_id])
        return word_tokens

    def join(self, tokens: list[str]) -> str:
        decoder = self._model.decoder
        return decoder.decode(tokens).removeprefix(" ") if decoder else " ".join(tokens)

    def get_required_tokens(self) -> Iterable[str]:
        return (token for token in self.tokens_by_id.values() if token != START)


class BytePairTokenizer(HuggingFaceTokenizer, name="bpe"):
    """Byte-level BPE, learned from the training text, so that no text is unknown."""

    DEFAULT_SIZE, MIN_SIZE = 4_000, 256 + 2  # every byte, </s> and <unk>

    def learn(self, sentences: Iterable[str], size: int | None) -> None:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        model = Tokenizer(models.BPE())
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        model.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=(size or self.DEFAULT_SIZE) - 2,
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        model.train_from_iterator(sentences, trainer)
        self.restore(model.to_str())


class SentencePieceTokenizer(Tokenizer, name="sentencepiece"):
    """A SentencePiece `.model` file, whose definition is that file in Base64."""

    is_subword = True
    _BLANKS, _SENTENCE_BOUNDARY = ("<blk>", "<blank>"), "<sos/eos>"  # of icefall and ESPnet

    def restore(self, definition: str) -> None:
        hint = "pip install 'rnnlab[sentencepiece]'"
        require(
            bool(find_spec("sentencepiece")), f"a SentencePiece model needs its library: {hint}"
        )
        from sentencepiece import SentencePieceProcessor

        self._definition = definition
        self._model = model = SentencePieceProcessor(model_proto=base64.b64decode(definition))
        pieces = list(map(model.id_to_piece, range(len(model))))
        names = {model.unk_id(): UNKNOWN, model.bos_id(): START, model.eos_id(): END}
        if model.eos_id() < 0 and self._SENTENCE_BOUNDARY in pieces:
            names[pieces.index(self._SENTENCE_BOUNDARY)] = END
        self.tokens_by_id = {index: names.get(index, piece) for index, piece in enumerate(pieces)}

    def definition(self) -> str:
        return self._definition

    def split(self, text: str) -> list[str]:
        return [self.tokens_by_id[token_id] for token_id in self._model.encode(text)]

    def split_words(self, words: list[str]) -> list[list[str]]:
        word_tokens = list(map(self.split, words))
        if [token for tokens in word_tokens for token in tokens] == self.split(" ".join(words)):
            return word_tokens
        return super().split_words(words)  # pieces span words, or only later words get a space

    def join(self, tokens: list[str]) -> str:
        return UNKNOWN.join(self._model.decode_pieces(tokens).split(" \u2047 "))

    def get_required_tokens(self) -> Iterable[str]:
        excluded = START, *self._BLANKS
        pairs = self.tokens_by_id.items()
        return (t for i, t in pairs if t not in excluded and not self._model.is_control(i))
