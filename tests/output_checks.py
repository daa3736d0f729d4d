"""Recompute the values that a command of the manual prints, one token at a time where possible."""

import itertools
import json
import math
import re
import statistics
from pathlib import Path

import pytest
import sacrebleu
import torch
from rapidfuzz.distance import Levenshtein

import rnnlab
from rnnlab.data.vocabulary import END_ID
from rnnlab.runs.run_directory import Run
from tests.support import read_results


def check_printed_values(arguments, result):
    """Check `result` against a reference, if there is one for the command `arguments`."""
    job, *options = arguments
    check_finite(result.out)
    if job in CHECKS:
        CHECKS[job](options, result)


def check_finite(text):
    assert not re.search(r"\b(nan|inf)\b", text), text


def assert_printed(expected, text):
    """Assert that `text` has a decimal number that is `expected`, to its printed precision."""
    numbers = re.findall(r"-?\d+\.\d+", re.sub(r"(?<=\d),(?=\d{3}\.)", "", text))
    errors = (
        abs(float(number) - expected) - 0.5 * 10 ** -len(number.partition(".")[2])
        for number in numbers
    )
    assert min(errors, default=1) <= 1e-4 * max(1, abs(expected)), f"{expected} is not in:\n{text}"


def parse_overrides(options):
    return dict(option.split("=", 1) for option in options if "=" in option)


def get_flags(options):
    return {option for option in options if option.startswith("-")}


@torch.no_grad()
def score_tokens(predictor, sentences):
    """Return the log-probability of each token of `sentences`, read as one stream."""
    token_ids = [END_ID]
    for sentence in sentences:
        token_ids += [*predictor.codec.encode(sentence), END_ID]
    state, log_probs = predictor.model.initial_state(1), []
    for token_id, target in itertools.pairwise(token_ids):
        distribution, state = predictor.model(torch.tensor([[token_id]]), state)
        log_probs.append(float(distribution[0, 0, target]))
    return log_probs


def check_table_rows(results, text):
    for split in ("valid", "test"):
        for row in re.findall(rf"^{split} .*", text, re.MULTILINE)[:1]:
            for name in ("perplexity", "dynamic_perplexity", "bleu"):
                if expected := results[split].get(name):
                    assert_printed(expected, row)


def check_train(options, result):
    if get_flags(options) or "trainer.fast_dev_run" in parse_overrides(options):
        return
    directory = re.search("Run directory: (.*)", result.out)[1]
    assert re.search("^test ", result.out, re.MULTILINE) or "data.held_out=0" in options
    check_table_rows(read_results(Path(directory)), result.out)


def check_evaluate(options, result):
    overrides = parse_overrides(options)
    if overrides.keys() == {"run", "data.test"} and overrides["data.test"].endswith(".txt"):
        sentences = Path(overrides["data.test"]).read_text().splitlines()
        log_probs = score_tokens(rnnlab.load(overrides["run"]), sentences)
        assert_printed(math.exp(-statistics.fmean(log_probs)), result.out)
    elif "save" in overrides:
        check_table_rows(read_results(Path(overrides["save"])), result.out)


def check_score(options, result):
    flags = get_flags(options)
    if flags - {"--words"} or not options[1].endswith(".txt"):
        return
    predictor, sentences = rnnlab.load(options[0]), Path(options[1]).read_text().splitlines()
    scores = [score_tokens(predictor, [sentence]) for sentence in sentences]
    rows = [line for line in result.out.splitlines() if re.match(r" *-?\d+\.\d", line)]
    if flags:
        for log_prob, row in zip(itertools.chain(*scores), rows, strict=True):
            assert_printed(-log_prob / math.log(2), row.split()[0])
        return
    for log_probs, row in zip(scores, rows, strict=True):
        assert_printed(sum(log_probs), row.split()[0])
        assert_printed(math.exp(-statistics.fmean(log_probs)), row.split()[1])


def check_generate(options, result):
    if "--beam" not in options or "--prompt" not in options:
        return
    predictor = rnnlab.load(options[0])
    rows = re.findall(r"^ *(-\d+\.\d+) +\[(.*)\](.*)", result.out, re.MULTILINE)
    assert len(rows) == (
        int(options[options.index("--n-best") + 1]) if "--n-best" in options else 1
    )
    for log_prob, prompt, continuation in rows:
        log_probs = score_tokens(predictor, [prompt + continuation])
        assert_printed(sum(log_probs[len(predictor.codec.encode(prompt)) :]), log_prob)


def check_translate(options, result):
    if get_flags(options) - {"--refs"}:
        return
    sources, outputs = Path(options[1]).read_text().splitlines(), result.out.splitlines()
    translator = rnnlab.load(options[0])
    assert outputs == [translator.translate([source])[0].text for source in sources]
    if "--refs" in options:
        references = Path(options[options.index("--refs") + 1]).read_text().splitlines()
        assert_printed(sacrebleu.corpus_chrf(outputs, [references]).score, result.err)
        assert_printed(sacrebleu.corpus_bleu(outputs, [references]).score, result.err)


def check_report(options, result):
    if get_flags(options) - {"--latex", "--markdown", "--plot"}:
        return
    by_settings = {}
    for file in Path(options[0]).rglob("results.json"):
        config = Run(file.parent).config | dict.fromkeys(("seed", "run_dir", "trial"))
        by_settings.setdefault(repr(config), []).append(read_results(file.parent))
    assert by_settings
    for seeds, split in itertools.product(by_settings.values(), ("valid", "test")):
        assert_printed(statistics.fmean(run[split]["perplexity"] for run in seeds), result.out)


def check_compare(options, result):
    if get_flags(options) == {"--json"} and len(options) == 3:
        first, second = (read_results(Path(run))["test"] for run in options[:2])
        name = "bleu" if "bleu" in first else "perplexity"
        expected = pytest.approx(first[name] - second[name], abs=1e-3)
        assert json.loads(result.out)["difference"] == expected


def check_merge(options, result):
    sentences = Path(options[options.index("--tune") + 1]).read_text().splitlines()
    rows = [line.split() for line in result.out.splitlines()[1:]]
    predictors = [rnnlab.load(row[0]) for row in rows]
    words = [word for sentence in sentences for word in [*sentence.split(), "</s>"]]
    is_shared = [all(word in p.codec.vocabulary.ids for p in predictors) for word in words]
    for predictor, (*_, oov_rate, perplexity) in zip(predictors, rows, strict=True):
        is_unknown = [word not in predictor.codec.vocabulary.ids for word in words]
        assert_printed(100 * statistics.fmean(is_unknown), oov_rate)
        log_probs = itertools.compress(score_tokens(predictor, sentences), is_shared)
        assert_printed(math.exp(-statistics.fmean(log_probs)), perplexity)


def check_rescore(options, result):
    (row,) = map(json.loads, Path(options[1]).read_text().splitlines())
    split_units = (lambda text: "".join(text.split())) if "cer" in options else str.split
    reference, output = split_units(row["ref"]), split_units(result.out.partition(" ")[2])
    rate = 100 * Levenshtein.distance(reference, output) / len(reference)
    assert result.err.endswith(f"rescored {rate:.2f}, oracle 0.00\n")


CHECKS = {
    "merge": check_merge,
    "rescore": check_rescore,
    "train": check_train,
    "evaluate": check_evaluate,
    "score": check_score,
    "generate": check_generate,
    "translate": check_translate,
    "report": check_report,
    "compare": check_compare,
}
