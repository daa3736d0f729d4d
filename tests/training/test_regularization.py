"""The regularizers of the embeddings, which every family of language models has."""

import pytest
import torch

from rnnlab.models.layers import drop_words
from rnnlab.training import Muon
from tests.support import (
    assert_identical,
    load_best_weights,
    load_checkpoint,
    make_random_ids,
    read_results,
    run_cli,
)

WORD_DROPOUT_KEYS = {
    "lstm": "model.regularizers.word_dropout",
    "feedforward": "model.word_dropout",
    "transformer": "model.word_dropout",
}


@pytest.fixture
def large_vocabulary(workspace):
    """The overrides for a corpus of 1,200 word types."""
    sentences = make_random_ids(1000, 10, vocab=1200).tolist()
    text = "".join(" ".join(f"word{index}" for index in ids) + "\n" for ids in sentences)
    return [f"data.path={workspace.write('words.txt', text)}", "data.batch_size=52"]


def load_embedding_decay(run):
    _, embeddings, _ = load_checkpoint(run)["optimizer_states"][0]["param_groups"]
    return embeddings["weight_decay"]


def get_default_decay(epoch_steps, epoch_count):
    return Muon().fit_to_training(epoch_steps, epoch_count).adamw_weight_decay


def test_default_decay_grows_with_epochs_and_falls_with_corpus_size():
    assert get_default_decay(600, 1) < get_default_decay(600, 3) < get_default_decay(600, 6)
    assert get_default_decay(60, 3) > get_default_decay(600, 3) > get_default_decay(6000, 3)
    assert get_default_decay(10**6, 3) == 0.1
    assert get_default_decay(1, float("inf")) * Muon.adamw_lr == pytest.approx(0.04)


@pytest.mark.slow
def test_default_decay_is_used_recorded_and_kept_on_resume(workspace, large_vocabulary):
    run = workspace.train("run", *large_vocabulary, "data.window=4", "trainer.max_epochs=1")
    expected = get_default_decay(read_results(run)["steps"], 1)
    assert 0.1 < expected < get_default_decay(read_results(run)["steps"], 2)
    assert load_embedding_decay(run) == expected
    assert run_cli("train", "resume=run", "trainer.max_epochs=2").code == 0
    assert load_embedding_decay(run) == expected
    assert read_results(run)["chosen_settings"] == {"optimizer.adamw_weight_decay": expected}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "expected"),
    [("optimizer.adamw_weight_decay=0", 0), ("data.tokenizer=char", 0.1), ("init_from=base", 0.1)],
)
def test_decay_is_not_raised_if_explicit_or_for_characters_or_fine_tuning(
    workspace, large_vocabulary, override, expected
):
    overrides = [*large_vocabulary, "trainer.max_steps=12"]
    assert load_embedding_decay(workspace.train("base", *overrides)) > 1
    run = workspace.train("run", *overrides, override)
    assert load_embedding_decay(run) == expected
    assert "chosen_settings" not in read_results(run)


def test_word_dropout_drops_every_occurrence_and_keeps_the_mean():
    tokens = torch.arange(2000).repeat(3, 1)
    dropped = drop_words(torch.ones(3, 2000, 4), tokens, 2000, 0.25)
    assert (dropped == dropped[:1, :, :1]).all()
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert dropped.mean() == pytest.approx(1, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("family", WORD_DROPOUT_KEYS)
def test_regularized_run_resumes_exactly(workspace, family):
    overrides = [f"model={family}", f"{WORD_DROPOUT_KEYS[family]}=0.2", "model.spelling_weight=0.6"]
    overrides += ["optimizer.decay_fraction=0", "optimizer.warmup_steps=0"]
    overrides += [] if family == "feedforward" else ["data.shift_windows=true"]
    whole = workspace.train("whole", *overrides)
    step_count = read_results(whole)["steps"]
    resumed = workspace.train("resumed", *overrides, f"trainer.max_steps={step_count - 5}")
    assert run_cli("train", "resume=resumed", f"trainer.max_steps={step_count}").code == 0
    assert_identical(load_checkpoint(resumed)["state_dict"], load_checkpoint(whole)["state_dict"])
    unshared = workspace.train("unshared", *overrides, "model.spelling_weight=0")
    weights, unshared_weights = load_best_weights(whole), load_best_weights(unshared)
    assert weights.keys() == unshared_weights.keys()
    assert any(not torch.equal(weights[name], unshared_weights[name]) for name in weights)
