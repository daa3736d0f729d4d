"""This machine's devices and software versions, and seeding of its random generators."""

import json
import math
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from rnnlab.errors import UserError, require

_PACKAGES = (
    *("rnnlab", "torch", "pytorch-lightning", "hydra-core", "torchmetrics"),
    *("numba", "numpy", "datasets", "tokenizers", "wandb"),
)


def select_device(requested: str | None = None) -> torch.device:
    """Return the `requested` device; by default a GPU if one is available, else the CPU."""
    if requested is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(requested)
    except RuntimeError:
        raise UserError(f"{requested} is not a device; use cpu, cuda or cuda:1") from None
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        is_supported = accelerator is not None and accelerator.type == device.type
        device_count = torch.accelerator.device_count() if is_supported else 0
        require((device.index or 0) < device_count, f"PyTorch finds no device {requested} here")
    return device


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has hardware bfloat16; emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


@cache
def get_accumulation_dtype(device: torch.device) -> torch.dtype:
    """Return float64, or float32 if `device` has no float64, as Apple's MPS does not."""
    try:
        return torch.empty((), dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and `device` with `seed`, and restore them on exit."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    with ExitStack() as stack:
        if device.type == "mps":  # whose generator is not public
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


def get_memory_bytes() -> float:
    """Return the size of the physical memory, or infinity on Windows, which has no `sysconf`."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def describe_hardware() -> dict[str, object]:
    """Return the hardware metadata that results.json records."""
    return {
        "platform": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())],
        "native_bfloat16": has_native_bfloat16(select_device()),
    }


def describe_environment() -> dict[str, object]:
    """Return the package versions, the commit and the hardware, for `results.json`."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"versions": versions, "git_commit": _get_git_commit(), "hardware": describe_hardware()}


def _get_git_commit() -> str | None:
    """Return the commit of rnnlab's source, from a checkout or an installation by git URL."""
    checkout = Path(__file__).parents[3]
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            output = subprocess.check_output(command, cwd=checkout, stderr=subprocess.DEVNULL)
            return output.decode().strip()
        origin = json.loads(metadata.distribution("rnnlab").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
