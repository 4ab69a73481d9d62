"""Model serialisation: tensors and JSON metadata in one safetensors file, without pickle."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import nn

from pretrain_lightning.data.array.preprocessor import ArrayPreprocessor
from pretrain_lightning.data.features.preprocessor import FeaturePreprocessor
from pretrain_lightning.data.image.source import ImagePreprocessor
from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.data.targets import TargetEncoder
from pretrain_lightning.data.text.documents import TextPreprocessor
from pretrain_lightning.errors import InputError
from pretrain_lightning.evaluation.conformal import ConformalCalibration
from pretrain_lightning.evaluation.novelty import CodeDensity
from pretrain_lightning.files import FORMAT_VERSION, write_atomically
from pretrain_lightning.model.migration import migrate_metadata
from pretrain_lightning.model.module import build_module
from pretrain_lightning.nn.architecture import LayerSpec, build_layers
from pretrain_lightning.nn.network import Ensemble, Network, TrainedModule
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.weights import make_corrupt_file_error, read_weights, serialize_weights


class ModelMetadata(BaseModel):
    """The data, other than the weights, that is required to rebuild a model."""

    format: int = FORMAT_VERSION
    layers: list[LayerSpec]
    inputs: Annotated[
        ArrayPreprocessor
        | ImagePreprocessor
        | TablePreprocessor
        | TextPreprocessor
        | FeaturePreprocessor,
        Field(discriminator="kind"),
    ]
    module: dict[str, Any] | None = None
    """The `_target_` and arguments of a user-defined module, which replaces `layers`."""
    boltzmann: bool = False
    target: TargetEncoder | None = None
    dropconnect: float = 0.0
    members: int = 0
    """Number of networks in the ensemble, or 0 for a single network."""
    codes: CodeDensity | None = None
    """The density for outlier scores. None without pretraining, and in format 1."""
    conformal: list[ConformalCalibration] = []
    """One calibration per regression target, since format 3."""
    caveats: list[str] = []
    """Limitations of the reported error and of the prediction intervals."""
    spec: dict[str, Any] = {}
    """The training settings. Loading imports none of the classes that they name."""
    rows_seen: dict[str, int] = {}

    def build_stack(self) -> Stack:
        if self.module:
            shape = self.inputs.input_shape
            return Stack([build_module(self.module, (1, *shape) if len(shape) == 2 else shape)])
        stack = Stack(build_layers(self.inputs.input_shape, self.inputs.units, self.layers))
        if self.boltzmann:
            stack.couple_layers()
        if input_columns := self.inputs.input_columns:
            stack.group_inputs(input_columns)
        return stack

    def get_image_shape(self, stack: Stack) -> Sequence[int]:
        """Return the shape that shift augmentation gives one input sample of `stack`."""
        return self.inputs.input_shape if stack.is_dense else stack[0].input_shape

    def build_module(self) -> TrainedModule:
        """Return a randomly initialised stack or, with a `target`, a network or an ensemble."""
        if self.target is None:
            return self.build_stack()
        networks = [
            Network(self.build_stack(), self.target.output_count, self.dropconnect)
            for _ in range(max(1, self.members))
        ]
        if self.members:
            return Ensemble(networks, is_classifier=bool(self.target.classes))
        return networks[0]


def save_module(path: Path, module: nn.Module, metadata: ModelMetadata) -> None:
    """Write the state dict of `module` and `metadata` to `path` atomically."""
    arrays = {
        name: tensor.cpu().contiguous().numpy() for name, tensor in module.state_dict().items()
    }
    write_atomically(path, serialize_weights(arrays, metadata.model_dump_json()))


def load_module(path: Path, *, trust: bool = False) -> tuple[TrainedModule, ModelMetadata]:
    """Return the frozen module in the file `path`, in evaluation mode, and its metadata.

    Args:
        path: A file that `save_module` wrote, in any supported format version.
        trust: Whether to import and run the code of a user-defined module that the file names.
    """
    arrays, raw_metadata = read_weights(path)
    try:
        metadata = ModelMetadata.model_validate(migrate_metadata(raw_metadata, path.parent))
        if metadata.module and not trust:
            raise InputError(
                f"{path.parent} needs the code of {metadata.module['_target_']!r}, and opening it "
                "runs that code. If you trust these files, add --trust, or trust=True in Python."
            )
        # The meta device allocates no initial weights. A user-defined module needs real tensors,
        # since it may have some that are not in its state dict.
        with ForkedRng(0) if metadata.module else torch.device("meta"):
            module = metadata.build_module()
        state_dict = {name: torch.tensor(array) for name, array in arrays.items()}
        module.load_state_dict(state_dict, assign=True)
    except KeyError, ValidationError, RuntimeError:
        raise make_corrupt_file_error(path) from None
    return module.eval().requires_grad_(False), metadata


def save_fingerprints(path: Path, fingerprints: np.ndarray) -> None:
    header = json.dumps({"format": FORMAT_VERSION})
    write_atomically(path, serialize_weights({"fingerprints": fingerprints}, header))


def load_fingerprints(path: Path) -> np.ndarray | None:
    return read_weights(path)[0]["fingerprints"] if path.exists() else None
