"""The training loop. Each step's data and noise depend only on the seed and the step, so a resumed run is exact."""

import ctypes
import logging
import math
import platform
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from dvla.checkpoints import storage
from dvla.checkpoints.checkpoint import Checkpoint
from dvla.data.sampler import ExampleSampler, FrameLoader, TrainingExample
from dvla.errors import UserError
from dvla.instruction import MODES, ROLES
from dvla.training import checkpointing
from dvla.training.config import TrainConfig, TrainingStage
from dvla.training.data_loader import iterate_batches
from dvla.training.datasets import DatasetSplits
from dvla.training.metrics import MetricsLogger
from dvla.training.train_state import TrainState

FIRST_STAGE_DIRECTORY = "first-stage"
M_TRIM_THRESHOLD = -1  # The parameter numbers of glibc's mallopt.
M_MMAP_THRESHOLD = -3
log = logging.getLogger(__name__)


def reuse_freed_memory() -> None:
    """Stops glibc from returning freed activations to the system. The page faults cost a seventh of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yields a list that collects SIGTERM and SIGINT, so that a step can finish. A second SIGINT raises at once."""
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


class Trainer:
    """Runs the steps of a training run, with periodic validation and checkpoints.

    Args:
        config: The run's flags.
        initial: The checkpoint that the run started from. Only its metadata is read.
        splits: The training and held-out episodes.
        state: The model and optimizers, already restored if the run is being resumed.
        completed_steps: The number of steps that `state` has been trained for.
    """

    def __init__(
        self, config: TrainConfig, initial: Checkpoint, splits: DatasetSplits, state: TrainState, completed_steps: int
    ) -> None:
        self.config = config
        self.initial = initial
        self.splits = splits
        self.state = state
        self.distributed = state.distributed
        self.hyperparameters = state.hyperparameters
        self.stages = config.get_stages(self.hyperparameters.steps)
        self.completed_steps = max(completed_steps, self.stages[0].steps.start)  # A skipped stage counts as completed.
        self.frame_loader = FrameLoader(state.preprocessor, config.out, 1e9 * config.cache_gb)

    def train_stages(self) -> None:
        """Runs all remaining steps. After SIGTERM or SIGINT, it saves a checkpoint and raises SystemExit."""
        with (
            closing(MetricsLogger(self.config.out, self.state, self.completed_steps)) as metrics,
            tqdm(
                total=self.hyperparameters.steps,
                initial=self.completed_steps,
                unit="step",
                disable=not self.distributed.is_main_process,
            ) as progress_bar,
            logging_redirect_tqdm(),
            _defer_signals() as received_signals,
        ):
            for stage in self.stages:
                if self.completed_steps in stage.steps:
                    self._train_stage(stage, metrics, progress_bar, received_signals)
        log.info(f"The policy is in {self.config.out}")

    def save_checkpoint(self, stage: TrainingStage) -> None:
        """Saves the EMA policy and the training state. At the end of a first `stage`, it also keeps that policy."""
        checkpoint = self._add_trained_modes(self.state.export_ema_checkpoint(self.initial), stage)
        if self.completed_steps == stage.steps.stop and stage != self.stages[-1]:
            directory = self.config.out / FIRST_STAGE_DIRECTORY
            self.distributed.run_on_main_process(lambda: storage.save_checkpoint(directory, checkpoint))
        checkpointing.save_training_state(self.config.out, self.state, checkpoint, self.completed_steps)

    def _train_stage(
        self, stage: TrainingStage, metrics: MetricsLogger, progress_bar: tqdm, received_signals: list[int]
    ) -> None:
        config = self.config
        sampler = ExampleSampler(
            self.splits.training,
            self.frame_loader,
            stage.mode_weights,
            config.seed,
            self.hyperparameters.reword,
            self.hyperparameters.locate_weight > 0,
            config.mask_noise,
        )
        progress_bar.set_description("+".join(stage.mode_weights))
        if self.completed_steps == stage.steps.start:
            self.state.begin_stage()
        steps = range(self.completed_steps, stage.steps.stop)
        batches = iterate_batches(sampler, steps, self.hyperparameters.batch_size, self.distributed, config.workers)
        with closing(batches):
            for examples in batches:
                loss = self._train_step(stage, examples, metrics)
                progress_bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress_bar.update()

                step = self.completed_steps
                is_stopping = self.distributed.reduce_any(bool(received_signals))
                is_validation_step = step % config.eval_every == 0
                is_stage_end = step == stage.steps.stop
                if not is_stopping and (is_validation_step or is_stage_end):
                    metrics.run_validation(step, sampler, self.splits.held_out)
                if is_validation_step or step == stage.steps.start + 1:
                    metrics.log_samples(step, examples)
                if is_stopping or is_stage_end or step % config.save_every == 0:
                    self.save_checkpoint(stage)
                if is_stopping and step < self.hyperparameters.steps:
                    log.warning(f"stopped, and saved step {step}; the same command resumes")
                    signal_number = received_signals[0] if received_signals else signal.SIGTERM  # On another rank.
                    raise SystemExit(128 + signal_number)

    def _train_step(self, stage: TrainingStage, examples: Sequence[TrainingExample], metrics: MetricsLogger) -> float:
        """Takes one optimizer step, and returns the mean flow loss over all ranks."""
        stage_step = self.completed_steps - stage.steps.start
        learning_rate = self.hyperparameters.get_learning_rate(stage_step, len(stage.steps))
        losses = self.state.accumulate_gradients(examples)
        gradient_norm = self.state.step_optimizers(learning_rate)
        self.completed_steps += 1
        loss = metrics.log_step(self.completed_steps, examples, losses, learning_rate, gradient_norm)
        if not (math.isfinite(loss) and math.isfinite(gradient_norm)):
            raise UserError(checkpointing.format_divergence_message(self.completed_steps))
        return loss

    def _add_trained_modes(self, checkpoint: Checkpoint, current_stage: TrainingStage) -> Checkpoint:
        """Adds the modes, roles, prompts and suites that the run has trained on, up to and in `current_stage`."""
        trained_modes: set[str] = set()
        for stage in self.stages[: self.stages.index(current_stage) + 1]:
            trained_modes.update(stage.mode_weights)
        trained_prompts = self.splits.list_trained_prompts(trained_modes, self.hyperparameters.reword)
        trained_roles = {role for trained_prompt in trained_prompts for role in trained_prompt.roles}
        return replace(
            checkpoint,
            modes=tuple(mode for mode in MODES if mode in checkpoint.modes or mode in trained_modes),
            roles=tuple(role for role in ROLES if role in checkpoint.roles or role in trained_roles),
            examples=tuple(sorted({*checkpoint.examples, *trained_prompts})),
            suites=tuple(sorted({*checkpoint.suites, *self.splits.suites})),
        )
