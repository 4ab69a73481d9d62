"""Frozen text and image encoders, which compute the features that a checkpoint defines."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from pretrain_lightning.errors import InputError
from pretrain_lightning.nn.checkpoint_loading import (
    MODULES_FILE,
    load_model_with_pooling,
    load_pretrained,
    load_sentence_transformer,
    validate_features,
)
from pretrain_lightning.nn.sampling import ForkedRng

DEFAULT_MAX_TOKENS = 512
"""Number of tokens per window, if the checkpoint specifies no limit."""

_UNLIMITED_TOKENS = 1_000_000  # A tokenizer without a limit reports a larger model_max_length.


class _Window(NamedTuple):
    text_index: int
    text: str
    token_count: int


class TextEncoder:
    """A text encoder on sentence-transformers, which applies the checkpoint's modules.

    A text that exceeds the checkpoint's token limit is split into windows, whose features are
    averaged. `prefix` precedes each window; None selects the checkpoint's default prompt.
    """

    def __init__(self, directory: Path, device: str, prefix: str | None = None) -> None:
        self.model = load_sentence_transformer(directory, device)
        if not self.model.supports("text"):
            main_input = self.model.transformers_model.main_input_name
            raise InputError(f"the model is not a text encoder: its main input is {main_input}")
        self.tokenizer = self.model.tokenizer
        validate_tokenizer(self.tokenizer)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        config = self.model.transformers_model.config
        max_tokens = self.model.max_seq_length
        if max_tokens > _UNLIMITED_TOKENS or not (directory / MODULES_FILE).is_file():
            max_tokens = min(max_tokens, DEFAULT_MAX_TOKENS)
        position_count = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        self.max_tokens = min(max_tokens, position_count) if position_count > 0 else max_tokens
        self.model.max_seq_length = self.max_tokens
        if config.model_type.startswith("siglip"):  # SigLIP pools the last padded position.
            self.model[0].processing_kwargs.setdefault("text", {})["padding"] = "max_length"
        default_prompt = self.model.prompts.get(self.model.default_prompt_name) or ""
        self.prefix = default_prompt if prefix is None else prefix
        self._prefix_token_count = self._count_tokens([""])[0]
        if self._prefix_token_count >= self.max_tokens:
            raise InputError(f"the prefix {self.prefix!r} uses all {self.max_tokens} input tokens")

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the features of `texts`, with shape (texts, features)."""
        windows = self._split_into_windows(texts)

        def encode_windows(indices: Sequence[int]) -> torch.Tensor:
            # A bare string that resembles an image's path or URL would be opened as an image.
            inputs = [{"text": windows[index].text} for index in indices]
            return _run_modules(self.model, inputs, self.prefix)

        return average_windows(
            encode_windows,
            [window.token_count for window in windows],
            [window.text_index for window in windows],
            self.model.device,
        )

    def _count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the number of tokens of each text, including the prefix and special tokens."""
        encoded = self.tokenizer([self.prefix + text for text in texts], verbose=False)
        return list(map(len, encoded["input_ids"]))

    def _split_into_windows(self, texts: Sequence[str]) -> list[_Window]:
        """Split each text into parts of similar length, until each has at most `max_tokens`."""
        windows = []
        pending = list(enumerate(texts))
        capacity = self.max_tokens - self._prefix_token_count
        while pending:
            token_counts = self._count_tokens([text for _, text in pending])
            oversized = []
            for (index, text), token_count in zip(pending, token_counts, strict=True):
                if token_count == 0:  # A transformer needs at least one token.
                    windows.append(_Window(index, self.tokenizer.pad_token, 1))
                elif token_count <= self.max_tokens or len(text) == 1:
                    windows.append(_Window(index, text, token_count))
                else:
                    part_count = math.ceil((token_count - self._prefix_token_count) / capacity)
                    oversized += [(index, part) for part in _split_text(text, part_count)]
            pending = oversized
        return windows


class ImageEncoder:
    """An image encoder that uses `get_image_features` or the pooler of a transformers model.

    A model without a pooler, or whose checkpoint lacks the pooler's weights, uses
    `pool_hidden_states`. Images are resized without the processor's centre crop, since the
    cropped margin can determine the class.
    """

    def __init__(self, directory: Path, device: str) -> None:
        model = self._load_model(directory)
        if getattr(model.config, "mask_ratio", 0):  # ViT-MAE masks patches in evaluation mode too.
            model.config.mask_ratio = 0.0
        self.model = self._select_encoder(model).to(device)
        self.processor = load_pretrained("AutoImageProcessor", directory)
        blank_image = Image.new("RGB", (64, 64))
        pixels = self.processor(blank_image, return_tensors="pt")["pixel_values"]
        self.size = pixels.shape[-1], pixels.shape[-2]
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding"))
            for name, _ in self.model.named_parameters()
        )
        pooler_output = getattr(self._run_model([blank_image]), "pooler_output", None)
        self.uses_pooler = pooler_output is not None and bool(pooler_output.isfinite().all())

    def __call__(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the features of RGB `images`, with shape (images, features)."""
        batches = batched(images, _get_image_batch_size(self.model.device), strict=False)
        features = torch.cat([self._pool_output(self._run_model(batch)) for batch in batches])
        validate_features(features, self.model)
        return features.cpu().numpy()

    def _load_model(self, directory: Path) -> Any:
        return load_model_with_pooling(directory)

    def _select_encoder(self, model: Any) -> Any:
        if hasattr(model, "get_image_features") or hasattr(model, "visual_projection"):
            return model
        return select_encoder(model, "vision_model", "pixel_values")

    def _preprocess(self, images: Sequence[Image.Image]) -> Any:
        size = getattr(self.processor, "size", None) or {}
        if getattr(self.processor, "do_center_crop", False) or size.get("shortest_edge"):
            return self._preprocess_without_crop(images, self.processor.resample)
        return self.processor(list(images), return_tensors="pt")

    def _preprocess_without_crop(self, images: Sequence[Image.Image], resample: int) -> Any:
        resized = [image.resize(self.size, resample) for image in images]
        return self.processor(resized, do_resize=False, do_center_crop=False, return_tensors="pt")

    @torch.inference_mode()
    def _run_model(self, images: Sequence[Image.Image]) -> Any:
        device = self.model.device
        inputs = self._preprocess(images).to(device)
        with ForkedRng(0, device=device):  # ViT-MAE shuffles its patches.
            return getattr(self.model, "get_image_features", self.model)(**inputs)

    def _pool_output(self, output: Any) -> torch.Tensor:
        if "image_embeds" in output:  # The projection of a vision tower that was saved alone.
            return output.image_embeds
        if self.uses_pooler:
            return output.pooler_output.flatten(1).clone()
        if hasattr(self.model, "get_image_features"):  # The projection has no substitute.
            return output.pooler_output
        if "cls_token_value" in output:  # CvT returns its class token beside its feature maps.
            return output.cls_token_value.flatten(1).clone()
        states = output.last_hidden_state
        # A feature map contains no class token, even if the model has one.
        return states.mean((2, 3)) if states.dim() == 4 else self.pool_hidden_states(states)

    def pool_hidden_states(self, states: torch.Tensor) -> torch.Tensor:
        """Return the class token if the model has one, and otherwise the mean over positions.

        `states` has shape (images, positions, features) or (images, features, height, width).
        """
        states = states.flatten(2).mT if states.dim() == 4 else states
        return states[:, 0].clone() if self.has_class_token else states.mean(1)


class SentenceTransformerImageEncoder:
    """An image encoder for a checkpoint with modules.json, which defines the preprocessing."""

    def __init__(self, directory: Path, device: str) -> None:
        self.model = load_sentence_transformer(directory, device)

    @torch.inference_mode()
    def __call__(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the features of RGB `images`, with shape (images, features)."""
        batches = batched(images, _get_image_batch_size(self.model.device), strict=False)
        return torch.cat([_run_modules(self.model, list(batch)) for batch in batches]).cpu().numpy()


def average_windows(
    encode_windows: Callable[[Sequence[int]], torch.Tensor],
    token_counts: Sequence[int],
    text_indices: Sequence[int],
    device: torch.device,
) -> np.ndarray:
    """Return the mean of the window features of each text, weighted by `token_counts`.

    Args:
        encode_windows: Maps the indices of windows of one length to (windows, features).
        token_counts: The number of tokens in each window.
        text_indices: The index of the text that each window belongs to.
        device: The model's device, which determines the batch size.
    """
    batches = list(_batch_by_length(token_counts, device))
    order = [index for batch in batches for index in batch]
    features = torch.cat([encode_windows(batch) for batch in batches]).cpu()
    ordered_text_indices = torch.tensor(text_indices)[order]
    weights = torch.tensor(token_counts, dtype=torch.float32)[order]
    text_token_counts = torch.bincount(ordered_text_indices, weights)
    weighted_features = features * (weights / text_token_counts[ordered_text_indices])[:, None]
    means = torch.zeros(len(text_token_counts), features.shape[1])
    return means.index_add_(0, ordered_text_indices, weighted_features).numpy()


def select_encoder(model: Any, tower_name: str, input_name: str) -> Any:
    """Return the encoder of an encoder-decoder `model`, or its `tower_name` if it has one.

    Raise InputError unless the main input of that module is `input_name`.
    """
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    encoder = getattr(encoder, tower_name, encoder)
    if encoder.main_input_name != input_name:
        raise InputError(f"the encoder's input is {encoder.main_input_name}, expected {input_name}")
    return encoder


def validate_tokenizer(tokenizer: Any) -> None:
    """Raise InputError for the empty tokenizer that transformers builds without its files."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError("the tokenizer files are missing")


def _run_modules(model: Any, inputs: list[Any], prompt: str | None = None) -> torch.Tensor:
    """Compute `model.encode` for one batch, without its sorting and its traversals of `model`."""
    from sentence_transformers.util import batch_to_device

    batch = batch_to_device(model.preprocess(inputs, prompt=prompt), model.device)
    features = model(batch)["sentence_embedding"][:, : model.truncate_dim].clone()
    validate_features(features, model)
    return features


def _batch_by_length(token_counts: Sequence[int], device: torch.device) -> Iterator[Sequence[int]]:
    """Yield batches of indices with equal `token_counts`, which need no padding."""
    indices_by_length = defaultdict(list)
    for index, token_count in enumerate(token_counts):
        indices_by_length[token_count].append(index)
    max_tokens = 2_048 if device.type == "cpu" else 32_768  # More would exceed a CPU's cache.
    for token_count, indices in indices_by_length.items():
        yield from batched(indices, max(1, max_tokens // token_count), strict=False)


def _get_image_batch_size(device: torch.device) -> int:
    return 4 if device.type == "cpu" else 64  # More would exceed a CPU's cache.


def _split_text(text: str, part_count: int) -> list[str]:
    """Split `text` into `part_count` parts of similar length, at spaces where there are any."""
    part_count = min(part_count, len(text))
    boundaries = [len(text) * index // part_count for index in range(part_count + 1)]
    for index in range(1, part_count):
        space_index = text.rfind(" ", boundaries[index - 1] + 1, boundaries[index] + 1)
        if space_index >= 0:
            boundaries[index] = space_index
    return [text[start:end].strip() for start, end in pairwise(boundaries)]
