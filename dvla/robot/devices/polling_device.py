"""The base class of the cameras, the gripper and GELLO: a thread that keeps the latest reading and its time."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from dvla.robot.clock import get_clock
from dvla.robot.protocol import Hold

FIRST_READING_TIMEOUT_S = 5.0
JOIN_TIMEOUT_S = 1.0


class TimestampedReading[Value](NamedTuple):
    """A device's value, its arrival time on the clock in seconds, and its index among that device's readings."""

    value: Value
    time: float
    sequence_number: int


class PollingDevice[Value](ABC):
    """Polls a device in a thread. The constructor waits for the first reading, and raises Hold if none arrives.

    Args:
        name: The subject of error messages, such as "the gripper".
        max_reading_age_s: The device is stale when its latest reading is older than this.
    """

    def __init__(self, name: str, max_reading_age_s: float) -> None:
        self.name = name
        self.max_reading_age_s = max_reading_age_s
        self.is_closed = False
        self.error_message = ""  # of the exception that ended the thread
        self._reading: TimestampedReading[Value] | None = None
        self.clock = get_clock()
        self.thread = self.clock.start_thread(self._poll_until_closed, name)
        self.clock.wait_until(lambda: self.has_reading or not self.thread.is_alive(), FIRST_READING_TIMEOUT_S)
        if not self.has_reading:
            self.close()
            cause = self.error_message or f"none arrived within {FIRST_READING_TIMEOUT_S:g} s"
            raise Hold(f"{name} gives no readings: {cause}")

    @abstractmethod
    def read_value(self) -> Value | None:
        """Blocks until the next reading. Returns None if there is no new value. Any exception ends the thread."""

    @abstractmethod
    def release_resources(self) -> None:
        """Closes the connection to the device. The polling thread calls it as it ends."""

    def _poll_until_closed(self) -> None:
        sequence_number = 0
        try:
            while not self.is_closed:
                value = self.read_value()
                if value is not None:
                    self._reading = TimestampedReading(value, self.clock.get_time(), sequence_number)
                    sequence_number += 1
        except Exception as error:
            self.error_message = str(error) or type(error).__name__
        finally:
            self.release_resources()

    @property
    def has_reading(self) -> bool:
        """Whether the first reading has arrived. It is always true after construction."""
        return self._reading is not None

    @property
    def latest_reading(self) -> TimestampedReading[Value]:
        """The most recent reading, however old."""
        assert self._reading is not None
        return self._reading

    @property
    def is_stale(self) -> bool:
        """Whether the latest reading is older than `max_reading_age_s`, or the thread has ended."""
        age_s = self.clock.get_time() - self.latest_reading.time
        return age_s > self.max_reading_age_s or not self.thread.is_alive()

    def check_health(self) -> None:
        """Raises Hold if the device is stale or has failed."""
        if self.is_stale or self.error_message:
            cause = self.error_message or f"no new reading for over {1000 * self.max_reading_age_s:.0f} ms"
            raise Hold(f"{self.name} has stopped: {cause}")

    def close(self) -> None:
        """Ends the polling thread, and waits up to `JOIN_TIMEOUT_S` for it."""
        self.is_closed = True
        self.clock.join_thread(self.thread, JOIN_TIMEOUT_S)
