"""Runs the network at a few fixed shapes, so that each is compiled once and, on CUDA, replayed as a single graph."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dvla.inference.compilation import override_recompile_limit
from dvla.model.config import ModelConfig
from dvla.model.deictic_vla import ModelInputs

SHORT_PROMPT_TOKEN_COUNT = 16  # A prompt is padded to this length, or else to the model's max_tokens.
MASK_COUNT_MULTIPLE = 4
RECOMPILE_LIMIT = 256

type SampleFn = Callable[[ModelInputs, Tensor], Tensor]  # from inputs and noise to normalized actions


class CudaGraphRunner:
    """A `SampleFn` that pads its inputs to fixed shapes, and keeps a CUDA graph for each. It is thread-safe.

    The first call at a batch size prepares every prompt length, so that no later prompt or mode causes a stall.
    On other devices it only pads, which bounds the number of compilations.

    Args:
        config: The network's configuration.
        sample_fn: The function to capture. It must not synchronize with the device.
    """

    def __init__(self, config: ModelConfig, sample_fn: SampleFn) -> None:
        self.config = config
        self.sample_fn = sample_fn
        self.token_counts = sorted({min(SHORT_PROMPT_TOKEN_COUNT, config.max_tokens), config.max_tokens})
        self.functions_by_shape: dict[tuple[int, int, int], SampleFn] = {}  # (batch size, mask count, token count)
        self._lock = threading.Lock()
        self._memory_pool: Any = None  # shared by all the graphs

    def __call__(self, inputs: ModelInputs, noise: Tensor) -> Tensor:
        token_count = min(length for length in self.token_counts if length >= inputs.token_ids.shape[1])
        inputs = self.pad_inputs(inputs, token_count)
        batch_size = len(noise)
        mask_count = 0 if inputs.masks is None else inputs.masks.shape[1]
        with self._lock, torch.cuda.device_of(noise), override_recompile_limit(RECOMPILE_LIMIT):
            for length in self.token_counts:
                shape = (batch_size, mask_count, length)
                if shape not in self.functions_by_shape:
                    self.functions_by_shape[shape] = self._prepare_function(self.pad_inputs(inputs, length), noise)
            return self.functions_by_shape[batch_size, mask_count, token_count](inputs, noise)

    def pad_inputs(self, inputs: ModelInputs, token_count: int) -> ModelInputs:
        """Pads the prompts and the masks. Attention ignores padded tokens, and empty masks draw and add nothing."""
        inputs = inputs.pad_prompts(token_count)
        masks = inputs.masks
        keep_mask = inputs.keep_mask
        if masks is None:
            if self.config.method is None:
                return inputs
            keep_mask = inputs.images.new_ones(len(inputs.images), *inputs.images.shape[-2:], dtype=torch.bool)
            masks = ~keep_mask[:, None]
        padding = -masks.shape[1] % MASK_COUNT_MULTIPLE
        return inputs._replace(masks=F.pad(masks, (0, 0, 0, 0, 0, padding)), keep_mask=keep_mask)

    def _prepare_function(self, inputs: ModelInputs, noise: Tensor) -> SampleFn:
        if not noise.is_cuda:
            self.sample_fn(inputs, noise)  # Compiles for this shape.
            return self.sample_fn
        if self._memory_pool is None:
            self._memory_pool = torch.cuda.graph_pool_handle()
        return _capture_graph(self.sample_fn, inputs, noise, self._memory_pool)


def _capture_graph(sample_fn: SampleFn, inputs: ModelInputs, noise: Tensor, memory_pool: Any) -> SampleFn:
    """Captures `sample_fn`. Returns a function that copies its arguments to the graph's buffers and replays it."""
    static_inputs = ModelInputs._make(value.clone() if isinstance(value, Tensor) else value for value in inputs)
    static_noise = noise.clone()
    graph = torch.cuda.CUDAGraph()
    capture_stream = torch.cuda.Stream()
    capture_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(capture_stream):  # Compilation and library allocations must precede the capture.
        expected_output = sample_fn(static_inputs, static_noise)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, memory_pool, capture_stream, capture_error_mode="thread_local"):
        static_output = sample_fn(static_inputs, static_noise)

    def replay_graph(inputs: ModelInputs, noise: Tensor) -> Tensor:
        for buffer, value in zip(static_inputs, inputs, strict=True):
            if isinstance(buffer, Tensor) and isinstance(value, Tensor):
                buffer.copy_(value)
        static_noise.copy_(noise)
        graph.replay()
        return static_output.clone()

    if not torch.allclose(replay_graph(inputs, noise), expected_output, atol=0.05, equal_nan=True):
        raise RuntimeError("the CUDA graph's output differs from an eager run; report it, and load with compile=False")
    return replay_graph
