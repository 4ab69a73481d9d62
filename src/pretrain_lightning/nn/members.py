"""Batching of dense models of equal shape into one model, whose tensors have a leading member axis.

A weight has shape (members, outputs, inputs), a bias (members, 1, outputs), and a batch (members,
samples, inputs). Layers and objectives operate on trailing axes, so they need no special case.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pretrain_lightning.nn.cpu_features import is_mkl_slow

_SIMD_WIDTH = 32  # Maximum number of floats per iteration of torch's vectorised loops.
_ALIGNMENT_FLOATS = 16
_MAY_USE_NUMPY = ContextVar("may_use_numpy", default=True)


def join_members[M: nn.Module](modules: Sequence[M]) -> M:
    """Return a module whose tensors stack those of `modules` along a new leading axis."""
    batched_module = copy.deepcopy(modules[0])
    states = [module.state_dict() for module in modules]
    for name, tensor in batched_module.state_dict(keep_vars=True).items():
        tensor.data = torch.stack([torch.atleast_2d(state[name]) for state in states])
    return batched_module


@torch.no_grad()
def split_members[M: nn.Module](batched_module: M, modules: Sequence[M]) -> None:
    """Copy the tensors of each member of `batched_module` to the corresponding one of `modules`."""
    state = batched_module.state_dict()
    for member_index, module in enumerate(modules):
        for name, tensor in module.state_dict().items():
            tensor.copy_(state[name][member_index].view_as(tensor))


def get_simd_padding(element_count: int) -> int:
    """Return the number of elements that pad `element_count` to a multiple of the SIMD width."""
    return -element_count % _SIMD_WIDTH


def apply_with_simd_padding(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply the elementwise `function` to `x`, with results independent of the other members.

    Without padding, torch processes the last elements with scalar code, which rounds differently.
    """
    if x.dim() != 3 or not x.is_cpu or torch.compiler.is_compiling():
        return function(x)
    padding = get_simd_padding(x.numel())
    if not padding:
        return function(x)
    padded_output = function(functional.pad(x.flatten(), (0, padding)))
    return padded_output[: x.numel()].view(x.shape)


def multiply_members(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` per member, bitwise independent of the other members on the CPU.

    BLAS changes its summation order if an output does not start at an aligned address.
    """
    needs_grad = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if not a.is_cpu:
        return torch.bmm(a, b)
    return _AlignedProduct.apply(a, b) if needs_grad else _multiply_aligned(a, b)


def _multiply_aligned(a: Tensor, b: Tensor) -> Tensor:
    width = b.shape[-1]
    padding = -width % _ALIGNMENT_FLOATS
    if not padding:
        return _multiply_batched(a, b)
    return _multiply_batched(a, functional.pad(b, (0, padding)))[..., :width].contiguous()


@contextmanager
def use_batch_invariant_matmul() -> Iterator[None]:
    """Restrict member products to torch, since OpenBLAS's rounding depends on the batch size."""
    with _MAY_USE_NUMPY.set(False):
        yield


def _multiply_batched(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`. If MKL is slow, use OpenBLAS's small-matrix kernels through NumPy views."""
    is_float32 = a.dtype == b.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_float32 and is_mkl_slow() and _MAY_USE_NUMPY.get():
        with np.errstate(all="ignore"):  # The stage reports a member that diverges.
            return torch.from_numpy(a.detach().numpy() @ b.detach().numpy())
    return torch.bmm(a, b)


class _AlignedProduct(torch.autograd.Function):
    """An aligned batched product whose weight gradient has the weight's layout, avoiding a copy."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _multiply_aligned(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        a_needs_grad, b_needs_grad = ctx.needs_input_grad
        a = a.to(gradient.dtype)
        b = b.to(gradient.dtype)
        return (
            _multiply_aligned(gradient, b.mT) if a_needs_grad else None,
            _multiply_aligned(gradient.mT, a).mT if b_needs_grad else None,
        )
