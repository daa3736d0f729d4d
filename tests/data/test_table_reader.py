"""Training, `score` and `evaluate` read each file format in the same way."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnlab
from rnnlab.data.table_reader import FileFormat, iter_lines, read_rows, read_texts
from rnnlab.errors import UserError
from tests.support import read_results, run_cli

LINES = ["the cats see the ball", 'a fox likes the "river", today', "a dog sees the child"] * 10
CLEAN = "".join(f"{line}\n" for line in LINES)
JSON_LINES = "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES)


def format_table(separator, header="id{}text\r\n"):
    def quote_cell(line):
        return '"' + line.replace('"', '""') + '"' if '"' in line else line

    rows = (f"{number}{separator}{quote_cell(line)}\r\n" for number, line in enumerate(LINES))
    return header.format(separator) + "".join(rows)


# (file name, content, required settings)
FILE_VARIANTS = [
    ("a.csv", format_table(","), {}),
    ("semicolons.csv", format_table(";"), {}),
    ("tabs.csv", format_table("\t"), {}),
    ("excel.txt", format_table("\t"), {}),
    ("titled.csv", "My corpus;;\r\n\r\n" + format_table(";") + ";\r\n  \r\n", {}),
    ("stimuli.tsv", "item\tSentence\n" + "".join(f"1\t{line}\n" for line in LINES), {}),
    ("named.csv", format_table("\t", "id{}body\n"), {"column": "body", "separator": "\\t"}),
    ("explicit separator.csv", format_table(";"), {"separator": ";"}),
    ("headerless.csv", format_table(",", ""), {"column": "2"}),
    ("a.jsonl.xz", lzma.compress(JSON_LINES.encode()), {}),
    ("a.jsonl.bz2", bz2.compress(JSON_LINES.encode()), {}),
    ("more keys.jsonl", JSON_LINES.removesuffix("}\n") + ', "late": [1]}', {}),
    ("list.json", json.dumps([{"text": line} for line in LINES], indent=1), {}),
    ("utf16.txt.gz", gzip.compress(CLEAN.encode("utf-16")), {"encoding": "utf-16"}),
    ("zero width.txt", CLEAN.replace(" ", " \u200b"), {}),
    ("soft hyphens.txt", CLEAN.replace("ll", "l\xadl"), {}),
    ("blank lines.txt", "\n" + CLEAN.replace("\n", "\n \n"), {}),
]


def run_commands(workspace, run, file, settings):
    flags = [f"--{key}={value}" for key, value in settings.items()]
    overrides = [f"data.{key}={value}" for key, value in settings.items()]
    rows = run_cli("score", run, file, "--json", *flags).json_rows
    new_run = workspace.train(f"run {file.name}", "model=ngram", f"data.path={file}", *overrides)
    return (
        [row["log_prob"] for row in rows if row["tokens"]],
        workspace.evaluate(run, f"data.test={file}", *overrides)["test"],
        read_results(new_run)["data_fingerprint"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "settings"), FILE_VARIANTS, ids=[case[0] for case in FILE_VARIANTS]
)
def test_commands_match_txt_file_result(workspace, trained_runs, name, content, settings):
    run = trained_runs["ngram"]
    expected = run_commands(workspace, run, workspace.write("clean.txt", CLEAN), {})
    assert run_commands(workspace, run, workspace.write(name, content), settings) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("headerless.tsv", "the cats\t1\na dog\t0\n", "column"),
        ("one column.csv", "the cats see\na dog sees\n", "column"),
        ("other key.jsonl", '{"text": "a"}\n\n{"body": "b"}\n', "line 3"),
        ("no text.jsonl", '{"id": 0}\n{"id": 1, "text": "b"}\n', "line 1"),
        ("unescaped quote.csv", 'id,text\n1,a\n2,"b\n3,c\n4,"d\n', "line 3"),
        ("unclosed.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3"),
        ("unquoted.csv", 'id,text\n1,"a\nb"\n2,well, no\n', "line 4"),
        ("short row.csv", "id,text\n1,a\n2\n", "line 3"),
        ("utf16.txt.gz", gzip.compress("a b".encode("utf-16"), mtime=0), "encoding"),
        ("truncated.txt.xz", lzma.compress(CLEAN.encode())[:50], "cannot read"),
    ],
)
def test_commands_report_file_and_cause(workspace, trained_runs, name, content, message):
    file = workspace.write(name, content)
    run_cli("score", trained_runs["ngram"], file).assert_error(name, message)
    run_cli("evaluate", f"run={trained_runs['ngram']}", f"data.test={file}").assert_error(
        name, message
    )
    workspace.try_train("run", "model=ngram", f"data.path={file}").assert_error(name, message)


def test_python_api_reads_paths_and_strings_like_cli(workspace, trained_runs):
    text = "the cats\u2029see the\fball\r\na dog\x85sees\n"
    file, model = workspace.write("a.txt", text), rnnlab.load(trained_runs["ngram"])
    rows = run_cli("score", trained_runs["ngram"], file, "--json").out.split("\n")[:-1]
    assert [score._asdict() for score in model.score(text)] == list(map(json.loads, rows))
    assert model.perplexity(file) == model.perplexity(text)
    assert model.perplexity(workspace.write("a.csv", format_table(";"))) == model.perplexity(CLEAN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("film.srt", "1\n00:00:00,000 --> 00:00:00,900\nthe cats\n\n" * 40, "SRT format"),
        ("treebank.conllu", "# text = a\n1\ta\ta\tDET\n\n" * 40, "CoNLL-U format"),
        ("nul.txt", CLEAN + "a\0b\n", "line 31 has a NUL"),
        ("pandas.tsv", 'id\ttext\n1\t"He said ""no"" twice."\n', "quoting"),
        ("wrapped.tsv", 'text\tid\n"first\nsecond"\t1\n', "quoting"),
        ("header or row.csv", "apple\ntext\npear\n", "column"),
        ("twice.csv", "text,text\na,b\n", "twice"),
    ],
)
def test_ambiguous_or_foreign_file_is_rejected(workspace, trained_runs, name, content, message):
    test_commands_report_file_and_cause(workspace, trained_runs, name, content, message)


def test_column_names_ignore_case_and_word_separators(workspace):
    file = workspace.write("a.csv", "Sentence Good,sentence-bad\na,b\n")
    rows = read_rows(file, FileFormat(), ["sentence_good"], ["sentence_bad"])
    assert list(rows) == [(["a", "b"], {})]


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
def test_quotation_mark_in_any_row_of_headerless_tsv_is_text(workspace, name):
    for position in range(30):
        lines = ['"Go, he said' if index == position else "a, b" for index in range(30)]
        file = workspace.write(name, "".join(f"{line}\t{line}\n" for line in lines))
        assert list(read_texts(file, FileFormat(column="2"))) == lines


def test_blank_row_of_single_column_is_kept(workspace):
    for content, column in (('text\na\n""\n\nb\n', None), ('a\n""\n\nb\n', "1")):
        file = workspace.write("a.csv", content)
        assert list(read_texts(file, FileFormat(column=column))) == ["a", "", "", "b"]
    file = workspace.write("a.csv", "\na\n")
    assert list(read_texts(file, FileFormat(column="1"))) == ["", "a"]


@pytest.mark.parametrize("text", ["a\rb\nc\n", "a\rb\r\nc", "a b\r\r\nc\r\r\n", "a b\rc\r"])
def test_lines_are_those_that_wc_counts(workspace, text):
    assert list(read_texts(workspace.write("a.txt", text), FileFormat())) == ["a b", "c"]
    assert list(iter_lines(text)) == ["a b", "c"]


def make_tables(alphabet):
    cells = st.text(alphabet, max_size=6)
    rows = st.tuples(cells, cells, cells).filter(lambda row: any(map(str.strip, row)))
    return st.lists(rows.map(list), min_size=1, max_size=25)


def read_table(directory, name, content, columns=("1", "2", "3"), **settings):
    (directory / name).write_bytes(content.encode())
    rows = read_rows(directory / name, FileFormat(**settings), *([name] for name in columns))
    return [texts for texts, _ in rows]


def write_csv(rows, **options):
    output = io.StringIO()
    csv.writer(output, **options).writerows(rows)
    return output.getvalue()


@given(
    make_tables("aé \"',;|\t\n{#\\"),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "A title\n\n"]),
)
def test_random_table_is_read_back(tmp_path_factory, rows, delimiter, quoting, newline, start):
    directory, header = tmp_path_factory.getbasetemp(), ["en", "es", "note"]
    options = {"delimiter": delimiter, "quoting": quoting, "lineterminator": newline}
    content = start + write_csv([header, *rows], **options)
    assert read_table(directory, "a.csv", content, header) == rows
    assert read_table(directory, "a.tsv", content, header, quoting="csv") == rows
    assert read_table(directory, "a.csv", write_csv(rows, **options), separator=delimiter) == rows
    records = [dict(zip(header, row, strict=True)) for row in rows]
    assert read_table(directory, "a.jsonl", "\n".join(map(json.dumps, records)), header) == rows
    assert read_table(directory, "a.json", json.dumps(records, indent=1), header) == rows


@given(make_tables('aé ",;{'), st.booleans(), st.sampled_from(["a.tsv", "a.txt"]))
def test_random_tsv_is_read_back_or_rejected(tmp_path_factory, rows, is_quoted, name):
    directory = tmp_path_factory.getbasetemp()
    raw = "".join("\t".join(row) + "\n" for row in rows)
    content = write_csv(rows, delimiter="\t") if is_quoted else raw
    assert read_table(directory, name, content, quoting="csv" if is_quoted else "none") == rows
    try:
        result = read_table(directory, name, content)
    except UserError as error:
        result = rows if "data.quoting" in str(error) else error
    assert result == rows


def test_headerless_tsv_with_every_cell_quoted_needs_setting(tmp_path):
    content = write_csv([["a", "b", "c"]] * 2, delimiter="\t", quoting=csv.QUOTE_ALL)
    with pytest.raises(UserError, match=r"data\.quoting"):
        read_table(tmp_path, "a.tsv", content)
    assert read_table(tmp_path, "a.tsv", f"{content}d\te\tf\n")[0] == ['"a"', '"b"', '"c"']
