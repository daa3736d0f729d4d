"""The summary that `train` and `evaluate` print."""

import shlex
from collections.abc import Mapping
from typing import Any

from rnnlab.runs.results import get_dynamic_rule
from rnnlab.runs.run_directory import Run
from rnnlab.system.console import format_number, format_table

DYNAMIC_BLEU_NOTE = (
    "Dynamic BLEU has seen the references of earlier sentences, so it is not comparable with "
    "other systems' BLEU."
)

_OPTIONAL_COLUMNS = {
    "bleu": ("BLEU", ".2f"),
    "dynamic_bleu": ("dynamic BLEU", ".2f"),
    "chrf": ("chrF", ".2f"),
    "cider": ("CIDEr", ".3f"),
    "bits_per_character": ("bits/char", ".3f"),
    "dynamic_perplexity": ("dynamic", ".2f"),
    "dynamic_bits_per_character": ("dynamic bits/char", ".3f"),
    "cache_perplexity": ("cache", ".2f"),
    "cache_bits_per_character": ("cache bits/char", ".3f"),
}
_WITHOUT_OOV_COLUMNS = {
    "known_perplexity": ("perplexity without OOV", ".2f"),
    "known_dynamic_perplexity": ("dynamic without OOV", ".2f"),
    "known_cache_perplexity": ("cache without OOV", ".2f"),
}
_NEXT_COMMANDS = {
    None: ("generate", "--count 5"),
    "text": ("translate", "FILE"),
    "pictures": ("caption", "IMAGE"),
}
# What a vocabulary consists of, by tokenizer name. Older results record no tokenizer.
_TOKEN_UNITS: dict[str | None, str] = dict.fromkeys((None, "word", "whitespace"), "words")
_TOKEN_UNITS |= {
    "char": "characters",
    "byte": "bytes",
    "bpe": "subwords",
    "huggingface": "subwords",
    "sentencepiece": "subwords",
}
_OVERLAP_THRESHOLD = 0.02  # Penn Treebank has 1%


def format_results_table(results: Mapping[str, Any]) -> str:
    """Format the validation and test metrics in `results` as a table with notes."""
    splits = {name: results[name] for name in ("valid", "test") if results[name]}
    if not splits:
        return "There is no validation or test split, so there is no perplexity."
    is_closed = results.get("closed_vocabulary")
    has_oov = not is_closed and any(metrics["oov"] for metrics in splits.values())
    columns = _OPTIONAL_COLUMNS | _WITHOUT_OOV_COLUMNS if has_oov else _OPTIONAL_COLUMNS
    present = {key for split in splits.values() for key in split if split[key] is not None}
    keys = [key for key in columns if key in present]
    header = ["", "tokens", "OOV rate", "perplexity", *(columns[key][0] for key in keys)]
    rows = [
        [
            name,
            f"{metrics['tokens']:,}",
            f"{metrics['oov'] / (metrics['tokens'] + (metrics['oov'] if is_closed else 0)):.1%}",
            format_number(metrics["perplexity"]),
            *(format_number(metrics.get(key), columns[key][1]) for key in keys),
        ]
        for name, metrics in splits.items()
    ]
    vocabulary = f"{results['vocab_size']:,} {_TOKEN_UNITS.get(results.get('tokenizer'), 'tokens')}"
    context = f"Context: {results['context']}. Vocabulary: {vocabulary}."
    lines = [format_table(header, rows), context]
    signatures = {name: metrics.get("bleu_signature") for name, metrics in splits.items()}
    if signature := signatures.get("test") or signatures.get("valid"):
        lines.append(f"sacreBLEU signature: {signature}")
    if "dynamic_bleu" in present:
        lines.append(DYNAMIC_BLEU_NOTE)
    if rule := get_dynamic_rule(results):
        lines.append(f"Dynamic evaluation: {rule}.")
    if is_closed:
        lines.append("The vocabulary is closed: OOV words are neither scored nor counted.")
    for name, metrics in splits.items():
        if (metrics.get("overlap") or 0) >= _OVERLAP_THRESHOLD:
            overlap = f"{metrics['overlap']:.1%} of the {name} text repeats sentences"
            lines.append(f"Overlap: {overlap} of the training text, which lowers its perplexity.")
        if "adapted_tokens" in metrics:
            prefix = f"the first {metrics['adapted_tokens']:,} {name} tokens"
            static = format_number(metrics.get("comparable_perplexity"))
            if "comparable_bleu" in metrics:
                static += f", and BLEU: {metrics['comparable_bleu']:.2f}"
            lines.append(f"Adaptation ran on {prefix}; comparable static perplexity: {static}.")
    if weights := results.get("mixture_weights"):
        lines.append(f"Mixture weights: {', '.join(f'{weight:.3f}' for weight in weights)}.")
    return "\n".join(lines)


def format_ablation_table(rows: list[dict[str, Any]]) -> str:
    """Format the perplexity and learning rate of each adaptation method in `rows`."""
    cells = []
    for row in rows:
        learning_rate = format_number(row["settings"].get("lr"), ".2g")
        cells.append((row["method"], format_number(row["perplexity"]), learning_rate))
    return format_table(("method", "perplexity", "learning rate"), cells)


def format_run_summary(run: Run) -> str:
    """Format the results of `run`, its directory and a suggested next command."""
    imports = "".join(f" --import {shlex.quote(name)}" for name in run.read_config()["imports"])
    command, arguments = _NEXT_COMMANDS[run.results.get("source")]
    return (
        f"\n{format_results_table(run.results)}\n\n"
        f"Run directory: {run.path}\n"
        f"Try next:      rnnlab {command} {run.quoted_path}{imports} {arguments}"
    )
