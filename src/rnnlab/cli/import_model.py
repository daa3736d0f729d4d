"""`rnnlab import`"""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from rnnlab.cli.flags import add_encoding, add_imports, add_option
from rnnlab.errors import require
from rnnlab.system.console import log_info

_PRETRAINED_PREFIX = "hf:"


def add_arguments(parser: ArgumentParser) -> None:
    summary = "an ARPA file, or hf:NAME for a causal model on the hub or in a directory"
    parser.add_argument("source", metavar="SOURCE", help=summary)
    parser.add_argument("run", type=Path, metavar="RUN", help="the run directory to create")
    parser.add_argument("--like", type=Path, metavar="RUN", help="tokenize as this model does")
    add_option(parser, "--max-context", int, "tokens in the window of hf:NAME; by default its own")
    add_encoding(parser)
    add_imports(parser)


def run_command(options: Namespace) -> None:
    from rnnlab.runs.run_directory import Run

    Run(options.run).check_no_existing_run()
    if options.source.startswith(_PRETRAINED_PREFIX):
        _import_pretrained(options)
    else:
        _import_arpa(options)


def _import_pretrained(options: Namespace) -> None:
    from rnnlab.runs.pretrained_import import import_pretrained
    from rnnlab.runs.saved_model import save

    require(not options.like, "--like is for ARPA files; a pretrained model has its own tokenizer")
    require(options.encoding == "utf-8", "--encoding is for ARPA files")
    name = os.path.expanduser(options.source.removeprefix(_PRETRAINED_PREFIX))
    require(bool(name), "hf: must be followed by a hub name or a directory")
    model, codec = import_pretrained(name, options.max_context)
    save(model, codec, options.run)
    size = f"{model.parameter_count:,} parameters, a context of {model.max_context:,} tokens"
    log_info(f"imported {name} into {options.run}: {size}")


def _import_arpa(options: Namespace) -> None:
    from rnnlab.runs.saved_model import load_arpa, load_model, save

    require(options.max_context is None, "--max-context is for hf:NAME, not for ARPA files")
    path = Path(options.source)
    require(not path.is_dir(), f"{path} is a directory; for a pretrained model give hf:{path}")
    base_codec = load_model(options.like).codec if options.like else None
    model, codec = load_arpa(path, options.encoding)
    if base_codec:
        codec = replace(base_codec, vocabulary=codec.vocabulary, word_list=None)
    save(model, codec, options.run)
    log_info(f"read {model.parameter_count:,} n-grams up to order {model.order} into {options.run}")
    if not model.scores_unknown:
        log_info("it has no <unk>, so its vocabulary is closed: OOV words are counted, not scored")
