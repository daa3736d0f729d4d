"""An override on the command line is used or refused.

A value from a config file counts as a default, so that a recipe also works with another model or
corpus, and a stored config with all of its keys still runs.
"""

import math
from collections.abc import Iterator
from typing import Any

from rnnlab.config.validation import get_parameters
from rnnlab.errors import UserError
from rnnlab.jobs.training_config import TrainingConfig
from rnnlab.models import NgramLM
from rnnlab.models.heads import Head
from rnnlab.runs.run_directory import flatten_dict, is_sweep_trial
from rnnlab.runs.unused_settings import Rule, iter_unused_rules, match_rules

# They choose how the processes start, and an n-gram runs under any of those choices.
_LAUNCH_SETTINGS = ("devices", "num_nodes", "strategy", "fast_dev_run")


def check_unused_overrides(config: TrainingConfig, keys: list[str]) -> None:
    """Raise UserError if `config` has no use for one of the overridden `keys`."""
    if not is_sweep_trial(config.values):  # a sweep asks only that one of its trials uses each key
        raise_first_error(config, find_unused_overrides(config, keys))


def find_unused_overrides(config: TrainingConfig, keys: list[str]) -> dict[str, str]:
    """Return the reason for each of `keys` that has no effect on `config`. Read no corpus."""
    if issubclass(config.family, NgramLM):
        unused = _find_unused_by_ngram(config, keys)
    else:
        unused = match_rules(_iter_network_rules(config), keys)
    return unused | match_rules(_iter_shared_rules(config), keys)


def check_override_limits(config: TrainingConfig, keys: list[str], batch_count: int) -> None:
    """Raise UserError if the corpus, its `batch_count` or the hardware would cap one of `keys`."""
    rules = [
        (f"data.{name}", reason) for name, reason in config.data.corpus.unused_settings.items()
    ]
    if not issubclass(config.family, NgramLM):
        rules += _iter_limit_rules(config, batch_count)
    raise_first_error(config, match_rules(rules, keys))


def raise_first_error(config: TrainingConfig, reasons: dict[str, str]) -> None:
    """Raise UserError for a key in `reasons`, unless its value turns the feature off."""
    values = flatten_dict(config.values)
    for key, reason in reasons.items():
        # A corpus with its own splits holds text out even if `held_out` is 0.
        if values.get(key, True) or key == "data.held_out":
            raise UserError(f"{key} has no effect: {reason}")


def _find_unused_by_ngram(config: TrainingConfig, keys: list[str]) -> dict[str, str]:
    """Return the reasons for `keys`, less those of values that describe what an n-gram does."""
    accepted = {"trainer", *(f"trainer.{name}" for name in _LAUNCH_SETTINGS)}
    if config.trainer.accelerator in ("auto", "cpu"):
        accepted.add("trainer.accelerator")
    if config.data.batching.context == "sentence":
        accepted.add("data.context")
    if not config.stage:
        keys = [key for key in keys if key.partition(".")[0] != "adapt"]
    # A key such as `trainer.strategy.bucket_cap_mb` is accepted with its setting.
    keys = [key for key in keys if ".".join(key.split(".")[:2]) not in accepted]
    return match_rules(iter_unused_rules(config.values, "ngram"), keys)


def _iter_network_rules(config: TrainingConfig) -> Iterator[Rule]:
    model: dict[str, Any] = config.values["model"]
    if config.family.is_built_in() and "head" in get_parameters(config.family):
        head = Head.get_class(model["head"], "model.head")
        if head.prepare is Head.prepare or head.loss is Head.loss:
            yield "softmax.samples", f"model.head={model['head']} has no sampled softmax"
    yield from iter_unused_rules(config.values, model["family"])


def _iter_shared_rules(config: TrainingConfig) -> Iterator[Rule]:
    for name, reason in config.data.tokenization.unused_settings.items():
        yield f"data.{name}", reason
    for name in ("limit_test_batches", "limit_predict_batches"):
        yield f"trainer.{name}", "the whole test split is evaluated"


def _iter_limit_rules(config: TrainingConfig, batch_count: int) -> Iterator[Rule]:
    trainer, vocab_size = config.trainer, len(config.data.corpus.codec.vocabulary)
    if (samples := config.softmax.samples) and samples >= vocab_size:
        yield "softmax.samples", f"{samples} is not below the vocabulary size, {vocab_size}"
    if (count := trainer.accumulate_grad_batches) > batch_count:
        yield "trainer.accumulate_grad_batches", f"{count} exceeds the {batch_count} in an epoch"
    start_epoch = config.callback_settings["averaging"]["start_epoch"]
    epoch_count = math.ceil(
        trainer.count_steps(batch_count) / trainer.count_epoch_steps(batch_count)
    )
    if start_epoch and start_epoch > epoch_count:
        reason = f"{start_epoch} is after the last epoch, {epoch_count}"
        yield "callbacks.averaging.start_epoch", reason
    if trainer.precision == "16-mixed" and trainer.device.type == "cpu":
        yield "trainer.precision", "16-mixed needs a GPU; a CPU takes bf16-mixed or 32-true"
