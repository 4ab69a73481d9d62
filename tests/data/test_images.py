"""Image directories: decoding, file discovery, class directories and streaming."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from cli_helpers import assert_same_weights, get_train_error, read_result, train_new_run
from PIL import Image

from pretrain_lightning.data.settings import read_source

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def write_and_read_images(*images, suffix="tif"):
    for index, image in enumerate(images):
        Path(f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{index % 2}/{index}.{suffix}")
    return read_source({"name": "images", "path": "images"}).inputs.arrays[0][:, 0].astype(float)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        pytest.param(0, 1, "f4", id="float_unit_range"),
        pytest.param(0, 1e-4, "f4", id="float_small_range"),
        pytest.param(-3e4, 9e5, "f4", id="float_large_range"),
        pytest.param(0, 4095, "u2", id="uint16_12_bit"),
        pytest.param(900, 1000, "u2", id="uint16_narrow_range"),
        pytest.param(-1000, 1000, "i4", id="int32_signed"),
    ],
)
def test_decoding_preserves_contrast_and_relative_brightness(low, high, dtype):
    images = [(low + (high - low) * RAMP * brightness).astype(dtype) for brightness in (1, 0.5)]
    bright, dim = write_and_read_images(*images)
    assert bright == pytest.approx(255 * RAMP, abs=4)
    assert dim == pytest.approx(bright / 2, abs=4)


@pytest.mark.parametrize("intensity", [0, 255], ids=["black", "white"])
def test_transparent_background_contrasts_with_foreground(intensity):
    drawing = np.stack([np.full((8, 8), intensity), 255 * (RAMP > 0.5)], -1).astype("u1")
    assert np.ptp(write_and_read_images(drawing, drawing, suffix="png")[0]) == 255


def test_listing_reads_or_reports_every_file():
    image = Image.fromarray((255 * RAMP).astype("u1"))
    for directory, name in (("images/a", "1.jfif"), ("images/a", "2.avif"), ("elsewhere", "3.PNG")):
        Path(directory).mkdir(parents=True, exist_ok=True)
        image.save(f"{directory}/{name}")
    Path("images/b").symlink_to(Path("elsewhere").resolve())
    Path("images/a/loop").symlink_to(Path("images").resolve())
    Path("images/a/4.heic").touch()
    source = read_source({"name": "images", "path": "images"})
    assert source.targets.values.tolist() == [0, 0, 1]
    assert "(1 .heic)" in source.notes[-1]


def test_streaming_matches_caching_and_rejects_corrupt_file(monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(30, 20, 20, 3), dtype="u1")
    write_and_read_images(*images, *images[:8], suffix="png")  # Duplicates must share a split.
    settings = "data=images", "data.path=images", "data.size=12", "schedule=s"
    cached_run = train_new_run(*settings)
    monkeypatch.setattr("pretrain_lightning.data.image.source._MAX_CACHED_BYTES", 0)
    streamed_run = train_new_run(*settings, "study=streamed")
    assert_same_weights(cached_run, streamed_run)

    Path("images/1/29.png").write_bytes(b"\x89PNG")
    assert "29.png cannot be read" in get_train_error(*settings)


@pytest.mark.slow
def test_alexnet_learns_with_default_settings():
    rng = np.random.default_rng(0)
    class_means = rng.uniform(50, 200, (2, 8, 8, 3))
    write_and_read_images(
        *(rng.normal(class_means[index % 2], 20).astype("u1") for index in range(80)), suffix="png"
    )
    settings = "data=images", "data.path=images", "model=alexnet", "data.folds=0", "logger=none"
    result = read_result(
        train_new_run(*settings, "schedule.epochs=1", "finetune.epochs=4", use_quick_settings=False)
    )
    assert (result["settings"]["finetune.flip"], result["parameters"] // 10**6) == (True, 57)
    assert result["metrics"]["test_error"] == 0


def write_and_read_tiffs(images, **options):
    for index, image in enumerate(images):
        Path(f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"images/{index % 2}/{index}.tif", image, **options)
    return read_source({"name": "images", "path": "images"}).inputs.arrays[0].astype(float)


@pytest.mark.parametrize(
    "options",
    [{}, {"byteorder": ">"}, {"compression": "zlib"}],
    ids=["default", "big_endian", "zlib"],
)
def test_12_bit_rgb_preserves_contrast(options):
    colours = np.stack([RAMP, 1 - RAMP, RAMP.T])
    image = (4095 * colours).astype("u2").transpose(1, 2, 0)
    pixels = write_and_read_tiffs([image] * 2, photometric="rgb", **options)
    assert pixels[0] == pytest.approx(255 * colours, abs=1)


def test_greyscale_tiff_orientation_is_applied():
    image = (255 * RAMP[:4]).astype("u1")
    pixels = write_and_read_tiffs([image] * 2, extratags=[(274, "H", 1, 6, True)])
    assert pixels[0, 0].tolist() == np.rot90(image, -1).tolist()


def test_pages_become_channels_and_page_counts_must_match():
    stacks = np.random.default_rng(0).integers(256, size=(20, 2, 8, 8), dtype="u1")
    assert np.array_equal(write_and_read_tiffs(stacks, photometric="minisblack")[0], stacks[0])
    train_new_run("data=images", "data.path=images", "model=convnet", write_report_files=True)
    Image.fromarray(stacks[0, 0]).save("images/0/single.png")
    assert "single.png has 1 page(s)" in get_train_error("data=images", "data.path=images")


@pytest.mark.parametrize(
    "name",
    ["unlabeled", "Unlabelled_images", "_no label", "unsup"],
    ids=["us_spelling", "with_suffix", "with_prefix", "abbreviated"],
)
def test_unlabelled_directory_is_not_a_class(name):
    write_and_read_images(*[(255 * RAMP).astype("u1")] * 2)
    Path("images", name).mkdir()
    Image.fromarray((99 * RAMP).astype("u1")).save(f"images/{name}/1.png")
    source = read_source({"name": "images", "path": "images"})
    assert (source.targets.classes, source.label_mask.sum(), len(source)) == (["0", "1"], 2, 3)
