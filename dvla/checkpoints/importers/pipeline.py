"""Imports another tool's checkpoint: detects the tool, maps the tensors, and resolves the embodiment and tokenizer."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from dvla.checkpoints import layout, storage
from dvla.checkpoints.checkpoint import (
    Checkpoint,
    DtypeSelector,
    LazyTensor,
    materialize_tensors,
    translate_field_errors,
)
from dvla.checkpoints.importers import lerobot, openpi, orbax, pytorch, transformers
from dvla.checkpoints.importers.embodiment_resolution import resolve_embodiment
from dvla.checkpoints.importers.metadata import SourceMetadata
from dvla.checkpoints.importers.tokenizer_resolution import resolve_tokenizer
from dvla.checkpoints.importers.weight_mapping import convert_weights
from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.preprocessing.tokenizer import Tokenizer
from dvla.utils.file_io import read_json

MAX_READ_ATTEMPTS = 5
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overrides:
    """The arguments of `Policy.load` that supply what a checkpoint does not record."""

    tokenizer: Tokenizer | None = None
    embodiment: Embodiment | None = None
    horizon: int | None = None
    delta_dims: tuple[int, ...] | None = None


def import_checkpoint(directory: Path, overrides: Overrides, select_dtype: DtypeSelector) -> Checkpoint:
    """Reads another tool's checkpoint. Those tools take no lock, so a read during which a file changed is repeated."""
    for _ in range(MAX_READ_ATTEMPTS):
        versions = layout.get_file_versions(directory)
        try:
            checkpoint = _read_checkpoint(directory, overrides, select_dtype)
        except (UserError, OSError):
            if layout.get_file_versions(directory) == versions:
                raise
            continue
        if layout.get_file_versions(directory) == versions:
            return checkpoint
        del checkpoint  # Frees the weights before the next attempt allocates its own.
    raise OSError(f"{directory} changed during each of {MAX_READ_ATTEMPTS} reads; load it when its writer has finished")


def _read_checkpoint(directory: Path, overrides: Overrides, select_dtype: DtypeSelector) -> Checkpoint:
    with translate_field_errors(f"a JSON file in {directory}"):
        tensors, metadata = _open_source(directory, overrides.embodiment)
    config, tensors = convert_weights(tensors, metadata.sizes)
    if overrides.horizon is not None:
        config = replace(config, horizon=overrides.horizon)
    elif "horizon" not in metadata.config_fields:
        log.warning(f"dvla uses openpi's default horizon of {config.horizon}; pass horizon= if training used another")
    config = replace(config, **metadata.config_fields)
    embodiment = resolve_embodiment(metadata, overrides.embodiment, overrides.delta_dims)
    tokenizer = resolve_tokenizer(directory, overrides.tokenizer, config.vocab, metadata.tokenizer_name)
    weights = materialize_tensors(tensors, config, select_dtype(config))
    return Checkpoint(config, weights, tokenizer, embodiment, fingerprint=storage.compute_fingerprint(directory))


def _open_source(directory: Path, embodiment: Embodiment | None) -> tuple[dict[str, LazyTensor], SourceMetadata]:
    """Returns the unread tensors by canonical name, and the metadata of whichever tool wrote `directory`."""
    config_path = directory / layout.CONFIG_FILENAME
    source_config = read_json(config_path) if config_path.is_file() else {}
    layout.validate_model_type(directory, source_config)

    has_orbax_store = (directory / layout.ORBAX_METADATA_PATH).is_file()
    if has_orbax_store and not (directory / layout.WEIGHTS_FILENAME).is_file():  # openpi has the same precedence.
        arrays = orbax.open_arrays(directory / layout.ORBAX_DIRECTORY)
        layout.validate_model_type(directory, {}, arrays)
        return orbax.map_arrays(arrays), openpi.read_metadata(directory, {}, embodiment)

    tensors = pytorch.open_weights(directory, source_config)
    layout.validate_model_type(directory, {}, tensors)
    if "pi0.embedding" in tensors:
        raise FileNotFoundError(
            f"the checkpoint {directory} has dvla's tensors but not its {layout.CONFIG_FILENAME}; "
            "copy the whole directory again"
        )
    if "type" in source_config:
        buffers = lerobot.pop_statistics_buffers(tensors)
        return tensors, lerobot.read_metadata(directory, source_config, buffers)
    if "model_type" in source_config:
        return tensors, transformers.read_metadata(directory, source_config)
    return tensors, openpi.read_metadata(directory, source_config, embodiment)
