"""Time rnnlab and the baselines on the same tasks."""

import csv
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Literal

import torch

import rnnlab
from benchmarks import baselines
from benchmarks.harness import (
    RNNLAB,
    ModelCache,
    measure_command,
    measure_median_time,
    print_comparison,
    run_in_subprocess,
)
from rnnlab.data.corpora.downloads import load_ptb_sources, read_ptb_text
from rnnlab.data.encoded import EncodedCorpus, Split
from rnnlab.data.preparation import prepare_corpus
from rnnlab.data.sentences import TextLayout
from rnnlab.data.tokenization import Tokenization
from rnnlab.dynamic.all_layers import Dynamic, compute_gradient_rms
from rnnlab.dynamic.rules import Rule
from rnnlab.dynamic.stage import DynamicStage, TuningData
from rnnlab.inference.nbest import read_nbest_lists
from rnnlab.inference.rescoring import NbestRescorer, score_hypotheses
from rnnlab.inference.search import Limits
from rnnlab.inference.split_scoring import score_split
from rnnlab.models import LanguageModel
from rnnlab.runs.saved_model import load_model
from rnnlab.system.user_imports import import_user_code

STEPS_PER_EPOCH = 1328  # of Penn Treebank at 20 x 35
_WARMUP_STEPS, _STEPS_BY_SIZE = 20, {200: 200, 650: 60}
_PAPER_RULE = Rule(segment=5, lr=1e-5, decay_rate=0.002, max_step=None, guard=False)
_CUSTOM_CELL_FILE = Path(__file__).parents[1] / "examples/own_cell.py"
_BEAM_SIZE, _BEAM_LENGTH = 5, 15


def load_penn_treebank() -> EncodedCorpus:
    return prepare_corpus(
        load_ptb_sources(), TextLayout("line"), Tokenization("whitespace", min_count=1), "ptb"
    )


def _to_tensor(split: Split) -> torch.Tensor:
    return torch.tensor(split.ids).long()


def _compute_perplexity(model: LanguageModel, split: Split) -> float:
    return score_split(model, split).double().mean().neg().exp().item()


def _measure_baseline_step(run: Path, step_count: int) -> float:
    return baselines.measure_training_step(
        baselines.BaselineLM(run), _to_tensor(load_penn_treebank().train), _WARMUP_STEPS, step_count
    )


def _measure_rnnlab_step(size: int, precision: str, *extra_overrides: str) -> float:
    """Return the seconds per step of `rnnlab train`, including Lightning's hooks and logging."""
    with tempfile.TemporaryDirectory() as run:
        overrides = [f"experiment=ptb_lstm_{size}", f"trainer.precision={precision}", "adapt=none"]
        step_count = _WARMUP_STEPS + _STEPS_BY_SIZE[size]
        overrides += [f"trainer.max_steps={step_count}", "trainer.limit_val_batches=1"]
        overrides += [f"trainer.log_every_n_steps={_WARMUP_STEPS}", *extra_overrides]
        overrides += ["trial={number:0}"]  # a trial skips the test split
        measure_command(*RNNLAB, "train", f"run_dir={run}", *overrides)
        with open(Path(run, "metrics.csv")) as file:
            first, *_, last = (row for row in csv.DictReader(file) if row["train/perplexity"])
    return (float(last["seconds"]) - float(first["seconds"])) / _STEPS_BY_SIZE[size]


def benchmark_training(model_cache: ModelCache, precision: str = "auto") -> None:
    for size, steps in _STEPS_BY_SIZE.items():
        run = model_cache.get_pytorch_example(size)
        baseline_time = run_in_subprocess(_measure_baseline_step, run, steps)
        rnnlab_time = _measure_rnnlab_step(size, precision)
        details = f"baseline epoch of training {baseline_time * STEPS_PER_EPOCH:.0f} s"
        label = f"step of ptb_lstm_{size}, precision {precision}"
        print_comparison(label, 1000 * baseline_time, 1000 * rnnlab_time, "ms", details)


def _measure_baseline_cell_step(run: Path) -> float:
    import_user_code([str(_CUSTOM_CELL_FILE)])
    model, ids = baselines.BaselineCellLM(run), _to_tensor(load_penn_treebank().train)
    return baselines.measure_training_step(model, ids, _WARMUP_STEPS, _STEPS_BY_SIZE[200])


def benchmark_custom_cell(model_cache: ModelCache) -> None:
    extra_overrides = [f"imports=[{_CUSTOM_CELL_FILE}]", "model.cell=mgu"]
    run = model_cache.get_model(
        "mgu_200", ["experiment=ptb_lstm_200", "trainer.max_steps=2", *extra_overrides]
    )
    baseline_time = run_in_subprocess(_measure_baseline_cell_step, run)
    rnnlab_time = _measure_rnnlab_step(200, "auto", *extra_overrides)
    label = "step of ptb_lstm_200 with examples/own_cell.py"
    print_comparison(label, 1000 * baseline_time, 1000 * rnnlab_time, "ms")


def benchmark_float32_training(model_cache: ModelCache) -> None:
    benchmark_training(model_cache, "32-true")


def _measure_baseline_evaluation(run: Path, batch_size: int) -> tuple[float, float]:
    model, ids = baselines.BaselineLM(run), _to_tensor(load_penn_treebank().valid.truncate(20_000))
    return measure_median_time(lambda: baselines.compute_perplexity(model, ids, batch_size))


def _measure_rnnlab_evaluation(run: Path) -> tuple[float, float]:
    model, split = rnnlab.load(run).model, load_penn_treebank().valid.truncate(20_000)
    return measure_median_time(lambda: _compute_perplexity(model, split))


def benchmark_evaluation(model_cache: ModelCache) -> None:
    # The default model is trained for longer, so each parallel chunk needs a longer warm-up.
    runs = {f"{size} units": model_cache.get_pytorch_example(size) for size in _STEPS_BY_SIZE}
    for name, run in (runs | {"default model": model_cache.get_default_model()}).items():
        rnnlab_time, rnnlab_ppl = run_in_subprocess(_measure_rnnlab_evaluation, run)
        for batch_size, description in ((1, "one stream"), (10, "baseline in 10 streams")):
            baseline_time, baseline_ppl = run_in_subprocess(
                _measure_baseline_evaluation, run, batch_size
            )
            details = f"perplexity {baseline_ppl:.3f} and {rnnlab_ppl:.3f}"
            label = f"20,000 tokens, {name}, {description}"
            print_comparison(label, baseline_time, rnnlab_time, details=details)


def _save_statistics(run: Path, file: Path) -> None:
    rms = compute_gradient_rms(rnnlab.load(run).model, load_penn_treebank().train, 50)
    torch.save(rms.cpu(), file)


def _measure_baseline_dynamic(run: Path, file: Path, token_count: int) -> tuple[float, float]:
    model = baselines.BaselineLM(run)
    ids = _to_tensor(load_penn_treebank().valid.truncate(token_count))
    rms = torch.load(file)
    return measure_median_time(
        lambda: baselines.compute_dynamic_perplexity(model, ids, rms, _PAPER_RULE), repeats=1
    )


def _measure_rnnlab_dynamic(run: Path, file: Path, token_count: int) -> tuple[float, float]:
    model = Dynamic(rnnlab.load(run).model, _PAPER_RULE)
    split = load_penn_treebank().valid.truncate(token_count)
    model.rms.copy_(torch.load(file))
    score_split(model, split.truncate(20))  # loads the compiled kernels
    return measure_median_time(lambda: _compute_perplexity(model, split), repeats=1)


def benchmark_dynamic(model_cache: ModelCache) -> None:
    cases = {
        "default model": (model_cache.get_default_model(), 2000),
        "ptb_lstm_650": (model_cache.get_pytorch_example(650), 1000),
    }
    for name, (run, token_count) in cases.items():
        file = run / "rms.pt"
        if not file.exists():
            run_in_subprocess(_save_statistics, run, file)
        baseline_time, baseline_ppl = run_in_subprocess(
            _measure_baseline_dynamic, run, file, token_count
        )
        rnnlab_time, rnnlab_ppl = run_in_subprocess(_measure_rnnlab_dynamic, run, file, token_count)
        details = f"perplexity {baseline_ppl:.3f} and {rnnlab_ppl:.3f}"
        details += f"; {token_count / rnnlab_time:.0f} tokens/s"
        label = f"{token_count:,} tokens, segment 5, {name}"
        print_comparison(label, baseline_time, rnnlab_time, details=details)


def _measure_adaptation(
    run: Path, layers: Literal["all", "output"], token_count: int
) -> tuple[float, float]:
    corpus = load_penn_treebank()
    stage = DynamicStage(layers=layers, tune=False, statistics_batches=10)
    model = stage.adapt(
        rnnlab.load(run).model, TuningData(lambda: corpus.train, lambda: corpus.valid)
    )
    score_split(model, corpus.valid.truncate(100))  # loads the compiled kernels
    split = corpus.valid.truncate(token_count)
    return measure_median_time(lambda: _compute_perplexity(model, split), repeats=1)


def benchmark_output_layer(model_cache: ModelCache) -> None:
    """Compare adapting the output layer with rnnlab's adaptation of every weight."""
    run = model_cache.get_model("cpu", ["experiment=ptb_cpu", "trainer.max_steps=300"])
    token_count = 32_000
    (baseline_time, baseline_ppl), (rnnlab_time, rnnlab_ppl) = (
        run_in_subprocess(_measure_adaptation, run, layers, token_count)
        for layers in ("all", "output")
    )
    details = f"perplexity {baseline_ppl:.3f} and {rnnlab_ppl:.3f}"
    details += f"; {token_count / rnnlab_time:.0f} tokens/s"
    label = f"{token_count:,} tokens, segment 20, ptb_cpu"
    print_comparison(label, baseline_time, rnnlab_time, details=details)


def _measure_baseline_rescoring(run: Path, file: Path) -> tuple[float, list[str]]:
    model = baselines.BaselineLM(run)
    codec = load_model(run).codec
    utterances = read_nbest_lists(file)[:400]

    def select_best(texts: list[str], first_pass: list[float]) -> str:
        log_probs = baselines.score_sentences(model, list(map(codec.encode, texts)))
        totals = [
            score + 0.3 * log_prob for score, log_prob in zip(first_pass, log_probs, strict=True)
        ]
        return texts[totals.index(max(totals))]

    return measure_median_time(
        lambda: [select_best(utterance.hypotheses, utterance.scores) for utterance in utterances],
        repeats=1,
    )


def _measure_rnnlab_rescoring(run: Path, file: Path) -> tuple[float, list[str]]:
    predictor, utterances = rnnlab.load(run), read_nbest_lists(file)[:400]

    def rescore_lists() -> list[str]:
        rescorer = NbestRescorer(utterances, [score_hypotheses(predictor, utterances)])
        weights = rescorer.default_weights._replace(unknown_penalty=(0.0,))
        return [best.text for best in rescorer.select_best_hypotheses(weights)]

    return measure_median_time(rescore_lists, repeats=1)


def benchmark_rescoring(model_cache: ModelCache) -> None:
    if "RNNLAB_TEST_DATA" not in os.environ:
        print("skipped: RNNLAB_TEST_DATA must name a directory with asr/dev_clean.jsonl")
        return
    arguments = (
        model_cache.get_default_model(),
        Path(os.environ["RNNLAB_TEST_DATA"], "asr/dev_clean.jsonl"),
    )
    baseline_time, expected = run_in_subprocess(_measure_baseline_rescoring, *arguments)
    rnnlab_time, actual = run_in_subprocess(_measure_rnnlab_rescoring, *arguments)
    details = _format_agreement(expected, actual)
    print_comparison("400 ten-best lists", baseline_time, rnnlab_time, details=details)


def _load_prompts(count: int) -> list[str]:
    lines = read_ptb_text("valid").splitlines()[::7][:count]
    return [" ".join(line.split()[: 3 + index % 6]) for index, line in enumerate(lines)]


def _measure_baseline_beam(run: Path, count: int) -> tuple[float, list[str]]:
    model, codec, prompts = baselines.BaselineLM(run), load_model(run).codec, _load_prompts(count)

    def search_prompt(prompt: str) -> str:
        return codec.decode(
            baselines.run_beam_search(model, codec.encode(prompt), _BEAM_SIZE, _BEAM_LENGTH)
        )

    return measure_median_time(
        lambda: list(map(search_prompt, prompts)), repeats=max(3, 30 // count)
    )


def _measure_rnnlab_beam(run: Path, count: int) -> tuple[float, list[str]]:
    predictor = rnnlab.load(run)
    prompts = _load_prompts(count)
    limits = Limits(_BEAM_LENGTH, _BEAM_LENGTH)
    return measure_median_time(
        lambda: [
            result.text for result in predictor.generate(prompts, beam=_BEAM_SIZE, limits=limits)
        ],
        repeats=max(3, 30 // count),
    )


def benchmark_beam_search(model_cache: ModelCache) -> None:
    run = model_cache.get_default_model()
    for count in (100, 1):
        baseline_time, expected = run_in_subprocess(_measure_baseline_beam, run, count)
        rnnlab_time, actual = run_in_subprocess(_measure_rnnlab_beam, run, count)
        label = f"beam of {_BEAM_SIZE}, {_BEAM_LENGTH} words, prompts: {count}"
        details = _format_agreement(expected, actual)
        print_comparison(label, baseline_time, rnnlab_time, details=details)


def _format_agreement(expected: list[str], actual: list[str]) -> str:
    match_count = sum(first == second for first, second in zip(expected, actual, strict=True))
    return f"{match_count} of {len(actual)} results equal"


def benchmark_startup(model_cache: ModelCache) -> None:
    sentence = model_cache.directory / "sentence.txt"
    commands = {
        "rnnlab --help": (*RNNLAB, "--help"),
        "import torch": (sys.executable, "-c", "import torch"),
        "rnnlab score, one sentence": (*RNNLAB, "score", model_cache.get_default_model(), sentence),
    }
    sentence.write_text("The company said it expects to report a loss.\n")
    # Interleave the commands, so that a temporary slowdown affects all of them equally.
    rounds = [
        [measure_command(*arguments).seconds for arguments in commands.values()] for _ in range(7)
    ]
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name:<44} {statistics.median(times):.3f} s")
