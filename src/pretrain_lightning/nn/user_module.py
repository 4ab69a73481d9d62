"""An adapter that makes a user's module the only layer of a stack."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pretrain_lightning.nn.layers import Layer


class UserModuleLayer(Layer):
    """A layer that wraps `module`. Without a decoder, it cannot reconstruct or sample."""

    def __init__(self, module: nn.Module, input_shape: Sequence[int]) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.input_shape = tuple(input_shape)
        self.row_axis = -len(input_shape) - 1
        # This forward pass also initialises lazy modules.
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            features = self.eval().up(torch.zeros(2, *input_shape))
        self.hidden_shape = (features.shape[1],)
        self.output_shape = self.hidden_shape
        self._mac_count = counter.get_total_flops() // 4  # 2 samples, and 2 FLOPs per multiply-add.

    @property
    def mac_count(self) -> int:
        return self._mac_count

    def up(self, v: Tensor, *, bias: bool = True) -> Tensor:
        return self.module(v).flatten(1)

    def activate(self, pre_activation: Tensor) -> Tensor:
        return pre_activation

    def transposed(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    correlate = transposed
