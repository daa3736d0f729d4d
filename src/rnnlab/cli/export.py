"""`rnnlab export`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rnnlab.cli.flags import add_imports, add_option, refuse_flags
from rnnlab.system.console import log_info
from rnnlab.system.files import check_output_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    formats = parser.add_mutually_exclusive_group(required=True)
    add_option(formats, "--arpa", Path, "may end in .gz, .bz2 or .xz")
    add_option(formats, "--onnx", Path, "one step of the network; FILE.json gets its vocabulary")
    summary = "give the graph the inputs and outputs that this recognizer of sherpa-onnx expects"
    parser.add_argument("--layout", choices=("sherpa-online", "sherpa-offline"), help=summary)
    add_imports(parser)


def run_command(options: Namespace) -> None:
    (_export_onnx if options.onnx else _export_arpa)(options)


def _export_arpa(options: Namespace) -> None:
    from rnnlab.models.ngram.arpa_writer import ARPA_SIGNATURE, write_arpa
    from rnnlab.runs.ngram_files import load_ngram_model, log_ngram_counts

    refuse_flags(options, ["layout"], "needs --onnx")
    check_output_path(options.arpa, ARPA_SIGNATURE)
    _, model, codec = load_ngram_model(options.run)
    write_arpa(model, codec.vocabulary, options.arpa)
    log_ngram_counts(model, options.arpa)


def _export_onnx(options: Namespace) -> None:
    from rnnlab.runs.onnx_export import write_onnx
    from rnnlab.runs.saved_model import load_model

    model, codec, _ = load_model(options.run)
    vocabulary_path, *data_paths = write_onnx(model, codec, options.onnx, options.layout)
    weights = "".join(f", its weights to {path}" for path in data_paths)
    log_info(f"wrote {options.onnx}{weights}, and its vocabulary to {vocabulary_path}")
