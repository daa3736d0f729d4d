"""The outputs of `evaluate`, the text that it reads, and the inputs of `compare`."""

import math
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import sacrebleu

import rnnlab
from rnnlab.inference.oov import UnknownWordsWarning
from rnnlab.jobs import evaluate
from tests.support import (
    make_toy_pairs,
    make_toy_text,
    read_directory_contents,
    read_results,
    run_cli,
    spawn_cli,
    wait_for_exit,
)


@contextmanager
def limit_file_size(byte_count):
    """Make larger writes fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture
def mix_command(trained_runs):
    return ["evaluate", f"run={trained_runs['lstm']}", f"mix=[{trained_runs['ngram']}]"]


@pytest.mark.slow
def test_failed_save_can_be_retried(workspace, mix_command):
    assert run_cli(*mix_command, "save=whole").code == 0
    with limit_file_size(Path("whole/model/weights.safetensors").stat().st_size):
        run_cli(*mix_command, "save=mixed").assert_error("cannot write", "dynamic")
    assert run_cli(*mix_command, "save=mixed").code == 0
    assert read_results(Path("mixed")) == read_results(Path("whole"))


@pytest.mark.slow
def test_second_of_two_concurrent_saves_is_rejected(workspace, mix_command, monkeypatch):
    contents, format_table = {}, evaluate.format_results_table

    def save_meanwhile(results):
        assert wait_for_exit(spawn_cli(*mix_command, "save=mixed")).code == 0
        contents.update(read_directory_contents(Path("mixed")))
        return format_table(results)

    monkeypatch.setattr(evaluate, "format_results_table", save_meanwhile)
    run_cli(*mix_command, "adapt=none", "save=mixed").assert_error("already contains a run")
    assert read_directory_contents(Path("mixed")) == contents


def test_output_paths_expand_home_directory(workspace, mix_command, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace.directory / "home"))
    result = run_cli(*mix_command, "out=~/x.json", "save=~/mixed", "plot=~/loss.svg")
    assert result.code == 0, result.err
    assert all(Path("home", name).exists() for name in ("x.json", "mixed/model", "loss.svg"))
    assert not Path("~").exists()


def test_save_stores_another_rule_and_leaves_the_run(workspace, trained_runs):
    contents = read_directory_contents(shutil.copytree(trained_runs["lstm"], Path("run")))
    metrics = workspace.evaluate("run", "adapt.update=sgd", "adapt.lr=0.05", "save=sgd")["test"]
    assert read_directory_contents(Path("run")) == contents
    assert read_results(Path("sgd"))["test"] == metrics
    assert workspace.evaluate("sgd")["test"] == pytest.approx(metrics)
    text = make_toy_text(9).replace("\n", " ")
    scores = [rnnlab.load(run, dynamic=True).score(text)[0].log_prob for run in ("run", "sgd")]
    assert scores[0] != pytest.approx(scores[1])
    assert {row["status"] for row in run_cli("report", "sgd", "--json").json_rows} == {"finished"}
    run_cli("evaluate", "run=run", "adapt=none", "save=x").assert_error("mixture or a tuned rule")


def test_text_file_does_not_inherit_table_settings(workspace):
    rows = "".join(f"1;{line}\n" for line in make_toy_text(200).splitlines())
    table = workspace.write("a.csv", f"id;body\n{rows}")
    workspace.train("run", "model=ngram", f"data.path={table}", "data.column=body")
    workspace.write("b.txt", "a cat sees the ball\n")
    workspace.write("b.csv", "id;body\n1;a cat sees the ball\n")
    for file in ("b.txt", "b.csv"):
        assert workspace.evaluate("run", f"data.test={file}")["test"]["tokens"] == 6
    run_cli("evaluate", "run=run", "data.unit=line").assert_error("data.unit needs other text")


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_bits_per_character_counts_the_file_or_is_not_reported(workspace, tokenizer):
    text = make_toy_text(100)
    spaced = workspace.write("spaced.txt", text.replace(" the ", " \t  the "))
    overrides = ["model=ngram", f"data.tokenizer={tokenizer}", f"data.path={spaced}"]
    assert read_results(workspace.train("run", *overrides))["test"]["bits_per_character"] is None
    marked = workspace.write("marked.txt", text.replace("a ", "<s> a "))
    assert workspace.evaluate("run", f"data.test={marked}")["test"]["bits_per_character"] is None
    content = text.replace(" the ", "  the ", 9) + "\n"
    metrics = workspace.evaluate("run", f"data.test={workspace.write('a.txt', content)}")["test"]
    bits = math.log2(metrics["perplexity"]) * metrics["tokens"]
    assert metrics["bits_per_character"] == pytest.approx(bits / len(content))


def test_full_disk_during_preparation_names_the_cache(workspace, monkeypatch):
    monkeypatch.setenv("RNNLAB_CACHE", str(workspace.directory / "cache"))
    # The first limit stops the sentences, and the second the larger array of token ids.
    for limit in (1000, 2 * workspace.corpus.stat().st_size):
        with limit_file_size(limit):
            result = workspace.try_train("run", "model=ngram", "data.tokenizer=char")
        result.assert_error(f"cannot write to {workspace.directory / 'cache'}", "RNNLAB_CACHE")
    assert not read_directory_contents(Path("cache"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "data.min_count=2 data.tokenizer=bpe",
        "data.max_vocab=300 data.tokenizer=tokenizer.json",
        "data.min_count=1 data.tokenizer=tokenizer.json",
        "data.held_out=0.1 data.valid=a.txt data.test=b.txt",
        "data.held_out=0 data.path=splits",
        "data.keep_blank_lines=true data.unit=paragraph data.path=splits",
    ],
)
def test_unused_data_setting_is_rejected(workspace, overrides):
    for name in ("a", "b", "splits/train", "splits/valid", "splits/test"):
        workspace.write(f"{name}.txt", make_toy_text(20))
    result = workspace.try_train("run", "model=ngram", *overrides.split())
    result.assert_error(f"{overrides.partition('=')[0]} has no effect")


@pytest.fixture
def new_pairs(workspace):
    """Write 30 pairs as two files and as a table. A third of the references are wrong."""
    pairs = make_toy_pairs(30, seed=9)
    pairs[:10] = [(source, f"{target}, cinco cinco.") for source, target in pairs[:10]]
    for language, side in zip(("en", "es"), zip(*pairs, strict=True), strict=True):
        workspace.write(f"new.{language}", "\n".join(side))
    workspace.write("new.tsv", "\n".join(map("\t".join, [("english", "spanish"), *pairs])))
    return pairs


@pytest.mark.slow
def test_translator_is_evaluated_on_new_pairs(workspace, translator, new_pairs):
    sources, references = map(list, zip(*new_pairs, strict=True))
    outputs = [output.text for output in rnnlab.load(translator).translate(sources)]
    results = workspace.evaluate(translator, "adapt=none", "data.test=new")
    assert results["valid"] is None
    assert results["test"]["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(outputs, [references]).score
    )
    table = ["data.valid=new.tsv", "data.source=english", "data.target=spanish"]
    assert workspace.evaluate(translator, "adapt=none", *table)["valid"] == results["test"]
    run_cli("evaluate", f"run={translator}", "data.test=new", "data.unit=line").assert_error("unit")


@pytest.mark.slow
def test_compare_scores_new_pairs_with_one_bleu_tokenizer(workspace, translator, new_pairs):
    results = shutil.copytree(translator, Path("other")) / "results.json"
    results.write_text(results.read_text().replace("tok:13a", "tok:char"))
    bleu = workspace.evaluate(translator, "adapt=none", "data.test=new")["test"]["bleu"]
    assert workspace.evaluate("other", "adapt=none", "data.test=new")["test"]["bleu"] != bleu
    (record,) = run_cli("compare", translator, "other", "--text", "new", "--json").json_rows
    assert (record["a"], record["b"], record["sentences"]) == pytest.approx((bleu, bleu, 30))


@pytest.mark.slow
def test_compare_dynamic_learns_from_earlier_references(workspace, translator):
    pairs = [(source, f"{target} cinco uno") for source, target in make_toy_pairs(20, seed=9)]
    workspace.write("new.tsv", "\n".join(map("\t".join, [("en", "es"), *pairs])))
    overrides = ["data.test=new.tsv", "adapt.update=sgd", "adapt.lr=0.3", "adapt.guard=false"]
    metrics = workspace.evaluate(translator, "adapt=dynamic", *overrides, "save=tuned")["test"]
    assert metrics["dynamic_perplexity"] < metrics["perplexity"]
    assert metrics["dynamic_bleu"] != metrics["bleu"]
    for metric in ("bleu", "perplexity"):
        flags = ["--text", "new.tsv", "--dynamic", "--metric", metric, "--json"]
        result = run_cli("compare", "tuned", "tuned", *flags)
        assert result.json_rows[0]["a"] == pytest.approx(metrics[f"dynamic_{metric}"], rel=1e-5)
        assert "earlier references" in result.err


def test_evaluate_joins_a_list_of_files(workspace, trained_runs):
    for name in ("a.txt", "b.txt"):
        workspace.write(name, "a cat sees the ball\n")
    assert (
        workspace.evaluate(trained_runs["ngram"], "data.test=[a.txt,b.txt]")["test"]["tokens"] == 12
    )


def test_compare_accepts_run_named_model(workspace, trained_runs):
    shutil.copytree(trained_runs["ngram"], "runs/model")
    (record,) = run_cli("compare", "runs/model", "runs/model/model", "--json").json_rows
    expected = read_results(trained_runs["ngram"])["test"]["perplexity"]
    assert (record["a"], record["b"]) == pytest.approx((expected, expected))


def test_compare_warns_of_unknown_words(workspace, trained_runs):
    text = workspace.write("a.txt", "el gato ve la pelota en the\n" * 12)
    with pytest.warns(UnknownWordsWarning):
        assert run_cli("compare", *trained_runs.values(), "--text", text).code == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--text three.txt", "at least 10 sentences, got 3"),
        ("--where-a model.cell=gru", "is one run"),
        ("--text three.txt --split valid", "--text or --split"),
        ("--encoding latin-1", "--encoding applies to --text"),
    ],
)
def test_compare_rejects_unusable_input(workspace, trained_runs, flags, cause):
    workspace.write("three.txt", make_toy_text(3))
    run_cli("compare", *trained_runs.values(), *flags.split()).assert_error(cause)
