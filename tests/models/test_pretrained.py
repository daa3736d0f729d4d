"""Pretrained causal models, compared with direct calls of `transformers`."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

import rnnlab
from rnnlab.inference import document_scoring
from rnnlab.inference.search import Limits
from tests.pretrained_support import CONFIGS, CONTEXT, build_network, build_tokenizer
from tests.support import make_toy_text, run_cli

transformers = pytest.importorskip("transformers")

TOKENIZER_STYLES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen", "opt": "opt"}
SENTENCES = [*make_toy_text(12, seed=3).splitlines(), "a", "a cat", "a cat", "a cat sees"]
PADDING_ROWS = 7  # embeddings that no token has


class Imported(NamedTuple):
    run: Path
    network: Any
    tokenizer: Any

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    @property
    def start_id(self):
        bos_id = self.tokenizer.bos_token_id
        return self.tokenizer.eos_token_id if bos_id is None else bos_id

    def compute_log_probs(self, ids):
        """Return [len(ids) + 1, V], after the start token and after each of `ids`."""
        with torch.no_grad():
            return self.network(torch.tensor([[self.start_id, *ids]])).logits[0].log_softmax(1)

    def compute_bits(self, ids):
        log_probs = self.compute_log_probs(ids[:-1])
        return (-log_probs[range(len(ids)), ids] / math.log(2)).tolist()

    def compute_document_bits(self, text):
        return self.compute_bits([*self.encode(text), self.tokenizer.eos_token_id])


def save_source(directory, model_type="gpt2", **values):
    tokenizer = build_tokenizer(TOKENIZER_STYLES.get(model_type, "gpt2"))
    network = build_network(model_type, len(tokenizer) + PADDING_ROWS, **values)
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return network, transformers.AutoTokenizer.from_pretrained(directory)


def import_source(directory, model_type, *flags):
    torch.manual_seed(0)
    network, tokenizer = save_source(directory / "source", model_type)
    result = run_cli("import", f"hf:{directory / 'source'}", directory / "run", *flags)
    assert result.code == 0, result.err
    assert f"{network.num_parameters():,} parameters" in result.err
    shutil.rmtree(directory / "source")  # the run is self-contained
    return Imported(directory / "run", network, tokenizer)


def edit_json(path, edit):
    values = json.loads(path.read_text())
    edit(values)
    path.write_text(json.dumps(values))


def get_bits(rows):
    return [row.surprisal_bits for row in rows]


@pytest.fixture(scope="module", params=CONFIGS)
def imported(request, tmp_path_factory):
    return import_source(tmp_path_factory.mktemp("pretrained"), request.param)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return import_source(tmp_path_factory.mktemp("gpt2"), "gpt2")


def test_imported_model_passes_contract_checks(imported):
    rnnlab.testing.check_model(rnnlab.load(imported.run).model)


def test_token_surprisal_and_entropy_equal_transformers(imported, monkeypatch):
    monkeypatch.setattr(document_scoring, "_VOCABULARY_BLOCK_SIZE", 20)
    predictor = rnnlab.load(imported.run)
    rows = predictor.token_surprisal(SENTENCES)
    expected = [imported.compute_document_bits(sentence) for sentence in SENTENCES]
    assert get_bits(rows) == pytest.approx([value for bits in expected for value in bits], abs=1e-3)
    log_probs = torch.cat([imported.compute_log_probs(imported.encode(s)) for s in SENTENCES])
    entropies = -(log_probs.exp() * log_probs).sum(1) / math.log(2)
    assert [row.entropy_bits for row in rows] == pytest.approx(entropies.tolist(), abs=1e-3)
    totals = [-sum(bits) * math.log(2) for bits in expected]
    assert [score.log_prob for score in predictor.score(SENTENCES)] == pytest.approx(
        totals, abs=1e-3
    )


def test_prefix_trees_are_used_where_they_are_exact(imported):
    model = rnnlab.load(imported.run).model
    assert model.supports_packing == (imported.network.config.model_type not in ("bloom", "gemma2"))


def test_word_surprisal_moves_boundary_probability_to_previous_word(imported):
    text, tokenizer = "the dog sees a teacher", imported.tokenizer
    starts = [i for token, i in tokenizer.get_vocab().items() if token[0] in "Ġ▁"]
    ids, words = imported.encode(text), text.split()
    log_probs = imported.compute_log_probs(ids) / math.log(2)
    boundaries = (2 ** log_probs[:, [*starts, tokenizer.eos_token_id]]).sum(1).log2()
    ends = [len(imported.encode(" ".join(words[: count + 1]))) for count in range(len(words))]
    cumulative = [log_probs[range(end), ids[:end]].sum() + boundaries[end] for end in ends]
    expected = -torch.tensor([0, *cumulative]).diff()
    rows = rnnlab.load(imported.run).surprisal(text)
    assert [row.word for row in rows] == [*words, "</s>"]
    assert get_bits(rows[:-1]) == pytest.approx(expected.tolist(), abs=1e-3)
    assert sum(get_bits(rows)) == pytest.approx(sum(imported.compute_document_bits(text)), abs=1e-3)


def test_greedy_generation_equals_transformers(imported):
    prompts, limits = ["the cat sees", "", "a"], Limits(6, allow_unknown=True)
    predictor = rnnlab.load(imported.run)
    native_ids = predictor.model.native_ids.tolist()
    for prompt, generation in zip(
        prompts, predictor.generate(prompts, temperature=0, limits=limits), strict=True
    ):
        ids = imported.encode(prompt)
        for token in generation.tokens[: -1 if generation.ended else None]:
            ids.append(int(imported.compute_log_probs(ids)[-1].argmax()))
            assert native_ids[predictor.codec.vocabulary.ids[token]] == ids[-1]


def test_generation_ends_at_line_break_or_end_token(gpt2):
    probabilities = gpt2.compute_log_probs(gpt2.encode("a cat"))[-1].exp()
    expected = probabilities[[*gpt2.encode("\n"), gpt2.tokenizer.eos_token_id]].sum()
    predictor = rnnlab.load(gpt2.run)
    next_tokens = dict(predictor.next_words("a cat", k=1000))
    assert next_tokens["</s>"] == pytest.approx(float(expected), rel=1e-3)
    assert next_tokens["<|endoftext|>"] == next_tokens["<unk>"] == 0


def test_beam_search_reports_model_log_probs(gpt2):
    predictor = rnnlab.load(gpt2.run)
    prompts, limits = ["a cat", "the dog sees a"], Limits(4, min_length=4)
    for generation in predictor.generate(prompts, beam=3, count=2, limits=limits):
        token_ids = list(predictor.codec.vocabulary.encode(generation.tokens))
        ids = gpt2.encode(generation.prompt) + predictor.model.native_ids[token_ids].tolist()
        expected = -sum(gpt2.compute_bits(ids)[-4:]) * math.log(2)
        assert generation.log_prob == pytest.approx(expected, abs=1e-3)


def test_context_reads_lines_as_one_document(gpt2, workspace):
    text = "a cat sees\nthe dog\na cat\n"
    expected = gpt2.compute_bits(gpt2.encode(text))
    predictor = rnnlab.load(gpt2.run)
    assert get_bits(predictor.token_surprisal(text, context=True)) == pytest.approx(
        expected, abs=1e-3
    )
    perplexity = pytest.approx(2 ** (sum(expected) / len(expected)), rel=1e-4)
    assert predictor.perplexity(text) == perplexity
    workspace.write("lines.txt", text)
    assert workspace.evaluate(gpt2.run, "data.test=lines.txt")["test"]["perplexity"] == perplexity


def test_fragments_in_context_are_joined_by_spaces(gpt2):
    rows = rnnlab.load(gpt2.run).token_surprisal(["a cat", "sees the dog"], context=True, end=False)
    assert get_bits(rows) == pytest.approx(
        gpt2.compute_bits(gpt2.encode("a cat sees the dog")), abs=1e-3
    )


def test_special_token_in_text_is_scored_as_in_transformers(gpt2):
    text = "a cat<|endoftext|> <unk> sees"
    rows = rnnlab.load(gpt2.run).token_surprisal(text)
    assert get_bits(rows) == pytest.approx(gpt2.compute_document_bits(text), abs=1e-3)


def test_unknown_token_is_counted_and_scored(tmp_path):
    llama = import_source(tmp_path, "llama")
    (score,) = rnnlab.load(llama.run).score("the cat sees ß")
    assert score.oov == 1
    assert score.log_prob == pytest.approx(
        -sum(llama.compute_document_bits(score.text)) * math.log(2)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "max_context"), [("gpt2", None), ("gpt_neox", 9)])
def test_long_text_slides_by_half_a_window(model_type, max_context, tmp_path):
    flags = ["--max-context", max_context] if max_context else []
    imported, size = import_source(tmp_path, model_type, *flags), max_context or CONTEXT
    text = " ".join(make_toy_text(30).split())
    window, expected = [], []
    for native_id in [*imported.encode(text), imported.tokenizer.eos_token_id]:
        if len(window) == size:  # with the start token, one more than fits
            window = window[-(size // 2 + 1) :]
        window.append(native_id)
        expected.append(imported.compute_bits(window)[-1])
    assert len(expected) > 3 * size
    assert get_bits(rnnlab.load(imported.run).token_surprisal(text)) == pytest.approx(
        expected, abs=1e-3
    )


def test_adapter_learns_and_saves_without_changing_the_model(gpt2, tmp_path):
    predictor, text = rnnlab.load(gpt2.run), make_toy_text(20, seed=5)
    static_scores, adapter = predictor.score(SENTENCES), predictor.create_adapter()
    assert adapter.score(SENTENCES) == static_scores
    assert adapter.online.perplexity(text) < 0.9 * predictor.perplexity(text)
    adapter.update(text)
    adapted = [score.log_prob for score in adapter.score(SENTENCES)]
    assert sum(adapted) > 0.95 * sum(score.log_prob for score in static_scores)
    assert predictor.score(SENTENCES) == static_scores
    adapter.save(tmp_path / "adapted")
    loaded = rnnlab.load(tmp_path / "adapted").score(SENTENCES)
    assert [score.log_prob for score in loaded] == pytest.approx(adapted, abs=1e-3)


def test_evaluate_tunes_adaptation_without_training_text(gpt2, workspace):
    shutil.copytree(gpt2.run, "run")
    workspace.write("valid.txt", make_toy_text(10, seed=5))
    workspace.write("test.txt", make_toy_text(10, seed=6))
    overrides = "adapt=dynamic", "data.valid=valid.txt", "data.test=test.txt"
    metrics = workspace.evaluate(Path("run"), *overrides)["test"]
    assert metrics["dynamic_perplexity"] < 0.9 * metrics["perplexity"]


def test_rescoring_selects_likeliest_hypothesis(gpt2, workspace):
    hypotheses = ["a cat sees the dog", "the dog sees", "the cat sees"]
    workspace.write("lists.jsonl", json.dumps({"id": "u1", "hyps": hypotheses}))
    (row,) = run_cli("rescore", gpt2.run, "lists.jsonl", "--json").json_rows
    assert row["text"] == min(hypotheses, key=lambda text: sum(gpt2.compute_document_bits(text)))


@pytest.mark.parametrize(
    ("model_type", "values", "cause"),
    [
        ("bert", {"auto_class": "AutoModelForMaskedLM"}, "masked language model"),
        ("bert", {}, "not a causal model"),
        ("t5", {"auto_class": "AutoModelForSeq2SeqLM", "d_ff": 8}, "encoder-decoder"),
        ("llama", {"auto_class": "AutoModel"}, "missing or misshapen, such as lm_head.weight"),
        ("mamba", {}, "not a key-value cache"),
        ("rwkv", {}, "not a key-value cache"),
    ],
)
def test_unsupported_model_is_rejected(model_type, values, cause, workspace):
    save_source("source", model_type, **values)
    run_cli("import", "hf:source", "run").assert_error("cannot import source", cause)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "no other code"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"n_layer": 3}, "missing or misshapen"),
        ({"n_positions": 5}, "missing or misshapen, such as transformer.wpe.weight"),
        ({"vocab_size": 20}, "vocab_size=20"),
    ],
)
def test_invalid_config_is_rejected(values, cause, workspace):
    save_source("source")
    edit_json(Path("source/config.json"), lambda config: config.update(values))
    run_cli("import", "hf:source", "run").assert_error(cause)


def test_missing_files_are_rejected(workspace):
    run_cli("import", "hf:./source", "run").assert_error("./source", "config.json")
    network, _ = save_source("source")
    run_cli("import", "source", "run").assert_error("hf:source")
    Path("source/model.safetensors").unlink()
    torch.save(network.state_dict(), "source/pytorch_model.bin")
    run_cli("import", "hf:source", "run").assert_error("safetensors")
    for path in Path("source").glob("tokenizer*"):
        path.unlink()
    run_cli("import", "hf:source", "run").assert_error("tokenizer")


def test_inapplicable_flags_are_rejected(workspace, gpt2):
    save_source("source")
    for flag, value in [
        ("--like", gpt2.run),
        ("--encoding", "latin-1"),
        ("--max-context", CONTEXT + 1),
        ("--max-context", 3),
    ]:
        run_cli("import", "hf:source", "run", flag, value).assert_error(flag)
    run_cli("import", "model.arpa", "run", "--max-context", 8).assert_error("--max-context")


def test_code_named_by_source_or_run_is_not_executed(workspace):
    save_source("source")
    workspace.write("source/custom.py", "open('executed', 'w').close()")
    classes = ("AutoConfig", "AutoModelForCausalLM")
    values = {"auto_map": dict.fromkeys(classes, "custom.Model"), "attn_implementation": "custom"}
    edit_json(Path("source/config.json"), lambda config: config.update(values))
    assert run_cli("import", "hf:source", "run").code == 0
    expected = rnnlab.load("run").score("a cat")
    edit_json(
        Path("run/model/model.json"), lambda model: model["settings"]["config"].update(values)
    )
    assert rnnlab.load("run").score("a cat") == expected
    assert not Path("executed").exists()


def test_training_and_export_are_rejected(workspace, gpt2):
    workspace.try_train("tuned", f"init_from={gpt2.run}").assert_error("init_from", "pretrained")
    run_cli("train", "model=pretrained").assert_error("pretrained")
    run_cli("export", gpt2.run, "--onnx", "model.onnx").assert_error("ONNX", "pretrained")


@pytest.mark.slow
def test_loading_other_models_does_not_import_transformers(trained_runs):
    script = "import sys, rnnlab; rnnlab.load(sys.argv[1]).score('a cat'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, trained_runs["ngram"]]).split()
    assert b"rnnlab.models.pretrained" in modules
    assert b"transformers" not in modules


@pytest.mark.slow
def test_distilgpt2_token_log_probs_equal_transformers(tmp_path):
    # conftest.py sets the hub offline, with an empty cache. The download uses the user's cache.
    environment = {k: v for k, v in os.environ.items() if k not in ("HF_HOME", "HF_HUB_OFFLINE")}
    script = (
        "from huggingface_hub import snapshot_download; print(snapshot_download("
        "'distilbert/distilgpt2', allow_patterns=['*.json', '*.txt', 'model.safetensors']))"
    )
    command = [sys.executable, "-c", script]
    download = subprocess.run(command, env=environment, capture_output=True, text=True)
    if download.returncode:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")
    source = download.stdout.strip()
    assert run_cli("import", f"hf:{source}", tmp_path / "run").code == 0
    network = transformers.AutoModelForCausalLM.from_pretrained(source)
    imported = Imported(
        tmp_path / "run", network, transformers.AutoTokenizer.from_pretrained(source)
    )
    sentences = ["The keys to the cabinet are here.", "The keys to it don't fit, naïve Zoë 🙂"]
    predictor, tolerance = rnnlab.load(imported.run), 1e-3 / math.log(2)
    expected = [bits for text in sentences for bits in imported.compute_document_bits(text)]
    assert get_bits(predictor.token_surprisal(sentences)) == pytest.approx(expected, abs=tolerance)
    expected = imported.compute_bits(imported.encode("\n".join([*sentences, ""])))
    rows = predictor.token_surprisal(sentences, context=True)
    assert get_bits(rows) == pytest.approx(expected, abs=tolerance)
