"""The effect of each component of the training recipe, and the perplexity of the full recipe."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close

import rnnlab
from rnnlab.data.corpora.downloads import read_ptb_text
from rnnlab.data.encoded import Split
from rnnlab.dynamic.all_layers import Dynamic
from rnnlab.dynamic.rules import Rule
from rnnlab.dynamic.tuning import fit_temperature
from rnnlab.jobs.sweeps.launching import build_slot_environments
from rnnlab.models import Mixture, Regularizers
from rnnlab.system.process import get_launcher_rank
from rnnlab.training import Muon, RecurrentModule, Sgd, TextFiles
from tests.support import (
    MINIMAL_TRAINER_OPTIONS,
    Workspace,
    build_ngram_model,
    build_recurrent_model,
    load_checkpoint,
    make_approx_metrics,
    make_random_ids,
    read_metric_history,
    read_results,
)


@pytest.fixture(scope="module")
def ptb_subset_run(tmp_path_factory):
    """The default recipe, with smaller layers, on 60,000 words of Penn Treebank."""
    directory = tmp_path_factory.mktemp("slice")
    lines = read_ptb_text("train").splitlines(keepends=True)
    for name, split_lines in (
        ("train", lines[:2800]),
        ("valid", lines[2800:3100]),
        ("test", lines[3100:3400]),
    ):
        (directory / f"{name}.txt").write_text("".join(split_lines))
    overrides = [
        "data=text",
        f"data.path={directory}",
        "data.tokenizer=whitespace",
        "data.unit=line",
    ]
    overrides += ["model.embedding_size=48", "model.hidden_size=64", "softmax.samples=512"]
    overrides += ["data.batch_size=16", "adapt.tune_tokens=2000", "adapt.layers=all"]
    overrides += ["trainer.precision=32-true"]
    return rnnlab.train(*overrides, f"run_dir={directory / 'run'}")


@pytest.mark.slow
def test_perplexity_on_ptb_subset_meets_thresholds(ptb_subset_run, tmp_path):
    metrics = ptb_subset_run.results["test"]
    workspace = Workspace(tmp_path, None)
    cached = workspace.evaluate(ptb_subset_run.path, "adapt=cache")["test"]
    assert metrics["perplexity"] < 138  # 134.5 with this seed
    assert metrics["dynamic_perplexity"] < 0.82 * metrics["perplexity"]
    combined = workspace.evaluate(
        ptb_subset_run.path, "adapt=cache_dynamic", "adapt.tune_tokens=2000"
    )
    assert combined["test"]["dynamic_perplexity"] < 0.98 * metrics["dynamic_perplexity"]
    output = workspace.evaluate(ptb_subset_run.path, "adapt.layers=output")["test"]
    assert output["dynamic_perplexity"] < 0.81 * metrics["perplexity"]
    assert cached["cache_perplexity"] < 0.83 * metrics["perplexity"]


def test_gradient_rms_is_larger_for_frequent_words(ptb_subset_run):
    adapted = rnnlab.load(ptb_subset_run.path, dynamic=True).model
    bias_rms = adapted.rms[-adapted.vocab_size :]  # the output bias comes last
    assert bias_rms[:10].mean() > 10 * bias_rms[-1000:].mean() > 0


def train_one_step(corpus, **options):
    """Take one SGD step. Return the data, the model, and a mask [V] of the updated output rows."""
    data = TextFiles(path=str(corpus), batch_size=1, window=4)
    model = build_recurrent_model(data.vocab_size, tied=False)
    before = model.head.weight.detach().clone()
    module = RecurrentModule(model, Sgd(lr=0.01), **options)
    pl.Trainer(max_steps=1, limit_val_batches=0, **MINIMAL_TRAINER_OPTIONS).fit(module, data)
    return data, model, (model.head.weight != before).any(1)


@pytest.mark.parametrize(("samples", "min_count", "max_count"), [(5, 5, 9), (None, 27, 27)])
def test_sampled_softmax_updates_only_candidates_and_targets(
    toy_corpus, samples, min_count, max_count
):
    _, _, is_updated = train_one_step(toy_corpus, softmax_samples=samples)
    assert min_count <= is_updated.sum() <= max_count


def test_output_bias_is_initialized_to_unigram_log_probs(toy_corpus):
    data, model, _ = train_one_step(toy_corpus)
    counts = torch.tensor(data.data.corpus.train.count_tokens(data.vocab_size)) + 1.0
    assert_close(model.head.bias.detach(), (counts / counts.sum()).log(), atol=0.01, rtol=0)


def test_short_window_scales_learning_rate(workspace):
    corpus_path = workspace.write("a.txt", "a b c d\n" * 5)  # 25 tokens: windows of 10, 10 and 5
    splits = [f"data.{name}={corpus_path}" for name in ("path", "valid", "test")]
    constant_lr = ["optimizer=sgd", "optimizer.lr=1", "trainer.log_every_n_steps=1"]
    batches = ["data.batch_size=1", "data.window=10"]
    run = workspace.train("run", *splits, *constant_lr, *batches, "trainer.max_epochs=1")
    assert [lr for _, lr in read_metric_history(run, "lr")] == [1, 1, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize(("trigger", "averaged_epochs"), [(1, 2), (2, 1), (5, 0)])
def test_averaging_starts_when_validation_worsens(workspace, trigger, averaged_epochs):
    # The perplexity of this text rises during training.
    valid = workspace.write("valid.txt", "ball ball ball ball\n" * 5)
    overrides = [f"data.valid={valid}", "trainer.max_epochs=5", "trainer.limit_train_batches=6"]
    run = workspace.train("run", *overrides, f"callbacks.averaging.trigger={trigger}")
    first, *later = load_checkpoint(run)["validations"]
    assert first < min(later)
    assert load_checkpoint(run)["callbacks"]["WeightAveraging"]["count"] == 6 * averaged_epochs


def capture_layer_inputs(**regularizers):
    """Return the input [T, B, size] of each of two layers in training mode."""
    model = build_recurrent_model(layers=2, regularizers=Regularizers(**regularizers)).train()
    layer_inputs = []
    for cell in model.layers:
        cell.register_forward_pre_hook(lambda _, arguments: layer_inputs.append(arguments[0]))
    model(make_random_ids(40, 30), model.initial_state(40))
    return layer_inputs


@pytest.mark.parametrize(
    ("setting", "dropout_probs"), [("input_dropout", [0.4, 0]), ("hidden_dropout", [0, 0.4])]
)
@pytest.mark.parametrize("locked", [False, True])
def test_dropout_applies_to_its_layer_and_locked_mask_is_constant(setting, dropout_probs, locked):
    masks = [inputs == 0 for inputs in capture_layer_inputs(**{setting: 0.4}, locked=locked)]
    assert [mask.float().mean().item() for mask in masks] == pytest.approx(dropout_probs, abs=0.08)
    assert all((mask == mask[0]).all() for mask in masks) == locked


def test_muon_applies_weight_decay_to_hidden_matrices():
    model = build_recurrent_model()
    optimizer = Muon(lr=0.1, weight_decay=0.5).build(model)
    before = [matrix.detach().clone() for matrix in model.get_hidden_matrices()]
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert_close(model.get_hidden_matrices(), [0.95 * matrix for matrix in before])


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.8, 1.6])
@torch.no_grad()
def test_fit_temperature_recovers_sampling_temperature(temperature):
    model = build_recurrent_model()
    model.head.weight.mul_(8)
    model.temperature.fill_(temperature)
    ids, state = [0], model.initial_state(1)
    for _ in range(3000):
        log_probs, state = model(torch.tensor([ids[-1:]]), state)
        ids.append(int(log_probs[0, 0].exp().multinomial(1)))
    model.temperature.fill_(1)
    fit_temperature(model, Split(np.array(ids, np.int32)))
    assert model.temperature.item() == pytest.approx(temperature, rel=0.08)


def test_validation_uses_float32_under_mixed_precision(workspace):
    run = workspace.train("run", "trainer.precision=bf16-mixed", "trainer.max_steps=3")
    assert read_results(run)["valid"] == make_approx_metrics(workspace.evaluate(run)["valid"], 1e-6)


def test_parallel_trials_get_separate_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,6,7")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in build_slot_environments(2)] == ["2,3", "6,7"]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in build_slot_environments(6)] == [*"236723"]


@pytest.mark.parametrize("task", [0, 1, 3])
def test_launcher_rank_is_slurm_procid(monkeypatch, task):
    for name, value in {"NTASKS": 4, "PROCID": task, "STEP_ID": 0, "JOB_NAME": "lm"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert get_launcher_rank() == task


def test_frozen_mixture_keeps_adapted_weights():
    adapted = Dynamic(build_recurrent_model(), Rule(lr=0.2, segment=5, guard=False))
    mixture, tokens = Mixture([build_ngram_model(2), adapted], [0.3, 0.7]), make_random_ids(1, 14)
    _, state = mixture(tokens[:, :12], mixture.initial_state(1))
    frozen, frozen_state = mixture.freeze(state)
    assert not frozen.is_adaptive
    assert_close(frozen(tokens[:, 12:], frozen_state)[0], mixture(tokens[:, 12:], state)[0])
