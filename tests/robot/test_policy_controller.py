"""The playback of a policy's chunks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support.common import wait_until
from support.fake_cell import (
    FakeRobot,
)
from support.fake_policy import FakePolicy
from support.fake_tracker import make_color_tracker

from dvla.policy_protocol import REPLAN_STEPS
from dvla.robot.control.action_buffer import ActionBuffer, ActionChunk
from dvla.robot.control.async_tracker import AsyncTracker
from dvla.robot.control.policy_controller import PolicyController


def test_chunks_are_timed_from_their_observations_and_crossfade():
    buffer = ActionBuffer(control_hz=10, gripper_dims=[-1])
    ramp = np.column_stack([np.arange(10.0), np.zeros(10)])
    buffer.add_chunk(ActionChunk(0, ramp), now=0.3)
    assert buffer.get_action(0.3) == pytest.approx([3, 0])
    assert buffer.get_action(0.35) == pytest.approx([3.5, 0])
    buffer.add_chunk(ActionChunk(0.3, ramp + np.array([7, 1])), now=0.5)  # 4 ahead, with the gripper closed.
    actions = np.array([buffer.get_action(step / 10) for step in range(5, 10)])
    assert actions[:, 0] == pytest.approx([6, 8, 10, 12, 13])
    assert actions[:, 1].all()
    assert buffer.get_action(1.3) is None


@pytest.mark.parametrize(("gripper_dims", "expected"), [((), [0.5] * 3), ((0,), [0, 0.5, 0.5]), ((0, -1), [0, 0.5, 0])])
def test_only_the_gripper_dimensions_are_not_interpolated(gripper_dims, expected):
    buffer = ActionBuffer(10, gripper_dims)
    buffer.add_chunk(ActionChunk(0, np.array([np.zeros(3), np.ones(3)])), now=0)
    assert buffer.get_action(0.05) == pytest.approx(expected)


def test_a_robot_that_waits_follows_each_chunk_as_an_evaluation_does(rng):
    robot = FakeRobot(clock=lambda: len(robot.actions) / 30)
    robot.waits = True
    chunks = []

    def make_chunk(state, instruction):
        chunks.append(rng.random((30, 7)))
        return chunks[-1]

    with closing(AsyncTracker(make_color_tracker(), robot.observe())) as tracker, ThreadPoolExecutor(1) as executor:
        controller = PolicyController(FakePolicy(make_chunk), robot, tracker, "go", executor)

        def run_tick():
            action = controller(robot.observe(), robot.now())
            if action is not None:
                robot.send(action)
            return len(robot.actions) == 3 * REPLAN_STEPS

        wait_until(run_tick)
    expected = np.concatenate([chunk[:REPLAN_STEPS] for chunk in chunks])
    assert np.array(robot.actions) == pytest.approx(expected, abs=1e-5)
