"""A custom recurrent cell: the minimal gated unit of Zhou et al. 2016.

rnnlab train 'imports=[examples/own_cell.py]' model=mgu model.cell_settings.gate_bias=-1
"""

import torch
from torch import Tensor, nn

import rnnlab


class MinimalGated(rnnlab.Cell, name="mgu"):
    def __init__(self, input_size: int, size: int, gate_bias: float = 0.0) -> None:
        super().__init__(input_size, size)
        self.gate = nn.Linear(input_size + size, size)
        self.candidate = nn.Linear(input_size + size, size)
        nn.init.constant_(self.gate.bias, gate_bias)  # negative values favor the previous state

    def initial_state(self, batch_size: int) -> Tensor:
        return self.gate.weight.new_zeros(batch_size, self.size)

    def step(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        f = self.gate(torch.cat([x, h], 1)).sigmoid()  # [B, size]
        h = h.lerp(self.candidate(torch.cat([x, f * h], 1)).tanh(), f)
        return h, h
