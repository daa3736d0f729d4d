"""Checkpoints survive signals, kills and full disks."""

import functools
import os
import resource
import signal

import pytest

from rnnlab.evaluation.evaluator import Evaluator
from rnnlab.training import LanguageModelModule, NeuralModule
from tests.support import (
    assert_identical,
    load_best_weights,
    load_checkpoint,
    read_metric_history,
    read_results,
    run_cli,
    spawn_cli,
    wait_for_exit,
    wait_until,
)

ALL_STATEFUL_FEATURES = [
    "model=awd_lstm",
    "model.layers=2",
    "softmax.samples=12",
    "optimizer.plateau_factor=0.5",
    "trainer.max_epochs=4",
    "trainer.limit_train_batches=6",
    "trainer.val_check_interval=3",
    "callbacks.averaging.start_epoch=2",
    "trainer.log_every_n_steps=1",
]
LONG_RUN = ["trainer.max_epochs=8", "trainer.log_every_n_steps=1"]


def assert_same_run(first, second):
    for key in ("state_dict", "global_step", "validations"):
        assert_identical(load_checkpoint(first)[key], load_checkpoint(second)[key])
    assert_identical(load_best_weights(first), load_best_weights(second))
    for column in ("train/perplexity", "valid/perplexity", "lr", "epoch"):
        assert read_metric_history(first, column) == read_metric_history(second, column)
    assert read_results(first)["test"] == read_results(second)["test"]


def patch_to_send_sigterm(monkeypatch, cls, method, condition):
    original = getattr(cls, method)

    def send_signal_and_call(self, *arguments):
        if condition(self):
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *arguments)

    monkeypatch.setattr(cls, method, functools.wraps(original)(send_signal_and_call))


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ALL_STATEFUL_FEATURES,
        [
            "model=feedforward",
            "trainer.max_steps=20",
            "trainer.accumulate_grad_batches=3",
            "trainer.limit_train_batches=20",
            "trainer.log_every_n_steps=1",
        ],
    ],
)
def test_resume_after_every_step_matches_uninterrupted_run(workspace, monkeypatch, overrides):
    uninterrupted = workspace.train("uninterrupted", *overrides)
    patch_to_send_sigterm(monkeypatch, NeuralModule, "training_step", lambda module: True)
    result, launch_count = workspace.try_train("resumed", *overrides), 1
    while result.code:
        assert result.code == 128 + signal.SIGTERM, result.err
        assert load_checkpoint(workspace.directory / "resumed")["global_step"] == launch_count
        result, launch_count = run_cli("train", "resume=resumed"), launch_count + 1
    assert launch_count == read_results(uninterrupted)["steps"] + 1
    assert_same_run(uninterrupted, workspace.directory / "resumed")


@pytest.mark.slow
def test_best_model_from_before_interruption_is_tested(workspace, monkeypatch):
    valid = workspace.write("valid.txt", "ball ball ball ball\n" * 5)
    with monkeypatch.context() as patch:
        patch_to_send_sigterm(
            patch, LanguageModelModule, "validation_step", lambda module: module.current_epoch == 1
        )
        assert workspace.try_train(
            "run", f"data.valid={valid}", f"data.test={valid}", "trainer.max_epochs=3"
        ).code
    assert run_cli("train", "resume=run").code == 0
    first, *later = (
        value for _, value in read_metric_history(workspace.directory / "run", "valid/perplexity")
    )
    assert len(later) == 2
    assert read_results(workspace.directory / "run")["test"]["perplexity"] == pytest.approx(first)
    assert first < min(later)


@pytest.mark.slow
def test_resume_in_dynamic_stage_does_not_retrain(workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch_to_send_sigterm(patch, Evaluator, "run_stage", lambda _: True)
        assert "resume=" in workspace.try_train("run", "adapt=dynamic").err
    assert read_results(workspace.directory / "run")["status"] == "interrupted"
    monkeypatch.setattr(NeuralModule, "training_step", lambda self, batch, batch_idx: 1 / 0)
    assert run_cli("train", "resume=run").code == 0
    assert read_results(workspace.directory / "run")["test"]["dynamic_perplexity"]


@pytest.mark.slow
def test_finished_run_can_be_extended_but_not_reconfigured(workspace):
    constant_lr = ["optimizer=sgd", "optimizer.lr=3", "trainer.log_every_n_steps=1"]
    uninterrupted = workspace.train("uninterrupted", *constant_lr, "trainer.max_steps=20")
    extended = workspace.train("extended", *constant_lr, "trainer.max_steps=7")
    run_cli("train", "resume=extended", "model.dropout=0.5").assert_error(
        "keeps its model settings"
    )
    assert run_cli("train", "resume=extended", "trainer.max_steps=20").code == 0
    assert_identical(
        load_checkpoint(uninterrupted)["state_dict"], load_checkpoint(extended)["state_dict"]
    )
    workspace.write("extended/checkpoints/last.ckpt", "truncated")
    run_cli("train", "resume=extended").assert_error("damaged")


@pytest.mark.slow
@pytest.mark.parametrize(
    "signal_number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_signaled_process_resumes_exactly(workspace, signal_number):
    # Saving at every step makes it likely that SIGKILL arrives during a save.
    run = workspace.directory / "run"
    save_interval = (
        f"callbacks.checkpoint.every_minutes={0 if signal_number == signal.SIGKILL else 5}"
    )
    process = spawn_cli(*workspace.build_arguments("run", *LONG_RUN, save_interval))
    wait_until(lambda: len(read_metric_history(run, "lr")) > 7, process)
    process.send_signal(signal.SIGSTOP)
    run_cli("train", f"resume={run}").assert_error("another process")
    process.send_signal(signal_number)
    process.send_signal(signal.SIGCONT)
    result = wait_for_exit(process)
    if signal_number != signal.SIGKILL:
        assert result.code == 128 + signal_number
        assert result.err.endswith(f"rnnlab train resume={run}\n")
        assert "Traceback" not in result.err
    assert run_cli("train", f"resume={run}", "callbacks.checkpoint.every_minutes=5").code == 0
    assert_same_run(workspace.train("uninterrupted", *LONG_RUN), run)


def test_failed_save_reports_error_and_keeps_previous_checkpoint(workspace):
    run = workspace.train("run", "trainer.max_steps=5")
    file = run / "checkpoints/last.ckpt"
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) * 3 // 4, limits[1]))
    try:
        result = run_cli("train", f"resume={run}", "trainer.max_steps=9")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result.assert_error("cannot write", "last.ckpt")
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]
    assert read_results(run)["status"] == "failed"
