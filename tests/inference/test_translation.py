"""Translation, on a toy language that reverses a sentence and renames its words."""

import itertools
import math
import random
import shutil

import pytest
import pytorch_lightning as pl
import sacrebleu
import torch
from torch.testing import assert_close

import rnnlab
from rnnlab.data.codec import Codec
from rnnlab.data.encoded import Sentences
from rnnlab.data.tokenizers import BytePairTokenizer, WhitespaceTokenizer
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.inference.beam import BeamSettings
from rnnlab.inference.predictor import Predictor
from rnnlab.inference.translation import search_best_outputs
from rnnlab.models import Seq2Seq
from rnnlab.models.heads import SoftmaxHead
from rnnlab.models.seq2seq.encoders import AlignmentPrior
from rnnlab.optimization.char_ngrams import CharNgramEmbeddings, find_shared_char_ngrams
from rnnlab.optimization.optimizers import Sgd
from rnnlab.training import ConditionedModule, ParallelText
from tests.support import (
    VOCAB_SIZE,
    Workspace,
    assert_identical,
    load_best_weights,
    make_random_ids,
    make_toy_pairs,
    read_results,
    run_cli,
    spawn_cli,
    train_toy_translator,
    wait_for_exit,
)

HELD_OUT_PAIRS = make_toy_pairs(40, seed=5)
SOURCES, TARGETS = (list(side) for side in zip(*HELD_OUT_PAIRS, strict=True))


@pytest.mark.slow
def test_toy_task_reaches_bleu_100(translator):
    results = read_results(translator)
    assert (results["status"], results["source"]) == ("finished", "text")
    assert (results["test"]["bleu"], results["valid"]["chrf"]) == pytest.approx((100, 100))
    assert "tok:13a" in results["test"]["bleu_signature"]
    assert [record.text for record in rnnlab.load(translator).translate(SOURCES)] == TARGETS


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_model_without_attention_learns_toy_task(workspace, cell):
    overrides = ["model.attention=false", f"model.cell={cell}", "model.layers=1"]
    run = train_toy_translator(workspace, "run", *overrides, "model.hidden_size=64")
    assert read_results(run)["test"]["bleu"] > 80
    run_cli("translate", run, workspace.write("a.txt", "one"), "--plot", "a.pdf").assert_error(
        "attention"
    )


def build_untrained_predictor(tokenizer, words):
    model = Seq2Seq(len(words) + 2, embedding_size=8, hidden_size=8).eval()
    model.head.weight.data *= 12
    for layer in (model.encoder.key, model.encoder.value):
        layer.weight.data *= 4
    model.priors[0].weight.data.normal_()
    model.head.bias.data[0] = 3.0  # make the end-of-sentence token probable
    return Predictor(model, Codec(tokenizer, Vocabulary(["</s>", "<unk>", *words])))


@pytest.fixture
def untrained_bpe_predictor():
    """An untrained, high-entropy model that generates non-canonical BPE segmentations."""
    tokenizer = BytePairTokenizer()
    tokenizer.learn(TARGETS + SOURCES, 300)
    return build_untrained_predictor(
        tokenizer,
        sorted({token for text in TARGETS for token in tokenizer.split(text)} | {*"Ġabc"}),
    )


@pytest.mark.slow
def test_translation_is_independent_of_batch(untrained_bpe_predictor):
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(TARGETS, k=rng.randint(1, 4))) for _ in range(25)]
    batched = untrained_bpe_predictor.translate(sentences)
    unbatched = [untrained_bpe_predictor.translate([sentence])[0] for sentence in sentences]
    assert len({record.text for record in batched}) > 3
    assert [record.text for record in batched] == [record.text for record in unbatched]
    assert [record.log_prob for record in batched] == pytest.approx(
        [record.log_prob for record in unbatched], abs=1e-3
    )


def test_output_length_limit_depends_on_source_length():
    model = build_untrained_predictor(WhitespaceTokenizer(), "ab")
    model.model.head.bias.data[0] = -1e4
    sentences = ["a", "a b " * 6]
    short, long = (record.text for record in model.translate(sentences))
    assert len(short.split()) == 3 * 2 + 10 < len(long.split())
    assert [short, long] == [model.translate([sentence])[0].text for sentence in sentences]


def test_translation_log_prob_matches_score_translations(untrained_bpe_predictor):
    records = [
        record for record in untrained_bpe_predictor.translate(TARGETS[:9], n_best=4) if record.text
    ]
    expected = untrained_bpe_predictor.score_translations(
        [record.source for record in records], [record.text for record in records]
    )
    assert [record.log_prob for record in records] == pytest.approx(expected, abs=1e-3)
    for _, group in itertools.groupby(records, lambda record: record.number):
        texts, scores = zip(
            *((record.text, record.log_prob / len(record.tokens)) for record in group), strict=True
        )
        assert len(set(texts)) == len(texts)
        assert list(scores) == sorted(scores, reverse=True)


def test_wide_beam_matches_exhaustive_search():
    model = build_untrained_predictor(WhitespaceTokenizer(), "ab")
    texts = [
        " ".join(words) for size in range(1, 9) for words in itertools.product("ab", repeat=size)
    ]
    scores = model.score_translations(["a b b"] * len(texts), texts)
    expected = [text for _, text in sorted(zip(scores, texts, strict=True), reverse=True)[:3]]
    sources = Sentences.from_ids(model.codec.encode_all(["a b b"]))
    (outputs,) = search_best_outputs(model.model, model.codec, sources, BeamSettings(300, 3))
    assert [text for text, *_ in outputs] == expected


def test_label_smoothing_matches_cross_entropy_with_unigram_mixture():
    head, counts = SoftmaxHead(4, 6), torch.tensor([9, 0, 4, 2, 1, 1])
    head.label_smoothing = 0.2
    head.prepare(counts, None)
    features, targets = torch.randn(2, 3, 4), torch.randint(6, (2, 3))
    smoothed_targets = 0.8 * torch.eye(6)[targets] + 0.2 * (counts + 1) / (counts + 1).sum()
    expected = -(smoothed_targets * head(features, targets, ())[0]).sum(2)
    (losses, _), _ = head.loss(features, targets, targets, (), None)
    assert_close(losses, expected)
    assert_close(
        *(torch.autograd.grad(loss.sum(), [*head.parameters()]) for loss in (losses, expected))
    )


@pytest.mark.slow
def test_translate_writes_one_line_per_input_line(translator, workspace):
    file = workspace.write("a.txt", f"\ufeff{SOURCES[0]}\r\n\r\n  \r\n{SOURCES[1]}\r\n\r\n")
    assert run_cli("translate", translator, file).out == f"{TARGETS[0]}\n\n\n{TARGETS[1]}\n\n"
    assert (
        wait_for_exit(spawn_cli("translate", translator), f"\n{SOURCES[2]}").out
        == f"\n{TARGETS[2]}\n"
    )
    table = workspace.write("a.csv", f'id,text\n1,"one\ntwo"\n2,{SOURCES[0]}\n')
    assert run_cli("translate", translator, table).out.splitlines()[1:] == TARGETS[:1]
    records = run_cli("translate", translator, file, "--json", "--n-best", "2").json_rows
    assert [record["number"] for record in records] == [0, 0, 1, 2, 3, 3, 4]
    assert records[0]["log_prob"] > records[1]["log_prob"]


@pytest.mark.slow
def test_n_best_output_is_valid_rescore_input(translator, trained_runs, workspace):
    file = workspace.write("a.txt", "\n".join(SOURCES[:2]))
    nbest_file = workspace.write(
        "lists.txt", run_cli("translate", translator, file, "--n-best", "3").out
    )
    with pytest.warns(UserWarning, match="unknown"):
        records = run_cli(
            "rescore", trained_runs["ngram"], nbest_file, "--json", "--lm-weight", "0"
        ).json_rows
    assert [record["text"] for record in records] == TARGETS[:2]


@pytest.mark.slow
def test_bleu_and_chrf_match_sacrebleu(translator, workspace):
    references = [f"{text} uno" if index % 3 else text for index, text in enumerate(TARGETS)]
    source, refs = (
        workspace.write(f"{n}.txt", "\n".join(lines))
        for n, lines in enumerate([SOURCES, references])
    )
    report = run_cli("translate", translator, source, "--refs", refs).err
    assert f"BLEU {sacrebleu.corpus_bleu(TARGETS, [references]).score:.2f} (nrefs:1|" in report
    assert f"chrF {sacrebleu.corpus_chrf(TARGETS, [references]).score:.2f}" in report
    short = workspace.write("short.txt", "\n".join(references[:7]))
    result = run_cli("translate", translator, source, "--refs", short)
    result.assert_error("40 lines", "has 7")
    assert not result.out


@pytest.mark.slow
def test_alignments_show_reversed_word_order(translator, workspace):
    file = workspace.write("a.txt", "one three two five\n$x_$ two\n")
    record, _ = run_cli(
        "translate", translator, file, "--json", "--alignments", "--plot", "a.svg"
    ).json_rows
    assert record["alignment"]["source_words"] == ["one", "three", "two", "five"]
    assert record["alignment"]["target_words"] == ["cinco", "dos", "tres", "uno"]
    assert record["alignment"]["links"] == [[3, 0], [2, 1], [1, 2], [0, 3]]
    assert "cinco" in (workspace.directory / "a.svg").read_text()


@pytest.mark.slow
def test_japanese_output_is_unspaced_and_scored_by_character(workspace):
    translations = dict(
        zip(
            ["uno", "dos", "tres", "cuatro", "cinco"],
            ["ひとつ", "ふたつ", "三つ", "四つ", "イツツ"],
            strict=True,
        )
    )
    pairs = [
        (en, "、".join(map(translations.get, es.split())) + "。") for en, es in make_toy_pairs(900)
    ]
    workspace.write("ja/all.tsv", "en\tja\n" + "".join(f"{en}\t{ja}\n" for en, ja in pairs))
    run = train_toy_translator(workspace, "run", "data.path=ja", "data.target=ja")
    assert "tok:char" in read_results(run)["test"]["bleu_signature"]
    (record,) = rnnlab.load(run).translate("one two three", alignments=True)
    assert record.text == "三つ、ふたつ、ひとつ。"
    assert record.alignment.target_words[:2] == ["三つ", "、"]


@pytest.mark.slow
def test_ensemble_outperforms_weak_member(translator, workspace):
    other = train_toy_translator(workspace, "other", "seed=1", "trainer.max_steps=30")
    results = workspace.evaluate(other, f"mix=[{translator}]", "save=both")
    assert results["test"]["bleu"] > 95 > read_results(other)["test"]["bleu"]
    assert rnnlab.load("both").translate(SOURCES[0], alignments=True)[0].text == TARGETS[0]


@pytest.mark.slow
def test_inapplicable_commands_report_model_type(translator, trained_runs, workspace):
    file = workspace.write("a.txt", "one two\n")
    for command in (["score", file], ["generate"], ["caption", file]):
        run_cli(command[0], translator, *command[1:]).assert_error("translation model", "translate")
    run_cli("score", translator, file, "--dynamic").assert_error("no dynamic evaluation")
    run_cli("translate", trained_runs["lstm"], file).assert_error("language model")
    run_cli(
        "translate", translator, workspace.write("b.txt", "one\n" + "two " * 2001)
    ).assert_error("line 2")
    run_cli("evaluate", f"run={translator}", f"data.test={file}").assert_error("no column 'en'")
    run_cli("evaluate", f"run={translator}", "ablation=true").assert_error("language model")
    run_cli("evaluate", f"run={translator}", "adapt=cache").assert_error("does not apply")
    workspace.try_train("a", "model=seq2seq").assert_error("data=parallel")
    pairs = ["data=parallel", "data.source=en", "data.target=es"]
    workspace.try_train("b", *pairs).assert_error("model=seq2seq")


@pytest.mark.slow
def test_resume_is_exact_and_fine_tuning_keeps_bleu(translator, workspace):
    overrides = ["optimizer.decay_fraction=0", "optimizer.warmup_steps=0", "model.dropout=0.2"]
    uninterrupted = train_toy_translator(workspace, "whole", *overrides, "trainer.max_steps=80")
    resumed = train_toy_translator(workspace, "part", *overrides, "trainer.max_steps=33")
    assert run_cli("train", f"resume={resumed}", "trainer.max_steps=80").code == 0
    assert_identical(load_best_weights(resumed), load_best_weights(uninterrupted))
    shutil.copytree("pairs", "moved")
    data = ["data=parallel", "data.path=moved", "data.source=en", "data.target=es"]
    tuned = rnnlab.train(f"init_from={translator}", *data, "trainer.max_steps=1", "run_dir=tuned")
    assert tuned.results["test"]["bleu"] > 90


@pytest.mark.slow
def test_two_process_training_matches_single_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace = Workspace(tmp_path, None)
    overrides = ["trainer.max_steps=6", "model.dropout=0", "optimizer=sgd", "optimizer.lr=1"]
    single_process, two_processes = (
        train_toy_translator(workspace, n, *overrides, f"trainer.devices={n}") for n in "12"
    )
    assert_close(
        load_best_weights(two_processes), load_best_weights(single_process), rtol=1e-3, atol=1e-4
    )
    assert read_results(two_processes)["valid"]["perplexity"] == pytest.approx(
        read_results(single_process)["valid"]["perplexity"], 1e-3
    )


def test_consistency_adds_kl_gradient_between_two_dropout_passes():
    sizes = {"embedding_size": 6, "hidden_size": 8}
    model = Seq2Seq(VOCAB_SIZE, dropout=0.3, label_smoothing=0, consistency=1.5, **sizes)
    tokens, targets, source = (make_random_ids(3, 5, seed=seed) for seed in range(3))
    body = [*model.encoder.parameters(), *model.layers.parameters()]
    torch.manual_seed(1)
    gradients = torch.autograd.grad(
        model.compute_conditioned_loss(tokens, targets, source).objective, body
    )

    torch.manual_seed(1)
    log_p, _ = model(tokens.repeat(2, 1), model.initial_state(6, source.repeat(2, 1)))
    log_q = log_p.detach().roll(3, 0)
    divergence = (log_q.exp() * (log_q - log_p)).sum(2)
    losses = 1.5 * divergence - log_p.gather(2, targets.repeat(2, 1)[..., None])[..., 0]
    assert divergence.mean() > 1e-3
    assert_close(gradients, torch.autograd.grad(losses.mean(), body))


def test_alignment_prior_weights_coverage_same_and_previous_position():
    prior = AlignmentPrior(head_count=1)
    prior.weight.data[0, :, 0] = torch.tensor([100.0, 10.0, 1.0]) / 4
    attention = torch.eye(3)[[0, 0, 2]][None, None]
    bias, coverage = prior(attention, torch.tensor([[[[0.0, 1.0, 0.0]]]]))
    assert bias[0, 0].tolist() == [[10, 101, 0], [110, 101, 0], [200, 100, 10]]
    assert coverage.flatten().tolist() == [2, 1, 1]


def test_char_ngram_embeddings_match_explicit_sum():
    ngrams = find_shared_char_ngrams(["walk", "walked", "talked", "dog", "sidewalk"])
    assert [len(ngram_ids) for ngram_ids in ngrams] == [2, 5, 4, 0, 2]
    matrix = torch.zeros(5, 1 + max(itertools.chain(*ngrams)))
    for word, ngram_ids in enumerate(ngrams):
        matrix[word, ngram_ids] = 0.7 / max(1, len(ngram_ids)) ** 0.5
    table, targets = torch.nn.Parameter(torch.randn(5, 3)), torch.randn(5, 3)
    embeddings = CharNgramEmbeddings(table, ngrams, 0.7)
    word_vectors, ngram_vectors = (
        tensor.detach().clone().requires_grad_() for tensor in (table, embeddings.vectors)
    )
    folded_optimizer = torch.optim.Adam([table, embeddings.vectors], 0.1)
    reference_optimizer = torch.optim.Adam([word_vectors, ngram_vectors], 0.1)
    for _ in range(5):
        (table - targets).square().sum().backward()
        (word_vectors + matrix @ ngram_vectors - targets).square().sum().backward()
        embeddings.compute_gradient()
        for optimizer in (folded_optimizer, reference_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        embeddings.fold()
    assert_close(table, word_vectors + matrix @ ngram_vectors)


@pytest.mark.parametrize("weight", [0, 0.7])
def test_training_updates_words_with_shared_char_ngrams(workspace, weight):
    """Pair 2 exceeds `max_length`, so only character n-grams distinguish `jumper` from `cat`."""
    workspace.write("p/train.tsv", "a\tb\njumped\tx\n" + "jumper cat " * 2 + "\tx\n")
    for split in ("valid", "test"):
        workspace.write(f"p/{split}.tsv", "a\tb\njumped\tx\n")
    data = ParallelText(
        path="p", source="a", target="b", tokenizer="whitespace", max_length=2, min_count=1
    )
    model = Seq2Seq(data.vocab_size, embedding_size=8, hidden_size=8, spelling_weight=weight)
    ids = data.data.corpus.codec.encode("jumper cat")
    model.embedding.data[ids] = 0
    names = list(model.state_dict())
    trainer = pl.Trainer(max_steps=2, accelerator="cpu", barebones=True, limit_val_batches=0)
    trainer.fit(ConditionedModule(model, Sgd(lr=1)), data)
    assert torch.allclose(*model.embedding[ids]) == (weight == 0)
    assert list(model.state_dict()) == names


def test_sample_frequencies_match_model_probabilities():
    predictor = build_untrained_predictor(WhitespaceTokenizer(), "ab")
    predictor.model.head.bias.data[:2] = torch.tensor([0.0, -1e4])  # never <unk>
    sources, sample_count = ["a b b", "b"], 1000
    records = predictor.translate(sources, sample=True, n_best=sample_count, seed=0)
    assert [record.number for record in records] == [0] * sample_count + [1] * sample_count
    for source in sources:
        scores = predictor.score_translations([source] * 3, ["", "a", "b"])
        empty_probability, *probabilities = map(math.exp, scores)
        texts = [record.text for record in records if record.source == source]
        expected = [probability / (1 - empty_probability) for probability in probabilities]
        assert [texts.count(text) / sample_count for text in "ab"] == pytest.approx(
            expected, abs=0.04
        )


def test_sample_length_limit_depends_on_source_length():
    predictor = build_untrained_predictor(WhitespaceTokenizer(), "ab")
    predictor.model.head.bias.data[0] = -1e4
    short, long = predictor.translate(["a", "a b " * 6], sample=True)
    assert len(short.text.split()) == 3 * 2 + 10 < len(long.text.split())
    assert (short.ended, long.ended) == (False, False)


@pytest.mark.parametrize("options", [{"seed": 0}, {"top_k": 3}, {"sample": True, "beam": 5}])
def test_unusable_translate_argument_is_rejected(options):
    with pytest.raises(rnnlab.UserError, match=list(options)[-1]):
        build_untrained_predictor(WhitespaceTokenizer(), "ab").translate("a", **options)
