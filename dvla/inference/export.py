"""Exports a small policy as one graph from camera images to robot actions, for hosts without dvla or its extension."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dvla.embodiment import unwrap_axis_angle
from dvla.errors import MissingDependencyError, UserError, format_install_hint
from dvla.model.deictic_vla import DeicticVLA, ModelInputs
from dvla.preprocessing.preprocessor import Preprocessor
from dvla.preprocessing.resizing import binarize_mask
from dvla.preprocessing.tokenizer import PAD_ID
from dvla.preprocessing.validation import MAX_IMAGE_SIDE_PX
from dvla.utils.file_io import atomic_write

MASK_COUNT = 4
EXPORTABLE_RESIZES = ("dvla", "openpi")  # the conventions that `Preprocessor.get_resize_matrices` reproduces


class ExportablePolicy(nn.Module):
    """`model` between its preprocessing and the conversion to robot units, for images of `image_shape` (H, W).

    Resizing and normalization are linear, so their coefficients are read from `preprocessor` into buffers.
    """

    row_matrix: Tensor
    column_matrix: Tensor
    state_mean: Tensor
    state_scale: Tensor
    state_minimum: Tensor
    state_maximum: Tensor
    action_mean: Tensor
    action_scale: Tensor
    delta_matrix: Tensor

    def __init__(self, model: DeicticVLA, preprocessor: Preprocessor, image_shape: tuple[int, int]) -> None:
        super().__init__()
        self.model = model
        embodiment = preprocessor.embodiment
        self.embodiment = embodiment
        row_matrix, column_matrix = preprocessor.get_resize_matrices(image_shape)
        state_stats, action_stats = embodiment.require_statistics()
        state_minimum, state_maximum = embodiment.compute_state_bounds()
        delta_matrix = np.zeros((embodiment.state_dim, embodiment.action_dim))
        delta_matrix[embodiment.delta_dims, embodiment.delta_dims] = 1
        buffers = {
            "row_matrix": row_matrix,
            "column_matrix": column_matrix.T.copy(),
            "state_mean": state_stats.mean,
            "state_scale": embodiment.compute_state_scale(),
            "state_minimum": state_minimum,
            "state_maximum": state_maximum,
            "action_mean": action_stats.mean,
            "action_scale": action_stats.scale,
            "delta_matrix": delta_matrix,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(
        self, images: Tensor, state: Tensor, tokens: Tensor, masks: Tensor, keep: Tensor, noise: Tensor
    ) -> Tensor:
        """Predicts one action chunk. The parameter names are the graph's input names.

        Args:
            images: uint8 (cameras, H, W, 3), the base camera first.
            state: (state_dim,) in robot units.
            tokens: int64 (max_tokens,), padded with zeros.
            masks: Bool (MASK_COUNT, H, W), padded with empty masks.
            keep: Bool (H, W), the pixels that vp-fade leaves unfaded: the robot, or all without masks.
            noise: (horizon, pad_dim), standard normal.

        Returns:
            (horizon, action_dim) in robot units. A graph cannot raise, so a state out of bounds gives NaN.
        """
        embodiment = self.embodiment
        if dims := embodiment.axis_angle_dims:
            rotation = unwrap_axis_angle(state[dims], self.state_mean[dims])
            state = torch.cat([state[: dims.start], rotation, state[dims.stop :]])
        normalized_state = (state - self.state_mean) / self.state_scale
        normalized_state = F.pad(normalized_state, (0, noise.shape[1] - embodiment.state_dim))
        resized_masks = binarize_mask(self.row_matrix @ torch.cat([masks, keep[None]]).float() @ self.column_matrix)
        keep_mask = resized_masks[-1] | keep.all()  # Without masks, the padding stays unfaded too.
        inputs = ModelInputs(
            images=self._resize_images(images)[None],
            token_ids=tokens[None],
            token_mask=tokens[None] != PAD_ID,
            state=normalized_state[None],
            masks=resized_masks[None, :-1],
            keep_mask=keep_mask[None],
            base_camera_index=embodiment.cameras.index("base"),
        )
        normalized_actions = self.model(inputs, noise[None])[0, :, : embodiment.action_dim]
        actions = normalized_actions * self.action_scale + self.action_mean + state @ self.delta_matrix
        is_valid = ((state >= self.state_minimum) & (state <= self.state_maximum)).all()
        return torch.where(is_valid, actions, torch.nan)

    def _resize_images(self, images: Tensor) -> Tensor:
        """Returns (cameras, 3, S, S) in [-1, 1]. Like Pillow, it rounds after each axis."""
        pixels = images.permute(0, 3, 1, 2).float()
        pixels = (pixels @ self.column_matrix + 0.5).floor()
        pixels = (self.row_matrix @ pixels + 0.5).floor()
        return pixels / 127.5 - 1


def validate_export(preprocessor: Preprocessor, path: Path, image_shape: tuple[int, int]) -> None:
    """Raises UserError or MissingDependencyError unless `export_policy` can write the graph."""
    config = preprocessor.config
    if not config.defaults.is_exportable or config.resize not in EXPORTABLE_RESIZES:
        raise UserError(
            f"only small policies with a resize in {EXPORTABLE_RESIZES} export, and this one has "
            f"profile={config.profile!r} and resize={config.resize!r}; use Policy.act"
        )
    if path.suffix not in (".pt2", ".onnx"):
        raise UserError(f"{path} has an unknown suffix; use .pt2 for torch.export or .onnx")
    if path.suffix == ".onnx" and not find_spec("onnxscript"):
        raise MissingDependencyError(f"ONNX export needs onnxscript; {format_install_hint('onnx')}")
    if len(image_shape) != 2 or any(side not in range(1, MAX_IMAGE_SIDE_PX + 1) for side in image_shape):
        raise UserError(f"image_shape is {image_shape}; pass a height and a width from 1 to {MAX_IMAGE_SIDE_PX}")


def export_policy(model: DeicticVLA, preprocessor: Preprocessor, path: Path, image_shape: tuple[int, int]) -> None:
    """Writes `ExportablePolicy` as a graph. The arguments must have passed `validate_export`.

    Args:
        model: The network, in float32 on the CPU.
        preprocessor: Its preprocessing.
        path: A .pt2 file for torch.export, or an .onnx file.
        image_shape: The height and width of every camera's images, in pixels.
    """
    config = preprocessor.config
    embodiment = preprocessor.embodiment
    example_inputs = {
        "images": torch.zeros(len(embodiment.cameras), *image_shape, 3, dtype=torch.uint8),
        "state": torch.zeros(embodiment.state_dim),
        "tokens": torch.ones(config.max_tokens, dtype=torch.int64),
        "masks": torch.zeros(MASK_COUNT, *image_shape, dtype=torch.bool),
        "keep": torch.ones(image_shape, dtype=torch.bool),
        "noise": torch.zeros(config.horizon, config.pad_dim),
    }
    module = ExportablePolicy(model, preprocessor, image_shape).eval()
    program = torch.export.export(module, (), example_inputs)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix == ".pt2":
            torch.export.save(program, file)
        else:
            onnx_program = torch.onnx.export(program, output_names=["actions"], verbose=False)
            assert onnx_program is not None
            file.write(onnx_program.model_proto.SerializeToString())
