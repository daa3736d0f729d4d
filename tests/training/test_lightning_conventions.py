"""What a Lightning and Hydra user expects of `rnnlab train` and of the public classes."""

import json
import math
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.utils import parameters_to_vector

from rnnlab import training
from rnnlab.data.corpora.base import Corpus
from rnnlab.jobs.api import compose_config
from rnnlab.jobs.config_groups import list_group_options
from rnnlab.models import RecurrentLM
from rnnlab.training import RecurrentModule, TextFiles
from tests.support import (
    MINIMAL_TRAINER_OPTIONS,
    assert_identical,
    load_checkpoint,
    read_metric_history,
    run_cli,
)

EVERY_STEP = ["trainer.log_every_n_steps=1", "trainer.max_steps=10"]
USER_CODE = """
import json, pytorch_lightning as pl, torch, rnnlab
from rnnlab.models import RecurrentLM
from rnnlab.training import RecurrentModule

class Polynomial(rnnlab.Schedule, name="power"):
    def __init__(self, power: float = 2.0):
        self.power = power

    def compute_decay(self, progress):
        return (1 - progress) ** self.power

class Halving(rnnlab.Optimizer, name="halving"):
    def __init__(self, interval: str = "step"):
        self.interval = interval

    def build(self, model):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        config = {"scheduler": scheduler, "interval": self.interval}
        return {"optimizer": optimizer, "lr_scheduler": config}

class RecordClasses(pl.Callback):
    def on_train_start(self, trainer, module):
        names = [type(item).__name__ for item in (module, trainer.datamodule, *trainer.callbacks)]
        with open("classes.json", "w") as file:
            json.dump(names, file)

class CustomModule(RecurrentModule, name="custom_module"):
    pass

class CustomLM(RecurrentLM, name="custom_lm"):
    lightning_module = "custom_module"
"""


@pytest.fixture(scope="session")
def imports(tmp_path_factory):
    path = tmp_path_factory.mktemp("user_code") / "conventions.py"
    path.write_text(USER_CODE)
    return f"imports=[{path}]"


def read_learning_rates(run):
    return [value for _, value in read_metric_history(run, "lr")]


def fit_module(toy_corpus, *callbacks, **options):
    data = TextFiles(path=str(toy_corpus), batch_size=4)
    module = RecurrentModule(RecurrentLM(data.vocab_size, embedding_size=8, hidden_size=8))
    pl.Trainer(**MINIMAL_TRAINER_OPTIONS, **options, callbacks=list(callbacks)).fit(module, data)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "module_name"),
    [
        ("gru", "RecurrentModule"),
        ("transformer", "TransformerModule"),
        ("feedforward", "FeedForwardModule"),
        ("ngram", "NgramModule"),
        ("custom_lm", "CustomModule"),
    ],
)
def test_train_builds_public_classes(workspace, imports, model, module_name):
    callback = "+callbacks.classes._target_=conventions.RecordClasses"
    training_overrides = ["adapt"] if model == "ngram" else ["trainer.max_steps=1", "adapt=cache"]
    workspace.train("run", imports, callback, f"model={model}", *training_overrides)
    module, datamodule, *callbacks = json.loads(Path("classes.json").read_text())
    assert (module, datamodule) == (module_name, "TextFiles")
    assert {"BestModel", "DynamicEvaluation"} <= set(callbacks)
    assert callbacks.count("PerplexityLogger") == (model != "ngram")


def test_every_built_in_corpus_has_a_datamodule():
    corpora = {name for name, cls in Corpus.get_registry().items() if cls.is_built_in()}
    assert corpora == set(training.CorpusDataModule.get_registry())
    assert training.WikiText2().data.values == compose_config("data=wikitext2").config["data"]


def test_datamodule_builds_loaders_without_trainer(toy_corpus):
    data = TextFiles(path=str(toy_corpus), batch_size=4, window=8)
    assert next(iter(data.train_dataloader())).tokens.shape == (4, 8)
    target_count = sum(len(batch.counted_targets) for batch in data.val_dataloader())
    assert target_count == len(data.data.corpus.valid)


def test_dynamic_evaluation_callback_works_under_stock_trainer(toy_corpus):
    callback = training.DynamicEvaluation()
    module = fit_module(toy_corpus, callback, max_epochs=1)
    assert callback.results["valid"]["perplexity"] == pytest.approx(
        module.validation_perplexities[-1]
    )
    assert callback.results["test"]["dynamic_perplexity"] < callback.results["test"]["perplexity"]


@pytest.mark.parametrize(
    "overrides", [["+trainer.fast_dev_run=3"], ["debug=fast_dev_run", "model=ngram"]]
)
def test_fast_dev_run_succeeds_and_saves_nothing(workspace, overrides):
    result = workspace.try_train("run", *overrides)
    assert result.code == 0, result.err
    assert "nothing was saved" in result.err
    assert not list(workspace.directory.iterdir())


def test_fast_dev_run_limits_the_steps(workspace):
    assert "step 3/3" in workspace.try_train("run", "trainer.fast_dev_run=3").err


def test_fast_dev_run_cannot_resume(workspace):
    run = workspace.train("run", "trainer.max_steps=1")
    run_cli("train", f"resume={run}", "trainer.fast_dev_run=true").assert_error("fast_dev_run")


@pytest.mark.slow
@pytest.mark.parametrize("option", sorted(set(list_group_options("train")["debug"])))
def test_debug_option_trains(workspace, option):
    result = workspace.try_train("run", f"debug={option}", "trainer.max_steps=2")
    assert result.code == 0, result.err


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_cosine_schedule_spans_all_steps(workspace, optimizer):
    schedule = ["optimizer.schedule=cosine", "optimizer.warmup_steps=0", "optimizer.lr=0.01"]
    run = workspace.train("run", f"optimizer={optimizer}", *schedule, *EVERY_STEP)
    expected = [0.01 * (1 + math.cos(math.pi * step / 10)) / 2 for step in range(10)]
    assert read_learning_rates(run) == pytest.approx(expected)


def test_custom_schedule_takes_settings_and_resumes(workspace, imports):
    schedule = ["optimizer.schedule=power", "optimizer.schedule_settings.power=3"]
    run = workspace.train("run", imports, *schedule, "optimizer.decay_fraction=0.5", *EVERY_STEP)
    expected = [0.02 * min(1, 2 - step / 5) ** 3 for step in range(10)]
    assert read_learning_rates(run) == pytest.approx(expected)
    assert run_cli("train", imports, f"resume={run}", "trainer.max_steps=20").code == 0
    assert read_learning_rates(run)[-1] == pytest.approx(0.02 * 0.1**3)


def test_schedule_built_in_python_has_command_line_defaults():
    assert training.CosineSchedule(warmup_steps=0).compute_factor(5, 10, []) == pytest.approx(0.5)
    assert training.Schedule(warmup_steps=0).compute_factor(3, 10, []) == pytest.approx(1)


def test_schedule_without_decay_phase_is_rejected(workspace):
    result = workspace.try_train("run", "optimizer.schedule=cosine", "optimizer.decay_fraction=0")
    result.assert_error("optimizer.decay_fraction")


def test_unknown_schedule_lists_the_choices(workspace):
    workspace.try_train("run", "optimizer.schedule=cosin").assert_error("'cosine'")


def test_optimizer_scheduler_sets_the_rate(workspace, imports):
    run = workspace.train("run", imports, "optimizer=halving", *EVERY_STEP)
    assert read_learning_rates(run) == pytest.approx([0.5**step for step in range(10)])


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["trainer.max_steps=3", "trainer.max_epochs=1"])
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_optimizer_scheduler_resumes_exactly(workspace, imports, interval, stop):
    overrides = [imports, "optimizer=halving", f"optimizer.interval={interval}"]
    overrides += ["trainer.limit_train_batches=5"]
    expected = load_checkpoint(workspace.train("whole", *overrides, "trainer.max_epochs=3"))
    run = workspace.train("stopped", *overrides, stop)
    limits = ["trainer.max_steps=-1", "trainer.max_epochs=3"]
    assert run_cli("train", imports, f"resume={run}", *limits).code == 0
    assert_identical(load_checkpoint(run)["state_dict"], expected["state_dict"])


def test_optimizer_scheduler_conflicts_with_schedule_settings(workspace, imports):
    result = workspace.try_train("run", imports, "optimizer=halving", "optimizer.schedule=cosine")
    result.assert_error("lr_scheduler", "optimizer.schedule")


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step"])
def test_learning_rate_from_callback_is_kept(toy_corpus, hook):
    snapshots = []

    def stop_learning(trainer, module, *_):
        if trainer.global_step == 3:
            snapshots.append(parameters_to_vector(module.parameters()).detach())
            for group in trainer.optimizers[0].param_groups:
                group["lr"] = 0.0

    callback = pl.callbacks.LambdaCallback(**{hook: stop_learning})
    module = fit_module(toy_corpus, callback, max_steps=8)
    assert torch.equal(parameters_to_vector(module.parameters()), snapshots[0])


def test_auxiliary_loss_is_logged_only_if_present(workspace):
    penalty = "model.regularizers.activation_penalty"
    first_losses = [
        read_metric_history(
            workspace.train(f"run{weight}", f"{penalty}={weight}", *EVERY_STEP),
            "train/auxiliary_loss",
        )[0][1]
        for weight in (1, 3)
    ]
    assert first_losses[1] == pytest.approx(3 * first_losses[0])
    assert first_losses[0] > 0
    assert "auxiliary" not in (workspace.train("plain", *EVERY_STEP) / "metrics.csv").read_text()


@pytest.mark.parametrize("prefix", ["", "+"])
@pytest.mark.parametrize(
    ("model", "old", "new"),
    [("lstm", "block_size", "mlp_size"), ("transformer", "hidden_size", "feedforward_size")],
)
def test_renamed_setting_names_its_replacement(workspace, model, old, new, prefix):
    result = workspace.try_train("run", f"model={model}", f"{prefix}model.{old}=8")
    result.assert_error(f"model.{old} was renamed; set model.{new}")
