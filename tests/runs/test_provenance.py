"""Stored held-out splits, and overlap with the training text of members and ancestors."""

import random
import shutil
import textwrap
from pathlib import Path

import pytest

import rnnlab
from rnnlab.data.overlap import hash_text
from rnnlab.runs.data_config import DataConfig
from rnnlab.runs.run_directory import Run
from tests.support import make_toy_text, read_results, run_cli

WORDS = [a + b + c for a in "bdfgk" for b in "aeiou" for c in ("lt", "nd")]


def make_sentences(count, seed=0):
    """Generate long sentences, none of which recurs by chance."""
    rng = random.Random(seed)
    return [f"{' '.join(rng.choices(WORDS, k=14)).capitalize()}." for _ in range(count)]


def train_ngram(workspace, name, text, *overrides):
    path = workspace.write(f"{name}.txt", text if isinstance(text, str) else "\n".join(text))
    return workspace.train(name, "model=ngram", "model.order=2", f"data.path={path}", *overrides)


def convert_to_older_run(*runs):
    for run in runs:
        (run / "provenance.npz").unlink(missing_ok=True)


def test_evaluate_and_compare_need_no_corpus(workspace):
    run = train_ngram(workspace, "run", make_sentences(300))
    Path("run.txt").write_text("other text")
    results = workspace.evaluate(run)
    for split in ("valid", "test"):
        assert results[split] == pytest.approx(read_results(run)[split])
    (record,) = run_cli("compare", run, run, "--json").json_rows
    assert record["a"] == pytest.approx(results["test"]["perplexity"])
    run_cli("evaluate", "run=run", "data.path=run.txt").assert_error("too few sentences")


@pytest.mark.slow
def test_translator_is_evaluated_without_its_corpus(workspace, translator):
    config = shutil.copytree(translator, Path("run")) / "config.yaml"
    config.write_text(config.read_text().replace(str(translator.parent / "pairs"), "missing"))
    metrics, stored = workspace.evaluate("run", "adapt=none")["test"], read_results(translator)
    for key in ("tokens", "perplexity", "bleu", "bleu_signature", "overlap"):
        assert metrics[key] == pytest.approx(stored["test"][key])


def test_older_run_with_other_splits_names_the_alternatives(workspace):
    convert_to_older_run(train_ngram(workspace, "run", make_sentences(300)))
    workspace.write("run.txt", "\n".join(make_sentences(301)))
    for command in (["evaluate", "run=run"], ["train", "resume=run"], ["compare", "run", "run"]):
        run_cli(*command).assert_error("init_from=", "data.test=")
    assert workspace.evaluate("run", "data.test=run.txt")["test"]["overlap"] is None


def test_lowercased_end_marker_does_not_end_a_training_sentence(workspace):
    overrides = ["data.tokenizer=whitespace", "data.lowercase=true", "data.held_out=0"]
    run = train_ngram(workspace, "run", "a </S> b\n" * 5, *overrides)
    ids = DataConfig(Run(run).config["data"]).corpus.train.ids
    assert ids[1:5].tolist() == [*rnnlab.load(run).codec.encode("a </S> b"), 0] == [2, 1, 3, 0]


def test_stored_hashes_are_stable():
    hashes = hash_text(BOOK[:6])["hash"]
    assert (len(hashes), int(hashes.sum())) == (8, 16253763070571863362)


@pytest.mark.slow
def test_search_adds_no_trial_on_other_splits(workspace):
    path = workspace.write("a.txt", make_toy_text(200))
    overrides = ["model=ngram", f"data.path={path}", "model.order=range(2,6)", "sweep.trials=1"]
    assert run_cli(*workspace.build_arguments("search", *overrides), "-m").code == 0
    workspace.write("a.txt", make_toy_text(201))
    assert "text has changed" in run_cli("train", "resume=search", "sweep.trials=2").err
    assert not Path("search/1/model").exists()


def test_damaged_provenance_is_reported(workspace):
    file = train_ngram(workspace, "run", make_sentences(300)) / "provenance.npz"
    file.write_bytes(file.read_bytes()[:-200])
    run_cli("evaluate", "run=run").assert_error("provenance.npz is damaged")


BOOK = make_sentences(400)
LEAKS = {
    "same text": (BOOK, BOOK),
    "shuffled": (BOOK, random.Random(0).sample(BOOK, len(BOOK))),
    "short sentences": (make_toy_text(900), make_toy_text(900)),
    "wrapped lines": (BOOK, textwrap.wrap(" ".join(BOOK), 45)),
    "other spacing and case": (BOOK, [line.upper().replace(".", " .") for line in BOOK]),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("case", LEAKS)
def test_member_trained_on_held_out_text_is_rejected(workspace, case, is_older):
    text, member_text = LEAKS[case]
    first = train_ngram(workspace, "first", text)
    overrides = ["data.held_out=0", "data.unit=line", "data.vocabulary=first"]
    member = train_ngram(workspace, "member", member_text, *overrides)
    if is_older:
        convert_to_older_run(first, member)
    result = run_cli("evaluate", "run=first", "mix=[member]", "save=mixed")
    result.assert_error("member", "of the valid text", "data.valid and data.test")
    assert not Path("mixed").exists()


@pytest.mark.slow
def test_overlap_of_other_text_counts_every_member(workspace):
    first, second, unseen = (make_sentences(300, seed) for seed in range(3))
    train_ngram(workspace, "first", first)
    train_ngram(workspace, "second", second, "data.held_out=0", "data.vocabulary=first")
    workspace.write("test.txt", "\n".join([first[0], second[0], second[9], unseen[0]]))
    assert workspace.evaluate("first", "data.test=test.txt")["test"]["overlap"] == 0.25
    assert workspace.evaluate("first", "mix=[second]", "save=mixed")["test"]["overlap"] == 0
    copy = shutil.copytree("mixed", Path("older"))
    convert_to_older_run(copy)
    assert workspace.evaluate(copy, "data.test=test.txt")["test"]["overlap"] == 0.75
    for name in ("first", "second"):
        shutil.rmtree(name)
        Path(f"{name}.txt").unlink()
    assert workspace.evaluate("mixed", "data.test=test.txt")["test"]["overlap"] == 0.75
    assert workspace.evaluate("mixed")["test"]["overlap"] == 0


@pytest.mark.slow
def test_saved_mixture_is_rejected_on_splits_that_a_member_trained_on(workspace):
    train_ngram(workspace, "first", BOOK)
    train_ngram(workspace, "member", BOOK, "data.held_out=0", "data.vocabulary=first")
    workspace.write("new.txt", "\n".join(make_sentences(20, seed=1)))
    run_cli("evaluate", "run=first", "mix=[member]", "data.test=new.txt").assert_error("valid text")
    workspace.evaluate("first", "mix=[member]", "data.valid=new.txt", "save=mixed")
    run_cli("evaluate", "run=mixed").assert_error("trained on 100% of the valid text")


@pytest.mark.slow
def test_member_with_unknown_training_text_is_named(workspace):
    train_ngram(workspace, "first", BOOK)
    convert_to_older_run(train_ngram(workspace, "member", BOOK))
    Path("member.txt").unlink()
    result = run_cli("evaluate", "run=first", "mix=[member]")
    assert (result.code, "unknown training text of member" in result.err) == (0, True)


@pytest.mark.slow
def test_overlap_counts_every_ancestor(workspace):
    def train(name, sentences, *overrides):
        path = workspace.write(f"{name}.txt", "\n".join(sentences))
        result = workspace.try_train(name, f"data.path={path}", "trainer.max_steps=2", *overrides)
        assert result.code == 0, result.err
        return result

    train("base", BOOK)
    assert "trained on" not in train("middle", make_sentences(100, 1), "init_from=base").err
    shutil.rmtree("base")
    result = train("tuned", BOOK[:300], "init_from=middle")
    assert "middle was trained on 100% of the test text" in result.err
    shutil.rmtree("middle")
    assert workspace.evaluate("tuned")["test"]["overlap"] == 1
    assert "tuned was trained on 100%" in run_cli("compare", "tuned", "tuned").err
    assert run_cli("train", "resume=tuned", "run_dir=fork", "trainer.max_steps=3").code == 0
    assert workspace.evaluate("fork")["test"]["overlap"] == 1
    assert [read_results(Path(run))["test"]["overlap"] for run in ("tuned", "fork")] == [1, 1]
