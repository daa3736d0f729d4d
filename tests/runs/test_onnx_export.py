"""onnxruntime reproduces the model's log-probabilities, at each step and any batch size."""

import json

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch

import rnnlab
from rnnlab.data.codec import Codec
from rnnlab.data.tokenizers import HuggingFaceTokenizer, WhitespaceTokenizer
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.errors import UserError
from rnnlab.models import FeedForwardLM, LanguageModel
from rnnlab.runs import onnx_export
from rnnlab.runs.onnx_export import write_onnx
from rnnlab.system.user_imports import import_user_code
from tests.models.test_contract import POINTER, build_prefix_model, build_transformer
from tests.support import ROOT, VOCAB_SIZE, build_recurrent_model, make_random_ids, run_cli

CODEC = Codec(WhitespaceTokenizer(), Vocabulary(["</s>", "<unk>", *"abcdefghij"]))
MODELS = {
    "gru by sentence": lambda: build_recurrent_model(
        cell="gru", layers=2, skip_connections=True, context="sentence"
    ),
    "sigmoid": lambda: build_recurrent_model(
        cell="sigmoid", embedding_size=None, tied=False, projection=False
    ),
    "mogrifier pointer": lambda: build_recurrent_model(
        cell="mogrifier", mlp_size=4, context="sentence", **POINTER
    ),
    "word prefixes": build_prefix_model,
    "feedforward adaptive": lambda: FeedForwardLM(VOCAB_SIZE, head="adaptive"),
    "transformer": lambda: build_transformer(context="sentence"),
    "custom cell and head": lambda: build_recurrent_model(cell="mgu", head="mos"),
}


def assert_onnx_matches_model(model: LanguageModel, path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    state_specs = json.loads(path.with_name(f"{path.name}.json").read_text())["initial_state"]
    for batch_size in (1, 2, 7):
        tokens = make_random_ids(batch_size, 15, seed=batch_size, vocab=model.vocab_size)
        tokens[0, 4] = 0
        with torch.no_grad():
            expected = model(tokens, model.initial_state(batch_size))[0].numpy()
        state = [
            np.array(spec["values"], spec["dtype"]).reshape(spec["shape"]).repeat(batch_size, 0)
            for spec in state_specs.values()
        ]
        for step in range(tokens.shape[1]):
            inputs = {
                "tokens": tokens[:, step].numpy(),
                **dict(zip(state_specs, state, strict=True)),
            }
            log_probs, *state = session.run(None, inputs)
            np.testing.assert_allclose(log_probs, expected[:, step], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_exported_model_matches_pytorch(name, tmp_path):
    import_user_code([str(ROOT / "examples" / file) for file in ("own_cell.py", "own_head.py")])
    model = MODELS[name]().eval()
    model.temperature.fill_(1.1)
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    write_onnx(model, CODEC, tmp_path / "a.onnx")
    assert_onnx_matches_model(model, tmp_path / "a.onnx")


@pytest.mark.slow
def test_export_command_writes_onnx_and_rejects_invalid_inputs(trained_runs, workspace):
    for _ in range(2):  # the second export overwrites the first
        result = run_cli("export", trained_runs["lstm"], "--onnx", "lm.onnx")
        assert (result.code, result.err.count("\n")) == (0, 1), result.err
    predictor = rnnlab.load(trained_runs["lstm"], device="cpu")
    assert_onnx_matches_model(predictor.model, workspace.directory / "lm.onnx")
    metadata = json.loads((workspace.directory / "lm.onnx.json").read_text())
    assert metadata["words"] == predictor.codec.vocabulary.words
    run_cli("export", trained_runs["ngram"], "--onnx", "a.onnx").assert_error("neural")
    existing_file = workspace.write("notes.txt", "user data")
    run_cli("export", trained_runs["lstm"], "--onnx", existing_file).assert_error("exists")


def build_small_model(vocab_size=VOCAB_SIZE, **settings):
    model = build_recurrent_model(vocab_size, cell="sigmoid", **settings)
    for weight in model.parameters():
        weight.data.normal_()
    return model


@pytest.mark.slow
def test_export_keeps_temperature_and_names_large_weights_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "_MAX_INLINE_BYTES", 0)
    model = build_small_model(embedding_size=32)
    model.temperature.fill_(2)
    write_onnx(model, CODEC, tmp_path / "first/lm.onnx")
    directory = (tmp_path / "first").rename(tmp_path / "moved")
    assert {file.name for file in directory.iterdir()} == {
        "lm.onnx",
        "lm.onnx.json",
        "lm.onnx.data",
    }
    assert (directory / "lm.onnx.data").stat().st_size >= model.embedding.nbytes
    assert_onnx_matches_model(model, directory / "lm.onnx")
    (tmp_path / "other.onnx.data").write_text("user data")
    with pytest.raises(UserError, match=r"other\.onnx\.data exists"):
        write_onnx(model, CODEC, tmp_path / "other.onnx")


@pytest.mark.slow
def test_graph_uses_ids_of_given_tokenizer(tmp_path):
    ids = {"c": 0, "b": 1, "removed": 2, "[UNK]": 3, "a": 4}
    given = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "[UNK]"))
    given.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = HuggingFaceTokenizer()
    tokenizer.restore(given.to_str())
    codec = Codec(tokenizer, Vocabulary(["</s>", "<unk>", "a", "b", "c"]))
    model, text = build_small_model(5, context="sentence"), "c a removed b z"
    write_onnx(model, codec, tmp_path / "lm.onnx")

    metadata = json.loads((tmp_path / "lm.onnx.json").read_text())
    assert metadata["words"] == ["c", "b", "removed", "<unk>", "a", "</s>"]
    with torch.no_grad():
        expected = model(torch.tensor([[0, *codec.encode(text), 0]]), model.initial_state(1))[0][0]
    session = onnxruntime.InferenceSession(tmp_path / "lm.onnx")
    state = {
        name: np.array(spec["values"], spec["dtype"]).reshape(spec["shape"])
        for name, spec in metadata["initial_state"].items()
    }
    for step, token in enumerate([metadata["end_id"], *given.encode(text).ids, metadata["end_id"]]):
        log_probs, *next_state = session.run(None, {"tokens": np.array([token]), **state})
        state = dict(zip(state, next_state, strict=True))
        np.testing.assert_allclose(log_probs[0, [5, 3, 4, 1, 0]], expected[step], atol=1e-4)
        assert log_probs[0, 2] == -np.inf
