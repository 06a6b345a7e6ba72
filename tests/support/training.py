"""Runs train.py's training in the test's own process."""

import runpy
from dataclasses import replace
from unittest.mock import patch

import pytest

from dvla.training.trainer import Trainer
from support.common import ROOT

run_training = runpy.run_path(str(ROOT / "train.py"))["run_training"]


class SimulatedCrash(Exception):
    """Ends a run directly after it has saved a checkpoint."""


def train_until_step(config, step):
    """Runs `config` up to the checkpoint of `step`, and leaves it to be resumed."""
    save_checkpoint = Trainer.save_checkpoint

    def save_then_crash(trainer, stage):
        save_checkpoint(trainer, stage)
        if trainer.completed_steps == step:
            raise SimulatedCrash

    with patch.object(Trainer, "save_checkpoint", save_then_crash), pytest.raises(SimulatedCrash):
        run_training(replace(config, save_every=1))
