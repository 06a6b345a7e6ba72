"""The one path from observations to model inputs, for training and inference. Masks are transformed with their images.

Axes: B samples, C cameras (the base camera first), K masks, S the model's image size, L text tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.instruction import Instruction, to_mask
from dvla.model.config import ModelConfig
from dvla.model.deictic_vla import ModelInputs
from dvla.preprocessing.augmentation import apply_affine, apply_color_jitter
from dvla.preprocessing.resizing import (
    RESIZE_CONVENTIONS,
    UNDETERMINED_RESIZE,
    Letterbox,
    binarize_mask,
    build_resize_matrix,
)
from dvla.preprocessing.tokenizer import PAD_ID, Tokenizer
from dvla.preprocessing.validation import validate_array, validate_camera_images


class ProcessedObservation(NamedTuple):
    """One observation, oriented and resized for the model."""

    images: np.ndarray  # (C, S, S, 3) from 0 to 255
    state: np.ndarray  # (state_dim,) in robot units
    prompt: str
    masks: Sequence[np.ndarray] = ()  # each (S, S) bool
    robot_mask: np.ndarray | None = None  # (S, S) bool, the robot's mask for vp-fade


@dataclass(frozen=True)
class Preprocessor:
    """Converts one robot's observations to one model's inputs: `preprocess_observation` for each, then `collate`."""

    config: ModelConfig
    embodiment: Embodiment
    tokenizer: Tokenizer

    def __post_init__(self) -> None:
        if self.config.resize not in RESIZE_CONVENTIONS:
            raise UserError(f"unknown resize {self.config.resize!r}; choose from {', '.join(RESIZE_CONVENTIONS)}")
        if max(self.embodiment.state_dim, self.embodiment.action_dim) > self.config.pad_dim:
            raise UserError(
                f"this model takes states and actions of up to {self.config.pad_dim} numbers, and state_dim is "
                f"{self.embodiment.state_dim} and action_dim is {self.embodiment.action_dim}; use a larger model"
            )

    def preprocess_observation(
        self, images: Mapping[str, Any], state: Any, instruction: Instruction, robot_mask: Any = None
    ) -> ProcessedObservation:
        """Validates and resizes a user's observation. `Policy.act` describes the arguments."""
        camera_images = validate_camera_images(images, self.embodiment.cameras_base_first)
        are_square = all(image.shape[0] == image.shape[1] for image in camera_images)
        if self.config.resize == UNDETERMINED_RESIZE and not are_square:
            raise UserError(
                "the checkpoint does not record how it pads images that are not square; load it with "
                "resize='lerobot-0.4' if LeRobot 0.4 trained it, or resize='lerobot' if a later release did"
            )

        base_image = camera_images[0]
        masks: list[np.ndarray] = []
        for role, role_masks in instruction.masks.items():
            masks.extend(self._preprocess_mask(mask, role, base_image) for mask in role_masks)
        resized_robot_mask = None
        if masks and self.config.prompting.requires_robot_mask:
            if robot_mask is None:
                raise UserError("a vp-fade policy keeps the robot unfaded; pass robot_mask= along with the masks")
            resized_robot_mask = self._preprocess_mask(to_mask(robot_mask, "robot"), "robot", base_image)

        state = validate_array(state, (self.embodiment.state_dim,), "state")
        state = self.embodiment.validate_state(state)
        resized_images = np.stack([self.resize_image(image) for image in camera_images])
        return ProcessedObservation(resized_images, state, instruction.prompt, masks, resized_robot_mask)

    def collate(
        self,
        observations: Sequence[ProcessedObservation],
        device: torch.device | None = None,
        augmentation_parameters: Tensor | None = None,
        min_mask_count: int = 0,
    ) -> ModelInputs:
        """Stacks, augments, tokenizes and normalizes a batch.

        Args:
            observations: B observations.
            device: The device of the result, on which the augmentation runs. The default is the CPU.
            augmentation_parameters: (B, augmentation.PARAMETER_COUNT), uniform in [-1, 1]; None for no augmentation.
            min_mask_count: Pads K to at least this, so that a compiled model sees one shape.

        Returns:
            The model's inputs. They have no masks if K is 0.
        """
        pixels = torch.from_numpy(np.stack([observation.images for observation in observations])).to(device)
        images = pixels.permute(0, 1, 4, 2, 3).to(torch.float32, memory_format=torch.contiguous_format)
        mask_count = max(min_mask_count, *(len(observation.masks) for observation in observations))
        masks = _stack_masks(observations, mask_count, images.shape[-2:]).to(device)
        if augmentation_parameters is not None:
            images[:, 0] = apply_affine(images[:, 0], augmentation_parameters)
            masks = binarize_mask(apply_affine(masks, augmentation_parameters))
            images = 255 * apply_color_jitter(images.clamp_(min=0).div_(255), augmentation_parameters)
        images = images.div_(127.5).sub_(1)

        token_ids, token_mask = self._tokenize_batch([observation.prompt for observation in observations])
        states = np.stack([observation.state for observation in observations])
        normalized_states = self._pad_dimensions(self.embodiment.encode_state(states))
        base_camera_index = self.embodiment.cameras.index("base")
        inputs = ModelInputs(images, token_ids, token_mask, normalized_states, base_camera_index=base_camera_index)
        if mask_count:
            has_no_masks = torch.tensor([not observation.masks for observation in observations], device=device)
            inputs = inputs._replace(masks=masks[:, :-1], keep_mask=masks[:, -1] | has_no_masks[:, None, None])
        return inputs.to(images.device)

    def normalize_actions(self, chunks: np.ndarray, states: np.ndarray) -> Tensor:
        """Returns training targets (B, horizon, pad_dim).

        Args:
            chunks: (B, horizon, action_dim) in robot units.
            states: The state at the start of each chunk, (B, state_dim) in robot units.
        """
        return self._pad_dimensions(self.embodiment.encode_actions(chunks, states))

    def tokens(self, prompt: str) -> list[int]:
        """Returns the token ids of `prompt`. Raises UserError if there are more than `config.max_tokens`."""
        return self.tokenizer.encode(prompt, self.config.max_tokens, self.config.clean_prompt)

    def compute_letterbox(self, height: int, width: int) -> Letterbox:
        """Returns the region of the model's square that an image of `height` x `width` pixels fills."""
        return RESIZE_CONVENTIONS[self.config.resize].compute_letterbox(height, width, self.config.image_size)

    def resize_image(self, pixels: np.ndarray) -> np.ndarray:
        """Mirrors (if the embodiment does), resizes and pads an upright uint8 image (H, W, 3) to (S, S, 3)."""
        convention = RESIZE_CONVENTIONS[self.config.resize]
        size = self.config.image_size
        top, left, height, width = self.compute_letterbox(*pixels.shape[:2])
        resized = convention.resample(pixels, height, width, self.embodiment.mirror)
        if height == width == size:
            return resized
        padded = np.full((size, size, 3), convention.padding_value, resized.dtype)
        padded[top : top + height, left : left + width] = resized
        return padded

    def get_resize_matrices(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Returns `resize_image` for one channel of `shape` (H, W), with Pillow's filter and zero padding.

        Returns:
            `row_matrix` (S, H) and `column_matrix` (S, W), to apply as `row_matrix @ channel @ column_matrix.T`.
        """
        input_height, input_width = shape
        top, left, height, width = self.compute_letterbox(input_height, input_width)
        row_matrix = np.zeros((self.config.image_size, input_height), np.float32)
        row_matrix[top : top + height] = build_resize_matrix(input_height, height)
        column_matrix = np.zeros((self.config.image_size, input_width), np.float32)
        column_matrix[left : left + width] = build_resize_matrix(input_width, width)
        if self.embodiment.mirror:
            column_matrix = column_matrix[:, ::-1]
        return row_matrix, column_matrix

    def resize_mask(self, mask: np.ndarray) -> np.ndarray:
        """Resizes a bool mask (H, W) to (S, S), aligned with `resize_image`."""
        row_matrix, column_matrix = self.get_resize_matrices(mask.shape)
        # Empty rows and columns contribute nothing. The products run in torch, as NumPy's would start more threads.
        occupied_rows = mask.any(1)
        occupied_columns = mask.any(0)
        row_weights = torch.from_numpy(row_matrix[:, occupied_rows])
        column_weights = torch.from_numpy(column_matrix[:, occupied_columns])
        cropped_mask = torch.from_numpy(mask[occupied_rows][:, occupied_columns]).float()
        return binarize_mask((row_weights @ cropped_mask @ column_weights.T).numpy())

    def _preprocess_mask(self, mask: np.ndarray, role: str, base_image: np.ndarray) -> np.ndarray:
        height, width = base_image.shape[:2]
        if mask.shape != (height, width):
            raise UserError(
                f"the {role} mask is {mask.shape[0]}x{mask.shape[1]}, but the base image is {height}x{width}; "
                "pass a mask of the image's size"
            )
        return self.resize_mask(mask)

    def _tokenize_batch(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor | None]:
        """Returns the token ids (B, L), and the token mask (B, L), which is None if no prompt needs padding."""
        sequences = [self.tokens(prompt) for prompt in prompts]
        lengths = [len(sequence) for sequence in sequences]
        max_length = max(lengths)
        token_ids = torch.tensor([sequence + [PAD_ID] * (max_length - len(sequence)) for sequence in sequences])
        if min(lengths) == max_length:
            return token_ids, None
        return token_ids, torch.arange(max_length) < torch.tensor(lengths)[:, None]

    def _pad_dimensions(self, values: np.ndarray) -> Tensor:
        return F.pad(torch.from_numpy(values).float(), (0, self.config.pad_dim - values.shape[-1]))


def _stack_masks(observations: Sequence[ProcessedObservation], mask_count: int, shape: Sequence[int]) -> Tensor:
    """Returns bool (B, mask_count + 1, S, S): each observation's masks, then empty ones, then the robot's mask."""
    masks = np.zeros((len(observations), mask_count + 1, *shape), bool)
    for sample_index, observation in enumerate(observations):
        for mask_index, mask in enumerate(observation.masks):
            masks[sample_index, mask_index] = mask
        if observation.robot_mask is not None:
            masks[sample_index, -1] = observation.robot_mask
    return torch.from_numpy(masks)
