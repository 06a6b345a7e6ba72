"""Selects a device, and reports its capabilities."""

import torch

from dvla.errors import UserError


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Returns `device`, or for None, CUDA if it is available and else the CPU. Raises UserError if it is unusable."""
    if not device:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved_device = torch.device(device)
        torch.empty(0, device=resolved_device)
    except (RuntimeError, AssertionError):
        raise UserError(f"the device {device!r} is not available; use 'cpu', or 'cuda' with a GPU") from None
    return resolved_device


def supports_bfloat16(device: torch.device) -> bool:
    """Whether `device` multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
