"""Expands the flags of an evaluation into its list of rollouts."""

import itertools
import logging
from collections.abc import Iterator

from dvla.errors import UserError
from dvla.instruction import MODES, Mode
from dvla.policy_protocol import PolicyMetadata
from dvla.results.suites import STOCK_SUITES
from dvla.sim.evaluation.config import EvaluationConfig
from dvla.sim.evaluation.rollout import RolloutSpec
from dvla.sim.libero.layouts import SUITES

MASK_CONDITIONS = {  # By the value of --masks.
    "on": ("on",),
    "off": ("off",),
    "both": ("on", "off"),
    "wrong": ("wrong",),
    "all": ("on", "off", "wrong"),
}
logger = logging.getLogger(__name__)


def _list_tasks(config: EvaluationConfig) -> Iterator[tuple[str, int]]:
    for suite in config.suite_names:
        for task_id in SUITES[suite].tasks:
            if not config.tasks or task_id in config.tasks:
                yield suite, task_id


def _list_modes(config: EvaluationConfig, suite: str) -> list[Mode]:
    if config.mode:
        return [mode for mode in MODES if mode in config.mode]
    if suite in STOCK_SUITES or suite in config.suite:
        return list(MODES)
    return ["vli", "vi"]  # Table II has no LI column for the unseen layouts of --suite paper.


def _list_conditions(config: EvaluationConfig, mode: Mode, has_target_mask: bool) -> Iterator[tuple[Mode, bool, bool]]:
    """Yields the (mode, masks, wrong_mask) fields of a RolloutSpec for each applicable mask condition."""
    for condition in MASK_CONDITIONS[config.mask_control]:
        if condition != "wrong" or has_target_mask:
            yield mode, condition != "off" and mode != "li", condition == "wrong"


def plan_rollouts(config: EvaluationConfig, metadata: PolicyMetadata) -> list[RolloutSpec]:
    """Returns the rollouts of all shards, ordered by suite, task, trial, mode and mask condition.

    A mode that the policy does not support is skipped with a warning, or raises UserError if --mode names it.
    """
    needs_masks = not config.mode or config.mask_control != "off"
    rollouts = []
    skip_reasons = {}  # By a description of the mode and the suite.
    for suite, task_id in _list_tasks(config):
        conditions: list[tuple[Mode, bool, bool]] = []
        for mode in _list_modes(config, suite):
            roles = SUITES[suite].tasks[task_id].prompts_by_mode[mode][0].roles
            try:
                metadata.validate_mode(mode, roles if needs_masks else ())
            except UserError as error:
                if config.mode:
                    raise
                reason, _, _ = str(error).partition(";")
                skip_reasons[f"{mode.upper()} on {suite}"] = reason
            else:
                conditions += _list_conditions(config, mode, "target" in roles)
        distinct_conditions = dict.fromkeys(conditions)  # In LI mode, "on" and "off" are the same.
        for trial, condition in itertools.product(range(config.trials), distinct_conditions):
            rollouts.append(RolloutSpec(suite, task_id, trial, *condition))
    for reason in dict.fromkeys(skip_reasons.values()):
        descriptions = [description for description in skip_reasons if skip_reasons[description] == reason]
        logger.warning(f"skipping {', '.join(descriptions)}: {reason}")
    if not rollouts:
        raise UserError("these flags select no rollout; --masks wrong needs a mode that has a target mask")
    return rollouts


def select_shard(rollouts: list[RolloutSpec], shard_index: int, shard_count: int) -> list[RolloutSpec]:
    """Returns the `rollouts` of one shard. Scenes are assigned round-robin, so paired rollouts share a shard."""
    scenes = list(dict.fromkeys(rollout.scene for rollout in rollouts))
    shard_scenes = set(scenes[shard_index::shard_count])
    return [rollout for rollout in rollouts if rollout.scene in shard_scenes]
