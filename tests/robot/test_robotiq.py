"""The gripper's activation, faults and halting, on the emulated cell."""

import numpy as np
import pytest
from support.fake_policy import make_ramp_chunk

from dvla.robot.protocol import Hold

RESET_COMMAND = {"ACT": 0, "ATR": 0}


def get_gripper_commands(emulator):
    return [assignments for _, assignments in emulator.get_events("gripper")]


def make_closing_chunk(state, _instruction):
    """A policy that closes the gripper, and turns the base slowly."""
    return make_ramp_chunk(np.append(state[:6], 1), speed=0.1)


def test_only_activate_gripper_activates_and_only_once(workcell, emulator):
    emulator.set_state(gripper={"ACT": 0, "STA": 0})
    workcell.open(make_closing_chunk)
    assert workcell.robot.needs_activation
    with pytest.raises(Hold, match="gripper is not active"):
        workcell.robot.engage()
    assert not emulator.get_events("gripper")
    assert not emulator.get_events("script")
    workcell.robot.activate_gripper()
    assert not workcell.robot.needs_activation
    workcell.robot.activate_gripper()
    workcell.start()
    emulator.wait_until(lambda: workcell.robot.observe().state[6] == 1)
    assert get_gripper_commands(emulator) == [RESET_COMMAND, {"ACT": 1}, {"POS": 230, "SPE": 128, "FOR": 10, "GTO": 1}]


def test_activation_clears_every_major_fault(workcell, emulator):
    emulator.set_state(gripper={"FLT": 0x0A})
    workcell.open()
    for fault_code in range(0x0A, 0x10):
        emulator.set_state(gripper={"FLT": fault_code}, ignored_reset_count=2)
        emulator.sleep(0.02)
        with pytest.raises(Hold, match=f"fault 0x0{fault_code:X}; activate it"):
            workcell.robot.engage()
        start_time = emulator.get_time()
        assert workcell.robot.needs_activation
        workcell.robot.activate_gripper()
        times, commands = zip(*emulator.get_events("gripper", start_time), strict=True)
        assert commands == (RESET_COMMAND, RESET_COMMAND, RESET_COMMAND, {"ACT": 1})
        assert times[3] - times[2] >= 0.5
        workcell.robot.check()


def test_fault_during_a_run_holds_the_arm(workcell, emulator):
    workcell.start_moving()
    emulator.set_state(gripper={"FLT": 0x08})
    workcell.assert_stops("fault 0x08")
    assert emulator.is_holding()
    assert not workcell.robot.needs_activation


def test_stop_aborts_the_activation(workcell, emulator):
    def stop_during_sweep():
        emulator.sleep(0.7)
        workcell.stop()

    emulator.set_state(gripper={"ACT": 0, "STA": 0})
    workcell.open()
    emulator.clock.start_thread(stop_during_sweep, "operator")
    with pytest.raises(Hold, match="activation was stopped"):
        workcell.robot.activate_gripper()
    assert get_gripper_commands(emulator) == [RESET_COMMAND, {"ACT": 1}, {"ACT": 0}]
    assert workcell.robot.needs_activation


def test_stop_halts_closing_fingers_and_keeps_a_grip(workcell, emulator):
    emulator.set_state(object_position=120)
    workcell.open(make_closing_chunk)
    workcell.start()
    emulator.wait_until(lambda: emulator.get_finger_position() > 40)
    position = emulator.get_finger_position()
    workcell.stop()
    emulator.sleep(0.3)
    assert emulator.get_finger_position() == pytest.approx(position, abs=3)

    workcell.start()
    emulator.wait_until(workcell.robot.is_grasping)
    workcell.stop()
    emulator.sleep(0.1)
    assert [command["GTO"] for command in get_gripper_commands(emulator)] == [1, 0, 1]
