"""Images that are stored in a Parquet column, and their cache."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from support.datasets import (
    create_dataset,
    open_dataset,
    read_frame_indices,
)
from support.lerobot_factory import (
    V3_DATA_PATH,
    make_indexed_image,
    update_feature,
    update_parquet,
)

from dvla.data import image_column
from dvla.errors import UserError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dataset"


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [(np.uint8([10, 20, 30, 128]), [10, 20, 30]), (np.uint8(90), [90] * 3), (np.uint16(90 * 257), [90] * 3)],
)
def test_rgba_and_grayscale_cameras_are_read_as_rgb(pixel, expected, root):
    image = np.full((6, 8, *pixel.shape), pixel)
    keys = ["front", "wrist", "range"]
    create_dataset(root, lengths=[2], cameras=keys, image_dtype="image", draw=lambda _: image)
    for key in keys:
        update_feature(root, key, shape=[6, 8, pixel.size], info={"is_depth_map": key == "range"})
    dataset = open_dataset(root)
    assert dataset.cameras == {"base": "front", "wrist": "wrist"}
    np.testing.assert_equal(dataset.episodes[0].read_image("wrist", 1), np.full((6, 8, 3), expected))


def test_images_in_separate_files_are_read_and_checked(root):
    create_dataset(root, lengths=[2, 2], image_dtype="image")
    for index in range(3):
        Image.fromarray(make_indexed_image(index + 7)).save(root / f"{index}.png")
    cell_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    update_parquet(root / V3_DATA_PATH, top=pa.array([{"path": f"{index}.png"} for index in range(4)], cell_type))
    with pytest.raises(UserError, match=r"episode 1 .* top is missing in frame 1"):
        open_dataset(root)
    assert read_frame_indices(open_dataset(root, skip_episodes=("invalid",))) == [7, 8]


def make_incompressible_image(index):
    image = np.random.default_rng(index).integers(0, 256, (128, 128, 3), np.uint8)
    image[:8] = make_indexed_image(index, (8, 128))
    return image


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(image_column, "MIN_FREE_BYTES", 0)
    return tmp_path / "cache"


def test_embedded_images_are_extracted_once_and_only_when_read(root, cache_directory):
    def get_cache_inodes():
        return {path: path.stat().st_ino for path in cache_directory.rglob("*.arrow")}

    create_dataset(root, lengths=[15, 25], image_dtype="image", draw=make_incompressible_image)
    dataset = open_dataset(root)
    assert dataset.disk_store.file.seek(0, io.SEEK_END) < (root / V3_DATA_PATH).stat().st_size / 100
    assert not cache_directory.exists()
    assert read_frame_indices(dataset) == list(range(40))
    cached_files = get_cache_inodes()
    assert read_frame_indices(open_dataset(root)) == list(range(40))
    assert get_cache_inodes() == cached_files
    assert len(cached_files) == 1
    next(iter(cached_files)).write_bytes(b"corrupt")
    assert read_frame_indices(dataset) == list(range(40))

    shutil.rmtree(root)
    create_dataset(root, lengths=[40], image_dtype="image", draw=lambda index: make_incompressible_image(index + 100))
    assert read_frame_indices(open_dataset(root)) == list(range(100, 140))
    assert len(get_cache_inodes()) == 1


def test_embedded_images_are_read_in_place_if_the_cache_is_unavailable(root, cache_directory, caplog):
    cache_directory.write_text("not a directory")
    create_dataset(root, lengths=[40], image_dtype="image", draw=make_incompressible_image)
    assert read_frame_indices(open_dataset(root)) == list(range(40))
    assert caplog.text.count("set XDG_CACHE_HOME") == 1
