"""Data source for in-memory or memory-mapped arrays."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from pretrain_lightning.data.array.files import load_array
from pretrain_lightning.data.array.preprocessor import ArrayPreprocessor, validate_inputs
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.data.image.pages import is_image_array
from pretrain_lightning.data.media import Media
from pretrain_lightning.data.rows import get_chunk_size
from pretrain_lightning.data.scaling import Scaling
from pretrain_lightning.data.source import (
    MAX_INPUT_COUNT,
    DataSource,
    InputSpec,
    Partition,
    Preprocessor,
    expand_partitions,
    hash_feature_blocks,
)
from pretrain_lightning.data.targets import Targets, TargetSpec
from pretrain_lightning.data.weighting import with_sample_weights
from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Message, NoteKind
from pretrain_lightning.transforms.image import is_channels_last

_PROBE_SAMPLE_COUNT = 100
_SHUFFLE_CHUNK_VALUE_COUNT = 20_000_000  # Columns are shuffled within chunks of this many values.


class ConcatenatedArrays:
    """View of several arrays, concatenated along the first axis without copying."""

    def __init__(
        self,
        arrays: Sequence[np.ndarray],
        make_preprocessor: Callable[..., ArrayPreprocessor] = ArrayPreprocessor,
    ):
        """Wrap `arrays`. `make_preprocessor` builds a preprocessor from a shape and a scaling."""
        self.arrays = arrays
        self._make_preprocessor = make_preprocessor
        self.shape = arrays[0].shape[1:] or (1,)
        self.width = math.prod(self.shape)
        if not 0 < self.width <= MAX_INPUT_COUNT:
            raise InputError(
                f"Each sample has {self.width:,} values, and the limit is 1 to "
                f"{MAX_INPUT_COUNT:,}. The first axis must be the sample axis."
            )
        for array in arrays:
            if math.prod(array.shape[1:]) != self.width:
                raise InputError(
                    f"Sample shapes {array.shape[1:]} and {self.shape} are incompatible. "
                    "Give all arrays the same shape after the first axis."
                )
        self._offsets = np.cumsum([0, *map(len, arrays)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.take_samples(np.array([index])).reshape(self.shape)

    def take_samples(self, index: np.ndarray) -> np.ndarray:
        """Return the flattened samples at `index`, with shape (samples, width)."""
        array_ids = np.searchsorted(self._offsets, index, side="right") - 1
        samples = np.empty((len(index), self.width), np.result_type(*self.arrays))
        for array_id in np.unique(array_ids):
            mask = array_ids == array_id
            array_samples = self.arrays[array_id][index[mask] - self._offsets[array_id]]
            samples[mask] = array_samples.reshape(-1, self.width)
        return samples

    def fit_preprocessor(self, index: np.ndarray, spec: InputSpec) -> ArrayPreprocessor:
        preprocessor = self._make_preprocessor(
            shape=list(self.shape),
            scaling=Scaling(units="sigmoid"),
            moves_channels=spec.spatial_axis_count == 2 and is_channels_last(self.shape),
        )
        axis_count = spec.spatial_axis_count
        position_count = math.prod(preprocessor.input_shape[-axis_count:]) if axis_count else 1
        preprocessor.scaling = Scaling.fit(
            lambda subset: preprocessor.flatten_samples(self.take_samples(index[subset])),
            len(index),
            self.width,
            spec.units,
            shape=self.shape,
            positions=position_count,
        )
        return preprocessor

    def make_sample_reader(self, preprocessor: Preprocessor) -> Callable[[np.ndarray], np.ndarray]:
        assert isinstance(preprocessor, ArrayPreprocessor)
        return lambda index: preprocessor.encode(self.take_samples(index))

    def hash_rows(self, rng: np.random.Generator | None = None) -> np.ndarray:
        # Hash as float32, since a duplicate of a sample may have been saved in that precision.
        with np.errstate(over="ignore"):
            chunks = self._iterate_chunks(max(1, _SHUFFLE_CHUNK_VALUE_COUNT // self.width))
            return np.concatenate(
                [hash_feature_blocks([chunk.astype(np.float32)], rng) for chunk in chunks]
            )

    def iterate_content(self) -> Iterator[bytes | memoryview]:
        yield repr(self.shape).encode()
        yield from (chunk.data for chunk in self._iterate_chunks(get_chunk_size(self.width)))

    def _iterate_chunks(self, chunk_size: int) -> Iterator[np.ndarray]:
        indices = np.arange(len(self))
        return (
            self.take_samples(indices[start : start + chunk_size])
            for start in range(0, len(indices), chunk_size)
        )


def spill_to_disk(chunks: Iterable[np.ndarray], name: str) -> np.ndarray:
    """Concatenate `chunks` in a memory-mapped temporary file, so they need not fit in memory.

    `name` identifies the data in error messages.
    """
    with tempfile.TemporaryFile() as file:
        first_chunk = None
        sample_count = 0
        for chunk in chunks:
            first_chunk = chunk if first_chunk is None else first_chunk
            if chunk.shape[1:] != first_chunk.shape[1:]:
                raise InputError(
                    f"Samples differ in shape in {name}: {first_chunk.shape[1:]} and "
                    f"{chunk.shape[1:]}. Resize or pad them to one shape."
                )
            file.write(chunk.astype(first_chunk.dtype, copy=False).tobytes())
            sample_count += len(chunk)
        if first_chunk is None or not sample_count:
            raise InputError(f"{name} has no samples. Pass at least one sample.")
        file.flush()
        return np.memmap(file, first_chunk.dtype, "r", shape=(sample_count, *first_chunk.shape[1:]))


def make_target_frame(values: np.ndarray | None, sample_count: int) -> pd.DataFrame:
    """Return a frame with one column per target, or no columns if `values` is None."""
    if values is None:
        return pd.DataFrame(index=range(sample_count))
    if values.shape[:1] != (sample_count,):
        raise InputError(
            f"The target has shape {values.shape}, but there are {sample_count:,} samples. Pass "
            "one target per sample."
        )
    columns = values.reshape(sample_count, -1)
    if values.dtype.kind in "SU":
        frame = pd.DataFrame(columns.astype(str), dtype=object).replace({"": None})
    elif values.dtype.kind == "O":
        frame = pd.DataFrame(columns).infer_objects()
    elif values.dtype.kind in "biu":
        frame = pd.DataFrame(columns).astype("UInt64" if values.dtype == np.uint64 else "Int64")
    else:
        frame = pd.DataFrame(validate_inputs(columns, "The target").astype(np.float64))
    is_multi_target = frame.shape[1] > 1
    return frame.rename(columns=lambda index: f"target{index + 1}" if is_multi_target else "target")


def concatenate_targets(
    file_labels: Iterable[tuple[np.ndarray | None, int]], spec: TargetSpec
) -> Targets | None:
    """Build `Targets` from a (labels or None, sample count) pair for each file."""
    frame = pd.concat(
        [make_target_frame(*labels_and_count) for labels_and_count in file_labels],
        ignore_index=True,
    )
    return Targets.from_frame(frame, spec) if frame.shape[1] else None


def make_array_source(
    name: str,
    partition_arrays: Sequence[tuple[Partition, np.ndarray, np.ndarray | None]],
    target: TargetSpec = TargetSpec(),  # noqa: B008 - it is frozen
    make_preprocessor: Callable[..., ArrayPreprocessor] = ArrayPreprocessor,
) -> DataSource:
    """Build a data source from a (partition, inputs, targets or None) tuple for each file."""
    inputs = ConcatenatedArrays([x for _, x, _ in partition_arrays], make_preprocessor)
    targets = concatenate_targets(((y, len(x)) for _, x, y in partition_arrays), target)
    partitions = expand_partitions((partition, len(x)) for partition, x, _ in partition_arrays)
    shape = "×".join(map(str, inputs.shape))
    note = Message(f"Inputs: {shape} numbers in each row", kind=NoteKind.INPUT_FORMAT)
    source = DataSource(name, inputs, targets, partitions, notes=[note])
    probe_step = 1 + len(inputs) // _PROBE_SAMPLE_COUNT
    if all(is_image_array(inputs[index]) for index in range(0, len(inputs), probe_step)):
        source.media = Media({"": inputs}, range(len(inputs)), ImageDecoder())  # type: ignore[dict-item]
    return source


def read_arrays(
    files: dict[Partition, Path], key: str | None, target: str | None, spec: TargetSpec
) -> DataSource:
    """Read a data source from .npy or .npz files.

    Args:
        files: The file of each partition.
        key: The name of the input array in an .npz file.
        target: The name of the target array in each .npz file, or the path of an .npy file.
        spec: The target settings.
    """
    partition_arrays = []
    is_target_key = target is not None and Path(target).suffix != ".npy"
    for partition, path in files.items():
        x = load_array(path, key, excluded_key=target)
        if x.ndim and not len(x):
            raise InputError(
                f"{path} has no rows: its shape is {x.shape}. Save at least one sample."
            )
        ConcatenatedArrays([x])  # Validate the sample size before reading the whole array.
        y = (
            _load_companion_array(path, partition, target)
            if target and partition != Partition.TRAIN
            else None
        )
        partition_arrays.append((partition, validate_inputs(x, str(path)), y))
    make_preprocessor = partial(
        ArrayPreprocessor, key=key, target_key=target if is_target_key else None
    )
    source = make_array_source(
        files[Partition.UNASSIGNED].name, partition_arrays, spec, make_preprocessor
    )
    if spec.weight and source.targets:
        file_weights = [
            np.ones(len(x))
            if y is None
            else _load_companion_array(path, partition, spec.weight).ravel()
            for path, (partition, x, y) in zip(files.values(), partition_arrays, strict=True)
        ]
        weights = validate_inputs(np.concatenate(file_weights), "data.weight").astype(float)
        source.targets = with_sample_weights(source.targets, weights, "data.weight")
    return source


def _load_companion_array(path: Path, partition: Partition, name: str) -> np.ndarray:
    """Load the target or weight array `name` that belongs to the input file `path`."""
    if Path(name).suffix != ".npy" and path.suffix == ".npz":
        return load_array(path, name)
    if partition != Partition.UNASSIGNED:
        raise InputError(
            f"{path} must be an .npz file that also contains the array {Path(name).stem}."
        )
    return load_array(Path(name))
