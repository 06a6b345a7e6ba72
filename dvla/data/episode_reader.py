"""Validates a dataset's episodes, copies their rows to a `DiskStore`, and hashes their contents.

Training runs and annotation files store these hashes, so their inputs and their order must not change.
"""

import hashlib
import json
import logging
from pathlib import Path

import numpy as np
import pyarrow as pa

from dvla.data import schema
from dvla.data.annotations import AnnotationReader, collect_prompt_groups
from dvla.data.column_mapping import SKIP_INVALID
from dvla.data.disk_cache import DiskStore
from dvla.data.episode import Episode
from dvla.data.image_sources import ImageIndexer, ImageSource, VideoFrames
from dvla.data.metadata import DatasetMetadata
from dvla.data.tables import TableReader, read_matrix
from dvla.errors import UserError

DIGEST_LENGTH = 16  # hexadecimal digits
MAX_LISTED_INDICES = 10  # in one warning
log = logging.getLogger(__name__)


def _compute_episode_digest(states: np.ndarray, actions: np.ndarray, base_images: ImageSource) -> str:
    """Includes the alignment, so that masks annotated on other frames of the same video do not match."""
    alignment_digest = base_images.alignment_digest if isinstance(base_images, VideoFrames) else b""
    return hashlib.sha256(states.tobytes() + actions.tobytes() + alignment_digest).hexdigest()[:DIGEST_LENGTH]


class EpisodeReader:
    """Reads the episodes of one dataset.

    Args:
        metadata: Of the LeRobot dataset.
        annotation_directory: The output of `run_robot.py annotate` for that dataset, or None.
        disk_store: Receives the rows and the video indices.
        cameras: The feature key of each camera.
        state_keys: The features to concatenate into the state.
        action_keys: The features to concatenate into the action.
        actions_per_row: The stored horizon of a sparse dataset, and 1 for any other.

    Attributes:
        content_hash: Of the states, actions, prompts and masks of the episodes returned so far.
        alternatives_hash: Of their alternative annotations.
    """

    def __init__(
        self,
        metadata: DatasetMetadata,
        annotation_directory: Path | None,
        disk_store: DiskStore,
        cameras: dict[str, str],
        state_keys: list[str],
        action_keys: list[str],
        actions_per_row: int,
    ) -> None:
        self._root = annotation_directory or metadata.root
        self._metadata = metadata
        self._disk_store = disk_store
        self._cameras = cameras
        self._state_keys = state_keys
        self._action_keys = action_keys
        self._actions_per_row = actions_per_row
        native_keys = [key for key in metadata.features if key.startswith(schema.NATIVE_PREFIX)]
        self._table_reader = TableReader(metadata, [*state_keys, *action_keys, "task_index", *native_keys])
        self._image_indexer = ImageIndexer(metadata, disk_store)
        self._annotation_reader = AnnotationReader(metadata, annotation_directory)
        self.content_hash = hashlib.sha256()
        self.alternatives_hash = hashlib.sha256()

    def read_episodes(self, skip_episodes: tuple[str, ...]) -> list[Episode]:
        """Returns the episodes in index order, except those in `skip_episodes` and those without task text.

        Raises UserError if none remains, or if one is invalid and `skip_episodes` lacks SKIP_INVALID.
        """
        episodes = []
        indices_without_task = []
        error_messages = {}
        for index in self._select_episodes(skip_episodes):
            try:
                episode = self._read_episode(index)
            except (UserError, pa.ArrowInvalid, UnicodeError) as error:  # pyarrow validates cells on conversion.
                message = f"episode {index} of {self._metadata.root} is invalid: {error}"
                if SKIP_INVALID not in skip_episodes:
                    raise UserError(f"{message}; to exclude such episodes, pass --skip-episodes invalid") from None
                error_messages[index] = message
                continue
            if episode is None:
                indices_without_task.append(index)
            else:
                episodes.append(episode)

        first_error_message = next(iter(error_messages.values()), "")
        if not episodes:
            reason = f"none has task text in {self._metadata.tasks_path}" if indices_without_task else "all are skipped"
            raise UserError(f"{self._root} has no usable episode: {first_error_message or reason}")
        self._warn_excluded(indices_without_task, "they have no task text")
        self._warn_excluded(list(error_messages), first_error_message)
        return episodes

    def _select_episodes(self, skip_episodes: tuple[str, ...]) -> list[int]:
        excluded_indices = set()
        for value in set(skip_episodes) - {SKIP_INVALID}:
            if not value.isdecimal() or int(value) not in self._metadata.episode_rows:
                raise UserError(
                    f"--skip-episodes {value} is neither an episode of {self._root} nor the word {SKIP_INVALID}"
                )
            excluded_indices.add(int(value))
        return [index for index in self._metadata.episode_rows if index not in excluded_indices]

    def _warn_excluded(self, indices: list[int], reason: str) -> None:
        if not indices:
            return
        index_list = ", ".join(map(str, indices[:MAX_LISTED_INDICES]))
        if len(indices) > MAX_LISTED_INDICES:
            index_list += ", ..."
        episode_count = len(self._metadata.episode_rows)
        log.warning(f"{self._root}: excluded {len(indices)} of {episode_count} episodes ({index_list}): {reason}")

    def _read_features(self, table: pa.Table, keys: list[str], path: Path) -> np.ndarray:
        """Returns the concatenated features `keys` as float32, (row count, total size). `path` is for messages."""
        matrices = []
        for key in keys:
            size = self._metadata.get_feature_size(key)
            try:
                values = read_matrix(table, key, size)
            except (UserError, pa.ArrowInvalid) as error:
                raise UserError(f"in {path}, {error}") from None
            if not np.isfinite(values).all():
                row, dimension = np.argwhere(~np.isfinite(values))[0]
                raise UserError(f"in {path}, {key}[{dimension}] is {values[row, dimension]} in frame {row}")
            matrices.append(values)
        return np.hstack(matrices)

    def _read_episode(self, index: int) -> Episode | None:
        """Returns None if the episode has no task text. Only an episode that is returned updates the hashes."""
        files = self._metadata.get_files(index)
        rows = self._table_reader.find_rows(files)
        table = self._table_reader.read_rows(rows)
        states = self._read_features(table, self._state_keys, rows.path)
        actions = self._read_features(table, self._action_keys, rows.path)
        image_sources = {
            camera: self._image_indexer.index_images(index, rows, table, key) for camera, key in self._cameras.items()
        }
        digest = _compute_episode_digest(states, actions, image_sources["base"])

        alternatives = []
        if schema.ALTERNATIVES_COLUMN in table.column_names:
            alternatives = table[schema.ALTERNATIVES_COLUMN].to_pylist()
        try:
            annotations = self._annotation_reader.read_annotations(index, table, digest)
            if not annotations:
                return None
            prompt_groups = collect_prompt_groups(annotations, alternatives)
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"its stored prompts or masks in {self._root} are malformed ({error!r:.80})") from None

        annotation_blobs = [json.dumps(annotation).encode() for annotation in annotations]
        alternative_blobs = [text.encode() for text in alternatives]
        self.content_hash.update(b"".join([digest.encode(), *annotation_blobs]))
        self.alternatives_hash.update(b"".join(alternative_blobs))
        return Episode(
            files=files._replace(table_path=rows.path),
            states=self._disk_store.append_array(states),
            actions=self._disk_store.append_array(actions),
            action_dim=actions.shape[1] // self._actions_per_row,
            annotations=self._disk_store.append_blobs(annotation_blobs),
            alternative_annotations=self._disk_store.append_blobs(alternative_blobs) if alternatives else None,
            modes=set.intersection(*(set(annotation.prompts) for annotation in annotations)),
            roles={role for role, encoded_masks in annotations[0].masks.items() if encoded_masks},
            prompt_groups=prompt_groups,
            digest=digest,
            image_sources=image_sources,
        )
