"""An explicit setting is used or refused: never ignored, capped or overridden."""

import random

import pytest
import yaml

from rnnlab.jobs.api import compose_config
from rnnlab.runs.run_directory import flatten_dict
from rnnlab.training import ParallelText, Schedule, TextFiles
from tests.support import (
    load_best_weights,
    load_checkpoint,
    make_toy_pairs,
    make_toy_text,
    read_metric_history,
    read_results,
    run_cli,
)

PAIRS = ["model=seq2seq", "data=parallel", "data.path=pairs", "data.source=en", "data.target=es"]


@pytest.fixture(autouse=True)
def write_pairs(workspace):
    for language, side in zip(("en", "es"), zip(*make_toy_pairs(300), strict=True), strict=True):
        workspace.write(f"pairs/all.{language}", "\n".join(side).replace("one", "Öne"))


def read_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_explicit_batch_size_is_used_on_a_small_corpus(toy_corpus):
    batch = next(iter(TextFiles(path=str(toy_corpus), batch_size=48).train_dataloader()))
    assert batch.tokens.shape == (48, 32)
    pairs = ParallelText(path="pairs", source="en", target="es", batch_size=12)
    assert 300 < max(batch.targets.numel() for batch in pairs.train_dataloader()) <= 12 * 32


def test_default_batch_size_adapts_and_is_stored(workspace):
    run = workspace.train("run", "data.batch_size", "trainer.max_steps=2")
    batch_size = read_config(run)["data"]["batch_size"]
    assert batch_size == len(load_checkpoint(run)["carried_state"][0]) < 48
    result = run_cli("train", "resume=run", "data.batch_size=null", "trainer.max_steps=3")
    assert result.code == 0, result.err
    assert read_config(run)["data"]["batch_size"] == batch_size


@pytest.mark.slow
@pytest.mark.parametrize("first", ["null", "5"])
def test_repeated_command_resumes_only_with_the_same_batch_size(workspace, first):
    run = workspace.train("run", "trainer.max_steps=2", f"data.batch_size={first}")
    results = run / "results.json"
    results.write_text(results.read_text().replace("finished", "interrupted"))
    result = workspace.try_train("run", "trainer.max_steps=2", "data.batch_size=null")
    if first == "null":
        assert (result.code, "resuming in" in result.err) == (0, True), result.err
    else:
        result.assert_error("started with data.batch_size=5")


def test_explicit_warmup_is_not_capped():
    assert Schedule(warmup_steps=49, decay_fraction=0).compute_factor(9, 100, []) == 0.2
    assert Schedule(decay_fraction=0).compute_factor(9, 100, []) == 1


def test_step_limit_is_not_capped_by_the_default_epoch_limit(workspace):
    overrides = ["data.batch_size=100", "data.window=32", "trainer.max_steps=9"]
    assert read_results(workspace.train("run", "trainer.max_epochs", *overrides))["steps"] == 9


def test_recipe_does_not_override_the_command_line():
    trainer = compose_config("experiment=ptb_pointer", "trainer.max_epochs=6").config["trainer"]
    assert (trainer["max_epochs"], trainer["max_steps"]) == (6, -1)
    assert compose_config("experiment=ptb_rnn", "model=gru").config["model"]["cell"] == "gru"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "data.window=100 data.batch_size=100",
        "data.batch_size=null data.window=100000000",
        f"{' '.join(PAIRS)} data.batch_size=1000",
        "softmax.samples=512",
        "model.head=adaptive model.tied=false softmax.samples=12",
        "trainer.accumulate_grad_batches=1000",
        "callbacks.averaging.start_epoch=3",
        "trainer.precision=16-mixed",
        "model=ngram optimizer=sgd",
        "model=ngram trainer.max_epochs=3",
        "model=ngram data.context=stream",
        "model=ngram adapt=dynamic",
        "model.projection=false model.hidden_size=20",
        "data.context=sentence model.regularizers.restart_rate=0.5",
        f"{' '.join(PAIRS)} model.attention=false model.encoder_layers=3",
        "optimizer.schedule_settings=2",
        "sweep.parallel=2",
        "hydra/launcher=submitit_slurm",
        "model.head=pointer model.head_settings.window=100000000",
        "model=transformer model.window=100000000",
        "model=feedforward model.context_size=100000000",
        "model.layers=100000000",
    ],
)
def test_setting_that_cannot_be_used_is_rejected(workspace, overrides):
    key = overrides.split()[-1].partition("=")[0]
    workspace.try_train("run", *overrides.split()).assert_error(key)
    assert not (workspace.directory / "run").exists()


ALLOCATING_CALLBACK_SOURCE = """
import pytorch_lightning as pl, torch
class Allocate(pl.Callback):
    def on_train_start(self, *_):
        torch.empty(1 << 60, dtype=torch.uint8)
"""


def test_failed_allocation_in_training_is_one_line(workspace):
    workspace.write("allocating.py", ALLOCATING_CALLBACK_SOURCE)
    result = workspace.try_train("run", "+callbacks.allocate._target_=allocating.Allocate")
    result.assert_error("out of memory", "data.batch_size")


def test_recipe_values_that_do_not_apply_are_not_rejected(workspace):
    # The recipe samples 512 words, and the toy vocabulary is smaller.
    workspace.train("run", "experiment=ptb_sprint", "trainer.max_steps=1")


@pytest.mark.slow
def test_sweep_needs_one_trial_that_uses_each_override(workspace):
    arguments = ["train", "-m", "data=text", f"data.path={workspace.corpus}", "adapt=none"]
    arguments += ["trainer.max_steps=1", "run_dir=sweep"]
    run_cli(*arguments, "model=ngram", "model.order=2,3").assert_error("trainer.max_steps")
    assert not (workspace.directory / "sweep").exists()
    result = run_cli(*arguments, "model=ngram,feedforward")
    assert result.code == 0, result.err
    statuses = [read_results(workspace.directory / f"sweep/{n}")["status"] for n in (0, 1)]
    assert statuses == ["finished", "finished"]


# They choose where a run executes or what it displays, and must not change its result.
EXECUTION_ONLY = (
    *("run_dir", "resume", "init_from", "imports", "trial", "logger.", "trainer.fast_dev_run"),
    *("trainer.accelerator", "trainer.devices", "trainer.strategy", "trainer.num_nodes"),
    *("trainer.enable_progress_bar", "trainer.log_every_n_steps", "callbacks.checkpoint."),
)
# They act only once validation gets worse, or where adaptation restarts; other tests cover them.
CONDITIONAL = (
    *("optimizer.plateau_factor", "callbacks.early_stopping.patience"),
    *("callbacks.averaging.trigger", "data.document_start"),
)
# Where the next number, or the opposite boolean, is invalid or too close to matter on toy text.
CHANGED_VALUES = {
    "adapt.name": "cache",
    "data.context": "sentence",
    "data.encoding": "latin-1",
    "data.max_length": 5,
    "data.max_vocab": 10,
    "data.min_count": 30,
    "data.tokenizer": "char",
    "data.unit": "paragraph",
    "data.bleu_tokenizer": "char",
    "model.attention_heads": 2,
    "model.cell": "gru",
    "model.head": "pointer",
    "model.prune": "[0,5]",
    "model.regularizers.restart_rate": 0.9,
    "model.restart_rate": 0.9,
    "model.window": 2,
    "optimizer.betas": "[0.5,0.5]",
    "optimizer.schedule": "cosine",
    "softmax.samples": 8,
    "trainer.gradient_clip_val": 0.001,
    "trainer.limit_train_batches": 1,
    "trainer.limit_val_batches": 1,
    "trainer.max_epochs": 1,
    "trainer.max_steps": 3,
    "trainer.max_time": "00:00:00:00",
    "trainer.precision": "bf16-mixed",
}
SHORT_TRAINING = ["data.batch_size=24", "trainer.max_epochs=2"]
BASE_RUNS = {  # each with the groups of settings that it varies
    "lstm": (SHORT_TRAINING, ("",)),
    "ngram": (
        ["model=ngram", "data.context=sentence"],
        ("model", "data", "trainer", "optimizer", "softmax", "callbacks"),
    ),
    "feedforward": (
        [*SHORT_TRAINING, "model=feedforward"],
        ("model", "data.vary", "data.shift", "data.context"),
    ),
    "transformer": (
        [*SHORT_TRAINING, "model=transformer", "optimizer=sgd"],
        ("model", "optimizer"),
    ),
    "pointer": ([*SHORT_TRAINING, "model.head=pointer"], ("model.head_settings", "softmax")),
    "seq2seq": ([*SHORT_TRAINING, *PAIRS, "model.layers=1"], ("model", "data", "softmax")),
}


def change_value(key, value):
    if key in CHANGED_VALUES:
        return CHANGED_VALUES[key]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):
        return value / 2 or 0.3
    return 0.3 if key.endswith("dropout") else 2


def describe_run(run):
    """Return what training produced: weights, the validation curve and the final metrics."""
    weights = {name: tensor.tolist() for name, tensor in load_best_weights(run).items()}
    curve, results = read_metric_history(run, "valid/perplexity"), read_results(run)
    return weights, curve, results["valid"], results["test"]


@pytest.mark.slow
@pytest.mark.parametrize("key_count", [4, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BASE_RUNS)
def test_changing_any_setting_changes_the_run_or_is_rejected(workspace, name, key_count):
    base, prefixes = BASE_RUNS[name]
    text = make_toy_text(150).replace("the river\n", "The Café\n\n")
    base = [f"data.path={workspace.write('book.txt', text)}", *base]
    run = workspace.train("base", *base)
    expected = describe_run(run)
    assert describe_run(workspace.train("repeat", *base)) == expected

    values = flatten_dict(read_config(run))
    keys = [key for key in values if key.startswith(prefixes)]
    keys = [key for key in keys if not key.startswith((*EXECUTION_ONLY, *CONDITIONAL))]
    ignored = []
    for key in random.Random(0).sample(keys, min(len(keys), key_count or len(keys))):
        value = change_value(key, values[key])
        if value == values[key]:
            continue
        result = workspace.try_train(key, *base, f"{key}={value}")
        if result.code:
            result.assert_error()
        elif describe_run(workspace.directory / key) == expected:
            ignored.append(f"{key}={value}")
    assert ignored == []
