"""Converts clicks to tracked masks with SAM 2.1 (Eq. 5). The sam2 package is imported only by `Tracker.load`."""

from dvla.errors import MissingDependencyError, format_install_hint

try:
    from dvla.grounding.tracker import TrackedObject, Tracker, TrackerSnapshot
except ModuleNotFoundError as error:
    raise MissingDependencyError(f"tracking needs {error.name}; {format_install_hint('robot')}") from None

__all__ = ["TrackedObject", "Tracker", "TrackerSnapshot"]
