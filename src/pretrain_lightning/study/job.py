"""Definition of one run of a study: its data, settings, identity and directory."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pretrain_lightning.data.source import DataSource
from pretrain_lightning.data.splits import Split, split_source
from pretrain_lightning.errors import InputError
from pretrain_lightning.evaluation import baselines
from pretrain_lightning.files import FORMAT_VERSION, fingerprint_file, fingerprint_value
from pretrain_lightning.messages import Setting
from pretrain_lightning.study.runs import Identity, RunDirectory
from pretrain_lightning.study.settings import flatten_spec
from pretrain_lightning.study.tracking import Tracking
from pretrain_lightning.training.hardware import Hardware
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.weights import PRETRAINED_FILE

_PRETRAINING_KEY_PREFIXES = ("schedule.", "objective.")


@dataclass(eq=False)
class Job:
    """Inputs of one run, with one seed."""

    source: DataSource
    spec: Spec
    """Training specification, with `auto` values resolved."""
    study_directory: Path
    tracking: Tracking
    config: dict[str, Any]
    """Composed Hydra configuration, with `auto` values unresolved."""
    parent: RunDirectory | None = None
    """Run named by `init_from`, whose pretrained layers replace the schedule."""
    data_paths: list[Path] = field(default_factory=list)
    command: str | None = None
    swept_overrides: list[str] = field(default_factory=list)
    """Overrides that distinguish this job's arm from the other arms of a sweep."""

    @cached_property
    def split(self) -> Split:
        return split_source(self.source, self.spec.split, self.spec.seed)

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings = {
            "format": FORMAT_VERSION,
            "data.content": self.source.digest,
            **flatten_spec(self.spec),
        }
        settings |= self.source.checkpoints
        if callbacks := self.config.get("trainer", {}).get("callbacks"):
            settings["trainer.callbacks"] = callbacks
        if self.parent:
            settings |= {
                key: value
                for key, value in self.parent.read_result().settings.items()
                if key.startswith(_PRETRAINING_KEY_PREFIXES)
            }
            settings["init_from"] = fingerprint_file(self.parent.path / PRETRAINED_FILE)
        return settings

    @cached_property
    def identity(self) -> Identity:
        schedule_name = (
            self.parent.read_result().schedule if self.parent else self.spec.schedule.name
        )
        return Identity(
            schedule=self.spec.baseline or schedule_name,
            seed=self.spec.seed,
            data=self.source.name,
            settings=self.settings,
            derived=[key for key in self.settings if _is_auto(self.config, key)],
        )

    @cached_property
    def directory(self) -> RunDirectory:
        schedule_slug = "".join(
            character if character.isalnum() or character in "+_" else "-"
            for character in self.identity.schedule
        )[:40]
        name = f"{schedule_slug}-seed{self.spec.seed}-{fingerprint_value(self.settings)[:10]}"
        return RunDirectory(self.study_directory / "runs" / name)

    @property
    def arm_label(self) -> str:
        return " ".join([self.identity.schedule, *self.swept_overrides])

    @property
    def title(self) -> str:
        return f"{self.arm_label} seed {self.spec.seed}"

    def with_seed(self, seed: int) -> Job:
        job = replace(self, spec=replace(self.spec, seed=seed), config=self.config | {"seed": seed})
        job.settings = self.settings
        return job

    def validate_settings(self) -> list[str]:
        """Raise InputError if the job cannot run. Return the notes to print before it starts."""
        source = self.source
        spec = self.spec
        warnings = []
        if spec.baseline:
            if source.targets is None or self.parent or Hardware(spec.trainer).world_size > 1:
                raise InputError(
                    t"{Setting('schedule', spec.baseline)} needs {Setting('data.target')}, one "
                    t"device, and no {Setting('init_from')}."
                )
            warnings = baselines.validate_baseline(
                spec.baseline,
                len(self.split.train),
                math.prod(source.inputs.shape),
                len(source.targets.classes or source.targets.labels or ()),
            )
        elif not (spec.schedule.steps or spec.has_finetuning or (self.parent and spec.likelihood)):
            raise InputError(
                "No stage would be trained: the schedule is empty, and fine-tuning is disabled.",
                t"Choose a pretraining schedule, or fine-tune: that needs "
                t"{Setting('data.target')} and {Setting('finetune.epochs')} above 0.",
            )
        if spec.model.module and not spec.baseline:
            from pretrain_lightning.training.trials import Trial  # Deferred: a slow import.

            Trial(source, spec).build_initial_stack()
        if not (spec.split.val_fraction and spec.split.test_fraction):
            raise InputError(
                t"{Setting('data.val_fraction')} and {Setting('data.test_fraction')} must be "
                t"above 0, not {spec.split.val_fraction} and {spec.split.test_fraction}."
            )
        return source.format_summary() + self.split.format_summary() + warnings


def _is_auto(config: dict[str, Any], key: str) -> bool:
    section, _, name = key.rpartition(".")
    return config.get(section, config).get(name) in ("auto", "dense")
