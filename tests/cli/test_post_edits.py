"""`rnnlab translate --post-edits`, with a post-editor who swaps two words of the toy language."""

import json
import os
import shutil
import signal

import pytest

import rnnlab
from tests.cli.test_translate import SOURCES, TARGETS, read_output_line, write_line
from tests.support import (
    read_directory_contents,
    run_cli,
    spawn_cli,
    wait_for_exit,
)

EDITS = [target.replace("cinco", "dos") for target in TARGETS]
ADAPT = ["--adapt", "lr=0.0002", "--adapt", "guard=false"]


def run_post_editing(translator, workspace, edits, *arguments, sources=SOURCES):
    source_file = workspace.write("sources.txt", "\n".join(sources) + "\n")
    edit_file = workspace.write("edits.txt", "\n".join(edits) + "\n")
    return run_cli("translate", translator, source_file, "--post-edits", edit_file, *arguments)


@pytest.mark.slow
def test_translator_learns_from_post_edits_and_saves_them(translator, workspace):
    run = shutil.copytree(translator, workspace.directory / "run")
    expected_contents = read_directory_contents(run)
    result = run_post_editing(run, workspace, EDITS, *ADAPT, "--refs", "edits.txt", "--save", "new")
    outputs = result.out.splitlines()
    assert outputs[0] == TARGETS[0]
    assert "cinco" in " ".join(TARGETS[-10:])
    assert "cinco" not in " ".join(outputs[-10:])
    assert read_directory_contents(run) == expected_contents

    def compute_bleu(result):
        return float(result.err.partition("BLEU ")[2].split()[0])

    static, saved = (
        run_cli("translate", path, "sources.txt", "--refs", "edits.txt") for path in (run, "new")
    )
    assert compute_bleu(static) + 10 < compute_bleu(result) < compute_bleu(saved)
    run_post_editing(run, workspace, EDITS, "--save", "new").assert_error("already contains")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [ADAPT, []], ids=["unguarded", "default"])
def test_translation_is_independent_of_its_own_and_later_post_edits(
    translator, workspace, arguments
):
    def translate_sources(edits):
        options = [*arguments, "--json"]
        return run_post_editing(
            translator, workspace, edits, *options, sources=SOURCES[:14]
        ).json_rows

    expected = translate_sources(TARGETS[:14])
    for index in (0, 5, 12):
        actual = translate_sources(TARGETS[:index] + [f"{text} uno" for text in TARGETS[index:14]])
        assert actual[: index + 1] == expected[: index + 1]  # with exact log-probabilities
        assert actual[index + 1] != expected[index + 1]


@pytest.mark.slow
def test_blank_post_edit_changes_nothing(translator, workspace):
    sources = [SOURCES[0], "", SOURCES[0]]
    result = run_post_editing(
        translator, workspace, ["", "uno", ""], *ADAPT, "--json", sources=sources
    )
    first, blank, last = result.json_rows
    assert (first | {"number": 2}, blank["text"]) == (last, "")


@pytest.mark.slow
def test_post_edits_from_table_column_match_python_adapter(translator, workspace):
    pairs = list(zip(SOURCES[:5], EDITS, strict=False))
    table = workspace.write("t.csv", "en,es\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    command = ["translate", translator, table, "--column", "en", "--post-edits", table, *ADAPT]
    run_cli(*command).assert_error("source text", "--post-edits-column")
    adapter, expected = rnnlab.load(translator).create_adapter(lr=0.0002, guard=False), []
    for source, edit in pairs:
        expected.append(adapter.translate([source])[0].log_prob)
        adapter.update([source], [edit])
    rows = run_cli(*command, "--post-edits-column", "es", "--json").json_rows
    assert [row["log_prob"] for row in rows] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "arguments", "cause"),
    [
        (EDITS[:7], [], "has 40 lines and"),
        ([*EDITS, "uno"], [], "has 41"),
        (["dos " * 2001, *EDITS[1:]], [], "edits.txt, line 1 has 2,001 tokens"),
        (EDITS, ["--adapt", "speed=2"], "speed"),
        (EDITS, ["--save", "sources.txt"], "sources.txt"),
    ],
)
def test_bad_post_editing_input_is_rejected_before_output(
    translator, workspace, edits, arguments, cause
):
    result = run_post_editing(translator, workspace, edits, *arguments)
    result.assert_error(cause)
    assert not result.out


@pytest.mark.slow
def test_post_edit_on_fifo_is_read_after_its_translation(translator, workspace):
    expected = run_post_editing(translator, workspace, EDITS, *ADAPT, "--refs", "edits.txt")
    os.mkfifo("fifo")
    command = ["translate", translator, "--post-edits", "fifo", "--refs", "fifo", *ADAPT]
    with spawn_cli(*command) as process:
        with open("fifo", "w") as fifo:  # blocks until the command opens it, before any source
            for source, edit, output in zip(SOURCES, EDITS, expected.out.splitlines(), strict=True):
                write_line(process.stdin, source)
                assert read_output_line(process) == output
                write_line(fifo, edit)
        result = wait_for_exit(process)
    assert (result.code, result.out, result.err) == (0, "", expected.err)


@pytest.mark.slow
def test_alternating_lines_on_stdin_are_saved_after_interrupt(translator, workspace):
    command = ["translate", translator, "--post-edits", "-", "--json", "--save", "new", *ADAPT]
    with spawn_cli(*command) as process:
        write_line(process.stdin, SOURCES[0])
        first = json.loads(read_output_line(process))
        write_line(process.stdin, f"uno\n{SOURCES[0]}")
        second = json.loads(read_output_line(process))
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 128 + signal.SIGTERM
    assert (second["number"], second["source"]) == (1, SOURCES[0])
    (saved,) = rnnlab.load("new").translate(SOURCES[0])
    assert first["log_prob"] != saved.log_prob == pytest.approx(second["log_prob"], abs=1e-5)
