"""Evaluation of frozen features with a linear probe and with k nearest neighbours."""

import numpy as np
import torch
from torch import Tensor, nn

from pretrain_lightning.data.splits import make_inner_holdout
from pretrain_lightning.evaluation import baselines
from pretrain_lightning.evaluation.evaluator import Evaluator
from pretrain_lightning.nn.network import Network

_NEIGHBOUR_COUNT = 5
_ABSENT_CLASS_LOGIT = -30.0  # For a class without training samples.


def fit_linear_probe(
    network: Network, evaluator: Evaluator, train_indices: np.ndarray, seed: int
) -> None:
    """Fit `network.head` on frozen features, and add kNN metrics to `evaluator`.

    The penalty is selected on an inner holdout of `train_indices`, which `seed` determines.
    """
    data = evaluator.data
    train_set = _extract_features(network, evaluator, train_indices)
    x, y, weights = train_set
    mean = x.mean(0)
    # All units use one scale, since per-unit scaling would amplify nearly inactive units.
    scale = float(np.sqrt(x.var(0).sum() / 10)) or 1.0
    holdout_mask = make_inner_holdout(
        data.source, train_indices, baselines.INNER_HOLDOUT_FRACTION, seed
    )
    scaled_set = baselines.Examples((x - mean) / scale, y, weights)
    model = baselines.tune_and_refit("logistic", scaled_set, holdout_mask, seed)
    weight, bias = _get_coefficients(model, network.head)
    with torch.no_grad():
        network.head.weight.copy_(weight / scale)
        network.head.bias.copy_(bias - network.head.weight @ torch.from_numpy(mean))
    _evaluate_knn(network, evaluator, train_set)


def _extract_features(
    network: Network, evaluator: Evaluator, indices: np.ndarray
) -> baselines.Examples:
    data = evaluator.data
    features = evaluator.map_samples(network.stack, indices, lambda x: network.stack(x).flatten(1))
    return baselines.Examples.from_arrays(
        features, data.get_labelled_rows(indices)[1], data.get_sampling_weights(indices)
    )


def _evaluate_knn(network: Network, evaluator: Evaluator, train_set: baselines.Examples) -> None:
    """Record the held-out error of distance-weighted kNN on L2-normalised features."""
    from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
    from sklearn.preprocessing import normalize

    target = evaluator.data.target_encoder
    assert target
    knn_class = KNeighborsClassifier if target.classes else KNeighborsRegressor
    knn = knn_class(min(_NEIGHBOUR_COUNT, len(train_set.x)), weights="distance")
    knn.fit(normalize(train_set.x), train_set.y)
    for partition, indices in evaluator.holdout_indices.items():
        x, y, _ = _extract_features(network, evaluator, indices)
        predictions = knn.predict(normalize(x))
        if target.classes:
            evaluator.metrics[f"{partition}_knn_error"] = float(np.mean(predictions != y))
        else:
            squared_errors = ((predictions - y) * target.scales) ** 2
            evaluator.metrics[f"{partition}_knn_rmse"] = float(np.sqrt(squared_errors.mean()))


def _get_coefficients(model: baselines.Estimator, head: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of the linear `model`, in the shapes that `head` has."""
    weight = np.zeros(head.weight.shape, np.float32)
    bias = np.full(len(weight), _ABSENT_CLASS_LOGIT, np.float32)
    if hasattr(model, "estimators_"):
        for output_index, regressor in enumerate(model.estimators_):
            weight[output_index] = regressor.coef_
            bias[output_index] = regressor.intercept_
    else:
        # With two classes, scikit-learn scores only the second.
        scored_classes = model.classes_[-len(model.coef_) :]
        bias[model.classes_] = 0
        weight[scored_classes] = model.coef_
        bias[scored_classes] = model.intercept_
    return torch.from_numpy(weight), torch.from_numpy(bias)
