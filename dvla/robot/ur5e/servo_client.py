"""The main process's client of the servo process. servo_process.py describes the messages."""

import json
import os
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dvla.errors import MissingDependencyError, format_install_hint
from dvla.robot.clock import get_clock
from dvla.robot.protocol import Hold
from dvla.robot.ur5e.config import WorkcellConfig
from dvla.robot.ur5e.servo_process import MAX_MESSAGE_BYTES

CONNECT_TIMEOUT_S = 10.0
HEARTBEAT_TIMEOUT_S = 0.25
EXIT_TIMEOUT_S = 5.0  # for the servo process to brake and exit, before it is killed
STATUS_HISTORY_LENGTH = 128
DRAIN_INTERVAL_S = 0.05  # keeps the socket's buffer from filling while no caller reads the status


class ServoStatus(NamedTuple):
    """One status message of the servo process.

    Attributes:
        time: When the state was read, on the clock that both processes share, in seconds.
        pose: The six measured joint angles, in rad.
        speed_fraction: The pendant's speed slider, in (0, 1].
        backlog_rad: See `MotionLimiter.backlog_rad`.
        error: Why the arm holds or cannot start; empty or None if there is no such reason.
        engagement_count: The number of "engage" commands that the servo process has executed.
    """

    time: float
    pose: list[float]
    speed_fraction: float
    backlog_rad: float
    error: str | None
    engagement_count: int


class ServoClient:
    """Starts one servo process for `cell`, and waits for its first status. It only reads until `engage`.

    After any fault the process has ended, and a new client must replace this one.
    """

    def __init__(self, cell: WorkcellConfig) -> None:
        if not find_spec("rtde_receive"):
            raise MissingDependencyError(f"the UR5e needs ur-rtde; {format_install_hint('ur5e')}")
        self.clock = get_clock()
        self.link, child_link = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # Its own session shields the process from Ctrl-C. It brakes when the socket closes, for whatever reason.
        self.process = self.clock.start_module(
            "dvla.robot.ur5e.servo_process",
            [str(child_link.fileno()), json.dumps([asdict(cell.arm), asdict(cell.limits)])],
            stdin=subprocess.DEVNULL,
            cwd=Path(__file__).parents[3],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            pass_fds=[child_link.fileno()],
            start_new_session=True,
        )
        child_link.close()
        self.lock = threading.RLock()
        self.status_history: deque[ServoStatus] = deque(maxlen=STATUS_HISTORY_LENGTH)
        self.fault = ""  # why the servo process has ended
        self.engagement_count = 0
        self.clock.start_thread(self._drain_link, "arm")
        self._wait_until(lambda: bool(self.status_history), f"the controller at {cell.arm.address} does not respond")

    def _receive_messages(self) -> None:
        with self.lock:
            while not self.fault:
                try:
                    message = json.loads(self.link.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT) or "{}")
                except BlockingIOError:
                    return
                except ConnectionResetError:  # reported once, ahead of any messages that are still queued
                    continue
                except OSError:
                    message = {}
                if "time" in message:
                    self.status_history.append(ServoStatus(**message))
                else:
                    self.fault = message.get("fault", "the servo process has died")

    def _drain_link(self) -> None:
        while not self.fault:
            self._receive_messages()
            self.clock.sleep(DRAIN_INTERVAL_S)

    def _wait_until(self, condition: Callable[[], bool], timeout_message: str) -> None:
        """Waits for `condition`. On a fault or a timeout, kills the process and raises Hold."""

        def is_finished() -> bool:
            self._receive_messages()
            return bool(self.fault) or condition()

        if not self.clock.wait_until(is_finished, CONNECT_TIMEOUT_S) or self.fault:
            self._kill_process(f"{timeout_message} (timeout {CONNECT_TIMEOUT_S:g} s)")
            raise Hold(self.fault)

    def _kill_process(self, reason: str) -> None:
        self._receive_messages()  # the process's own fault takes precedence over `reason`
        self.fault = self.fault or reason
        self.process.kill()

    def _send_command(self, command: object) -> None:
        try:
            self.link.send(json.dumps(command).encode(), socket.MSG_DONTWAIT)
        except OSError:  # the command may be a hold, so kill the process and let the watchdog stop the arm
            self._kill_process("the servo process has died")

    def get_status(self) -> ServoStatus:
        """Returns the latest status, however old."""
        self._receive_messages()
        return self.status_history[-1]

    def get_pose_at(self, time: float) -> np.ndarray:
        """Returns the measured joint angles, (6,) in rad, of the recent status that is nearest to `time`."""
        with self.lock:
            self._receive_messages()
            nearest_status = min(self.status_history, key=lambda status: abs(status.time - time))
            return np.array(nearest_status.pose)

    @property
    def is_stale(self) -> bool:
        """Whether the process has ended, or its latest status is older than `HEARTBEAT_TIMEOUT_S`."""
        now = self.clock.get_time()
        return now - self.get_status().time > HEARTBEAT_TIMEOUT_S or bool(self.fault)

    def check_health(self) -> None:
        """Raises Hold if the process has ended or reports an error. Kills a stalled process."""
        if self.is_stale:
            self._kill_process(f"the servo process has stalled for over {1000 * HEARTBEAT_TIMEOUT_S:.0f} ms")
        if error := self.fault or self.get_status().error:
            raise Hold(error)

    def engage(self) -> None:
        """Starts the controller's program if necessary, and waits until targets are accepted, or raises Hold."""
        self.engagement_count += 1
        self._send_command("engage")
        self._wait_until(
            lambda: self.status_history[-1].engagement_count == self.engagement_count,
            "the controller did not start the servo program",
        )

    def send_target(self, joints: np.ndarray) -> None:
        """Sends a target, (6,) in rad. Does not block."""
        self._send_command(joints.tolist())

    def hold(self) -> None:
        """Brakes the arm until the next `engage`. Does not block."""
        if self.status_history[-1].engagement_count > 0 and not self.fault:
            self._send_command("hold")

    def close(self) -> None:
        """Disconnects, which makes the process brake and exit. Kills it after `EXIT_TIMEOUT_S`."""
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)
        self.clock.wait_until(lambda: self.process.poll() is not None, EXIT_TIMEOUT_S)
        self._kill_process("the servo process has been closed")
        self.process.wait()
        with self.lock:
            self.link.close()
