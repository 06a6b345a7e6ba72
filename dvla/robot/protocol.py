"""The interface between the control loop and a robot, and the check that a policy matches a robot."""

import math
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from dvla.embodiment import Embodiment
from dvla.errors import UserError


class Hold(UserError):
    """The robot must hold its position, for the reason in the message, until the operator presses Start."""


class TaskFinished(NamedTuple):
    """A run has ended normally. `message` is shown to the operator."""

    message: str


class Observation(NamedTuple):
    """One sample of a robot's sensors.

    Attributes:
        number: A sequence number that increases with each new frame of the base camera.
        time: The time of that frame and of `state`, in seconds on the robot's clock.
        images: Each camera's (height, width, 3) uint8 RGB image by name, the base camera first.
        state: (state_dim,), in robot units.
        captured: Each camera's capture time by name, in seconds on the robot's clock.
    """

    number: int
    time: float
    images: dict[str, np.ndarray]
    state: np.ndarray
    captured: dict[str, float]


class Robot(Protocol):
    """A robot that the control loop can drive.

    Attributes:
        embodiment: Its cameras, dimensions and control rate.
        waits: Whether its clock advances only when it is sent an action, as a simulator's does.
        patience: The timeout in seconds for an occluded object. Unless it `waits`, the robot pauses in the meantime.
    """

    embodiment: Embodiment
    waits: bool
    patience: float

    def now(self) -> float:
        """Returns the time on the robot's clock, in seconds."""

    def observe(self) -> Observation:
        """Returns the latest observation, without blocking on a device."""

    def check(self) -> None:
        """Raises Hold if the robot must stop."""

    def engage(self) -> None:
        """Enables control, or raises Hold. It may block for seconds, and does not move the arm."""

    def vet(self, actions: np.ndarray, state: np.ndarray) -> None:
        """Raises Hold if the chunk `actions` (horizon, action_dim) must not be executed from `state` (state_dim,)."""

    def send(self, action: np.ndarray) -> None:
        """Executes one `action` (action_dim,), in robot units."""

    def hold(self) -> None:
        """Brakes and keeps the grip. It does not block, and may be called from any thread."""

    def close(self) -> None:
        """Releases the devices."""


@runtime_checkable
class MotionFeedback(Protocol):
    """Optional methods of a Robot. Without them, actions play in real time, and a closed gripper counts as grasping."""

    def get_playback_rate(self) -> float:
        """Returns the fraction of real time, from 0 to 1, at which the robot can currently follow actions."""

    def is_grasping(self) -> bool:
        """Returns whether the gripper senses an object."""


@runtime_checkable
class TaskMonitor(Protocol):
    """An optional method of a Robot that can detect success, as a simulator can."""

    def get_task_result(self) -> TaskFinished | None:
        """Returns None until the task that began at `engage` has succeeded."""


def _validate_camera_shapes(policy_embodiment: Embodiment, robot_embodiment: Embodiment) -> None:
    robot_sizes = {name: f"{width}x{height}" for name, height, width in robot_embodiment.camera_shapes}
    for name, height, width in policy_embodiment.camera_shapes:
        expected = f"{width}x{height}"
        actual = robot_sizes.get(name, expected)
        if actual != expected:
            raise Hold(
                f"the policy was trained on {expected} images from the {name} camera, and the cell's are {actual}; "
                f"set width and height in [cameras.{name}]"
            )


def _validate_servo_settings(policy_embodiment: Embodiment, robot_embodiment: Embodiment) -> None:
    expected = policy_embodiment.servo_settings
    actual = robot_embodiment.servo_settings
    if expected and actual and not all(map(math.isclose, expected, actual)):
        raise Hold(
            f"the policy was trained with arm.lookahead {expected[0]:g} s and arm.gain {expected[1]:g}, "
            f"and the cell has {actual[0]:g} s and {actual[1]:g}"
        )


def validate_embodiment(policy_embodiment: Embodiment, robot_embodiment: Embodiment) -> None:
    """Raises UserError unless a policy was trained for this robot, cameras, control rate and servo settings."""
    expected = policy_embodiment
    actual = robot_embodiment
    expected.require_statistics()  # First, because its error names the remedy for a converted checkpoint.
    # LIBERO and the UR5e have the same action_dim, so the names must match too.
    if (expected.name, expected.state_dim, expected.action_dim) != (actual.name, actual.state_dim, actual.action_dim):
        raise Hold(f"the policy drives a {expected.name} robot, and this is a {actual.name}; pass one trained for it")
    if set(expected.cameras) != set(actual.cameras):
        raise Hold(
            f"the policy reads the cameras {', '.join(expected.cameras)}, and the robot has {', '.join(actual.cameras)}"
        )
    if expected.control_hz is None:
        raise Hold(
            "the policy does not record its control rate; see Checkpoints in the documentation for how to set it"
        )
    if expected.control_hz != actual.control_hz:
        raise Hold(f"the policy acts at {expected.control_hz:g} Hz, and the robot is set to {actual.control_hz:g} Hz")
    _validate_camera_shapes(expected, actual)
    _validate_servo_settings(expected, actual)
