"""The controller that follows a GELLO leader arm, and the episode that it records."""

import json
import math
import threading
from typing import Any

import numpy as np

from dvla.data import schema
from dvla.data.background_encoder import BackgroundVideoEncoder, decode_frames
from dvla.data.writer import EpisodeData
from dvla.instruction import ROLES
from dvla.robot.control.async_tracker import AsyncTracker
from dvla.robot.devices.gello import GelloDevice
from dvla.robot.joints import JOINT_COUNT
from dvla.robot.protocol import Hold, Observation

ARM_JOINTS = slice(JOINT_COUNT)  # Of a state, an action or a GELLO command.
APPROACH_DURATION_S = 1.0  # The arm closes its initial offset from the leader over this time.
MAX_EPISODE_DURATION_S = 600.0
TIME_COLUMN = "deictic.time.{}"


class FrameSelector:
    """Selects observations at `step_hz` from a base camera that runs at `camera_hz`. No camera's frame repeats."""

    def __init__(self, step_hz: float, camera_hz: float) -> None:
        self._step_period_s = 1 / step_hz
        self._tolerance_s = 0.5 / camera_hz
        self._due_time = -math.inf
        self._capture_times: dict[str, float] = {}

    def select_frame(self, observation: Observation) -> bool:
        """Returns whether `observation` is the next step."""
        is_repeated = any(observation.captured[name] <= time for name, time in self._capture_times.items())
        if is_repeated or observation.time < self._due_time - self._tolerance_s:
            return False
        self._capture_times = observation.captured
        if self._due_time == -math.inf:
            self._due_time = observation.time
        self._due_time = max(self._due_time + self._step_period_s, observation.time + self._step_period_s / 2)
        return True


class TeleoperationRecorder:
    """Collects one demonstration in memory.

    Args:
        step_hz: The rate of the steps.
        initial_observation: Provides each camera's image shape.
        tracker: Its current objects and clicks become the episode's.
        start_time: The origin of the stored times, in seconds on the robot's clock.

    Attributes:
        rows: Each step's state, action and times, by column name.
        encoded_masks: Each object's mask, for each row that `compute_masks` has reached.
    """

    def __init__(
        self, step_hz: int, initial_observation: Observation, tracker: AsyncTracker, start_time: float
    ) -> None:
        self.step_hz = step_hz
        self.start_time = start_time
        self.rows: list[dict[str, Any]] = []
        self.encoded_masks: list[list[str]] = []
        self._tracker = tracker
        self._initial_snapshot = tracker.snapshot
        self._object_roles = [tracked_object.role for tracked_object in self._initial_snapshot]
        self._clicks = tracker.clicks
        self._image_shapes = {name: image.shape for name, image in initial_observation.images.items()}
        self._encoded_empty_mask = schema.encode_masks([np.zeros(self._image_shapes["base"][:2], bool)])
        self._encoder = BackgroundVideoEncoder(step_hz)
        self._lock = threading.Lock()  # A tick that is in progress at Stop may call `add_step` during `finish_videos`.
        self._is_finished = False

    def add_step(self, observation: Observation, action: np.ndarray, action_time: float) -> None:
        """Stores `observation` and the `action` (action_dim,) that followed it, unless the encoder's queue is full."""
        row: dict[str, Any] = {
            schema.STATE_COLUMN: np.float32(observation.state),
            schema.ACTION_COLUMN: np.float32(action),
        }
        times = observation.captured | {"action": action_time, "masks": observation.time}
        for name, time in times.items():
            row[TIME_COLUMN.format(name)] = time - self.start_time
        with self._lock:
            if not self._is_finished and self._encoder.add_frames(observation.images):
                self.rows.append(row)

    def count_dropped_steps(self) -> int:
        """Returns the number of steps between the first row and the last that have no row."""
        if not self.rows:
            return 0
        column = TIME_COLUMN.format("base")
        duration_s = self.rows[-1][column] - self.rows[0][column]
        step_count = round(duration_s * self.step_hz) + 1
        return int(max(step_count - len(self.rows), 0))

    def get_mask_roles(self) -> list[str]:
        """Returns the role of each object, except those that `compute_masks` found in no frame."""
        encoded_masks = self.encoded_masks
        if not self.rows or len(encoded_masks) != len(self.rows):
            return self._object_roles
        roles = []
        for index, role in enumerate(self._object_roles):
            if any(row_masks[index] != self._encoded_empty_mask for row_masks in encoded_masks):
                roles.append(role)
        return roles

    def finish_videos(self) -> dict[str, bytes]:
        """Ends the recording, and returns each camera's MP4 file. It may be called repeatedly."""
        with self._lock:
            self._is_finished = True
        return self._encoder.finish()

    def compute_masks(self) -> None:
        """Tracks the objects through every stored frame. The live tracker skips frames, so its masks are not stored."""
        video = self.finish_videos()["base"]
        if len(self.encoded_masks) == len(self.rows):
            return
        if not self._initial_snapshot:
            self.encoded_masks = [[] for _ in self.rows]
            return
        self.encoded_masks = []
        for object_masks in self._tracker.track_images(self._initial_snapshot, decode_frames(video)):
            self.encoded_masks.append([object_mask.encoded_mask for object_mask in object_masks])

    def build_episode(self, modes: schema.PromptsByMode, fault: str) -> EpisodeData:
        """Returns the episode with the prompts `modes`, and `fault` in its notes. Call `compute_masks` first."""
        columns = {}
        for name in self.rows[0]:
            columns[name] = [row[name] for row in self.rows]
        for role in (*ROLES, "robot"):
            columns[schema.MASK_COLUMN.format(role)] = self._build_mask_column(role)
        columns[schema.MODES_COLUMN] = [json.dumps(modes)] * len(self.rows)
        padding = [""] * (len(self.rows) - 1)
        notes = {"dropped": self.count_dropped_steps(), "fault": fault}
        columns["deictic.clicks"] = [json.dumps(self._clicks), *padding]
        columns["deictic.notes"] = [json.dumps(notes), *padding]
        return EpisodeData.from_lists(modes["li"][0].prompt, columns, self.finish_videos(), self._image_shapes)

    def _build_mask_column(self, role: str) -> list[str]:
        indices = [index for index, object_role in enumerate(self._object_roles) if object_role == role]
        column = []
        for row_masks in self.encoded_masks:
            column.append(";".join(row_masks[index] for index in indices))
        return column


class TeleoperationController:
    """Sends the leader's pose at each new camera frame, and records that observation with that action.

    Args:
        gello: The leader arm.
        tracker: Follows the objects for the live view.
        initial_observation: The robot at the start of the run.
        start_time: The start of the run, in seconds on the robot's clock.
        step_hz: The rate of the actions.
        camera_hz: The frame rate of the base camera.
    """

    def __init__(
        self,
        gello: GelloDevice,
        tracker: AsyncTracker,
        initial_observation: Observation,
        start_time: float,
        step_hz: int,
        camera_hz: float,
    ) -> None:
        joint_angles = initial_observation.state[ARM_JOINTS]
        self._gello = gello
        self._tracker = tracker
        self._frame_selector = FrameSelector(step_hz, camera_hz)
        self._wrap_offsets = gello.compute_wrap_offsets(joint_angles)
        self._initial_offsets = joint_angles - gello.get_command()[ARM_JOINTS] - self._wrap_offsets
        self.recorder = TeleoperationRecorder(step_hz, initial_observation, tracker, start_time)

    def __call__(self, observation: Observation, now: float) -> np.ndarray | None:
        """Returns the leader's pose as an action (7,), or None between camera frames."""
        elapsed_s = now - self.recorder.start_time
        if elapsed_s > MAX_EPISODE_DURATION_S:
            raise Hold(f"the episode has reached the maximum duration of {MAX_EPISODE_DURATION_S / 60:.0f} minutes")
        if not self._frame_selector.select_frame(observation):
            return None
        self._tracker.submit_frame(observation)
        offset_weight = max(1 - elapsed_s / APPROACH_DURATION_S, 0)
        action = self._gello.get_command()
        action[ARM_JOINTS] += self._wrap_offsets + self._initial_offsets * offset_weight
        self.recorder.add_step(observation, action, now)
        return action
