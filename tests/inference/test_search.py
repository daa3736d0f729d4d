import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnlab.data.codec import Codec
from rnnlab.data.tokenizers import WhitespaceTokenizer
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.inference import beam
from rnnlab.inference.beam import BeamSettings, run_beam_search
from rnnlab.inference.predictor import Predictor
from rnnlab.inference.sampling import SamplingSettings, sample_continuations
from rnnlab.inference.search import Limits, prefill_prompts
from rnnlab.kernels import matmul
from rnnlab.models.interface import LanguageModel
from rnnlab.models.mixture import Mixture
from tests.support import build_ngram_model, build_recurrent_model

END, UNK, A, B, C, D = range(6)


class BigramModel(LanguageModel):
    def __init__(self, table):
        super().__init__(6, "sentence")
        probabilities = torch.zeros(6, 6)
        for word, successors in table.items():
            for successor, probability in successors.items():
                probabilities[word, successor] = probability
        self.register_buffer("log_probs", probabilities.log())

    def initial_state(self, batch_size):
        return torch.zeros(batch_size)

    def forward(self, tokens, state):
        return self.log_probs[tokens], state


def search_prompt(model, prompt=(), limits=None, **settings):
    start = prefill_prompts(model, [prompt])
    return run_beam_search(model, start, BeamSettings(**settings), limits or Limits(6))[0]


def sample_prompts(model, prompts, limits=None, seed=0, **settings):
    generator = torch.Generator().manual_seed(seed)
    start, sampling = prefill_prompts(model, prompts), SamplingSettings(**settings)
    return sample_continuations(model, start, sampling, limits or Limits(6), generator)


@torch.no_grad()
def score_continuation(model, prompt, tokens):
    ids = torch.tensor([[END, *prompt, *tokens]])
    log_probs, _ = model.score(ids[:, :-1], ids[:, 1:], model.initial_state(1))
    return log_probs[0, len(prompt) :].sum().item()


def build_peaked_model(seed):
    torch.manual_seed(seed)
    model = build_recurrent_model(vocab=5)
    model.head.weight.data *= 10
    return Mixture([model, build_ngram_model(3, vocab=5)], [0.8, 0.2]) if seed % 2 else model


PROMPTS = st.lists(st.lists(st.integers(1, 4), max_size=3), min_size=1, max_size=3)


@pytest.mark.slow
@given(
    st.integers(0, 99),
    PROMPTS,
    st.sampled_from([0, 0.6, 1, 2]),
    st.integers(0, 2),
    st.sampled_from([None, 2]),
)
def test_wide_beam_matches_exhaustive_search(seed, prompts, penalty, min_length, no_repeat):
    model, limits = build_peaked_model(seed), Limits(3, min_length, no_repeat)
    beams = run_beam_search(
        model, prefill_prompts(model, prompts), BeamSettings(40, 3, penalty), limits
    )
    for prompt, hypotheses in zip(prompts, beams, strict=True):
        expected_scores = []
        for length in range(min_length, 4):
            for token_ids in itertools.product([A, B, C], repeat=length):
                bigrams = list(itertools.pairwise([*prompt, *token_ids]))
                if no_repeat and any(
                    bigrams[i] in bigrams[:i] for i in range(max(0, len(prompt) - 1), len(bigrams))
                ):
                    continue
                tokens = (*token_ids, END)[:3]
                expected_scores.append(
                    score_continuation(model, prompt, tokens) / len(tokens) ** penalty
                )
        scores = [
            hypothesis.log_prob / len(hypothesis.tokens) ** penalty for hypothesis in hypotheses
        ]
        assert scores == pytest.approx(sorted(expected_scores, reverse=True)[:3], abs=1e-4)


@given(st.integers(0, 99), PROMPTS)
def test_search_log_probs_match_teacher_forced_scores(seed, prompts):
    model = build_peaked_model(seed)
    beams = run_beam_search(
        model, prefill_prompts(model, prompts), BeamSettings(3, 2, 1.0), Limits(5, 1)
    )
    samples = sample_prompts(model, prompts, seed=seed, temperature=3.0, top_k=3, top_p=0.9)
    for prompt, best, sampled in zip(prompts, beams, samples, strict=True):
        for hypothesis in [*best, sampled]:
            assert hypothesis.log_prob == pytest.approx(
                score_continuation(model, prompt, hypothesis.tokens), abs=1e-4
            )
            assert UNK not in hypothesis.tokens


@given(st.integers(0, 99))
def test_beam_width_one_matches_greedy_search(seed):
    model = build_peaked_model(seed)
    assert (
        search_prompt(model, width=1)[0].tokens
        == sample_prompts(model, [()], temperature=0)[0].tokens
    )


def test_length_penalty_excludes_prompt():
    short, long = math.exp(-2.0), math.exp(-3.6)
    model = BigramModel(
        {
            UNK: {A: short, B: long, UNK: 1 - short - long},
            A: {END: 1},
            B: {C: 1},
            C: {D: 1},
            D: {END: 1},
        }
    )
    assert search_prompt(model, [UNK] * 20, width=2, length_penalty=1)[0].tokens == (B, C, D, END)
    assert search_prompt(model, [UNK] * 20, width=2)[0].tokens == (A, END)


def test_beam_continues_while_better_score_is_possible():
    model = BigramModel({END: {END: 0.6, A: 0.4}, A: {B: 1}, B: {C: 1}, C: {END: 1}})
    assert search_prompt(model, width=2, length_penalty=1)[0].tokens == (A, B, C, END)


def test_beam_wider_than_vocabulary_returns_all_sequences():
    model = BigramModel({END: {A: 0.5, B: 0.5}, A: {END: 1}, B: {END: 0.5, A: 0.5}})
    hypotheses = search_prompt(model, width=50, n_best=50)
    assert sorted(hypothesis.tokens for hypothesis in hypotheses) == [
        (A, END),
        (B, END),
        (B, A, END),
    ]


ONE_WORD_MODEL = BigramModel(
    {END: {A: 0.5, B: 0.3, C: 0.15, D: 0.05}} | {word: {END: 1} for word in (A, B, C, D)}
)


@pytest.mark.parametrize(
    ("rule", "expected_tokens"),
    [
        ({}, [A, B, C, D]),
        ({"relative_threshold": 0.5}, [A, B]),
        ({"absolute_threshold": 1.5}, [A, B, C]),
        ({"local_threshold": 0.7}, [A]),
        ({"max_candidates": 2}, [A, B]),
    ],
)
def test_pruning_rule_keeps_expected_candidates(rule, expected_tokens):
    assert [
        hypothesis.tokens[0]
        for hypothesis in search_prompt(ONE_WORD_MODEL, width=4, n_best=4, **rule)
    ] == expected_tokens


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"temperature": 1e-20}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_p": 0.85}, [0.5, 0.3, 0.15, 0]),
    ],
)
def test_sample_frequencies_match_distribution(settings, weights):
    counts = Counter(
        hypothesis.tokens[0]
        for hypothesis in sample_prompts(ONE_WORD_MODEL, [()] * 4000, **settings)
    )
    assert [counts[word] / 4000 for word in (A, B, C, D)] == pytest.approx(
        [weight / sum(weights) for weight in weights], abs=0.025
    )
    assert all(
        counts[word] == 0 for word, weight in zip((A, B, C, D), weights, strict=True) if not weight
    )


def test_unk_is_generated_only_with_allow_unknown():
    model = BigramModel({END: {UNK: 0.9, A: 0.1}, UNK: {END: 1}, A: {END: 1}})
    assert sample_prompts(model, [()], temperature=0)[0].tokens == (A, END)
    assert sample_prompts(model, [()], Limits(allow_unknown=True), temperature=0)[0].tokens == (
        UNK,
        END,
    )


def test_wide_beam_shortlist_matches_per_hypothesis_topk(monkeypatch):
    model = build_recurrent_model(vocab=200)
    model.temperature.fill_(0.1)

    def search_tokens():
        start = prefill_prompts(model, [[5, 6], [], [7]])
        beams = run_beam_search(model, start, BeamSettings(20, 20), Limits(4))
        return [[hypothesis.tokens for hypothesis in hypotheses] for hypotheses in beams]

    shortlisted = search_tokens()
    monkeypatch.setattr(beam, "_MAX_NARROW_WIDTH", 20)
    assert shortlisted == search_tokens()


@pytest.mark.parametrize("settings", [{}, {"cell": "gru", "head": "pointer", "mlp_size": 5}])
def test_repeated_beam_search_switches_to_thin_matmul_with_equal_results(settings, monkeypatch):
    vocabulary = Vocabulary(["</s>", "<unk>", *"abcdefghi"])
    codec = Codec(WhitespaceTokenizer(), vocabulary)
    predictor = Predictor(build_recurrent_model(len(vocabulary), **settings), codec)
    calls, run_thin_linear = [], matmul._run_thin_linear
    monkeypatch.setattr(
        matmul, "_run_thin_linear", lambda *inputs: calls.append(1) or run_thin_linear(*inputs)
    )

    def search():
        return predictor.generate("a b", beam=7, count=7, limits=Limits(6, 6))

    expected, *_ = (search() for _ in range(8))
    assert not calls
    actual = search()
    assert calls
    assert [result.text for result in actual] == [result.text for result in expected]
    assert [r.log_prob for r in actual] == pytest.approx([r.log_prob for r in expected], abs=1e-4)
