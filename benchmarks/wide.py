"""Time and peak memory of every feature, small and large, by command line and from Python."""

import json
import os
import shutil
import tempfile
from functools import partial
from itertools import product
from operator import methodcaller
from pathlib import Path

import numpy as np

import rnnlab
from benchmarks.harness import (
    RNNLAB,
    Cost,
    ModelCache,
    get_peak_megabytes,
    measure_command,
    measure_median_time,
    run_in_subprocess,
)
from rnnlab.data.corpora.base import FileCorpus
from rnnlab.data.preparation import prepare_corpus
from rnnlab.data.sentences import TextLayout
from rnnlab.data.tokenization import Tokenization
from rnnlab.inference.search import Limits

_CORPORA = {
    "1M words, 10k types": (1_000_000, 10_000),
    "10M words, 100k types": (10_000_000, 100_000),
}
_SENTENCE_WORDS, _HELD_OUT_WORDS = 10, 10_000
_FAMILIES = {
    "lstm": ["model=lstm"],
    "gru": ["model=gru"],
    "rnn": ["model=rnn"],
    "feedforward": ["model=feedforward"],
    "lstm, head adaptive": ["model.head=adaptive", "model.tied=false"],
    "lstm, head pointer": ["model.head=pointer"],
    "mogrifier": ["model=mogrifier"],
    "transformer": ["model=transformer"],
    "awd_lstm": ["model=awd_lstm", "trainer.max_steps=5"],
    "spelling": ["model.spelling_weight=0.6"],
    "byte": ["data.tokenizer=byte", "model.prefix_buckets=65536"],
    "ngram": ["model=ngram"],
}


def write_zipf_text(path: Path, word_count: int, vocab_size: int, seed: int = 0) -> None:
    """Write `word_count` independent Zipf-distributed words to `path`, one sentence per line."""
    rng = np.random.default_rng(seed)
    vocabulary = np.array([f"w{rank:x}" for rank in range(vocab_size)], object)
    frequencies = 1 / np.arange(1, vocab_size + 1)
    with path.open("w") as file:
        for start in range(0, word_count, 1_000_000):
            shape = min(1_000_000, word_count - start) // _SENTENCE_WORDS, _SENTENCE_WORDS
            ids = rng.choice(vocab_size, shape, p=frequencies / frequencies.sum())
            file.writelines(f"{' '.join(row)}\n" for row in vocabulary[ids])


def _print_cost(label: str, interface: str, cost: Cost) -> None:
    print(f"{label:<58} {interface:<7} {cost.seconds:7.2f} s {cost.megabytes:6.0f} MB", flush=True)


def _benchmark_command(label: str, *arguments: object) -> None:
    _print_cost(label, "command", measure_command(*RNNLAB, *arguments))


def _measure_call(run: Path, call: methodcaller | None, dynamic: bool) -> Cost:
    load = partial(rnnlab.load, run, dynamic=dynamic)
    predictor = load()
    seconds, _ = measure_median_time(partial(call, predictor) if call else load, repeats=1)
    return Cost(seconds, get_peak_megabytes())


def _benchmark_call(
    label: str, run: Path, call: methodcaller | None = None, dynamic: bool = False
) -> None:
    """Time `call` on the loaded model, or loading itself if it is None. Imports are not timed."""
    _print_cost(label, "Python", run_in_subprocess(_measure_call, run, call, dynamic))


def _measure_preparation(corpus_path: Path) -> Cost:
    import datasets  # noqa: F401  (imports are not timed)

    with tempfile.TemporaryDirectory() as os.environ["RNNLAB_CACHE"]:
        sources = FileCorpus(path=str(corpus_path)).load_sources()
        seconds, _ = measure_median_time(
            lambda: prepare_corpus(sources, TextLayout(), Tokenization(min_count=1)), repeats=1
        )
    return Cost(seconds, get_peak_megabytes())


def benchmark_large_vocabulary(model_cache: ModelCache) -> None:
    for name, (word_count, vocab_size) in _CORPORA.items():
        directory = model_cache.directory / f"wide_{word_count}"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        print(f"\n### {name}")
        _benchmark_train_and_evaluate(directory, word_count, vocab_size)
        for benchmark, family in product(
            (_benchmark_scoring, _benchmark_generation, _benchmark_rescoring), ("lstm", "ngram")
        ):
            benchmark(directory, family, vocab_size)
        _benchmark_adaptation(directory, vocab_size)
        _benchmark_command(
            "export the 5-gram to ARPA",
            "export",
            directory / "ngram",
            "--arpa",
            directory / "lm.arpa",
        )
        _benchmark_command(
            "import that ARPA file", "import", directory / "lm.arpa", directory / "imported"
        )
        _benchmark_command(
            "export the lstm to ONNX", "export", directory / "lstm", "--onnx", directory / "lm.onnx"
        )
        _benchmark_command(
            "compare the lstm with the gru", "compare", directory / "lstm", directory / "gru"
        )
        _benchmark_translation(directory, word_count, vocab_size)
    _benchmark_reports(directory / "lstm", model_cache.directory / "many_runs")


def _benchmark_train_and_evaluate(directory: Path, word_count: int, vocab_size: int) -> None:
    corpus_path = directory / "corpus.txt"
    write_zipf_text(corpus_path, word_count, vocab_size)
    _print_cost("prepare the text", "Python", run_in_subprocess(_measure_preparation, corpus_path))
    data = [
        "data=text",
        f"data.path={corpus_path}",
        f"data.held_out={_HELD_OUT_WORDS / word_count}",
        "adapt=none",
    ]
    for family, overrides in _FAMILIES.items():
        duration = {"ngram": "whole", "awd_lstm": "5 steps"}.get(family, "50 steps")
        run = directory / family.split()[-1]
        limit = [] if family == "ngram" else ["trainer.max_steps=50"]
        arguments = [*data, *limit, *overrides, f"run_dir={run}"]
        _benchmark_command(f"train and test {family}, {duration}", "train", *arguments)
    evaluate = ("evaluate", f"run={directory / 'lstm'}")
    _benchmark_command("evaluate", *evaluate)
    _benchmark_command("evaluate, mixed with the 5-gram", *evaluate, f"mix=[{directory / 'ngram'}]")
    _benchmark_command(
        "evaluate with the cache, tuning it", *evaluate, "adapt=cache", "adapt.tune_tokens=2000"
    )
    limits = ("adapt.tune_tokens=1000", "adapt.max_tokens=2000", "adapt.statistics_batches=10")
    _benchmark_command(
        "evaluate 2,000 tokens dynamically, tuning first", *evaluate, "adapt=dynamic", *limits
    )


def _write_sentences(directory: Path, count: int, vocab_size: int) -> Path:
    file = directory / f"{count}_sentences.txt"
    write_zipf_text(file, count * _SENTENCE_WORDS, vocab_size, seed=1)
    return file


def _benchmark_scoring(directory: Path, family: str, vocab_size: int) -> None:
    run = directory / family
    _benchmark_call(f"load the {family}", run)
    # A network's time is proportional to vocab_size, so a larger vocabulary gets less text.
    max_count = 100_000 if family == "ngram" else 100_000 * 10_000 // vocab_size
    for count in (1, max_count // 10, max_count):
        file, label = (
            _write_sentences(directory, count, vocab_size),
            f"score {count:,} sentences, {family}",
        )
        _benchmark_command(label, "score", run, file)
        _benchmark_call(label, run, methodcaller("score", file.read_text()))
    file = _write_sentences(directory, 500, vocab_size)
    text, label = file.read_text(), f"surprisal and entropy of 500 sentences, {family}"
    _benchmark_command(label, "score", run, file, "--words")
    _benchmark_call(label, run, methodcaller("surprisal", text))
    _benchmark_call(f"perplexity of 500 sentences, {family}", run, methodcaller("perplexity", text))
    long_line_file = directory / "long_line.txt"
    words = _write_sentences(directory, 3000, vocab_size).read_text().split()
    long_line_file.write_text(f"{text}{' '.join(words)}\n{text}")
    _benchmark_command(
        f"score a line of 30,000 words among 1,000, {family}", "score", run, long_line_file
    )
    if family != "ngram":
        file, label = (
            _write_sentences(directory, 100, vocab_size),
            f"score 100 sentences dynamically, {family}",
        )
        _benchmark_command(label, "score", run, file, "--dynamic")
        _benchmark_call(label, run, methodcaller("score", file.read_text()), dynamic=True)


def _measure_update(run: Path, *texts: str) -> Cost:
    adapter = rnnlab.load(run).create_adapter()
    seconds, _ = measure_median_time(partial(adapter.update, *texts), repeats=1)
    return Cost(seconds, get_peak_megabytes())


def _benchmark_adaptation(directory: Path, vocab_size: int) -> None:
    run = directory / "lstm"
    for count in (1, 100):
        text = _write_sentences(directory, count, vocab_size).read_text()
        cost = run_in_subprocess(_measure_update, run, text)
        _print_cost(f"update an adapter with {count} sentences", "Python", cost)
    table = directory / "words.csv"
    rows = [
        f"{subject},{item},{word}\n"
        for subject in range(10)
        for item, line in enumerate(text.splitlines()[:20])
        for word in line.split()
    ]
    table.write_text("subject,item,word\n" + "".join(rows))
    score = "score", run, table, "--column", "word", "--group-by", "subject,item", "--by", "word"
    _benchmark_command("covariates of 10 subjects' 200 words", *score, "--covariates")
    _benchmark_command("the same, adapting to each", *score, "--dynamic", "--reset-by", "subject")


def _benchmark_generation(directory: Path, family: str, vocab_size: int) -> None:
    run, file = directory / family, _write_sentences(directory, 100, vocab_size)
    prompts = [line[:20] for line in file.read_text().splitlines()]
    file.write_text("".join(f"{prompt}\n" for prompt in prompts))
    _benchmark_call(
        f"next words after a prompt, {family}", run, methodcaller("next_words", prompts[0])
    )
    for count in (1, 200):
        label = f"sample {count} sentences, {family}"
        _benchmark_command(label, "generate", run, "--count", count, "--seed", 0)
        _benchmark_call(label, run, methodcaller("generate", count=count, seed=0))
    label = f"beam of 5 on 100 prompts, {family}"
    _benchmark_command(label, "generate", run, "--prompts", file, "--beam", 5)
    _benchmark_call(label, run, methodcaller("generate", prompts, beam=5))
    for beam_size in (100, 1000):
        search = methodcaller("generate", prompts[0], beam=beam_size, limits=Limits(20, 20))
        _benchmark_call(f"beam of {beam_size:,} for 20 words, {family}", run, search)


def _benchmark_translation(directory: Path, word_count: int, vocab_size: int) -> None:
    pairs, run = directory / "pairs", directory / "seq2seq"
    pairs.mkdir()
    for seed, language in enumerate(("en", "de")):
        write_zipf_text(pairs / f"all.{language}", word_count, vocab_size, seed)
    data = ["data=parallel", f"data.path={pairs}", "data.source=en", "data.target=de"]
    data += [f"data.held_out={100 * _SENTENCE_WORDS / word_count}", "adapt=none"]
    label = f"train and test seq2seq on {word_count // _SENTENCE_WORDS:,} pairs, 50 steps"
    _benchmark_command(
        label, "train", "model=seq2seq", *data, "trainer.max_steps=50", f"run_dir={run}"
    )
    for count in (1, 100):
        file, label = _write_sentences(directory, count, vocab_size), f"translate {count} sentences"
        _benchmark_command(label, "translate", run, file)
        _benchmark_call(label, run, methodcaller("translate", file.read_text()))
    _benchmark_command("sample translations of 100 sentences", "translate", run, file, "--sample")
    file = _write_sentences(directory, 20, vocab_size)
    label, edits = "learn from 20 post-edits", directory / "post_edits.txt"
    write_zipf_text(edits, 20 * _SENTENCE_WORDS, vocab_size, seed=2)
    _benchmark_command(f"translate and {label}", "translate", run, file, "--post-edits", edits)
    cost = run_in_subprocess(_measure_update, run, file.read_text(), edits.read_text())
    _print_cost(label, "Python", cost)


def _benchmark_rescoring(directory: Path, family: str, vocab_size: int) -> None:
    sentences = _write_sentences(directory, 500, vocab_size).read_text().splitlines()
    rows = (
        {
            "id": index,
            "hyps": [f"{line} w{end}" for end in range(10)],
            "scores": [0] * 10,
            "ref": line,
        }
        for index, line in enumerate(sentences)
    )
    nbest_file = directory / "lists.jsonl"
    nbest_file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    _benchmark_command(
        f"rescore 500 ten-best lists, {family}", "rescore", directory / family, nbest_file
    )


def _benchmark_reports(run: Path, directory: Path) -> None:
    print("\n### reports")
    config = (run / "config.yaml").read_text()
    for count in (20, 200):
        for index in range(count):
            run_copy = directory / str(count) / str(index)
            shutil.copytree(
                run,
                run_copy,
                ignore=shutil.ignore_patterns("model", "checkpoints"),
                dirs_exist_ok=True,
            )
            (run_copy / "config.yaml").write_text(
                config.replace("warmup_steps: null", f"warmup_steps: {index + 1}")
            )
        arguments = [directory / str(count), "--html", directory / "page.html"]
        _benchmark_command(f"report on {count} runs, with the dashboard", "report", *arguments)
    paper_flags = ["--latex", "--plot", directory / "curves.pdf"]
    _benchmark_command("LaTeX and a plot of 200 runs", "report", directory / "200", *paper_flags)
