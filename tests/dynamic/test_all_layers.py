import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rnnlab.data.encoded import Split
from rnnlab.dynamic import weight_updater
from rnnlab.dynamic.all_layers import Dynamic, compute_gradient_rms
from rnnlab.dynamic.rules import Rule
from rnnlab.dynamic.tuning import find_minimum, tune_rule
from rnnlab.inference.split_scoring import score_split
from rnnlab.kernels import recurrence
from rnnlab.models import detach
from rnnlab.models.cells import classic
from rnnlab.models.feedforward import FeedForwardLM
from rnnlab.models.interface import gather_log_probs
from tests.support import VOCAB_SIZE, assert_identical, build_recurrent_model, make_random_ids

NETWORKS = {
    "lstm": lambda: build_recurrent_model(dropout=0.5),
    "deep gru": lambda: build_recurrent_model(cell="gru", layers=2, skip_connections=True),
    "sigmoid": lambda: build_recurrent_model(
        cell="sigmoid", embedding_size=None, tied=False, projection=False
    ),
    "adaptive": lambda: build_recurrent_model(head="adaptive", tied=False, context="sentence"),
    "feedforward": lambda: FeedForwardLM(
        VOCAB_SIZE, embedding_size=5, hidden_size=5, tied=True
    ).eval(),
}
PAPER_RULE = Rule(lr=0.02, decay_rate=0.3, epsilon=0.01, segment=5, max_step=None, guard=False)


def make_split(ids):
    return Split(np.concatenate([[0], ids]).astype(np.int32))


SPLIT = make_split(make_random_ids(63))


def compute_reference_scores(model, rms, rule, split):
    model = copy.deepcopy(model)
    weights = list(model.parameters())
    trained_weights = [weight.detach().clone() for weight in weights]
    rms_tensors = [
        chunk.view_as(weight)
        for chunk, weight in zip(rms.split([w.numel() for w in weights]), weights, strict=True)
    ]
    average = sum(weight_rms.mean() for weight_rms in rms_tensors) / len(rms_tensors)
    mean_squares = [torch.zeros_like(weight) for weight in weights]
    ids, state, scores = torch.tensor(split.ids).long()[None], model.initial_state(1), []
    ends = [*range(rule.segment, len(split), rule.segment)] if rule.segment != "sentence" else []
    ends = [*(ends or np.flatnonzero(split.ids[1:-1] == 0) + 1), len(split)]
    for start, end in zip([0, *ends], ends, strict=False):
        log_probs, state = model(ids[:, start:end], detach(state))
        scores.append(gather_log_probs(log_probs, ids[:, start + 1 : end + 1])[0])
        gradients = torch.autograd.grad(-scores[-1].mean(), weights)
        for weight, theta, weight_rms, mean, gradient in zip(
            weights, trained_weights, rms_tensors, mean_squares, gradients, strict=True
        ):
            mean.copy_(rule.memory * mean + (1 - rule.memory) * gradient**2)
            scale = {
                "sgd": 1,
                "rms": weight_rms + rule.epsilon,
                "rmsprop": mean.sqrt() + rule.epsilon,
            }[rule.update]
            decay = {
                "none": 0,
                "uniform": 1,
                "rms": (weight_rms / average).clamp(max=1 / rule.decay_rate),
            }[rule.decay]
            weight.data += -rule.lr * gradient / scale + rule.decay_rate * decay * (
                theta - weight.data
            )
    return torch.cat(scores).detach()


@pytest.fixture(
    params=["cpu kernels", "gpu code on the cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    if request.param == "gpu code on the cpu":
        monkeypatch.setattr(weight_updater, "uses_compiled_update", lambda weights: False)
        monkeypatch.setattr(classic, "run_rnn_layer", recurrence.run_rnn_layer_torch)
    return "cuda" if request.param == "cuda" else "cpu"


def check_against_equations(model, rule, device):
    adapted = Dynamic(model, rule)
    # The CPU kernel reads these two as bfloat16; with no rounding, the tolerance can be tight.
    adapted.rms = (torch.rand(model.parameter_count) ** 4 + 0.02).bfloat16().float()
    model.bfloat16().float()
    expected = compute_reference_scores(model, adapted.rms, rule, SPLIT)
    assert not torch.allclose(expected, score_split(model, SPLIT), atol=1e-3)
    assert_close(score_split(adapted.to(device), SPLIT), expected, rtol=2e-4, atol=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_paper_rule_matches_reference_for_each_model(name, device):
    check_against_equations(NETWORKS[name](), PAPER_RULE, device)


@pytest.mark.parametrize("segment", [1, 7, "sentence"])
@pytest.mark.parametrize("decay", ["none", "uniform", "rms"])
@pytest.mark.parametrize("update", ["sgd", "rms", "rmsprop"])
def test_each_rule_matches_reference(update, decay, segment, device):
    check_against_equations(
        build_recurrent_model(),
        replace(PAPER_RULE, update=update, decay=decay, segment=segment, lr=0.005),
        device,
    )


def test_body_lr_scales_only_body_updates(device):
    model, tokens = build_recurrent_model(tied=False).to(device), make_random_ids(1, 6).to(device)
    is_head = torch.cat(
        [
            torch.full((weight.numel(),), "head." in name)
            for name, weight in model.named_parameters()
        ]
    ).to(device)

    def compute_update(**rates):
        adapted = Dynamic(model, replace(PAPER_RULE, decay="none", **rates))
        _, state = adapted(tokens, adapted.initial_state(1))
        return (state.learned.values - adapted.initial_state(1).learned.values)[0]

    default_update = compute_update()
    assert_close(
        compute_update(body_lr=3 * PAPER_RULE.lr),
        torch.where(is_head, default_update, 3 * default_update),
    )
    assert_close(compute_update(lr=0.0, body_lr=PAPER_RULE.lr), default_update * ~is_head)


def test_cpu_kernel_rounding_error_is_negligible():
    model, split = build_recurrent_model(), make_split(make_random_ids(1000))
    adapted = Dynamic(model, replace(PAPER_RULE, lr=0.002))  # larger steps make the model chaotic
    adapted.rms = torch.rand(model.parameter_count) ** 4 + 0.02
    expected = compute_reference_scores(model, adapted.rms, adapted.rule, split).mean()
    assert abs(score_split(adapted, split).mean() - expected) < 2e-4


def test_zero_lr_equals_static_model():
    model = build_recurrent_model(dropout=0.5)
    assert_identical(score_split(Dynamic(model, Rule(lr=0.0)), SPLIT), score_split(model, SPLIT))


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("position", [5, 38, 39, 40, 62])
def test_token_is_scored_before_it_updates_weights(guard, position):
    model = build_recurrent_model()
    adapted = Dynamic(model, replace(PAPER_RULE, lr=0.5, guard=guard))
    changed = SPLIT.ids.copy()
    changed[position + 1] = (changed[position + 1] + 1) % VOCAB_SIZE
    before, after = score_split(adapted, SPLIT), score_split(adapted, Split(changed))
    assert_identical(after[:position], before[:position])
    assert after[position] != before[position]
    assert_close(before[:5], score_split(model, SPLIT)[:5])

    # The distribution from which the changed token was scored is unchanged too.
    first, second = (
        adapted(torch.tensor(ids[:-1]).long()[None], adapted.initial_state(1))[0][0]
        for ids in (SPLIT.ids, changed)
    )
    assert_identical(first[: position + 1], second[: position + 1])


@pytest.mark.slow
@pytest.mark.parametrize("segment", [1, 20])
@pytest.mark.parametrize(
    "rule", [{}, {"lr": 1.0}, {"lr": 30.0, "max_step": None}, {"lr": 1e38, "max_step": None}]
)
def test_guard_bounds_excess_loss_for_any_lr(rule, segment, device):
    model, split = build_recurrent_model().to(device), make_split(make_random_ids(1000))
    model.head.weight.data /= 100  # nearly uniform, which is optimal on random text
    adapted = Dynamic(model, Rule(segment=segment, **rule))
    adapted.rms.fill_(1e-5)
    excess = score_split(model, split).mean() - score_split(adapted, split).mean()
    assert math.exp(excess) < 1.004


def test_guard_resets_diverged_weights(device):
    adapted = Dynamic(build_recurrent_model(), Rule(lr=1e38, max_step=None, segment=2)).to(device)
    adapted.rms.fill_(1e-9)
    state, was_finite = adapted.initial_state(1), []
    for chunk in make_random_ids(1, 40).to(device).split(2, 1):
        _, state = adapted(chunk, state)
        was_finite.append(bool(state.learned.values.isfinite().all()))
    assert any(was_finite[was_finite.index(False) :])


def test_max_step_bounds_update(device):
    adapted = Dynamic(
        build_recurrent_model(), Rule(lr=100.0, max_step=0.01, decay="none", segment=5)
    ).to(device)
    _, state = adapted(make_random_ids(1, 6).to(device), adapted.initial_state(1))
    assert (
        0.009
        < (state.learned.values - adapted.initial_state(1).learned.values).abs().max()
        <= 0.010001
    )


def test_freeze_preserves_adapted_weights():
    adapted = Dynamic(build_recurrent_model(), PAPER_RULE)
    tokens = make_random_ids(1, 14)
    _, state = adapted(tokens[:, :12], adapted.initial_state(1))
    frozen, frozen_state = adapted.freeze(state)
    assert not frozen.is_adaptive
    assert_close(frozen(tokens[:, 12:], frozen_state)[0], adapted(tokens[:, 12:], state)[0])


def test_gradient_rms_matches_autograd():
    model, split = build_recurrent_model(), make_split(make_random_ids(200))
    ids, state, squares = torch.tensor(split.ids).long()[None], model.initial_state(1), 0
    for start in (0, 10, 20):
        log_probs, state = model.score(
            ids[:, start : start + 10], ids[:, start + 1 : start + 11], detach(state)
        )
        gradients = torch.autograd.grad(-log_probs.mean(), list(model.parameters()))
        squares += torch.cat([gradient.flatten() for gradient in gradients]) ** 2
    expected = (squares / 3).sqrt()
    assert (
        compute_gradient_rms(model, split, batch_count=3) - expected
    ).norm() < 0.03 * expected.norm()


@pytest.mark.slow
def test_tuning_selects_positive_lr_only_if_loss_improves():
    model = build_recurrent_model(normalize=False)
    model.head.weight.data.zero_()
    adapted = Dynamic(model, Rule(update="sgd", segment=1))
    # After a word, every other is likelier than a repeat, so learning from it can only hurt.
    assert tune_rule(adapted, make_split(np.arange(VOCAB_SIZE))).lr == 0
    repetitive = make_split(np.tile([3, 4, 3, 5], 50))
    tuned = adapted.replace_rule(tune_rule(adapted, repetitive, ["lr", "body_lr", "decay_rate"]))
    assert tuned.rule.body_lr > 0
    assert score_split(tuned, repetitive).mean() > score_split(model, repetitive).mean() + 0.5


@pytest.mark.parametrize(("weight_rms", "max_step"), [(0.2, 0.1), (0.01, 0.01)])
def test_tuning_limits_max_step_to_weight_rms(weight_rms, max_step):
    model = build_recurrent_model()
    for matrix in (weight.data for weight in model.parameters() if weight.ndim == 2):
        matrix *= weight_rms / matrix.square().mean().sqrt()
    model.output_norm.weight.data /= 10 * weight_rms  # as training does, to keep the logits' scale
    adapted = Dynamic(model, Rule())
    adapted.rms.fill_(1e-6)  # as for words that the statistics never saw
    tuned = tune_rule(adapted, make_split(np.tile([3, 4, 3, 5, 6, 2, 7], 30)))
    assert tuned.lr > 0
    assert tuned.max_step == pytest.approx(max_step)


@given(st.floats(-5, 5))
def test_find_minimum_handles_infinite_losses(log2_minimum):
    minimum, _ = find_minimum(
        lambda x: (
            (math.log2(x) - log2_minimum) ** 2 if math.log2(x) < log2_minimum + 2 else math.inf
        ),
        1.0,
    )
    assert math.log2(minimum) == pytest.approx(log2_minimum, abs=1e-6)


@pytest.mark.gpu
def test_gpu_sync_count_is_independent_of_length():
    adapted = Dynamic(build_recurrent_model(), Rule(segment=2)).cuda()

    def count_syncs(length):
        tokens, state = make_random_ids(1, length).cuda(), adapted.initial_state(1)
        with pytest.warns(UserWarning, match="synchroniz") as warnings:
            adapted.score(tokens, tokens, state)
        return sum("synchroniz" in str(warning.message) for warning in warnings)

    torch.cuda.set_sync_debug_mode("warn")
    try:
        assert count_syncs(200) <= count_syncs(20)
    finally:
        torch.cuda.set_sync_debug_mode("default")
