"""The schema of cell.toml, with values in SI units. examples/cell.toml explains each setting."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from dvla.embodiment import EMBODIMENTS, Embodiment
from dvla.errors import UserError
from dvla.robot.config_schema import (
    ANGLE,
    ANGULAR_ACCELERATION,
    ANGULAR_SPEED,
    CASE_INSENSITIVE_KEYS,
    DURATION,
    FREQUENCY,
    LENGTH,
    LINEAR_SPEED,
    TomlTable,
    ValueRange,
    require_length,
)
from dvla.robot.devices.cameras import CameraConfig
from dvla.robot.devices.gello import GelloConfig
from dvla.robot.devices.robotiq import GripperConfig
from dvla.robot.joints import JOINT_COUNT

HOSTNAME_PATTERN = r"[A-Za-z][\w.-]*"
IPV4_PATTERN = r"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(?!$)|$)){4}"
# The elbow's range is smaller because the forearm collides with the upper arm at 180°.
DEFAULT_JOINT_MAX_RAD = tuple(math.radians(degrees) for degrees in (350, 350, 165, 350, 350, 350))
DEFAULT_JOINT_MIN_RAD = tuple(-angle for angle in DEFAULT_JOINT_MAX_RAD)

JointAngle = Annotated[float, ValueRange(-math.tau, math.tau, ANGLE)]
JointAngles = Annotated[tuple[JointAngle, ...], require_length(JOINT_COUNT)]
Coordinate = Annotated[float, ValueRange(-2, 2, LENGTH)]
CoordinateBounds = Annotated[tuple[Coordinate, ...], require_length(2)]
CameraName = Literal["base", "wrist", "wrist2"]


@dataclass(frozen=True)
class ArmConfig(TomlTable):
    """The [arm] table.

    Attributes:
        address: The controller's IPv4 address or hostname.
        rate: The rate of actions and of recording, in Hz.
        lookahead: servoJ's lookahead time, in seconds.
        gain: servoJ's proportional gain.
        simulated: Declares that the controller moves no real arm, which allows video files as cameras.
    """

    address: str
    rate: Annotated[float, ValueRange(5, 60, FREQUENCY)] = 30
    lookahead: Annotated[float, ValueRange(0.03, 0.2, DURATION)] = 0.1
    gain: Annotated[float, ValueRange(100, 2000)] = 300
    simulated: bool = field(default=False, metadata={"strict": True})  # pydantic then rejects 1 and "yes"

    def __post_init__(self) -> None:
        if not re.fullmatch(f"{HOSTNAME_PATTERN}|{IPV4_PATTERN}", self.address) or self.address == "0.0.0.0":
            raise UserError(
                f"arm.address is {self.address!r}; give the controller's IP address or hostname, and nothing else"
            )
        if self.rate % 1 != 0:
            raise UserError(f"arm.rate is {self.rate} Hz; it must be a whole number of Hz")


@dataclass(frozen=True)
class MotionLimits(TomlTable):
    """The [limits] table, which every command to the arm satisfies.

    Attributes:
        tool_length: From the flange to the fingertips, in meters.
        x: The lower and upper bound of the fingertips in the controller's Base frame, in meters.
        y: As `x`.
        z: As `x`. The lower bound also applies to the elbow, the wrist and the flange.
        tool_speed: The maximum speed of the fingertips, the flange, the wrist and the elbow, in m/s.
        speed: The maximum speed of each joint, in rad/s.
        acceleration: The maximum acceleration of each joint, in rad/s².
        joint_min: The lower bound of each joint, in rad.
        joint_max: The upper bound of each joint, in rad.
    """

    tool_length: Annotated[float, ValueRange(0, 1, LENGTH)]
    x: CoordinateBounds
    y: CoordinateBounds
    z: CoordinateBounds
    tool_speed: Annotated[float, ValueRange(0.005, 1, LINEAR_SPEED)] = 0.25
    speed: Annotated[float, ValueRange(0.01, math.pi, ANGULAR_SPEED)] = math.radians(45)
    acceleration: Annotated[float, ValueRange(0.5, 20, ANGULAR_ACCELERATION)] = math.radians(280)
    joint_min: JointAngles = DEFAULT_JOINT_MIN_RAD
    joint_max: JointAngles = DEFAULT_JOINT_MAX_RAD

    def __post_init__(self) -> None:
        for axis in ("x", "y", "z"):
            lower, upper = getattr(self, axis)
            if lower >= upper:
                raise UserError(
                    f"limits.{axis} is from {100 * lower:g} to {100 * upper:g} cm; "
                    "give the lower bound first, and then a greater upper bound"
                )
        for position, (lower, upper) in enumerate(zip(self.joint_min, self.joint_max, strict=True), start=1):
            if lower >= upper:
                raise UserError(
                    f"limits.joint_min[{position}] is {math.degrees(lower):g} deg; "
                    f"it must be less than limits.joint_max[{position}], which is {math.degrees(upper):g} deg"
                )


@dataclass(frozen=True)
class WorkcellConfig(TomlTable):
    """The contents of cell.toml, with one field for each of its tables."""

    arm: ArmConfig
    cameras: Annotated[dict[CameraName, CameraConfig], CASE_INSENSITIVE_KEYS]
    limits: MotionLimits
    gripper: GripperConfig = field(default_factory=GripperConfig)
    gello: GelloConfig = field(default_factory=GelloConfig)

    def __post_init__(self) -> None:
        if "base" not in self.cameras:
            raise UserError("cameras.base is missing; add [cameras.base] for the camera in which objects are clicked")
        for name, camera in self.cameras.items():
            camera.validate_settings(f"cameras.{name}")
        name_by_device: dict[str, str] = {}
        for name, camera in self.cameras.items():
            if camera.device_id in name_by_device:
                raise UserError(
                    f"cameras.{name_by_device[camera.device_id]} and cameras.{name} name the same device, "
                    f"{camera.device_id!r}; give each its own"
                )
            name_by_device[camera.device_id] = name

    @property
    def embodiment(self) -> Embodiment:
        """The UR5e's embodiment, with this workcell's cameras, control rate and servo settings."""
        names = tuple(sorted(self.cameras))
        return replace(
            EMBODIMENTS["ur5e"],
            cameras=names,
            control_hz=self.arm.rate,
            camera_shapes=tuple((name, self.cameras[name].height, self.cameras[name].width) for name in names),
            servo_settings=(self.arm.lookahead, self.arm.gain),
        )
