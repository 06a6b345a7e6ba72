"""The order in which training visits the frames."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import get_tiny_policy
from support.lerobot_factory import write_dataset

from dvla.data.dataset import Dataset
from dvla.data.sampler import ExampleSampler, FrameLoader, index_episodes, permute_index


def create_counting_dataset(root, first_value, frame_count):
    """Each frame's state and pixels hold `first_value` plus the frame's index."""

    def make_image(index):
        return np.full((56, 56, 3), first_value + index, np.uint8)

    states = np.arange(frame_count)[:, None] + np.full(8, first_value)
    columns = {"state": states, "action": np.ones((frame_count, 7))}
    write_dataset(root, "v2.1", [frame_count], columns, ["top", "wrist"], "image", draw=make_image)
    return Dataset(root, root.parent)


@given(st.integers(1, 300), st.integers())
def test_permute_index_is_a_permutation(size, key):
    assert sorted(permute_index(index, size, key) for index in range(size)) == list(range(size))


@pytest.mark.parametrize("max_cache_bytes", [0, 3e4, 1e9])
def test_each_epoch_visits_every_frame_of_every_dataset_in_a_new_order(tmp_path, max_cache_bytes):
    datasets = [
        create_counting_dataset(tmp_path / "first", first_value=0, frame_count=20),
        create_counting_dataset(tmp_path / "second", first_value=100, frame_count=10),
    ]
    frame_loader = FrameLoader(get_tiny_policy(None).inputs, tmp_path, max_cache_bytes)
    sampler = ExampleSampler(index_episodes(datasets), frame_loader, {"li": 1})
    observations = [sampler[index].observation for index in range(60)]
    state_values = [int(observation.state[0]) for observation in observations]
    first_epoch = state_values[:30]
    second_epoch = state_values[30:]
    assert sorted(first_epoch) == sorted(second_epoch) == [*range(20), *range(100, 110)]
    assert first_epoch != second_epoch
    assert [observation.images[1, 9, 9, 0] for observation in observations] == state_values
