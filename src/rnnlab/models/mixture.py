"""Linear interpolation of models with a common vocabulary."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from rnnlab.data.codec import Codec
from rnnlab.data.vocabulary import PADDING
from rnnlab.errors import UserError, require
from rnnlab.models.interface import LanguageModel
from rnnlab.models.state import State

_EM_STEPS, _EM_TOLERANCE = 1000, 1e-7


class Mixture(LanguageModel, name="mixture"):
    log_weights: Tensor

    def __init__(self, members: Sequence[LanguageModel], weights: Sequence[float]) -> None:
        source_kinds = {member.source_kind for member in members}
        message = "a conditioned model mixes only with others that have its kind of source"
        require(len(source_kinds) <= 1, message)
        reads_stream = any(member.context == "stream" for member in members)
        super().__init__(members[0].vocab_size, "stream" if reads_stream else "sentence")
        self.members = nn.ModuleList(members)
        self.weights = list(weights)
        log_weights = torch.tensor(weights, device=members[0].device).log().log_softmax(0)
        self.register_buffer("log_weights", log_weights, persistent=False)

    def get_submodels(self) -> list[LanguageModel]:
        return cast(list[LanguageModel], list(self.members))

    def replace_submodels(self, submodels: Sequence[LanguageModel]) -> "Mixture":
        return Mixture(submodels, self.weights)

    def fit_weights(self, score_submodel: Callable[[LanguageModel], Tensor]) -> "Mixture":
        members = self.get_submodels()
        return Mixture(members, fit_weights(torch.stack(list(map(score_submodel, members)))))

    def get_tuned_settings(self) -> dict[str, Any]:
        members = [member.get_tuned_settings() for member in self.get_submodels()]
        return {"weights": self.weights, "members": members}

    def initial_state(self, batch_size: int, source: Any = None) -> State:
        return tuple(member.initial_state(batch_size, source) for member in self.get_submodels())

    def forward(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        pairs = zip(self.get_submodels(), state, strict=True)
        return self._mix_outputs([member(tokens, member_state) for member, member_state in pairs])

    def score(self, tokens: Tensor, targets: Tensor, state: State) -> tuple[Tensor, State]:
        pairs = zip(self.get_submodels(), state, strict=True)
        outputs = [member.score(tokens, targets, member_state) for member, member_state in pairs]
        return self._mix_outputs(outputs)

    def freeze(self, state: State) -> tuple[LanguageModel, State]:
        pairs = zip(self.get_submodels(), state, strict=True)
        frozen = [member.freeze(member_state) for member, member_state in pairs]
        members, states = zip(*frozen, strict=True)
        return self.replace_submodels(members), states

    def _mix_outputs(self, outputs: list[tuple[Tensor, State]]) -> tuple[Tensor, State]:
        log_probs, states = zip(*outputs, strict=True)
        weighted = (part + weight for part, weight in zip(log_probs, self.log_weights, strict=True))
        return reduce(torch.logaddexp, weighted), states


class Reindexed(LanguageModel, name="reindexed"):
    """A model whose vocabulary has the same words under other ids."""

    inner_ids: Tensor

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model.vocab_size, model.context)
        self.model = model
        self.register_buffer("inner_ids", torch.arange(model.vocab_size, device=model.device))

    def replace_submodels(self, submodels: Sequence[LanguageModel]) -> "Reindexed":
        wrapper = Reindexed(*submodels)
        wrapper.inner_ids.copy_(self.inner_ids)
        return wrapper

    def get_submodels(self) -> list[LanguageModel]:
        return [self.model]

    def map_ids_to_submodels(self, ids: Tensor) -> Tensor:
        return self.inner_ids.to(ids)[ids]

    def initial_state(self, batch_size: int, source: Any = None) -> State:
        if source is not None and self.source_kind == "text":
            source = torch.where(source == PADDING, PADDING, self.inner_ids[source])
        return self.model.initial_state(batch_size, source)

    def forward(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        log_probs, state = self.model(self.inner_ids[tokens], state)
        return log_probs.index_select(-1, self.inner_ids), state

    def score(self, tokens: Tensor, targets: Tensor, state: State) -> tuple[Tensor, State]:
        return self.model.score(self.inner_ids[tokens], self.inner_ids[targets], state)

    def freeze(self, state: State) -> tuple[LanguageModel, State]:
        model, state = self.model.freeze(state)
        return self.replace_submodels([model]), state


def build_reindexed_model(
    model: LanguageModel, codec: Codec, target_codec: Codec, name: str
) -> Reindexed | None:
    """Wrap `model` to use the ids of `target_codec`, unless `codec` has the same ones."""
    if codec.vocabulary.words == target_codec.vocabulary.words:
        return None
    if differing := codec.vocabulary.ids.keys() ^ target_codec.vocabulary.ids.keys():
        raise UserError(
            f"{name} has another vocabulary ({len(codec.vocabulary):,} words against "
            f"{len(target_codec.vocabulary):,}; only one has {min(differing)!r}), "
            "so it cannot be mixed; train it with data.vocabulary=RUN, "
            "or combine n-grams with `rnnlab merge`"
        )
    wrapper = Reindexed(model)
    inner_ids = list(codec.vocabulary.encode(target_codec.vocabulary.words))
    wrapper.inner_ids.copy_(torch.tensor(inner_ids))
    return wrapper


def fit_weights(log_probs: Tensor) -> list[float]:
    """Return weights fitted by EM to the members' `log_probs` [members, tokens]."""
    likelihoods = log_probs.double().softmax(0)  # scaling a token's column changes nothing
    weights = likelihoods.new_full((len(likelihoods),), 1 / len(likelihoods))
    for _ in range(_EM_STEPS):
        previous, weights = weights, weights * (likelihoods / (weights @ likelihoods)).mean(1)
        if (weights - previous).abs().max() < _EM_TOLERANCE:
            break
    return weights.tolist()
