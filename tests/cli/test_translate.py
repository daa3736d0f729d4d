"""The inputs, flags and pipes of `rnnlab translate`, on the toy language pair."""

import json
import select
import shutil
import time

import pytest

import rnnlab
from tests.support import make_toy_pairs, read_results, run_cli, spawn_cli, wait_for_exit

SOURCES, TARGETS = (list(side) for side in zip(*make_toy_pairs(40, seed=5), strict=True))


@pytest.fixture
def source_file(workspace):
    return workspace.write("source.txt", "\n".join(SOURCES))


@pytest.fixture
def reference_file(workspace):
    return workspace.write("references.txt", "\n".join(TARGETS))


def write_line(stream, text):
    stream.write(f"{text}\n")
    stream.flush()


def read_output_line(process, timeout=120):
    assert select.select([process.stdout], [], [], timeout)[0], f"no output after {timeout} s"
    return process.stdout.readline().removesuffix("\n")


@pytest.mark.slow
def test_references_are_normalized_as_in_training(translator, workspace, source_file):
    references = workspace.write("r.txt", "\n".join(TARGETS).replace("cuatro", "cua\xadtro"))
    assert "BLEU 100.00" in run_cli("translate", translator, source_file, "--refs", references).err


@pytest.mark.slow
def test_references_equal_to_source_are_rejected(
    translator, workspace, source_file, reference_file
):
    rows = "".join(f"{source},{target}\n" for source, target in zip(SOURCES, TARGETS, strict=True))
    table = workspace.write("t.csv", f"en,es\n{rows}")
    command = ["translate", translator, table, "--column", "en", "--refs"]
    for result in (
        run_cli(*command, table),
        run_cli(*command, table, "--refs-column", "en"),
        run_cli("translate", translator, source_file, "--refs", source_file),
    ):
        result.assert_error("source text", "--refs-column")
        assert not result.out
    assert "BLEU 100.00" in run_cli(*command, table, "--refs-column", "es").err
    assert "BLEU 100.00" in run_cli(*command, reference_file).err  # --column is the source's


@pytest.mark.slow
def test_blank_second_reference_keeps_brevity_penalty(translator, workspace, source_file):
    long_texts = [f"{text} {text} uno dos" for text in TARGETS]
    first = workspace.write("first.txt", "\n".join(long_texts))
    second = workspace.write("second.txt", "".join(f"\n{text}\n" for text in long_texts[1::2]))
    command = ["translate", translator, source_file, "--refs", first]
    expected = run_cli(*command).err.split()[:2]
    assert float(expected[1]) < 30
    assert run_cli(*command, "--refs", second).err.split()[:2] == expected


@pytest.mark.slow
@pytest.mark.parametrize("path", ["run", "run/model"])
def test_bleu_tokenizer_is_that_of_stored_signature(translator, source_file, reference_file, path):
    run = shutil.copytree(translator, source_file.with_name("run"))
    results = json.dumps(read_results(run)).replace("tok:13a", "tok:intl")
    (run / "results.json").write_text(results)
    command = ["translate", path, source_file, "--refs", reference_file]
    assert "tok:intl" in run_cli(*command).err
    assert "tok:char" in run_cli(*command, "--bleu-tokenizer", "char").err
    rnnlab.load(path).create_adapter().save("adapted")
    assert "tok:intl" in run_cli("translate", "adapted", *command[2:]).err


@pytest.mark.slow
def test_truncated_translations_are_counted_and_marked(translator, workspace):
    file = workspace.write("a.txt", "one two three four\n\none two three four five one\n")
    result = run_cli("translate", translator, file, "--max-length", 5, "--json")
    assert [(row["text"], row["ended"]) for row in result.json_rows] == [
        ("cuatro tres dos uno", True),
        ("", True),
        ("uno cinco cuatro tres dos", False),
    ]
    assert "1 of 3 results were cut at the length limit (input 3); --max-length" in result.err
    assert not run_cli("translate", translator, file).err


@pytest.mark.slow
def test_long_source_is_rejected_with_its_line_number(translator, workspace):
    lines = ["one", *[""] * 4998, "two " * 2001]
    result = run_cli("translate", translator, workspace.write("a.txt", "\n".join(lines)))
    result.assert_error("a.txt, line 5,000 has 2,001 tokens")
    assert not result.out
    with pytest.raises(rnnlab.UserError, match="line 5,000 has 2,001 tokens"):
        rnnlab.load(translator).translate(lines[4000:], first_number=4000)


@pytest.mark.slow
def test_huge_line_is_rejected_without_tokenization(translator, workspace):
    file = workspace.write("a.txt", "one two " * 2_400_000)
    start_time = time.process_time()
    run_cli("translate", translator, file).assert_error("line 1 has 19,200,000 characters")
    assert time.process_time() - start_time < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--alignments", "--alignments needs --json"),
        ("--refs-column es", "--refs-column needs --refs"),
        ("--bleu-tokenizer char", "--bleu-tokenizer needs --refs"),
        ("--post-edits-column es", "--post-edits-column needs --post-edits"),
        ("--adapt lr=1", "--adapt needs --post-edits"),
        ("--save new", "--save needs --post-edits"),
        ("--seed 0", "--seed needs --sample"),
        ("--temperature 1", "--temperature needs --sample"),
        ("--top-k 2", "--top-k needs --sample"),
        ("--top-p 0.5", "--top-p needs --sample"),
        ("--sample --beam 5", "--beam"),
        ("--sample --length-penalty 0", "--length-penalty"),
        ("--sample --n-best 0", "n_best"),
        ("--max-length 0", "max_length must be at least 1"),
        ("--refs missing.txt", "missing.txt"),
    ],
)
def test_unusable_flag_is_rejected(translator, source_file, arguments, cause):
    result = run_cli("translate", translator, source_file, *arguments.split())
    result.assert_error(cause)
    assert not result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "arguments", "expected"),
    [
        ("a.txt", "one two\rthree four\n{0}\n", [], "cuatro tres dos uno\n{0}\n"),
        ("a.csv", 'text\n{0}\n""\n{1}\n', [], "{0}\n\n{1}\n"),
        ("a.txt", "uno\t{0}\ndos\t{1}\n", ["--column", 2], "{0}\n{1}\n"),
    ],
    ids=["stray_carriage_return", "blank_table_row", "column_of_txt_file"],
)
def test_output_has_one_line_per_record(translator, workspace, name, content, arguments, expected):
    file = workspace.write(name, content.format(*SOURCES))
    assert run_cli("translate", translator, file, *arguments).out == expected.format(*TARGETS)


@pytest.mark.slow
def test_nul_byte_is_named_with_its_line(translator, workspace):
    file = workspace.write("a.txt", "one two\nfive\0 four\n")
    run_cli("translate", translator, file).assert_error("NUL", "line 2")


@pytest.mark.slow
def test_pipe_is_answered_line_by_line(translator, workspace):
    references = workspace.write("r.txt", f"{TARGETS[0]}\n\n{TARGETS[1]}\n")
    with spawn_cli("translate", translator, "--refs", references) as process:
        for source, expected in [(SOURCES[0], TARGETS[0]), ("", ""), (SOURCES[1], TARGETS[1])]:
            write_line(process.stdin, source)
            assert read_output_line(process) == expected
        result = wait_for_exit(process)
    assert (result.code, result.out, result.err[:11]) == (0, "", "BLEU 100.00")


@pytest.mark.slow
def test_samples_depend_only_on_seed_and_line(translator, source_file):
    def sample_texts(*arguments):
        command = ["translate", translator, source_file, "--sample", "--temperature", 2]
        return [row["text"] for row in run_cli(*command, "--json", *arguments).json_rows]

    expected = sample_texts("--seed", 1)
    assert len(expected) == len(SOURCES)
    assert expected == sample_texts("--seed", 1) != sample_texts("--seed", 2)
    assert sample_texts() != sample_texts()
    assert sample_texts("--top-k", 1) == sample_texts("--top-p", 0.001) == TARGETS != expected
    predictor, options = rnnlab.load(translator), {"sample": True, "temperature": 2, "seed": 1}
    for number, source in enumerate(SOURCES[:10]):
        (record,) = predictor.translate([source], first_number=number, **options)
        assert record.text == expected[number]
    assert len({record.text for record in predictor.translate(SOURCES[:1] * 9, **options)}) > 4
