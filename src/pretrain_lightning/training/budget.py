"""Step and epoch counts of every stage, from multiply-adds or from a deadline.

A step is one optimiser update. MACs are the multiply-adds of a forward pass.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pretrain_lightning.training.recipe_config import Recipe

# Multiples of `ComputeBudget.mac_count` that are allocated to the callback's stages.
PRETRAINING_FRACTION = 0.3
DISTILLATION_FRACTION = 1.5
_SELF_TRAINING_FRACTION = 2.0
_ADAPTATION_FRACTION = 1.2
_FEATURE_BANK_FRACTION = 1.0

_MIN_SELF_TRAINING_STEPS = 100
_MAX_SELF_TRAINING_STEPS = 4_000
_MAX_TABULAR_SELF_TRAINING_STEPS = 1_000
_MAX_SELF_TRAINING_EPOCHS = 200
_SMALL_DATASET_STEPS = 300  # The limit on epochs never reduces the steps below this.
_MIN_ADAPTATION_STEPS = 20
_MAX_ADAPTATION_EPOCHS = 10
_MIN_FEATURE_BANK_SAMPLES = 500
_MIN_LABELLED_SAMPLES = 512
_MAX_LABELLED_SAMPLES = 4_096
_MIN_HOLDOUT_STEPS = 20
_MAX_HOLDOUT_STEPS = 2_500
_MIN_JACKKNIFE_BLOCKS = 5
_MAX_JACKKNIFE_BLOCKS = 10

# Fractions of the time until a deadline.
_PLANNED_TIME_FRACTION = 0.9
_MARGIN_TIME_FRACTION = 0.04
_HOLDOUT_TIME_FRACTION = 0.4


class StageLength(NamedTuple):
    """Length of a stage, whose step count is `epochs * batches_per_epoch`."""

    epochs: int
    batches_per_epoch: int

    def scale(self, fraction: float) -> StageLength:
        """Return a length with about `fraction` of the steps, and at least one."""
        fractional_epochs = self.epochs * fraction
        epochs = math.ceil(fractional_epochs)
        batches_per_epoch = round(self.batches_per_epoch * fractional_epochs / epochs)
        return StageLength(epochs, max(1, batches_per_epoch))


@dataclass(frozen=True)
class ComputeBudget:
    """Step, epoch and sample counts to which `auto` resolves for each stage.

    In every method, `macs_per_sample` is the cost of the trained network on one sample, and
    `batch_count` is the number of batches in one pass over the stage's data.

    Args:
        recipe: The constants, from `conf/recipe/`.
        device_type: `torch.device.type` of the training device. It selects `mac_count`.
    """

    recipe: Recipe
    device_type: str = "cpu"

    @property
    def mac_count(self) -> float:
        config = self.recipe.budget
        return config.cpu_macs if self.device_type == "cpu" else config.accelerator_macs

    def count_samples(self, macs_per_sample: float) -> float:
        """Return the number of training samples that fit into `mac_count`."""
        return self.mac_count / macs_per_sample

    def size_pretraining_stage(
        self, fraction: float, macs_per_sample: float, batch_size: int, batch_count: int
    ) -> StageLength:
        """Return the length of a stage that gets `fraction` of the pretraining steps."""
        config = self.recipe.budget
        total_steps = self.count_samples(macs_per_sample * batch_size)
        total_steps = _clamp(
            total_steps, config.min_pretraining_steps, config.max_pretraining_steps
        )
        steps = fraction * total_steps
        epochs = _clamp(math.ceil(steps / batch_count), 1, config.max_pretraining_epochs)
        return StageLength(epochs, _clamp(round(steps / epochs), 1, batch_count))

    def count_layerwise_epochs(self, batch_count: int) -> int:
        config = self.recipe.budget
        return _clamp(round(config.layerwise_steps / batch_count), 1, config.max_layerwise_epochs)

    def count_short_layerwise_epochs(self, batch_count: int, min_steps: int) -> int:
        """Return the epochs of a layer-wise stage on a table or on a backbone's features."""
        return min(math.ceil(min_steps / batch_count), self.recipe.budget.max_layerwise_epochs)

    def count_columns_epochs(self, batch_count: int) -> int:
        config = self.recipe.table
        return min(math.ceil(config.columns_steps / batch_count), config.max_columns_epochs)

    def count_finetune_epochs(
        self, batch_count: int, steps: int | None = None, *, min_steps: int = 0
    ) -> int:
        """Return the epochs of about `steps` steps, by default `recipe.budget.finetune_steps`.

        `min_steps` takes precedence over `recipe.budget.max_finetune_epochs`.
        """
        config = self.recipe.budget
        epochs = round((config.finetune_steps if steps is None else steps) / batch_count)
        epochs = _clamp(epochs, config.min_finetune_epochs, config.max_finetune_epochs)
        return max(epochs, min_steps // batch_count)

    def count_fold_steps(self, steps: int, fold_count: int) -> int:
        """Return the steps of each of `fold_count` networks, where a single one gets `steps`."""
        factor = self.recipe.budget.fold_step_factor
        return steps * factor // max(factor, fold_count)

    def count_feature_rounds(self, label_count: int, batch_size: int) -> int:
        """Return the passes over the labels in each epoch of fine-tuning on frozen features."""
        config = self.recipe.features
        return max(1, round(config.steps * batch_size / (config.epochs * label_count)))

    def count_blend_epochs(self, input_count: int) -> int:
        config = self.recipe.blend
        epochs = round(config.values_per_sample / input_count)
        return _clamp(epochs, config.min_epochs, config.max_epochs)

    def count_self_training_capacity(self, macs_per_sample: float, batch_size: int) -> float:
        """Return the steps of `batch_size` unlabelled samples within self-training's MACs."""
        # The labelled samples and the pass for the pseudo-labels add two thirds to a step.
        return 0.6 * _SELF_TRAINING_FRACTION * self.count_samples(macs_per_sample) / batch_size

    @staticmethod
    def get_max_self_training_steps(*, is_tabular: bool) -> int:
        return _MAX_TABULAR_SELF_TRAINING_STEPS if is_tabular else _MAX_SELF_TRAINING_STEPS

    @staticmethod
    def count_self_training_steps(max_steps: float, batch_count: int) -> int:
        """Return the steps of self-training from random weights, limited by the data's size."""
        data_limit = max(_MAX_SELF_TRAINING_EPOCHS * batch_count, _SMALL_DATASET_STEPS)
        return int(max(_MIN_SELF_TRAINING_STEPS, min(max_steps, data_limit)))

    def count_adaptation_steps(
        self, macs_per_sample: float, batch_size: int, batch_count: int
    ) -> int:
        """Return the steps of self-training from pretrained weights."""
        # The labelled samples add a third to a step.
        capacity = 0.75 * _ADAPTATION_FRACTION * self.count_samples(macs_per_sample) / batch_size
        steps = min(capacity, _MAX_ADAPTATION_EPOCHS * batch_count, _MAX_SELF_TRAINING_STEPS)
        return int(max(_MIN_ADAPTATION_STEPS, steps))

    def count_feature_bank_samples(self, macs_per_sample: float) -> int:
        """Return the number of unlabelled samples whose frozen features are computed."""
        # A pass without gradients costs a third of a training pass.
        sample_count = int(3 * _FEATURE_BANK_FRACTION * self.count_samples(macs_per_sample))
        return max(_MIN_FEATURE_BANK_SAMPLES, sample_count)

    def count_labelled_samples(self, macs_per_sample: float) -> int:
        """Return the number of labelled samples that the callback's stages read."""
        sample_count = int(self.count_samples(macs_per_sample))
        return _clamp(sample_count, _MIN_LABELLED_SAMPLES, _MAX_LABELLED_SAMPLES)

    def count_holdout_steps(self, macs_per_sample: float, samples_per_step: int) -> int:
        """Return the steps of the user's fit that evaluate one stage, over all folds."""
        steps = int(self.count_samples(macs_per_sample) // samples_per_step)
        return _clamp(steps, _MIN_HOLDOUT_STEPS, _MAX_HOLDOUT_STEPS)

    def count_jackknife_blocks(self, macs_per_sample: float, sample_count: int) -> int:
        """Return the blocks of a jackknife, each of which costs a pass over `sample_count`."""
        block_count = int(self.count_samples(macs_per_sample) // sample_count)
        return _clamp(block_count, _MIN_JACKKNIFE_BLOCKS, _MAX_JACKKNIFE_BLOCKS)


@dataclass(frozen=True)
class TimeBudget:
    """Limits on step counts that follow from a deadline.

    Args:
        remaining_seconds: The time until the deadline, or infinity if there is none.
    """

    remaining_seconds: float

    @property
    def planned_seconds(self) -> float:
        """Time limit for training and holdout evaluation together."""
        return _PLANNED_TIME_FRACTION * self.remaining_seconds

    @property
    def holdout_seconds(self) -> float:
        """Time limit for all holdout evaluations together."""
        return _HOLDOUT_TIME_FRACTION * self.remaining_seconds

    @property
    def margin_seconds(self) -> float:
        """Safety margin between the end of the last stage and the deadline."""
        if math.isinf(self.remaining_seconds):
            return 0
        return _MARGIN_TIME_FRACTION * self.remaining_seconds

    def size_holdout_evaluation(
        self, evaluation_count: int, max_steps: int, step_seconds: float, scoring_seconds: float
    ) -> tuple[int, int]:
        """Return the steps per fold, and the maximum fold count, within `holdout_seconds`.

        Args:
            evaluation_count: Number of sets of weights that are evaluated.
            max_steps: Steps for each fold without a deadline.
            step_seconds: Duration of one step.
            scoring_seconds: Duration of scoring one fold after its steps.
        """
        seconds = self.holdout_seconds / evaluation_count
        steps = min(max_steps, int((seconds - scoring_seconds) / step_seconds))
        return steps, max(1, int(seconds / (steps * step_seconds + scoring_seconds)))

    def get_training_fraction(self, training_seconds: float, holdout_seconds: float) -> float:
        """Return the fraction of its steps that each stage keeps, given the estimated durations."""
        return _clamp((self.planned_seconds - holdout_seconds) / training_seconds, 0.01, 1)


def _clamp[Number: (int, float)](value: Number, minimum: Number, maximum: Number) -> Number:
    return max(minimum, min(value, maximum))
