"""A sentence's tokens and score do not depend on the batch, the command or the release."""

import json
import math
import shutil
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnlab
from rnnlab.data import batching
from rnnlab.data.codec import Codec
from rnnlab.data.tokenizers import WhitespaceTokenizer, WordTokenizer
from rnnlab.data.vocabulary import END_ID, Vocabulary
from rnnlab.inference.bulk_encoding import BulkEncoder
from rnnlab.inference.oov import UnknownWordsWarning
from rnnlab.inference.predictor import Predictor
from tests.inference.test_scoring import format_arpa
from tests.support import build_ngram_model, make_toy_text, run_cli

pytestmark = pytest.mark.filterwarnings("ignore:over a quarter")

WORDS = [
    "the",
    "The",
    "THE",
    "N",
    "n",
    "ill",
    "ill.",
    "5",
    "can't",
    "a,b",
    "é",
    "e\u0301",
    "x\xa0y",
]
SENTENCES = st.lists(st.sampled_from([*WORDS, "<unk>", "</s>", "</S>", "\t", ""])).map(" ".join)
CODECS = st.builds(
    lambda rules, words, case: Codec(
        rules[0], Vocabulary(["</s>", "<unk>", *words]), case, rules[1]
    ),
    st.sampled_from(
        [
            (WordTokenizer(), None),
            *((WhitespaceTokenizer(), name) for name in (None, "ptb", "brown")),
        ]
    ),
    st.lists(st.sampled_from(WORDS), unique=True, min_size=1),
    st.sampled_from([None, "lower", "upper"]),
)


@given(CODECS, st.lists(SENTENCES, min_size=1, max_size=3))
def test_every_encoding_method_gives_the_same_ids(codec, texts):
    for text in [*texts, *codec.vocabulary.words]:
        ids = codec.encode(text)
        assert END_ID not in ids
        assert [token_id for _, word_ids in codec.align(text) for token_id in word_ids] == ids
    for batch in (texts, codec.vocabulary.words[2:]):
        assert BulkEncoder(codec)(batch * 1000).tolist() == codec.encode_all(batch).tolist() * 1000


@given(CODECS, SENTENCES, st.sampled_from([5, 999, 1000]))
def test_ngram_score_does_not_depend_on_the_batch(codec, other, other_count):
    predictor = Predictor(build_ngram_model(3, len(codec.vocabulary)), codec)
    text = " ".join(codec.vocabulary.words[2:])
    (expected,) = predictor.score([text])
    for others in ([other] * other_count, [text] * other_count):
        actual = predictor.score([*others, text])[-1]
        assert (actual.tokens, actual.oov) == (expected.tokens, expected.oov)
        assert actual.log_prob == pytest.approx(expected.log_prob, rel=1e-5)


def test_cased_arpa_like_lowercase_run_scores_the_same_in_any_batch(workspace, trained_runs):
    unigrams = ["-99\t<s>", "-1\t</s>", "-5\t<unk>", "-0.5\tthe", "-3\tThe"]
    file = workspace.write("a.arpa", format_arpa(unigrams))
    assert run_cli("import", file, "run", "--like", trained_runs["ngram"]).code == 0
    for count in (999, 1000):
        score = rnnlab.load("run").score(["The"] * count)[0]
        assert score.log_prob == pytest.approx(-1.5 * math.log(10))


@pytest.mark.parametrize("chunk_size", [1, 7, 100])
def test_context_resets_at_the_blocks_of_evaluate(workspace, trained_runs, monkeypatch, chunk_size):
    monkeypatch.setattr(batching, "BLOCK_TOKENS", 30)
    path = workspace.write("a.txt", make_toy_text(40, seed=4))
    expected = workspace.evaluate(trained_runs["lstm"], f"data.test={path}", "adapt=none")["test"]
    model = rnnlab.load(trained_runs["lstm"])
    scores = model.iter_scores(path, context=True, chunk_size=chunk_size)
    perplexity = math.exp(-sum(score.log_prob for score in scores) / expected["tokens"])
    assert perplexity == pytest.approx(expected["perplexity"], rel=1e-5)


def test_oov_warning_counts_the_whole_input(trained_runs):
    model = rnnlab.load(trained_runs["ngram"])
    with warnings.catch_warnings(action="error", category=UnknownWordsWarning):
        assert len(list(model.iter_scores(["zebra", "the cats see the ball"], chunk_size=1))) == 2
    with pytest.warns(UnknownWordsWarning):
        list(model.iter_scores(["zebra gnu", "the cats"], chunk_size=1))


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
@pytest.mark.parametrize(("name", "dynamic"), [("ngram", False), ("lstm", False), ("lstm", True)])
def test_fragments_with_context_continue_one_another(trained_runs, name, dynamic, chunk_size):
    model = rnnlab.load(trained_runs[name], dynamic=dynamic)
    assert_fragments_continue(model, make_toy_text(9, seed=5).split(), chunk_size)


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_subword_fragments_are_joined_by_a_space(workspace, tokenizer):
    model = rnnlab.load(workspace.train("run", "model=ngram", f"data.tokenizer={tokenizer}"))
    for chunk_size in (1, 100):
        assert_fragments_continue(
            model, ["the", "cat", "see", "the", "gardens", "today", "near"], chunk_size
        )


def assert_fragments_continue(model, words, chunk_size):
    text, fragments = " ".join(words), [" ".join(words[:2]), "", words[2], " ".join(words[3:])]
    (expected, expected_words), *_ = model.iter_words([text])
    results = list(model.iter_words(fragments, context=True, end=False, chunk_size=chunk_size))
    for field in ("surprisal_bits", "entropy_bits"):
        actual = [getattr(word, field) for _, scores in results for word in scores]
        assert actual == pytest.approx([getattr(w, field) for w in expected_words[:-1]], abs=1e-3)
    scores = list(model.iter_scores(fragments, context=True, end=False, chunk_size=chunk_size))
    assert sum(score.tokens for score in scores) == expected.tokens - 1
    token_bits = sum(token.surprisal_bits for token in model.token_surprisal([text])[:-1])
    assert -sum(s.log_prob for s in scores) == pytest.approx(token_bits * math.log(2), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("word", ["می\u200cروم", "क्\u200dष", "അവന്\u200d"])
def test_word_with_joiner_is_one_token_except_in_stored_runs(workspace, word):
    file = workspace.write("a.txt", f"a {word}\n" * 99)
    run = workspace.train("run", "model=ngram", f"data.path={file}")
    assert rnnlab.load(run).codec.vocabulary.words[2:] == ["a", word]
    assert rnnlab.load(run).score(word)[0].tokens == 2

    shutil.copytree(run / "model", "stored")
    stored = json.loads((run / "model/text.json").read_text()) | {"definition": None}
    workspace.write("stored/text.json", json.dumps(stored))
    codec = rnnlab.load("stored").codec
    assert len(codec.encode(word)) == (2 if word.endswith("\u200d") else 3)
    assert Codec.from_json(codec.to_json()).encode(word) == codec.encode(word)
