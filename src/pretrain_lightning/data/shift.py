"""Test for sampling bias between the labelled and the unlabelled samples."""

import numpy as np

from pretrain_lightning.data.components import compute_principal_components
from pretrain_lightning.data.features.source import get_table
from pretrain_lightning.data.source import DataSource, InputSpec, Partition
from pretrain_lightning.errors import format_list

_MAX_SAMPLE_COUNT = 2_000
_MAX_VALUE_COUNT = 4_000_000
_MIN_SAMPLE_COUNT = 10
_COMPONENT_COUNT = 10
_ALPHA = 0.001
_MIN_KS_DISTANCE = 0.1  # Smaller distances may be significant, but are negligible.


def draw_comparison_samples(
    labelled: np.ndarray, unlabelled: np.ndarray, max_count: int = _MAX_SAMPLE_COUNT
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return sorted random subsets of the `labelled` and `unlabelled` indices, to test for bias.

    A subset has at most `max_count` indices. Return None if either group is too small to test.
    """
    if min(len(labelled), len(unlabelled)) < _MIN_SAMPLE_COUNT:
        return None
    generator = np.random.default_rng(0)
    unlabelled = np.sort(generator.permutation(unlabelled)[:max_count])
    labelled = np.sort(generator.permutation(labelled)[:max_count])
    return labelled, unlabelled


def add_sampling_bias_caveat(source: DataSource) -> None:
    """Add a caveat to `source` if a Kolmogorov–Smirnov test detects biased labelling."""
    train_mask = source.partitions <= Partition.TRAIN
    samples = draw_comparison_samples(
        np.flatnonzero(train_mask & source.label_mask),
        np.flatnonzero(train_mask & ~source.label_mask),
        min(_MAX_SAMPLE_COUNT, max(100, _MAX_VALUE_COUNT // int(np.prod(source.inputs.shape)))),
    )
    if samples is None:
        return
    labelled, unlabelled = samples
    names, values = _extract_columns(source, np.concatenate([labelled, unlabelled]))
    # Critical value of the test, with a Bonferroni correction for the number of columns.
    size_factor = 1 / len(labelled) + 1 / len(unlabelled)
    critical_value = np.sqrt(np.log(2 * len(values) / _ALPHA) / 2 * size_factor)
    threshold = max(critical_value, _MIN_KS_DISTANCE)
    labelled_count = len(labelled)
    distances = np.array(
        [
            _compute_ks_distance(column[:labelled_count], column[labelled_count:])
            for column in values
        ]
    )
    shifted_columns = [index for index in np.argsort(-distances) if distances[index] > threshold]
    if shifted_columns:
        shifted_names = [names[index] for index in shifted_columns] if names else []
        location = f" in {format_list(shifted_names, 3)}" if names else ""
        source.caveats.append(
            f"The labelled rows differ from the unlabelled ones{location}. The stated error holds "
            "only for rows like the labelled ones."
        )


def _extract_columns(source: DataSource, index: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return names and values (columns, samples) of a table, or unnamed principal components."""
    inputs = source.inputs
    if table := get_table(inputs):
        columns = table.to_float_columns()
        values = np.array([column[index] for column in columns.values()])
        return list(columns), np.nan_to_num(values, nan=-np.inf)
    preprocessor = inputs.fit_preprocessor(index, InputSpec(is_baseline=True))
    features = inputs.make_sample_reader(preprocessor)(index)
    return [], compute_principal_components(features, _COMPONENT_COUNT).T.round(4)


def _compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the maximum distance between the empirical CDFs of `first` and `second`."""
    pooled = np.concatenate([first, second])
    first_cdf, second_cdf = (
        np.searchsorted(np.sort(x), pooled, "right") / len(x) for x in (first, second)
    )
    return float(np.abs(first_cdf - second_cdf).max())
