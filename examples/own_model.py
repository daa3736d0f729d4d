"""A custom model: one gated convolution, after Dauphin et al. 2017.

rnnlab train 'imports=[examples/own_model.py]' model=gated_conv model.kernel_size=5
"""

import torch
from torch import Tensor, nn

import rnnlab


class GatedConvolution(rnnlab.NeuralLM, name="gated_conv"):
    """The state is the embeddings [B, kernel_size - 1, width] of the most recent tokens."""

    def __init__(self, vocab_size: int, width: int = 256, kernel_size: int = 4) -> None:
        super().__init__(vocab_size)
        self.width, self.kernel_size = width, kernel_size
        self.convolution = nn.Conv1d(width, 2 * width, kernel_size)
        self.norm = nn.LayerNorm(width)
        self.add_word_layers(embedding_size=width, feature_size=width, tied=True)

    def initial_body_state(self, batch_size: int) -> Tensor:
        return torch.zeros(batch_size, self.kernel_size - 1, self.width, device=self.device)

    def encode(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = torch.cat([state, self.embed(tokens)], 1)  # [B, kernel_size - 1 + T, width]
        gated = nn.functional.glu(self.convolution(embeddings.mT), 1).mT  # [B, T, width]
        return self.norm(gated), embeddings[:, tokens.shape[1] :]
