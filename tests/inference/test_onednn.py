"""Packed linear layers, which use private torch ops."""

import pytest
import torch

from dvla.inference.onednn import PACKABLE_TYPES, PackedLinear
from dvla.model.layers import GatedLinear

HAS_BFLOAT16_KERNELS = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@pytest.mark.skipif(not HAS_BFLOAT16_KERNELS, reason="oneDNN has no bf16 kernels for this CPU")
@pytest.mark.parametrize("linear_type", PACKABLE_TYPES)
@torch.no_grad()
def test_packed_linear_has_the_same_output_and_state_dict(linear_type):
    torch.manual_seed(0)
    has_bias = linear_type is not GatedLinear
    linear = linear_type(24, 32, bias=has_bias, dtype=torch.bfloat16)
    packed_linear = PackedLinear(linear)
    x = torch.randn(2, 5, 24).bfloat16()
    torch.testing.assert_close(packed_linear(x), linear(x), atol=0.02, rtol=0.02)
    torch.testing.assert_close(packed_linear.state_dict(), linear.state_dict(), atol=0, rtol=0)
