#!/usr/bin/env python
"""Trains a policy, or records demonstrations with `train.py demos`.

Each command imports its own modules, so that a missing optional package is reported as one line.
"""

from typing import TYPE_CHECKING

from dvla import cli

if TYPE_CHECKING:
    from dvla.training.config import TrainConfig


def train_policy(arguments: list[str]) -> None:
    """Runs `train.py` with the command-line `arguments`."""
    import tyro

    from dvla.training.config import TrainConfig

    run_training(tyro.cli(TrainConfig, prog="train.py", args=arguments))


def run_training(config: "TrainConfig") -> None:
    """Trains a policy into `config.out`, or resumes the run there. Under torchrun, every rank calls it."""
    from dvla.training import checkpointing, initialization, planning, resume
    from dvla.training.datasets import DatasetSplits
    from dvla.training.distributed import init_distributed
    from dvla.training.train_state import TrainState
    from dvla.training.trainer import Trainer, reuse_freed_memory

    config.validate()
    reuse_freed_memory()
    with init_distributed(config.device) as distributed:
        # Read the data and the initial policy, and check that a step fits in memory.
        splits = DatasetSplits(config)
        initial = initialization.create_initial_checkpoint(config, splits)
        prompt_tokens = planning.tokenize_prompts(initial, splits)
        plan = planning.create_execution_plan(config, initial, prompt_tokens, distributed)
        planning.log_plan(config, initial, splits, plan, distributed.device)
        if config.dry_run:
            return
        planning.validate_memory(config, plan, distributed.device)
        compiled = planning.should_compile(config, plan.hyperparameters.steps)

        with resume.lock_run_directory(config, initial, splits, distributed):
            # Build the model and the optimizers, and restore them if the run is being resumed.
            if config.preset is not None:
                initial = initialization.add_random_weights(initial, config.seed)
            initial = resume.restore_preprocessing(config.out, initial)
            state = TrainState(initial, plan, distributed, prompt_tokens.token_ids, config.seed, compiled)
            completed_steps = checkpointing.restore_training_state(config.out, state)

            # Run the remaining steps of each stage, with periodic validation and checkpoints.
            Trainer(config, initial, splits, state, completed_steps).train_stages()


def record_demonstrations(arguments: list[str]) -> None:
    """Runs `train.py demos` with the command-line `arguments`."""
    import tyro

    from dvla.sim.demonstrations.generate import PREVIEW_FILENAME, DemonstrationConfig, generate_dataset

    config = tyro.cli(DemonstrationConfig, prog="train.py demos", args=arguments)
    dataset = generate_dataset(config)
    origin = "replayed" if config.hdf5 else "scripted"
    print(f"{dataset.episode_count} {origin} episodes ({dataset.frame_count} frames) are in {config.out}")
    if config.hdf5:
        print(f"Check the masks in {config.out / PREVIEW_FILENAME}")


if __name__ == "__main__":
    cli.run_command(train_policy, {"demos": record_demonstrations})
