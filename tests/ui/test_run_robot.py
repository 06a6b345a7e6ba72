"""run_robot.py: its flags, its imports, and its commands end to end on the emulated cell."""

import json
import runpy
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from support.common import ROOT, decode_video, get_error_line, run_script
from support.dynamics import HOME_POSE_RAD
from support.fake_cell import (
    FakeRobot,
)
from support.fake_policy import make_tiny_ur5e_policy
from support.fake_tracker import BLUE, IMAGE_SHAPE, RED, make_color_tracker
from support.limit_checks import LIMITS, assert_within_limits
from support.web_client import (
    WebSocketClient,
    launch_robot_script,
)

from dvla import Policy, UserError
from dvla.data.dataset import Dataset
from dvla.data.schema import decode_masks
from dvla.ui import config
from dvla.utils.file_io import read_json

PROTOCOL_TEXT = """time_limit = "1.5 s"
[policies.mine]
path = "policy"
modes = ["li", "vi"]
[[group]]
task = "Squares"
condition = "TL1"
scenes = ["put the red square on the blue one | red on the left"]
"""


@pytest.mark.parametrize("flag", ["--port=65536", "--port=-1", "--seed=-1", "--seed=99999999999999999999"])
def test_a_flag_out_of_range_is_rejected_before_anything_loads(flag):
    with pytest.raises(UserError, match=f"{flag.partition('=')[0]} must be from 0 to"):
        config.parse_flags(config.RunConfig, [flag])


@pytest.mark.parametrize(
    ("subcommand", "config_class", "required_arguments"),
    [
        ("check", config.CheckConfig, []),
        ("calibrate", config.CalibrateConfig, []),
        ("record", config.RecordConfig, ["--out", "data"]),
        ("annotate", config.AnnotateConfig, ["--data", "data"]),
        ("trials", config.TrialsConfig, []),
    ],
)
def test_unused_flags_are_accepted_and_absent_from_help(subcommand, config_class, required_arguments, capsys):
    shared_arguments = ["--robot", "ur5e", "--config=a.toml", "--policy", "a", "--tokenizer", "a", "--device", "cpu"]
    config.parse_flags(config_class, shared_arguments + required_arguments, subcommand)
    with pytest.raises(SystemExit):
        config.parse_flags(config_class, ["--help"], subcommand)
    help_words = capsys.readouterr().out.split()
    assert f"usage: run_robot.py {subcommand} " in " ".join(help_words)
    assert not set(config.IGNORED_FLAGS[subcommand]) & set(help_words)


def test_a_command_for_a_real_cell_rejects_the_simulator():
    with pytest.raises(UserError, match="pass --robot ur5e"):
        config.parse_flags(config.CheckConfig, ["--robot", "sim"], "check")


def test_the_simulator_page_imports_no_device_driver_or_training_library():
    code = "import sys, run_robot, dvla.robot.simulated, dvla.ui.launcher, dvla.ui.operation; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    forbidden_modules = {"cv2", "dynamixel_sdk", "rtde_control", "rtde_receive", "tensorboard", "dvla.training"}
    assert not forbidden_modules & set(result.stdout.split())


def test_trials_record_the_fingerprint_of_the_weights_that_were_loaded(tmp_path, monkeypatch):
    """The policy is named `small`, like the bundled one, and training replaces it just after it is loaded."""
    make_tiny_ur5e_policy().save(tmp_path / "small")
    make_tiny_ur5e_policy(method="vp-bbox").save(tmp_path / "newer")
    expected = Policy.load(tmp_path / "small", device="cpu").fingerprint
    assert expected != Policy.load(tmp_path / "newer", device="cpu").fingerprint
    group = '[[group]]\ntask = "a"\ncondition = "b"\nscenes = ["go"]\n'
    (tmp_path / "trials.toml").write_text(f'[policies.mine]\npath = "small"\nmodes = ["li"]\n{group}')

    def replace_policy_and_load_tracker(source, **options):
        shutil.rmtree(tmp_path / "small")
        (tmp_path / "newer").rename(tmp_path / "small")
        return make_color_tracker()

    monkeypatch.setattr(config.TrialsConfig, "load_workcell", lambda flags: None)
    monkeypatch.setattr("dvla.grounding.Tracker.load", replace_policy_and_load_tracker)
    monkeypatch.setattr("dvla.ui.launcher.serve_page", lambda session, flags: session.close())
    monkeypatch.setattr("dvla.robot.ur5e.robot.UR5e", lambda cell, dry_run: FakeRobot())
    run_trials = runpy.run_path(ROOT / "run_robot.py")["run_trials"]
    run_trials(["--protocol", str(tmp_path / "trials.toml"), "--out", str(tmp_path / "out"), "--device", "cpu"])
    assert read_json(tmp_path / "out/trials.json")["policies"] == [["mine", expected, ["li"]]]


def record_demonstration(emulator, flags, dataset_directory):
    emulator.set_state(
        leader_amplitude_rad=0.02
    )  # With a wider motion, a barely trained policy's noise would be rejected as jumps.
    with (
        launch_robot_script("record", *flags, "--out", dataset_directory) as (_, link),
        closing(WebSocketClient(link)) as page,
    ):
        page.click_object("target", RED)
        page.click_object("goal", BLUE)
        page.set_field("li", "put the red square on the blue one")
        page.set_field("vli", "put this there")
        page.start()
        emulator.sleep(1)
        emulator.set_state(leader_pose=[*HOME_POSE_RAD, 1])
        emulator.sleep(1)
        page.stop()
        page.press_button("keep")
        page.wait_for_state(lambda state: "1 episodes" in state["progress"], 600)  # SAM 2 tracks every frame first.


def assert_demonstration_matches(episode):
    annotation = episode.get_annotation(len(episode) - 1, 1)
    actions = episode.get_action_chunks(1)[:, 0]
    (target_mask,) = decode_masks(annotation.masks["target"], IMAGE_SHAPE)
    assert len(episode) > 50
    assert annotation.prompts_by_mode["vli"] == [("put this there", ("target", "goal"))]
    assert episode.read_image("base", 9)[target_mask].mean(0) == pytest.approx([220, 30, 30], abs=30)
    assert (actions[0, 6], actions[-1, 6]) == pytest.approx((0, 1), abs=0.01)
    assert np.ptp(actions[:, 0]) > 0.015
    assert np.corrcoef(actions[:-3, 0], episode.states.read()[3:, 0])[0, 1] > 0.9


def run_policy(emulator, flags, policy_directory):
    start_time = emulator.get_time()

    def has_moved():
        commands = emulator.get_commands(start_time)
        return len(commands) > 0 and np.ptp(commands[:, 0]) > 0.01

    with launch_robot_script(*flags, "--policy", policy_directory) as (_, link), closing(WebSocketClient(link)) as page:
        page.click_object("target", RED)
        page.wait_for_message("click the goal")
        page.click_object("goal", BLUE)
        page.start()
        emulator.wait_until(has_moved)
        page.stop()
    assert_within_limits(LIMITS, emulator.get_commands(start_time))


def score_trials(flags):
    """Scores VI as a success and LI as a failure, and returns the script's output."""
    with launch_robot_script("trials", *flags) as (process, link), closing(WebSocketClient(link)) as page:
        page.press_button("capture")
        for trial_number in (1, 2):
            page.wait_for_message(f"Trial {trial_number} of 2")
            uses_masks = page.state["mode"] == "vi"
            if uses_masks:
                page.click_object("target", RED)
                page.click_object("goal", BLUE)
            assert "mine" not in json.dumps(page.state | {"frame": None, "overlay": None})
            page.press_button("start")
            page.press_button("success" if uses_masks else "failure")
        page.wait_for_message("all trials are done")
    return process.output


def test_record_train_and_run_trials_end_to_end(emulator, tmp_path):
    cell_flags = ["--robot", "ur5e", "--config", emulator.config_path]
    page_flags = [*cell_flags, "--tracker-size", 160]  # Fast enough on a core that other tests share.
    dataset_directory = tmp_path / "data"
    record_demonstration(emulator, page_flags, dataset_directory)
    (episode,) = Dataset(dataset_directory, tmp_path).episodes
    assert_demonstration_matches(episode)

    policy_directory = tmp_path / "policy"
    training_flags = ["--preset", "small", "--horizon", 100, "--steps", 6, "--batch-size", 4]
    assert (
        run_script("train.py", "--data", dataset_directory, *training_flags, "--out", policy_directory).returncode == 0
    )
    assert "no default policy" in get_error_line(run_script("run_robot.py", *cell_flags))
    run_policy(emulator, page_flags, policy_directory)

    protocol_path = tmp_path / "trials.toml"
    protocol_path.write_text(PROTOCOL_TEXT)
    output = score_trials([*page_flags, "--protocol", protocol_path, "--out", tmp_path / "out"])
    assert [line.split() for line in output.splitlines() if line.startswith("mine")] == [
        ["mine,", "LI", "0.0", "(0/1)", "0", "to", "79"],
        ["mine,", "VI", "100.0", "(1/1)", "21", "to", "100"],
    ]
    assert (tmp_path / "out/report.html").read_text(encoding="utf-8").count("<video") == 2
    for video_path in tmp_path.glob("out/videos/*"):
        assert len(list(decode_video(video_path))) > 5
