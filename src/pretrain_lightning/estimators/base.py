"""The estimators' base class, and the unsupervised `Pretrainer`."""

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pretrain_lightning.data.array.source import make_array_source
from pretrain_lightning.data.frames import as_pandas
from pretrain_lightning.data.media import as_list
from pretrain_lightning.data.scaling import looks_like_pixels
from pretrain_lightning.data.shift import add_sampling_bias_caveat
from pretrain_lightning.data.source import DataSource, Partition
from pretrain_lightning.data.splits import SplitSpec
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.source import ColumnSpec, make_table_source
from pretrain_lightning.errors import InputError, validate_config
from pretrain_lightning.estimators.error_messages import (
    format_errors_for_estimator,
    format_for_estimator,
)
from pretrain_lightning.estimators.lists import are_paths, make_list_source
from pretrain_lightning.files import atomic_path
from pretrain_lightning.messages import NoteKind, has_kind
from pretrain_lightning.semisupervised.settings import FinetuneSpec
from pretrain_lightning.training.auto_settings import MIN_HOLDOUT_LABEL_COUNT
from pretrain_lightning.training.fit import fit
from pretrain_lightning.training.model_spec import ModelSpec
from pretrain_lightning.training.schedule import make_schedule
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.training.stages.progress import ProgressDisplay


@dataclass(repr=False, eq=False)
class Estimator(BaseEstimator):
    """The common parameters, input validation and training. See `PretrainedClassifier`."""

    schedule: Any = "auto"
    _: KW_ONLY
    backbone: Any = "auto"
    teacher: Any = None
    text_prefix: str | None = None
    hidden: Any = "auto"
    activation: str = "auto"
    pretrain_epochs: Any = "auto"
    batch_size: Any = "auto"
    categorical: Any = None
    device: str = "auto"
    random_state: Any = 0
    verbose: bool = False

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model to the new or empty directory `folder`, for `load` and the commands."""
        check_is_fitted(self)
        path = Path(folder)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists already. Choose a new or an empty directory.")
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path, durable=False) as temporary_directory:
            temporary_directory.mkdir()
            self.model_.write_files(temporary_directory)

    @format_errors_for_estimator()
    def suggest(self, X: Any, count: int = 50) -> np.ndarray:
        """Return the indices in `X` of `count` samples to label next, the most informative first.

        Duplicates and samples that were labelled in `fit` are excluded.
        """
        inputs = self._validate_inputs(X, reset=False)
        return self.model_.suggest(inputs, count)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _validate_inputs(self, X: Any, *, reset: bool) -> Any:
        """Return `X` as a list, a DataFrame or an array.

        A DataFrame retains its text columns, and its columns are matched by name.

        Args:
            X: The inputs of a public method.
            reset: Whether to record the input format, as in `fit`, instead of checking it.
        """
        if not reset:
            check_is_fitted(self)
        X = as_pandas(X)
        is_frame = isinstance(X, pd.DataFrame)
        feature_names = list(getattr(self, "feature_names_in_", ()))
        if not reset and is_frame and feature_names and set(X) == set(feature_names):
            X = X[feature_names]
        if isinstance(X, str | PathLike | Image.Image):
            raise InputError("X is one text, path or image. Pass a list of them, as in [X].")
        if media_list := as_list(X):
            return self._validate_list(media_list[0], reset=reset)
        if reset:
            self._expects_paths = False
            self._column_labels = X.columns if is_frame else None
        has_text = isinstance(X, list | np.ndarray) and any(
            isinstance(value, str) for value in np.ravel(X[:1])
        )
        if is_frame or has_text:
            frame = pd.DataFrame(validate_data(self, X, reset=reset, skip_check_array=True))
            is_named = reset or (is_frame and self._matches_by_name(X.columns))
            return frame if is_named else self._label_columns(frame)
        array = validate_data(self, X, reset=reset, ensure_all_finite="allow-nan", allow_nd=True)
        if getattr(self, "_column_labels", None) is None or array.ndim != 2:
            return array
        return self._label_columns(pd.DataFrame(array))

    def _validate_list(self, samples: list[Any], *, reset: bool) -> list[Any]:
        """Return `samples`, with strings converted to paths if `fit` received paths."""
        if reset:
            self._expects_paths = are_paths(samples)
            for name in vars(self).keys() & {"n_features_in_", "feature_names_in_"}:
                delattr(self, name)
        return [
            Path(sample) if self._expects_paths and isinstance(sample, str) else sample
            for sample in samples
        ]

    def _matches_by_name(self, columns: pd.Index) -> bool:
        """Return whether `columns` are matched to those of `fit` by name, and not by position."""
        if all(isinstance(name, str) for name in columns):
            return hasattr(self, "feature_names_in_")
        if (labels := getattr(self, "_column_labels", None)) is None:
            return False
        return set(columns) == set(labels) or not columns.equals(pd.RangeIndex(len(columns)))

    def _label_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` with the column labels that the same positions had in `fit`."""
        labels = getattr(self, "_column_labels", None)
        return frame.set_axis(range(frame.shape[1]) if labels is None else labels, axis="columns")

    def _make_source(self, X: Any) -> DataSource:
        """Return `X` as a source of texts, images, arrays or table rows, without targets."""
        inputs = self._validate_inputs(X, reset=True)
        if isinstance(inputs, list):
            return make_list_source(inputs)
        categorical_names = self._list_categorical_columns()
        is_numeric_array = isinstance(inputs, np.ndarray) and not categorical_names
        if is_numeric_array and (inputs.ndim > 2 or looks_like_pixels(inputs)):
            return make_array_source("X", [(Partition.UNASSIGNED, inputs, None)])
        frame = pd.DataFrame(inputs)
        if frame.empty:
            raise InputError(f"X has the shape {frame.shape}. It needs rows and columns.")
        categorical_names = [*frame.select_dtypes("category").columns, *categorical_names]
        # An array's columns are identified by position, so none of them may be dropped.
        is_positional = frame.columns.equals(pd.RangeIndex(frame.shape[1]))
        column_spec = ColumnSpec(
            columns=tuple(map(str, frame)) if is_positional else (),
            categorical=tuple(map(str, categorical_names)),
        )
        cells = replace(Cells.from_frame(frame), origin="X")
        return make_table_source("X", {Partition.UNASSIGNED: cells}, column_spec)

    def _list_categorical_columns(self) -> list[Any]:
        if self.categorical is None:
            return []
        return [self.categorical] if np.isscalar(self.categorical) else list(self.categorical)

    def _make_spec(self, source: DataSource, finetune: FinetuneSpec) -> Spec:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        hidden = self.hidden if isinstance(self.hidden, str) else list(self.hidden)
        settings = {
            "seed": int(seed),
            "batch_size": self.batch_size,
            "split": SplitSpec(val_fraction=_get_calibration_fraction(source), test_fraction=0),
            "model": validate_config(ModelSpec, {"hidden": hidden, "activation": self.activation}),
            "schedule": make_schedule(self.schedule, epochs=self.pretrain_epochs),
            "finetune": finetune,
            "trainer": {"accelerator": self.device},
        }
        return validate_config(Spec, settings)

    def _fit_source(self, source: DataSource, finetune: FinetuneSpec) -> None:
        """Train on `source`, set `model_` and `notes_`, and warn of excluded columns."""
        spec = self._make_spec(source, finetune)
        progress = partial(ProgressDisplay, type(self).__name__) if self.verbose else None
        backbone_name = str(self.backbone or "none")  # Either argument may be a Path.
        teacher_name = str(self.teacher or "none")
        checkpoint_spec = spec.make_checkpoint_spec(backbone_name, teacher_name)
        checkpoint_spec.with_text_prefix(self.text_prefix).attach_features(source)
        add_sampling_bias_caveat(source)
        self.model_ = fit(source, spec, progress=progress)
        unique_notes = dict.fromkeys(source.format_summary() + self.model_.metadata.caveats)
        self.notes_ = [format_for_estimator(note) for note in unique_notes]
        for note in source.notes:
            if has_kind(note, NoteKind.EXCLUDED_DATA):
                hint = "Drop such a column from X, convert it, or list it in categorical="
                warnings.warn(f"{format_for_estimator(note)}. {hint}.", stacklevel=2)


def _get_calibration_fraction(source: DataSource) -> float:
    """Return the fraction of labels held out for calibration, or 0 to use cross-validation."""
    label_count = int(source.label_mask.sum())
    return min(0.05, 1_000 / label_count) if label_count >= MIN_HOLDOUT_LABEL_COUNT else 0


class Pretrainer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """A transformer that pretrains without labels, and outputs the top layer's features.

    The arguments are those of `PretrainedClassifier` that do not concern labels.

    Example:
        >>> Pretrainer(hidden=[8]).fit_transform(np.random.rand(50, 20)).shape
        (50, 8)
    """

    @format_errors_for_estimator()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Pretrain on the samples in `X`. `y` is ignored."""
        if not make_schedule(self.schedule).steps:
            raise InputError(
                "A Pretrainer needs a schedule with at least one step, not "
                f"schedule={self.schedule!r}."
            )
        self._fit_source(self._make_source(X), FinetuneSpec(epochs=0))
        self._n_features_out = int(np.prod(self.model_.stack[-1].output_shape))
        return self

    @format_errors_for_estimator()
    def transform(self, X: Any) -> np.ndarray:
        """Return float32 features of shape (samples, features)."""
        inputs = self._validate_inputs(X, reset=False)
        return self.model_.encode(inputs, include_empty=True).to_numpy(copy=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
