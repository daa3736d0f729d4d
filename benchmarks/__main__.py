"""python -m benchmarks [SECTION ...]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import comparisons, kenlm_peer, speech, wide
from benchmarks.harness import ModelCache
from rnnlab.system.hardware import describe_hardware

SECTIONS = {
    "training": comparisons.benchmark_training,
    "float32": comparisons.benchmark_float32_training,
    "own_cell": comparisons.benchmark_custom_cell,
    "evaluation": comparisons.benchmark_evaluation,
    "dynamic": comparisons.benchmark_dynamic,
    "output_layer": comparisons.benchmark_output_layer,
    "rescoring": comparisons.benchmark_rescoring,
    "beam": comparisons.benchmark_beam_search,
    "startup": comparisons.benchmark_startup,
    "ngram": kenlm_peer.benchmark_ngram,
    "merge_prune": speech.benchmark_merge_and_prune,
    "large_ngram": speech.benchmark_large_estimation,
    "rescoring_accuracy": speech.benchmark_rescoring_accuracy,
    "wide": wide.benchmark_large_vocabulary,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Time rnnlab. Use a machine that is otherwise idle."
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument(
        "--keep", type=Path, help="a directory in which to cache the trained models"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_cache = ModelCache((options.keep or Path(temporary_directory)).absolute())
        for name in options.sections or SECTIONS:
            print(f"\n## {name}", flush=True)
            SECTIONS[name](model_cache)


if __name__ == "__main__":
    main()
