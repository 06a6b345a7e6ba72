"""Opens a dataset: one that dvla recorded (native), another tool's (external), or an annotation directory of either."""

import hashlib
import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from dvla.data import schema
from dvla.data.column_mapping import SKIP_INVALID as SKIP_INVALID
from dvla.data.column_mapping import ColumnMapping, find_cameras, find_numeric_columns, restrict_overrides
from dvla.data.disk_cache import DiskStore
from dvla.data.embodiment_inference import infer_embodiment
from dvla.data.episode import Episode
from dvla.data.episode_reader import DIGEST_LENGTH, EpisodeReader
from dvla.data.metadata import DatasetMetadata, parse_integer
from dvla.data.provenance import read_provenance, read_servo_settings
from dvla.embodiment import Embodiment
from dvla.errors import UserError

MAX_INSPECTED_EPISODES = 20  # from whose states and actions the embodiment is inferred
log = logging.getLogger(__name__)


class Dataset:
    """Validates every row and indexes every video once. Its length is its frame count.

    Args:
        root: A LeRobot dataset, or the output directory of `run_robot.py annotate`.
        cache_directory: Selects the file system of the temporary file for the rows. It need not exist.
        overrides: The user's flags.
        shares_overrides: Whether `overrides` also describes an external dataset in the same run.

    Attributes:
        provenance: The contents of meta/deictic.json; empty for an external dataset.
        metadata: Of the LeRobot dataset, which for an annotation directory is the annotated one.
        cameras: The feature key of each camera.
        state_keys: The feature keys that are concatenated into the state.
        action_keys: The feature keys that are concatenated into the action.
        stored_horizon: The number of actions per row of a sparse dataset (`train.py demos --every`), else None.
        episodes: In index order, without the excluded ones.
        content_hash: The SHA-256 of the states, actions, prompts and masks.
        embodiment: The robot, without normalization statistics.
        image_shape: (height, width) of the base camera and of the masks.
    """

    def __init__(
        self,
        root: Path,
        cache_directory: Path,
        overrides: ColumnMapping = ColumnMapping(),  # noqa: B008
        shares_overrides: bool = False,
    ) -> None:
        self.root = root
        self.disk_store = DiskStore(cache_directory)
        self.provenance = read_provenance(root)
        self._is_annotation = "annotates" in self.provenance
        lerobot_root = (root / self.provenance["annotates"]).resolve() if self._is_annotation else root
        self.metadata = DatasetMetadata(lerobot_root)

        overrides = self._resolve_overrides(overrides, shares_overrides)
        self.cameras = self._select_cameras(overrides.cameras)
        self.state_keys = find_numeric_columns(self.metadata, "state", overrides.state)
        self.action_keys = find_numeric_columns(self.metadata, "action", overrides.action)
        self.stored_horizon = self._get_stored_horizon()

        self.metadata.validate_episode_count()
        reader = EpisodeReader(
            self.metadata,
            annotation_directory=root if self._is_annotation else None,
            disk_store=self.disk_store,
            cameras=self.cameras,
            state_keys=self.state_keys,
            action_keys=self.action_keys,
            actions_per_row=self.stored_horizon or 1,
        )
        self.episodes: list[Episode] = reader.read_episodes(overrides.skip_episodes)
        self.content_hash = reader.content_hash
        self._alternatives_digest = reader.alternatives_hash.digest()

        self.embodiment = self._infer_embodiment(overrides)
        self.image_shape = self.embodiment.camera_shapes[0][1:]
        is_mirrored = overrides.mirrored
        if is_mirrored is None:
            is_mirrored = self.embodiment.name == "libero"
        for episode in self.episodes:
            episode.is_mirrored = is_mirrored
        if not self.provenance:
            self._log_inferred_settings(is_mirrored)

    def __len__(self) -> int:
        return sum(map(len, self.episodes))

    @cached_property
    def image_fingerprint(self) -> str:
        """A hash of what `content_hash` omits: the images, the alternatives and the frame rate.

        It does not depend on paths or modification times. Training runs store it, so its inputs must not change.
        """
        digest = hashlib.sha256(self._alternatives_digest + str(self.metadata.fps).encode())
        for episode in self.episodes:
            for image_source in episode.image_sources.values():
                digest.update(image_source.compute_fingerprint())
        return digest.hexdigest()[:DIGEST_LENGTH]

    def _resolve_overrides(self, overrides: ColumnMapping, shares_overrides: bool) -> ColumnMapping:
        """Fills the unset overrides from meta/deictic.json."""
        if not self.provenance:
            return overrides
        if shares_overrides:
            overrides = restrict_overrides(self.metadata, overrides)
        is_mirrored = self.provenance.get("mirrored", False)
        if overrides.mirrored not in (None, is_mirrored):
            raise UserError(f"the masks in {self.root} require --mirrored {is_mirrored}; omit --mirrored")
        return replace(
            overrides,
            cameras=overrides.cameras or tuple(self.provenance.get("cameras", ())),
            state=overrides.state or tuple(self.provenance.get("state", ())),
            action=overrides.action or tuple(self.provenance.get("action", ())),
            embodiment=overrides.embodiment or read_provenance(self.metadata.root).get("embodiment"),
            mirrored=is_mirrored,
        )

    def _select_cameras(self, requested_names: tuple[str, ...]) -> dict[str, str]:
        is_native = bool(self.provenance) and not self._is_annotation
        cameras = find_cameras(self.metadata, requested_names, is_native)
        if self._is_annotation:
            annotated_key = self.provenance["cameras"][0]
            if cameras["base"] != annotated_key:
                raise UserError(f"the masks in {self.root} belong to {annotated_key}; pass it first in --cameras")
        return cameras

    def _get_stored_horizon(self) -> int | None:
        if self.action_keys != [schema.CHUNK_COLUMN]:
            if schema.CHUNK_COLUMN in self.metadata.features:
                raise UserError(f"{self.root} was recorded with --every, so --action must be {schema.CHUNK_COLUMN}")
            return None
        name = f"horizon in {self.root / schema.PROVENANCE_PATH}"
        horizon = parse_integer(self.provenance.get("horizon"), name, minimum=1)
        size = self.metadata.get_feature_size(schema.CHUNK_COLUMN)
        if size % horizon:
            raise UserError(f"{name} is {horizon}, which does not divide the {size} values of {schema.CHUNK_COLUMN}")
        return horizon

    def _infer_embodiment(self, overrides: ColumnMapping) -> Embodiment:
        stride = len(self.episodes) // MAX_INSPECTED_EPISODES + 1
        inspected_episodes = self.episodes[::stride]
        states = np.concatenate([episode.states.read() for episode in inspected_episodes])
        actions = np.concatenate([episode.get_action_chunks(1)[:, 0] for episode in inspected_episodes])
        camera_shapes = []
        for camera in self.cameras:
            height, width, _ = self.episodes[0].read_image(camera, 0, use_cache=False).shape
            camera_shapes.append((camera, height, width))
        return replace(
            infer_embodiment(self.metadata, overrides, tuple(self.cameras), states, actions),
            camera_shapes=tuple(camera_shapes),
            servo_settings=read_servo_settings(self.metadata.root),
        )

    def _log_inferred_settings(self, is_mirrored: bool) -> None:
        camera_list = ", ".join(f"{camera} = {key}" for camera, key in self.cameras.items())
        camera_label = "mirrored cameras" if is_mirrored else "cameras"
        log.info(f"{self.root}: a {self.embodiment.name} robot, with the {camera_label} {camera_list}")
