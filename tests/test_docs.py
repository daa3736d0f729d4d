"""Run the manual's `sh` and `python` blocks at toy size. Its `bash` blocks are not run.

Every page under `docs/` is found. A file or a run that a page reads is listed in `INPUT_WRITERS`,
and `tests/output_checks.py` recomputes the values that its commands print.
"""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from tests.data.test_recognizer_units import train_pieces
from tests.output_checks import check_finite, check_printed_values
from tests.support import (
    ROOT,
    make_toy_pairs,
    make_toy_text,
    run_cli,
    save_toy_image_encoder,
    write_toy_images,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FIXTURE_RUNS = {"runs/lstm": "lstm", "runs/trigram": "ngram", "runs/en-es": "translator"}

pytestmark = pytest.mark.filterwarnings("ignore:over a quarter")


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_pairs(workspace, prefix, count, seed=0):
    sides = zip(*make_toy_pairs(count, seed), strict=True)
    for language, side in zip(("en", "es"), sides, strict=True):
        workspace.write(f"{prefix}.{language}", "\n".join(side) + "\n")


def write_book(workspace, sentence_count=200):
    # The prefix keeps these sentences out of the training text of `runs/lstm`.
    lines = [f"today {line}" for line in make_toy_text(sentence_count).splitlines()]
    lines[::5] = [f"{line} rare{'x' * index}" for index, line in enumerate(lines[::5])]  # OOV
    workspace.write("book.txt", "\n".join(lines) + "\n")


def write_photos(workspace):
    write_toy_images(workspace.directory / "photos")
    save_toy_image_encoder(workspace.directory / "encoder")


def write_nbest_lists(workspace):
    for name in ("dev.jsonl", "test.jsonl"):
        workspace.write(name, find_code_blocks(ROOT / "docs/using.md", "json")[0])


def write_speech_inputs(workspace):
    workspace.write("general.txt", general := make_toy_text(200))
    workspace.write("domain.txt", make_toy_text(40, 1).replace("ball", "zebra"))
    workspace.write("dev.txt", make_toy_text(40, 2).replace("child", "zebra") + "a yak\n")
    workspace.write("words.txt", "\n".join({*general.split()}))
    train_pieces()


TEXT_INPUTS = {
    "sentences.txt": make_toy_text(5, seed=1),
    "pairs.jsonl": json.dumps({"sentence_good": "a cat", "sentence_bad": "cat a"}),
    "stimuli.csv": "item,region,text\n1,subject,a cat\n1,verb,sees\n",
    "words.csv": find_code_blocks(ROOT / "docs/reading-times.md", "csv")[0],
}
# Each writer runs if the page's code matches its regular expression.
INPUT_WRITERS = {
    "": write_book,
    "ptb_sprint": lambda workspace: write_book(workspace, 300),  # enough for its batch size
    "examples": lambda workspace: shutil.copytree(ROOT / "examples", "examples"),
    r"(dev|test)\.jsonl": write_nbest_lists,
    r"\bpairs\b": lambda workspace: write_pairs(workspace, "pairs/all", 200),
    r"\bnew\.e[ns]": lambda workspace: write_pairs(workspace, "new", 12),
    r"\bdomain\b": lambda workspace: write_pairs(workspace, "domain/all", 200, seed=1),
    r"\bsynthetic\.es": lambda workspace: write_pairs(workspace, "synthetic", 50, seed=2),
    "photos": write_photos,
    r"general\.txt": write_speech_inputs,
}


def write_inputs(code, workspace, request):
    """Write the files and copy the runs that `code` reads without creating them."""
    for name, text in TEXT_INPUTS.items():
        workspace.write(name, text)
    for pattern, write_input in INPUT_WRITERS.items():
        if re.search(pattern, code):
            write_input(workspace)
    for path, name in FIXTURE_RUNS.items():
        if re.search(rf"{path}(?![\w-])", code) and not is_created_by(code, path):
            is_translator = name == "translator"
            run = request.getfixturevalue(name if is_translator else "trained_runs")
            shutil.copytree(run if is_translator else run[name], path)


def is_created_by(code, run):
    return bool(re.search(rf"run_dir={run}(?![\w/-])", code))


def build_toy_arguments(words):
    job, *arguments = words[1:]
    keys = {argument.partition("=")[0] for argument in arguments}
    if job != "train" or "resume" in keys:
        return [job, *arguments]
    overrides = []
    if "model=ngram" not in arguments and "init_from" not in keys:
        overrides += ["model.embedding_size=8", "model.hidden_size=8"]
    if "data=captions" in arguments:
        overrides += ["data.encoder=encoder", "data.resolution=16"]
    if {"data=parallel", "data=captions"} & set(arguments):
        overrides.append("trainer.max_steps=20")
    elif "data.path" not in keys:
        overrides += ["data=text", "data.path=book.txt"]
    return [job, *arguments, *(override for override in overrides if override not in arguments)]


def run_documented_command(line):
    """Run `line`, which may end with `> FILE`, check its values, and return all its output."""
    words, output_file = shlex.split(line, comments=True), None
    if words[-2] == ">":
        *words, _, output_file = words
    arguments = build_toy_arguments(words)
    result = run_cli(*arguments)
    assert result.code == 0, f"{line}\n{result.err}"
    print(f"$ {line}\n{result.out}{result.err}")  # shown if a check fails
    check_printed_values(arguments, result)
    if output_file:
        Path(output_file).write_text(result.out)
    return result.out + result.err


def find_table_headers(text):
    """Return the columns of each line of `text` that has no number and precedes one that has."""
    headers = re.findall(r"^ *([^\d\n]+  [^\d\n]+)\n(?=.*\d)", text, re.MULTILINE)
    return [header.split() for header in headers]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if find_code_blocks(page, "(?:sh|python)")],
    ids=lambda page: page.name,
)
def test_documented_commands_print_correct_values(page, workspace, request, capsys):
    commands = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ")
    scripts = find_code_blocks(page, "python")
    write_inputs(commands + "".join(scripts), workspace, request)
    if scripts and scripts[0].startswith("# mine.py"):
        workspace.write("mine.py", scripts[0])
        scripts[0] = "import torch, rnnlab"
    output = "".join(map(run_documented_command, filter(None, commands.splitlines())))
    for header in find_table_headers("\n".join(find_code_blocks(page, "text"))):
        assert header in find_table_headers(output)
    capsys.readouterr()
    exec("\n".join(scripts), {"__name__": "manual"})
    check_finite(capsys.readouterr().out)


def test_each_run_is_created_once_before_it_is_used():
    order = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / page for page in order) == PAGES[1:]
    created = set()
    creation = r"(?:run_dir=|save=|--save |save\(.*\"|import \S+ )(runs/[\w/-]+)"
    for page in [PAGES[0], *(ROOT / page for page in order)]:
        for line in "".join(find_code_blocks(page, "(?:bash|sh|python)")).splitlines():
            new_runs = set(re.findall(creation, line))
            assert not new_runs & created, line
            created |= new_runs
            used = re.findall(r"runs/[\w-]+", line)
            assert page.name == "results.md" or set(used) <= created, line
            assert not re.search(r"(train|evaluate)\.py", line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


@pytest.mark.slow
def test_settings_reference_is_up_to_date():
    writer = runpy.run_path(ROOT / "docs/write_settings.py")
    assert writer["PAGE"].read_text() == writer["render_page"](), (
        "run python docs/write_settings.py"
    )


@pytest.mark.slow
def test_config_files_match_class_signatures():
    writer = runpy.run_path(ROOT / "docs/write_settings.py")
    for path, expected in writer["render_configs"]().items():
        assert path.read_text() == expected, "run python docs/write_settings.py"
