"""`create_adapter` for language models."""

import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rnnlab
from rnnlab.runs.adapter import AdaptationWarning, parse_adapt_overrides
from tests.support import assert_identical, make_toy_text

SENTENCES = ["the river sees a old dog near today"] * 6
TOPIC = ["w7 w9 w7 w11 w9"] * 10


def score_first(predictor, sentences=SENTENCES):
    return predictor.score(sentences[:1])[0].log_prob


def check_adapter(run, sentences, directory, **overrides):
    """Check `update`, `save` and `reset`, and that the original model is unchanged."""
    model = rnnlab.load(run)
    static, adapter = score_first(model, sentences), model.create_adapter(**overrides)
    assert score_first(adapter, sentences) == static
    adapter.update(sentences)
    adapted = score_first(adapter, sentences)
    assert adapted > static
    assert score_first(adapter, sentences) == adapted
    assert score_first(model, sentences) == static
    assert adapter.generate(count=2, seed=0)

    adapter.save(directory)
    saved = rnnlab.load(directory)
    assert score_first(saved, sentences) == pytest.approx(adapted, abs=1e-4)
    continued = saved.create_adapter()
    assert adapter.description.endswith(continued.description)
    others = [" ".join(sentence.split()[::-1]) for sentence in sentences[:2]]
    continued.update(others)
    assert score_first(continued, others) > score_first(saved, others)

    adapter.reset()
    assert score_first(adapter, sentences) == static
    adapter.update(sentences)
    assert score_first(adapter, sentences) == adapted
    return adapter


def test_tuned_run(trained_runs, tmp_path):
    check_adapter(trained_runs["lstm"], SENTENCES, tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["both", "output", "all"])
def test_each_choice_of_layers_has_vectors(topic_run, tmp_path, layers):
    adapter = check_adapter(topic_run, TOPIC, tmp_path / "saved", layers=layers)
    model = rnnlab.load(topic_run)
    assert torch.equal(adapter.embeddings("w7"), model.embeddings("w7")) == (layers == "output")
    assert adapter.hidden_states("w7 w9")[0].shape == model.hidden_states("w7 w9")[0].shape


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["none", "cache_dynamic"])
def test_untuned_and_cached_runs(workspace, stage):
    run = workspace.train("run", f"adapt={stage}")
    check_adapter(run, SENTENCES, "saved")
    assert rnnlab.load("saved").model.family == "recurrent"


def test_mixture_with_ngram(workspace, trained_runs):
    run = shutil.copytree(trained_runs["lstm"], "run")
    workspace.evaluate(run, f"mix=[{trained_runs['ngram']}]", "save=mixture")
    check_adapter("mixture", SENTENCES, "saved")


class BagOfWordsLM(rnnlab.LanguageModel, name="test_bag_of_words"):
    """Not a NeuralLM, and its state grows, as a key-value cache does."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__(vocab_size)
        self.table = nn.Parameter(torch.zeros(vocab_size, vocab_size))

    def initial_state(self, batch_size, source=None):
        return torch.zeros(batch_size, 0, dtype=torch.long)

    def forward(self, tokens, state):
        history = torch.cat([state, tokens], 1)
        counts = torch.arange(1, history.shape[1] + 1)[:, None]
        logits = self.table[tokens] + (self.table[history].cumsum(1) / counts)[:, state.shape[1] :]
        return logits.log_softmax(2), history


def test_any_language_model_without_training_text(workspace, trained_runs):
    codec = rnnlab.load(trained_runs["lstm"]).codec
    rnnlab.save(BagOfWordsLM(len(codec.vocabulary)), codec, "run")
    assert check_adapter("run", SENTENCES, "saved").description.startswith("rmsprop")
    with pytest.raises(rnnlab.UserError, match=r"update=rms .* needs statistics"):
        rnnlab.load("run").create_adapter(update="rms")


def test_updates_equal_online_scoring(trained_runs):
    adapter = rnnlab.load(trained_runs["lstm"]).create_adapter(segment="sentence", guard=False)
    first, second = make_toy_text(2).splitlines()
    adapter.update(first)
    adapter.update(second)
    separate = list(adapter.model.parameters())
    online = adapter.online.model
    ids = torch.tensor([[0, *adapter.codec.encode_all([first, second])]])
    frozen, _ = online.freeze(online(ids, online.initial_state(1))[1])
    assert_close(separate, list(frozen.parameters()))


def test_text_shorter_than_segment_is_learned(trained_runs):
    model = rnnlab.load(trained_runs["lstm"])
    adapter = model.create_adapter()
    adapter.update(["", " "])
    assert_identical(list(adapter.model.parameters()), list(model.model.parameters()))
    adapter.update(SENTENCES[0])
    assert score_first(adapter) > score_first(model)


def test_guard_falls_back_and_divergence_is_an_error_without_it(trained_runs):
    model, text = rnnlab.load(trained_runs["lstm"]), make_toy_text(40)
    adapter = model.create_adapter(lr=30.0, max_step=None)
    with pytest.warns(AdaptationWarning):
        adapter.update(text)
    assert score_first(adapter) == score_first(model)
    with pytest.raises(rnnlab.UserError, match="diverged"):
        model.create_adapter(lr=1e38, max_step=None, guard=False).update(text)


def test_overrides_keep_or_replace_tuned_values(topic_run):
    model = rnnlab.load(topic_run)

    def get_settings(**overrides):
        return model.create_adapter(**overrides).online.model.get_tuned_settings()

    tuned = get_settings()
    assert get_settings(guard=False) == tuned | {"guard": False}
    assert get_settings(segment=10)["lr"] == pytest.approx(tuned["lr"] / 2)
    assert (get_settings(update="sgd")["lr"], get_settings(lr=1e-4)["layers"]) == (0.05, "all")
    assert model.create_adapter(lr=0).online.score(TOPIC, context=True) == model.score(
        TOPIC, context=True
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"lrr": 1}, "did you mean adapt.lr"),
        ({"lr": -1}, "adapt.lr=-1"),
        ({"tune_decay": True}, "not a setting"),
        ({"memory": 0.5}, "adapt.memory"),
        ({"layers": "output"}, "needs statistics"),
    ],
)
def test_invalid_override_is_rejected(trained_runs, overrides, cause):
    with pytest.raises(rnnlab.UserError, match=cause):
        rnnlab.load(trained_runs["lstm"]).create_adapter(**overrides)


def test_invalid_calls_are_rejected(trained_runs):
    with pytest.raises(rnnlab.UserError, match="no network to adapt"):
        rnnlab.load(trained_runs["ngram"]).create_adapter()
    adapter = rnnlab.load(trained_runs["lstm"]).create_adapter()
    with pytest.raises(rnnlab.UserError, match="no post_edits"):
        adapter.update(["a"], ["b"])
    with pytest.raises(rnnlab.UserError, match="already"):
        adapter.save(trained_runs["lstm"])


def test_parse_adapt_overrides():
    arguments = ["max_step=null", "adapt.guard=false", "update_settings.a=1", "update_settings.b=x"]
    expected = {"max_step": None, "guard": False, "update_settings": {"a": 1, "b": "x"}}
    assert parse_adapt_overrides(arguments) == expected
    for argument in ("lr", "lr=", "lr=[1"):
        with pytest.raises(rnnlab.UserError, match="--adapt"):
            parse_adapt_overrides([argument])
