"""Reading and validation of the samples and labels of an update."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pretrain_lightning.data.annotations import is_label_file
from pretrain_lightning.data.array.files import load_array
from pretrain_lightning.data.array.source import make_target_frame, spill_to_disk
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.frames import as_pandas
from pretrain_lightning.data.label_lists import serialise_list_cells
from pretrain_lightning.data.source import InputBlock
from pretrain_lightning.data.table.label_files import ColumnNames, read_keyed_table
from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.data.table.row_keys import KEY_COLUMN
from pretrain_lightning.data.table.totals import RunningTotals
from pretrain_lightning.data.targets import Targets, TargetSpec
from pretrain_lightning.data.weighting import with_sample_weights
from pretrain_lightning.errors import InputError, format_list, validate_config
from pretrain_lightning.messages import Setting
from pretrain_lightning.model.model import Model
from pretrain_lightning.study.overwrite_guard import list_training_paths
from pretrain_lightning.study.runs import RunDirectory


@dataclass
class UpdateSamples:
    """New samples of an update, without empty rows."""

    inputs: np.ndarray
    """Memory-mapped, preprocessed inputs."""
    names: list[str]
    """Names of the samples in the search index. Empty if the model has no index."""
    fingerprints: np.ndarray
    targets: Targets | None
    suggested_mask: np.ndarray
    """Mask of the samples that have a key from `suggest`."""


def read_update_samples(
    model: Model, run_directory: Path, data: Any, labels: Any, dialect: Any
) -> UpdateSamples:
    """Read and preprocess `data` and its labels for an update of `model`.

    Args:
        model: Model to update.
        run_directory: Directory of `model`, whose training files resolve the keys of a label file.
        data: Path, array or data frame with the new samples.
        labels: Labels aligned by position, or None to read them from `data`.
        dialect: Settings for reading a table file.
    """
    data = _join_pool(model, run_directory, data, dialect)
    target_encoder = model.metadata.target
    data_name = "update"
    if isinstance(data, str | Path):
        data_name = Path(data).name
        if labels is None and target_encoder:
            labels = model.metadata.inputs.read_file_labels(Path(data))
        if is_label_file(str(data)) and _has_no_columns(model):
            raise InputError(
                "An update needs the new samples, not a label file.",
                t"Train again with {data} in {Setting('data.target')}.",
            )
    if target_encoder is None and labels is not None:
        raise InputError(
            f"The run {run_directory} has no target. Pass the samples without targets."
        )

    reader = _BlockReader(model, data_name, has_separate_labels=labels is not None)
    inputs = spill_to_disk(reader.read_inputs(data, dialect), data_name)
    keys = np.concatenate(reader.key_blocks)
    targets = None
    if target_encoder is not None:
        label_frames = reader.label_frames
        if labels is not None:
            label_frames = [_make_label_frame(labels, len(inputs))]
        label_frame = pd.concat(label_frames)
        if label_frame.shape[1] != len(target_encoder.names):
            raise InputError(
                f"The labels have {label_frame.shape[1]} column(s). Pass "
                f"{len(target_encoder.names)} target(s) for each of {len(inputs):,} samples."
            )
        targets = target_encoder.read_targets(label_frame)
        _reject_conflicting_labels(keys, targets, data_name)
        if reader.weight_blocks and targets.label_mask.any():
            weights = np.concatenate(reader.weight_blocks)
            targets = _apply_sample_weights(targets, weights, f"The column {target_encoder.weight}")
        if target_encoder.class_weights:
            targets.class_weights = np.array(target_encoder.class_weights)
    fingerprints = np.concatenate(reader.fingerprint_blocks)
    return UpdateSamples(inputs, reader.sample_names, fingerprints, targets, keys != "")


class _BlockReader:
    """Reader that streams input blocks, and collects their labels, weights, names and hashes."""

    def __init__(self, model: Model, data_name: str, *, has_separate_labels: bool) -> None:
        self._model = model
        self._data_name = data_name
        self._has_separate_labels = has_separate_labels
        self.key_blocks: list[np.ndarray] = []
        self.label_frames: list[pd.DataFrame] = []
        self.weight_blocks: list[np.ndarray] = []
        self.fingerprint_blocks: list[np.ndarray] = []
        self.sample_names: list[str] = []

    def read_inputs(self, data: Any, dialect: Any) -> Iterator[np.ndarray]:
        """Yield the preprocessed inputs of `data` in blocks, without empty rows."""
        totals = RunningTotals(_list_numeric_columns(self._model))
        for block in self._model.read_blocks(data, dialect):
            totals.add_block(block)
            retained_mask = self._collect_block(block)
            if retained_mask.any():
                yield block.inputs[retained_mask]
        totals.reject_totals_row(self._data_name)
        if not any(map(len, self.fingerprint_blocks)):
            raise InputError(f"{self._data_name} has only empty rows. Pass rows with values.")

    def _collect_block(self, block: InputBlock) -> np.ndarray:
        """Store the metadata of the retained samples of `block`, and return their mask."""
        target_encoder = self._model.metadata.target
        # Separately passed labels are aligned by position, so then every sample is retained.
        mask = np.ones(len(block.inputs), bool)
        if block.empty_mask is not None and not self._has_separate_labels:
            mask = ~block.empty_mask
        if target_encoder and not self._has_separate_labels:
            is_numeric = bool(target_encoder.scales)
            columns = {name: block.read_column(name, is_numeric) for name in target_encoder.names}
            label_frame = pd.DataFrame(columns, range(len(block.inputs)))
            mask |= label_frame.notna().any(axis=1).to_numpy()
            self.label_frames.append(label_frame[mask])
        if target_encoder and target_encoder.weight:
            weights = block.read_column(target_encoder.weight, True)
            if weights is not None:
                self.weight_blocks.append(np.asarray(weights)[mask])
        if self._model.index:
            is_file = block.index.name == "file"
            self.sample_names.extend(
                f"{self._data_name}/{name}" if is_file else f"{self._data_name}[{name}]"
                for name in block.index[mask]
            )
        fingerprints = self._model.metadata.inputs.compute_fingerprints(block.inputs, block.media)
        self.fingerprint_blocks.append(fingerprints[mask])
        self.key_blocks.append(_read_keys(block)[mask])
        return mask


def _make_label_frame(labels: Any, sample_count: int) -> pd.DataFrame:
    if isinstance(labels, str | Path):
        labels = load_array(Path(labels))
    elif (label_lists := serialise_list_cells(as_pandas(labels))) is not None:
        labels = label_lists
    return make_target_frame(np.asarray(labels), sample_count)


def _apply_sample_weights(targets: Targets, weights: np.ndarray, weights_name: str) -> Targets:
    """Return `targets` with `weights`, normalised within each class.

    The model's class weights already include the mean weight of each class.
    """
    targets = with_sample_weights(targets, weights, weights_name)
    sampling_weights = targets.get_sampling_weights(np.flatnonzero(targets.label_mask))
    targets.weights = np.ones(len(targets.label_mask))
    targets.weights[targets.label_mask] = 1 if sampling_weights is None else sampling_weights
    return targets


def _read_keys(block: InputBlock) -> np.ndarray:
    """Return each row's key from `suggest`, or "". A directory of files has no key column."""
    keys = None if block.index.name == "file" else block.read_column(KEY_COLUMN, False)
    if keys is None:
        return np.full(len(block.inputs), "", object)
    return pd.Series(keys, dtype=object).fillna("").to_numpy()


def _reject_conflicting_labels(keys: np.ndarray, targets: Targets, data_name: str) -> None:
    """Raise InputError if labelled rows with the same non-empty key have different labels."""
    mask = (keys != "") & targets.label_mask
    distinct_label_counts = pd.DataFrame(targets.values[mask]).groupby(keys[mask]).nunique()
    has_conflict = (distinct_label_counts > 1).any(axis=1)
    if has_conflict.any():
        raise InputError(
            f"{data_name} has different labels for the {KEY_COLUMN} "
            f"{format_list(has_conflict.index[has_conflict], 3)}. Keep one label for each."
        )


def _list_numeric_columns(model: Model) -> list[str]:
    """Return the numeric inputs and the regression targets of a tabular `model`."""
    preprocessor = getattr(model.metadata.inputs, "table", model.metadata.inputs)
    if not isinstance(preprocessor, TablePreprocessor):
        return []
    target_encoder = model.metadata.target
    temporal_columns = {*preprocessor.dates, *preprocessor.durations}
    names = [name for name in preprocessor.numeric_columns if name not in temporal_columns]
    return names + (target_encoder.names if target_encoder and target_encoder.scales else [])


def _join_pool(model: Model, run_directory: Path, data: Any, dialect: Any) -> Any:
    """Return a label file with keys as a frame with the pool's features, and other `data` as is."""
    input_names = model.metadata.inputs.required_columns
    target_encoder = model.metadata.target
    path = Path(data) if isinstance(data, str | Path) else None
    if not (path and path.is_file() and is_label_file(str(path))):
        return data
    if not (input_names and target_encoder):
        return data
    categorical_names = list(getattr(model.metadata.inputs, "categories", ()))
    column_names = ColumnNames(
        targets=target_encoder.names, inputs=input_names, categorical=categorical_names
    )
    spec = TargetSpec(no_label=tuple(target_encoder.no_label) or None, weight=target_encoder.weight)
    training_paths = dict.fromkeys(list_training_paths(RunDirectory(run_directory)))
    pool_files = [file for file in training_paths if file.is_file()]
    frame = read_keyed_table(
        path, pool_files, column_names, spec, validate_config(Dialect, dialect)
    )
    return data if frame is None else frame


def _has_no_columns(model: Model) -> bool:
    preprocessor = model.metadata.inputs
    return preprocessor.kind == "array" or getattr(preprocessor, "decoder", None) is not None
