"""The contract checks, applied to every model and wrapper."""

import pytest
import torch
from torch.testing import assert_close

import rnnlab
from rnnlab.data.codec import Codec
from rnnlab.data.tokenizers import WhitespaceTokenizer
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.dynamic.all_layers import Dynamic
from rnnlab.dynamic.output_layer import OutputDynamic, OutputRule
from rnnlab.dynamic.rules import Rule
from rnnlab.models.feedforward import FeedForwardLM
from rnnlab.models.mixture import Mixture, Reindexed
from rnnlab.models.neural_cache import CachedLM
from rnnlab.models.recurrent import Regularizers
from rnnlab.models.seq2seq.model import ImageFeatureSpec, Seq2Seq
from rnnlab.models.transformer import TransformerLM
from rnnlab.runs.saved_model import load_model, save_model
from tests.pretrained_support import build_pretrained_model
from tests.support import VOCAB_SIZE, build_ngram_model, build_recurrent_model, make_random_ids

CELLS = ("tanh", "sigmoid", "lstm", "gru")
AWD = Regularizers(0.3, 0.3, 0.1, 0.5, True, 2.0, 1.0, 0.5)
POINTER = {"head": "pointer", "head_settings": {"window": 6, "key_size": 3}}
NO_PROJECTION_OR_NORM = {"projection": False, "normalize": False}


def build_reindexed(model):
    wrapper = Reindexed(model)
    wrapper.inner_ids[2:] = wrapper.inner_ids[2:].flip(0)
    return wrapper


def build_dynamic(model, **rule):
    return Dynamic(model, Rule(**{"lr": 0.2, "segment": 3, "max_step": 0.1, **rule}))


def build_output_dynamic(model, **rule):
    return OutputDynamic(model, OutputRule(**{"segment": 3, **rule}))


def build_transformer(**settings):
    sizes = {
        "embedding_size": 8,
        "feedforward_size": 6,
        "layers": 2,
        "attention_heads": 2,
        "window": 4,
    }
    return TransformerLM(VOCAB_SIZE, **sizes | settings)


def build_seq2seq(**settings):
    model = Seq2Seq(VOCAB_SIZE, embedding_size=6, hidden_size=8, mlp_size=5, **settings)
    for zero_initialized_layer in (*model.priors, model.gated_mlp.contract):
        zero_initialized_layer.weight.data.normal_(std=0.3)
    return model


def build_prefix_model(**settings):
    model = build_recurrent_model(prefix_buckets=31, **settings)
    model.prefixes.table.weight.data.normal_()
    model.prefixes.set_space_id({"<space>": 2})
    return model


MODELS = {
    "word prefixes": build_prefix_model,
    "word prefixes by sentence": lambda: build_prefix_model(context="sentence"),
    "dynamic word prefixes": lambda: build_dynamic(build_prefix_model()),
    **{cell: lambda cell=cell: build_recurrent_model(cell=cell) for cell in CELLS},
    **{
        f"{cell} by sentence": lambda cell=cell: build_recurrent_model(
            cell=cell, context="sentence"
        )
        for cell in CELLS
    },
    **{
        f"deep {cell}": lambda cell=cell: build_recurrent_model(
            cell=cell, layers=3, skip_connections=True
        )
        for cell in CELLS
    },
    "mikolov": lambda: build_recurrent_model(
        cell="sigmoid", embedding_size=None, tied=False, **NO_PROJECTION_OR_NORM
    ),
    "awd": lambda: build_recurrent_model(
        layers=3, dropout=0.4, regularizers=AWD, **NO_PROJECTION_OR_NORM
    ),
    "adaptive": lambda: build_recurrent_model(head="adaptive", tied=False),
    "pointer": lambda: build_recurrent_model(**POINTER, mlp_size=5, dropout=0.3, regularizers=AWD),
    "pointer by sentence": lambda: build_recurrent_model(**POINTER, context="sentence"),
    "feedforward pointer": lambda: FeedForwardLM(VOCAB_SIZE, **POINTER),
    "mogrifier": lambda: build_recurrent_model(cell="mogrifier", layers=2, regularizers=AWD),
    "dynamic pointer": lambda: build_dynamic(build_recurrent_model(**POINTER, mlp_size=5)),
    "dynamic mogrifier": lambda: build_dynamic(
        build_recurrent_model(cell="mogrifier", cell_settings={"rank": 2})
    ),
    "cached pointer": lambda: CachedLM(
        build_recurrent_model(**POINTER, context="sentence"), 5, 0.5, 0.2
    ),
    "feedforward": lambda: FeedForwardLM(VOCAB_SIZE, dropout=0.3, direct_connections=True),
    "feedforward by sentence": lambda: FeedForwardLM(VOCAB_SIZE, context="sentence"),
    "feedforward bigram": lambda: FeedForwardLM(VOCAB_SIZE, context_size=1, head="adaptive"),
    **{f"{order}-gram": lambda order=order: build_ngram_model(order) for order in (1, 2, 3, 6)},
    "mixture": lambda: Mixture(
        [build_ngram_model(3), build_reindexed(build_recurrent_model())], [0.3, 0.7]
    ),
    "cache": lambda: CachedLM(build_recurrent_model(), size=5, sharpness=0.5, weight=0.2),
    "cache by sentence": lambda: CachedLM(build_recurrent_model(context="sentence"), 5, 0.5, 0.2),
    "dynamic cache": lambda: build_dynamic(CachedLM(build_recurrent_model(), 5, 0.5, 0.2)),
    "dynamic": lambda: build_dynamic(build_recurrent_model(dropout=0.5)),
    "dynamic unguarded": lambda: build_dynamic(
        build_recurrent_model(cell="gru"), guard=False, segment=1
    ),
    "dynamic by sentence": lambda: build_dynamic(
        build_recurrent_model(context="sentence"), segment="sentence"
    ),
    "dynamic rmsprop": lambda: build_dynamic(FeedForwardLM(VOCAB_SIZE), update="rmsprop", lr=0.001),
    "dynamic adaptive": lambda: build_dynamic(
        build_recurrent_model(head="adaptive", tied=False), update="sgd"
    ),
    "transformer": lambda: build_transformer(restart_rate=0.5),
    "transformer by sentence": lambda: build_transformer(context="sentence", window=30, tied=False),
    "transformer without memory": lambda: build_transformer(window=1, **POINTER),
    "dynamic transformer": lambda: build_dynamic(build_transformer(), body_lr=0.05, lr=0.01),
    "output dynamic": lambda: build_output_dynamic(build_recurrent_model(dropout=0.5)),
    "output dynamic pointer": lambda: build_output_dynamic(
        build_recurrent_model(**POINTER, context="sentence")
    ),
    "output dynamic cache": lambda: build_output_dynamic(
        CachedLM(build_transformer(**POINTER), 5, 0.5, 0.2), segment="sentence", guard=False
    ),
    "pretrained": lambda: build_pretrained_model("gpt2", VOCAB_SIZE, max_context=6),
    "pretrained with unknown": lambda: build_pretrained_model("llama", VOCAB_SIZE, unknown_id=5),
    "seq2seq": lambda: build_seq2seq(word_dropout=0.1, encoder_layers=2, layers=3),
    "seq2seq gru": lambda: build_seq2seq(cell="gru", layers=1),
    "seq2seq mogrifier": lambda: build_seq2seq(cell="mogrifier", cell_settings={"rank": 2}),
    "seq2seq without attention": lambda: build_seq2seq(attention=False),
    "seq2seq sigmoid without attention": lambda: build_seq2seq(attention=False, cell="sigmoid"),
    "captioner": lambda: build_seq2seq(pictures=ImageFeatureSpec(size=5)),
    "ensemble": lambda: Mixture(
        [build_seq2seq(), build_reindexed(build_seq2seq(attention=False))], [0.4, 0.6]
    ),
    "dynamic mixture": lambda: Mixture(
        [build_ngram_model(2), build_reindexed(build_dynamic(build_recurrent_model()))], [0.5, 0.5]
    ),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(params=MODELS)
def model(request, device):
    with torch.no_grad():
        yield MODELS[request.param]().eval().to(device)


@pytest.fixture
def tokens(device):
    return make_random_ids(3, 17).to(device)


@pytest.mark.slow
def test_model_passes_contract_checks(model):
    rnnlab.testing.check_model(model)


def test_save_and_load_preserve_log_probs(model, tokens, tmp_path):
    def compute_log_probs(language_model):
        return language_model(tokens, language_model.initial_state(len(tokens)))[0]

    codec = Codec(WhitespaceTokenizer(), Vocabulary(["</s>", "<unk>", *"abcdefghij"]))
    save_model(model, codec, tmp_path)
    loaded = load_model(tmp_path, tokens.device)
    assert loaded.codec.vocabulary.words == codec.vocabulary.words
    assert_close(compute_log_probs(loaded.model), compute_log_probs(model))
