"""Matrix products with the fastest kernel for the hardware, and the selection of precision."""

import os
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from pretrain_lightning._compat import apply_onednn_linear
from pretrain_lightning.nn.cpu_features import is_mkl_slow, read_cpu_flags
from pretrain_lightning.nn.members import multiply_members

Precision = Literal["auto", "float32", "bfloat16"]

# Number of multiply-adds per product below which a faster kernel's overhead exceeds its gain.
_MIN_ONEDNN_MACS = 2_000_000
_MIN_BFLOAT16_MACS = {"cpu": 8_000_000, "cuda": 4_000_000_000}
_MIN_BUFFERED_WEIGHT_SIZE = 50_000  # Number of elements; see `MixedPrecision`.


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # oneDNN emulates bfloat16 slowly if ONEDNN_MAX_CPU_ISA excludes the native instructions.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    is_enabled = any(isa in max_isa for isa in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return is_enabled and "avx512_bf16" in read_cpu_flags()


def parse_precision(precision: Precision) -> torch.dtype | None:
    """Return the dtype that `precision` names, or None for "auto"."""
    return None if precision == "auto" else getattr(torch, precision)


def select_compute_dtype(precision: Precision, device: torch.device, mac_count: int) -> torch.dtype:
    """Return the dtype for matrix products on `device`. Weights stay in float32.

    For `precision="auto"`, it depends on `mac_count`, the multiply-adds of the largest product.
    """
    if dtype := parse_precision(precision):
        return dtype
    if has_native_bfloat16(device) and mac_count >= _MIN_BFLOAT16_MACS[device.type]:
        return torch.bfloat16
    return torch.float32


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Return a context that runs products in `dtype`, and casts each weight once per entry."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


class MixedPrecision:
    """A context for one training step, whose products run in `dtype` with float32 master weights.

    Autocast would allocate a cast of each weight and of its gradient in every step. On the CPU,
    reusing both buffers saves up to a third of the step time.
    """

    def __init__(
        self, parameters: Iterable[Tensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._autocast = autocast_to(dtype, device)
        self._weight_buffers = [
            (weight, weight.data, torch.empty_like(weight, dtype=dtype), torch.empty_like(weight))
            for weight in parameters
            if weight.is_cpu
            and weight.dtype != dtype
            and weight.numel() >= _MIN_BUFFERED_WEIGHT_SIZE
        ]

    def __enter__(self) -> None:
        for weight, master_weight, cast_buffer, _ in self._weight_buffers:
            weight.data = cast_buffer.copy_(master_weight)
        self._autocast.__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        self._autocast.__exit__(*exc_info)
        for weight, master_weight, _, gradient_buffer in self._weight_buffers:
            weight.data = master_weight
            if weight.grad is not None:
                weight.grad = gradient_buffer.copy_(weight.grad)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`. `weight` may have a leading member axis."""
    if weight.dim() == 3:
        return matmul(x, weight.mT, bias)
    if _is_onednn_faster(x, weight):
        return _OneDnnLinear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b + bias`. With `linear(a, b.T)`, autocast would recast the view on each call."""
    if _is_onednn_faster(a, b):
        return _OneDnnLinear.apply(a, b.mT, bias)
    if b.dim() == 3:  # One batched product for all members.
        return multiply_members(a, b) if bias is None else multiply_members(a, b) + bias
    return a @ b if bias is None else torch.addmm(bias, a, b)


def _is_onednn_faster(a: Tensor, b: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()  # An exported model may contain only standard operators.
        and is_mkl_slow()
        and a.shape[0] * b.numel() >= _MIN_ONEDNN_MACS
        and a.dtype == b.dtype == torch.float32
        and a.is_cpu
        and a.dim() == 2
        and not torch.is_autocast_enabled("cpu")
    )


class _OneDnnLinear(torch.autograd.Function):
    """Autograd support for oneDNN's linear kernel on strided tensors, which defines no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return apply_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            matmul(grad, weight) if x_needs_grad else None,
            matmul(grad.mT, x) if weight_needs_grad else None,
            grad.sum(-2) if bias_needs_grad else None,
        )
