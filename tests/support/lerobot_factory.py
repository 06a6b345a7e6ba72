"""Writes LeRobot datasets as other tools do, with each frame's index encoded in its pixels."""

import io
import itertools
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS = 30
INDEX_BIT_COUNT = 16
V2_EPISODES_PER_CHUNK = 2
B_FRAME_OPTIONS = {"g": "12", "bf": "3", "sc_threshold": "0", "b_strategy": "0"}  # stores frames out of order

# The first file of each type that `write_dataset` writes, relative to the root. The camera is "top".
INFO_PATH = "meta/info.json"
V2_DATA_PATH = "data/0/episode_000000.parquet"
V2_VIDEO_PATH = "top/0/episode_000000.mp4"
V3_DATA_PATH = "data/chunk-000/file-000.parquet"
V3_VIDEO_PATH = "top/chunk-000/file-000.mp4"
V3_EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
V3_TASKS_PATH = "meta/tasks.parquet"


def make_indexed_image(index, shape=(32, 64)):
    """Returns an RGB image of (height, width) `shape`, with one black or white stripe for each bit of `index`."""
    bits = np.uint8([int(digit) for digit in f"{index:0{INDEX_BIT_COUNT}b}"])
    pixel_row = (255 * bits).repeat(shape[1] // INDEX_BIT_COUNT)
    return np.broadcast_to(pixel_row[None, :, None], (*shape, 3)).copy()


def read_image_index(image, bit_count=INDEX_BIT_COUNT):
    """The inverse of `make_indexed_image`. It tolerates lossy compression."""
    stripe_width = image.shape[1] // bit_count
    stripe_centers = image[4, stripe_width // 2 :: stripe_width, 1]
    return int("".join("1" if value > 127 else "0" for value in stripe_centers), 2)


def encode_png(image):
    """Returns a cell of an embedded image column."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "png")
    return {"bytes": buffer.getvalue(), "path": None}


def write_video(path, frames, fps=FPS, codec="libx264", options=None, **container_options):
    """Encodes RGB `frames` to `path`. `options` are the codec's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=container_options) as container:
        stream = container.add_stream(codec, fps, options or B_FRAME_OPTIONS)
        for index, frame in enumerate(frames):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def _build_table(lengths, columns):
    values = {key: array.tolist() for key, array in columns.items()}
    values["task_index"] = [0] * sum(lengths)
    values["episode_index"] = np.arange(len(lengths)).repeat(lengths)
    values["frame_index"] = np.concatenate([np.arange(length) for length in lengths])
    return pa.table(values)


def _write_v2_metadata(root, lengths):
    lines = [json.dumps({"episode_index": index, "length": length}) + "\n" for index, length in enumerate(lengths)]
    (root / "meta/episodes.jsonl").write_text("".join(lines))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "count"}\n')


def _write_v3_metadata(root, lengths, cameras):
    start_times_s = np.cumsum(np.float32([0, *lengths]) / np.float32(FPS)).tolist()  # with float32 rounding errors
    rows = []
    for index, length in enumerate(lengths):
        row = {"episode_index": index, "length": length, "data/chunk_index": 0, "data/file_index": 0}
        for camera in cameras:
            row[f"videos/{camera}/chunk_index"] = 0
            row[f"videos/{camera}/file_index"] = 0
            row[f"videos/{camera}/from_timestamp"] = start_times_s[index]
        rows.append(row)
    (root / V3_EPISODES_PATH).parent.mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), root / V3_EPISODES_PATH)
    pq.write_table(pa.table({"task_index": [0], "__index_level_0__": ["count"]}), root / V3_TASKS_PATH)


def write_dataset(
    root,
    version,
    lengths,
    columns,
    cameras,
    image_dtype="video",
    robot_type=None,
    draw=make_indexed_image,
    **video_options,
):
    """Writes a dataset whose only task is "count", and returns `root`.

    Args:
        root: The directory to create.
        version: "v2.0", "v2.1", or "v3.0", which stores all episodes in one data file and one video per camera.
        lengths: The frame count of each episode.
        columns: An array of (total frame count, size) for each feature key.
        cameras: The feature keys of the cameras.
        image_dtype: "video", or "image" for PNG files embedded in the data files.
        robot_type: Stored in meta/info.json.
        draw: Returns the image for a frame's index in the dataset.
        video_options: For `write_video`.
    """
    is_v3 = version == "v3.0"
    frame_count = sum(lengths)
    features = {key: {"dtype": "float32", "shape": array.shape[1:]} for key, array in columns.items()}
    features |= {camera: {"dtype": image_dtype, "shape": [3, *draw(0).shape[:2]]} for camera in cameras}
    stem = "chunk-{chunk_index:03d}/file-{file_index:03d}" if is_v3 else "{episode_chunk}/episode_{episode_index:06d}"
    info = {
        "codebase_version": version,
        "fps": FPS,
        "robot_type": robot_type,
        "features": features,
        "chunks_size": V2_EPISODES_PER_CHUNK,
        "total_episodes": len(lengths),
        "data_path": f"data/{stem}.parquet",
        "video_path": f"{{video_key}}/{stem}.mp4",
    }
    (root / "meta").mkdir(parents=True)
    (root / INFO_PATH).write_text(json.dumps(info))

    table = _build_table(lengths, columns)
    if image_dtype == "image":
        cells = [encode_png(draw(index)) for index in range(frame_count)]
        for camera in cameras:
            table = table.append_column(camera, [cells])
    file_boundaries = [0, frame_count] if is_v3 else itertools.accumulate(lengths, initial=0)
    for episode_index, (start, stop) in enumerate(itertools.pairwise(file_boundaries)):
        indices = {
            "chunk_index": 0,
            "file_index": 0,
            "episode_chunk": episode_index // V2_EPISODES_PER_CHUNK,
            "episode_index": episode_index,
        }
        data_path = root / info["data_path"].format(**indices)
        data_path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table[start:stop], data_path, row_group_size=1000)
        if image_dtype == "video":
            for camera in cameras:
                video_path = root / info["video_path"].format(video_key=camera, **indices)
                write_video(video_path, map(draw, range(start, stop)), **video_options)

    if is_v3:
        _write_v3_metadata(root, lengths, cameras)
    else:
        _write_v2_metadata(root, lengths)
    return root


def update_json(path, **fields):
    """Replaces or adds top-level fields."""
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def update_feature(root, key, **fields):
    """Replaces or adds fields of the feature `key` in meta/info.json."""
    features = json.loads((root / INFO_PATH).read_text())["features"]
    features[key] = features.get(key, {}) | fields
    update_json(root / INFO_PATH, features=features)


def update_parquet(path, **columns):
    """Replaces or adds columns. None removes one."""
    values = pq.read_table(path).to_pydict() | columns
    pq.write_table(pa.table({key: column for key, column in values.items() if column is not None}), path)
