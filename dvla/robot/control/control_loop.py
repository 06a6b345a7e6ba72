"""The real-time loop: observe, ask a controller for an action, and send it to the robot.

    IDLE --start()--> STARTING --robot engaged--> RUNNING

`stop`, a fault and a finished task each hold the robot and return to IDLE, from any state. Inference and tracking run
in other threads. The loop reads only their completed results, so it never blocks on them.
"""

import gc
import math
import threading
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from dvla.robot.clock import get_clock
from dvla.robot.control.status import StatusKind, StatusMessage, log_if_bug
from dvla.robot.protocol import Observation, Robot, TaskFinished, TaskMonitor

ACTION_POLL_INTERVAL_S = 0.005  # Replaces the control period while a robot that `waits` has no action.

# Maps an observation and the robot's time in seconds to an action (action_dim,), or to None if it has none yet.
type Controller = Callable[[Observation, float], np.ndarray | TaskFinished | None]


class RunState(Enum):
    """The state of the control loop. It sends actions only while RUNNING."""

    IDLE = auto()
    STARTING = auto()
    RUNNING = auto()


class StatusChanged(NamedTuple):
    """Event: the loop has a new `status`."""

    status: StatusMessage


class RunEnded(NamedTuple):
    """Event: a run has ended with `status`, and the robot is holding."""

    status: StatusMessage


class IdleObservation(NamedTuple):
    """Event: the loop has read `observation` outside a run."""

    observation: Observation


type ControlEvent = StatusChanged | RunEnded | IdleObservation


class ControlLoop:
    """Drives a robot from its own thread, which starts at once. Only the loop writes its attributes.

    Args:
        robot: The robot to drive.
        publish_event: Receives each event, in any thread and possibly under the loop's lock. It must not block.
        ticks_per_step: The number of iterations in one control period of the robot.

    Attributes:
        state: Whether a run is starting or in progress.
        status: The latest message about a run.
        stop_count: The number of calls of `stop` so far.
        observation: The latest observation.
    """

    def __init__(self, robot: Robot, publish_event: Callable[[ControlEvent], None], ticks_per_step: int = 1) -> None:
        self.state = RunState.IDLE
        self.status = StatusMessage()
        self.stop_count = 0
        self.observation = robot.observe()
        self._robot = robot
        self._task_monitor = robot if isinstance(robot, TaskMonitor) else None
        self._publish_event = publish_event
        self._period_s = 1 / (robot.embodiment.control_hz or 1) / ticks_per_step
        self._controller: Controller | None = None
        self._lock = threading.RLock()  # Guards each state change and each `send`, so that no action follows a stop.
        self._is_closed = False
        if not robot.waits:
            gc.freeze()  # A full collection of torch's objects would pause every thread for over 100 ms.
        self._clock = get_clock()
        self._thread = self._clock.start_thread(self._run_ticks, "control")

    def start(self, create_controller: Callable[[], Controller], requested_stop_count: int) -> None:
        """Engages the robot and begins a run, unless one is in progress. Call it from one thread only.

        Args:
            create_controller: Called once the robot is engaged.
            requested_stop_count: `stop_count` at the time when the operator pressed Start. Any later stop cancels
                this start, also one that arrives while the robot engages.
        """
        with self._lock:
            if self.state is not RunState.IDLE or self.stop_count != requested_stop_count:
                return
            self.state = RunState.STARTING
            self._set_status(StatusMessage("starting"))
        try:
            self._robot.engage()  # May take seconds, so it runs without the lock, which `stop` needs.
            with self._lock:
                if self.stop_count == requested_stop_count:
                    self._controller = create_controller()
                    self.state = RunState.RUNNING
                    self._set_status(StatusMessage())
        finally:
            if self.state is not RunState.RUNNING:
                self.stop(StatusMessage())  # Holds again, because `engage` may have completed after a stop.

    def stop(self, status: StatusMessage) -> None:
        """Holds the robot, ends any run with `status`, and cancels any pending start. Any thread may call it."""
        with self._lock:
            try:
                self._robot.hold()
                if self.state is RunState.RUNNING:
                    self._publish_event(RunEnded(status))
                if self.state is not RunState.IDLE:
                    self._set_status(status)
            finally:
                self._controller = None
                self.stop_count += 1
                self.state = RunState.IDLE

    def refresh_observation(self) -> Observation:
        """Reads the robot's latest observation into `observation`, and returns it."""
        observation = self._robot.observe()
        self.observation = observation
        return observation

    def close(self) -> None:
        """Holds the robot and joins the loop's thread."""
        self.stop(StatusMessage())
        self._is_closed = True
        self._clock.join_thread(self._thread, math.inf)
        gc.unfreeze()

    def _run_ticks(self) -> None:
        deadline = self._clock.get_time()
        while not self._is_closed:
            deadline += self._run_tick()
            if self._clock.get_time() > deadline + self._period_s:
                deadline = self._clock.get_time()  # Skips the missed ticks, which would otherwise run in a burst.
            self._clock.sleep_until(deadline)

    def _run_tick(self) -> float:
        """Runs one iteration, and returns the interval to the next in seconds."""
        controller = self._controller
        try:
            observation = self.refresh_observation()
            if controller is None:
                self._publish_event(IdleObservation(observation))
                return self._period_s
            result = self._query_controller(controller, observation)
            if isinstance(result, TaskFinished):
                self._end_run(controller, StatusMessage(result.message, StatusKind.DONE))
            elif result is not None:
                self._send_action(controller, result)
            elif self._robot.waits:
                return ACTION_POLL_INTERVAL_S
        except Exception as error:
            self._end_run(controller, StatusMessage.from_error(error))
            log_if_bug(error)
        return self._period_s

    def _query_controller(self, controller: Controller, observation: Observation) -> np.ndarray | TaskFinished | None:
        if self._task_monitor is not None:
            task_result = self._task_monitor.get_task_result()
            if task_result is not None:
                return task_result
        self._robot.check()
        return controller(observation, self._robot.now())

    def _send_action(self, controller: Controller, action: np.ndarray) -> None:
        """Discards `action` if the run of `controller` was stopped during this tick."""
        with self._lock:
            if controller is self._controller:
                self._robot.send(action)

    def _end_run(self, controller: Controller | None, status: StatusMessage) -> None:
        """Stops and reports `status`, unless the controller was replaced during this tick."""
        with self._lock:
            if controller is not self._controller:
                return
            if self.state is RunState.IDLE:
                self._set_status(status)  # `stop` reports only the end of a run, and this is a fault between runs.
            self.stop(status)

    def _set_status(self, status: StatusMessage) -> None:
        self.status = status
        self._publish_event(StatusChanged(status))
