"""The page of `run_robot.py annotate`: adds masks and prompts to a LeRobot dataset, in a separate directory."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dvla.data import schema
from dvla.data.dataset import Dataset, Episode
from dvla.errors import UserError
from dvla.grounding import TrackedObject, Tracker
from dvla.robot.control.async_tracker import AsyncTracker, ObjectMask
from dvla.robot.control.status import StatusKind, StatusMessage
from dvla.robot.protocol import Observation
from dvla.ui.prompt_form import DEFAULT_VALUES, PROMPT_FIELDS, build_modes, get_field_values
from dvla.ui.session import ALL_ROLES, MAX_FIELD_LENGTH, Button, FormField, Session
from dvla.utils.file_io import MAX_JSON_BYTES, read_json, write_json
from dvla.utils.output_directory import lock_output_directory


@dataclass(eq=False)
class MaskTrack:
    """One object's role, and its run-length encoded mask in each frame of an episode."""

    role: str
    encoded_masks: list[str]


def parse_tracks(masks: Mapping[str, Sequence[str]], encoded_empty_mask: str) -> list[MaskTrack]:
    """Splits stored masks into one track for each object.

    Args:
        masks: For each role and frame, the encoded masks of that role's objects, separated by semicolons.
        encoded_empty_mask: Pads the frames that have fewer masks than others.
    """
    tracks = []
    for role, column in masks.items():
        masks_by_frame = [text.split(";") if text else [] for text in column]
        for encoded_masks in itertools.zip_longest(*masks_by_frame, fillvalue=encoded_empty_mask):
            tracks.append(MaskTrack(role, list(encoded_masks)))
    return tracks


def _serialize_tracks(tracks: Sequence[MaskTrack]) -> dict[str, list[str]]:
    """The inverse of `parse_tracks`."""
    masks = {}
    for role in ALL_ROLES:
        masks_by_object = [track.encoded_masks for track in tracks if track.role == role]
        if masks_by_object:
            masks[role] = [";".join(frame_masks) for frame_masks in zip(*masks_by_object, strict=True)]
    return masks


def _read_dataset_masks(episode: Episode) -> dict[str, list[str]]:
    """Returns the masks that the dataset itself stores, in the format of `parse_tracks`."""
    masks: dict[str, list[str]] = {}
    for frame_index in range(len(episode)):
        for role, text in episode.get_annotation(frame_index, 1).masks.items():
            masks.setdefault(role, []).append(text)
    return masks


@contextmanager
def open_annotation_directory(dataset: Dataset, output_directory: Path) -> Iterator[None]:
    """Locks `output_directory`. Raises UserError unless it is empty or holds earlier annotations of `dataset`."""
    if output_directory.resolve().is_relative_to(dataset.root.resolve()):
        raise UserError(f"--out ({output_directory}) must lie outside {dataset.root}, which is never changed")
    if "annotates" in dataset.provenance or dataset.stored_horizon:
        raise UserError(f"{dataset.root} has its masks already; pass a dataset that was recorded without them")
    provenance = {
        "version": schema.VERSION,
        "annotates": os.path.relpath(dataset.root.resolve(), output_directory.resolve()),
        "cameras": list(dataset.cameras.values()),
        "state": dataset.state_keys,
        "action": dataset.action_keys,
        "mirrored": dataset.episodes[0].is_mirrored,
    }
    with lock_output_directory(output_directory, schema.PROVENANCE_PATH, provenance):
        yield


class AnnotationSession(Session):
    """Annotates the episodes of `dataset`, and writes one file for each to `output_directory`.

    A click changes a mask in the displayed frame. Propagate tracks it forward, and a new object also backward.
    """

    title = "Annotate a dataset"

    def __init__(self, dataset: Dataset, output_directory: Path, tracker: Tracker) -> None:
        self._episodes = dataset.episodes
        self._image_shape = dataset.image_shape
        self._output_directory = output_directory
        self._encoded_empty_mask = schema.encode_masks([np.zeros(dataset.image_shape, bool)])
        self._saved_indices = {
            index for index in range(len(self._episodes)) if self._read_annotation(index).get("done")
        }
        self._last_saved_values: dict[str, str] = {}
        self._episode_index = 0  # Into `_episodes`, which omits the episodes that the dataset reader skips.
        self._frame_index = 0
        self._sequence_numbers = itertools.count(1)
        self._tracks: list[MaskTrack] = []
        self._clicks: list[list[Any]] = []
        self._tracks_by_object: dict[TrackedObject, MaskTrack] | None = None  # None until this frame is clicked.
        self._is_propagating = False
        self._propagation_masks: list[ObjectMask] = []
        self._display_frame(0)
        super().__init__(AsyncTracker(tracker, self._observation))
        self._open_episode(min(self._get_unsaved_indices(), default=0))

    @property
    def is_running(self) -> bool:
        return self._is_propagating

    def get_observation(self) -> Observation:
        return self._observation

    def get_masks(self) -> list[ObjectMask]:
        if self._is_propagating:
            return self._propagation_masks
        if self._tracks_by_object is not None:
            return super().get_masks()
        object_masks = []
        for track in self._tracks:
            # The command thread may be opening another episode, whose length differs.
            encoded_mask = track.encoded_masks[min(self._frame_index, len(track.encoded_masks) - 1)]
            status = "lost" if encoded_mask == self._encoded_empty_mask else "ok"
            object_masks.append(ObjectMask(track.role, status, np.zeros(0), encoded_mask))
        return object_masks

    def get_fields(self) -> dict[str, FormField]:
        episode_label = f"Episode {self._episode.files.episode_index}"
        if self._episode_index in self._saved_indices:
            episode_label += ", saved"
        return {
            "episode": FormField(episode_label, maximum=len(self._episodes) - 1),
            "frame": FormField(f"Frame {self._frame_index}", maximum=len(self._episode) - 1),
            **PROMPT_FIELDS,
        }

    def get_buttons(self) -> dict[str, Button]:
        is_idle = not self._is_propagating
        has_clicks = bool(self.tracker.history)
        can_save = is_idle and not self.get_validation_error()
        return {
            "clear": Button("Start over", self._clear_tracks, is_idle and (has_clicks or bool(self._tracks))),
            "propagate": Button("Propagate", self._propagate_clicks, is_idle and has_clicks),
            "copy": Button("Copy last VLI", self._copy_last_values, is_idle and bool(self._last_saved_values)),
            "save": Button("Save and next", self._save_episode, can_save, is_primary=True),
        }

    def get_extra_state(self) -> dict[str, Any]:
        progress = f"{len(self._saved_indices)} of {len(self._episodes)} episodes are done"
        return {"validation_error": self.get_validation_error(), "progress": progress}

    def validate_inputs(self) -> None:
        if self.tracker.history:
            raise UserError("propagate the clicks, or undo them")
        if not self._tracks:
            raise UserError("click the objects on any frame")
        self._build_modes()

    def handle_click(self, observation: Observation, role: Any, tool: Any, coordinates: object) -> None:
        if self._tracks_by_object is None:
            self._load_tracks_into_tracker()
        super().handle_click(observation, role, tool, coordinates)

    def set_field(self, name: str, value: object) -> None:
        if name == "episode":
            self._open_episode(self._parse_slider_value(name, value, len(self._episodes)))
        elif name == "frame":
            self._seek_frame(self._parse_slider_value(name, value, len(self._episode)))
        else:
            super().set_field(name, value)

    # Navigation

    @property
    def _episode(self) -> Episode:
        return self._episodes[self._episode_index]

    def _get_unsaved_indices(self) -> set[int]:
        return set(range(len(self._episodes))) - self._saved_indices

    def _parse_slider_value(self, name: str, value: object, count: int) -> int:
        if self.tracker.history:
            raise UserError("propagate the clicks, or undo them, before moving on")
        text = str(value)
        if not text.isdecimal() or len(text) > MAX_FIELD_LENGTH or int(text) >= count:
            raise UserError(f"there is no {name} {text:.30}; the range is 0 to {count - 1}")
        return int(text)

    def _open_episode(self, index: int) -> None:
        """Loads the episode's annotation, or else the masks and prompts that the dataset has. No value carries over."""
        episode = self._episodes[index]
        annotation = self._read_annotation(index)
        dataset_modes = episode.get_annotation(0, 1).prompts_by_mode
        if annotation:
            tracks = parse_tracks(annotation["masks"], self._encoded_empty_mask)
            values = DEFAULT_VALUES | {"li": dataset_modes["li"][0].prompt} | annotation["fields"]
        else:
            tracks = parse_tracks(_read_dataset_masks(episode), self._encoded_empty_mask)
            values = get_field_values(dataset_modes, [track.role for track in tracks])
        self._episode_index = index
        self._tracks = tracks
        self._clicks = annotation.get("clicks", [])
        self.field_values = values | {"episode": str(index)}
        self._seek_frame(0)
        self.item_version += 1

    def _display_frame(self, frame_index: int) -> None:
        self._frame_index = frame_index
        images = {camera: self._episode.read_image(camera, frame_index) for camera in self._episode.image_sources}
        self._observation = Observation(next(self._sequence_numbers), frame_index, images, np.zeros(0), captured={})

    def _seek_frame(self, frame_index: int) -> None:
        """Displays a frame, and discards the tracker's objects and clicks."""
        self._display_frame(frame_index)
        self.tracker.clear_objects(self._observation)
        self._tracks_by_object = None
        self.field_values["frame"] = str(frame_index)
        self.scene_version += 1

    # Masks

    def _load_tracks_into_tracker(self) -> None:
        role_masks = []
        for track in self._tracks:
            (mask,) = schema.decode_masks(track.encoded_masks[self._frame_index], self._image_shape)
            role_masks.append((track.role, mask))
        tracked_objects = self.tracker.add_objects(self._observation.images["base"], role_masks)
        self._tracks_by_object = dict(zip(tracked_objects, self._tracks, strict=True))

    def _clear_tracks(self) -> None:
        self._tracks = []
        self._clicks = []
        self._seek_frame(self._frame_index)

    def _propagate_clicks(self) -> None:
        self._propagation_masks = self.get_masks()
        self._is_propagating = True
        try:
            self._update_tracks()
        finally:
            self._is_propagating = False
        self._clicks += [[self._frame_index, *click] for click in self.tracker.clicks]
        self._seek_frame(self._frame_index)
        self._write_annotation(modes=None)
        self.status = StatusMessage(self._describe_empty_masks())

    def _update_tracks(self) -> None:
        """Tracks the clicked objects through the episode. If it is stopped, no track changes."""
        existing_tracks = self._tracks_by_object or {}
        clicked_objects = {entry.tracked_object for entry in self.tracker.history}
        new_objects = [key for key in self.tracker.snapshot if key not in existing_tracks]
        changed_objects = [key for key in self.tracker.snapshot if key in clicked_objects or key in new_objects]
        frame_count = len(self._episode)
        later_masks = self._track_objects(changed_objects, range(self._frame_index + 1, frame_count))
        earlier_masks = self._track_objects(new_objects, range(self._frame_index - 1, -1, -1))
        for tracked_object in changed_objects:
            track = existing_tracks.get(tracked_object)
            if track is None:
                track = MaskTrack(tracked_object.role, [self._encoded_empty_mask] * frame_count)
                self._tracks.append(track)
            masks_by_frame = later_masks[tracked_object] | earlier_masks.get(tracked_object, {})
            for frame_index, encoded_mask in masks_by_frame.items():
                track.encoded_masks[frame_index] = encoded_mask

    def _track_objects(self, objects: list[TrackedObject], frame_indices: range) -> dict[TrackedObject, dict[int, str]]:
        """Returns each object's encoded masks by frame index, for the current frame and `frame_indices`."""
        if not objects:
            return {}
        start_index = self._frame_index
        snapshot = {tracked_object: self.tracker.snapshot[tracked_object] for tracked_object in objects}
        encoded_masks = {key: {start_index: schema.encode_masks([state.mask])} for key, state in snapshot.items()}
        try:
            for object_masks in self.tracker.track_images(snapshot, self._play_frames(frame_indices)):
                self._propagation_masks = object_masks
                for tracked_object, object_mask in zip(objects, object_masks, strict=True):
                    encoded_masks[tracked_object][self._frame_index] = object_mask.encoded_mask
        finally:
            self._display_frame(start_index)
        return encoded_masks

    def _play_frames(self, frame_indices: range) -> Iterator[np.ndarray]:
        """Displays each frame and yields its base image. Raises UserError once Stop is pressed."""
        for frame_index in frame_indices:
            if self.is_command_canceled:
                raise UserError("stopped; nothing has changed")
            self._display_frame(frame_index)
            yield self._observation.images["base"]

    def _describe_empty_masks(self) -> str:
        masks_by_frame = zip(*(track.encoded_masks for track in self._tracks), strict=True)
        indices = [index for index, masks in enumerate(masks_by_frame) if self._encoded_empty_mask in masks]
        if not indices:
            return "every frame has its masks"
        return f"a mask is empty in {len(indices)} frames, from frame {indices[0]}"

    # Prompts

    def _build_modes(self) -> schema.PromptsByMode:
        mask_roles = [track.role for track in self._tracks if set(track.encoded_masks) != {self._encoded_empty_mask}]
        return build_modes(self.field_values, mask_roles)

    def _add_paraphrases(self, modes: schema.PromptsByMode) -> schema.PromptsByMode:
        """The page shows each mode's first prompt. If that is unchanged, the dataset's other prompts are retained."""
        mask_roles = {track.role for track in self._tracks}
        extended_modes = dict(modes)
        for mode, (original, *paraphrases) in self._episode.get_annotation(0, 1).prompts_by_mode.items():
            if mode not in modes:
                continue
            edited = modes[mode][0]
            if edited.prompt == original.prompt and set(edited.roles) == set(original.roles):
                extended_modes[mode] = modes[mode] + [spec for spec in paraphrases if set(spec.roles) <= mask_roles]
        return extended_modes

    def _copy_last_values(self) -> None:
        self.field_values |= self._last_saved_values
        self.item_version += 1

    # Storage

    def _get_annotation_path(self, index: int) -> Path:
        return self._output_directory / schema.ANNOTATION_PATH.format(self._episodes[index].files.episode_index)

    def _read_annotation(self, index: int) -> dict[str, Any]:
        """Returns {} if the episode has no annotation, or has changed since it was annotated."""
        path = self._get_annotation_path(index)
        annotation = read_json(path) if path.is_file() else {}
        return annotation if annotation.get("digest") == self._episodes[index].digest else {}

    def _write_annotation(self, modes: schema.PromptsByMode | None) -> None:
        """Without `modes`, it writes a draft, whose masks training ignores."""
        annotation = {
            "done": bool(modes),
            "digest": self._episode.digest,
            "modes": modes,
            "fields": {name: value for name, value in self.field_values.items() if name in PROMPT_FIELDS},
            "clicks": self._clicks,
            "masks": _serialize_tracks(self._tracks),
        }
        if len(json.dumps(annotation, indent=2)) >= MAX_JSON_BYTES:
            raise UserError(f"the episode's masks exceed {MAX_JSON_BYTES // 2**20} MiB; annotate fewer objects")
        write_json(self._get_annotation_path(self._episode_index), annotation)
        if modes:
            self._saved_indices.add(self._episode_index)
        else:
            self._saved_indices.discard(self._episode_index)

    def _save_episode(self) -> None:
        """Saves the episode, and opens the next unsaved one, wrapping around after the last."""
        self.validate_inputs()
        self._write_annotation(self._add_paraphrases(self._build_modes()))
        self._last_saved_values = {name: self.field_values[name] for name in PROMPT_FIELDS if name != "li"}
        unsaved_indices = self._get_unsaved_indices()
        if unsaved_indices:
            message = f"saved episode {self._episode.files.episode_index}"
            next_index = min(unsaved_indices, key=lambda index: (index - self._episode_index) % len(self._episodes))
        else:
            message = f"all done; train with --data {self._output_directory}"
            next_index = self._episode_index
        self.status = StatusMessage(message, StatusKind.DONE)
        self._open_episode(next_index)
