"""The word-prefix embeddings of character models."""

import pytest
import torch

import rnnlab
from rnnlab.data.vocabulary import END_ID
from rnnlab.models.word_prefixes import WordPrefixEmbedding
from tests.support import make_approx_metrics, read_results


def test_positions_share_an_embedding_only_if_their_prefixes_are_equal():
    layer = WordPrefixEmbedding(65536, 1)
    layer.table.weight.data[:, 0] = torch.arange(65536)
    layer.set_space_id({"<space>": ord(" ")})
    tokens = torch.tensor([END_ID if byte == 10 else byte for byte in b"to ot\ntot to "])
    prefixes = ["t", "to", "to ", "o", "ot", "", "t", "to", "tot", "tot ", "t", "to", "to "]
    buckets = layer(tokens[:, None], layer.initial_state(1))[0].flatten().tolist()
    assert [*map(buckets.index, buckets)] == [*map(prefixes.index, prefixes)]


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_trained_model_stores_its_space_and_table(workspace, tokenizer):
    overrides = [f"data.tokenizer={tokenizer}", "model.prefix_buckets=512", "trainer.max_steps=5"]
    run = workspace.train("run", *overrides)
    predictor = rnnlab.load(run)
    layer = predictor.model.prefixes
    assert layer.space_id == predictor.codec.encode("a a")[1]
    assert layer.table.weight.any()
    assert workspace.evaluate(run)["test"] == make_approx_metrics(read_results(run)["test"], 1e-6)


def test_word_tokenizer_is_rejected(workspace):
    result = workspace.try_train("run", "model.prefix_buckets=512")
    result.assert_error("model.prefix_buckets", "data.tokenizer=char")
