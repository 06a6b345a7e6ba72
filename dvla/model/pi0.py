"""π0 from the image tokens onward: a VLM that encodes the observation, and an expert that predicts the flow's velocity.

Axes: B samples, G noise samples, N image tokens, L text tokens, W width, H horizon, A padded state and action size.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dvla.model.config import ModelConfig
from dvla.model.flow_matching import get_euler_times, integrate_flow
from dvla.model.gemma import Gemma, KVCache, PositionInfo
from dvla.model.layers import Float32Linear, RMSNorm


class PrefixCache(NamedTuple):
    """All that the action tokens attend to, computed once for each observation."""

    kv_caches: list[KVCache]  # by layer: the images, the text and the state
    action_positions: PositionInfo


def embed_time(time: Tensor, width: int) -> Tensor:
    """Returns the sinusoidal embedding (..., width) of `time` (...), with periods from 0.004 to 4."""
    periods = 0.004 * 1000 ** torch.linspace(0, 1, width // 2, device=time.device, dtype=torch.float32)
    angles = time[..., None] * (2 * math.pi / periods)
    return torch.cat([angles.sin(), angles.cos()], -1)


class Pi0(nn.Module):
    """The VLM, the action expert and their projections."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(torch.empty(config.vocab, config.vlm.width))
        if not self.embedding.is_meta:
            nn.init.normal_(self.embedding, std=config.vlm.width**-0.5)
        width = config.expert.width
        self.vlm = Gemma(config.vlm, kv_only=True)
        self.expert = Gemma(config.expert)
        self.norm = RMSNorm(width)
        self.state_proj = Float32Linear(config.pad_dim, width)
        self.action_in_proj = Float32Linear(config.pad_dim, width)
        self.action_time_mlp_in = Float32Linear(2 * width, width)
        self.action_time_mlp_out = Float32Linear(width, width)
        self.action_out_proj = Float32Linear(width, config.pad_dim)

    def encode_prefix(
        self, image_tokens: Tensor, token_ids: Tensor, token_mask: Tensor | None, state: Tensor
    ) -> PrefixCache:
        """Runs the VLM on the images and the text, and the expert on the state.

        Args:
            image_tokens: (B, N, W).
            token_ids: (B, L).
            token_mask: (B, L), false for padding; None without padding.
            state: Normalized, (B, A).
        """
        text_tokens = F.embedding(token_ids, self.embedding).float() * self.config.vlm.width**0.5
        prefix = torch.cat([image_tokens.float(), text_tokens], 1)
        state_index = prefix.shape[1]
        suffix_length = 1 + self.config.horizon
        if token_mask is None:
            indices = torch.arange(state_index + suffix_length, device=token_ids.device)[None]
        else:
            token_mask = F.pad(token_mask, (image_tokens.shape[1], suffix_length), value=True)
            indices = token_mask.cumsum(1) - 1  # Padding takes no position.
        positions = PositionInfo.from_positions(indices, self.config.vlm.head_dim, token_mask)

        _, kv_caches = self.vlm(prefix[:, None], positions.get_segment(0, state_index), kv_only=True)
        state_token = self.state_proj(state)[:, None, None]
        state_positions = positions.get_segment(state_index, state_index + 1)
        _, kv_caches = self.expert(state_token, state_positions, kv_caches, kv_only=True)
        return PrefixCache(kv_caches, positions.get_segment(state_index + 1, state_index + suffix_length))

    def predict_velocity(self, prefix: PrefixCache, actions: Tensor, time: Tensor) -> Tensor:
        """Returns the flow's velocity (B, G, H, A) at noisy `actions` (B, G, H, A) and `time` (B, G)."""
        weight, time_bias = self._fuse_input_projections(time)
        return self._run_expert(prefix, weight, actions, time_bias)

    def sample_actions(self, prefix: PrefixCache, noise: Tensor) -> Tensor:
        """Returns the normalized actions (B, H, A) that the flow reaches from `noise` (B, H, A)."""
        times = get_euler_times(self.config.flow_steps, noise.device)
        weight, time_biases = self._fuse_input_projections(times)
        kv_caches = [kv_cache.preallocate(self.config.horizon) for kv_cache in prefix.kv_caches]
        predict_velocity = partial(self._run_expert, prefix._replace(kv_caches=kv_caches), weight)
        return integrate_flow(predict_velocity, noise[:, None], time_biases.unbind())[:, 0]

    def _fuse_input_projections(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """Folds the two linear layers before the SiLU into a weight (W, A) and a bias (..., 1, W) for each time."""
        first = self.action_in_proj
        second = self.action_time_mlp_in
        with torch.autocast(time.device.type, enabled=False):
            time_embedding = embed_time(time[..., None], first.out_features)
            time_bias = second(torch.cat([first.bias.expand_as(time_embedding), time_embedding], -1))
            weight = second.weight[:, : first.out_features] @ first.weight
        return weight, time_bias

    def _run_expert(self, prefix: PrefixCache, weight: Tensor, actions: Tensor, time_bias: Tensor) -> Tensor:
        with torch.autocast(actions.device.type, enabled=False):
            x = self.action_time_mlp_out(F.silu(F.linear(actions, weight) + time_bias))
        x, _ = self.expert(x, prefix.action_positions, prefix.kv_caches)
        return self.action_out_proj(self.norm(x))
