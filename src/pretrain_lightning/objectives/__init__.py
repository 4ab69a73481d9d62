"""Unsupervised training objectives for layers and encoders. Depends only on torch."""

from pretrain_lightning.objectives.augmented import AugmentedObjective
from pretrain_lightning.objectives.autoencoder import Autoencoder
from pretrain_lightning.objectives.base import JointObjective, Objective
from pretrain_lightning.objectives.columns import SwapDenoising
from pretrain_lightning.objectives.dbm import DBM
from pretrain_lightning.objectives.deep_autoencoder import DeepAutoencoder
from pretrain_lightning.objectives.denoising import TwoViews
from pretrain_lightning.objectives.distillation import FeatureDistillation
from pretrain_lightning.objectives.rbm import RBM
from pretrain_lightning.objectives.wake_sleep import WakeSleep

__all__ = [
    "DBM",
    "RBM",
    "AugmentedObjective",
    "Autoencoder",
    "DeepAutoencoder",
    "FeatureDistillation",
    "JointObjective",
    "Objective",
    "SwapDenoising",
    "TwoViews",
    "WakeSleep",
]
