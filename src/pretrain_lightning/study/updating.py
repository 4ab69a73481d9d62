"""Continued training of a stored model on new samples, saved as a new run."""

import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.data.array.source import ConcatenatedArrays
from pretrain_lightning.data.rows import Rows, get_chunk_size
from pretrain_lightning.data.source import DataSource, Partition, Preprocessor, expand_partitions
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.evaluation.calibration import fit_temperature
from pretrain_lightning.evaluation.conformal import ConformalCalibration, fit_conformal_calibrations
from pretrain_lightning.evaluation.evaluator import compute_sample_losses, make_task
from pretrain_lightning.evaluation.index import FeatureIndex, HashIndex
from pretrain_lightning.evaluation.intervals import compute_task_interval, linearize_weighted_losses
from pretrain_lightning.files import atomic_path
from pretrain_lightning.model.model import Model
from pretrain_lightning.nn.members import join_members
from pretrain_lightning.nn.network import get_networks
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.semisupervised.base import Distillation
from pretrain_lightning.study.recalibration import (
    MAX_CALIBRATION_COUNT,
    apply_temperature,
    compute_logits,
    match_temperature,
    select_calibration_indices,
)
from pretrain_lightning.study.replay_buffer import ReplayBuffer, sample_priorities
from pretrain_lightning.study.runs import Identity, Result, RunDirectory
from pretrain_lightning.study.training import build_result
from pretrain_lightning.study.update_directory import build_exists_error, reserve_update_directory
from pretrain_lightning.study.update_inputs import read_update_samples
from pretrain_lightning.study.update_spec import build_update_spec
from pretrain_lightning.training.fit import fit
from pretrain_lightning.training.schedule import DISTILLATION
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.training.trials import remove_class_weights
from pretrain_lightning.weights import LABELLED_FILE

_MIN_RESIDUAL_COUNT = 50  # With fewer holdout samples, the intervals keep their calibration.
_MAX_RESIDUAL_COUNT = 5_000


class _PreprocessedArrays(ConcatenatedArrays):
    """Inputs that were preprocessed when they were read."""

    def make_sample_reader(self, preprocessor: Preprocessor) -> Callable[[np.ndarray], np.ndarray]:
        return self.take_samples


class Update:
    """One update of `old_model`. The constructor reads and validates the new samples.

    For the arguments, see `read_update_samples`.
    """

    def __init__(
        self, old_model: Model, run_directory: Path, data: Any, labels: Any, dialect: Any
    ) -> None:
        self.old_model = old_model
        self.old_directory = run_directory
        self.old_record = RunDirectory(run_directory).read_record()
        metadata = old_model.metadata
        if isinstance(old_model.index, HashIndex):
            raise InputError(
                "An update would invalidate the binary codes of the documents in "
                f"{run_directory}. Train a new run."
            )
        if not metadata.spec:
            raise InputError(
                f"{run_directory} has no readable result.json. Restore it, or train again."
            )
        self.samples = read_update_samples(old_model, run_directory, data, labels, dialect)
        targets = self.samples.targets
        self.labelled_indices = np.flatnonzero(targets.label_mask if targets else [])
        is_student = DISTILLATION in metadata.spec.get("objectives", ())
        if not self.has_labels and (is_student or not old_model.pretrained_stack):
            cause = "learned from a teacher" if is_student else "was not pretrained"
            raise InputError(f"{run_directory} {cause}, and no new sample has a label. Add labels.")
        if metadata.target and not self.has_labels:
            target_names = format_list(metadata.target.names)
            warnings.warn(
                f"No new sample has a value for {target_names}, so predictions are unchanged.",
                stacklevel=1,
            )
        self.holdout_indices = self._get_holdout_indices()
        self.old_replay_buffer = ReplayBuffer.load(run_directory)
        self.data_paths = [str(Path(data).resolve())] if isinstance(data, str | Path) else []

    @property
    def has_labels(self) -> bool:
        return len(self.labelled_indices) > 0

    def train_and_save(
        self, output_directory: Path | None, epochs: int | None, replay_capacity: int
    ) -> Path:
        """Train the new model, write its run, and return the run's directory.

        Args:
            output_directory: Directory to create, or None for a default name.
            epochs: Number of fine-tuning epochs, or None to derive it from the label count.
            replay_capacity: Maximum number of samples in the new run's replay buffer.
        """
        if output_directory and output_directory.exists():
            raise build_exists_error(output_directory)
        if (epochs is not None and epochs < 1) or replay_capacity < 0:
            raise InputError(
                "An update needs at least 1 epoch and keep >= 0, "
                f"not epochs={epochs} and keep={replay_capacity}."
            )
        target_encoder = self.old_model.metadata.target
        source = self._build_source()
        spec = build_update_spec(self.old_model, int(source.label_mask.sum()), epochs)
        terms = []
        evaluation: dict[str, Any] = {"metrics": {}}
        replay_buffer = self.old_replay_buffer
        if self.has_labels:
            terms = [self._build_distillation_term(source, spec)]
            losses, replay_buffer = self._compute_losses_and_replay_buffer(
                source, spec.seed, replay_capacity
            )
            if len(self.holdout_indices):
                evaluation = self._evaluate_holdout(source, losses)

        model = fit(source, spec, start=self.old_model, terms=terms)
        if self.has_labels and target_encoder and not target_encoder.scales:
            apply_temperature(model, self._estimate_temperature(model, source, spec, terms))
        self._update_metadata(model)
        identity = self.old_record or Identity(
            schedule=spec.schedule.name, seed=0, data="", settings={}
        )
        assert model.record
        record = replace(model.record, **evaluation)
        result = build_result(identity, record, spec.precision, model.metadata.rows_seen)
        result.updated_from = self.old_directory.resolve().name
        result.files = [*getattr(self.old_record, "files", []), *self.data_paths]
        return self._save_run(
            output_directory, model, result, replay_buffer if replay_capacity else None
        )

    def _get_holdout_indices(self) -> np.ndarray:
        """Return the labelled samples that neither the old model nor an ancestor trained on.

        Suggested samples are excluded, since they are not a random sample.
        """
        old_fingerprints = self.old_model.labelled_fingerprints
        if old_fingerprints is not None:
            was_trained_on = np.isin(self.samples.fingerprints, old_fingerprints)
            is_excluded = self.samples.suggested_mask | was_trained_on
            return self.labelled_indices[~is_excluded[self.labelled_indices]]
        if self.has_labels:
            warnings.warn(
                f"{self.old_directory} has no {LABELLED_FILE}, so its training samples cannot be "
                "identified. The update measures no error and calibrates no interval. "
                "Train again to get both.",
                stacklevel=1,
            )
        return self.labelled_indices[:0]

    def _build_source(self) -> DataSource:
        """Return the new samples, followed by any samples of the replay buffer."""
        arrays = [self.samples.inputs]
        targets = self.samples.targets
        target_encoder = self.old_model.metadata.target
        replay_buffer = self.old_replay_buffer
        if replay_buffer and targets and target_encoder and self.has_labels:
            arrays.append(replay_buffer.inputs.numpy())
            replay_values = target_encoder.decode(replay_buffer.targets.numpy())
            if target_encoder.value_range:  # Rounding must not make a label of 0 negative.
                replay_values = np.maximum(replay_values, target_encoder.value_range.min_values)
            values = np.concatenate([targets.values, replay_values])
            weights = targets.weights
            if weights is not None:
                weights = np.append(weights, np.ones(len(replay_buffer.inputs)))
            targets = replace(targets, values=values, weights=weights)
        partitions = expand_partitions([(Partition.UNASSIGNED, sum(map(len, arrays)))])
        return DataSource(
            "The new rows", _PreprocessedArrays(arrays), targets, partitions, is_named_dataset=True
        )

    def _build_distillation_term(self, source: DataSource, spec: Spec) -> Distillation:
        """Return the loss term that keeps the new model's outputs close to the old model's."""
        metadata = self.old_model.metadata
        unweighted_module = remove_class_weights(self.old_model)
        is_batched = metadata.members and spec.can_batch(metadata.inputs.input_shape)
        teacher = join_members(get_networks(unweighted_module)) if is_batched else unweighted_module
        # The weight exceeds 1 once there are over 10 times as many old labels as new ones.
        weight = max(1, metadata.rows_seen["labelled"] / source.label_mask.sum() / 10)
        return Distillation(teacher, weight)

    def _compute_losses_and_replay_buffer(
        self, source: DataSource, seed: int, replay_capacity: int
    ) -> tuple[Tensor, ReplayBuffer]:
        """Return the old model's losses on the new labelled samples, and the next replay buffer."""
        network = self.old_model.module
        target_encoder = self.old_model.metadata.target
        assert not isinstance(network, Stack) and target_encoder and source.targets
        source_indices = np.flatnonzero(source.label_mask)
        task = make_task(target_encoder)
        read_samples = source.inputs.make_sample_reader(self.old_model.metadata.inputs)
        targets = torch.from_numpy(target_encoder.encode(source.targets.values[source_indices]))

        def read_inputs(indices: Tensor) -> Tensor:
            return torch.from_numpy(read_samples(source_indices[indices.numpy()]))

        # The length covers only the new samples. Higher indices read the replayed samples.
        inputs = Rows(len(self.labelled_indices), read_inputs)
        losses = compute_sample_losses(
            network, task, (inputs, targets), postprocess=target_encoder.clip_outputs
        )
        priorities = sample_priorities(losses, not target_encoder.scales, seed)
        if self.old_replay_buffer:
            priorities = torch.cat([priorities, self.old_replay_buffer.priorities])
        top_indices = priorities.topk(min(replay_capacity, len(priorities))).indices
        return losses, ReplayBuffer(
            inputs.read(top_indices), targets[top_indices], priorities[top_indices]
        )

    def _evaluate_holdout(self, source: DataSource, losses: Tensor) -> dict[str, Any]:
        """Return the old model's holdout error, as `metrics` and `details` of a record.

        Args:
            source: Samples of the update.
            losses: Losses of the old model, with one row per entry of `labelled_indices`.
        """
        target_encoder = self.old_model.metadata.target
        assert target_encoder and source.targets
        task = make_task(target_encoder)
        holdout_losses = linearize_weighted_losses(
            losses[np.isin(self.labelled_indices, self.holdout_indices)],
            source.targets.get_error_weights(self.holdout_indices),
        )
        error = float(task.compute_metrics(holdout_losses.mean(0))[task.metric])
        # Duplicates are not independent, so they form one cluster.
        cluster_ids = self.samples.fingerprints[self.holdout_indices]
        interval = compute_task_interval(
            task, holdout_losses.double().numpy(), cluster_ids, target_encoder.output_count
        )
        details = {"interval": interval, "rows_judged": len(holdout_losses)}
        return {"metrics": {f"{task.metric}_before": error}, "details": details}

    def _estimate_temperature(
        self, model: Model, source: DataSource, spec: Spec, terms: Sequence[Distillation]
    ) -> float:
        """Return the temperature for `model`, which has trained on all labels of `source`.

        The temperature is fitted for a second update that omits some holdout labels. If those are
        too few, it only limits the confidence of `model` to that of the old model.
        """
        inputs = self.samples.inputs
        indices = select_calibration_indices(
            self.holdout_indices, self.samples.fingerprints, spec.seed
        )
        if not len(indices):
            latest_inputs = inputs[self.labelled_indices[-MAX_CALIBRATION_COUNT:]]
            return match_temperature(model, self.old_model, latest_inputs)
        targets = source.targets
        target_encoder = model.metadata.target
        assert targets and target_encoder
        masked_values = targets.values.copy()
        masked_values[indices] = -1 if targets.classes else np.nan
        masked_source = self._build_source()
        masked_source.targets = replace(targets, values=masked_values)
        calibration_model = fit(masked_source, spec, start=self.old_model, terms=terms)
        return fit_temperature(
            compute_logits(calibration_model, inputs[indices]),
            torch.from_numpy(target_encoder.encode(targets.values[indices])),
            weights=None if targets.weights is None else torch.from_numpy(targets.weights[indices]),
        )

    def _update_metadata(self, model: Model) -> None:
        """Set the search index, sample counts, intervals and fingerprints of the new `model`."""
        old_model = self.old_model
        old_metadata = old_model.metadata
        if isinstance(old_model.index, FeatureIndex):  # A frozen backbone's features stay valid.
            model.index = old_model.index.with_samples(self.samples.names, self.samples.inputs)
        sample_counts = {
            "all": old_metadata.rows_seen["all"] + len(self.samples.inputs),
            "labelled": old_metadata.rows_seen["labelled"] + len(self.labelled_indices),
        }
        model.metadata = model.metadata.model_copy(
            update={"spec": old_metadata.spec, "rows_seen": sample_counts}
        )
        calibrations = self._calibrate_intervals()
        model.metadata.conformal = calibrations or old_metadata.conformal
        model.metadata.caveats = [] if calibrations else old_metadata.caveats
        if old_model.labelled_fingerprints is not None:
            model.labelled_fingerprints = np.union1d(
                old_model.labelled_fingerprints, self.samples.fingerprints[self.labelled_indices]
            )

    def _calibrate_intervals(self) -> list[ConformalCalibration]:
        """Calibrate on the old model's holdout residuals, which reflect any drift.

        Return an empty list for a classifier, and if there are too few residuals.
        """
        target_encoder = self.old_model.metadata.target
        targets = self.samples.targets
        if not (target_encoder and target_encoder.scales and targets):
            return []
        indices = self.holdout_indices[-_MAX_RESIDUAL_COUNT:]
        if len(indices) < _MIN_RESIDUAL_COUNT:
            return []
        chunk_size = get_chunk_size(self.old_model.stack.max_width)
        chunks = torch.from_numpy(self.samples.inputs[indices]).split(chunk_size)
        outputs = torch.cat([self.old_model.module(chunk) for chunk in chunks]).numpy()
        predictions = target_encoder.decode_predictions(outputs)
        return fit_conformal_calibrations(predictions, targets.values[indices])

    def _save_run(
        self,
        output_directory: Path | None,
        model: Model,
        result: Result,
        replay_buffer: ReplayBuffer | None,
    ) -> Path:
        """Write the new run atomically, and return its directory."""
        is_parent_update = bool(getattr(self.old_record, "updated_from", None))
        old_config_path = RunDirectory(self.old_directory).config_path
        with (
            reserve_update_directory(
                output_directory, self.old_directory, is_parent_update=is_parent_update
            ) as run_directory,
            atomic_path(run_directory, durable=False) as temporary_directory,
        ):
            temporary_directory.mkdir()
            if old_config_path.exists():
                shutil.copyfile(old_config_path, RunDirectory(temporary_directory).config_path)
            model.write_files(temporary_directory)
            if replay_buffer:
                replay_buffer.save(temporary_directory)
            RunDirectory(temporary_directory).write_result(result)
        return run_directory
