"""A run's directory, with its config, model, checkpoint, metrics, results and lock."""

import shlex
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import yaml

from rnnlab.errors import UserError, format_error, require
from rnnlab.runs.migrations import migrate_config
from rnnlab.runs.results import RESULTS_FORMAT, Results, create_empty_results, get_error_status
from rnnlab.system.console import format_path_override
from rnnlab.system.files import check_format, read_json, write_bytes, write_json
from rnnlab.system.process import get_job_id, is_restart

RUNS_DIRECTORY = Path("runs")
# Null leaves these to the schedule, the corpus or the image encoder, and a run stores the result.
DERIVED_KEYS = (
    "optimizer.decay_fraction",
    "data.batch_size",
    "data.resolution",
    "data.encoder_hash",
)

_LOCK, _HOST, _JOB_FILE = ".lock", ".host", ".job"
_LOCK_TIMEOUT = 0.3  # seconds; longer than `_is_locked` holds the lock
_INACTIVITY_TIMEOUT = 3600  # seconds without a write, after which a remote run is abandoned
_SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def is_sweep_trial(config: dict[str, Any]) -> bool:
    """Return whether one of rnnlab's own sweeps started the run with this `config`."""
    return "overrides" in (config["trial"] or {})


def create_run_directory(parent: Path, label: str) -> Path:
    """Create a unique directory under `parent`, named by the time and `label`."""
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    for suffix in count(1):
        directory = parent / (stem if suffix == 1 else f"{stem}_{suffix}")
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    if job := get_job_id():
        (directory / _JOB_FILE).write_text(job)
    return directory


def find_job_directories(parent: Path) -> list[Path]:
    """Return the runs under `parent` that this job created before a restart, latest first."""
    files = sorted(parent.glob(f"*/{_JOB_FILE}"), reverse=True) if is_restart() else []
    return [file.parent for file in files if file.read_text() == get_job_id()]


def read_yaml(file: Path) -> dict[str, Any]:
    """Return the mapping in the YAML `file`."""
    try:
        content = yaml.load(file.read_bytes(), _SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} contains no settings")
    return content


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def find(cls, path: Path | str) -> "Run":
        """Return the run at `path`, which may be its `model` directory or start with `~`."""
        path = Path(path).expanduser()
        is_model_directory = path.name == "model" and (path / "model.json").is_file()
        return cls(path.parent if is_model_directory else path)

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def results_file(self) -> Path:
        return self.path / "results.json"

    @property
    def provenance_file(self) -> Path:
        return self.path / "provenance.npz"

    @property
    def quoted_path(self) -> str:
        """Return the path as one shell word."""
        return shlex.quote(str(self.path))

    def format_override(self, key: str) -> str:
        """Return `key=path` as one shell word that Hydra's grammar also accepts."""
        return format_path_override(key, self.path)

    def check_no_existing_run(self) -> None:
        """Raise UserError if writing a run here would overwrite another."""
        if self.config_file.exists() or (self.path / "model.json").exists():
            raise UserError(f"{self.path} already contains a run; choose another directory")
        outputs = self.results_file, self.model, self.metrics_file, self.checkpoint
        for path in (*outputs, self.provenance_file):
            if path.exists():
                content = "a run" if self.results_file.exists() else path.name
                raise UserError(f"{self.path} already contains {content}; choose another directory")

    def read_config(self) -> dict[str, Any]:
        """Return the stored config, migrated to the current keys."""
        if not self.config_file.is_file():
            require(not self.model.exists(), f"{self.path} was not made by `rnnlab train`")
            raise UserError(f"there is no run at {self.path}")
        return migrate_config(read_yaml(self.config_file))

    @property
    def config(self) -> dict[str, Any]:
        """Return the config, which is empty for a model that was imported or saved from Python."""
        return self.read_config() if self.config_file.exists() else {}

    def write_config(self, config: dict[str, Any]) -> None:
        """Write `config` to `config.yaml` atomically."""
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        write_bytes(self.config_file, text.encode())

    @property
    def results(self) -> Results:
        """Read the results from disk."""
        if not self.results_file.exists():
            return create_empty_results()
        results = read_json(self.results_file)
        check_format(results["format"], RESULTS_FORMAT, self.results_file)
        return results

    def update_results(self, **fields: Unpack[Results]) -> None:
        """Merge `fields` into `results.json`."""
        write_json(self.results_file, self.results | fields)

    @contextmanager
    def record_status(self) -> Iterator[None]:
        """Record that the run is running, and afterwards how the block ended."""
        self.update_results(status="running", error=None)
        try:
            yield
        except BaseException as error:
            self.update_results(status=get_error_status(error), error=format_error(error))
            raise
        self.update_results(status="finished")


def flatten_dict(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Return the leaves of `tree`, with their nested keys joined by `separator`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            for name, leaf in flatten_dict(value, separator).items():
                flat[f"{key}{separator}{name}"] = leaf
        else:
            flat[key] = value
    return flat


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, or raise `filelock.Timeout` if another process has locked it."""
    from filelock import FileLock  # which `score` need not import

    with FileLock(directory / _LOCK, timeout=_LOCK_TIMEOUT):
        (directory / _HOST).write_text(socket.gethostname())
        try:
            yield
        finally:
            (directory / _HOST).unlink(missing_ok=True)


@contextmanager
def create_run_atomically(run: Run) -> Iterator[Run]:
    """Yield a temporary run, whose files become those of the new `run` if the block succeeds."""
    from filelock import Timeout

    run.path.mkdir(parents=True, exist_ok=True)
    try:
        with lock_directory(run.path), TemporaryDirectory(prefix=".", dir=run.path) as staging:
            run.check_no_existing_run()
            yield Run(Path(staging))
            for path in sorted(Path(staging).iterdir()):
                path.rename(run.path / path.name)
    except Timeout:
        raise UserError(f"another process is writing a run to {run.path}") from None


def is_abandoned(directory: Path) -> bool:
    """Return whether no process works in `directory`, nor in a sweep that has it queued."""
    if _is_locked(directory) is not False or _is_locked(directory.parent):
        return False
    host = directory / _HOST
    if not host.exists() or host.read_text() == socket.gethostname():
        return True
    # Not every shared file system shows another machine's locks.
    latest = max(path.stat().st_mtime for path in directory.iterdir())
    return time.time() - latest > _INACTIVITY_TIMEOUT


def _is_locked(directory: Path) -> bool | None:
    """Return None if that is unknown. Write nothing, since the run may be another user's."""
    try:
        import fcntl

        with (directory / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (OSError, ImportError):  # Windows has no fcntl
        return None
    return False
