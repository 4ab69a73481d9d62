"""The effect of the order of RBMs and denoising autoencoders, where fine-tuning cannot mask it.

    python benchmarks/schedules.py [OVERRIDE ...] [--regimes probe few long] [--schedules ds ...]

Four hyperparameter candidates per schedule are compared on the validation set, with a separate
seed. The best one then runs with ten other seeds. Rerun the command to resume an interrupted study.
"""

import argparse
from pathlib import Path

from pretrain_lightning import sweep
from pretrain_lightning.cli.report import run_report

BASE_OVERRIDES = ["experiment=paper", "model.hidden=[64,64,64]", "logger=none"]
# The fixed overrides and the hyperparameter candidates, by regime.
REGIMES = {
    "probe": (
        ["data.labels=5000", "finetune.probe=true"],
        [
            [f"objective.rbm.lr={0.02 * factor}", f"objective.dae.lr={0.03 * factor}"]
            for factor in (0.5, 1, 2, 4)
        ],
    ),
    "few": (
        ["data.labels=1000", "finetune.epochs=40", "finetune.batch_size=50"],
        [[f"finetune.lr={lr}"] for lr in (0.1, 0.3, 1.0, 2.0)],
    ),
    "long": (
        ["schedule.epochs=8"],
        [[f"finetune.lr={lr}"] for lr in (0.01, 0.03, 0.1, 0.3)],
    ),
}


def measure_validation_error(overrides, study_name):
    """Train with the tuning seed, and return the validation error, or 1 if the run has none."""
    runs = sweep(*overrides, "seed=100", f"study={study_name}")
    return runs["val_error"][0] if "val_error" in runs else 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--regimes", nargs="+", choices=REGIMES, default=list(REGIMES))
    parser.add_argument("--schedules", nargs="+", default=["none", "dd", "ds", "sd", "ss"])
    options = parser.parse_args()
    for regime in options.regimes:
        regime_overrides, candidates = REGIMES[regime]
        for schedule in options.schedules:
            arm = [*BASE_OVERRIDES, *regime_overrides, *options.overrides, f"schedule={schedule}"]
            errors = [
                measure_validation_error([*arm, *candidate], f"tuning-{regime}-{schedule}-{index}")
                for index, candidate in enumerate(candidates)
            ]
            best_candidate = candidates[errors.index(min(errors))]
            sweep(*arm, *best_candidate, "seed=range(10)", f"study=schedules-{regime}")
        run_report([Path(f"outputs/schedules-{regime}")])


if __name__ == "__main__":
    main()
