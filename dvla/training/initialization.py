"""Creates the checkpoint that a run starts from: a preset or another policy, adapted to the run's data and method."""

from dataclasses import replace

import torch

from dvla.checkpoints import storage
from dvla.checkpoints.checkpoint import Checkpoint
from dvla.checkpoints.loading import read_checkpoint
from dvla.checkpoints.sources import find_checkpoint
from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.model.config import PRESETS, Method, ModelConfig
from dvla.model.deictic_vla import DeicticVLA
from dvla.preprocessing.resizing import UNDETERMINED_RESIZE
from dvla.preprocessing.tokenizer import MAX_CHARACTERS, Tokenizer
from dvla.training.config import TrainConfig
from dvla.training.datasets import DatasetSplits
from dvla.training.inheritance import remove_mask_modes, remove_other_embodiment_modes
from dvla.training.normalization import apply_action_floor, fit_embodiment
from dvla.training.train_state import EMBEDDING_NAME

DEFAULT_METHOD: Method = "mp-late"
SMALL_VOCABULARY_SIZE = 4096  # An upper limit: a tokenizer stops growing once each word is one piece.
TRAINING_RESIZES = {  # Maps an imported checkpoint's resize convention to the one that it is fine-tuned with.
    "openpi": "dvla",  # The same filter, but faster.
    "lerobot-0.4": "lerobot",  # A black border.
    UNDETERMINED_RESIZE: "lerobot",
}


def create_initial_checkpoint(config: TrainConfig, splits: DatasetSplits) -> Checkpoint:
    """Returns the checkpoint of --init or --preset, with the tokenizer, method and statistics for `splits`.

    With --preset, the weights are not allocated yet, so that the memory check comes first: call `add_random_weights`.
    """
    if config.init is None:
        initial = _create_preset_checkpoint(config, splits)
    else:
        initial = _read_initial_checkpoint(config, splits.embodiment)
    if _should_extend_vocabulary(config, initial):
        initial = extend_vocabulary(initial, splits.get_prompts(), config.seed)

    model_config = _apply_model_flags(config, initial.config)
    splits.validate_horizon(model_config.horizon)
    if model_config.prompting.requires_robot_mask and config.strategy != "li":
        splits.validate_robot_masks(model_config.method)
    if model_config.method != initial.config.method or model_config.fusion_points != initial.config.fusion_points:
        initial = _change_method(config, initial, model_config)

    measured_embodiment, embodiment = fit_embodiment(config, initial.embodiment, splits, model_config.horizon)
    embodiment = apply_action_floor(embodiment, config.resolve_hyperparameters(model_config).action_floor)
    initial = remove_other_embodiment_modes(initial, measured_embodiment)
    return replace(initial, config=model_config, embodiment=embodiment)


def add_random_weights(initial: Checkpoint, seed: int) -> Checkpoint:
    """Returns `initial` with a randomly initialized tensor for each weight that it lacks. Seeds torch's global RNG."""
    torch.manual_seed(seed)
    return replace(initial, weights=DeicticVLA(initial.config).state_dict() | initial.weights)


def extend_vocabulary(initial: Checkpoint, prompts: set[str], seed: int) -> Checkpoint:
    """Retrains the tokenizer of `initial` to add the words of `prompts`, which it would otherwise split into letters.

    Existing pieces keep their embedding rows, and new ones are drawn from `seed`. Returns `initial` itself if no
    prompt would become shorter.
    """
    old_rows = {piece: row for row, piece in enumerate(initial.tokenizer.pieces)}
    # Byte and control pieces start with "<". SentencePiece's "▁" is a space, which must follow a word to be kept.
    old_piece_texts = [piece.replace("▁", "a ") for piece in old_rows if not piece.startswith("<")]
    tokenizer = Tokenizer.train([*old_piece_texts, *prompts], SMALL_VOCABULARY_SIZE)

    def is_shortened(prompt: str) -> bool:
        return len(tokenizer.encode(prompt, MAX_CHARACTERS)) < len(initial.tokenizer.encode(prompt, MAX_CHARACTERS))

    if not any(is_shortened(prompt) for prompt in prompts):
        return initial
    width = initial.config.vlm.width
    embedding = torch.randn(len(tokenizer), width, generator=torch.Generator().manual_seed(seed)) * width**-0.5
    for row, piece in enumerate(tokenizer.pieces):
        if piece in old_rows:
            embedding[row] = initial.weights[EMBEDDING_NAME][old_rows[piece]]
    model_config = replace(initial.config, vocab=len(tokenizer))
    return replace(
        initial, config=model_config, tokenizer=tokenizer, weights=initial.weights | {EMBEDDING_NAME: embedding}
    )


def _create_preset_checkpoint(config: TrainConfig, splits: DatasetSplits) -> Checkpoint:
    preset = PRESETS[str(config.preset)]
    embodiment = splits.embodiment
    if config.tokenizer:
        tokenizer = Tokenizer.read(config.tokenizer.expanduser())
    else:
        tokenizer = Tokenizer.train(splits.get_prompts(), max(preset.vocab, SMALL_VOCABULARY_SIZE))
    model_config = replace(
        preset,
        vocab=max(preset.vocab, len(tokenizer)),
        pad_dim=max(preset.pad_dim, embodiment.state_dim, embodiment.action_dim),
    )
    return Checkpoint(model_config, {}, tokenizer, embodiment)


def _read_initial_checkpoint(config: TrainConfig, embodiment: Embodiment) -> Checkpoint:
    directory = find_checkpoint(str(config.init))
    if storage.is_native_checkpoint(directory):
        return read_checkpoint(directory, config.tokenizer)
    # An external checkpoint's statistics for a real robot come from another workcell and control rate. A name that
    # matches no robot makes the importer ignore them.
    if embodiment.name != "libero":
        embodiment = replace(embodiment, name="a new robot")
    return read_checkpoint(directory, config.tokenizer, embodiment)


def _should_extend_vocabulary(config: TrainConfig, initial: Checkpoint) -> bool:
    if config.tokenizer or not initial.examples or not initial.config.defaults.extends_vocabulary:
        return False
    # A large tokenizer is extended only if it came from `Tokenizer.train`, which gives the newline the id 4.
    return len(initial.tokenizer) <= SMALL_VOCABULARY_SIZE or initial.tokenizer.pieces[4] == "\n"


def _apply_model_flags(config: TrainConfig, model_config: ModelConfig) -> ModelConfig:
    method = config.method or model_config.method or DEFAULT_METHOD
    if config.inter_layers is not None and method != "mp-inter":
        raise UserError(f"--inter-layers applies to --method mp-inter only, not {method}")
    return replace(
        model_config,
        method=method,
        inter_layers=model_config.inter_layers if config.inter_layers is None else config.inter_layers,
        horizon=config.horizon or model_config.horizon,
        resize=TRAINING_RESIZES.get(model_config.resize, model_config.resize),
    )


def _change_method(config: TrainConfig, initial: Checkpoint, model_config: ModelConfig) -> Checkpoint:
    """Returns `initial` without mask modes, and with a new mask embedding if `model_config` has one."""
    weights = {name: weight for name, weight in initial.weights.items() if name != "mask_embedding"}
    if model_config.fusion_points:
        generator = torch.Generator().manual_seed(config.seed)
        noise = torch.randn(model_config.patch**2, model_config.vision.width, generator=generator)
        weights["mask_embedding"] = config.resolve_hyperparameters(model_config).mask_std * noise
    return remove_mask_modes(replace(initial, weights=weights))
