"""The fit's labelled batches, and their division into training and held-out samples."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
import torch
import xxhash
from torch import Tensor
from torch.utils import data

from pretrain_lightning.callback.batch_builder import BatchBuilder
from pretrain_lightning.callback.deadline import Deadline
from pretrain_lightning.callback.holdout_folds import (
    FOLD_COUNT,
    NO_HOLDOUT,
    HoldoutSplit,
    mark_first_occurrences,
)
from pretrain_lightning.callback.label_leakage import is_mixing_samples
from pretrain_lightning.callback.task_inference import HeadTask
from pretrain_lightning.callback.traced_batches import TracedBatch, TracedBatches, trace_batch
from pretrain_lightning.data import rows
from pretrain_lightning.data.batches.loaders import (
    copy_loader,
    get_sampled_indices,
    has_index_batches,
    make_index_batches,
    replace_sampler,
    resolve_subset_indices,
)
from pretrain_lightning.data.batches.pytree import find_leaves
from pretrain_lightning.data.dependence import detect_dependence
from pretrain_lightning.errors import NothingToPretrainError
from pretrain_lightning.tracing.encoder_tracer import EncoderTracer

_MAX_BATCH_COUNT = 1_000
_TASK_INFERENCE_BATCH_COUNT = 3
_MIXING_CHECK_COUNT = 8
_RESERVED_TIME_FRACTION = 0.85  # Reading stops when this fraction of `max_time` remains.
_MIN_SAMPLES_PER_FOLD = 8
_MIN_CLUSTERS_PER_FOLD = 4


class LabelledBatches(TracedBatches):
    """At most one epoch of the fit's training batches.

    A fold is held out by building new batches without its samples.

    Args:
        tracer: The tracer of the user's `training_step`.
        loader: A copy of the fit's training loader.
        max_sample_count: Number of samples to read, which is rounded up to whole batches.
        deadline: The time limit, of which reading may take only a fraction.

    Attributes:
        tracing_seconds: Duration of reading and tracing all batches.
    """

    def __init__(
        self, tracer: EncoderTracer, loader: Any, max_sample_count: int, deadline: Deadline
    ) -> None:
        super().__init__(tracer, [], [], None, [])
        self._loader = loader
        required_batch_count = -(-max_sample_count // tracer.graph.batch_size)
        max_batch_count = min(_MAX_BATCH_COUNT, required_batch_count)
        self._index_batches = _draw_index_batches(loader, max_batch_count)
        start_time = time.perf_counter()
        traces = self._read_and_trace_batches(max_batch_count, deadline)
        self.tracing_seconds = time.perf_counter() - start_time
        self._select_batches([batch_index for batch_index, trace in enumerate(traces) if trace])
        self.traces = [trace for trace in traces if trace]
        if not self.traces:
            raise NothingToPretrainError("training_step returns no finite loss")
        self.task, self.targets = self._infer_task_and_targets()
        self._split_seed = random.getrandbits(32)

    @cached_property
    def holdout_skip_reason(self) -> str | None:
        """Reason why held-out labels give no sound estimate of the error, or None."""
        if not self._tracer.graph.output:
            return "the loss does not come from a single output layer"
        if not self.task:
            return "the loss has no classification or regression targets"
        device = self.traces[0].output.device
        for seed, batch in enumerate(islice(cycle(self.batches), _MIXING_CHECK_COUNT)):
            if is_mixing_samples(self._tracer, batch, seed, device):
                return "training_step mixes or repeats samples"
        if not self._builder.is_supported:
            return "the batches cannot be divided into samples with one output each"
        split = self.split
        if split.cluster_type != "sample":
            has_train_labels = split.train_masks[:, self._label_mask].any(1).all()
            if split.count_validation_clusters(0) < _MIN_CLUSTERS_PER_FOLD or not has_train_labels:
                return (
                    "the samples depend on each other, and form too few independent "
                    f"{split.cluster_type}s to hold out"
                )
        if split.count_validation_samples(0) < _MIN_SAMPLES_PER_FOLD:
            min_label_count = FOLD_COUNT * _MIN_SAMPLES_PER_FOLD
            return f"there are too few labels. Holdout evaluation needs at least {min_label_count}"
        return None

    @cached_property
    def split(self) -> HoldoutSplit:
        """The folds of the samples of all batches. Requires `task`."""
        assert self.task
        inputs = self._get_sample_values()
        # A sampler may repeat a sample with a new augmentation, and a dataset may store it twice.
        _, positions, sample_indices = np.unique(
            self._order_keys, return_index=True, return_inverse=True
        )
        if inputs:
            hashes = [
                xxhash.xxh3_64_hexdigest(b"".join(values[position].tobytes() for values in inputs))
                for position in positions
            ]
            distinct_indices = pd.factorize(np.array(hashes))[0]
            positions = positions[mark_first_occurrences(distinct_indices)]
            sample_indices = distinct_indices[sample_indices]
        strata = np.zeros(len(positions), int)
        regression_targets = None
        if len({len(targets) for targets in self.targets}) == 1:
            targets = torch.cat(self.targets, 1).T.numpy(force=True)[positions]
            if not self.task.is_classification:
                regression_targets = targets
            elif targets.shape[1] == 1:
                strata = targets[:, 0] + 1  # A missing label is −1.
        distinct_inputs = [[values[position] for position in positions] for values in inputs]
        dependence = detect_dependence(distinct_inputs, strata, regression_targets)
        rng = np.random.default_rng(self._split_seed)
        split = HoldoutSplit.from_dependence(dependence, self._label_mask[positions], strata, rng)
        return split.expand_duplicates(sample_indices)

    def get_validation_masks(self, validation_fold: int) -> Sequence[Tensor]:
        """Return each batch's mask of the samples to score in `validation_fold`."""
        mask = torch.from_numpy(self.split.validation_masks[validation_fold])
        return mask.split(self._batch_sizes)

    def get_fully_labelled_samples(self, validation_fold: int) -> tuple[Tensor, Tensor]:
        """Select the training samples of `validation_fold` that have no missing target.

        Returns:
            Their mask over the samples of all batches, and their targets as (groups, samples).
        """
        assert self.task
        targets = torch.cat(self.targets, 1).cpu()
        mask = torch.from_numpy(self._get_train_mask(validation_fold) & self._first_read_mask)
        mask &= self.task.get_label_mask(targets).all(0)
        return mask, targets[:, mask]

    def draw_train_batches(self, validation_fold: int, batch_count: int) -> Iterator[Any]:
        """Return `batch_count` batches from shuffled epochs without `validation_fold`."""
        mask = self._get_train_mask(validation_fold)
        return self._builder.build_batches(self._builder.draw_positions(mask, batch_count))

    def trace_train_batches(self, validation_fold: int) -> TracedBatches:
        """Trace one epoch without `validation_fold`, with the module's current weights."""
        if validation_fold == NO_HOLDOUT:
            return self
        assert self.task
        batches = []
        traces = []
        all_targets = []
        for batch in self._build_train_epoch(validation_fold):
            if not (trace := trace_batch(self._tracer, batch)):
                continue
            if (targets := self.task.infer_targets(trace.replay_loss, trace.output)) is not None:
                batches.append(batch)
                traces.append(trace)
                all_targets.append(targets)
        if not batches:
            raise NothingToPretrainError("training_step returns no finite loss")
        return TracedBatches(self._tracer, batches, traces, self.task, all_targets)

    def make_unlabelled_loader(self, validation_fold: int) -> Iterable[Any]:
        """Return the fit's batches without `validation_fold`, as the stages' unlabelled data.

        If the loader's indices are unknown, these have only samples that the callback has read.
        """
        read_indices = self._builder.dataset_indices
        if read_indices is None or (all_indices := get_sampled_indices(self._loader)) is None:
            return list(self._build_train_epoch(validation_fold))
        is_excluded = ~self.split.train_masks[validation_fold]
        exclusion_mask = np.isin(all_indices, read_indices[is_excluded])
        if self.split.cluster_type == "block":  # Samples that were not read also lie in blocks.
            order = np.argsort(self._order_keys)
            keys = resolve_subset_indices(self._loader.dataset, np.array(all_indices))
            exclusion_mask |= np.interp(keys, self._order_keys[order], is_excluded[order]) > 0
        indices = np.array(all_indices)[~exclusion_mask].tolist()
        if len(indices) < self._loader.batch_sampler.batch_size:
            return list(self._build_train_epoch(validation_fold))
        return replace_sampler(self._loader, data.SubsetRandomSampler(indices))

    @property
    def _batch_sizes(self) -> list[int]:
        return [len(trace.output) for trace in self.traces]

    @property
    def _label_mask(self) -> np.ndarray:
        return torch.cat(self.get_label_masks()).numpy()

    @cached_property
    def _builder(self) -> BatchBuilder:
        return BatchBuilder(
            self._loader,
            self.batches,
            self._batch_sizes,
            self._index_batches,
            is_batch_independent=self.is_batch_independent,
        )

    @cached_property
    def _order_keys(self) -> np.ndarray:
        """Each sample's index in the underlying dataset, or else in the order of reading."""
        if self._batch_sizes != [len(indices) for indices in self._index_batches]:
            return np.arange(sum(self._batch_sizes))
        return resolve_subset_indices(self._loader.dataset, np.concatenate(self._index_batches))

    @property
    def _first_read_mask(self) -> np.ndarray:
        """Mask of the samples that neither the sampler nor the padding of a batch has repeated."""
        return mark_first_occurrences(self._order_keys)

    def _get_train_mask(self, validation_fold: int) -> np.ndarray:
        """Return the mask of the training samples. Repeats by a weighted sampler are retained."""
        is_padded = get_sampled_indices(self._loader) is not None
        mask = self._first_read_mask | (not is_padded)
        if validation_fold == NO_HOLDOUT:
            return mask
        return mask & self.split.train_masks[validation_fold]

    def _build_train_epoch(self, validation_fold: int) -> Iterator[Any]:
        mask = self._get_train_mask(validation_fold)
        return self._builder.build_batches(self._builder.draw_positions(mask))

    def _read_and_trace_batches(
        self, max_batch_count: int, deadline: Deadline
    ) -> list[TracedBatch | None]:
        """Fill `batches` within the memory and time limits, and return their traces."""
        loader = self._loader
        if self._index_batches:
            loader = copy_loader(loader, batch_sampler=self._index_batches)
        remaining_bytes = rows.MEMORY_BUDGET_BYTES // 4
        reserved_seconds = deadline.convert_fraction_to_seconds(_RESERVED_TIME_FRACTION)
        traces = []
        for batch in islice(loader, max_batch_count):
            self.batches.append(batch)
            traces.append(trace_batch(self._tracer, batch))
            tensors = find_leaves(batch).values()
            remaining_bytes -= sum(tensor.numel() * tensor.element_size() for tensor in tensors)
            if remaining_bytes < 0 or deadline.get_remaining_seconds(reserved_seconds) < 0:
                break
        return traces

    def _select_batches(self, batch_indices: list[int]) -> None:
        self.batches = [self.batches[index] for index in batch_indices]
        if self._index_batches:
            self._index_batches = [self._index_batches[index] for index in batch_indices]

    def _infer_task_and_targets(self) -> tuple[HeadTask | None, list[Any]]:
        """Infer the task if at least half of the batches have its targets, and drop the others."""
        if not (output_point := self._tracer.graph.output):
            return None, []
        unit_axis = 1 if "conv" in output_point.node.operation else -1
        tasks = (
            HeadTask.from_loss(trace.replay_loss, trace.output, unit_axis)
            for trace in self.traces[:_TASK_INFERENCE_BATCH_COUNT]
        )
        if not (task := next(filter(None, tasks), None)):
            return None, []
        all_targets = [task.infer_targets(trace.replay_loss, trace.output) for trace in self.traces]
        valid_indices = [index for index, targets in enumerate(all_targets) if targets is not None]
        if 2 * len(valid_indices) < len(all_targets):
            return None, []
        self._select_batches(valid_indices)
        self.traces = [self.traces[index] for index in valid_indices]
        return task, [all_targets[index] for index in valid_indices]

    def _get_sample_values(self) -> list[list[np.ndarray]]:
        """Return each sample's flattened values, for every content input. Empty unless aligned."""
        graph_inputs = self._tracer.graph.inputs
        content_indices = [index for index, spec in enumerate(graph_inputs) if spec.content]
        values_by_input = []
        for input_index in content_indices or range(len(graph_inputs)):
            tensors = [trace.inputs[input_index] for trace in self.traces]
            if [tensor.shape[:1] for tensor in tensors] != [(size,) for size in self._batch_sizes]:
                return []
            values_by_input.append([row for tensor in tensors for row in _to_matrix(tensor)])
        return values_by_input


def _to_matrix(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a NumPy array of shape (samples, values)."""
    dense = tensor.to_dense().reshape(len(tensor), -1)
    return (dense.float() if dense.is_floating_point() else dense).numpy(force=True)


def _draw_index_batches(loader: Any, max_batch_count: int) -> list[list[int]]:
    """Return the dataset indices of at most one epoch, or [] if `loader` is not index-based."""
    if not has_index_batches(loader):
        return []
    if (indices := get_sampled_indices(loader)) is None:
        return [list(batch) for batch in islice(loader.batch_sampler, max_batch_count)]
    batch_size = loader.batch_sampler.batch_size
    selected_indices = random.sample(indices, min(len(indices), max_batch_count * batch_size))
    if not loader.drop_last:
        batch_size = min(batch_size, len(selected_indices))
    return make_index_batches(selected_indices, batch_size, pad_last_batch=True)
