"""The base classes of the pages. A session describes its fields, buttons and masks, and page.js renders them."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import numpy as np

from dvla.errors import UserError
from dvla.grounding import Tracker
from dvla.instruction import ROLES
from dvla.robot.control.async_tracker import AsyncTracker, Click, ObjectMask, Tool
from dvla.robot.control.control_loop import (
    ControlEvent,
    Controller,
    ControlLoop,
    IdleObservation,
    RunEnded,
    RunState,
    StatusChanged,
)
from dvla.robot.control.instruction_validation import describe_mask_status
from dvla.robot.control.policy_controller import PolicyController
from dvla.robot.control.status import StatusKind, StatusMessage
from dvla.robot.protocol import Observation, Robot

MAX_FIELD_LENGTH = 500
ALL_ROLES = (*ROLES, "robot")
ACTIVATION_WARNING = "the gripper will open and close fully; clear its fingers, then confirm"
OPTIONAL_STATE_KEYS = ("mode", "prompt", "validation_error", "examples", "latency_ms", "overlay", "progress")


class Button(NamedTuple):
    """A button of the page. A press calls `on_press` in the command thread."""

    label: str
    on_press: Callable[[], object]
    is_enabled: bool = True
    is_primary: bool = False


class FormField(NamedTuple):
    """A text input; a drop-down list if it has `options`; or a slider from 0 if it has a `maximum`."""

    label: str
    options: list[str] | None = None
    maximum: int | None = None


def _convert_to_pixels(coordinates: object, image_shape: tuple[int, ...]) -> list[float]:
    """Converts a point (x, y) or a box (left, top, right, bottom) from fractions of the image to pixels."""
    if (
        not isinstance(coordinates, list)
        or len(coordinates) not in (2, 4)
        or not all(type(value) in (int, float) for value in coordinates)
    ):
        raise UserError(f"the click is malformed: coordinates is {coordinates!r:.60}; expected 2 or 4 numbers")
    if not all(0 <= value <= 1 for value in coordinates):
        raise UserError("the click is outside the image")
    height, width = image_shape[:2]
    fractions = np.array(coordinates, float)
    if len(coordinates) == 4:
        return (fractions * (width, height, width, height)).tolist()
    point = np.floor(fractions * (width, height))
    return np.minimum(point, (width - 1, height - 1)).tolist()


class Session:
    """The state and the command handlers of one page.

    The commands (`handle_click`, `set_field`, `press_button`) run one at a time in the command thread. The server's
    thread calls `get_state`, `get_observation` and `stop` concurrently, so these must not block.

    Attributes:
        title: The page's heading.
        controls_robot: Whether the session must stop when its controlling page disconnects.
        roles: The roles that a click may have. If it is empty, the page hides its click tools.
        field_values: The text of each field, by name.
        status: The message that the page shows.
        requested_stop_count: `stop_count` at the time when the current command arrived.
        scene_version: Increments when earlier frames become invalid for clicks.
        item_version: Increments with each episode, trial or layout, which resets the page's role and fields.
    """

    title = ""
    controls_robot = False
    roles: tuple[str, ...] = ALL_ROLES

    def __init__(self, tracker: AsyncTracker) -> None:
        self.tracker = tracker
        self.field_values: dict[str, str] = {}
        self.status = StatusMessage()
        self.requested_stop_count = 0
        self.scene_version = 0
        self.item_version = 0
        self._stop_count = 0

    @property
    def is_running(self) -> bool:
        """Whether an operation that Stop would end is in progress."""
        return False

    @property
    def stop_count(self) -> int:
        """The number of stops so far."""
        return self._stop_count

    @property
    def is_command_canceled(self) -> bool:
        """Whether a stop has followed the arrival of the current command."""
        return self.stop_count != self.requested_stop_count

    def get_observation(self) -> Observation:
        """Returns the observation whose images the page shows."""
        raise NotImplementedError

    def get_fields(self) -> dict[str, FormField]:
        """Returns the page's current fields by name."""
        return {}

    def get_buttons(self) -> dict[str, Button]:
        """Returns the page's current buttons by name, except Undo and Stop."""
        return {}

    def get_masks(self) -> list[ObjectMask]:
        """Returns the masks that the page draws over the base image."""
        return self.tracker.result.object_masks

    def get_extra_state(self) -> dict[str, Any]:
        """Returns values for any of `OPTIONAL_STATE_KEYS`."""
        return {}

    def get_displayed_status(self) -> StatusMessage:
        """Returns the message that the page shows now."""
        return self.status

    def validate_inputs(self) -> None:
        """Raises UserError if the primary button must be disabled."""

    def get_validation_error(self) -> str | None:
        """Returns the reason why the primary button is disabled, or None."""
        try:
            self.validate_inputs()
        except UserError as error:
            return None if self.is_running else str(error)
        return None

    def get_state(self) -> dict[str, Any]:
        """Returns all that the page renders, except the images, as JSON values."""
        fields = [
            {"name": name, "value": self.field_values.get(name, ""), **field._asdict()}
            for name, field in self.get_fields().items()
        ]
        buttons = [
            {"name": name, "label": button.label, "is_enabled": button.is_enabled, "is_primary": button.is_primary}
            for name, button in self._get_all_buttons().items()
        ]
        masks = [
            {"role": mask.role, "status": mask.status, "encoded_mask": mask.encoded_mask} for mask in self.get_masks()
        ]
        return {
            "title": self.title,
            "roles": self.roles,
            "is_running": self.is_running,
            "status": self.get_displayed_status()._asdict(),
            "fields": fields,
            "buttons": buttons,
            "masks": masks,
            "item_version": self.item_version,
            **dict.fromkeys(OPTIONAL_STATE_KEYS),
            **self.get_extra_state(),
        }

    def stop(self, status: StatusMessage) -> None:
        """Ends the operation in progress, and cancels those that were requested earlier. `status` gives the reason."""
        self._stop_count += 1

    def handle_click(self, observation: Observation, role: Any, tool: Any, coordinates: object) -> None:
        """Validates a click from the page, and passes it to the tracker.

        Args:
            observation: The frame that was on the screen.
            role: One of `roles`.
            tool: A `Tool`.
            coordinates: A point [x, y] or a box [left, top, right, bottom], as fractions of the base image.
        """
        if role not in self.roles or tool not in get_args(Tool):
            raise UserError(f"the click is malformed: role is {role!r:.30} and tool is {tool!r:.30}")
        pixels = _convert_to_pixels(coordinates, observation.images["base"].shape)
        self.tracker.apply_click(observation, Click(role, tool, pixels))

    def set_field(self, name: str, value: object) -> None:
        """Validates and stores a field's `value`. It is ignored during a run."""
        field = self.get_fields().get(name)
        if field is None:
            raise UserError(f"the field {name!r:.30} is not on the page")
        if not isinstance(value, str) or (field.options and value not in field.options):
            raise UserError(f"the field {name!r} does not accept the value {value!r:.30}")
        if len(value) > MAX_FIELD_LENGTH:
            raise UserError(f"the field {name!r} takes at most {MAX_FIELD_LENGTH} characters, got {len(value)}")
        if not self.is_running:
            self.field_values[name] = value.encode(errors="replace").decode()  # Replaces unpaired surrogates.

    def press_button(self, name: str) -> None:
        """Calls a button's handler. An absent or disabled button is ignored, so a double tap counts once."""
        button = self._get_all_buttons().get(name)
        if button is not None and button.is_enabled:
            button.on_press()

    def close(self) -> None:
        """Ends the session's threads."""
        self.tracker.close()

    def _get_all_buttons(self) -> dict[str, Button]:
        if not self.roles:
            return self.get_buttons()
        can_undo = bool(self.tracker.history) and not self.is_running
        return {"undo": Button("Undo", self.tracker.undo_click, can_undo), **self.get_buttons()}


class RobotSession(Session):
    """A session that starts and stops a control loop, and follows its events.

    The loop's thread starts in `__init__`, so a subclass sets its own attributes before it calls that.

    Attributes:
        ticks_per_step: The number of iterations of the loop in one control period.
        policy_controller: The controller of the latest run, if a policy drove it.
    """

    controls_robot = True
    ticks_per_step = 1

    def __init__(self, robot: Robot, tracker: Tracker) -> None:
        super().__init__(AsyncTracker(tracker, robot.observe()))
        self.robot = robot
        self.policy_controller: PolicyController | None = None
        self._is_confirming_activation = False
        self.loop = ControlLoop(robot, self._handle_event, self.ticks_per_step)

    @property
    def is_running(self) -> bool:
        return self.loop.state is RunState.RUNNING

    @property
    def stop_count(self) -> int:
        return self.loop.stop_count

    def create_controller(self) -> Controller:
        """Returns the controller for a new run, or raises UserError."""
        raise NotImplementedError

    def handle_run_end(self, status: StatusMessage) -> None:
        """Called at the end of each run, under the control loop's lock. It must not block."""

    def start(self) -> None:
        """Starts a run, unless a stop has followed the press of Start."""
        self.loop.start(self.create_controller, self.requested_stop_count)

    def stop(self, status: StatusMessage) -> None:
        self.loop.stop(status)
        self._cancel_activation()

    def get_observation(self) -> Observation:
        return self.loop.observation

    def get_displayed_status(self) -> StatusMessage:
        blocking_mask = self.policy_controller.blocking_mask if self.policy_controller else None
        if self.is_running and blocking_mask is not None:
            return StatusMessage(f"paused: {describe_mask_status(blocking_mask)}")
        return self.status

    def get_validation_error(self) -> str | None:
        if not self._needs_activation():
            return super().get_validation_error()
        return ACTIVATION_WARNING if self._is_confirming_activation else "activate the gripper before starting"

    def get_clear_button(self) -> Button:
        """Returns the button that removes all clicked objects."""
        return Button("Clear", self.tracker.clear_objects, bool(self.get_masks()) and not self.is_running)

    def get_start_buttons(self, label: str = "Start") -> dict[str, Button]:
        """Returns Start, preceded by the current step of gripper activation if that is required."""
        can_start = not self.is_running and not self.get_validation_error()
        start_button = Button(label, self.start, can_start, is_primary=True)
        if not self._needs_activation():
            return {"start": start_button}
        if not self._is_confirming_activation:
            return {"activate": Button("Activate gripper…", self._request_activation), "start": start_button}
        return {
            "confirm": Button("Confirm activation", self._activate_gripper),
            "cancel": Button("Cancel", self._cancel_activation),
            "start": start_button,
        }

    def handle_click(self, observation: Observation, role: Any, tool: Any, coordinates: object) -> None:
        if self.is_running:
            self.stop(StatusMessage("stopped by a new click"))
        super().handle_click(observation, role, tool, coordinates)

    def close(self) -> None:
        self.loop.close()
        super().close()

    def _handle_event(self, event: ControlEvent) -> None:
        match event:
            case StatusChanged(status):
                self.status = status
            case RunEnded(status):
                self.handle_run_end(status)
            case IdleObservation(observation):
                self.tracker.submit_frame(observation)

    def _needs_activation(self) -> bool:
        """Only a robot whose gripper requires activation has `needs_activation` and `activate_gripper`."""
        return not self.is_running and getattr(self.robot, "needs_activation", False)

    def _request_activation(self) -> None:
        self._is_confirming_activation = True

    def _cancel_activation(self) -> None:
        self._is_confirming_activation = False

    def _activate_gripper(self) -> None:
        try:
            if not self.is_command_canceled:
                self.status = StatusMessage("activating the gripper")
                self.robot.activate_gripper()  # type: ignore[attr-defined]
                self.status = StatusMessage("the gripper is active", StatusKind.DONE)
        finally:
            self._cancel_activation()
