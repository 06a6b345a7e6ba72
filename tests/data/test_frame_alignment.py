"""Pairing of rows with video frames."""

import json

import numpy as np
import pytest
from support.datasets import (
    create_dataset,
    open_dataset,
    read_frame_indices,
)
from support.lerobot_factory import (
    FPS,
    V2_DATA_PATH,
    V2_VIDEO_PATH,
    V3_DATA_PATH,
    V3_EPISODES_PATH,
    V3_VIDEO_PATH,
    make_indexed_image,
    update_parquet,
    write_video,
)

from dvla.data import schema
from dvla.errors import UserError

JITTER = np.random.default_rng(0).uniform(-0.3, 0.3, 20)


# The rows' timestamps in frame periods, the video's frame count, and the expected frames.
ALIGNMENT_CASES = {
    "leading rows deleted": (np.arange(12, 32), 32, range(12, 32)),
    "one leading row deleted": (np.arange(1, 21), 21, range(1, 21)),
    "middle rows deleted": (np.r_[0:10, 15:25], 25, [*range(10), *range(15, 25)]),
    "every third row kept": (np.arange(0, 60, 3), 60, range(0, 60, 3)),
    "two rows per frame": (np.arange(20) // 2, 10, np.arange(20) // 2),
    "surplus frames": (np.arange(20), 26, range(20)),
    "slow clock": (np.arange(20) * 1.13, 20, range(20)),
    "fast clock": (np.arange(20) * 0.87, 20, range(20)),
    "slow clock and surplus frames": (np.arange(20) * 1.13, 21, range(20)),
    "fast clock and surplus frames": (np.arange(20) * 0.87, 25, range(20)),
    "stall and a surplus frame": (np.r_[0:10, 14:24] * 1.013, 21, range(20)),
    "slow clock and leading rows deleted": (np.arange(12, 32) * 1.13, 32, range(12, 32)),
    "jitter and rows deleted": (np.r_[5:15, 20:30] + JITTER, 30, [*range(5, 15), *range(20, 30)]),
    "rows and video trimmed": (np.arange(12, 32), 20, range(20)),
    "Unix time": (np.arange(20) + 1.7e9 * FPS, 22, range(20)),
    "placeholder zeros": (np.zeros(20), 22, range(20)),
    "quantized": (np.arange(20) // 10 * 10, 20, range(20)),
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dataset"


@pytest.mark.parametrize("case", ALIGNMENT_CASES)
def test_rows_are_paired_with_the_frame_at_their_timestamp(case, root):
    positions, frame_count, expected = ALIGNMENT_CASES[case]
    create_dataset(root, lengths=[20, 20])
    write_video(root / V3_VIDEO_PATH, map(make_indexed_image, range(2 * frame_count)))
    update_parquet(root / V3_DATA_PATH, timestamp=np.tile(positions / FPS, 2))
    bounds = np.arange(3) * frame_count / FPS
    segments = {"videos/top/from_timestamp": bounds[:-1], "videos/top/to_timestamp": bounds[1:]}
    update_parquet(root / V3_EPISODES_PATH, **segments)
    assert read_frame_indices(open_dataset(root)) == [*expected, *np.add(expected, frame_count)]


def test_video_at_twice_the_row_rate_uses_every_second_frame(root):
    create_dataset(root, "v2.1", [8])
    write_video(root / V2_VIDEO_PATH, map(make_indexed_image, range(16)), 2 * FPS)
    assert read_frame_indices(open_dataset(root)) == list(range(0, 16, 2))


@pytest.mark.parametrize("timestamps", [np.arange(12, 20), np.r_[4:11, np.nan]])
def test_timestamps_without_a_frame_are_rejected(timestamps, root):
    create_dataset(root, "v2.1", [8])
    write_video(root / V2_VIDEO_PATH, map(make_indexed_image, range(15)))
    update_parquet(root / V2_DATA_PATH, timestamp=timestamps / FPS)
    with pytest.raises(UserError, match=r"episode 0 .* do not match the 15 frames"):
        open_dataset(root)


@pytest.mark.parametrize(
    ("starts", "ends"),
    [([0, 8, 13], [8, 13, 21]), ([0, 8, 13], None), ([0, 8, 13], [8, 16, 21]), ([0, 8, 16], [8, 13, 24])],
)
def test_truncated_segment_is_rejected_and_can_be_skipped(starts, ends, root):
    create_dataset(root)
    segments = {"videos/top/from_timestamp": np.divide(starts, FPS)}
    segments["videos/top/to_timestamp"] = None if ends is None else np.divide(ends, FPS)
    update_parquet(root / V3_EPISODES_PATH, **segments)
    with pytest.raises(UserError, match=r"episode 1 .* 5 frames for 8 rows.*--skip-episodes invalid"):
        open_dataset(root)
    for value in ("invalid", "1"):
        dataset = open_dataset(root, skip_episodes=(value,))
        assert read_frame_indices(dataset) == [*range(8), *range(starts[2], starts[2] + 8)]


def test_annotation_of_other_frames_is_rejected(root, tmp_path):
    create_dataset(root, "v2.1", [8])
    write_video(root / V2_VIDEO_PATH, map(make_indexed_image, range(12)))
    annotation_root = tmp_path / "masks"
    provenance = {"version": 1, "annotates": "../dataset", "cameras": ["top"], "mirrored": False}
    provenance |= {"state": ["observation.state"], "action": ["action"]}
    annotation = {"done": True, "digest": open_dataset(root).episodes[0].digest, "modes": {"vi": [["", ["target"]]]}}
    annotation["masks"] = {"target": ["0 2048"] * 8}
    for name, content in ((schema.PROVENANCE_PATH, provenance), (schema.ANNOTATION_PATH.format(0), annotation)):
        (annotation_root / name).parent.mkdir(parents=True)
        (annotation_root / name).write_text(json.dumps(content))
    assert open_dataset(annotation_root).episodes[0].roles == {"target"}
    with pytest.raises(UserError, match="require --mirrored False"):
        open_dataset(annotation_root, mirrored=True)
    update_parquet(root / V2_DATA_PATH, timestamp=np.arange(4, 12) / FPS)
    with pytest.raises(UserError, match="annotate it again"):
        open_dataset(annotation_root)
