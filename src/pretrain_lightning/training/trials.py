"""One seed of a spec on its data: the split, the preprocessed samples and the initial weights."""

import copy
import time
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.data.features.preprocessor import FeaturePreprocessor
from pretrain_lightning.data.rows import get_chunk_size
from pretrain_lightning.data.source import DataSource, InputSpec
from pretrain_lightning.data.splits import PreprocessedDataset, Split, split_source
from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.errors import format_list
from pretrain_lightning.evaluation.prior import FeatureSample, estimate_class_prior
from pretrain_lightning.model.model import Model
from pretrain_lightning.model.storage import ModelMetadata
from pretrain_lightning.nn.network import Network, TrainedModule, get_networks
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.training.embedding_selection import select_embedding
from pretrain_lightning.training.pseudo_labels import PseudoLabels, propagate_labels
from pretrain_lightning.training.schedule import prepare_stack
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.transforms.modalities import Modality

_MAX_PRIOR_SAMPLE_COUNT = 3_000


@dataclass
class Trial:
    """One seed of a resolved spec, on its data."""

    source: DataSource
    spec: Spec
    initial_model: Model | None = None
    """The model that supplies the preprocessor and the initial weights, if any."""
    seconds: float = 0.0
    """Time spent on this trial outside any stage."""

    @cached_property
    def split(self) -> Split:
        return split_source(self.source, self.spec.split, self.spec.seed)

    @cached_property
    def data(self) -> PreprocessedDataset:
        """The dataset, without a table's text or numeric embedding if that lowers no error."""
        data = self._full_dataset
        spec = self.spec
        preprocessor = data.preprocessor
        if not spec.has_finetuning or self.initial_model or spec.baseline or self.source.teacher:
            return data
        if isinstance(preprocessor, FeaturePreprocessor) and preprocessor.table:
            if self._propagated_labels.is_text_useful:
                return data
            names = format_list(block.column for block in preprocessor.blocks)
            warnings.warn(
                f"Excluded text columns: {names} (no improvement out of fold).", stacklevel=1
            )
            return PreprocessedDataset(
                self.source, self.split, preprocessor.table, data.target_encoder
            )
        if not (spec.finetune.blend or spec.finetune.probe or spec.model.module):
            start_time = time.perf_counter()
            data = select_embedding(data, spec.seed)
            self.seconds += time.perf_counter() - start_time
        return data

    @cached_property
    def _full_dataset(self) -> PreprocessedDataset:
        """The dataset before input selection."""
        source = self.source
        spec = self.spec
        initial_metadata = self.initial_model and self.initial_model.metadata
        if initial_metadata:
            preprocessor = initial_metadata.inputs
        else:
            if spec.baseline:
                input_spec = InputSpec(spec.model.visible, is_baseline=True)
            else:
                input_spec = spec.model.make_input_spec(source.inputs.shape)
                input_spec = input_spec._replace(use_embedding=spec.has_finetuning)
            preprocessor = source.inputs.fit_preprocessor(self.split.pretrain, input_spec)  # type: ignore[assignment]
        target_encoder = initial_metadata.target if initial_metadata else None
        if target_encoder is None and source.targets:
            target_encoder = source.targets.fit_encoder(self.split.train)
        elif target_encoder and source.targets:
            target_encoder = target_encoder.extend_range(source.targets, self.split.train)
        return PreprocessedDataset(source, self.split, preprocessor, target_encoder)

    @cached_property
    def teacher(self) -> PreprocessedDataset | None:
        """The teacher's features, with the same split and targets as `data`."""
        if (features := self.source.teacher) is None:
            return None
        preprocessor = features.fit_preprocessor(self.split.pretrain, InputSpec())
        source = replace(self.source, inputs=features)
        return PreprocessedDataset(source, self.split, preprocessor, self.data.target_encoder)

    @cached_property
    def _propagated_labels(self) -> PseudoLabels:
        start_time = time.perf_counter()
        pseudo_labels = propagate_labels(self.teacher or self._full_dataset, self.spec.seed)
        self.seconds += time.perf_counter() - start_time
        return pseudo_labels

    @property
    def pseudo_labels(self) -> PseudoLabels | None:
        """Pseudo-labels from the teacher or the backbone, if `finetune.pseudo_labels` is set."""
        has_features = self.teacher or isinstance(self.data.preprocessor, FeaturePreprocessor)
        is_enabled = has_features and self.spec.finetune.pseudo_labels
        return self._propagated_labels if is_enabled else None

    @property
    def uses_blend(self) -> bool:
        """Whether the blend stage runs. A table with text features uses `pseudo_labels` instead."""
        return bool(self.spec.finetune.blend) and isinstance(
            self.data.preprocessor, TablePreprocessor
        )

    def get_indices(self, partition: str) -> np.ndarray:
        """Return the source indices of `partition`.

        `partition` is a field of `Split`, or `unlabelled` for the samples that loss terms draw.
        """
        if partition != "unlabelled":
            return getattr(self.split, partition)
        return self.pseudo_labels.indices if self.pseudo_labels else self.split.pretrain

    @cached_property
    def metadata(self) -> ModelMetadata:
        spec = self.spec
        split = self.split
        return ModelMetadata(
            layers=self.initial_model.metadata.layers if self.initial_model else spec.model.layers,
            module=spec.model.module,
            inputs=self.data.preprocessor,
            target=self.data.target_encoder if spec.has_finetuning else None,
            dropconnect=spec.finetune.dropconnect if spec.has_finetuning else 0,
            caveats=self.source.caveats,
            spec=spec.to_dict(),
            rows_seen={"all": len(split.pretrain), "labelled": len(split.train)},
        )

    @property
    def batching_key(self) -> Hashable:
        """A key that must be equal for seeds of one spec to be members of one batched model."""
        partition_sizes = map(len, (self.split.pretrain, self.split.train, self.split.validation))
        preprocessor = self.data.preprocessor
        input_columns = tuple(preprocessor.input_columns or ())
        return preprocessor.width, preprocessor.units, input_columns, *partition_sizes

    def estimate_class_prior(self) -> Tensor | None:
        """Return the class prior of all training samples, for semi-supervised classification.

        The semi-supervised terms align their predictions with it. Return None for other tasks.
        """
        data = self.data
        split = self.split
        if not (
            data.target_encoder
            and data.target_encoder.classes
            and self.spec.finetune.resolve().is_semi_supervised
        ):
            return None
        label_mask = self.source.label_mask[split.pretrain]

        def draw_features() -> FeatureSample:
            generator = np.random.default_rng(0)
            max_count = min(_MAX_PRIOR_SAMPLE_COUNT, 10 * get_chunk_size(data.preprocessor.width))
            labelled_indices = np.sort(generator.permutation(split.train)[: max_count // 2])
            unlabelled_indices = generator.permutation(split.pretrain[~label_mask])[:max_count]
            labelled_inputs, labels = data.get_labelled_rows(labelled_indices)
            unlabelled_inputs = data.get_rows(np.sort(unlabelled_indices))
            return FeatureSample(labelled_inputs.to_tensor(), labels, unlabelled_inputs.to_tensor())

        explicit_prior = None
        if split.class_prior is not None:
            explicit_prior = torch.from_numpy(split.class_prior).float()
        return estimate_class_prior(
            data.get_labelled_rows(split.train)[1],
            data.target_encoder.output_count,
            draw_features,
            known_prior=explicit_prior,
            labelled_fraction=float(label_mask.mean()),
        )

    def make_modality(self, stack: Stack) -> Modality:
        return self.data.preprocessor.make_modality(self.metadata.get_image_shape(stack))

    def build_initial_stack(self) -> Stack:
        """Return a copy of the stack of `initial_model`, or a random stack."""
        if self.initial_model:
            return copy.deepcopy(
                self.initial_model.pretrained_stack or self.initial_model.stack
            ).requires_grad_()
        with ForkedRng(self.spec.seed, "initialisation"):
            stack = self.metadata.build_stack()
        if not stack.is_tied:
            return stack
        stages = self.spec.expand_stages()
        prepare_stack(stack, stages)
        has_layerwise_stage = any(stage.depth is not None for stage in stages)
        return stack if has_layerwise_stage else stack.scale_for_backprop()

    def build_initial_networks(self, stack: Stack) -> list[Network]:
        """Return one network per member: those of `initial_model`, or `stack` with new heads."""
        if self.initial_model and get_networks(self.initial_model.module):
            return get_networks(remove_class_weights(self.initial_model).requires_grad_())
        assert self.metadata.target
        output_count = self.metadata.target.output_count
        member_count = self.split.folds.member_count if self.split.folds else 1
        with ForkedRng(self.spec.seed, "head"):
            networks = [
                Network(copy.deepcopy(stack), output_count, self.metadata.dropconnect)
                for _ in range(member_count)
            ]
        if stack.columns is not None or isinstance(self.data.preprocessor, FeaturePreprocessor):
            # Fine-tuning is too short here to remove the noise of a randomly initialised head.
            for network in networks:
                network.head.weight.data.zero_()
        return networks


def remove_class_weights(model: Model) -> TrainedModule:
    """Return a copy of `model.module` whose head biases exclude the log class weights.

    The copy can be trained further, after which calibration adds the class weights again.
    """
    module = copy.deepcopy(model.module)
    target_encoder = model.metadata.target
    if target_encoder and target_encoder.class_weights:
        for network in get_networks(module):
            network.head.bias.data -= torch.tensor(target_encoder.class_weights).log()
    return module
