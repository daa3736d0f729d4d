"""Grid sweeps and hyperparameter searches."""

import shlex
import signal

import pytest
import yaml

from rnnlab.evaluation.metrics import SplitPerplexities
from rnnlab.training.callbacks.selection import open_study
from rnnlab.training.modules import base
from tests.support import (
    ROOT,
    has_session_exited,
    read_metric_history,
    read_results,
    run_cli,
    spawn_cli,
    train_toy_translator,
    wait_for_exit,
    wait_until,
)

SEARCH = ["optimizer.lr=tag(log,interval(0.001,0.1))", "model.layers=range(1,3)", "sweep.trials=6"]


def run_sweep(workspace, *overrides):
    return run_cli(*workspace.build_arguments("sweep", "trainer.max_steps=12", *overrides), "-m")


def read_trial_results(workspace):
    files = sorted(workspace.directory.glob("sweep/*/results.json"))
    return [read_results(file.parent) for file in files]


def read_setting(run, group, key):
    return yaml.safe_load((run / "config.yaml").read_text())[group][key]


def mock_validation(monkeypatch, curves):
    """Make successive trials report the validation perplexities in `curves`."""
    values = iter([value for curve in curves for value in curve])

    class MockPerplexities(SplitPerplexities):
        def pop_metrics(self):
            return dict.fromkeys(("perplexity", "known_perplexity"), float(next(values)))

    monkeypatch.setattr(base, "SplitPerplexities", MockPerplexities)


@pytest.mark.slow
def test_grid_tests_every_trial_and_selects_best_config_across_seeds(workspace):
    result = run_sweep(workspace, "optimizer.lr=0.00001,0.03", "seed=0,1")
    assert all(trial["test"]["perplexity"] for trial in read_trial_results(workspace))
    best_config, command = (line.partition(": ")[2] for line in result.out.splitlines()[-2:])
    assert best_config == "optimizer.lr=0.03, over 2 seeds"
    assert run_cli(*shlex.split(command)[1:], "run_dir=again").code == 0
    repeated = [read_results(workspace.directory / f"again/{index}")["test"] for index in (0, 1)]
    assert repeated == [trial["test"] for trial in read_trial_results(workspace)[2:]]
    best, _ = run_cli("report", "sweep", "again", "--json").json_rows
    assert (best["seeds"], best["test_seeds"]) == (2, 2)


@pytest.mark.slow
def test_search_optimizes_bleu(workspace):
    train_toy_translator(workspace, "first", "trainer.max_steps=1")
    space = ["sweep.objective=bleu", "sweep.trials=2", "trainer.max_steps=5,150"]
    result = run_cli("train", "-m", "-cp", "first", "-cn", "config", *space, "run_dir=sweep")
    assert result.out.endswith("trainer.max_steps=150\n"), result.err
    worse, better = sorted(read_trial_results(workspace), key=lambda trial: trial["valid"]["bleu"])
    assert (worse["test"], better["steps"]) == (None, 150)
    assert open_study("sweep/study.db").best_params == {"trainer.max_steps": "150"}
    run_sweep(workspace, "seed=0,1", "sweep.objective=bleu", "run_dir=b").assert_error(
        "data=parallel"
    )


def test_best_trial_is_selected_by_minimum_validation_perplexity(workspace, monkeypatch):
    mock_validation(monkeypatch, [(120, 100, 130), (125, 115, 110)])
    result = run_sweep(workspace, "model.dropout=0.1,0.2", "trainer.val_check_interval=4")
    assert [trial["valid"]["perplexity"] for trial in read_trial_results(workspace)] == [100, 110]
    assert result.out.endswith("model.dropout=0.1\n")


@pytest.mark.slow
def test_sweep_optimizes_dynamic_perplexity(workspace):
    overrides = ["adapt=dynamic", "adapt.lr=0,0.0005", "sweep.objective=dynamic"]
    assert run_sweep(workspace, *overrides).code == 0
    static, adapted = read_trial_results(workspace)
    assert adapted["valid"]["dynamic_perplexity"] < static["valid"]["dynamic_perplexity"]
    assert adapted["test"]["dynamic_perplexity"]


@pytest.mark.slow
def test_failed_trials_are_listed_and_do_not_stop_sweep(workspace):
    common = ["optimizer=sgd", "trainer.gradient_clip_val=null"]
    result = run_sweep(
        workspace, *common, f"data.test={workspace.corpus},missing.txt", "optimizer.lr=1e38,1"
    )
    assert result.code == 0
    statuses = [trial["status"] for trial in read_trial_results(workspace)]
    assert statuses == ["diverged", "finished", "failed", "failed"]
    assert "diverged: the" in result.out
    assert "missing.txt does not exist" in result.out
    run_sweep(workspace, *common, "optimizer.lr=1e38,2e38", "run_dir=diverged").assert_error(
        "no trial"
    )


@pytest.mark.slow
def test_search_prunes_resumes_and_rejects_changed_space(workspace, monkeypatch):
    mock_validation(monkeypatch, [(50, 40, 30)] * 3 + [(90,), (45, 35, 20), (80,), (70,)])
    assert run_sweep(workspace, *SEARCH, "trainer.val_check_interval=4").code == 0
    statuses = [trial["status"] for trial in read_trial_results(workspace)]
    assert statuses[3:] == ["pruned", "finished", "pruned"]
    assert run_sweep(workspace, *SEARCH, "trainer.val_check_interval=4", "sweep.trials=7").code == 0
    is_tested = [trial["test"] is not None for trial in read_trial_results(workspace)]
    assert is_tested == [False] * 4 + [True, False, False]
    runs = [workspace.directory / f"sweep/{index}" for index in range(7)]
    assert len({read_setting(run, "optimizer", "lr") for run in runs}) == 7
    run_sweep(
        workspace, *SEARCH, "trainer.val_check_interval=4", "model.layers=range(1,4)"
    ).assert_error("another search space")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.dropuot=0.1,0.2"], "did you mean"),
        (["model.dropout=interval(0,0.5)"], "set sweep.trials"),
        (["sweep.trials=3"], "something to search"),
        (["seed=1,2", "sweep.objective=test"], "sweep.objective"),
    ],
)
def test_invalid_sweep_is_rejected(workspace, overrides, cause):
    run_sweep(workspace, *overrides).assert_error(cause)
    assert list(workspace.directory.iterdir()) == []


def test_sweep_under_torchrun_is_rejected(workspace, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    run_sweep(workspace, "seed=1,2").assert_error("every rank")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "feedforward"])
def test_builtin_search_spaces_run(workspace, name):
    assert run_sweep(workspace, f"sweep={name}", f"model={name}", "sweep.trials=2").code == 0
    runs = [workspace.directory / f"sweep/{index}" for index in (0, 1)]
    assert len({read_setting(run, "model", "dropout") for run in runs}) == 2


@pytest.mark.slow
def test_wandb_sweep_values_reach_config(workspace):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    definition = yaml.safe_load((ROOT / "conf/sweep/wandb/lstm.yaml").read_text())
    sampled = {
        key: {"value": (spec.get("values") or [spec.get("max")])[-1]}
        for key, spec in definition["parameters"].items()
    }
    assert definition["command"][-1] == "${args_no_hyphens}"
    arguments = create_sweep_command_args({"args": sampled})["args_no_hyphens"]
    fixed = [
        argument
        for argument in definition["command"]
        if "=" in argument and argument != "logger=wandb"
    ]
    run = workspace.train("run", "trainer.max_steps=1", *fixed, *arguments)
    assert {key: {"value": read_setting(run, *key.split("."))} for key in sampled} == sampled
    assert read_results(run)["test"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "parallel"), [(signal.SIGKILL, 1), (signal.SIGTERM, 2)])
def test_interrupted_search_resumes_to_requested_trial_count(workspace, signal_number, parallel):
    overrides = [
        *SEARCH,
        f"sweep.parallel={parallel}",
        "trainer.max_epochs=3",
        "trainer.log_every_n_steps=1",
    ]
    process = spawn_cli(*workspace.build_arguments("sweep", *overrides), "-m")
    wait_until(lambda: read_metric_history(workspace.directory / "sweep/3", "lr"), process)
    learning_rate = read_setting(workspace.directory / "sweep/3", "optimizer", "lr")
    process.send_signal(signal_number)
    assert wait_for_exit(process).code != 0
    assert has_session_exited(process)
    assert read_trial_results(workspace)[3]["status"] in ("running", "interrupted")
    result = run_cli(*workspace.build_arguments("sweep", *overrides), "-m")
    assert result.code == 0, result.err
    assert {trial["status"] for trial in read_trial_results(workspace)} <= {"finished", "pruned"}
    study = open_study("sweep/study.db")
    assert [trial.state.is_finished() for trial in study.trials] == [True] * 6
    assert len(read_trial_results(workspace)) == 6
    assert read_setting(workspace.directory / "sweep/3", "optimizer", "lr") == learning_rate


@pytest.mark.slow
def test_sweep_runs_with_submitit_local_executor(workspace):
    overrides = ["trainer.max_steps=3", "seed=1,2", "hydra/launcher=submitit_local"]
    result = wait_for_exit(spawn_cli(*workspace.build_arguments("sweep", *overrides), "-m"))
    assert result.code == 0, result.err
    assert [trial["test"]["perplexity"] > 1 for trial in read_trial_results(workspace)] == [
        True,
        True,
    ]
    assert (workspace.directory / "sweep/.submitit").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.dropout=tag(log,interval(0,0.5))", "sweep.trials=2"], "must start above 0"),
        (["model.dropout=interval(0.5,0.1)", "sweep.trials=2"], "start is above its end"),
        (["model.layers=tag(log,range(1,4))", "sweep.trials=2"], "only tag(log,interval())"),
        (["seed=range(0,100000000)"], "over 100,000 values"),
        (["seed=1,2", "sweep.objective=dynamic"], "needs adapt=dynamic"),
        (["seed=1,2", "sweep.objective=dynamic", "adapt=cache"], "got adapt=cache"),
    ],
)
def test_invalid_space_or_objective_is_rejected_before_any_trial(workspace, overrides, cause):
    run_sweep(workspace, *overrides).assert_error(cause)
    assert not (workspace.directory / "sweep").exists()


def test_slurm_launcher_config_requests_resources_and_requeues(workspace):
    result = run_cli("train", "hydra/launcher=slurm", "--cfg=hydra")
    launcher = yaml.safe_load(result.out)["hydra"]["launcher"]
    assert launcher["_target_"].endswith("SlurmLauncher")
    assert launcher["gpus_per_node"] == 1
    assert launcher["max_num_timeout"] > 0


TIMEOUT_CALLBACK_SOURCE = """
import os, signal, pytorch_lightning as pl
class Timeout(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if module.seed == 1 and trainer.global_step == 3:
            os.kill(os.getpid(), signal.SIGUSR2)
"""


@pytest.mark.slow
def test_timed_out_trial_is_interrupted_and_no_best_trial_is_named(workspace):
    # submitit takes its signal for a timeout within ten minutes of the limit.
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10"]
    launcher += ["+hydra.launcher.max_num_timeout=0"]
    workspace.write("timeout.py", TIMEOUT_CALLBACK_SOURCE)
    callback = ["imports=[timeout.py]", "+callbacks.timeout._target_=timeout.Timeout"]
    overrides = [*launcher, *callback, "trainer.max_steps=6", "seed=1,2"]
    arguments = workspace.build_arguments("sweep", *overrides)
    result = wait_for_exit(spawn_cli(*arguments, "-m"))
    result.assert_error("trials [0] reached the job's time limit")
    assert "Best trial" not in result.out
    assert [trial["status"] for trial in read_trial_results(workspace)] == [
        "interrupted",
        "finished",
    ]
    result = run_cli(*(argument for argument in arguments if argument not in launcher), "-m")
    assert "Best trial" in result.out, result.err
    assert [trial["steps"] for trial in read_trial_results(workspace)] == [6, 6]
