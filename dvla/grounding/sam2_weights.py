"""Loads SAM 2.1 hiera-tiny into the `sam2` package's model, from a transformers safetensors file or a .pt file."""

import pickle
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dvla.errors import MissingDependencyError, UserError, format_install_hint
from dvla.utils.sources import parse_hub_id

REPOSITORY = "facebook/sam2.1-hiera-tiny"
WEIGHTS_FILENAME = "model.safetensors"
KEY_SUBSTITUTIONS = {  # Regular expressions from transformers' tensor names to sam2's, applied in this order.
    r"^vision_encoder\.backbone": "image_encoder.trunk",
    r"^vision_encoder\.neck\.convs\.(\d)": r"image_encoder.neck.convs.\1.conv",
    r"^(mask_decoder|prompt_encoder)": r"sam_\1",
    r"patch_embed\.projection": "patch_embed.proj",
    r"mlp\.proj_in": "mlp.layers.0",
    r"mlp\.proj_out": "mlp.layers.1",
    r"(_head|mlps\.\d|pointer_proj)\.layers\.0": r"\1.layers.1",
    r"proj_in": "layers.0",
    r"proj_out": "layers.2",
    r"\.o_proj": ".out_proj",
    r"upscale_conv1": "output_upscaling.0",
    r"upscale_layer_norm": "output_upscaling.1",
    r"upscale_conv2": "output_upscaling.3",
    r"mask_embed\.conv1": "mask_downscaling.0",
    r"mask_embed\.layer_norm1": "mask_downscaling.1",
    r"mask_embed\.conv2": "mask_downscaling.3",
    r"mask_embed\.layer_norm2": "mask_downscaling.4",
    r"mask_embed\.conv3": "mask_downscaling.6",
    r"mask_downsampler\.layers\.0\.conv": "mask_downsampler.encoder.0",
    r"mask_downsampler\.layers\.0\.layer_norm": "mask_downsampler.encoder.1",
    r"mask_downsampler\.layers\.1\.conv": "mask_downsampler.encoder.3",
    r"mask_downsampler\.layers\.1\.layer_norm": "mask_downsampler.encoder.4",
    r"mask_downsampler\.layers\.2\.conv": "mask_downsampler.encoder.6",
    r"mask_downsampler\.layers\.2\.layer_norm": "mask_downsampler.encoder.7",
    r"mask_downsampler\.layers\.3\.conv": "mask_downsampler.encoder.9",
    r"mask_downsampler\.layers\.3\.layer_norm": "mask_downsampler.encoder.10",
    r"mask_downsampler\.final_conv": "mask_downsampler.encoder.12",
    r"layer_norm": "norm",
    r"memory_fuser": "fuser",
    r"depthwise_conv": "dwconv",
    r"pointwise_conv": "pwconv",
    r"\.scale$": ".gamma",
    r"feature_projection": "pix_feat_proj",
    r"^memory_encoder\.projection": "memory_encoder.out_proj",
    r"shared_embedding\.positional_embedding": "pe_layer.positional_encoding_gaussian_matrix",
    r"^memory_temporal_positional_encoding": "maskmem_tpos_enc",
    r"^no_memory_embedding": "no_mem_embed",
    r"^no_memory_positional_encoding": "no_mem_pos_enc",
    r"^no_object_pointer": "no_obj_ptr",
    r"^object_pointer_proj": "obj_ptr_proj",
    r"^occlusion_spatial_embedding_parameter": "no_obj_embed_spatial",
    r"^temporal_positional_encoding_projection_layer": "obj_ptr_tpos_proj",
}


def _convert_transformers_weights(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    point_embeddings = tensors.pop("prompt_encoder.point_embed.weight")
    del tensors["shared_image_embedding.positional_embedding"]  # A duplicate of the prompt encoder's.
    converted = {}
    for label, embedding in enumerate(point_embeddings):
        converted[f"sam_prompt_encoder.point_embeddings.{label}.weight"] = embedding[None]
    for name, tensor in tensors.items():
        for pattern, replacement in KEY_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        converted[name] = tensor
    return converted


def find_weights(source: str | Path) -> Path:
    """Returns the weights file that `source` names: a file, a directory, or a Hub id, which is downloaded."""
    if not find_spec("sam2"):
        raise MissingDependencyError(f"tracking needs the sam2 package; {format_install_hint('robot')}")
    path = Path(source).expanduser()
    if path.exists():
        return path / WEIGHTS_FILENAME if path.is_dir() else path
    location = parse_hub_id(source)
    if location is None or path.suffix in (".pt", ".safetensors"):
        raise FileNotFoundError(f"there are no SAM 2 weights at {source}; pass a file, a directory or a Hub id")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError

    try:
        downloaded_path = hf_hub_download(
            location.repository, WEIGHTS_FILENAME, subfolder=location.subdirectory or None, revision=location.revision
        )
    except HFValidationError as error:
        raise UserError(f"{source} is not a valid Hub id: {error}") from None
    except OSError:
        raise OSError(f"the Hub did not supply {source}; download its {WEIGHTS_FILENAME}, and pass that file") from None
    return Path(downloaded_path)


def load_sam(source: str | Path) -> Any:
    """Returns the `sam2` package's video model on the CPU, frozen, with the weights that `find_weights` locates."""
    path = find_weights(source)
    from sam2.build_sam import build_sam2

    with torch.random.fork_rng([]):  # The random initialization must not advance the caller's generator.
        model = build_sam2("configs/sam2.1/sam2.1_hiera_t.yaml", device="cpu")
    try:
        if path.suffix == ".pt":
            weights = torch.load(path, map_location="cpu", weights_only=True)["model"]
        else:
            weights = _convert_transformers_weights(load_file(path))
        model.load_state_dict(weights)
    except (SafetensorError, KeyError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise UserError(
            f"{path} is corrupt, or is not SAM 2.1 hiera-tiny's video model; download it from {REPOSITORY}"
        ) from None
    return model.requires_grad_(False)
