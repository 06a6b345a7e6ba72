"""Fixed shapes and compiled blocks on any device, and graph replay where there is a GPU."""

import numpy as np
import pytest
import torch
from support.common import (
    DATA_DIRECTORY,
    compute_max_error,
    get_tiny_policy,
    load_external_policy,
    make_observation,
    make_random_mask,
    make_tiny_checkpoint,
)
from torch._subclasses import FakeTensorMode

from dvla import Instruction, Policy, ops
from dvla.inference.compilation import override_recompile_limit
from dvla.inference.cuda_graphs import CudaGraphRunner
from dvla.model.config import METHODS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def assert_matches_eager_cpu_policy(policy, method, rng):
    """Compares the actions for new inputs, with and without masks and at both padded prompt lengths."""
    instructions = [
        "put this",
        "a much longer prompt, mostly of bytes",
        Instruction(target=[make_random_mask(rng)] * 3),
    ]
    for instruction in instructions:
        images, state = make_observation(rng)
        options = {"noise": rng.normal(size=(4, 8)), "robot_mask": make_random_mask(rng)}
        expected = get_tiny_policy(method).act(images, state, instruction, **options)
        np.testing.assert_allclose(policy.act(images, state, instruction, **options), expected, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_padding_to_fixed_shapes_does_not_change_the_actions(method, rng):
    policy = Policy(make_tiny_checkpoint(method), DEVICE, compile=False)
    policy.sample_fn = CudaGraphRunner(policy.config, policy.sample_fn)
    assert_matches_eager_cpu_policy(policy, method, rng)
    assert len(policy.sample_fn.functions_by_shape) == 2


@pytest.mark.slow
def test_no_prompt_or_mode_compiles_after_the_first_call(rng):
    policy = Policy(make_tiny_checkpoint("mp-late"), DEVICE, compile=True)
    policy.act(*make_observation(rng), "put")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_eager_cpu_policy(policy, "mp-late", rng)


def test_recompile_limit_is_overridden_and_restored():
    default_limit = torch._dynamo.config.recompile_limit
    with override_recompile_limit(default_limit + 1):
        assert torch._dynamo.config.recompile_limit == default_limit + 1
    assert torch._dynamo.config.recompile_limit == default_limit


@pytest.mark.parametrize("method", METHODS)
def test_sampling_never_synchronizes_with_the_device(method, rng):
    """Fake tensors have no values, so reading one on the host would raise."""
    policy = get_tiny_policy(method)
    mask = make_random_mask(rng)
    observation = policy.inputs.preprocess_observation(*make_observation(rng), Instruction(target=mask), mask)
    inputs = policy.inputs.collate([observation])
    with FakeTensorMode(allow_non_fake_inputs=True) as fake_mode:
        inputs = inputs._make(fake_mode.from_tensor(value) if torch.is_tensor(value) else value for value in inputs)
        assert policy.sample_fn(inputs, torch.empty(1, 4, 8)).shape == (1, 4, 8)


@requires_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.bfloat16, 0.3)])
def test_parity_on_the_gpu(dtype, tolerance):
    policy = load_external_policy(DATA_DIRECTORY / "lerobot", device="cuda", dtype=dtype)
    assert compute_max_error(policy, "lerobot") < tolerance


@requires_gpu
def test_ops_read_changed_inputs_under_graph_replay():
    tokens = torch.randn(2, 9, 70, device="cuda")
    weight = torch.randn(25, 70, device="cuda")
    images = torch.randn(2, 3, 11, 21, device="cuda")
    masks = torch.zeros(2, 2, 11, 21, dtype=torch.bool, device="cuda")

    def run_ops(mask_embed, draw_boxes, fade):
        return [mask_embed(tokens, masks, weight), draw_boxes(images, masks, 2), fade(images, masks, masks[:, 0])]

    run_ops(ops.mask_embed, ops.draw_boxes, ops.fade)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run_ops(ops.mask_embed, ops.draw_boxes, ops.fade)
    for _ in range(3):
        for x in (tokens, weight, images):
            x.normal_()
        masks.bernoulli_(0.03)
        graph.replay()
        expected = run_ops(ops.mask_embed_reference, ops.draw_boxes_reference, ops.fade_reference)
        torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
