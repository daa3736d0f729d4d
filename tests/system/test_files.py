"""Overwrite protection for output paths."""

import json
import os
import shutil
import threading

import pytest

from tests.support import make_toy_text, read_directory_contents, run_cli

WRITERS = {
    "out.json": lambda path: run_cli("evaluate", "run=ngram", f"out={path}"),
    "page.html": lambda path: run_cli("report", "ngram", "--html", path),
    "lm.arpa": lambda path: run_cli("export", "ngram", "--arpa", path),
    "lm.arpa.xz": lambda path: run_cli("export", "ngram", "--arpa", path),
    **{
        f"plot.{suffix}": lambda path: run_cli(
            "evaluate", "run=lstm", "adapt.max_tokens=50", f"plot={path}"
        )
        for suffix in ("png", "pdf", "svg")
    },
}


@pytest.fixture(autouse=True)
def runs(workspace, trained_runs):
    for name, run in trained_runs.items():
        shutil.copytree(run, workspace.directory / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_output_overwrites_only_previous_output_of_same_type(workspace, name):
    assert [WRITERS[name](name).code for _ in range(2)] == [0, 0]
    for content in (make_toy_text(5), '{"status": "mine"}', "\\data\\\nngram 1=1\n"):
        user_file = workspace.write(name, content)
        WRITERS[name](name).assert_error("not a previous output")
        assert user_file.read_text() == content


@pytest.mark.parametrize("name", ["out.json", "page.html", "lm.arpa"])
@pytest.mark.parametrize(
    "target", ["ngram/results.json", "ngram/model/model.json", "lstm/checkpoints/new", "link"]
)
def test_output_path_that_belongs_to_run_is_rejected(workspace, name, target):
    (workspace.directory / "link").symlink_to("lstm/results.json")
    before = read_directory_contents(workspace.directory)
    WRITERS[name](target).assert_error("belongs to the run")
    assert read_directory_contents(workspace.directory) == before


def test_output_is_written_through_symlink_and_pipe(workspace):
    (workspace.directory / "link").symlink_to("real.json")
    assert WRITERS["out.json"]("link").code == 0
    assert (workspace.directory / "link").is_symlink()
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(
        target=lambda: received.append((workspace.directory / "pipe").read_text())
    )
    reader.start()
    assert WRITERS["out.json"]("pipe").code == 0
    reader.join()
    assert json.loads(received[0]) == json.loads((workspace.directory / "real.json").read_text())


def test_train_does_not_overwrite_user_file(workspace):
    user_file = workspace.write("mine/metrics.csv", "user,data\n")
    workspace.try_train("mine").assert_error("already contains metrics.csv")
    assert user_file.read_text() == "user,data\n"
