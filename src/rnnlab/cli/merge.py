"""`rnnlab merge`"""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rnnlab.cli.flags import (
    add_encoding,
    add_imports,
    add_ngram_output,
    add_option,
    add_switch,
    parse_float_list,
)
from rnnlab.errors import require
from rnnlab.system.console import format_number, format_table, log_info, print_json
from rnnlab.system.files import is_stream

_MAX_WEIGHT_SUM_ERROR = 0.015  # as from 0.33,0.33,0.33
_COLUMNS = {
    "model": ("model", ""),
    "weight": ("weight", ".4f"),
    "oov_rate": ("OOV rate", ".2%"),
    "perplexity": ("perplexity", ".2f"),
}


def add_arguments(parser: ArgumentParser) -> None:
    summary = "two or more ARPA files or n-gram runs"
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help=summary)
    sources = parser.add_mutually_exclusive_group(required=True)
    add_option(sources, "--tune", Path, "fit the weights by EM on this text, one sentence per line")
    summary = "one for each model, with a sum of 1"
    sources.add_argument("--weights", type=parse_float_list, metavar="X,X", help=summary)
    add_ngram_output(parser)
    add_switch(parser, "--json", "print JSON Lines")
    add_encoding(parser)
    add_imports(parser)


def run_command(options: Namespace) -> None:
    from rnnlab.cli.table_io import FlagFileFormat
    from rnnlab.data.table_reader import read_texts
    from rnnlab.evaluation.interpolation import MergeTuner
    from rnnlab.models.ngram.merging import NgramInterpolator
    from rnnlab.runs import ngram_files

    paths, weights, output = options.models, options.weights, options.output
    require(len(paths) > 1, f"merge needs at least two models, got only {paths[0]}")
    if weights:
        require(len(weights) == len(paths), f"got {len(weights)} --weights for {len(paths)} models")
        require(min(weights) > 0, f"--weights must be positive, got {min(weights):g}")
        total = sum(weights)
        require(abs(total - 1) <= _MAX_WEIGHT_SUM_ERROR, f"--weights must sum to 1, got {total:g}")
        weights = [weight / total for weight in weights]
    ngram_files.check_ngram_output(output, paths)
    lines = list(read_texts(options.tune, FlagFileFormat(options.encoding))) if options.tune else []

    sources = list(map(ngram_files.load_ngram_model, paths))
    _, models, codecs = zip(*sources, strict=True)
    interpolator = NgramInterpolator(models, [codec.vocabulary for codec in codecs])
    codec = ngram_files.unite_codecs(sources, interpolator.vocabulary)
    tuner = MergeTuner(interpolator, codec, lines, options.tune) if options.tune else None
    weights = tuner.fit_weights() if tuner else weights
    merged = interpolator.merge_models(weights)
    ngram_files.write_ngram_model(merged, codec, output, paths)

    names = map(str, [*paths, output])
    rows = [{"model": name, "weight": w} for name, w in zip(names, [*weights, None], strict=True)]
    if tuner:
        for row, metrics in zip(rows, tuner.evaluate_models(merged), strict=True):
            row |= metrics._asdict()
    _print_rows(rows, options)
    if tuner:
        log_info(tuner.describe_tokens())


def _print_rows(rows: list[dict[str, Any]], options: Namespace) -> None:
    # The model itself may be going to standard output.
    with redirect_stdout(sys.stderr if is_stream(options.output) else sys.stdout):
        if options.json:
            for row in rows:
                print_json(row)
            return
        headings, specs = zip(*map(_COLUMNS.__getitem__, rows[0]), strict=True)
        cells = [list(map(format_number, row.values(), specs)) for row in rows]
        print(format_table(headings, cells), flush=True)
