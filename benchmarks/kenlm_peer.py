"""Compare the n-gram with KenLM. Requires `lmplz`, `build_binary` and the `kenlm` module."""

import math
import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import rnnlab
from benchmarks.comparisons import load_penn_treebank
from benchmarks.harness import (
    ModelCache,
    measure_command,
    measure_median_time,
    print_comparison,
    run_in_subprocess,
)
from rnnlab.data.corpora.downloads import read_ptb_text
from rnnlab.models.ngram.arpa_writer import write_arpa
from rnnlab.models.ngram.kneser_ney import estimate_kneser_ney
from rnnlab.models.ngram.model import NgramLM
from rnnlab.runs.saved_model import save_model

_ORDER = 5


def _read_kenlm_text(split: str) -> str:
    return read_ptb_text(split).replace("<unk>", "UNK")  # lmplz rejects <unk> in its input


def _measure_rnnlab_build(output: Path) -> float:
    """Return the seconds from text to `output`, an ARPA file or a model directory, uncached."""

    def build_model() -> None:
        with tempfile.TemporaryDirectory() as os.environ["RNNLAB_CACHE"]:
            corpus = load_penn_treebank()
            model = NgramLM(len(corpus.codec.vocabulary), order=_ORDER)
            model.table = estimate_kneser_ney(corpus.train.ids, model.vocab_size, _ORDER).table
            if output.suffix == ".arpa":
                write_arpa(model, corpus.codec.vocabulary, output)
            else:
                save_model(model, corpus.codec, output)

    return measure_median_time(build_model, repeats=5)[0]


def _measure_kenlm_scoring(binary: Path, split: str) -> tuple[float, float]:
    import kenlm

    model, lines = kenlm.Model(str(binary)), _read_kenlm_text(split).splitlines()
    return measure_median_time(
        lambda: sum([model.score(line) for line in lines]) * math.log(10), repeats=25
    )


def _measure_rnnlab_scoring(directory: Path, split: str) -> tuple[float, float]:
    predictor, lines = rnnlab.load(directory, device="cpu"), read_ptb_text(split).splitlines()
    return measure_median_time(
        lambda: sum([score.log_prob for score in predictor.score(lines)]), repeats=25
    )


def benchmark_ngram(model_cache: ModelCache) -> None:
    if not (shutil.which("lmplz") and shutil.which("build_binary") and find_spec("kenlm")):
        print("skipped: needs KenLM's lmplz and build_binary on the PATH, and the kenlm module")
        return
    model_cache.directory.mkdir(parents=True, exist_ok=True)
    text_path, arpa, binary, model_directory = (
        model_cache.directory / name for name in ("kn.txt", "kn.arpa", "kn.bin", "kn")
    )
    text_path.write_text(_read_kenlm_text("train"))

    def estimate_arpa() -> None:
        # Its default is to take 80% of the memory, which is slower at this size.
        measure_command("lmplz", "-o", _ORDER, "-S", "200M", "--text", text_path, "--arpa", arpa)

    def build_model() -> None:
        estimate_arpa()
        measure_command("build_binary", arpa, binary)

    print_comparison(
        "Penn Treebank text to an ARPA file",
        measure_median_time(estimate_arpa, repeats=5)[0],
        run_in_subprocess(_measure_rnnlab_build, arpa.with_stem("rnnlab")),
    )
    print_comparison(
        "Penn Treebank text to a 5-gram",
        measure_median_time(build_model, repeats=5)[0],
        run_in_subprocess(_measure_rnnlab_build, model_directory),
    )
    for split in ("train", "test"):
        baseline, expected = run_in_subprocess(_measure_kenlm_scoring, binary, split)
        seconds, actual = run_in_subprocess(_measure_rnnlab_scoring, model_directory, split)
        details = f"log-probability {expected:.1f} and {actual:.1f}"
        print_comparison(f"scoring the {split} sentences", baseline, seconds, details=details)
