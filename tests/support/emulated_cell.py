"""Starts and controls the emulator's process, and writes the cell.toml that points at it."""

import ipaddress
import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from dvla.ui.config import RobotConfig
from support.common import ROOT
from support.dynamics import HOME_POSE_RAD
from support.fake_tracker import IMAGE_SHAPE, make_frame
from support.lerobot_factory import write_video
from support.limit_checks import LIMITS
from support.simulated_clock import SimulatedClock

# The robot's ports are fixed, so each test process has a loopback address of its own.
ADDRESS = str(ipaddress.IPv4Address("127.1.0.0") + os.getpid())
VIDEO_FRAME_COUNT = 90
LIMIT_VALUES = {
    "tool_length": f'"{LIMITS.tool_length} m"',
    **{axis: '["{} m", "{} m"]'.format(*getattr(LIMITS, axis)) for axis in "xyz"},
}
CELL_TEMPLATE = """[arm]
address = "{address}"
simulated = true
[limits]
tool_length = {tool_length}
x = {x}
y = {y}
z = {z}
[cameras.base]
source = "base.mp4"
width = {width}
height = {height}
[cameras.wrist]
source = "wrist.mp4"
width = {width}
height = {height}
[gello]
port = "{terminal}"
offsets = ["180 deg", "180 deg", "180 deg", "180 deg", "180 deg", "180 deg"]
trigger = ["180 deg", "140 deg"]
"""


def fill_example_cell():
    """Returns the example cell.toml with each required setting filled in."""
    text = (ROOT / "dvla/robot/examples/cell.toml").read_text(encoding="utf-8")
    values = [("address", '"127.0.0.9"'), ("source", '"a"'), ("source", '"b"'), *LIMIT_VALUES.items()]
    for name, value in values:
        text = text.replace(f'\n{name} = ""', f"\n{name} = {value}", 1)
    return text


@cache
def encode_video(image_shape, draw_frame):
    frames = (draw_frame(index, image_shape) for index in range(VIDEO_FRAME_COUNT))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "camera.mp4")
        write_video(path, frames, options={"crf": "12", "preset": "ultrafast"})
        return path.read_bytes()


class Emulator:
    """The emulated cell. Until `close`, its simulated clock is this process's clock.

    Args:
        directory: Receives cell.toml and the cameras' videos.
        image_shape: The cameras' (height, width).
        draw_frame: Returns a camera image for a frame index and `image_shape`.
        is_simulated: If False, the product keeps the system's clock, and the emulator follows real time.
    """

    def __init__(self, directory, image_shape=IMAGE_SHAPE, draw_frame=make_frame, is_simulated=True):
        self.resources = ExitStack()
        self.log = []
        clock_directory = self.resources.enter_context(tempfile.TemporaryDirectory())  # A socket's path must be short.
        command = [sys.executable, "-S", "-m", "support.emulator", ADDRESS, clock_directory]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.resources.callback(self.process.communicate)
        self.resources.callback(self.process.kill)
        for camera in ("base", "wrist"):
            (directory / f"{camera}.mp4").write_bytes(encode_video(image_shape, draw_frame))
        terminal = self.process.stdout.readline().strip()
        height, width = image_shape
        self.config_path = directory / "cell.toml"
        self.config_path.write_text(
            CELL_TEMPLATE.format(address=ADDRESS, terminal=terminal, width=width, height=height, **LIMIT_VALUES)
        )
        self.clock = SimulatedClock(clock_directory)
        self.get_time = self.clock.get_time
        self.sleep = self.clock.sleep
        if is_simulated:
            self.resources.enter_context(self.clock.install())
        else:
            self.set_state(logs_real_time=True)

    def load_workcell(self):
        return RobotConfig(config=self.config_path).load_workcell()

    @contextmanager
    def attach_thread(self):
        """Time then passes only while the calling thread sleeps on the clock, and as fast as it can."""
        with self.clock.attach_thread():
            self.set_state(is_realtime=False)
            yield

    def set_state(self, **changes):
        """Applies `changes` to the emulator's state, fetches its log, and returns the joint angles (6,) in rad."""
        print(json.dumps(changes | {"log_index": len(self.log)}), file=self.process.stdin, flush=True)
        response = json.loads(self.process.stdout.readline())
        self.log += response["log"]
        self.gripper_registers = response["gripper"]
        return np.array(response["pose"])

    def get_pose(self):
        return self.set_state()

    def get_finger_position(self):
        self.set_state()
        return self.gripper_registers["POS"]

    def get_events(self, kind, start_time=0):
        """Returns the time and the value of each logged event of `kind` from `start_time` on."""
        self.set_state()
        return [(time, value) for time, event_kind, value in self.log if event_kind == kind and time >= start_time]

    def get_commands(self, start_time=0):
        """Returns the servoJ targets (N, 6) from `start_time` on."""
        return np.array([pose for _, pose in self.get_events("servoJ", start_time)]).reshape(-1, 6)

    def wait_until(self, condition, timeout_s=20):
        deadline = self.get_time() + timeout_s
        while not condition():
            assert self.get_time() < deadline, f"the condition is still false after {timeout_s} s of simulated time"
            self.sleep(0.02)

    def wait_for_motion(self, distance_rad=0.03):
        """Waits until a joint is over `distance_rad` from HOME_POSE_RAD."""
        self.wait_until(lambda: abs(self.get_pose() - HOME_POSE_RAD).max() > distance_rad)

    def stall_method(self, owner, method_name, duration_s):
        """Makes the next call of that method take `duration_s` of simulated time, and waits until it has."""
        method = getattr(owner, method_name)
        finished = threading.Event()

        def call_late(*arguments):
            setattr(owner, method_name, method)
            self.sleep(duration_s)
            finished.set()
            return method(*arguments)

        setattr(owner, method_name, call_late)
        self.wait_until(finished.is_set)

    def is_holding(self):
        """Returns whether the arm, after time to brake, keeps receiving one pose, which resets the watchdog."""
        self.sleep(0.25)
        start_time = self.get_time()
        self.sleep(0.15)
        commands = self.get_commands(start_time)
        return len(commands) > 70 and not np.ptp(commands, axis=0).any() and not self.get_events("watchdog")

    def is_silent(self):
        """Returns whether the arm receives no command."""
        start_time = self.get_time()
        self.sleep(0.15)
        return not self.get_events("servoJ", start_time)

    def close(self):
        self.resources.close()
