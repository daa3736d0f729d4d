"""Initial embeddings from co-occurrence counts."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rnnlab
from rnnlab.optimization.cooccurrence import compute_cooccurrence_embeddings


def test_nearest_neighbour_is_in_the_same_word_class():
    """The text cycles through 6 classes of 10 interchangeable words."""
    token_ids = np.arange(6000) % 6 * 10 + np.random.default_rng(0).integers(10, size=6000)
    vectors = compute_cooccurrence_embeddings(token_ids, 60, 8)
    assert_close(vectors.square().mean(1), torch.ones(60))
    nearest = (vectors @ vectors.T).fill_diagonal_(-torch.inf).argmax(1)
    assert torch.equal(nearest // 10, torch.arange(60) // 10)


@pytest.mark.parametrize("token_ids", [[0, 2, 0], [0, 1, 2, 3, 0]])
def test_unseen_words_and_small_vocabulary_give_finite_embeddings(token_ids):
    vectors = compute_cooccurrence_embeddings(np.array(token_ids), 5, 16)
    assert vectors.shape == (5, 16)
    assert vectors.isfinite().all()


@pytest.mark.slow
def test_only_a_new_model_is_initialized(workspace):
    frozen = ["optimizer=sgd", "optimizer.lr=1e-9", "trainer.max_steps=1"]
    run = workspace.train("run", "model.cooccurrence_std=0.3", *frozen)
    embeddings = rnnlab.load(run).model.embedding[2:]  # <unk> has no neighbours
    assert_close(embeddings.square().mean(1).sqrt(), torch.full((len(embeddings),), 0.3))
    base = workspace.train("base", "model.cooccurrence_std=0.3")
    tuned = workspace.train("tuned", "init_from=base", *frozen)
    assert_close(rnnlab.load(tuned).model.embedding, rnnlab.load(base).model.embedding)
    result = workspace.try_train("refused", "init_from=base", "model.cooccurrence_std=0.1")
    result.assert_error("model.cooccurrence_std", "init_from")
