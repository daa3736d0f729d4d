"""Confidence intervals and p-values: simulated coverage, and the commands that report them."""

import json
import re

import numpy as np
import pytest

from rnnlab.evaluation.significance import (
    adjust_by_holm,
    compute_perplexity_from_totals,
    run_paired_bootstrap,
)
from rnnlab.evaluation.text_metrics import BleuScorer
from tests.support import make_toy_text, read_results, run_cli, train_toy_translator


def simulate_counts(rng, seeds, seed_noise, sentence_count=100):
    """Simulate two models with 4 and 3.95 nats per token, on sentences of varying difficulty."""
    lengths, difficulty = rng.integers(3, 30, sentence_count), rng.normal(0, 0.6, sentence_count)

    def simulate_model(mean):
        noise = rng.normal(0, 0.1, sentence_count) + rng.normal(0, 0.05, (seeds, sentence_count))
        nats = lengths * (mean + difficulty + noise + rng.normal(0, seed_noise, (seeds, 1)))
        return np.stack([nats, np.broadcast_to(lengths, nats.shape)], 2)

    return simulate_model(4.0), simulate_model(3.95)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "seed_noise"), [(1, 0.0), (3, 0.04)])
def test_perplexity_interval_has_95_percent_coverage(seeds, seed_noise):
    rng, true_difference = np.random.default_rng(0), np.exp(4.0) - np.exp(3.95)
    comparisons = [
        run_paired_bootstrap(
            *simulate_counts(rng, seeds, seed_noise), compute_perplexity_from_totals, 199
        )
        for _ in range(300)
    ]
    assert (
        0.91
        <= np.mean([result.low <= true_difference <= result.high for result in comparisons])
        <= 0.985
    )
    assert (
        np.mean(
            [(result.p <= 0.05) == (not result.low <= 0 <= result.high) for result in comparisons]
        )
        > 0.95
    )


def test_holm_adjustment_matches_worked_example():
    assert adjust_by_holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx(
        [0.04, 0.09, 0.09, 0.025, 0.9]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "seed_noise"), [(2, 0.04), (3, 0.015)])
def test_identical_settings_are_marked_at_most_at_stated_rate(seeds, seed_noise):
    rng, marked = np.random.default_rng(0), []
    for _ in range(300):  # tables of a baseline and three rows, which differ only in their seeds
        counts, _ = simulate_counts(rng, 4 * seeds, seed_noise, 60)
        baseline, *rows = np.split(counts, 4)
        results = [
            run_paired_bootstrap(row, baseline, compute_perplexity_from_totals, 15) for row in rows
        ]
        marked.append(min(adjust_by_holm([result.p for result in results])) <= 0.05)
    assert 0 < np.mean(marked) <= 0.05


@pytest.mark.slow
def test_report_marks_rows_that_differ_from_baseline(workspace):
    rates = "optimizer.adamw_lr=0.008,0.00801,0.0001"
    assert run_cli(*workspace.build_arguments("runs", rates, "seed=0,1,2"), "-m").code == 0
    workspace.train("runs/single", "optimizer.adamw_lr=0.0002")
    command = "report", "runs", "--baseline", "adamw_lr=8e-3"
    rows = {row["optimizer.adamw_lr"]: row for row in run_cli(*command, "--json").json_rows}
    sides = "--where-a=adamw_lr=0.0001", "--where-b=adamw_lr=0.008"
    (expected,) = run_cli("compare", "runs", "runs", *sides, "--json").json_rows
    assert (rows["0.0001"]["test_p"], rows["0.008"]["test_p"]) == (
        pytest.approx(expected["p"]),
        None,
    )
    assert (
        rows["0.0001"]["test_p"] < rows["0.0001"]["test_p_holm"] < 0.05 < rows["0.00801"]["test_p"]
    )
    terminal = run_cli(*command, "--html", "page.html").out
    page = (workspace.directory / "page.html").read_text()
    for output in (terminal, run_cli(*command, "--latex").out, page):
        assert f"{rows['0.0001']['test_std']:.2f}*" in output.replace("{*}", "*")
        assert "correction for 3 comparisons" in output
    assert re.findall(r"\d([*\u2020])", terminal) == ["\u2020", "*"]
    run_cli("report", "runs", "--baseline", "model=lstm").assert_error("matches 4 rows")
    run_cli(*command, "--each-seed").assert_error("--each-seed")


@pytest.mark.slow
def test_bleu_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    words = np.array(make_toy_text(1500).split()[:10_000]).reshape(-1, 8)
    scorer = BleuScorer([[" ".join(sentence)] for sentence in words], "text", "none", False)
    outputs = [
        [
            " ".join(sentence)
            for sentence in np.where(rng.random(words.shape) < error_rate, "x", words)
        ]
        for error_rate in (0.15, 0.2)
    ]
    a, b = map(scorer.compute_sentence_statistics, outputs)
    assert scorer.compute_bleu_from_totals(a.sum(0)) == pytest.approx(
        scorer.compute_metrics(outputs[0])["bleu"]
    )
    true_difference = scorer.compute_bleu_from_totals(a.sum(0)) - scorer.compute_bleu_from_totals(
        b.sum(0)
    )
    samples = (rng.integers(len(a), size=120) for _ in range(200))
    comparisons = [
        run_paired_bootstrap(
            a[None, indices], b[None, indices], scorer.compute_bleu_from_totals, 199
        )
        for indices in samples
    ]
    assert (
        0.9
        <= np.mean([result.low <= true_difference <= result.high for result in comparisons])
        <= 0.99
    )


def test_compare_reports_difference_interval_and_p_value(trained_runs, workspace):
    weak = workspace.train("weak", "trainer.max_steps=2")
    (record,) = run_cli("compare", weak, trained_runs["lstm"], "--json").json_rows
    a, b = (read_results(run)["test"]["perplexity"] for run in (weak, trained_runs["lstm"]))
    assert (record["a"], record["b"], record["difference"]) == pytest.approx(
        (a, b, a - b), rel=1e-5
    )
    assert 0 < record["low"] < record["difference"] < record["high"]
    assert record["p"] < 0.002
    (same,) = run_cli("compare", weak, weak, "--json").json_rows
    assert [same[key] for key in ("difference", "low", "high", "p")] == [0, 0, 0, 1]
    text = workspace.write("a.txt", make_toy_text(12, seed=4))
    report = run_cli("compare", trained_runs["ngram"], trained_runs["lstm"], "--text", text).out
    assert all(phrase in report for phrase in ("12 sentences", "95% interval", "one seed"))
    other = workspace.train("other", "model=ngram", "data.max_vocab=10")
    run_cli("compare", weak, other).assert_error("do not compare")
    run_cli("compare", weak, weak, "--metric", "bleu").assert_error("no BLEU")


@pytest.mark.slow
def test_seed_variance_widens_interval(workspace):
    arguments = workspace.build_arguments("grid", "trainer.max_steps=8,10", "seed=0,1,2")
    assert run_cli(*arguments, "-m").code == 0
    run_cli("compare", "grid", "grid").assert_error("2 settings", "--where-a")
    filters = ["--where-a", "trainer.max_steps=8", "--where-b", "trainer.max_steps=10"]
    (record,) = run_cli("compare", "grid", "grid", *filters, "--json").json_rows
    (single_seed,) = run_cli("compare", "grid/0", "grid/3", "--json").json_rows
    assert (record["seeds_a"], record["seeds_b"]) == (3, 3)
    assert record["a"] == pytest.approx(
        np.mean(
            [
                read_results(workspace.directory / f"grid/{n}")["test"]["perplexity"]
                for n in range(3)
            ]
        )
    )
    assert record["high"] - record["low"] > single_seed["high"] - single_seed["low"]


@pytest.mark.slow
def test_compare_uses_bleu_for_translation_models(translator, workspace):
    weak = train_toy_translator(workspace, "weak", "trainer.max_steps=40", "data.max_vocab=270")
    (record,) = run_cli("compare", translator, weak, "--json").json_rows
    assert (record["metric"], record["b"]) == (
        "bleu",
        pytest.approx(read_results(weak)["test"]["bleu"]),
    )
    assert record["low"] > 0
    run_cli("compare", translator, weak, "--metric", "perplexity").assert_error("do not compare")


def test_rescore_reports_edit_counts_and_interval(trained_runs, workspace):
    reference = "a cat sees the ball"
    incorrect = [
        "a cat see the ball",
        "a cat sees ball",
        "a cat sees the the ball",
        "a cat see the ball",
    ] * 5
    nbest_lists = [
        {"id": n, "ref": reference, "hyps": [hypothesis, reference], "scores": [0, -0.1]}
        for n, hypothesis in enumerate(incorrect + [reference] * 20)
    ]
    report = run_cli(
        "rescore",
        trained_runs["ngram"],
        workspace.write("a.jsonl", "\n".join(map(json.dumps, nbest_lists))),
    ).err
    assert "first pass: 10 substitutions, 5 deletions, 5 insertions" in report
    assert "rescored: 0 substitutions" in report
    gain, low, high = map(
        float, re.search(r"gain (\S+) points, 95% interval (\S+) to (\S+),", report).groups()
    )
    assert (gain, low, high) == (10, pytest.approx(7, abs=0.6), pytest.approx(13, abs=0.6))
