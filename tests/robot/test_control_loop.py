"""The control loop's states and events, and the races between Start and Stop."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support.common import wait_until
from support.fake_cell import (
    FakeRobot,
)

from dvla.robot.control.control_loop import ControlLoop, IdleObservation, RunEnded, RunState, StatusChanged
from dvla.robot.control.status import StatusKind, StatusMessage
from dvla.robot.protocol import Hold, TaskFinished

STOPPED = StatusMessage("stopped")


def return_action(observation, now):
    return np.zeros(7)


@pytest.fixture
def robot():
    return FakeRobot()


@pytest.fixture
def events():
    """The events of the `loop` fixture, except IdleObservation."""
    return []


@pytest.fixture
def loop(robot, events):
    def record_event(event):
        if not isinstance(event, IdleObservation):
            events.append(event)

    with closing(ControlLoop(robot, record_event)) as loop:
        yield loop


def test_a_run_publishes_its_start_and_its_end(loop, robot, events):
    loop.start(lambda: return_action, loop.stop_count)
    assert loop.state is RunState.RUNNING
    wait_until(lambda: robot.actions, 30)
    loop.stop(STOPPED)
    assert (loop.state, loop.status, loop.stop_count) == (RunState.IDLE, STOPPED, 1)
    assert [(type(event), event.status.text) for event in events] == [
        (StatusChanged, "starting"),
        (StatusChanged, ""),
        (RunEnded, "stopped"),
        (StatusChanged, "stopped"),
    ]


def test_stop_cancels_a_start_that_was_requested_before_it(loop, robot, events):
    requested_stop_count = loop.stop_count
    loop.stop(STOPPED)
    loop.start(lambda: return_action, requested_stop_count)
    assert (loop.state, robot.engage_count, events) == (RunState.IDLE, 0, [])


def test_stop_from_another_thread_cancels_a_start_that_is_engaging(loop, robot):
    engage = robot.engage

    def stop_and_engage():
        with ThreadPoolExecutor(1) as executor:
            executor.submit(loop.stop, STOPPED).result(30)
        engage()

    robot.engage = stop_and_engage
    loop.start(lambda: return_action, loop.stop_count)
    assert (loop.state, loop.status, robot.actions) == (RunState.IDLE, STOPPED, [])
    assert robot.is_holding


def test_an_action_that_is_computed_during_a_stop_is_not_sent(loop, robot):
    def stop_and_return_action(observation, now):
        loop.stop(STOPPED)
        return np.zeros(7)

    loop.start(lambda: stop_and_return_action, loop.stop_count)
    wait_until(lambda: loop.status == STOPPED, 30)
    loop.close()
    assert not robot.actions


def test_a_failed_start_holds_the_robot_and_can_be_retried(loop, robot):
    with pytest.raises(ZeroDivisionError):
        loop.start(lambda: 1 / 0, loop.stop_count)
    assert robot.is_holding
    loop.start(lambda: return_action, loop.stop_count)
    assert loop.state is RunState.RUNNING


@pytest.mark.parametrize(
    ("error", "text", "is_logged"), [(Hold("blocked"), "blocked", False), (ValueError("bug"), "ValueError: bug", True)]
)
def test_an_error_in_a_controller_holds_the_robot_and_only_a_bug_is_logged(loop, robot, caplog, error, text, is_logged):
    def raise_error(observation, now):
        raise error

    loop.start(lambda: raise_error, loop.stop_count)
    wait_until(lambda: loop.state is RunState.IDLE, 30)
    assert robot.is_holding
    assert loop.status == (text, StatusKind.FAULT)
    loop.close()
    assert ("in raise_error" in caplog.text) == is_logged


def test_a_robot_reports_a_finished_task_as_a_value(robot):
    robot.get_task_result = lambda: TaskFinished("success") if robot.actions else None
    with closing(ControlLoop(robot, lambda event: None)) as loop:
        loop.start(lambda: return_action, loop.stop_count)
        wait_until(lambda: loop.state is RunState.IDLE, 30)
        assert loop.status == ("success", StatusKind.DONE)
        assert len(robot.actions) == 1
        assert robot.is_holding
