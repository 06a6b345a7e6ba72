"""The training losses: flow matching, and an auxiliary loss for locating the target.

Axes: B samples, G noise samples, H horizon, A padded action size, S image size.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dvla.model.deictic_vla import DeicticVLA, ModelInputs
from dvla.model.flow_matching import compute_flow_loss
from dvla.model.pi0 import PrefixCache

LOCALIZATION_CHANNEL_COUNT = 4  # The leading channels of a patch's attention value, whose sum is its logit.


class TrainingBatch(NamedTuple):
    """The arguments of `LossModule.forward`."""

    inputs: ModelInputs
    actions: Tensor  # (B, H, A), normalized
    noise: Tensor  # (B, G, H, A)
    time: Tensor  # (B, G)
    target_mask: Tensor | None  # (B, 1, S, S) in [0, 1]; None disables the localization loss


def compute_localization_loss(
    prefix: PrefixCache, target_mask: Tensor, patch_size: int, base_camera_index: int
) -> Tensor:
    """Trains the second half of the VLM's layers to encode the target's patches in their attention values.

    The flow loss alone takes thousands of steps to associate a word with an object. This loss adds no parameters.

    Args:
        prefix: The encoded observations.
        target_mask: The target in the base image, (B, 1, S, S) in [0, 1].
        patch_size: The side of an image patch in pixels.
        base_camera_index: The base camera's index in the token sequence.

    Returns:
        The KL divergence between the target's and the predicted distribution over patches, (B,). An empty mask gives 0.
    """
    coverage = F.avg_pool2d(target_mask, patch_size).flatten(1)
    distribution = coverage / coverage.sum(1, keepdim=True).clamp(min=1e-6)
    patch_count = distribution.shape[1]
    base_tokens = slice(base_camera_index * patch_count, (base_camera_index + 1) * patch_count)
    kv_caches = prefix.kv_caches[len(prefix.kv_caches) // 2 :]
    logits = torch.stack(
        [kv_cache.values[:, 0, base_tokens, :LOCALIZATION_CHANNEL_COUNT].float().sum(-1) for kv_cache in kv_caches]
    )
    divergence = torch.xlogy(distribution, distribution) - distribution * logits.log_softmax(-1)
    return divergence.sum(-1).mean(0)


class LossModule(nn.Module):
    """Computes the losses of `model` in one `forward` call, which DDP, FSDP and torch.compile can wrap.

    Args:
        model: The network.
        bf16: Whether matrix multiplications run in bfloat16.
    """

    def __init__(self, model: DeicticVLA, bf16: bool) -> None:
        super().__init__()
        self.model = model
        self.bf16 = bf16

    def forward(
        self, inputs: ModelInputs, actions: Tensor, noise: Tensor, time: Tensor, target_mask: Tensor | None
    ) -> Tensor:
        """Returns each sample's flow loss and localization loss, (B, 2). `TrainingBatch` lists the shapes."""
        with torch.autocast(noise.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            prefix = self.model.encode_prefix(inputs)
            predict_velocity = partial(self.model.pi0.predict_velocity, prefix)
            flow_loss = compute_flow_loss(predict_velocity, actions, noise, time).mean((1, 2))
        if target_mask is None:
            localization_loss = torch.zeros_like(flow_loss)
        else:
            patch_size = self.model.config.patch
            localization_loss = compute_localization_loss(prefix, target_mask, patch_size, inputs.base_camera_index)
        return torch.stack([flow_loss, localization_loss], 1)
