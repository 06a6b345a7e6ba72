"""Selects the tokenizer of another tool's checkpoint, and downloads PaliGemma's where the checkpoint has none."""

import hashlib
import logging
import urllib.request
from http.client import HTTPException
from pathlib import Path

from dvla.checkpoints.importers.metadata import DEFAULT_TOKENIZER_NAME
from dvla.checkpoints.layout import TOKENIZER_FILENAME
from dvla.errors import UserError
from dvla.model.config import PRESETS
from dvla.preprocessing.tokenizer import Tokenizer
from dvla.utils.file_io import MIB, atomic_write, get_cache_directory

PALIGEMMA_TOKENIZER_URL = "https://storage.googleapis.com/big_vision/paligemma_tokenizer.model"
PALIGEMMA_TOKENIZER_SHA256 = "8986bb4f423f07f8c7f70d0dbe3526fb2316056c17bae71b1ea975e77a168fc6"
PALIGEMMA_REPOSITORY = "google/paligemma-3b-pt-224"
MAX_DOWNLOAD_BYTES = 8 * MIB
DOWNLOAD_TIMEOUT_S = 30
log = logging.getLogger(__name__)


def resolve_tokenizer(
    directory: Path, requested: Tokenizer | None, vocab_size: int, recorded_name: str = DEFAULT_TOKENIZER_NAME
) -> Tokenizer:
    """Returns `requested`, or else the tokenizer.model in `directory`, or else PaliGemma's tokenizer.

    Args:
        directory: The checkpoint's directory.
        requested: The caller's tokenizer, if any.
        vocab_size: The number of rows in the model's embedding.
        recorded_name: The tokenizer that the checkpoint's config names.
    """
    local_path = directory / TOKENIZER_FILENAME
    has_paligemma_vocab = vocab_size == PRESETS["pi0"].vocab
    if requested is not None:
        tokenizer = requested
    elif local_path.is_file():
        tokenizer = Tokenizer.read(local_path)
    elif DEFAULT_TOKENIZER_NAME not in recorded_name.lower():
        raise UserError(f"{directory} was trained with the tokenizer {recorded_name}; pass its file as tokenizer=")
    elif not has_paligemma_vocab:
        raise UserError(
            f"{directory} has no tokenizer, and its vocabulary size, {vocab_size}, is not PaliGemma's; pass tokenizer="
        )
    else:
        tokenizer = Tokenizer(_fetch_paligemma_tokenizer())
    if has_paligemma_vocab and not _is_paligemma_tokenizer(tokenizer.model):
        log.warning("this tokenizer is not PaliGemma's file, so its token ids do not match pretrained π0 weights")
    return tokenizer


def _is_paligemma_tokenizer(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == PALIGEMMA_TOKENIZER_SHA256


def _fetch_paligemma_tokenizer() -> bytes:
    """Returns the SentencePiece file from the cache, after downloading it if it is absent or corrupt."""
    cache_path = get_cache_directory() / "paligemma_tokenizer.model"
    if cache_path.is_file():
        content = cache_path.read_bytes()
        if _is_paligemma_tokenizer(content):
            return content
    remedy = (
        f"download {PALIGEMMA_TOKENIZER_URL}, or tokenizer.model from the Hub's gated {PALIGEMMA_REPOSITORY}, "
        "and pass the file as tokenizer= or --tokenizer"
    )
    try:
        with urllib.request.urlopen(PALIGEMMA_TOKENIZER_URL, timeout=DOWNLOAD_TIMEOUT_S) as response:
            content = response.read(MAX_DOWNLOAD_BYTES)
    except (OSError, HTTPException) as error:
        raise OSError(f"PaliGemma's tokenizer could not be fetched ({error}); {remedy}") from None
    if not _is_paligemma_tokenizer(content):
        raise OSError(f"the fetched tokenizer has the wrong SHA-256; {remedy}")
    with atomic_write(cache_path) as temporary_path:
        temporary_path.write_bytes(content)
    return content
