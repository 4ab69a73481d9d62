"""Formatting of errors and notes with estimator arguments instead of command-line settings."""

from collections.abc import Iterator
from contextlib import contextmanager

from pretrain_lightning.messages import Message, MessageError, Setting

# A trailing "=" marks a keyword argument. The remaining arguments are positional.
_ARGUMENT_BY_SETTING = {
    "activation": "activation=",
    "backbone": "backbone=",
    "batch_size": "batch_size=",
    "data.categorical": "categorical=",
    "data.class_weight": "class_weight=",
    "data.column": "X",
    "data.no_label": "no_label=",
    "data.target": "y",
    "data.weight": "sample_weight=",
    "finetune.epochs": "epochs=",
    "model.activation": "activation=",
    "model.hidden": "hidden=",
    "schedule": "schedule=",
    "schedule.epochs": "pretrain_epochs=",
    "teacher": "teacher=",
    "text_prefix": "text_prefix=",
    "trainer.accelerator": "device=",
}


def format_for_estimator(message: str) -> str:
    """Return an error's message or a note as an estimator shows it."""
    if not isinstance(message, Message):
        return message
    return message.render(_format_setting, _select_hint)


@contextmanager
def format_errors_for_estimator() -> Iterator[None]:
    """Reformat the text of a `MessageError` raised in this context, keeping its `message`."""
    try:
        yield
    except MessageError as error:
        error.args = (format_for_estimator(error.message),)
        raise


def _format_argument(setting: Setting) -> str | None:
    """Return `setting` as an estimator's argument, or None if no argument corresponds to it."""
    value = "" if setting.value is ... else repr(setting.value)
    if argument := _ARGUMENT_BY_SETTING.get(setting.key):
        return argument + value if argument.endswith("=") else argument
    assignment = f"={value}" if value else ""
    match setting.key.split("."):
        case ["finetune", name]:
            return f"finetune={{{name!r}: {value or '...'}}}"
        case ["objective", step, name]:
            return f"{name}{assignment} of the step {step!r} in schedule="
        case ["model", "hidden", index, name]:
            return f"hidden[{index}][{name!r}]{assignment}"
    return None


def _format_setting(setting: Setting) -> str:
    if argument := _format_argument(setting):
        return argument
    return setting.key if setting.value is ... else f"{setting.key}={setting.value!r}"


def _select_hint(message: Message) -> Message | None:
    if message.estimator_hint:
        return message.estimator_hint
    if message.hint is None:
        return None
    settings = [part for part in message.hint.parts if isinstance(part, Setting)]
    return message.hint if all(map(_format_argument, settings)) else None
