"""Tiny checkpoints with random weights, and samples that are separable by their features."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

WORDS = [first + second + "x" for first in "abcdefghij" for second in "abcdefghijkl"]
TINY_MODEL_SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def save_tiny_bert(directory, seed=0):
    import transformers

    torch.manual_seed(seed)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    token_ids = {word: index for index, word in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=token_ids).save_pretrained(directory)
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), hidden_size=48, max_position_embeddings=16, **TINY_MODEL_SIZES
    )
    transformers.BertModel(config).save_pretrained(directory)
    return directory


def save_tiny_vit(directory):
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, hidden_size=24, **TINY_MODEL_SIZES)
    # Without a pooler, whose random weights would only add noise, the features are the class token.
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(directory)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(directory)
    return directory


def make_messages(count, labels=None, seed=0):
    """Return `count` texts on three topics, of which the first `labels` are labelled.

    Each topic has 40 words, so a few labelled texts cover only part of its vocabulary.
    """
    rng = np.random.default_rng(seed)
    topics = np.arange(count) % 3
    texts = [" ".join(rng.choice(WORDS[40 * topic : 40 * topic + 40], 6)) for topic in topics]
    table = pd.DataFrame({"text": texts, "topic": np.array(["p", "q", "r"], object)[topics]})
    table.loc[count if labels is None else labels :, "topic"] = None
    return table


def make_images(count, seed=0, side=32):
    """Return `count` noise images with a red or blue tint, and their classes."""
    rng = np.random.default_rng(seed)
    classes = np.array(["red", "blue"] * (count // 2))
    tints = np.where(classes[:, None] == "red", [70, 0, 0], [0, 0, 70])
    pixels = rng.integers(180, size=(count, side, side, 3)) + tints[:, None, None]
    return [Image.fromarray(array.astype(np.uint8)) for array in pixels], classes


def save_images(directory, count, labels=None, seed=0):
    paths = []
    for index, (image, class_name) in enumerate(zip(*make_images(count, seed), strict=True)):
        subdirectory = class_name if index < (labels or count) else ""
        path = Path(directory, subdirectory, f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        paths.append(path)
    return paths


def save_sentence_transformer(source, directory, pooling=None, modules=(), **options):
    """Save the transformer in `source` with a Pooling of the arguments `pooling`, and `modules`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    transformer = Transformer(str(source))
    pooler = Pooling(transformer.get_embedding_dimension(), **pooling or {})
    model = SentenceTransformer(modules=[transformer, pooler, *modules], device="cpu", **options)
    model.save(str(directory), create_model_card=False)
    return directory
