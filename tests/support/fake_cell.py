"""An in-process UR5e and GELLO on an injectable clock, for the tests that do not concern the devices' protocols."""

from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from dvla.data import schema
from dvla.robot.control.status import StatusMessage
from dvla.robot.protocol import Observation
from dvla.robot.trial_schedule import PolicyEntry, TrialGroup, TrialProtocol
from dvla.ui.recording import RecordingSession
from dvla.ui.trials import TrialSession, open_results_directory
from dvla.utils.output_directory import lock_output_directory
from support.common import wait_until
from support.fake_policy import RATE_HZ, FakePolicy, make_ramp_chunk, make_ur5e_embodiment
from support.fake_tracker import RED, make_color_tracker, make_frame
from support.web_client import get_enabled_buttons

CAMERAS = ("base", "wrist")


class ManualClock:
    """Calling it returns a time in seconds that changes only in `advance`."""

    def __init__(self):
        self.time = 0.0

    def __call__(self):
        return self.time

    def advance(self, duration_s):
        self.time += duration_s


class FakeRobot:
    """Records its calls. Its cameras deliver RATE_HZ frames per second of `clock`, by default a ManualClock.

    Attributes:
        get_red_position: Maps a frame index to the center of the red square.
    """

    waits = False
    patience = 0.5

    def __init__(self, clock=None):
        self.now = clock or ManualClock()
        self.embodiment = make_ur5e_embodiment()
        device_config = SimpleNamespace(rate=RATE_HZ)
        self.cell = SimpleNamespace(arm=device_config, cameras={"base": device_config}, gello=None)
        self.get_red_position = lambda frame_index: RED
        self.needs_activation = False
        self.activation_count = 0
        self.engage_count = 0
        self.is_holding = True
        self.actions = []

    def observe(self):
        frame_index = int(self.now() * RATE_HZ + 1e-6)
        capture_time = frame_index / RATE_HZ
        images = dict.fromkeys(CAMERAS, make_frame(frame_index, red=self.get_red_position(frame_index)))
        return Observation(frame_index, capture_time, images, np.zeros(7), dict.fromkeys(CAMERAS, capture_time))

    def activate_gripper(self):
        self.activation_count += 1
        self.needs_activation = False

    def engage(self):
        self.engage_count += 1
        self.is_holding = False

    def send(self, action):
        self.actions.append(action)
        self.is_holding = False

    def check(self):
        pass

    def vet(self, actions, state):
        pass

    def hold(self):
        self.is_holding = True

    def close(self):
        pass


class FakeGello:
    """A leader arm that stays at the zero pose."""

    is_stale = False

    def __init__(self, config):
        pass

    def get_command(self):
        return np.zeros(7)

    def compute_wrap_offsets(self, joint_angles):
        return np.zeros(6)

    def close(self):
        pass


@contextmanager
def open_recording_session(output_directory):
    provenance = {"version": schema.VERSION, "embodiment": "ur5e"}
    with (
        patch("dvla.ui.recording.GelloDevice", FakeGello),
        lock_output_directory(output_directory, schema.PROVENANCE_PATH, provenance),
        closing(RecordingSession(FakeRobot(), make_color_tracker(), output_directory)) as session,
    ):
        yield session


@contextmanager
def open_trial_session(output_directory, mode="li"):
    """Yields a session with three trials of one policy."""
    group = TrialGroup("Task", "TL1", ("left", "middle", "right"))
    protocol = TrialProtocol((group,), {"policy": PolicyEntry("", (mode,))})
    policies = {"policy": FakePolicy(partial(make_ramp_chunk, speed=0))}
    with (
        open_results_directory(protocol, {"policy": "fingerprint"}, output_directory),
        closing(TrialSession(FakeRobot(), make_color_tracker(), protocol, policies, output_directory)) as session,
    ):
        yield session


def press_button(session, name):
    """Presses an enabled button as the server does, without its debouncing."""
    state = session.get_state()
    assert name in get_enabled_buttons(state), state["validation_error"]
    session.requested_stop_count = session.stop_count
    session.press_button(name)


def click_object(session, role, coordinates, tool="select"):
    session.handle_click(session.get_observation(), role, tool, list(coordinates))


def record_frames(session, frame_count):
    """Advances the clock of a started recording by one frame at a time, until it has `frame_count` rows."""
    rows = session.recorder.rows
    wait_until(lambda: rows, 30)
    while (row_count := len(rows)) < frame_count:
        session.robot.now.advance(1 / RATE_HZ)
        wait_until(lambda: len(rows) > row_count, 30)


def record_episode(session, frame_count=3):
    press_button(session, "start")
    record_frames(session, frame_count)
    session.stop(StatusMessage())
