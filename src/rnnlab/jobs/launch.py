"""Start a training run: check it, claim its directory, and fit in one process or in workers."""

from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import Timeout

from rnnlab.config.validation import get_defaults
from rnnlab.data.batching import Ranks
from rnnlab.data.preparation import get_tokenizer_warning
from rnnlab.errors import Interrupted, UnknownName, UserError, require
from rnnlab.jobs.adaptive_defaults import restore_capped_warmup, store_batch_size
from rnnlab.jobs.explicit_settings import check_override_limits, check_unused_overrides
from rnnlab.jobs.overrides import JobRequest
from rnnlab.jobs.resume import StartPoint, check_resumable, fork_run, resolve_start_point
from rnnlab.jobs.train import build_datamodule, build_evaluation, build_module, fit
from rnnlab.jobs.training_config import TrainingConfig
from rnnlab.jobs.workers import collect_worker_imports, fit_in_workers
from rnnlab.models import LanguageModel, NgramLM
from rnnlab.models.ngram.kneser_ney import check_size
from rnnlab.runs.data_config import BatchingConfig
from rnnlab.runs.provenance import (
    MAX_INHERITED_OVERLAP,
    Provenance,
    load_provenance,
    require_same_corpus,
)
from rnnlab.runs.run_directory import (
    RUNS_DIRECTORY,
    Run,
    create_run_directory,
    is_sweep_trial,
    lock_directory,
)
from rnnlab.runs.saved_model import get_model_metadata, load_model, probe_user_code, save_codec
from rnnlab.system.console import format_imports_override, log_info, sanitize_text
from rnnlab.system.hardware import describe_environment
from rnnlab.system.process import get_launcher_rank
from rnnlab.testing import check_before_training


def launch_training(request: JobRequest) -> Run | None:
    """Train `request`. Return None on ranks above 0, and if nothing is saved."""
    start, rank = resolve_start_point(request), get_launcher_rank()
    if start.run and start.run != start.previous_run and not rank:
        start.run.check_no_existing_run()
    config, model = _check_job(start, request.overridden)
    if rank:
        if config.trainer.is_distributed:
            fit(config, start.run or Run(RUNS_DIRECTORY), start.checkpoint)
        return None

    worker_count = config.trainer.local_process_count if rank is None else 1
    imports = collect_worker_imports(request, config, model) if worker_count > 1 else []
    metadata = get_model_metadata(model, config.data.corpus.codec)
    metadata |= probe_user_code(model, config.data.corpus.codec, start.previous_run)
    provenance = _build_provenance(config, start)
    del model  # `fit` builds the one that it trains

    def fit_run(run: Run) -> None:
        _initialize_run(config, metadata, provenance, start, run)
        if worker_count > 1:
            fit_in_workers(run, worker_count, imports)
        else:
            fit(config, run, start.checkpoint)

    if config.trainer.fast_dev_run:
        with TemporaryDirectory() as directory:
            fit_run(Run(Path(directory)))
        summary = "training, validation and test ran; nothing was saved"
        log_info(f"trainer.fast_dev_run passed: {summary}")
        return None
    label = config.values["model"].get("cell", metadata["family"])
    run = start.run or Run(create_run_directory(RUNS_DIRECTORY, label))
    try:
        with lock_directory(run.path):
            if is_sweep_trial(request.config) and run.results["status"] == "finished":
                with config.tracker.track_run(run, config.values), run.record_status():
                    best_model = load_model(run.path, config.trainer.device).model
                    evaluation = build_evaluation(config, run, ("test",))
                    evaluation.evaluate(best_model, config.data.corpus)
            else:
                fit_run(run)
    except Timeout:
        raise UserError(f"another process is training in {run.path}") from None
    except Interrupted as error:
        imports_override = format_imports_override(request.config["imports"])
        command = f"rnnlab train {run.format_override('resume')} {imports_override}".strip()
        raise Interrupted(error.signal_number, f"interrupted; continue with: {command}") from None
    return run


def _check_job(start: StartPoint, overridden: list[str]) -> tuple[TrainingConfig, LanguageModel]:
    """Raise every error that can be found before anything is written."""
    try:
        config = TrainingConfig(start.config, start.previous_run)
        check_unused_overrides(config, overridden)
        datamodule = build_datamodule(config.data)
        if start.previous_run:
            require(not config.trainer.fast_dev_run, "trainer.fast_dev_run cannot resume a run")
            require_same_corpus(start.previous_run, config.data.corpus)
        elif start.run and is_sweep_trial(config.values):
            _require_same_corpus_as_first_trial(config, start.run)
        store_batch_size(config, start)
        module = build_module(config, datamodule, start.checkpoint)
    except UnknownName as error:
        if start.previous_run and (imports := start.previous_run.read_config().get("imports")):
            raise UserError(
                f"{start.previous_run.path} needs the class named {error.name}, which is not "
                f"imported; it was trained with {format_imports_override(imports)}"
            ) from error
        raise
    model, settings = module.model, config.trainer
    config.data.check_source(model.source_kind, model.family)
    if config.stage:
        config.stage.check(model)
    settings.check_hardware()
    require(
        settings.num_nodes == 1 or get_launcher_rank() is not None,
        f"trainer.num_nodes={settings.num_nodes} needs torchrun or srun to start the processes",
    )
    batches = datamodule.build_training_batches(module, Ranks(0, settings.local_process_count))
    check_override_limits(config, overridden, len(batches))
    if isinstance(model, NgramLM):
        check_size(len(config.data.corpus.train))
    else:
        check_resumable(start, settings)
        restore_capped_warmup(config, start, len(batches))
    if model.get_custom_classes():
        check_before_training(model)
    config.extras  # noqa: B018  (instantiating them validates them)
    return config, model


def _require_same_corpus_as_first_trial(config: TrainingConfig, run: Run) -> None:
    """Refuse to add the trial `run` to a sweep whose `data` settings now yield other splits."""
    first = Run(run.path.with_name("0"))
    stored = first.config.get("data") or {}
    keys = stored.keys() - get_defaults(BatchingConfig).keys()
    if keys and all(stored[key] == config.data.values.get(key) for key in keys):
        require_same_corpus(first, config.data.corpus)


def _build_provenance(config: TrainingConfig, start: StartPoint) -> Provenance:
    """Return the provenance of the run that `config` trains, and warn of what it inherits."""
    corpus, ancestor = config.data.corpus, config.values["init_from"]
    if start.previous_run and start.previous_run.provenance_file.exists():
        return Provenance.read(start.previous_run)
    provenance = Provenance.from_corpus(corpus)
    if ancestor:
        provenance = provenance.inherit([load_provenance(Run.find(ancestor))])
    for name in provenance.hashes:
        if (overlap := provenance.get_inherited_overlap(name)) > MAX_INHERITED_OVERLAP:
            leak = f"{ancestor} was trained on {overlap:.0%} of the {name} text"
            log_info(f"warning: {leak}, which lowers its perplexity; data.{name} names other text")
    provenance.warn_if_incomplete()
    return provenance


def _initialize_run(
    config: TrainingConfig, metadata: Any, provenance: Provenance, start: StartPoint, run: Run
) -> None:
    """Write the config, codec, provenance and first results of `run`, and describe it."""
    if run != start.previous_run:
        run.check_no_existing_run()  # again, now that no other process can be starting here
        if start.previous_run:
            fork_run(start.previous_run, run)
    corpus = config.data.corpus
    metadata = metadata | describe_environment()
    metadata |= {"unit": corpus.unit, "notes": list(corpus.messages)}
    metadata["started"] = run.results.get("started") or datetime.now(UTC).isoformat()
    run.write_config(config.values)
    provenance.write(run)
    save_codec(corpus.codec, run.model)
    run.update_results(**metadata, status="running", data_fingerprint=corpus.fingerprint)
    for line in corpus.messages:
        log_info(sanitize_text(line))
    log_info(
        f"{len(corpus.train):,} / {len(corpus.valid):,} / {len(corpus.test):,} tokens (train / "
        f"valid / test), one sentence end per {corpus.unit}; {metadata['vocab_size']:,} types"
    )
    if not issubclass(config.family, NgramLM):
        action = "resuming in" if start.checkpoint else "saving to"
        target = "" if config.trainer.fast_dev_run else f"; {action} {run.path}"
        log_info(f"{metadata['parameters']:,} parameters, on {config.trainer.device}{target}")
    if warning := get_tokenizer_warning(corpus):
        log_info(f"warning: {warning}")
