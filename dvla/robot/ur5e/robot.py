"""A UR5e workcell behind the Robot protocol.

A state or an action is (7,): six joint angles in rad, and then the gripper's closure from 0 (open) to 1 (closed).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dvla.robot.clock import get_clock
from dvla.robot.control.pacing import GripperSchedule, compute_playback_rate
from dvla.robot.devices.cameras import open_camera
from dvla.robot.devices.robotiq import RobotiqGripper
from dvla.robot.joints import GRIPPER_INDEX, JOINT_COUNT, JOINT_NAMES
from dvla.robot.protocol import Hold, Observation
from dvla.robot.ur5e.config import WorkcellConfig
from dvla.robot.ur5e.motion_limiter import MAX_TARGET_DISTANCE_RAD
from dvla.robot.ur5e.servo_client import ServoClient

MAX_CHUNK_SPEED_RAD_S = 9.0  # between two actions of a chunk; about three times the arm's maximum
MAX_CLOSURE_DEVIATION = 2  # of a gripper action from 0.5, the middle of its range


class UR5e:
    """The arm, its gripper and its cameras. The constructor connects to all of them, and commands no motion.

    Args:
        cell: The contents of cell.toml.
        dry_run: Only read from the devices, even after `engage`.

    Raises:
        Hold: A device does not open, or a video file would guide a real arm.
    """

    waits = False
    patience = 3.0

    def __init__(self, cell: WorkcellConfig, dry_run: bool = False) -> None:
        self.cell = cell
        self.embodiment = cell.embodiment
        self.dry_run = dry_run
        if not (dry_run or cell.arm.simulated):
            self._reject_video_files()
        self.devices: dict[str, Any] = {}  # each camera by its name, "arm" and "gripper"
        self.frame_count = 0  # of the base camera's frames that `observe` has returned
        self.last_frame_time = 0.0
        self.clock = get_clock()
        self.gripper_schedule = GripperSchedule(self.embodiment.gripper_dims)
        self.hold_count = 0  # lets a blocking method detect a call of `hold` from another thread
        try:
            self._connect_devices()
        except BaseException:
            self.close()
            raise

    def _reject_video_files(self) -> None:
        for name, camera in self.cell.cameras.items():
            if camera.is_video_file:
                raise Hold(
                    f"cameras.{name}.source ({camera.source}) is a video file, which cannot guide a real arm; "
                    "pass --dry-run, or set simulated = true in [arm] if the controller moves no real arm"
                )

    def _connect_devices(self) -> None:
        """Opens each device that is not open, and reopens each that is stale."""
        factories: dict[str, Callable[[], Any]] = {
            name: partial(open_camera, name, camera) for name, camera in self.cell.cameras.items()
        }
        factories["arm"] = partial(ServoClient, self.cell)
        factories["gripper"] = partial(RobotiqGripper, self.cell.arm.address, self.cell.gripper)
        for name, open_device in factories.items():
            if name in self.devices and self.devices[name].is_stale:
                self.devices[name].close()
            if name not in self.devices or self.devices[name].is_stale:
                self.devices[name] = open_device()

    @property
    def _arm(self) -> ServoClient:
        return self.devices["arm"]

    @property
    def _gripper(self) -> RobotiqGripper:
        return self.devices["gripper"]

    def now(self) -> float:
        """Returns the clock's time, in seconds."""
        return self.clock.get_time()

    def observe(self) -> Observation:
        """Returns the latest frames, with the joint angles at the time of the base camera's exposure."""
        images = {}
        capture_times = {}
        for name in self.embodiment.cameras_base_first:
            reading = self.devices[name].latest_reading
            images[name] = reading.value
            capture_times[name] = reading.time - self.cell.cameras[name].delay  # type: ignore[index]
        frame_time = capture_times["base"]
        if frame_time != self.last_frame_time:
            self.frame_count += 1
        self.last_frame_time = frame_time
        state = np.append(self._arm.get_pose_at(frame_time), self._gripper.latest_reading.value)
        return Observation(self.frame_count, frame_time, images, state, capture_times)

    def check(self) -> None:
        """Raises Hold if any device has a fault. A dry run tolerates an arm that responds but could not start."""
        if not self.dry_run or self._arm.is_stale:
            self._arm.check_health()
        self._check_peripherals()

    def _check_peripherals(self) -> None:
        for name in ("gripper", *self.cell.cameras):
            self.devices[name].check_health()
        if self.needs_activation:
            raise Hold("the gripper is not active; activate it, which sweeps its fingers")

    @property
    def needs_activation(self) -> bool:
        """Whether `activate_gripper` must precede `engage`, as of the gripper's last reading."""
        return not self.dry_run and self._gripper.needs_activation

    def activate_gripper(self) -> None:
        """Sweeps the fingers over their full stroke if `needs_activation`. Blocks for seconds; `hold` aborts it."""
        initial_hold_count = self.hold_count
        self._connect_devices()
        if self.needs_activation:
            self._gripper.activate(is_canceled=lambda: self.hold_count != initial_hold_count)

    def engage(self) -> None:
        """Reopens stale devices and starts the servo program, or raises Hold. It commands no motion."""
        initial_hold_count = self.hold_count
        self._connect_devices()
        self._check_peripherals()
        self.gripper_schedule = GripperSchedule(self.embodiment.gripper_dims)
        if not self.dry_run and self.hold_count == initial_hold_count:  # a Stop may arrive while it connects
            self._arm.engage()
        self.check()

    def get_playback_rate(self) -> float:
        """Returns the fraction of real time, from 0 to 1, at which the arm can currently follow actions."""
        status = self._arm.get_status()
        return compute_playback_rate(status.backlog_rad, status.speed_fraction)

    def is_grasping(self) -> bool:
        """Returns whether the gripper senses an object."""
        return self._gripper.is_grasping

    def vet(self, actions: np.ndarray, state: np.ndarray) -> None:
        """Raises Hold for steps so large that they indicate wrong units or statistics. The limiter slows smaller ones.

        Args:
            actions: A chunk, (horizon, 7).
            state: The state from which it starts, (7,).
        """
        step_sizes = abs(np.diff(actions[:, :JOINT_COUNT], axis=0, prepend=state[None, :JOINT_COUNT]))
        max_step_sizes = np.full(len(actions), MAX_CHUNK_SPEED_RAD_S / self.cell.arm.rate)
        max_step_sizes[0] = MAX_TARGET_DISTANCE_RAD
        violations = np.argwhere(step_sizes > max_step_sizes[:, None])
        if len(violations) > 0:
            action_index, joint_index = violations[0]
            raise Hold(
                f"the policy's {JOINT_NAMES[joint_index]} jumps by {step_sizes[action_index, joint_index]:.3g} rad at "
                f"action {action_index}, and the maximum is {max_step_sizes[action_index]:.3g} rad; check its units"
            )
        closures = actions[:, GRIPPER_INDEX]
        if abs(closures - 0.5).max() > MAX_CLOSURE_DEVIATION:
            raise Hold(
                f"the policy's gripper actions range from {closures.min():.3g} to {closures.max():.3g}, "
                "far outside 0 to 1; check its units"
            )

    def send(self, action: np.ndarray) -> None:
        """Sends the joint target at once, and the gripper's closure when `GripperSchedule` releases it."""
        if self.dry_run:
            return
        arm = self._arm
        arm.send_target(action[:JOINT_COUNT])
        self.gripper_schedule.add_action(action)
        closure = self.gripper_schedule.pop_closure(np.array(arm.get_status().pose))
        if closure is not None:
            self._gripper.set_closure(closure)

    def hold(self) -> None:
        """Brakes the arm and halts moving fingers. It does not block, and any thread may call it."""
        self.hold_count += 1
        self._arm.hold()
        self._gripper.request_halt()

    def close(self) -> None:
        """Closes the devices, in the reverse of the order in which they were opened."""
        for device in reversed(self.devices.values()):
            device.close()
