"""Throughput and peak memory of AlexNet on 100,000 generated JPEG files in 1,000 classes.

python benchmarks/streaming.py DIRECTORY [--files 100000] [--batches 20]

If DIRECTORY does not exist, it is created with about 7 GB of images.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import psutil
from PIL import Image

from pretrain_lightning.data.array.preprocessor import ArrayPreprocessor
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.data.image.source import StreamedImages
from pretrain_lightning.data.source import InputSpec

CLASS_COUNT = 1_000
IMAGE_SIZE = 480
BATCH_SIZE = 128
IMAGENET_SAMPLE_COUNT = 1_281_167


def write_class_images(directory, class_index, image_count):
    """Write `image_count` shifted crops of one smooth random image with fine-grained noise."""
    rng = np.random.default_rng(class_index)
    coarse_image = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8))
    source_size = IMAGE_SIZE + image_count
    smooth_pixels = np.asarray(coarse_image.resize((source_size, source_size)))
    noisy_pixels = smooth_pixels * 0.9 + 25 * rng.random(smooth_pixels.shape)
    source_image = Image.fromarray(noisy_pixels.astype(np.uint8))
    class_directory = directory / str(class_index)
    class_directory.mkdir(parents=True)
    for offset in range(image_count):
        crop = source_image.crop((offset, offset, offset + IMAGE_SIZE, offset + IMAGE_SIZE))
        crop.save(class_directory / f"{offset}.jpg", quality=90)


def measure_training(directory, batch_count):
    """Return the run's result, its wall time in seconds, and the peak RSS of its process tree."""
    overrides = f"""data=images model=alexnet schedule=none batch_size={BATCH_SIZE}
        finetune.epochs=1 data.val_fraction=0.003 data.test_fraction=0.003
        trainer.limit_train_batches={batch_count} finetune.batch_norm=false logger=none"""
    command = [sys.executable, "-m", "pretrain_lightning", "train", f"data.path={directory}"]
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        peak_bytes = 0
        process = psutil.Popen(
            [*command, *overrides.split()], cwd=output_directory, stdout=subprocess.DEVNULL
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                rss_bytes = sum(member.memory_info().rss for member in process_tree)
                peak_bytes = max(peak_bytes, rss_bytes)
            time.sleep(0.2)
        result = json.loads(next(Path(output_directory).rglob("result.json")).read_text())
    return result, time.perf_counter() - start_time, peak_bytes


def measure_read_throughput(directory, batch_count):
    """Return the images per second for reading shuffled, scaled batches without training."""
    paths = random.sample(sorted(directory.glob("*/*.jpg")), batch_count * BATCH_SIZE)
    inputs = StreamedImages(paths, ImageDecoder.fit(paths[:1]), (3, 224, 224), ArrayPreprocessor)
    indices = np.arange(len(paths))
    preprocessor = inputs.fit_preprocessor(indices, InputSpec(spatial_axis_count=2))
    read_samples = inputs.make_sample_reader(preprocessor)
    start_time = time.perf_counter()
    image_count = sum(len(read_samples(chunk)) for chunk in np.split(indices, batch_count))
    return image_count / (time.perf_counter() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=lambda path: Path(path).resolve())
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--batches", type=int, default=20)
    options = parser.parse_args()
    if not options.directory.exists():
        images_per_class = options.files // CLASS_COUNT
        joblib.Parallel(-1)(
            joblib.delayed(write_class_images)(options.directory, class_index, images_per_class)
            for class_index in range(CLASS_COUNT)
        )
    result, seconds, peak_bytes = measure_training(options.directory, options.batches)
    megabytes = peak_bytes / 2**20
    print(f"On {os.cpu_count()} cores, the command took {seconds:.0f} s and {megabytes:,.0f} MB.")
    throughputs = {
        "Training": options.batches * BATCH_SIZE / result["stages"][-1]["seconds"],
        "Reading": measure_read_throughput(options.directory, 20),
    }
    for name, throughput in throughputs.items():
        epoch_hours = IMAGENET_SAMPLE_COUNT / throughput / 3600
        print(f"{name}: {throughput:.0f} images per second, or {epoch_hours:.1f} h for ImageNet.")


if __name__ == "__main__":
    main()
