"""Appends episodes to a LeRobot v3.0 dataset.

Each episode has its own files. It is committed by the last write, which updates `total_episodes` in meta/info.json.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dvla.data import schema
from dvla.data.metadata import V3_PATH_TEMPLATES
from dvla.errors import UserError
from dvla.utils.file_io import atomic_write, read_json, write_json

type Column = np.ndarray | list[str]  # one row per frame

FILES_PER_CHUNK = 1000
DATA_TEMPLATE = V3_PATH_TEMPLATES["data_path"]
VIDEO_TEMPLATE = V3_PATH_TEMPLATES["video_path"]
EPISODES_TEMPLATE = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
# LeRobot reads the tasks through pandas, and expects their text to be the index.
TASKS_PANDAS_METADATA = {
    "index_columns": ["task"],
    "columns": [
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ],
    "column_indexes": [],
}


@dataclass
class EpisodeData:
    """The contents of an episode to append."""

    task: str
    columns: dict[str, Column]  # by feature key; the writer adds the timestamps and the indices
    videos: dict[str, bytes]  # an MP4 file for each camera
    image_shapes: dict[str, tuple[int, ...]]  # (height, width, 3) for each camera

    @classmethod
    def from_lists(
        cls,
        task: str,
        columns: dict[str, list[Any]],
        videos: dict[str, bytes],
        image_shapes: dict[str, tuple[int, ...]],
    ) -> Self:
        """Creates an episode from lists of per-frame values. Every column but those of strings becomes an array."""
        converted_columns: dict[str, Column] = {}
        for key, values in columns.items():
            converted_columns[key] = values if isinstance(values[0], str) else np.array(values)
        return cls(task, converted_columns, videos, image_shapes)


def _get_file_indices(episode_index: int) -> dict[str, int]:
    chunk_index, file_index = divmod(episode_index, FILES_PER_CHUNK)
    return {"chunk_index": chunk_index, "file_index": file_index}


def _describe_column(values: Column) -> dict[str, Any]:
    """Returns the column's entry in the `features` of meta/info.json."""
    if isinstance(values, list):
        return {"dtype": "string", "shape": [1], "names": None}
    return {"dtype": str(values.dtype), "shape": values.shape[1:] or [1], "names": None}


def _describe_video(image_shape: tuple[int, ...], fps: int) -> dict[str, Any]:
    """Returns a camera's entry in the `features` of meta/info.json."""
    info = {
        "video.height": image_shape[0],
        "video.width": image_shape[1],
        "video.channels": 3,
        "video.codec": "h264",
        "video.pix_fmt": "yuv420p",
        "video.fps": fps,
        "has_audio": False,
    }
    return {"dtype": "video", "shape": image_shape, "names": ["height", "width", "channels"], "info": info}


def _to_arrow_array(values: Column) -> pa.Array:
    if isinstance(values, list) or values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _read_table(path: Path) -> pa.Table:
    try:
        return pq.read_table(path)
    except pa.ArrowInvalid:
        raise UserError(f"{path} is corrupt; restore it from a copy") from None


def _write_table(path: Path, table: pa.Table) -> None:
    with atomic_write(path) as temporary_path:
        pq.write_table(table, temporary_path)


def _summarize_values(values: np.ndarray) -> np.ndarray:
    """Reduces (frame count, size) to (4, size): the minimum, the maximum, the sum and the sum of squares."""
    return np.stack([values.min(0), values.max(0), values.sum(0), (values * values).sum(0)])


def _compute_statistics(episode_summaries: list[np.ndarray], frame_count: int) -> dict[str, list[float]]:
    """Combines the results of `_summarize_values` into a feature's entry in meta/stats.json."""
    minima, maxima, sums, square_sums = np.stack(episode_summaries, 1)
    mean = sums.sum(0) / frame_count
    variance = np.maximum(square_sums.sum(0) / frame_count - mean**2, 0)
    return {
        "min": minima.min(0).tolist(),
        "max": maxima.max(0).tolist(),
        "mean": mean.tolist(),
        "std": np.sqrt(variance).tolist(),
        "count": [frame_count],
    }


class DatasetWriter:
    """Creates a dataset, or continues the one in `root`.

    Args:
        root: The dataset's directory.
        robot_type: Stored in meta/info.json.
        fps: The frame rate in Hz.

    Attributes:
        episode_count: Includes the episodes that existed before.
        frame_count: Of all those episodes.
    """

    def __init__(self, root: Path, robot_type: str, fps: int) -> None:
        self.root = root
        self.robot_type = robot_type
        self.fps = fps
        self.episode_count = 0
        self.frame_count = 0
        self._tasks: list[str] = []
        self._episode_summaries: dict[str, list[np.ndarray]] = defaultdict(list)  # by feature key
        if (root / schema.INFO_PATH).exists():
            for episode_index in range(read_json(root / schema.INFO_PATH)["total_episodes"]):
                episode_row = _read_table(self._get_path(EPISODES_TEMPLATE, episode_index)).to_pylist()[0]
                table = _read_table(self._get_path(DATA_TEMPLATE, episode_index))
                self._update_totals(episode_row["tasks"][0], table)
        # An interrupted append leaves one uncommitted episode, which the next append replaces.
        if self._get_path(EPISODES_TEMPLATE, self.episode_count + 1).exists():
            raise UserError(
                f"{root} contains more than the {self.episode_count} episodes that meta/info.json counts, and "
                "recording would overwrite them; correct total_episodes"
            )

    def append(self, episode: EpisodeData) -> None:
        """Writes `episode` and commits it."""
        episode_index = self.episode_count
        length = len(episode.columns[schema.STATE_COLUMN])
        columns = episode.columns | self._build_index_columns(episode.task, length)
        features = {key: _describe_column(values) for key, values in columns.items()}
        video_keys = []
        for camera, video in episode.videos.items():
            key = schema.IMAGE_COLUMN.format(camera)
            video_keys.append(key)
            features[key] = _describe_video(episode.image_shapes[camera], self.fps)
            with atomic_write(self._get_path(VIDEO_TEMPLATE, episode_index, key)) as temporary_path:
                temporary_path.write_bytes(video)
        table = pa.table({key: _to_arrow_array(values) for key, values in columns.items()})
        _write_table(self._get_path(DATA_TEMPLATE, episode_index), table)
        episode_row = self._build_episode_row(episode.task, length, video_keys)
        _write_table(self._get_path(EPISODES_TEMPLATE, episode_index), pa.Table.from_pylist([episode_row]))
        self._update_totals(episode.task, table)
        self._write_tasks()
        self._write_statistics(video_keys)
        self._write_info(features)

    def _get_path(self, template: str, episode_index: int, video_key: str = "") -> Path:
        return self.root / template.format(video_key=video_key, **_get_file_indices(episode_index))

    def _build_index_columns(self, task: str, length: int) -> dict[str, Column]:
        """Returns the columns that LeRobot requires, for the next episode."""
        frame_indices = np.arange(length)
        task_index = self._tasks.index(task) if task in self._tasks else len(self._tasks)
        return {
            "timestamp": (frame_indices / self.fps).astype(np.float32),
            "frame_index": frame_indices,
            "episode_index": np.full(length, self.episode_count),
            "index": self.frame_count + frame_indices,
            "task_index": np.full(length, task_index),
        }

    def _build_episode_row(self, task: str, length: int, video_keys: list[str]) -> dict[str, Any]:
        """Returns the next episode's row in meta/episodes."""
        row = {
            "episode_index": self.episode_count,
            "tasks": [task],
            "length": length,
            "dataset_from_index": self.frame_count,
            "dataset_to_index": self.frame_count + length,
        }
        file_indices = _get_file_indices(self.episode_count)
        for prefix in ("data", "meta/episodes"):
            row |= {f"{prefix}/{name}": value for name, value in file_indices.items()}
        video_segment = file_indices | {"from_timestamp": 0.0, "to_timestamp": length / self.fps}
        for key in video_keys:
            row |= {f"videos/{key}/{name}": value for name, value in video_segment.items()}
        return row

    def _update_totals(self, task: str, table: pa.Table) -> None:
        self.episode_count += 1
        self.frame_count += len(table)
        if task not in self._tasks:
            self._tasks.append(task)
        for key in (schema.STATE_COLUMN, schema.ACTION_COLUMN):
            if key in table.column_names:
                self._episode_summaries[key].append(_summarize_values(np.array(table[key].to_pylist())))

    def _write_tasks(self) -> None:
        columns = {"task_index": range(len(self._tasks)), "task": self._tasks}
        table = pa.table(columns, metadata={"pandas": json.dumps(TASKS_PANDAS_METADATA)})
        _write_table(self.root / "meta/tasks.parquet", table)

    def _write_statistics(self, video_keys: list[str]) -> None:
        statistics = {
            key: _compute_statistics(summaries, self.frame_count) for key, summaries in self._episode_summaries.items()
        }
        for key in video_keys:  # LeRobot's trainer requires an entry, which it fills with ImageNet's statistics.
            statistics[key] = {"count": [self.frame_count]}
        write_json(self.root / "meta/stats.json", statistics)

    def _write_info(self, features: dict[str, Any]) -> None:
        info = {
            "codebase_version": "v3.0",
            "robot_type": self.robot_type,
            "fps": self.fps,
            "features": features,
            "total_episodes": self.episode_count,
            "total_frames": self.frame_count,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "data_path": DATA_TEMPLATE,
            "video_path": VIDEO_TEMPLATE,
            "splits": {"train": f"0:{self.episode_count}"},
        }
        write_json(self.root / schema.INFO_PATH, info)
