"""Debounces the page's buttons, so that a repeated click cannot press whichever button has replaced its target."""

from collections.abc import Callable

DEBOUNCE_S = 1.5
REPEATABLE_BUTTON = "undo"


class Debouncer:
    """Rejects presses while one is executing, and until `DEBOUNCE_S` has passed without another.

    A rejected press restarts the interval, so a burst of any length counts once. Only `REPEATABLE_BUTTON` may follow
    itself without delay.

    Args:
        get_time: Returns a monotonic time in seconds.
    """

    def __init__(self, get_time: Callable[[], float]) -> None:
        self.get_time = get_time
        self.deadline = get_time()
        self.pending_count = 0
        self.is_repeating = False

    def is_allowed(self, button_name: object) -> bool:
        """Returns whether a press of `button_name` would be accepted now."""
        if self.is_repeating and button_name == REPEATABLE_BUTTON:
            return True
        return self.pending_count == 0 and self.get_time() >= self.deadline

    def restart_interval(self) -> None:
        """Rejects presses for the next `DEBOUNCE_S`."""
        self.deadline = self.get_time() + DEBOUNCE_S

    def begin_press(self, button_name: object) -> bool:
        """Returns whether the press is accepted. If so, the caller executes it and then calls `end_press`."""
        is_accepted = self.is_allowed(button_name)
        if is_accepted:
            self.pending_count += 1
            self.is_repeating = button_name == REPEATABLE_BUTTON
        self.restart_interval()
        return is_accepted

    def end_press(self) -> None:
        """Restarts the interval, because the buttons change when a command completes."""
        self.pending_count -= 1
        self.restart_interval()
