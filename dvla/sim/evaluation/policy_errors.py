"""Separates a policy's errors, which are failed rollouts, from the system's and the simulator's, which are retried."""

from collections.abc import Iterator
from contextlib import contextmanager

from dvla.errors import UserError

SYSTEM_ERRORS = (MemoryError, OSError, EOFError)


class PolicyError(Exception):
    """The policy raised, or returned actions that cannot be executed."""


def format_error(error: Exception) -> str:
    """Returns "Type: message", as rows store it. A UserError is named by its built-in base class."""
    error_type = ValueError if isinstance(error, UserError) else type(error)
    return f"{error_type.__name__}: {error}"


@contextmanager
def convert_policy_errors() -> Iterator[None]:
    """Re-raises the block's exceptions as PolicyError, except those of the system, the device and the compiler."""
    try:
        yield
    except (PolicyError, *SYSTEM_ERRORS):
        raise
    except Exception as error:
        package, _, _ = type(error).__module__.partition(".")
        if package == "torch":  # Such as OutOfMemoryError and AcceleratorError.
            raise
        raise PolicyError(format_error(error)) from error
