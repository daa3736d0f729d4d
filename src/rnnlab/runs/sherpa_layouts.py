"""The inputs and outputs that sherpa-onnx expects of an RNN language model."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rnnlab.errors import require
from rnnlab.models import NeuralLM, RecurrentLM
from rnnlab.models.state import flatten_state

if TYPE_CHECKING:
    import onnx

# Sentences without markers, padded to L, to the negative log-likelihood of each with its end.
_OFFLINE_GRAPH = """
sentence_nll (int64[N, L] x, int64[N] x_lens) => (float[N] nll)
<int64 sos = {{{sos_id}}}, int64 eos = {{{eos_id}}}, int64 zero = {{0}}, int64 one = {{1}},
 int64[1] axis = {{1}}, int64[4] pad_left = {{0, 1, 0, 0}}, int64[4] pad_right = {{0, 0, 0, 1}},
 int64[1] layers = {{{num_layers}}}, int64[1] width = {{{hidden_size}}}, float no_loss = {{0}}>
{{
    inputs = Pad(x, pad_left, sos)
    shape = Shape(inputs)
    step_count = Gather(shape, one)
    positions = Range(zero, step_count, one)
    lengths = Unsqueeze(x_lens, axis)
    is_token = Less(positions, lengths)
    padded = Pad(x, pad_right)
    targets = Where(is_token, padded, eos)
    batch_size = Shape(x_lens)
    state_shape = Concat<axis = 0>(layers, batch_size, width)
    state = ConstantOfShape(state_shape)
    h, c, losses = Scan<num_scan_inputs = 2, scan_input_axes = [1, 1], scan_output_axes = [1]>(
        state, state, inputs, targets
    )
    is_scored = LessOrEqual(positions, lengths)
    masked = Where(is_scored, losses, no_loss)
    nll = ReduceSum<keepdims = 0>(masked, axis)
}}
"""


def get_layer_sizes(network: NeuralLM) -> list[int]:
    """Return the size of each layer of `network`, whose state must be an LSTM's and no more."""
    cells = list(network.cells) if isinstance(network, RecurrentLM) else []
    state = flatten_state(network.initial_state(1))
    shapes = [(1, cell.size) for cell in cells for _ in "hc"]
    require(
        bool(cells) and [t.shape for t in state] == shapes and not any(t.any() for t in state),
        "sherpa-onnx passes only an LSTM's h and c, from zero, and this model has another state",
    )
    return [cell.size for cell in cells]


class OnlineStep(nn.Module):
    """x [N, 1], h and c [layers, N, H], to log-probabilities [N, V] and the next h and c."""

    def __init__(self, step: nn.Module, sizes: list[int]) -> None:
        super().__init__()
        self.step, self.sizes = step, sizes

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state = [part[layer, :, :size] for layer, size in enumerate(self.sizes) for part in (h, c)]
        log_probs, *state = self.step(x[:, 0], *state)
        state = [nn.functional.pad(part, (0, h.shape[2] - part.shape[1])) for part in state]
        return log_probs, torch.stack(state[0::2]), torch.stack(state[1::2])


class OfflineStep(nn.Module):
    """The body of ONNX's Scan: h, c, tokens [N] and targets [N], to h, c and losses [N]."""

    def __init__(self, step: OnlineStep) -> None:
        super().__init__()
        self.step = step

    def forward(self, h: Tensor, c: Tensor, tokens: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        log_probs, h, c = self.step(tokens[:, None], h, c)
        return h, c, -log_probs.gather(1, targets[:, None])[:, 0]


def build_offline_model(step: "onnx.ModelProto", metadata: dict[str, int]) -> "onnx.ModelProto":
    """Return a model that runs `step`, an exported `OfflineStep`, along whole sentences."""
    import onnx

    graph = onnx.parser.parse_graph(_OFFLINE_GRAPH.format(**metadata))
    body = onnx.compose.add_prefix_graph(step.graph, "step_")
    graph.initializer.extend(body.initializer)
    del body.initializer[:]
    scan = next(node for node in graph.node if node.op_type == "Scan")
    scan.attribute.append(onnx.helper.make_attribute("body", body))
    return onnx.helper.make_model(
        graph, opset_imports=step.opset_import, ir_version=step.ir_version
    )
