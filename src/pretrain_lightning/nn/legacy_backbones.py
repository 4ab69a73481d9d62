"""The encoders of models in format 3 and earlier, which were trained on pooled hidden states."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from pretrain_lightning.nn.backbones import (
    DEFAULT_MAX_TOKENS,
    ImageEncoder,
    average_windows,
    select_encoder,
    validate_tokenizer,
)
from pretrain_lightning.nn.checkpoint_loading import load_model, load_pretrained, validate_features

LegacyPooling = Literal["mean", "first", "last"]


class LegacyTextEncoder:
    """A text encoder that averages the pooled hidden states of windows of `max_tokens` tokens."""

    def __init__(
        self, directory: Path, device: str, pooling: LegacyPooling, max_tokens: int | None
    ) -> None:
        self.model = select_encoder(load_model(directory), "text_model", "input_ids").to(device)
        self.pooling = pooling
        self.tokenizer = load_pretrained("AutoTokenizer", directory)
        validate_tokenizer(self.tokenizer)
        self.max_tokens = min(
            max_tokens or DEFAULT_MAX_TOKENS,
            self.tokenizer.model_max_length,
            getattr(self.model.config, "max_position_embeddings", DEFAULT_MAX_TOKENS),
        )

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the features of `texts`, with shape (texts, features)."""
        windows = self.tokenizer(
            list(texts), truncation=True, max_length=self.max_tokens, return_overflowing_tokens=True
        )
        token_ids = [ids or [0] for ids in windows["input_ids"]]
        device = self.model.device

        def encode_windows(indices: Sequence[int]) -> torch.Tensor:
            batch = torch.tensor([token_ids[index] for index in indices], device=device)
            states = self.model(input_ids=batch).last_hidden_state
            position = -1 if self.pooling == "last" else 0
            features = states.mean(1) if self.pooling == "mean" else states[:, position].clone()
            validate_features(features, self.model)
            return features

        text_indices = windows["overflow_to_sample_mapping"]
        return average_windows(encode_windows, list(map(len, token_ids)), text_indices, device)


class LegacyImageEncoder(ImageEncoder):
    """An image encoder that pools the vision tower's last hidden states, after a bicubic resize."""

    def _load_model(self, directory: Path) -> Any:
        return load_model(directory)

    def _pool_output(self, output: Any) -> torch.Tensor:
        return self.pool_hidden_states(output.last_hidden_state)

    def _select_encoder(self, model: Any) -> Any:
        return select_encoder(model, "vision_model", "pixel_values")

    def _preprocess(self, images: Sequence[Image.Image]) -> Any:
        return self._preprocess_without_crop(images, Image.Resampling.BICUBIC)
