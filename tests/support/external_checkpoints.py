"""Edits copies of the checkpoints in tests/data, which the real openpi, LeRobot and transformers wrote."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
from safetensors.torch import load_file, save_file

from dvla.checkpoints.importers import orbax
from support.common import DATA_DIRECTORY, load_raw_case

ACTION_TOLERANCE = 3e-4  # from the actions of the real tool, on the normalized scale
CASE_INDEX = 2  # the stored observation that `predict_actions` uses

# In the LeRobot checkpoint.
TENSOR_PREFIX = "model.paligemma_with_expert."
EMBEDDING_NAME = TENSOR_PREFIX + "paligemma.model.language_model.embed_tokens.weight"
HEAD_NAME = TENSOR_PREFIX + "paligemma.lm_head.weight"
PREPROCESSOR_FILENAME = "policy_preprocessor.json"
POSTPROCESSOR_FILENAME = "policy_postprocessor.json"
STATISTICS_FILENAME = "policy_preprocessor_step_6_normalizer_processor.safetensors"
RENAME_STEP_INDEX = 0
RELATIVE_STEP_INDEX = 5
NORMALIZER_STEP_INDEX = 6

# In the openpi checkpoint.
OPENPI_STATISTICS_PATH = "assets/physical-intelligence/libero/norm_stats.json"


@contextmanager
def edit_json(path):
    """Yields the content of a JSON file, and writes it back."""
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def edit_tensors(path):
    """Yields the tensors of a safetensors file by name, and writes them back."""
    tensors = load_file(path, backend="pread")
    yield tensors
    save_file(tensors, path)


def rename_tensors(tensors, old, new):
    """Replaces `old` with `new` in each key of `tensors`, in place."""
    for name in list(tensors):
        tensors[name.replace(old, new)] = tensors.pop(name)


def read_orbax_arrays():
    """Returns the openpi checkpoint's weights as NumPy arrays, by path."""
    stored_arrays = orbax.open_arrays(DATA_DIRECTORY / "openpi_jax/params")
    return {path: array.read().result() for path, array in stored_arrays.items()}


def write_orbax_arrays(directory, arrays, use_zarr3=False):
    """Replaces `directory`/params. As in openpi's released checkpoints, no key ends in `value`."""
    import tensorstore

    shutil.rmtree(directory / "params")
    tree = {}
    for path, array in arrays.items():
        keys = ["params", *path.split("/")]
        spec = {
            "driver": "zarr3" if use_zarr3 else "zarr",
            "kvstore": {"driver": "ocdbt", "base": f"file://{directory}/params/", "path": ".".join(keys)},
            "context": {"file_io_sync": False},
        }
        chunk_layout = tensorstore.ChunkLayout(chunk_shape=[size * 2 // 3 + 1 for size in array.shape])
        opening = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape, chunk_layout=chunk_layout)
        opening.result().write(array).result()
        tree[path] = {"key_metadata": [{"key": key} for key in keys]}
    (directory / "params/_METADATA").write_text(json.dumps({"tree_metadata": tree, "use_zarr3": use_zarr3}))


def add_openpi_statistics(directory, asset_id, state_mean, action_mean):
    """Writes a norm_stats.json with a std of 0.1, padded to 32 dimensions as openpi's older files are."""
    statistics = {}
    for key, mean in (("state", state_mean), ("actions", action_mean)):
        padding = [0] * (32 - len(mean))
        statistics[key] = {"mean": [*mean, *padding], "std": [0.1] * len(mean) + padding}
    asset_directory = directory / "assets" / asset_id
    asset_directory.mkdir(parents=True, exist_ok=True)
    (asset_directory / "norm_stats.json").write_text(json.dumps({"norm_stats": statistics}))


def replace_openpi_statistics(directory, asset_id, state_mean, action_mean):
    """Makes these the only statistics of the openpi checkpoint in `directory`."""
    shutil.rmtree(directory / "assets")
    add_openpi_statistics(directory, asset_id, state_mean, action_mean)


def load_case_images():
    return load_raw_case("lerobot", CASE_INDEX)[0]


def load_case_state():
    return load_raw_case("lerobot", CASE_INDEX)[1]


def predict_actions(policy, **overrides):
    """Returns the actions for a stored observation and noise. `overrides` replace arguments of `Policy.act`."""
    images, state, prompt = load_raw_case("lerobot", CASE_INDEX)
    noise = np.load(DATA_DIRECTORY / "lerobot/cases.npz")[f"noise_{CASE_INDEX}"]
    arguments = {"images": images, "state": state, "instruction": prompt, "noise": noise}
    return policy.act(**arguments | overrides)
