"""`rnnlab score` for reading-time studies: word tables, resets by subject, and covariates."""

import json
import math
import random
from collections import Counter

import pytest

import rnnlab
from tests.cli.test_score import score_to_csv
from tests.support import make_toy_text, run_cli, spawn_cli, wait_for_exit

pytestmark = pytest.mark.filterwarnings("ignore:over a quarter")

SENTENCES = make_toy_text(4, seed=1).splitlines()
ITEM_ORDERS = {"s1": [0, 1, 2, 3], "s2": [3, 1, 0, 2]}
ADAPT_FLAGS = ["--adapt", "lr=0.01", "--adapt", "segment=2", "--adapt", "guard=false"]


def build_word_rows():
    return [
        {"subject": subject, "trial": trial, "item": item, "n": n, "word": word, "rt": f"0{n}"}
        for subject, items in ITEM_ORDERS.items()
        for trial, item in enumerate(items, 8)  # 10 must sort after 9
        for n, word in enumerate(SENTENCES[item].split())
    ]


def write_table(workspace, rows, name="table.csv"):
    lines = [rows[0], *(row.values() for row in rows)]
    return workspace.write(name, "".join(",".join(map(str, line)) + "\n" for line in lines))


def get_bits(rows):
    return [float(row["surprisal_bits"]) for row in rows]


def compute_bits(model, sentences, **options):
    words = model.surprisal(sentences, **options)
    return [word.surprisal_bits for word in words if word.word != "</s>"]


def approximate(values):
    return pytest.approx(values, abs=1e-3)


@pytest.fixture
def run(trained_runs):
    return trained_runs["lstm"]


def test_interleaved_rows_return_in_order_with_their_columns(workspace, run):
    rows = sorted(build_word_rows(), key=lambda row: row["n"])
    flags = ["--column", "word", "--group-by", "subject,item", "--by", "word"]
    output = score_to_csv(run, write_table(workspace, rows), *flags)
    assert list(output[0]) == [*rows[0], "surprisal_bits", "entropy_bits", "unknown", "seen"]
    assert [list(row.values())[:6] for row in output] == [[*map(str, r.values())] for r in rows]
    bits = [compute_bits(rnnlab.load(run), sentence) for sentence in SENTENCES]
    assert get_bits(output) == approximate([bits[row["item"]][row["n"]] for row in rows])


def test_positions_merge_subjects_who_each_lack_words(workspace, run):
    words = SENTENCES[0].split()
    rows = [
        {"WorkerId": worker, "item": 1, "zone": zone + 8, "word": word}
        for zone, word in enumerate(words)
        for worker in range(3)
        if zone % 3 != worker
    ]
    random.Random(0).shuffle(rows)
    file, bits = write_table(workspace, rows), compute_bits(rnnlab.load(run), SENTENCES[0])
    output = score_to_csv(run, file, "--group-by", "item")
    assert get_bits(output) == approximate([bits[row["zone"] - 8] for row in rows])
    with pytest.warns(UserWarning, match="zone has .* gaps"):
        score_to_csv(run, file, "--group-by", "item", "--group-by", "workerid")


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_each_subject_starts_from_the_trained_model(workspace, run, is_dynamic, is_shuffled):
    model, rows = rnnlab.load(run), build_word_rows()
    if is_dynamic:
        model = model.create_adapter(lr=0.01, segment=2, guard=False).online
    expected = [
        bits
        for items in ITEM_ORDERS.values()
        for bits in compute_bits(model, [SENTENCES[item] for item in items], context=True)
    ]
    indices = list(range(len(rows)))
    flags = ["--group-by", "item", "--reset-by", "subject"]
    flags += ADAPT_FLAGS if is_dynamic else ["--context"]
    if is_shuffled:
        random.Random(0).shuffle(indices)
        flags += ["--order-by", "trial,n"]
    output = score_to_csv(run, write_table(workspace, [rows[i] for i in indices]), *flags)
    assert get_bits(output) == approximate([expected[index] for index in indices])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "reversed file", "pipe"])
def test_sentence_rows_adapt_for_each_subject(workspace, run, source):
    model = rnnlab.load(run).create_adapter(lr=0.01, segment=2, guard=False).online
    rows = [
        {"subject": subject, "trial": trial, "text": SENTENCES[items[trial]]}
        for trial in range(4)
        for subject, items in ITEM_ORDERS.items()
    ]
    expected = {
        subject: model.score([SENTENCES[item] for item in items])
        for subject, items in ITEM_ORDERS.items()
    }
    arguments = ["score", run, "--json", "--dynamic", "--reset-by", "subject", *ADAPT_FLAGS]
    if source == "reversed file":
        rows, arguments = rows[::-1], [*arguments, "--order-by", "trial"]
    if source == "pipe":
        text = "\n".join(map(json.dumps, rows))
        result = wait_for_exit(spawn_cli(*arguments, "--column", "text"), text)
    else:
        result = run_cli(*arguments, write_table(workspace, rows))
    assert [row["log_prob"] for row in result.json_rows] == approximate(
        [expected[row["subject"]][row["trial"]].log_prob for row in rows]
    )
    assert "lr 0.01" in result.err


def test_split_sentences_inputs_a_sentence_end_within_a_text(workspace, run):
    sentences = ["The cats see Mr. Fox.", "A dog sees the ball."]
    words = " ".join(sentences).split()
    rows = [{"story": story, "word": word} for story in "ab" for word in words]
    rows[-1]["word"] = "child."
    file, model = write_table(workspace, rows), rnnlab.load(run)
    joined = get_bits(score_to_csv(run, file, "--group-by", "story"))
    assert joined[:10] == approximate(compute_bits(model, " ".join(sentences)))
    assert "--split-sentences" in run_cli("score", run, file, "--group-by", "story").err
    split = get_bits(score_to_csv(run, file, "--group-by", "story", "--split-sentences"))
    assert split[:10] == approximate(compute_bits(model, sentences, context=True))
    assert split[10:19] == approximate(split[:9])


def test_cells_may_be_blank_or_hold_several_words(workspace, run):
    file = workspace.write("a.csv", "item,word\n1,the cats\n1,\n1,|\n1,see\n1,NA\n")
    rows = run_cli("score", run, file, "--group-by", "item", "--json").json_rows
    the, cats, see, unknown = compute_bits(rnnlab.load(run), "the cats see NA")
    expected = [the + cats, None, None, see, unknown]
    assert [row["surprisal_bits"] for row in rows] == approximate(expected)
    assert (rows[0]["seen"], rows[4]["word"], rows[4]["unknown"]) == ("the cats", "NA", True)


@pytest.mark.parametrize(
    ("table", "causes"),
    [
        ("subject,item,word\n1,1,a\n2,1,a\n", ["line 3", "subject changes"]),
        ("condition,item,word\nx,1,a\ny,1,the\n", ["line 3", "condition changes"]),
        ("item,zone,word\n1,1,a\n1,1,the\n", ["line 3 has 'the'", "line 2 has 'a'"]),
        ("item,zone,word\n1,NA,a\n", ["line 2", "zone needs numbers"]),
        ("item,word\n1,a\n,cat\n", ["line 3", "'item' of --group-by is empty"]),
        ("story,word\n1,a\n", ["no column 'item' for --group-by"]),
        ("item,word\n", ["is empty"]),
    ],
)
def test_ambiguous_word_table_is_rejected(workspace, run, table, causes):
    result = run_cli("score", run, workspace.write("a.csv", table), "--group-by", "item")
    result.assert_error(*causes)
    assert not result.out


def test_unicode_forms_of_a_word_share_a_position(workspace, run):
    file = workspace.write("a.csv", "item,zone,word\n1,1,caf\xe9\n1,1,cafe\u0301\n")
    expected = compute_bits(rnnlab.load(run), "caf\xe9") * 2
    assert get_bits(score_to_csv(run, file, "--group-by", "item")) == approximate(expected)


def test_empty_order_by_keeps_the_order_of_the_file(workspace, run):
    file = workspace.write("a.csv", "item,position,word\n1,left,a\n1,left,cat\n")
    output = score_to_csv(run, file, "--group-by", "item", "--order-by", "")
    assert get_bits(output) == approximate(compute_bits(rnnlab.load(run), "a cat"))


def test_covariates_use_training_counts_and_stay_within_a_text(workspace):
    text = "The cat sat .\nthe cat ran\nthe dog ran\n" * 20
    data = [f"data.path={workspace.write('a.txt', text)}", "data.held_out=0"]
    run, counts = workspace.train("run", "model=ngram", *data), Counter(text.lower().split())
    del counts["."]
    file = workspace.write("a.csv", "item,word\n1,The\n2,dog\n1,(cat)\n1,zebra.\n")
    the, dog, cat, zebra = run_cli(
        "score", run, file, "--group-by", "item", "--covariates", "--json"
    ).json_rows
    for row, word in ((the, "the"), (dog, "dog"), (cat, "cat"), (zebra, "zebra")):
        expected = math.log10((counts[word] + 1) / counts.total() * 1e6)
        assert (row["log_frequency"], row["length"]) == (pytest.approx(expected), len(word))
    for name in ("surprisal_bits", "log_frequency", "length"):
        assert (zebra[f"prev1_{name}"], zebra[f"prev2_{name}"]) == (cat[name], the[name])
        assert (dog[f"prev1_{name}"], cat[f"prev2_{name}"]) == (None, None)


def test_frequency_table_supplies_counts(workspace, run):
    counts = workspace.write("counts.txt", "Word\tFREQcount\nThe\t90\nthe\t9\ncats\t901\n")
    flags = ["--by", "word", "--covariates", "--frequencies", counts]
    rows = score_to_csv(run, workspace.write("a.txt", "the see\n"), *flags)
    assert [row["log_frequency"] for row in rows] == ["5.0", "3.0", ""]
    assert [row["prev1_length"] for row in rows] == ["", "3", "3"]
    workspace.write("counts.txt", "word\tcount\nthe\t0.5\n")
    run_cli("score", run, "a.txt", *flags).assert_error("'the' must be a whole number")


def test_run_without_counts_has_no_log_frequency(workspace, trained_runs):
    assert run_cli("export", trained_runs["ngram"], "--arpa", "a.arpa").code == 0
    assert run_cli("import", "a.arpa", "run").code == 0
    file = workspace.write("a.txt", "cats")
    result = run_cli("score", "run", file, "--by", "word", "--covariates", "--json")
    assert (result.json_rows[0]["log_frequency"], result.json_rows[0]["length"]) == (None, 4)
    assert "--frequencies" in result.err


def test_subword_frequency_is_the_product_of_token_frequencies(workspace):
    data = [f"data.path={workspace.write('a.txt', 'ab a')}", "data.held_out=0"]
    run = workspace.train("run", "model=ngram", "data.min_count=1", "data.tokenizer=char", *data)
    row, _ = score_to_csv(run, workspace.write("b.txt", "ab,"), "--by", "word", "--covariates")
    space, a, b = 2 / 4, 3 / 4, 2 / 4  # (count + 1) / total
    assert float(row["log_frequency"]) == pytest.approx(math.log10(space * a * b * 1e6))
