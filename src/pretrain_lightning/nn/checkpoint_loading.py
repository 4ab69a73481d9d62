"""Loads a checkpoint's directory as a frozen float32 model, without running code or unpickling."""

import io
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache, partial
from inspect import signature
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.nn.matmul import linear
from pretrain_lightning.nn.sampling import ForkedRng

MODULES_FILE = "modules.json"
"""The file that lists the modules of a sentence-transformers checkpoint."""

_TRANSFORMER_MODULES = "Transformer", "CLIPModel"
_WEIGHTED_MODULES = *_TRANSFORMER_MODULES, "Dense", "LayerNorm", "WeightedLayerPooling"
_SUPPORTED_MODULES = *_WEIGHTED_MODULES, "Pooling", "Normalize", "Dropout"
_LOADER_OPTIONS = {"trust_remote_code": False, "local_files_only": True}
_MODEL_OPTIONS = {"use_safetensors": True, "dtype": torch.float32}


def read_modules(directory: Path) -> dict[str, str]:
    """Return the class name of each module by its subdirectory, which is "." for `directory`.

    A checkpoint without modules.json is one Transformer. Raise InputError for a class that is
    not in `_SUPPORTED_MODULES`, since loading it could import code or unpickle.
    """
    if not (directory / MODULES_FILE).is_file():
        return {".": "Transformer"}
    modules = {}
    for entry in _read_json(directory / MODULES_FILE):
        package, *_, class_name = entry["type"].split(".")
        if package != "sentence_transformers" or class_name not in _SUPPORTED_MODULES:
            raise InputError(
                f"{MODULES_FILE} names the class {entry['type']}, and only these modules of "
                f"sentence-transformers are loaded: {format_list(_SUPPORTED_MODULES)}"
            )
        path = PurePosixPath(entry["path"])
        if path.is_absolute() or ".." in path.parts or str(path) in modules:
            raise InputError(f"{MODULES_FILE} has the path '{path}', expected a new subdirectory")
        modules[str(path)] = class_name
    return modules


def list_weighted_subdirectories(directory: Path) -> list[str]:
    """Return the subdirectories that must contain weights, with "." for `directory`."""
    return [path for path, name in read_modules(directory).items() if name in _WEIGHTED_MODULES]


def load_model(directory: Path, class_name: str = "AutoModel", **options: Any) -> Any:
    """Return the model in `directory`. Weights that its files lack are NaN.

    `class_name` is a class of transformers, and `options` are arguments of its constructor.
    """
    _validate_transformer_files(directory)
    model, report = load_pretrained(
        class_name, directory, output_loading_info=True, **options, **_MODEL_OPTIONS
    )
    _invalidate_missing_weights(model, report["missing_keys"])
    return _prepare_for_inference(model)


def load_model_with_pooling(directory: Path) -> Any:
    """Call `load_model`, and include the projection or the pooler that `AutoModel` omits."""
    import transformers

    _validate_transformer_files(directory)
    config = load_pretrained("AutoConfig", directory)
    for class_name in config.architectures or ():
        if class_name.endswith("VisionModelWithProjection") and hasattr(transformers, class_name):
            return load_model(directory, class_name)
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    if isinstance(model_class, type) and "add_pooling_layer" in signature(model_class).parameters:
        return load_model(directory, add_pooling_layer=True)
    return load_model(directory)


def load_sentence_transformer(directory: Path, device: str) -> Any:
    """Return the `SentenceTransformer` in `directory`. Weights that its files lack are NaN."""
    modules = read_modules(directory)
    if "1_Pooling" not in modules and (directory / "1_Pooling").is_dir() and len(modules) == 1:
        raise InputError(f"the directory 1_Pooling exists, but no {MODULES_FILE} lists it")
    for path, class_name in modules.items():
        _validate_module_files(directory / path, class_name)
    with _isolate_loading():
        model = _import_sentence_transformer_class()(
            str(directory), device=device, model_kwargs=dict(_MODEL_OPTIONS), **_LOADER_OPTIONS
        )
        for module, (path, class_name) in zip(model, modules.items(), strict=False):
            if class_name in _TRANSFORMER_MODULES:
                # Only transformers reports missing weights. It memory-maps the files again.
                _, report = type(module.model).from_pretrained(
                    directory / path,
                    config=module.model.config,
                    output_loading_info=True,
                    **_MODEL_OPTIONS,
                    **_LOADER_OPTIONS,
                )
                _invalidate_missing_weights(module.model, report["missing_keys"])
    return _prepare_for_inference(model)


def load_pretrained(class_name: str, directory: Path, **options: Any) -> Any:
    """Call `from_pretrained` of the transformers class `class_name` on `directory`."""
    import transformers

    with _isolate_loading():
        cls = getattr(transformers, class_name)
        return cls.from_pretrained(directory, **_LOADER_OPTIONS, **options)


def validate_features(features: torch.Tensor, model: nn.Module) -> None:
    """Raise InputError if `features` are not finite, as when they depend on a missing weight."""
    if not features.isfinite().all():
        names = [name for name, weight in model.state_dict().items() if weight.isnan().any()]
        raise InputError(
            f"the checkpoint lacks the weights {format_list(names, 3)}"
            if names
            else "the features are not finite"
        )


@cache
def _import_sentence_transformer_class() -> type:
    """Import sentence-transformers, which takes seconds, and return the class to load with."""
    # With WANDB_MODE=offline the import prints to standard output, where `predict` writes its CSV.
    with redirect_stdout(io.StringIO()):
        from sentence_transformers import SentenceTransformer

    class FrozenSentenceTransformer(SentenceTransformer):
        def _get_module_init_defaults(self, class_ref: str) -> dict[str, Any]:
            """Let the config of Pooling omit `embedding_dimension`, which affects no feature."""
            return {"embedding_dimension": 0} if class_ref.endswith(".Pooling") else {}

    return FrozenSentenceTransformer


def _validate_module_files(directory: Path, class_name: str) -> None:
    """Raise InputError where sentence-transformers would unpickle, or substitute a default."""
    if class_name in _TRANSFORMER_MODULES:
        _validate_transformer_files(directory)
        for path in directory.glob("sentence_*_config.json"):
            config = _read_json(path)
            if config.get("tokenizer_name_or_path") or config.get("processor_name"):
                raise InputError(f"{path.name} refers to the tokenizer of another checkpoint")
    elif class_name in _WEIGHTED_MODULES and not (directory / "model.safetensors").is_file():
        raise InputError(
            f"{directory.name}/model.safetensors is required, since pickles can run code"
        )
    if class_name == "Dense":
        name = _read_json(directory / "config.json").get("activation_function")
        if name and not name.startswith("torch.nn."):
            raise InputError(f"the activation_function {name} is not a class of torch.nn")


def _validate_transformer_files(directory: Path) -> None:
    """Raise InputError unless transformers will read only safetensors files in `directory`."""
    weight_files = {path.name for path in directory.glob("model*.safetensors")}
    if not (weight_files and (directory / "config.json").is_file()):
        raise InputError(
            "config.json and model.safetensors are required, since pickles can run code"
        )
    if (directory / "adapter_config.json").exists():
        raise InputError("the PEFT adapter must be merged into the weights first")
    referenced_files = {_read_json(directory / "config.json").get("transformers_weights")} - {None}
    for path in directory.glob("model*.index.json"):
        referenced_files.update(_read_json(path)["weight_map"].values())
    if unexpected_files := sorted(referenced_files - weight_files):
        raise InputError(
            f"the checkpoint refers to the weights {format_list(unexpected_files, 3)}, "
            "which are not among its model*.safetensors files"
        )


def _invalidate_missing_weights(model: nn.Module, missing_keys: set[str]) -> None:
    """Replace the random values of `missing_keys` with NaN, so that no feature can use them."""
    for name, weight in model.state_dict().items():
        if name in missing_keys and weight.is_floating_point():
            weight.fill_(torch.nan)


def _prepare_for_inference(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_apply_linear, layer)  # type: ignore[method-assign]
    return model.eval()


def _apply_linear(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """Compute `layer(x)` with the fastest matrix product for this processor."""
    outputs = linear(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias)
    return outputs.view(*x.shape[:-1], -1)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def _isolate_loading() -> Iterator[None]:
    """Preserve the global RNG state, and hide progress bars and the reports of unused weights."""
    from transformers import logging as transformers_logging

    loggers = map(logging.getLogger, ("transformers", "sentence_transformers"))
    levels = {logger: logger.level for logger in loggers}
    had_progress_bars = transformers_logging.is_progress_bar_enabled()
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        transformers_logging.disable_progress_bar()
        with ForkedRng(0):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        if had_progress_bars:
            transformers_logging.enable_progress_bar()
