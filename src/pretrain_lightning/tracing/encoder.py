"""The `Encoder` implementation for a traced module."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pretrain_lightning.data.batches.inputs import EncoderInputs, take_samples
from pretrain_lightning.data.batches.pytree import find_leaves
from pretrain_lightning.data.rows import Inputs, Rows
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.nn.batch_norm import update_batch_norm_statistics
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.tracing.blocks import Block, TracedSubmodule, split_into_blocks
from pretrain_lightning.tracing.encoder_graph import EncoderGraph
from pretrain_lightning.tracing.isolation import evaluation_mode, freeze_all_except
from pretrain_lightning.tracing.modality import infer_modalities
from pretrain_lightning.tracing.tied import TiedCopy
from pretrain_lightning.transforms.modalities import ImageModality

_MIN_SAMPLE_COUNT = 64
_MAX_SAMPLE_COUNT = 2_000
_MAX_SAMPLED_ELEMENTS = 4_000_000
_MAX_UNSCALED_INPUT = 16  # Mean absolute value of a feature.
_BATCH_NORM_MAC_BUDGET = 2e10


class TracedEncoder:
    """The `Encoder` of an arbitrary module. A batch is a tuple of the encoder's input tensors.

    Args:
        module: The user's module.
        graph: The traced encoder of `module`.
        inputs: The pretraining samples.
        device: The training device.
        sample_batches: Batches for estimating input statistics. By default, drawn from `inputs`.
    """

    validation = None

    def __init__(
        self,
        module: nn.Module,
        graph: EncoderGraph,
        inputs: Inputs,
        device: torch.device,
        sample_batches: Sequence[EncoderInputs] | None = None,
    ) -> None:
        self.module = module
        self.graph = graph
        self.inputs = inputs
        self.device = device
        self.sample_batches = sample_batches or draw_sample_batches(inputs)
        self._blocks = split_into_blocks(graph)
        self._layer_names = {
            parameter: name.rpartition(".")[0] or name
            for name, parameter in module.named_parameters()
        }
        self.is_tied = [block.tied_layer is not None for block in self._blocks]
        for batch in self.sample_batches:
            is_finite = all(tensor.to_dense().isfinite().all() for tensor in batch)
            if not (is_finite or self.compute_features(batch).isfinite().all()):
                raise InputError(
                    "The inputs contain NaN or infinity. Impute those values or remove the samples."
                )
        batches_per_input = zip(*map(graph.move_to_device, self.sample_batches), strict=True)
        samples = [_crop_and_concatenate(batches) for batches in batches_per_input]
        self.modalities = infer_modalities(graph, samples)

    @property
    def is_batch_independent(self) -> bool:
        return self.graph.is_batch_independent

    @torch.no_grad()
    def compute_features(self, inputs: EncoderInputs) -> Tensor:
        """Return the input of the head, computed in evaluation mode."""
        with evaluation_mode(self.module.modules()):
            return self.graph.run_to(self.graph.move_to_device(inputs), self.graph.feature_point)

    def compute_feature_candidates(self, inputs: EncoderInputs) -> list[Tensor]:
        """Return the features and, for a sequence model, also the mean-pooled hidden states.

        A head may receive only the first token's state, which can be far less informative.
        """
        sequence_layer = self._find_last_sequence_layer()
        if sequence_layer is None:
            return [self.compute_features(inputs)]
        hidden_states: list[Tensor] = []

        def capture_output(_module: nn.Module, _args: Any, output: Any) -> None:
            hidden_states.extend(islice(find_leaves(output).values(), 1))

        with sequence_layer.register_forward_hook(capture_output):
            features = self.compute_features(inputs)
        if not hidden_states or len(hidden_states[-1]) != len(features):
            return [features]
        states = hidden_states[-1]
        device_inputs = self.graph.move_to_device(inputs)
        padding_masks = [
            (tensor != 0).to(features)
            for tensor, modality in zip(device_inputs, self.modalities, strict=True)
            if tensor.shape == states.shape[:2] and not modality.has_views
        ]
        mask = max(padding_masks, key=torch.sum, default=features.new_zeros(1, 1))
        weights = mask if mask.any(1).all() else torch.ones_like(states[..., 0])
        return [features, (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)]

    def update_batch_norm_statistics(self) -> None:
        """Re-estimate the running statistics of batch norm layers on `sample_batches`."""
        graph = self.graph
        sample_count = max(len(batch[0]) for batch in self.sample_batches)

        def forward(indices: Tensor) -> Tensor:
            batch = random.choice(self.sample_batches)
            if self.is_batch_independent:
                batch = take_samples(batch, indices % len(batch[0]))
            return graph.run_to(graph.move_to_device(batch), graph.output or graph.feature_point)

        max_sample_count = _BATCH_NORM_MAC_BUDGET / graph.count_macs(graph.nodes)
        update_batch_norm_statistics(self.module, forward, sample_count, max_sample_count)

    def count_macs(self, blocks: range) -> int:
        """Estimate the multiply-accumulate operations per sample when training `blocks`."""
        return TracedSubmodule.from_blocks(self.graph, self._get_blocks(blocks)).mac_count

    def format_blocks(self, blocks: range) -> str:
        nodes = [node for block in self._get_blocks(blocks) for node in block.nodes]
        return self._format_layer_names(self.graph.get_parameters(nodes))

    def format_plan(
        self, stages: Sequence[str], verb: str = "Pretraining", *, trains_encoder: bool = True
    ) -> list[str]:
        """Return the plan's lines: the trained parameter count, `stages` and the excluded layers.

        Args:
            stages: The formatted lines of the stages.
            verb: The first word of the title.
            trains_encoder: Whether a stage updates the encoder. If not, the title counts the head.
        """
        parameters = self.graph.parameters if trains_encoder else self.graph.head_parameters
        trainable = {parameter for parameter in parameters if parameter.requires_grad}
        trainable_count = sum(parameter.numel() for parameter in trainable)
        total_count = sum(parameter.numel() for parameter in self._layer_names)
        excluded_by_reason: dict[str, list[nn.Parameter]] = {}
        for parameter in self._layer_names:
            if parameter not in trainable:
                reason = self._get_exclusion_reason(parameter)
                excluded_by_reason.setdefault(reason, []).append(parameter)
        exclusion_lines = [
            f"not pretrained: {self._format_layer_names(parameters)} ({reason})"
            for reason, parameters in excluded_by_reason.items()
        ]
        fraction = trainable_count / total_count
        title = f"{verb} {trainable_count:,} of {total_count:,} parameters ({fraction:.0%}):"
        return [title, *(f"  {line}" for line in (*stages, *exclusion_lines))]

    @contextmanager
    def open_tied_blocks(self, blocks: range, *, is_last: bool) -> Iterator[tuple[Stack, Inputs]]:
        """Yield tied `blocks` as a `Stack` with its inputs, and copy the weights back on exit.

        Unless `is_last`, the outputs of ReLU layers are rescaled for the next stage.
        """
        selected_blocks = self._get_blocks(blocks)

        @torch.no_grad()
        def compute_block_inputs(batch: Any) -> Tensor:
            return self.graph.run_to(self.graph.move_to_device(batch), selected_blocks[0].start)

        samples = _crop_and_concatenate(
            [compute_block_inputs(batch) for batch in self.sample_batches]
        )
        is_raw_input = blocks.start == 0
        tied_copy = TiedCopy(
            [block.tied_layer for block in selected_blocks if block.tied_layer],
            samples,
            is_image=is_raw_input and isinstance(self.modalities[0], ImageModality),
            is_raw_input=is_raw_input,
        )
        inputs = self.inputs.map(lambda batch: tied_copy.scale_inputs(compute_block_inputs(batch)))
        yield tied_copy.stack, inputs
        if not is_last:
            tied_copy.normalize_relu_outputs(samples)
        tied_copy.copy_weights_to_modules()

    @contextmanager
    def open_module(self, blocks: range) -> Iterator[tuple[nn.Module, Inputs]]:
        """Yield `blocks` as one module with its inputs. All other parameters are frozen."""
        submodule = TracedSubmodule.from_blocks(self.graph, self._get_blocks(blocks))
        inputs = self.inputs.map(self.graph.move_to_device)
        with self._scale_large_inputs(blocks), self.train_only(submodule):
            if len(self.modalities) <= 1:
                inputs = inputs.map(lambda batch: batch[0])
            yield submodule, inputs
        # The weights are final at this point, even if a deadline interrupts the update.
        self.update_batch_norm_statistics()

    @torch.no_grad()
    def _scale_large_inputs(self, blocks: range) -> AbstractContextManager[None]:
        """Return a context in which a tied first layer trains on scaled inputs, if they are large.

        The magnitude of Adam's update is independent of the input scale, so it would overwrite the
        small weights that large inputs require.
        """
        block = self._blocks[0]
        if blocks.start or block.tied_layer is None:
            return nullcontext()
        batches = map(self.graph.move_to_device, self.sample_batches)
        samples = _crop_and_concatenate(
            [self.graph.run_to(batch, block.start) for batch in batches]
        )
        if samples.float().abs().mean(0).max() <= _MAX_UNSCALED_INPUT:
            return nullcontext()
        is_image = isinstance(self.modalities[0], ImageModality)
        tied_copy = TiedCopy([block.tied_layer], samples, is_image=is_image, is_raw_input=True)
        return tied_copy.scale_module_inputs()

    @contextmanager
    def train_only(self, submodule: TracedSubmodule) -> Iterator[None]:
        """Freeze all parameters outside `submodule`, and use the faster channels-last format."""
        kernels = [parameter for parameter in submodule.parameters() if parameter.dim() == 4]

        def set_memory_format(memory_format: torch.memory_format) -> None:
            for kernel in kernels:
                kernel.data = kernel.data.to(memory_format=memory_format, copy=True)

        with freeze_all_except(self.module, list(submodule.parameters())):
            try:
                if kernels:
                    set_memory_format(torch.channels_last)
                    example_inputs = self.graph.move_to_device(self.graph.get_example_inputs())
                    with evaluation_mode(self.module.modules()):
                        output = submodule(example_inputs)
                    torch.autograd.grad(output.sum(), kernels, allow_unused=True)
            except RuntimeError:  # The user's code calls `view` on a non-contiguous feature map.
                set_memory_format(torch.contiguous_format)
            yield
            set_memory_format(torch.contiguous_format)

    def _find_last_sequence_layer(self) -> nn.Module | None:
        """Return the last parametrised layer with a 3-D output, if the features are 2-D."""
        nodes = self.graph.nodes
        layers = [
            node.target for node in nodes if node.results[0].tensor.dim() == 3 and node.parameters
        ]
        if not layers or nodes[-1].results[0].tensor.dim() != 2:
            return None
        return layers[-1] if isinstance(layers[-1], nn.Module) else None

    def _get_blocks(self, indices: range) -> list[Block]:
        return self._blocks[indices.start : indices.stop]

    def _format_layer_names(self, parameters: Sequence[nn.Parameter]) -> str:
        unique_names = dict.fromkeys(self._layer_names[parameter] for parameter in parameters)
        return format_list(unique_names, 6)

    def _get_exclusion_reason(self, parameter: Tensor) -> str:
        if not parameter.requires_grad:
            return "frozen"
        if parameter in self.graph.preserved_parameters:
            return "trained already, and kept"
        if parameter in set(self.graph.head_parameters):
            return "the head"
        if parameter in self.graph.trainable_parameters:
            return "no stage applies"
        return "not selected or unused"


def draw_sample_batches(inputs: Inputs) -> list[EncoderInputs]:
    """Return a subsample of `inputs` for inferring their modality and scale."""
    example_batch: Any = inputs.get_example_batch()
    batch_size = len(example_batch[0])
    elements_per_sample = sum(tensor.numel() for tensor in example_batch) / batch_size
    sample_count = min(_MAX_SAMPLE_COUNT, int(_MAX_SAMPLED_ELEMENTS / elements_per_sample))
    sample_count = max(_MIN_SAMPLE_COUNT, sample_count)
    if isinstance(inputs, Rows):
        return [inputs.subsample_evenly(sample_count)]  # type: ignore[list-item]
    return list(islice(inputs.iterate_chunks(), math.ceil(sample_count / batch_size)))  # type: ignore[arg-type]


def _crop_and_concatenate(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate `batches`, cropped to their minimum shape. If sparse, return the first one."""
    if len(batches) == 1 or batches[0].layout != torch.strided:
        return batches[0]
    sizes_per_axis = zip(*(batch.shape[1:] for batch in batches), strict=True)
    crop = [slice(min(sizes)) for sizes in sizes_per_axis]
    return torch.cat([batch[:, *crop] for batch in batches])
