"""The flags of `train.py demos`."""

from dataclasses import dataclass, field
from pathlib import Path

from dvla.errors import UserError
from dvla.results.suites import SuiteName
from dvla.sim.flag_limits import validate_flag_ranges
from dvla.sim.worker_pool import get_default_worker_count

# With `suite`, these apply only to the scripted expert. They are stored with the dataset.
EXPERT_OPTIONS = ("episodes", "every", "horizon", "relabel", "any_target", "draft", "seed")


@dataclass(frozen=True)
class DemonstrationConfig:
    """Record a dataset in LIBERO with a scripted expert, or convert LIBERO's own demonstrations.

    Each frame has the prompts and masks of all three instruction modes: LI (language instruction: text only), VLI
    (vision-language instruction: text and masks) and VI (visual instruction: masks only). Repeat a command to resume.
    """

    out: Path
    """The directory to write the dataset to."""
    hdf5: tuple[Path, ...] = ()
    """Convert these files or directories of LIBERO's or OpenVLA's demonstrations, instead of running the expert."""
    drop_noops: bool = False
    """With --hdf5: omit the steps that command no motion and no change of the gripper."""
    suite: SuiteName = "object"
    """The set of tasks and object layouts to record."""
    episodes: int = 40
    """The total number of episodes, divided evenly among the suite's tasks. At most 100,000."""
    every: int = 1
    """Render one step in this many. Above 1, each frame stores a chunk of actions, and there is no action column."""
    horizon: int = 10
    """With --every: the number of actions in each stored chunk."""
    relabel: bool = False
    """With --every: also store the expert's actions for each other task that is possible in the frame."""
    any_target: bool = False
    """Choose a random object of each scene as the target, so that the set of objects does not identify it."""
    draft: bool = False
    """Render simplified meshes without multisampling, which is several times as fast in software OpenGL."""
    seed: int = 0
    """The seed of the layouts and of the expert's noise."""
    workers: int = field(default_factory=get_default_worker_count)
    """The number of simulator processes. Default: one for each core, if each has 4 GB of memory."""

    def validate(self) -> None:
        """Raises UserError if a flag is out of range or conflicts with another."""
        for name in ("suite", *EXPERT_OPTIONS):
            if self.hdf5 and getattr(self, name) != getattr(DemonstrationConfig, name):
                raise UserError(f"--{name.replace('_', '-')} is for the scripted expert; omit it with --hdf5")
        if self.drop_noops and not self.hdf5:
            raise UserError("--drop-noops applies to --hdf5 only")
        validate_flag_ranges(self)
        if self.every > 1 and self.horizon < 2:
            raise UserError(f"--every stores chunks of actions, so --horizon must be at least 2; got {self.horizon}")
        if self.relabel and self.every == 1:
            raise UserError("--relabel stores chunks of actions, so --every must be at least 2; got 1")
