"""What all importers share: the check of the model type, concurrent writes, and lossless conversion."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.common import load_external_policy
from support.external_checkpoints import edit_json

from dvla import UserError
from dvla.checkpoints import storage
from dvla.checkpoints.checkpoint import materialize_tensors
from dvla.checkpoints.importers import pipeline


@pytest.mark.parametrize(
    ("model_type", "message"), [("pi05", "is π0.5"), ("pi0_fast", "is π0-FAST"), ("act", "model type 'act'")]
)
def test_other_models_are_rejected_by_name(lerobot_directory, model_type, message):
    with edit_json(lerobot_directory / "config.json") as config:
        config["type"] = model_type
    with pytest.raises(UserError, match=message):
        load_external_policy(lerobot_directory)


def test_read_that_overlaps_a_write_is_repeated(lerobot_directory, monkeypatch):
    pending_horizons = [7]

    def materialize_during_write(*arguments):
        if pending_horizons:
            with edit_json(lerobot_directory / "config.json") as config:
                config["chunk_size"] = pending_horizons.pop()
        return materialize_tensors(*arguments)

    monkeypatch.setattr(pipeline, "materialize_tensors", materialize_during_write)
    policy = load_external_policy(lerobot_directory)
    assert policy.config.horizon == 7
    assert policy.fingerprint == storage.compute_fingerprint(lerobot_directory)

    pending_horizons.extend([1, 10, 100, 1, 10, 100])  # Each write changes the file's size.
    with pytest.raises(OSError, match="changed during each of 5 reads"):
        load_external_policy(lerobot_directory)


def test_conversion_is_lossless_where_inference_defaults_to_bfloat16(lerobot_directory, tmp_path, monkeypatch, caplog):
    expected = dict(load_external_policy(lerobot_directory).to_checkpoint().weights)
    monkeypatch.setattr("dvla.policy.resolve_dtype", lambda config, device, dtype: dtype or torch.bfloat16)
    policy = load_external_policy(lerobot_directory)
    assert policy.model.pi0.embedding.dtype == torch.bfloat16
    policy.save(tmp_path / "converted")
    torch.testing.assert_close(load_file(tmp_path / "converted/model.safetensors"), expected, atol=0, rtol=0)

    policy.model.pi0.embedding.zero_()
    policy.save(tmp_path / "modified")
    assert not load_file(tmp_path / "modified/model.safetensors")["pi0.embedding"].any()

    shutil.rmtree(lerobot_directory)
    policy.save(tmp_path / "rounded")
    assert "saved in bfloat16" in caplog.text
