"""`rnnlab score` as a child process that answers each line before it receives the next."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import make_toy_text, run_cli, spawn_cli, wait_for_exit

_TIMEOUT = 120  # seconds, including the child's start-up on a loaded machine
_PAIR_HEADER = "sentence_good,sentence_bad\n"


def approximate_floats(row):
    return row | {key: pytest.approx(x, rel=1e-4) for key, x in row.items() if type(x) is float}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "header", "exchanges"),
    [
        ([], "", [("the cats see", 1), ("", 1), ("a dog", 1)]),
        (["--by", "word", "--dynamic", "--fragments"], "", [("the cats", 2), ("see", 1)]),
        (["--by", "region", "--column", "text"], "id,text\n", [("1,the | cats", 2), ("2,a", 1)]),
        (["--pairs", "--by", "pair"], _PAIR_HEADER, [("a cat sees,a cat see", 1), ("a,the", 1)]),
    ],
)
def test_each_line_is_answered_on_arrival(workspace, trained_runs, flags, header, exchanges):
    arguments = ["score", trained_runs["lstm"], "--json", *flags]
    file = workspace.write("standard input.txt", header + "".join(f"{x}\n" for x, _ in exchanges))
    expected = iter(run_cli(*arguments, file).json_rows)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with ThreadPoolExecutor(1) as reader, spawn_cli(*arguments, env=environment) as process:
        try:
            process.stdin.write(header)
            for line, row_count in exchanges:
                print(line, file=process.stdin, flush=True)
                for _ in range(row_count):
                    row = json.loads(reader.submit(process.stdout.readline).result(_TIMEOUT))
                    assert row == approximate_floats(next(expected))
            assert wait_for_exit(process).json_rows == list(expected)
        finally:
            process.kill()


@pytest.mark.slow
def test_fast_pipe_gives_the_rows_of_a_file(workspace, trained_runs):
    text, arguments = make_toy_text(20_000), ["score", trained_runs["ngram"], "--json"]
    expected = run_cli(*arguments, workspace.write("a.txt", text))
    actual = wait_for_exit(spawn_cli(*arguments), text)
    assert [row["text"] for row in actual.json_rows] == text.splitlines()
    log_probs = [[row["log_prob"] for row in result.json_rows] for result in (actual, expected)]
    assert log_probs[0] == pytest.approx(log_probs[1], rel=1e-5)
    assert actual.err == expected.err
