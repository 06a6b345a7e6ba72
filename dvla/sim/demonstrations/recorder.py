"""Collects the frames of a simulated scene as one episode of a dataset."""

import itertools
import json
from typing import Any

import numpy as np

from dvla.data import schema
from dvla.data.video import encode_video
from dvla.data.writer import EpisodeData
from dvla.errors import UserError
from dvla.sim.libero.environment import CONTROL_HZ
from dvla.sim.libero.sensors import CAMERAS, ROBOT, SceneSensors
from dvla.sim.libero.task_catalog import Task


def encode_role_masks(roles: dict[str, tuple[str, ...]], masks: dict[str, np.ndarray]) -> dict[str, str]:
    """Returns the encoded masks of each role. `roles` gives the instance names, which are keys of `masks`."""
    return {role: schema.encode_masks([masks[name] for name in names]) for role, names in roles.items()}


class SceneRecorder:
    """Records frames of `scene`, annotated with the prompts and the masks of `task`."""

    def __init__(self, scene: SceneSensors, task: Task) -> None:
        self.scene = scene
        self.task = task
        self.rows: list[dict[str, Any]] = []
        self.images: dict[str, list[np.ndarray]] = {camera: [] for camera in CAMERAS}

    def add_frame(self, action_columns: dict[str, Any], masks: dict[str, np.ndarray] | None = None) -> None:
        """Records the current images, masks and state.

        Args:
            action_columns: The frame's other values, by column name.
            masks: The masks of the task's instances and of ROBOT, if they are already rendered.
        """
        roles = self.task.roles | {"robot": (ROBOT,)}
        if masks is None:
            masks = self.scene.render_masks(itertools.chain(*roles.values()))
        row = {schema.STATE_COLUMN: self.scene.get_state(), schema.MODES_COLUMN: json.dumps(self.task.prompts_by_mode)}
        for role, encoded_masks in encode_role_masks(roles, masks).items():
            row[schema.MASK_COLUMN.format(role)] = encoded_masks
        self.rows.append(row | action_columns)
        for camera, image in self.scene.render_images().items():
            self.images[camera].append(image)

    def build_episode(self) -> EpisodeData:
        """Encodes the recorded frames. Raises UserError if there are none."""
        if not self.rows:
            raise UserError("the episode has no frames")
        columns = {}
        for name in self.rows[0]:
            columns[name] = [row[name] for row in self.rows]
        videos = {camera: encode_video(images, CONTROL_HZ) for camera, images in self.images.items()}
        shapes = {camera: images[0].shape for camera, images in self.images.items()}
        return EpisodeData.from_lists(self.task.prompts_by_mode["li"][0].prompt, columns, videos, shapes)
