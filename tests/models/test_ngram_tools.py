"""`merge` and `prune`, against exhaustive computation and KenLM."""

import gzip
import itertools
import math

import numpy as np
import pytest
import torch

import rnnlab
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.models.ngram import table as table_module
from rnnlab.models.ngram.kneser_ney import estimate_kneser_ney
from rnnlab.models.ngram.merging import NgramInterpolator
from rnnlab.models.ngram.model import NgramLM
from rnnlab.models.ngram.normalization import normalize_model
from rnnlab.models.ngram.pruning import (
    compute_relative_entropies,
    prune_by_threshold,
    prune_to_size,
)
from tests.models.test_ngram import ARPA, UNIGRAMS
from tests.support import make_toy_text, run_cli

ALL_WORDS = ["data.tokenizer=whitespace", "data.min_count=1", "data.held_out=0"]


def build_model(words, order, seed):
    vocabulary = Vocabulary(["</s>", "<unk>", *words])
    weights = 1 / np.arange(1, len(vocabulary) + 1)
    ids = np.random.default_rng(seed).choice(len(vocabulary), 150, p=weights / weights.sum())
    table = estimate_kneser_ney(np.int32([0, *ids]), len(vocabulary), order).table
    return NgramLM.from_table(table), vocabulary


def compute_distributions(model, contexts):
    contexts = torch.tensor(np.array(contexts))
    return model(contexts, model.initial_state(len(contexts)))[0][:, -1].exp().numpy()


def assert_normalized(model):
    contexts = list(itertools.product(range(model.vocab_size), repeat=3))
    np.testing.assert_allclose(compute_distributions(model, contexts).sum(1), 1, atol=1e-4)


def list_ngrams(model, vocabulary):
    levels = enumerate(model.table.get_levels(), 1)
    rows = (row for length, level in levels for row in model.table.get_ngrams(level, length))
    return [tuple(vocabulary.decode(row)) for row in rows]


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch, request):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(table_module, "_NODES_PER_CHUNK", 20)


@pytest.mark.parametrize("orders", [(3, 3, 3), (1, 4, 2), (2, 1, 1), (1, 1, 1)])
def test_merged_ngrams_have_interpolated_probabilities(orders):
    members = list(map(build_model, ("abc", "dcb", "ea"), orders, range(3)))
    interpolator, weights = NgramInterpolator(*zip(*members, strict=True)), [0.5, 0.3, 0.2]
    merged = interpolator.merge_models(weights)
    ngrams = list_ngrams(merged, interpolator.vocabulary)
    assert set(ngrams) == {ngram for member in members for ngram in list_ngrams(*member)}
    assert_normalized(merged)
    for ngram, log_prob in zip(ngrams, merged.table.log_probs, strict=True):
        expected = 0
        for (model, vocabulary), weight in zip(members, weights, strict=True):
            if ngram[-1] in vocabulary.ids:
                ids = np.array([[*vocabulary.encode(ngram)]])
                expected += weight * math.exp(model.score_ngrams(ids)[0])
        assert math.exp(log_prob) == pytest.approx(expected, rel=1e-4)


def test_merging_model_with_itself_changes_nothing(monkeypatch):
    monkeypatch.setattr("rnnlab.models.ngram.model._MIN_HASH_TOKENS_ONCE", 0)  # the compiled rule
    model, vocabulary = build_model("abcd", 4, 0)
    merged = NgramInterpolator([model] * 2, [vocabulary] * 2).merge_models([0.3, 0.7])
    contexts = list(itertools.product(range(6), repeat=3))
    expected = compute_distributions(model, contexts)
    np.testing.assert_allclose(compute_distributions(merged, contexts), expected, atol=1e-5)


def test_relative_entropy_matches_removing_each_ngram():
    model, _ = build_model("abcde", 3, 0)
    entropies, trigrams = compute_relative_entropies(model), model.table.get_levels()[2]
    for node, ngram in enumerate(model.table.get_ngrams(trigrams, 3), trigrams.start):
        pruned = NgramLM.from_table(model.table.select_nodes(np.arange(len(entropies)) != node))
        normalize_model(pruned)
        before, after = (compute_distributions(m, [ngram[:2]])[0] for m in (model, pruned))
        log_p_context = sum(model.score_ngrams(ngram[None, :end])[0] for end in (1, 2))
        expected = math.exp(log_p_context) * (before * np.log(before / after)).sum()
        assert entropies[node] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("size", [7, 8, 20, 41, 90, 10_000])
def test_pruned_model_has_size_contexts_and_suffixes(size):
    model, vocabulary = build_model("abcde", 4, 0)
    pruned = prune_to_size(model, size)
    ngrams = set(list_ngrams(pruned, vocabulary))
    assert len(ngrams) == min(size, model.parameter_count)
    assert ngrams <= set(list_ngrams(model, vocabulary))
    assert all({ngram[1:], ngram[:-1]} <= ngrams for ngram in ngrams if len(ngram) > 1)
    assert_normalized(pruned)


def test_threshold_keeps_ngrams_above_it():
    model, vocabulary = build_model("abcde", 3, 0)
    pairs = zip(list_ngrams(model, vocabulary), compute_relative_entropies(model), strict=True)
    above = {ngram for ngram, entropy in pairs if math.expm1(entropy) >= 2e-3}
    expected = above | {part for n in above if len(n) == 3 for part in (n[1:], n[:-1])}
    assert set(list_ngrams(prune_by_threshold(model, 2e-3), vocabulary)) == expected
    assert (
        10 < len(expected) < prune_by_threshold(model, 0).parameter_count == model.parameter_count
    )


@pytest.fixture
def domains(workspace):
    """A general trigram run, and an in-domain bigram ARPA file with other words."""
    workspace.train("general", "model=ngram", "model.order=3")
    text = workspace.write("domain.txt", make_toy_text(60).replace("ball", "zebra"))
    workspace.train("domain", "model=ngram", "model.order=2", f"data.path={text}", *ALL_WORDS)
    assert run_cli("export", "domain", "--arpa", "domain.arpa").code == 0
    workspace.write("dev.txt", make_toy_text(30, 3) + make_toy_text(30, 4).replace("ball", "zebra"))
    return "general", "domain.arpa"


def test_merge_fits_weights_and_reports_same_tokens(domains, workspace):
    result = run_cli("merge", *domains, "--tune", "dev.txt", "--output", "lm.arpa.gz", "--json")
    general, domain, merged = result.json_rows
    text = (workspace.directory / "dev.txt").read_text()
    token_count = len(text.split()) + 60
    assert [row["oov_rate"] * token_count for row in result.json_rows] == pytest.approx(
        [text.count("zebra"), text.count("ball"), 0]
    )
    assert general["weight"] + domain["weight"] == pytest.approx(1)
    for row in result.json_rows:
        words = rnnlab.load(row["model"]).surprisal(text)
        bits = [word.surprisal_bits for word in words if word.word not in ("ball", "zebra")]
        assert row["perplexity"] == pytest.approx(2 ** np.mean(bits), rel=1e-4)
    assert f"{len(bits)} of the {token_count} tokens" in result.err
    tuned = rnnlab.load(merged["model"]).perplexity(text)
    for weights in ("0.1,0.9", "0.99,0.01"):
        assert run_cli("merge", *domains, "--weights", weights, "--output", "b.arpa").code == 0
        assert tuned < rnnlab.load("b.arpa").perplexity(text)


@pytest.mark.slow
def test_output_runs_keep_tokenizer_splits_and_overlap(domains, workspace):
    assert run_cli("merge", *domains[::-1], "--weights", "0.5,0.5", "--output", "merged").code == 0
    assert rnnlab.load("merged").codec.tokenize("The zebra,") == ["the", "zebra", ","]
    assert run_cli("prune", "general", "--max-ngrams", 60, "--output", "small").code == 0
    assert "wrote 60 n-grams" in run_cli("export", "small", "--arpa", "small.arpa").err
    original, pruned = (workspace.evaluate(run)["test"] for run in ("general", "small"))
    assert pruned["tokens"] == original["tokens"]
    assert pruned["perplexity"] > original["perplexity"]
    assert workspace.evaluate("merged", f"data.test={workspace.corpus}")["test"]["overlap"] > 0


def test_mixture_of_ngrams_exports_as_arpa(workspace, trained_runs):
    workspace.train("bigram", "model=ngram", "model.order=2")
    assert run_cli("export", "bigram", "--arpa", "bigram.arpa").code == 0
    lines = (workspace.directory / "bigram.arpa").read_text().split("\n")
    lines[8:20] = lines[8:20][::-1]  # other ids
    workspace.write("other.arpa", "\n".join(lines))
    expected = workspace.evaluate(trained_runs["ngram"], "mix=[other.arpa]", "save=mixture")
    assert run_cli("export", "mixture", "--arpa", "mixture.arpa").code == 0
    text = make_toy_text(50, 5)
    assert len(expected["mixture_weights"]) == 2
    assert rnnlab.load("mixture.arpa").perplexity(text) == pytest.approx(
        rnnlab.load("mixture").perplexity(text), rel=1e-3
    )


@pytest.mark.slow
def test_arpa_file_is_accepted_as_run(domains, workspace):
    packed = gzip.compress((workspace.directory / "domain.arpa").read_bytes())
    workspace.write("domain.arpa.gz", packed)
    workspace.write("lists.jsonl", '{"id": 1, "hyps": ["the the", "a cat sees the zebra"]}\n')
    commands = [("score", "dev.txt"), ("generate", "--greedy"), ("rescore", "lists.jsonl")]
    for command, argument in commands:
        assert run_cli(command, "domain.arpa.gz", argument) == run_cli(command, "domain", argument)
    expected, actual = (workspace.evaluate(r, "data.test=dev.txt") for r in ("domain", domains[1]))
    assert actual["test"]["perplexity"] == pytest.approx(expected["test"]["perplexity"])
    run_cli("evaluate", "run=domain.arpa").assert_error("data.test")
    assert run_cli("compare", "domain.arpa", "domain", "--text", "dev.txt").code == 0
    run = workspace.train("reused", "model=ngram", "data.vocabulary=domain.arpa")
    assert "zebra" in rnnlab.load(run).codec.vocabulary.ids


def test_closed_vocabularies_stay_closed(workspace):
    workspace.write("a.arpa", UNIGRAMS)
    workspace.write("b.arpa", UNIGRAMS.replace("\tb", "\tc"))
    assert (
        run_cli("merge", "a.arpa", "b.arpa", "--weights", "0.5,0.5", "--output", "c.arpa").code == 0
    )
    assert not rnnlab.load("c.arpa").model.scores_unknown


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("merge a.arpa --weights 1", "at least two"),
        ("merge a.arpa a.arpa --weights 0.7", "1 --weights for 2 models"),
        ("merge a.arpa a.arpa --weights 0.7,0.4", "sum to 1"),
        ("merge a.arpa a.arpa --weights 1.2,-0.2", "positive"),
        ("merge a.arpa upper.arpa --weights 0.5,0.5", "upper.arpa is in upper case"),
        ("merge a.arpa a.arpa --tune empty.txt", "empty.txt contains no text"),
        ("merge a.arpa a.arpa --tune other.txt", "no model knows any word"),
        ("merge a.arpa LSTM --weights 0.5,0.5", "n-grams only"),
        ("prune a.arpa --max-ngrams 4", "at least 5"),
        ("prune a.arpa --threshold=-1", "negative"),
        ("prune other.txt --threshold 0", "not an ARPA file"),
        ("prune a.arpa --threshold 0 --output a.arpa", "is an input"),
        ("prune a.arpa --threshold 0 --output upper.arpa", "exists"),
        ("prune a.arpa --threshold 0 --output other.txt", "is a file"),
    ],
)
def test_invalid_request_writes_nothing(workspace, trained_runs, command, cause):
    files = {"a.arpa": ARPA, "upper.arpa": UNIGRAMS.replace("\ta", "\tA").replace("\tb", "\tB")}
    for name, content in (files := files | {"empty.txt": "\n", "other.txt": "x y\n"}).items():
        workspace.write(name, content)
    arguments = [trained_runs["lstm"] if word == "LSTM" else word for word in command.split()]
    run_cli(*arguments, *["--output", "out"] * ("--output" not in command)).assert_error(cause)
    assert {path.name: path.read_text() for path in workspace.directory.iterdir()} == files


def test_merge_refuses_other_tokenizer(workspace, trained_runs):
    workspace.train("chars", "model=ngram", "data.tokenizer=char")
    arguments = "chars", trained_runs["ngram"], "--weights", "0.5,0.5", "--output", "out"
    run_cli("merge", *arguments).assert_error("different tokenizers")


@pytest.mark.slow
def test_kenlm_reads_merged_and_pruned_models(workspace, data_directory):
    import kenlm

    lines = (data_directory / "asr/lm_text.txt").read_text().splitlines(keepends=True)
    workspace.write("dev.txt", "".join(test_lines := lines[-600:-300]))
    for name, order, part in (("a", 4, lines[:10_000]), ("b", 3, lines[-4000:-600])):
        text = workspace.write(f"{name}.txt", "".join(part))
        workspace.train(
            name, "model=ngram", f"model.order={order}", f"data.path={text}", *ALL_WORDS
        )
        assert run_cli("export", name, "--arpa", f"{name}.arpa").code == 0
    arguments = "a.arpa", "b.arpa", "--tune", "dev.txt", "--json", "--output", "merged.arpa"
    weights = [row["weight"] for row in run_cli("merge", *arguments).json_rows[:2]]
    assert run_cli("prune", "merged.arpa", "--threshold", 1e-6, "--output", "small.arpa").code == 0
    a, b, merged, small = (kenlm.Model(f"{name}.arpa") for name in ("a", "b", "merged", "small"))

    def score_tokens(model):
        scores = (score for line in test_lines for score in model.full_scores(line))
        return np.array([0 if is_oov else 10**log10 for log10, _, is_oov in scores])

    exact, actual = (
        weights[0] * score_tokens(a) + weights[1] * score_tokens(b),
        score_tokens(merged),
    )
    assert np.exp(np.log(exact[exact > 0] / actual[exact > 0]).mean()) == pytest.approx(1, abs=0.03)
    words, following = rnnlab.load("small.arpa").codec.vocabulary.words, kenlm.State()
    for model in (merged, small):
        state = kenlm.State()
        model.BeginSentenceWrite(state)
        for word in " ".join(test_lines).split()[:40]:
            total = sum(10 ** model.BaseScore(state, other, following) for other in words)
            assert total == pytest.approx(1, abs=1e-4)
            model.BaseScore(state, word, state := kenlm.State())
