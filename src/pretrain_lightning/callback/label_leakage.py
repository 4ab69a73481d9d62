"""Detection of training steps whose outputs are not the predictions for single samples."""

from typing import Any

import torch
from torch import Tensor

from pretrain_lightning.data.batches.pytree import KeyPath, map_leaves
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.tracing.encoder_tracer import EncoderTracer


def is_mixing_samples(tracer: EncoderTracer, batch: Any, seed: int, device: torch.device) -> bool:
    """Return whether changing one sample of `batch` changes several encoder inputs, but not all.

    Mixup and repeated views have that effect. Batch statistics would change all inputs.

    Args:
        tracer: The tracer of the user's `training_step`.
        batch: A batch of the fit.
        seed: Seed of the step's random draws, which is the same for both compared runs.
        device: The device whose RNG is seeded.
    """
    graph_inputs = tracer.graph.inputs
    content_paths = {
        path
        for graph_input in graph_inputs
        if graph_input.content
        for path in graph_input.value.batch_paths
    }

    def replace_first_sample(path: KeyPath, tensor: Tensor) -> Tensor:
        has_samples = path in content_paths and tensor.dim() and tensor.layout == torch.strided
        return torch.cat([tensor[-1:], tensor[1:]]) if has_samples else tensor

    def extract_content(batch: Any) -> Tensor:
        with ForkedRng(seed, device=device):
            tensors = tracer.extract_inputs(batch)
        for tensor, graph_input in zip(tensors, graph_inputs, strict=True):
            if graph_input.content:
                return tensor.to_dense().nan_to_num()
        return torch.zeros(1)

    original = extract_content(batch)
    perturbed = extract_content(map_leaves(replace_first_sample, batch))
    if original.shape != perturbed.shape:
        return False
    changed_mask = (original != perturbed).reshape(len(original), -1).any(1)
    return 1 < int(changed_mask.sum()) < len(changed_mask)
