"""One LightningModule per stage type, and the callbacks that pass state between stages."""

from pretrain_lightning.training.stages.finetuning import FinetuneStage
from pretrain_lightning.training.stages.handoff import Handoff
from pretrain_lightning.training.stages.pretraining import PretrainStage

__all__ = ["FinetuneStage", "Handoff", "PretrainStage"]
