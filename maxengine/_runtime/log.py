"""The package's logger."""

import logging

import jax

logger = logging.getLogger("maxengine")


def warn(message: str) -> None:
    """Logs a warning, in one process only."""
    if jax.process_index() == 0:
        logger.warning("%s", message)
