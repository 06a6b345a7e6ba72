"""Each native op against its PyTorch reference, and the dispatch between the two."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.common import make_random_mask, mask_kinds, seeds

from dvla import UserError, ops
from dvla.ops import mask_embedding, native, rendering

MODULES_BY_OP = {"mask_embed": mask_embedding, "draw_boxes": rendering, "fade": rendering}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
for_each_device = pytest.mark.parametrize("device", DEVICES)
for_each_op = pytest.mark.parametrize("name", MODULES_BY_OP)


@st.composite
def images_and_masks(draw, min_side=1):
    """Images (B, 3, H, W) and masks (B, K, H, W) of any size. It also seeds torch."""
    seed = draw(seeds)
    height = draw(st.integers(min_side, 75))
    width = draw(st.integers(min_side, 75))
    batch_size = draw(st.integers(1, 3))
    mask_count = draw(st.integers(0, 3))
    rng = np.random.default_rng(seed)
    masks = [make_random_mask(rng, height, width, draw(mask_kinds)) for _ in range(batch_size * mask_count)]
    torch.manual_seed(seed)
    images = torch.rand(batch_size, 3, height, width) * 2 - 1
    return images, torch.tensor(np.array(masks, bool)).view(batch_size, mask_count, height, width)


def make_arguments(name, device="cpu"):
    """Returns small valid arguments for the op `name`."""
    torch.manual_seed(0)
    images = torch.rand(2, 3, 9, 13).to(device)
    masks = (torch.rand(2, 2, 9, 13) < torch.linspace(0, 0.6, 13)).to(device)
    tokens = torch.randn(2, 14, 5).to(device).requires_grad_()
    weight = torch.randn(9, 5).to(device).requires_grad_()
    arguments_by_op = {
        "mask_embed": (tokens, masks, weight),
        "draw_boxes": (images, masks, 2),
        "fade": (images, masks, masks[:, 0].flip(1)),
    }
    return arguments_by_op[name]


def get_registered_op(name):
    return getattr(MODULES_BY_OP[name], f"{name}_op")


def test_extension_is_built():
    assert "cpu" in ops.NATIVE_DEVICES
    if os.environ.get("DVLA_CUDA") == "0":
        assert "cuda" not in ops.NATIVE_DEVICES
    elif os.environ.get("CI") or shutil.which("nvcc"):
        assert "cuda" in ops.NATIVE_DEVICES
        binary = Path(native.dvla_native.__file__).read_bytes()
        assert all(b"-arch sm_%d" % architecture in binary for architecture in (80, 89, 90))


@for_each_op
def test_native_path_is_the_default(name, monkeypatch):
    monkeypatch.setattr(MODULES_BY_OP[name], f"{name}_reference", None)
    op = getattr(ops, name)
    arguments = make_arguments(name)
    with torch.no_grad():
        expected = op(*arguments)
    assert torch.equal(op(*arguments), expected)


@for_each_device
@given(
    inputs=images_and_masks(min_side=15),
    patch_size=st.sampled_from([1, 3, 14, 15]),
    width=st.sampled_from([1, 7, 64, 203]),
    extra_token_count=st.integers(0, 2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_mask_embed_and_its_gradients_equal_the_reference(device, inputs, patch_size, width, extra_token_count, dtype):
    masks = inputs[1].to(device)
    patch_count = (masks.shape[2] // patch_size) * (masks.shape[3] // patch_size)
    tokens = torch.randn(len(masks), patch_count + extra_token_count, width).to(device, dtype).requires_grad_()
    weight = torch.randn(patch_size**2, width).to(device).requires_grad_()
    output_gradient = torch.randn_like(tokens)
    actual = ops.mask_embed(tokens, masks, weight)
    expected = ops.mask_embed_reference(tokens, masks, weight)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5 if dtype == torch.float32 else 2**-7)
    actual_gradients = torch.autograd.grad(actual, (tokens, weight), output_gradient)
    expected_gradients = torch.autograd.grad(expected, (tokens, weight), output_gradient)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-3, rtol=1e-4)


def test_reference_embedding_is_a_convolution():
    tokens, masks, weight = make_arguments("mask_embed")
    patch_tokens = tokens[:, :12]
    union = masks.amax(1, keepdim=True).float()
    embeddings = torch.conv2d(union, weight.T.reshape(5, 1, 3, 3), stride=3).flatten(2).mT
    torch.testing.assert_close(ops.mask_embed_reference(patch_tokens, masks, weight), patch_tokens + embeddings)


@for_each_device
@given(images_and_masks(), st.integers(1, 4))
def test_each_mask_gets_a_tight_box(device, inputs, line_width):
    images, masks = inputs
    red = torch.tensor([1.0, -1, -1]).view(3, 1, 1)
    expected = images.clone()
    for image, sample_masks in zip(expected, masks, strict=True):
        for mask in sample_masks[sample_masks.any((1, 2))]:
            top, left = mask.nonzero().amin(0)
            bottom, right = mask.nonzero().amax(0) + 1
            box = image[:, top:bottom, left:right]
            box[:, :line_width] = red
            box[:, -line_width:] = red
            box[:, :, :line_width] = red
            box[:, :, -line_width:] = red
    assert torch.equal(ops.draw_boxes(images.to(device), masks.to(device), line_width).cpu(), expected)
    assert torch.equal(ops.draw_boxes_reference(images, masks, line_width), expected)


@for_each_device
@given(images_and_masks(), seeds, mask_kinds)
def test_fade_leaves_the_masks_and_the_robot_untouched(device, inputs, seed, kind):
    images, masks = inputs
    robot_mask = make_random_mask(np.random.default_rng(seed), *masks.shape[2:], kind)
    keep_mask = torch.tensor(robot_mask).expand(len(masks), -1, -1)
    faded = ops.fade(images.to(device), masks.to(device), keep_mask.to(device)).cpu()
    is_kept = (masks.any(1) | keep_mask)[:, None].expand_as(images)
    assert torch.equal(faded, ops.fade_reference(images, masks, keep_mask))
    assert torch.equal(faded[is_kept], images[is_kept])
    torch.testing.assert_close((faded[~is_kept] + 1) * 127.5, 0.2 * (images[~is_kept] + 1) * 127.5 + 0.8 * 128)


@for_each_device
def test_opcheck_and_gradcheck(device):
    for name in MODULES_BY_OP:
        results = torch.library.opcheck(get_registered_op(name), make_arguments(name, device))
        assert set(results.values()) == {"SUCCESS"}
    tokens, masks, weight = make_arguments("mask_embed", device)
    results = torch.library.opcheck(mask_embedding.mask_embed_backward_op, (tokens.detach(), masks, 3))
    assert set(results.values()) == {"SUCCESS"}
    with pytest.warns(UserWarning, match="double precision"):  # The op is linear, so a large step is exact.
        assert torch.autograd.gradcheck(mask_embedding.mask_embed_op, (tokens, masks, weight), eps=0.5, atol=1e-4)


@for_each_device
@for_each_op
def test_op_compiles_into_one_graph(device, name):
    op = getattr(ops, name)
    arguments = make_arguments(name, device)
    assert f"dvla.{name}" in torch._dynamo.explain(op)(*arguments).graphs[0].code
    compiled_output = torch.compile(op, fullgraph=True)(*arguments)
    eager_output = op(*arguments)
    assert torch.equal(compiled_output, eager_output)
    if eager_output.requires_grad:
        weight = arguments[2]
        (compiled_gradient,) = torch.autograd.grad(compiled_output.square().sum(), weight)
        (eager_gradient,) = torch.autograd.grad(eager_output.square().sum(), weight)
        assert torch.equal(compiled_gradient, eager_gradient)


@pytest.mark.parametrize("is_dynamo_compiling", [False, True])
def test_compilation_is_not_mistaken_for_export_in_older_torch(is_dynamo_compiling, monkeypatch):
    monkeypatch.setattr(native, "COMPILE_REPORTS_EXPORTING", True)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: is_dynamo_compiling)
    assert native.can_run_natively(torch.zeros(1), (torch.float32,)) == is_dynamo_compiling


@for_each_op
def test_strided_inputs_give_the_same_result(name):
    op = getattr(ops, name)
    arguments = make_arguments(name)
    strided_arguments = [value.mT.contiguous().mT if torch.is_tensor(value) else value for value in arguments]
    assert torch.equal(op(*strided_arguments), op(*arguments))


@for_each_op
def test_mismatched_tensor_never_reaches_the_kernel(name):
    arguments = make_arguments(name)
    for index, x in enumerate(arguments):
        if not torch.is_tensor(x):
            continue
        if name == "mask_embed" and x.dtype == torch.bool:
            resized = x.repeat(1, 1, 2, 1)  # These masks have more patches than there are tokens.
        else:
            resized = x[:, :2, :1] if x.ndim > 2 else x[:, :1]
        for mismatched in (x[:-1], resized, x[None], x.double()):
            with pytest.raises(UserError, match=r"must be|expected"):
                get_registered_op(name)(*arguments[:index], mismatched, *arguments[index + 1 :])


def test_verification_detects_an_incorrect_kernel(monkeypatch):
    ops.verify_native_ops(torch.device("cpu"))
    monkeypatch.setattr(rendering, "_run_fade_kernel", lambda images, *_: images)
    with pytest.raises(RuntimeError, match="native fade differs from its reference"):
        ops.verify_native_ops(torch.device("cpu"))
