"""Decides how a run executes on this machine: precision, sharding, micro-batch size and compilation."""

import logging
import os
import platform
import shutil
from dataclasses import replace
from typing import NamedTuple

import torch

from dvla.checkpoints.checkpoint import Checkpoint
from dvla.data.episode import Episode
from dvla.errors import UserError
from dvla.preprocessing.preprocessor import Preprocessor
from dvla.training.config import TrainConfig
from dvla.training.datasets import DatasetSplits
from dvla.training.distributed import DistributedContext
from dvla.training.memory_estimate import ExecutionPlan, count_parameters, get_device_memory
from dvla.utils.device import supports_bfloat16

MIN_COMPILED_STEPS = 1000
PADDING_TOKEN_ID = 0
log = logging.getLogger(__name__)


class PromptTokens(NamedTuple):
    """A summary of all the prompts in a run's datasets."""

    token_ids: list[int]  # Those that occur, and the padding token, in ascending order.
    max_token_count: int  # Of one prompt.


def _get_episode_prompts(episode: Episode) -> set[str]:
    prompts: set[str] = set()
    for _, prompt_specs in episode.prompt_groups:
        prompts.update(prompt_spec.prompt for prompt_spec in prompt_specs)
    return prompts


def tokenize_prompts(initial: Checkpoint, splits: DatasetSplits) -> PromptTokens:
    """Tokenizes each prompt of `splits` for `initial`. The UserError for one that is too long names its episode."""
    preprocessor = Preprocessor(initial.config, initial.embodiment, initial.tokenizer)
    token_ids_by_prompt: dict[str, list[int]] = {}
    for dataset in splits.datasets:
        for episode in dataset.episodes:
            try:
                for prompt in _get_episode_prompts(episode):
                    if prompt not in token_ids_by_prompt:
                        token_ids_by_prompt[prompt] = preprocessor.tokens(prompt)
            except UserError as error:
                index = episode.files.episode_index
                raise UserError(
                    f"episode {index} of {dataset.root}: {error}, or pass --skip-episodes {dataset.root}:{index}"
                ) from None
    sequences = token_ids_by_prompt.values()
    return PromptTokens(sorted({PADDING_TOKEN_ID}.union(*sequences)), max(map(len, sequences)))


def create_execution_plan(
    config: TrainConfig, initial: Checkpoint, prompt_tokens: PromptTokens, distributed: DistributedContext
) -> ExecutionPlan:
    """Returns the plan that the flags request, with defaults for the model and the device where they are unset."""
    hyperparameters = config.resolve_hyperparameters(initial.config)
    if hyperparameters.batch_size % distributed.world_size:
        raise UserError(
            f"--batch-size {hyperparameters.batch_size} is not divisible by the rank count, {distributed.world_size}"
        )
    if config.parallel is None:
        uses_fsdp = initial.config.defaults.shards_weights and not hyperparameters.lora
    else:
        uses_fsdp = config.parallel == "fsdp"
    plan = ExecutionPlan(
        config=replace(initial.config, vocab=len(prompt_tokens.token_ids)),
        hyperparameters=hyperparameters,
        camera_count=len(initial.embodiment.cameras),
        prompt_token_count=prompt_tokens.max_token_count,
        world_size=distributed.world_size,
        sharded=uses_fsdp and distributed.world_size > 1,
        bf16=config.precision == "bfloat16" if config.precision else supports_bfloat16(distributed.device),
        recompute=config.recompute,
        fused_attention=distributed.device.type == "cuda",
    )
    if config.micro_batch is None:
        return plan.fit_micro_batch(get_device_memory(distributed.device))
    return replace(plan, micro_batch=min(config.micro_batch, plan.rank_batch_size))


def log_plan(
    config: TrainConfig, initial: Checkpoint, splits: DatasetSplits, plan: ExecutionPlan, device: torch.device
) -> None:
    """Logs the sizes of the model and the data, and the memory estimate."""
    parameter_count = count_parameters(initial.config).total
    training_frame_count = sum(len(indexed.episode) for indexed in splits.training)
    held_out_frame_count = sum(len(indexed.episode) for indexed in splits.held_out)
    log.info(
        f"{parameter_count / 1e6:,.2f}M parameters, {initial.config.method}, {config.strategy}; "
        f"{training_frame_count} frames, and {held_out_frame_count} held out"
    )
    log.info(plan.format_summary(get_device_memory(device)))


def validate_memory(config: TrainConfig, plan: ExecutionPlan, device: torch.device) -> None:
    """Raises UserError if the estimate of `plan` exceeds the memory of `device`, unless --micro-batch is set."""
    required_gb = plan.estimate_total_bytes() / 1e9
    available_gb = get_device_memory(device) / 1e9
    if config.micro_batch is None and required_gb > available_gb:
        raise UserError(
            f"estimated memory per rank ({required_gb:.1f} GB) exceeds device memory ({available_gb:.1f} GB); "
            "add GPUs with torchrun, set --lora 16, or set --micro-batch to skip this check"
        )


def should_compile(config: TrainConfig, step_count: int) -> bool:
    """Returns whether a run of `step_count` steps uses torch.compile, which needs a C++ compiler."""
    if config.compile is False or (config.compile is None and step_count < MIN_COMPILED_STEPS):
        return False
    compiler = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")  # As torch selects it.
    if shutil.which(compiler):
        return True
    if config.compile:
        raise UserError(f"--compile True needs the C++ compiler {compiler}; install it, or set CXX")
    log.warning(f"training without torch.compile, which is slower, because {compiler} is not installed")
    return False
