"""The settings of a config that have no effect on its run. This needs no model class."""

from collections.abc import Iterable, Iterator
from typing import Any

Rule = tuple[str, str]  # a key or a group of keys, and why it has no effect

_NGRAM_REASON = "an n-gram is counted in one pass on the CPU, without training steps"
_STREAM_KEYS = ("data.vary_window", "data.shift_windows")


def match_rules(rules: Iterable[Rule], keys: Iterable[str]) -> dict[str, str]:
    """Return the reason for each of `keys` that one of `rules` names, itself or by its group."""
    rules = list(rules)
    return {
        key: reason
        for key in keys
        for prefix, reason in rules
        if f"{key}.".startswith(f"{prefix}.")
    }


def iter_unused_rules(config: dict[str, Any], family: str) -> Iterator[Rule]:
    """Yield the rules for the training `config`, whose model is of `family`."""
    model, data = config["model"], config["data"]
    if family == "ngram":
        keys = ["optimizer", "softmax", "trainer", "data.batch_size", "data.window", *_STREAM_KEYS]
        keys += [f"callbacks.{name}" for name in ("checkpoint", "early_stopping", "averaging")]
        yield from ((key, _NGRAM_REASON) for key in keys)
        yield "adapt", "an n-gram does not adapt"
        yield "data.context", "an n-gram's context ends with the sentence"
        return
    if family in ("recurrent", "transformer") and data.get("context") == "sentence":
        for key in ("model.restart_rate", "model.regularizers.restart_rate"):
            yield key, "with data.context=sentence, every sentence resets the state"
    if family == "feedforward" and model.get("head") in ("softmax", "adaptive"):
        for key in _STREAM_KEYS:
            yield key, "model=feedforward trains on shuffled contexts, not on streams"
    if data.get("tokenizer") in ("char", "byte") and not data.get("vocabulary"):
        yield "model.spelling_weight", "single characters share no character n-grams"
    if config.get("init_from"):
        yield "model.cooccurrence_std", "init_from gives the initial embeddings"
    if family == "recurrent":
        yield from _iter_recurrent_rules(model)
    if family == "seq2seq":
        yield from _iter_seq2seq_rules(model, data)


def _iter_recurrent_rules(model: dict[str, Any]) -> Iterator[Rule]:
    if model.get("layers") == 1:
        for key in ("model.skip_connections", "model.regularizers.hidden_dropout"):
            yield key, "it acts between layers, and model.layers=1"
        is_width_fixed = model["tied"] and not model["projection"]
        if is_width_fixed and model["hidden_size"] != model["embedding_size"]:
            reason = "a tied top layer without model.projection has model.embedding_size units"
            yield "model.hidden_size", reason
    if model.get("head") == "adaptive":
        yield "model.cooccurrence_std", "model.head=adaptive starts from random embeddings"
    rates = [model["regularizers"].get(name) for name in ("input_dropout", "hidden_dropout")]
    if not (model["dropout"] or any(rates)):
        yield "model.regularizers.locked", "model.dropout=0"


def _iter_seq2seq_rules(model: dict[str, Any], data: dict[str, Any]) -> Iterator[Rule]:
    yield "model.pictures", "it is filled in from data.encoder, data.resolution and data.grid"
    if not model["attention"]:
        yield "model.attention_heads", "model.attention=false"
        if model["encoder_layers"] != model["layers"]:
            yield "model.encoder_layers", "with model.attention=false, the encoder has model.layers"
    elif "encoder" in data:
        yield "model.encoder_layers", "a captioner attends directly to the image features"
    if not (model["dropout"] or model["word_dropout"]):
        yield "model.consistency", "R-Drop compares two dropout masks, and model.dropout=0"
