"""Faults with the real ur-rtde, Dynamixel SDK and OpenCV, checked by the commands that reach the emulator."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.common import ROOT, wait_until
from support.dynamics import HOME_POSE_RAD
from support.emulated_cell import Emulator
from support.fake_cell import (
    click_object,
)
from support.fake_policy import make_ramp_chunk, make_tiny_ur5e_policy
from support.fake_tracker import BLUE, RED, make_frame
from support.limit_checks import LIMITS, SERVO_PERIOD_S, TIGHT_LIMITS, assert_within_limits
from support.web_client import (
    WebSocketClient,
    get_field_values,
)

from dvla.policy_protocol import TrainedPrompt
from dvla.robot.control.status import StatusKind
from dvla.robot.protocol import Hold
from dvla.robot.ur5e.diagnostics import run_diagnostics
from dvla.robot.ur5e.robot import UR5e
from dvla.robot.ur5e.servo_client import ServoClient


def add_latency(emulator, latency_s, **chunk_options):
    """Returns a function that makes a ramp chunk in `latency_s` of simulated time."""

    def make_chunk(state, instruction):
        emulator.sleep(latency_s)
        return make_ramp_chunk(state, **chunk_options)

    return make_chunk


def test_nothing_moves_before_start_or_in_a_dry_run_or_a_check(workcell, emulator):
    emulator.set_state(gripper={"STA": 0, "FLT": 7})
    workcell.open(dry_run=True)
    workcell.start()
    emulator.wait_until(lambda: workcell.session.policy_controller.last_action is not None)
    workcell.robot.activate_gripper()
    results = list(run_diagnostics(workcell.cell, lambda: make_tiny_ur5e_policy()))
    assert [passed for _, passed, _ in results] == [True] * 6, results
    assert "fingertips at -49, -13, 24 cm" in results[0][2]
    assert "needs activation" in results[1][2]
    assert "lacks the camera sizes" in results[5][2]
    workcell.session.close()
    workcell.open()
    emulator.set_state()
    assert {kind for _, kind, _ in emulator.log} == {"dynamixel"}


def test_start_arms_the_watchdog_before_the_first_command(workcell, emulator):
    workcell.start_moving()
    kinds = [kind for _, kind, _ in emulator.log]
    assert kinds.index("setWatchdog") < kinds.index("servoJ")
    np.testing.assert_allclose(emulator.get_commands()[0], HOME_POSE_RAD)


@pytest.mark.parametrize("kind", ["frozen", "repeating", "unplugged"])
def test_a_dead_camera_is_named_and_the_arm_holds(workcell, emulator, kind):
    workcell.start_moving()
    camera = workcell.robot.devices["wrist"]
    if kind == "unplugged":
        camera.capture = SimpleNamespace(read=lambda: (False, None), open=lambda *_: False, release=list)
    else:

        def grab_same_frame():
            emulator.sleep(1 if kind == "frozen" else 0.03)
            return make_frame()

        camera.read_frame = grab_same_frame
    workcell.assert_stops("the wrist camera has stopped")
    assert emulator.is_holding()


def test_cameras_are_rgb_and_invalid_ones_are_rejected_before_motion(workcell, emulator):
    workcell.open()
    assert workcell.robot.observe().images["base"][48, 32].tolist() == pytest.approx([220, 30, 30], abs=12)
    base = workcell.cell.cameras["base"]
    for cameras, reason in [
        ({"base": replace(base, width=640)}, "delivers 128x96"),
        ({"base": replace(base, source="/dev/v4l/by-id/absent")}, "does not open"),
        ({"base": replace(base, source="/dev/video0")}, "can swap"),
        ({"base": base, "wrist": base}, "same device"),
    ]:
        with pytest.raises(ValueError, match=reason):
            UR5e(replace(workcell.cell, cameras=cameras))
    assert not emulator.get_events("inputs")


def test_a_stalled_policy_finishes_its_actions_and_holds(workcell, emulator):
    workcell.start_moving()
    workcell.set_policy(add_latency(emulator, 0.3))
    emulator.sleep(1.2)
    assert workcell.session.is_running
    workcell.set_policy(add_latency(emulator, 5))
    initial_angle = emulator.get_pose()[0]
    workcell.assert_stops("ran out")
    assert emulator.is_holding()
    assert emulator.get_pose()[0] > initial_angle + 0.15


@pytest.mark.parametrize("ending", ["stop", "click"])
def test_a_chunk_that_comes_after_the_end_is_discarded(workcell, emulator, ending):
    workcell.open(add_latency(emulator, 0.2))
    workcell.start()
    emulator.wait_until(lambda: workcell.session.policy_controller.pending_chunk)
    pending_chunk = workcell.session.policy_controller.pending_chunk
    if ending == "stop":
        workcell.stop()
    else:
        click_object(workcell.session, "target", RED)
    emulator.wait_until(pending_chunk.done)
    assert emulator.is_holding()
    assert np.allclose(emulator.get_commands(), HOME_POSE_RAD)


def test_stop_cancels_a_start_in_progress(workcell, emulator):
    workcell.open()
    arm = workcell.robot.devices["arm"]
    engage = arm.engage

    def engage_and_stop():
        engage()
        workcell.stop()

    arm.engage = engage_and_stop
    workcell.start()
    assert not workcell.session.is_running
    assert emulator.is_holding()
    assert np.allclose(emulator.get_commands(), HOME_POSE_RAD)
    assert not emulator.get_events("gripper")


def corrupt_chunk(value, index):
    """Returns a function that makes a ramp chunk with `value` added at `index`."""

    def make_chunk(state, _):
        actions = make_ramp_chunk(state)
        actions[index] += value
        return actions

    return make_chunk


def test_an_invalid_chunk_is_rejected_entirely(workcell, emulator):
    workcell.open()
    for make_chunk, reason in [
        (corrupt_chunk(np.nan, (29, 6)), "not finite"),
        (corrupt_chunk(np.inf, (3, 2)), "not finite"),
        (lambda state, _: make_ramp_chunk(state)[:, :6], "shape"),
        (lambda state, _: make_ramp_chunk(state)[:0], "shape"),
        (corrupt_chunk(1, np.s_[9:, 1]), "shoulder jumps"),
        (lambda state, _: np.degrees(make_ramp_chunk(state)), "units"),
        (corrupt_chunk(255, np.s_[:, 6]), "gripper"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
    ]:
        workcell.set_policy(make_ramp_chunk)
        workcell.start()
        emulator.wait_for_motion(emulator.get_pose()[0] + 0.01)
        workcell.set_policy(make_chunk)
        workcell.assert_stops(reason)
        assert emulator.is_holding()
        assert abs(emulator.get_commands() - HOME_POSE_RAD)[:, 1:].max() < 1e-6


def test_a_small_jump_is_slowed_down(workcell, emulator):
    workcell.open(lambda *_: np.tile([*HOME_POSE_RAD[:5], 0.4, 0], (30, 1)))
    workcell.start()
    emulator.wait_until(lambda: emulator.get_pose()[5] > 0.399)
    assert np.diff(emulator.get_commands()[:, 5]).max() / SERVO_PERIOD_S == pytest.approx(np.radians(45))
    assert emulator.get_commands()[:, 5].max() < 0.4001


@pytest.mark.parametrize(("joint", "reason"), [(1, "table"), (5, "wrist 3 joint"), (0, "limits.y")])
def test_the_arm_holds_before_a_boundary(workcell, emulator, joint, reason):
    workcell.open(lambda state, _: make_ramp_chunk(state, joint=joint, speed=0.7), limits=TIGHT_LIMITS)
    workcell.start()
    workcell.assert_stops(reason)
    assert emulator.is_holding()
    assert abs(emulator.get_pose() - HOME_POSE_RAD).max() > 0.03


def test_a_slow_tracker_skips_to_the_newest_frame(workcell, emulator):
    workcell.open(lambda state, _: make_ramp_chunk(state, steps=60))
    session = workcell.session
    for role, position in (("target", RED), ("goal", BLUE)):
        click_object(session, role, position)
    network = workcell.tracker.network
    network.delay_s = 0.15
    network.encode_count = 0
    workcell.start()
    emulator.sleep(1.5)
    lag_frames = session.get_observation().number - session.tracker.result.observation.number
    assert lag_frames < 15  # A queue would be 35 frames behind.
    assert session.is_running
    assert network.encode_count <= 11


def test_invalid_clicks_and_a_missing_mask_are_rejected(workcell, emulator):
    workcell.open(serve_page=True)
    policy = workcell.session.policy
    policy.metadata = replace(policy.metadata, examples=(TrainedPrompt("vli", "put this there", ("target", "goal")),))
    with closing(WebSocketClient(workcell.link)) as page:
        first_sequence_number = page.sequence_number
        page.send_click("target", (1.2, 0.5), first_sequence_number)
        page.wait_for_message("outside the image")
        page.wait_for_state(lambda _: page.sequence_number > first_sequence_number + 100)  # Over 3 s.
        page.send_click("target", RED, first_sequence_number)
        page.wait_for_message("too old")
        page.set_field("text", "put this there")
        page.click_object("target", RED)
        page.wait_for_message("click the goal")
        page.send_message("press_button", name="start")
        page.click_object("goal", BLUE)
        assert not emulator.get_events("inputs")


def move_to_fixed_pose(*_):
    """A policy that can run for any time without reaching a limit."""
    return np.tile([0.3, *HOME_POSE_RAD[1:], 0], (30, 1))


def test_one_page_controls_and_any_can_stop(workcell, emulator):
    workcell.open(move_to_fixed_pose, serve_page=True)
    with closing(WebSocketClient(workcell.link)) as first, closing(WebSocketClient(workcell.link)) as second:
        second.send_message("take_control")
        second.send_message("press_button", name="start")
        emulator.sleep(0.5)
        assert (first.state["control_status"], second.state["control_status"]) == ("controlling", "watching")
        assert not emulator.get_events("inputs")
        first.press_button("start")
        first.send_message("press_button", name="start")
        second.wait_for_state(lambda state: state["is_running"])
        emulator.wait_for_motion()
        controller = workcell.session.policy_controller
        second.stop()
        assert emulator.is_holding()
        assert len(emulator.get_events("script")) == 1
        assert workcell.session.policy_controller is controller


def test_a_slow_page_loses_only_its_video_and_an_unresponsive_one_stops_the_arm(workcell, emulator):
    workcell.open(move_to_fixed_pose, serve_page=True)
    with closing(WebSocketClient(workcell.link)) as first, closing(WebSocketClient(workcell.link)) as second:
        first.acknowledges_frames = False
        first.start()
        second.wait_for_state(lambda _: second.frame_count > first.frame_count + 10)
        assert workcell.session.is_running
        first.is_responsive = False
        second.wait_for_message("went silent")
        assert emulator.is_holding()
        first.close()
        with closing(WebSocketClient(workcell.link)) as reloaded:
            assert get_field_values(reloaded.state)["text"] == "go"
            assert reloaded.state["control_status"] == "controlling"
            reloaded.start()
        wait_until(lambda: not workcell.session.is_running)
        assert "went silent" in workcell.session.status.text
        assert emulator.is_holding()


MAIN_PROCESS_SCRIPT = """import sys
from pathlib import Path
import numpy as np
from support.simulated_clock import SimulatedClock
from dvla.robot.toml_config import load_toml
from dvla.robot.ur5e import config, servo_client
clock = SimulatedClock(sys.argv[2])
with clock.install(), clock.attach_thread():
    client = servo_client.ServoClient(load_toml(Path(sys.argv[1]), config.WorkcellConfig))
    client.engage()
    while client.get_status().pose[0] < 0.1:
        client.send_target(np.add(client.get_status().pose, [0.2, 0, 0, 0, 0, 0]))
        clock.sleep(1 / 30)
    print(flush=True)
    sys.stdin.read()"""


def test_the_servo_process_brakes_and_exits_when_the_main_process_is_killed(emulator):
    command = [sys.executable, "-c", MAIN_PROCESS_SCRIPT, emulator.config_path, emulator.clock.directory]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as main_process:
        assert main_process.stdout.readline()
        (servo,) = psutil.Process(main_process.pid).children()
        assert np.diff(emulator.get_commands()[-2:, 0]) / SERVO_PERIOD_S > 0.4
        main_process.kill()
    wait_until(lambda: not servo.is_running() or servo.status() == psutil.STATUS_ZOMBIE)
    commands = emulator.get_commands()
    assert_within_limits(LIMITS, commands)
    assert abs(commands[-1] - commands[-2]).max() < 1e-4
    assert emulator.get_events("servoStop")
    assert emulator.get_events("stopScript")


@pytest.mark.parametrize(("signal_number", "reason"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "was held up")])
def test_the_watchdog_catches_a_dead_servo_process(workcell, emulator, signal_number, reason):
    workcell.start_moving()
    servo = workcell.robot.devices["arm"].process
    servo.send_signal(signal_number)
    emulator.set_state(suspended_process_id=servo.pid if signal_number == signal.SIGSTOP else None)
    emulator.wait_until(lambda: emulator.get_events("watchdog"), 0.15)
    emulator.set_state(suspended_process_id=None)
    servo.send_signal(signal.SIGCONT)
    workcell.assert_stops(reason)
    assert emulator.get_events("setWatchdog")[0][1] == [10]  # Hz
    assert emulator.is_silent()
    assert servo.wait(60) != 0
    assert not emulator.get_events("ignored")


@pytest.mark.parametrize(
    ("fault", "reason"), [("is_state_suppressed", "controller has gone silent"), ("is_disconnected", "has dropped")]
)
def test_a_dead_link_ends_the_servo_process_and_start_launches_another(workcell, emulator, fault, reason):
    workcell.start_moving()
    servo = workcell.robot.devices["arm"].process
    emulator.set_state(**{fault: True})
    workcell.assert_stops(reason)
    assert workcell.session.status.kind is StatusKind.FAULT
    assert servo.wait(60) != 0
    emulator.set_state(**{fault: False})
    assert emulator.is_silent()
    workcell.start()
    emulator.wait_for_motion(emulator.get_pose()[0] + 0.05)


@pytest.mark.parametrize(("bit", "name"), [(2, "protective"), (4, "safeguard"), (7, "emergency"), (None, "gripper")])
def test_a_safety_stop_latches_until_start(workcell, emulator, bit, name):
    workcell.start_moving()
    if bit is None:
        emulator.set_state(returns_invalid_response=True)
    else:
        emulator.set_state(safety_status_bits=1 << bit)
    workcell.assert_stops(name)
    with pytest.raises(Hold, match=name):
        workcell.start()
    pose = emulator.set_state(
        safety_status_bits=1, returns_invalid_response=False, is_program_running=False, pose=[-0.3, *HOME_POSE_RAD[1:]]
    )  # The operator has moved it.
    emulator.sleep(0.1)
    assert emulator.is_silent()
    assert not workcell.session.is_running
    start_time = emulator.get_time()
    workcell.start()
    emulator.wait_until(lambda: emulator.get_pose()[0] > -0.28)
    np.testing.assert_allclose(emulator.get_commands(start_time)[0], pose)
    assert len(emulator.get_events("setWatchdog", start_time)) == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"is_remote_control": False}, "local mode"),
        ({"version": "5.5.1.82186"}, r"PolyScope 5\.5, and the minimum version is 5\.6"),
        ({"are_registers_in_use": True}, "EtherNet/IP"),
        ({"pose": [0, 0.3, 0, 0, 0, 0]}, "beyond the table"),
    ],
)
def test_start_reports_the_controllers_error(workcell, emulator, change, reason):
    workcell.open()
    emulator.set_state(**change)
    emulator.sleep(0.05)
    with pytest.raises(Hold, match=reason):
        workcell.start()
    assert not emulator.get_events("script")


def test_a_slow_policy_leaves_no_pause_and_a_very_slow_one_never_moves_the_arm(workcell, emulator, monkeypatch):
    workcell.start_moving(add_latency(emulator, 0.15, steps=20))
    emulator.wait_for_motion(0.4)
    steps = np.diff(emulator.get_commands()[:, 0])
    steps_after_start = steps[np.argmax(steps > 0) :]
    assert (abs(steps_after_start) < 1e-6).sum() < 10  # At rest for under 20 ms in total.
    assert workcell.session.is_running
    workcell.stop()
    assert emulator.is_holding()
    monkeypatch.setattr("dvla.robot.control.policy_controller.FIRST_CHUNK_TIMEOUT_S", 2)
    workcell.set_policy(add_latency(emulator, 0.8, steps=20))
    start_time = emulator.get_time()
    workcell.start()
    workcell.assert_stops("too slow")
    assert not np.ptp(emulator.get_commands(start_time), axis=0).any()


@pytest.mark.emulator
def test_servo_process_also_starts_on_the_system_clock(tmp_path):
    with (
        closing(Emulator(tmp_path, is_simulated=False)) as emulator,
        closing(ServoClient(emulator.load_workcell())) as arm,
    ):
        assert arm.get_status().pose == HOME_POSE_RAD


def test_a_stall_of_any_process_takes_no_simulated_time(workcell, emulator):
    """Each stall is longer than every watchdog's timeout."""
    workcell.start_moving()
    for process in (workcell.robot.devices["arm"].process, emulator.process):
        process.send_signal(signal.SIGSTOP)
        threading.Timer(0.6, process.send_signal, [signal.SIGCONT]).start()
        emulator.sleep(0.1)
    assert workcell.session.is_running
    assert not emulator.get_events("watchdog")
