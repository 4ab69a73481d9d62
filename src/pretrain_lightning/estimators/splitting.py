"""A scikit-learn splitter for a `y` with missing labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

from pretrain_lightning.data.targets import mask_labels
from pretrain_lightning.errors import InputError
from pretrain_lightning.estimators.supervised import as_target_array

_UNLABELLED_STRATUM = -1


class SemiSupervisedKFold(StratifiedKFold):
    """K-fold cross-validation that distributes the labelled samples evenly over the folds.

    Pass it as `cv=` to `cross_val_score` or `GridSearchCV`. In `y`, None, NaN or "" marks an
    unlabelled sample. Classes are stratified. For regression targets and for several targets, the
    strata are the labelled and the unlabelled samples.

    Args:
        n_splits: The number of folds.
        shuffle: Whether to shuffle each stratum before it is split.
        random_state: The seed for `shuffle`.
        no_label: Additional values of `y` that mark an unlabelled sample, as in the estimator.

    Example:
        >>> y = ["a", "a", "b", "b", None, None]
        >>> [test.tolist() for _, test in SemiSupervisedKFold(2).split(np.zeros((6, 1)), y)]
        [[0, 2, 4], [1, 3, 5]]
    """

    def __init__(
        self,
        n_splits: int = 5,
        *,
        shuffle: bool = False,
        random_state: Any = None,
        no_label: Any = None,
    ) -> None:
        super().__init__(n_splits, shuffle=shuffle, random_state=random_state)
        self.no_label = no_label

    def split(self, X: Any, y: Any, groups: Any = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training indices and the test indices of each fold."""
        if y is None:
            raise InputError("SemiSupervisedKFold requires y. Without targets, use KFold.")
        markers = [] if self.no_label is None else np.ravel(self.no_label).tolist()
        targets = mask_labels(pd.DataFrame(as_target_array(y)), markers)
        label_mask = targets.notna().any(axis=1).to_numpy()
        if label_mask.sum() < self.n_splits:
            raise InputError(
                f"n_splits={self.n_splits} exceeds the {label_mask.sum()} labelled samples in y. "
                "Reduce n_splits."
            )
        strata = np.full(len(targets), _UNLABELLED_STRATUM)
        strata[label_mask] = self._compute_strata(targets[label_mask])
        return super().split(X, strata, groups)

    def _compute_strata(self, targets: pd.DataFrame) -> np.ndarray:
        """Return each labelled sample's class index, or zeros if `targets` are not classes."""
        labels = targets.iloc[:, 0].infer_objects()
        class_indices, classes = pd.factorize(labels)
        is_continuous = pd.api.types.is_float_dtype(labels) and (labels % 1 != 0).any()
        is_mostly_unique = 2 * len(classes) > len(labels)
        if targets.shape[1] > 1 or is_continuous or is_mostly_unique:
            return np.zeros(len(targets), int)
        is_stratifiable = np.bincount(class_indices).max() >= self.n_splits
        return class_indices if is_stratifiable else np.zeros(len(targets), int)
