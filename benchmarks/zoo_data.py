"""Datasets for zoo.py. A dataset is a list of input tensors, followed by the target tensor."""

import re
from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.io import wavfile

from pretrain_lightning.data.array.named import read_idx_set

VOCABULARY_SIZE = 8_000
SEQUENCE_LENGTH = 32
MINILM_NAME = "sentence-transformers/all-MiniLM-L6-v2"
PADDING_ID = 0
UNKNOWN_ID = 1
NO_LABEL = -1


def standardize_array(values, axis=None):
    mean = np.nanmean(values, axis, keepdims=True)
    std = np.nanstd(values, axis, keepdims=True)
    return np.nan_to_num((values - mean) / std).astype("f")


def read_idx_images(directory, name):
    source = read_idx_set("mnist", directory / name)
    pixels = source.inputs.arrays[0][:, None] / np.float32(255)
    if name == "fashion":
        pixels = standardize_array(pixels)
    return pixels, source.targets.values[: len(pixels)]


def read_adult_table(directory, name):
    table = pd.read_csv(directory / "tables/adult.csv")
    labels = table.pop("target").str.contains(">")
    numeric_table = table.select_dtypes("number")
    categorical_table = table.drop(columns=numeric_table.columns).fillna("")
    category_ids = categorical_table.apply(lambda column: pd.factorize(column, sort=True)[0])
    return standardize_array(numeric_table.to_numpy(float), 0), category_ids, labels.astype(int)


def read_regression_table(directory, name):
    table = pd.read_csv(directory / f"tables/{name}.csv")
    targets = table.pop("target").to_numpy(float)[:, None]
    return standardize_array(pd.get_dummies(table).to_numpy(float), 0), standardize_array(targets)


def read_news_articles(directory, name):
    """Return word IDs and labels of AG News, followed by unlabelled Reuters articles."""
    table = pd.read_csv(directory / "news.csv", header=None)
    labelled_texts = table[1] + " " + table[2]
    unlabelled_texts = (directory / "more-news.txt").read_text().splitlines()
    documents = [
        re.findall("[a-z]+", text.lower()) for text in (*labelled_texts, *unlabelled_texts)
    ]
    word_counts = Counter(word for document in documents for word in document)
    frequent_words = [word for word, _ in word_counts.most_common(VOCABULARY_SIZE - 2)]
    word_ids = {word: word_id for word_id, word in enumerate(frequent_words, start=2)}
    sequences = []
    for document in documents:
        token_ids = [word_ids.get(word, UNKNOWN_ID) for word in document[:SEQUENCE_LENGTH]]
        sequences.append(token_ids + [PADDING_ID] * (SEQUENCE_LENGTH - len(token_ids)))
    return sequences, list(table[0] - 1) + [NO_LABEL] * len(unlabelled_texts)


def read_spoken_digits(directory, name):
    """Return log spectrograms of 32 bands and 48 frames, and their labels."""
    paths = sorted((directory / "recordings").glob("*.wav"))
    waveforms = np.array([np.pad(wavfile.read(path)[1], (0, 6_144))[:6_143] for path in paths], "f")
    spectra = torch.stft(
        torch.tensor(waveforms), 256, 128, window=torch.hann_window(256), return_complex=True
    )
    band_powers = spectra[:, :128].abs().square().unflatten(1, (32, 4)).sum(2)
    labels = [int(path.name[0]) for path in paths]
    return standardize_array((band_powers + 1e3).log().numpy()), labels


def read_image_directory(directory, name):
    paths = sorted((directory / name).glob("*/*/*"))
    pixels = np.array([Image.open(path).convert("RGB") for path in paths]).transpose(0, 3, 1, 2)
    class_names = pd.Series([path.parent.name for path in paths])
    return standardize_array(pixels, (0, 2, 3)), pd.factorize(class_names, sort=True)[0]


def read_tokenized_texts(directory, name):
    from transformers import AutoTokenizer

    table = pd.read_csv(directory / name / "train.csv")
    tokenizer = AutoTokenizer.from_pretrained(MINILM_NAME)
    tokens = tokenizer(
        list(table["text"]), truncation=True, max_length=SEQUENCE_LENGTH, padding="max_length"
    )
    return tokens["input_ids"], tokens["attention_mask"], pd.factorize(table["label"], sort=True)[0]


READERS = {
    **dict.fromkeys(["mnist", "fashion"], read_idx_images),
    **dict.fromkeys(["california", "abalone", "bikeshare"], read_regression_table),
    **dict.fromkeys(["ag_news", "r8", "banking77"], read_tokenized_texts),
    "adult": read_adult_table,
    "news": read_news_articles,
    "spoken": read_spoken_digits,
    "cifar10": read_image_directory,
}


@cache
def load_tensors(directory, name):
    """Return the dataset `name` in a fixed random order, with the labelled samples first."""
    tensors = [torch.tensor(np.asarray(array)) for array in READERS[name](directory, name)]
    permutation = torch.from_numpy(np.random.default_rng(0).permutation(len(tensors[0])))
    is_unlabelled = ~get_label_mask(tensors[-1][permutation])
    permutation = permutation[is_unlabelled.int().argsort(stable=True)]
    return [tensor[permutation] for tensor in tensors]


def get_label_mask(targets):
    return torch.ones(len(targets), dtype=torch.bool) if targets.dim() > 1 else targets >= 0
