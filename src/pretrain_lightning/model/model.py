"""The in-memory trained model and its inference methods."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.features.preprocessor import FeaturePreprocessor
from pretrain_lightning.data.frames import as_pandas
from pretrain_lightning.data.image.files import as_images
from pretrain_lightning.data.rows import get_chunk_size
from pretrain_lightning.data.source import InputBlock
from pretrain_lightning.data.text.documents import TextPreprocessor
from pretrain_lightning.errors import InputError, validate_config
from pretrain_lightning.evaluation.evaluator import Evaluator
from pretrain_lightning.evaluation.index import INDEX_FILE, FeatureIndex, HashIndex
from pretrain_lightning.files import STDIN
from pretrain_lightning.messages import Setting
from pretrain_lightning.model import export, predictions, storage, suggestions
from pretrain_lightning.nn import boltzmann
from pretrain_lightning.nn.network import TrainedModule, get_networks, get_stack
from pretrain_lightning.nn.sampling import RandomGenerator, derive_seed
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.weights import LABELLED_FILE, MODEL_FILE, PRETRAINED_FILE

_DIVERGENCE_THRESHOLD = 1_000  # Bound on the magnitude of a generated input, after scaling.
_MAX_SAMPLE_COUNT = 100_000
# Batches are padded to this size, so that the same kernel computes every sample. A sample's output
# is then bitwise independent of the rest of its batch.
_INFERENCE_BATCH_SIZE = 256


@dataclass
class TrainingRecord:
    """The training history of a model, and its metrics on the held-out samples."""

    stages: list[Any]
    filters: dict[str, Tensor] = field(default_factory=dict)
    best_epoch: int | None = None
    metric: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0

    def with_evaluation(self, evaluator: Evaluator, seconds: float) -> TrainingRecord:
        """Return a copy with the results of `evaluator`, and `seconds` plus the stages' time."""
        return replace(
            self,
            seconds=seconds + sum(stage.seconds for stage in self.stages),
            metric=evaluator.metric,
            metrics=evaluator.metrics,
            details=evaluator.details,
        )


class Model:
    """A trained network with its input preprocessor and target encoder.

    The parameter `rows` accepts a DataFrame, an array, a list of texts or images, or the path of a
    file or directory. Methods return a DataFrame with one row per input row, in the same order.
    The output for an empty row or a repeated header is all NaN, unless `include_empty` is set. The
    keywords `decimal`, `encoding` and `sheet` resolve an ambiguous file format.
    """

    def __init__(
        self,
        metadata: storage.ModelMetadata,
        module: TrainedModule,
        pretrained_stack: Stack | None = None,
        index: HashIndex | FeatureIndex | None = None,
        record: TrainingRecord | None = None,
        labelled_fingerprints: np.ndarray | None = None,
    ) -> None:
        self.metadata = metadata
        self.module = module.requires_grad_(False)
        self.pretrained_stack = pretrained_stack and pretrained_stack.requires_grad_(False)
        """The layers before fine-tuning. Fine-tuned layers no longer reconstruct their inputs."""
        self.index = index
        self.record = record
        self.labelled_fingerprints = labelled_fingerprints
        """Sorted fingerprints of the labelled training samples. None before format 3."""

    @property
    def stack(self) -> Stack:
        return get_stack(self.module)

    @property
    def pretrained(self) -> Stack:
        if self.pretrained_stack is None:
            raise InputError(
                "This model was not pretrained.",
                t"Train with a pretraining schedule, such as {Setting('schedule', 'ds')}.",
            )
        return self.pretrained_stack

    def write_files(self, directory: Path) -> None:
        """Write the model to `directory`. `MODEL_FILE` is last, so it implies the other files."""
        if self.index:
            self.index.save(directory / INDEX_FILE)
        if self.labelled_fingerprints is not None and len(self.labelled_fingerprints):
            storage.save_fingerprints(directory / LABELLED_FILE, self.labelled_fingerprints)
        if self.pretrained_stack:
            stack_metadata = self.metadata.model_copy(update={"target": None})
            storage.save_module(directory / PRETRAINED_FILE, self.pretrained_stack, stack_metadata)
        storage.save_module(directory / MODEL_FILE, self.module, self.metadata)

    def read_blocks(self, rows: Any, dialect: dict[str, str]) -> Iterator[InputBlock]:
        """Read `rows` with the file options in `dialect`, as blocks of preprocessed inputs."""
        if isinstance(rows, str | PathLike):
            rows = Path(rows)
            if rows != STDIN and not rows.exists():
                raise InputError(f"{rows} does not exist. Check the path.")
        return self.metadata.inputs.read_blocks(as_pandas(rows), validate_config(Dialect, dialect))

    def predict(
        self,
        rows: Any,
        *,
        interval: float | None = None,
        include_empty: bool = False,
        **dialect: str,
    ) -> pd.DataFrame:
        """Return `prediction` and `probability_<label>`, or values in the target's units.

        In regression, `interval` is a coverage level such as 0.9. It adds the columns `low` and
        `high`, which contain that fraction of the true values.
        """
        return pd.concat(
            self.predict_blocks(rows, interval=interval, include_empty=include_empty, **dialect)
        )

    def encode(
        self,
        rows: Any,
        layer: int | None = None,
        *,
        pretrained: bool = False,
        include_empty: bool = False,
        **dialect: str,
    ) -> pd.DataFrame:
        """Return the features of `layer`, counted from 1. The default is the top layer.

        The weights are the fine-tuned ones, if any, or with `pretrained` those before fine-tuning.
        `layer=0` returns the network's inputs, such as the features of a backbone.
        """
        return pd.concat(
            self.encode_blocks(
                rows, layer, pretrained=pretrained, include_empty=include_empty, **dialect
            )
        )

    def score(self, rows: Any, *, include_empty: bool = False, **dialect: str) -> pd.DataFrame:
        """Return `reconstruction_error` and `free_energy`. Both are high for outliers."""
        return pd.concat(self.score_blocks(rows, include_empty=include_empty, **dialect))

    def suggest(self, rows: Any, count: int = 50, **dialect: str) -> np.ndarray:
        """Return the indices of `count` samples to label next, the most informative first.

        Duplicates are excluded, as are samples that were labelled in training or are in `rows`.
        """
        target = self.metadata.target
        return self.choose_samples(rows, count, target.names if target else [], dialect).indices

    def choose_samples(
        self, rows: Any, count: int, target_names: Sequence[str], dialect: dict[str, str]
    ) -> suggestions.Suggestions:
        """Select samples as `suggest` does. A value in a column of `target_names` is a label."""
        max_count = suggestions.MAX_SUGGESTION_COUNT
        if not (isinstance(count, Integral) and 1 <= count <= max_count):
            raise InputError(f"count must be an integer from 1 to {max_count:,}, not {count}.")
        if self.labelled_fingerprints is None and self.metadata.target:
            warnings.warn(
                f"This model has no {LABELLED_FILE}, so only a target value in the pool marks a "
                "sample as labelled. Retrain it to exclude its labelled training samples too.",
                stacklevel=1,
            )
        file_names: list[str] = []

        def iterate_pool_blocks() -> Iterator[suggestions.PoolBlock]:
            for block in self.read_blocks(rows, dialect):
                if block.index.name == "file":
                    file_names.extend(block.index)
                fingerprints = self.metadata.inputs.compute_fingerprints(block.inputs, block.media)
                label_mask = suggestions.get_label_mask(block, target_names, self.metadata.target)
                if block.empty_mask is not None:  # Empty samples are skipped like labelled ones.
                    label_mask |= block.empty_mask
                yield suggestions.PoolBlock(block.inputs, fingerprints, label_mask)

        labelled_fingerprints = self.labelled_fingerprints
        if labelled_fingerprints is None:
            labelled_fingerprints = np.empty(0, np.uint64)
        candidates = suggestions.subsample_pool(
            iterate_pool_blocks(), labelled_fingerprints, self.scorer, self.stack.max_width
        )
        indices = suggestions.select_candidates(candidates, count)
        selected_names = [file_names[index] for index in indices] if file_names else None
        return suggestions.Suggestions(indices, selected_names)

    @property
    def scorer(self) -> suggestions.Scorer:
        return suggestions.Scorer(self.module, self.pretrained_stack, self.metadata.target)

    def sample(self, count: int = 100, steps: int = 1_000, seed: int = 0) -> Any:
        """Generate `count` samples in the data's units, by `steps` Gibbs steps in the top layer.

        The result is a DataFrame for a model of tables or text, and otherwise an array.
        """
        self.stack.require_tied("Sampling")
        preprocessor = self.metadata.inputs
        if isinstance(preprocessor, FeaturePreprocessor):
            preprocessor.decode(np.empty(0))  # Raises InputError before any chain has run.
        if not (1 <= count <= _MAX_SAMPLE_COUNT and steps >= 1):
            raise InputError(
                f"count must be from 1 to {_MAX_SAMPLE_COUNT:,} and steps at least 1, "
                f"but count={count} and steps={steps}."
            )
        if not boltzmann.can_sample(self.pretrained):
            raise InputError(
                "Gibbs chains of relu units diverge, so this model cannot generate samples.",
                t"Train with {Setting('model.activation', 'sigmoid')}, and preferably with "
                t"{Setting('schedule.steps', ['pcd'])}.",
            )
        stack = self.pretrained
        rng = RandomGenerator(derive_seed(seed))
        chunk_sizes = map(len, torch.arange(count).split(get_chunk_size(stack.max_width)))
        inputs = torch.cat(
            [boltzmann.sample_inputs(stack, chunk_size, steps, rng) for chunk_size in chunk_sizes]
        )
        if not inputs.abs().max() < _DIVERGENCE_THRESHOLD:
            raise InputError("The Gibbs chains diverged. Train with sigmoid units in every layer.")
        return preprocessor.decode(inputs.numpy())

    def search(self, query: Any, top: int = 10, *, rerank: bool = False) -> pd.DataFrame:
        """Return the `top` documents or images nearest to `query`: a text, an image or its path.

        In semantic hashing, `rerank` sorts a larger set of candidates by TF-IDF similarity.
        """
        index = self.index
        preprocessor = self.metadata.inputs
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}.")
        if isinstance(index, FeatureIndex) and isinstance(preprocessor, FeaturePreprocessor):
            queries = as_images([query]) if preprocessor.decoder else [str(query)]
            features = preprocessor.encode(preprocessor.blocks[0], queries)[0]
            if not features.any():
                raise InputError(
                    f"The query {str(query)[:60]!r} has none of the model's words. Use words of "
                    "the training documents."
                )
            return index.search(features, top)
        if index is None and isinstance(preprocessor, FeaturePreprocessor | TextPreprocessor):
            raise InputError(f"This model's {INDEX_FILE} is missing. Restore it, or train again.")
        if not (isinstance(index, HashIndex) and isinstance(preprocessor, TextPreprocessor)):
            raise InputError(
                "This model has no documents to search.",
                t"Train with {Setting('data', 'text')}, or a backbone.",
            )
        word_counts = preprocessor.count_words([query])
        if not word_counts.nnz:
            raise InputError(
                f"The query {str(query)[:60]!r} has none of the model's {preprocessor.width:,} "
                "words. Use words of the training documents."
            )
        codes = self.stack.compute_code(torch.from_numpy(preprocessor.encode(word_counts)))
        return index.search(codes.numpy(), word_counts, top, rerank)

    def to_sequential(self) -> nn.Sequential:
        """Return a standalone torch module from unscaled inputs to logits, values or features."""
        self._check_export()
        return export.to_sequential(self.module, self.metadata)

    def export(self, path: str | PathLike[str]) -> None:
        """Write `to_sequential()` to `path` as .onnx, or its state dict as .pt or .safetensors."""
        self._check_export()
        export.write_file(self.module, self.metadata, Path(path))

    def _check_export(self) -> None:
        """Raise InputError if the model has no export, and warn if the export omits a component."""
        self.stack.require_tied("Exporting")
        preprocessor = self.metadata.inputs
        if isinstance(preprocessor, FeaturePreprocessor):
            backbone = preprocessor.backbone
            component = f"the backbone {backbone.display_name}" if backbone else "text encoding"
            warnings.warn(
                f"The export omits {component}. Its inputs are the features of layer 0, which "
                "`encode` returns.",
                stacklevel=1,
            )

    def predict_blocks(
        self,
        rows: Any,
        *,
        interval: float | None = None,
        include_empty: bool = False,
        **dialect: str,
    ) -> Iterator[pd.DataFrame]:
        """Yield the output of `predict` in blocks, with bounded memory."""
        if not get_networks(self.module):
            raise InputError(
                "This model was not fine-tuned, so it cannot predict. Use `encode` or `score`, "
                "or train with a target."
            )
        if interval is not None:
            predictions.check_interval(self.metadata, interval)
        to_frame = partial(predictions.to_frame, metadata=self.metadata, level=interval)
        yield from self._map_blocks(self.module, to_frame, rows, dialect, include_empty)

    def encode_blocks(
        self,
        rows: Any,
        layer: int | None = None,
        *,
        pretrained: bool = False,
        include_empty: bool = False,
        **dialect: str,
    ) -> Iterator[pd.DataFrame]:
        """Yield the output of `encode` in blocks, with bounded memory."""
        stack = self.pretrained if pretrained else self.stack
        if layer is not None and not 0 <= layer <= len(stack):
            raise InputError(f"layer={layer} is out of range. Choose from 0 to {len(stack)}.")

        def compute_features(x: Tensor) -> Tensor:
            if layer == 0 or pretrained or not (networks := get_networks(self.module)):
                return stack(x, layer).flatten(1)
            member_features = [
                network.compute_features(x, layer_count=layer) for network in networks
            ]
            if len(member_features) == 1:
                return member_features[0].flatten(1)
            return torch.stack(member_features).mean(0).flatten(1)

        def to_frame(features: Tensor) -> pd.DataFrame:
            column_names = [f"feature_{index + 1}" for index in range(features.shape[1])]
            return pd.DataFrame(features.numpy(), columns=column_names)

        yield from self._map_blocks(compute_features, to_frame, rows, dialect, include_empty)

    def score_blocks(
        self, rows: Any, *, include_empty: bool = False, **dialect: str
    ) -> Iterator[pd.DataFrame]:
        """Yield the output of `score` in blocks, with bounded memory."""
        self.stack.require_tied("Scoring")
        layer = self.pretrained[0]
        density = self.metadata.codes
        if density is None:
            warnings.warn(
                "In a run of format 1, free_energy can be low for outliers. Use "
                "reconstruction_error, or update the run, or train it again.",
                stacklevel=1,
            )

        def compute_scores(x: Tensor) -> Tensor:
            v = layer.reshape_inputs(x)
            energy = density.compute_free_energy(layer, v) if density else layer.free_energy(v)
            return torch.stack([layer.compute_reconstruction_error(v), energy], -1)

        def to_frame(scores: Tensor) -> pd.DataFrame:
            return pd.DataFrame(scores.numpy(), columns=["reconstruction_error", "free_energy"])

        yield from self._map_blocks(compute_scores, to_frame, rows, dialect, include_empty)

    def _map_blocks(
        self,
        function: Callable[[Tensor], Tensor],
        to_frame: Callable[[Tensor], pd.DataFrame],
        rows: Any,
        dialect: dict[str, str],
        include_empty: bool,
    ) -> Iterator[pd.DataFrame]:
        """Yield `to_frame(function(inputs))` for each block of `rows`, with the block's index."""
        max_chunk_size = get_chunk_size(self.stack.max_width)
        batch_size = min(_INFERENCE_BATCH_SIZE, max_chunk_size)
        chunk_size = batch_size * (max_chunk_size // batch_size)
        for block in self.read_blocks(rows, dialect):
            for start in range(0, max(1, len(block.inputs)), chunk_size):
                chunk_slice = slice(start, start + chunk_size)
                x = torch.from_numpy(block.inputs[chunk_slice])
                padding_count = -len(x) % batch_size if len(x) else 1
                batches = nn.functional.pad(x, (0, 0, 0, padding_count)).split(batch_size)
                outputs = torch.cat([function(batch) for batch in batches])
                frame = to_frame(outputs[: len(x)])
                if block.empty_mask is not None and not include_empty:
                    frame = predictions.clear_rows(frame, block.empty_mask[chunk_slice])
                yield frame.set_axis(block.index[chunk_slice])
