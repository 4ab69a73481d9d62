"""The deep autoencoder, which trains all layers of a pretrained stack jointly."""

from typing import Any

from torch import Tensor

from pretrain_lightning.errors import validate_arguments
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives.autoencoder import Criterion
from pretrain_lightning.objectives.base import Gradients, JointObjective, differentiate_loss
from pretrain_lightning.objectives.optimizer import Fraction


class DeepAutoencoder(JointObjective):
    """The stack unrolled into an autoencoder with untied weights (Hinton and Salakhutdinov, 2006).

    Args:
        criterion: "cross_entropy" or half the "squared_error".
        noise: Dropout probability of the inputs.
        binary_code: Whether to decode sampled top units, so that binarising the code loses little.
    """

    @validate_arguments
    def __init__(
        self,
        *,
        criterion: Criterion = "cross_entropy",
        noise: Fraction = 0.0,
        binary_code: bool = False,
        **optimizer: Any,
    ) -> None:
        super().__init__(**optimizer)
        self.criterion = criterion
        self.noise = noise
        self.binary_code = binary_code

    def setup(self, layer: Stack, v: Tensor) -> None:
        for tied_layer in layer:
            tied_layer.untie()

    def compute_gradients(self, layer: Stack, v: Tensor, rng: RandomGenerator) -> Gradients:
        code = layer(rng.dropout(v, self.noise))
        if self.binary_code:  # Straight-through estimator.
            code = code + (rng.bernoulli(code.detach(), code) - code.detach())
        pre_activation = layer.down(code).float()
        visible = layer.visible
        if self.criterion == "squared_error":
            losses = visible.compute_squared_error(v, visible.mean(pre_activation)) / 2
        else:
            losses = visible.cross_entropy(pre_activation, v.float())
        return differentiate_loss(losses.mean(), layer.parameters())
