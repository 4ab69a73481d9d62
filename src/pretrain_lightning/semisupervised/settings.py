"""Fine-tuning settings, and the loss terms that they enable."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from pretrain_lightning.errors import STRICT_CONFIG, InputError
from pretrain_lightning.messages import Message, Setting
from pretrain_lightning.nn.batch_norm import BatchNormNetwork
from pretrain_lightning.nn.gated import FeatureGatedNetwork
from pretrain_lightning.nn.network import Network
from pretrain_lightning.objectives.optimizer import Fraction, LrSchedule, OptimizerConfig
from pretrain_lightning.semisupervised.base import Adversarial, GateL1Penalty, Term
from pretrain_lightning.semisupervised.unlabelled import (
    Consistency,
    Entropy,
    FixedPseudoLabels,
    VirtualAdversarial,
)

Auto = Literal["auto"]

_AUTO_DEFAULTS = {
    "lr": 0.005,
    "weight_decay": 0.01,
    "dropout": 0.2,
    "rounds": 1,
    "batch_norm": False,
    "augment": False,
    "blend": False,
    "input_dropout": 0.0,
    "swap": 0.0,
    "column_cost": 0.0,
    "virtual": 0.0,
    "entropy": 0.0,
    "consistency": 0.0,
    "pseudo_labels": 0.0,
}


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class FinetuneSpec(OptimizerConfig):
    """The `finetune.*` settings, which docs/configuration.md explains.

    Example:
        >>> FinetuneSpec(lr=0.001, adversarial=0.1).filled().dropout
        0.2
    """

    epochs: NonNegativeInt | Literal["auto"] = "auto"
    """Number of epochs. 0 disables fine-tuning."""
    rounds: PositiveInt | Auto = "auto"
    """Number of passes over the labelled samples per epoch."""
    batch_size: PositiveInt | Literal["auto"] = "auto"
    lr: PositiveFloat | Auto = "auto"  # type: ignore[assignment]
    lr_schedule: LrSchedule = "one_cycle"
    weight_decay: NonNegativeFloat | Auto = "auto"  # type: ignore[assignment]
    input_dropout: Fraction | Auto = "auto"
    dropout: Fraction | Auto = "auto"
    swap: Fraction | Auto = "auto"
    column_cost: NonNegativeFloat | Auto = "auto"
    dropconnect: Fraction = 0.0
    adversarial: NonNegativeFloat = 0.0
    virtual: NonNegativeFloat | Auto = "auto"
    """Radius of virtual adversarial training."""
    entropy: NonNegativeFloat | Auto = "auto"
    consistency: NonNegativeFloat | Auto = "auto"
    pseudo_labels: NonNegativeFloat | Auto = "auto"
    """Weight of the pseudo-labels from a checkpoint's features, which replace `consistency`."""
    blend: bool | Auto = "auto"
    """Whether tabular networks then distil a blend of their predictions and two shallow models."""
    batch_norm: bool | Auto = "auto"
    """Whether to train with batch norm. In a built-in model, `virtual` and `entropy` imply it."""
    probe: bool = False
    """Whether to freeze the encoder and fit only a linear head."""
    shift: NonNegativeInt = 0
    """Maximum random translation of an image or signal, in pixels."""
    flip: bool = False
    augment: bool | Auto = "auto"
    """Whether to apply the modality's augmentations to the labelled samples."""
    label_smoothing: Fraction = 0.0
    patience: PositiveInt | None = None
    """Number of epochs without validation improvement before early stopping."""

    def filled(self, *defaults: Mapping[str, Any]) -> FinetuneSpec:
        """Replace every `auto` by its value in the last of `defaults` that defines it.

        A setting that none of them defines gets its built-in default, if it has one.
        """
        merged_defaults: dict[str, Any] = dict(_AUTO_DEFAULTS)
        for overrides in defaults:
            merged_defaults.update(overrides)
        resolved_values = {
            name: value for name, value in merged_defaults.items() if getattr(self, name) == "auto"
        }
        return replace(self, **resolved_values)

    def resolve(self) -> FinetuneConfig:
        """Return the settings that a stage reads, with the default value for each `auto`."""
        spec = self.filled()
        values = {field.name: getattr(spec, field.name) for field in fields(FinetuneConfig)}
        return FinetuneConfig(**values)


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class FinetuneConfig(OptimizerConfig):
    """The fields of `FinetuneSpec` that `FinetuneStage` reads, without `auto`."""

    rounds: int
    input_dropout: float
    dropout: float
    swap: float
    column_cost: float
    dropconnect: float
    adversarial: float
    virtual: float
    entropy: float
    consistency: float
    pseudo_labels: float
    batch_norm: bool
    shift: int
    flip: bool
    augment: bool
    label_smoothing: float
    patience: int | None

    @property
    def is_semi_supervised(self) -> bool:
        return any((self.virtual, self.entropy))

    @property
    def uses_unlabelled(self) -> bool:
        return self.is_semi_supervised or bool(self.consistency or self.pseudo_labels)

    @property
    def uses_batch_norm(self) -> bool:
        return self.batch_norm or self.is_semi_supervised

    def check_task(self, *, is_classification: bool) -> None:
        """Raise InputError if `virtual` or `entropy` is set without a classification task."""
        if (self.virtual or self.entropy) and not is_classification:
            raise InputError(
                t"{Setting('finetune.virtual')} and {Setting('finetune.entropy')} need classes.",
                "Set them to 0.",
            )

    def make_terms(
        self, class_prior: Tensor | None, pseudo_labels: Tensor | None = None
    ) -> list[Term]:
        """Return the enabled loss terms, in evaluation order.

        Args:
            class_prior: Class probabilities, or None if the task is not classification.
            pseudo_labels: The precomputed pseudo-labels, if any.
        """
        self.check_task(is_classification=class_prior is not None)
        terms: list[Term] = []
        if self.adversarial:
            terms.append(Adversarial(self.adversarial))
        if self.virtual:
            terms.append(VirtualAdversarial(self.virtual))
        if self.pseudo_labels and pseudo_labels is not None:
            terms.append(FixedPseudoLabels(self.pseudo_labels, augment=self.augment))
        elif self.consistency:
            terms.append(Consistency(self.consistency))
        if self.entropy and class_prior is not None:
            terms.append(Entropy(self.entropy, class_prior))
        if self.column_cost:
            terms.append(GateL1Penalty(self.column_cost))
        return terms

    def make_training_copy(self, network: Network) -> BatchNormNetwork | FeatureGatedNetwork | None:
        """Return the reparametrised copy to train instead of `network`, or None if not needed."""
        if self.uses_batch_norm and (self.column_cost or self.dropconnect):
            raise InputError(
                t"{Setting('finetune.batch_norm')}, virtual and entropy do not work with "
                t"column_cost or dropconnect.",
                "Disable one of the two groups.",
            )
        if self.batch_norm or self.column_cost or self.dropconnect:
            network.stack.require_tied(
                Message(t"{Setting('finetune.batch_norm')}, column_cost or dropconnect")
            )
        if not network.stack.is_tied:
            return None
        if self.uses_batch_norm:
            return BatchNormNetwork(network)
        return FeatureGatedNetwork(network) if self.column_cost else None
