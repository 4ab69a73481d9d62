"""The unsplit data source, and the interfaces that every input type implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pandas as pd
import xxhash
from pydantic import BaseModel

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.media import Media
from pretrain_lightning.data.scaling import Scaling, VisibleUnitsName
from pretrain_lightning.data.targets import Targets
from pretrain_lightning.files import fingerprint_chunks
from pretrain_lightning.transforms.modalities import Modality, TabularModality

MAX_INPUT_COUNT = 200_000
"""Maximum number of network inputs: values per array sample, or encoded table columns."""

_MIN_DISTINCT_COUNT = 50
_MAX_DUPLICATION_FACTOR = 20
_TIME_PERIOD_COUNT = 4
_FINGERPRINT_BIT_MASK = np.uint32(0xFFFF_F800)


class Partition(IntEnum):
    """Split assignment of a sample."""

    UNASSIGNED = 0
    """Samples that `split_source` assigns."""
    TRAIN = 1
    """Training samples. In a `DataSource`, the samples of `data.unlabelled`."""
    VALIDATION = 2
    TEST = 3
    UNUSED = 4


def expand_partitions(sizes: Iterable[tuple[Partition, int]]) -> np.ndarray:
    """Return each sample's partition, from consecutive (partition, sample count) pairs."""
    return np.concatenate([np.full(size, partition, np.int8) for partition, size in sizes])


class InputSpec(NamedTuple):
    """Input requirements of the first layer."""

    units: VisibleUnitsName = "auto"
    spatial_axis_count: int = 0
    """Number of axes that a convolution operates on."""
    use_embedding: bool = False
    """Whether numeric table columns also get a piecewise-linear embedding."""
    is_baseline: bool = False
    """Whether the model is a baseline, which uses backbone features without corpus features."""


class InputBlock(NamedTuple):
    """Block of samples for inference."""

    inputs: Any
    """Samples. A preprocessor yields float32 of shape (samples, width)."""
    index: pd.Index
    """DataFrame index, integer positions, or file names."""
    read_column: Callable[[str, bool], Any] = lambda name, numeric: None
    """Function that returns another column, such as the target, as numbers or text, or None."""
    media: Sequence[Sequence[Any]] = ()
    """Texts or images that a backbone encoded, with one sequence per column."""
    empty_mask: np.ndarray | None = None
    """Mask of the samples without any value, including repeated headers, or None."""


class Preprocessor(BaseModel, ABC):
    """Fitted transform from raw samples to network inputs, which is stored with a model."""

    is_sparse: ClassVar[bool] = False
    """Whether encoded samples are much larger than raw samples, and so are never cached."""

    @property
    @abstractmethod
    def input_shape(self) -> list[int]: ...

    @property
    def width(self) -> int:
        return math.prod(self.input_shape)

    @property
    @abstractmethod
    def units(self) -> str:
        """Name of the visible unit type for the encoded samples."""

    @abstractmethod
    def read_blocks(self, samples: Any, dialect: Dialect) -> Iterator[InputBlock]:
        """Encode `samples`, in memory or at a path, in one or more blocks of bounded size."""

    @abstractmethod
    def decode(self, inputs: np.ndarray) -> Any:
        """Convert the encoded `inputs` back to the original representation."""

    def get_input_scaling(self) -> Scaling:
        """Return the scaling that an exported network must apply. The default is the identity."""
        return Scaling(units="sigmoid").pad_to_width(0, self.width)

    @abstractmethod
    def describe_inputs(self) -> str:
        """Return a description of the inputs of an exported network."""

    @property
    def input_columns(self) -> list[int] | None:
        """Index of the source column of each input, or None if the data is not a table."""
        return None

    def make_modality(self, shape: Sequence[int]) -> Modality:
        """Return the modality that corrupts encoded samples of the network input `shape`."""
        return TabularModality([self.width], self.input_columns)

    @property
    def required_columns(self) -> list[str]:
        """Names of the columns that an input table must have."""
        return []

    def compute_fingerprints(
        self, inputs: np.ndarray, media: Iterable[Sequence[Any]]
    ) -> np.ndarray:
        """Hash each encoded sample, excluding the low bits, which may differ between machines."""
        return hash_feature_blocks(
            [(inputs.view(np.uint32) & _FINGERPRINT_BIT_MASK).view(np.float32)], None
        )

    def read_file_labels(self, path: Path) -> np.ndarray | None:
        """Return all labels in `path`, for formats whose labels are not read per block."""
        return None


class RawInputs(Protocol):
    """Inputs in their original units."""

    shape: tuple[int, ...]
    """Upper bound on the shape of an encoded sample."""

    def fit_preprocessor(self, index: np.ndarray, spec: InputSpec) -> Preprocessor:
        """Return a preprocessor that is fitted only on the samples at `index`."""

    def make_sample_reader(self, preprocessor: Preprocessor) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from indices to float32 of shape (samples, preprocessor.width)."""

    def hash_rows(self, rng: np.random.Generator | None = None) -> np.ndarray:
        """Hash each sample. With `rng`, first shuffle each column independently."""

    def iterate_content(self) -> Iterator[bytes | memoryview]:
        """Yield bytes that change whenever the inputs change."""


def hash_feature_blocks(
    blocks: Sequence[np.ndarray], rng: np.random.Generator | None
) -> np.ndarray:
    """Hash each sample of the horizontally stacked float32 `blocks`.

    With `rng`, first shuffle each column independently.
    """
    samples = np.nan_to_num(np.hstack(blocks), copy=False, nan=-1e-38) + np.float32(0)
    samples = np.ascontiguousarray(rng.permuted(samples, axis=0) if rng else samples)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, samples), np.uint64, len(samples))


def has_excess_duplicates(hashes: np.ndarray, shuffled_hashes: np.ndarray) -> bool:
    """Return whether `hashes` repeat more than `shuffled_hashes`, from column-shuffled samples."""
    distinct_count = len(pd.unique(hashes))
    expected_count = len(pd.unique(shuffled_hashes))
    if len(hashes) - distinct_count > 2 * (len(hashes) - expected_count):
        return True
    # If most samples collide by chance, duplication shows as too few distinct samples.
    is_varied = distinct_count >= max(_MIN_DISTINCT_COUNT, len(hashes) / _MAX_DUPLICATION_FACTOR)
    return is_varied and distinct_count < min(
        0.85 * expected_count, expected_count - 3 * math.sqrt(expected_count)
    )


@dataclass
class DataSource:
    """Unsplit data set, which is independent of the seed."""

    name: str
    inputs: RawInputs
    targets: Targets | None
    partitions: np.ndarray
    groups: np.ndarray | None = None
    """Group id of each sample, or −1. A group never spans two splits."""
    times: np.ndarray | None = None
    """Time of each sample, or NaN. The latest samples are held out."""
    is_time_inferred: bool = False
    """Whether `times` were inferred, so the final model must also train on the latest samples."""
    notes: list[str] = field(default_factory=list)
    """Notes on how the files were parsed."""
    caveats: list[str] = field(default_factory=list)
    """Limitations of the reported error, which are displayed with it."""
    suggested_partitions: frozenset[Partition] = frozenset()
    """Partitions with labels from a `suggest` file, which are not a random sample."""
    is_named_dataset: bool = False
    """Whether this is a named data set, which keeps its published split and has no notes."""
    media: Media | None = None
    """Texts or images of the samples, if any."""
    teacher: RawInputs | None = None
    """Teacher features, which are distillation targets and not network inputs."""
    checkpoints: dict[str, str] = field(default_factory=dict)
    """Resolved values of the `backbone` and `teacher` settings."""

    def __len__(self) -> int:
        return len(self.partitions)

    @cached_property
    def label_mask(self) -> np.ndarray:
        return self.targets.label_mask if self.targets else np.zeros(len(self), bool)

    @cached_property
    def digest(self) -> str:
        """Fingerprint of the parsed content, which is independent of the file format."""
        return fingerprint_chunks(self._iterate_content())

    def _iterate_content(self) -> Iterator[Buffer]:
        yield from self.inputs.iterate_content()
        targets = self.targets.values if self.targets else None
        for array in (self.partitions, self.groups, self.times, targets):
            yield b"-" if array is None else array.tobytes()
        if self.targets:
            yield repr(self.targets.classes or self.targets.labels).encode()
            for weights in (self.targets.weights, self.targets.class_weights):
                yield b"" if weights is None else weights.tobytes()
        if self.suggested_partitions:
            yield bytes(sorted(self.suggested_partitions))

    @cached_property
    def first_duplicate_indices(self) -> np.ndarray | None:
        """Index of the first sample with the same inputs, per sample. None without duplicates.

        Samples that repeat by chance, because few values are possible, are not duplicates.
        """
        if self.is_named_dataset:
            return None
        hashes = self.inputs.hash_rows()
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        if len(first_indices) == len(self):
            return None
        shuffled_hashes = self.inputs.hash_rows(np.random.default_rng(0))
        return first_indices[inverse] if has_excess_duplicates(hashes, shuffled_hashes) else None

    def get_cluster_ids(self, index: np.ndarray) -> np.ndarray:
        """Return cluster ids from 0 for the samples at `index`. Dependent samples share an id.

        A cluster is a group, a set of duplicates, or a time period.
        """
        if self.times is not None:
            ranks = pd.Series(self.times[index]).rank(method="min", na_option="top").to_numpy()
            return pd.factorize((ranks - 1) * _TIME_PERIOD_COUNT // len(index), sort=True)[0]
        nodes = np.arange(len(index))
        neighbours = []
        for keys in (self.groups, self.first_duplicate_indices):
            if keys is not None:
                _, first_indices, inverse = np.unique(
                    keys[index], return_index=True, return_inverse=True
                )
                neighbours.append(np.where(keys[index] < 0, nodes, first_indices[inverse]))
        if not neighbours:
            return nodes
        from scipy.sparse import coo_matrix, csgraph  # Deferred: slow to import.

        edges = np.tile(nodes, len(neighbours) + 1), np.concatenate([nodes, *neighbours])
        adjacency = coo_matrix((np.ones(len(edges[0])), edges))
        return csgraph.connected_components(adjacency, directed=False)[1]

    def format_summary(self) -> list[str]:
        unlabelled_count = len(self) - int(self.label_mask.sum())
        headline = f"{self.name}: {len(self):,} rows"
        if self.is_named_dataset:
            return [headline]
        if (self.partitions != self.partitions[0]).any():
            headline += " with the other files"
        if self.targets is None:
            return [headline, "No target: the run only pretrains.", *self.notes]
        if unlabelled_count:
            headline += f", of which {unlabelled_count:,} have no label"
        is_weighted = self.targets.get_error_weights(np.flatnonzero(self.label_mask)) is not None
        lines = [headline, self.targets.format_summary()]
        if is_weighted:
            lines.append("Weights: they apply to training, and to the stated error")
        return [*lines, *self.notes, *self.caveats]
