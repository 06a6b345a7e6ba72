"""A policy's weights and metadata in memory, whichever format they came from."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.model.config import ModelConfig
from dvla.model.deictic_vla import DeicticVLA
from dvla.policy_protocol import TrainedPrompt
from dvla.preprocessing.tokenizer import Tokenizer

type DtypeSelector = Callable[[ModelConfig], torch.dtype]  # returns the dtype to read a model's large matrices in


@dataclass(frozen=True)
class Checkpoint:
    """Everything that defines a policy."""

    config: ModelConfig
    weights: dict[str, Tensor]  # the state dict of `DeicticVLA(config)`
    tokenizer: Tokenizer
    embodiment: Embodiment
    modes: tuple[str, ...] = ("li",)  # the instruction modes in its training data
    roles: tuple[str, ...] = ()  # the mask roles in its training data
    suites: tuple[str, ...] = ()  # those whose layouts were in its training data, so no report calls them zero-shot
    examples: tuple[TrainedPrompt, ...] = ()  # a subset of its prompts, which covers each mode's sets of roles
    fingerprint: str | None = None  # Identifies the files that these weights were read from. It is not saved.


class LazyTensor(NamedTuple):
    """A tensor that has not been read yet."""

    name: str  # in its file, for error messages
    shape: tuple[int, ...]
    read: Callable[[torch.dtype], Tensor]  # returns a contiguous tensor that shares no memory


class _SkipInitialization(TorchFunctionMode):
    """Skips nn.Linear's random initialization. On the meta device it sets nothing, and its first call takes 0.5 s."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_):
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def build_meta_model(config: ModelConfig) -> DeicticVLA:
    """Returns the network on the meta device: its parameters have names and shapes, but no memory."""
    with torch.device("meta"), _SkipInitialization():
        return DeicticVLA(config)


def materialize_tensors(tensors: dict[str, LazyTensor], config: ModelConfig, dtype: torch.dtype) -> dict[str, Tensor]:
    """Reads each tensor in the dtype that the model of `config` has for inference in `dtype`.

    It empties `tensors`, which frees each reader's buffers after their last use. The largest tensors come first, so
    their temporary copies exist while little else is in memory. A name that the model lacks is read as float32, for
    `build_model` to report.
    """
    parameter_dtypes = {} if dtype == torch.float32 else build_meta_model(config).get_parameter_dtypes(dtype)
    names = sorted(tensors, key=lambda name: math.prod(tensors[name].shape), reverse=True)
    return {name: tensors.pop(name).read(parameter_dtypes.get(name, torch.float32)) for name in names}


@contextmanager
def translate_field_errors(source: object) -> Iterator[None]:
    """Raises a UserError that names `source` if the block fails on a missing or malformed JSON field."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{source} is corrupt (missing or invalid field: {error}); restore it from a copy") from None
