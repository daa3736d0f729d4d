"""The flags and the standard input of `rnnlab caption`, with an untrained captioner."""

import json

import pytest

import rnnlab
from rnnlab.data.codec import Codec
from rnnlab.data.tokenizers import WhitespaceTokenizer
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.models import Seq2Seq
from rnnlab.models.seq2seq.model import ImageFeatureSpec
from tests.cli.test_translate import read_output_line, write_line
from tests.support import (
    draw_two_color_image,
    run_cli,
    save_toy_image_encoder,
    spawn_cli,
    wait_for_exit,
)

IMAGES = ["red.png", "blue sky.png"]


@pytest.fixture
def captioner(workspace):
    """A run whose captions never end."""
    save_toy_image_encoder(workspace.directory / "encoder")
    spec = ImageFeatureSpec(encoder=str(workspace.directory / "encoder"), resolution=16, size=16)
    model = Seq2Seq(4, embedding_size=8, hidden_size=8, pictures=spec).eval()
    model.head.bias.data[0] = -1e4
    rnnlab.save(model, Codec(WhitespaceTokenizer(), Vocabulary(["</s>", "<unk>", *"ab"])), "run")
    for name, color in zip(IMAGES, ("red", "blue"), strict=True):
        draw_two_color_image(color, "white").save(name)
    return "run"


def test_truncated_captions_are_counted_and_marked(captioner):
    result = run_cli("caption", captioner, *IMAGES, "--max-length", 3, "--json")
    assert [(len(row["text"].split()), row["ended"]) for row in result.json_rows] == [
        (3, False)
    ] * 2
    assert "2 of 2 results were cut at the length limit (input 1, 2)" in result.err
    run_cli("caption", captioner, *IMAGES, "--encoding", "latin-1").assert_error("--encoding")


@pytest.mark.slow
def test_paths_on_pipe_are_answered_line_by_line(captioner):
    first, second = rnnlab.load(captioner).caption(IMAGES, max_length=3)
    assert first.log_prob != pytest.approx(second.log_prob, abs=1e-3)
    expected = [(IMAGES[0], first.log_prob), ("", 0), (IMAGES[1], second.log_prob)]
    with spawn_cli("caption", captioner, "--json", "--max-length", 3) as process:
        for number, (path, log_prob) in enumerate(expected):
            write_line(process.stdin, path)
            row = json.loads(read_output_line(process))
            assert (row["number"], row["source"]) == (number, path)
            assert row["log_prob"] == pytest.approx(log_prob, abs=1e-3)
        wait_for_exit(process, "missing.png\n").assert_error("missing.png")
