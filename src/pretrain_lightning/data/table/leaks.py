"""Detects leakage under a random split: autocorrelation, repeated entities and near-duplicates."""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from pretrain_lightning.data.autocorrelation import (
    compute_correlation_threshold,
    compute_pair_correlation,
)
from pretrain_lightning.data.media import Media, hash_texts
from pretrain_lightning.data.source import DataSource, Partition, has_excess_duplicates
from pretrain_lightning.data.table.preprocessor import TableInputs
from pretrain_lightning.data.table.roles import ID_NAME_PATTERN
from pretrain_lightning.errors import format_list
from pretrain_lightning.messages import Message, Setting

_TIME_NAME_PATTERN = re.compile(r"(?i)time|date|day|week|month|year|period|step|epoch|^ts?$")
_TIME_STEP_NAME_PATTERN = re.compile(
    r"(?i)(day|week|period|step|t)([\W_]?(no|num|number|index|id))?|timestamp"
)
_BIRTH_NAME_PATTERN = re.compile(r"(?i)birth|born|\bdob\b")
_PERSON_NAME_PATTERN = re.compile(
    r"(?i)(patient|subject|participant|person|speaker|user|customer|client|student|mrn)"
    r"[\W_]?(id|no|nr|num|number|code|name|key)?"
)
_ID_VALUE_PATTERN = re.compile(r"[a-z]{0,12}[\W_]?\d+|[\da-f-]{8,}")

_MAX_ROW_COUNT = 50_000
_MAX_COLUMN_COUNT = 100
_MAX_KEY_COLUMN_COUNT = 20
_MIN_PERSON_COUNT = 5
_MIN_ID_COUNT = 8
_MIN_VALUE_COUNT = 20
_MIN_FEATURE_CORRELATION_GAP = 0.5  # Within-entity minus between-entity, median over columns.
_DUPLICATE_TARGET_CORRELATION = 0.7
_MAX_GROUP_FRACTION = 0.1
_MIN_DUPLICATE_TEXT_FRACTION = 0.01


def split_by_structure(source: DataSource) -> None:
    """Set `source.times` or `source.groups`, with a note, if a random split would leak.

    Applies only to a table that has no times, groups or test partition yet.
    """
    table = source.inputs
    has_split_keys = source.times is not None or source.groups is not None
    if not isinstance(table, TableInputs) or has_split_keys or Partition.TEST in source.partitions:
        return
    if source.label_mask.sum() >= _MIN_VALUE_COUNT and table.columns:
        _split_by_columns(source, table)
    if source.media and table.columns and source.times is None and source.groups is None:
        _split_by_text(source, source.media)


def _split_by_text(source: DataSource, media: Media) -> None:
    """Group rows with identical texts, except for very frequent texts such as the empty string."""
    keys = pd.Series(list(zip(*map(hash_texts, media.columns.values()), strict=True)))
    codes = pd.factorize(keys)[0]
    max_group_size = max(_MIN_PERSON_COUNT, _MAX_GROUP_FRACTION * len(codes))
    is_frequent = np.bincount(codes)[codes] > max_group_size
    groups = _to_group_ids(np.where(is_frequent, np.nan, codes))
    if pd.Series(groups[source.label_mask]).duplicated().mean() > _MIN_DUPLICATE_TEXT_FRACTION:
        source.groups = groups
        _add_split_note(source, f"rows with the same {format_list(media.columns)} stay together")


def _add_split_note(source: DataSource, description: str) -> None:
    hint = t"({Setting('data.split', 'random')} disables this)"
    source.notes.insert(0, Message(f"Split: {description}", hint))


def _split_by_columns(source: DataSource, table: TableInputs) -> None:
    detector = _LeakageDetector(source, table)
    time_name, time_correlation = detector.find_time_column()
    entity_name, entity_correlation = detector.find_entity_column()
    is_person = entity_name and _PERSON_NAME_PATTERN.fullmatch(entity_name)
    if time_name and not (is_person and entity_correlation > time_correlation):
        source.times = detector.columns[time_name]
        source.is_time_inferred = True
        description = f"by {time_name}, since rows that are close in time have similar targets"
        scope = entity_name and Message(
            f"later rows of a known {entity_name}.", t"For new ones, set {Setting('data.group')}."
        )
    elif entity_name:
        source.groups = _to_group_ids(detector.columns[entity_name])
        description = (
            f"rows with the same {entity_name} stay together, so the error is that for new ones"
        )
        scope = time_name and Message(
            f"rows within the range of {time_name}.", t"For later ones, set {Setting('data.time')}."
        )
    elif near_duplicates := detector.find_near_duplicates():
        varying_name, source.groups = near_duplicates
        description = f"rows that differ only in {varying_name} stay together"
        scope = None
    else:
        return
    _add_split_note(source, description)
    if scope:
        source.caveats.append(Message(t"The stated error holds for {scope}"))


class _LeakageDetector:
    """Statistical tests on the last `_MAX_ROW_COUNT` labelled, unassigned rows of a table.

    The tests compare adjacent rows. `row_indices` is an ordering of the rows, and each value i in
    `pair_starts` denotes the pair `row_indices[i]`, `row_indices[i + 1]`.
    """

    def __init__(self, source: DataSource, table: TableInputs) -> None:
        self.table = table
        self.rng = np.random.default_rng(0)
        self.input_columns = table.to_float_columns()
        self.columns = self.input_columns | table.id_columns
        is_eligible = source.label_mask & (source.partitions == Partition.UNASSIGNED)
        self.labelled_indices = np.flatnonzero(is_eligible)[-_MAX_ROW_COUNT:]
        assert source.targets
        self.targets = source.targets
        self.distinct_counts = {
            name: len(pd.unique(values[self.labelled_indices]))
            for name, values in self.columns.items()
        }

    def find_time_column(self) -> tuple[str | None, float]:
        """Return the time column with the highest target autocorrelation, and that value."""
        correlations = {}
        for name in filter(self._is_time_column, self.columns):
            row_indices = self._sort_rows(self.columns[name])
            correlations[name] = self._compute_target_correlation(
                name, row_indices, np.arange(len(row_indices) - 1)
            )
            # In panel data, a row is paired with the next row of the same series.
            series_names = [
                key_name
                for key_name in self._iterate_key_columns(min_distinct_count=2)
                if key_name != name and self._is_id_column(key_name, allow_any_discrete=True)
            ]
            for series_name in series_names[:_MAX_KEY_COLUMN_COUNT]:
                keys = np.nan_to_num(self.columns[series_name][row_indices], nan=-np.inf)
                order = np.argsort(keys, kind="stable")
                sorted_keys = keys[order]
                pair_starts = np.flatnonzero(sorted_keys[:-1] == sorted_keys[1:])
                panel_correlation = self._compute_target_correlation(
                    name, row_indices[order], pair_starts, sorted_keys
                )
                correlations[name] = max(correlations[name], panel_correlation)
        return _select_best_column(correlations)

    def find_entity_column(self) -> tuple[str | None, float]:
        """Return the column that identifies entities, and the within-entity target correlation.

        A column named like a person takes precedence, even without a significant correlation.
        """
        entity_correlations = {}
        person_correlations = {}
        for name in self._iterate_key_columns(_MIN_PERSON_COUNT):
            row_indices, pair_starts = self._pair_rows(self.columns[name])
            if len(pair_starts) < _MIN_VALUE_COUNT / 2:
                continue
            correlation = self._compute_target_correlation(name, row_indices, pair_starts)
            is_id = self._is_id_column(name)
            distinct_count = self.distinct_counts[name]
            has_person_name = _PERSON_NAME_PATTERN.fullmatch(name)
            if has_person_name and self._is_id_column(name, allow_any_discrete=True):
                person_correlations[name] = max(correlation, 1e-9)
            elif correlation and distinct_count >= (_MIN_ID_COUNT if is_id else _MIN_VALUE_COUNT):
                is_entity_id = is_id and (
                    distinct_count >= _MIN_VALUE_COUNT
                    or correlation > _DUPLICATE_TARGET_CORRELATION
                )
                if is_entity_id or self._has_similar_features(name, row_indices, pair_starts):
                    entity_correlations[name] = correlation
        return _select_best_column(person_correlations or entity_correlations)

    def find_near_duplicates(self) -> tuple[str, np.ndarray] | None:
        """Return the column whose removal creates the most duplicates, and their group ids."""
        if not 2 < len(self.input_columns) <= _MAX_COLUMN_COUNT:
            return None
        cell_hashes = np.array(
            [self._hash_cells(name, self.labelled_indices) for name in self.input_columns]
        )
        shuffled_cell_hashes = self.rng.permuted(cell_hashes, axis=1)
        row_hashes = cell_hashes.sum(0)
        shuffled_row_hashes = shuffled_cell_hashes.sum(0)
        distinct_count = len(pd.unique(row_hashes))
        min_duplicate_count = max(_MIN_VALUE_COUNT / 2, distinct_count / 20)
        duplicate_counts = {}
        for index, name in enumerate(self.input_columns):
            partial_hashes = row_hashes - cell_hashes[index]
            duplicate_count = distinct_count - len(pd.unique(partial_hashes))
            if duplicate_count < min_duplicate_count:
                continue
            baseline_hashes = shuffled_row_hashes - shuffled_cell_hashes[index]
            is_significant = has_excess_duplicates(partial_hashes, baseline_hashes)
            if is_significant and _has_small_groups(partial_hashes):
                duplicate_counts[name] = float(duplicate_count)
        varying_name, _ = _select_best_column(duplicate_counts)
        if not varying_name:
            return None
        group_hashes = sum(
            self._hash_cells(name, slice(None))
            for name in self.input_columns
            if name != varying_name
        )
        groups = pd.factorize(group_hashes)[0]
        # Independent rows can have equal features, but only duplicates also have equal targets.
        correlation = self._compute_target_correlation(varying_name, *self._pair_rows(groups))
        return (varying_name, groups) if correlation > _DUPLICATE_TARGET_CORRELATION else None

    def _is_time_column(self, name: str) -> bool:
        times = self.columns[name][self.labelled_indices]
        has_enough_values = (
            np.isnan(times).mean() < 0.05 and self.distinct_counts[name] >= _MIN_VALUE_COUNT / 2
        )
        is_excluded = name in self.table.categories or _BIRTH_NAME_PATTERN.search(name)
        if not has_enough_values or is_excluded:
            return False
        # A column named `time` or `year` may be an ordinary feature, unless it is sorted.
        steps = np.diff(times)
        is_sorted = name in self.table.id_columns or (steps >= 0).all() or (steps <= 0).all()
        is_sorted_time = is_sorted and _TIME_NAME_PATTERN.search(name)
        is_time_step = _TIME_STEP_NAME_PATTERN.fullmatch(name) and np.nanmax(times) > 31
        return bool(name in self.table.dates or is_time_step or is_sorted_time)

    def _iterate_key_columns(self, min_distinct_count: int) -> Iterator[str]:
        """Yield the columns with repeated values that are id-like or of highest cardinality."""
        names = [
            name
            for name, distinct_count in self.distinct_counts.items()
            if min_distinct_count <= distinct_count < len(self.labelled_indices)
        ]
        names.sort(key=lambda name: -self.distinct_counts[name])
        for rank, name in enumerate(names):
            if (
                rank < _MAX_KEY_COLUMN_COUNT
                or _PERSON_NAME_PATTERN.fullmatch(name)
                or self._is_id_column(name)
            ):
                yield name

    def _is_id_column(self, name: str, *, allow_any_discrete: bool = False) -> bool:
        """Return whether `name` is an id, or with `allow_any_discrete`, categorical or integer."""
        if name in self.table.id_columns or ID_NAME_PATTERN.search(name):
            return True
        if categories := self.table.categories.get(name):
            return allow_any_discrete or all(map(_ID_VALUE_PATTERN.fullmatch, categories[:200]))
        return allow_any_discrete and not (np.nan_to_num(self.columns[name]) % 1).any()

    def _sort_rows(self, keys: np.ndarray) -> np.ndarray:
        """Return the labelled row indices in the order of `keys`, excluding NaN keys."""
        # Ties are shuffled, since the file may be sorted by its target.
        has_key = ~np.isnan(keys[self.labelled_indices])
        row_indices = self.rng.permutation(self.labelled_indices[has_key])
        return row_indices[np.argsort(keys[row_indices], kind="stable")]

    def _pair_rows(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `row_indices` sorted by `keys`, and the `pair_starts` of equal keys."""
        row_indices = self._sort_rows(keys)
        return row_indices, np.flatnonzero(np.diff(keys[row_indices]) == 0)

    @cached_property
    def _centred_ranks(self) -> pd.DataFrame:
        names = list(self.input_columns)[:_MAX_COLUMN_COUNT]
        columns = {name: self.input_columns[name][self.labelled_indices] for name in names}
        ranks = pd.DataFrame(columns, self.labelled_indices).rank(pct=True)
        return (ranks - ranks.mean()).fillna(0)

    def _get_feature_ranks(self, excluded_name: str, row_indices: np.ndarray) -> np.ndarray:
        """Return the centred ranks of the inputs except `excluded_name`, as (rows, columns)."""
        ranks = self._centred_ranks
        return ranks.loc[row_indices, ranks.columns != excluded_name].to_numpy()

    def _has_similar_features(
        self, name: str, row_indices: np.ndarray, pair_starts: np.ndarray
    ) -> bool:
        """Return whether rows with the same value of `name` are similar in most other features."""
        features = self._get_feature_ranks(name, row_indices)
        # For a continuous feature, rows with adjacent values are as similar as rows with equal
        # values, so the correlation across group boundaries is subtracted.
        boundary_starts = np.setdiff1d(np.arange(len(row_indices) - 1), pair_starts)
        correlation_gaps = [
            compute_pair_correlation(column[:, None], pair_starts)
            - max(0, compute_pair_correlation(column[:, None], boundary_starts))
            for column in features.T
            if column.any()
        ]
        return bool(
            _has_small_groups(self.columns[name][row_indices])
            and len(correlation_gaps) >= 3
            and np.median(correlation_gaps) > _MIN_FEATURE_CORRELATION_GAP
        )

    def _compute_target_correlation(
        self,
        name: str,
        row_indices: np.ndarray,
        pair_starts: np.ndarray,
        group_keys: np.ndarray | None = None,
    ) -> float:
        """Return the target correlation within row pairs, or 0 if it is not significant.

        A strong feature can mask the correlation, so the result is the maximum over the targets
        and the residuals of a linear regression on the features.

        Args:
            name: Column under test, which is excluded from the regression.
            row_indices: Ordering of the rows.
            pair_starts: Position in `row_indices` of the first row of each pair.
            group_keys: Optional key for each of `row_indices`. Group means are subtracted.
        """
        targets = self.targets.values[row_indices]
        if self.targets.classes:
            targets = pd.get_dummies(targets).to_numpy(float)
        target_frame = pd.DataFrame(targets)
        targets = target_frame.fillna(target_frame.mean()).fillna(0).to_numpy()
        targets = (targets - targets.mean(0)) / (targets.std() or 1)
        features = self._get_feature_ranks(name, row_indices)
        gram = features.T @ features + 1e-6 * np.eye(features.shape[1])
        residuals = targets - features @ np.linalg.solve(gram, features.T @ targets)
        signals = [targets, residuals]
        if group_keys is not None:
            signals = [
                signal - pd.DataFrame(signal).groupby(group_keys).transform("mean").to_numpy()
                for signal in signals
            ]
        correlation = max(
            compute_pair_correlation(signal.round(9), pair_starts) for signal in signals
        )
        threshold = compute_correlation_threshold(len(pair_starts))
        return correlation * (correlation > threshold)

    def _hash_cells(self, name: str, row_indices: np.ndarray | slice) -> np.ndarray:
        """Return cell hashes. Their sum is a row hash, from which a column can be subtracted."""
        salt = np.uint64(2 * list(self.input_columns).index(name) + 1)
        values = self.input_columns[name][row_indices] + 0.0  # Normalises -0.0.
        return pd.util.hash_array(pd.util.hash_array(values) * salt)


def _has_small_groups(keys: np.ndarray) -> bool:
    return bool(pd.Series(keys).value_counts().max() <= _MAX_GROUP_FRACTION * len(keys))


def _select_best_column(scores: dict[str, float]) -> tuple[str | None, float]:
    """Return the name with the highest non-zero score and that score, or (None, 0)."""
    name = max((name for name in scores if scores[name]), key=scores.__getitem__, default=None)
    return name, scores[name] if name else 0


def _to_group_ids(keys: np.ndarray) -> np.ndarray:
    """Factorise `keys`, with a singleton group for each NaN."""
    group_ids, distinct_keys = pd.factorize(keys)
    is_missing = group_ids < 0
    return np.where(is_missing, len(distinct_keys) + np.cumsum(is_missing) - 1, group_ids)
