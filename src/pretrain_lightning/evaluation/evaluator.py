"""Metrics of a trained model, computed on the CPU in float32 like inference after `load`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.data.features.preprocessor import FeaturePreprocessor
from pretrain_lightning.data.folds import mark_singleton_labels
from pretrain_lightning.data.rows import LabelledRows, get_chunk_size, shard_batch_indices
from pretrain_lightning.data.splits import PreprocessedDataset, make_inner_holdout
from pretrain_lightning.data.targets import TargetEncoder
from pretrain_lightning.data.text.documents import DocumentInputs
from pretrain_lightning.evaluation import baselines, calibration, intervals, likelihood, retrieval
from pretrain_lightning.evaluation.calibration import LogitCorrection, fit_temperature
from pretrain_lightning.evaluation.conformal import ConformalCalibration, fit_conformal_calibrations
from pretrain_lightning.evaluation.index import FeatureIndex, HashIndex
from pretrain_lightning.nn.boltzmann import reconstruct_inputs
from pretrain_lightning.nn.matmul import autocast_to
from pretrain_lightning.nn.network import Ensemble, Network, get_stack
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.semisupervised.tasks import Classification, MultiLabel, Regression, Task

_MAX_CONFUSION_CLASS_COUNT = 100
_BASE_RATE_SAMPLE_COUNT = 10_000

OutputFunction = Callable[[np.ndarray], Tensor]
"""A function from sample indices to logits or standardised regression values."""


def make_task(target: TargetEncoder) -> Task:
    if target.scales:
        return Regression(target.scales)
    return Classification() if target.classes else MultiLabel()


@torch.no_grad()
def compute_sample_losses(
    network: Network | Ensemble,
    task: Task,
    data: LabelledRows,
    dtype: torch.dtype = torch.float32,
    shard: tuple[int, int] = (0, 1),
    postprocess: Callable[[Tensor], Tensor] = lambda output: output,
) -> Tensor:
    """Return the per-sample losses of `task`, with the samples along dimension -2.

    Args:
        network: The network to evaluate.
        task: The task that defines the losses.
        data: The samples and their targets.
        dtype: The autocast dtype of the forward pass.
        shard: The rank and the world size. Every sample belongs to exactly one rank.
        postprocess: A function that is applied to the outputs before the loss.
    """
    samples, targets = data
    device = next(network.parameters()).device
    batch_size = get_chunk_size(get_stack(network).max_width)
    indices = torch.arange(len(samples), device=samples.index_device)
    losses = []
    for batch_indices in shard_batch_indices(indices, batch_size, *shard):
        with autocast_to(dtype, device):
            outputs = network(samples.read(batch_indices).to(device, dtype))
        batch_targets = targets.index_select(int(samples.member_count > 0), batch_indices)
        outputs = postprocess(outputs.float())
        losses.append(task.compute_sample_losses(outputs, batch_targets.to(device)))
    return torch.cat(losses, -2)


@dataclass
class Evaluator:
    """An accumulator of a run's results. The last evaluation sets the primary `metric`."""

    data: PreprocessedDataset
    metric: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    conformal: list[ConformalCalibration] = field(default_factory=list)

    @property
    def holdout_indices(self) -> dict[str, np.ndarray]:
        """The sample indices of the non-empty partitions "val" and "test", in that order."""
        partitions = {"val": self.data.split.validation, "test": self.data.split.test}
        return {name: indices for name, indices in partitions.items() if len(indices)}

    @property
    def task(self) -> Task:
        assert self.data.target_encoder
        return make_task(self.data.target_encoder)

    def compute_outputs(self, network: Network | Ensemble, indices: np.ndarray) -> Tensor:
        return self.map_samples(get_stack(network), indices, network)

    def compute_out_of_fold_outputs(self, members: Sequence[OutputFunction]) -> Tensor | None:
        """Return the outputs for `split.out_of_fold`, or None if the split has no folds.

        A sample's output comes from the function in `members` that was trained without it.
        """
        train_indices = self.data.split.train
        folds = self.data.split.folds
        if not folds:
            return None
        fold_ids = folds.fold_ids
        outputs = torch.cat(
            [members[fold](train_indices[fold_ids == fold]) for fold in folds.evaluated_members]
        )
        fold_order = np.argsort(fold_ids[fold_ids >= 0], kind="stable")
        return outputs[np.argsort(fold_order)]

    def fit_correction(
        self, model: OutputFunction, out_of_fold_logits: Tensor | None, *, has_prior: bool = False
    ) -> LogitCorrection:
        """Fit the temperature and the prior shift of a classifier, whether network or baseline.

        Args:
            model: The classifier, which is called on the validation samples.
            out_of_fold_logits: Logits for `split.out_of_fold`, which replace the validation set.
            has_prior: Whether the classifier was trained on the true class prior.
        """
        data = self.data
        split = data.split
        target = data.target_encoder
        if not target or target.scales:
            return LogitCorrection()
        shift: Tensor | float = 0.0
        if split.class_prior is not None and not has_prior:
            train_labels = data.get_labelled_rows(split.train)[1]
            class_sizes = torch.bincount(train_labels, minlength=target.output_count)
            expected_sizes = torch.from_numpy(split.class_prior) * class_sizes.sum()
            shift = (expected_sizes / (class_sizes + 0.5)).log().float()
        # Validation samples follow the true prior, unless they are a balanced subset too.
        has_training_prior = split.allows_selection or out_of_fold_logits is not None
        calibration_shift = 0.0 if has_training_prior else shift
        if target.class_weights:
            shift = shift + torch.tensor(target.class_weights).log()
        indices = split.validation if out_of_fold_logits is None else split.out_of_fold
        if not len(indices):
            return LogitCorrection(shift=shift)
        logits = model(indices) if out_of_fold_logits is None else out_of_fold_logits
        if out_of_fold_logits is not None and target.classes:
            singleton_mask = mark_singleton_labels(data.get_labelled_rows(split.train)[1])
            calibration_mask = ~np.isin(indices, split.train[singleton_mask])
            logits = logits[calibration_mask]
            indices = indices[calibration_mask]
        labels = data.get_labelled_rows(indices)[1]
        weights = data.get_sampling_weights(indices)
        return LogitCorrection(fit_temperature(logits, labels, calibration_shift, weights), shift)

    def fit_baseline(self, name: baselines.BaselineName, seed: int) -> list[OutputFunction]:
        """Fit and evaluate the baseline `name`. Return one model per fold, or a single model."""
        split = self.data.split
        fit_model = _BaselineFitter(self.data, name, seed).fit
        members = []
        if folds := split.folds:
            members = [
                fit_model(split.train[folds.get_train_mask(fold)])
                for fold in folds.evaluated_members
            ]
        out_of_fold_outputs = self.compute_out_of_fold_outputs(members)
        # Fitted lazily, since cross-validation without held-out samples never calls this model.
        get_full_model = cache(partial(fit_model, split.train))
        correction = self.fit_correction(
            lambda indices: get_full_model()(indices), out_of_fold_outputs
        )
        self.evaluate_predictions(
            lambda indices: correction(get_full_model()(indices)),
            None if out_of_fold_outputs is None else correction(out_of_fold_outputs),
        )
        return members or [get_full_model()]

    def evaluate_reconstruction(self, stack: Stack) -> None:
        """Record the mean squared reconstruction error per held-out sample."""

        def compute_squared_errors(v: Tensor) -> Tensor:
            return (v - reconstruct_inputs(stack, v)).square().sum(-1)

        self.metric = "reconstruction"
        for partition, indices in self.holdout_indices.items():
            errors = self.map_samples(stack, indices, compute_squared_errors)
            self.metrics[f"{partition}_reconstruction"] = float(errors.mean())
            self._record_interval(intervals.compute_mean_interval, errors.numpy(), indices)

    def evaluate_likelihood(
        self, stack: Stack, config: likelihood.AnnealingConfig, rng: RandomGenerator
    ) -> None:
        """Record the negative log-likelihood per held-out sample, in nats."""
        self.metric = "nll"
        validation_samples = self.data.get_rows(self.data.split.validation)
        validation_inputs = validation_samples.subsample_evenly(_BASE_RATE_SAMPLE_COUNT)
        estimates = likelihood.estimate_log_partition(stack, validation_inputs, config, rng)
        for partition, indices in self.holdout_indices.items():
            log_weights = self.map_samples(
                stack, indices, lambda v: likelihood.compute_log_weights(stack, v, rng)
            )
            mean_log_weight = float(log_weights.mean())
            mean_nll = estimates.get("exact", estimates["ais"]) - mean_log_weight
            self.metrics[f"{partition}_nll"] = mean_nll
            sample_nlls = mean_nll + mean_log_weight - log_weights.numpy()
            self._record_interval(intervals.compute_mean_interval, sample_nlls, indices)
        for method, log_partition in estimates.items():
            self.metrics[f"test_log_likelihood_{method}"] = mean_log_weight - log_partition

    def build_search_index(self, stack: Stack) -> HashIndex | FeatureIndex | None:
        """Index the documents or images, if any. Evaluate hash retrieval if there are classes."""
        source = self.data.source
        preprocessor = self.data.preprocessor
        if not source.media:
            return None
        all_indices = np.arange(len(source))
        if isinstance(preprocessor, FeaturePreprocessor):
            width = len(preprocessor.blocks[0].origins)
            inputs = self.map_samples(stack, all_indices, lambda x: x[:, :width].half())
            return FeatureIndex.from_features(source.media.names, inputs.numpy())
        if not isinstance(source.inputs, DocumentInputs):
            return None
        features = self.map_samples(stack, all_indices, stack.compute_code).numpy()
        word_counts = source.inputs.get_word_counts(preprocessor)
        search_index = HashIndex.from_features(
            source.media.names, features, word_counts, self.data.split.pretrain
        )
        if source.targets and source.targets.classes:
            self._evaluate_retrieval(search_index, features.shape[1], source.targets.values)
        return search_index

    def _evaluate_retrieval(
        self, search_index: HashIndex, bit_count: int, labels: np.ndarray
    ) -> None:
        """Record the precision of held-out queries against the labelled training documents."""
        train_indices = self.data.split.pretrain
        corpus_indices = train_indices[self.data.source.label_mask[train_indices]]
        if len(corpus_indices) <= retrieval.REPORTED_DEPTH:
            return  # Every method would retrieve the entire corpus.
        distance_functions = retrieval.make_distance_functions(
            search_index.codes, bit_count, search_index.vectors, train_indices
        )
        for partition, query_indices in self.holdout_indices.items():
            curves = {
                name: retrieval.compute_precision_recall(
                    distance_function, labels, query_indices, corpus_indices
                )
                for name, distance_function in distance_functions.items()
            }
            for name, curve in curves.items():
                precision = np.interp(retrieval.REPORTED_DEPTH, curve["depth"], curve["precision"])
                self.metrics[f"{partition}_precision_at_100_{name}"] = float(precision)
            error = 1 - self.metrics[f"{partition}_precision_at_100_codes"]
            self.metrics[f"{partition}_retrieval_error"] = error
            self.metric = "retrieval_error"
            self.details["retrieval"] = curves
            # Wilson's interval assumes the Bernoulli variance, an upper bound for any fraction.
            evaluated_indices = query_indices[: retrieval.MAX_QUERY_COUNT]
            errors = np.full(len(evaluated_indices), error)
            self._record_interval(intervals.compute_error_interval, errors, evaluated_indices)

    def evaluate_predictions(
        self, model: OutputFunction, out_of_fold_outputs: Tensor | None
    ) -> None:
        """Record the supervised metrics of `model` on the validation and test partitions.

        `out_of_fold_outputs` replace an empty partition. If they are None, evaluation stops there.
        """
        target = self.data.target_encoder
        assert target is not None
        task = make_task(target)
        self.metric = task.metric
        for partition in ("val", "test"):
            is_out_of_fold = partition not in self.holdout_indices
            indices = self.holdout_indices.get(partition, self.data.split.out_of_fold)
            raw_outputs = out_of_fold_outputs if is_out_of_fold else model(indices)
            if raw_outputs is None:
                return
            outputs = target.clip_outputs(raw_outputs)
            targets = self.data.get_labelled_rows(indices)[1]
            if target.scales:  # The test partition is last, so its calibration is retained.
                self.conformal = fit_conformal_calibrations(
                    target.decode(outputs.numpy()), target.decode(targets.numpy())
                )
            weights = self.data.source.targets.get_error_weights(indices)  # type: ignore[union-attr]
            losses = intervals.linearize_weighted_losses(
                task.compute_sample_losses(outputs, targets), weights
            )
            for name, value in task.compute_metrics(losses.sum(0).double() / len(indices)).items():
                self.metrics[f"{partition}_{name}"] = float(value)

        # The remaining metrics use the test partition only.
        constant_outputs = self._predict_constant(indices, is_out_of_fold=is_out_of_fold)
        self._record_interval(
            partial(intervals.compute_task_interval, task, output_count=target.output_count),
            losses.numpy(),
            indices,
        )
        test_metrics = {}
        if target.classes:
            test_metrics = calibration.compute_multiclass_metrics(outputs, targets)
            self._record_confusion_matrix(target, outputs, targets)
        elif target.labels:
            test_metrics = calibration.compute_multilabel_metrics(outputs, targets)
        constant_losses = intervals.linearize_weighted_losses(
            task.compute_sample_losses(constant_outputs, targets), weights
        )
        constant_metrics = task.compute_metrics(constant_losses.double().mean(0))
        test_metrics[f"constant_{task.metric}"] = float(constant_metrics[task.metric])
        self.metrics |= {f"test_{name}": value for name, value in test_metrics.items()}

    def _record_confusion_matrix(
        self, target: TargetEncoder, logits: Tensor, labels: Tensor
    ) -> None:
        class_count = target.output_count
        if class_count > _MAX_CONFUSION_CLASS_COUNT:
            return
        counts = torch.bincount(labels * class_count + logits.argmax(-1), minlength=class_count**2)
        self.details["classes"] = [str(label) for label in target.classes or ()]
        self.details["confusion"] = counts.view(class_count, class_count).tolist()

    def _predict_constant(self, indices: np.ndarray, *, is_out_of_fold: bool) -> Tensor:
        """Return outputs for `indices` that predict the majority class or the mean target.

        With forward-chaining folds, a fold's constant depends only on earlier samples.
        """
        split = self.data.split
        folds = split.folds
        target = self.data.target_encoder
        targets = self.data.source.targets
        assert target and targets

        def compute_outputs(train_indices: np.ndarray, evaluated_indices: np.ndarray) -> Tensor:
            y = self.data.get_labelled_rows(train_indices)[1].numpy()
            weights = targets.get_error_weights(train_indices)
            constant: Any
            if target.labels:
                constant = np.average(np.nan_to_num(y - 0.5), 0, weights)
            elif not target.classes:
                constant = np.average(y, 0, weights)
            elif split.class_prior is None:
                constant = np.bincount(y, weights, target.output_count)
            else:
                constant = split.class_prior * (target.class_weights or 1)
            return torch.from_numpy(constant).float().expand(len(evaluated_indices), -1)

        if not (is_out_of_fold and folds and folds.is_forward_chaining):
            return compute_outputs(split.train, indices)
        members = [
            partial(compute_outputs, split.train[folds.get_train_mask(fold)])
            for fold in folds.evaluated_members
        ]
        outputs = self.compute_out_of_fold_outputs(members)
        assert outputs is not None
        return outputs

    def _record_interval(
        self, compute_interval: Callable[..., Any], values: np.ndarray, indices: np.ndarray
    ) -> None:
        """Store the confidence interval of `values`. The last call, for the test set, prevails."""
        interval = compute_interval(values.astype(float), self.data.source.get_cluster_ids(indices))
        self.details |= {"interval": interval, "rows_judged": len(indices)}

    @torch.no_grad()
    def map_samples(
        self, stack: Stack, indices: np.ndarray, function: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Apply `function` to the samples at `indices`, in chunks that are sized for `stack`."""
        chunks = self.data.get_rows(indices).iterate_chunks(get_chunk_size(stack.max_width))
        return torch.cat([function(chunk) for chunk in chunks])


@dataclass
class _BaselineFitter:
    """The training procedure of the baseline `name` on subsets of `data`."""

    data: PreprocessedDataset
    name: baselines.BaselineName
    seed: int

    def fit(self, train_indices: np.ndarray) -> OutputFunction:
        """Fit on `train_indices`. A multi-label target gets one binary classifier per label."""
        target = self.data.target_encoder
        assert target
        label_count = len(target.labels or ())
        class_count = 2 if label_count else len(target.classes or ())
        label_indices = range(label_count) if label_count else [None]
        models = [self._fit_estimator(train_indices, label_index) for label_index in label_indices]

        def compute_outputs(indices: np.ndarray) -> Tensor:
            x = self._get_examples(indices).x
            outputs = [baselines.compute_outputs(model, x, class_count) for model in models]
            if label_count:
                return torch.from_numpy(np.hstack([np.diff(logits) for logits in outputs]))
            return torch.from_numpy(outputs[0])

        return compute_outputs

    def _fit_estimator(self, indices: np.ndarray, label_index: int | None) -> baselines.Estimator:
        """Tune and fit one estimator, for the label `label_index` or else the entire target."""
        split = self.data.split
        validation_indices = self._select_labelled(split.validation, label_index)
        train_indices = self._select_labelled(indices, label_index)
        if not len(train_indices):
            return baselines.fit_constant(self._get_examples(indices).x, self.seed)
        train_set = self._get_examples(train_indices, label_index)
        if len(validation_indices) and split.allows_selection:
            validation_set = self._get_examples(validation_indices, label_index)
            return baselines.fit_best_candidate(self.name, train_set, validation_set, self.seed)
        holdout_mask = make_inner_holdout(
            self.data.source, train_indices, baselines.INNER_HOLDOUT_FRACTION, self.seed
        )
        return baselines.tune_and_refit(self.name, train_set, holdout_mask, self.seed)

    def _get_examples(
        self, indices: np.ndarray, label_index: int | None = None
    ) -> baselines.Examples:
        samples, y = self.data.get_labelled_rows(indices)
        weights = self.data.get_sampling_weights(indices)
        if label_index is not None:
            y = y[:, label_index].long()
        return baselines.Examples.from_arrays(samples.to_tensor(), y, weights)

    def _select_labelled(self, indices: np.ndarray, label_index: int | None) -> np.ndarray:
        """Return the `indices` at which the label `label_index` is not NaN."""
        if label_index is None:
            return indices
        y = self.data.get_labelled_rows(indices)[1]
        return indices[~y[:, label_index].isnan().numpy()]
