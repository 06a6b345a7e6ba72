"""The validation of cell.toml and trials.toml, and which policies match a workcell."""

import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.emulated_cell import fill_example_cell
from support.fake_policy import make_tiny_ur5e_policy

from dvla import Policy, UserError
from dvla.robot import toml_config
from dvla.robot.protocol import Hold, validate_embodiment
from dvla.robot.trial_schedule import TrialProtocol
from dvla.robot.ur5e.config import WorkcellConfig
from dvla.robot.ur5e.diagnostics import Diagnostics
from dvla.robot.ur5e.robot import UR5e
from dvla.ui.operation import OperationSession

CAMERA_SHAPES = (("base", 480, 640), ("wrist", 480, 640))
TRIAL_GROUP = '[[group]]\ntask = "Pick"\ncondition = "TL1"\nscenes = ["pick it up"]\n'


@pytest.fixture
def load_cell(tmp_path):
    """A function from the text of a cell.toml to its `WorkcellConfig`."""

    def load_text(text):
        (tmp_path / "cell.toml").write_text(text, encoding="utf-8")
        return toml_config.load_toml(tmp_path / "cell.toml", WorkcellConfig)

    return load_text


@pytest.mark.parametrize("limits", ["", "[limits]", '[limits]\nspeed = "9 deg/s"'])
def test_workspace_and_tool_length_are_required(load_cell, limits):
    with pytest.raises(UserError, match=r"limits\.tool_length, limits\.x, limits\.y, limits\.z are missing"):
        load_cell(f'[arm]\naddress = "127.0.0.9"\n[cameras.base]\nsource = "a"\n{limits}')


@pytest.mark.parametrize("name", ["tool_length", "x", "y", "z"])
def test_each_missing_limit_is_named(load_cell, name):
    with pytest.raises(UserError, match=rf"limits\.{name} is missing"):
        load_cell(re.sub(rf"(?m)^{name} = .*", "", fill_example_cell()))


def test_tool_speed_has_a_default_and_units(load_cell):
    text = fill_example_cell()
    assert load_cell(text).limits.tool_speed == 0.25
    assert load_cell(text.replace("[limits]", '[limits]\ntool_speed = "100 mm/s"')).limits.tool_speed == 0.1
    with pytest.raises(UserError, match=r"limits\.tool_speed is '250 m/s'; it must be from 0\.005 to 1 m/s"):
        load_cell(text.replace("[limits]", '[limits]\ntool_speed = "250 m/s"'))


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("# height = 480", "height = 360", "640x480 images from the base camera, and the cell's are 640x360"),
        ("[cameras.wrist]", "[cameras.wrist]\nwidth = 848", "from the wrist camera, and the cell's are 848x480"),
        ('# lookahead = "0.1 s"', 'lookahead = "0.2 s"', "lookahead 0.1 s and arm.gain 300, and the cell has 0.2 s"),
        ("# gain = 300", "gain = 1000", "the cell has 0.1 s and 1000"),
    ],
)
def test_other_camera_shapes_or_servo_settings_are_rejected(load_cell, tmp_path, old_text, new_text, message):
    make_tiny_ur5e_policy(camera_shapes=CAMERA_SHAPES, servo_settings=(0.1, 300)).save(tmp_path / "policy")
    policy = Policy.load(tmp_path / "policy", device="cpu")
    matching_cell = load_cell(fill_example_cell().replace("# lookahead = ", "lookahead = "))
    validate_embodiment(policy.metadata.embodiment, matching_cell.embodiment)
    mismatched_cell = load_cell(fill_example_cell().replace(old_text, new_text))
    with pytest.raises(Hold, match=message):
        Diagnostics(mismatched_cell, None).check_policy(lambda: policy)


@pytest.mark.parametrize(
    ("load_policy", "reason"),
    [
        (lambda: Policy.load("small", device="cpu"), "drives a libero"),
        (lambda: make_tiny_ur5e_policy(cameras=("base",)), "cameras"),
        (lambda: make_tiny_ur5e_policy(control_hz=20), "20 Hz"),
        (lambda: make_tiny_ur5e_policy(control_hz=None), "control rate"),
    ],
)
def test_policy_for_another_robot_is_rejected(load_policy, reason):
    robot = SimpleNamespace(embodiment=make_tiny_ur5e_policy().metadata.embodiment)
    with pytest.raises(Hold, match=reason):
        OperationSession(robot, None, load_policy())


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("# simulated = false", "simulated = 1", "arm.simulated is 1; give true or false, without quotes"),
        ("# simulated = false", 'simulated = "yes"', "arm.simulated is 'yes'; give true or false, without quotes"),
        ("# gain = 300", 'gain = "300"', "arm.gain is '300'; give a number, without quotes"),
        ("# gain = 300", "gain = nan", "arm.gain is nan; it must be from 100 to 2000"),
        ("# force = 10", "force = true", "gripper.force is True; give a whole number, without quotes"),
        ("# force = 10", "force = 10.0", "gripper.force is 10.0; give a whole number, without quotes"),
        ("# open = 3", "open = 240", "gripper.open is 240; it must be less than gripper.closed, which is 230"),
        ('port = ""', "port = 3", "gello.port is 3; give text, in quotes"),
        ('port = ""', 'trigger = ["0 deg", 9]', "gello.trigger[2] is 9; give a number and a unit (deg, rad)"),
        ('port = ""', 'trigger = "0 deg"', "gello.trigger is '0 deg'; give a list of 2 values"),
        ("[cameras.wrist]", "[cameras.side]", "a name in cameras is 'side'; give one of 'base', 'wrist' or 'wrist2'"),
        ("[gripper]", "[[gripper]]", "gripper is [{}]; it must be a section, as in [gripper]"),
        ("[gripper]", "[xyz]", "xyz is not a setting; choose from arm, cameras, limits, gripper, gello"),
    ],
)
def test_cell_error_names_the_file_key_value_and_remedy(load_cell, old_text, new_text, message):
    with pytest.raises(UserError, match=re.escape(f"cell.toml: {message}")):
        load_cell(fill_example_cell().replace(old_text, new_text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{TRIAL_GROUP}vi_masks = "goal"', "group[1].vi_masks is 'goal'; give a list, in square brackets"),
        (f"{TRIAL_GROUP}vi_masks = []", "vi_masks of the group Pick TL1 is empty"),
        (f'{TRIAL_GROUP}[policies.A]\npath = "a"\nmodes = ["x"]', "policies.A.modes[1] is 'x'; give one of 'li'"),
        (f'{TRIAL_GROUP}[policies.A]\npath = "a"', "the group Pick TL1 has no vli prompt"),
        (f"{TRIAL_GROUP}[[group]]", "group[2].task, group[2].condition, group[2].scenes are missing"),
        (TRIAL_GROUP + TRIAL_GROUP, "two groups are named Pick TL1"),
    ],
)
def test_trials_error_names_the_file_and_key(tmp_path, text, message):
    path = tmp_path / "trials.toml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=re.escape(f"trials.toml: {message}")):
        toml_config.load_toml(path, TrialProtocol)


def test_video_file_camera_requires_a_simulated_arm_or_a_dry_run(workcell, emulator):
    """The emulator's loopback address alone does not allow it."""
    cell = replace(workcell.cell, arm=replace(workcell.cell.arm, simulated=False))
    with pytest.raises(Hold, match=r"cameras\.base\.source .* is a video file.*simulated = true"):
        UR5e(cell)
    with closing(UR5e(cell, dry_run=True)) as robot:
        assert set(robot.observe().images) == {"base", "wrist"}
    assert not emulator.get_events("inputs")


def test_servo_process_imports_no_slow_library():
    code = "import sys, dvla.robot.ur5e.servo_process; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "pydantic", "pydantic_core", "cv2"}.isdisjoint(module_names)
