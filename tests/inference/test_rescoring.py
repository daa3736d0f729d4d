"""Rescoring n-best lists with one or more models."""

import json
import random
import re

import numpy as np
import pytest
import sacrebleu

import rnnlab
from rnnlab.evaluation.nbest_metrics import build_metric
from rnnlab.evaluation.nbest_tuning import tune_weights
from rnnlab.inference.nbest import Utterance
from rnnlab.inference.rescoring import ModelScores, NbestRescorer, score_hypotheses
from tests.inference.test_predictor import GOOD
from tests.support import make_toy_text, read_results, run_cli

pytestmark = pytest.mark.filterwarnings("ignore:over a quarter")


@pytest.fixture(params=["lstm", "ngram"])
def run(request, trained_runs):
    return trained_runs[request.param]


def select_texts(run, utterances, **weights):
    rescorer = NbestRescorer(utterances, [score_hypotheses(rnnlab.load(run), utterances)])
    best = rescorer.select_best_hypotheses(rescorer.default_weights._replace(**weights))
    return [hypothesis.text for hypothesis in best]


def make_nbest_lists(count, seed):
    """Yield `count` n-best lists whose first pass often prefers an ungrammatical hypothesis."""
    rng = random.Random(seed)
    for index, line in enumerate(make_toy_text(count, seed).upper().splitlines()):
        texts = [line, " ".join(reversed(line.split())), f"{line} THE"]
        yield {
            "id": f"u-{index}",
            "ref": line,
            "hyps": texts,
            "scores": [-rng.random() for _ in texts],
        }


def write_nbest_lists(workspace, name, records):
    return workspace.write(name, "".join(f"{json.dumps(record)}\n" for record in records))


def test_tuned_rescoring_selects_references(workspace, run):
    records = list(make_nbest_lists(30, seed=1))
    test = write_nbest_lists(workspace, "test.jsonl", records)
    development = write_nbest_lists(workspace, "dev.jsonl", make_nbest_lists(30, seed=2))
    result = run_cli("rescore", run, test, "--tune", development, "--json")
    assert [(record["id"], record["text"]) for record in result.json_rows] == [
        (record["id"], record["ref"]) for record in records
    ]
    assert result.err.endswith("rescored 0.00, oracle 0.00\n")
    first_pass = run_cli("rescore", run, test, "--lm-weight", 0, "--json").json_rows
    assert [record["text"] for record in first_pass] == [
        max(zip(record["scores"], record["hyps"], strict=True))[1] for record in records
    ]


@pytest.mark.parametrize(
    ("hypotheses", "reference", "metric", "expected"),
    [
        (["the ball", GOOD.upper(), ""], "the cats see a ball", "wer", (60, 20, 20)),
        (["IT'S SO"], "It’s\xa0so", "wer", (0, 0, 0)),
        (["the cat"], "thecats, so", "cer", (100 / 3,) * 3),
    ],
)
def test_error_rates_match_expected_values(
    workspace, trained_runs, hypotheses, reference, metric, expected
):
    scores = [0.0, -0.1, -500.0][: len(hypotheses)]
    record = {"id": "u", "hyps": hypotheses, "scores": scores, "ref": reference}
    lists = write_nbest_lists(workspace, "a.jsonl", [record])
    result = run_cli("rescore", trained_runs["ngram"], lists, "--lm-weight", 5, "--metric", metric)
    assert "first pass {:.2f}, rescored {:.2f}, oracle {:.2f}".format(*expected) in result.err


def test_kaldi_archives_match_json_lines(workspace, trained_runs):
    records = list(make_nbest_lists(10, seed=1))
    entries = [
        (f"{record['id']}-{rank + 1}", record["hyps"][rank], record["scores"][rank])
        for record in records
        for rank in range(3)
    ]
    workspace.write("text", "".join(f"{key} {text}\n" for key, text, _ in entries))
    workspace.write("cost", "".join(f"{key} {-score / 2}\n" for key, _, score in reversed(entries)))
    workspace.write("refs", "".join(f"{record['id']} {record['ref']}\n" for record in records))
    kaldi = run_cli(
        "rescore",
        trained_runs["lstm"],
        "text",
        "--costs",
        "cost",
        "--costs",
        "cost",
        "--refs",
        "refs",
    )
    jsonl = run_cli(
        "rescore", trained_runs["lstm"], write_nbest_lists(workspace, "a.jsonl", records)
    )
    assert (kaldi.out, kaldi.err.split(":")[1]) == (jsonl.out, jsonl.err.split(":")[1])
    workspace.write("cost", "u-0-1 1,5\n")
    run_cli("rescore", trained_runs["lstm"], "text", "--costs", "cost").assert_error("cost, line 1")


def test_rescoring_tie_selects_first_hypothesis(run):
    texts = ["a yak sees", "a gnu sees", "the the"]
    utterances = [Utterance(0, order, [0.0] * 3) for order in (texts, texts[::-1])]
    assert select_texts(run, utterances, unknown_penalty=(-20,)) == texts[:2]


def test_default_oov_penalty_offsets_frequent_unk(workspace):
    corpus = "".join(f"x{n} y{n} z{n}\n" + "the cats sleep\n" * (n % 3 == 0) for n in range(200))
    corpus += "".join(f"w{n} w{n}\n" for n in range(50))
    run = workspace.train(
        "run", "model=ngram", f"data.path={workspace.write('a.txt', corpus)}", "data.held_out=0.01"
    )
    assert read_results(run)["vocab_size"] < 60
    utterances = [Utterance(0, ["the cats sleep", "p q r"], [0.0, 0.0])]
    assert select_texts(run, utterances, unknown_penalty=(0,)) == ["p q r"]
    assert select_texts(run, utterances) == ["the cats sleep"]


@pytest.mark.parametrize(
    "line",
    [
        "{broken",
        "[]",
        '{"id": 1, "hyps": [], "scores": []}',
        '{"id": 1, "hyps": ["a"], "scores": [NaN]}',
        '{"id": 1, "hyps": ["a", "b"], "scores": [1]}',
    ],
)
def test_malformed_nbest_line_reports_line_number(workspace, trained_runs, line):
    path = workspace.write("a.jsonl", f"{json.dumps(next(make_nbest_lists(1, 0)))}\n\n{line}\n")
    run_cli("rescore", trained_runs["ngram"], path).assert_error("a.jsonl, line 3")


def make_noisy_rescorer(seed, list_count, noise):
    """Each of three models sees a hypothesis's true quality through its own `noise`."""
    rng = np.random.default_rng(seed)
    error_counts = rng.integers(0, 6, (list_count, 5))
    utterances = [
        Utterance(
            index, ["x " * n + "a " * (8 - n) for n in row], [*rng.normal(0, 0.01, 5)], "a " * 8
        )
        for index, row in enumerate(error_counts)
    ]
    log_probs = rng.normal(-error_counts.ravel(), np.array(noise)[:, None]) * [[1], [30], [1]]
    return NbestRescorer(utterances, [ModelScores(row, [0] * len(row), 5) for row in log_probs])


def test_tuning_weighs_models_by_reliability():
    rescorer = make_noisy_rescorer(0, 1000, [2, 2, 20])
    first, rescaled, noisy = tune_weights(rescorer, build_metric("wer", rescorer)).lm_weight
    assert 30 * rescaled == pytest.approx(first, rel=0.3)
    assert noisy < 0.1 * first


@pytest.mark.parametrize("name", ["wer", "cer", "bleu"])
@pytest.mark.parametrize("seed", range(4))
def test_tuning_is_never_worse_than_defaults(name, seed):
    rescorer = make_noisy_rescorer(seed, 6, [9, 9, 9])
    metric, default = build_metric(name, rescorer), rescorer.default_weights
    candidates = tune_weights(rescorer, metric), default, default._replace(lm_weight=(0, 0, 0))
    tuned, *untuned = (metric.evaluate_ranking(rescorer.compute_totals(w)) for w in candidates)
    assert all(metric.sign * (tuned - value) <= 0 for value in untuned)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cer", "bleu"])
def test_models_use_own_tokenizers_and_printed_weights(workspace, trained_runs, metric):
    runs = trained_runs["lstm"], workspace.train("chars", "model=ngram", "data.tokenizer=char")
    records = list(make_nbest_lists(20, seed=1))
    lists = write_nbest_lists(workspace, "lists.jsonl", records)
    command = ["rescore", runs[0], lists, "--lm", runs[1], "--metric", metric, "--json"]
    tuned = run_cli(*command, "--tune", lists)
    texts = [row["text"] for row in tuned.json_rows]
    for index, path in enumerate(runs):
        expected = [score.log_prob for score in rnnlab.load(path).score(texts)]
        assert [row["log_probs"][index] for row in tuned.json_rows] == pytest.approx(expected, 1e-4)
    assert run_cli(*command, *re.findall(r"--\S+=\S+", tuned.err)).json_rows == tuned.json_rows
    assert f"{metric.upper()} on" in tuned.err
    run_cli(*command, "--lm-weight", 0.3).assert_error("each of the 2 models")


def test_reported_bleu_is_sacrebleu(workspace, trained_runs):
    records = list(make_nbest_lists(20, seed=1))
    lists = write_nbest_lists(workspace, "lists.jsonl", records)
    result = run_cli(
        "rescore", trained_runs["ngram"], lists, "--metric=bleu", "--lm-weight=0", "--json"
    )
    texts = [row["text"] for row in result.json_rows]
    bleu = sacrebleu.corpus_bleu(texts, [[record["ref"] for record in records]]).score
    assert result.err.endswith(f"first pass {bleu:.2f}, rescored {bleu:.2f}, oracle 100.00\n")


def test_cased_model_reads_capitals_in_sentence_case(workspace):
    text = "".join(line.capitalize() for line in make_toy_text(200).splitlines(keepends=True))
    run = workspace.train("run", "model=ngram", f"data.path={workspace.write('a.txt', text)}")
    texts = ["SEE THE BALL THE CATS", GOOD.upper()]
    assert select_texts(run, [Utterance(0, texts, [0.0, 0.0])]) == texts[1:]


def test_tuning_subtracts_model_that_first_pass_contains():
    rescorer = make_noisy_rescorer(0, 1000, [1, 1, 20])
    rescorer.base_scores += rescorer.log_probs[2] + rescorer.log_probs[0]
    rescorer.log_probs[:2] = np.random.default_rng(1).normal(size=(2, 1000, 5))
    assert tune_weights(rescorer, build_metric("wer", rescorer)).lm_weight[2] == pytest.approx(
        -1, abs=0.1
    )
