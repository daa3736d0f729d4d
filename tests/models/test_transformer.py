import pytest
import torch
from torch.testing import assert_close

import rnnlab
from rnnlab.models import NeuralLM, TransformerLM
from tests.support import VOCAB_SIZE, make_random_ids, read_results


def build_random_transformer(**settings):
    model = TransformerLM(
        VOCAB_SIZE, embedding_size=8, feedforward_size=6, attention_heads=2, **settings
    )
    for weight in model.parameters():
        weight.data.normal_(std=0.5)
    return model.eval()


def compute_log_probs(model, tokens):
    return model(tokens, model.initial_state(len(tokens)))[0]


def test_output_depends_only_on_receptive_field_and_relative_positions():
    model, tokens = (
        build_random_transformer(layers=2, window=5),
        make_random_ids(1, 300),
    )  # several spans
    expected, receptive_field = compute_log_probs(model, tokens)[0], 2 * 4 + 1
    for end in (20, 130, 300):
        assert_close(
            compute_log_probs(model, tokens[:, end - receptive_field : end])[0, -1],
            expected[end - 1],
        )
        shorter = compute_log_probs(model, tokens[:, end - receptive_field + 1 : end])[0, -1]
        assert not torch.allclose(shorter, expected[end - 1], atol=1e-5)


def test_masked_resets_match_base_implementation():
    model, tokens = build_random_transformer(window=7), make_random_ids(3, 40)
    reset_mask, state = torch.rand(3, 40) < 0.1, model.initial_body_state(3)
    state = model.encode(tokens, state).state
    actual = model.encode_with_restarts(tokens, state, reset_mask)
    expected = NeuralLM.encode_with_restarts(model, tokens, state, reset_mask)
    assert_close(actual.features, expected.features, atol=1e-4, rtol=1e-4)
    assert_close(actual.state.is_visible, expected.state.is_visible)


@pytest.mark.slow
def test_transformer_learns_agreement_and_supports_inference(workspace, trained_runs):
    run = workspace.train("run", "model=transformer", "trainer.max_epochs=4", "adapt=dynamic")
    metrics = read_results(run)["test"]
    assert metrics["perplexity"] < 1.1 * read_results(trained_runs["ngram"])["test"]["perplexity"]
    assert metrics["dynamic_perplexity"] < 1.01 * metrics["perplexity"]
    predictor = rnnlab.load(run)
    assert predictor.generate("a cat", beam=3)[0].text.split()[0] in ("sees", "chases", "likes")
    assert [layer.shape for layer in predictor.hidden_states("a cat")] == [(2, 16)] * 3
