"""Layer-wise unsupervised pretraining for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pretrain_lightning.version import __version__ as __version__

if TYPE_CHECKING:
    from pretrain_lightning.callback.callback import PretrainCallback as PretrainCallback
    from pretrain_lightning.callback.function import pretrain as pretrain
    from pretrain_lightning.cli.sweep import sweep as sweep
    from pretrain_lightning.data.rows import Rows as Rows
    from pretrain_lightning.errors import DivergenceError as DivergenceError
    from pretrain_lightning.errors import InputError as InputError
    from pretrain_lightning.estimators import PretrainedClassifier as PretrainedClassifier
    from pretrain_lightning.estimators import PretrainedRegressor as PretrainedRegressor
    from pretrain_lightning.estimators import Pretrainer as Pretrainer
    from pretrain_lightning.estimators import SemiSupervisedKFold as SemiSupervisedKFold
    from pretrain_lightning.nn.network import Network as Network
    from pretrain_lightning.nn.stack import Stack as Stack
    from pretrain_lightning.objectives import RBM as RBM
    from pretrain_lightning.objectives import Autoencoder as Autoencoder
    from pretrain_lightning.objectives import JointObjective as JointObjective
    from pretrain_lightning.objectives import Objective as Objective
    from pretrain_lightning.semisupervised.base import Term as Term
    from pretrain_lightning.semisupervised.settings import FinetuneSpec as FinetuneSpec
    from pretrain_lightning.semisupervised.tasks import Classification as Classification
    from pretrain_lightning.semisupervised.tasks import Regression as Regression
    from pretrain_lightning.study.loading import load as load
    from pretrain_lightning.training.stages import FinetuneStage as FinetuneStage
    from pretrain_lightning.training.stages import Handoff as Handoff
    from pretrain_lightning.training.stages import PretrainStage as PretrainStage

# Public names are imported lazily, so that `--help` and `load` do not import Lightning.
_MODULE_BY_NAME = {
    "RBM": "objectives",
    "Autoencoder": "objectives",
    "Classification": "semisupervised.tasks",
    "DivergenceError": "errors",
    "FinetuneSpec": "semisupervised.settings",
    "FinetuneStage": "training.stages",
    "Handoff": "training.stages",
    "InputError": "errors",
    "JointObjective": "objectives",
    "Network": "nn.network",
    "Objective": "objectives",
    "PretrainCallback": "callback.callback",
    "PretrainStage": "training.stages",
    "PretrainedClassifier": "estimators",
    "PretrainedRegressor": "estimators",
    "Pretrainer": "estimators",
    "Regression": "semisupervised.tasks",
    "Rows": "data.rows",
    "SemiSupervisedKFold": "estimators",
    "Stack": "nn.stack",
    "Term": "semisupervised.base",
    "load": "study.loading",
    "pretrain": "callback.function",
    "sweep": "cli.sweep",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
