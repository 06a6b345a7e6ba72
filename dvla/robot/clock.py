"""The time source of every control loop, device thread and watchdog. Tests inject a simulated one with `set_clock`."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

POLL_INTERVAL_S = 0.005


class Clock:
    """The system's monotonic clock. It also starts threads and processes, so that a subclass can schedule them."""

    def get_time(self) -> float:
        """Returns the time in seconds since an arbitrary origin, which all processes share."""
        return time.monotonic()

    def sleep(self, duration_s: float) -> None:
        """Blocks for `duration_s`. A negative duration counts as zero."""
        time.sleep(max(duration_s, 0))

    def sleep_until(self, deadline: float) -> None:
        """Blocks until `get_time` reaches `deadline`."""
        self.sleep(deadline - self.get_time())

    def wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Polls `condition`. Returns False if it is still false after `timeout_s`."""
        deadline = self.get_time() + timeout_s
        while not condition():
            if self.get_time() > deadline:
                return bool(condition())
            self.sleep(POLL_INTERVAL_S)
        return True

    def start_thread(self, target: Callable[[], None], name: str) -> threading.Thread:
        """Starts a daemon thread that runs `target`."""
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    def join_thread(self, thread: threading.Thread, timeout_s: float) -> None:
        """Waits for `thread` to end, for at most `timeout_s`."""
        self.wait_until(lambda: not thread.is_alive(), timeout_s)

    def start_module(self, module: str, arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Runs `python -m module` in a new process. `options` go to `subprocess.Popen`."""
        return subprocess.Popen([sys.executable, "-m", module, *arguments], **options)


_clock = Clock()


def get_clock() -> Clock:
    """Returns this process's clock."""
    return _clock


def set_clock(clock: Clock) -> None:
    """Replaces this process's clock, for the devices and loops that are created afterwards."""
    global _clock
    _clock = clock
