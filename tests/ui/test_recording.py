"""The record page, with a fake robot and on the emulated cell."""

import json
import resource
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.common import wait_until
from support.dynamics import HOME_POSE_RAD
from support.fake_cell import (
    click_object,
    open_recording_session,
    press_button,
    record_episode,
    record_frames,
)
from support.fake_tracker import BLUE, IMAGE_SHAPE, RED, make_color_tracker
from support.limit_checks import SERVO_PERIOD_S
from support.web_client import (
    WebSocketClient,
    get_enabled_buttons,
    serve_session,
)

from dvla import UserError
from dvla.data.dataset import Dataset
from dvla.data.schema import decode_masks
from dvla.instruction import VI_PROMPT
from dvla.robot.control.status import StatusMessage
from dvla.robot.control.teleoperation import FrameSelector
from dvla.robot.devices.gello import GelloDevice, calibrate_gello
from dvla.robot.protocol import Hold, Observation
from dvla.robot.ur5e.robot import UR5e
from dvla.ui.recording import RecordingSession, open_dataset_directory


def test_keep_stores_the_fields_as_they_are_after_stop(tmp_path):
    with open_recording_session(tmp_path / "data") as session:
        click_object(session, "target", RED)
        session.set_field("li", "pick up the bleu square")
        record_episode(session)
        click_object(session, "goal", BLUE)
        session.set_field("li", "pick up the red square")
        session.set_field("vli", "put this there")
        assert "keep" not in get_enabled_buttons(session.get_state())
        assert "VLI refers to 2 objects" in session.get_state()["validation_error"]
        session.set_field("vli", "pick up this")
        press_button(session, "keep")
    dataset = Dataset(tmp_path / "data", tmp_path)
    assert list(dataset.metadata.tasks.values()) == ["pick up the red square"]
    assert dataset.episodes[0].get_annotation(0, 1).prompts_by_mode == {
        "li": [("pick up the red square", ())],
        "vli": [("pick up this", ("target",))],
        "vi": [(VI_PROMPT, ("target",))],
    }


def test_each_stored_mask_belongs_to_its_frame_when_the_live_tracker_stalls(tmp_path):
    frame_count = 12
    is_released = threading.Event()
    with open_recording_session(tmp_path / "data") as session:
        session.robot.get_red_position = lambda frame_index: (RED[0] + 3 * frame_index / 128, RED[1])
        click_object(session, "target", RED)
        session.set_field("li", "follow the red square")
        session.tracker._executor.submit(is_released.wait, 60)
        record_episode(session, frame_count)
        is_released.set()
        assert len(session.robot.actions) <= frame_count
        press_button(session, "keep")
    (episode,) = Dataset(tmp_path / "data", tmp_path).episodes
    assert len(episode) == frame_count
    for frame_index in range(frame_count):
        (mask,) = decode_masks(episode.get_annotation(frame_index, 1).masks["target"], IMAGE_SHAPE)
        is_red = episode.read_image("base", frame_index)[..., 0] > 175
        expected_x = 31.5 + 3 * frame_index
        assert (mask.nonzero()[1].mean(), is_red.nonzero()[1].mean()) == pytest.approx([expected_x] * 2, abs=1)
    columns = pq.read_table(tmp_path / "data/data").to_pydict()
    assert columns["deictic.time.masks"] == columns["deictic.time.base"]


def test_an_object_that_is_in_no_stored_frame_blocks_keep(tmp_path):
    with open_recording_session(tmp_path / "data") as session:
        click_object(session, "target", RED)
        session.set_field("li", "go")
        session.robot.get_red_position = lambda frame_index: None
        record_episode(session)
        session.set_field("vli", "pick up this")
        with pytest.raises(UserError, match="has no target mask"):
            press_button(session, "keep")
        assert session.writer.episode_count == 0


def test_an_episode_that_lacks_many_frames_is_flagged(tmp_path):
    with open_recording_session(tmp_path / "data") as session:
        session.set_field("li", "go")
        press_button(session, "start")
        record_frames(session, 2)
        session.robot.now.advance(8 / 30)
        wait_until(lambda: len(session.recorder.rows) == 3, 30)
        session.stop(StatusMessage())
        assert session.get_buttons()["keep"].label == "Keep the flagged episode"
        assert session.fault == "7 of 10 frames were dropped"


@pytest.mark.parametrize(
    ("step_hz", "camera_hz", "actual_hz"), [(30, 30, 30), (30, 30, 29.97), (30, 30, 30.1), (30, 60, 60), (20, 30, 30)]
)
def test_cameras_pace_the_recording_and_no_frame_repeats(step_hz, camera_hz, actual_hz, rng):
    """The cameras are unsynchronized and jitter by 3 ms. They are polled every 4 ms for 20 s."""
    nominal_times = np.arange(-2, 21 * actual_hz) / actual_hz
    frame_times = {
        name: nominal_times + phase + rng.uniform(-0.003, 0.003, len(nominal_times))
        for name, phase in (("base", 0), ("wrist", 0.002))
    }
    selector = FrameSelector(step_hz, camera_hz)
    selected = []
    for now in np.arange(0, 20, 0.004):
        captured = {name: times[times.searchsorted(now) - 1] for name, times in frame_times.items()}
        if selector.select_frame(Observation(0, captured["base"], {}, None, captured)):
            selected.append(list(captured.values()))
    assert np.diff(selected, axis=0).min() > 0
    assert len(selected) == pytest.approx(20 * step_hz, abs=2)


@pytest.fixture
def open_recording_page(emulator, monkeypatch):
    """Returns a context manager that yields a session on the emulated cell, and its client."""
    monkeypatch.setattr("dvla.ui.debounce.DEBOUNCE_S", 0)

    @contextmanager
    def open_page(output_directory):
        cell = emulator.load_workcell()
        with closing(UR5e(cell)) as robot, open_dataset_directory(cell, output_directory):
            session = RecordingSession(robot, make_color_tracker(), output_directory)
            with serve_session(session) as link, closing(WebSocketClient(link)) as page:
                page.set_field("li", "wave")
                yield session, page

    return open_page


def test_gello_must_be_connected_and_near_the_arm_modulo_whole_turns(open_recording_page, emulator, tmp_path):
    with pytest.raises(Hold, match="is it plugged in"):
        GelloDevice(replace(emulator.load_workcell().gello, port=str(tmp_path / "absent")))
    emulator.set_state(leader_pose=[0.2 + 2 * np.pi, HOME_POSE_RAD[1] - 0.7, *HOME_POSE_RAD[2:], 0])
    with open_recording_page(tmp_path / "data") as (_, page):
        page.wait_for_message("turn its shoulder +40°")
        emulator.set_state(leader_pose=[0.2 + 2 * np.pi, *HOME_POSE_RAD[1:], 0])
        page.start()
        wait_until(lambda: emulator.get_pose()[0] > 0.195)
        assert np.diff(emulator.get_commands()[:, 0]).max() / SERVO_PERIOD_S < 0.5  # The approach is gradual.
        emulator.set_state(is_leader_unplugged=True)
        page.wait_for_message("GELLO has stopped")
        assert emulator.is_holding()
        assert emulator.get_commands()[:, 0].max() < 0.201
        page.press_button("keep")
        page.wait_for_message("1 episodes")
    assert "GELLO" in pq.read_table(tmp_path / "data/data")["deictic.notes"][0].as_py()
    assert {tuple(packet[1:]) for _, packet in emulator.get_events("dynamixel")} == {(64, 0, 0)}  # Only "torque off".


def test_calibration_finds_the_offsets_and_the_trigger_angles(emulator):
    leader_poses = iter([[*np.add(HOME_POSE_RAD, 0.1), 0], [*HOME_POSE_RAD, 1]])

    def move_leader(prompt):
        emulator.set_state(leader_pose=next(leader_poses))
        emulator.sleep(0.1)

    with closing(GelloDevice(emulator.load_workcell().gello)) as gello:
        settings = calibrate_gello(gello, move_leader)
    assert settings in emulator.config_path.read_text()


def test_a_full_disk_or_a_crash_loses_only_the_episode_in_progress(open_recording_page, emulator, tmp_path):
    def record_and_press(page, button):
        page.start()
        emulator.sleep(0.3)
        page.stop()
        page.press_button(button)

    # The simulated clock advances in ticks, so without a delay a frame can have the same time as its action.
    cell_text = emulator.config_path.read_text()
    emulator.config_path.write_text(cell_text.replace("[cameras.base]", '[cameras.base]\ndelay = "1 ms"'))
    size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    output_directory = tmp_path / "data"
    with open_recording_page(output_directory) as (session, page):
        page.click_object("target", RED)
        record_and_press(page, "redo")
        record_and_press(page, "keep")
        page.wait_for_message("1 episodes")
        record_and_press(page, "discard")
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, size_limits[1]))
        try:
            record_and_press(page, "keep")
            page.wait_for_message("not saved")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, size_limits)
        assert len(Dataset(output_directory, tmp_path).episodes) == 1
        page.press_button("keep")
        page.wait_for_message("2 episodes")
        page.start()
        wait_until(lambda: session.recorder.rows)
        emulator.stall_method(session.robot, "check", 0.3)
        emulator.wait_until(lambda: session.recorder.count_dropped_steps() >= 5)
    (output_directory / "videos/observation.images.base/chunk-000/file-002.mp4").write_bytes(b"a partial file")
    with open_recording_page(output_directory) as (_, page):
        record_and_press(page, "keep")
        page.wait_for_message("3 episodes")
    episodes = Dataset(output_directory, tmp_path).episodes
    modes = [(episode.files.episode_index, sorted(episode.modes)) for episode in episodes]
    assert modes == [(0, ["li", "vi"]), (1, ["li"]), (2, ["li"])]
    table = pq.read_table(output_directory / "data/chunk-000/file-000.parquet").to_pydict()
    assert json.loads(table["deictic.clicks"][0]) == [["target", "select", [32, 48]]]
    assert np.less(table["deictic.time.base"], table["deictic.time.action"]).all()
    for camera in ("base", "wrist"):
        assert np.diff(table[f"deictic.time.{camera}"]) == pytest.approx(1 / 30, abs=0.005)
