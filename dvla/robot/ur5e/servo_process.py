"""The 500 Hz servo loop, which runs in its own process and is the only client of the controller's RTDE interface.

It exchanges JSON messages with `ServoClient` over a Unix socket. A command is "engage", "hold" or a list of six joint
angles in rad. A response has the fields of `ServoStatus`, or only "fault".

ur-rtde does not reconnect reliably, and may crash if it tries. So at any fault this process reports it and exits,
the controller's watchdog stops the program, and the operator's next Start creates a new process.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from dvla.robot.clock import Clock, get_clock
from dvla.robot.protocol import Hold
from dvla.robot.ur5e.blockage import BlockageDetector
from dvla.robot.ur5e.config import ArmConfig, MotionLimits
from dvla.robot.ur5e.motion_limiter import SERVO_PERIOD_S, MotionLimiter, find_limit_violation
from dvla.robot.ur5e.rtde_controller import ControllerState, RtdeController

WATCHDOG_TIMEOUT_S = 0.1  # for the controller's timestamp, for this loop, and for the controller's watchdog
IDLE_TIMEOUT_S = 0.5  # for the controller's timestamp before the first Start
STEPS_PER_STATUS = 4
MIN_PERIOD_FRACTION = 0.9  # of SERVO_PERIOD_S between two steps, so that a late step causes no burst
MAX_MESSAGE_BYTES = 4096
REALTIME_PRIORITY = 50


def send_message(link: socket.socket, **message: Any) -> None:
    """Sends `message` as JSON, or drops it if the socket is full, so that a busy main process cannot block this one."""
    with suppress(OSError):
        link.send(json.dumps(message).encode(), socket.MSG_DONTWAIT)


class ServoLoop:
    """Sends one limited command to the controller in each servo period. Every fault raises Hold.

    Args:
        link: The socket to the main process, for commands and status messages.
        controller: The UR controller.
        arm: The [arm] table.
        limits: The [limits] table.
        clock: The time source of the loop and its timeouts.
    """

    def __init__(
        self, link: socket.socket, controller: RtdeController, arm: ArmConfig, limits: MotionLimits, clock: Clock
    ) -> None:
        self.link = link
        self.controller = controller
        self.arm = arm
        self.limits = limits
        self.clock = clock
        self.access_error = controller.get_access_error()
        self.limiter: MotionLimiter | None = None  # exists from the first "engage"
        self.engagement_count = 0
        self.step_count = 0
        self.is_disconnected = False
        self.last_timestamp = -1.0  # on the controller's clock
        self.last_state_time = clock.get_time()
        self.last_command_time = self.last_state_time

    def _get_start_error(self, state: ControllerState) -> str | None:
        if error := state.safety_error or self.access_error:
            return error
        if violated_limit := find_limit_violation(self.limits, state.pose[None]):
            return f"the arm is beyond {violated_limit}; move it inside from the pendant"
        return None

    def _engage(self) -> None:
        """Starting the program stops any other on the controller, so it is deferred to the first Start."""
        if self.limiter is None:
            self.access_error = self.controller.get_access_error()
            if error := self._get_start_error(self.controller.get_state()):
                raise Hold(error)
            self.controller.start_program(WATCHDOG_TIMEOUT_S)
            state = self.controller.get_state()
            self.last_state_time = self.clock.get_time()
            self.last_command_time = self.last_state_time
            self.limiter = MotionLimiter(self.limits, state.pose, 1 / self.arm.rate)
            self.blockage_detector = BlockageDetector(self.arm, self.limits, state.pose, state.timestamp)
        self.limiter.resume_tracking()
        self.engagement_count += 1

    def _receive_commands(self) -> None:
        """Executes all queued commands. A closed socket reads as None, which holds the arm like "hold"."""
        while not self.is_disconnected:
            try:
                command = json.loads(self.link.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT) or "null")
            except BlockingIOError:
                return
            except ConnectionError:
                command = None
            if command == "engage":
                self._engage()
            elif self.limiter and isinstance(command, list):
                self.limiter.set_target(np.array(command, float))
            elif self.limiter:
                self.limiter.hold()
            self.is_disconnected = command is None

    def _check_deadline(self) -> None:
        if self.limiter and self.clock.get_time() - self.last_command_time > WATCHDOG_TIMEOUT_S:
            raise Hold(
                f"the servo loop was held up for over {1000 * WATCHDOG_TIMEOUT_S:.0f} ms, "
                "and the watchdog has stopped the program"
            )

    def _check_timestamp(self, state: ControllerState, now: float) -> None:
        """When no packets arrive, ur-rtde keeps returning the last state and reports no error."""
        timeout_s = WATCHDOG_TIMEOUT_S if self.limiter else IDLE_TIMEOUT_S
        if state.timestamp != self.last_timestamp:
            self.last_timestamp = state.timestamp
            self.last_state_time = now
        elif now - self.last_state_time > timeout_s:
            self._check_deadline()
            raise Hold(f"the controller has gone silent for over {1000 * timeout_s:.0f} ms; check the cable")

    def _send_command(self, limiter: MotionLimiter, state: ControllerState) -> None:
        if state.safety_error:
            raise Hold(state.safety_error)
        blockage = self.blockage_detector.find_blockage(limiter.pose, state.pose, state.timestamp, state.speed_fraction)
        if blockage:
            limiter.request_retreat(state.pose, blockage)
        command = limiter.step(state.speed_fraction)
        self._check_deadline()
        self.last_command_time = self.clock.get_time()
        self.controller.send_command(command)

    def _send_status(self, state: ControllerState, now: float) -> None:
        send_message(
            self.link,
            time=now,
            pose=state.pose.tolist(),
            speed_fraction=state.speed_fraction,
            backlog_rad=self.limiter.backlog_rad if self.limiter else 0.0,
            error=self.limiter.hold_reason if self.limiter else self._get_start_error(state),
            engagement_count=self.engagement_count,
        )

    def step(self) -> None:
        """Runs one iteration. Before the first "engage", it only reports the status."""
        self._receive_commands()
        state = self.controller.get_state()
        now = self.clock.get_time()
        self._check_timestamp(state, now)
        self.step_count += 1
        if self.limiter:
            self._send_command(self.limiter, state)
        if not self.limiter or self.step_count % STEPS_PER_STATUS == 0:
            self._send_status(state, now)

    def run(self) -> None:
        """Steps until the main process has disconnected and the command is at rest."""
        deadline = self.clock.get_time()
        while not self.is_disconnected or (self.limiter and self.limiter.is_moving):
            start_time = self.clock.get_time()
            self.step()
            period_s = SERVO_PERIOD_S if self.limiter else STEPS_PER_STATUS * SERVO_PERIOD_S
            deadline = max(deadline + period_s, start_time + MIN_PERIOD_FRACTION * SERVO_PERIOD_S)
            self.clock.sleep_until(deadline)
        self.controller.stop_program()


def main() -> None:
    """Runs the loop. argv holds the socket's file descriptor, and a JSON list of the [arm] and [limits] tables."""
    link = socket.socket(fileno=int(sys.argv[1]))
    arm_settings, limit_settings = json.loads(sys.argv[2])
    arm = ArmConfig(**arm_settings)
    try:
        controller = RtdeController(arm)
        servo_loop = ServoLoop(link, controller, arm, MotionLimits(**limit_settings), get_clock())
        with suppress(OSError, AttributeError):  # real-time scheduling needs a privilege, and Linux
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(REALTIME_PRIORITY))
        servo_loop.run()
    except Hold as error:
        send_message(link, fault=str(error))
        os._exit(1)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].strip()
        hint = "; disable EtherNet/IP, PROFINET and Modbus on the pendant" if "in use" in str(error) else ""
        send_message(link, fault=f"cannot use the controller at {arm.address} ({cause}){hint}")
        os._exit(1)
    os._exit(0)  # ur-rtde's destructors can block


if __name__ == "__main__":
    main()
