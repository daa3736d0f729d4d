"""A stored run of every family opens, scores and resumes as it did in the release that wrote it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import rnnlab
from rnnlab.training import FeedForwardModule, RecurrentModule, TransformerModule
from tests.support import read_directory_contents, read_results, run_cli

FIXTURES = Path(__file__).parent / "formats/2_families"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SENTENCE = "a dog likes the river in the garden the birds like the child near the old house " * 2


def collect_outputs(run):
    """Return the log-probabilities from the static and tuned models of `run`."""
    predictor = rnnlab.load(run)
    if run == "captioner":
        return [predictor.caption("photos/images/0.png")[0].log_prob]
    if run.startswith("translator"):
        scores = predictor.score_translations("one two three", "tres dos uno")
        return [*scores, predictor.translate("one two")[0].log_prob]
    is_tuned = Path(run, "model/dynamic").exists()
    predictors = [predictor, rnnlab.load(run, dynamic=True)] if is_tuned else [predictor]
    return [predictor.score(SENTENCE)[0].log_prob for predictor in predictors]


def resume_run(run):
    """Return the validation perplexity after a second epoch."""
    result = run_cli("train", f"resume={run}", "trainer.max_epochs=2", "adapt=none")
    assert result.code == 0, result.err
    return read_results(Path(run))["valid"]["perplexity"]


@pytest.fixture(autouse=True)
def copy_fixtures(workspace):
    shutil.copytree(FIXTURES, workspace.directory, dirs_exist_ok=True)


@pytest.mark.parametrize("run", EXPECTED["outputs"])
def test_stored_model_gives_recorded_log_probs(run):
    assert collect_outputs(run) == pytest.approx(EXPECTED["outputs"][run], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("run", EXPECTED["resumed"])
def test_stored_checkpoint_resumes_to_recorded_perplexity(run):
    assert resume_run(run) == pytest.approx(EXPECTED["resumed"][run], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["dynamic_all", "dynamic_output", "pointer", "mixture"])
def test_evaluate_reuses_stored_tuning(run, workspace):
    # Tuning again would choose another learning rate, or need the statistics of the training text.
    files, stored = read_directory_contents(Path(run, "model")), read_results(Path(run))["test"]
    tuned_model = Path(run, "model/dynamic/model.json")
    evaluated = workspace.evaluate(run)["test"]
    assert evaluated["dynamic_perplexity"] == pytest.approx(stored["dynamic_perplexity"], rel=1e-4)
    assert read_directory_contents(Path(run, "model")) == files
    assert tuned_model.exists()
    Path("toy.txt").rename("moved.txt")
    assert workspace.evaluate(run, "data.test=moved.txt")["test"]["dynamic_perplexity"] > 1


@pytest.mark.slow
def test_stored_search_continues_with_more_trials():
    finished_trial = read_directory_contents(Path("search/0/model"))
    result = run_cli("train", "resume=search", "sweep.trials=3")
    assert result.code == 0, result.err
    assert read_directory_contents(Path("search/0/model")) == finished_trial
    assert read_results(Path("search/2"))["status"] == "finished"
    assert len(run_cli("report", "search", "--json").json_rows) == 3


@pytest.mark.parametrize(
    ("run", "module_class"),
    [
        ("pointer", RecurrentModule),
        ("transformer", TransformerModule),
        ("feedforward", FeedForwardModule),
    ],
)
def test_stored_checkpoint_loads_into_public_module(run, module_class):
    module = module_class.load_from_checkpoint(f"{run}/checkpoints/last.ckpt", map_location="cpu")
    assert torch.equal(module.model.embedding, rnnlab.load(run).model.embedding)


def test_report_reads_every_stored_run():
    rows = run_cli("report", ".", "--json").json_rows
    assert {row["status"] for row in rows} == {"finished"}
    assert sum(row["seeds"] for row in rows) == len(EXPECTED["outputs"]) + 2
