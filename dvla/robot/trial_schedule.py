"""The schema of trials.toml, and the seeded order of its trials. examples/trials.toml explains each setting."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np

from dvla.errors import UserError
from dvla.instruction import MODES, Mode
from dvla.robot.config_schema import CASE_INSENSITIVE, DURATION, STRIPPED_KEYS, TomlTable, ValueRange

MAX_TRIAL_COUNT = 100_000
MAX_POLICY_COUNT = 32  # All policies are in memory at once.

MaskRole = Annotated[Literal["target", "goal", "reference"], CASE_INSENSITIVE]


def _get_scene_prompt(scene: str) -> str:
    """Returns a scene's LI prompt, without the note for the operator."""
    return scene.partition("|")[0].strip()


@dataclass(frozen=True)
class PolicyEntry(TomlTable):
    """A [policies.NAME] table.

    Attributes:
        path: A checkpoint directory, a bundled name or a Hub id.
        modes: The instruction modes in which the policy runs each scene.
    """

    path: str
    modes: tuple[Annotated[Mode, CASE_INSENSITIVE], ...] = MODES

    def resolve_source(self, protocol_directory: Path) -> str:
        """Returns `path` relative to `protocol_directory` if that exists, and else unchanged, for `Policy.load`."""
        path = protocol_directory / Path(self.path).expanduser()
        return str(path) if path.exists() else self.path


@dataclass(frozen=True)
class TrialGroup(TomlTable):
    """A [[group]] table, which is one column of the report.

    Attributes:
        task: The first part of the column's name.
        condition: The second part of the column's name.
        scenes: Each scene's LI prompt, optionally followed by "|" and a note for the operator.
        repeats: How many times each scene is arranged.
        vli: The prompt of every scene in VLI mode.
        vli_masks: The roles to click in VLI mode.
        vi_masks: The roles to click in VI mode.
    """

    task: str
    condition: str
    scenes: tuple[str, ...]
    repeats: Annotated[int, ValueRange(1, 100)] = 1
    vli: str = ""
    vli_masks: tuple[MaskRole, ...] = ("target",)
    vi_masks: tuple[MaskRole, ...] = ("target", "goal")

    @property
    def name(self) -> str:
        """The column's name."""
        return f"{self.task} {self.condition}"


@dataclass(frozen=True)
class TrialProtocol(TomlTable):
    """The contents of trials.toml. trials.json stores these fields under the same names.

    Attributes:
        group: The groups, in the order in which they run.
        policies: The policies by name. The first is the report's baseline.
        seed: Seeds the order of the trials.
        time_limit: The maximum duration of a trial, in seconds.
    """

    group: tuple[TrialGroup, ...]
    policies: Annotated[dict[str, PolicyEntry], STRIPPED_KEYS] = field(default_factory=dict)
    seed: Annotated[int, ValueRange(0, 2**32)] = 0
    time_limit: Annotated[float, ValueRange(1, 600, DURATION)] = 60

    def __post_init__(self) -> None:
        self._validate_counts()
        name_counts = Counter(group.name.lower() for group in self.group)
        for group in self.group:
            if name_counts[group.name.lower()] > 1:
                raise UserError(f"two groups are named {group.name}; merge their scenes, or rename one")
            self._validate_group(group)
        if not self.group:
            raise UserError("group is empty; add at least one [[group]]")
        for name, entry in self.policies.items():
            if not entry.modes:
                raise UserError(f"policies.{name}.modes is empty; list at least one of {', '.join(MODES)}")

    def _validate_counts(self) -> None:
        if len(self.policies) > MAX_POLICY_COUNT:
            raise UserError(f"the protocol has {len(self.policies)} policies; the maximum is {MAX_POLICY_COUNT}")
        arrangement_count = sum(len(group.scenes) * group.repeats for group in self.group)
        trials_per_arrangement = sum(len(set(entry.modes)) for entry in self.policies.values())
        trial_count = arrangement_count * max(trials_per_arrangement, 1)
        if trial_count > MAX_TRIAL_COUNT:
            raise UserError(
                f"the protocol has {trial_count} trials (scenes × repeats × modes of all policies); "
                f"the maximum is {MAX_TRIAL_COUNT}"
            )

    def _validate_group(self, group: TrialGroup) -> None:
        for key in ("scenes", "vli_masks", "vi_masks"):
            if not getattr(group, key):
                raise UserError(f"{key} of the group {group.name} is empty; list at least one item")
        for scene in group.scenes:
            if not _get_scene_prompt(scene):
                raise UserError(f"the scene {scene!r} of the group {group.name} has no prompt; add one, or remove it")
        is_vli_used = any("vli" in entry.modes for entry in self.policies.values())
        if is_vli_used and not group.vli:
            raise UserError(f'the group {group.name} has no vli prompt; add one, such as vli = "put this there"')


class ScheduledTrial(NamedTuple):
    """One run of one policy, in one mode, on one arrangement of a scene.

    Attributes:
        arrangement_index: All trials with this index start from the same object positions.
        group: The group that the scene belongs to.
        scene: An item of `group.scenes`.
        policy_name: A key of `TrialProtocol.policies`.
        mode: "li", "vli" or "vi".
    """

    arrangement_index: int
    group: TrialGroup
    scene: str
    policy_name: str
    mode: str

    @property
    def prompt(self) -> str:
        """The prompt, which is empty in VI mode."""
        if self.mode == "li":
            return _get_scene_prompt(self.scene)
        if self.mode == "vli":
            return self.group.vli
        return ""

    @property
    def roles(self) -> tuple[str, ...]:
        """The mask roles that the operator must click."""
        if self.mode == "vli":
            return self.group.vli_masks
        if self.mode == "vi":
            return self.group.vi_masks
        return ()


def build_schedule(protocol: TrialProtocol) -> list[ScheduledTrial]:
    """Returns every trial, in an order that depends only on `protocol`.

    Groups keep their order, because each needs its own objects. The arrangements of a group are shuffled, and so are
    the (policy, mode) pairs that run on each arrangement.
    """
    rng = np.random.default_rng(protocol.seed)
    policy_modes: list[tuple[str, str]] = []
    for name, entry in protocol.policies.items():
        policy_modes += [(name, mode) for mode in MODES if mode in entry.modes]

    arrangements = []
    for group in protocol.group:
        scenes = group.scenes * group.repeats
        arrangements += [(group, scenes[index]) for index in rng.permutation(len(scenes))]

    schedule = []
    for arrangement_index, (group, scene) in enumerate(arrangements):
        for index in rng.permutation(len(policy_modes)):
            policy_name, mode = policy_modes[index]
            schedule.append(ScheduledTrial(arrangement_index, group, scene, policy_name, mode))
    return schedule
