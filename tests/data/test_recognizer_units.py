"""A SentencePiece model or a word list as the units, and ONNX graphs with their ids."""

import json

import numpy as np
import onnxruntime
import pytest
import sentencepiece

import rnnlab
from rnnlab.data.word_list import read_word_list
from tests.support import make_toy_text, run_cli

ICEFALL = {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}
SENTENCES = ["the cats see the river today", "a fox", ""]
WORDS = sorted({*make_toy_text(200).upper().split(), "'EM", "ZEBRA"} - {"RIVER"})
SYMBOLS = ["<eps>", "<UNK>", *WORDS, "#0", "<s>", "</s>"]
SYMBOL_TABLE = "".join(f"{word} {index}\n" for index, word in enumerate(SYMBOLS))


def train_pieces(**options):
    sentences = iter(make_toy_text(200).upper().splitlines())
    options |= {"model_prefix": "bpe", "model_type": "bpe", "vocab_size": 50, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, **options)
    return sentencepiece.SentencePieceProcessor("bpe.model")


def export_graph(run, *flags):
    result = run_cli("export", run, "--onnx", "lm.onnx", *flags)
    assert result.code == 0, result.err
    session = onnxruntime.InferenceSession("lm.onnx")
    return session, {k: int(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}


def get_log_probs(run):
    return pytest.approx([score.log_prob for score in rnnlab.load(run).score(SENTENCES)], abs=1e-3)


@pytest.mark.parametrize("options", [{}, ICEFALL])
def test_sentencepiece_run_has_library_pieces(workspace, options):
    processor = train_pieces(**options)
    run = workspace.train("run", "model=ngram", "data.tokenizer=bpe.model")
    (workspace.directory / "bpe.model").unlink()
    codec, text = rnnlab.load(run).codec, "the dogs like a garden"
    assert codec.tokenize(text) == processor.encode(text.upper(), out_type=str)
    assert codec.decode(codec.encode(text)) == text.upper()
    assert [index for _, ids in codec.align(text) for index in ids] == codec.encode(text)
    assert codec.tokenize("a \u732b")[-1] == "<unk>"
    assert not {"<s>", "<blk>", "<sos/eos>"} & {*codec.vocabulary.words}
    assert workspace.evaluate(run)["test"]["bits_per_character"] > 0


@pytest.mark.slow
def test_online_layout_scores_as_sherpa_onnx_calls_it(workspace):
    processor = train_pieces(**ICEFALL)
    sizes = "model.layers=2", "model.projection=false", "model.hidden_size=12"
    run = workspace.train("run", "data.tokenizer=bpe.model", *sizes)
    session, metadata = export_graph(run, "--layout", "sherpa-online")
    assert (metadata["sos_id"], metadata["eos_id"], metadata["vocab_size"]) == (1, 1, 50)
    names, totals = [node.name for node in session.get_inputs()], []
    for ids in processor.encode([text.upper() for text in SENTENCES]):
        state = [np.zeros((metadata["num_layers"], 1, metadata["hidden_size"]), np.float32)] * 2
        totals.append(0)
        for token, target in zip([1, *ids], [*ids, 1], strict=True):
            inputs = dict(zip(names, [np.array([[token]]), *state], strict=True))
            log_probs, *state = session.run(None, inputs)
            totals[-1] += log_probs.ravel()[target]
    assert totals == get_log_probs(run)


@pytest.mark.slow
def test_offline_layout_scores_padded_sentences_with_listed_ids(workspace):
    workspace.write("words.txt", SYMBOL_TABLE)
    run = workspace.train("run", "data.vocabulary=words.txt")
    session, metadata = export_graph(run, "--layout", "sherpa-offline")
    assert (metadata["sos_id"], metadata["eos_id"]) == (len(SYMBOLS) - 2, len(SYMBOLS) - 1)
    x = np.zeros((3, 6), np.int64)
    for row, text in zip(x, SENTENCES, strict=True):
        ids = [SYMBOLS.index(word if word in WORDS else "<UNK>") for word in text.upper().split()]
        row[: len(ids)] = ids
    (nll,) = session.run(None, {"x": x, "x_lens": np.array([6, 2, 0])})
    assert list(-nll) == get_log_probs(run)
    (empty,) = session.run(None, {"x": x[2:, :0], "x_lens": np.array([0])})
    assert empty[0] == pytest.approx(nll[2], abs=1e-5)
    assert json.loads((workspace.directory / "lm.onnx.json").read_text())["words"][2:-3] == WORDS


def test_sherpa_layout_refuses_other_state(workspace):
    run = workspace.train("run", "model=gru")
    run_cli("export", run, "--onnx", "a.onnx", "--layout", "sherpa-online").assert_error("h and c")


@pytest.mark.parametrize("content", [SYMBOL_TABLE, "\ufeff" + "\r\n\r\n".join(WORDS)])
def test_word_list_is_whole_vocabulary(workspace, content):
    workspace.write("words.txt", content)
    run = workspace.train("run", "model=ngram", "data.vocabulary=words.txt")
    (workspace.directory / "words.txt").unlink()
    predictor = rnnlab.load(run)
    assert sorted(predictor.codec.vocabulary.words[2:]) == WORDS
    assert predictor.codec.tokenize("see 'em today!") == ["SEE", "'EM", "TODAY", "!"]
    assert [score.oov for score in predictor.score(["zebra", "river"])] == [0, 1]
    assert workspace.evaluate(run)["test"]["oov"] > 0


def test_second_column_is_ids_only_if_it_numbers_words(workspace):
    assert read_word_list(workspace.write("ids", "b 2\na 0\n")) == {"b": 2, "a": 0}
    assert read_word_list(workspace.write("counts", "b\t70\na\t9\n")) == {"b": 0, "a": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "override", "cause"),
    [
        ("THE DH AH\n", "seed=0", "line 1: expected one word"),
        ("<eps> 0\n", "seed=0", "lists no words"),
        ("der\ndie\n", "seed=0", "lacks 100% of the tokens"),
        (SYMBOL_TABLE, "data.min_count=3", "lists the words"),
        (SYMBOL_TABLE, "data.tokenizer=bpe", "its own vocabulary"),
        (SYMBOL_TABLE, "data.tokenizer=words.model", "cannot read"),
    ],
)
def test_invalid_units_are_rejected(workspace, content, override, cause):
    workspace.write("words.model", content)
    arguments = "model=ngram", f"data.vocabulary={workspace.write('words.txt', content)}", override
    workspace.try_train("run", *arguments).assert_error(cause)
