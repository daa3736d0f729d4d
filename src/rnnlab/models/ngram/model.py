"""A back-off n-gram model stored in three flat arrays."""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from annotated_types import Ge, Le
from numpy.typing import NDArray
from torch import Tensor

from rnnlab.config.validation import Natural
from rnnlab.data.vocabulary import END_ID, UNKNOWN_ID
from rnnlab.errors import require
from rnnlab.kernels.backoff import extend_matches, score_with_backoff
from rnnlab.models.interface import LanguageModel
from rnnlab.models.ngram.table import LN10, MAX_ORDER, Integers, NgramTable
from rnnlab.models.state import State

if TYPE_CHECKING:
    from rnnlab.kernels.jit.hashing import KeyIndex

# Short inputs are scored by binary search, which needs neither numba nor a hash table.
_MIN_HASH_TOKENS, _TOKENS_PER_NGRAM = 1 << 15, 1 / 64
_MIN_HASH_TOKENS_ONCE = 1 << 23  # for work that is done once, and so must repay loading numba


class NgramLM(LanguageModel, name="ngram"):
    """The state is the last `order - 1` tokens. Lookups run on the CPU for any device."""

    lightning_module = "ngram"

    def __init__(
        self,
        vocab_size: int,
        *,
        order: Annotated[int, Ge(1), Le(MAX_ORDER)] = 5,  # the longest n-gram
        prune: tuple[Natural, ...] | None = None,  # count thresholds by order, as KenLM's --prune
    ) -> None:
        super().__init__(vocab_size, "sentence")
        self.order, self.prune = order, tuple(prune or (0,))
        got = f"got {list(self.prune)}"
        require(len(self.prune) <= order, f"model.prune has more than {order=} thresholds, {got}")
        require(self.prune[0] == 0, f"model.prune must begin with 0, {got}; see data.min_count")
        require(list(self.prune) == sorted(self.prune), f"model.prune must not decrease, {got}")
        self.register_buffer("placement", torch.empty(0), persistent=False)  # tracks the device
        uniform = np.full(vocab_size, -np.log(vocab_size), np.float32)
        self.table = NgramTable(np.arange(-vocab_size, 0), uniform, np.zeros_like(uniform))
        self._index: KeyIndex | None = None
        self._tokens_scored = 0

    @classmethod
    def from_table(cls, table: NgramTable, order: int | None = None) -> "NgramLM":
        """Return the model of `table`. By default its `order` is that of the longest n-gram."""
        model = cls(table.vocab_size, order=order or len(table.get_levels()))
        model.table = table
        return model

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name, values in self.table._asdict().items():
            destination[prefix + name] = torch.from_numpy(values)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        self.table = NgramTable(*(state_dict[prefix + name].numpy() for name in NgramTable._fields))

    @property
    def parameter_count(self) -> int:
        return len(self.table.keys)

    @property
    def scores_unknown(self) -> bool:
        """ARPA files omit impossible tokens, or assign them a log10-probability of -99."""
        return bool(self.table.log_probs[UNKNOWN_ID] > -98 * LN10)

    @property
    def tokens_per_chunk(self) -> int:
        return 1 << 19

    def initial_state(self, batch_size: int, source: Any = None) -> State:
        return torch.full((batch_size, self.order - 1), END_ID, device=self.device)

    def forward(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        keys, log_probs, backoffs = self.table
        ids = torch.cat([state, tokens], 1)
        rows = np.full(ids.shape, -1)  # each position's row in the result; -1 for the state
        rows[:, self.order - 1 :] = np.arange(tokens.numel()).reshape(tokens.shape)
        nodes, ends = ids.cpu().numpy().ravel(), np.arange(rows.size)
        padded_ids = np.append(nodes, [END_ID] * self.order)
        rows = np.append(rows, [-1] * self.order)

        contexts, backoff_sum = [], np.zeros(tokens.numel(), np.float32)
        for length in range(1, self.order):
            if length > 1:
                nodes, ends = extend_matches(padded_ids, nodes, ends, keys, None, self.vocab_size)
            is_output = rows[ends] >= 0
            row, context = rows[ends[is_output]], nodes[is_output]
            backoff_sum[row] += backoffs[context]
            contexts.append((row, context))

        table = log_probs[: self.vocab_size] + backoff_sum[:, None]  # [B * T, V]
        for row, nodes in contexts:
            # A stored n-gram includes the back-off weights of the longer contexts only.
            backoff_sum[row] -= backoffs[nodes]
            first, end = keys.searchsorted(np.stack([nodes, nodes + 1]) * self.vocab_size)
            # A context can have thousands of children, and slices are faster than indexing them.
            columns = (row, nodes * self.vocab_size, first, end)
            for index, base, start, stop in np.stack(columns, 1).tolist():
                table[index][keys[start:stop] - base] = log_probs[start:stop] + backoff_sum[index]
        result = torch.from_numpy(table).to(tokens.device).view(*tokens.shape, self.vocab_size)
        return result, ids[:, tokens.shape[1] :]

    def score(self, tokens: Tensor, targets: Tensor, state: State) -> tuple[Tensor, State]:
        ids = torch.cat([state, tokens], 1)
        if torch.equal(targets[:, :-1], tokens[:, 1:]):
            queries = torch.cat([ids, targets[:, -1:]], 1)
        else:  # one row per target, preceded by its context
            queries = torch.cat([ids.unfold(1, self.order, 1), targets[..., None]], 2)
        scores = self._score_ids(
            queries.cpu().numpy().ravel(), self.order, _MIN_HASH_TOKENS
        ).reshape(queries.shape)
        target_scores = torch.from_numpy(scores[..., self.order :]).to(tokens.device)
        return target_scores.reshape(targets.shape), ids[:, tokens.shape[1] :]

    def score_ngrams(self, ngrams: Integers) -> NDArray[np.float32]:
        """Return the log-probability of the last word of each of `ngrams` [N, length]."""
        ngrams = ngrams[:, -self.order :]
        length = ngrams.shape[1]
        if length == 1:
            return self.table.log_probs[ngrams[:, 0]]
        scores = self._score_ids(ngrams.astype(np.int64).ravel(), length, _MIN_HASH_TOKENS_ONCE)
        return scores[length - 1 :: length]

    def _score_ids(self, ids: Integers, order: int, min_hash_tokens: int) -> NDArray[np.float32]:
        """Return the log-probability of each of `ids`, given up to `order - 1` preceding ones."""
        self._tokens_scored += len(ids)
        if self._tokens_scored < max(min_hash_tokens, _TOKENS_PER_NGRAM * len(self.table.keys)):
            return score_with_backoff(ids, self.table, None, self.vocab_size, order)

        from rnnlab.kernels.jit import hashing, sync_thread_count

        if self._index is None or self._index.keys is not self.table.keys:
            self._index = hashing.KeyIndex(self.table.keys)
        sync_thread_count()
        return hashing.score_tokens(ids, *self.table, self._index.slots, self.vocab_size, order)
