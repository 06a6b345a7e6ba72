"""The network with its optimizers and exponential moving average (EMA), on one device or on several ranks."""

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from dvla import ops
from dvla.checkpoints.checkpoint import Checkpoint
from dvla.checkpoints.loading import build_model
from dvla.data.sampler import TrainingExample
from dvla.inference.compilation import compile_blocks, override_recompile_limit
from dvla.model.flow_matching import sample_timesteps
from dvla.preprocessing.augmentation import apply_affine
from dvla.preprocessing.preprocessor import Preprocessor
from dvla.training import lora
from dvla.training.distributed import DistributedContext, gather_tensor, get_local_shard
from dvla.training.losses import LossModule, TrainingBatch
from dvla.training.memory_estimate import ExecutionPlan
from dvla.training.optimizers import create_optimizers

EMBEDDING_NAME = "pi0.embedding"
MIN_MASK_SLOTS = 2  # Even a text-only batch has (empty) masks, so that every weight receives a gradient.
MAX_GRADIENT_NORM = 1.0
RECOMPILE_LIMIT = 64


class TrainState:
    """Holds everything that an optimizer step changes. Every rank must call each method that runs the model.

    Args:
        initial: The checkpoint to start from. Its `weights` are emptied, so that no second copy stays in memory.
        plan: The hyperparameters, precision, sharding and micro-batch size.
        distributed: This process's device and rank.
        token_ids: The tokens that occur in the prompts. No other embedding row can receive a gradient, so the others
            (a sixth of π0's parameters) stay on the CPU.
        seed: The seed of the LoRA adapters.
        compiled: Whether to use torch.compile.

    Attributes:
        weights: The trainable parameters by name.
        ema_weights: Their moving averages, under the same names.
    """

    def __init__(
        self,
        initial: Checkpoint,
        plan: ExecutionPlan,
        distributed: DistributedContext,
        token_ids: Sequence[int],
        seed: int = 0,
        compiled: bool = False,
    ) -> None:
        self.plan = plan
        self.hyperparameters = plan.hyperparameters
        self.distributed = distributed
        self.compiled = compiled
        self.preprocessor = Preprocessor(initial.config, initial.embodiment, initial.tokenizer)
        if distributed.device.type == "cuda":
            ops.verify_native_ops(distributed.device)

        self.model = build_model(initial)
        self.full_embedding = initial.weights[EMBEDDING_NAME]
        initial.weights.clear()
        self.token_ids = torch.tensor(token_ids)
        self.model.pi0.embedding = nn.Parameter(self.full_embedding[self.token_ids])
        row_by_token_id = torch.zeros(len(self.full_embedding), dtype=torch.long)
        row_by_token_id[self.token_ids] = torch.arange(len(token_ids))
        self.row_by_token_id = row_by_token_id.to(distributed.device)

        if self.hyperparameters.lora:
            frozen_dtype = torch.bfloat16 if plan.bf16 and not plan.sharded else torch.float32
            lora.add_adapters(self.model, self.hyperparameters.lora, frozen_dtype, seed)
        loss_module = LossModule(self.model, plan.bf16)
        if compiled:
            self._compile_module(loss_module)
        if plan.recompute:
            self._enable_gradient_checkpointing()
        self.loss_module = self._parallelize_module(loss_module)

        self.weights: dict[str, Tensor] = {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }
        self.ema_weights = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.optimizers = self._create_optimizers()

    @torch.no_grad()
    def begin_stage(self) -> None:
        """Sets the weights to their EMA, and resets the optimizers."""
        for name, weight in self.weights.items():
            weight.copy_(self.ema_weights[name])
        self.optimizers = self._create_optimizers()

    def build_batch(self, examples: Sequence[TrainingExample], augment: bool) -> TrainingBatch:
        """Collates `examples` on this rank's device, and samples each one's noise and times from its own seed."""
        device = self.distributed.device
        augmentation_parameters = None
        if augment:
            augmentation_parameters = torch.from_numpy(
                np.stack([example.augmentation_parameters for example in examples])
            ).to(device)
        observations = [example.observation for example in examples]
        inputs = self.preprocessor.collate(observations, device, augmentation_parameters, MIN_MASK_SLOTS)
        if self.compiled:  # Another prompt length would cause a recompilation.
            inputs = inputs.pad_prompts(self.plan.prompt_token_count)
        inputs = inputs._replace(token_ids=self.row_by_token_id[inputs.token_ids])

        action_chunks = np.stack([example.actions for example in examples])
        states = np.stack([observation.state for observation in observations])
        actions = self.preprocessor.normalize_actions(action_chunks, states)

        noise_sample_count = self.hyperparameters.draws
        generators = [torch.Generator().manual_seed(example.flow_seed) for example in examples]
        noise_shape = (noise_sample_count, *actions.shape[1:])
        noise = torch.stack([torch.randn(noise_shape, generator=generator) for generator in generators])
        time = torch.stack([sample_timesteps((noise_sample_count,), generator) for generator in generators])

        target_mask = None
        if self.hyperparameters.locate_weight:
            target_mask = self._collate_target_masks(examples, augmentation_parameters)
        return TrainingBatch(inputs, actions.to(device), noise.to(device), time.to(device), target_mask)

    def accumulate_gradients(self, examples: Sequence[TrainingExample]) -> Tensor:
        """Computes the gradient of the mean loss over all ranks' `examples`, one micro-batch at a time.

        Returns:
            The flow loss and the localization loss of this rank's examples, (len(examples), 2).
        """
        micro_batches = self._split_micro_batches(examples)
        is_ddp = isinstance(self.loss_module, DistributedDataParallel)
        all_losses = []
        for index, micro_batch in enumerate(micro_batches):
            defers_sync = is_ddp and index < len(micro_batches) - 1
            with (
                self.loss_module.no_sync() if defers_sync else nullcontext(),
                override_recompile_limit(RECOMPILE_LIMIT),
            ):
                losses = self.loss_module(*self.build_batch(micro_batch, self.hyperparameters.augment))
                total_losses = losses[:, 0] + self.hyperparameters.locate_weight * losses[:, 1]
                (total_losses.sum() / len(examples)).backward()
            all_losses.append(losses.detach())
        return torch.cat(all_losses)

    @torch.no_grad()
    def step_optimizers(self, learning_rate: float) -> float:
        """Clips the gradients, updates the weights and their EMA, and clears the gradients.

        Returns:
            The gradient norm before clipping. If it is not finite, the update is skipped.
        """
        norm_tensor = nn.utils.clip_grad_norm_(self.weights.values(), MAX_GRADIENT_NORM, foreach=True)
        gradient_norm = float(gather_tensor(norm_tensor))
        if math.isfinite(gradient_norm):
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate
                optimizer.step()
            ema_shards = [get_local_shard(weight) for weight in self.ema_weights.values()]
            weight_shards = [get_local_shard(weight) for weight in self.weights.values()]
            torch._foreach_lerp_(ema_shards, weight_shards, 1 - self.hyperparameters.ema)
        self.model.zero_grad()
        return gradient_norm

    def compute_losses(self, examples: Sequence[TrainingExample]) -> Tensor:
        """Returns the flow loss of each example, (len(examples),), without augmentation or gradients."""
        flow_losses = []
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for micro_batch in self._split_micro_batches(examples):
                losses = self.loss_module(*self.build_batch(micro_batch, augment=False))
                flow_losses.append(losses[:, 0])
        if self.plan.sharded:  # FSDP keeps the root's parameters gathered until a backward pass.
            self.loss_module.reshard()
        return torch.cat(flow_losses)

    @torch.no_grad()
    def export_ema_checkpoint(self, initial: Checkpoint) -> Checkpoint:
        """Returns `initial` with the EMA weights on the CPU, and LoRA merged. Only the main process gets weights."""
        weights = {}
        for name, parameter in self.model.named_parameters():
            weight = gather_tensor(self.ema_weights.get(name, parameter))  # A frozen parameter has no EMA.
            if self.distributed.is_main_process:
                weights[name] = weight.cpu()
        if self.distributed.is_main_process:
            self.full_embedding[self.token_ids] = weights[EMBEDDING_NAME]
            weights[EMBEDDING_NAME] = self.full_embedding
            lora.merge_adapters(weights)
        return replace(initial, weights=weights)

    def _compile_module(self, loss_module: LossModule) -> None:
        if self.plan.config.defaults.compiles_by_block or self.distributed.world_size > 1 or self.plan.recompute:
            compile_blocks(self.model)
        else:
            loss_module.compile()

    def _enable_gradient_checkpointing(self) -> None:
        for block in self.model.get_blocks().values():
            block.forward = partial(  # type: ignore[method-assign]
                torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
            )

    def _parallelize_module(self, loss_module: LossModule) -> Any:
        """Moves `loss_module` to the device, and applies DDP or FSDP if there are several ranks."""
        distributed = self.distributed
        if not self.plan.sharded:
            loss_module.to(distributed.device)
            if distributed.world_size == 1:
                return loss_module
            return DistributedDataParallel(loss_module, gradient_as_bucket_view=True)
        # The blocks return keys and values as views. That is safe, because training never modifies them in place.
        warnings.filterwarnings("ignore", ".*returned a view tensor")
        mesh = init_device_mesh(distributed.device.type, (distributed.world_size,))
        precision_policy = fsdp.MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if self.plan.bf16 else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        for block in self.model.get_blocks().values():
            fsdp.fully_shard(block, mesh=mesh, mp_policy=precision_policy)
        return fsdp.fully_shard(loss_module, mesh=mesh)

    def _create_optimizers(self) -> list[torch.optim.Optimizer]:
        muon_dtype = torch.bfloat16 if self.plan.bf16 else torch.float32
        return create_optimizers(self.model, self.weights, self.hyperparameters, muon_dtype)

    def _split_micro_batches(self, examples: Sequence[TrainingExample]) -> list[Sequence[TrainingExample]]:
        size = self.plan.micro_batch
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _collate_target_masks(
        self, examples: Sequence[TrainingExample], augmentation_parameters: Tensor | None
    ) -> Tensor:
        """Returns (len(examples), 1, image_size, image_size) masks, transformed like the base images."""
        image_size = self.model.config.image_size
        empty_mask = np.zeros((image_size, image_size), bool)
        masks = np.stack([empty_mask if example.target_mask is None else example.target_mask for example in examples])
        target_mask = torch.from_numpy(masks).to(self.distributed.device)[:, None].float()
        if augmentation_parameters is None:
            return target_mask
        return apply_affine(target_mask, augmentation_parameters)
