"""The GELLO leader arm: seven Dynamixel servos with their torque off, for six joints and a trigger."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from dvla.errors import UserError
from dvla.robot.config_schema import ANGLE, TomlTable, ValueRange, require_length
from dvla.robot.devices.polling_device import PollingDevice
from dvla.robot.joints import GRIPPER_INDEX, JOINT_COUNT, JOINT_NAMES
from dvla.robot.protocol import Hold

SERVO_IDS = range(1, 8)
PROTOCOL_VERSION = 2.0
TORQUE_ENABLE_ADDRESS = 64  # in the Dynamixel control table
PRESENT_POSITION_ADDRESS = 132
PRESENT_POSITION_BYTES = 4
RAD_PER_TICK = math.pi / 2048

SERIAL_TIMEOUT_S = 0.005  # without one, the SDK busy-waits for a response
POLL_INTERVAL_S = 0.004
MAX_READING_AGE_S = 0.1
MAX_LEADER_OFFSET_RAD = 0.5  # between each joint and the robot's, when teleoperation starts
MIN_TRIGGER_RANGE_RAD = 0.05

CALIBRATION_POSE_RAD = np.radians([0, -90, 90, -90, -90, 0])
MAX_CALIBRATION_ERROR_DEG = 25
MIN_CALIBRATION_TRIGGER_RANGE_DEG = 10

ServoAngle = Annotated[float, ValueRange(-8 * math.tau, 8 * math.tau, ANGLE)]
Sign = Annotated[int, ValueRange(-1, 1)]


@dataclass(frozen=True)
class GelloConfig(TomlTable):
    """The [gello] table of cell.toml.

    Attributes:
        port: The path of the serial device.
        baud: The servos' baud rate.
        signs: For each joint, 1 if its servo turns in the robot's direction, and else -1.
        offsets: Each servo's angle when its joint is at zero, in rad. None until calibrated.
        trigger: The trigger servo's angle when released and when squeezed, in rad. None until calibrated.
    """

    port: str = ""
    baud: Annotated[int, ValueRange(9600, 4_500_000)] = 57600
    signs: Annotated[tuple[Sign, ...], require_length(JOINT_COUNT)] = (1, 1, -1, 1, 1, 1)
    offsets: Annotated[tuple[ServoAngle, ...], require_length(JOINT_COUNT)] | None = None
    trigger: Annotated[tuple[ServoAngle, ...], require_length(2)] | None = None

    def __post_init__(self) -> None:
        if 0 in self.signs:
            raise UserError(f"gello.signs is {list(self.signs)}; each must be 1 or -1")
        if self.trigger and abs(self.trigger[0] - self.trigger[1]) < MIN_TRIGGER_RANGE_RAD:
            raise UserError(
                f"gello.trigger is {_format_toml_angles(np.degrees(self.trigger))}; the two angles must differ by "
                f"at least {math.degrees(MIN_TRIGGER_RANGE_RAD):.1f} deg; run run_robot.py calibrate"
            )


class GelloDevice(PollingDevice[np.ndarray]):
    """A GELLO whose readings are the raw servo angles, (7,) in rad. Raises Hold if `config.port` does not respond."""

    def __init__(self, config: GelloConfig) -> None:
        import dynamixel_sdk as sdk

        if not config.port or not Path(config.port).exists():
            raise Hold(f"GELLO is not at gello.port ({config.port or 'not set'}); is it plugged in?")
        self.config = config
        self.port = sdk.PortHandler(config.port)
        packet_handler = sdk.PacketHandler(PROTOCOL_VERSION)
        try:
            if not self.port.setBaudRate(config.baud):
                raise Hold(f"gello.baud is {config.baud}, which the Dynamixel SDK does not support")
            self.port.ser.timeout = SERIAL_TIMEOUT_S
            self.reader = sdk.GroupSyncRead(self.port, packet_handler, PRESENT_POSITION_ADDRESS, PRESENT_POSITION_BYTES)
            for servo_id in SERVO_IDS:
                result, _ = packet_handler.write1ByteTxRx(self.port, servo_id, TORQUE_ENABLE_ADDRESS, 0)
                if result != sdk.COMM_SUCCESS:
                    self.port.closePort()
                    raise Hold(
                        f"GELLO's servo {servo_id} does not respond; "
                        f"check its power, its cable and gello.baud ({config.baud})"
                    )
                self.reader.addParam(servo_id)
        except OSError as error:
            raise Hold(f"gello.port ({config.port}) does not open ({error})") from None
        super().__init__("GELLO", MAX_READING_AGE_S)

    def read_value(self) -> np.ndarray | None:
        self.clock.sleep(POLL_INTERVAL_S)
        if self.reader.txRxPacket() != 0:
            return None
        unsigned_ticks = [
            self.reader.getData(servo_id, PRESENT_POSITION_ADDRESS, PRESENT_POSITION_BYTES) for servo_id in SERVO_IDS
        ]
        return np.array(unsigned_ticks, np.uint32).view(np.int32) * RAD_PER_TICK

    def release_resources(self) -> None:
        self.port.closePort()

    def get_command(self) -> np.ndarray:
        """Returns (7,): the joint angles in rad, up to whole turns, and then the gripper from 0 (open) to 1.

        Raises:
            Hold: GELLO is stale or not calibrated.
        """
        self.check_health()
        servo_angles = self.latest_reading.value
        if self.config.offsets is None or self.config.trigger is None:
            raise Hold("GELLO is not calibrated; run run_robot.py calibrate to get gello.offsets and gello.trigger")
        released_angle, squeezed_angle = self.config.trigger
        trigger_travel = (servo_angles[GRIPPER_INDEX] - released_angle + math.pi) % math.tau - math.pi
        closure = trigger_travel / (squeezed_angle - released_angle)
        joint_angles = self.config.signs * (servo_angles[:JOINT_COUNT] - self.config.offsets)
        return np.append(joint_angles, np.clip(closure, 0, 1))

    def compute_wrap_offsets(self, joints: np.ndarray) -> np.ndarray:
        """Finds the whole turns that bring GELLO nearest to the robot. A power cycle can shift a servo by one turn.

        Args:
            joints: The robot's joint angles, (6,) in rad.

        Returns:
            Multiples of 2π to add to the joint angles of `get_command`, (6,).

        Raises:
            Hold: A joint is still more than `MAX_LEADER_OFFSET_RAD` from the robot's.
        """
        differences = joints - self.get_command()[:JOINT_COUNT]
        wrap_offsets = math.tau * np.round(differences / math.tau)
        corrections = []
        for name, residual in zip(JOINT_NAMES, differences - wrap_offsets, strict=True):
            if abs(residual) > MAX_LEADER_OFFSET_RAD:
                corrections.append(f"{name} {np.degrees(residual):+.0f}°")
        if corrections:
            raise Hold(f"GELLO is too far from the robot's pose; turn its {', '.join(corrections)}")
        return wrap_offsets


def calibrate_gello(gello: GelloDevice, prompt_operator: Callable[[str], object]) -> str:
    """Measures `gello.offsets` and `gello.trigger`. Each servo horn is mounted at a multiple of 90°.

    Args:
        gello: The device, which need not be calibrated.
        prompt_operator: Shows an instruction and blocks until the operator has followed it, as `input` does.

    Returns:
        The two TOML lines for the [gello] table.
    """

    def measure_degrees(instruction: str) -> np.ndarray:
        prompt_operator(f"{instruction}, and press Enter. ")
        gello.check_health()
        return np.degrees(gello.latest_reading.value)

    pose_deg = np.degrees(CALIBRATION_POSE_RAD)
    pose_text = ", ".join(f"{name} {angle:.0f}°" for name, angle in zip(JOINT_NAMES, pose_deg, strict=True))
    released_deg = measure_degrees(f"Hold GELLO at {pose_text}, with the trigger released")
    squeezed_deg = measure_degrees("Squeeze the trigger fully")

    measured_offsets_deg = released_deg[:JOINT_COUNT] - gello.config.signs * pose_deg
    offsets_deg = 90 * np.round(measured_offsets_deg / 90).astype(int)
    errors_deg = abs(measured_offsets_deg - offsets_deg)
    if errors_deg.max() > MAX_CALIBRATION_ERROR_DEG:
        raise Hold(
            f"GELLO's {JOINT_NAMES[errors_deg.argmax()]} was {errors_deg.max():.0f}° from the calibration pose, "
            f"and the maximum is {MAX_CALIBRATION_ERROR_DEG}°; try again"
        )

    trigger_deg = [released_deg[GRIPPER_INDEX], squeezed_deg[GRIPPER_INDEX]]
    trigger_range_deg = abs(trigger_deg[1] - trigger_deg[0])
    if trigger_range_deg < MIN_CALIBRATION_TRIGGER_RANGE_DEG:
        raise Hold(
            f"the trigger moved by {trigger_range_deg:.0f}°, "
            f"and the minimum is {MIN_CALIBRATION_TRIGGER_RANGE_DEG}°; try again"
        )
    return f"offsets = {_format_toml_angles(offsets_deg)}\ntrigger = {_format_toml_angles(trigger_deg)}"


def _format_toml_angles(angles_deg: Iterable[float]) -> str:
    items = ", ".join(f'"{angle:.0f} deg"' for angle in angles_deg)
    return f"[{items}]"
