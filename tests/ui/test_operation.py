"""The operate page's session, and the behavior that all the robot pages share."""

from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest
from support.common import wait_until
from support.fake_cell import (
    FakeRobot,
    click_object,
    open_recording_session,
    open_trial_session,
    press_button,
)
from support.fake_policy import FakePolicy
from support.fake_tracker import BLUE, RED, make_color_tracker
from support.operation_page import get_mask_centers
from support.web_client import (
    get_enabled_buttons,
)

from dvla import Policy, UserError
from dvla.robot.control.async_tracker import ObjectMask, TrackingResult
from dvla.robot.control.instruction_validation import validate_instruction
from dvla.robot.control.status import StatusMessage
from dvla.ui.operation import OperationSession


def test_a_policy_that_implements_only_the_protocol_drives_the_robot():
    instructions = []

    def make_chunk(state, instruction):
        instructions.append(instruction)
        return np.full((30, 7), 0.25)

    policy = FakePolicy(make_chunk)
    robot = FakeRobot()
    assert not isinstance(policy, Policy)
    with closing(OperationSession(robot, make_color_tracker(), policy)) as session:
        session.set_field("text", "pick up this")
        click_object(session, "target", RED)
        press_button(session, "start")
        wait_until(lambda: robot.actions, 30)
    assert robot.actions[0] == pytest.approx(np.full(7, 0.25))
    assert (instructions[-1].mode, instructions[-1].prompt) == ("vli", "pick up this")


def test_undo_reverts_one_click_at_a_time():
    with closing(OperationSession(FakeRobot(), make_color_tracker(), FakePolicy())) as session:
        click_object(session, "target", RED)
        click_object(session, "goal", BLUE)
        click_object(session, "target", BLUE)
        assert get_mask_centers(session) == {"target": BLUE, "goal": BLUE}
        for expected in ({"target": RED, "goal": BLUE}, {"target": RED}, {}):
            press_button(session, "undo")
            assert get_mask_centers(session) == expected


@pytest.mark.parametrize("page_name", ["operate", "record", "trials"])
def test_gripper_activation_is_confirmed_and_separate_from_start(page_name, tmp_path):
    with ExitStack() as stack:
        if page_name == "operate":
            session = stack.enter_context(closing(OperationSession(FakeRobot(), make_color_tracker(), FakePolicy())))
            session.set_field("text", "go")
        elif page_name == "record":
            session = stack.enter_context(open_recording_session(tmp_path))
            session.set_field("li", "go")
        else:
            session = stack.enter_context(open_trial_session(tmp_path))
            press_button(session, "capture")
        robot = session.robot
        robot.needs_activation = True
        session.press_button("start")
        session.press_button("confirm")
        for cancel in (partial(press_button, session, "cancel"), partial(session.stop, StatusMessage())):
            press_button(session, "activate")
            assert "will open and close" in session.get_state()["validation_error"]
            cancel()
            session.press_button("confirm")
        assert robot.activation_count == 0
        press_button(session, "activate")
        press_button(session, "confirm")
        assert (robot.activation_count, robot.engage_count) == (1, 0)
        assert "start" in get_enabled_buttons(session.get_state())


@pytest.fixture(scope="module")
def small_policy():
    return Policy.load("small", device="cpu")


@pytest.mark.parametrize(
    ("text", "roles", "message"),
    [
        ("", [], "type an instruction"),
        ("", ["target"], "click the goal"),
        ("Put this  there", ["goal"], "click the target"),
        ("pick up this and place it in the basket", [], "click the target"),
        ("put the milk in the basket", ["goal"], "takes no goal"),
        ("put the bowl next to this on the plate", ["target"], "click the reference"),
        ("a" * 400, [], "too long"),
    ],
)
def test_start_requires_the_masks_that_the_policy_was_trained_with(small_policy, text, roles, message):
    tracking_result = TrackingResult(None, [ObjectMask(role, "ok", np.ones((9, 9), bool), "") for role in roles])
    with pytest.raises(UserError, match=message):
        validate_instruction(small_policy, text, tracking_result)
