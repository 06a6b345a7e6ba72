"""The status message that the operator sees, and its derivation from an exception."""

import logging
from enum import StrEnum
from typing import NamedTuple, Self

from dvla.errors import UserError

logger = logging.getLogger(__name__)


class StatusKind(StrEnum):
    """The category of a status message."""

    INFO = "info"
    DONE = "done"
    FAULT = "fault"


class StatusMessage(NamedTuple):
    """A message for the operator. `text` is for display only; code branches on `kind`."""

    text: str = ""
    kind: StatusKind = StatusKind.INFO

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        """Returns a fault that describes `error`, with the exception's type if it is a bug."""
        text = f"{type(error).__name__}: {error}" if is_bug(error) else str(error)
        return cls(text, StatusKind.FAULT)


def is_bug(error: Exception) -> bool:
    """Returns False for a user's mistake, a `Hold`, an I/O failure, and a policy's non-finite actions."""
    return not isinstance(error, UserError | OSError | FloatingPointError)


def log_if_bug(error: Exception) -> None:
    """Logs the traceback of `error` if it is a bug."""
    if is_bug(error):
        logger.error("unexpected error", exc_info=error)
