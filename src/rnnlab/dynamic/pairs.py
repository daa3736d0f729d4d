"""Sentence pairs, one at a time, and the filter of wrong post-edits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rnnlab.data.codec import Codec
from rnnlab.data.encoded import PairedSplit, Split
from rnnlab.data.vocabulary import END_ID, PADDING
from rnnlab.inference.split_scoring import use_float32_inference
from rnnlab.models.interface import LanguageModel, gather_log_probs

Pair = tuple[Tensor, Tensor]  # the token ids of a source and of its target, each with its END_ID

# The filter's constants, chosen on validation pairs.
_SLACK = 0.05  # nats per token. A model that is indifferent to a contrast has a preference of 1
_INITIAL_PREFERENCE, _MIN_MEAN_PREFERENCE = 0.5, 0.2
_INITIAL_PAIR_COUNT, _MAX_PAIR_COUNT = 2, 25  # the weight of the running mean against a new pair
_MIN_FRACTION_OF_MEAN = 0.5


def iter_pairs(split: PairedSplit) -> Iterator[Pair]:
    """Yield the pairs of `split` in order."""
    for index, source_index in enumerate(split.source_indices):
        source_width, width = split.sources.lengths[source_index], split.targets.lengths[index]
        source = split.sources.pad_batch(np.array([source_index]), source_width)
        yield source[0], split.targets.pad_batch(np.array([index]), width)[0]


def select_pairs(split: PairedSplit, indices: slice | np.ndarray) -> PairedSplit:
    """Return the pairs of `split` at `indices`, without their references."""
    targets, source_indices = split.targets[indices], split.source_indices[indices]
    return replace(split, targets=targets, source_indices=source_indices, references=())


def truncate_split(split: Split, token_count: int | None) -> Split:
    """Return the first `token_count` targets of `split`, rounded up to a whole pair."""
    if not isinstance(split, PairedSplit) or token_count is None:
        return split.truncate(token_count)
    return select_pairs(split, slice(split.targets.lengths.cumsum().searchsorted(token_count) + 1))


def score_pairs(network: LanguageModel, pairs: list[Pair]) -> Tensor:
    """Return the log-probabilities [B, T] of the targets of `pairs`, with 0 as padding."""
    sources, targets = (
        pad_sequence(list(side), True, PADDING).to(network.device)
        for side in zip(*pairs, strict=True)
    )
    tokens = pad(targets[:, :-1].clamp(min=0), (1, 0), value=END_ID)
    log_probs, _ = network(tokens, network.initial_state(len(pairs), sources))
    return gather_log_probs(log_probs, targets.clamp(min=0)) * (targets != PADDING)


def compute_word_reversal(codec: Codec, target: Tensor) -> Tensor:
    """Return the permutation of `target` that reverses its words, except the first and last."""
    ids, is_subword = target.tolist()[:-1], codec.tokenizer.is_subword
    starts = [
        i for i, token in enumerate(ids) if not (i and is_subword) or token in codec.word_starts
    ]
    words = [range(*span) for span in pairwise([*starts, len(ids)])]
    words[1:-1] = words[-2:0:-1]
    return torch.tensor([*chain.from_iterable(words), len(ids)])


class PairFilter:
    """Detects post-edits that are misaligned, scrambled, constant or copies of their source.

    A model gains likelihood by learning those too, so `Guard` cannot. But the trained network
    prefers a real pair to the same target after the previous source, and to the same words in
    reverse order. A preference is the sum of the tokens' differences in log-probability over the
    sum of their magnitudes: near 0 by chance, and positive even in a domain where the network is
    weak. One pair is noisy evidence, so each preference's running mean must be high too.
    """

    def __init__(self, network: LanguageModel) -> None:
        self.network, self.previous_source = network, torch.tensor([END_ID])
        self.means, self.pair_count = torch.full((2,), _INITIAL_PREFERENCE), _INITIAL_PAIR_COUNT

    @property
    def is_stream_plausible(self) -> bool:
        return bool(self.means.min() > _MIN_MEAN_PREFERENCE)

    def check_pair(self, source: Tensor, target: Tensor, reversal: Tensor) -> tuple[Tensor, bool]:
        """Return the static log-probabilities [T] of `target`, and whether to learn from it."""
        pairs = [(source, target), (self.previous_source, target), (source, target[reversal])]
        with use_float32_inference(self.network.device):
            log_probs = score_pairs(self.network, pairs)
        aligned, other_source, other_order = log_probs.cpu()
        differences = torch.stack([aligned - other_source, aligned[reversal] - other_order])
        preferences = (differences.mean(1) + _SLACK) / (differences.abs().mean(1) + _SLACK)
        self.previous_source = source
        self.pair_count = min(self.pair_count + 1, _MAX_PAIR_COUNT)
        self.means.lerp_(preferences, 1 / self.pair_count)
        is_typical = preferences > _MIN_FRACTION_OF_MEAN * self.means
        is_plausible = self.is_stream_plausible and bool(is_typical.all())
        return log_probs[0], is_plausible and not torch.equal(source, target)
