"""The validated metadata of a LeRobot dataset of version 2.0, 2.1 or 3.0: features, tasks and each episode's files."""

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dvla.data import schema
from dvla.errors import UserError
from dvla.utils.file_io import read_json, read_jsonl

MIN_FPS = 0.01
MAX_FPS = 10_000
MAX_INTEGER = 2**53  # A float64 represents every integer up to this one.
MIN_START_S = -0.001  # `from_timestamp` can be negative by a rounding error.
DEFAULT_CHUNK_SIZE = 1000
V2_PATH_TEMPLATES = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3_PATH_TEMPLATES = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


class EpisodeFiles(NamedTuple):
    """An episode's index, frame count and Parquet file."""

    episode_index: int
    frame_count: int
    table_path: Path


class VideoSegment(NamedTuple):
    """The interval of a video file that belongs to one episode. An unknown bound is infinite."""

    path: Path
    start_s: float
    end_s: float
    next_start_s: float  # where the next episode in the same file starts


def parse_number(value: Any, name: str, minimum: float = 0, maximum: float = MAX_INTEGER) -> float:
    """Converts a metadata value to a float in [minimum, maximum]. `name` identifies it in the error message."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not minimum <= number <= maximum:
        raise UserError(f"{name} is {value!r:.40}; expected a number from {minimum:g} to {maximum:g}")
    return number


def parse_integer(value: Any, name: str, minimum: int = 0) -> int:
    """Like `parse_number`, for an integer. Accepts 50.0, because pandas can convert integer columns to floats."""
    number = parse_number(value, name, minimum)
    if not number.is_integer():
        raise UserError(f"{name} is {value!r:.40}; expected an integer")
    return int(number)


def _read_metadata_table(path: Path) -> pa.Table:
    """Reads a Parquet file in meta/, without the columns of statistics."""
    try:
        with pq.ParquetFile(path) as file:
            table = file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")])
        table.validate(full=True)  # Invalid UTF-8 would otherwise raise on conversion to Python.
        return table
    except (pa.ArrowException, OSError, UnicodeError):
        raise UserError(f"{path} is missing or corrupt; restore it from a copy") from None


def _flatten_names(names: Any) -> list[str]:
    """LeRobot stores dimension names as a list, as {"motors": [...]} or as {name: index}."""
    if isinstance(names, dict) and all(isinstance(index, int) for index in names.values()):
        return sorted(names, key=names.__getitem__)
    if isinstance(names, dict | list):
        groups = names.values() if isinstance(names, dict) else names
        return list(itertools.chain.from_iterable(map(_flatten_names, groups)))
    return [] if names is None else [str(names)]


class DatasetMetadata:
    """The contents of the meta/ directory of the dataset in `root`.

    Attributes:
        info: The contents of meta/info.json.
        is_v3: Whether the version is 3.0, in which several episodes can share a file.
        fps: The frame rate in Hz.
        features: The description of each column and camera, by feature key. Each has a `dtype` and a `shape`.
        episode_rows: Each episode's entry in `episodes_path`, by episode index, in ascending order.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_path = root / schema.INFO_PATH
        if not self.info_path.is_file():
            raise FileNotFoundError(
                f"{root} has no meta/info.json; pass a LeRobot dataset, or create one with train.py demos"
            )
        self.info = read_json(self.info_path)
        self._validate_format()
        self.is_v3 = str(self.info["codebase_version"]).lstrip("v").startswith("3")
        self.fps = parse_number(self.info.get("fps"), f"fps in {self.info_path}", MIN_FPS, MAX_FPS)
        self.features = self._parse_features()
        self.episodes_path = root / "meta" / ("episodes" if self.is_v3 else "episodes.jsonl")
        self.episode_rows = self._read_episode_rows()
        self._segment_starts: dict[str, dict[Path, list[float]]] = {}

    def _validate_format(self) -> None:
        version = self.info.get("codebase_version")
        if not re.fullmatch(r"v?(2\.[01]|3\.0)(\.\d+)?", str(version)):
            raise UserError(f"codebase_version in {self.info_path} is {version!r:.40}; expected v2.0, v2.1 or v3.0")
        storage_format = self.info.get("storage_format") or "lerobot"
        if storage_format != "lerobot":
            raise UserError(
                f"{self.root} has storage_format {storage_format!r:.40}, and dvla reads only Parquet and MP4; pass the "
                "dataset that it was converted from, or copy its frames into a new one with LeRobotDataset.create"
            )

    def _parse_features(self) -> dict[str, dict[str, Any]]:
        features = self.info.get("features")
        if not isinstance(features, dict):
            raise UserError(f"features in {self.info_path} is {features!r:.40}; expected a JSON object")
        for key, feature in features.items():
            if not isinstance(feature, dict) or not isinstance(feature.get("dtype"), str):
                raise UserError(f"feature {key!r} in {self.info_path} has no dtype string")
            if not isinstance(feature.get("shape"), list):
                raise UserError(f"feature {key!r} in {self.info_path} has no shape list")
        return features

    def _read_episode_rows(self) -> dict[int, dict[str, Any]]:
        """Returns every listed episode in index order, even if `total_episodes` is lower."""
        if self.is_v3:
            rows = []
            for path in sorted(self.episodes_path.glob("*/[!.]*.parquet")):
                rows += _read_metadata_table(path).to_pylist()
        else:
            rows = read_jsonl(self.episodes_path, ["episode_index", "length"])
        rows_by_index: dict[int, dict[str, Any]] = {}
        for row in rows:
            index = parse_integer(row.get("episode_index"), f"episode_index in {self.episodes_path}")
            # In v2, the index alone determines the files, and the last entry is the latest recording.
            if self.is_v3 and rows_by_index.get(index, row) != row:
                raise UserError(f"{self.episodes_path} has conflicting entries for episode {index}; delete one")
            rows_by_index[index] = row
        return dict(sorted(rows_by_index.items()))

    def validate_episode_count(self) -> None:
        """Raises UserError if no episode is listed, or fewer than `total_episodes`."""
        expected_count = parse_integer(self.info.get("total_episodes", 0), f"total_episodes in {self.info_path}")
        if len(self.episode_rows) < max(expected_count, 1):
            missing_index = next(index for index in itertools.count() if index not in self.episode_rows)
            raise UserError(
                f"episode {missing_index} is missing from {self.episodes_path}, which lists {len(self.episode_rows)} "
                f"of {expected_count}; restore it, or correct total_episodes in {self.info_path}"
            )

    def get_feature_size(self, key: str) -> int:
        """Returns the number of values in one row of the feature `key`."""
        name = f"a dimension of feature {key!r} in {self.info_path}"
        return math.prod(parse_integer(size, name, minimum=1) for size in self.features[key]["shape"])

    def get_dimension_names(self, keys: list[str]) -> list[str] | None:
        """Returns a name for each dimension of the concatenated features `keys`, or None if one has no name."""
        names = _flatten_names([self.features[key].get("names") for key in keys])
        return names if len(names) == sum(map(self.get_feature_size, keys)) else None

    def _get_episode_integer(self, episode_index: int, field: str, minimum: int = 0) -> int:
        return parse_integer(self.episode_rows[episode_index].get(field), f"{field} in {self.episodes_path}", minimum)

    def _format_path(self, template_key: str, episode_index: int, prefix: str, video_key: str = "") -> Path:
        """Formats the path template `template_key`. In v3.0, `prefix` selects the episode's chunk and file indices."""
        stored_chunk_size = self.info.get("chunks_size", DEFAULT_CHUNK_SIZE)
        chunk_size = parse_integer(stored_chunk_size, f"chunks_size in {self.info_path}", minimum=1)
        indices = {"episode_index": episode_index, "episode_chunk": episode_index // chunk_size}
        if self.is_v3:
            for name in ("chunk_index", "file_index"):
                indices[name] = self._get_episode_integer(episode_index, f"{prefix}/{name}")
        default_templates = V3_PATH_TEMPLATES if self.is_v3 else V2_PATH_TEMPLATES
        template = self.info.get(template_key, default_templates[template_key])
        try:
            if re.search(r":[^}]*(\{|[1-9]\d\d)", template):
                raise ValueError("a field width must be a constant below 100")
            return self.root / str(template).format(**indices, video_key=video_key)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise UserError(f"{template_key} in {self.info_path} is not a valid template: {template!r:.100}") from None

    def get_files(self, episode_index: int) -> EpisodeFiles:
        """Returns the listed Parquet file. `dvla.data.tables` verifies that it contains the episode."""
        frame_count = self._get_episode_integer(episode_index, "length", minimum=1)
        return EpisodeFiles(episode_index, frame_count, self._format_path("data_path", episode_index, "data"))

    def _get_video_start(self, episode_index: int, key: str) -> tuple[Path, float]:
        field = f"videos/{key}/from_timestamp"
        value = self.episode_rows[episode_index].get(field) if self.is_v3 else 0
        start_s = parse_number(value, f"{field} in {self.episodes_path}", minimum=MIN_START_S)
        return self._format_path("video_path", episode_index, f"videos/{key}", key), start_s

    def _index_segment_starts(self, key: str) -> dict[Path, list[float]]:
        """Returns the ascending start times of the episodes in each video of the camera `key`, and then infinity."""
        starts = defaultdict(list)
        for episode_index in self.episode_rows:
            try:
                path, start_s = self._get_video_start(episode_index, key)
            except UserError:
                continue  # Reported when that episode is read.
            starts[path].append(start_s)
        return {path: [*sorted(times), math.inf] for path, times in starts.items()}

    def get_video_segment(self, episode_index: int, key: str) -> VideoSegment:
        """Returns the video file and the time interval of one episode, for the camera with the feature key `key`."""
        path, start_s = self._get_video_start(episode_index, key)
        if not self.is_v3:
            return VideoSegment(path, start_s, math.inf, math.inf)
        if key not in self._segment_starts:
            self._segment_starts[key] = self._index_segment_starts(key)
        starts = self._segment_starts[key][path]
        field = f"videos/{key}/to_timestamp"
        value = self.episode_rows[episode_index].get(field)
        end_s = math.inf if value is None else parse_number(value, f"{field} in {self.episodes_path}")
        next_start_s = starts[bisect.bisect(starts, start_s)]
        return VideoSegment(path, start_s, end_s, next_start_s)

    @property
    def tasks_path(self) -> Path:
        """The file that holds the text of each task."""
        return self.root / "meta" / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")

    def _read_task_rows(self) -> Iterator[tuple[Any, Any]]:
        """Yields each task's index and text, unvalidated."""
        if not self.is_v3:
            for row in read_jsonl(self.tasks_path, ["task_index", "task"]):
                yield row["task_index"], row["task"]
            return
        table = _read_metadata_table(self.tasks_path)
        # LeRobot stores the text as the pandas index, under any name.
        try:
            pandas_metadata = table.schema.pandas_metadata or {}
        except ValueError:
            raise UserError(f"{self.tasks_path} has corrupt pandas metadata; restore it from a copy") from None
        index_columns = pandas_metadata.get("index_columns", [])
        text_columns = [name for name in ("task", *index_columns, "__index_level_0__") if name in table.column_names]
        if not text_columns:
            raise UserError(f"{self.tasks_path} has no column with the task text")
        for position, row in enumerate(table.to_pylist()):
            yield row.get("task_index", position), row[text_columns[0]]

    @cached_property
    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`. Null becomes an empty string."""
        tasks: dict[int, str] = {}
        for value, text in self._read_task_rows():
            index = parse_integer(value, f"task_index in {self.tasks_path}")
            if not isinstance(text, str | None):
                raise UserError(f"task {index} in {self.tasks_path} is {text!r:.40}; expected a string")
            text = text or ""
            if tasks.setdefault(index, text) != text:
                raise UserError(f"{self.tasks_path} has conflicting entries for task {index}; delete one")
        return tasks
