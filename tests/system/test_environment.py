"""Non-default environments: other torch builds, read-only directories and cold caches."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from rnnlab.system.hardware import has_native_bfloat16
from tests.support import (
    ROOT,
    assert_identical,
    load_best_weights,
    read_results,
    spawn_cli,
    wait_for_exit,
)


def train_with_prelude(workspace, prelude, *overrides, **options):
    script = f"import torch\n{prelude}\nfrom rnnlab.cli.main import main\nmain()"
    arguments = workspace.build_arguments(
        "run", "trainer.max_steps=2", "trainer.limit_val_batches=1", *overrides
    )
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stderr
    return read_results(workspace.directory / "run")


@pytest.mark.slow
def test_train_succeeds_without_mkldnn_ops_and_with_fp32_precision_set(workspace):
    prelude = "torch.ops.mkldnn = object()\ntorch.backends.fp32_precision = 'ieee'"
    assert train_with_prelude(workspace, prelude, "model.hidden_size=300")["status"] == "finished"


def test_bfloat16_can_be_forced_on_any_cpu(workspace):
    overrides = ["trainer.precision=bf16-mixed", "model.hidden_size=300", "trainer.max_steps=1"]
    assert read_results(workspace.train("run", *overrides))["status"] == "finished"


@pytest.mark.slow
def test_train_succeeds_with_read_only_home_and_package(workspace):
    # Replacing each directory with a file makes it unwritable even for root.
    shutil.copytree(
        ROOT / "src/rnnlab", "site/rnnlab", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(ROOT / "conf", "site/rnnlab/conf")
    workspace.write("site/rnnlab/kernels/jit/__pycache__", "")
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("RNNLAB", "HF_HOME", "XDG"))
    }
    custom = {
        "HOME": str(workspace.write("home", "")),
        "PYTHONPATH": str(workspace.directory / "site"),
    }
    assert train_with_prelude(workspace, "", "adapt=dynamic", env=inherited | custom)["test"][
        "dynamic_perplexity"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lstm", "gru", "rnn"])
def test_seeded_weights_match_with_cold_and_warm_kernel_cache(workspace, model):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(workspace.directory / "numba")}
    overrides = [f"model={model}", "trainer.max_steps=5", "model.hidden_size=77", "adapt=dynamic"]
    for name in ("cold", "warm"):
        process = spawn_cli(*workspace.build_arguments(name, *overrides), env=environment)
        assert wait_for_exit(process).code == 0
    cold, warm = workspace.directory / "cold", workspace.directory / "warm"
    assert_identical(load_best_weights(cold), load_best_weights(warm))
    assert read_results(cold)["test"] == read_results(warm)["test"]


@pytest.mark.slow
def test_make_setup_rebuilds_broken_venv_and_reuses_installed_torch(workspace):
    shutil.copy(ROOT / "Makefile", workspace.directory)
    for name in ("requirements.txt", "pyproject.toml", ".venv/bin/python", ".venv/.ready"):
        workspace.write(name, "")
    environment = os.environ | {"PIP_NO_INDEX": "1"}
    subprocess.run(["make", "setup", f"PYTHON={sys.executable}"], check=True, env=environment)
    script = "import torch; print(torch.__file__)"
    torch_path = subprocess.check_output([".venv/bin/python", "-c", script], text=True)
    assert os.path.samefile(torch_path.strip(), torch.__file__)


MANY_SHAPES_SCRIPT = """
from rnnlab.system.process import tune_memory
tune_memory()
import torch
for start in (1, 701):
    for row_count in range(start, start + 700):
        torch.ones(row_count, 64).bfloat16() @ torch.ones(64, 64).bfloat16()
    print(int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20)
"""


@pytest.mark.skipif(not has_native_bfloat16(torch.device("cpu")), reason="oneDNN would not be used")
def test_memory_is_bounded_across_matmul_shapes():
    output = subprocess.check_output([sys.executable, "-c", MANY_SHAPES_SCRIPT], text=True)
    before, after = map(int, output.split())
    assert after - before < 150  # megabytes; torch's default caches add over 350
