"""The network's configuration: its sizes, its mask prompting method, and the presets."""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self, get_args

from dvla.errors import UserError

Method = Literal["vp-bbox", "vp-fade", "mp-early", "mp-late", "mp-inter"]
METHODS: tuple[Method, ...] = get_args(Method)
type FusionPoint = int | Literal["early", "late"]  # An integer is a vision layer's index, between attention and MLP.


class Prompting(NamedTuple):
    """How a method presents masks to the network."""

    rendering: Literal["boxes", "fade"] | None = None  # what is drawn on the base image
    fusion: Literal["early", "late", "layers"] | None = None  # where the mask embedding is added in the vision tower
    requires_robot_mask: bool = False


PROMPTING_BY_METHOD: dict[Method | None, Prompting] = {
    None: Prompting(),
    "vp-bbox": Prompting(rendering="boxes"),
    "vp-fade": Prompting(rendering="fade", requires_robot_mask=True),
    "mp-early": Prompting(fusion="early"),
    "mp-late": Prompting(fusion="late"),
    "mp-inter": Prompting(fusion="layers"),
}


class RuntimeDefaults(NamedTuple):
    """How a model runs and trains unless an argument overrides it."""

    prefers_bfloat16: bool = False  # for inference, on hardware that multiplies it natively
    prefers_gpu: bool = False  # Otherwise each evaluation worker runs its own copy on the CPU.
    compiles_by_block: bool = False  # The whole network takes too long to compile as one graph.
    shards_weights: bool = False  # for a full fine-tune on several ranks
    extends_vocabulary: bool = False  # with the words of each new dataset
    is_exportable: bool = False


Profile = Literal["small", "pi0"]
DEFAULTS_BY_PROFILE: dict[Profile, RuntimeDefaults] = {
    "small": RuntimeDefaults(extends_vocabulary=True, is_exportable=True),
    "pi0": RuntimeDefaults(prefers_bfloat16=True, prefers_gpu=True, compiles_by_block=True, shards_weights=True),
}


def infer_profile(vlm_width: int) -> Profile:
    """Returns the profile of a checkpoint that records none: another tool's, or one from release 0.1.0."""
    return "small" if vlm_width < 512 else "pi0"


SIZE_LIMITS = {  # The maximum of each integer field of `TransformerConfig` and `ModelConfig`. The minimum is 1.
    "width": 2**16,
    "depth": 256,
    "mlp": 2**18,
    "heads": 1024,
    "head_dim": 4096,
    "image_size": 2048,
    "patch": 256,
    "vocab": 2**21,
    "max_tokens": 4096,
    "pad_dim": 1024,
    "horizon": 1024,
    "flow_steps": 1000,
}
MAX_PATCHES_PER_CAMERA = 4096


def validate_size(name: str, value: object) -> None:
    """Raises UserError unless `value` is an integer from 1 to `SIZE_LIMITS[name]`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) <= SIZE_LIMITS[name]:
        raise UserError(f"the model's {name} is {value!r:.40}; it must be an integer from 1 to {SIZE_LIMITS[name]}")


def _validate_sizes(config: "TransformerConfig | ModelConfig") -> None:
    for field in fields(config):
        if field.name in SIZE_LIMITS:
            validate_size(field.name, getattr(config, field.name))


@dataclass(frozen=True)
class TransformerConfig:
    """The sizes of one transformer.

    Attributes:
        width: The size of a token.
        depth: The number of layers.
        mlp: The hidden size of each layer's MLP.
        heads: The number of query heads. Gemma has one key-value head.
        head_dim: The size of a head.
    """

    width: int
    depth: int
    mlp: int
    heads: int
    head_dim: int

    def __post_init__(self) -> None:
        _validate_sizes(self)


@dataclass(frozen=True)
class ModelConfig:
    """All that defines the network and its preprocessing. A checkpoint stores each field under its name.

    Attributes:
        vision: SigLIP.
        vlm: The Gemma that encodes the image and text tokens.
        expert: The Gemma that encodes the state and predicts the actions.
        image_size: The side of the square that each image is resized to, in pixels.
        patch: The side of an image patch, in pixels.
        vocab: The number of rows of the token embedding.
        max_tokens: The maximum length of a prompt, including BOS and the final newline.
        pad_dim: The size that states and actions are padded to with zeros.
        horizon: The number of actions in a chunk.
        flow_steps: The number of Euler steps from noise to actions.
        resize: A key of `preprocessing.resizing.RESIZE_CONVENTIONS`.
        clean_prompt: Whether to strip prompts and replace their underscores and newlines with spaces, as openpi does.
        method: How masks reach the network; None for plain π0.
        inter_layers: The number of vision layers at which mp-inter adds the mask embedding: the k of MP-Inter-k.
        profile: Selects `defaults` and the default hyperparameters.
    """

    vision: TransformerConfig
    vlm: TransformerConfig
    expert: TransformerConfig
    image_size: int = 224
    patch: int = 14
    vocab: int = 257_152
    max_tokens: int = 48
    pad_dim: int = 32
    horizon: int = 50
    flow_steps: int = 10
    resize: str = "openpi"
    clean_prompt: bool = True
    method: Method | None = None
    inter_layers: int = 3
    profile: Profile = "pi0"

    def __post_init__(self) -> None:
        _validate_sizes(self)
        if self.image_size % self.patch or self.patch_count > MAX_PATCHES_PER_CAMERA:
            raise UserError(
                f"image_size is {self.image_size} and patch is {self.patch}; "
                f"patch must divide image_size into at most {MAX_PATCHES_PER_CAMERA} patches"
            )
        if self.vision.width % self.vision.heads:
            raise UserError(f"the vision width is {self.vision.width}; its {self.vision.heads} heads must divide it")
        if self.vlm.head_dim % 2 or self.expert.width % 2:
            raise UserError(
                f"head_dim is {self.vlm.head_dim} and the expert's width is {self.expert.width}; both must be even"
            )
        if not isinstance(self.clean_prompt, bool):
            raise UserError(f"clean_prompt is {self.clean_prompt!r:.40}; it must be true or false")
        if self.profile not in get_args(Profile):
            raise UserError(f"unknown profile {self.profile!r:.40}; choose from {', '.join(DEFAULTS_BY_PROFILE)}")
        if self.method not in (None, *METHODS):
            raise UserError(f"unknown method {self.method!r}; choose from {', '.join(METHODS)}")
        if self.method == "mp-inter" and self.inter_layers not in range(1, self.vision.depth + 1):
            raise UserError(f"mp-inter takes 1 to {self.vision.depth} layers in this model, not {self.inter_layers}")
        vlm_sizes = (self.vlm.depth, self.vlm.head_dim)
        expert_sizes = (self.expert.depth, self.expert.head_dim)
        if vlm_sizes != expert_sizes:  # Each layer of the expert attends to the same layer of the VLM.
            raise UserError(f"vlm and expert must have equal (depth, head_dim); got {vlm_sizes} and {expert_sizes}")

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Inverts `dataclasses.asdict`. All fields but `profile` are required: a default could change a policy."""
        values = {"profile": infer_profile(values["vlm"]["width"])} | values
        values = {field.name: values[field.name] for field in fields(cls)}
        values |= {name: TransformerConfig(**values[name]) for name in ("vision", "vlm", "expert")}
        return cls(**values)

    @property
    def patch_count(self) -> int:
        """The number of image tokens for each camera."""
        return (self.image_size // self.patch) ** 2

    @property
    def defaults(self) -> RuntimeDefaults:
        """The defaults of `profile`."""
        return DEFAULTS_BY_PROFILE[self.profile]

    @property
    def prompting(self) -> Prompting:
        """What `method` does with masks."""
        return PROMPTING_BY_METHOD[self.method]

    @property
    def fusion_points(self) -> tuple[FusionPoint, ...]:
        """Where the mask embedding is added in the vision tower."""
        fusion = self.prompting.fusion
        if fusion == "layers":
            return tuple(index * self.vision.depth // self.inter_layers for index in range(self.inter_layers))
        return () if fusion is None else (fusion,)


PRESETS = {
    "pi0": ModelConfig(
        vision=TransformerConfig(width=1152, depth=27, mlp=4304, heads=16, head_dim=72),
        vlm=TransformerConfig(width=2048, depth=18, mlp=16384, heads=8, head_dim=256),
        expert=TransformerConfig(width=1024, depth=18, mlp=4096, heads=8, head_dim=256),
    ),
    "small": ModelConfig(
        vision=TransformerConfig(width=128, depth=2, mlp=256, heads=4, head_dim=32),
        vlm=TransformerConfig(width=128, depth=4, mlp=256, heads=4, head_dim=32),
        expert=TransformerConfig(width=128, depth=4, mlp=256, heads=4, head_dim=32),
        image_size=112,
        vocab=512,
        pad_dim=8,
        horizon=10,
        flow_steps=5,
        inter_layers=2,
        profile="small",
    ),
}
