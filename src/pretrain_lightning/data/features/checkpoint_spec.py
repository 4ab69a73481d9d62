"""The settings `backbone` and `teacher`, and the resolution of their `auto` values."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from pretrain_lightning.data.features.backbone import INSTALL_HINT, Backbone
from pretrain_lightning.data.features.source import FeatureInputs
from pretrain_lightning.data.media import Media
from pretrain_lightning.data.source import DataSource
from pretrain_lightning.data.table.preprocessor import TableInputs
from pretrain_lightning.errors import STRICT_CONFIG, InputError, validate_config
from pretrain_lightning.messages import Message, NoteKind, Setting, has_kind

# All three have the Apache 2.0 licence.
DEFAULT_ENGLISH_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_IMAGE_BACKBONE = "facebook/dinov2-small"

_NO_CHECKPOINT_HINTS = {
    "backbone": Message(
        t"To train without a checkpoint, which is far less accurate, set "
        t"{Setting('backbone', 'none')}."
    ),
    "teacher": Message(t"To train without a checkpoint, set {Setting('teacher', 'none')}."),
}
_PROBE_TEXT_COUNT = 300
_PROBE_CHARACTER_COUNT = 500
_PROBE_IMAGE_COUNT = 32
_NON_ENGLISH_LOG_RATIO = 15  # Log-likelihood ratio of the most likely language to English.
_NON_ENGLISH_FRACTION = 0.05
_MIN_NATURAL_IMAGE_SIDE = 32
_BACKGROUND_FRACTION = (
    0.3  # Fraction of pixels of one grey level that indicates a uniform background.
)


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class CheckpointSpec:
    """Checkpoint settings.

    `backbone` and `teacher` are `auto`, `none`, a directory, or `NAME[@REVISION]` on the Hub.
    """

    backbone: str = "auto"
    teacher: str = "none"
    text_prefix: str | None = None
    """The string that precedes each text. None selects the checkpoint's default prompt."""
    device: str = "cpu"

    def resolve_for_network(self, *, takes_features: bool) -> CheckpointSpec:
        """Resolve `backbone=auto` to `none` if there is a teacher or `takes_features` is False."""
        disables_backbone = self.backbone == "auto" and (
            self.teacher != "none" or not takes_features
        )
        return replace(self, backbone="none") if disables_backbone else self

    def with_text_prefix(self, text_prefix: Any) -> CheckpointSpec:
        """Return a copy with `text_prefix`. Raise InputError unless that is a string or None."""
        return validate_config(CheckpointSpec, asdict(self) | {"text_prefix": text_prefix})

    def attach_features(self, source: DataSource) -> None:
        """Compute the backbone and teacher features of `source`, and add a note for each."""
        raw_inputs = source.inputs
        media = source.media
        teacher = self._resolve_checkpoint("teacher", media)
        backbone = self._resolve_checkpoint("backbone", media)
        encodes_text = media and media.medium == "text" and (teacher or backbone)
        if self.text_prefix is not None and not encodes_text:
            raise InputError(
                t"{Setting('text_prefix')} needs text, and a backbone or a teacher.", "Remove it."
            )
        if media is None:
            return
        if teacher:
            source.teacher = FeatureInputs(raw_inputs, media, teacher, self.device)
            source.notes.append(f"Teacher: {teacher.display_name}")
        if backbone or isinstance(raw_inputs, TableInputs):
            source.inputs = FeatureInputs(raw_inputs, media, backbone, self.device)
        if backbone:
            source.notes = [
                note for note in source.notes if not has_kind(note, NoteKind.INPUT_FORMAT)
            ]
            hint = t"({Setting('backbone', 'none')} disables it)"
            source.notes.append(Message(f"Backbone: {backbone.display_name}", hint))
        checkpoints = {"backbone": backbone, "teacher": teacher}
        source.checkpoints = {
            key: checkpoint.setting if checkpoint else "none"
            for key, checkpoint in checkpoints.items()
        }

    def _resolve_checkpoint(self, key: str, media: Media | None) -> Backbone | None:
        name = getattr(self, key)
        if name == "none" or (media is None and (key, name) == ("backbone", "auto")):
            return None
        if media is None:
            raise InputError(
                t"{Setting(key, name)} needs text, or images with values from 0 to 1 or to 255.",
                t"Set {Setting(key, 'none')}.",
            )
        if name == "auto" and media.decoder:
            name = (
                DEFAULT_IMAGE_BACKBONE if key == "teacher" or _are_natural_images(media) else None
            )
        elif name == "auto":
            columns = media.columns.values()
            is_non_english = any(
                _are_non_english(texts, _NO_CHECKPOINT_HINTS[key]) for texts in columns
            )
            name = DEFAULT_MULTILINGUAL_BACKBONE if is_non_english else DEFAULT_ENGLISH_BACKBONE
        if name is None:
            return None
        return Backbone.from_name(name, media.medium, _NO_CHECKPOINT_HINTS[key], self.text_prefix)


def _are_non_english(texts: Sequence[str], alternative: str) -> bool:
    """Return whether `texts` need a multilingual checkpoint. An error ends with `alternative`."""
    try:
        import py3langid  # Deferred: slow to import.
    except ModuleNotFoundError as error:
        raise InputError(
            f"A checkpoint for text cannot be chosen: {error}. {INSTALL_HINT}.", alternative
        ) from error

    sample = (
        text[:_PROBE_CHARACTER_COUNT] for text in _subsample_items(texts, _PROBE_TEXT_COUNT) if text
    )
    scores = [dict(py3langid.rank(text)) for text in sample]
    non_english_count = sum(
        max(text_scores.values()) - text_scores["en"] > _NON_ENGLISH_LOG_RATIO
        for text_scores in scores
    )
    return non_english_count > _NON_ENGLISH_FRACTION * len(scores)


def _are_natural_images(media: Media) -> bool:
    """Return whether most sampled images are natural images.

    Digits and drawings are small, or grey on a uniform background. A grey array may be a signal.
    """
    (images,) = media.columns.values()
    decoder = media.decoder
    votes = []
    assert decoder
    for image in _subsample_items(images, _PROBE_IMAGE_COUNT):
        first_page, *extra_pages = decoder.open_pages(
            image, (_MIN_NATURAL_IMAGE_SIDE, _MIN_NATURAL_IMAGE_SIDE)
        )
        mode_pixel_count = max(first_page.convert("L").histogram())
        has_uniform_background = (
            mode_pixel_count > _BACKGROUND_FRACTION * first_page.width * first_page.height
        )
        is_grey = not np.ptp(np.asarray(first_page), axis=2).any()
        is_drawing = is_grey and (has_uniform_background or not isinstance(images, list))
        votes.append(
            min(first_page.size) >= _MIN_NATURAL_IMAGE_SIDE and not (is_drawing or extra_pages)
        )
    return 2 * sum(votes) > len(votes)


def _subsample_items(items: Sequence[Any], count: int) -> list[Any]:
    """Draw up to `count` items at random, since a file may alternate between languages."""
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))[:count]]
