"""Saved models: safetensors and JSON, with no executable content."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

import rnnlab.dynamic.all_layers
import rnnlab.dynamic.output_layer  # noqa: F401  (which registers them)
from rnnlab.config.validation import ConfigSection, to_jsonable
from rnnlab.data.codec import Codec, detect_case
from rnnlab.data.tokenizers import WhitespaceTokenizer
from rnnlab.errors import UnknownName, UserError, format_error_with_location, require
from rnnlab.models import LanguageModel, NgramLM
from rnnlab.models.seq2seq.model import get_image_encoder
from rnnlab.runs.migrations import migrate_model_settings, migrate_state_dict
from rnnlab.runs.probe import compute_probe, compute_untrained_probe
from rnnlab.runs.results import Probe, Results, is_same_probe
from rnnlab.runs.run_directory import Run
from rnnlab.system.files import check_format, read_json, write_atomically, write_json
from rnnlab.system.hardware import use_seed

FORMAT_VERSION = 3
DYNAMIC_DIRECTORY = "dynamic"  # a model's subdirectory for its copy tuned for dynamic evaluation


class SavedModel(NamedTuple):
    model: LanguageModel
    codec: Codec
    directory: Path  # or the ARPA file


def describe_model(model: LanguageModel) -> dict[str, Any]:
    """Return the names and plain values from which `rebuild_model` builds `model`."""

    def serialize(value: Any, key: str) -> Any:
        if isinstance(value, LanguageModel):
            return describe_model(value)
        if isinstance(value, list | tuple):
            return [serialize(item, key) for item in value]
        return to_jsonable(value, f"the setting {key} of {type(model).__name__}")

    model.require_storable()
    settings = {name: serialize(value, name) for name, value in model.settings.items()}
    return {"family": model.family, "settings": settings, "context": model.context}


def rebuild_model(description: dict[str, Any]) -> LanguageModel:
    """Build the model that `description` describes, with new weights."""

    def deserialize(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(deserialize, value))
        is_model = isinstance(value, dict) and {"family", "settings"} <= value.keys()
        return rebuild_model(value) if is_model else value

    cls = LanguageModel.get_class(description["family"], "model.family")
    settings = migrate_model_settings(description["family"], description["settings"])
    settings = {name: deserialize(value) for name, value in settings.items()}
    with ConfigSection("model", settings) as section, torch.random.fork_rng([]):
        model = section.build(cls)
    model.context = description.get("context", model.context)
    return model


def save_model(model: LanguageModel, codec: Codec, directory: Path) -> None:
    """Write `model` and `codec` to `directory`. `model.json` comes last and marks it complete."""
    description = {"format": FORMAT_VERSION, **describe_model(model)}
    # Used only in the error message for a missing class. These names are never imported.
    description["own_classes"] = _get_class_paths(model, codec)
    tensors = _copy_shared_tensors(model)
    if description["own_classes"]:
        # Probe what `load_model` builds: float32 on the CPU, whatever `model` was trained in.
        if model.get_custom_classes():
            model = rebuild_model(description)
            model.load_state_dict(tensors)
        description["probe"] = compute_probe(model, codec)
    # An existing dynamic model was tuned for other weights.
    shutil.rmtree(directory / DYNAMIC_DIRECTORY, ignore_errors=True)
    _write_tensors(tensors, directory / "weights.safetensors")
    save_codec(codec, directory)
    write_json(directory / "model.json", description)


def _get_class_paths(model: LanguageModel, codec: Codec) -> dict[str | None, str]:
    """Return the qualified name of each custom class of `model` and `codec`, by registered name."""
    return {
        cls.registered_name: f"{cls.__module__}.{cls.__name__}"
        for cls in sorted({*model.get_custom_classes(), type(codec.tokenizer)}, key=str)
        if not cls.is_built_in()
    }


def _write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write without a copy in memory, since an n-gram's table can take most of it."""
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors makes the file owner-only
        try:
            safetensors.torch.save_file(tensors, temporary_path)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        temporary_path.chmod(default_mode)


def _copy_shared_tensors(model: LanguageModel) -> dict[str, Tensor]:
    """Return the state dict with copies of tied weights, which safetensors requires."""
    tensors, seen = {}, set()
    for name, tensor in model.state_dict().items():
        tensor = tensor.cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return tensors


def load_model(path: Path | str, device: torch.device | str = "cpu") -> SavedModel:
    """Load the run directory, `model` directory or ARPA file at `path` onto `device`."""
    if _is_file(Path(path)):
        ngram_model, codec = load_arpa(Path(path))
        return SavedModel(ngram_model.to(device).eval(), codec, Path(path))
    directory = find_model_directory(Path(path))
    description = read_json(directory / "model.json")
    try:
        check_format(description["format"], FORMAT_VERSION, directory)
        model = rebuild_model(description)
        weights = safetensors.torch.load_file(directory / "weights.safetensors")
        model.load_state_dict(migrate_state_dict(model, weights))
        codec = load_codec(directory)
    except UnknownName as error:
        if class_path := description.get("own_classes", {}).get(error.name):
            raise UserError(
                f"{path} needs the class {class_path} ({error.name}); import the file that "
                "defines it with --import FILE, imports=[FILE] or in Python"
            ) from error
        raise UserError(f"the model in {directory} is damaged: {error}") from error
    except (OSError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        cause = "is damaged"
        if isinstance(description, dict) and description.get("own_classes"):
            cause = "does not fit its classes as they now are, or is damaged"
        raise UserError(f"the model in {directory} {cause}: {error!r}") from error
    if "probe" in description:
        with _wrap_probe_errors(model, codec):
            probe = compute_probe(model, codec)
        require(is_same_probe(probe, description["probe"]), _format_code_change(model, codec, path))
    return SavedModel(model.to(device).eval(), codec, directory)


def _is_file(path: Path) -> bool:
    return path.exists() and not path.is_dir()  # or a pipe


def load_arpa(path: Path, encoding: str = "utf-8") -> tuple[NgramLM, Codec]:
    """Read the ARPA file at `path`. Its codec splits at white space and has its words' case."""
    from rnnlab.models.ngram.arpa_reader import read_arpa  # which imports pyarrow

    model, vocabulary = read_arpa(path, encoding)
    return model, Codec(WhitespaceTokenizer(), vocabulary, detect_case(vocabulary.words[2:]))


def probe_user_code(model: LanguageModel, codec: Codec, resumed_run: Run | None = None) -> Results:
    """Return the `code_probe` field of `results.json`, if `model` or `codec` has custom classes.

    Raise UserError if their predictions have changed since `resumed_run` was started.
    """
    if not _get_class_paths(model, codec):
        return {}
    probes: list[Any] = []
    for _ in range(2):
        with use_seed(0, torch.device("cpu")), _wrap_probe_errors(model, codec):
            probes.append(compute_untrained_probe(rebuild_model(describe_model(model)), codec))
    # Omit what depends on a generator that rnnlab does not seed, such as NumPy's.
    probe: Any = {key: value for key, value in probes[0].items() if value == probes[1][key]}
    if resumed_run and (stored := resumed_run.results.get("code_probe")):
        # Dropout masks differ between platforms, and a run may resume on any of them.
        ignored = Probe(training_losses=[])
        is_same = is_same_probe(probe | ignored, stored | ignored)
        require(is_same, _format_code_change(model, codec, resumed_run.path))
    if resumed_run and (resumed_run.model / "model.json").is_file():
        load_model(resumed_run.path)  # some changes show only with trained weights
    return {"code_probe": probe}


@contextmanager
def _wrap_probe_errors(model: LanguageModel, codec: Codec) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # in the user's code
        classes = ", ".join(_get_class_paths(model, codec).values())
        raise UserError(f"{classes} cannot run: {format_error_with_location(error)}") from error


def _format_code_change(model: LanguageModel, codec: Codec, path: Path | str) -> str:
    return (
        f"the code of {' or '.join(_get_class_paths(model, codec).values())} has changed since "
        f"{path} was trained, and gives other output; import the version that trained it"
    )


def save_codec(codec: Codec, directory: Path) -> None:
    """Write the tokenizer and vocabulary of `codec` to `directory`."""
    write_json(directory / "text.json", codec.to_json())


def has_codec(run: Path) -> bool:
    """Return whether `run` has a saved tokenizer and vocabulary."""
    return any((directory / "text.json").is_file() for directory in (run / "model", run))


def load_codec(path: Path) -> Codec:
    """Load the tokenizer and vocabulary of the run, model directory or ARPA file at `path`."""
    if _is_file(path):
        return load_arpa(path)[1]
    return Codec.from_json(read_json(find_model_directory(path, "text.json") / "text.json"))


def load_dynamic(model_directory: Path, device: torch.device) -> LanguageModel | None:
    """Return the model in `model_directory` as it was tuned for dynamic evaluation, if it was."""
    directory = model_directory / DYNAMIC_DIRECTORY
    return load_model(directory, device).model if (directory / "model.json").exists() else None


def get_model_metadata(model: LanguageModel, codec: Codec) -> Results:
    """Return the fields of `results.json` that describe `model` and `codec`."""
    encoder = get_image_encoder(model)
    return {
        "image_encoder": encoder.encoder_hash if encoder else None,
        "family": model.family,
        "context": model.context,
        "source": model.source_kind,
        "tokenizer": codec.tokenizer.registered_name,
        "parameters": model.parameter_count,
        "vocab_size": model.vocab_size,
        "closed_vocabulary": not model.scores_unknown,
    }


def find_model_directory(path: Path, file_name: str = "model.json") -> Path:
    """Return `path` or its `model` subdirectory, whichever contains `file_name`."""
    for directory in (path / "model", path):
        if (directory / file_name).is_file():
            return directory
    require(path.exists(), f"there is no run at {path}")
    raise UserError(f"{path} contains no saved model")


def save(model: LanguageModel, codec: Codec, directory: str | Path) -> None:
    """Create a run in `directory` for `model` and `codec`, such as from your own Trainer."""
    if model.vocab_size != (codec_size := len(codec.vocabulary)):
        raise UserError(f"the model has {model.vocab_size:,} words and the codec {codec_size:,}")
    run = Run(Path(directory))
    run.check_no_existing_run()
    save_model(model, codec, run.model)
    results = get_model_metadata(model, codec)
    results["status"] = "finished"
    run.update_results(**results)
