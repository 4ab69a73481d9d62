"""Bounded buffer of labelled samples that later updates of a run train on again."""

from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from pretrain_lightning.errors import InputError
from pretrain_lightning.files import write_atomically

REPLAY_BUFFER_FILE = "rehearsal.safetensors"


class ReplayBuffer(NamedTuple):
    """Preprocessed inputs, encoded targets and retention priorities of labelled samples."""

    inputs: Tensor
    targets: Tensor
    priorities: Tensor

    @classmethod
    def load(cls, run_directory: Path) -> ReplayBuffer | None:
        """Return the buffer stored in `run_directory`, or None if there is none."""
        path = run_directory / REPLAY_BUFFER_FILE
        try:
            buffer = cls(**safetensors.torch.load(path.read_bytes()))
            if buffer.priorities.any() and buffer.inputs.any():
                return buffer
        except FileNotFoundError:
            return None
        except safetensors.SafetensorError, TypeError:
            pass
        raise InputError(f"{path} is corrupt. Restore it, or delete it.")

    def save(self, run_directory: Path) -> None:
        write_atomically(run_directory / REPLAY_BUFFER_FILE, safetensors.torch.save(self._asdict()))


def sample_priorities(sample_losses: Tensor, is_classification: bool, seed: int) -> Tensor:
    """Return a random priority per sample, proportional to the square root of its error.

    Args:
        sample_losses: Result of `compute_sample_losses`, of shape (samples, losses).
        is_classification: Whether column 1 of `sample_losses` is the cross-entropy. Otherwise the
            columns are squared errors.
        seed: Random seed of the priorities.
    """
    errors = (
        -torch.expm1(-sample_losses[:, 1]) if is_classification else sample_losses.sum(1).sqrt()
    )
    uniform_noise = torch.rand(len(errors), generator=torch.Generator().manual_seed(seed))
    return (errors + 1e-12).sqrt() / uniform_noise
