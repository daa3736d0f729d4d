"""Scoring and generating, from Python and the command line."""

import json
import math
import os
import pty
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch

import rnnlab
from rnnlab.inference.oov import UnknownWordsWarning
from tests.support import make_toy_text, run_cli, spawn_cli, wait_for_exit

GOOD, BAD = "the cats see the ball", "the cats sees the ball"

pytestmark = pytest.mark.filterwarnings("ignore:over a quarter")


@pytest.fixture(params=["lstm", "ngram"])
def run(request, trained_runs):
    return trained_runs[request.param]


def get_log_probs(scores):
    return [score.log_prob for score in scores]


def test_prefix_tree_scores_match_unbatched_scores(run):
    model = rnnlab.load(run)
    sentences = [
        *make_toy_text(60, seed=3).splitlines(),
        "",
        "the",
        "the cats",
        GOOD,
        "zebra",
        GOOD,
    ]
    batched = model.score(sentences)
    assert [score.text for score in batched] == sentences
    assert batched[-1] == batched[-3]
    for score in batched:
        ids = torch.tensor([[0, *model.codec.encode(score.text), 0]], device=model.model.device)
        unbatched, _ = model.model.score(ids[:, :-1], ids[:, 1:], model.model.initial_state(1))
        assert score.log_prob == pytest.approx(unbatched.sum().item(), abs=1e-4)


def test_word_surprisals_sum_to_sentence_score(run):
    model, text = rnnlab.load(run), "The cats see the Zebra, today"
    records, (score,) = model.surprisal(text), model.score(text)
    assert [record.word for record in records] == [*text.split(), "</s>"]
    assert [record.unknown for record in records] == [False] * 4 + [True, False, False]
    assert records[0].surprisal_bits > 0
    assert sum(record.surprisal_bits for record in records) * math.log(2) == pytest.approx(
        -score.log_prob
    )
    distribution = model.next_words("the cats", k=1000)
    entropy = -sum(word.probability * math.log2(word.probability) for word in distribution)
    assert records[2].entropy_bits == pytest.approx(entropy, abs=1e-4)
    assert list(pd.DataFrame(records)) == [
        "sentence",
        "word",
        "surprisal_bits",
        "entropy_bits",
        "unknown",
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_perplexity_matches_evaluate_for_any_chunk_size(workspace, trained_runs, dynamic):
    text = make_toy_text(50, seed=9)
    path = workspace.write("a.txt", text)
    metrics = workspace.evaluate(trained_runs["lstm"], f"data.test={path}")["test"]
    model = rnnlab.load(trained_runs["lstm"], dynamic=dynamic)
    assert model.perplexity(text) == pytest.approx(
        metrics["dynamic_perplexity" if dynamic else "perplexity"], rel=1e-5
    )
    streamed = model.iter_scores(text, context=True, chunk_size=7)
    assert get_log_probs(streamed) == pytest.approx(
        get_log_probs(model.score(text, context=True)), abs=1e-4
    )


def test_context_carries_state(trained_runs):
    first, second = rnnlab.load(trained_runs["lstm"]).score([GOOD, GOOD], context=True)
    assert first.log_prob != pytest.approx(second.log_prob)


def test_high_oov_rate_warns(run):
    with pytest.warns(UnknownWordsWarning):
        assert rnnlab.load(run).score("zzz qqq")[0].oov == 2


@pytest.mark.slow
def test_copied_model_scores_without_training_imports(workspace, trained_runs):
    shutil.copytree(trained_runs["lstm"] / "model", "copy")
    scores = "rnnlab.load('copy').score(['a cat'] * 2000)"
    script = f"import rnnlab, sys; print({scores}[0].tokens, *sys.modules)"
    tokens, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert tokens == "3"
    assert not {"pytorch_lightning", "torchmetrics", "hydra", "wandb", "datasets", "numba"} & set(
        modules
    )
    text = workspace.write("a.txt", make_toy_text(30, seed=2))
    assert workspace.evaluate("copy", f"data.test={text}")["test"]["dynamic_perplexity"] > 1


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "rnnlab", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "rescore" in process.stdout
    assert "torch" not in process.stderr


@pytest.mark.slow
def test_score_decodes_stdin_as_utf8_in_ascii_locale(trained_runs):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = wait_for_exit(
        spawn_cli("score", trained_runs["lstm"], "--json", env=environment),
        "\ufeffThe cats.\r\n\r\ncafé 李明",
    )
    assert [(record["text"], record["oov"]) for record in result.json_rows] == [
        ("The cats.", 1),
        ("", 0),
        ("café 李明", 2),
    ]


@pytest.mark.slow
def test_terminal_output_has_color_and_strips_input_escape_codes(workspace, trained_runs):
    reader, writer = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "rnnlab",
        "score",
        trained_runs["ngram"],
        workspace.write("a.txt", "the \x1b[2Jcats"),
        "--words",
    ]
    subprocess.run(command, stdout=writer, check=True, env=os.environ | {"NO_COLOR": ""})
    output = os.read(reader, 9999).decode()
    assert "surprisal (bits)" in output
    assert "\x1b[32mthe" in output
    assert "\x1b[2J" not in output


def test_minimal_pairs_reports_counts_and_accuracy(workspace, trained_runs):
    pairs = [(GOOD, BAD), (BAD, GOOD), (GOOD, BAD), ("a yak", "a gnu")]
    lines = "".join(
        json.dumps({"sentence_good": good, "sentence_bad": bad}) + "\n" for good, bad in pairs
    )
    result = run_cli(
        "score", trained_runs["ngram"], workspace.write("pairs.jsonl", lines), "--pairs", "--json"
    )
    assert result.json_rows == [
        {"pairs": 4, "set_aside": 1, "correct": 2, "ties": 0, "accuracy": 2 / 3}
    ]
    run_cli(
        "score", trained_runs["ngram"], workspace.write("bad.jsonl", lines + "{}"), "--pairs"
    ).assert_error("line 5")


def test_generate_preserves_prompts_and_is_seeded(run):
    prompts = ['well, it\'s "fine"', "café 李明", "${x}", "1_000"]
    arguments = [
        "generate",
        run,
        "--json",
        "--seed",
        0,
        "--count",
        2,
        *(f"--prompt={prompt}" for prompt in prompts),
    ]
    records = run_cli(*arguments).json_rows
    assert [record["prompt"] for record in records] == [
        prompt for prompt in prompts for _ in range(2)
    ]
    assert run_cli(*arguments).json_rows == records
    assert run_cli(*arguments, "--seed", 1).json_rows != records


def test_generated_log_probs_match_score(run):
    records = run_cli(
        "generate", run, "--json", "--beam", 4, "--n-best", 3, "--min-length", 2
    ).json_rows
    rescored = rnnlab.load(run).score([record["text"] for record in records])
    assert [record["log_prob"] for record in records] == pytest.approx(
        get_log_probs(rescored), abs=1e-4
    )
    assert len(records) == 3


def test_dynamic_model_adapts_to_prompt(workspace, trained_runs):
    prompt = "old " * 200
    adapted, static = (
        rnnlab.load(trained_runs["lstm"], dynamic=dynamic) for dynamic in (True, False)
    )
    adapted.model = adapted.model.replace_rule(type(adapted.model.rule)(lr=1e-3))
    probabilities = [dict(model.next_words(prompt, k=100))["old"] for model in (adapted, static)]
    assert probabilities[0] > 2 * probabilities[1]
    assert len(adapted.generate([prompt, "a"], beam=3, count=2)) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--beam", 0], "beam must be"),
        (["generate", "--beam", 2, "--top-k", 3], "no sampling options"),
        (["generate", "--length-penalty", 1], "need --beam"),
        (["generate", "--temperature", "nan"], "--temperature"),
        (["generate", "--top-p", 2], "top_p must be in (0, 1], got 2"),
        (["score", "missing.txt"], "missing.txt"),
        (["score", "--dynamic"], "no network to adapt"),
    ],
)
def test_invalid_option_reports_error(trained_runs, arguments, message):
    run_cli(arguments[0], trained_runs["ngram"], *arguments[1:]).assert_error(message)


def test_corrupt_or_newer_model_is_rejected(workspace, trained_runs):
    shutil.copytree(trained_runs["lstm"] / "model", "copy")
    metadata = json.loads((workspace.directory / "copy/model.json").read_text())
    for override, message in (
        ({"format": 99}, "newer rnnlab"),
        ({"family": "os.system"}, "damaged"),
    ):
        workspace.write("copy/model.json", json.dumps(metadata | override))
        run_cli("generate", "copy").assert_error(message)
    workspace.write("copy/model.json", json.dumps(metadata))
    workspace.write("copy/weights.safetensors", "cut")
    run_cli("generate", "copy").assert_error("damaged")


def test_mixed_length_batch_matches_unbatched_scores(trained_runs):
    model, short = rnnlab.load(trained_runs["lstm"]), make_toy_text(40, seed=2).splitlines()
    long = [" ".join(short[start:] * 2) for start in range(5)] + [" ".join(short * 9)]
    sentences = [*short[:20], *long, *short[20:]]
    batched = get_log_probs(model.score(sentences))
    unbatched = [model.score([sentence])[0].log_prob for sentence in sentences]
    assert batched == pytest.approx(unbatched, rel=1e-4)


def test_device_option_accepts_cpu_and_rejects_invalid_devices(trained_runs):
    assert run_cli("generate", trained_runs["lstm"], "--device", "cpu").code == 0
    run_cli("generate", trained_runs["lstm"], "--device", "cuda:99").assert_error(
        "no device cuda:99"
    )
    run_cli("evaluate", f"run={trained_runs['lstm']}", "device=gpu").assert_error("not a device")
