"""The process: its launcher's rank variables, allocator settings and garbage collection."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def get_launcher_rank() -> int | None:
    """Return this process's rank if torchrun, srun or rnnlab started it as one of several."""
    if "LOCAL_RANK" in os.environ and "RANK" in os.environ:
        return int(os.environ["RANK"])
    # A batch script has the job's variables too, but only what srun starts belongs to a step.
    is_in_step = "SLURM_STEP_ID" in os.environ or os.environ.get("SLURM_PROCID", "0") != "0"
    is_shell = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if is_in_step and not is_shell and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        return int(os.environ["SLURM_PROCID"])
    return None


def get_job_id() -> str | None:
    """Return the launcher's job id, which is stable across requeues and restarts."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")


def is_restart() -> bool:
    """Return whether Slurm or torchrun has restarted this job."""
    variables = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in variables)


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_RETAINED_BYTES = 256 << 20


def tune_memory() -> None:
    """Configure caches and the allocator. Only rnnlab's processes do so, not the Python API."""
    # oneDNN and torch each cache primitives for 1,024 matmul shapes, which takes up to 1 GB with
    # heap fragmentation. A batch shape needs about 27, so this capacity covers the 14 most
    # frequent. torch's cache can be small, as oneDNN's refills it cheaply.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    # Stop glibc from unmapping each step's logits, which costs a page fault per 4 KB.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _RETAINED_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _RETAINED_BYTES)


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Pause garbage collection while many long-lived objects are created, as by importing torch."""
    module_count, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:  # else a sweep would never free a trial's garbage
            gc.freeze()
        if was_enabled:
            gc.enable()
