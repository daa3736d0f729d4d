"""Dynamic evaluation of the output layer alone, against autograd."""

import math

import pytest
import torch
from torch.testing import assert_close

from rnnlab.dynamic import output_layer
from rnnlab.dynamic.output_layer import BIAS_DECAY, BIAS_LR, OutputDynamic, OutputRule
from rnnlab.inference.split_scoring import score_split
from rnnlab.models import CachedLM
from rnnlab.models.heads import SoftmaxHead
from rnnlab.models.interface import gather_log_probs
from tests.dynamic.test_all_layers import SPLIT, make_split
from tests.support import (
    VOCAB_SIZE,
    assert_identical,
    build_recurrent_model,
    make_random_ids,
    run_cli,
)

POINTER = {"head": "pointer", "head_settings": {"window": 6, "key_size": 3}}


def build_adapted_model(model, **rule):
    if hasattr(model.head, "query_key_sentinel"):
        model.head.query_key_sentinel.bias.data[-1] = 1.0  # so that it copies often
    adapted = OutputDynamic(model, OutputRule(**rule))
    adapted.compute_statistics(make_split(make_random_ids(500, seed=3) // 2), batch_count=4)
    return adapted


def compute_reference_scores(adapted, split):
    """Score with the correction added to the head's logits, and trained by SGD with autograd."""
    model, rule, ids = adapted.network, adapted.rule, torch.tensor(split.ids).long()[None]
    features = model.compute_features(ids[:, :-1], model.initial_body_state(1))[0].detach()
    keys = (features[0] - adapted.mean) @ adapted.whitening
    weight = torch.zeros(VOCAB_SIZE, 6, requires_grad=True)
    bias = torch.zeros(VOCAB_SIZE, requires_grad=True)
    scores, state = [], model.head.initial_state(1)
    with pytest.MonkeyPatch.context() as patch:
        for start in range(0, len(split), rule.segment):
            span = slice(start, start + rule.segment)

            def forward_with_correction(head, hidden, tokens, state, span=span):
                logits = hidden @ head.weight.T + head.bias + keys[span] @ weight.T + bias
                return logits.log_softmax(2), state

            patch.setattr(SoftmaxHead, "forward", forward_with_correction)
            log_probs, state = model.head(features[:, span], ids[:, :-1][:, span], state)
            scores.append(gather_log_probs(log_probs, ids[:, 1:][:, span])[0])
            d_weight, d_bias = torch.autograd.grad(-scores[-1].sum(), [weight, bias])
            rates = rule.lr * adapted.rarity
            weight.data = (1 - rule.decay_rate) * weight.data - rates[:, None] * d_weight
            bias.data = (1 - BIAS_DECAY * rule.decay_rate) * bias.data - BIAS_LR * rates * d_bias
    return torch.cat(scores).detach()


@pytest.mark.parametrize("segment", [1, 5])
@pytest.mark.parametrize("head", ["softmax", "pointer", "cached pointer"])
def test_update_matches_sgd_on_correction(head, segment, monkeypatch):
    monkeypatch.setattr(output_layer, "LOGITS_PER_CHUNK", 20 * VOCAB_SIZE)  # several groups
    model = build_recurrent_model(**POINTER) if "pointer" in head else build_recurrent_model()
    model.temperature.fill_(1.2)
    if "cached" in head:
        model = CachedLM(build_adapted_model(model).network, 5, 0.5, 0.2).eval()
    adapted = build_adapted_model(model, lr=0.05, decay_rate=0.05, segment=segment, guard=False)
    expected = compute_reference_scores(adapted, SPLIT)
    assert not torch.allclose(expected, score_split(model, SPLIT), atol=1e-2)
    assert_close(score_split(adapted, SPLIT), expected, rtol=2e-4, atol=1e-4)


def test_statistics_normalize_keys_and_upweight_rare_words():
    model, split = build_recurrent_model(), make_split(make_random_ids(2000) // 2)
    adapted = OutputDynamic(model, OutputRule())
    adapted.compute_statistics(split, batch_count=50)
    features = model.compute_features(
        torch.tensor(split.ids).long()[None], model.initial_body_state(1)
    )[0]
    keys = (features[0] - adapted.mean) @ adapted.whitening
    assert keys.mean(0).norm() < 0.05
    assert keys.square().sum(1).mean().item() == pytest.approx(1, abs=0.05)
    assert adapted.rarity[-1] > 50 * adapted.rarity[0]


@pytest.mark.parametrize("segment", [1, 20])
@pytest.mark.parametrize("lr", [1.0, 1e3, 1e38])
def test_guard_bounds_excess_loss_for_any_lr(lr, segment):
    model, split = build_recurrent_model(), make_split(make_random_ids(1000))
    model.head.weight.data /= 100  # nearly uniform, which is optimal on random text
    adapted = OutputDynamic(model, OutputRule(segment, lr))
    excess = score_split(model, split).mean() - score_split(adapted, split).mean()
    assert math.exp(excess) < 1.004


def test_zero_lr_equals_static_model():
    model = build_recurrent_model()
    assert_identical(
        score_split(build_adapted_model(model, lr=0.0), SPLIT), score_split(model, SPLIT)
    )


def test_freeze_preserves_correction():
    adapted = build_adapted_model(build_recurrent_model(**POINTER), segment=5, guard=False)
    tokens = make_random_ids(1, 14)
    _, state = adapted(tokens[:, :12], adapted.initial_state(1))
    frozen, frozen_state = adapted.freeze(state)
    assert not frozen.is_adaptive
    assert_close(frozen(tokens[:, 12:], frozen_state)[0], adapted(tokens[:, 12:], state)[0])


@pytest.mark.slow
def test_adaptive_softmax_head_is_rejected(workspace):
    overrides = ["model.head=adaptive", "model.tied=false", "adapt=dynamic", "adapt.layers=output"]
    workspace.try_train("run", *overrides).assert_error("softmax or the pointer")
    run = workspace.train("run", "model.head=adaptive", "model.tied=false", "trainer.max_steps=2")
    run_cli("evaluate", f"run={run}", "adapt.layers=output").assert_error("softmax or the pointer")
