"""The example cell.toml and trials.toml, and edits that users make to them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.common import ROOT
from support.emulated_cell import fill_example_cell

from dvla import UserError
from dvla.robot import toml_config
from dvla.robot.trial_schedule import PolicyEntry, TrialProtocol, build_schedule
from dvla.robot.ur5e.config import WorkcellConfig

EXAMPLE_DIRECTORY = ROOT / "dvla/robot/examples"
PROTOCOL_TEXT = """time_limit = "1.5 s"
[policies.mine]
path = "policy"
modes = ["li", "vi"]
[[group]]
task = "Squares"
condition = "TL1"
scenes = ["pick up the square | red on the left"]
"""


def load_text(directory, text, config_class=WorkcellConfig, encoding="utf-8"):
    path = directory / "settings.toml"
    path.write_bytes(text.encode(encoding))
    return toml_config.load_toml(path, config_class)


def test_the_papers_protocol_runs_each_policy_and_mode_once_on_each_scene():
    protocol = toml_config.load_toml(EXAMPLE_DIRECTORY / "trials.toml", TrialProtocol)
    schedule = build_schedule(protocol)
    expected_conditions = ["TL1", "TL2", "TL3", "TL1", "TL2", "TL3", "TL1", "VC-Surface", "NO-Instance", "NO-Category"]
    assert [group.condition for group in protocol.group] == expected_conditions
    variants = [(trial.policy_name, trial.mode) for trial in schedule]
    orders = set(itertools.batched(variants, 4, strict=True))
    expected_variants = {("baseline", "li"), ("deictic", "li"), ("deictic", "vli"), ("deictic", "vi")}
    assert all(set(order) == expected_variants for order in orders)
    assert len(orders) == 24
    assert schedule == build_schedule(protocol)
    assert schedule != build_schedule(replace(protocol, seed=1))


def test_the_example_cell_shows_the_real_defaults_and_has_no_address(tmp_path):
    with pytest.raises(UserError, match=r"arm\.address is missing"):
        toml_config.load_toml(EXAMPLE_DIRECTORY / "cell.toml", WorkcellConfig)
    uncommented_lines = []
    for line in fill_example_cell().splitlines():
        is_setting = " = " in line[:16]
        uncommented_lines.append(line.removeprefix("# ") if is_setting else line)
    expected = load_text(tmp_path, fill_example_cell())
    actual = load_text(tmp_path, "\n".join(uncommented_lines))
    assert replace(actual, limits=expected.limits) == expected
    assert np.hstack([*vars(actual.limits).values()]) == pytest.approx(np.hstack([*vars(expected.limits).values()]))


def test_case_whitespace_and_a_byte_order_mark_are_ignored(tmp_path):
    canonical_text = fill_example_cell().replace('# speed = "45 deg/s"', 'speed = "30 deg/s"')
    edited_text = (
        canonical_text.replace("[arm]", "  [ ARM ]  ")
        .replace("cameras.base", "Cameras.Base")
        .replace('"127.0.0.9"', '" 127.0.0.9 "')
    )
    edited_text = edited_text.replace('speed = "30 deg/s"', 'Speed\t=  " 30\u00a0DEG / S "').replace("\n", " \r\n")
    assert load_text(tmp_path, edited_text, encoding="utf-8-sig") == load_text(tmp_path, canonical_text)
    assert load_text(tmp_path, canonical_text).limits.speed == pytest.approx(np.pi / 6)
    edited_text = (
        PROTOCOL_TEXT.replace('"vi"', '" VI"')
        .replace("time_limit", "Time-Limit")
        .replace("[[group]]", "[[Group]]")
        .replace(" ", "\xa0")
        .replace("\n", "\r\n")
    )
    assert load_text(tmp_path, edited_text, TrialProtocol, "utf-8-sig") == load_text(
        tmp_path, PROTOCOL_TEXT, TrialProtocol
    )
    with pytest.raises(UserError, match="not UTF-8"):
        load_text(tmp_path, canonical_text, encoding="utf-16")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('sped = "9 deg/s"', "limits.sped is not a setting; did you mean speed"),
        ("speed = 45", r"limits.speed is 45; give a number and a unit \(deg/s, rad/s\)"),
        ('speed = "45 cm/s"', "limits.speed is '45 cm/s'"),
        ('speed = "0,5 rad/s"', "limits.speed is '0,5 rad/s'"),
        ('speed = "45 rad/s"', "must be from .* to 180 deg/s"),
        ('tool_length = "25 m"', "limits.tool_length"),
        ('z = ["90 cm", "2 cm"]', "lower bound first"),
        ('z = ["2 cm"]', "list of 2"),
        ('speed = "9 deg/s"\nSpeed = "8 deg/s"', "twice"),
        ("speed = “9 deg/s”", r"line \d+"),
    ],
)
def test_a_mistake_in_the_cell_is_named(tmp_path, line, message):
    prefix = line.partition("=")[0] + "="
    text = fill_example_cell().replace(f"\n{prefix}", f"\n# {prefix}")
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, text.replace("[limits]", f"[limits]\n{line}"))


@pytest.mark.parametrize("source", ["small", "lerobot/pi0_base", "hf://lerobot/pi0_base@main/checkpoint"])
def test_a_policy_that_is_not_beside_the_protocol_keeps_its_name(source, tmp_path):
    (tmp_path / "lerobot").mkdir()
    assert PolicyEntry(source).resolve_source(tmp_path) == source


@pytest.mark.parametrize(
    ("policy_count", "scene_count", "message"),
    [(1, 50_000, "15000000 trials"), (0, 1001, "100100 trials"), (33, 1, "33 policies")],
)
def test_an_oversized_protocol_is_rejected(policy_count, scene_count, message, tmp_path):
    policies = "".join(f'[policies.p{index}]\npath = "p"\n' for index in range(policy_count))
    scenes = ", ".join(itertools.repeat('"go"', scene_count))
    group = f'[[group]]\ntask = "a"\ncondition = "b"\nvli = "this"\nrepeats = 100\nscenes = [{scenes}]'
    (tmp_path / "trials.toml").write_text(policies + group)
    with pytest.raises(UserError, match=f"{message}.*the maximum is"):
        toml_config.load_toml(tmp_path / "trials.toml", TrialProtocol)
