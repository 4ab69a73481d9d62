"""Images of a run: first-layer filters during training, reconstructions and generated samples."""

import io
from pathlib import Path

import numpy as np
import torch

from pretrain_lightning.files import write_atomically
from pretrain_lightning.model.model import Model
from pretrain_lightning.nn import boltzmann
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.objectives import DBM, RBM
from pretrain_lightning.study.image_grid import render_filter_grid, render_sample_grid
from pretrain_lightning.training.stages.filters import MAX_FILTER_COUNT
from pretrain_lightning.training.trials import Trial

NamedImages = dict[str, np.ndarray]

_GIBBS_STEP_COUNT = 1_000


def render_filter_images(model: Model) -> NamedImages:
    """Return one image per snapshot of the first layer's filters in `model.record`."""
    assert model.record
    if not model.record.filters:
        return {}
    weight = model.stack[0].weight
    filter_shape = weight.shape[1:] if weight.dim() > 2 else model.metadata.inputs.input_shape
    return {
        f"filters/{title}": render_filter_grid(filters.numpy(), filter_shape)
        for title, filters in model.record.filters.items()
    }


@torch.no_grad()
def render_generative_images(model: Model, trial: Trial) -> NamedImages:
    """Return reconstructions of validation images, and samples if the last stage is an RBM or DBM.

    The result is empty if the inputs are not images, or `model` was not pretrained.
    """
    preprocessor = model.metadata.inputs
    stack = model.pretrained_stack
    stages = trial.spec.expand_stages()
    if len(preprocessor.input_shape) == 1 or stack is None:
        return {}
    inputs = trial.data.get_rows(trial.split.validation).subsample_evenly(MAX_FILTER_COUNT)
    inputs_and_reconstructions = torch.cat([inputs, boltzmann.reconstruct_inputs(stack, inputs)])
    batches = {"validation rows above their reconstructions": inputs_and_reconstructions}
    if stages and boltzmann.can_sample(stack) and isinstance(stages[-1].objective, RBM | DBM):
        sample_count = len(inputs_and_reconstructions)
        batches["samples"] = boltzmann.sample_inputs(
            stack, sample_count, _GIBBS_STEP_COUNT, RandomGenerator(trial.spec.seed)
        )
    images = {
        name: render_sample_grid(np.asarray(preprocessor.decode(batch.numpy())), len(inputs))
        for name, batch in batches.items()
    }
    return {name: image for name, image in images.items() if image is not None}


def save_images(path: Path, images: NamedImages) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **images)
    write_atomically(path, buffer.getvalue())
