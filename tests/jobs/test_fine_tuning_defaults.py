"""`init_from` validates its initial weights, improves on them, and inherits data settings."""

import os
import shutil
import signal

import pytest
import yaml

import rnnlab
from rnnlab.runs.run_directory import Run
from rnnlab.training import LanguageModelModule, NeuralModule
from tests.support import (
    assert_identical,
    load_best_weights,
    make_toy_pairs,
    make_toy_text,
    read_metric_history,
    read_results,
    run_cli,
    save_toy_image_encoder,
    write_toy_images,
)

DESTRUCTIVE_RATES = ["optimizer.lr=1", "optimizer.adamw_lr=1", "trainer.max_steps=6"]


def fine_tune(workspace, source, name, *overrides):
    return workspace.try_train(name, f"init_from={source}", *overrides)


def write_pairs(workspace, pairs, languages=("en", "es")):
    for language, side in zip(languages, zip(*pairs, strict=True), strict=True):
        workspace.write(f"domain/all.{language}", "\n".join(side) + "\n")
    return ["data=parallel", "data.path=domain", "adapt=none"]


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_initial_weights_are_kept_if_training_is_worse(workspace, trained_runs, devices):
    source, run = trained_runs["lstm"], workspace.directory / "run"
    result = fine_tune(workspace, source, "run", *DESTRUCTIVE_RATES, f"trainer.devices={devices}")
    assert result.code == 0, result.err
    assert_identical(load_best_weights(run), load_best_weights(source))
    results, expected = read_results(run), read_results(source)["valid"]["perplexity"]
    first, last = read_metric_history(run, "valid/perplexity")
    assert first == (0, pytest.approx(expected))
    assert last[1] > expected
    assert results["initial_perplexity"] == pytest.approx(expected)
    assert results["valid"]["perplexity"] == pytest.approx(expected)
    if devices == 1:  # workers write to the file descriptor, which `run_cli` does not capture
        assert f"initial weights: validation perplexity {expected:.2f}" in result.err
        assert "the saved model has the initial weights" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "method", "step"),
    [
        (LanguageModelModule, "validation_step", 0),
        (NeuralModule, "on_train_start", 0),
        (NeuralModule, "training_step", 3),
    ],
)
def test_resume_keeps_initial_validation(workspace, trained_runs, monkeypatch, cls, method, step):
    source, original = trained_runs["lstm"], getattr(cls, method)
    overrides = [*DESTRUCTIVE_RATES, "trainer.val_check_interval=2", "optimizer.plateau_factor=0.5"]

    def send_signal_and_call(module, *arguments):
        if module.global_step == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(module, *arguments)

    assert fine_tune(workspace, source, "whole", *overrides).code == 0
    with monkeypatch.context() as patch:
        patch.setattr(cls, method, send_signal_and_call)
        result = fine_tune(workspace, source, "resumed", *overrides)
    assert result.code == 128 + signal.SIGTERM, result.err
    assert "the saved model has the initial weights" in run_cli("train", "resume=resumed").err
    whole, resumed = workspace.directory / "whole", workspace.directory / "resumed"
    assert_identical(load_best_weights(resumed), load_best_weights(source))
    for column in ("valid/perplexity", "lr"):
        assert read_metric_history(resumed, column) == read_metric_history(whole, column)
    assert read_results(resumed)["initial_perplexity"] == read_results(whole)["initial_perplexity"]


def test_defaults_improve_language_model_on_few_sentences(workspace, trained_runs):
    workspace.write("other.txt", make_toy_text(200, seed=5).replace("the garden", "the river"))
    data = ["data=text", "data.path=other.txt", "adapt=none"]
    result = run_cli("train", f"init_from={trained_runs['lstm']}", *data, "run_dir=run")
    results = read_results(workspace.directory / "run")
    initial, best = results["initial_perplexity"], results["valid"]["perplexity"]
    assert best < initial
    assert f"validation perplexity {initial:.2f} to {best:.2f}" in result.err
    assert "initial weights;" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data.batch_size=96"], (0.01, 0.004)),
        (["data.batch_size=12"], (0.005, 0.002)),
        (["data.batch_size=12", "trainer.accumulate_grad_batches=4"], (0.01, 0.004)),
        (["data.batch_size=12", "optimizer.lr=0.02"], (0.02, 0.002)),
        (["data.batch_size=null"], (0.00408, 0.00163)),  # 8 sequences for this corpus
    ],
)
def test_default_learning_rates_follow_batch_size(workspace, trained_runs, overrides, expected):
    overrides = [*overrides, "data.window=32", "trainer.max_steps=1"]
    assert fine_tune(workspace, trained_runs["lstm"], "run", *overrides).code == 0
    optimizer = Run(workspace.directory / "run").config["optimizer"]
    assert (optimizer["lr"], optimizer["adamw_lr"]) == expected


@pytest.mark.slow
def test_translator_inherits_languages_and_bleu_tokenizer_and_improves(workspace, translator):
    source = shutil.copytree(translator, workspace.directory / "source")
    config = yaml.safe_load((source / "config.yaml").read_text())
    config["data"]["bleu_tokenizer"] = "none"
    (source / "config.yaml").write_text(yaml.safe_dump(config))
    pairs = [(english, f"{spanish} uno") for english, spanish in make_toy_pairs(300, seed=1)]
    run = rnnlab.train("init_from=source/model", "model=seq2seq", *write_pairs(workspace, pairs))
    assert [run.config["data"][name] for name in ("source", "target")] == ["en", "es"]
    assert "tok:none" in run.results["test"]["bleu_signature"]
    assert run.config["trainer"]["max_epochs"] == 3
    expected_lr = 0.02 * 0.25 * (run.config["data"]["batch_size"] / 48) ** 0.5
    assert run.config["optimizer"]["lr"] == pytest.approx(expected_lr, rel=0.01)
    assert run.results["valid"]["perplexity"] < 0.9 * run.results["initial_perplexity"]

    data = write_pairs(workspace, pairs, ("en", "pt"))
    run = rnnlab.train("init_from=source", *data, "data.target=pt", "trainer.max_steps=1")
    assert "tok:13a" in run.results["test"]["bleu_signature"]
    shutil.copytree("source/model", "bare")
    run_cli("train", "init_from=bare", *data).assert_error("data.source must be given")


@pytest.mark.slow
def test_captioner_inherits_encoder_settings(workspace):
    write_toy_images(workspace.directory / "photos")
    save_toy_image_encoder(workspace.directory / "encoder")
    data = ["data=captions", "data.path=photos", "trainer.max_steps=2", "adapt=none"]
    sizes = ["model=seq2seq", "model.embedding_size=8", "model.hidden_size=8"]
    source = rnnlab.train(*data, *sizes, "data.encoder=encoder", "data.grid=2")
    run = rnnlab.train(*data, f"init_from={source.path}")
    assert rnnlab.load(run.path).model.pictures == rnnlab.load(source.path).model.pictures
    assert run.results["initial_perplexity"] == pytest.approx(source.results["valid"]["perplexity"])

    shutil.move("encoder", "moved")
    run = rnnlab.train(*data, f"init_from={source.path}", "data.encoder=moved")
    assert run.results["initial_perplexity"] == pytest.approx(source.results["valid"]["perplexity"])
