"""Resuming a run that was stopped, requeued, retried or forked."""

import os
import shlex
import shutil
import signal
import socket

import pytest
import yaml

from rnnlab.system.process import get_launcher_rank
from rnnlab.training import NeuralModule
from tests.support import (
    ROOT,
    assert_identical,
    load_best_weights,
    load_checkpoint,
    make_toy_text,
    read_directory_contents,
    read_metric_history,
    read_results,
    run_cli,
    spawn_cli,
    wait_for_exit,
    wait_until,
)

SLURM = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "lm"}


@pytest.fixture
def stop_at_step_five(monkeypatch):
    """Return a function that schedules a signal for the fifth step of the next run."""
    training_step, pending_signals = NeuralModule.training_step, []

    def send_signal_and_step(self, batch, batch_idx):
        if self.global_step == 4 and pending_signals:
            os.kill(os.getpid(), pending_signals.pop())
        return training_step(self, batch, batch_idx)

    monkeypatch.setattr(NeuralModule, "training_step", send_signal_and_step)
    return pending_signals.append


@pytest.fixture
def default_sighup_handler():
    """Undo an inherited SIG_IGN, as under `nohup`, which rnnlab would leave in effect."""
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


def set_slurm_environment(monkeypatch, **overrides):
    for variable, value in (SLURM | overrides).items():
        monkeypatch.setenv(variable, value)


def run_sweep(workspace, *overrides):
    return run_cli(*workspace.build_arguments("sweep", "trainer.max_steps=4", *overrides), "-m")


def read_trial_statuses(workspace):
    files = sorted(workspace.directory.glob("sweep/*/results.json"))
    return [read_results(file.parent)["status"] for file in files]


@pytest.mark.slow
def test_resume_into_new_directory_leaves_source_unchanged(workspace):
    first = workspace.train("first", "adapt=dynamic")
    run_copy = shutil.copytree(first, workspace.directory / "copy")
    before = read_directory_contents(first)
    assert run_cli("train", "resume=first", "run_dir=second", "trainer.max_epochs=3").code == 0
    assert run_cli("train", "resume=copy", "trainer.max_epochs=3").code == 0
    assert read_directory_contents(first) == before
    fork = workspace.directory / "second"
    assert_identical(load_best_weights(fork), load_best_weights(run_copy))
    column = "valid/perplexity"
    assert read_metric_history(fork, column) == read_metric_history(run_copy, column)
    run_cli("train", "resume=first", "run_dir=copy").assert_error("already contains a run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt_run", "override", "cause"),
    [
        (lambda run: shutil.rmtree(run / "checkpoints"), "trainer.max_epochs=3", "init_from=run"),
        (lambda run: None, "trainer.max_epochs=1", "already reached 2"),
        (lambda run: None, "trainer.max_steps=5", "trainer.max_steps=5"),
        (lambda run: None, "trainer.max_time=soon", "DD:HH:MM:SS"),
        (lambda run: (run / "config.yaml").write_text(""), "trainer.max_epochs=3", "no settings"),
    ],
)
def test_invalid_resume_changes_no_files(workspace, corrupt_run, override, cause):
    run = workspace.train("run")
    corrupt_run(run)
    before = read_directory_contents(run)
    run_cli("train", "resume=run", override).assert_error(cause)
    assert read_directory_contents(run) == before


@pytest.mark.slow
def test_moved_corpus_is_accepted_via_data_path(workspace):
    corpus_path = workspace.write("old/a.txt", make_toy_text(200))
    run = workspace.train("run", f"data.path={corpus_path}", "trainer.max_epochs=1")
    (workspace.directory / "old").rename("new")
    run_cli("evaluate", "run=run", "adapt=dynamic").assert_error("if it has moved, give data.path")
    assert workspace.evaluate(run, "data.path=new/a.txt")["test"] == pytest.approx(
        read_results(run)["test"]
    )
    run_cli("train", "resume=run", f"data.path={workspace.corpus}").assert_error("text has changed")
    assert run_cli("train", "resume=run", "data.path=new/a.txt", "trainer.max_epochs=2").code == 0
    assert workspace.evaluate(run)["test"] == pytest.approx(read_results(run)["test"])


@pytest.mark.slow
@pytest.mark.usefixtures("default_sighup_handler")
@pytest.mark.parametrize("signal_number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP])
def test_scheduler_signal_saves_checkpoint_and_requeued_job_resumes(
    workspace, monkeypatch, stop_at_step_five, signal_number
):
    uninterrupted = workspace.train("uninterrupted")
    set_slurm_environment(monkeypatch)
    stop_at_step_five(signal_number)
    assert workspace.try_train("run").code == 128 + signal_number
    assert load_checkpoint(workspace.directory / "run")["global_step"] == 5
    assert sorted(path.name for path in workspace.directory.iterdir()) == ["run", "uninterrupted"]
    workspace.try_train("run", "seed=1").assert_error("already contains a run")
    assert "resuming in" in workspace.try_train("run").err
    assert_identical(
        load_best_weights(workspace.directory / "run"), load_best_weights(uninterrupted)
    )
    workspace.try_train("run").assert_error("already contains a run")


@pytest.mark.slow
def test_new_run_ignores_lightning_hpc_checkpoint(workspace, monkeypatch):
    previous = workspace.train("previous", "seed=3")
    reference = workspace.train("reference", "trainer.max_epochs=3")
    shutil.copy(previous / "checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    set_slurm_environment(monkeypatch)
    assert_identical(
        load_best_weights(workspace.train("new", "trainer.max_epochs=3")),
        load_best_weights(reference),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job_variable", "restart_variable"),
    [
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ],
)
def test_restarted_job_reuses_its_run_directory(
    workspace, monkeypatch, stop_at_step_five, job_variable, restart_variable
):
    monkeypatch.setenv(job_variable, "7")
    stop_at_step_five(signal.SIGTERM)
    assert workspace.try_train("run", "run_dir=null").code
    monkeypatch.setenv(restart_variable, "1")
    assert workspace.try_train("run", "run_dir=null").code == 0
    (run,) = workspace.directory.glob("runs/*")
    assert read_results(run)["status"] == "finished"
    monkeypatch.setenv(job_variable, "8")
    assert workspace.try_train("run", "run_dir=null").code == 0
    assert len(list(workspace.directory.glob("runs/*"))) == 2


def test_sbatch_without_srun_is_single_process(workspace, monkeypatch):
    set_slurm_environment(monkeypatch, SLURM_NTASKS="4")
    assert get_launcher_rank() is None
    assert read_results(workspace.train("run", "trainer.max_steps=2"))["status"] == "finished"


def test_printed_resume_command_quotes_run_name(workspace, stop_at_step_five):
    name = 'it\'s a "run" \\ $x'
    stop_at_step_five(signal.SIGTERM)
    command = workspace.try_train(name).err.splitlines()[-1].partition("with: ")[2]
    result = run_cli(*shlex.split(command)[1:])
    assert read_results(workspace.directory / name)["status"] == "finished"
    assert run_cli(*shlex.split(result.out.splitlines()[-1])[3:]).code == 0


def test_excessive_perplexity_is_reported_as_divergence(workspace):
    overrides = ["optimizer=sgd", "optimizer.lr=300", "trainer.gradient_clip_val=null"]
    workspace.try_train("run", *overrides, "trainer.max_steps=1").assert_error("at best")
    assert read_results(workspace.directory / "run")["status"] == "diverged"


@pytest.mark.slow
@pytest.mark.parametrize("search", [[], ["sweep.trials=2"]])
def test_resume_sweep_retries_failed_trial(workspace, search):
    # A file at this path fails the trial, as a full disk or a missing file would.
    file = workspace.write("sweep/1/model", "not a directory")
    workspace.write("sweep/sweep.json", "{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rnnlab.jobs.sweeps.sweeper.is_same_sweep", lambda *_: True)
        assert run_sweep(workspace, "model.dropout=0.1,0.2", *search).code == 0
    assert read_trial_statuses(workspace) == ["finished", "failed"]
    file.unlink()
    assert run_cli("train", "resume=sweep").code == 0
    assert read_trial_statuses(workspace) == ["finished", "finished"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model=lstm,ngram,gru"], "is a setting of model="),
        (["model=lstm,gur,rnn"], "no config model/gur"),
        (["optimizer.lr=0.1,-1"], "optimizer.lr=-1"),
        (["model.head=softmax,adaptive"], "model.tied=false"),
        (["model.dropout=interval(0,1.5)", "sweep.trials=3"], "model.dropout=1.5"),
        (["data.max_vocab=range(12,40)", "sweep.trials=3"], "do not compare"),
    ],
)
def test_invalid_trials_are_rejected_before_sweep_starts(workspace, overrides, cause):
    run_sweep(workspace, *overrides).assert_error(cause)
    assert list(workspace.directory.iterdir()) == []


@pytest.mark.slow
def test_resume_losing_trial_skips_test_split(workspace):
    assert run_sweep(workspace, "optimizer.adamw_lr=1e-9,0.01", "sweep.trials=2").code == 0
    (losing_trial,) = (
        path.parent
        for path in workspace.directory.glob("sweep/*/config.yaml")
        if not read_results(path.parent)["test"]
    )
    assert run_cli("train", f"resume={losing_trial}", "trainer.max_steps=6").code == 0
    results = read_results(losing_trial)
    assert (results["steps"], results["test"]) == (6, None)


@pytest.mark.slow
def test_search_skips_duplicate_configs(workspace):
    space = ["model.layers=range(1,3)", "model.dropout=0.1,0.2"]
    assert run_sweep(workspace, *space, "sweep.trials=9").code == 0
    configs = [
        yaml.safe_load(path.read_text())["model"]
        for path in workspace.directory.glob("sweep/*/config.yaml")
    ]
    sampled = sorted((model["layers"], model["dropout"]) for model in configs)
    assert sampled == [(1, 0.1), (1, 0.2), (2, 0.1), (2, 0.2)]


@pytest.mark.slow
def test_trial_config_starts_independent_runs(workspace):
    assert run_sweep(workspace, "model.dropout=interval(0,0.3)", "sweep.trials=1").code == 0
    before = read_directory_contents(workspace.directory / "sweep")
    arguments = ["train", "-cp", "sweep/0", "-cn", "config"]
    assert run_cli(*arguments, "-m", "seed=3,4", "run_dir=seeds").code == 0
    assert run_cli(*arguments).code == 0
    (single_run,) = workspace.directory.glob("runs/*")
    assert read_results(single_run)["test"] == read_results(workspace.directory / "sweep/0")["test"]
    assert all(read_results(workspace.directory / f"seeds/{index}")["test"] for index in (0, 1))
    assert read_directory_contents(workspace.directory / "sweep") == before


@pytest.mark.slow
def test_native_hydra_overrides_are_supported(workspace):
    arguments = workspace.build_arguments("unused", "trainer.max_steps=2", "data.max_vocab=None")
    arguments.remove(f"run_dir={workspace.directory / 'unused'}")
    space = "+hydra.sweeper.params={seed:'1,2'}"
    assert run_cli(*arguments, "-m", space, "hydra.sweep.dir=sweep").code == 0
    assert read_trial_statuses(workspace) == ["finished"] * 2
    assert run_cli(*arguments, "hydra.run.dir=here", "trainer.max_time=00:01:00:00").code == 0
    assert read_results(workspace.directory / "here")["steps"] == 2
    basic = ["-m", "hydra/sweeper=basic", "optimizer.lr=-1,0.01"]
    run_cli(*arguments, *basic).assert_error("optimizer.lr=-1")


def test_setting_of_unselected_option_names_that_option():
    run_cli("train", "model.order=3").assert_error("model=ngram")
    run_cli("train", "data.path=book.txt").assert_error("data=text")
    run_cli("train", "trainer.profiler=simple").assert_error("+trainer.profiler")


@pytest.mark.slow
def test_profiler_prints_report(workspace):
    arguments = workspace.build_arguments("run", "trainer.max_steps=2", "+trainer.profiler=simple")
    result = wait_for_exit(spawn_cli(*arguments))
    assert "FIT Profiler Report" in result.out + result.err


@pytest.mark.slow
def test_resume_sweep_requires_explicit_imports(workspace):
    file = workspace.write("marks_import.py", "")
    assert run_sweep(workspace, "seed=1,2", f"imports=[{file}]").code == 0
    run_cli("train", "resume=sweep").assert_error("give again", "marks_import.py")
    assert run_cli("train", "resume=sweep", "--import", file).code == 0


@pytest.mark.slow
def test_parallel_trials_inherit_config_directory(workspace, monkeypatch):
    # As after `pip install .`, Hydra's scan then finds the sweeper and imports it again.
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    workspace.write("mine/experiment/tiny.yaml", "# @package _global_\nmodel:\n  layers: 2\n")
    arguments = workspace.build_arguments(
        "sweep", "experiment=tiny", "seed=1,2", "trainer.max_steps=2"
    )
    result = wait_for_exit(spawn_cli(*arguments, "--config-dir", "mine", "sweep.parallel=2", "-m"))
    assert result.code == 0, result.err
    assert "layers.1.input_bias" in load_best_weights(workspace.directory / "sweep/1")


SIGNAL_CALLBACK_SOURCE = """
import os, pathlib, pytorch_lightning as pl
class Signal(pl.Callback):
    def __init__(self, number): self.number = number
    def on_train_batch_end(self, trainer, module, *_):
        with open("steps", "a") as file: print(module.seed, trainer.global_step, file=file)
        if module.seed == 1 and trainer.global_step == 3 and not os.path.exists("sent"):
            pathlib.Path("sent").touch()
            os.kill(os.getpid(), self.number)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "expected"),
    [(signal.SIGKILL, "failed"), (signal.SIGUSR2, "finished"), (signal.SIGTERM, "finished")],
)
def test_killed_submitit_trial_fails_and_preempted_trial_resumes(
    workspace, signal_number, expected
):
    workspace.write("signalling.py", SIGNAL_CALLBACK_SOURCE)
    overrides = ["imports=[signalling.py]", "hydra/launcher=submitit_local", "trainer.max_steps=6"]
    overrides += [f"+callbacks.signal={{_target_:signalling.Signal,number:{int(signal_number)}}}"]
    result = wait_for_exit(
        spawn_cli(*workspace.build_arguments("sweep", *overrides, "seed=1,2"), "-m")
    )
    assert result.code == 0, result.err
    assert read_trial_statuses(workspace) == [expected, "finished"]
    lines = (workspace.directory / "steps").read_text().splitlines()
    steps = [line for line in lines if line[0] == "1"]
    assert steps == [f"1 {step}" for step in range(1, 4 if expected == "failed" else 7)]


@pytest.mark.slow
def test_best_trial_is_tested_through_launcher(workspace):
    overrides = [
        "sweep.trials=2",
        "hydra/launcher=submitit_local",
        "trainer.max_steps=3",
        "model.dropout=0.1,0.2",
    ]
    assert wait_for_exit(spawn_cli(*workspace.build_arguments("sweep", *overrides), "-m")).code == 0
    assert len(list(workspace.directory.glob("sweep/.submitit/*/*_result.pkl"))) == 3
    trials = [read_results(workspace.directory / f"sweep/{index}") for index in (0, 1)]
    assert sum(bool(trial["test"]) for trial in trials) == 1


@pytest.mark.slow
def test_two_srun_tasks_train_and_resume_together(workspace):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job_environment = SLURM | {
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_STEP_ID": "0",
    }
    job_environment |= {"SLURM_NODEID": "0", "SLURM_NNODES": "1", "SLURM_NODELIST": "127.0.0.1"}
    job_environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    arguments = workspace.build_arguments(
        "run", "trainer.max_epochs=6", "trainer.log_every_n_steps=1"
    )

    def spawn_tasks():
        ranks = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        return [spawn_cli(*arguments, env=os.environ | job_environment | rank) for rank in ranks]

    tasks = spawn_tasks()
    wait_until(lambda: len(read_metric_history(workspace.directory / "run", "lr")) > 3, tasks[0])
    tasks[1].send_signal(signal.SIGUSR1)
    assert [wait_for_exit(task).code for task in tasks] == [128 + signal.SIGUSR1] * 2
    assert [wait_for_exit(task).code for task in spawn_tasks()] == [0, 0]
    steps = [step for step, _ in read_metric_history(workspace.directory / "run", "lr")]
    assert steps == list(range(1, read_results(workspace.directory / "run")["steps"] + 1))
