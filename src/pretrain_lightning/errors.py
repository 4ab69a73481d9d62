"""Errors that the user can fix. Each message names the cause and the fix."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from pretrain_lightning.messages import MessageError, Setting

STRICT_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
"""Pydantic validation rules of all settings classes."""

validate_arguments = validate_call(config=STRICT_CONFIG)
"""Decorator that validates the arguments of a function with `STRICT_CONFIG`."""


class InputError(MessageError, ValueError):
    """An invalid setting, file or model. The message states the cause and the fix."""


class NothingToPretrainError(InputError):
    """No pretraining stage applies to the network or its data. The message gives the reason."""


class DivergenceError(MessageError, ArithmeticError):
    """The loss or the weights diverged, so there is no result."""


class RunFailedError(Exception):
    """A run of a study ended without a result. Its log has the cause."""


def format_list(names: Iterable[object], max_count: int = 20) -> str:
    """Join the first `max_count` of `names` with commas, followed by the number omitted."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def make_unknown_choice_error(noun: str, name: object, choices: Iterable[object]) -> InputError:
    """Return the error "Unknown `noun` `name`", which lists `choices`. `name` may be a Setting."""
    choice_names = [str(choice) for choice in choices]
    close_matches = difflib.get_close_matches(str(name).rpartition(".")[2], choice_names, n=1)
    hint = f" Did you mean '{close_matches[0]}'?" if close_matches else ""
    quote = "" if isinstance(name, Setting) else "'"
    return InputError(
        t"Unknown {noun} {quote}{name}{quote}.{hint} Choose from: {format_list(choice_names)}."
    )


def validate_config[T](cls: Callable[..., T], values: Mapping[str, Any], section: str = "") -> T:
    """Return `cls(**values)`. For an invalid value, raise InputError that names `section.key`."""
    prefix = f"{section}." if section else ""
    try:
        return cls(**values)
    except ValidationError as error:
        details = error.errors()[0]
        if isinstance(cause := details.get("ctx", {}).get("error"), InputError):
            raise cause from None
        key = f"{prefix}{details['loc'][0]}"
        if details["type"] == "unexpected_keyword_argument" and dataclasses.is_dataclass(cls):
            field_names = (field.name for field in dataclasses.fields(cls))
            raise make_unknown_choice_error("setting", Setting(key), field_names) from None
        if details["type"] == "missing":
            raise InputError(
                t"The setting {Setting(key)} is missing.", t"Add {Setting(key, 'VALUE')}."
            ) from None
        reason = details["msg"].replace("Input should", "it should")
        raise InputError(t"{Setting(key, details['input'])} is invalid: {reason}.") from None
    except TypeError as error:
        raise InputError(f"{section}: {error}.") from None


def validate_config_subset[T](
    cls: Callable[..., T], values: Mapping[str, Any], section: str = ""
) -> T:
    """Call `validate_config` with the `values` that are parameters of `cls` and are not None."""
    parameters = inspect.signature(cls).parameters
    arguments = {
        key: value for key, value in values.items() if key in parameters and value is not None
    }
    return validate_config(cls, arguments, section)
