"""Fast random number generation with explicit generators, and reproducible seeding."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVEL_COUNT = 1 << 16
_OFFSET_COUNT = 1 << 7
_MIN_BUFFER_SIZE = (
    16_384  # Number of values drawn in advance, since overhead dominates small draws.
)


def derive_seed(*key: int | str) -> int:
    """Return a 32-bit seed that is a deterministic function of all elements of `key`."""
    return random.Random(repr(key)).getrandbits(32)


class RandomGenerator:
    """A random number generator for one model, or for the members of a batched model.

    If `seeds` is a sequence, the first axis of every draw is the member axis. On the CPU, a
    member's values depend only on that member's seed.
    """

    def __init__(self, seeds: int | Sequence[int], device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._member_shape = () if isinstance(seeds, int) else (len(seeds),)
        self.generator = torch.Generator(self.device)
        self.manual_seed(seeds)

    def manual_seed(self, seeds: int | Sequence[int]) -> None:
        member_seeds = [seeds] if isinstance(seeds, int) else seeds
        self.generator.manual_seed(member_seeds[0])
        self._bit_generators = [np.random.SFC64(seed) for seed in member_seeds]
        self._value_buffers = dict.fromkeys(
            ("uniform", "normal"), torch.empty(len(member_seeds), 0)
        )

    def uniform(self, like: Tensor) -> Tensor:
        """Return uniform float32 values between 0 and 1, with the shape of `like`."""
        if not like.is_cpu:
            return torch.rand(like.shape, generator=self.generator, device=self.device)
        return self._draw_buffered("uniform", like)

    def normal(self, like: Tensor) -> Tensor:
        """Return standard normal values, with the shape and dtype of `like`."""
        if not like.is_cpu:
            return torch.empty_like(like).normal_(generator=self.generator)
        return self._draw_buffered("normal", like).to(like.dtype)

    def bernoulli(self, probability: Tensor | float, like: Tensor) -> Tensor:
        """Return 1 with `probability` and 0 otherwise, with the shape and dtype of `like`."""
        return self.uniform(like).lt_(probability).to(like.dtype)

    def dropout(self, x: Tensor, probability: float) -> Tensor:
        """Zero each element of `x` with `probability`, and rescale to preserve the mean."""
        if not probability:
            return x
        return x * self.bernoulli(1 - probability, x).div_(1 - probability)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Return uniform integers in [0, `high`), with shape (*members, *shape)."""
        size = (*self._member_shape, *shape)
        if self.device.type != "cpu":
            return torch.randint(high, size, generator=self.generator, device=self.device)
        count = math.prod(shape)
        words = np.stack([generator.random_raw(count) for generator in self._bit_generators])
        return torch.from_numpy((words % np.uint64(high)).view(np.int64)).view(size)

    def _draw_buffered(self, distribution: str, like: Tensor) -> Tensor:
        buffer = self._value_buffers[distribution]
        count = like.numel() // len(self._bit_generators)
        if buffer.shape[1] < count:
            buffer = self._generate_uniform(max(count, _MIN_BUFFER_SIZE))
            if distribution == "normal":
                buffer.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))
        # `.data` has a separate version counter, so in-place changes keep earlier draws valid.
        values = buffer.data[:, :count]
        self._value_buffers[distribution] = buffer[:, count:]
        if like.dim() == 4 and not like.is_contiguous():  # Preserve the channels-last layout.
            return values.view(like.movedim(1, -1).shape).movedim(-1, 1)
        return values.view(like.shape)

    def _generate_uniform(self, count: int) -> Tensor:
        """Return uniform values of shape (members, `count`), from 16 bits of SFC64 per value.

        Torch's CPU generator is slower. One random offset per member shifts the 16-bit grid,
        which gives `uniform < p` the resolution of float32, also for `p` near 0 and 1.
        """
        word_count = math.ceil(count / 4) + 1
        member_words = [generator.random_raw(word_count) for generator in self._bit_generators]
        words = np.stack(member_words) if len(member_words) > 1 else member_words[0][None]
        offset_fractions = (words[:, -1:] % _OFFSET_COUNT + 0.5) / _OFFSET_COUNT
        offsets = torch.from_numpy((offset_fractions / _LEVEL_COUNT).astype("f"))
        levels = torch.from_numpy(words.view(np.uint16)[:, :count]).float()
        return torch.add(offsets, levels, alpha=1 / _LEVEL_COUNT, out=levels)


class ForkedRng:
    """A context that seeds the global RNGs from `key`, and restores their state on exit.

    Users' objectives, modules and datasets draw from the global RNGs. Entering the context again
    resumes its random sequence. If `device` is an accelerator, its RNG is forked too.
    """

    def __init__(self, *key: int | str, device: torch.device | None = None) -> None:
        self._seed = derive_seed(*key)
        self._inner_state = None
        is_accelerator = device is not None and device.type != "cpu"
        self._device_module = torch.get_device_module(device) if is_accelerator else None
        self._device = device

    def __enter__(self) -> None:
        self._outer_state = self._get_state()
        if self._inner_state is not None:
            self._set_state(self._inner_state)
            return
        random.seed(self._seed)
        np.random.seed(self._seed)
        torch.default_generator.manual_seed(self._seed)
        if self._device_module:
            device_state = torch.Generator(self._device).manual_seed(self._seed).get_state()
            self._device_module.set_rng_state(device_state, self._device)

    def __exit__(self, *_: Any) -> None:
        self._inner_state = self._get_state()
        self._set_state(self._outer_state)

    def _get_state(self) -> Any:
        device_state = self._device_module and self._device_module.get_rng_state(self._device)
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), device_state

    def _set_state(self, state: Any) -> None:
        python_state, numpy_state, torch_state, device_state = state
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if self._device_module:
            self._device_module.set_rng_state(device_state, self._device)
