"""Export one step of a network to ONNX, with its vocabulary and initial state in a JSON file."""

import copy
import logging
import math
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from rnnlab.data.codec import Codec
from rnnlab.data.tokenizers import HuggingFaceTokenizer, SentencePieceTokenizer
from rnnlab.data.vocabulary import END, END_ID, START, UNKNOWN
from rnnlab.errors import UserError, format_error, require
from rnnlab.models import LanguageModel, NeuralLM
from rnnlab.models.cells import Cell
from rnnlab.models.neural import NeuralState
from rnnlab.models.state import detach, flatten_state, reset_state, unflatten_state
from rnnlab.runs import sherpa_layouts
from rnnlab.system.files import check_output_path, is_stream, write_atomically, write_json

_PRODUCER = "rnnlab"  # marks the files that a later export may overwrite
_EXAMPLE_BATCH_SIZE = 3  # torch.export specializes sizes 0 and 1 as constants
_MAX_INLINE_BYTES = 1536 << 20  # protobuf limits a file to 2 GiB


class _Step(nn.Module):
    """Tokens [B] and the state's tensors, to log-probabilities [B, V] and the new state's."""

    def __init__(self, network: NeuralLM, codec: Codec, words: list[str | None]) -> None:
        """`words` has the token for each id of the graph."""
        super().__init__()
        self.maps_ids = words != codec.vocabulary.words
        inputs = (END if word == START else word or UNKNOWN for word in words)
        model_ids = list(codec.vocabulary.encode(inputs))
        self.model_ids = nn.Buffer(torch.tensor(model_ids))  # [V]
        # `data.max_vocab` may have removed a token, which is then read as <unk> and not predicted.
        predicted = codec.vocabulary.ids.keys() - {START}
        offsets = [0.0 if word in predicted else -math.inf for word in words]
        self.offsets = nn.Buffer(torch.tensor(offsets))  # [V]
        self.network = network = copy.deepcopy(network).cpu().eval()
        for cell in network.modules():
            if isinstance(cell, Cell):  # trace the reference equation instead of a kernel
                cell.forward = MethodType(Cell.forward, cell)  # type: ignore[method-assign]
        self.initial = detach(network.initial_state(1))

    def forward(self, tokens: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        network, state = self.network, unflatten_state(self.initial, tensors)
        if self.maps_ids:
            tokens = self.model_ids[tokens]
        if network.context == "sentence":  # masked, since a graph cannot branch on its data
            state = reset_state(state, self.initial, tokens == END_ID)
        inputs = tokens[:, None]
        encoding = network.run_body(inputs, state.body, None)
        log_probs, head = network.head(encoding.features / network.temperature, inputs, state.head)
        if self.maps_ids:
            log_probs = log_probs.index_select(2, self.model_ids) + self.offsets
        return log_probs[:, 0], *flatten_state(NeuralState(encoding.state, head))


def _get_graph_words(codec: Codec) -> list[str | None]:
    """Return the token for each graph id: a given tokenizer's or word list's, or the model's."""
    if codec.word_list:
        tokens = {index: word for word, index in codec.word_list.items()}
    elif type(codec.tokenizer) in (HuggingFaceTokenizer, SentencePieceTokenizer):
        tokens = cast(HuggingFaceTokenizer, codec.tokenizer).tokens_by_id
    else:
        return list(codec.vocabulary.words)
    words = list(map(tokens.get, range(max(tokens) + 1)))  # None for an unused id
    return words + [word for word in (END, UNKNOWN) if word not in words]


def write_onnx(
    model: LanguageModel, codec: Codec, path: Path, layout: str | None = None
) -> list[Path]:
    """Write `model` to `path`. Return the files beside it: its JSON description and any weights."""
    if not isinstance(model, NeuralLM) or model.source_kind:
        raise UserError(f"ONNX export takes one neural language model, and this is {model.family}")
    if not find_spec("onnxscript"):
        raise UserError("--onnx needs the extra `onnx`: pip install 'rnnlab[onnx]'")
    json_path = path.with_name(f"{path.name}.json")
    check_output_path(path, _PRODUCER.encode(), b"log_probs")
    check_output_path(json_path, b'"initial_state": ')

    words = _get_graph_words(codec)
    step = _Step(model, codec, words)
    initial = {f"state_{index}": tensor for index, tensor in enumerate(flatten_state(step.initial))}
    start_id, end_id = words.index(START if START in words else END), words.index(END)
    properties = {"vocab_size": len(words), "sos_id": start_id, "eos_id": end_id}
    properties["unk_id"] = words.index(UNKNOWN)
    if layout:
        sizes = sherpa_layouts.get_layer_sizes(model)
        properties |= {"num_layers": len(sizes), "hidden_size": max(sizes)}
        program = _trace_sherpa_layout(sherpa_layouts.OnlineStep(step, sizes), layout, properties)
        initial = {}  # the recognizer or the graph starts from zeros
    else:
        program = _trace_step(step, list(initial))
    program.model.producer_name = _PRODUCER
    program.model.doc_string = f"a language model's log_probs; see {json_path.name}"
    program.model.metadata_props.update({key: str(value) for key, value in properties.items()})
    data_paths = _save_program(program, path)
    states = {
        name: {
            "dtype": str(tensor.numpy().dtype),
            "shape": list(tensor.shape),
            "values": tensor.flatten().tolist(),
        }
        for name, tensor in initial.items()
    }
    metadata = {"initial_state": states, "start_id": start_id, "end_id": end_id}
    metadata |= codec.to_json() | {"words": words}
    metadata.pop("word_list", None)  # `words` has its ids
    del metadata["counts"]  # in the order of the model's ids, and not needed by the graph
    write_json(json_path, metadata)
    return [json_path, *data_paths]


def _save_program(program: "torch.onnx.ONNXProgram", path: Path) -> list[Path]:
    """Write `program` to `path`, and return the file of its weights if they are too large."""
    weights = (value.const_value for value in program.model.graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight is not None) <= _MAX_INLINE_BYTES:
        with write_atomically(path) as temporary_path:
            program.save(temporary_path, external_data=False)
        return []
    require(not is_stream(path), f"a model over 1.5 GiB needs two files, and {path} is a stream")
    data_path = path.with_name(f"{path.name}.data")
    if not path.exists():  # else `path` is a previous export, to which `data_path` belongs
        require(not data_path.exists(), f"{data_path} exists; choose another file")
    # The graph stores the name of its data file, so both are saved under their final names.
    with (
        write_atomically(path) as temporary_path,
        write_atomically(data_path) as temporary_data_path,
        TemporaryDirectory(dir=temporary_data_path.parent) as directory,
    ):
        program.save(Path(directory, path.name), external_data=True)
        shutil.move(Path(directory, path.name), temporary_path)
        shutil.move(Path(directory, data_path.name), temporary_data_path)
    return [data_path]


def _trace_step(step: _Step, names: list[str]) -> "torch.onnx.ONNXProgram":
    tokens = torch.zeros(_EXAMPLE_BATCH_SIZE, dtype=torch.long)
    state = detach(step.network.initial_state(_EXAMPLE_BATCH_SIZE))
    inputs = {"tokens": tokens} | dict(zip(names, flatten_state(state), strict=True))
    batch = {0: torch.export.Dim("batch")}
    dynamic_shapes = (batch, (batch,) * len(names)) if names else (batch,)
    return _trace_module(
        step, inputs, dynamic_shapes, ["log_probs", *(f"next_{name}" for name in names)]
    )


def _trace_sherpa_layout(
    step: sherpa_layouts.OnlineStep, layout: str, properties: dict[str, int]
) -> "torch.onnx.ONNXProgram":
    from onnxscript import ir

    tokens = torch.zeros(_EXAMPLE_BATCH_SIZE, dtype=torch.long)
    state = torch.zeros(properties["num_layers"], _EXAMPLE_BATCH_SIZE, properties["hidden_size"])
    batch = torch.export.Dim("batch")
    token_axes, state_axes = {0: batch}, {1: batch}
    if layout == "sherpa-online":
        inputs = {"x": tokens[:, None], "h0": state, "c0": state}
        axes = token_axes, state_axes, state_axes
        return _trace_module(step, inputs, axes, ["log_probs", "next_h0", "next_c0"])
    inputs = {"h": state, "c": state, "tokens": tokens, "targets": tokens}
    body, outputs = sherpa_layouts.OfflineStep(step), ["next_h", "next_c", "losses"]
    program = _trace_module(body, inputs, (state_axes, state_axes, token_axes, token_axes), outputs)
    program.model = ir.from_proto(
        sherpa_layouts.build_offline_model(program.model_proto, properties)
    )
    return program


def _trace_module(
    module: nn.Module, inputs: dict[str, Tensor], dynamic_shapes: Any, output_names: list[str]
) -> "torch.onnx.ONNXProgram":
    arguments = tuple(tensor.clone() for tensor in inputs.values())  # or equal inputs become one
    logging.disable(logging.ERROR)  # the exporter lists every optional package that it lacks
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module(*arguments)  # fill the model's caches with real tensors before tracing
            exported = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes)
            program = torch.onnx.export(
                exported, input_names=list(inputs), output_names=output_names, verbose=False
            )
    except Exception as error:  # user code and torch's tracer raise many exception types
        raise UserError(
            "this model cannot be exported; a step may neither branch on a tensor's values nor "
            f"take its batch size with len(), in place of .shape[0]: {format_error(error)[:200]}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    return program
