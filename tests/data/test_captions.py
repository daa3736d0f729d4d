"""Captioning of two-color images, with a small randomly initialized encoder."""

import itertools
import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rnnlab
from rnnlab.data.images import ImageEncoder, read_pixels
from rnnlab.errors import UserError
from rnnlab.evaluation.text_metrics import BleuScorer, compute_cider
from rnnlab.runs.data_config import DataConfig
from tests.support import (
    Workspace,
    draw_two_color_image,
    read_results,
    run_cli,
    save_toy_image_encoder,
    write_toy_images,
)


def build_settings(directory, **overrides):
    encoder = {"encoder": str(directory / "encoder"), "resolution": 16, "grid": 2}
    return {"path": str(directory / "photos"), **encoder, **overrides}


def load_corpus(directory, name, path):
    return DataConfig({"corpus": name, **build_settings(directory, path=path)}).corpus


@pytest.fixture(scope="module")
def caption_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captions")
    save_toy_image_encoder(directory / "encoder")
    write_toy_images(directory / "photos")
    data = [f"data.{key}={value}" for key, value in build_settings(directory).items()]
    model = ["model=seq2seq", "model.hidden_size=32", "model.dropout=0", "trainer.max_epochs=5"]
    model += ["data.batch_size=1", "data.window=31"]
    Workspace(directory, None).train("run", "data=captions", *data, *model, "adapt=dynamic")
    return directory


@pytest.mark.slow
def test_captioner_learns_toy_task(caption_directory):
    results = read_results(caption_directory / "run")
    assert (results["status"], results["source"]) == ("finished", "pictures")
    assert results["test"]["bleu"] == pytest.approx(100)
    assert results["test"]["cider"] > 3


def test_caption_accepts_common_image_formats(caption_directory, workspace):
    image = draw_two_color_image("red", "blue", (1500, 900))
    image.save("large.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90 degrees clockwise
    image.transpose(Image.Transpose.ROTATE_90).save("rotated.jpg", exif=exif)
    image.convert("P").save("palette.png")
    image.convert("CMYK").save("cmyk.jpg")
    transparent = draw_two_color_image("red", "blue").convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 0, 32, 16))
    transparent.save("transparent.png")
    draw_two_color_image("white", "black").convert("L").save("grey.png")
    Image.fromarray(
        np.asarray(draw_two_color_image("white", "gray").convert("L")) * np.uint16(257)
    ).save("16_bit.png")
    shutil.copy(Path(__file__).with_name("red_above_blue.heic"), "phone.HEIC")
    names = ["phone.HEIC", "large.jpg", "rotated.jpg", "palette.png", "cmyk.jpg"]
    names += ["transparent.png", "grey.png"]
    expected = [
        *["Some red above some blue."] * 5,
        "Some white above some blue.",
        "Some white above some black.",
    ]
    assert run_cli("caption", caption_directory / "run", *names).out.splitlines() == expected
    assert read_pixels(workspace.directory / "16_bit.png", 16)[-1, 0].tolist() == [128] * 3
    (row,) = run_cli("caption", caption_directory / "run", "grey.png", "--json").json_rows
    assert row["log_prob"] == pytest.approx(
        rnnlab.load(caption_directory / "run").caption(names)[-1].log_prob, abs=0.02
    )


def test_corrupt_image_error_names_file(caption_directory, workspace):
    png_bytes = (caption_directory / "photos/images/0.png").read_bytes()
    for name, content in {
        "truncated.png": png_bytes[:60],
        "empty.jpg": b"",
        "text.jpg": b"hello",
    }.items():
        run_cli("caption", caption_directory / "run", workspace.write(name, content)).assert_error(
            name
        )
    run_cli("caption", caption_directory / "run", "missing.jpg").assert_error(
        "missing.jpg", "No such file"
    )
    run_cli("translate", caption_directory / "run", "truncated.png").assert_error(
        "captioning model"
    )
    shutil.copytree(caption_directory / "photos", "photos")
    workspace.write("photos/images/7.png", png_bytes[:60])
    with pytest.raises(UserError, match=r"images/7\.png"):
        load_corpus(caption_directory, "captions", "photos")


def test_coco_file_matches_table_and_reuses_cached_features(
    caption_directory, workspace, monkeypatch
):
    shutil.copytree(caption_directory / "photos/images", "photos/images")
    rows = [
        line.split(",")
        for line in (caption_directory / "photos/captions.csv").read_text().splitlines()[1:]
    ]
    coco = {
        "images": [{"id": n, "file_name": name} for n, (name, _) in enumerate(rows)],
        "annotations": [{"image_id": n, "caption": text} for n, (_, text) in enumerate(rows)],
    }
    workspace.write("photos/annotations/captions.json", json.dumps(coco, indent=1))
    monkeypatch.setattr(ImageEncoder, "encode", None)
    corpus = load_corpus(caption_directory, "captions", "photos")
    assert corpus.fingerprint == read_results(caption_directory / "run")["data_fingerprint"]


def test_image_name_matches_across_unicode_normalization(caption_directory, workspace):
    shutil.copytree(caption_directory / "photos", "photos")
    Path("photos/images/0.png").rename("photos/images/e\u0301.png")
    table = Path("photos/captions.csv")
    table.write_text(re.sub(r"(?m)^(images/)?0\.png", "\xe9.png", table.read_text()))
    corpus = load_corpus(caption_directory, "captions", "photos")
    image_count = sum(
        len(split.sources.lengths) for split in (corpus.train, corpus.valid, corpus.test)
    )
    assert image_count == len(list(Path("photos/images").iterdir()))


def test_malformed_coco_error_reports_line(caption_directory, workspace):
    workspace.write("photos/captions.json", '{\n "images": [],\n "annotations": [,]\n}')
    with pytest.raises(UserError, match="line 3"):
        load_corpus(caption_directory, "captions", "photos")


def test_flickr8k_excludes_held_out_images_from_training(caption_directory, workspace):
    shutil.copytree(caption_directory / "photos/images", "dataset/images")
    workspace.write(
        "dataset/Flickr8k.token.txt",
        "".join(f"{n}.png#{k}\tA dog , {n} .\n" for n in range(9) for k in (0, 1)),
    )
    for name, numbers in {"train": range(5), "dev": (4, 5), "test": (6,)}.items():
        workspace.write(
            f"dataset/Flickr_8k.{name}Images.txt", "".join(f"{n}.png\n" for n in numbers)
        )
    corpus = load_corpus(caption_directory, "flickr8k", "dataset")
    assert corpus.train.source_indices.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert corpus.test.references == (("A dog, 6.", "A dog, 6."),)


def test_convolutional_encoder_returns_grid_features(caption_directory, tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[6], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    shutil.copy(caption_directory / "encoder/preprocessor_config.json", tmp_path)
    paths = [caption_directory / "photos/images/0.png"]
    (features,) = ImageEncoder(str(tmp_path), 32, 3).encode(paths, torch.device("cpu"))
    assert features.shape == (1, 10, 6)
    with pytest.raises(UserError, match="cannot load image encoder no/such"):
        next(ImageEncoder("no/such").encode(paths, torch.device("cpu")))


def test_missing_dependency_error_names_extra(caption_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"\[images\]"):
        next(ImageEncoder("other").encode([caption_directory], torch.device("cpu")))


def test_caption_bleu_ignores_case_and_punctuation():
    references = [["A dog's red ball, on grass."], ["Two men sit down here", "two men"]]
    metrics = BleuScorer(references, "pictures", None, False).compute_metrics(
        ["a dog 's red ball on grass", "Two men!"]
    )
    assert metrics["bleu"] == pytest.approx(100)


@pytest.mark.slow
def test_cider_matches_pycocoevalcap():
    from pycocoevalcap.cider.cider import Cider

    rng = random.Random(0)
    texts = (" ".join(rng.choices("abcdefg", k=rng.randint(1, 14))) for _ in itertools.count())
    outputs = [next(texts) for _ in range(30)]
    references = [[next(texts) for _ in range(1 + n % 5)] for n in range(30)]
    expected, _ = Cider().compute_score(
        dict(enumerate(references)), {n: [output] for n, output in enumerate(outputs)}
    )
    assert compute_cider(outputs, references) == pytest.approx(expected)
