"""Post-training steps: calibration on held-out labels, evaluation, and assembly of the `Model`."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from pretrain_lightning.data.rows import get_chunk_size
from pretrain_lightning.evaluation.evaluator import Evaluator
from pretrain_lightning.evaluation.novelty import CodeDensity
from pretrain_lightning.evaluation.probe import fit_linear_probe
from pretrain_lightning.model.model import Model, TrainingRecord
from pretrain_lightning.nn.network import Ensemble, Network, get_networks
from pretrain_lightning.nn.sampling import RandomGenerator, derive_seed
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.training.sampling_bias import withhold_biased_results
from pretrain_lightning.training.trials import Trial

_MAX_CODE_DENSITY_SAMPLES = 5_000


def finalize_model(
    trial: Trial, stack: Stack, networks: list[Network], record: TrainingRecord
) -> Model:
    """Calibrate and evaluate the trained networks, and return them as a `Model`.

    Args:
        trial: The data and the spec.
        stack: The pretrained stack.
        networks: One fine-tuned network per member, modified in place. Empty without fine-tuning.
        record: The training history, to which the model's record adds the evaluation.
    """
    start_time = time.perf_counter()
    evaluator = Evaluator(trial.data)
    spec = trial.spec
    split = trial.split
    initial_model = trial.initial_model
    if spec.finetune.probe:
        _fit_probes(trial, networks, evaluator)
    out_of_fold_outputs = _calibrate_heads(trial, networks) if networks else None
    output_functions = [partial(evaluator.compute_outputs, network) for network in networks]
    if initial_model and not networks:
        networks = get_networks(initial_model.module)  # No new sample has a label.
    if split.folds:
        networks = [networks[member] for member in split.folds.final_members]
    member_count = len(networks) if len(networks) > 1 else 0
    is_classifier = bool(trial.data.target_encoder and trial.data.target_encoder.classes)
    predictor = (
        Ensemble(networks, is_classifier=is_classifier)
        if member_count
        else next(iter(networks), None)
    )

    if not predictor:
        evaluator.evaluate_reconstruction(stack)
    if spec.likelihood:
        generator = RandomGenerator(derive_seed(spec.seed, "evaluation"))
        evaluator.evaluate_likelihood(stack, spec.likelihood, generator)
    search_index = evaluator.build_search_index(networks[0].stack if networks else stack)
    if predictor:
        evaluator.evaluate_predictions(
            partial(evaluator.compute_outputs, predictor), out_of_fold_outputs
        )

    is_pretrained = bool(initial_model.pretrained_stack if initial_model else spec.schedule.steps)
    metadata = trial.metadata.model_copy(
        update={"boltzmann": stack.boltzmann, "members": member_count}
    )
    if is_pretrained and stack.is_tied:
        sample_count = min(_MAX_CODE_DENSITY_SAMPLES, 4 * get_chunk_size(stack.max_width))
        samples = trial.data.get_rows(split.pretrain).subsample_evenly(sample_count)
        metadata.codes = CodeDensity.fit(stack[0], samples)
    model = Model(metadata, predictor or stack, stack if is_pretrained else None, search_index)
    # `update` sets the fingerprints and caveats itself, since it also knows the earlier samples.
    if not (initial_model and get_networks(initial_model.module)):
        indices = np.concatenate([split.train, split.validation, split.test])
        labelled_indices = indices[trial.source.label_mask[indices]]
        model.labelled_fingerprints = trial.data.compute_fingerprints(labelled_indices)
        compute_features = partial(
            evaluator.map_samples, stack, function=model.scorer.compute_features
        )
        bias_caveats = withhold_biased_results(evaluator, output_functions, compute_features)
        metadata.caveats = metadata.caveats + bias_caveats
    metadata.conformal = evaluator.conformal
    elapsed_seconds = trial.seconds + time.perf_counter() - start_time
    model.record = record.with_evaluation(evaluator, elapsed_seconds)
    return model


def _fit_probes(trial: Trial, networks: Sequence[Network], evaluator: Evaluator) -> None:
    """Fit the head of each network as a linear probe on that member's training samples."""
    split = trial.split
    for member, network in enumerate(networks):
        indices = split.train[split.folds.get_train_mask(member)] if split.folds else split.train
        fit_linear_probe(network, evaluator, indices, trial.spec.seed)


def _calibrate_heads(trial: Trial, networks: Sequence[Network]) -> Tensor | None:
    """Calibrate the heads in place, and return the calibrated out-of-fold outputs, if any."""
    evaluator = Evaluator(trial.data)
    output_functions = [partial(evaluator.compute_outputs, network) for network in networks]
    has_prior = trial.spec.finetune.resolve().is_semi_supervised or bool(trial.pseudo_labels)
    outputs = evaluator.compute_out_of_fold_outputs(output_functions)
    correction = evaluator.fit_correction(output_functions[0], outputs, has_prior=has_prior)
    for network in networks:
        correction.fold_into(network.head)
    return None if outputs is None else correction(outputs)
