"""A UR controller and a Robotiq gripper on a loopback address, GELLO's servos on a pseudo-terminal, and their clock.

It runs as a single-threaded process, and logs all that reaches it. Each line of input is a JSON object of attributes
to set, and is answered with the log so far. It implements the protocols, and does not execute URScript. Time is
simulated: it advances by one tick only when all input has been processed and no client of the clock is running
(simulated_clock.py).

Each `serve_*` method is a generator that parses one connection; see `Connection`.
"""

import gc
import json
import math
import mmap
import os
import re
import selectors
import socket
import struct
import sys
import time
import tty
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from support.dynamics import HOME_POSE_RAD, TICK_S, ArmModel, GripperModel

STRUCT_CODES = {"INT32": "i", "UINT32": "I", "UINT64": "Q", "UINT8": "B", "DOUBLE": "d", "VECTOR6D": "6d"}
FIELD_TYPES = {
    "int_register|_mode$": "INT32",
    "status_bits|runtime_state": "UINT32",
    "_mask|digital_output$": "UINT8",
    "^actual_q$": "VECTOR6D",
}
COMMAND_NAMES = {11: "servoJ", 16: "servoStop", 35: "setWatchdog", 255: "stopScript"}
CLOCK_REQUEST = struct.Struct("<d?")  # the time that the clock must not pass, and whether to wake the client then

# Indices of the doubles in shared memory.
TIME_INDEX = 0
STATE_TIME_INDEX = 1  # the time of the last state that was sent
IS_UNPLUGGED_INDEX = 2
IS_DROPPED_INDEX = 3
SHARED_MEMORY_BYTES = 32

RTDE_PORT = 30004
DASHBOARD_PORT = 29999
SCRIPT_PORT = 30003
GRIPPER_PORT = 63352

# RTDE packet types.
RTDE_DATA = "U"
RTDE_GET_VERSION = "v"
RTDE_SETUP_OUTPUTS = "O"
RTDE_SETUP_INPUTS = "I"
RTDE_START = "S"

# Values of the output register through which ur-rtde's program acknowledges commands.
HANDSHAKE_STOPPED = 0
HANDSHAKE_READY = 1
HANDSHAKE_DONE = 2

NO_COMMAND = 0
SAFETY_NORMAL = 1
DYNAMIXEL_WRITE = 3
DYNAMIXEL_STATUS = 0x55
LEADER_SCALES = (1, 1, -1, 1, 1, 1, -0.7)  # servo angle per joint angle, and then per gripper closure
FIRST_TICK = 500_000


def open_shared_memory(directory):
    """Maps the emulator's shared memory as an array of doubles."""
    with Path(directory, "memory").open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def get_field_type(name):
    """Returns the RTDE type of the field `name`."""
    for pattern, field_type in FIELD_TYPES.items():
        if re.search(pattern, name):
            return field_type
    return "DOUBLE"


def encode_rtde_packet(packet_type, payload):
    """Prepends the RTDE header: the total size and the one-character type."""
    return struct.pack(">HB", 3 + len(payload), ord(packet_type)) + payload


def compute_crc(data):
    """Returns the CRC-16 of Dynamixel protocol 2.0."""
    value = 0
    for byte in data:
        value ^= byte << 8
        for _ in range(8):
            has_carry = value & 0x8000
            value = (value << 1) & 0xFFFF
            if has_carry:
                value ^= 0x8005
    return value


def encode_dynamixel_status(servo_id, data=b""):
    """Returns a status packet that reports no error."""
    body = b"\xff\xff\xfd\0" + struct.pack("<BHBB", servo_id, len(data) + 4, DYNAMIXEL_STATUS, 0) + data
    return body + struct.pack("<H", compute_crc(body))


@dataclass
class ClockClient:
    """A thread that is attached to the clock. Time does not advance past its `limit`."""

    process_id: int
    limit: float
    is_sleeping: bool = False


@dataclass
class Connection:
    """Buffers input for `parser`, a generator that yields the byte count that it needs next, or None for a line."""

    parser: object
    needed_size: int | None
    buffer: bytearray = field(default_factory=bytearray)

    def feed(self, data):
        """Passes each complete message to the parser."""
        self.buffer += data
        while True:
            size = self.needed_size
            if size is None:
                if b"\n" not in self.buffer:
                    return
                size = self.buffer.index(b"\n") + 1
            if size > len(self.buffer):
                return
            message = bytes(self.buffer[:size])
            del self.buffer[:size]
            self.needed_size = self.parser.send(message)


class EmulatedCell:
    """The devices and their event loop.

    Args:
        address: The loopback address for the controller's fixed ports.
        directory: Where it creates the clock's socket and the shared memory.
    """

    def __init__(self, address, directory):
        # Attributes that tests set, along with those of `arm` and `gripper`.
        self.safety_status_bits = SAFETY_NORMAL  # the safety status bits
        self.version = "5.12.6.1102099"
        self.is_remote_control = True  # the pendant is in Remote Control
        self.are_registers_in_use = False  # a fieldbus holds the input registers
        self.is_state_suppressed = False  # the controller sends no state
        self.is_disconnected = False  # the controller's connections are closed, and new ones get no response
        self.is_program_running = False  # a program is running
        self.returns_invalid_response = False  # the gripper answers "?"
        self.leader_pose = [*HOME_POSE_RAD, 0]  # GELLO's joint angles, and its trigger from 0 to 1
        self.leader_amplitude_rad = 0  # the amplitude of the leader's base joint
        self.is_leader_unplugged = False  # the leader does not respond
        self.is_realtime = True  # simulated time is never faster than real time
        self.logs_real_time = False
        self.suspended_process_id = None  # the clock does not wait for this process

        self.arm = ArmModel()
        self.gripper = GripperModel()
        self.log = []
        self.target = None
        self.lookahead_s = 0.1
        self.handshake = HANDSHAKE_STOPPED
        self.watchdog_timeout_s = None
        self.last_input_time = 0
        self.tick_count = FIRST_TICK
        self.controller_links = set()
        self.state_streams = {}
        self.clock_clients = {}
        self.selector = selectors.DefaultSelector()

        Path(directory, "memory").write_bytes(bytes(SHARED_MEMORY_BYTES))
        self.memory = open_shared_memory(directory)
        self.memory[TIME_INDEX] = self.now
        self.register_server(socket.create_server((address, RTDE_PORT)), self.serve_rtde, is_controller=True)
        self.register_server(socket.create_server((address, DASHBOARD_PORT)), self.serve_dashboard, is_controller=True)
        self.register_server(socket.create_server((address, SCRIPT_PORT)), self.serve_script, is_controller=True)
        self.register_server(socket.create_server((address, GRIPPER_PORT)), self.serve_gripper)
        self.register_server(socket.create_server(f"{directory}/clock", family=socket.AF_UNIX), self.serve_clock)
        emulator_descriptor, terminal_descriptor = os.openpty()
        tty.setraw(terminal_descriptor)
        self.terminal = os.ttyname(terminal_descriptor)
        self.register_parser(emulator_descriptor, self.serve_dynamixel(emulator_descriptor))
        self.register_parser(sys.stdin.fileno(), self.serve_test())

    @property
    def now(self):
        """The simulated time, in seconds."""
        return self.tick_count * TICK_S

    def log_event(self, kind, value=None):
        event_time = time.monotonic() if self.logs_real_time else self.now
        self.log.append((event_time, kind, value))

    def register_server(self, server, serve, is_controller=False):
        """Accepts connections on `server`, and parses each with the generator `serve(link)`."""

        def accept_connection():
            link, _ = server.accept()
            if link.family == socket.AF_INET:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if is_controller:
                self.controller_links.add(link)
            if not (is_controller and self.is_disconnected):
                self.register_parser(link, serve(link))

        self.selector.register(server, selectors.EVENT_READ, accept_connection)

    def register_parser(self, link, parser):
        """Feeds the input of `link`, a socket or a file descriptor, to `parser`."""
        connection = Connection(parser, next(parser))
        self.selector.register(link, selectors.EVENT_READ, partial(self.receive_input, link, connection))

    def receive_input(self, link, connection):
        """Reads what is available. The end of stdin or of the pseudo-terminal ends the process."""
        with suppress(OSError):
            descriptor = link if isinstance(link, int) else link.fileno()
            if data := os.read(descriptor, 65536):
                if link in self.controller_links:  # ur-rtde's sockets delay a packet until the last is acknowledged
                    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                connection.feed(data)
                return
        if isinstance(link, int):
            sys.exit()
        self.disconnect(link)

    def disconnect(self, link):
        with suppress(KeyError, ValueError):
            self.selector.unregister(link)
        self.controller_links.discard(link)
        self.state_streams.pop(link, None)
        self.clock_clients.pop(link, None)
        link.close()

    def serve_test(self):
        """Applies the test's attribute changes, and responds with the state and the new log entries."""
        while True:
            changes = json.loads((yield None))
            log_index = changes.pop("log_index")
            self.gripper.registers |= changes.pop("gripper", {})
            for name, value in changes.items():
                (owner,) = (owner for owner in (self, self.arm, self.gripper) if name in vars(owner))
                setattr(owner, name, value)
            if "is_disconnected" in changes:
                for link in list(self.controller_links):
                    self.disconnect(link)
            self.memory[IS_UNPLUGGED_INDEX] = self.is_leader_unplugged
            self.memory[IS_DROPPED_INDEX] = self.is_disconnected
            response = {"pose": self.arm.pose, "gripper": self.gripper.registers, "log": self.log[log_index:]}
            print(json.dumps(response), flush=True)

    def serve_clock(self, link):
        """Records each request of one `ClockConnection`."""
        process_id, _, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        client = ClockClient(process_id, self.now)
        self.clock_clients[link] = client
        while True:
            client.limit, client.is_sleeping = CLOCK_REQUEST.unpack((yield CLOCK_REQUEST.size))

    def serve_dashboard(self, link):
        """Treats any unknown request as "is in remote control"."""
        with suppress(OSError):
            link.sendall(b"Connected: Universal Robots Dashboard Server\n")
        while True:
            request = (yield None).strip()
            responses = {
                b"PolyscopeVersion": f"URSoftware {self.version}",
                b"get serial number": "20235500000",
                b"stop": "Stopped",
            }
            if request == b"stop":
                self.is_program_running = False
            response = responses.get(request, str(self.is_remote_control).lower())
            link.sendall(f"{response}\n".encode())

    def serve_script(self, link):
        """Starts the program at the last line of an uploaded script."""
        while True:
            line = yield None
            if line.rstrip() == b"end":
                self.log_event("script")
                self.is_program_running = True
                self.handshake = HANDSHAKE_READY
                self.watchdog_timeout_s = None
                self.target = None
                self.arm.commands.clear()

    def serve_rtde(self, link):
        """Negotiates the input and output fields, and executes commands. `send_state` sends the outputs."""
        output_names = []
        input_layouts = []
        while True:
            size, type_code = struct.unpack(">HB", (yield 3))
            packet_type = chr(type_code)
            payload = yield size - 3
            if packet_type == RTDE_DATA:
                recipe_id = payload[0]
                self.execute_command(struct.unpack(input_layouts[recipe_id - 1], payload[1:]))
                continue
            response = b"\1"
            if packet_type == RTDE_GET_VERSION:
                response = struct.pack(">4I", *map(int, self.version.split(".")))
            elif packet_type == RTDE_SETUP_OUTPUTS:
                output_names = payload[8:].decode().strip(",").split(",")
                response += ",".join(map(get_field_type, output_names)).encode()
            elif packet_type == RTDE_SETUP_INPUTS:
                names = payload.decode().strip(",").split(",")
                types = ["IN_USE" if self.are_registers_in_use else get_field_type(name) for name in names]
                input_layouts.append(">" + "".join(STRUCT_CODES.get(name, "") for name in types))
                self.log_event("inputs")
                response = bytes([len(input_layouts)]) + ",".join(types).encode()
            elif packet_type == RTDE_START:
                layout = ">" + "".join(STRUCT_CODES[get_field_type(name)] for name in output_names)
                self.state_streams[link] = (output_names, layout)
            link.sendall(encode_rtde_packet(packet_type, response))

    def execute_command(self, values):
        """Executes one of ur-rtde's commands. `values` holds its code, and then its arguments."""
        self.last_input_time = self.now
        name = COMMAND_NAMES.get(values[0], values[0])
        if name == "servoJ":
            self.log_event("servoJ" if self.is_program_running else "ignored", values[1:7])
            if self.is_program_running:
                self.target = values[1:7]
                self.lookahead_s = values[10]
        elif name == NO_COMMAND:
            self.handshake = HANDSHAKE_READY if self.is_program_running else HANDSHAKE_STOPPED
        elif self.handshake == HANDSHAKE_READY:
            self.log_event(name, values[1:])
            self.handshake = HANDSHAKE_DONE
            self.is_program_running = name != "stopScript"
            if name == "setWatchdog":
                self.watchdog_timeout_s = 1 / values[1]

    def serve_gripper(self, link):
        """Responds to the URCap's GET and SET requests."""
        while True:
            verb, *arguments = (yield None).decode().split()
            if verb == "GET":
                value = "?" if self.returns_invalid_response else round(self.gripper.registers[arguments[0]])
                link.sendall(f"{arguments[0]} {value}\n".encode())
            else:
                assignments = dict(zip(arguments[::2], map(int, arguments[1::2]), strict=True))
                self.log_event("gripper", assignments)
                self.gripper.set_registers(assignments, self.now)
                link.sendall(b"ack")

    def serve_dynamixel(self, terminal):
        """Logs writes, and treats any other packet as a sync read. Each servo has an offset of half a turn."""
        while True:
            header = yield 7
            body = yield struct.unpack("<H", header[5:])[0]
            angles = [value * scale + math.pi for value, scale in zip(self.leader_pose, LEADER_SCALES, strict=True)]
            angles[0] += self.leader_amplitude_rad * math.sin(2 * self.now)
            if body[0] == DYNAMIXEL_WRITE:
                servo_id = header[4]
                self.log_event("dynamixel", [servo_id, *body[1:-2]])
                response = encode_dynamixel_status(servo_id)
            else:
                response = b""
                for servo_id in body[5:-2]:
                    ticks = round(angles[servo_id - 1] * 2048 / math.pi)
                    response += encode_dynamixel_status(servo_id, struct.pack("<i", ticks))
            if not self.is_leader_unplugged:
                os.write(terminal, response)

    def send_state(self):
        """Sends each RTDE client the output fields that it has requested."""
        if self.is_state_suppressed:
            return
        state = {
            "timestamp": [self.now],
            "actual_q": self.arm.pose,
            "safety_status_bits": [self.safety_status_bits],
            "robot_mode": [7],
            "runtime_state": [2 if self.is_program_running else 1],
            "robot_status_bits": [0b11 if self.is_program_running else 0b01],
            "output_int_register_0": [self.handshake],
            "target_speed_fraction": [self.arm.speed_fraction],
        }
        for link, (names, layout) in self.state_streams.items():
            values = []
            for name in names:
                values += state.get(name, [0])
            payload = struct.pack(layout, *values)
            with suppress(OSError):
                link.send(encode_rtde_packet(RTDE_DATA, b"\1" + payload), socket.MSG_DONTWAIT)
        if not self.is_disconnected:
            self.memory[STATE_TIME_INDEX] = self.now

    def advance_time(self):
        """Advances the watchdog, the arm and the gripper by one tick."""
        self.tick_count += 1
        if (
            self.is_program_running
            and self.watchdog_timeout_s
            and self.now - self.last_input_time > self.watchdog_timeout_s
        ):
            self.log_event("watchdog")
            self.is_program_running = False
        if self.is_program_running and self.target and self.safety_status_bits == SAFETY_NORMAL:
            self.arm.step(self.target, self.lookahead_s)
        self.gripper.step(self.now)
        self.memory[TIME_INDEX] = self.now

    def schedule_clients(self):
        """Wakes the clients that are due one at a time, in a fixed order. Returns whether time may advance."""
        due_clients = {
            link: client
            for link, client in self.clock_clients.items()
            if client.limit <= self.now + 1e-9 and client.process_id != self.suspended_process_id
        }
        if due_clients and all(client.is_sleeping for client in due_clients.values()):
            link, client = next(iter(due_clients.items()))
            client.is_sleeping = False
            with suppress(OSError):
                link.send(b"\0")
        return not due_clients

    def run(self):
        """Runs until stdin closes. While time is paused, it resends the state, which ur-rtde's handshakes poll."""
        state_deadline = time.monotonic()
        tick_deadline = state_deadline
        timeout_s = 0
        while True:
            events = self.selector.select(timeout_s)
            for key, _ in events:
                key.data()
            timeout_s = 0
            if events:
                continue
            real_time = time.monotonic()
            if self.schedule_clients() and (real_time >= tick_deadline or not self.is_realtime):
                tick_deadline = min(max(tick_deadline + TICK_S, real_time), real_time + TICK_S)
                self.advance_time()
            elif real_time < state_deadline:
                timeout_s = TICK_S / 2
                continue
            self.send_state()
            state_deadline = real_time + 2 * TICK_S


if __name__ == "__main__":
    gc.disable()
    with suppress(OSError):  # only for speed on a busy machine
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(50))
    cell = EmulatedCell(*sys.argv[1:])
    print(cell.terminal, flush=True)
    cell.run()
