"""Creates small datasets whose rows and images hold their own index, and reads those indices back."""

import json

import numpy as np

from dvla.data import schema
from dvla.data.column_mapping import ColumnMapping
from dvla.data.dataset import Dataset
from dvla.data.video import encode_video
from dvla.data.writer import DatasetWriter, EpisodeData
from support.lerobot_factory import (
    FPS,
    make_indexed_image,
    read_image_index,
    write_dataset,
)


def create_dataset(root, version="v3.0", lengths=(8, 8, 8), cameras=("top",), **options):
    """Each row's state and action hold its index in the dataset."""
    values = np.arange(sum(lengths))[:, None] * np.ones(2)
    return write_dataset(root, version, lengths, {"observation.state": values, "action": values}, cameras, **options)


def create_native_dataset(root, episode_count=1, shape=(32, 64), cameras=("base", "wrist"), **provenance):
    """Writes 4-frame episodes as dvla does. `provenance` is added to meta/deictic.json."""
    writer = DatasetWriter(root, "ur5e", FPS)
    values = np.ones((4, 7), np.float32)
    columns = {
        schema.STATE_COLUMN: values,
        schema.ACTION_COLUMN: values,
        schema.MODES_COLUMN: [json.dumps({"li": [["count", []]]})] * 4,
    }
    videos = dict.fromkeys(cameras, encode_video([make_indexed_image(index, shape) for index in range(4)], FPS))
    for _ in range(episode_count):
        writer.append(EpisodeData("count", columns, videos, dict.fromkeys(cameras, (*shape, 3))))
    (root / schema.PROVENANCE_PATH).write_text(json.dumps({"version": 1, "embodiment": "ur5e"} | provenance))
    return root


def open_dataset(root, **overrides):
    return Dataset(root, root.parent, ColumnMapping(**overrides))


def read_frame_indices(dataset):
    """Returns the index that each row's base image shows."""
    indices = []
    for episode in dataset.episodes:
        indices += [read_image_index(episode.read_image("base", row)) for row in range(len(episode))]
    return indices


def read_row_indices(dataset):
    """Returns the index that each row's state holds."""
    states = np.concatenate([episode.states.read() for episode in dataset.episodes])
    return states[:, 0].astype(int).tolist()


def get_episode_indices(dataset):
    return [episode.files.episode_index for episode in dataset.episodes]
