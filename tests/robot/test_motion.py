"""How a run moves the emulated arm and gripper, through the real ur-rtde."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dynamics import HOME_POSE_RAD
from support.fake_cell import (
    click_object,
)
from support.fake_policy import make_ramp_chunk
from support.fake_tracker import BLUE, RED, make_frame
from support.limit_checks import SERVO_PERIOD_S, TIGHT_LIMITS, assert_within_limits, compute_tool_speeds


def make_chunk(base_angles, closure=0):
    actions = np.tile([*HOME_POSE_RAD, 0.0], (len(base_angles), 1))
    actions[:, 0] = base_angles
    actions[:, 6] = closure
    return actions


def return_chunk_once(emulator, chunk):
    """Returns a function that returns `chunk` on its first call, and stalls on the next."""
    chunks = [chunk]
    return lambda *_: chunks.pop() if chunks else emulator.sleep(60)


def test_arm_that_hits_an_obstacle_is_unloaded_and_stays_when_freed(workcell, emulator):
    emulator.set_state(obstacle=[0, 0.1])
    workcell.start_moving(lambda *_: make_chunk([0.5] * 30))
    workcell.assert_stops("the base is 0.1")
    emulator.sleep(0.5)
    assert emulator.is_holding()
    blocked_pose = emulator.set_state(obstacle=None)
    assert blocked_pose[0] == pytest.approx(0.1, abs=0.002)
    np.testing.assert_allclose(emulator.get_commands()[-1], blocked_pose, atol=0.001)
    emulator.sleep(0.3)
    np.testing.assert_allclose(emulator.set_state(), blocked_pose, atol=0.001)


def test_stationary_arm_starts_at_action_0_despite_latency(workcell, emulator):
    """Only the first 15 actions, which the latency would skip, turn the base."""
    chunk = make_chunk(np.interp(np.arange(60), [0, 7, 14], [0, 0.06, 0]))

    def return_chunk_late(state, instruction):
        emulator.sleep(0.5)
        return chunk

    workcell.open(return_chunk_late)
    workcell.start()
    emulator.wait_for_motion(0.02)
    emulator.sleep(0.2)
    angles = emulator.get_commands()[:, 0]
    assert angles.max() == pytest.approx(0.06, abs=0.01)
    assert (angles.argmax() - np.argmax(angles > 1e-6)) * SERVO_PERIOD_S == pytest.approx(7 / 30, abs=0.07)


def test_lowered_slider_slows_the_run(workcell, emulator):
    """The policy's one chunk turns the base at 0.3 rad/s."""
    chunk = make_chunk(np.arange(60) * 0.01)
    emulator.set_state(speed_fraction=0.3)
    workcell.start_moving(return_chunk_once(emulator, chunk))
    for slider in (0.3, 1):
        emulator.set_state(speed_fraction=slider)
        emulator.sleep(0.3)
        start_time = emulator.get_time()
        emulator.sleep(0.3)
        assert np.ptp(emulator.get_commands(start_time)[:, 0]) / 0.3 == pytest.approx(0.3 * slider, rel=0.1)
    assert workcell.session.is_running


def test_fast_chunk_keeps_its_path_and_the_gripper_waits_for_the_arm(workcell, emulator):
    """At 2.4 rad/s, five times the tool speed limit: out to 0.4 rad, close the gripper there, and come back."""
    steps = np.arange(60)
    chunk = make_chunk(np.interp(steps, [0, 5, 8, 13], [0, 0.4, 0.4, 0]), closure=steps >= 6)
    workcell.open(return_chunk_once(emulator, chunk))
    workcell.start()
    emulator.wait_until(lambda: emulator.get_finger_position() > 3)
    assert emulator.get_pose()[0] > 0.36
    assert workcell.session.is_running
    assert 0.24 < compute_tool_speeds(workcell.cell.limits, emulator.get_commands()).max() <= 0.25


def hide_objects(workcell, **positions):
    """Replaces the base camera's video with frames whose squares are at `positions`."""
    indices = itertools.count()

    def grab_frame():
        workcell.emulator.sleep(1 / 30)
        return make_frame(next(indices), **positions)

    workcell.robot.devices["base"].read_frame = grab_frame


def start_with_masks(workcell, closure):
    """Returns the list of the instructions that the policy gets."""
    instructions = []

    def record_instruction(state, instruction):
        instructions.append(instruction)
        return make_ramp_chunk(np.append(state[:6], closure), speed=0.15)

    workcell.open(record_instruction)
    for role, position in (("target", RED), ("goal", BLUE)):
        click_object(workcell.session, role, position)
    workcell.start()
    workcell.emulator.wait_for_motion(0.01)
    return instructions


@pytest.mark.parametrize(("red", "reason"), [(None, "out of sight"), ((0.5, 0.85), "jumped")])
def test_lost_mask_pauses_the_arm_until_it_returns(workcell, emulator, red, reason):
    """The gripper is closed on nothing, so it cannot be what hides the target."""
    instructions = start_with_masks(workcell, closure=1)
    hide_objects(workcell, red=red)
    emulator.sleep(0.15)
    initial_angle = emulator.get_commands()[-1, 0]
    emulator.sleep(0.6)
    assert emulator.get_commands()[-1, 0] == pytest.approx(initial_angle, abs=0.003)
    assert workcell.session.is_running
    assert reason in workcell.session.get_displayed_status().text

    hide_objects(workcell)
    emulator.wait_for_motion(initial_angle + 0.03)
    assert workcell.session.get_displayed_status().text == ""
    workcell.robot.patience = 0.3
    hide_objects(workcell, red=red)
    workcell.assert_stops(reason)
    assert emulator.is_holding()
    assert "click it again" in workcell.session.get_validation_error()
    for instruction in instructions:
        assert instruction.mode == "vli"
        assert np.any(instruction.masks["target"])


def test_grasped_target_may_be_hidden_and_the_goal_may_not(workcell, emulator):
    emulator.set_state(object_position=30)
    start_with_masks(workcell, closure=1)
    emulator.wait_until(workcell.robot.is_grasping)
    hide_objects(workcell, red=None)
    emulator.wait_for_motion(emulator.get_pose()[0] + 0.08)
    assert [mask.status for mask in workcell.session.get_masks()] == ["lost", "ok"]
    hide_objects(workcell, red=None, blue=None)
    emulator.sleep(0.15)
    assert "the goal is out of sight" in workcell.session.get_displayed_status().text


small_steps = st.lists(st.sampled_from([-0.25, -0.1, 0, 0.1, 0.25]), min_size=7, max_size=7)
arbitrary_steps = st.lists(st.floats(-0.7, 0.7) | st.floats(), min_size=7, max_size=7)


def test_no_chunk_produces_a_servo_command_beyond_the_limits(workcell, emulator):
    workcell.open(limits=TIGHT_LIMITS)

    @settings(max_examples=20)
    @given(
        st.lists(small_steps, max_size=3),
        st.lists(small_steps | arbitrary_steps, min_size=1, max_size=3),
        st.booleans(),
    )
    def send_chunk(first_steps, last_steps, is_validated):
        """As a policy's chunk, or directly to the servo process."""
        with np.errstate(all="ignore"):
            actions = workcell.robot.observe().state + np.cumsum(first_steps + last_steps, 0).repeat(3, 0)
        if is_validated:
            workcell.set_policy(lambda *_: actions)
            workcell.start()
            emulator.sleep(len(actions) / 30)
            workcell.stop()
            return
        workcell.robot.engage()
        for action in actions:
            workcell.robot.devices["arm"].send_target(action[:6])
            emulator.sleep(0.03)

    send_chunk()
    commands = emulator.get_commands()
    assert_within_limits(TIGHT_LIMITS, commands)
    assert compute_tool_speeds(TIGHT_LIMITS, commands).max() > 0.24
    assert np.ptp(commands, axis=0).max() > 0.1
    assert len(emulator.get_events("script")) == 1
