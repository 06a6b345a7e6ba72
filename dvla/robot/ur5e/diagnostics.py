"""`run_robot.py check`: tests each device, and a policy's compatibility with the workcell. It commands no motion."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np

from dvla.errors import UserError
from dvla.policy_protocol import REPLAN_STEPS, PolicyProtocol
from dvla.robot.clock import get_clock
from dvla.robot.devices.cameras import open_camera
from dvla.robot.devices.gello import GelloDevice
from dvla.robot.devices.robotiq import RobotiqGripper
from dvla.robot.protocol import Hold, validate_embodiment
from dvla.robot.ur5e.config import CameraName, WorkcellConfig
from dvla.robot.ur5e.kinematics import compute_forward_kinematics
from dvla.robot.ur5e.servo_client import ServoClient

CAMERA_WARMUP_S = 0.3
CAMERA_MEASUREMENT_S = 1.0
MIN_FRAME_RATE_FRACTION = 0.85  # of arm.rate
POLICY_CALL_COUNT = 3  # only the last call is timed


class DiagnosticResult(NamedTuple):
    """The outcome of one check. `message` holds the measurements if it passed, and else the error."""

    name: str
    passed: bool
    message: str


class Diagnostics:
    """The checks. Each returns a summary of its measurements, or raises Hold.

    Args:
        cell: The contents of cell.toml.
        open_devices: Takes ownership of each device, so that later checks run with the earlier devices still open.
    """

    def __init__(self, cell: WorkcellConfig, open_devices: ExitStack) -> None:
        self.cell = cell
        self.open_devices = open_devices
        self.arm_pose: np.ndarray | None = None  # set by `check_arm`
        self.clock = get_clock()

    def check_arm(self) -> str:
        """Checks that the controller responds, and that a program could start."""
        arm = self.open_devices.enter_context(closing(ServoClient(self.cell)))
        status = arm.get_status()
        self.arm_pose = np.array(status.pose)
        arm.check_health()
        fingertips = compute_forward_kinematics(self.arm_pose[None], self.cell.limits.tool_length)[0, -1]
        angles = ", ".join(f"{angle:.0f}" for angle in np.degrees(self.arm_pose))
        coordinates = ", ".join(f"{100 * coordinate:.0f}" for coordinate in fingertips)
        return f"joints at {angles} deg; fingertips at {coordinates} cm; speed slider at {status.speed_fraction:.0%}"

    def check_gripper(self) -> str:
        """Checks that the gripper responds and has no fault."""
        gripper = self.open_devices.enter_context(closing(RobotiqGripper(self.cell.arm.address, self.cell.gripper)))
        gripper.check_health()
        summary = f"{gripper.latest_reading.value:.0%} closed"
        if gripper.needs_activation:
            return f"{summary}; it needs activation from the page, which sweeps its fingers"
        return summary

    def check_camera(self, name: CameraName) -> str:
        """Checks the frame size and the frame rate of one camera."""
        config = self.cell.cameras[name]
        camera = self.open_devices.enter_context(closing(open_camera(name, config)))
        self.clock.sleep(CAMERA_WARMUP_S)
        first_reading = camera.latest_reading
        self.clock.sleep(CAMERA_MEASUREMENT_S)
        camera.check_health()
        last_reading = camera.latest_reading
        frame_count = last_reading.sequence_number - first_reading.sequence_number
        frame_rate = frame_count / (last_reading.time - first_reading.time)
        if frame_rate < MIN_FRAME_RATE_FRACTION * self.cell.arm.rate:
            raise Hold(
                f"it gives {frame_rate:.0f} frames a second, fewer than arm.rate ({self.cell.arm.rate:g} Hz); "
                "check the exposure and the USB bus"
            )
        return f"{config.width}x{config.height} at {frame_rate:.0f} frames a second, from {config.device_id}"

    def check_gello(self) -> str:
        """Checks that GELLO responds and is calibrated. A pose far from the arm's is reported, and is no failure."""
        gello = self.open_devices.enter_context(closing(GelloDevice(self.cell.gello)))
        gello.get_command()
        if self.arm_pose is not None:
            try:
                gello.compute_wrap_offsets(self.arm_pose)
            except Hold as error:
                return f"calibrated. Before recording: {error}"
        return "calibrated"

    def check_policy(self, load_policy: Callable[[], PolicyProtocol]) -> str:
        """Checks that the policy matches the workcell, and computes each chunk before the previous one runs out."""
        policy = load_policy()
        embodiment = policy.metadata.embodiment
        validate_embodiment(embodiment, self.cell.embodiment)
        latency_s = self._measure_latency(policy)

        horizon = policy.metadata.horizon
        control_hz = self.cell.arm.rate
        chunk_duration_s = horizon / control_hz
        replan_interval_s = min(REPLAN_STEPS, horizon // 2) / control_hz
        required_duration_s = latency_s + max(latency_s, replan_interval_s) + 1 / control_hz
        timing = f"takes {1000 * latency_s:.0f} ms for {1000 * chunk_duration_s:.0f} ms of actions"
        if required_duration_s > chunk_duration_s:
            raise Hold(f"it {timing}, so they would run out; use a faster device, or train with a longer --horizon")
        if embodiment.camera_shapes and embodiment.servo_settings:
            return f"fits the cell, and {timing}"
        return f"{timing}. Its checkpoint lacks the camera sizes or the servo settings, so compare them yourself"

    def _measure_latency(self, policy: PolicyProtocol) -> float:
        """Returns the duration of one call of `act` after warm-up, in seconds."""
        images: dict[str, np.ndarray] = {
            name: np.zeros((camera.height, camera.width, 3), np.uint8) for name, camera in self.cell.cameras.items()
        }
        state_statistics, _ = policy.metadata.embodiment.require_statistics()
        for _ in range(POLICY_CALL_COUNT):
            start_time = self.clock.get_time()
            policy.act(images, state_statistics.mean, "warm up")
        return self.clock.get_time() - start_time


def run_diagnostics(
    cell: WorkcellConfig, load_policy: Callable[[], PolicyProtocol] | None
) -> Iterator[DiagnosticResult]:
    """Runs every check that applies, and yields each result when it is known.

    Args:
        cell: The contents of cell.toml. GELLO is checked only if `gello.port` is set.
        load_policy: Loads the policy to check, or None to check only the devices.
    """
    with ExitStack() as open_devices:
        diagnostics = Diagnostics(cell, open_devices)
        checks: dict[str, Callable[[], str]] = {"arm": diagnostics.check_arm, "gripper": diagnostics.check_gripper}
        for camera_name in cell.cameras:
            checks[f"{camera_name} camera"] = partial(diagnostics.check_camera, camera_name)
        if cell.gello.port:
            checks["GELLO"] = diagnostics.check_gello
        if load_policy is not None:
            checks["policy"] = partial(diagnostics.check_policy, load_policy)

        for name, run_check in checks.items():
            try:
                result = DiagnosticResult(name, passed=True, message=run_check())
            except (UserError, OSError) as error:
                result = DiagnosticResult(name, passed=False, message=str(error))
            yield result
