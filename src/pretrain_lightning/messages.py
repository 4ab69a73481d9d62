"""Messages that carry their settings and hints as data, so that each interface can format them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from string.templatelib import Template, convert
from typing import Any, Self

from pretrain_lightning.command_line import format_command


@dataclass(frozen=True)
class Setting:
    """A reference to a setting in a message.

    Args:
        key: The name of its override, such as `data.task`.
        value: The value that was given or is recommended. `...` names the key alone.
    """

    key: str
    value: Any = ...

    def __str__(self) -> str:
        """Return the key, or the override quoted for Hydra and a POSIX shell."""
        if self.value is ...:
            return self.key
        return format_command(overrides={self.key: self.value})


class NoteKind(Enum):
    """Categories of notes on a data source, by which code filters them."""

    INPUT_FORMAT = auto()
    EXCLUDED_DATA = auto()


class Message(str):
    """The text of an error, a note or a caveat. As a `str`, it is formatted for the command.

    Args:
        text: A string, or a template string that interpolates `Setting`s, messages and errors.
        hint: The recommended fix, appended to `text` after a space.
        estimator_hint: Replaces `hint` in an estimator. Without it, an estimator omits a hint
            that names a setting for which it has no argument.
        kind: The category of a note, for `has_kind`.
    """

    parts: tuple[str | Setting, ...]
    hint: Message | None
    estimator_hint: Message | None
    kind: NoteKind | None

    def __new__(
        cls,
        text: str | Template,
        hint: str | Template | None = None,
        *,
        estimator_hint: str | Template | None = None,
        kind: NoteKind | None = None,
    ) -> Self:
        parts = tuple(_split_template(text)) if isinstance(text, Template) else (text,)
        hint_message = _as_message(hint)
        suffix = f" {hint_message}" if hint_message else ""
        message = super().__new__(cls, "".join(map(str, parts)) + suffix)
        message.parts = parts
        message.hint = hint_message
        message.estimator_hint = _as_message(estimator_hint)
        message.kind = kind
        return message

    @property
    def settings(self) -> list[Setting]:
        """The settings that the text and the hint name, in that order."""
        settings = []
        for part in (*self.parts, self.hint):
            if isinstance(part, Setting):
                settings.append(part)
            elif isinstance(part, Message):
                settings.extend(part.settings)
        return settings

    def render(
        self,
        format_setting: Callable[[Setting], str],
        select_hint: Callable[[Message], Message | None],
    ) -> str:
        """Return the message for another interface. The callbacks apply to nested messages too."""
        hint = select_hint(self)
        texts = []
        for part in (*self.parts, " ", hint) if hint else self.parts:
            if isinstance(part, Setting):
                texts.append(format_setting(part))
            elif isinstance(part, Message):
                texts.append(part.render(format_setting, select_hint))
            else:
                texts.append(part)
        return "".join(texts)


class MessageError(Exception):
    """An error whose text is a `Message`, with the same parameters."""

    def __init__(
        self,
        problem: str | Template = "",
        hint: str | Template | None = None,
        *,
        estimator_hint: str | Template | None = None,
    ) -> None:
        self.message = Message(problem, hint, estimator_hint=estimator_hint)
        super().__init__(str(self.message))

    @property
    def settings(self) -> list[Setting]:
        """The settings that the problem and the hint name."""
        return self.message.settings

    @property
    def hint(self) -> Message | None:
        return self.message.hint


def has_kind(note: str, kind: NoteKind) -> bool:
    return isinstance(note, Message) and note.kind is kind


def _as_message(text: str | Template | None) -> Message | None:
    if isinstance(text, Message):
        return text
    return Message(text) if text else None


def _split_template(template: Template) -> Iterator[str | Setting]:
    """Yield the settings and messages of `template` unchanged, and all else as formatted text."""
    for item in template:
        if isinstance(item, str):
            yield item
        elif isinstance(item.value, Setting | Message):
            yield item.value
        elif isinstance(item.value, MessageError):
            yield item.value.message
        else:
            yield format(convert(item.value, item.conversion), item.format_spec)
