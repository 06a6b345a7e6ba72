"""Maps another tool's tensors to the parameters of DeicticVLA, and infers the model's sizes from their shapes.

Each tool's tensor names are first normalized to canonical names, such as "vlm.layers.0.mlp.up_proj.weight". The tables
here then give each canonical name its parameter in DeicticVLA, and a name for the size of each axis.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dvla.checkpoints.checkpoint import LazyTensor
from dvla.errors import UserError
from dvla.model.config import ModelConfig, TransformerConfig, infer_profile, validate_size

SIGLIP_HEAD_DIM = 72  # assumed if the checkpoint does not record its number of vision heads
# From the PyTorch names of openpi, all LeRobot releases and transformers to the canonical ones, applied in this order.
NAME_SUBSTITUTIONS = {
    r"^(model\.|_orig_mod\.)*(embed_action_time\.|paligemma_with_expert\.)?": "",
    r"^(paligemma|vlm)\.(model\.)?vision_tower\.(vision_model\.)?(embeddings\.|encoder\.)?": "vision.",
    r"^(paligemma|vlm)\.(model\.)?multi_modal_projector\.linear\.": "projector.",
    r"^(paligemma|vlm)\.(model\.)?(language_model\.(model\.)?)?": "vlm.",
    r"^(gemma_expert|dit)\.(model\.)?": "expert.",
}
EMBEDDING_NAME = "vlm.embed_tokens.weight"
VLM_HEAD_NAME = "vlm.lm_head.weight"
OPTIONAL_NAMES = (VLM_HEAD_NAME, "expert.lm_head.weight", "expert.embed_tokens.weight")  # No action depends on these.


class WeightSpec(NamedTuple):
    """The destination and the shape of a source tensor. Those with one destination are concatenated on axis 0."""

    target_name: str  # the name in DeicticVLA; empty for a tensor that is required but never affects an action
    axes: tuple[str, ...]  # the name of each axis's size


# By canonical module name. Each has a weight of these axes, and a bias along the first.
BIASED_MODULES = {
    "vision.patch_embedding": WeightSpec("vision.embed", ("vision_width", "channels", "patch", "patch")),
    "vision.post_layernorm": WeightSpec("vision.norm", ("vision_width",)),
    "projector": WeightSpec("vision.projector", ("vlm_width", "vision_width")),
    "state_proj": WeightSpec("pi0.state_proj", ("expert_width", "pad_dim")),
    "action_in_proj": WeightSpec("pi0.action_in_proj", ("expert_width", "pad_dim")),
    "action_time_mlp_in": WeightSpec("pi0.action_time_mlp_in", ("expert_width", "twice_expert_width")),
    "action_time_mlp_out": WeightSpec("pi0.action_time_mlp_out", ("expert_width", "expert_width")),
    "action_out_proj": WeightSpec("pi0.action_out_proj", ("pad_dim", "expert_width")),
}
SIGLIP_BLOCK_MODULES = {
    "layer_norm1": WeightSpec("attention_norm", ("vision_width",)),
    "self_attn.q_proj": WeightSpec("qkv", ("vision_width", "vision_width")),
    "self_attn.k_proj": WeightSpec("qkv", ("vision_width", "vision_width")),
    "self_attn.v_proj": WeightSpec("qkv", ("vision_width", "vision_width")),
    "self_attn.out_proj": WeightSpec("out", ("vision_width", "vision_width")),
    "layer_norm2": WeightSpec("mlp_norm", ("vision_width",)),
    "mlp.fc1": WeightSpec("up", ("vision_mlp", "vision_width")),
    "mlp.fc2": WeightSpec("down", ("vision_width", "vision_mlp")),
}
# These have no bias. The tower is "vlm" or "expert", and query_dim spans all query heads.
GEMMA_BLOCK_MODULES = {
    "input_layernorm": WeightSpec("attention_norm", ("{tower}_width",)),
    "self_attn.q_proj": WeightSpec("qkv", ("query_dim", "{tower}_width")),
    "self_attn.k_proj": WeightSpec("qkv", ("head_dim", "{tower}_width")),
    "self_attn.v_proj": WeightSpec("qkv", ("head_dim", "{tower}_width")),
    "self_attn.o_proj": WeightSpec("out", ("{tower}_width", "query_dim")),
    "post_attention_layernorm": WeightSpec("mlp_norm", ("{tower}_width",)),
    "mlp.gate_proj": WeightSpec("gate_up", ("{tower}_mlp", "{tower}_width")),
    "mlp.up_proj": WeightSpec("gate_up", ("{tower}_mlp", "{tower}_width")),
    "mlp.down_proj": WeightSpec("down", ("{tower}_width", "{tower}_mlp")),
}
KV_MODULES = ("input_layernorm", "self_attn.k_proj", "self_attn.v_proj")  # all that is used of the VLM's last layer
# By canonical tensor name.
STANDALONE_TENSORS = {
    "vision.position_embedding.weight": WeightSpec("vision.positions", ("patch_count", "vision_width")),
    EMBEDDING_NAME: WeightSpec("pi0.embedding", ("vocab", "vlm_width")),
    "vlm.norm.weight": WeightSpec("", ("vlm_width",)),
    "expert.norm.weight": WeightSpec("pi0.norm.weight", ("expert_width",)),
}


def normalize_key(name: str) -> str:
    """Returns the canonical name of the tensor that a PyTorch checkpoint calls `name`."""
    for pattern, replacement in NAME_SUBSTITUTIONS.items():
        name = re.sub(pattern, replacement, name, count=1)
    return name


def build_weight_specs(vision_depth: int, depth: int) -> dict[str, WeightSpec]:
    """Returns, by canonical name, every tensor of a π0 with `vision_depth` SigLIP layers and `depth` Gemma layers."""
    biased_modules = dict(BIASED_MODULES)
    for layer_index in range(vision_depth):
        for name, (target, axes) in SIGLIP_BLOCK_MODULES.items():
            block_spec = WeightSpec(f"vision.blocks.{layer_index}.{target}", axes)
            biased_modules[f"vision.layers.{layer_index}.{name}"] = block_spec

    specs = dict(STANDALONE_TENSORS)
    for name, (target, axes) in biased_modules.items():
        specs[f"{name}.weight"] = WeightSpec(f"{target}.weight", axes)
        specs[f"{name}.bias"] = WeightSpec(f"{target}.bias", axes[:1])
    for tower in ("vlm", "expert"):
        for layer_index in range(depth):
            is_kv_only = tower == "vlm" and layer_index == depth - 1
            for name, (target, axes) in GEMMA_BLOCK_MODULES.items():
                is_unused = is_kv_only and name not in KV_MODULES
                target_name = "" if is_unused else f"pi0.{tower}.blocks.{layer_index}.{target}.weight"
                tower_axes = tuple(axis.format(tower=tower) for axis in axes)
                specs[f"{tower}.layers.{layer_index}.{name}.weight"] = WeightSpec(target_name, tower_axes)
    return specs


def convert_weights(
    tensors: dict[str, LazyTensor], recorded_sizes: dict[str, Any]
) -> tuple[ModelConfig, dict[str, LazyTensor]]:
    """Validates another tool's tensors and maps them to DeicticVLA, without reading them.

    Args:
        tensors: By canonical name.
        recorded_sizes: Those of "vision_depth", "vision_heads" and "depth" that the checkpoint's config states.

    Returns:
        The config that the shapes imply, and the tensors by parameter name.
    """
    # A tied embedding may be stored under the head's name only. If both are stored, only the embedding was trained.
    if EMBEDDING_NAME not in tensors and VLM_HEAD_NAME in tensors:
        tensors = tensors | {EMBEDDING_NAME: tensors[VLM_HEAD_NAME]}
    vision_depth = recorded_sizes.get("vision_depth") or _infer_depth(tensors, "vision")
    depth = recorded_sizes.get("depth") or max(_infer_depth(tensors, "vlm"), _infer_depth(tensors, "expert"))
    validate_size("depth", vision_depth)
    validate_size("depth", depth)

    specs = build_weight_specs(vision_depth, depth)
    _raise_if_any("lacks the tensor", [name for name in specs if name not in tensors])
    unknown_names = [name for name in tensors if name not in specs and name not in OPTIONAL_NAMES]
    _raise_if_any("has the unknown tensor", [tensors[name].name for name in unknown_names])
    sizes = _infer_sizes(tensors, specs)
    _validate_shapes(tensors, specs, sizes)
    config = _build_config(sizes, vision_depth, depth, recorded_sizes.get("vision_heads"))

    parts_by_target = defaultdict(list)
    for name, spec in specs.items():
        if spec.target_name:
            parts_by_target[spec.target_name].append(tensors[name])
    return config, {target: _concatenate_tensors(target, parts) for target, parts in parts_by_target.items()}


def _raise_if_any(problem: str, descriptions: list[str]) -> None:
    if not descriptions:
        return
    remainder = f" and {len(descriptions) - 1} more" if len(descriptions) > 1 else ""
    raise UserError(f"the checkpoint {problem} {descriptions[0]}{remainder}; pass a complete, unmodified π0")


def _get_most_common(values: Iterable[int]) -> int:
    """Returns the most frequent of `values`, or 1 if there are none."""
    counts = Counter(values)
    return counts.most_common(1)[0][0] if counts else 1


def _infer_depth(names: Iterable[str], tower: str) -> int:
    """Returns the layer count that most tensors of `tower` agree on, so that an extra tensor does not add a layer."""
    depth_by_tensor: dict[str, int] = defaultdict(int)
    for name in names:
        if match := re.fullmatch(rf"{tower}\.layers\.(?P<layer>\d{{1,3}})\.(?P<tensor>.*)", name):
            depth_by_tensor[match["tensor"]] = max(depth_by_tensor[match["tensor"]], int(match["layer"]) + 1)
    return _get_most_common(depth_by_tensor.values())


def _infer_sizes(tensors: dict[str, LazyTensor], specs: dict[str, WeightSpec]) -> dict[str, int]:
    """Returns the most common length of each named axis, so that an error names the tensor that differs."""
    lengths_by_axis = defaultdict(list)
    for name, spec in specs.items():
        for axis, length in zip(spec.axes, tensors[name].shape, strict=False):
            lengths_by_axis[axis].append(length)
    sizes = defaultdict(int)  # An axis is absent if all of its tensors have too few dimensions.
    for axis, lengths in lengths_by_axis.items():
        sizes[axis] = _get_most_common(lengths)
    sizes["channels"] = 3
    sizes["twice_expert_width"] = 2 * sizes["expert_width"]
    sizes["patch_count"] = math.isqrt(sizes["patch_count"]) ** 2  # The patches form a square grid.
    return sizes


def _validate_shapes(tensors: dict[str, LazyTensor], specs: dict[str, WeightSpec], sizes: dict[str, int]) -> None:
    mismatches = []
    for name, spec in specs.items():
        tensor = tensors[name]
        expected_shape = tuple(sizes[axis] for axis in spec.axes)
        if tensor.shape != expected_shape:
            mismatches.append(f"{tensor.name} (it is {tensor.shape}; expected {expected_shape})")
    _raise_if_any("has a shape mismatch in", mismatches)
    _raise_if_any("has the empty tensor", [tensors[name].name for name in specs if 0 in tensors[name].shape])


def _build_config(sizes: dict[str, int], vision_depth: int, depth: int, vision_head_count: int | None) -> ModelConfig:
    vision_width = sizes["vision_width"]
    if not vision_head_count:
        if vision_width % SIGLIP_HEAD_DIM:
            raise UserError(
                f"the vision tower's width, {vision_width}, is not a multiple of {SIGLIP_HEAD_DIM}; pass a π0's SigLIP"
            )
        vision_head_count = vision_width // SIGLIP_HEAD_DIM
    validate_size("heads", vision_head_count)
    vision_head_dim = vision_width // vision_head_count
    head_dim = sizes["head_dim"]
    head_count = sizes["query_dim"] // head_dim
    return ModelConfig(
        vision=TransformerConfig(vision_width, vision_depth, sizes["vision_mlp"], vision_head_count, vision_head_dim),
        vlm=TransformerConfig(sizes["vlm_width"], depth, sizes["vlm_mlp"], head_count, head_dim),
        expert=TransformerConfig(sizes["expert_width"], depth, sizes["expert_mlp"], head_count, head_dim),
        image_size=sizes["patch"] * math.isqrt(sizes["patch_count"]),
        patch=sizes["patch"],
        vocab=sizes["vocab"],
        pad_dim=sizes["pad_dim"],
        profile=infer_profile(sizes["vlm_width"]),
    )


def _concatenate_tensors(name: str, parts: list[LazyTensor]) -> LazyTensor:
    def read_tensor(dtype: torch.dtype) -> Tensor:
        values = [part.read(dtype) for part in parts]
        tensor = torch.cat(values) if len(values) > 1 else values[0]
        return tensor.flatten(1) if tensor.ndim == 4 else tensor  # The patch convolution becomes a linear layer.

    row_count = sum(part.shape[0] for part in parts)
    return LazyTensor(name, (row_count, *parts[0].shape[1:]), read_tensor)
