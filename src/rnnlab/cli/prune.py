"""`rnnlab prune`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rnnlab.cli.flags import add_imports, add_ngram_output, add_option
from rnnlab.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ARPA file or an n-gram run")
    limits = parser.add_mutually_exclusive_group(required=True)
    summary = "remove each n-gram that is worth less than this fraction of perplexity, as 1e-7"
    add_option(limits, "--threshold", float, summary)
    add_option(limits, "--max-ngrams", int, "keep this many n-grams, over all orders")
    add_ngram_output(parser)
    add_imports(parser)


def run_command(options: Namespace) -> None:
    from rnnlab.models.ngram.pruning import prune_by_threshold, prune_to_size
    from rnnlab.runs.ngram_files import check_ngram_output, load_ngram_model, write_ngram_model

    threshold, max_count = options.threshold, options.max_ngrams
    require((threshold or 0) >= 0, f"--threshold must not be negative, got {threshold}")
    check_ngram_output(options.output, [options.model])
    _, model, codec = load_ngram_model(options.model)
    if threshold is not None:
        model = prune_by_threshold(model, threshold)
    else:
        unigram_count = model.vocab_size + 1  # an ARPA file counts <s> too
        message = f"--max-ngrams must be at least {unigram_count:,}, since every word is kept"
        require(max_count >= unigram_count, f"{message}; got {max_count:,}")
        model = prune_to_size(model, max_count - 1)
    write_ngram_model(model, codec, options.output, [options.model])
