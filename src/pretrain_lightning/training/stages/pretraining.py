"""The stage that trains one layer, or an entire stack, with one objective."""

from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from pretrain_lightning.data.rows import Inputs
from pretrain_lightning.errors import InputError
from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.matmul import Precision, parse_precision
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives import Objective
from pretrain_lightning.training.stages.base import EpochLoader, Stage
from pretrain_lightning.training.stages.config import Seeds, StageConfig


class StageInputs(NamedTuple):
    """The data of an `ObjectiveStage`."""

    train: Inputs
    monitor_batches: tuple[Tensor, Tensor] | None = None
    """A training batch and a validation batch, for `Objective.compute_monitors`."""


class InputProvider(Callback):
    """A callback from which an `ObjectiveStage` takes inputs that depend on earlier stages."""

    def get_stage_inputs(self) -> StageInputs:
        """Return the inputs of the running stage. Called after this callback's `setup`."""
        raise NotImplementedError


class ObjectiveStage(Stage):
    """A stage that trains `layer` in place with `objective`.

    Args:
        layer: A tied layer, a stack or a user's encoder, as the objective's scope requires.
        objective: The loss, with any auxiliary parameters.
        config: The stage's settings. `config.optimizer` is that of `objective`.
        inputs: The training samples. By default an `InputProvider` callback supplies them.
    """

    def __init__(
        self, layer: Any, objective: Objective, config: StageConfig, inputs: Inputs | None = None
    ) -> None:
        super().__init__(config)
        self.layer = layer
        self.objective = objective
        self._explicit_inputs = None if inputs is None else StageInputs(inputs)
        self._is_set_up = False

    @property
    def mac_count(self) -> int:
        return self.layer.mac_count

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._inputs = self._explicit_inputs or self._request_inputs()
        if self._is_set_up:
            return
        with ForkedRng(*self.seeds, self.record.name), torch.no_grad():
            example = self._inputs.train.get_example_batch()
            if isinstance(self.layer, Layer | Stack):
                example = example.to(self.trainer.strategy.root_device, torch.float32)
                self.layer.to(self.trainer.strategy.root_device)
            self.objective.setup(self.layer, example)
            self.objective.to(self.trainer.strategy.root_device)
            if any(map(nn.parameter.is_lazy, self.objective.parameters())):
                self.objective.loss(self.layer, example)
        self._is_set_up = True

    def _request_inputs(self) -> StageInputs:
        for callback in reversed(self.trainer.callbacks):  # type: ignore[attr-defined]
            if isinstance(callback, InputProvider):
                return callback.get_stage_inputs()
        raise InputError("A PretrainStage needs Handoff(stack, inputs) among the callbacks.")

    def teardown(self, stage: str) -> None:
        """Free the inputs, which the Trainer's reference cycles would retain."""
        del self._inputs

    @property
    def is_static(self) -> bool:  # type: ignore[override]
        return self.objective.is_static

    def train_dataloader(self) -> EpochLoader:
        return self.make_shuffled_loader(self._inputs.train)

    def compute_gradients(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.device) if isinstance(self.layer, Stack) else batch
        loss, gradients = self.objective.compute_gradients(self.layer, batch, self.noise)
        for parameter, gradient in gradients.items():
            if parameter.requires_grad:
                gradient = gradient.to_dense().to(parameter.dtype)
                # Fused optimisers assume that a gradient has the strides of its parameter.
                if gradient.stride() != parameter.stride():
                    gradient = torch.empty_like(parameter).copy_(gradient)
                parameter.grad = gradient
        return loss

    @torch.no_grad()
    def compute_epoch_metrics(self) -> dict[str, Tensor]:
        if not (batches := self._inputs.monitor_batches):
            return {}
        metrics = self.objective.compute_monitors(self.layer, *batches, self.noise)
        return {f"val_{name}": value for name, value in metrics.items()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        local_state = {name: tensor.cpu() for name, tensor in self.objective.state.items()}
        checkpoint["objective_states"] = [
            self.trainer.strategy.broadcast(local_state, rank)
            for rank in range(self.trainer.world_size)
        ]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        device = self.trainer.strategy.root_device
        for name, tensor in checkpoint["objective_states"][self.global_rank].items():
            self.objective.state[name] = tensor.to(device)


class PretrainStage(ObjectiveStage):
    """A stage that trains `layer` in place, on the inputs that a `Handoff` callback supplies.

    Args:
        layer: A layer of the Handoff's stack, or for a joint objective the stack itself.
        objective: The training objective, with its optimiser settings.
        batch_size: Number of samples per batch. Under DDP, a batch is sharded across the ranks.
        precision: Precision of the matrix products. Weights stay in float32.
        seed: Seed of the batch order and the noise. The global RNG state is not modified.
        name: Prefix of the logged metrics.

    Attributes:
        record: The stage's per-epoch metrics and its duration.

    Example:
        >>> stack = Stack.dense([8, 4])
        >>> stage = PretrainStage(stack[0], RBM(), batch_size=16)
        >>> Trainer(max_epochs=2, callbacks=Handoff(stack, torch.rand(64, 8)), **quiet).fit(stage)
        >>> stage.record.epochs
        2
    """

    def __init__(
        self,
        layer: Any,
        objective: Objective,
        *,
        batch_size: int = 128,
        precision: Precision = "auto",
        seed: Seeds = 0,
        name: str = "pretrain",
    ) -> None:
        config = StageConfig(
            name=name,
            optimizer=objective.optimizer,
            batch_size=batch_size,
            dtype=parse_precision(precision),
            seed=seed,
            uses_global_rng=not objective.is_built_in(),
        )
        super().__init__(layer, objective, config)
