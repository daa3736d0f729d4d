"""Runs stored by released versions still open. Add a directory for each new format; edit none."""

import json
import shutil
from pathlib import Path

import pytest

import rnnlab
from tests.support import read_metric_history, read_results, run_cli, spawn_cli, wait_for_exit

FIXTURES = Path(__file__).parent / "formats"
# The runs in `2_variants` that SIGTERM stopped in the middle of their learning-rate schedule.
INTERRUPTED_RUNS = [
    "averaging",
    "feedforward",
    "fine_tuned",
    "mogrifier",
    "plateau",
    "rnn",
    "transformer",
    "translator",
]
SENTENCE = "a dog likes the river in the garden the birds like the child near the old house " * 2


@pytest.fixture(params=["1", "2"])
def expected(request, workspace):
    """Copy one format's runs into the working directory, and return their recorded values."""
    shutil.copytree(FIXTURES / request.param, workspace.directory, dirs_exist_ok=True)
    return json.loads((workspace.directory / "expected.json").read_text())


def test_stored_models_give_recorded_log_probs(expected):
    for name, log_prob in expected["log_probs"].items():
        run, _, dynamic = name.partition(" ")
        (score,) = rnnlab.load(run, dynamic=bool(dynamic)).score(expected["sentence"])
        assert score.log_prob == pytest.approx(log_prob, rel=1e-4)


@pytest.mark.slow
def test_stored_results_are_reported_and_reproduced(expected, workspace):
    rows = run_cli("report", ".", "--json", "--html", "page.html").json_rows
    assert {row["status"] for row in rows} == {"finished"}
    for run in ("lstm", "feedforward", "ngram", "mixture"):
        metrics = read_results(workspace.directory / run)["test"]
        stored = {key: value for key, value in metrics.items() if value}
        evaluated = workspace.evaluate(run)["test"]
        assert {key: evaluated[key] for key in stored} == pytest.approx(stored, rel=1e-3)


def test_stored_checkpoint_resumes(expected, workspace):
    result = run_cli("train", "resume=lstm", "trainer.max_epochs=2")
    assert result.code == 0, result.err
    perplexity = read_results(workspace.directory / "lstm")["valid"]["perplexity"]
    assert perplexity == pytest.approx(expected["resumed"], rel=1e-3)


@pytest.fixture
def expected_variants(workspace):
    """Copy the runs of `2_variants` to the working directory, and return their recorded values."""
    shutil.copytree(FIXTURES / "2_variants", workspace.directory, dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def compute_log_prob(name):
    """Return the log-probability of a fixed input, for the `name` "RUN" or "RUN dynamic"."""
    run, _, dynamic = name.partition(" ")
    predictor = rnnlab.load(run, dynamic=bool(dynamic))
    if run == "translator":
        return predictor.score_translations("one two three", "tres dos uno")[0]
    return predictor.score(SENTENCE)[0].log_prob


def read_training_summary(run):
    """Return the step count of the finished `run`, and its validation and test perplexities."""
    results = read_results(Path(run))
    assert results["status"] == "finished"
    history = read_metric_history(Path(run), "valid/perplexity")
    summary = {f"valid at step {step}": perplexity for step, perplexity in history}
    summary |= {split: (results[split] or {}).get("perplexity") for split in ("valid", "test")}
    return summary | {"steps": results["steps"]}


def collect_report_metrics():
    """Return the status and the perplexities that `report` gives for each run."""
    columns = ("status", "parameters", "valid", "test", "test_cache", "test_dynamic")
    rows = run_cli("report", ".", "--json").json_rows
    return {f"{row['run']} {column}": row[column] for row in rows for column in columns}


def generate_texts():
    """Return the translations and the caption that the runs of `2_families` generate."""
    translators = ("translator", "translator_no_attention")
    texts = {run: rnnlab.load(run).translate("one two")[0].text for run in translators}
    return texts | {"captioner": rnnlab.load("captioner").caption("photos/images/0.png")[0].text}


def test_stored_variants_give_recorded_log_probs(expected_variants):
    expected = expected_variants["log_probs"]
    assert {name: compute_log_prob(name) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_report_gives_recorded_metrics(expected_variants):
    assert collect_report_metrics() == pytest.approx(expected_variants["report"])


@pytest.mark.slow
@pytest.mark.parametrize("run", INTERRUPTED_RUNS)
def test_interrupted_run_resumes_to_recorded_perplexities(run, expected_variants):
    result = run_cli("train", f"resume={run}")
    assert result.code == 0, result.err
    assert read_training_summary(run) == pytest.approx(expected_variants["resumed"][run], rel=1e-3)


@pytest.mark.slow
def test_interrupted_grid_resumes_and_runs_remaining_trial(expected_variants):
    result = run_cli("train", "resume=grid")
    assert result.code == 0, result.err
    for run in ("grid/0", "grid/1"):
        expected = expected_variants["resumed"][run]
        assert read_training_summary(run) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_run_with_custom_cell_scores_and_resumes(expected_variants):
    # Subprocesses keep the cell out of the registry that other tests read.
    process = spawn_cli("score", "custom_cell", "--import", "custom_cell.py", "--json")
    (score,) = wait_for_exit(process, SENTENCE).json_rows
    assert score["log_prob"] == pytest.approx(expected_variants["custom_cell_log_prob"], rel=1e-4)
    result = wait_for_exit(spawn_cli("train", "resume=custom_cell", "imports=[custom_cell.py]"))
    assert result.code == 0, result.err
    expected = expected_variants["resumed"]["custom_cell"]
    assert read_training_summary("custom_cell") == pytest.approx(expected, rel=1e-3)


def test_fine_tuning_from_stored_run_gives_recorded_perplexities(expected_variants):
    data = ["data=text", "data.path=other.txt", "data.batch_size=5", "data.window=8"]
    trainer = ["trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.max_epochs=1"]
    trainer += ["optimizer.lr=0.01", "optimizer.adamw_lr=0.004"]  # the defaults of the recording
    result = run_cli("train", "init_from=base", "run_dir=new", "adapt=none", *data, *trainer)
    assert result.code == 0, result.err
    summary = read_training_summary("new")
    del summary["valid at step 0"]  # the initial weights, which were not validated then
    assert summary == pytest.approx(expected_variants["init_from"], rel=1e-3)


@pytest.mark.parametrize("run", ["base", "mixture"])
def test_dynamic_evaluation_reuses_tuning_without_corpus(run, expected_variants, workspace):
    Path("toy.txt").unlink()  # tuning again would need its training and validation splits
    metrics = workspace.evaluate(run, "adapt=dynamic", "data.test=other.txt")["test"]
    expected = expected_variants["dynamic_perplexity"][run]
    assert metrics["dynamic_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_stored_translators_and_captioner_generate_recorded_texts(workspace):
    shutil.copytree(FIXTURES / "2_families", workspace.directory, dirs_exist_ok=True)
    assert generate_texts() == json.loads(Path("expected_texts.json").read_text())


@pytest.mark.parametrize(
    "run", ["2_families/translator", "2_families/captioner", "2_variants/base"]
)
def test_evaluate_reproduces_stored_test_metrics(run, workspace):
    shutil.copytree((FIXTURES / run).parent, workspace.directory, dirs_exist_ok=True)
    stored = read_results(FIXTURES / run)["test"]
    expected = {name: value for name, value in stored.items() if isinstance(value, int | float)}
    metrics = workspace.evaluate(Path(run).name)["test"]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
