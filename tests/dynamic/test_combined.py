"""The output correction together with Krause's rule, against autograd."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

from rnnlab.dynamic.combined import SEGMENTS_PER_UPDATE, CombinedDynamic
from rnnlab.dynamic.output_layer import BIAS_DECAY, BIAS_LR
from rnnlab.dynamic.rules import Rule
from rnnlab.inference.split_scoring import score_split
from rnnlab.models import detach
from rnnlab.models.heads import SoftmaxHead
from rnnlab.models.interface import gather_log_probs
from rnnlab.testing import check_model
from tests.dynamic.test_all_layers import SPLIT, make_split
from tests.dynamic.test_output_layer import POINTER
from tests.support import VOCAB_SIZE, build_recurrent_model, make_random_ids


def build_combined_model(head_settings, **overrides):
    model = build_recurrent_model(**head_settings)
    if head_settings:
        model.head.query_key_sentinel.bias.data[-1] = 1.0  # so that it copies often
    settings = {"update": "sgd", "decay": "none", "segment": 3, "max_step": None, "guard": False}
    adapted = CombinedDynamic(model, Rule(**settings | {"lr": 0.02, "output_lr": 0.05} | overrides))
    adapted.compute_statistics(make_split(make_random_ids(500, seed=3) // 2), batch_count=4)
    return adapted


def compute_reference_scores(adapted, split):
    model, rule, ids = copy.deepcopy(adapted.network), adapted.rule, torch.tensor(split.ids).long()
    weight = torch.zeros(VOCAB_SIZE, 6, requires_grad=True)
    bias = torch.zeros(VOCAB_SIZE, requires_grad=True)
    decay_rate, rates = adapted.output_rule.effective_decay_rate, rule.output_lr * adapted.rarity

    def forward_with_correction(head, features, tokens, state):
        keys = (features.detach() - adapted.mean) @ adapted.whitening
        logits = features @ head.weight.T + head.bias + keys @ weight.clone().T + bias
        return logits.log_softmax(2), state

    scores, state = [], model.initial_state(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SoftmaxHead, "forward", forward_with_correction)
        for start in range(0, len(split), rule.segment):
            span = slice(start, start + rule.segment)
            log_probs, state = model(ids[None, :-1][:, span], state)
            scores.append(gather_log_probs(log_probs[0], ids[1:][span]))
            d_weight, d_bias = torch.autograd.grad(
                -scores[-1].sum(), [weight, bias], retain_graph=True
            )
            weight.data = (1 - decay_rate) * weight.data - rates[:, None] * d_weight
            bias.data = (1 - BIAS_DECAY * decay_rate) * bias.data - BIAS_LR * rates * d_bias
            if len(scores) % SEGMENTS_PER_UPDATE == 0:
                loss = -torch.cat(scores[-SEGMENTS_PER_UPDATE:]).sum() / rule.segment
                parameters = list(model.parameters())
                gradients = torch.autograd.grad(loss, parameters)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.data -= rule.lr * gradient
                state = detach(state)
    return torch.cat(scores).detach()


@pytest.mark.parametrize("head_settings", [{}, POINTER])
def test_update_matches_autograd(head_settings):
    adapted = build_combined_model(head_settings)
    expected = compute_reference_scores(adapted, SPLIT)
    assert_close(score_split(adapted, SPLIT), expected, rtol=2e-4, atol=1e-4)
    for disabled in ({"lr": 0.0}, {"output_lr": 0.0}):
        partial = adapted.replace_rule(Rule(**vars(adapted.rule) | disabled))
        assert not torch.allclose(score_split(partial, SPLIT), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("segment", [1, "sentence"])
def test_obeys_contract(segment):
    check_model(build_combined_model(POINTER, segment=segment, guard=True))


def test_freeze_preserves_weights_and_correction():
    adapted, tokens = build_combined_model(POINTER), make_random_ids(1, 33)
    _, state = adapted(tokens[:, :31], adapted.initial_state(1))
    frozen, frozen_state = adapted.freeze(state)
    assert_close(frozen(tokens[:, 31:], frozen_state)[0], adapted(tokens[:, 31:], state)[0])


@pytest.mark.parametrize("rates", [{"lr": 30.0}, {"output_lr": 1e3}, {"output_lr": 1e38}])
def test_guard_bounds_excess_loss_for_any_lr(rates):
    adapted, split = build_combined_model({}, guard=True, **rates), make_split(make_random_ids(600))
    adapted.network.head.weight.data /= 100  # nearly uniform, which is optimal on random text
    excess = score_split(adapted.network, split).mean() - score_split(adapted, split).mean()
    assert math.exp(excess) < 1.004
