"""A run notices a change to the user's classes that changes their output."""

import json
import sys

import pytest
import torch

import rnnlab
from rnnlab.config.registry import REGISTRY
from rnnlab.data.codec import Codec
from rnnlab.data.tokenizers import Tokenizer
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.errors import UserError
from rnnlab.models import LanguageModel, Seq2Seq
from rnnlab.system.user_imports import import_user_code
from tests.support import build_recurrent_model, run_cli

CODE = """
import numpy as np
import torch
import rnnlab
from rnnlab.models import RecurrentLM

class EditedCell(rnnlab.Cell, name="edited"):
    def __init__(self, input_size: int, size: int):
        super().__init__(input_size, size)
        self.linear = torch.nn.Linear(input_size + size, size)
    def initial_state(self, batch_size):
        return self.linear.weight.new_zeros(batch_size, self.size)
    def step(self, x, h):
        h = self.linear(torch.cat([x, h], 1)).tanh()
        return h, h

class EditedHead(rnnlab.Head, name="edited"):
    def __init__(self, feature_size: int, vocab_size: int):
        super().__init__(feature_size, vocab_size)
        self.weight = torch.nn.Parameter(torch.randn(vocab_size, feature_size))
    def forward(self, features, tokens, state):
        return (1.00 * features @ self.weight.T).log_softmax(2), state

class EditedModel(RecurrentLM, name="edited"):
    def embed(self, tokens):
        return super().embed(tokens) + 0.0

class EditedTokenizer(rnnlab.Tokenizer, name="edited"):
    def split(self, text):
        return text.split()
"""
EDITS = {
    "cell": (".tanh()", ".sigmoid()"),
    "translator cell": (".tanh()", ".sigmoid()"),
    "head": ("1.00", "1.01"),
    "model": ("+ 0.0", "+ 0.1"),
    "tokenizer": ("text.split()", "text.replace(',', ' , ').split()"),
}
REFACTORING = (
    "h = self.linear(torch.cat([x, h], 1)).tanh()",
    "h = 2 * torch.sigmoid(2 * self.linear(torch.cat([x, h], 1))) - 1  # the same function",
)


@pytest.fixture
def import_version(tmp_path, monkeypatch):
    """Return a function that imports `CODE` with (old, new) replacements, as an override."""
    for component_type, classes in REGISTRY.items():
        monkeypatch.setitem(REGISTRY, component_type, dict(classes))

    def import_edited_code(*replacements):
        code = CODE
        for old, new in zip(replacements[::2], replacements[1::2], strict=True):
            assert old in code
            code = code.replace(old, new)
        file = tmp_path / f"version_{len(list(tmp_path.glob('version_*')))}" / "edited_code.py"
        file.parent.mkdir()
        file.write_text(code)
        import_user_code([str(file)])
        return f"imports=[{file}]"

    yield import_edited_code
    sys.modules.pop("edited_code", None)


def save_custom_model(component, directory, dtype=torch.float32):
    if component == "model":
        model = LanguageModel.get_class("edited", "model")(12, embedding_size=6, hidden_size=7)
    elif component == "translator cell":
        model = Seq2Seq(12, cell="edited", embedding_size=8, hidden_size=8)
    else:
        model = build_recurrent_model(**{} if component == "tokenizer" else {component: "edited"})
    tokenizer = Tokenizer.create(
        "edited" if component == "tokenizer" else "word", None, "tokenizer"
    )
    codec = Codec(tokenizer, Vocabulary(["</s>", "<unk>", *"abcdefghij"]))
    rnnlab.save(model.to(dtype), codec, directory)


@pytest.mark.parametrize("component", EDITS)
def test_load_rejects_only_code_that_changes_the_output(component, import_version, tmp_path):
    import_version()
    save_custom_model(component, tmp_path / "run")
    import_version(*REFACTORING)
    rnnlab.load(tmp_path / "run")
    import_version(*EDITS[component])
    with pytest.raises(UserError, match=r"edited_code\.Edited\w+ has changed since .*run"):
        rnnlab.load(tmp_path / "run")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_probe_is_independent_of_precision(dtype, import_version, tmp_path):
    import_version()
    with torch.autocast("cpu", torch.bfloat16):
        save_custom_model("cell", tmp_path / "run", dtype)
    assert "probe" in json.loads((tmp_path / "run/model/model.json").read_text())
    rnnlab.load(tmp_path / "run")
    with torch.autocast("cpu", torch.bfloat16):
        rnnlab.load(tmp_path / "run")


def test_code_that_raises_is_reported_with_its_line(import_version, tmp_path):
    import_version()
    save_custom_model("cell", tmp_path / "run")
    import_version(".tanh()", ".missing()")
    with pytest.raises(UserError, match=r"edited_code\.py, line 14: AttributeError"):
        rnnlab.load(tmp_path / "run")


def test_built_in_model_has_no_probe(trained_runs):
    assert "probe" not in json.loads((trained_runs["lstm"] / "model/model.json").read_text())


@pytest.mark.slow
def test_report_separates_code_versions_and_groups_seeds(import_version, workspace):
    options = ["model.cell=edited", "trainer.max_steps=3"]
    initialization = ("+ size, size)\n", "+ size, size)\n        self.linear.weight.data *= 3\n")
    runs = [
        workspace.train("first", import_version(), *options),
        workspace.train("second_seed", import_version(*REFACTORING), "seed=1", *options),
        workspace.train("sigmoid", import_version(*EDITS["cell"]), *options),
        workspace.train("initialization", import_version(*initialization), *options),
    ]
    rows = run_cli("report", *runs, "--json").json_rows
    assert {row["code_version"]: row["seeds"] for row in rows} == {"1": 2, "2": 1, "3": 1}
    result = run_cli("evaluate", f"run={runs[2]}")
    result.assert_error("EditedCell has changed")
    assert not (runs[2] / "evaluations.json").exists()


def test_resume_rejects_changed_code_before_first_validation(import_version, workspace):
    run = workspace.train("run", import_version(), "model.cell=edited", "trainer.max_steps=3")
    (run / "model/model.json").unlink()
    arguments = ["train", f"resume={run}", "trainer.max_steps=5"]
    run_cli(*arguments, import_version(*EDITS["cell"])).assert_error("EditedCell has changed")
    assert run_cli(*arguments, import_version(*REFACTORING)).code == 0


def test_unseeded_buffer_is_not_a_code_change(import_version, workspace):
    buffer = "self.register_buffer('noise', torch.tensor(np.random.rand(size)).float())"
    edit = ("    def initial_state", f"        {buffer}\n    def initial_state")
    imports = import_version(*edit, ".tanh()", ".tanh() * self.noise")
    run = workspace.train("run", imports, "model.cell=edited", "trainer.max_steps=3")
    result = run_cli("train", f"resume={run}", "trainer.max_steps=5", imports)
    assert result.code == 0, result.err
