"""Static linear interpolation of back-off models into one, over the union of their vocabularies."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rnnlab.data.vocabulary import UNKNOWN_ID, Vocabulary
from rnnlab.errors import require
from rnnlab.models.ngram.model import NgramLM
from rnnlab.models.ngram.normalization import normalize_model
from rnnlab.models.ngram.table import MAX_NGRAMS, ZERO_LOG_PROB, Floats, Integers, NgramTable


class NgramInterpolator:
    """Back-off models that are addressed by the ids of their joint `vocabulary`."""

    def __init__(self, models: Sequence[NgramLM], vocabularies: Sequence[Vocabulary]) -> None:
        self.models, self._vocabularies = models, vocabularies
        self.vocabulary = Vocabulary([*dict.fromkeys(chain(*(v.words for v in vocabularies)))])
        words = self.vocabulary.words
        self._local_ids = np.array([[*v.encode(words)] for v in vocabularies], np.int32)
        self.is_known = self._local_ids != UNKNOWN_ID  # [models, V]
        # A model gives 0 to a word that only others know, since <unk> keeps its probability.
        self._offsets = np.where(self.is_known, 0, -np.inf)
        self._offsets[:, UNKNOWN_ID] = 0

    def score_ngrams(self, ngrams: Integers) -> Floats:
        """Return each model's log-probabilities [models, N] of the last words of `ngrams`."""
        pairs = zip(self.models, self._local_ids, strict=True)
        scores = np.stack([model.score_ngrams(ids.take(ngrams)) for model, ids in pairs])
        return scores + self._offsets.take(ngrams[:, -1], axis=1)

    def merge_models(self, weights: Sequence[float]) -> NgramLM:
        """Return a model with every n-gram of the models, at its interpolated probability."""
        table = NgramTable.from_keys(self._unite_keys())
        for length, level in enumerate(table.get_levels(), 1):
            for nodes in table.iter_chunks(level):
                probabilities = np.exp(self.score_ngrams(table.get_ngrams(nodes, length)))
                mixed = np.einsum("m,mn->n", weights, probabilities)
                table.log_probs[nodes] = np.log(mixed.clip(np.exp(ZERO_LOG_PROB)))
        model = NgramLM.from_table(table)
        normalize_model(model)
        return model

    def _unite_keys(self) -> NDArray[np.int64]:
        """Return the keys of the union of the models' n-grams."""
        tables, size = [model.table for model in self.models], len(self.vocabulary)
        total = sum(len(table.keys) for table in tables)
        require(total <= MAX_NGRAMS, f"cannot merge {total:,} n-grams; the limit is {MAX_NGRAMS:,}")
        word_ids = [np.array([*self.vocabulary.encode(v.words)]) for v in self._vocabularies]
        levels = [table.get_levels() for table in tables]
        # For each model that has the last order: the joint node of each of its n-grams there.
        joint_nodes, keys = dict(enumerate(word_ids)), [np.arange(-size, 0)]
        for level_index in range(1, max(map(len, levels))):
            model_keys = {}
            for index in (index for index in joint_nodes if level_index < len(levels[index])):
                table, (shorter, level) = tables[index], levels[index][level_index - 1 :][:2]
                contexts, words = np.divmod(table.keys[level], table.vocab_size)
                contexts = joint_nodes[index][contexts - shorter.start]
                model_keys[index] = contexts * size + word_ids[index][words]
            level_keys, nodes = np.unique(
                np.concatenate([*model_keys.values()]), return_inverse=True
            )
            boundaries = np.cumsum([*map(len, model_keys.values())])[:-1]
            nodes += sum(map(len, keys))
            joint_nodes = dict(zip(model_keys, np.split(nodes, boundaries), strict=True))
            keys.append(level_keys)
        return np.concatenate(keys)
