"""The loop from raw sentences to their scores, which every command and `Predictor` method uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rnnlab.data.codec import Codec
from rnnlab.data.vocabulary import END, END_ID, UNKNOWN_ID
from rnnlab.errors import require
from rnnlab.inference.oov import warn_if_many_unknown
from rnnlab.inference.outputs import SentenceScore, TokenScore, WordScore
from rnnlab.inference.perplexity import PerplexityAccumulator
from rnnlab.inference.scoring import MAX_NATS, Scorer, Scores
from rnnlab.models.interface import LanguageModel
from rnnlab.system.process import disable_garbage_collection
from rnnlab.system.streaming import iter_chunks

SENTENCES_PER_CHUNK = 8192
_BLANK = 0.0, None, 0, 0  # a blank line's log_prob, perplexity, tokens and oov

Detail = Literal["word", "token"] | None
Mask = NDArray[np.bool_]
AlignedWords = list[tuple[str, list[int]]]  # each raw word with its token ids

# Per token, in bits: its log-probability or None if unscored; the entropy before it; and the
# log-probability of a word boundary before it.
TokenStatistics = tuple[float | None, float, float]


class ScoredSentence(NamedTuple):
    score: SentenceScore
    words: AlignedWords | None  # None if the sentence was encoded as a whole
    details: list[Any]  # a `WordScore` for each word, or a `TokenScore` for each token

    def iter_words_with_tokens(self, codec: Codec) -> Iterator[tuple[WordScore, str]]:
        """Pair each word's score, including the sentence end's, with the model's input tokens."""
        tokens = [" ".join(codec.vocabulary.decode(ids)) for _, ids in self.words or ()]
        return zip(self.details, [*tokens, END], strict=False)


@dataclass
class ScoreTotals:
    needs_perplexity: bool = True  # False skips `all` and `known`, which slow an n-gram model
    sentence_count: int = 0
    input_token_count: int = 0  # scored or not, without sentence ends
    oov_count: int = 0
    all: PerplexityAccumulator = field(default_factory=PerplexityAccumulator)
    known: PerplexityAccumulator = field(default_factory=PerplexityAccumulator)

    def add_chunk(
        self, sentence_count: int, log_probs: Scores, is_scored: Mask, is_unknown: Mask
    ) -> None:
        """Add `sentence_count` sentences; the arrays have an entry for each of their targets."""
        self.sentence_count += sentence_count
        self.input_token_count += len(log_probs) - sentence_count
        self.oov_count += int(np.count_nonzero(is_unknown))
        if self.needs_perplexity:
            values = torch.from_numpy(log_probs)
            self.all.update(values, torch.from_numpy(is_scored))
            self.known.update(values, torch.from_numpy(is_scored & ~is_unknown))

    def check_oov_rate(self) -> None:
        """Warn if too many of all the tokens so far are unknown."""
        warn_if_many_unknown(self.oov_count, self.input_token_count)


@dataclass
class TextScorer:
    """Scores a text in chunks of any size. A new instance starts from the initial state."""

    model: LanguageModel
    codec: Codec
    encode_all: Callable[[list[str]], NDArray[np.int64]]  # equal to `codec.encode_all`
    totals: ScoreTotals
    detail: Detail
    context: bool  # carry the state between sentences
    end: bool  # score the end-of-sentence token; with `context`, also use it as input

    def __post_init__(self) -> None:
        scorer = Scorer(self.model, self.codec.word_starts if self.detail else None)
        has_context = self.context or self.model.is_adaptive
        self._joins_fragments = has_context and not self.end
        self._sentence_count, self._previous_word = 0, ""
        if self._joins_fragments:
            self._score_targets = scorer.score_fragments
        elif has_context or self.model.context == "sentence":  # which resets its own state
            self._score_targets = scorer.score_stream
        else:
            self._score_targets = scorer.score_independently

    def score_chunk(self, texts: list[str]) -> tuple[list[SentenceScore], Iterator[ScoredSentence]]:
        """Score the next sentences, `texts`. Return their scores, and lazily their details."""
        aligned = list(map(self._align, texts)) if self.detail or self._joins_fragments else []
        if aligned:
            word_ids = (ids for words, _ in aligned for _, ids in [*words, (END, [END_ID])])
            targets = np.fromiter(chain.from_iterable(word_ids), np.int64)
        else:
            targets = self.encode_all(texts)
        scores, is_unknown = self._score_targets(targets), targets == UNKNOWN_ID
        is_scored = np.full(len(targets), True) if self.model.scores_unknown else ~is_unknown
        ends = np.flatnonzero(targets == END_ID)
        is_scored[ends] = self.end
        starts = np.concatenate([[0], ends[:-1] + 1])
        records = _build_sentence_scores(texts, starts, scores[:, 0], is_scored, is_unknown)

        self.totals.add_chunk(len(texts), scores[:, 0], is_scored, is_unknown)
        offset, self._sentence_count = self._sentence_count, self._sentence_count + len(texts)

        def iter_details() -> Iterator[ScoredSentence]:
            for index, record in enumerate(records):
                words, is_continuation = aligned[index] if aligned else (None, False)
                details: list[Any] = []
                if self.detail and words is not None:
                    span = slice(starts[index], ends[index] + 1)
                    statistics = _convert_to_bits(scores[span], is_scored[span])
                    details = self._build_details(
                        offset + index, words, statistics, is_continuation
                    )
                yield ScoredSentence(record, words, details)

        return records, iter_details()

    def score_lines(self, lines: Sequence[str]) -> Iterator[ScoredSentence]:
        """Yield a result for each of `lines`. A blank line is not scored, as in an evaluation."""
        is_sentence = list(map(self.codec.is_sentence, lines))
        chunks = iter_chunks(compress(lines, is_sentence), SENTENCES_PER_CHUNK)
        scored = chain.from_iterable(self.score_chunk(chunk)[1] for chunk in chunks)
        for line, has_score in zip(lines, is_sentence, strict=True):
            yield (
                next(scored) if has_score else ScoredSentence(SentenceScore(line, *_BLANK), [], [])
            )

    def _align(self, text: str) -> tuple[AlignedWords, bool]:
        """Return the words of `text`, and whether they continue a previous fragment."""
        previous_word = self._previous_word
        # The space after the previous word is a token of its own, or changes the next token.
        words = self.codec.align(f"{previous_word} {text}")[bool(previous_word) :]
        if self._joins_fragments and words:
            self._previous_word = words[-1][0]
        return words, bool(previous_word)

    def _build_details(
        self, index: int, words: AlignedWords, statistics: list[Any], is_continuation: bool
    ) -> list[Any]:
        words = [*words, (END, [END_ID])]
        details: list[Any]
        if self.detail == "token":
            details = list(_iter_token_scores(self.codec, index, words, statistics))
        else:
            details = list(_iter_word_scores(self.codec, index, words, statistics, is_continuation))
        return details if self.end else details[:-1]


def _convert_to_bits(scores: Scores, is_scored: Mask) -> list[TokenStatistics]:
    bits = (scores.astype(float) / math.log(2)).astype(object)
    bits[~is_scored, 0] = None
    return bits.tolist()


def _build_sentence_scores(
    texts: list[str],
    starts: NDArray[np.int64],  # of each sentence, in the arrays below
    log_probs: Scores,
    is_scored: Mask,
    is_unknown: Mask,
) -> list[SentenceScore]:
    def count_by_sentence(positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.diff(positions.searchsorted(starts), append=len(positions))

    unscored, oov = np.flatnonzero(~is_scored), np.flatnonzero(is_unknown)
    values = log_probs.astype(np.float64)
    values[unscored] = 0
    sums = np.add.reduceat(values, starts)
    require(not np.isnan(sums).any(), "the model output is NaN: its weights diverged")
    token_counts = np.diff(starts, append=len(values)) - count_by_sentence(unscored)
    perplexities = np.exp(np.minimum(-sums / token_counts.clip(1), MAX_NATS)).astype(object)
    perplexities[token_counts == 0] = None
    columns = (x.tolist() for x in (sums, perplexities, token_counts, count_by_sentence(oov)))
    # Twice as fast as the named tuple's own constructor, which matters for an n-gram model.
    with disable_garbage_collection():
        return list(map(tuple.__new__, repeat(SentenceScore), zip(texts, *columns, strict=True)))


def _iter_token_scores(
    codec: Codec, index: int, words: AlignedWords, statistics: Sequence[TokenStatistics]
) -> Iterator[TokenScore]:
    remaining = iter(statistics)
    for position, (word, ids) in enumerate(words):
        for token_id, (log_prob, entropy, _) in zip(ids, remaining, strict=False):
            bits, token = None if log_prob is None else -log_prob, codec.vocabulary.words[token_id]
            yield TokenScore(index, position, word, token, bits, entropy, token_id == UNKNOWN_ID)


def _iter_word_scores(
    codec: Codec,
    index: int,
    words: AlignedWords,
    statistics: Sequence[TokenStatistics],
    is_continuation: bool,
) -> Iterator[WordScore]:
    """Yield a record for each of `words`, which are sentence `index`, from token `statistics`.

    A subword model ends a word only by starting the next, so the boundary's probability moves from
    the next token to the word (Pimentel and Meister 2024). The sentence total is unchanged.
    """

    def get_boundary(position: int, start: int) -> float:
        ids = words[position][1] if position < len(words) else []
        return statistics[start][2] if ids and ids[0] in codec.word_starts else 0.0

    start, previous_boundary = 0, get_boundary(0, 0) if is_continuation else 0.0
    for position, (word, ids) in enumerate(words):
        end = start + len(ids)
        log_probs = [log_prob for log_prob, _, _ in statistics[start:end] if log_prob is not None]
        if log_probs:
            boundary = get_boundary(position + 1, end)
            bits = max(0.0, previous_boundary - math.fsum(log_probs) - boundary)
            yield WordScore(index, word, bits, statistics[start][1], UNKNOWN_ID in ids)
            previous_boundary = boundary
        else:
            yield WordScore(index, word, None, None, UNKNOWN_ID in ids)
        start = end
