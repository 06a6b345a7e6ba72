"""One validated episode, with random access to its states, actions, annotations and images."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dvla.data.annotations import PromptGroup, StoredAnnotation, parse_prompts
from dvla.data.disk_cache import DiskArray, DiskBlobList
from dvla.data.image_sources import ImageSource
from dvla.data.metadata import EpisodeFiles
from dvla.data.schema import PromptsByMode
from dvla.errors import UserError
from dvla.instruction import ROLES


class FrameAnnotation(NamedTuple):
    """The instruction and the actions of one task at one frame."""

    prompts_by_mode: PromptsByMode
    masks: dict[str, str]  # run-length encoded, by role
    actions: np.ndarray  # (horizon, action_dim), in robot units


@dataclass
class Episode:
    """Handles to an episode's data, which stays on disk. Its length is its frame count."""

    files: EpisodeFiles
    states: DiskArray  # (frame count, state_dim)
    actions: DiskArray  # (frame count, action_dim); in a sparse dataset, each row is a flattened action chunk
    action_dim: int
    annotations: DiskBlobList  # a `StoredAnnotation` for each frame, as JSON
    alternative_annotations: DiskBlobList | None  # the cells of the alternatives column, if there is one
    modes: set[str]  # for which every frame has a prompt
    roles: set[str]  # for which the first frame has a mask, including "robot"
    prompt_groups: frozenset[PromptGroup]  # of all frames and their alternatives
    digest: str  # a hash of the states, the actions and the base camera's frame alignment; annotation files store it
    image_sources: dict[str, ImageSource]  # by camera
    is_mirrored: bool = False  # whether the stored images are flipped left to right

    def __len__(self) -> int:
        return self.files.frame_count

    def get_action_chunks(self, horizon: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns the chunk that begins at each frame from `start` to `stop`, (frame count, horizon, action_dim).

        Past the end of the episode, the last action repeats.
        """
        if stop is None:
            stop = len(self)
        stored_horizon = self.actions.shape[1] // self.action_dim
        if stored_horizon > 1:
            return self.actions.read(start, stop).reshape(-1, stored_horizon, self.action_dim)[:, :horizon]
        actions = self.actions.read(start, stop + horizon)
        indices = np.arange(stop - start)[:, None] + np.arange(horizon)
        return actions[np.minimum(indices, len(actions) - 1)]

    def _read_stored_annotation(self, frame_index: int) -> StoredAnnotation:
        return StoredAnnotation(*json.loads(self.annotations.read(frame_index)))

    def get_annotation(self, frame_index: int, horizon: int) -> FrameAnnotation:
        """Returns the demonstrated task at `frame_index`, with the next `horizon` actions."""
        stored = self._read_stored_annotation(frame_index)
        actions = self.get_action_chunks(horizon, frame_index, frame_index + 1)[0]
        return FrameAnnotation(parse_prompts(stored.prompts), stored.masks, actions)

    def get_alternatives(self, frame_index: int, horizon: int) -> list[FrameAnnotation]:
        """Returns the other tasks that `train.py demos --relabel` stored for `frame_index`, with `horizon` actions."""
        if self.alternative_annotations is None:
            return []
        frame_masks = self._read_stored_annotation(frame_index).masks
        annotations = []
        for alternative in json.loads(self.alternative_annotations.read(frame_index)):
            masks = frame_masks | {role: alternative[role] for role in ROLES if role in alternative}
            try:
                actions = np.array(alternative["actions"][:horizon], np.float32)
            except ValueError as error:
                raise self._build_read_error(f"an alternative has malformed actions ({error})") from None
            annotations.append(FrameAnnotation(parse_prompts(alternative["modes"]), masks, actions))
        return annotations

    def read_image(self, camera: str, frame_index: int, use_cache: bool = True) -> np.ndarray:
        """Returns the unmirrored image, (height, width, 3) uint8. Without `use_cache`, nothing is written to disk."""
        try:
            image = self.image_sources[camera].read_image(frame_index, use_cache)
        except (UserError, OSError) as error:
            raise self._build_read_error(str(error)) from None
        return image[:, ::-1] if self.is_mirrored else image

    def _build_read_error(self, reason: str) -> UserError:
        index = self.files.episode_index
        return UserError(f"cannot read episode {index}: {reason}; to exclude it, pass --skip-episodes {index}")
