"""Image decoding, encoder validation and identity, and the feature cache."""

import hashlib
import io
import json
import shutil
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import rnnlab
from rnnlab.data import images
from rnnlab.data.images import ImageEncoder, load_cached_features, read_pixels
from rnnlab.errors import UserError
from tests.support import (
    ROOT,
    Workspace,
    draw_two_color_image,
    run_cli,
    save_toy_image_encoder,
    write_toy_images,
)

CPU = torch.device("cpu")
DIMENSIONS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
DIMENSIONS |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
GRADIENT = np.linspace(0, 1, 16).reshape(4, 4)


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def encoder(tmp_path):
    save_toy_image_encoder(tmp_path / "encoder")
    return ImageEncoder(str(tmp_path / "encoder"), 16, 2)


def write_noise_images(directory, count, size=16):
    paths = [directory / f"{index}.png" for index in range(count)]
    for index, path in enumerate(paths):
        pixels = np.random.default_rng(index).integers(256, size=(size, size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path)
    return paths


def load_features(encoder, paths):
    return np.stack(load_cached_features(encoder, paths)[0].images).astype(np.float32)


def edit_weights(directory, edit):
    file = Path(directory) / "model.safetensors"
    save_file(edit({key: value.clone() for key, value in load_file(file).items()}), file)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


ENCODER_EDITS = {
    "weights": lambda directory: edit_weights(
        directory, lambda weights: {key: value.flip(0) for key, value in weights.items()}
    ),
    "config": lambda directory: edit_json(directory / "config.json", layer_norm_eps=1.0),
    "processor": lambda directory: edit_json(directory / "preprocessor_config.json", image_mean=0),
}


def write_12_bit_tiff(path, samples):
    bits = "".join(f"{sample:012b}" for sample in samples.flatten())
    data = int(bits, 2).to_bytes(len(bits) // 8)
    tags = {256: 4, 257: 4, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 4, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    path.write_bytes(header + data + struct.pack("<H", len(tags)) + entries + bytes(4))


def write_16_bit_rgb_png(path, samples):
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in samples)
    header = struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def write_gradient(path, dtype, maximum):
    if callable(writer := {"12": write_12_bit_tiff, "rgb": write_16_bit_rgb_png}.get(dtype)):
        writer(path, (GRADIENT * maximum).astype(int))
    else:
        Image.fromarray((GRADIENT * maximum).astype(dtype)).save(path)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "maximum"),
    [
        ("float.tif", "float32", 1),
        ("12.tif", "12", 4095),
        ("16.tif", "uint16", 65535),
        ("16.png", "uint16", 65535),
        ("16.pgm", "uint16", 65535),
        ("rgb.png", "rgb", 65535),
    ],
)
def test_wide_samples_are_scaled_to_8_bits(name, dtype, maximum, tmp_path):
    pixels = read_pixels(write_gradient(tmp_path / name, dtype, maximum), 4)
    np.testing.assert_allclose(pixels, 255 * GRADIENT[..., None].repeat(3, 2), atol=1.01)


@pytest.mark.parametrize(
    ("name", "dtype", "maximum", "cause"),
    [
        ("float.tif", "float32", 1000, "float samples"),
        ("nan.tif", "float32", np.nan, "float samples"),
        ("32.tif", "int32", 2**31 - 1, "32-bit"),
        ("8_in_32.tif", "int32", 255, "32-bit"),
        ("12_in_16.png", "uint16", 4095, "low 12 bits"),
        ("12_in_rgb.png", "rgb", 4095, "low 12 bits"),
    ],
)
def test_samples_of_unknown_range_are_rejected(name, dtype, maximum, cause, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read_pixels(write_gradient(tmp_path / name, dtype, maximum), 4)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"rotated.{suffix}"
    exif[274] = orientation
    Image.open(write_noise_images(tmp_path, 1)[0]).save(path, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_array_equal(read_pixels(path, 16), expected)


def test_rotated_jpeg_with_mistyped_exif_tag_is_read(tmp_path):
    orientation = struct.pack("<HHII", 274, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    image = draw_two_color_image("white", "black").transpose(Image.Transpose.ROTATE_90)
    image.save(tmp_path / "photo.jpg", exif=exif)
    pixels = read_pixels(tmp_path / "photo.jpg", 32)
    assert pixels[:8].min() > 240
    assert pixels[-8:].max() < 15


def build_vit():
    processor = {"image_mean": [0.1, 0.5, 0.9], "image_std": [0.2, 0.9, 0.4]}
    # A classifier's checkpoint has a head that the encoder lacks, and no pooler.
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**DIMENSIONS))
    mean, std = (torch.tensor(values)[:, None, None] for values in processor.values())
    return network, network.vit, processor, lambda pixels: (pixels - mean) / std


def build_siglip():
    network = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**DIMENSIONS))
    processor = {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": 32, "width": 32},
    }
    return network, network, processor, lambda pixels: 2 * pixels - 1


def build_mobilevit():
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3}
    network = transformers.MobileViTModel(transformers.MobileViTConfig(**sizes))
    processor = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 40, "crop_size": 32}
    return network, network, processor, lambda pixels: pixels.flip(1)  # BGR, not normalized


@pytest.mark.parametrize("build", [build_vit, build_siglip, build_mobilevit])
def test_features_use_the_models_processor_and_size(build, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "has_native_bfloat16", lambda device: False)
    checkpoint, network, processor, preprocess = build()
    checkpoint.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    paths = write_noise_images(tmp_path, 1, size=32)
    pixels = torch.tensor(np.asarray(Image.open(paths[0]))).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        hidden = network.eval()(pixel_values=preprocess(pixels)).last_hidden_state[0]
    pooled = hidden.mean((1, 2)) if hidden.ndim == 3 else hidden[-16:].mean(0)
    expected = torch.nn.functional.layer_norm(pooled, pooled.shape)
    features = load_features(ImageEncoder(str(tmp_path), grid=1), paths)
    np.testing.assert_allclose(features[0, 1], expected, atol=5e-3)


def test_unrecorded_encoder_keeps_mean_and_std_normalization(encoder, tmp_path):
    paths = write_noise_images(tmp_path, 1)
    normalized = load_features(encoder, paths)
    edit_json(tmp_path / "encoder/preprocessor_config.json", do_normalize=False)
    assert not np.allclose(load_features(encoder, paths), normalized, atol=0.05)
    unrecorded = replace(encoder, encoder_hash="unrecorded")
    np.testing.assert_allclose(load_features(unrecorded, paths), normalized, atol=0.02)


def rename_keys(directory):
    edit_weights(directory, lambda weights: {f"a.b.{key}": weights[key] for key in weights})


def remove_one_weight(directory):
    edit_weights(directory, lambda weights: {k: v for k, v in weights.items() if "cls" not in k})


def save_masked_autoencoder(directory):
    config = transformers.ViTMAEConfig(**DIMENSIONS | {"image_size": 16, "patch_size": 2})
    transformers.ViTMAEModel(config).save_pretrained(directory)


def save_timm_config(directory):
    (directory / "preprocessor_config.json").unlink()
    (directory / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (rename_keys, r"lacks \d+ weights"),
        (remove_one_weight, "lacks 1 weights, such as .*cls_token"),
        (lambda directory: edit_json(directory / "config.json", hidden_size=8), "cannot load"),
        (lambda directory: (directory / "model.safetensors").write_text("x"), "cannot load"),
        (save_masked_autoencoder, "random features"),
        (save_timm_config, "not timm"),
    ],
)
def test_unusable_encoder_is_rejected(edit, cause, encoder, tmp_path):
    edit(tmp_path / "encoder")
    with pytest.raises(UserError, match=cause):
        load_features(encoder, write_noise_images(tmp_path, 1))


@pytest.mark.parametrize(("key", "value"), [("grid", 10_000), ("grid", 5), ("resolution", 32)])
def test_size_that_the_encoder_lacks_is_rejected(key, value, encoder, tmp_path):
    with pytest.raises(UserError, match=f"data.{key}={value}"):
        load_features(replace(encoder, **{key: value}), write_noise_images(tmp_path, 1))


@pytest.mark.parametrize("edit", ENCODER_EDITS)
def test_feature_cache_depends_on_encoder_content(edit, encoder, tmp_path):
    paths = write_noise_images(tmp_path, 2)
    before = load_features(encoder, paths)
    ENCODER_EDITS[edit](tmp_path / "encoder")
    assert not np.allclose(load_features(encoder, paths), before, atol=0.05)


@pytest.mark.parametrize("damage", ["zero all data", "zero last bytes", "truncate", "empty"])
def test_damaged_feature_cache_is_rebuilt(damage, encoder, tmp_path):
    paths = write_noise_images(tmp_path, 3)
    expected = load_features(encoder, paths)
    (file,) = (tmp_path / "cache").rglob("*.npy")
    content = file.read_bytes()
    kept_size = {"zero all data": content.index(b"\n") + 1, "empty": 0}.get(damage, -8)
    file.write_bytes(content[:kept_size].ljust(len(content) * damage.startswith("zero"), b"\0"))
    np.testing.assert_array_equal(load_features(encoder, paths), expected)
    assert file.read_bytes() == content


def test_only_new_images_are_encoded(encoder, tmp_path, monkeypatch):
    paths = write_noise_images(tmp_path, 301)
    before, read_paths = load_features(encoder, paths[1:]), []
    monkeypatch.setattr(
        images, "read_pixels", lambda path, size: read_paths.append(path) or read_pixels(path, size)
    )
    moved = replace(encoder, encoder=str(shutil.move(encoder.encoder, tmp_path / "moved")))
    features, fingerprint = load_cached_features(moved, paths)
    assert read_paths == paths[:1]
    np.testing.assert_array_equal(features.images[1:], before)
    # Stored runs record this fingerprint: a hash of the file hashes for each 256 images.
    digests = io.BytesIO(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths))
    assert fingerprint.split() == [hashlib.sha256(digests.read(256 * 32)).hexdigest() for _ in "12"]


@pytest.fixture(scope="module")
def captioner(tmp_path_factory):
    """A run whose encoder has moved from `encoder` to `moved`, both beside the run."""
    directory = tmp_path_factory.mktemp("captioner")
    save_toy_image_encoder(directory / "encoder")
    edit_json(directory / "encoder/preprocessor_config.json", size=16)
    write_toy_images(directory / "photos")
    data = [f"data.path={directory / 'photos'}", f"data.encoder={directory / 'encoder'}"]
    options = ["data=captions", *data, "data.grid=2", "model=seq2seq", "trainer.max_steps=3"]
    run = Workspace(directory, None).train("run", *options)
    (directory / "encoder").rename(directory / "moved")
    return run


def build_command(name, run, encoder):
    override = [f"data.encoder={encoder}"] if encoder else []
    photos = run.parent / "photos"
    return {
        "caption": [
            "caption",
            run,
            photos / "images/0.png",
            *(["--encoder", encoder] * bool(encoder)),
        ],
        "evaluate": ["evaluate", f"run={run}", *override],
        "resume": ["train", f"resume={run}", "run_dir=fork", "trainer.max_steps=4", *override],
        "init_from": [
            *("train", f"init_from={run}", "data=captions", f"data.path={photos}"),
            *("run_dir=tuned", "trainer.max_steps=1", *override),
        ],
    }[name]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["caption", "evaluate", "resume", "init_from"])
def test_run_accepts_moved_encoder_and_rejects_changed_one(command, captioner, workspace):
    run_cli(*build_command(command, captioner, None)).assert_error("data.encoder=", "--encoder")
    for name, edit in ENCODER_EDITS.items():
        edit(shutil.copytree(captioner.parent / "moved", workspace.directory / name))
        run_cli(*build_command(command, captioner, name)).assert_error(name, "differ from")
    result = run_cli(*build_command(command, captioner, captioner.parent / "moved"))
    assert result.code == 0, result.err


def test_load_rejects_encoder_for_language_model(trained_runs):
    with pytest.raises(UserError, match="only to a captioning model"):
        rnnlab.load(trained_runs["lstm"], encoder="directory")


def test_mixture_rejects_captioners_with_different_encoders(captioner, workspace):
    model_file = shutil.copytree(captioner, workspace.directory / "other") / "model/model.json"
    description = json.loads(model_file.read_text())
    description["settings"]["pictures"]["encoder_hash"] = "another"
    model_file.write_text(json.dumps(description))
    command = build_command("evaluate", captioner, captioner.parent / "moved")
    run_cli(*command, "mix=[other]").assert_error("share one data.encoder")


def test_stored_captioner_keeps_its_normalization(workspace):
    directory = shutil.copytree(ROOT / "tests/formats/2_families/encoder", Path("encoder"))
    run = ROOT / "tests/formats/2_families/captioner"
    (expected,) = rnnlab.load(run).caption(run.parent / "photos/images/0.png")
    edit_json(directory / "preprocessor_config.json", do_normalize=False, do_rescale=False)
    assert rnnlab.load(run).caption(run.parent / "photos/images/0.png") == [expected]
