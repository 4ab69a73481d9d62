"""The blend stage for tables: its Gaussian process, its model weights and its fold isolation."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import assert_same_weights, read_result, train_new_run
from sklearn.gaussian_process import kernels

from pretrain_lightning import FinetuneStage, PretrainedRegressor
from pretrain_lightning.semisupervised.gaussian_process import (
    Kernel,
    compute_likelihood_gradient,
    compute_posterior_means,
)
from pretrain_lightning.training import blending


def test_kernel_matches_scikit_learn():
    kernel = Kernel(1, torch.arange(3), torch.zeros(3, dtype=torch.long))
    x = torch.randn(1, 9, 3)
    kernel.relevance.data.normal_()
    scaled_x = (x * kernel.relevance.exp() / 3**0.5)[0].detach().numpy()
    rational_quadratic = kernels.RationalQuadratic(length_scale=2**0.5, alpha=1)
    expected = rational_quadratic(scaled_x) + kernels.DotProduct(sigma_0=0)(scaled_x / np.e)
    np.testing.assert_allclose(kernel(x, x)[0].detach(), expected, atol=1e-4)


def test_likelihood_gradient_matches_autograd():
    factor = torch.randn(2, 6, 6)
    y = torch.randn(2, 6, 3)
    covariance = factor @ factor.mT + torch.eye(6)
    covariance64 = covariance.double().requires_grad_()
    normal = torch.distributions.MultivariateNormal(torch.zeros(6).double(), covariance64[:, None])
    (expected,) = torch.autograd.grad(-normal.log_prob(y.mT.double()).sum(), covariance64)
    torch.testing.assert_close(compute_likelihood_gradient(covariance, y), expected.float())


def test_gaussian_process_fits_relevant_columns_from_training_labels_only():
    x = torch.randn(400, 12)
    input_layout = (torch.arange(12), torch.zeros(12, dtype=torch.long))
    true_y = (2 * x[:, :1]).sin() * x[:, 1:2]
    member_indices = [torch.arange(120)]

    def predict_means(y):
        generator = torch.Generator().manual_seed(0)
        weights = torch.ones(150)
        return compute_posterior_means(x, y, weights, member_indices, *input_layout, generator)[0]

    predictions = predict_means(true_y[:150])
    assert (predictions - true_y).std() < 0.5 * true_y.std()
    permuted_holdout_y = torch.cat([true_y[:120], true_y[120:150].flip(0)])
    torch.testing.assert_close(predict_means(permuted_holdout_y), predictions, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("residual_stds", "expected_weights", "tolerance"),
    [
        pytest.param([1, 9, 9], [1, 0, 0], 0.02, id="one accurate model"),
        pytest.param([1, 1, 1], [1 / 3] * 3, 0.07, id="equally accurate models"),
    ],
)
def test_blend_weights_decrease_with_residuals(residual_stds, expected_weights, tolerance):
    residuals = torch.randn(4_000, 1, 3) * torch.tensor(residual_stds)
    weights = blending.fit_blend_weights(residuals)
    assert weights.tolist() == pytest.approx(expected_weights, abs=tolerance)


def make_regression_table(row_count=700, label_count=80):
    """Return inputs, smooth targets, and the targets with NaN after the first `label_count`."""
    x = np.random.default_rng(0).uniform(-2, 2, (row_count, 8))
    y = np.sin(2 * x[:, 0]) + x[:, 1] ** 2
    return x, y, np.where(np.arange(row_count) < label_count, y, np.nan)


def test_blend_lowers_error_and_reports_it_accurately():
    x, y, partial_y = make_regression_table()
    baseline_model, blended_model = (
        PretrainedRegressor("none", hidden=[64, 64], finetune={"blend": blend}).fit(x, partial_y)
        for blend in (False, "auto")
    )
    baseline_error = (baseline_model.predict(x) - y)[80:].std()
    blended_error = (blended_model.predict(x) - y)[80:].std()
    assert blended_error < 0.7 * baseline_error
    assert 0.6 < blended_model.model_.record.metrics["test_rmse"] / blended_error < 1.7


def test_random_labels_are_not_predicted_out_of_fold():
    x = make_regression_table(80)[0]
    y = np.random.default_rng(1).normal(size=80)
    metrics = PretrainedRegressor("none", hidden=[64]).fit(x, y).model_.record.metrics
    assert metrics["test_rmse"] > 0.95 * metrics["test_constant_rmse"]


@pytest.mark.parametrize("interrupt_point", ["before_blend_stage", "during_blend_stage"])
def test_interrupted_blend_resumes_to_identical_weights(interrupt_point, monkeypatch):
    x, _, y = make_regression_table(120, 30)
    pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv("t.csv", index=False)
    overrides = "data=table", "data.path=t.csv", "data.target=y", "finetune.blend=true"
    overrides += "data.folds=3", "trainer.accelerator=cpu"
    reference_run = train_new_run(*overrides, "study=reference")
    assert read_result(reference_run)["stages"][-1]["name"] == "blend"
    original_hook = FinetuneStage.on_train_epoch_start

    def exit_in_third_blend_epoch(stage):
        if (stage.record.name, stage.current_epoch) == ("blend", 2):
            raise SystemExit
        original_hook(stage)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("pretrain_lightning.training.stages.checkpoint._MAX_SAVE_TIME_FRACTION", 1e9)
        if interrupt_point == "during_blend_stage":
            patch.setattr(FinetuneStage, "on_train_epoch_start", exit_in_third_blend_epoch)
        else:
            patch.setattr(blending, "compute_blend", mock.Mock(side_effect=SystemExit))
        train_new_run(*overrides)
    assert_same_weights(train_new_run(*overrides), reference_run)
