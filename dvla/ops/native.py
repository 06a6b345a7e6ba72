"""Decides whether an op runs in the extension, and launches it there.

The extension takes raw addresses, so each op's argument validation is its only memory safety.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dvla.errors import UserError

try:
    import dvla_native
except ModuleNotFoundError:
    dvla_native = None

DEVICE_TYPES = ("cpu", "cuda")
NATIVE_DEVICES = tuple(device_type for device_type in DEVICE_TYPES if hasattr(dvla_native, device_type))

# Before torch 2.12, torch.compiler.is_exporting() is also true under torch.compile (pytorch/pytorch#176347).
COMPILE_REPORTS_EXPORTING = torch.__version__ < "2.12"

type Kernel = Callable[..., Tensor]


def _is_exporting() -> bool:
    if COMPILE_REPORTS_EXPORTING and torch.compiler.is_dynamo_compiling():
        return False  # By default, torch.export does not use Dynamo.
    return torch.compiler.is_exporting()


def can_run_natively(x: Tensor, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Returns whether a kernel for `dtypes` can take `x`. Exported graphs must run without the extension."""
    return x.device.type in NATIVE_DEVICES and x.dtype in dtypes and not _is_exporting()


def needs_gradient(*values: object) -> bool:
    """Returns whether autograd is tracking any tensor in `values`."""
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def register_op(name: str, kernel: Kernel, allocate_output: Kernel) -> Any:
    """Registers `kernel` as the custom op dvla::`name`. `allocate_output` gives its output's shape to tracers."""
    op = torch.library.custom_op(f"dvla::{name}", kernel, mutates_args=(), device_types=DEVICE_TYPES)
    op.register_fake(allocate_output)
    return op


def call_native(op: Kernel, kernel: Kernel, x: Tensor, *arguments: Tensor | int) -> Tensor:
    """Calls `kernel(x, *arguments)`, through its registered `op` only if a tracer or autograd must see the call.

    At batch size 1, torch's dispatcher takes as long as the kernel.
    """
    is_traced = torch.compiler.is_compiling() or type(x) is not Tensor or torch.jit.is_tracing()
    if is_traced or needs_gradient(x, *arguments):
        return op(x, *arguments)
    return kernel(x, *arguments)


def allocate_like(x: Tensor, *_: object) -> Tensor:
    """Returns an uninitialized contiguous tensor with the shape, dtype and device of `x`."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def validate_masks(masks: Tensor, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    """Raises UserError unless `masks` is bool (B, K, H, W), and `x` (B, ...) is on its device in one of `dtypes`."""
    if masks.dtype != torch.bool or masks.ndim != 4 or masks.shape[:1] != x.shape[:1] or 0 in masks.shape[2:]:
        raise UserError(f"masks must be bool (B, K, H, W) to match {x.shape}, not {masks.dtype} {masks.shape}")
    if x.dtype not in dtypes or masks.device != x.device:
        raise UserError(f"expected one of {dtypes} on the masks' {masks.device}, not {x.dtype} on {x.device}")


def launch_kernel(name: str, masks: Tensor, *arguments: Tensor | int) -> None:
    """Calls the extension's function `name` on the device of `masks`, passing each tensor by its address.

    Output tensors must be contiguous. Input tensors are copied if they are not.
    """
    masks = masks.contiguous()
    # This list keeps the copies alive until the launch.
    contiguous_arguments = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
    raw_arguments = [value.data_ptr() if isinstance(value, Tensor) else value for value in contiguous_arguments]
    if masks.is_cpu:
        backend = dvla_native.cpu
        execution_context = torch.get_num_threads()
    else:
        backend = dvla_native.cuda
        execution_context = backend.Stream(masks.device.index, torch.cuda.current_stream(masks.device).cuda_stream)
    getattr(backend, name)(execution_context, masks.data_ptr(), masks.shape, *raw_arguments)
