"""Which tokenizer another tool's checkpoint gets. The download is served from a local file."""

import hashlib

import pytest
from support.common import DATA_DIRECTORY
from support.external_checkpoints import edit_json

from dvla import Policy, UserError
from dvla.checkpoints.importers import tokenizer_resolution

PALIGEMMA_VOCAB_SIZE = 257_152


def test_recorded_tokenizer_is_not_replaced_by_paligemmas(lerobot_directory):
    with edit_json(lerobot_directory / "config.json") as config:
        config["text_tokenizer_name"] = "lab/multilingual"
    with pytest.raises(UserError, match=r"lab/multilingual.*tokenizer="):
        Policy.load(lerobot_directory, device="cpu")


def test_other_vocabulary_size_needs_a_tokenizer():
    with pytest.raises(UserError, match="pass tokenizer="):
        Policy.load(DATA_DIRECTORY / "lerobot")


def test_paligemmas_tokenizer_is_verified_and_cached(tmp_path, monkeypatch):
    def resolve_tokenizer():
        return tokenizer_resolution.resolve_tokenizer(tmp_path, None, PALIGEMMA_VOCAB_SIZE)

    served_path = tmp_path / "served.model"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tokenizer_resolution, "PALIGEMMA_TOKENIZER_URL", served_path.as_uri())
    with pytest.raises(OSError, match=r"could not be fetched.*google/paligemma-3b-pt-224.*tokenizer="):
        resolve_tokenizer()

    content = (DATA_DIRECTORY / "tokenizer.model").read_bytes()
    served_path.write_bytes(content)
    with pytest.raises(OSError, match="wrong SHA-256"):
        resolve_tokenizer()

    monkeypatch.setattr(tokenizer_resolution, "PALIGEMMA_TOKENIZER_SHA256", hashlib.sha256(content).hexdigest())
    assert resolve_tokenizer().model == content
    served_path.unlink()
    assert resolve_tokenizer().model == content
