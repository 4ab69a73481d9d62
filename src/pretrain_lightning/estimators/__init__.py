"""The scikit-learn interface: a classifier, a regressor and a transformer that wrap `fit`."""

from pretrain_lightning.estimators.base import Pretrainer
from pretrain_lightning.estimators.splitting import SemiSupervisedKFold
from pretrain_lightning.estimators.supervised import PretrainedClassifier, PretrainedRegressor

__all__ = ["PretrainedClassifier", "PretrainedRegressor", "Pretrainer", "SemiSupervisedKFold"]
