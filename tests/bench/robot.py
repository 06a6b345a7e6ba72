"""The control loop's timing on the emulated cell, with two 640x480 cameras and the page open in Chromium.

The policy and the tracker are fakes: the first takes 100 ms, and the second segments objects by color.
"""

import shutil
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import tyro
from PIL import Image
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.common import wait_until
from support.dynamics import HOME_POSE_RAD
from support.emulated_cell import Emulator
from support.fake_cell import click_object
from support.fake_policy import FakePolicy, make_ramp_chunk
from support.fake_tracker import RED, make_color_tracker
from support.limit_checks import SERVO_PERIOD_S
from support.web_client import serve_session

from dvla.data.dataset import Dataset
from dvla.robot.ur5e.robot import UR5e
from dvla.ui.operation import OperationSession
from dvla.ui.recording import RecordingSession

BACKGROUND_IMAGE = np.asarray(Image.open(Path(__file__).parents[2] / "docs/masks.jpg"))
POLICY_LATENCY_S = 0.1
RUN_COUNT = 10
RECORD_STOP_TIME_SCRIPT = (
    "document.getElementById('stop').addEventListener('pointerdown', () => window.stopTimeMs = Date.now(), true)"
)


def draw_frame(frame_index, shape):
    """A panning photograph, so that encoding has a realistic cost, with a fixed red square."""
    height, width = shape
    top = frame_index
    left = 2 * frame_index
    image = BACKGROUND_IMAGE[top : top + height, left : left + width] // 2 + 60
    image[200:280, 120:200] = (255, 0, 0)
    return image


def find_braking_index(speeds, acceleration):
    """Returns the index of the command with which the final uninterrupted deceleration to rest begins."""
    not_braking = np.flatnonzero(np.diff(speeds) > -0.99 * acceleration * SERVO_PERIOD_S)
    last_moving_index = np.flatnonzero(speeds)[-1]
    return not_braking[not_braking < last_moving_index - 1][-1] + 3


def measure_policy_runs(page, robot, emulator):
    direction = 1
    cruise_speeds = []
    periods_s = []
    stop_latencies_s = []

    def make_chunk(state, instruction):
        time.sleep(POLICY_LATENCY_S)
        return make_ramp_chunk(state, speed=0.3 * direction)

    session = OperationSession(robot, make_color_tracker(), FakePolicy(make_chunk))
    with serve_session(session) as link:
        page.goto(link)
        page.fill("[name=text]", "go")
        page.evaluate(RECORD_STOP_TIME_SCRIPT)
        for _ in range(RUN_COUNT):
            page.click("#start")
            wait_until(lambda: session.is_running)
            time.sleep(0.7)
            start_time = time.monotonic()
            time.sleep(1.5)
            page.click("#stop")
            time.sleep(0.5)
            stop_time = page.evaluate("window.stopTimeMs") / 1000 - time.time() + time.monotonic()
            times, commands = map(np.array, zip(*emulator.get_events("servoJ", start_time), strict=True))
            speeds = direction * np.diff(commands[:, 0]) / SERVO_PERIOD_S
            cruise_speeds.extend(speeds[times[1:] < stop_time])
            periods_s.extend(np.diff(times))
            stop_latencies_s.append(times[find_braking_index(speeds, robot.cell.limits.acceleration)] - stop_time)
            direction = -direction
    print(f"speed between chunks: median {np.median(cruise_speeds):.2f} rad/s, minimum {min(cruise_speeds):.2f}")
    median_ms, p99_ms, maximum_ms = 1e3 * np.percentile(periods_s, [50, 99, 100])
    print(f"servo period: median {median_ms:.3f} ms, p99 {p99_ms:.3f} ms, maximum {maximum_ms:.1f} ms")
    median_ms, maximum_ms = 1e3 * np.percentile(stop_latencies_s, [50, 100])
    print(f"Stop to the first braking command: median {median_ms:.1f} ms, maximum {maximum_ms:.1f} ms", flush=True)


def measure_recording(page, robot, emulator, output_directory, duration_s):
    emulator.set_state(leader_amplitude_rad=0.2, leader_pose=[emulator.get_pose()[0], *HOME_POSE_RAD[1:], 0])
    session = RecordingSession(robot, make_color_tracker(), output_directory)
    with serve_session(session) as link:
        click_object(session, "target", RED)
        page.goto(link)
        page.fill("[name=li]", "wave")
        page.click("#start")
        wait_until(lambda: session.is_running)
        for elapsed_s in range(duration_s):
            page.wait_for_timeout(1000)
            assert session.is_running, (elapsed_s, session.status)
        page.click("#stop")
        page.click("#keep")
        wait_until(lambda: session.writer.episode_count)
    (episode,) = Dataset(output_directory, output_directory).episodes
    table = pq.read_table(output_directory / "data")
    action_times = np.array(table["deictic.time.action"])
    repeat_count = (np.diff(np.array(table["deictic.time.base"])) == 0).sum()
    print(
        f"recording: {len(episode)} frames in {np.ptp(action_times):.1f} s; notes {table['deictic.notes'][0]}; "
        f"longest gap {1e3 * np.diff(action_times).max():.0f} ms; the base camera's frame repeats {repeat_count} times"
    )


def main(seconds: int = 300) -> None:
    """Measures policy runs, and then a recording that lasts `seconds`."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Emulator(Path(directory), (480, 640), draw_frame, is_simulated=False)) as emulator,
        sync_playwright() as playwright,
        closing(UR5e(emulator.load_workcell())) as robot,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page()
        measure_policy_runs(page, robot, emulator)
        measure_recording(page, robot, emulator, Path(directory) / "data", seconds)


if __name__ == "__main__":
    tyro.cli(main)
