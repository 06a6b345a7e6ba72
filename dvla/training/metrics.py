"""Computes a run's training and validation metrics, and writes them to TensorBoard."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from dvla.data.mask_noise import MaskNoise
from dvla.data.sampler import ExampleSampler, IndexedEpisode, TrainingExample
from dvla.instruction import MODES
from dvla.training.train_state import TrainState

MAX_VALIDATION_EXAMPLES = 64  # Of each mode.
MAX_LOGGED_SAMPLES = 8
log = logging.getLogger(__name__)


def _remove_masks(example: TrainingExample) -> TrainingExample:
    return example._replace(observation=example.observation._replace(masks=(), robot_mask=None))


class MetricsLogger:
    """Every rank must call each method, and only the main process writes.

    Args:
        output_directory: The run's directory. The events go to its `tensorboard` subdirectory.
        state: The model to evaluate.
        completed_steps: The step that the run resumes from. TensorBoard discards earlier events of later steps.
    """

    def __init__(self, output_directory: Path, state: TrainState, completed_steps: int) -> None:
        self.state = state
        self.distributed = state.distributed
        self.last_step_time_s = time.perf_counter()
        self.writer: SummaryWriter | None = None
        if self.distributed.is_main_process:
            self.writer = SummaryWriter(str(output_directory / "tensorboard"), purge_step=completed_steps + 1)

    def log_step(
        self, step: int, examples: Sequence[TrainingExample], losses: Tensor, learning_rate: float, gradient_norm: float
    ) -> float:
        """Logs one optimizer step, and returns the mean flow loss over all ranks.

        `losses` is the flow loss and the localization loss of this rank's `examples`, (len(examples), 2).
        """
        mode_indices = torch.tensor([MODES.index(example.mode) for example in examples], device=losses.device)
        has_mode = (mode_indices == torch.arange(len(MODES), device=losses.device)[:, None]).to(losses.dtype)
        losses_and_ones = torch.cat([losses, torch.ones_like(losses[:, :1])], 1)
        sums_by_mode = self.distributed.all_reduce_sum(has_mode @ losses_and_ones)
        flow_sums, localization_sums, sample_counts = sums_by_mode.T.tolist()
        sample_count = sum(sample_counts)

        now_s = time.perf_counter()
        metrics = {
            "loss": sum(flow_sums) / sample_count,
            "locating": sum(localization_sums) / sample_count,
            "lr": learning_rate,
            "gradient_norm": gradient_norm,
            "samples_per_second": sample_count / (now_s - self.last_step_time_s),
        }
        self.last_step_time_s = now_s
        for mode, flow_sum, mode_sample_count in zip(MODES, flow_sums, sample_counts, strict=True):
            if mode_sample_count:
                metrics[f"loss/{mode}"] = flow_sum / mode_sample_count
        self._write_scalars(step, metrics)
        return metrics["loss"]

    def run_validation(self, step: int, sampler: ExampleSampler, held_out: Sequence[IndexedEpisode]) -> None:
        """Logs the flow loss of each mode of `sampler` on fixed examples, and its increase without their masks.

        A mode that no episode of `held_out` has is evaluated on the training episodes.
        """
        world_size = self.distributed.world_size
        example_count = min(MAX_VALIDATION_EXAMPLES, 2 * self.state.hyperparameters.batch_size)
        example_count = math.ceil(example_count / world_size) * world_size
        metrics = {}
        for mode in sampler.mode_weights:
            episodes = [indexed for indexed in held_out if mode in indexed.episode.modes]
            split_name = "held_out" if episodes else "training_set"
            fixed = replace(
                sampler, episodes=episodes or sampler.episodes, mode_weights={mode: 1}, seed=0, mask_noise=MaskNoise()
            )
            examples = [fixed[index] for index in range(self.distributed.rank, example_count, world_size)]
            loss = self._compute_mean_loss(examples)
            metrics[f"{split_name}/{mode}"] = loss
            if mode != "li":
                loss_without_masks = self._compute_mean_loss([_remove_masks(example) for example in examples])
                metrics[f"mask_reliance/{mode}"] = loss_without_masks - loss
        self._write_scalars(step, metrics)
        log.info(f"step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))

    @torch.no_grad()
    def log_samples(self, step: int, examples: Sequence[TrainingExample]) -> None:
        """Logs the prompts of `examples`, and an image with a column for each: its network inputs, then its masks."""
        if self.writer is None:
            return
        examples = examples[:MAX_LOGGED_SAMPLES]
        inputs = self.state.build_batch(examples, self.state.hyperparameters.augment).inputs
        assert inputs.masks is not None
        images = self.state.model.render_visual_prompt(inputs) / 2 + 0.5
        mask_images = inputs.masks.any(1)[:, None, None].expand(-1, 1, 3, -1, -1)
        panels = torch.cat([images, mask_images], 1).clamp(0, 1)  # (column, row, channel, height, width)
        grid = panels.permute(2, 1, 3, 0, 4).flatten(3).flatten(1, 2)
        self.writer.add_image("samples", grid, step)
        lines = [
            f"    {example.mode}: {example.observation.prompt!r}" for example in examples
        ]  # A Markdown code block.
        self.writer.add_text("prompts", "\n".join(lines), step)

    def close(self) -> None:
        """Flushes and closes the event file."""
        if self.writer is not None:
            self.writer.close()

    def _write_scalars(self, step: int, metrics: dict[str, float]) -> None:
        if self.writer is not None:
            for name, value in metrics.items():
                self.writer.add_scalar(name, value, step)

    def _compute_mean_loss(self, examples: Sequence[TrainingExample]) -> float:
        local_mean = self.state.compute_losses(examples).mean()
        return self.distributed.all_reduce_sum(local_mean).item() / self.distributed.world_size
