"""Dispatch to a command, and report user errors as one line.

A command's module defines `add_arguments(parser)` and `run_command(options)`. It imports torch
only inside functions, so that --help stays fast: torch takes a second, and Lightning three.
"""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from rnnlab.errors import Interrupted, UserError, format_error
from rnnlab.system.console import log_info
from rnnlab.system.process import disable_garbage_collection, tune_memory
from rnnlab.system.signals import handle_stop_signals, raise_interrupted
from rnnlab.system.user_imports import import_user_code

_COMMANDS = {
    "train": "train, checkpoint and evaluate a model; takes KEY=VALUE, and -m to sweep",
    "evaluate": "perplexity of a saved model or a mixture; takes run=RUN KEY=VALUE",
    "score": "sentence log-probabilities and word surprisal",
    "generate": "sampling, greedy and beam search",
    "translate": "translate sentences, and score them",
    "caption": "generate image captions",
    "rescore": "re-rank speech-recognition hypotheses",
    "merge": "interpolate n-gram models into one back-off model",
    "prune": "shrink an n-gram model by relative entropy",
    "compare": "significance test between two runs, with a confidence interval",
    "report": "a leaderboard of runs, or an HTML dashboard",
    "export": "write an n-gram model as ARPA, or a neural model as ONNX",
    "import": "create a run from an ARPA file or a Hugging Face causal model",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # at module level, it doubles the time of --help

        print(f"rnnlab {version('rnnlab')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default those of the process."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages; torch reads it on import
    tune_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        with handle_stop_signals(raise_interrupted):
            _run_command(list(sys.argv[1:] if arguments is None else arguments))
            sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Interrupted as error:
        log_info(f"rnnlab: {error}")
        sys.exit(error.exit_code)
    except (UserError, OSError) as error:
        log_info(f"rnnlab: error: {format_error(error)}")
        sys.exit(1)


def _run_command(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in _COMMANDS:
        _handle_global_flags(arguments)
    name, *arguments = arguments
    if name not in ("train", "evaluate"):
        command = import_module(f"rnnlab.cli.{'import_model' if name == 'import' else name}")
        parser = _Parser(prog=f"rnnlab {name}", description=_COMMANDS[name])
        command.add_arguments(parser)
        options = parser.parse_intermixed_args(arguments)  # flags may come between files
        if name != "report":  # the only command that can run without torch
            with disable_garbage_collection():
                import_module("torch")
            import_user_code(options.imports or ())
        command.run_command(options)
    elif {"-h", "--help"} & set(arguments):
        from rnnlab.cli.help import print_help

        print_help(name)
    else:
        from rnnlab.jobs.entry import run_job

        run_job(name, arguments)


def _handle_global_flags(arguments: list[str]) -> NoReturn:
    """Exit with the help, the version or a usage error, as `arguments` start with no command."""
    description = "Train, evaluate and apply classic language models."
    parser = _Parser(prog="rnnlab", description=description)
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    parser.parse_known_args(arguments)
    parser.error(f"unrecognized arguments: {arguments[0]}")
