"""The pointer head, the gated block and the Mogrifier, against their equations."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

import rnnlab
from rnnlab.models.cells import LSTM, Mogrifier
from rnnlab.models.heads import PointerHead
from rnnlab.models.interface import gather_log_probs
from tests.support import VOCAB_SIZE, build_recurrent_model, make_random_ids, read_results


def compute_reference_probs(head, features, tokens):
    """Compute the probabilities [T, V] of one sequence, position by position."""
    queries, keys, next_keys, sentinels = head.query_key_sentinel(features).split(3, 1)
    distributions = []
    for t, token in enumerate(tokens):
        positions, scores = range(max(0, t - head.window), t), []
        for i in positions:
            word, bucket = tokens[i + 1], int(2 * math.log2(t - i))
            score = queries[t] @ (keys[i] + next_keys[i + 1]) / math.sqrt(3)
            score = score + head.distance_bias[bucket] + head.word_bias[word]
            score = score + head.similarity_scale * features[t] @ head.weight[word].detach()
            if tokens[i] == token:
                is_pair = i > 0 and tokens[i - 1] == tokens[t - 1]
                score = score + head.match_bonuses[: 2 if is_pair else 1].sum()
            scores.append(score)
        gate, *copy_probs = torch.stack([sentinels[t, 0], *scores]).softmax(0)
        probs = gate * (head.weight @ features[t] + head.bias).softmax(0)
        for i, copy_prob in zip(positions, copy_probs, strict=True):
            probs = probs + copy_prob * (torch.arange(VOCAB_SIZE) == tokens[i + 1])
        distributions.append(probs)
    return torch.stack(distributions)


def test_pointer_matches_reference_values_and_gradients():
    head = PointerHead(5, VOCAB_SIZE, window=9, key_size=3, softmax_share=0.25)
    for weight in head.parameters():
        weight.data.normal_()
    features, token_ids = (
        torch.randn(1, 140, 5),
        make_random_ids(1, 141, vocab=4),
    )  # more than one span
    tokens, targets, initial_state = token_ids[:, :-1], token_ids[:, 1:], head.initial_state(1)
    expected = compute_reference_probs(head, features[0], tokens[0]).log()[None]
    assert_close(head(features, tokens, initial_state)[0], expected)
    assert_close(
        head.score(features, tokens, targets, initial_state)[0], gather_log_probs(expected, targets)
    )

    with torch.no_grad():  # the PyTorch path, which a GPU also trains with
        log_probs, _ = head.score(features, tokens, targets, initial_state)
    assert_close(log_probs, gather_log_probs(expected, targets))

    softmax_log_probs = gather_log_probs(
        (features @ head.weight.T + head.bias).log_softmax(2), targets
    )
    reference_loss = -(0.75 * gather_log_probs(expected, targets) + 0.25 * softmax_log_probs).sum()
    (losses, _), _ = head.loss(features, tokens, targets, initial_state, None)
    weights = list(head.parameters())
    gradients, expected_gradients = (
        torch.autograd.grad(loss, weights) for loss in (losses.sum(), reference_loss)
    )
    assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("samples", [None, 5])
def test_pointer_does_not_leak_target_in_training(samples):
    """On random tokens, a loss below that of the uniform distribution implies a target leak."""
    model = build_recurrent_model(head="pointer", mlp_size=4).train()
    model.head.prepare(torch.ones(VOCAB_SIZE), samples)
    optimizer, state, losses = torch.optim.Adam(model.parameters(), 0.1), model.initial_state(8), []
    token_ids = make_random_ids(8, 1601)
    for step, start in enumerate(range(0, 1600, 16)):
        window = token_ids[:, start : start + 17]
        loss = model.loss(window[:, :-1], window[:, 1:], state, step)
        optimizer.zero_grad()
        loss.objective.backward()
        optimizer.step()
        state = rnnlab.models.detach(loss.state)
        losses.append(loss.cross_entropy.mean())
    assert torch.stack(losses[-30:]).mean() > 0.95 * math.log(VOCAB_SIZE)


@pytest.mark.slow
def test_pointer_model_learns_to_copy_generates_and_mixes(workspace):
    rng = random.Random(0)
    phrases = (" ".join(f"w{rng.randrange(200)}" for _ in range(5)) for _ in range(700))
    corpus_path = workspace.write("a.txt", "".join(f"{phrase}\n" * 3 for phrase in phrases))
    common = [f"data.path={corpus_path}", "data.batch_size=4", "optimizer.adamw_lr=0.03"]
    baseline = workspace.train("baseline", *common)
    run = workspace.train("run", *common, "model.head=pointer", "model.mlp_size=8", "adapt=dynamic")
    metrics = read_results(run)["test"]
    assert metrics["dynamic_perplexity"] < 1.02 * metrics["perplexity"]
    assert metrics["perplexity"] < 0.3 * read_results(baseline)["test"]["perplexity"]
    prompt = "w1 w7 w9 w4 w5\nw1 w7 w9 w4 w5\nw1 w7"
    assert rnnlab.load(run).generate(prompt, beam=3)[0].text == "w9 w4 w5"
    assert workspace.evaluate(run, f"mix=[{baseline}]", "adapt=none")["mixture_weights"][0] > 0.8


def test_block_is_initially_identity_and_depends_on_input_token():
    baseline = build_recurrent_model()
    model = build_recurrent_model(mlp_size=4)
    tokens = make_random_ids(2, 9)
    model.load_state_dict(baseline.state_dict(), strict=False)

    def compute_features(network):
        return network.compute_features(tokens, network.initial_body_state(2))[0]

    assert_close(compute_features(model), compute_features(baseline))
    model.gated_mlp.contract.weight.data.normal_()
    model.projection.weight.data.zero_()
    assert_close(compute_features(model)[tokens == tokens[0, 0]].std(0), torch.zeros(6))
    assert compute_features(model).flatten(0, 1).std(0).min() > 0.01


def test_mogrifier_alternates_gates_before_lstm_step():
    cell, lstm = Mogrifier(4, 6, rounds=3, rank=2), LSTM(4, 6)
    lstm.load_state_dict(cell.state_dict(), strict=False)
    (x, h, c), (q1, r2, q3) = (torch.randn(2, size) for size in (4, 6, 6)), cell.rounds
    x1 = 2 * q1(h).sigmoid() * x
    h2 = 2 * r2(x1).sigmoid() * h
    x3 = 2 * q3(h2).sigmoid() * x1
    assert_close(cell(x[None], (h, c)), lstm(x3[None], (h2, c)))


@pytest.mark.slow
def test_cache_and_dynamic_evaluation_are_saved_together(workspace):
    run = workspace.train("run", "adapt=cache_dynamic", "adapt.size=50")
    results = read_results(run)
    assert (results["adaptation"]["name"], results["adaptation"]["size"]) == ("cache_dynamic", 50)
    test_path = workspace.write("a.txt", "old river old house\n" * 40)
    combined, dynamic_only = (
        workspace.evaluate(run, f"data.test={test_path}", *overrides)
        for overrides in ([], ["adapt=dynamic"])
    )
    assert "sharpness" not in dynamic_only["adaptation"]
    assert rnnlab.load(run, dynamic=True).perplexity(test_path) == pytest.approx(
        combined["test"]["dynamic_perplexity"], rel=1e-5
    )
    assert combined["test"]["dynamic_perplexity"] != dynamic_only["test"]["dynamic_perplexity"]
    assert rnnlab.load(run, dynamic=True).generate("old river " * 30, beam=2)
