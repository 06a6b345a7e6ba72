"""The trials page, with a fake robot and on the emulated cell."""

import errno
import json
import os
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.common import decode_video, wait_until
from support.fake_cell import (
    click_object,
    open_trial_session,
    press_button,
)
from support.fake_policy import FakePolicy, make_ramp_chunk
from support.fake_tracker import BLUE, IMAGE_SHAPE, RED, make_color_tracker, make_frame
from support.web_client import (
    WebSocketClient,
    get_enabled_buttons,
    serve_session,
)

from dvla import UserError
from dvla.results.robot_report import build_report
from dvla.robot.control.status import StatusKind, StatusMessage
from dvla.robot.trial_schedule import PolicyEntry, TrialGroup, TrialProtocol, build_schedule
from dvla.robot.ur5e.robot import UR5e
from dvla.ui.trials import TrialSession, estimate_camera_shift, open_results_directory
from dvla.utils.file_io import read_jsonl


def run_trial(session):
    if not session.overlay:
        press_button(session, "capture")
    action_count = len(session.robot.actions)
    press_button(session, "start")
    wait_until(lambda: len(session.robot.actions) > action_count + 2, 30)
    session.stop(StatusMessage())


def read_outcomes(directory):
    return [(row["trial"], row["outcome"]) for row in read_jsonl(directory / "trials.jsonl")]


@contextmanager
def fail_fsync(monkeypatch, is_affected):
    """Simulates a disk that accepts writes and reports that it is full when they are flushed."""
    real_fsync = os.fsync

    def fsync(descriptor):
        if is_affected(os.path.realpath(f"/proc/self/fd/{descriptor}")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        yield


def test_the_page_names_the_mask_that_a_run_is_paused_for(tmp_path):
    with open_trial_session(tmp_path, "vi") as session:
        press_button(session, "capture")
        click_object(session, "target", RED)
        click_object(session, "goal", BLUE)
        press_button(session, "start")
        session.robot.get_red_position = lambda frame_index: None
        session.robot.now.advance(1 / 30)
        wait_until(lambda: session.get_state()["status"]["text"] == "paused: the target is out of sight", 30)
        assert session.is_running


def test_video_is_saved_when_a_run_ends_and_linked_when_it_is_voided_on_resume(tmp_path):
    with open_trial_session(tmp_path) as session:
        run_trial(session)
        (video_path,) = wait_until(lambda: list(tmp_path.glob("videos/*.mp4")), 30)
    with open_trial_session(tmp_path):
        assert read_outcomes(tmp_path) == [(0, "started"), (0, "void")]
    assert tmp_path / read_jsonl(tmp_path / "trials.jsonl")[-1]["video"] == video_path
    assert len(list(decode_video(video_path))) >= 3


def test_video_is_saved_when_the_program_exits_during_a_run(tmp_path):
    with open_trial_session(tmp_path) as session:
        press_button(session, "capture")
        press_button(session, "start")
        wait_until(lambda: session.robot.actions, 30)
    assert list(decode_video(tmp_path / "videos/0000-0001.mp4"))


@pytest.mark.parametrize("failing_name", ["trials.jsonl", ".mp4"])
def test_a_trial_counts_once_when_its_write_fails_and_is_retried(failing_name, tmp_path, monkeypatch):
    with open_trial_session(tmp_path) as session:
        press_button(session, "capture")
        press_button(session, "start")
        wait_until(lambda: session.robot.actions, 30)
        with fail_fsync(monkeypatch, lambda path: failing_name in path):
            session.stop(StatusMessage())
            for name in ("failure", "success"):
                with pytest.raises(OSError, match="free disk space"):
                    press_button(session, name)
        press_button(session, "success")
        assert session.trial_index == 1
    with open_trial_session(tmp_path) as session:
        assert session.trial_index == 1
    assert read_outcomes(tmp_path) == [(0, "started"), (0, "success")]
    assert (tmp_path / read_jsonl(tmp_path / "trials.jsonl")[-1]["video"]).is_file()
    assert "100.0 (1/1)" in build_report(tmp_path, unblind=True)


def test_a_start_that_cannot_be_logged_moves_nothing_and_each_attempt_is_closed(tmp_path, monkeypatch):
    with open_trial_session(tmp_path) as session:
        press_button(session, "capture")
        with fail_fsync(monkeypatch, lambda path: True), pytest.raises(OSError, match="not logged"):
            press_button(session, "start")
        assert session.robot.engage_count == 0
        with ExitStack() as stack, monkeypatch.context() as patch:

            def fill_disk_and_stop():
                stack.enter_context(fail_fsync(monkeypatch, lambda path: True))
                session.stop(StatusMessage())

            patch.setattr(session.robot, "engage", fill_disk_and_stop)
            with pytest.raises(OSError, match="not logged"):
                press_button(session, "start")
        run_trial(session)
        press_button(session, "failure")
    assert read_outcomes(tmp_path) == [(0, "started"), (0, "void"), (0, "started"), (0, "failure")]


def test_the_time_limit_ends_a_run_without_a_fault(tmp_path):
    with open_trial_session(tmp_path) as session:
        press_button(session, "capture")
        press_button(session, "start")
        session.robot.now.advance(3600)
        wait_until(lambda: not session.is_running, 30)
        assert session.status == ("the time is up", StatusKind.DONE)
        assert get_enabled_buttons(session.get_state()) == {"success", "failure"}


def test_trials_resume_in_order_stay_blind_and_keep_voided_attempts(emulator, tmp_path, monkeypatch):
    monkeypatch.setattr("dvla.ui.debounce.DEBOUNCE_S", 0)
    fingerprints = {"ann": "a", "bob": "b"}
    entries = {name: PolicyEntry("", ("li",)) for name in fingerprints}
    protocol = TrialProtocol((TrialGroup("Task", "TL1", ("left", "right")),), entries, seed=3)
    schedule = build_schedule(protocol)
    output_directory = tmp_path / "out"
    calls = []

    def make_chunk(policy_name, state, instruction):
        calls.append((policy_name, instruction))
        return make_ramp_chunk(state, speed=0)

    policies = {name: FakePolicy(partial(make_chunk, name)) for name in entries}

    @contextmanager
    def open_page():
        with (
            closing(UR5e(emulator.load_workcell())) as robot,
            open_results_directory(protocol, fingerprints, output_directory),
            serve_session(TrialSession(robot, make_color_tracker(), protocol, policies, output_directory)) as link,
            closing(WebSocketClient(link)) as page,
        ):
            yield page

    def start_trial(page, index):
        page.wait_for_message(f"Trial {index + 1} of 4")
        page.wait_for_state(lambda state: get_enabled_buttons(state) & {"capture", "start"})
        if not page.state["overlay"]:
            page.press_button("capture")
        calls.clear()
        page.start()
        policy_name, instruction = wait_until(lambda: calls)[0]
        assert (policy_name, instruction.prompt) == (schedule[index].policy_name, schedule[index].scene)
        assert not set(policies) & set(json.dumps(page.state).replace('"', " ").split())

    with open_page() as page:
        start_trial(page, 0)
        page.stop()
        page.set_field("note", "=<b>a block fell</b>")
        page.press_button("void")
        start_trial(page, 0)
        page.stop()
        page.press_button("success")
        start_trial(page, 1)
    with pytest.raises(UserError, match="1 of 4 trials are done"):
        build_report(output_directory)
    with open_page() as page:
        for index in (1, 2, 3):
            start_trial(page, index)
            page.stop()
            page.press_button("success" if schedule[index].policy_name == schedule[0].policy_name else "failure")
        page.wait_for_message("all trials are done")
    void_notes = [row["note"] for row in read_jsonl(output_directory / "trials.jsonl") if row["outcome"] == "void"]
    assert void_notes == ["=<b>a block fell</b>", "the program ended during the trial"]
    assert f"{schedule[0].policy_name}, LI  100.0 (2/2)" in build_report(output_directory)
    assert "<b>a block" not in (output_directory / "report.html").read_text(encoding="utf-8")
    with (
        pytest.raises(UserError, match="seed was 3"),
        open_results_directory(replace(protocol, seed=4), fingerprints, output_directory),
    ):
        pass


def test_camera_shift_is_measured_and_a_moved_object_is_ignored(rng):
    background = rng.integers(0, 99, (*IMAGE_SHAPE, 3), np.uint8)
    reference_image = background + make_frame()
    assert estimate_camera_shift(reference_image, background + make_frame(red=(0.4, 0.3))) == 0
    assert estimate_camera_shift(reference_image, np.roll(reference_image, (-3, 4), axis=(0, 1))) == 5
