"""Maps each row of an episode to its image, which is a video frame or a cell of a Parquet column."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dvla.data.alignment import align_frames
from dvla.data.disk_cache import DiskArray, DiskStore
from dvla.data.image_column import ImageColumn
from dvla.data.metadata import DatasetMetadata
from dvla.data.tables import RowRange, read_scalars
from dvla.data.video import VideoReader
from dvla.errors import UserError


class VideoFrames(NamedTuple):
    """One episode's images from one camera, stored in a video."""

    video: VideoReader
    frame_indices: DiskArray  # (row count, 1): each row's frame in `video`
    alignment_digest: bytes  # a hash of the indices relative to the episode's segment; empty if they count up from 0

    def read_image(self, frame_index: int, use_cache: bool) -> np.ndarray:
        """Returns the image of the episode's row `frame_index`. Videos have no cache."""
        return self.video.read_frame(self.frame_indices.read(frame_index, frame_index + 1).item())

    def compute_fingerprint(self) -> bytes:
        """Returns bytes that change with the video or with the selected frames."""
        return self.video.fingerprint + self.frame_indices.read().tobytes()


class EmbeddedFrames(NamedTuple):
    """One episode's images from one camera, stored in a Parquet column."""

    column: ImageColumn
    first_row: int

    def read_image(self, frame_index: int, use_cache: bool) -> np.ndarray:
        """Returns the image of the episode's row `frame_index`."""
        return self.column.read_image(self.first_row + frame_index, use_cache)

    def compute_fingerprint(self) -> bytes:
        """Returns bytes that change with the column or with the episode's position in it."""
        return self.column.fingerprint + str(self.first_row).encode()


type ImageSource = VideoFrames | EmbeddedFrames


def _read_timestamps(table: pa.Table, fps: float) -> np.ndarray:
    """Returns each row's time in seconds: from `timestamp`, else from `frame_index`, else from its position."""
    if "timestamp" in table.column_names:
        return read_scalars(table, "timestamp")
    if "frame_index" in table.column_names:
        return read_scalars(table, "frame_index") / fps
    return np.arange(len(table)) / fps


class ImageIndexer:
    """Creates the image sources of a dataset's episodes. A file that several episodes share is indexed once."""

    def __init__(self, metadata: DatasetMetadata, disk_store: DiskStore) -> None:
        self._metadata = metadata
        self._disk_store = disk_store
        self._videos: dict[Path, VideoReader] = {}
        self._columns: dict[tuple[Path, str], ImageColumn] = {}

    def index_images(self, episode_index: int, rows: RowRange, table: pa.Table, key: str) -> ImageSource:
        """Returns one episode's images from one camera. Raises UserError if a row has none.

        Args:
            episode_index: The episode's index in the dataset.
            rows: The location of the episode's rows.
            table: The contents of those rows.
            key: The camera's feature key.
        """
        if self._metadata.features[key]["dtype"] == "video":
            return self._index_video_frames(episode_index, table, key)
        return self._index_embedded_frames(rows, key)

    def _index_embedded_frames(self, rows: RowRange, key: str) -> EmbeddedFrames:
        if (rows.path, key) not in self._columns:
            self._columns[rows.path, key] = ImageColumn(self._metadata.root, rows.path, key)
        column = self._columns[rows.path, key]
        for row in column.missing_rows:
            frame_index = row - rows.start
            if 0 <= frame_index < rows.row_count:
                raise UserError(f"in {rows.path}, the image {key} is missing in frame {frame_index}")
        return EmbeddedFrames(column, rows.start)

    def _index_video_frames(self, episode_index: int, table: pa.Table, key: str) -> VideoFrames:
        segment = self._metadata.get_video_segment(episode_index, key)
        if segment.path not in self._videos:
            self._videos[segment.path] = VideoReader(segment.path, self._disk_store)
        video = self._videos[segment.path]
        timestamps = _read_timestamps(table, self._metadata.fps)
        first_frame, offsets = align_frames(video, segment, timestamps, self._metadata.fps)
        is_consecutive = np.array_equal(offsets, np.arange(len(table)))
        alignment_digest = b"" if is_consecutive else hashlib.sha256(offsets.tobytes()).digest()
        return VideoFrames(video, self._disk_store.append_array(first_frame + offsets[:, None]), alignment_digest)
