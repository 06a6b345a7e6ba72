"""The servo loop, stepped in one thread against the arm's model."""

import json
import socket
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import seeds
from support.dynamics import HOME_POSE_RAD, TICK_S, ArmModel
from support.limit_checks import LIMITS, TIGHT_LIMITS, assert_within_limits, compute_tool_speeds

from dvla.robot.clock import Clock
from dvla.robot.protocol import Hold
from dvla.robot.ur5e.config import ArmConfig
from dvla.robot.ur5e.rtde_controller import ControllerState
from dvla.robot.ur5e.servo_process import ServoLoop

ACTION_INTERVAL_S = 1 / 30
UNBOUNDED_LIMITS = replace(LIMITS, x=(-2, 2), y=(-2, 2), z=(-2, 2))


class ServoHarness(Clock):
    """Runs a `ServoLoop` against an `ArmModel`, and acts as its clock, its controller and its main process."""

    def __init__(self, limits, lookahead_s=0.1, dead_time_s=0.006, time_constant_s=None):
        self.arm = ArmModel(dead_time_s)
        self.time_constant_s = time_constant_s or lookahead_s
        self.time = 0.0
        self.frozen_state = None
        self.commands = []
        self.error = None
        self.link, self.servo_link = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.servo_loop = ServoLoop(self.servo_link, self, ArmConfig("127.0.0.1", lookahead=lookahead_s), limits, self)
        self.send_message("engage")
        self.advance_time(TICK_S)

    def get_time(self):
        return self.time

    def get_access_error(self):
        return None

    def start_program(self, watchdog_timeout_s):
        pass

    def get_state(self):
        return self.frozen_state or ControllerState(self.time, np.array(self.arm.pose), self.arm.speed_fraction, None)

    def send_command(self, pose):
        self.commands.append(pose)

    def send_message(self, message):
        self.link.send(json.dumps(message).encode())

    def advance_time(self, duration_s):
        for _ in range(round(duration_s / TICK_S)):
            self.servo_loop.step()
            self.arm.step(self.commands[-1].tolist(), self.time_constant_s)
            self.time += TICK_S
            with suppress(BlockingIOError):
                self.error = json.loads(self.link.recv(4096, socket.MSG_DONTWAIT))["error"]

    def send_targets(self, offset, action_count):
        """Sends targets at a constant `offset` from the last command."""
        for _ in range(action_count):
            self.send_message((self.commands[-1] + offset).tolist())
            self.advance_time(ACTION_INTERVAL_S)

    def get_tracking_error(self):
        return abs(self.commands[-1] - self.arm.pose).max()

    def close(self):
        self.link.close()
        self.servo_link.close()


def sample_offset(rng):
    """Returns a target offset in rad, for a speed from very slow to far beyond the limits."""
    return rng.uniform(-1, 1, 6) * rng.choice([0.005, 0.03, 0.1, 0.55])


@settings(max_examples=15)
@given(seeds, st.sets(st.integers(0, 5), min_size=1) | st.just(set(range(6))), st.sampled_from([1, 0.5]), st.booleans())
def test_blocked_arm_does_not_move_when_freed(seed, blocked_joints, speed_fraction, is_stopped):
    rng = np.random.default_rng(seed)
    with closing(ServoHarness(UNBOUNDED_LIMITS)) as harness:
        harness.arm.speed_fraction = speed_fraction
        for _ in range(rng.integers(1, 3)):
            harness.send_targets(sample_offset(rng), rng.integers(1, 8))
        harness.advance_time(rng.uniform(0, 0.1))
        harness.arm.blocked_joints = blocked_joints
        harness.send_targets(sample_offset(rng), rng.integers(0, 10))
        if is_stopped:
            harness.send_message("hold")
        harness.advance_time(1 / speed_fraction)
        assert harness.get_tracking_error() <= 0.02
        blocked_pose = np.array(harness.arm.pose)
        harness.arm.blocked_joints = []
        harness.advance_time(0.3)
        assert abs(harness.arm.pose - blocked_pose).max() <= 0.005
        assert_within_limits(UNBOUNDED_LIMITS, np.array(harness.commands))


@settings(max_examples=15)
@given(seeds, st.floats(0.02, 1), st.floats(0.3, 3.1), st.floats(0.5, 20), st.floats(0, 0.5), st.booleans())
def test_no_command_violates_a_limit(seed, tool_speed, speed, acceleration, tool_length, has_obstacles):
    """Includes braking for a Stop or a boundary, retreating from an obstacle, and changes of the slider."""
    rng = np.random.default_rng(seed)
    if has_obstacles:
        limits = replace(UNBOUNDED_LIMITS, tool_length=tool_length)
    else:
        limits = TIGHT_LIMITS if seed % 2 == 0 else LIMITS
    limits = replace(limits, tool_speed=tool_speed, speed=speed, acceleration=acceleration)
    with closing(ServoHarness(limits)) as harness:
        for _ in range(4):
            harness.send_message("engage")
            harness.arm.speed_fraction = rng.choice([1, 1, 0.6])
            harness.send_targets(rng.uniform(-0.55, 0.55, 6), rng.integers(1, 15))
            if has_obstacles and rng.random() < 0.5:
                harness.arm.blocked_joints = range(6)
                harness.send_targets(rng.uniform(-0.55, 0.55, 6), rng.integers(1, 15))
                harness.arm.blocked_joints = []
            elif rng.random() < 0.5:
                harness.send_message("hold")
                harness.advance_time(rng.uniform(0, 0.3))
        commands = np.array(harness.commands)
    assert_within_limits(limits, commands)


@settings(max_examples=8)
@given(seeds, st.sampled_from([0.03, 0.1, 0.2]), st.sampled_from([0, 0.5, 1]), st.sampled_from([1, 0.3]))
def test_lagging_arm_is_not_reported_as_blocked(seed, lookahead_s, dead_time_fraction, speed_fraction):
    """For any mix of dead time and first-order lag that adds up to the lookahead."""
    rng = np.random.default_rng(seed)
    dead_time_s = dead_time_fraction * lookahead_s
    time_constant_s = lookahead_s - dead_time_s + TICK_S
    with closing(ServoHarness(UNBOUNDED_LIMITS, lookahead_s, dead_time_s, time_constant_s)) as harness:
        harness.arm.speed_fraction = speed_fraction
        for _ in range(4):
            harness.send_targets(sample_offset(rng), rng.integers(1, 10))
        harness.advance_time(0.3)
        assert harness.error == ""


@pytest.mark.parametrize("speed_fraction", [1, 0.3])
def test_arm_reaches_the_default_tool_speed_times_the_slider(speed_fraction):
    with closing(ServoHarness(LIMITS)) as harness:
        harness.arm.speed_fraction = speed_fraction
        harness.send_targets([0.5, 0, 0, 0, 0, 0], 15)
        speeds = compute_tool_speeds(LIMITS, np.array(harness.commands))
    assert 0.24 * speed_fraction < speeds[-1] <= speeds.max() <= 0.25 * speed_fraction


def test_start_during_a_retreat_does_not_push_again():
    with closing(ServoHarness(LIMITS)) as harness:
        harness.arm.obstacle = (0, 0.05)
        while not harness.error:
            harness.send_targets([0.3, 0, 0, 0, 0, 0], 1)
        harness.send_message("engage")
        harness.advance_time(1)
        assert harness.get_tracking_error() < 0.001
        assert "is it blocked" in harness.error
        harness.send_message("engage")
        harness.send_targets([-0.3, 0, 0, 0, 0, 0], 10)
        assert harness.arm.pose[0] < 0


def test_late_state_is_tolerated_until_the_watchdog_timeout():
    with closing(ServoHarness(LIMITS, lookahead_s=0.03)) as harness:
        harness.send_targets([0.1, 0, 0, 0, 0, 0], 5)
        harness.frozen_state = harness.get_state()
        harness.advance_time(0.098)
        assert harness.error == ""
        with pytest.raises(Hold, match="controller has gone silent"):
            harness.advance_time(0.008)


def test_late_servo_step_sends_no_command():
    with closing(ServoHarness(LIMITS)) as harness:
        harness.time += 0.09
        harness.advance_time(TICK_S)
        harness.time += 0.101
        with pytest.raises(Hold, match="servo loop was held up"):
            harness.advance_time(TICK_S)
        np.testing.assert_array_equal(harness.commands, [HOME_POSE_RAD] * 2)
