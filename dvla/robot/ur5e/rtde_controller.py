"""The UR controller, through ur-rtde. Only the servo process uses it."""

import re
from typing import Any, NamedTuple

import numpy as np

from dvla.robot.protocol import Hold
from dvla.robot.ur5e.config import ArmConfig
from dvla.robot.ur5e.motion_limiter import SERVO_PERIOD_S

MIN_POLYSCOPE_VERSION = (5, 6)  # the first whose dashboard reports Remote Control
MIN_SPEED_FRACTION = 0.01
RUNNING_MODE = 7  # the robot mode with the power on and the brakes released
SAFETY_STOP_BITS = {
    5: "emergency stop",
    6: "emergency stop",
    7: "emergency stop",
    2: "protective stop",
    4: "safeguard stop",
    3: "recovery mode",
    8: "safety violation",
    9: "safety fault",
    10: "safety stop",
}
RTDE_OUTPUT_FIELDS = ["timestamp", "actual_q", "safety_status_bits", "robot_mode", "target_speed_fraction"]


class ControllerState(NamedTuple):
    """The controller's latest RTDE output.

    Attributes:
        timestamp: On the controller's clock, in seconds.
        pose: The measured joint angles, (6,) in rad.
        speed_fraction: The pendant's speed slider, from `MIN_SPEED_FRACTION` to 1.
        safety_error: Why the arm cannot move, or None if it can.
    """

    timestamp: float
    pose: np.ndarray
    speed_fraction: float
    safety_error: str | None


class RtdeController:
    """A connection to the controller at `arm.address`. It only reads until `start_program`."""

    def __init__(self, arm: ArmConfig) -> None:
        import rtde_receive

        self.arm = arm
        self.receive_interface = rtde_receive.RTDEReceiveInterface(arm.address, 1 / SERVO_PERIOD_S, RTDE_OUTPUT_FIELDS)
        self.control_interface: Any = None

    def get_state(self) -> ControllerState:
        """Returns the last state that ur-rtde has received. Does not block."""
        return ControllerState(
            timestamp=self.receive_interface.getTimestamp(),
            pose=np.array(self.receive_interface.getActualQ()),
            speed_fraction=min(max(self.receive_interface.getTargetSpeedFraction(), MIN_SPEED_FRACTION), 1.0),
            safety_error=self._get_safety_error(),
        )

    def _get_safety_error(self) -> str | None:
        status_bits = self.receive_interface.getSafetyStatusBits()
        for bit, name in SAFETY_STOP_BITS.items():
            if status_bits & (1 << bit):
                return f"the controller reports its {name}; clear it on the pendant"
        if self.receive_interface.getRobotMode() != RUNNING_MODE:
            return "the arm is off or braked; start it on the pendant"
        return None

    def get_access_error(self) -> str | None:
        """Queries the dashboard server. Returns why a remote client cannot run a program, or None if it can."""
        import dashboard_client

        dashboard = dashboard_client.DashboardClient(self.arm.address)
        dashboard.connect()
        try:
            version_parts = re.findall(r"\d+", dashboard.polyscopeVersion())
            version = tuple(int(part) for part in version_parts[:2])
            if version < MIN_POLYSCOPE_VERSION:
                actual = ".".join(map(str, version))
                minimum = ".".join(map(str, MIN_POLYSCOPE_VERSION))
                return f"the controller runs PolyScope {actual}, and the minimum version is {minimum}; update it"
            if not dashboard.isInRemoteControl():
                return "the controller is in local mode; switch the pendant to Remote Control"
            return None
        finally:
            dashboard.disconnect()

    def start_program(self, watchdog_timeout_s: float) -> None:
        """Starts ur-rtde's program, which stops any other program on the controller.

        Args:
            watchdog_timeout_s: The controller stops the program if no command arrives for this long.
        """
        import rtde_control

        self.control_interface = rtde_control.RTDEControlInterface(self.arm.address, 1 / SERVO_PERIOD_S)
        if not self.control_interface.setWatchdog(1 / watchdog_timeout_s):
            raise Hold(f"the controller did not accept a watchdog timeout of {watchdog_timeout_s:g} s")

    def send_command(self, pose: np.ndarray) -> None:
        """Sends one servoJ command to `pose`, (6,) in rad. Raises Hold if the connection or the program has ended."""
        # Checked first, because servoJ would try to reconnect.
        if not (self.receive_interface.isConnected() and self.control_interface.isConnected()):
            raise Hold("the connection to the controller has dropped; check the cable")
        # servoJ ignores its speed and acceleration arguments.
        is_accepted = self.control_interface.servoJ(
            pose.tolist(), 0.0, 0.0, SERVO_PERIOD_S, self.arm.lookahead, self.arm.gain
        )
        if not is_accepted:
            raise Hold("the program on the controller has stopped")

    def stop_program(self) -> None:
        """Ends servoing and stops the program, if `start_program` has run."""
        if self.control_interface:
            self.control_interface.servoStop()
            self.control_interface.stopScript()
