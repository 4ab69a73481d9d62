"""The base classes of objectives, and their interface to the training stages."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain_lightning.nn.boltzmann import reconstruct_inputs
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives.optimizer import OptimizerConfig
from pretrain_lightning.transforms.modalities import Modality

MAX_LOGGED_SAMPLES = 16
"""Number of samples per batch in the logged loss: enough for a smooth epoch mean, and cheap."""


class Scope(Enum):
    """The module that an objective's methods receive as `layer`."""

    LAYER = auto()
    """One tied layer at a time."""
    STACK = auto()
    """An entire `Stack` of tied layers."""
    STACK_OR_ENCODER = auto()
    """A `Stack` if every block of the network is tied, and otherwise the entire encoder."""
    ENCODER = auto()
    """The entire encoder, regardless of the types of its blocks."""


@dataclass(frozen=True)
class Requirements:
    """The inputs that a plan must provide for an objective."""

    scope: Scope
    forward_pass_count: int = 1
    """Number of encoder passes for each sample, for the budget of a whole-encoder stage."""
    needs_views: bool = False
    """Whether `bind_modalities` must be called with the modalities of the inputs."""
    needs_teacher: bool = False
    """Whether each batch is a `DistillationBatch`."""


class Gradients(NamedTuple):
    loss: Tensor
    """The loss to log, which may differ from the function that was differentiated."""
    by_parameter: dict[Tensor, Tensor]


def differentiate_loss(loss: Tensor, parameters: Iterable[Tensor]) -> Gradients:
    """Return the gradients of `loss.sum()` for the trainable `parameters` that it depends on."""
    trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
    gradients = torch.autograd.grad(loss.sum(), trainable_parameters, allow_unused=True)
    by_parameter = {
        parameter: gradient
        for parameter, gradient in zip(trainable_parameters, gradients, strict=True)
        if gradient is not None
    }
    return Gradients(loss.detach(), by_parameter)


class Objective(nn.Module):
    """An unsupervised training objective for one layer. A subclass needs only `loss`.

    An objective is a module, so it may have parameters, such as those of a decoder. They are
    trained with the layer. Each layer gets a separate copy; lazy modules adapt to the layer's size.
    `loss` may draw from the global RNGs, which the stage seeds and restores.

    Args:
        **optimizer: `optimizer` ("adamw" or "sgd"), `lr`, `lr_schedule` ("constant", "cosine" or
            "one_cycle"), `momentum` and `weight_decay`.

    Attributes:
        state: Tensors that persist between batches, and are checkpointed. Unlike buffers, they
            are not synchronised between the processes of a distributed run.

    Example:
        >>> class Untied(Objective):
        ...     def setup(self, layer, v):
        ...         self.decoder = nn.Linear(layer(v).shape[-1], v.shape[-1])
        ...
        ...     def loss(self, layer, v):
        ...         return (self.decoder(layer(v)) - v).square().mean()
        >>> Untied(lr=0.01).optimizer.lr
        0.01
    """

    takes_members = False
    """Whether the objective supports a leading member axis, to train several seeds in one batch."""
    is_static = False
    """Whether the objective leaves `state` empty and never synchronises, as CUDA graphs require."""

    def __init__(self, **optimizer: Any) -> None:
        super().__init__()
        self.optimizer = OptimizerConfig(**optimizer)
        self.state: dict[str, Tensor] = {}

    @classmethod
    def get_default_settings(cls) -> dict[str, Any]:
        """Return the default value of every constructor argument, including the optimiser's."""
        defaults = {field.name: field.default for field in fields(OptimizerConfig)}
        for subclass in reversed(cls.__mro__[: cls.__mro__.index(Objective)]):
            signature = inspect.signature(subclass.__init__)  # type: ignore[misc]
            for parameter in list(signature.parameters.values())[1:]:
                if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                    defaults[parameter.name] = parameter.default
        return defaults

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("pretrain_lightning.")

    @classmethod
    def get_requirements(cls) -> Requirements:
        return Requirements(Scope.LAYER)

    def bind_modalities(
        self, modalities: Sequence[Modality], *, is_batch_independent: bool = True
    ) -> None:
        """Receive the fitted modality of each input tensor, if `needs_views` is declared.

        If `is_batch_independent` is False, as for graphs with edge indices, batches must not be
        concatenated.
        """
        self.is_batch_independent = is_batch_independent
        self.modalities: Any = nn.ModuleList(modalities)

    def setup(self, layer: Any, v: Tensor) -> None:
        """Create any parameters whose shapes depend on `layer` or on its input batch `v`."""

    def loss(self, layer: Any, v: Tensor) -> Tensor:
        """Return the scalar to minimise, for `layer` and a batch `v` of its visible units."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(self, layer, v).")

    def compute_gradients(self, layer: Any, v: Tensor, rng: RandomGenerator) -> Gradients:
        """Differentiate `loss`. Override this method if a closed form is faster than autograd."""
        return differentiate_loss(self.loss(layer, v), [*layer.parameters(), *self.parameters()])

    def compute_monitors(
        self, layer: Any, train_batch: Tensor, validation_batch: Tensor, rng: RandomGenerator
    ) -> dict[str, Tensor]:
        """Return the metrics to log after each epoch, by name."""
        return {"reconstruction": layer.compute_reconstruction_error(validation_batch).mean(-1)}


class JointObjective(Objective):
    """The last step of a schedule, whose methods receive the entire `Stack` as `layer`.

    If a user's network has modules other than tied layers, `layer` is the callable encoder.

    Example:
        >>> class Invariance(JointObjective):
        ...     def loss(self, layer, v):
        ...         return (layer(v) - layer(v + 0.1 * torch.randn_like(v))).square().mean()
        >>> encoder = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.GELU())
        >>> pretrain(encoder, torch.rand(64, 8), [Invariance()], epochs=1, progress=False)[0].name
        'stack/step1-invariance'
    """

    @classmethod
    def get_requirements(cls) -> Requirements:
        if cls.is_built_in():
            return Requirements(Scope.STACK)
        return Requirements(Scope.STACK_OR_ENCODER, forward_pass_count=2)

    def prepare_stack(self, stack: Stack) -> None:
        """Validate or configure `stack` before any of its layers is pretrained."""

    def compute_monitors(
        self, layer: Any, train_batch: Tensor, validation_batch: Tensor, rng: RandomGenerator
    ) -> dict[str, Tensor]:
        reconstruction = reconstruct_inputs(layer, validation_batch)
        errors = layer.visible.compute_squared_error(validation_batch, reconstruction)
        return {"reconstruction": errors.mean(-1)}
