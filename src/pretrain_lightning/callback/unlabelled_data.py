"""Conversion of the callback's `data=` to batches that the user's `training_step` accepts."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pretrain_lightning.data.batches.fields import (
    ARRAY_TYPES,
    FieldKey,
    collect_tensors,
    select_input,
)
from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.data.batches.pytree import KeyPath, find_leaves, map_leaves
from pretrain_lightning.data.batches.sources import ArrayBatches, as_batches_like
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.tracing.encoder_graph import EncoderGraph
from pretrain_lightning.tracing.encoder_tracer import EncoderTracer
from pretrain_lightning.tracing.isolation import evaluation_mode

InputSelector = FieldKey | Callable[[Any], Tensor] | None
"""Type of the callback's `input` argument."""
InputExtractor = Callable[[Any], EncoderInputs]

_DEFAULT_BATCH_SIZE = 96


def resolve_data_argument(data: Any, trainer: Any) -> Any:
    """Return the data source that an attribute name or a datamodule refers to, or else `data`."""
    datamodule = trainer.datamodule
    if isinstance(data, str):
        for owner in (datamodule, trainer.lightning_module):
            if owner is not None and hasattr(owner, data):
                attribute = getattr(owner, data)
                return attribute() if callable(attribute) else attribute
        raise InputError(f"data='{data}' is not an attribute of the datamodule or of the module.")
    if hasattr(data, "train_dataloader"):
        if data is not datamodule:
            data.prepare_data()
            data.setup("fit")
        return data.train_dataloader()
    return data


def make_unlabelled_loader(
    data: Any, train_loader: Any, example_batch: Any, graph: EncoderGraph, max_batches: int | None
) -> Iterable[Any]:
    """Batch `data`, with the batch size of `train_loader` if the user's code may depend on it."""
    drops_last = bool(getattr(train_loader, "drop_last", False))
    has_fixed_batch_size = drops_last or not graph.is_batch_independent
    batch_size = graph.batch_size if has_fixed_batch_size else _DEFAULT_BATCH_SIZE
    batches = as_batches_like(
        data, train_loader, example_batch, batch_size, max_batches, pad_last_batch=drops_last
    )
    if has_fixed_batch_size and isinstance(batches, ArrayBatches):
        return dataclasses.replace(batches, batch_size=batch_size, pad_last_batch=True)
    return batches


def make_input_extractor(
    tracer: EncoderTracer,
    example_batch: Any,
    input_selector: InputSelector,
    *,
    uses_train_loader: bool,
) -> InputExtractor:
    """Return the function from an unlabelled batch to the encoder's input tensors.

    Args:
        tracer: The tracer of the user's `training_step`.
        example_batch: A training batch, which provides the structure for `training_step`.
        input_selector: The callback's `input`.
        uses_train_loader: Whether the unlabelled batches come from the fit's training loader.
    """
    graph = tracer.graph
    if callable(input_selector):
        if len(graph.inputs) > 1:
            raise InputError("The encoder takes several tensors, so input= cannot be a function.")
        example = graph.get_example_inputs()[0]

        def apply_selector(batch: Any) -> EncoderInputs:
            return (input_selector(batch).to(example.dtype).reshape(-1, *example.shape[1:]),)

        return apply_selector
    if uses_train_loader:
        return tracer.extract_inputs
    return lambda batch: tracer.extract_inputs(
        _substitute_inputs(example_batch, graph, batch, input_selector)
    )


@torch.no_grad()
def validate_unlabelled_batch(
    batch: Any, example_batch: Any, extract_inputs: InputExtractor, graph: EncoderGraph
) -> None:
    """Raise InputError if the encoder fails on `batch` and its shapes differ from `example_batch`.

    A different shape may be valid, as for longer sequences, so the check runs a forward pass.
    """
    try:
        with evaluation_mode(graph.module.modules()):
            graph.run_to(graph.move_to_device(extract_inputs(batch)), graph.feature_point)
    except InputError:
        raise
    except Exception:
        actual_shapes = _format_sample_shapes(batch)
        expected_shapes = _format_sample_shapes(example_batch)
        if set(actual_shapes) <= set(expected_shapes):
            raise
        raise InputError(
            f"The network cannot take the samples of data=, which are "
            f"{format_list(actual_shapes)}. The fit's batches have {format_list(expected_shapes)}. "
            "Preprocess both in the same way."
        ) from None


def _format_sample_shapes(batch: Any) -> list[str]:
    return [
        f"{tuple(tensor.shape[1:])} of {'floats' if tensor.is_floating_point() else 'integers'}"
        for tensor in collect_tensors(batch).values()
    ]


def _substitute_inputs(
    example_batch: Any, graph: EncoderGraph, batch: Any, input_key: FieldKey | None
) -> Any:
    """Return a copy of `example_batch` whose inputs are those of the unlabelled `batch`."""
    if _is_complete_custom_batch(batch, example_batch):
        return batch  # Its class may hold metadata about its tensors, as a batch of graphs does.
    example_tensors = find_leaves(example_batch)
    required_paths = [path for path in example_tensors if graph.input_paths.get(path)]
    batch_keys = {path[-1:] for path in find_leaves(batch, ARRAY_TYPES)}
    is_input_renamed = (
        isinstance(batch, Mapping)
        and len(required_paths) == 1
        and required_paths[0][-1:] not in batch_keys
    )
    if input_key is not None or is_input_renamed:
        batch = select_input(batch, input_key)
    inputs = _match_inputs(example_tensors, collect_tensors(batch), graph)
    example_input = example_tensors[required_paths[0]]
    new_input = inputs[required_paths[0]]

    def substitute_tensor(path: KeyPath, tensor: Tensor) -> Tensor:
        """Return the new input at `path`, or tile a per-sample `tensor`, such as the labels."""
        if path in inputs or tensor.shape[:1] != example_input.shape[:1]:
            return inputs.get(path, tensor)
        tiled = tensor[torch.arange(len(new_input)) % len(tensor)]
        is_sequence = tensor.shape == example_input.shape and new_input.dim() == tensor.dim() > 1
        if is_sequence:
            return tiled[:, torch.arange(new_input.shape[1]) % tensor.shape[1]]
        return tiled

    return map_leaves(substitute_tensor, example_batch)


def _is_complete_custom_batch(batch: Any, example_batch: Any) -> bool:
    """Return whether `batch` has the custom class of `example_batch`, and all of its tensors."""
    is_container = isinstance(batch, ARRAY_TYPES | tuple | list | Mapping)
    if is_container or dataclasses.is_dataclass(batch) or type(batch) is not type(example_batch):
        return False
    return find_leaves(example_batch).keys() <= find_leaves(batch).keys()


def _match_inputs(
    example_tensors: dict[KeyPath, Tensor],
    unmatched_tensors: dict[KeyPath, Tensor],
    graph: EncoderGraph,
) -> dict[KeyPath, Tensor]:
    """Pop a tensor from `unmatched_tensors` for each input of `graph`, required inputs first."""
    is_required = graph.input_paths
    input_paths = [path for path in example_tensors if path in is_required]
    inputs: dict[KeyPath, Tensor] = {}
    for path in sorted(input_paths, key=lambda path: not is_required[path]):
        example = example_tensors[path]
        joined_paths = _find_joined_paths(path, example_tensors, graph) & inputs.keys()
        if joined_paths and path not in unmatched_tensors:
            inputs[path] = _cast_like(inputs[min(joined_paths, key=input_paths.index)], example)
            continue
        match = _find_matching_path(path, example, unmatched_tensors, is_required=is_required[path])
        if match is not None:
            inputs[path] = _cast_like(unmatched_tensors.pop(match), example)
        elif is_required[path] and not (inputs and _is_constant(example, graph.batch_size)):
            name = f"'{path[-1]}'" if _is_named(path) else "samples"
            available_names = [other[-1] for other in unmatched_tensors if _is_named(other)]
            hint = f" It has {format_list(available_names)}." if available_names else ""
            raise InputError(
                f"The fit has {name} of shape {tuple(example.shape[1:])}, and data= has no "
                f"matching tensor. Pass the same inputs in data=, without the labels.{hint}"
            )
    return inputs


def _find_joined_paths(
    path: KeyPath, example_tensors: dict[KeyPath, Tensor], graph: EncoderGraph
) -> set[KeyPath]:
    """Return the paths of the tensors that the step concatenates with `path` along the batch axis.

    They hold other samples or views of the same input, so one tensor of `data=` replaces them all.
    """
    example = example_tensors[path]
    return {
        other_path
        for spec in graph.inputs
        if path in spec.value.batch_paths
        for other_path in spec.value.batch_paths
        if (other := example_tensors[other_path]).dim() == example.dim() > 0
        and other.shape[1:] == example.shape[1:]
        and other.is_floating_point() == example.is_floating_point()
        and spec.value.tensor.shape[spec.batch_axis] >= len(other) + len(example)
    }


def _find_matching_path(
    path: KeyPath, example: Tensor, tensors: dict[KeyPath, Tensor], *, is_required: bool
) -> KeyPath | None:
    """Return the key in `tensors` that corresponds to `example` at `path`, or None.

    Named tensors match by name. Others match by sample size, then by dtype, then by position.
    """

    def has_compatible_shape(candidate: KeyPath) -> bool:
        tensor = tensors[candidate]
        if not tensor.dim():
            return False
        return _has_same_sample_size(tensor, example) or tensor.dim() == example.dim() > 1

    def get_mismatches(candidate: KeyPath) -> tuple[bool, ...]:
        tensor = tensors[candidate]
        has_other_dtype = tensor.is_floating_point() != example.is_floating_point()
        return not _has_same_sample_size(tensor, example), has_other_dtype, candidate != path

    if _is_named(path) and any(map(_is_named, tensors)):
        same_name_paths = [candidate for candidate in tensors if candidate[-1:] == path[-1:]]
        candidates = [path] if path in same_name_paths else same_name_paths
    else:
        candidates = [candidate for candidate in tensors if is_required or candidate == path]
    return min(filter(has_compatible_shape, candidates), key=get_mismatches, default=None)


def _is_named(path: KeyPath) -> bool:
    return bool(path) and isinstance(path[-1], str)


def _has_same_sample_size(tensor: Tensor, example: Tensor) -> bool:
    return tensor[:1].numel() == example[:1].numel()


def _cast_like(tensor: Tensor, example: Tensor) -> Tensor:
    """Give `tensor` the sample shape and the dtype of `example`, where they are compatible."""
    if _has_same_sample_size(tensor, example):
        tensor = tensor.reshape(len(tensor), *example.shape[1:])
    if tensor.is_floating_point() == example.is_floating_point():
        tensor = tensor.to(example.dtype)
    return tensor


def _is_constant(tensor: Tensor, batch_size: int) -> bool:
    return tensor.shape[:1] == (batch_size,) and bool((tensor == tensor.flatten()[0]).all())
