"""DeicticVLA: π0 with masks drawn on the base image (Eq. 7) or added to its tokens (Eq. 8-9 and 12).

Axes: B samples, C cameras (the base camera first), K masks, S image size, L text tokens, H horizon,
A padded state and action size.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dvla import ops
from dvla.model.config import FusionPoint, ModelConfig
from dvla.model.gemma import GemmaBlock
from dvla.model.pi0 import Pi0, PrefixCache
from dvla.model.siglip import SigLIP, SiglipBlock


class ModelInputs(NamedTuple):
    """A batch of preprocessed observations."""

    images: Tensor  # (B, C, 3, S, S) in [-1, 1]
    token_ids: Tensor  # (B, L)
    token_mask: Tensor | None  # (B, L), false for padding; None without padding
    state: Tensor  # (B, A), normalized
    masks: Tensor | None = None  # (B, K, S, S) bool, padded with empty masks; None if no sample has a mask
    keep_mask: Tensor | None = None  # (B, S, S) bool, left unfaded by vp-fade: the robot, or all without masks
    base_camera_index: int = 0  # the base camera's index in the token sequence

    def to(self, device: torch.device) -> "ModelInputs":
        """Returns the inputs on `device`."""
        return ModelInputs._make(value.to(device) if isinstance(value, Tensor) else value for value in self)

    def pad_prompts(self, token_count: int) -> "ModelInputs":
        """Returns equivalent inputs with L = `token_count`, and with a token mask."""
        token_mask = self.token_mask
        if token_mask is None:
            token_mask = torch.ones_like(self.token_ids, dtype=torch.bool)
        padding = (0, token_count - self.token_ids.shape[1])
        return self._replace(token_ids=F.pad(self.token_ids, padding), token_mask=F.pad(token_mask, padding))


class DeicticVLA(nn.Module):
    """The whole network: SigLIP, π0 and the mask prompting of `config.method`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.fusion_points = config.fusion_points
        self.vision = SigLIP(config)
        self.pi0 = Pi0(config)
        if self.fusion_points:  # It has no bias, so an empty mask changes nothing.
            self.mask_embedding = nn.Parameter(torch.zeros(config.patch**2, config.vision.width))

    def forward(self, inputs: ModelInputs, noise: Tensor) -> Tensor:
        """Returns normalized actions (B, H, A), sampled from `noise` (B, H, A)."""
        return self.pi0.sample_actions(self.encode_prefix(inputs), noise)

    def encode_prefix(self, inputs: ModelInputs) -> PrefixCache:
        """Encodes the observation and the instruction, for π0 to predict actions from."""
        batch_size = inputs.images.shape[0]

        def add_mask_embedding(tokens: Tensor, point: FusionPoint) -> Tensor:
            if inputs.masks is None or point not in self.fusion_points:
                return tokens
            tokens_by_sample = tokens.reshape(batch_size, -1, tokens.shape[-1])
            return ops.mask_embed(tokens_by_sample, inputs.masks, self.mask_embedding).view_as(tokens)

        images = self.render_visual_prompt(inputs)
        tokens = self.vision(images.flatten(0, 1), add_mask_embedding)
        tokens = tokens.reshape(batch_size, -1, tokens.shape[-1])
        if inputs.base_camera_index:
            base_end = (inputs.base_camera_index + 1) * self.config.patch_count
            reordered = tokens[:, :base_end].roll(-self.config.patch_count, 1)
            tokens = torch.cat([reordered, tokens[:, base_end:]], 1)
        return self.pi0.encode_prefix(tokens, inputs.token_ids, inputs.token_mask, inputs.state)

    def render_visual_prompt(self, inputs: ModelInputs) -> Tensor:
        """Returns the images (B, C, 3, S, S) as the vision tower sees them."""
        if inputs.masks is None or self.config.prompting.rendering is None:
            return inputs.images
        base_image = inputs.images[:, 0]
        if self.config.prompting.rendering == "boxes":
            line_width = max(1, round(self.config.image_size / 100))
            base_image = ops.draw_boxes(base_image, inputs.masks, line_width)
        else:
            assert inputs.keep_mask is not None
            base_image = ops.fade(base_image, inputs.masks, inputs.keep_mask)
        return torch.cat([base_image[:, None], inputs.images[:, 1:]], 1)

    def get_blocks(self) -> dict[str, GemmaBlock | SiglipBlock]:
        """Returns the transformer layers of all three towers, by module name."""
        return {name: module for name, module in self.named_modules() if isinstance(module, GemmaBlock | SiglipBlock)}

    def get_block_linears(self) -> dict[str, nn.Linear]:
        """Returns the linear layers inside the transformer layers, by module name."""
        return {
            name: module
            for block_name, block in self.get_blocks().items()
            for name, module in block.named_modules(prefix=block_name)
            if isinstance(module, nn.Linear)
        }

    def get_parameter_dtypes(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Returns each parameter's dtype for inference in `dtype`. Norms and small projections stay float32."""
        linears = [self.vision.embed, self.vision.projector, *self.get_block_linears().values()]
        large_parameters = {self.pi0.embedding, *(parameter for linear in linears for parameter in linear.parameters())}
        return {
            name: dtype if parameter in large_parameters else torch.float32
            for name, parameter in self.named_parameters()
        }
