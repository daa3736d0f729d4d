"""Custom classes that a user imports from their files."""

import ast
import json
import runpy
import shutil
import sys
from importlib import import_module

import pytest
import torch
import yaml
from torch.testing import assert_close

import rnnlab
from rnnlab.dynamic.all_layers import Dynamic
from rnnlab.dynamic.rules import Rule
from rnnlab.models import CachedLM, LanguageModel, RecurrentLM, Regularizers
from rnnlab.models.cells import LSTM
from rnnlab.models.heads import SoftmaxHead
from rnnlab.system.user_imports import import_user_code
from rnnlab.testing import check_model
from tests.support import (
    ROOT,
    VOCAB_SIZE,
    assert_identical,
    build_recurrent_model,
    load_best_weights,
    make_approx_metrics,
    make_random_ids,
    read_metric_history,
    read_results,
    run_cli,
    spawn_cli,
    wait_for_exit,
)

EXAMPLES = ROOT / "examples"
USER_CODE = ROOT / "tests/user_code/everything.py"
ALL_CUSTOM_OVERRIDES = [
    f"imports=[{USER_CODE}]",
    *("model=scaled", "model.scale=1.5", "model.cell=leaky", "model.cell_settings.leak=0.9"),
    *("model.head=recency", "+model.head_settings.decay=0.3"),
    *("data.tokenizer=pieces", "data.tokenizer_settings.length=3"),
    *("optimizer=rms", "optimizer.alpha=0.95"),
    *("+callbacks.norm._target_=everything.WeightNorm", "+callbacks.norm.key=size"),
]


@pytest.fixture(autouse=True, scope="module")
def import_custom_classes():
    import_user_code(map(str, [USER_CODE, *EXAMPLES.glob("own_*.py")]))


def build_registered_model(name, **settings):
    return LanguageModel.get_class(name, "model")(VOCAB_SIZE, **settings)


def set_context(model, context):
    model.context = context
    return model


MODELS = {
    "mgu": lambda: build_recurrent_model(cell="mgu", layers=2, dropout=0.3),
    "leaky": lambda: build_recurrent_model(
        cell="leaky", regularizers=Regularizers(weight_dropout=0.3)
    ),
    "mos": lambda: build_recurrent_model(head="mos", head_settings={"components": 2}),
    "recency": lambda: build_recurrent_model(
        head="recency", regularizers=Regularizers(restart_rate=0.5)
    ),
    "gated_conv": lambda: build_registered_model("gated_conv", width=6),
    "scaled": lambda: build_registered_model("scaled", embedding_size=6, hidden_size=7, cell="gru"),
}


@pytest.mark.slow
@pytest.mark.parametrize("context", ["stream", "sentence"])
@pytest.mark.parametrize("name", MODELS)
def test_custom_models_pass_contract_checks_with_and_without_wrappers(name, context):
    model = set_context(MODELS[name](), context)
    check_model(model)
    check_model(Dynamic(CachedLM(model, 5, 0.5, 0.2), Rule(lr=0.01, segment=3)))


@pytest.mark.parametrize("name", MODELS)
def test_custom_models_train_under_bfloat16(name):
    model, tokens = MODELS[name]().train(), make_random_ids(2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(tokens, tokens, model.initial_state(2))
    loss.objective.backward()
    assert model.embedding.grad.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "overrides"),
    [
        ("own_cell.py", "model=mgu model.cell_settings.gate_bias=-1"),
        ("own_head.py", "model.head=mos model.head_settings.components=2"),
        ("own_model.py", "model=gated_conv model.width=16 data.context=sentence"),
    ],
)
def test_examples_learn_and_adapt(workspace, file, overrides):
    arguments = workspace.build_arguments(
        "run", f"imports=[{EXAMPLES / file}]", *overrides.split(), "adapt=dynamic"
    )
    if "gated_conv" in overrides:
        arguments = [argument for argument in arguments if not argument.endswith("_size=16")]
    assert run_cli(*arguments).code == 0
    results = read_results(workspace.directory / "run")
    assert results["context"] == ("sentence" if "sentence" in overrides else "stream")
    assert results["test"]["dynamic_perplexity"] < 1.02 * results["test"]["perplexity"] < 12
    assert workspace.evaluate("run")["test"] == make_approx_metrics(results["test"], 1e-4)


@pytest.mark.slow
def test_notebook_example_saves_trained_model(workspace, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["notebook.py", str(workspace.corpus)])
    namespace = runpy.run_path(str(EXAMPLES / "notebook.py"))
    predictor = rnnlab.load(f"{namespace['run'].path}_lightning")
    assert predictor.perplexity(workspace.corpus.read_text()) < 8


@pytest.mark.parametrize("file", [*EXAMPLES.glob("*.py"), USER_CODE], ids=lambda file: file.name)
def test_examples_import_public_names_only(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rnnlab"):
            assert node.module in ("rnnlab", "rnnlab.models", "rnnlab.training")
            assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


@pytest.mark.slow
def test_all_custom_classes_resume_exactly_and_keep_settings(workspace):
    overrides = [*ALL_CUSTOM_OVERRIDES, "optimizer.decay_fraction=0", "optimizer.warmup_steps=0"]
    uninterrupted = workspace.train("uninterrupted", *overrides, "adapt=dynamic")
    resumed = workspace.train("resumed", *overrides, "trainer.max_steps=7")
    result = run_cli("train", "resume=resumed", "trainer.max_steps=-1", f"imports=[{USER_CODE}]")
    assert result.code == 0, result.err
    assert_identical(load_best_weights(resumed), load_best_weights(uninterrupted))
    assert load_best_weights(uninterrupted)["layers.0.initial_hidden"].any()
    assert len(read_metric_history(uninterrupted, "size")) == 2

    predictor = rnnlab.load(uninterrupted)
    model = predictor.model
    assert type(model).__name__ == "ScaledLM"
    assert (model.scale, model.layers[0].leak, model.head.decay) == (1.5, 0.9, 0.3)
    assert [len(ids) for _, ids in predictor.codec.align("the garden today")] == [1, 2, 2]
    assert read_results(uninterrupted)["test"]["dynamic_perplexity"] < 6


def test_custom_corpus_trains_and_evaluates(workspace):
    overrides = ["data=counting", "data.lines=200", "data.held_out=0.1", "model=ngram"]
    run = rnnlab.train(*overrides)
    assert run.results["vocab_size"] == 10
    assert run.results["test"]["tokens"] == pytest.approx(80, abs=8)
    assert workspace.evaluate(run.path)["test"] == pytest.approx(run.results["test"])


def test_edited_tokenizer_invalidates_cache(workspace):
    for divisor, vocab_size in ((1, 27), (2, 14)):
        source = (
            "import rnnlab\nclass Some(rnnlab.Tokenizer, name='some'):\n"
            "    def split(self, text):\n"
            f"        return [word for word in text.split() if len(word) % {divisor} == 0]\n"
        )
        file = workspace.write(f"{divisor}/edited.py", source)
        run = workspace.train(
            f"run{divisor}", f"imports=[{file}]", "data.tokenizer=some", "model=ngram"
        )
        assert (read_results(run)["vocab_size"] == 27) == (vocab_size == 27)


def test_saved_model_stores_default_settings(workspace):
    run = workspace.train("run", "model.cell=mgu", "trainer.max_steps=1")
    settings = json.loads((run / "model/model.json").read_text())["settings"]
    assert settings["cell_settings"] == {"gate_bias": 0.0}


def test_overridden_method_disables_parent_fast_path():
    class DoubledLSTM(LSTM):
        def step(self, x, state):
            output, state = super().step(x, state)
            return 2 * output, state

    class TemperedHead(SoftmaxHead):
        def forward(self, features, tokens, state):
            return super().forward(features / 2, tokens, state)

    cell, inputs = DoubledLSTM(3, 4), torch.randn(5, 2, 3)
    initial_state = cell.initial_state(2)
    reference = LSTM(3, 4)
    reference.load_state_dict(cell.state_dict())
    assert_close(cell(inputs, initial_state)[0], 2 * reference(inputs, initial_state)[0])
    head, tokens = TemperedHead(3, VOCAB_SIZE), make_random_ids(5, 2)
    expected = head(inputs, tokens, ())[0].gather(2, tokens[..., None])[..., 0]
    assert_close(head.score(inputs, tokens, tokens, ())[0], expected)
    assert_close(head.loss(inputs, tokens, tokens, (), 0)[0][0], -expected)


def test_unnamed_subclass_is_not_saved_as_parent():
    class Unnamed(RecurrentLM):
        pass

    with pytest.raises(rnnlab.UserError, match=r'class Unnamed\(..., name="unnamed"\)'):
        check_model(Unnamed(VOCAB_SIZE))


CELL_TEMPLATE = """
import torch, rnnlab
class Odd(rnnlab.Cell{name}):
    def __init__(self, input_size, size{setting}):
        super().__init__(input_size, size)
        self.map = torch.nn.Linear(input_size, size)
    def initial_state(self, batch_size):
        return {start}
    def step(self, x, h):
        {step}
"""
VALID_CELL_FIELDS = {
    "name": ', name="odd"',
    "setting": "",
    "start": "torch.zeros(batch_size, self.size)",
    "step": "return self.map(x) + h / 2, self.map(x)",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"setting": ", rounds=5"}, "rounds of Odd needs a type annotation"),
        ({"start": "{'h': torch.zeros(batch_size, self.size)}"}, "not a dict"),
        ({"start": "None"}, "not a NoneType"),
        ({"start": "torch.zeros(2, batch_size, self.size)"}, "batch first"),
        ({"step": "return self.map(x), torch.cat([h, h], 1)"}, "keep the shapes"),
        ({"step": "return self.map(x), h.add_(1)"}, "changes the state"),
        ({"step": "return self.map(x - x.mean(0)), h"}, "others in its batch"),
        ({"step": "return torch.dropout(self.map(x), 0.5, True), h"}, "other results"),
        ({"step": "return self.mop(x), h"}, "odd.py, line 10: AttributeError"),
        ({"step": "return ("}, "SyntaxError"),
        ({"name": ', name="lstm"'}, "is taken by"),
    ],
)
def test_invalid_cell_is_rejected_before_training(workspace, fields, cause):
    file = workspace.write("odd.py", CELL_TEMPLATE.format(**VALID_CELL_FIELDS | fields))
    workspace.try_train("run", f"imports=[{file}]", "model.cell=odd").assert_error(cause)
    assert not (workspace.directory / "run").exists()


@pytest.mark.slow
def test_invalid_name_file_or_setting_reports_cause(workspace):
    file = workspace.write("nameless.py", CELL_TEMPLATE.format(**VALID_CELL_FIELDS | {"name": ""}))
    shadowing_file = workspace.write("json.py", "")
    for overrides, *causes in (
        ([f"imports=[{file}]", "model.cell=new"], 'Odd(..., name="new")'),
        (["imports=[missing.py]"], "missing.py", "no such file"),
        ([f"imports=[{shadowing_file}]"], "rename it"),
        (["model=mgu", "model.cell_settings.gate_bais=1"], "gate_bias?"),
        (["model=mgu", "model.cell_settings.gate_bias=a"], "number"),
        (["model=mgu", "model.regularizers.weight_dropout=0.5"], "recurrent_weights"),
        (["+callbacks.a._target_=builtins.dict"], "no Lightning Callback"),
    ):
        workspace.try_train("run", *overrides).assert_error(*causes)


def test_unserializable_class_fails_only_runs_that_select_it(workspace):
    source = CELL_TEMPLATE.format(
        **VALID_CELL_FIELDS | {"name": ', name="callable"', "setting": ", f: object = abs"}
    )
    imports = f"imports=[{workspace.write('unstorable.py', source)}]"
    workspace.try_train("run", imports, "model=callable").assert_error(
        "cell_settings.f cannot be stored"
    )
    assert workspace.try_train("run", imports, "trainer.max_steps=1").code == 0


class FaultyLM(rnnlab.NeuralLM, name="faulty"):
    def __init__(self, vocab_size, fault: str):
        super().__init__(vocab_size)
        self.fault, self.unsaved = fault, torch.randn(6)
        self.add_word_layers(6, 6)

    def initial_body_state(self, batch_size):
        return ()

    def encode(self, tokens, state):
        embeddings = 9 * self.embed(tokens)
        if self.fault == "later" or (self.fault == "training" and self.training):
            embeddings = embeddings.roll(-1, 1)
        if self.fault == "chunks":
            embeddings = embeddings.cumsum(1)
        return embeddings + self.unsaved if self.fault == "saving" else embeddings, state

    def forward(self, tokens, state):
        log_probs, state = super().forward(tokens, state)
        changed = {"sum": log_probs - 0.1, "score": (2 * log_probs).log_softmax(2)}
        return changed.get(self.fault, log_probs), state


@pytest.mark.parametrize("fault", ["later", "training", "chunks", "saving", "sum", "score"])
def test_contract_error_names_fault(fault):
    check_model(FaultyLM(VOCAB_SIZE, "none"))
    with pytest.raises(AssertionError, match=f"FaultyLM: .*{fault}"):
        check_model(FaultyLM(VOCAB_SIZE, fault))


@pytest.mark.slow
def test_run_directory_never_triggers_code_execution(workspace):
    source = f"open('imported', 'w')\n{(EXAMPLES / 'own_cell.py').read_text()}"
    file = workspace.write("marking.py", source.replace('"mgu"', '"marked"'))
    run = workspace.train("run", f"imports=[{file}]", "model.cell=marked", "trainer.max_steps=2")
    (workspace.directory / "imported").unlink()
    wait_for_exit(spawn_cli("generate", run)).assert_error("marking.MinimalGated", "--import FILE")
    wait_for_exit(spawn_cli("train", f"resume={run}")).assert_error("marked", f"imports=[{file}]")
    assert not (workspace.directory / "imported").exists()
    assert wait_for_exit(spawn_cli("generate", run, "--import", file)).code == 0

    config = yaml.safe_load((run / "config.yaml").read_text())
    command = {"_target_": "os.system", "command": "touch imported"}
    nested_command = {"_target_": "pytorch_lightning.callbacks.EarlyStopping", "monitor": command}
    (workspace.directory / "imported").unlink()
    for entry in (command, nested_command, {"_target_": "marking_too.Anything"}):
        workspace.write("marking_too.py", "open('imported', 'w')")
        workspace.write("run/config.yaml", yaml.safe_dump(config | {"callbacks": {"bad": entry}}))
        run_cli("train", f"resume={run}").assert_error("callbacks.bad")
    assert not (workspace.directory / "imported").exists()


def test_target_instantiates_stock_callbacks_and_loggers(workspace):
    package = "pytorch_lightning"
    run = workspace.train(
        "run",
        f"+callbacks.stop={{_target_:{package}.callbacks.EarlyStopping,monitor:valid/perplexity,"
        "patience:1,min_delta:1000}",
        f"+callbacks.keep={{_target_:{package}.callbacks.ModelCheckpoint,dirpath:saved}}",
        f"+logger.csv={{_target_:{package}.loggers.CSVLogger,save_dir:logs}}",
        "trainer.max_epochs=9",
    )
    assert len(read_metric_history(run, "valid/perplexity")) == 2
    assert read_metric_history(
        workspace.directory / "logs/lightning_logs/version_0", "valid/perplexity"
    )
    assert len(list(workspace.directory.glob("saved/*.ckpt"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", ["trainer=ddp", "sweep.parallel=2", "hydra/launcher=submitit_local"]
)
def test_custom_code_is_imported_in_subprocesses(workspace, launcher):
    shutil.copy(USER_CODE, workspace.directory)
    overrides = [
        *ALL_CUSTOM_OVERRIDES,
        "imports=[everything.py]",
        "adapt=dynamic",
        "trainer.max_steps=4",
        launcher,
    ]
    result = wait_for_exit(
        spawn_cli(*workspace.build_arguments("sweep", *overrides, "model.scale=1,2"), "-m")
    )
    assert result.code == 0, result.err
    trials = [workspace.directory / f"sweep/{index}" for index in (0, 1)]
    assert [len(read_metric_history(trial, "size")) for trial in trials] == [1, 1]
    assert any((read_results(trial)["test"] or {}).get("dynamic_perplexity") for trial in trials)
