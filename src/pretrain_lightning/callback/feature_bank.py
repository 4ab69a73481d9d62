"""Frozen features of unlabelled samples, and fixed pseudo-labels computed from them."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from pretrain_lightning.callback.deadline import Deadline
from pretrain_lightning.callback.labelled_batches import LabelledBatches
from pretrain_lightning.callback.task_adapter import TracedTask
from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.objectives.heads import pool_features
from pretrain_lightning.training.pseudo_labels import compute_pseudo_labels


class FeatureBank:
    """Unlabelled batches with lazily computed features.

    Args:
        batches: The unlabelled batches.
        labelled_batches: The source of the labels to propagate.
        encode_batch: Function from a batch to its feature candidates. The first candidate is the
            features. Any others are alternatives that may give better pseudo-labels.
        deadline: The time limit for encoding.
    """

    def __init__(
        self,
        batches: list[EncoderInputs],
        labelled_batches: LabelledBatches,
        encode_batch: Callable[[EncoderInputs], list[Tensor]],
        deadline: Deadline,
    ) -> None:
        self.batches = batches
        self._labelled_batches = labelled_batches
        self._encode_batch = encode_batch
        self._deadline = deadline
        self._unlabelled_candidates: list[list[Tensor]] = []
        self._pseudo_labels_by_fold: dict[int, list[Tensor]] = {}

    @property
    def sample_count(self) -> int:
        return sum(self._batch_sizes)

    @property
    def features(self) -> list[Tensor]:
        """Features of each batch."""
        self.encode_pending_batches()
        return [candidates[0] for candidates in self._unlabelled_candidates]

    @property
    def _batch_sizes(self) -> list[int]:
        return [len(batch[0]) for batch in self.batches]

    @cached_property
    def _labelled_candidates(self) -> list[list[Tensor]]:
        return [self._encode_batch(trace.inputs) for trace in self._labelled_batches.traces]

    def encode_pending_batches(self, reserved_seconds: float = 0) -> None:
        """Encode batches until `reserved_seconds` of `max_time` remain, and drop all others."""
        pending_batches = self.batches[len(self._unlabelled_candidates) :]
        refresh_seconds = 0.1 if sys.stderr.isatty() else 30
        for batch in tqdm(
            pending_batches,
            "Encoding",
            unit="batch",
            delay=2,
            mininterval=refresh_seconds,
            disable=not pending_batches,
        ):
            self._unlabelled_candidates.append(self._encode_batch(batch))
            if self._deadline.get_remaining_seconds(reserved_seconds) < 0:
                break
        del self.batches[len(self._unlabelled_candidates) :]

    def truncate_batches(self, fraction: float) -> None:
        """Keep the first `fraction` of the batches, and at least those that are already encoded."""
        batch_count = max(len(self._unlabelled_candidates), math.ceil(fraction * len(self.batches)))
        del self.batches[batch_count:]

    def estimate_encoding_seconds(self) -> float:
        """Extrapolate from one batch to all labelled and unlabelled samples."""
        self._encode_batch(self.batches[0])  # Warm-up.
        start_time = time.perf_counter()
        self._encode_batch(self.batches[0])
        labelled_count = sum(len(trace.output) for trace in self._labelled_batches.traces)
        total_count = self.sample_count + labelled_count
        return (time.perf_counter() - start_time) * total_count / len(self.batches[0][0])

    def get_pseudo_labels(
        self, validation_fold: int, *, is_timing_run: bool = False
    ) -> list[Tensor]:
        """Return each batch's targets for `TracedTask.loss`.

        Args:
            validation_fold: The fold whose labels are not used.
            is_timing_run: Whether to return zeros of the same shape, which need no encoding.
        """
        task = TracedTask(self._labelled_batches)
        if is_timing_run:
            example_output = self._labelled_batches.traces[0].output
            zeros = torch.zeros_like(task.to_soft_targets(example_output)[:1])
            return [zeros.repeat_interleave(batch_size, 0) for batch_size in self._batch_sizes]
        if validation_fold not in self._pseudo_labels_by_fold:
            targets = task.move_samples_first(self._propagate_labels(validation_fold))
            self._pseudo_labels_by_fold[validation_fold] = list(targets.split(self._batch_sizes))
        return self._pseudo_labels_by_fold[validation_fold]

    def _propagate_labels(self, validation_fold: int) -> Tensor:
        """Return pseudo-labels in the (groups, samples, ...) layout of `HeadTask`."""
        labelled_batches = self._labelled_batches
        task = labelled_batches.task
        assert task
        self.encode_pending_batches()
        train_mask, targets = labelled_batches.get_fully_labelled_samples(validation_fold)
        candidates = []
        for labelled_features, unlabelled_features in zip(
            _concatenate_candidates(self._labelled_candidates),
            _concatenate_candidates(self._unlabelled_candidates),
            strict=True,
        ):
            features = torch.cat([labelled_features[train_mask], unlabelled_features])
            features = functional.normalize(features)
            candidates.append(functional.normalize(features - features.mean(0)))
        if task.is_classification and len(targets) == 1:
            return compute_pseudo_labels(candidates, targets[0], labelled_batches.class_count)[None]
        values = targets.T.float()
        mean = values.mean(0)
        std = values.std(0, correction=0).clamp(min=1e-9)
        standardised_predictions = compute_pseudo_labels(candidates, (values - mean) / std, 0)
        predictions = (standardised_predictions * std + mean).T
        if task.is_classification:
            return torch.stack([1 - predictions, predictions], -1).clamp(0, 1)
        return predictions


def _concatenate_candidates(candidates_by_batch: list[list[Tensor]]) -> Iterator[Tensor]:
    """Yield one pooled float32 matrix of shape (samples, features) per candidate."""
    for batches in zip(*candidates_by_batch, strict=True):
        yield torch.cat([pool_features(features).to("cpu", torch.float32) for features in batches])
