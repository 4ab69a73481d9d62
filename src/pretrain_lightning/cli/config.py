"""Conversion of a composed Hydra configuration to a validated job."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from pretrain_lightning.data.array.datamodule import read_datamodule
from pretrain_lightning.data.features.checkpoint_spec import CheckpointSpec
from pretrain_lightning.data.settings import apply_class_weights, make_target_spec, read_source
from pretrain_lightning.data.source import DataSource
from pretrain_lightning.data.splits import SplitSpec
from pretrain_lightning.errors import (
    InputError,
    make_unknown_choice_error,
    validate_config,
    validate_config_subset,
)
from pretrain_lightning.evaluation.likelihood import AnnealingConfig
from pretrain_lightning.presets import CONF_DIRECTORY, read_group
from pretrain_lightning.semisupervised.settings import FinetuneSpec
from pretrain_lightning.study.job import Job
from pretrain_lightning.study.overwrite_guard import list_data_paths
from pretrain_lightning.study.parent_run import inherit_parent_settings
from pretrain_lightning.study.runs import RunDirectory
from pretrain_lightning.study.tracking import Tracking
from pretrain_lightning.training.hardware import Hardware
from pretrain_lightning.training.model_spec import ModelSpec
from pretrain_lightning.training.recipe_config import load_default_recipe
from pretrain_lightning.training.schedule import Schedule, get_objective_class
from pretrain_lightning.training.spec import Spec

_SPLIT_KEYS = [field.name for field in fields(SplitSpec)]
_NON_DATAMODULE_KEYS = "name", "input", "task", "no_label", "class_weight"
_MAX_CACHED_SOURCE_COUNT = 2


class JobReader:
    """Factory of the jobs of one command, with a cache of their data sources.

    Args:
        command: Command line, which is stored in each result.
        swept_keys: Configuration keys that the command sweeps over.
    """

    def __init__(self, command: str | None = None, swept_keys: Sequence[str] = ()) -> None:
        self.command = command
        self.swept_keys = swept_keys
        self._source_cache: dict[str, DataSource] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cache, so that a launcher's worker reads the data again."""
        return JobReader, (self.command, self.swept_keys)

    def read_job(self, config: dict[str, Any]) -> Job:
        """Validate `config`, read its data, and return the job."""
        _validate_keys(config)
        tracking = validate_config(Tracking, config["logger"], "logger")
        tracking.validate_settings()
        study_name = str(config["study"])
        if study_name in ("", ".", "..", "None") or Path(study_name).name != study_name:
            raise InputError(
                f"study={study_name} must be a name, not a path. Set its location with output_dir."
            )
        spec = _build_spec(config)
        # Reading data is slow, so the settings are validated first.
        source = self._get_source(config["data"], _build_checkpoint_spec(config, spec))
        parent = RunDirectory(Path(str(config["init_from"]))) if config["init_from"] else None
        if parent:
            spec = inherit_parent_settings(spec, source, parent)
        spec = spec.resolve_auto(source, has_start=bool(parent))
        study_directory = Path(str(config["output_dir"])).expanduser() / study_name
        data_paths = list_data_paths(config["data"])
        return Job(
            source, spec, study_directory, tracking, config, parent, data_paths, self.command
        )

    def _get_source(
        self, data_config: Mapping[str, Any], checkpoint_spec: CheckpointSpec
    ) -> DataSource:
        settings = {key: value for key, value in data_config.items() if key not in _SPLIT_KEYS}
        cache_key = json.dumps([settings, repr(checkpoint_spec)])
        if cache_key not in self._source_cache:
            # Eviction precedes reading, which bounds the peak memory.
            while len(self._source_cache) >= _MAX_CACHED_SOURCE_COUNT:
                del self._source_cache[next(iter(self._source_cache))]
            read_data = _read_datamodule_source if "_target_" in data_config else read_source
            self._source_cache[cache_key] = read_data(settings, checkpoint_spec)
        return self._source_cache[cache_key]


def resolve_config(composed_config: DictConfig) -> dict[str, Any]:
    """Return `composed_config` as a dict with resolved interpolations, without `hydra`."""
    job_keys = [str(key) for key in composed_config if key != "hydra"]
    job_config = OmegaConf.masked_copy(composed_config, job_keys)
    try:
        return OmegaConf.to_container(job_config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise InputError(
            f"The setting {error.full_key} is missing. Add {error.full_key}=VALUE."
        ) from None


def _build_spec(config: Mapping[str, Any]) -> Spec:
    schedule = dict(config["schedule"])
    trainer = dict(config["trainer"])
    annealing = config.get("likelihood")
    Hardware(trainer)  # Raises InputError for invalid device settings.
    if callbacks := trainer.get("callbacks"):
        callback_configs = callbacks if isinstance(callbacks, list) else [callbacks]
        trainer["callbacks"] = [
            _instantiate_target(callback_config, "trainer.callbacks")
            for callback_config in callback_configs
        ]
    return validate_config(
        Spec,
        {
            **{key: config[key] for key in ("seed", "batch_size", "precision")},
            "baseline": schedule.pop("baseline", None),
            "split": validate_config_subset(SplitSpec, config["data"], "data"),
            "model": validate_config(ModelSpec, _nest_module_config(config["model"]), "model"),
            "schedule": validate_config(Schedule, schedule, "schedule"),
            "objectives": config["objective"],
            "recipe": config.get("recipe") or load_default_recipe(),
            "finetune": validate_config(FinetuneSpec, config["finetune"], "finetune"),
            "likelihood": annealing and validate_config(AnnealingConfig, annealing, "likelihood"),
            "trainer": trainer,
        },
    )


def _build_checkpoint_spec(config: Mapping[str, Any], spec: Spec) -> CheckpointSpec:
    checkpoint_spec = spec.make_checkpoint_spec(config["backbone"], config["teacher"])
    checkpoint_spec = checkpoint_spec.with_text_prefix(config["text_prefix"])
    return checkpoint_spec.resolve_for_network(takes_features=not config["data"].get("size"))


def _nest_module_config(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `ModelSpec`, with a `_target_` and its arguments under `module`."""
    settings = dict(model_config)
    if "_target_" not in settings:
        return settings
    visible = settings.pop("visible", "auto")
    return {"visible": visible, "module": settings}


def _validate_keys(config: Mapping[str, Any]) -> None:
    """Raise InputError for unknown keys. Hydra rejects `sed=1`, but accepts `+sed=1`.

    The other sections are validated by their pydantic classes.
    """
    group_names = [path.name for path in sorted(CONF_DIRECTORY.iterdir()) if path.is_dir()]
    declared_keys = [*read_group("")["config"], "study", *group_names]
    root_keys = [key for key in declared_keys if key not in ("defaults", "hydra", "experiment")]
    _reject_unknown_keys("", config, root_keys)

    objectives = {
        name: settings for name, settings in config["objective"].items() if "_target_" in settings
    }
    _reject_unknown_keys("objective.", config["objective"], objectives)
    for name in objectives.keys() & read_group("objective").keys():
        valid_keys = ["epochs", *get_objective_class(name, objectives).get_default_settings()]
        _reject_unknown_keys(
            f"objective.{name}.", objectives[name].keys() - {"_target_"}, valid_keys
        )

    if "_target_" not in config["data"]:
        data_preset = read_group("data").get(config["data"].get("name"), config["data"])
        preset_keys = [key for key in data_preset if key != "defaults"]
        _reject_unknown_keys("data.", config["data"], [*preset_keys, *_SPLIT_KEYS])

    if config["trainer"].keys() - read_group("trainer")["default"].keys():
        from pytorch_lightning import Trainer  # A slow import, needed only for non-default keys.

        _reject_unknown_keys("trainer.", config["trainer"], inspect.signature(Trainer).parameters)


def _reject_unknown_keys(prefix: str, keys: Iterable[str], valid_keys: Iterable[str]) -> None:
    for key in set(keys) - set(valid_keys):
        raise make_unknown_choice_error("setting", prefix + key, valid_keys)


def _instantiate_target(settings: Any, section: str) -> Any:
    if not (isinstance(settings, dict) and "_target_" in settings):
        raise InputError(f"{section} needs a _target_, which names a class, and its arguments.")
    try:
        return instantiate(settings, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__
        raise InputError(f"{section}._target_={settings['_target_']} failed: {cause}") from None


def _read_datamodule_source(
    data_config: Mapping[str, Any], checkpoint_spec: CheckpointSpec
) -> DataSource:
    arguments = {
        key: value for key, value in data_config.items() if key not in _NON_DATAMODULE_KEYS
    }
    datamodule = _instantiate_target(arguments, "data")
    source = read_datamodule(datamodule, data_config.get("input"), make_target_spec(data_config))
    apply_class_weights(source, make_target_spec(data_config))
    checkpoint_spec.resolve_for_network(takes_features=False).attach_features(source)
    return source
