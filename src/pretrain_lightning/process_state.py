"""Context managers that restore process-wide settings, which belong to the calling program."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserve_environment(*names: str) -> Iterator[None]:
    """On exit, restore the environment variables `names`, and remove those that were unset."""
    previous_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def override_log_level(logger: logging.Logger, level: int) -> Iterator[None]:
    """Set the level of `logger` inside the block."""
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
