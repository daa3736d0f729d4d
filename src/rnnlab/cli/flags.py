"""The flags that several commands share, and the parsers of their values."""

import codecs
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rnnlab.errors import UserError

SENTENCES_HELP = "one sentence per line, or a table (default standard input)"


def parse_encoding(name: str) -> str:
    """Return the canonical name of the encoding `name`."""
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ArgumentTypeError(f"unknown encoding {name!r}") from None


def _parse_finite_float(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise ArgumentTypeError(f"expected a finite number, got {text!r}")


def parse_float_list(text: str) -> list[float]:
    """Return the finite numbers that commas separate in `text`."""
    return list(map(_parse_finite_float, text.split(",")))


def add_option(group: Any, flag: str, value_type: type, summary: str, default: Any = None) -> None:
    """Add a `flag` that takes one value of `value_type`: int, Path or a finite float."""
    metavar = {int: "N", float: "X", Path: "FILE"}[value_type]
    parse = _parse_finite_float if value_type is float else value_type
    summary += "" if default is None else f" (default {default})"
    group.add_argument(flag, type=parse, default=default, metavar=metavar, help=summary)


def add_switch(group: Any, flag: str, summary: str) -> None:
    """Add a boolean `flag` that takes no value."""
    group.add_argument(flag, action="store_true", help=summary)


def add_repeatable(group: Any, flag: str, metavar: str, summary: str, **kwargs: Any) -> None:
    """Add a `flag` whose values are collected in a list."""
    summary += "; may be repeated"
    group.add_argument(flag, action="append", metavar=metavar, help=summary, **kwargs)


def add_encoding(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", type=parse_encoding, default="utf-8", help="of input files")


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; by default a GPU if there is one")


def add_imports(parser: ArgumentParser) -> None:
    summary = "a .py file or a module that defines the model's classes"
    add_repeatable(parser, "--import", "FILE", summary, dest="imports")


def add_model_and_output(parser: ArgumentParser) -> None:
    """Add the arguments of every command that runs inference with one model."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory or an ARPA file")
    add_switch(parser, "--json", "print JSON Lines")
    add_encoding(parser)
    add_imports(parser)
    add_device(parser)


def add_ngram_output(parser: ArgumentParser) -> None:
    summary = "an .arpa file, which may end in .gz, .bz2 or .xz; or else a new run directory"
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help=summary)


def add_table_format(parser: ArgumentParser) -> None:
    summary = "a table's text column: its name, or without a header its number"
    parser.add_argument("--column", metavar="NAME", help=f"{summary} (default text or sentence)")
    parser.add_argument("--separator", metavar="CHARACTER", help="a table's column delimiter")
    summary = "whether a table's cells may be quoted (default by suffix)"
    parser.add_argument("--quoting", choices=("csv", "none"), help=summary)


def add_adapt_overrides(parser: ArgumentParser) -> None:
    """Add --adapt, whose values `options.adapt` lists for `parse_adapt_overrides`."""
    add_repeatable(parser, "--adapt", "KEY=VALUE", "override an adaptation setting, as in lr=1e-4")


def refuse_flags(options: Namespace, names: Iterable[str], reason: str) -> None:
    """Raise `UserError` with `reason` if `options` has a value for any flag in `names`."""
    for name in names:
        if (value := getattr(options, name)) is not None and value is not False:
            raise UserError(f"--{name.replace('_', '-')} {reason}")
