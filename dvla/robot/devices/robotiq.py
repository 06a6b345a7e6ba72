"""A Robotiq 2F-85 gripper, through the socket of its URCap on the UR controller.

Registers: ACT activation request, ATR automatic release, STA activation status, FLT fault code, GTO go to position,
POS position, PRE echo of the requested position, SPE speed, FOR force, OBJ object detection.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from dvla.errors import UserError
from dvla.robot.config_schema import TomlTable, ValueRange
from dvla.robot.devices.polling_device import PollingDevice
from dvla.robot.protocol import Hold

PORT = 63352
RECEIVE_BUFFER_BYTES = 64
RESPONSE_TIMEOUT_S = 1.0
POLL_INTERVAL_S = 0.01
MAX_READING_AGE_S = 0.5
ACTIVATION_TIMEOUT_S = 10.0
ACTIVATION_POLL_INTERVAL_S = 0.05
RESET_DELAY_S = 0.5  # between the confirmed reset and the activation
STATUS_ACTIVE = 3  # of the STA register
OBJECT_MOVING = 0  # of the OBJ register
OBJECT_CONTACT = (1, 2)  # while opening, and while closing
NON_FATAL_FAULT_CODES = (0x00, 0x05, 0x07)  # no fault, and two codes that only mean "not activated yet"
FIRST_MAJOR_FAULT_CODE = 0x0A  # only a reset clears this code and those above it

RegisterValue = Annotated[int, ValueRange(0, 255)]


@dataclass(frozen=True)
class GripperConfig(TomlTable):
    """The [gripper] table of cell.toml, on the gripper's scale of 0 to 255.

    Attributes:
        open: The position when fully open.
        closed: The position when closed on nothing.
        speed: The SPE register of each move.
        force: The FOR register of each move.
    """

    open: RegisterValue = 3
    closed: RegisterValue = 230
    speed: RegisterValue = 128
    force: RegisterValue = 10

    def __post_init__(self) -> None:
        if self.open >= self.closed:
            raise UserError(f"gripper.open is {self.open}; it must be less than gripper.closed, which is {self.closed}")


def _clip_closure(closure: float) -> float:
    return min(max(closure, 0), 1)


def _is_complete_response(response: bytes) -> bool:
    """Every response except "ack" ends with a newline."""
    content = response.strip()
    return content == b"ack" or (content != b"" and response.endswith(b"\n"))


class RobotiqGripper(PollingDevice[float]):
    """A gripper whose readings are its closure, from 0 (open) to 1 (closed).

    The polling thread also sends the moves. A fault code does not end it, so that `activate` can clear the fault.

    Args:
        address: The UR controller's IP address or hostname.
        config: The [gripper] table.
    """

    def __init__(self, address: str, config: GripperConfig) -> None:
        try:
            self.socket = socket.create_connection((address, PORT), RESPONSE_TIMEOUT_S)
        except OSError as error:
            raise Hold(f"the gripper does not respond at {address}:{PORT} ({error}); is its URCap running?") from None
        self.config = config
        self.request_lock = threading.Lock()
        self.target_position: int | None = None
        self.sent_position: int | None = None
        self.halt_requested = threading.Event()
        self.activation_status = 0
        self.fault_code = 0
        self.is_grasping = False
        super().__init__("the gripper", MAX_READING_AGE_S)

    def _send_request(self, request: str) -> str:
        """Returns the response. Only one request is in flight at a time."""
        with self.request_lock:
            self.socket.sendall(f"{request}\n".encode())
            deadline = self.clock.get_time() + RESPONSE_TIMEOUT_S
            response = b""
            while not _is_complete_response(response):
                response += self._receive_bytes(deadline)
        return response.decode(errors="replace").strip()

    def _receive_bytes(self, deadline: float) -> bytes:
        while self.clock.get_time() < deadline:
            try:
                data = self.socket.recv(RECEIVE_BUFFER_BYTES)
            except TimeoutError:
                continue
            if not data:
                raise Hold("it closed the connection")
            return data
        raise Hold(f"it did not respond within {RESPONSE_TIMEOUT_S:g} s")

    def _get_register(self, name: str) -> int:
        echoed_name, _, value = self._send_request(f"GET {name}").partition(" ")
        if echoed_name != name or not value.isdecimal():
            raise Hold(f"it returned {value!r} for the register {name}, as it does during an emergency stop")
        return int(value)

    def _set_registers(self, assignments: str) -> None:
        response = self._send_request(f"SET {assignments}")
        if response != "ack":
            raise Hold(f"it returned {response!r} for SET {assignments}; expected 'ack'")

    def _halt_fingers(self) -> None:
        """Fingers that have reached their position or an object get no command, so they keep their grip force."""
        if self.sent_position is None:
            return
        is_acknowledged = self._get_register("PRE") == self.sent_position  # until then, OBJ is the previous move's
        if not is_acknowledged or self._get_register("OBJ") == OBJECT_MOVING:
            self._set_registers("GTO 0")
            self.sent_position = None

    def read_value(self) -> float:
        """Sends a pending halt or move, updates the status attributes, and returns the closure."""
        config = self.config
        if self.halt_requested.is_set():
            self.halt_requested.clear()
            self._halt_fingers()
        position = self.target_position
        if position is not None and position != self.sent_position:
            self._set_registers(f"POS {position} SPE {config.speed} FOR {config.force} GTO 1")
            self.sent_position = position
        self.clock.sleep(POLL_INTERVAL_S)
        self.fault_code = self._get_register("FLT")
        self.activation_status = self._get_register("STA")
        self.is_grasping = self._get_register("OBJ") in OBJECT_CONTACT
        closure = (self._get_register("POS") - config.open) / (config.closed - config.open)
        return _clip_closure(closure)

    @property
    def needs_activation(self) -> bool:
        """Whether the gripper was inactive or had a major fault at the latest reading."""
        return self.activation_status != STATUS_ACTIVE or self.fault_code >= FIRST_MAJOR_FAULT_CODE

    def check_health(self) -> None:
        """Raises Hold if the gripper is stale or reports a fault."""
        super().check_health()
        fault_code = self.fault_code
        if fault_code in NON_FATAL_FAULT_CODES:
            return
        remedy = "activate it to clear the fault" if fault_code >= FIRST_MAJOR_FAULT_CODE else "wait until it clears"
        raise Hold(f"the gripper reports fault 0x{fault_code:02X}; {remedy}")

    def activate(self, is_canceled: Callable[[], bool]) -> None:
        """Resets the gripper, which clears a major fault, and activates it, which sweeps the fingers.

        Raises:
            Hold: `is_canceled` returned true, or `ACTIVATION_TIMEOUT_S` has passed.
        """
        deadline = self.clock.get_time() + ACTIVATION_TIMEOUT_S

        def sleep_or_abort(duration_s: float) -> None:
            self.clock.sleep(duration_s)
            if is_canceled():
                self._set_registers("ACT 0")
                raise Hold("the gripper's activation was stopped")
            if self.clock.get_time() > deadline:
                raise Hold(
                    f"the gripper did not activate within {ACTIVATION_TIMEOUT_S:g} s "
                    f"(status {self.activation_status}, fault 0x{self.fault_code:02X}); check its power and its fingers"
                )

        self.target_position = None
        self.sent_position = None
        while True:
            self._set_registers("ACT 0 ATR 0")
            sleep_or_abort(ACTIVATION_POLL_INTERVAL_S)
            if self._get_register("ACT") == 0 and self._get_register("STA") == 0:
                break
        sleep_or_abort(RESET_DELAY_S)
        self._set_registers("ACT 1")
        while self._get_register("STA") != STATUS_ACTIVE or self.needs_activation:
            sleep_or_abort(ACTIVATION_POLL_INTERVAL_S)

    def set_closure(self, closure: float) -> None:
        """Requests a move to `closure`, from 0 (open) to 1 (closed). Does not block."""
        config = self.config
        self.target_position = round(config.open + _clip_closure(closure) * (config.closed - config.open))

    def request_halt(self) -> None:
        """Drops a move that is not sent yet, and stops moving fingers. Does not block."""
        self.target_position = None
        self.halt_requested.set()

    def release_resources(self) -> None:
        with suppress(OSError, Hold):
            self._halt_fingers()
        self.socket.close()
