"""Token counts and reference perplexities of the published corpora."""

import functools
import http.server
import threading
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnlab.data.corpora.downloads import load_brown_sources
from rnnlab.errors import UserError
from rnnlab.inference.split_scoring import score_split
from rnnlab.jobs.api import compose_config
from rnnlab.models.ngram.kneser_ney import estimate_kneser_ney
from rnnlab.models.ngram.model import NgramLM
from rnnlab.runs.data_config import DataConfig


def compose_data_settings(*overrides):
    return compose_config(*overrides).config["data"]


def get_sizes(corpus):
    return len(corpus.train), len(corpus.valid), len(corpus.test), len(corpus.codec.vocabulary)


@pytest.fixture(scope="module")
def ptb():
    return DataConfig(compose_data_settings()).corpus


@pytest.fixture(scope="module")
def brown(data_directory):
    settings = compose_data_settings("data=brown") | {"path": str(data_directory / "brown.zip")}
    return DataConfig(settings).corpus


def test_ptb_split_and_vocabulary_sizes_match_reference(ptb):
    assert get_sizes(ptb) == (929_589, 73_760, 82_430, 10_000)


def test_brown_sizes_and_normalization_match_reference(brown):
    assert get_sizes(brown) == (835_524, 211_711, 171_297, 14_115)
    assert (
        " ".join(brown.codec.tokenize('"Hello," said Mr. Smith.'))
        == "`` Hello , '' said Mr. Smith ."
    )


def test_wikitext2_keeps_blank_lines(data_directory, workspace):
    for name, split in (("valid", "train"), ("valid", "validation"), ("test", "test")):
        workspace.write(
            f"wiki/{split}.txt", (data_directory / f"wikitext2/{name}.txt").read_bytes()
        )
    settings = compose_data_settings("data=wikitext2") | {
        "name": str(workspace.directory / "wiki"),
        "subset": None,
    }
    corpus = DataConfig(settings).corpus
    assert len(corpus.test) == 245_569
    assert 60 <= len(corpus.test.documents) <= 66  # its articles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "order", "prune", "expected"),
    [
        ("ptb", 3, [0], [157.765, 148.281]),
        ("ptb", 5, [0], [148.007, 141.186]),
        ("ptb", 5, [0, 0, 1], [154.601, 147.400]),
        ("ptb", 3, [0, 1, 2], [180.929, 170.530]),
        ("brown", 3, [0], [156.922, 147.701]),
        ("brown", 5, [0], [155.997, 146.742]),
    ],
)
def test_kneser_ney_perplexity_matches_kenlm(request, name, order, prune, expected):
    corpus = request.getfixturevalue(name)
    model = NgramLM(len(corpus.codec.vocabulary), order=order)
    model.table, fallback_orders = estimate_kneser_ney(
        corpus.train.ids, model.vocab_size, order, prune
    )
    perplexities = [
        score_split(model, split).double().mean().neg().exp()
        for split in (corpus.valid, corpus.test)
    ]
    assert perplexities == pytest.approx(expected, abs=0.02)
    assert fallback_orders == []


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("I am glad.", "i am glad"),
        ("Mr. Smith can’t pay $5.50 (10%), he's ill.", "mr. smith ca n't pay $ N N N he 's ill"),
        ("U.S. SALES ROSE IN 1989", "u.s. sales rose in N"),
        ("N <unk> zzz 10-year", "N <unk> zzz 10-year"),
    ],
)
def test_normalize_applies_ptb_convention(ptb, raw, expected):
    assert " ".join(ptb.codec.tokenize(raw)) == expected


PIECES = st.sampled_from(["N", "<unk>", "n't", "'s", "Mr", "ill", "U.S", "5", *" .,'\"$%-/&éA"])


@given(st.lists(PIECES, max_size=12).map("".join))
def test_normalize_is_idempotent(ptb, text):
    normalized = " ".join(ptb.codec.tokenize(text))
    assert " ".join(ptb.codec.tokenize(normalized)) == normalized
    assert [index for _, ids in ptb.codec.align(text) for index in ids] == ptb.codec.encode(text)


@pytest.fixture
def brown_url(workspace, monkeypatch):
    """Serve the workspace directory on loopback, and hide any installed copy of Brown."""
    for name in ("RNNLAB_CACHE", "NLTK_DATA", "HOME"):
        monkeypatch.setenv(name, str(workspace.directory / name))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=workspace.directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}/brown.zip"
        http_server.shutdown()


def test_brown_download_is_cached(brown_url, workspace, data_directory):
    archive = workspace.write("brown.zip", (data_directory / "brown.zip").read_bytes())
    first = load_brown_sources(None, brown_url)["test"].fingerprint
    archive.unlink()
    assert load_brown_sources(None, brown_url)["test"].fingerprint == first


def test_failed_download_reports_cause_and_target_path(brown_url, workspace):
    with pytest.raises(UserError, match=r"cannot be reached.*RNNLAB_CACHE/brown\.zip"):
        load_brown_sources(None, brown_url)
    workspace.write("brown.zip", "something else")
    with pytest.raises(UserError, match="checksum"):
        load_brown_sources(None, brown_url)


def test_nltk_data_directory_skips_download(brown_url, workspace, data_directory):
    zipfile.ZipFile(data_directory / "brown.zip").extractall(
        workspace.directory / "NLTK_DATA/corpora"
    )
    expected = load_brown_sources(data_directory / "brown.zip", brown_url)["test"].fingerprint
    assert load_brown_sources(None, brown_url)["test"].fingerprint == expected
