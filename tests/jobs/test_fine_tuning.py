"""`init_from`, `data.vocabulary` and Hugging Face tokenizers."""

import shutil

import pytest
import tokenizers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch.testing import assert_close

import rnnlab
from rnnlab.data.tokenizers import HuggingFaceTokenizer
from tests.support import load_best_weights, make_toy_text, read_results, run_cli


@pytest.fixture
def target_data(workspace):
    text = (
        make_toy_text(80, seed=5).replace("the garden", "the river").replace("today", "yesterday")
    )
    return ["data=text", f"data.path={workspace.write('other.txt', text)}", "adapt=none"]


def read_config(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


@pytest.mark.slow
def test_fine_tuning_beats_random_init_and_mixes_with_ngram(workspace, trained_runs, target_data):
    source = shutil.copytree(trained_runs["lstm"], workspace.directory / "source")
    tuned = rnnlab.train(*target_data, "init_from=source")
    sizes = ["model.embedding_size=16", "model.hidden_size=16"]
    baseline = rnnlab.train(*target_data, *sizes, "data.vocabulary=source")
    ngram = rnnlab.train(*target_data, "model=ngram", "data.vocabulary=source")
    assert len({run.results["data_fingerprint"] for run in (tuned, baseline, ngram)}) == 1
    assert tuned.results["test"]["perplexity"] < 0.85 * baseline.results["test"]["perplexity"]
    assert (
        rnnlab.load(tuned.path).codec.vocabulary.words == rnnlab.load(source).codec.vocabulary.words
    )

    shutil.rmtree(source)  # neither run depends on it any more
    mixed = workspace.evaluate(tuned.path, f"mix=[{ngram.path}]")
    assert mixed["valid"]["perplexity"] <= tuned.results["valid"]["perplexity"]
    assert run_cli("train", f"resume={tuned.path}", "trainer.max_epochs=4").code == 0


@pytest.mark.slow
def test_init_from_keeps_architecture_and_weights_and_applies_overrides(workspace, target_data):
    source = workspace.train(
        "source",
        "model=gru",
        "model.layers=2",
        "data.context=sentence",
        "softmax.fit_temperature=true",
    )
    overrides = [
        "optimizer.lr=1e-9",
        "optimizer.adamw_lr=1e-9",
        "model.regularizers.word_dropout=0.2",
    ]
    run = rnnlab.train(*target_data, f"init_from={source}", *overrides, "model.dropout=0.3")
    model = read_config(run)["model"]
    assert (model["cell"], model["layers"], model["dropout"]) == ("gru", 2, 0.3)
    assert (model["regularizers"]["word_dropout"], run.results["context"]) == (0.2, "sentence")
    actual, expected = load_best_weights(run.path), load_best_weights(source)
    assert actual.pop("temperature") == 1 != expected.pop("temperature")
    assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.hidden_size=32", "do not fit"),
        ("model=gru", "model.cell, which is lstm"),
        ("model=ngram", "model.family"),
        ("data.tokenizer=char", "data.tokenizer cannot be set"),
        ("init_from=nowhere", "no run at"),
    ],
)
def test_incompatible_init_from_is_rejected(workspace, trained_runs, target_data, override, cause):
    run_cli("train", *target_data, f"init_from={trained_runs['lstm']}", override).assert_error(
        cause
    )
    run_cli("train", *target_data, f"init_from={trained_runs['ngram']}").assert_error(
        "one neural model"
    )
    assert not (workspace.directory / "runs").exists()


def train_hugging_face_tokenizer(algorithm):
    if algorithm == "wordpiece":
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=60, special_tokens=["[UNK]", "[CLS]"])
    elif algorithm == "unigram":
        tokenizer = tokenizers.Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
        )
        trainer = trainers.UnigramTrainer(
            vocab_size=45, special_tokens=["<unk>"], unk_token="<unk>"
        )
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=280, initial_alphabet=tokenizer.pre_tokenizer.alphabet()
        )
    tokenizer.train_from_iterator(make_toy_text(100).splitlines(), trainer)
    if algorithm == "wordpiece":
        tokenizer.post_processor = processors.TemplateProcessing(
            "[CLS] $A", special_tokens=[("[CLS]", 1)]
        )
    return tokenizer


@pytest.fixture(scope="module", params=["wordpiece", "unigram", "bytes"])
def serialized_tokenizer(request):
    tokenizer = train_hugging_face_tokenizer(request.param)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    return request.param, tokenizer.to_str()


@pytest.mark.slow
def test_hugging_face_tokenizer_is_stored_with_model(workspace, serialized_tokenizer):
    algorithm, tokenizer_json = serialized_tokenizer
    file = workspace.write("my tokenizer.json", tokenizer_json)
    run = workspace.train("run", f"data.tokenizer={file}", "model=ngram")
    file.unlink()
    reference = tokenizers.Tokenizer.from_str(tokenizer_json)
    reference.no_truncation()
    reference.no_padding()
    sentence, codec = "the dogs chase the child near the old house", rnnlab.load(run).codec
    ids = codec.encode(sentence)
    assert (
        codec.vocabulary.decode(ids) == reference.encode(sentence, add_special_tokens=False).tokens
    )
    assert codec.decode(ids) == sentence
    assert rnnlab.load(run).score("the 猫")[0].oov == (0 if algorithm == "bytes" else 1)
    assert workspace.evaluate(run)["test"] == pytest.approx(read_results(run)["test"])
    workspace.try_train("bad", f"data.tokenizer={workspace.write('a.json', '{}')}").assert_error(
        "a.json"
    )


@given(st.lists(st.sampled_from(["the", "cats,", "猫", "É", "xq"]), max_size=6))
def test_split_words_matches_base_implementation(serialized_tokenizer, words):
    tokenizer = HuggingFaceTokenizer()
    tokenizer.restore(serialized_tokenizer[1])
    tokens_per_word = tokenizer.split_words(words)
    assert tokens_per_word == rnnlab.Tokenizer.split_words(tokenizer, words)
