"""A user's update rule: its equation, its settings, and saving it."""

import copy
import json

import pytest
import torch
from torch.testing import assert_close

import rnnlab
from rnnlab.dynamic.all_layers import Dynamic
from rnnlab.dynamic.rules import Rule
from rnnlab.dynamic.update_rules import RMS, SGD, RMSprop
from rnnlab.inference.split_scoring import score_split
from tests.dynamic.test_all_layers import SPLIT
from tests.support import (
    ROOT,
    build_recurrent_model,
    make_random_ids,
    read_results,
    spawn_cli,
    wait_for_exit,
)

EXAMPLE = ROOT / "examples" / "own_rule.py"


class NormalizedRule(SGD, name="test_normalized"):
    """Overrides the equation of a rule that has a kernel, with one that is not elementwise."""

    def compute_direction(self, gradient, rms, state):
        return gradient / gradient.norm()


def test_subclass_equation_replaces_kernel_and_sees_each_tensor():
    model, tokens = build_recurrent_model(), make_random_ids(1, 6)
    rule = Rule("test_normalized", "none", 5, lr=0.1, max_step=None, guard=False)
    adapted = Dynamic(model, rule)
    frozen, _ = adapted.freeze(adapted(tokens, adapted.initial_state(1))[1])
    for weight, trained in zip(frozen.parameters(), model.parameters(), strict=True):
        assert (weight - trained).norm().item() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("cls", [SGD, RMS, RMSprop])
def test_kernel_matches_compute_direction(cls, monkeypatch):
    rule = Rule(cls.registered_name, segment=4, lr=0.01, epsilon=0.01, memory=0.9, max_step=0.02)
    adapted = Dynamic(build_recurrent_model().bfloat16().float(), rule)
    adapted.rms = (torch.rand_like(adapted.rms) + 0.02).bfloat16().float()
    expected = score_split(copy.deepcopy(adapted), SPLIT)
    monkeypatch.setattr(cls, "get_kernel_scale", lambda self: None)
    assert_close(score_split(adapted, SPLIT), expected, rtol=2e-4, atol=1e-4)
    assert not torch.allclose(expected, score_split(adapted.network, SPLIT), atol=1e-3)


@pytest.fixture
def sign_run(workspace):
    overrides = ["adapt=dynamic", "adapt.update=sign", "trainer.max_steps=3"]
    return workspace.train("run", f"imports=[{EXAMPLE}]", *overrides)


@pytest.mark.slow
def test_example_rule_is_tuned_saved_and_configurable(workspace, sign_run):
    results = read_results(sign_run)
    assert results["adaptation"]["rule"].startswith("sign on all layers")
    assert results["adaptation"]["lr"] not in (0, 1e-4)
    assert results["test"]["dynamic_perplexity"] < results["test"]["perplexity"]
    description = json.loads((sign_run / "model/dynamic/model.json").read_text())
    assert description["settings"]["rule"]["update_settings"] == {"beta": 0.5}

    changed = workspace.evaluate(sign_run, f"imports=[{EXAMPLE}]", "adapt.update_settings.beta=0.9")
    assert changed["test"]["dynamic_perplexity"] != results["test"]["dynamic_perplexity"]
    with pytest.raises(rnnlab.UserError, match=r"update_settings\.bet is not a setting"):
        rnnlab.load(sign_run).create_adapter(update_settings={"bet": 0.9})


@pytest.mark.slow
def test_missing_rule_class_is_named(workspace, sign_run):
    result = wait_for_exit(spawn_cli("score", sign_run, workspace.corpus, "--dynamic"))
    result.assert_error("SignRule", "--import")
