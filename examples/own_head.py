"""A custom output layer: the mixture of softmaxes of Yang et al. 2018.

rnnlab train 'imports=[examples/own_head.py]' model.head=mos model.head_settings.components=2
"""

import torch
from torch import Tensor, nn

import rnnlab


class MixtureOfSoftmaxes(rnnlab.Head, name="mos"):
    """p(w) = sum over k of prior_k(f) * softmax(W tanh(A_k f) + b)[w]"""

    def __init__(self, feature_size: int, vocab_size: int, components: int = 3) -> None:
        super().__init__(feature_size, vocab_size)
        self.prior = nn.Linear(feature_size, components)
        self.contexts = nn.Linear(feature_size, components * feature_size)
        # A parameter named `weight` is also the input embedding if `model.tied` is true.
        self.weight = nn.Parameter(torch.empty(vocab_size, feature_size).uniform_(-0.1, 0.1))
        self.bias = nn.Parameter(torch.zeros(vocab_size))

    def forward(
        self, features: Tensor, tokens: Tensor, state: tuple[()]
    ) -> tuple[Tensor, tuple[()]]:
        log_prior = self.prior(features).log_softmax(2)  # [B, T, K]
        contexts = self.contexts(features).tanh().unflatten(2, (-1, self.feature_size))
        log_probs = nn.functional.linear(contexts, self.weight, self.bias).log_softmax(3)
        return (log_prior[..., None] + log_probs).logsumexp(2), state  # [B, T, V]
