"""How a step is split into ranks and micro-batches, and an analytic estimate of the memory that it needs."""

import math
import os
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from dvla.model.config import ModelConfig, TransformerConfig
from dvla.model.deictic_vla import DeicticVLA
from dvla.training.config import Hyperparameters
from dvla.training.distributed import get_local_world_size

USABLE_MEMORY_FRACTION = 0.85  # The rest is for allocator fragmentation, libraries and their workspaces.
FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2
TRAINED_PARAMETER_BYTES = 5 * FLOAT32_BYTES  # The weight, its gradient, AdamW's two moments and the EMA.
FSDP_BLOCK_PARAMETER_BYTES = 14  # Two blocks are gathered at a time, while one's gradient is reduced in float32.
IMAGE_VALUE_BYTES = 6  # A float32 and a bfloat16 copy.


def get_device_memory(device: torch.device) -> float:
    """Returns the bytes of memory that one rank has on `device`."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / get_local_world_size()


class ParameterCounts(NamedTuple):
    """The sizes of a network, in scalar parameters."""

    total: int
    block_matrices: int  # In the transformer layers' matrices, which LoRA freezes.
    per_lora_rank: int  # In adapters of rank 1 for all those matrices.


def count_parameters(config: ModelConfig) -> ParameterCounts:
    """Counts the parameters of the network of `config`, without allocating them."""
    with torch.device("meta"):
        model = DeicticVLA(config)
    linears = model.get_block_linears().values()
    return ParameterCounts(
        total=sum(parameter.numel() for parameter in model.parameters()),
        block_matrices=sum(linear.weight.numel() for linear in linears),
        per_lora_rank=sum(linear.in_features + linear.out_features for linear in linears),
    )


@dataclass(frozen=True)
class ExecutionPlan:
    """The settings that determine a step's memory use. All estimates are for one rank."""

    config: ModelConfig  # Its `vocab` counts only the tokens that are trained.
    hyperparameters: Hyperparameters
    camera_count: int
    prompt_token_count: int  # Tokens in the longest prompt.
    world_size: int = 1
    sharded: bool = False  # FSDP instead of DDP.
    bf16: bool = True
    recompute: bool = False  # Gradient checkpointing.
    micro_batch: int = 1  # Samples per forward pass.
    fused_attention: bool = True  # Whether bfloat16 attention stores no score matrix. float32 attention never does.

    @property
    def rank_batch_size(self) -> int:
        """The samples that each rank processes per step."""
        return self.hyperparameters.batch_size // self.world_size

    def estimate_state_bytes(self) -> float:
        """Returns the bytes of the weights, gradients, optimizer state, EMA and temporary weight copies."""
        counts = count_parameters(self.config)
        lora_rank = self.hyperparameters.lora
        frozen_count = counts.block_matrices if lora_rank else 0
        trained_count = counts.total - frozen_count + lora_rank * counts.per_lora_rank
        frozen_parameter_bytes = BFLOAT16_BYTES if self.bf16 and not self.sharded else FLOAT32_BYTES
        persistent_bytes = TRAINED_PARAMETER_BYTES * trained_count + frozen_parameter_bytes * frozen_count
        if self.sharded:
            gathered_bytes = FSDP_BLOCK_PARAMETER_BYTES * counts.block_matrices / self.config.vlm.depth
            return persistent_bytes / self.world_size + gathered_bytes
        if not self.bf16:
            return persistent_bytes
        autocast_copy_count = trained_count
        if self.recompute and not lora_rank:  # A recomputed block does not keep its copies.
            autocast_copy_count -= counts.block_matrices
        return persistent_bytes + BFLOAT16_BYTES * autocast_copy_count

    def estimate_activation_bytes(self) -> float:
        """Returns the bytes that one sample keeps for the backward pass."""
        config = self.config
        value_bytes = BFLOAT16_BYTES if self.bf16 else FLOAT32_BYTES
        noise_sample_count = self.hyperparameters.draws
        image_tokens = self.camera_count * config.patch_count
        prefix_tokens = image_tokens + self.prompt_token_count
        action_tokens = noise_sample_count * config.horizon

        def estimate_token_bytes(tower: TransformerConfig, key_count: int, is_gemma: bool) -> int:
            """Returns the bytes that one layer keeps for a token that attends to `key_count` keys."""
            score_count = key_count if self.bf16 and not self.fused_attention else 0
            attention_values = tower.heads * (4 * tower.head_dim + score_count)
            mlp_values = (4 if is_gemma else 2) * tower.mlp  # Gemma's MLP is gated.
            norm_bytes = (16 if is_gemma else 8) * tower.width
            return value_bytes * (mlp_values + attention_values + 2 * tower.width) + norm_bytes

        retained_bytes = 0
        recomputed_layer_bytes = 0
        for tower, layer_count, token_count, key_count, is_gemma in (
            (config.vision, config.vision.depth, image_tokens, config.patch_count, False),
            (config.vlm, config.vlm.depth - 1, prefix_tokens, prefix_tokens, True),  # The last layer is KV-only.
            (config.expert, config.expert.depth, action_tokens, prefix_tokens + config.horizon, True),
        ):
            layer_bytes = token_count * estimate_token_bytes(tower, key_count, is_gemma)
            if self.recompute:  # Each layer keeps only its input, and one layer is recomputed at a time.
                retained_bytes += layer_count * token_count * tower.width * FLOAT32_BYTES
                recomputed_layer_bytes = max(recomputed_layer_bytes, layer_bytes)
            else:
                retained_bytes += layer_count * layer_bytes

        kv_cache_values = config.vlm.depth * prefix_tokens * 2 * config.vlm.head_dim
        kv_cache_bytes = (1 + noise_sample_count) * kv_cache_values * value_bytes
        image_bytes = self.camera_count * 3 * config.image_size**2 * IMAGE_VALUE_BYTES
        return retained_bytes + recomputed_layer_bytes + kv_cache_bytes + image_bytes

    def estimate_total_bytes(self) -> float:
        """Returns the peak bytes of a step."""
        return self.estimate_state_bytes() + self.micro_batch * self.estimate_activation_bytes()

    def fit_micro_batch(self, device_bytes: float) -> Self:
        """Returns a copy with the fewest micro-batches that fit in `device_bytes`, of sizes as equal as possible."""
        free_bytes = USABLE_MEMORY_FRACTION * device_bytes - self.estimate_state_bytes()
        max_micro_batch = max(int(free_bytes // self.estimate_activation_bytes()), 1)
        micro_batch_count = math.ceil(self.rank_batch_size / max_micro_batch)
        return replace(self, micro_batch=math.ceil(self.rank_batch_size / micro_batch_count))

    def format_summary(self, device_bytes: float) -> str:
        """Returns two lines of text: the split of a step, and the memory estimate against `device_bytes`."""
        micro_batch_count = math.ceil(self.rank_batch_size / self.micro_batch)
        split = f"{micro_batch_count} micro-batches × {self.micro_batch} samples"
        if self.world_size > 1:
            split = f"{self.world_size} ranks ({'fsdp' if self.sharded else 'ddp'}) × {split}"
        state_gb = self.estimate_state_bytes() / 1e9
        activation_gb = self.micro_batch * self.estimate_activation_bytes() / 1e9
        return (
            f"each step: {split}\n"
            f"memory estimate for each rank: {state_gb + activation_gb:.1f} of {device_bytes / 1e9:.0f} GB "
            f"({state_gb:.1f} for the weights and the optimizer, {activation_gb:.1f} for activations)"
        )
