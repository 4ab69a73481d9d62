"""The key under which `dirpath` caches the callback's stages."""

from collections.abc import Buffer, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pretrain_lightning.callback.labelled_batches import LabelledBatches
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.weight_copies import WeightCopies
from pretrain_lightning.data.batches.inputs import iterate_shuffled_batches
from pretrain_lightning.data.batches.pytree import clone_tree, find_leaves
from pretrain_lightning.files import fingerprint_chunks, fingerprint_value
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.tracing.encoder import TracedEncoder
from pretrain_lightning.tracing.isolation import Weights, get_named_tensors, load_weights
from pretrain_lightning.version import __version__

_HASH_BATCH_SIZE = 1_024
_LOSS_BATCH_COUNT = 4


def compute_cache_key(
    adapter: LightningModuleAdapter,
    encoder: TracedEncoder,
    labelled_batches: LabelledBatches,
    weight_copies: WeightCopies,
    *,
    settings: Any,
    terms: Sequence[Term],
    random_weights: Collection[Tensor],
) -> str:
    """Return a digest of all inputs that determine the stages' weights.

    The network and its loss are arbitrary code, so they are identified by their outputs.

    Args:
        adapter: The user's module and Trainer.
        encoder: The traced network, with its unlabelled inputs.
        labelled_batches: The labelled batches of the fit.
        weight_copies: Copies of the network, such as a mean teacher.
        settings: The callback's arguments, as JSON data.
        terms: The user's terms. Their parameters and buffers are hashed.
        random_weights: Randomly initialised parameters. Only their scale is hashed, so that an
            unseeded job can resume.
    """
    tensors = get_named_tensors(adapter.module)
    graph_parameters = {
        parameter for node in encoder.graph.all_nodes for parameter in node.parameters
    }
    graph_tensors = {name: tensor for name, tensor in tensors.items() if tensor in graph_parameters}
    layout = [(name, tensor.shape, tensor.requires_grad) for name, tensor in graph_tensors.items()]
    log_scale = _compute_log_scale(random_weights)
    with ForkedRng("identity", device=adapter.device):
        reference_weights = {
            name: _sample_reference_weight(tensor)
            for name, tensor in tensors.items()
            if tensor in random_weights
        }
        reference_weights |= weight_copies.get_module_copy_weights(reference_weights)
        losses = _compute_rounded_losses(adapter, labelled_batches, reference_weights)
        batch_size = _HASH_BATCH_SIZE if encoder.is_batch_independent else None
        inputs_digest = fingerprint_chunks(
            _serialize_tensors(iterate_shuffled_batches(encoder.inputs, batch_size))
        )
    pretrained = [tensor for tensor in graph_tensors.values() if tensor not in random_weights]
    term_tensors = [(get_named_tensors(term), vars(term)) for term in terms]
    trees = [
        log_scale,
        pretrained,
        labelled_batches.batches,
        labelled_batches.targets,
        term_tensors,
    ]
    tensors_digest = fingerprint_chunks(_serialize_tensors(trees))
    return fingerprint_value(
        [__version__, settings, repr(layout), losses, inputs_digest, tensors_digest]
    )


def _compute_log_scale(weights: Iterable[Tensor]) -> Tensor:
    """Return the rounded mean log2 of the non-zero stds of the matrices in `weights`."""
    matrices = [weight for weight in weights if weight.dim() > 1 and weight.numel() > 1]
    stds = [float(matrix.detach().std()) for matrix in matrices]
    return torch.tensor([*filter(None, stds), 1]).log2().mean().round()


def _sample_reference_weight(weight: Tensor) -> Tensor:
    """Return a random tensor that depends only on the shape of `weight` and on the global RNG."""
    noise = torch.randn(weight.shape)
    return 2 * noise / weight[0].numel() ** 0.5 if weight.dim() > 1 else 0.5 + 0.2 * noise


def _compute_rounded_losses(
    adapter: LightningModuleAdapter, labelled_batches: LabelledBatches, weights: Weights
) -> list[str]:
    """Return the losses with `weights` to 5 digits, since the thread count alters the last bits."""
    losses = []
    with adapter.fork_training_state():
        load_weights(adapter.module, weights)
        for batch in labelled_batches.batches[:_LOSS_BATCH_COUNT]:
            for tensor in find_leaves(adapter.compute_loss(clone_tree(batch))).values():
                if tensor.requires_grad:
                    losses.append(f"{float(tensor.detach().sum()):.5g}")
    return losses


def _serialize_tensors(trees: Iterable[Any]) -> Iterator[Buffer]:
    """Yield the shape, the dtype and the bytes of each tensor in `trees`."""
    for tree in trees:
        for tensor in find_leaves(tree).values():
            dense = tensor.detach().to_dense().cpu().contiguous()
            yield f"{dense.shape}{dense.dtype}".encode()
            yield dense.view(-1).view(torch.uint8).numpy().data
