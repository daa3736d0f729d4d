"""Merging and pruning beside OpenGrm NGram, large estimation beside KenLM, and rescoring."""

import os
import shlex
import shutil
import time
from pathlib import Path

import numpy as np

import rnnlab
from benchmarks.harness import RNNLAB, Cost, ModelCache, measure_command, print_comparison
from rnnlab.evaluation.nbest_metrics import build_metric
from rnnlab.evaluation.nbest_tuning import tune_weights
from rnnlab.inference.nbest import read_nbest_lists
from rnnlab.inference.rescoring import NbestRescorer, score_hypotheses

_VOCAB_SIZE, _MAX_SENTENCE_WORDS, _SENTENCES_PER_CHUNK = 200_000, 38, 100_000
_WORDS_BY_NGRAM_COUNT = {"1M": 440_000, "30M": 17_400_000}  # for a 4-gram
_LARGE_WORD_COUNT = int(os.environ.get("RNNLAB_BENCHMARK_WORDS", 800_000_000))
_NGRAM_DATA = ("model=ngram", "model.order=4", "data=text", "data.tokenizer=whitespace")
_NGRAM_DATA += ("data.unit=line", "data.min_count=1", "data.held_out=0")


def write_markov_text(path: Path, word_count: int, seed: int = 0) -> Path:
    """Write about `word_count` Zipf-distributed words to `path`, unless it exists.

    Half of the words are among the few that the previous two favor, so n-grams recur as in text.
    """
    if path.exists():
        return path
    rng, ranks = np.random.default_rng(seed), np.arange(_VOCAB_SIZE)
    spellings = np.array([f"w{rank:03x} " for rank in ranks] + ["\n", ""], "S7")
    shape = _MAX_SENTENCE_WORDS + 1, min(_SENTENCES_PER_CHUNK, word_count // 20)
    with path.open("wb") as file:
        for _ in range(round(word_count / (20 * shape[1]))):
            quantiles, ids = rng.random(shape), np.zeros(shape, np.int64)
            for position, (row, draws) in enumerate(zip(ids, quantiles, strict=True)):
                context = ids[position - 1] * 31 + ids[position - 2] % 3
                favored = ((context + (draws * 8).astype(int)) * 0.6180339887498949) % 1
                row[:] = (_VOCAB_SIZE + 1) ** np.where(draws < 0.5, favored, 2 * draws - 1) - 1
            lengths = rng.integers(2, shape[0], shape[1])
            distances = np.arange(shape[0]) - lengths[:, None]
            ids = np.where(distances < 0, ids.T, _VOCAB_SIZE + (distances > 0))
            file.write(spellings[ids].tobytes().translate(None, b"\0").replace(b" \n", b"\n"))
    return path


def _run_shell(command: str, directory: Path) -> Cost:
    return measure_command(
        "bash", "-c", f"set -eo pipefail; cd {shlex.quote(str(directory))}; {command}"
    )


def _estimate_arpa(path: Path, word_count: int, seed: int) -> Path:
    if not path.exists():
        text = write_markov_text(path.with_suffix(".txt"), word_count, seed)
        measure_command("lmplz", "-o", 4, "-S", "2G", "--text", text, "--arpa", path)
    return path


def _count_ngrams(path: Path) -> int:
    with path.open() as file:
        return sum(int(line.split("=")[1]) for line in file.readlines(200) if "=" in line)


def _describe_outputs(directory: Path, peer_cost: Cost, cost: Cost) -> str:
    text = write_markov_text(directory / "test.txt", 50_000, seed=9)
    paths = directory / "peer.arpa", directory / "rnnlab.arpa"
    sides = (
        f"{_count_ngrams(path):,} n-grams, perplexity "
        f"{rnnlab.load(path).perplexity(text, known=True):.2f}, {side.megabytes:,.0f} MB"
        for path, side in zip(paths, (peer_cost, cost), strict=True)
    )
    return "; ".join(sides)


def benchmark_merge_and_prune(model_cache: ModelCache) -> None:
    if not (shutil.which("lmplz") and shutil.which("ngramshrink")):
        print("skipped: needs KenLM's lmplz and OpenGrm NGram on the PATH")
        return
    for name, word_count in _WORDS_BY_NGRAM_COUNT.items():
        (directory := model_cache.directory / f"speech_{name}").mkdir(parents=True, exist_ok=True)
        whole = _estimate_arpa(directory / "whole.arpa", word_count, 0)
        halves = [
            _estimate_arpa(directory / f"{i}.arpa", word_count * 48 // 100, i) for i in (1, 2)
        ]
        size = _count_ngrams(whole) // 7
        commands = {
            f"prune {_count_ngrams(whole):,} n-grams": (
                "ngramread --ARPA whole.arpa | ngramshrink --method=relative_entropy "
                f"--target_number_of_ngrams={size - 1} | ngramprint --ARPA > peer.arpa",
                ["prune", whole, "--max-ngrams", size],
            ),
            f"merge {sum(map(_count_ngrams, halves)):,} n-grams": (
                "ngrammerge --method=model_merge --normalize --alpha=0.5 --beta=0.5 "
                "<(ngramread --ARPA 1.arpa) <(ngramread --ARPA 2.arpa) "
                "| ngramprint --ARPA > peer.arpa",
                ["merge", *halves, "--weights", "0.5,0.5"],
            ),
        }
        for label, (peer_command, arguments) in commands.items():
            peer_cost = _run_shell(peer_command, directory)
            cost = measure_command(*RNNLAB, *arguments, "--output", directory / "rnnlab.arpa")
            details = _describe_outputs(directory, peer_cost, cost)
            print_comparison(label, peer_cost.seconds, cost.seconds, details=details)


def benchmark_large_estimation(model_cache: ModelCache) -> None:
    """Time a 4-gram without n-grams seen once, from text to ARPA. It needs tens of GB of disk."""
    if not shutil.which("lmplz"):
        print("skipped: needs KenLM's lmplz on the PATH")
        return
    (directory := model_cache.directory / "speech_large").mkdir(parents=True, exist_ok=True)
    write_markov_text(directory / "text.txt", _LARGE_WORD_COUNT)
    command = shlex.join(map(str, RNNLAB))
    train = f"{command} train {shlex.join(_NGRAM_DATA)} 'model.prune=[0,1]' data.path=text.txt"
    cost = _run_shell(
        f"rm -rf run; RNNLAB_CACHE=cache {train} run_dir=run; "
        f"{command} export run --arpa rnnlab.arpa; rm -r run cache",
        directory,
    )
    print(f"rnnlab: {cost}", flush=True)
    # In so much synthetic text no word is rare, so both sides use the fallback unigram discounts.
    peer = "lmplz -o 4 --prune 0 1 --discount_fallback -S 12G -T . <text.txt >peer.arpa"
    peer_cost = _run_shell(peer, directory)
    counts = [_count_ngrams(directory / name) for name in ("peer.arpa", "rnnlab.arpa")]
    details = f"{counts[0]:,} and {counts[1]:,} n-grams; "
    details += f"{peer_cost.megabytes:,.0f} and {cost.megabytes:,.0f} MB"
    print_comparison(
        f"{_LARGE_WORD_COUNT:,} words", peer_cost.seconds, cost.seconds, details=details
    )


def benchmark_rescoring_accuracy(model_cache: ModelCache) -> None:
    """Print the WER of each model and of their combinations, with weights tuned on dev-clean."""
    if "RNNLAB_TEST_DATA" not in os.environ:
        print("skipped: RNNLAB_TEST_DATA must name a directory with asr/dev_clean.jsonl")
        return
    directory = Path(os.environ["RNNLAB_TEST_DATA"], "asr")
    data = [
        "data=text",
        f"data.path={directory / 'lm_text.txt'}",
        "data.tokenizer=bpe",
        "data.unit=line",
    ]
    ngram, lstm = ["model=ngram", "model.order=4"], ["trainer.max_epochs=5", "model.dropout=0.2"]
    runs = {
        "4-gram": model_cache.get_model("asr_ngram", [*data, *ngram, "data.held_out=0"]),
        "LSTM": model_cache.get_model("asr_lstm", [*data, *lstm, "data.held_out=0.01"]),
        "distilgpt2": model_cache.directory / "distilgpt2",
    }
    if not runs["distilgpt2"].exists():
        measure_command(*RNNLAB, "import", "hf:distilbert/distilgpt2", runs["distilgpt2"])
    splits = [read_nbest_lists(directory / f"{name}_clean.jsonl") for name in ("dev", "test")]
    scores = {}
    for name, run in runs.items():
        start_time = time.perf_counter()
        scores[name] = [score_hypotheses(rnnlab.load(run), lists) for lists in splits]
        print(f"{name} scores both sets in {time.perf_counter() - start_time:.0f} s", flush=True)
    for names in (["4-gram"], ["LSTM"], ["distilgpt2"], ["4-gram", "LSTM"], list(runs)):
        rescorers = [
            NbestRescorer(lists, [scores[name][index] for name in names])
            for index, lists in enumerate(splits)
        ]
        metrics = [build_metric("wer", rescorer) for rescorer in rescorers]
        weights = tune_weights(rescorers[0], metrics[0])
        dev, test = (
            metric.evaluate_ranking(rescorer.compute_totals(weights))
            for rescorer, metric in zip(rescorers, metrics, strict=True)
        )
        print(f"{' + '.join(names):<28} dev {dev:.3f}  test {test:.3f}  {weights}", flush=True)
