"""The flags of `eval_sim.py`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dvla.data.mask_noise import MaskNoise
from dvla.errors import UserError
from dvla.grounding.sam2_weights import REPOSITORY
from dvla.instruction import Mode
from dvla.policy_protocol import REPLAN_STEPS
from dvla.results.suites import PAPER_SUITES, TASK_NAMES_BY_SUITE, SuiteName
from dvla.sim.flag_limits import validate_flag_ranges

INITIAL_STATE_COUNT = 50  # The number of initial states that LIBERO stores for each task.


@dataclass(frozen=True)
class EvaluationConfig:
    """Evaluate a policy in the LIBERO simulator. Repeat a command to resume it. With no flags, a short demo runs.

    To merge and compare results, see `eval_sim.py report --help`.
    """

    policy: str = "small"
    """A bundled name, a checkpoint directory or a Hugging Face Hub id."""
    tokenizer: Path | None = None
    """A SentencePiece file, for another tool's checkpoint. Default: PaliGemma's."""
    suite: tuple[Literal[SuiteName, "paper"], ...] = ("object-full-shuffle",)
    """The sets of tasks and object layouts to run. paper selects all that the paper's Table II uses."""
    mode: tuple[Mode, ...] = ()
    """How the task is given. li (language instruction): text only. vli (vision-language instruction): text and masks.
    vi (visual instruction): masks only. Default: each mode that the policy was trained in."""
    masks: Literal["on", "off", "both", "wrong", "all"] | None = None
    """on: give the masks. off: keep the text and remove the masks.
    both: run on and off, and report the difference in success rate (the paper's ΔSR).
    wrong: put the target mask on another object. all: on, off and wrong.
    Default: on, or both with --suite paper."""
    mask_noise: MaskNoise = field(default_factory=MaskNoise)
    grounding: Literal["simulator", "sam2"] = "simulator"
    """The source of the masks. simulator: exact masks. sam2: SAM 2 tracks each object from one simulated click."""
    sam2: str = REPOSITORY
    """With --grounding sam2: the weights of SAM 2.1 hiera-tiny, as a Hub id, a directory or a file."""
    draft: bool = False
    """Render simplified meshes, like `train.py demos --draft`. This is faster, but the images differ from LIBERO's."""
    tasks: tuple[int, ...] = ()
    """LIBERO's ids of the tasks to run. Default: all."""
    trials: int = 25
    """The number of initial states of each task, at most 50."""
    seed: int = 0
    """The seed of the layouts, the policy's noise and the mask noise."""
    videos: int = 1
    """Record videos of this many trials of each task."""
    video_every: int = REPLAN_STEPS
    """The number of control steps between video frames. Multiples of 5 need no extra rendering."""
    workers: int | None = None
    """The number of simulator processes. Default: one for each core, or one in total for a full-size policy on CPU."""
    device: str | None = None
    """The policy's device, such as cpu or cuda. Default: cpu for a small policy, or else a GPU if there is one."""
    batch_size: int | None = None
    """The number of observations in each call of the policy. Default: half the workers on a GPU, and 1 on the CPU."""
    shards: int | None = None
    """Split the run into this many parts, each in a subdirectory of --out. Default: one for each rank of torchrun."""
    shard: int | None = None
    """With --shards: the index of the part to run, from 0."""
    out: Path | None = None
    """The output directory. Default: a directory in runs/, named by a hash of the settings."""

    @property
    def suite_names(self) -> list[str]:
        """The selected suites in the order of reports, with "paper" expanded."""
        selected = {*self.suite, *PAPER_SUITES} if "paper" in self.suite else set(self.suite)
        return [name for name in TASK_NAMES_BY_SUITE if name in selected]

    @property
    def mask_control(self) -> str:
        """The value of `masks`, or its default."""
        return self.masks or ("both" if "paper" in self.suite else "on")

    @property
    def _is_sharded_by_torchrun(self) -> bool:
        return self.shards is None and "TORCHELASTIC_RUN_ID" in os.environ

    @property
    def shard_index(self) -> int:
        """The value of `shard`, or else torchrun's rank, or else 0."""
        return int(os.environ["RANK"]) if self._is_sharded_by_torchrun else self.shard or 0

    @property
    def shard_count(self) -> int:
        """The value of `shards`, or else torchrun's world size, or else 1."""
        return int(os.environ["WORLD_SIZE"]) if self._is_sharded_by_torchrun else self.shards or 1

    def validate(self) -> None:
        """Raises UserError if a flag is out of range or conflicts with another."""
        self.mask_noise.validate()
        if not 1 <= self.trials <= INITIAL_STATE_COUNT:
            raise UserError(
                f"--trials must be 1 to {INITIAL_STATE_COUNT}, the number of LIBERO's initial states; got {self.trials}"
            )
        validate_flag_ranges(self)
        if (self.shard is None) != (self.shards is None) or not 0 <= self.shard_index < self.shard_count:
            raise UserError(
                f"pass both --shards N and --shard, from 0 to N-1; got shards={self.shards} and shard={self.shard}"
            )
        if not self.suite:
            raise UserError("--suite needs at least one value")
        task_ids: set[int] = set()
        for suite in self.suite_names:
            task_ids.update(TASK_NAMES_BY_SUITE[suite])
        for task_id in self.tasks:
            if task_id not in task_ids:
                raise UserError(f"{' or '.join(self.suite)} has no task {task_id}; choose from {sorted(task_ids)}")


DEMO_CONFIG = EvaluationConfig(suite=("object-full-shuffle", "spatial", "goal"), tasks=(1,), trials=1)
