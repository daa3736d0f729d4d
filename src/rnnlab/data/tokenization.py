"""The tokenization settings, and the codec that they yield for a training text."""

import base64
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Lt

from rnnlab.config.validation import Count
from rnnlab.data import tokenizers
from rnnlab.data.codec import Case, Codec, detect_case, fold_case
from rnnlab.data.encoded import IDS_PER_CHUNK, Split
from rnnlab.data.id_files import write_ids
from rnnlab.data.sentences import SentenceFile
from rnnlab.data.tokenizers import Tokenizer, WordTokenizer
from rnnlab.data.vocabulary import END, UNKNOWN, UNKNOWN_ID, Vocabulary
from rnnlab.data.word_list import is_word_list, read_word_list, select_words
from rnnlab.errors import UserError, require

MAX_VOCABULARY = 2_000_000
TOKENIZER_FILE_SUFFIXES = ".json", ".model"  # of Hugging Face and of SentencePiece


@dataclass(frozen=True)
class Tokenization:
    tokenizer: str = "word"  # word, whitespace, char, byte, bpe, your own, a .json or a .model file
    tokenizer_settings: dict[str, Any] | None = None  # the tokenizer's constructor arguments
    lowercase: bool = False  # fold the text to lower case
    min_count: Count = 2  # rarer words become <unk>
    max_vocab: Annotated[int, Ge(3)] | None = None  # the maximum vocabulary size; bpe: 4,000
    vocabulary: str | None = None  # a word list, or a model whose tokenizer and words are used
    held_out: Annotated[float, Ge(0), Lt(0.5)] = 0.05  # the fraction of text for each missing split

    def __post_init__(self) -> None:
        limit = tokenizers.BytePairTokenizer.MIN_SIZE
        if self.tokenizer == "bpe" and self.max_vocab and self.max_vocab < limit:
            raise UserError(f"data.max_vocab must be >= {limit} for bpe, got {self.max_vocab}")

    @property
    def is_from_file(self) -> bool:
        return self.tokenizer.lower().endswith(TOKENIZER_FILE_SUFFIXES)

    @property
    def unused_settings(self) -> dict[str, str]:
        """Return the settings that have no effect with this tokenizer, each with the reason."""
        if self.is_from_file:
            reason = f"{self.tokenizer} defines the tokenizer and its vocabulary"
            return dict.fromkeys(("min_count", "max_vocab", "tokenizer_settings"), reason)
        if self.tokenizer == "byte":
            return dict.fromkeys(("min_count", "max_vocab", "lowercase"), "every byte is a token")
        if is_word_list(self.vocabulary):
            return dict.fromkeys(("min_count", "max_vocab"), f"{self.vocabulary} lists the words")
        return {"min_count": "bpe keeps all of its tokens"} if self.tokenizer == "bpe" else {}

    def build_tokenizer(self) -> Tokenizer:
        """Build the tokenizer that `self.tokenizer` names, or load it from that file."""
        require(self.tokenizer != "huggingface", "set data.tokenizer to a tokenizer.json file")
        require(self.tokenizer != "sentencepiece", "set data.tokenizer to a .model file")
        if not self.is_from_file:
            return Tokenizer.create(self.tokenizer, self.tokenizer_settings, "data.tokenizer")
        path = Path(self.tokenizer).expanduser()
        tokenizer: Tokenizer
        try:
            if path.suffix.lower() == ".json":
                tokenizer = tokenizers.HuggingFaceTokenizer()
                tokenizer.restore(path.read_text("utf-8-sig"))
            else:
                tokenizer = tokenizers.SentencePieceTokenizer()
                tokenizer.restore(base64.b64encode(path.read_bytes()).decode())
        except Exception as error:  # `tokenizers` raises no narrower type
            raise UserError(f"cannot read {self.tokenizer} as a tokenizer: {error}") from error
        return tokenizer

    def load_word_list(self, tokenizer: Tokenizer) -> dict[str, int] | None:
        """Read the word list, if `vocabulary` is one, and make `tokenizer` keep its words whole."""
        if not is_word_list(self.vocabulary):
            return None
        has_fixed_tokens = self.is_from_file or self.tokenizer in ("bpe", "byte")
        message = (
            f"data.tokenizer={self.tokenizer} has its own vocabulary, so it takes no word list"
        )
        require(not has_fixed_tokens, message)
        word_list = read_word_list(Path(str(self.vocabulary)).expanduser())
        if isinstance(tokenizer, WordTokenizer):
            tokenizer.keep_whole(select_words(word_list))
        return word_list


def learn_codec(
    train: SentenceFile,
    tokenizer: Tokenizer,
    settings: Tokenization,
    word_list: dict[str, int] | None,
    directory: Path,
) -> tuple[Codec, Any]:
    """Tokenize `train` once with provisional ids, then remap its ids file to frequency order."""
    fixed_words = select_words(word_list or ())
    case = _choose_case(train, tokenizer, settings, fixed_words)
    tokenizer.learn((fold_case(text, case) for text in train.read_sentences()), settings.max_vocab)

    # The order of the keys is that of the ids. A lowercased `</S>` must not end a sentence.
    token_ids = defaultdict(
        count(UNKNOWN_ID + 1).__next__, dict.fromkeys([END, UNKNOWN], UNKNOWN_ID)
    )

    def encode_text(text: str) -> list[int]:
        return list(map(token_ids.__getitem__, tokenizer.split(fold_case(text, case))))

    metadata = write_ids(
        train, encode_text, tokenizers.splits_at_spaces(tokenizer), directory / "train.ids"
    )
    ids = np.memmap(directory / "train.ids", np.int32, "r+")
    counts = dict(zip(token_ids, Split(ids).count_tokens(len(token_ids)).tolist(), strict=True))
    if fixed_words:
        counts = _restrict_counts(counts, fixed_words, train.origin, settings.vocabulary)
    required = dict.fromkeys(fixed_words or tokenizer.get_required_tokens(), 0)
    min_count = 0 if required else settings.min_count
    max_size = None if fixed_words else settings.max_vocab
    vocabulary = Vocabulary.from_counts(required | counts, min_count, max_size)
    if len(vocabulary) > MAX_VOCABULARY:
        raise UserError(
            f"{train.origin} has {len(vocabulary):,} word types and the limit is "
            f"{MAX_VOCABULARY:,}; set data.max_vocab or increase data.min_count"
        )

    id_map = np.fromiter(vocabulary.encode(token_ids), np.int32, len(token_ids))
    for start in range(0, len(ids), IDS_PER_CHUNK):
        ids[start : start + IDS_PER_CHUNK] = id_map[ids[start : start + IDS_PER_CHUNK]]
    ids.flush()
    return Codec(tokenizer, vocabulary, case, word_list=word_list), metadata


def _choose_case(
    train: SentenceFile, tokenizer: Tokenizer, settings: Tokenization, fixed_words: list[str]
) -> Case:
    """Return the case that all text is folded to: that of a recognizer's units, or of `train`."""
    units = fixed_words
    if isinstance(tokenizer, tokenizers.SentencePieceTokenizer):
        units = [piece for piece in tokenizer.get_required_tokens() if piece[0] + piece[-1] != "<>"]
    if settings.lowercase:
        return "lower"
    return (detect_case(units) if units else None) or detect_case(train.read_blocks())


def _restrict_counts(
    counts: dict[str, int], words: list[str], origin: str, list_path: str | None
) -> dict[str, int]:
    """Return `counts` with those of the tokens outside `words` added to that of `<unk>`."""
    known_counts = {word: counts.get(word, 0) for word in words}
    known_count = sum(known_counts.values())
    unknown_count = sum(counts.values()) - counts[END] - known_count
    require(
        known_count >= unknown_count,
        f"{list_path} lacks {unknown_count / max(1, known_count + unknown_count):.0%} of the "
        f"tokens of {origin}; check that both have the same case, and data.tokenizer",
    )
    return known_counts | {END: counts[END], UNKNOWN: unknown_count}
