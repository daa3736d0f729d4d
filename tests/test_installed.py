"""The package works outside its checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, read_results

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_trains_and_evaluates_outside_checkout(workspace, origin):
    def run_command(*command, **options):
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    source = workspace.directory / "source"
    site = workspace.directory / "site"
    pip = (sys.executable, "-m", "pip")
    ignored = shutil.ignore_patterns("*.egg-info", "__pycache__")
    for directory in ("src", "conf"):
        shutil.copytree(ROOT / directory, source / directory, ignore=ignored)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    if origin == "wheel":
        run_command(*pip, "wheel", "--no-deps", source)
        (package,) = workspace.directory.glob("*.whl")
    else:
        for git_arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
        ):
            run_command("git", *git_arguments, cwd=source)
        package = f"git+{source.as_uri()}"
    run_command(*pip, "install", "--no-deps", "--target", site, package)
    expected = {path.relative_to(ROOT / "src") for path in (ROOT / "src").rglob("*.py")}
    assert [path for path in expected if not (site / path).exists()] == []
    shutil.rmtree(source)

    environment = os.environ | {"PYTHONPATH": str(site)}
    assert run_command(
        sys.executable, "-c", "import rnnlab.conf; print(rnnlab.conf.__file__)", env=environment
    ).startswith(str(site))
    run_command(
        site / "bin/rnnlab",
        *workspace.build_arguments("sweep", "seed=0,1", "model=gru", "trainer.max_steps=3"),
        "-m",
        env=environment,
    )
    run_command(site / "bin/rnnlab", "report", "sweep", "--html", "page.html", env=environment)
    table = run_command(site / "bin/rnnlab", "evaluate", "run=sweep/1", env=environment)
    results = read_results(workspace.directory / "sweep/1")
    assert results["status"] == "finished"
    assert f"{results['test']['perplexity']:.2f}" in table
    assert (results["git_commit"] is not None) == (origin == "git")
