"""A translator that learns from post-edits."""

import math
import random
import shutil

import pytest
import sacrebleu

import rnnlab
from rnnlab.evaluation.evaluator import run_post_editing
from rnnlab.runs.data_config import DataConfig
from rnnlab.runs.run_directory import Run
from rnnlab.runs.saved_model import load_dynamic
from tests.support import make_toy_pairs, read_results, run_cli

SOURCES, TARGETS = map(list, zip(*make_toy_pairs(60, seed=5), strict=True))
EDITS = [target.replace("uno", "cinco") for target in TARGETS]  # a change of terminology


def post_edit(adapter, sources, edits):
    translations = []
    for source, edit in zip(sources, edits, strict=True):
        translations += adapter.translate([source])
        adapter.update([source], [edit])
    return translations


def compute_bleu(translations, references):
    return sacrebleu.corpus_bleu([t.text for t in translations], [references]).score


@pytest.mark.slow
def test_adapter_learns_terminology_and_saves_it(translator, tmp_path):
    model = rnnlab.load(translator)
    adapter, static = model.create_adapter(), model.translate(SOURCES)
    post_edit(adapter, SOURCES[:40], EDITS[:40])
    adapted = adapter.translate(SOURCES[40:])
    assert compute_bleu(adapted, EDITS[40:]) > compute_bleu(static[40:], EDITS[40:]) + 20
    assert model.translate(SOURCES) == static
    adapter.save(tmp_path / "saved")
    assert rnnlab.load(tmp_path / "saved").translate(SOURCES[40:]) == adapted
    adapter.reset()
    assert adapter.translate(SOURCES) == static


@pytest.mark.slow
def test_translation_is_independent_of_its_own_and_later_post_edits(translator):
    model = rnnlab.load(translator)
    first, second = (
        post_edit(model.create_adapter(guard=False), SOURCES[:6], edits)
        for edits in (TARGETS[:6], TARGETS[:3] + TARGETS[6:9])
    )
    assert first[:4] == second[:4]
    assert first[4].log_prob != second[4].log_prob


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rnnlab.runs.adapter.AdaptationWarning")
@pytest.mark.parametrize("fault", ["shuffled lines", "shuffled words", "source", "constant"])
def test_guard_rejects_wrong_post_edits(translator, fault):
    rng = random.Random(0)
    edits = {
        "shuffled lines": rng.sample(TARGETS, len(TARGETS)),
        "shuffled words": [
            " ".join(sorted(t.split(), key=lambda _: rng.random())) for t in TARGETS
        ],
        "source": SOURCES,
        "constant": ["uno dos tres"] * len(SOURCES),
    }[fault]
    model, bleu = rnnlab.load(translator), {}
    for guard in (True, False):
        adapter = model.create_adapter(guard=guard)
        adapter.update(SOURCES, edits)
        bleu[guard] = compute_bleu(adapter.translate(SOURCES), TARGETS)
        assert (adapter.rejected_count > 40) == guard
    assert bleu[False] + 10 < compute_bleu(model.translate(SOURCES), TARGETS) <= bleu[True] + 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rnnlab.runs.adapter.AdaptationWarning")
@pytest.mark.parametrize("lr", [1.0, 1e38])
def test_guard_survives_any_lr(translator, lr):
    adapter = rnnlab.load(translator).create_adapter(lr=lr, max_step=None)
    translations = post_edit(adapter, SOURCES[:15], TARGETS[:15])
    assert [translation.text for translation in translations[2:]] == TARGETS[2:15]


@pytest.mark.slow
def test_blank_pairs_are_skipped_and_lengths_must_match(translator):
    model = rnnlab.load(translator)
    adapter = model.create_adapter(guard=False)
    adapter.update(["one two", ""], ["", "uno"])
    assert adapter.translate(SOURCES) == model.translate(SOURCES)
    with pytest.raises(rnnlab.UserError, match="2 sentences and 1 post-edits"):
        adapter.update(SOURCES[:2], TARGETS[:1])
    with pytest.raises(rnnlab.UserError, match="post_edits"):
        adapter.update(SOURCES)


@pytest.mark.slow
def test_stage_reports_dynamic_bleu_and_equals_adapter(translator, workspace):
    results = read_results(translator)
    assert results["test"]["dynamic_bleu"] > 95
    assert results["adaptation"]["lr"] > 0
    model = rnnlab.load(translator)
    split = DataConfig(Run(translator).config["data"], translator).corpus.test
    tuned = load_dynamic(translator / "model", "cpu")
    _, log_probs = run_post_editing(tuned, model.codec, split)
    assert (-log_probs.mean()).exp() == pytest.approx(results["test"]["dynamic_perplexity"])

    adapter, total = model.create_adapter(), 0
    for (reference,) in split.references:
        numbers = {
            t: s
            for pair in make_toy_pairs(9)
            for s, t in zip(pair[0].split(), pair[1].split()[::-1], strict=True)
        }
        source = " ".join(map(numbers.get, reference.split()[::-1]))
        total += adapter.score_translations([source], [reference])[0]
        adapter.update([source], [reference])
    assert total == pytest.approx(log_probs.sum().item(), rel=1e-3)
    assert total != pytest.approx(-len(split) * math.log(results["test"]["perplexity"]), rel=1e-2)


@pytest.mark.slow
def test_stage_on_prefix_of_untuned_mixture(translator, workspace):
    run = shutil.copytree(translator, "run", ignore=shutil.ignore_patterns("dynamic"))
    adapter = rnnlab.load(run).create_adapter()
    before = adapter.score_translations(SOURCES, EDITS)
    adapter.update(SOURCES[:10], EDITS[:10])
    assert sum(adapter.score_translations(SOURCES, EDITS)) > sum(before)
    overrides = [f"mix=[{translator}]", "adapt.max_tokens=50", "adapt.tune=false"]
    metrics = workspace.evaluate(run, *overrides)["test"]
    assert 50 <= metrics["adapted_tokens"] < 60
    assert min(metrics["dynamic_bleu"], metrics["comparable_bleu"]) > 90


@pytest.mark.slow
@pytest.mark.parametrize("override", ["segment=5", "layers=output", "restart=document"])
def test_language_model_settings_are_rejected(translator, override):
    result = run_cli("evaluate", f"run={translator}", f"adapt.{override}")
    result.assert_error(override.partition("=")[0], "translator")
