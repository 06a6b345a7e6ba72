"""An OperationSession on the emulated cell, for the `workcell` fixture."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from dvla.robot.control.status import StatusMessage
from dvla.robot.ur5e.robot import UR5e
from dvla.ui.operation import OperationSession
from support.fake_policy import FakePolicy, make_ramp_chunk
from support.fake_tracker import make_color_tracker
from support.limit_checks import assert_within_limits
from support.web_client import serve_session


class Workcell:
    """Drives the real UR5e class against `emulator`, with a FakePolicy and the color tracker."""

    def __init__(self, emulator):
        self.emulator = emulator
        self.cell = emulator.load_workcell()
        self._resources = ExitStack()
        self._clock_attachment = ExitStack()

    def open(self, make_chunk=make_ramp_chunk, dry_run=False, serve_page=False, **cell_overrides):
        """Without `serve_page`, simulated time passes only while the test sleeps, so the test is deterministic."""
        self._clock_attachment.close()
        if not serve_page:
            self._clock_attachment.enter_context(self.emulator.attach_thread())
        self.cell = replace(self.cell, **cell_overrides)
        self.robot = self._resources.enter_context(closing(UR5e(self.cell, dry_run)))
        self.tracker = make_color_tracker()
        self.session = OperationSession(self.robot, self.tracker, FakePolicy())
        if serve_page:
            self.link = self._resources.enter_context(serve_session(self.session))
        else:
            self._resources.callback(self.session.close)
        self.set_policy(make_chunk)
        self.session.set_field("text", "go")

    def set_policy(self, make_chunk):
        """Later chunks come from `make_chunk(state, instruction)`."""
        self.session.policy.make_chunk = make_chunk

    def start(self):
        self.session.requested_stop_count = self.session.stop_count
        self.session.press_button("start")

    def stop(self):
        self.session.stop(StatusMessage("stopped"))

    def start_moving(self, *arguments, **options):
        self.open(*arguments, **options)
        self.start()
        self.emulator.wait_for_motion()

    def assert_stops(self, reason):
        self.emulator.wait_until(lambda: not self.session.is_running, 10)
        assert reason in self.session.status.text

    def close(self):
        """Also asserts that the commands of each servo program kept the limits."""
        self._clock_attachment.close()
        self._resources.close()
        start_times = [time for time, _ in self.emulator.get_events("script")]
        for start_time, end_time in zip(start_times, [*start_times[1:], np.inf], strict=False):
            commands = [pose for time, pose in self.emulator.get_events("servoJ", start_time) if time < end_time]
            if len(commands) > 2:
                assert_within_limits(self.cell.limits, np.array(commands))
