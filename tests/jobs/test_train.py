"""The `train` and `evaluate` jobs, at toy size."""

import math
import shutil

import pytest
import torch

import rnnlab
from rnnlab.jobs.api import compose_config
from rnnlab.jobs.training_config import TrainingConfig
from rnnlab.runs.run_directory import create_run_directory
from rnnlab.training import NeuralModule
from tests.support import (
    ROOT,
    assert_identical,
    load_best_weights,
    load_checkpoint,
    make_toy_text,
    read_metric_history,
    read_results,
    run_cli,
)


def test_results_match_saved_model_and_history(workspace, trained_runs):
    run = trained_runs["lstm"]
    results = read_results(run)
    assert (results["status"], results["context"], results["vocab_size"]) == (
        "finished",
        "stream",
        27,
    )
    weight_count = sum(tensor.numel() for tensor in load_best_weights(run).values())
    assert results["parameters"] == weight_count - 1
    assert results["test"]["perplexity"] < 8
    assert results["test"]["dynamic_perplexity"] < 1.02 * results["test"]["perplexity"]
    assert results["versions"]["torch"] == torch.__version__
    assert results["valid"]["perplexity"] == min(
        value for _, value in read_metric_history(run, "valid/perplexity")
    )
    evaluated = workspace.evaluate(run)
    assert evaluated["valid"] == pytest.approx(results["valid"])
    assert evaluated["test"] == pytest.approx(results["test"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "model=gru optimizer=adamw optimizer.lr=0.02 data.context=sentence adapt=cache",
        "model=rnn model.layers=2 model.skip_connections=true trainer.precision=auto adapt=dynamic",
        "model=feedforward model.direct_connections=true softmax.samples=12 adapt=dynamic "
        "adapt.segment=sentence",
        "model=awd_lstm optimizer=sgd optimizer.lr=5 model.layers=1 trainer.max_epochs=5",
        "model.head=adaptive model.tied=false adapt=dynamic softmax.fit_temperature=true",
        pytest.param(
            "trainer.accelerator=gpu trainer.precision=auto adapt=dynamic", marks=pytest.mark.gpu
        ),
    ],
)
def test_each_family_learns_and_evaluate_reproduces_metrics(workspace, overrides):
    run = workspace.train("run", *overrides.split())
    results = read_results(run)
    assert results["test"]["perplexity"] < 12  # a unigram model scores 15
    assert results["context"] == ("sentence" if "context=sentence" in overrides else "stream")
    evaluated = workspace.evaluate(run)["test"]
    for key in [key for key, value in results["test"].items() if value]:
        assert evaluated[key] == pytest.approx(results["test"][key], rel=1e-4)


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))
)
def test_every_experiment_builds(name):
    overrides = ["data.path=."] if name == "flickr8k" else []
    config = TrainingConfig(compose_config(f"experiment={name}", *overrides).config)
    model = config.build_model(10_000, needs_corpus=False)
    if millions := {"ptb_awd_lstm": 24, "ptb_zaremba_medium": 20}.get(name):  # as published
        assert round(model.parameter_count / 1e6) == millions
    assert config.values["data"]["corpus"] == name.split("_")[0].replace("wikitext2", "hub")


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_subword_models_report_bits_per_character(workspace, tokenizer):
    test_path = workspace.write("test.txt", "a cat sees 猫\n")
    overrides = [f"data.tokenizer={tokenizer}", f"data.test={test_path}", "trainer.max_steps=5"]
    metrics = read_results(workspace.train("run", *overrides))["test"]
    assert metrics["bits_per_character"] == pytest.approx(
        math.log2(metrics["perplexity"]) * metrics["tokens"] / 13
    )


def test_test_split_affects_only_test_metrics(workspace):
    train_path = workspace.write("train.txt", "a b a\n")
    runs = [
        workspace.train(
            name,
            f"data.path={train_path}",
            f"data.valid={train_path}",
            f"data.test={workspace.write(f'{name}.txt', content)}",
            "data.min_count=1",
            "data.batch_size",
            "data.window",
            "adapt=dynamic",
        )
        for name, content in (("first", "a zebra"), ("second", "b b yak gnu"))
    ]
    assert [read_results(run)["test"]["oov"] for run in runs] == [1, 2]
    assert read_results(runs[0])["adaptation"] == read_results(runs[1])["adaptation"]
    assert_identical(*map(load_best_weights, runs))


def test_seed_determines_weights(workspace):
    first, repeated, other = (
        load_best_weights(workspace.train(name, f"seed={seed}", "trainer.max_steps=4"))
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert_identical(first, repeated)
    assert not torch.equal(first["head.weight"], other["head.weight"])


@pytest.mark.parametrize("limit", ["trainer.max_steps=7", "trainer.max_epochs=1"])
def test_short_run_validates_saves_and_tests(workspace, limit):
    run = workspace.train("run", limit, "trainer.check_val_every_n_epoch=5")
    assert [step for step, _ in read_metric_history(run, "valid/perplexity")] == [
        read_results(run)["steps"]
    ]
    assert read_results(run)["test"]["tokens"] > 0


@pytest.mark.slow
def test_plateau_decays_learning_rate_and_stops_early(workspace):
    # The perplexity of this text rises during training.
    valid = workspace.write("valid.txt", "ball ball ball ball\n" * 5)
    overrides = [
        "optimizer.plateau_factor=0.5",
        "optimizer.decay_fraction=0",
        "optimizer.warmup_steps=0",
        "trainer.log_every_n_steps=1",
    ]
    run = workspace.train(
        "run",
        f"data.valid={valid}",
        "trainer.max_epochs=30",
        "callbacks.early_stopping.patience=2",
        *overrides,
    )
    validations = read_metric_history(run, "valid/perplexity")
    assert min(validations, key=lambda pair: pair[1]) == validations[-3]
    learning_rates = dict(read_metric_history(run, "lr"))
    assert learning_rates[validations[-2][0] + 1] == learning_rates[validations[-3][0] + 1] / 2
    assert run_cli("train", f"resume={run}").code == 0
    assert read_metric_history(run, "valid/perplexity") == validations


@pytest.mark.slow
def test_averaging_starts_at_start_epoch_and_keeps_training_weights(workspace):
    common = ["trainer.max_epochs=3", "optimizer.decay_fraction=0"]
    baseline = workspace.train("live", *common)
    averaged = workspace.train("mean", *common, "callbacks.averaging.start_epoch=3")
    curves = [read_metric_history(run, "valid/perplexity") for run in (baseline, averaged)]
    assert curves[0][:2] == curves[1][:2]
    assert curves[0][2] != curves[1][2]
    assert_identical(
        load_checkpoint(baseline)["state_dict"], load_checkpoint(averaged)["state_dict"]
    )
    assert workspace.evaluate(averaged)["valid"]["perplexity"] == pytest.approx(curves[1][2][1])


def test_divergence_keeps_last_finite_checkpoint(workspace, monkeypatch):
    training_step = NeuralModule.training_step

    def inject_nan_loss(self, batch, batch_idx):
        return training_step(self, batch, batch_idx) * (math.nan if self.global_step == 4 else 1)

    monkeypatch.setattr(NeuralModule, "training_step", inject_nan_loss)
    result = workspace.try_train("run", "callbacks.checkpoint.every_minutes=0")
    result.assert_error("not finite at step 5")
    assert read_results(workspace.directory / "run")["status"] == "diverged"
    checkpoint = load_checkpoint(workspace.directory / "run")
    assert checkpoint["global_step"] == 4
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.hiden_size=3", "did you mean model.hidden_size?"),
        ("+model.colour=red", "model.colour is not a setting"),
        ("model.dropout=1.5", "model.dropout=1.5"),
        ("model.regularizers.word_dropout=-1", "model.regularizers.word_dropout=-1"),
        ("model.cell=mamba", "'lstm'"),
        ("model.head=adaptive", "model.tied=false"),
        ("model=mamba", "choose from"),
        ("optimizer.lr=fast", "optimizer.lr"),
        ("adapt=dynamic adapt.segment=0", "adapt.segment=0"),
        ("data.batch_size=0", "data.batch_size=0"),
        ("data.path=missing.txt", "missing.txt does not exist"),
        ("data.path=null", "data.path or data.train"),
        ("data.encoding=klingon", "data.encoding"),
        ("trainer.max_epochs=0", "trainer.max_epochs=0"),
        ("+trainer.speed=2", "trainer.speed"),
        ("trainer.num_nodes=2", "torchrun"),
        ("trainer.devices=7", "cannot share a batch"),
        ("seed=1,2", "add -m"),
        ("sweep=lstm", "needs -m"),
        ("resume=nowhere", "no run at nowhere"),
        ("lstm", "KEY=VALUE"),
    ],
)
def test_invalid_settings_are_rejected_before_writing_files(workspace, override, cause):
    workspace.try_train("run", *override.split()).assert_error(cause)
    assert list(workspace.directory.iterdir()) == []


def test_run_directories_are_never_reused(workspace, trained_runs):
    assert len({create_run_directory(workspace.directory, "lstm") for _ in range(4)}) == 4
    before = read_results(trained_runs["lstm"])
    workspace.try_train("run", f"run_dir={trained_runs['lstm']}").assert_error(
        "already contains a run"
    )
    assert read_results(trained_runs["lstm"]) == before


def test_paths_with_special_characters_need_no_escaping(workspace):
    corpus_path = workspace.write("本 [1]/it's, (a).txt", make_toy_text(50))
    result = workspace.try_train("走 1", f"data.path={corpus_path}", "model=ngram")
    assert f"rnnlab generate '{workspace.directory}/走 1'" in result.out
    assert workspace.evaluate("走 1")["test"] == pytest.approx(
        read_results(workspace.directory / "走 1")["test"]
    )


def test_evaluate_rejects_invalid_inputs(workspace, trained_runs):
    run_cli("evaluate", "run=nowhere").assert_error("no run at nowhere")
    run_cli("evaluate").assert_error("run must be given")
    corpus_path = workspace.write("a.txt", make_toy_text(80).replace("cat", "yak"))
    other = workspace.train("other", "model=ngram", f"data.path={corpus_path}")
    run_cli("evaluate", f"run={trained_runs['lstm']}", f"mix=[{other}]").assert_error(
        "another vocabulary"
    )
    workspace.write("a.txt", make_toy_text(90))
    run_cli("evaluate", f"run={other}", "data.path=a.txt").assert_error("text has changed")


def test_mixture_aligns_vocabularies_and_reloads(workspace, trained_runs):
    # The same words with other frequencies, and so other ids.
    corpus_path = workspace.write(
        "a.txt", make_toy_text(300, seed=4) + "river river river house\n" * 40 + make_toy_text(50)
    )
    other = workspace.train("other", "model=ngram", f"data.path={corpus_path}")
    vocabularies = [
        rnnlab.load(run).codec.vocabulary.words for run in (trained_runs["lstm"], other)
    ]
    assert vocabularies[0] != vocabularies[1]
    mixed = workspace.evaluate(trained_runs["lstm"], f"mix=[{other}]", "save=mixed")
    assert mixed["valid"]["perplexity"] <= read_results(trained_runs["lstm"])["valid"]["perplexity"]
    assert workspace.evaluate("mixed")["test"] == pytest.approx(mixed["test"])
    assert mixed["test"]["dynamic_perplexity"]

    def predict_next_words(run):
        return dict(rnnlab.load(run).next_words("the cats", k=100))

    first, second = mixed["mixture_weights"]
    expected = {
        word: first * probability + second * predict_next_words(other)[word]
        for word, probability in predict_next_words(trained_runs["lstm"]).items()
    }
    assert predict_next_words("mixed") == pytest.approx(expected, rel=1e-4)


def test_max_tokens_compares_with_static_model_on_same_prefix(workspace, trained_runs):
    metrics = workspace.evaluate(trained_runs["lstm"], "adapt.max_tokens=50", "adapt.lr=0")["test"]
    assert metrics["adapted_tokens"] == 50
    assert (
        metrics["dynamic_perplexity"] == metrics["comparable_perplexity"] != metrics["perplexity"]
    )


def test_adaptation_resets_at_document_boundaries(workspace, trained_runs):
    for name in ("once/a", "twice/a", "twice/b"):
        workspace.write(f"{name}.txt", "old old river\n" * 30)

    def evaluate_dynamic(directory, restart):
        overrides = [f"data.test={directory}", "adapt.lr=0.001", f"adapt.restart={restart}"]
        return workspace.evaluate(trained_runs["lstm"], *overrides)["test"]["dynamic_perplexity"]

    assert evaluate_dynamic("twice", "document") == pytest.approx(evaluate_dynamic("once", "never"))
    assert evaluate_dynamic("twice", "never") < evaluate_dynamic("once", "never")


@pytest.mark.slow
def test_max_time_before_first_validation_saves_model(workspace):
    limits = ["trainer.max_epochs=10000", "trainer.check_val_every_n_epoch=10000"]
    run = workspace.train("run", *limits, "+trainer.max_time={seconds:1}")
    results = read_results(run)
    assert read_metric_history(run, "valid/perplexity") == [
        (results["steps"], results["valid"]["perplexity"])
    ]
    assert results["test"]["perplexity"] == workspace.evaluate(run)["test"]["perplexity"]


@pytest.mark.slow
def test_evaluate_writes_ablation_and_plot(workspace, trained_runs):
    shutil.copytree(trained_runs["lstm"], "run")
    results = workspace.evaluate("run", "ablation=true", "plot=loss.png")
    perplexities = {row["method"]: row["perplexity"] for row in results["ablation"]}
    assert len(perplexities) == 10
    assert perplexities["static"] == pytest.approx(results["test"]["perplexity"])
    assert perplexities["RMS, RMS decay"] == pytest.approx(results["test"]["dynamic_perplexity"])
    assert (workspace.directory / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert read_results(workspace.directory / "run") == read_results(trained_runs["lstm"])


def test_evaluate_saves_dynamic_model_for_scoring(workspace):
    run = workspace.train("run", "trainer.max_steps=5")
    workspace.evaluate(run, "adapt=dynamic")
    corpus_path = workspace.write("a.txt", make_toy_text(9))
    assert len(run_cli("score", run, corpus_path, "--dynamic", "--json").json_rows) == 9
