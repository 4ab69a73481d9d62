"""Loading of a stored model."""

from os import PathLike
from pathlib import Path
from typing import Any

from pretrain_lightning.errors import InputError
from pretrain_lightning.evaluation.index import INDEX_FILE, FeatureIndex, HashIndex
from pretrain_lightning.model import storage
from pretrain_lightning.model.model import Model
from pretrain_lightning.nn.network import get_stack
from pretrain_lightning.study.overwrite_guard import list_training_paths, validate_output_path
from pretrain_lightning.study.runs import RunDirectory
from pretrain_lightning.weights import LABELLED_FILE, MODEL_FILE, PRETRAINED_FILE


def load(
    run: str | PathLike[str], *, trust: bool = False, backbone: str | PathLike[str] | None = None
) -> StoredModel:
    """Load a model. No code named in its files is executed unless `trust` is true.

    Args:
        run: Directory of a finished run, or one written by an estimator's `save`.
        trust: Whether to import the code that the run names. Required for `model=module`.
        backbone: New directory of the model's backbone checkpoint, whose files must be unchanged.

    Returns:
        A model with `predict`, `suggest`, `encode`, `score`, `sample`, `search`, `update`
        and `export`.

    Raises:
        InputError: `run` contains no model, a corrupt model, or a model of a later release.

    Example:
        >>> PretrainedClassifier().fit([[0], [1], [8], [9]], ["a", "a", "b", "b"]).save("model")
        >>> load("model").predict([[0], [9]])["prediction"].tolist()
        ['a', 'b']
    """
    model = StoredModel(Path(run), trust=trust)
    if backbone is not None:
        if (stored_backbone := getattr(model.metadata.inputs, "backbone", None)) is None:
            raise InputError(f"{run} has no backbone. Omit the backbone argument.")
        stored_backbone.move_to(Path(backbone))
    return model


class StoredModel(Model):
    """Model that was loaded from a run directory."""

    def __init__(self, directory: Path, *, trust: bool = False) -> None:
        module, metadata = storage.load_module(directory / MODEL_FILE, trust=trust)
        pretrained_stack = None
        if (directory / PRETRAINED_FILE).exists():
            pretrained_module, _ = storage.load_module(directory / PRETRAINED_FILE, trust=trust)
            pretrained_stack = get_stack(pretrained_module)
        index_class = FeatureIndex if metadata.inputs.kind == "features" else HashIndex
        index_path = directory / INDEX_FILE
        index = index_class.load(index_path) if index_path.exists() else None
        fingerprints = storage.load_fingerprints(directory / LABELLED_FILE)
        super().__init__(
            metadata, module, pretrained_stack, index, labelled_fingerprints=fingerprints
        )
        self.directory = directory

    @property
    def pretrained(self) -> Any:
        if self.pretrained_stack is None and self.was_pretrained:
            storage.load_module(self.directory / PRETRAINED_FILE)  # Raises the missing-file error.
        return super().pretrained

    @property
    def was_pretrained(self) -> bool:
        return bool(self.metadata.codes or self.metadata.spec.get("schedule", {}).get("steps"))

    def export(self, path: str | PathLike[str]) -> None:
        validate_output_path(Path(path), list_training_paths(RunDirectory(self.directory)))
        super().export(path)

    def update(
        self,
        rows: Any,
        targets: Any = None,
        *,
        output: str | PathLike[str] | None = None,
        epochs: int | None = None,
        keep: int = 0,
        **dialect: str,
    ) -> StoredModel:
        """Continue training on new samples, and return the new run's model. `self` is unchanged.

        Args:
            rows: New samples, in any form that `predict` accepts.
            targets: Labels of `rows`. By default, a table's target column or the subdirectories
                of images.
            output: Directory of the new run, which must not exist. By default, in `STUDY/updates/`.
            epochs: Number of fine-tuning epochs. By default, derived from the number of labels.
            keep: Maximum number of labelled samples to store for replay in the next update.
            **dialect: `decimal`, `encoding` or `sheet` of a table file.
        """
        from pretrain_lightning.study.updating import Update  # Deferred: imports Lightning.

        self.stack.require_tied("Updating")
        if self.was_pretrained:
            self.pretrained  # noqa: B018 - raises InputError if the pretrained weights are missing
        update = Update(self, self.directory, rows, targets, dialect)
        output_directory = None if output is None else Path(output)
        return StoredModel(update.train_and_save(output_directory, epochs, keep))
