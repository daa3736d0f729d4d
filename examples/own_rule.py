"""A custom update rule for dynamic evaluation: the sign of a running mean of the gradient.

rnnlab train 'imports=[examples/own_rule.py]' adapt.update=sign adapt.update_settings.beta=0.3
"""

from torch import Tensor

import rnnlab


class SignRule(rnnlab.UpdateRule, name="sign"):
    default_lr = 1e-4  # tuning starts here
    state_count = 1  # the running mean

    def __init__(self, beta: float = 0.5) -> None:
        super().__init__()
        self.beta = beta

    def compute_direction(self, gradient: Tensor, rms: Tensor, state: Tensor) -> Tensor:
        return state[0].lerp_(gradient, 1 - self.beta).sign()
