"""The flags of train.py, the default hyperparameters, and the stages of each training strategy."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import tyro

from dvla.data.column_mapping import ColumnMapping
from dvla.data.mask_noise import MaskNoise
from dvla.errors import UserError
from dvla.instruction import MODES
from dvla.model.config import SIZE_LIMITS, Method, ModelConfig

Strategy = Literal["2s", "1s", "2s-noli", "li"]
STAGE_MODES: dict[Strategy, list[tuple[str, ...]]] = {  # The instruction modes of each stage (Eq. 10).
    "2s": [("li",), MODES],
    "1s": [MODES],
    "2s-noli": [("li",), ("vli", "vi")],
    "li": [("li",)],
}
MAX_STEPS = 10**8
MAX_BATCH_SIZE = 16_384
FLAG_RANGES: dict[str, tuple[float, float]] = {  # The inclusive minimum and maximum of fields of `TrainConfig`.
    "steps": (1, MAX_STEPS),
    "save_every": (1, MAX_STEPS),
    "eval_every": (1, MAX_STEPS),
    "batch_size": (1, MAX_BATCH_SIZE),
    "micro_batch": (1, MAX_BATCH_SIZE),
    "horizon": (1, SIZE_LIMITS["horizon"]),
    "draws": (1, 256),
    "lora": (0, 1024),
    "workers": (0, 128),
    "seed": (0, 2**64 - 1),
    "lr": (1e-30, 1e30),  # The optimizers convert it to float32.
    "locate_weight": (0, 10**6),
    "action_floor": (0, 10**6),
    "cache_gb": (0, 10**6),
}
MIN_MIX_WEIGHT = 1e-6
MAX_MIX_WEIGHT = 10**6
MUON_DECAY_FRACTION = 0.6  # The final part of a stage, in which Muon's learning rate falls linearly to zero.


class TrainingStage(NamedTuple):
    """Consecutive steps that sample the same instruction modes."""

    mode_weights: dict[str, float]  # Relative sampling frequencies, all positive.
    steps: range


@dataclass(frozen=True)
class Hyperparameters:
    """The optimization settings that run.json stores. `TrainConfig` documents the fields that are also flags."""

    steps: int
    batch_size: int
    lr: float
    warmup: int  # Steps at the start of each stage.
    optimizer: str  # Also selects the learning rate schedule.
    draws: int
    augment: bool
    reword: bool
    locate_weight: float
    mask_std: float  # Of a new mask embedding. With zero, a pretrained vision tower's output is initially unchanged.
    ema: float = 0.99
    lora: int = 0
    action_floor: float = 0

    def get_learning_rate(self, step: int, step_count: int) -> float:
        """Returns the learning rate at the zero-based `step` of a stage of `step_count` steps.

        After a linear warmup, Muon's is constant and then decays linearly. AdamW's follows a cosine to a tenth of `lr`.
        """
        warmup_steps = min(self.warmup, step_count // 2)
        if step < warmup_steps:
            return self.lr * (step + 1) / (warmup_steps + 1)
        if self.optimizer == "muon":
            return self.lr * min(1, (1 - step / step_count) / MUON_DECAY_FRACTION)
        angle = math.pi * (step - warmup_steps) / (step_count - warmup_steps)
        return self.lr * (0.55 + 0.45 * math.cos(angle))


PAPER_HYPERPARAMETERS = Hyperparameters(  # Table I
    steps=60_000,
    batch_size=32,
    lr=2.5e-5,
    warmup=1000,
    optimizer="adamw",
    draws=1,
    augment=True,
    reword=False,
    locate_weight=0,
    mask_std=0,
)
SMALL_MODEL_HYPERPARAMETERS = Hyperparameters(
    steps=10_000,
    batch_size=64,
    lr=2e-3,
    warmup=100,
    optimizer="muon",
    draws=3,
    augment=False,
    reword=True,
    locate_weight=0.1,
    mask_std=0.15,
)
HYPERPARAMETERS_BY_PROFILE = {"small": SMALL_MODEL_HYPERPARAMETERS, "pi0": PAPER_HYPERPARAMETERS}


def _format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


@dataclass(frozen=True)
class TrainConfig:
    """Train a policy on LeRobot datasets. Repeat the command to resume; start it with torchrun for several GPUs.

    A policy can learn three instruction modes: language instruction (LI: text only), vision-language instruction
    (VLI: text with object masks) and visual instruction (VI: masks only).

    The default hyperparameters depend on the model: the DeicticVLA paper's for π0, and faster ones for the small model.

    To record or convert demonstrations, see `train.py demos --help`.
    """

    data: tuple[Path, ...]
    """The directories of one or more LeRobot datasets."""
    out: Path
    """The output directory for the policy, the training state and the TensorBoard logs."""
    init: str | None = None
    """Fine-tune this policy: `small` (bundled), a directory or a Hugging Face Hub id. Pass either it or --preset."""
    preset: Literal["small", "pi0"] | None = None
    """Train a model of this size from random weights."""
    method: Method | None = None
    """How the network receives masks. Default: that of --init, or else mp-late.
    vp-bbox, vp-fade: draw boxes on the image, or fade its background.
    mp-early, mp-late, mp-inter: embed them before, after or in the vision tower."""
    inter_layers: int | None = None
    """With --method mp-inter: the number of vision layers that receive the mask embedding."""
    strategy: Strategy = "2s"
    """The instruction modes of each stage.
    2s: text only (LI), then all three modes.
    1s: all three modes, in one stage.
    2s-noli: text only, then text with masks (VLI) and masks only (VI).
    li: text only, for datasets without masks."""
    steps: int | None = None
    """The total number of optimizer steps over all stages. Default: 60,000 for π0, 10,000 for the small model."""
    first_stage: float = 0.5
    """The fraction of the steps that goes to the first of two stages."""
    skip_first_stage: bool = False
    """Train only the second stage, starting from --init, such as another run's first-stage directory."""
    mix: tuple[float, float, float] = (1, 1, 1)
    """The sampling weights of text only (LI), text with masks (VLI) and masks only (VI) in a mixed stage."""
    batch_size: int | None = None
    """Samples per optimizer step, summed over all GPUs. Default: 32 for π0, 64 for the small model."""
    lr: float | None = None
    """The peak learning rate. Default: 2.5e-5 for π0, 2e-3 for the small model."""
    optimizer: Literal["adamw", "muon"] | None = None
    """The optimizer. Default: adamw for π0, muon for the small model."""
    ema: float | None = None
    """The decay of the weights' exponential moving average, which is saved as the policy. Default: 0.99."""
    draws: int | None = None
    """Flow-matching noise samples per observation. Default: 1 for π0, 3 for the small model."""
    augment: bool | None = None
    """Apply random crops, rotations and color jitter to the images. Default: only for π0."""
    reword: bool | None = None
    """Sample all of a dataset's prompts for each mode, instead of the first. Default: only for the small model."""
    mask_noise: MaskNoise = field(default_factory=MaskNoise)
    locate_weight: float | None = None
    """The weight of an auxiliary loss for locating the target in the image.
    Default: 0 (disabled) for π0, 0.1 for the small model."""
    lora: int | None = None
    """Train low-rank adapters (LoRA) of this rank in the transformer layers.
    16 suits π0. Default: 0, which trains all weights."""
    action_floor: float | None = None
    """The minimum standard deviation of each action dimension, in robot units.
    It reduces the loss weight of dimensions that barely vary. Default: 0."""
    horizon: int | None = None
    """The number of actions that the policy predicts at once. Default: that of --init or --preset."""
    tokenizer: Path | None = None
    """A SentencePiece model file. Default: that of --init, or else one trained on the datasets' prompts."""
    columns: Annotated[ColumnMapping, tyro.conf.arg(name="")] = field(default_factory=ColumnMapping)
    held_out: float | None = None
    """The fraction of the episodes that is used only for validation. Default: 0.02, or 0 with under 25 episodes."""
    seed: int = 0
    """The seed of the initial weights, the sample order, the augmentation and the noise."""
    precision: Literal["bfloat16", "float32"] | None = None
    """The precision of matrix multiplications; weights stay float32. Default: bfloat16 if the hardware supports it."""
    device: str | None = None
    """A torch device, such as cpu or cuda. Default: cuda if it is available."""
    parallel: Literal["ddp", "fsdp"] | None = None
    """With several GPUs: ddp copies the weights to each, and fsdp shards them.
    Default: fsdp for π0 without --lora, and otherwise ddp."""
    micro_batch: int | None = None
    """Samples per forward pass on each GPU; gradients accumulate to --batch-size.
    Default: as many as the memory estimate allows."""
    recompute: bool = False
    """Use gradient checkpointing: much less activation memory, for a third more time."""
    compile: bool | None = None
    """Use torch.compile. Default: for runs of 1,000 steps or more."""
    workers: int | None = None
    """Data loading processes per training process. Default: up to 8 on a GPU, and none on the CPU."""
    cache_gb: float = 8
    """Disk space for decoded frames, in GB per training process."""
    save_every: int = 500
    """Steps between checkpoints."""
    eval_every: int = 500
    """Steps between validations."""
    dry_run: bool = False
    """Validate the data, print the memory estimate, and exit."""

    def validate(self) -> None:
        """Raises UserError for a flag that is out of range or contradicts another. It reads no dataset."""
        self.mask_noise.validate()
        if (self.init is None) == (self.preset is None):
            raise UserError("choose one starting point: --init small (or a directory), or --preset small (or pi0)")
        self._validate_ranges()
        self._validate_stages()
        self._validate_init_is_not_shadowed()
        if not self.data:
            raise UserError("--data needs at least one directory")

    def resolve_hyperparameters(self, model_config: ModelConfig) -> Hyperparameters:
        """Returns the defaults for `model_config`, overridden by the flags that are set."""
        overrides = {}
        for hyperparameter in fields(Hyperparameters):
            value = getattr(self, hyperparameter.name, None)
            if value is not None:
                overrides[hyperparameter.name] = value
        return replace(HYPERPARAMETERS_BY_PROFILE[model_config.profile], **overrides)

    def get_stages(self, step_count: int) -> list[TrainingStage]:
        """Splits `step_count` steps into stages, and returns those that this run trains."""
        mode_weights = [self._get_mode_weights(modes) for modes in STAGE_MODES[self.strategy]]
        if len(mode_weights) == 1:
            return [TrainingStage(mode_weights[0], range(step_count))]
        boundary = min(max(round(step_count * self.first_stage), 1), step_count - 1)
        first = TrainingStage(mode_weights[0], range(boundary))
        second = TrainingStage(mode_weights[1], range(boundary, step_count))
        return [second] if self.skip_first_stage else [first, second]

    def get_trained_modes(self) -> list[str]:
        """Returns the instruction modes that any stage of this run samples."""
        stages = self.get_stages(step_count=2)  # The modes are the same for any step count.
        return [mode for mode in MODES if any(mode in stage.mode_weights for stage in stages)]

    def _get_mode_weights(self, modes: tuple[str, ...]) -> dict[str, float]:
        if len(modes) == 1:
            return {modes[0]: 1.0}
        return {mode: weight for mode, weight in zip(MODES, self.mix, strict=True) if mode in modes and weight}

    def _validate_ranges(self) -> None:
        for name, (minimum, maximum) in FLAG_RANGES.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise UserError(f"{_format_flag(name)} must be from {minimum} to {maximum}, not {value!r:.40}")
        if not 0 < self.first_stage < 1:
            raise UserError(f"--first-stage must be strictly between 0 and 1, not {self.first_stage}")
        for name in ("ema", "held_out"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < 1:
                raise UserError(f"{_format_flag(name)} must be at least 0 and less than 1, not {value}")
        if not all(weight == 0 or MIN_MIX_WEIGHT <= weight <= MAX_MIX_WEIGHT for weight in self.mix):
            raise UserError(f"--mix weights must be 0, or from {MIN_MIX_WEIGHT} to {MAX_MIX_WEIGHT}, not {self.mix}")

    def _validate_stages(self) -> None:
        stage_modes = STAGE_MODES[self.strategy]
        if self.steps is not None and self.steps < len(stage_modes):
            raise UserError(f"--strategy {self.strategy} has two stages, so --steps must be at least 2")
        if self.skip_first_stage and not (self.init and len(stage_modes) == 2):
            raise UserError("--skip-first-stage needs --init, and a --strategy with two stages")
        if not self._get_mode_weights(stage_modes[-1]):
            raise UserError(f"--mix {self.mix} leaves the last stage of --strategy {self.strategy} without a mode")
        if self.mask_noise.drop == 1 and self.get_trained_modes() != ["li"]:
            raise UserError(
                f"--mask-noise.drop 1 removes every mask, so --strategy {self.strategy} cannot train the modes that "
                "use masks; pass a value below 1, or --strategy li"
            )

    def _validate_init_is_not_shadowed(self) -> None:
        """An existing path takes precedence over a bundled name or a Hub id, so --out must not create that path."""
        if self.init is None:
            return
        init_path = Path(self.init).expanduser().resolve()
        if not init_path.exists() and self.out.resolve().is_relative_to(init_path):
            raise UserError(
                f"--out {self.out} would create the path {self.init}, which would then replace --init {self.init} "
                "when the run resumes; choose another --out"
            )
