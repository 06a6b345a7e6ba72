"""transformers' metadata: its processor's statistics, and the sizes in its config."""

import json

import pytest
from support.common import DATA_DIRECTORY, compute_max_error, load_external_policy
from support.external_checkpoints import ACTION_TOLERANCE, OPENPI_STATISTICS_PATH, edit_json, predict_actions

from dvla import UserError


def test_processor_statistics_give_lerobots_actions(transformers_directory):
    statistics = json.loads((DATA_DIRECTORY / "openpi_jax" / OPENPI_STATISTICS_PATH).read_text())["norm_stats"]
    processor_config = {}
    for key, values in statistics.items():
        processor_config[f"{key}_mean"] = values["mean"]
        processor_config[f"{key}_std"] = values["std"]
    (transformers_directory / "processor_config.json").write_text(json.dumps(processor_config))
    with pytest.raises(UserError, match=r"mirrored.*embodiment='libero'"):
        predict_actions(load_external_policy(transformers_directory))
    policy = load_external_policy(transformers_directory, embodiment="libero")
    assert compute_max_error(policy, "lerobot", [2]) < ACTION_TOLERANCE


@pytest.mark.parametrize(
    ("modify_config", "message"),
    [
        (lambda config: config["dit_config"].update(num_hidden_layers=10**7), "depth is 10000000"),
        (lambda config: config["vlm_config"]["vision_config"].update(num_attention_heads=7), "7 heads"),
    ],
)
def test_invalid_size_in_the_config_is_rejected(transformers_directory, modify_config, message):
    with edit_json(transformers_directory / "config.json") as config:
        modify_config(config)
    with pytest.raises(UserError, match=message):
        load_external_policy(transformers_directory)
