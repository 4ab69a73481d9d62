"""Statistical tests for already trained weights, which pretraining must not overwrite."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from scipy.special import chdtri
from torch import Tensor, nn

from pretrain_lightning.tracing.graph_tracer import Node, find_ancestors
from pretrain_lightning.tracing.initialisers import is_plausible_initialisation

_MAX_MATRIX_SIZE = 1_024  # Larger matrices are tested on a submatrix of this size.
_SIGN_SAMPLE_COUNT = 3
_TRACY_WIDOM_THRESHOLD = 6.0  # A random matrix exceeds this with probability below 1e-6.
_MIN_RELATIVE_MARGIN = 0.02
_FALSE_POSITIVE_RATE = 2e-5
_SMALL_LAYER_FALSE_POSITIVE_RATE = 0.05
_MAX_SMALL_LAYER_WEIGHTS = 2_000
_MAX_UNTRAINED_BATCH_COUNT = 100
_MAX_UNTRAINED_GAIN_STD = 0.01
_PERMUTATION_COUNT = 3_000  # The inverse of the permutation test's false positive rate.
_MAX_UNFOLDED_SAMPLES = 32
_PATCHES_PER_AXIS = 8
_LINEAR_LAYER_CLASSES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MATMUL_OPERATION_PATTERN = re.compile(r"linear|conv|embedding|mm$|matmul|einsum|^t$")
_NORM_OPERATIONS = ("layernorm", "groupnorm", "rmsnorm")


def find_pretrained_parameters(nodes: Sequence[Node], heads: Sequence[Node]) -> set[Tensor]:
    """Return the parameters of the trained layers among `nodes`, and of their ancestors.

    A small layer also counts as trained if no standard initialiser explains its weights. That does
    not apply to `heads`, which often have a custom initialisation and are never reinitialised.
    """
    pretrained_nodes: set[Node] = set()
    for node in reversed(nodes):
        if node in pretrained_nodes:
            continue
        if _is_node_trained(node) or (node not in heads and _is_small_and_modified(node.target)):
            pretrained_nodes |= {node, *find_ancestors(node.inputs)}
    if not pretrained_nodes:
        return set()
    # An adapter, such as LoRA, is zero-initialised to preserve the pretrained layer's output.
    adapters = [node for node in nodes if any(not weight.any() for weight in node.weights)]
    adapter_inputs = [value for node in adapters for value in node.inputs]
    pretrained_nodes |= {*adapters, *find_ancestors(adapter_inputs)}
    # The random part starts at a weight matrix. A preceding normalisation layer is pretrained.
    random_nodes: set[Node] = set()
    for node in nodes:
        has_random_input = any(value.producer in random_nodes for value in node.inputs)
        if node not in pretrained_nodes and (node.has_weights or has_random_input):
            random_nodes.add(node)
    return {
        parameter for node in nodes if node not in random_nodes for parameter in node.parameters
    }


def has_spectral_structure(weight: Tensor) -> bool:
    """Return whether the spectral norm of `weight` exceeds that with randomised signs.

    Initialisers sample independent entries or equal singular values. Unlike a permutation, sign
    randomisation is also valid for initialisers that scale or prune part of the matrix.
    """
    matrix = weight.detach().reshape(len(weight), -1)[:_MAX_MATRIX_SIZE, :_MAX_MATRIX_SIZE]
    matrix = matrix.to("cpu", torch.float32)
    if min(matrix.shape) < 2 or not (matrix.isfinite().all() and matrix.min() < matrix.max()):
        return False
    matrix = matrix - matrix.mean()
    generator = torch.Generator().manual_seed(0)
    signs = 2 * torch.randint(2, (_SIGN_SAMPLE_COUNT, *matrix.shape), generator=generator) - 1
    null_norm = sum(map(_compute_spectral_norm, signs * matrix)) / _SIGN_SAMPLE_COUNT
    sqrt_m, sqrt_n = map(math.sqrt, matrix.shape)
    # Relative scale of the Tracy-Widom distribution for an m × n matrix (Johnstone, 2001).
    relative_scale = (1 / sqrt_m + 1 / sqrt_n) ** (1 / 3) / (2 * (sqrt_m + sqrt_n))
    margin = _MIN_RELATIVE_MARGIN + _TRACY_WIDOM_THRESHOLD * relative_scale
    return _compute_spectral_norm(matrix) > (1 + margin) * null_norm


def is_aligned_with_inputs(
    weight: Tensor, inputs: Tensor, false_positive_rate: float = _FALSE_POSITIVE_RATE
) -> bool:
    """Return whether the output variance of a layer exceeds that with randomised weight signs.

    Training aligns even a narrow layer with the principal components of its inputs.

    Args:
        weight: The weight matrix, of shape (outputs, features).
        inputs: The layer's inputs, reshapable to (samples, features).
        false_positive_rate: The significance level of the test.
    """
    w = weight.detach()[:, :_MAX_MATRIX_SIZE].to("cpu", torch.float32)
    x = inputs.detach().reshape(-1, weight.shape[1])
    x = x[:: 1 + len(x) // _MAX_MATRIX_SIZE, :_MAX_MATRIX_SIZE].to(w)
    w = w - w.mean()
    x = x - x.mean(0)
    covariance = (x.T @ x).fill_diagonal_(0)
    statistic = (w @ covariance * w).sum()
    null_std = (2 * (w**2 @ covariance**2 * w**2).sum()).sqrt()
    # The statistic is at most as skewed as a chi-squared with one degree of freedom per output.
    output_count = len(w)
    quantile = float(chdtri(output_count, false_positive_rate))
    critical_z_score = (quantile - output_count) / math.sqrt(2 * output_count)
    return bool(statistic > critical_z_score * null_std and w.min() < w.max())


@torch.no_grad()
def is_head_trained(heads: Sequence[Node], compute_loss: Callable[[], Tensor]) -> bool:
    """Return whether every sampled permutation of the input features of `heads` raises the loss.

    This detects training that was too short for the tests on weights. For a randomly initialised
    head, it returns after a few calls of `compute_loss`.
    """
    original_weights = {
        weight: weight.detach().clone() for node in heads for weight in node.weights
    }
    original_loss = float(compute_loss().mean())
    generator = torch.Generator().manual_seed(0)

    def compute_permuted_loss() -> float:
        for weight, values in original_weights.items():
            weight.data.copy_(values[:, torch.randperm(values.shape[1], generator=generator)])
        return float(compute_loss().mean())

    try:
        return all(original_loss < compute_permuted_loss() for _ in range(_PERMUTATION_COUNT))
    finally:
        for weight, values in original_weights.items():
            weight.data.copy_(values)


def _is_node_trained(node: Node) -> bool:
    module: Any = node.target
    if not (isinstance(module, nn.Module) or _MATMUL_OPERATION_PATTERN.search(node.operation)):
        # Other parameters, such as positional encodings and decay rates, have structured
        # initial values.
        return False
    batch_count = int(getattr(module, "num_batches_tracked", None) or 0)
    weight = getattr(module, "weight", None)
    if batch_count > _MAX_UNTRAINED_BATCH_COUNT or any(map(has_spectral_structure, node.weights)):
        return True
    if not isinstance(weight, Tensor):
        return False
    if type(module) in _LINEAR_LAYER_CLASSES and getattr(module, "groups", 1) == 1:
        return _is_linear_layer_trained(module, node.inputs[0].tensor)
    # Some initialisers randomise batch norm gains, so those are tested only after a forward pass.
    is_norm = bool(batch_count) or node.operation.endswith(_NORM_OPERATIONS)
    return is_norm and float(weight.detach().float().std(correction=0)) > _MAX_UNTRAINED_GAIN_STD


def _is_small_and_modified(layer: Any) -> bool:
    """Return whether `layer` has a small weight that no standard initialiser explains."""
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        default_bound = layer.hidden_size**-0.5
    elif type(layer) in _LINEAR_LAYER_CLASSES:
        default_bound = layer.weight.shape[1:].numel() ** -0.5
    else:
        return False
    parameters = dict(layer.named_parameters(recurse=False))
    return any(
        not is_plausible_initialisation(
            weight, parameters.get(name.replace("weight", "bias")), default_bound
        )
        for name, weight in parameters.items()
        if re.match(r"weight($|_[ih]h)", name) and 0 < weight.numel() <= _MAX_SMALL_LAYER_WEIGHTS
    )


def _is_linear_layer_trained(layer: Any, inputs: Tensor) -> bool:
    """Apply `is_aligned_with_inputs` to a linear or convolutional `layer`.

    The test has low power for a small layer, so the significance level is relaxed if its weights
    exceed the range of PyTorch's default initialiser.
    """
    weight = layer.weight.detach().flatten(1)
    bias = layer.bias
    if inputs.layout != torch.strided or inputs.dim() < layer.weight.dim():
        return False
    for axis, kernel_size in enumerate(getattr(layer, "kernel_size", ()), start=2):
        if inputs.shape[axis] < kernel_size:
            return False
        stride = max(1, inputs.shape[axis] // _PATCHES_PER_AXIS)
        inputs = inputs[:_MAX_UNFOLDED_SAMPLES].unfold(axis, kernel_size, stride)
    patches = inputs if isinstance(layer, nn.Linear) else inputs.movedim(1, layer.weight.dim() - 1)
    # Other initialisers also exceed that range, but nearly all of them use a constant bias.
    exceeds_default_range = weight.abs().max() > 1.01 * weight.shape[1] ** -0.5
    is_likely_trained = exceeds_default_range and bias is not None and bias.min() < bias.max()
    if is_likely_trained and weight.numel() <= _MAX_SMALL_LAYER_WEIGHTS:
        return is_aligned_with_inputs(weight, patches, _SMALL_LAYER_FALSE_POSITIVE_RATE)
    return is_aligned_with_inputs(weight, patches)


def _compute_spectral_norm(matrix: Tensor) -> float:
    wide_matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    return float(torch.linalg.eigvalsh(wide_matrix @ wide_matrix.T)[-1].sqrt())
