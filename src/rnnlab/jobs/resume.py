"""Where a run starts: from scratch, or from a run that was stopped, requeued or is forked."""

import copy
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from rnnlab.data.corpora.base import Corpus
from rnnlab.data.split_discovery import SPLITS
from rnnlab.data.tokenization import TOKENIZER_FILE_SUFFIXES
from rnnlab.data.word_list import is_word_list
from rnnlab.errors import UserError, require
from rnnlab.jobs.fine_tuning import set_up_fine_tuning
from rnnlab.jobs.overrides import JobRequest
from rnnlab.jobs.targets import check_stored_targets
from rnnlab.optimization.optimizers import build_optimizer
from rnnlab.runs.data_config import make_absolute
from rnnlab.runs.run_directory import (
    DERIVED_KEYS,
    RUNS_DIRECTORY,
    Run,
    find_job_directories,
    flatten_dict,
    is_sweep_trial,
)
from rnnlab.system.process import is_restart
from rnnlab.system.user_imports import resolve_import_path
from rnnlab.training.checkpoint_io import read_checkpoint
from rnnlab.training.trainer_settings import TrainerSettings

_FIXED_ON_RESUME = ("model", "data", "optimizer", "softmax", "seed", "init_from")
# The text and an image encoder may move, since hashes show whether they are the same.
_TEXT_PATHS = ("path", *SPLITS)
_IGNORED_KEYS = {"run_dir", "resume"}
_TOKENIZATION = ("tokenizer", "tokenizer_settings", "lowercase", "min_count", "max_vocab")


class StartPoint(NamedTuple):
    config: dict[str, Any]
    run: Run | None  # None: a new directory
    previous_run: Run | None = None  # `run` itself, or the run that it forks

    @property
    def checkpoint(self) -> Path | None:
        if self.previous_run and self.previous_run.checkpoint.exists():
            return self.previous_run.checkpoint
        return None


def resolve_start_point(request: JobRequest) -> StartPoint:
    """Return the config and the runs with which `request` starts. Write nothing."""
    config = request.config
    run, resumed = (_to_run(config[key]) for key in ("run_dir", "resume"))
    _make_paths_absolute(config, (resumed.read_config() if resumed else config).get("data"))
    if resumed:
        config = _build_resumed_config(resumed, request)
        if run is None or run.path.resolve() == resumed.path.resolve():
            return StartPoint(config, resumed, resumed)
        config |= {"run_dir": str(run.path), "trial": None}  # a fork is a run of its own
    elif config["init_from"]:
        set_up_fine_tuning(request)
    vocabulary = config["data"].get("vocabulary")
    has_vocabulary = not resumed and vocabulary and not is_word_list(vocabulary)
    if has_vocabulary and (keys := set(request.get_overridden_keys("data")) & set(_TOKENIZATION)):
        raise UserError(f"data.{min(keys)} cannot be set: the vocabulary comes from another run")

    candidates = [run] if run else list(map(Run, find_job_directories(RUNS_DIRECTORY)))
    for candidate in candidates:
        if _is_same_command(candidate, config):
            return StartPoint(config, candidate, candidate)
    return StartPoint(config, run, resumed)


def _to_run(directory: object) -> Run | None:
    return None if directory is None else Run(Path(str(directory)).expanduser())


def _make_paths_absolute(config: dict[str, Any], data_settings: dict[str, Any] | None) -> None:
    """Make `config` work from any directory. `data_settings` names its corpus."""
    data, cls = config["data"], Corpus.get_registry().get((data_settings or {}).get("corpus", ""))
    keys = ["vocabulary"]
    if cls and cls.has_paths and not (data_settings or {}).get("name"):  # else hub split names
        keys += _TEXT_PATHS
    if str(data.get("tokenizer")).lower().endswith(TOKENIZER_FILE_SUFFIXES):
        keys.append("tokenizer")
    if data.get("encoder") and Path(str(data["encoder"])).expanduser().is_dir():
        keys.append("encoder")
    for section, key in [(config, "init_from"), *((data, key) for key in keys)]:
        if section.get(key):
            section[key] = make_absolute(section[key])
    config["imports"] = list(map(resolve_import_path, config["imports"]))


def _is_same_command(run: Run, config: dict[str, Any]) -> bool:
    """Return whether `config` repeats the command that started the unfinished `run`."""
    if not run.config_file.is_file():
        return False
    if is_sweep_trial(config):  # the sweep has checked that the directory is this trial's
        return True
    # A user who runs a command again may have edited their code in between; a scheduler has not.
    is_unfinished = run.results["status"] in ("running", "interrupted", "failed")
    if not (is_restart() or (is_unfinished and not config["imports"])):
        return False
    config = copy.deepcopy(config)
    build_optimizer(config["optimizer"])  # which fills in the schedule's defaults
    stored, requested = flatten_dict(run.read_config()), flatten_dict(config)
    ignored = _IGNORED_KEYS | {key for key in DERIVED_KEYS if requested.get(key) is None}
    return all(stored.get(key) == requested[key] for key in requested.keys() - ignored)


def _build_resumed_config(run: Run, request: JobRequest) -> dict[str, Any]:
    """Return the config of `run`, with the overrides that keep its model and data."""
    config, requested = run.read_config(), request.config
    require(not config.get("mixture"), f"{run.path} is a mixture, which has no training to resume")
    if missing := requested.keys() - config.keys() - {"init_from", "imports"}:
        raise UserError(f"{run.config_file} has no {min(missing)} settings")
    config.setdefault("init_from", None)
    stored = copy.deepcopy(config)
    for key in request.overridden:
        *parents, leaf = key.split(".")
        require(key != "debug", "debug= applies to a new run; with resume=, set trainer's keys")
        if leaf == "experiment":
            config |= {name: requested[name] for name in _FIXED_ON_RESUME if name != "init_from"}
        elif key == "trainer":  # the group chooses devices; the length of training stays
            config[key] |= {name: requested[key][name] for name in ("devices", "strategy")}
        elif key == "data" and requested[key]["corpus"] == config[key]["corpus"]:
            continue  # given only so that its paths can be
        elif key not in ("resume", "run_dir"):
            source, target = requested, config
            for parent in parents:
                source, target[parent] = source[parent], target.get(parent) or {}
                target = target[parent]
            target[leaf] = source.get(leaf)

    for group, name in (key.split(".") for key in DERIVED_KEYS):
        if name in stored[group] and config[group].get(name) is None:
            config[group][name] = stored[group][name]
    for name in _FIXED_ON_RESUME:
        before, after = (flatten_dict({name: values[name]}) for values in (stored, config))
        # A setting that an older run does not list has its default in an experiment's config.
        compared = [key for key in after if key in before or key in request.overridden]
        changed = [key for key in compared if after[key] != before.get(key)]
        require(
            set(changed) <= {f"data.{key}" for key in (*_TEXT_PATHS, "encoder")},
            f"a resumed run keeps its {name} settings; to change them, use init_from",
        )
    check_stored_targets(config, requested)
    return config


def check_resumable(start: StartPoint, settings: TrainerSettings) -> None:
    """Raise UserError if resuming from `start` with `settings` would lose work."""
    previous_run = start.previous_run
    if previous_run is None:
        return
    if start.checkpoint is None:
        require(
            not (previous_run.model / "model.json").exists(),
            f"{previous_run.path} has no checkpoint to resume from; "
            f"train on from its model with {previous_run.format_override('init_from')}",
        )
        return
    checkpoint = read_checkpoint(start.checkpoint)
    position = checkpoint["position"]
    started_epochs = position["epoch"] + (1 if position["batch"] else 0)
    for name, reached in (("max_steps", checkpoint["global_step"]), ("max_epochs", started_epochs)):
        limit = getattr(settings, name)
        require(
            limit == -1 or limit >= reached,
            f"trainer.{name}={limit}, but {previous_run.path} has already reached {reached}",
        )


def fork_run(previous_run: Run, run: Run) -> None:
    """Copy the model, checkpoint, metrics and provenance of `previous_run` to `run`."""
    files = previous_run.metrics_file, previous_run.provenance_file
    for path in (previous_run.model, previous_run.checkpoint.parent, *files):
        target = run.path / path.name
        if path.is_dir():
            shutil.copytree(path, target, copy_function=shutil.copyfile)
        elif path.exists():
            shutil.copyfile(path, target)
