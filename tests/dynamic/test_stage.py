"""The dynamic stage: its choice of layers, its stored rule, and its refusal of unused settings."""

import shutil

import pytest

import rnnlab
from tests.support import ROOT, read_results, run_cli


@pytest.mark.slow
def test_auto_layers_selects_both_unless_rule_is_overridden(workspace, topic_run):
    results = read_results(topic_run)
    assert results["adaptation"]["layers"] == "both"
    assert results["test"]["dynamic_perplexity"] < 0.7 * results["test"]["perplexity"]
    prompt = "w7 w9 " * 40
    assert rnnlab.load(topic_run, dynamic=True).next_words(prompt, 1)[0].word in ("w7", "w9")
    run = shutil.copytree(topic_run, "run")

    def evaluate_adaptation(*overrides):
        metrics = workspace.evaluate(run, "adapt.max_tokens=50", "adapt.tune=false", *overrides)
        return metrics["adaptation"]

    for override in ("layers=all", "max_step=null", "lr=1e-4", "body_lr=0", "update=rms"):
        assert evaluate_adaptation(f"adapt.{override}")["layers"] == "all"
    assert evaluate_adaptation("adapt.layers=output", "adapt.lr=0.7")["lr"] == pytest.approx(0.7)
    result = run_cli("evaluate", f"run={run}", "adapt.layers=output", "adapt.update=sgd")
    result.assert_error("adapt.update", "adapt.layers=all")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("adapt.layers=all", "adapt=cache_dynamic"),
        ("adapt.layers=output", "adapt=dynamic"),
        ("adapt=dynamic data.valid=other.txt", "adapt=dynamic"),
    ],
)
def test_result_is_independent_of_earlier_commands(workspace, first, second):
    workspace.write("other.txt", "the old river sees a ball\n" * 30)
    run = workspace.train("run", "trainer.max_steps=20")
    expected = workspace.evaluate(shutil.copytree(run, "copy"), second)["test"]
    workspace.evaluate(run, *first.split())
    assert workspace.evaluate(run, second)["test"] == expected


def test_report_shows_only_stored_rule(workspace, trained_runs):
    run = shutil.copytree(trained_runs["lstm"], "run")
    stored = read_results(trained_runs["lstm"])
    other = workspace.evaluate(run, "adapt.update=sgd", "adapt.lr=0.5")
    assert other["test"]["dynamic_perplexity"] != stored["test"]["dynamic_perplexity"]
    (row,) = run_cli("report", run, "--json").json_rows
    assert row["test_dynamic"] == stored["test"]["dynamic_perplexity"]
    assert other["adaptation"]["rule"].startswith("sgd on all layers, lr 0.5")
    assert rnnlab.load(run).create_adapter().description.startswith(stored["adaptation"]["rule"])


@pytest.mark.parametrize("lr", ["1e3", "1e38"])
def test_diverged_adaptation_is_an_error(workspace, trained_runs, lr):
    run = shutil.copytree(trained_runs["lstm"], "run")
    overrides = [f"adapt.lr={lr}", "adapt.guard=false", "adapt.max_step=null"]
    run_cli("evaluate", f"run={run}", *overrides).assert_error("diverged", "adapt.guard")


def test_diverged_adaptation_keeps_static_results_and_stores_no_rule(workspace):
    overrides = ["adapt=dynamic", "adapt.lr=1e38", "adapt.guard=false", "adapt.max_step=null"]
    workspace.try_train("run", "trainer.max_steps=5", *overrides).assert_error("diverged")
    assert read_results(workspace.directory / "run")["test"]["perplexity"] > 1
    assert not (workspace.directory / "run/model/dynamic").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("adapt.memory=0.5", "adapt.memory"),
        ("adapt.update=sgd adapt.epsilon=0.1", "adapt.epsilon"),
        ("adapt.update=missing", "adapt.update=missing"),
        ("adapt.update_settings.beta=1", "adapt.update_settings.beta"),
        ("adapt.decay=none adapt.decay_rate=0.1", "adapt.decay_rate"),
        ("adapt.decay=none adapt.tune_decay=true", "adapt.tune_decay"),
        ("adapt.decay_rate=0.1 adapt.tune_decay=true", "adapt.tune_decay"),
        ("adapt.body_lr=0.1 adapt.tune_body=true", "adapt.tune_body"),
        ("adapt.layers=output adapt.tune_body=true", "adapt.tune_body"),
        ("adapt.layers=all adapt.output_lr=1", "adapt.output_lr"),
        ("adapt.lr=0.1 adapt.tune_tokens=50", "adapt.tune_tokens"),
        ("adapt.update=sgd adapt.decay=none adapt.statistics_batches=2", "statistics_batches"),
        ("adapt.splits=[]", "adapt.splits"),
    ],
)
def test_unused_setting_is_rejected_before_training(workspace, overrides, cause):
    workspace.try_train("run", "adapt=dynamic", *overrides.split()).assert_error(cause)
    assert not (workspace.directory / "run").exists()


@pytest.mark.slow
def test_given_values_are_kept_and_requested_searches_run(workspace, trained_runs):
    run = shutil.copytree(trained_runs["lstm"], "run")
    tuned = workspace.evaluate(run, "adapt.lr=0.001", "adapt.tune_decay=true")["adaptation"]
    assert tuned["lr"] == 0.001
    assert tuned["decay_rate"] != 0.01
    assert workspace.evaluate(run, "adapt.max_step=50")["adaptation"]["max_step"] == 50


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dynamic_output", "dynamic_all", "pointer"])
def test_rule_of_earlier_release_is_not_tuned_again(workspace, name):
    shutil.copytree(ROOT / "tests/formats/2_families", ".", dirs_exist_ok=True)
    stored, results = read_results(workspace.directory / name), workspace.evaluate(name)
    assert results["adaptation"]["is_stored"]
    expected = stored["test"]["dynamic_perplexity"]
    assert results["test"]["dynamic_perplexity"] == pytest.approx(expected, rel=1e-4)
