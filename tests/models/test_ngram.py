import gzip
import itertools
import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import rnnlab
from rnnlab.errors import UserError
from rnnlab.models.ngram import arpa_reader, counting, kneser_ney
from rnnlab.models.ngram.kneser_ney import check_size, estimate_kneser_ney
from rnnlab.models.ngram.model import NgramLM
from rnnlab.system.files import read_blocks
from tests.support import make_random_ids, make_toy_text, read_results, run_cli

# Pruned: the trigram `a b a` is listed though its suffix `b a` is not.
ARPA = """\
made by hand

\\data\\
ngram 1=5
ngram 2=3
ngram 3=2

\\1-grams:
-2.0\t<unk>
-99\t<s>\t-0.5
-0.7\t</s>
-0.4\ta\t-0.3
-0.6\tb\t-0.2

\\2-grams:
-0.2\t<s> a\t-0.1
-0.3\ta b\t-0.15
-0.5\tb </s>

\\3-grams:
-0.05\t<s> a b
-0.25\ta b a

\\end\\
"""
UNIGRAMS = "\\data\\\nngram 1=4\n\n\\1-grams:\n-99\t<s>\n-0.7\t</s>\n-0.4\ta\n-0.6\tb\n\n\\end\\\n"
LOG10_SCORES = {
    "a b": -0.2 - 0.05 + (-0.15 - 0.5),
    "a b a": -0.2 - 0.05 - 0.25 + (-0.3 - 0.7),
    "b zebra": (-0.5 - 0.6) + (-0.2 - 2.0) - 0.7,
    "": -0.5 - 0.7,
}


def compute_log10_scores(run, sentences):
    return [score.log_prob / math.log(10) for score in rnnlab.load(run).score(sentences)]


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_small_corpus_yields_normalized_distributions(workspace, order):
    text = workspace.write("tiny.txt", "a b\na c\nb c a\n")
    splits = [f"data.{name}={text}" for name in ("valid", "test")]
    result = workspace.try_train(
        "run", "model=ngram", f"model.order={order}", f"data.path={text}", *splits, "adapt"
    )
    assert f"orders {list(range(1, order + 1))}" in result.err
    assert "does not apply" in result.err
    assert read_results(workspace.directory / "run")["test"]["dynamic_perplexity"] is None
    model = rnnlab.load(workspace.directory / "run").model
    contexts = torch.tensor(list(itertools.product(range(5), repeat=4)), device=model.device)
    log_probs, _ = model(contexts, model.initial_state(len(contexts)))
    assert log_probs.isfinite().all()
    assert np.allclose(log_probs.exp().sum(2).cpu(), 1, atol=1e-5)


@pytest.mark.parametrize("prune", [(0, 1), (0, 0, 2), (0, 1, 1, 3), (0, 99)])
def test_pruning_keeps_frequent_ngrams_and_normalization(prune):
    ids = np.concatenate([[0], make_random_ids(700, vocab=6).numpy(), [0]]).astype(np.int32)
    model = NgramLM(6, order=4)
    model.table = estimate_kneser_ney(ids, 6, 4, prune).table
    expected_count = 6
    for order in (2, 3, 4):
        ngram_counts = Counter(
            ngram
            for ngram in zip(*(ids[n:] for n in range(order)), strict=False)
            if 0 not in ngram[1:-1]
        )
        expected_count += sum(
            count > prune[min(order, len(prune)) - 1] for count in ngram_counts.values()
        )
    assert model.parameter_count == expected_count
    contexts = torch.tensor(list(itertools.product(range(6), repeat=3)))
    assert np.allclose(
        model(contexts, model.initial_state(len(contexts)))[0].exp().sum(2), 1, atol=1e-5
    )


@pytest.mark.parametrize(
    ("prune", "message"),
    [("[1,1]", "begin with 0"), ("[0,2,1]", "not decrease"), ("[0,0,0,1]", "more")],
)
def test_invalid_prune_thresholds_are_rejected(workspace, prune, message):
    workspace.try_train("run", "model=ngram", "model.order=3", f"model.prune={prune}").assert_error(
        message
    )


def test_zero_held_out_trains_on_whole_corpus(workspace):
    text = workspace.write("a.txt", make_toy_text(100) + "the last zebra\n" * 2)
    run = workspace.train(
        "run",
        "model=ngram",
        "model.prune=[0,0,1]",
        f"data.path={text}",
        "data.held_out=0",
        "adapt",
    )
    assert (read_results(run)["status"], read_results(run)["test"]) == ("finished", None)
    assert rnnlab.load(run).next_words("the last", 1)[0].word == "zebra"
    assert workspace.evaluate(run, f"data.test={text}")["test"]["oov"] == 0
    assert run_cli("report", run).code == run_cli("export", run, "--arpa", "a.arpa").code == 0
    run_cli("evaluate", f"run={run}").assert_error("held nothing out")
    workspace.try_train("network", "data.held_out=0").assert_error("needs validation")


def test_oversized_corpus_is_rejected():
    with pytest.raises(UserError, match="at most 4,000,000,000"):
        check_size(4_000_000_001)


@pytest.mark.parametrize("prune", [(0,), (0, 1, 2)])
def test_estimate_is_independent_of_block_size(monkeypatch, prune):
    ids = np.concatenate([[0], make_random_ids(3000, vocab=12).numpy()]).astype(np.int32)
    expected_table = estimate_kneser_ney(ids, 14, 4, prune).table
    monkeypatch.setattr(counting, "_VALUES_PER_PASS", 5000)
    monkeypatch.setattr(counting, "_POSITIONS_PER_BLOCK", 600)
    monkeypatch.setattr(counting, "_POSITIONS_PER_SCAN", 100)
    monkeypatch.setattr(kneser_ney, "_MAX_UNSPILLED_BYTES", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for actual, expected in zip(
        estimate_kneser_ney(ids, 14, 4, prune).table, expected_table, strict=True
    ):
        assert np.array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2, 5])
def test_hash_scorer_matches_full_distributions(order):
    ids = make_random_ids(40_000, vocab=9)
    model = NgramLM(9, order=order)
    for token_count in (500, 5000):  # the second table must not reuse the first table's index
        model.table = estimate_kneser_ney(np.int32([0, *ids[:token_count]]), 9, order).table
        inputs, targets, state = ids[None, :-1], ids[None, 1:], model.initial_state(1)
        expected = model(inputs, state)[0].gather(2, targets[..., None])[..., 0]
        assert torch.allclose(model.score(inputs, targets, state)[0], expected, atol=1e-5)
        assert model._index.keys is model.table.keys


def test_saved_model_files_have_equal_permissions(workspace):
    directory = workspace.train("run", "model=ngram") / "model"
    assert len({file.stat().st_mode for file in directory.iterdir()}) == 1


@pytest.mark.filterwarnings("ignore:over a quarter")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.arpa", ARPA),
        ("windows.arpa", "\ufeff" + ARPA.replace("\n", "\r\n")),
        ("spaces.arpa", ARPA.replace("\t", "  ")),
        ("packed.arpa.gz", gzip.compress(ARPA.encode())),
    ],
)
def test_arpa_import_yields_expected_scores(workspace, name, content):
    assert run_cli("import", workspace.write(name, content), "run").code == 0
    assert compute_log10_scores("run", LOG10_SCORES) == pytest.approx(list(LOG10_SCORES.values()))


@pytest.mark.filterwarnings("ignore:over a quarter")
@pytest.mark.parametrize("characters", [1, 25])
def test_arpa_import_is_independent_of_block_size(workspace, monkeypatch, characters):
    monkeypatch.setattr(arpa_reader, "read_blocks", partial(read_blocks, characters=characters))
    assert run_cli("import", workspace.write("good.arpa", ARPA), "run").code == 0
    assert compute_log10_scores("run", LOG10_SCORES) == pytest.approx(list(LOG10_SCORES.values()))
    bad = workspace.write("bad.arpa", ARPA.replace("a b a", "a b c"))
    run_cli("import", bad, "other").assert_error("line 22: the word 'c'")


def test_unigram_arpa_without_unk_skips_oov_words(workspace):
    assert run_cli("import", workspace.write("a.arpa", UNIGRAMS), "run").code == 0
    assert compute_log10_scores("run", ["a b a b", "z a"]) == pytest.approx([-2.7, -1.1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARPA[: ARPA.index("-0.5\tb")], "line 17: the file ends after 2 of 3"),
        (ARPA.replace("\\end\\\n", ""), "line 23: expected \\end\\"),
        (ARPA.replace("ngram 2=3", "ngram 2=2"), "line 18: expected \\3-grams:"),
        (ARPA.replace("-0.3\ta b", "x\ta b"), "line 17: expected a log-probability"),
        (ARPA.replace("-0.3\ta b", "-0,3\ta b"), "line 17: expected a log-probability"),
        (ARPA.replace("-0.3\ta b", "0.3\ta b"), "line 17: expected a log-probability"),
        (ARPA.replace("a b\t-0.15", "a b\tnan"), "line 17: expected a log-probability"),
        (ARPA.replace("a b\t-0.15", "a"), "line 17: expected a log-probability"),
        (ARPA.replace("a b a", "a b c"), "line 22: the word 'c'"),
        (f"iARPA\n{ARPA}", "compile-lm --text=yes"),
        (ARPA.replace("b </s>", "a b"), "line 18: this n-gram is listed twice"),
        ("just text", "not an ARPA file"),
    ],
)
def test_invalid_arpa_is_rejected_with_line_number(workspace, content, message):
    run_cli("import", workspace.write("bad.arpa", content), "run").assert_error("bad.arpa", message)
    assert not (workspace.directory / "run").exists()


def test_arpa_round_trip_preserves_scores_and_mixture(workspace, trained_runs):
    assert run_cli("export", trained_runs["ngram"], "--arpa", "lm.arpa.gz").code == 0
    assert run_cli("import", "lm.arpa.gz", "imported", "--like", trained_runs["ngram"]).code == 0
    sentences = [*make_toy_text(20, seed=5).splitlines(), "River the a, zebra sees the old old cat"]
    assert compute_log10_scores("imported", sentences) == pytest.approx(
        compute_log10_scores(trained_runs["ngram"], sentences)
    )
    original, imported = (
        workspace.evaluate(trained_runs["lstm"], f"mix=[{run}]", "adapt=none")
        for run in (trained_runs["ngram"], "imported")
    )
    assert imported["test"]["perplexity"] == pytest.approx(original["test"]["perplexity"])
    run_cli("export", trained_runs["lstm"], "--arpa", "x").assert_error("n-grams only")
    run_cli("import", "lm.arpa.gz", "imported").assert_error("already contains a run")


@pytest.mark.slow
def test_arpa_export_and_import_match_kenlm(workspace):
    import kenlm

    from rnnlab.data.corpora.downloads import read_ptb_text

    assert run_cli("train", "model=ngram", "model.order=4", "run_dir=exported").code == 0
    assert run_cli("export", "exported", "--arpa", "exported.arpa").code == 0
    # KenLM inserts pruned suffixes, and has the capacity for that only in a larger model.
    padded = ARPA[ARPA.index("\\data") :].replace("1=5", "1=13").replace("2=3", "2=11")
    for order, entry in ((1, "-3\tw{}\n"), (2, "-3\ta w{}\n")):
        heading = f"{order}-grams:\n"
        padded = padded.replace(heading, heading + "".join(map(entry.format, range(8))))
    assert run_cli("import", workspace.write("pruned.arpa", padded), "pruned").code == 0
    pruned = [" ".join(words) for words in itertools.product("abz", repeat=4)]
    for run, sentences in (("exported", read_ptb_text("test").splitlines()), ("pruned", pruned)):
        kenlm_model = kenlm.Model(f"{run}.arpa")
        assert compute_log10_scores(run, sentences) == pytest.approx(
            [kenlm_model.score(sentence) for sentence in sentences], abs=1e-3
        )


def test_model_larger_than_memory_is_refused_unless_pruned(monkeypatch):
    ids = np.int32([0, *make_random_ids(3000)])
    monkeypatch.setattr(kneser_ney, "get_memory_bytes", lambda: 32_000)
    with pytest.raises(UserError, match=r"over 1,000 n-grams.*model\.prune"):
        estimate_kneser_ney(ids, 12, 4)
    assert len(estimate_kneser_ney(ids, 12, 4, (0, 2)).table.keys) < 1000
