"""Training and tracking on CUDA, against the same work on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.common import DATA_DIRECTORY, read_scalars

from dvla import Policy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_training_losses_match_the_cpu(compile, tmp_path):
    pytest.importorskip("av")
    pytest.importorskip("tyro")
    from support.training import run_training

    from dvla.training.config import TrainConfig

    options = {"preset": "small", "strategy": "li", "steps": 30, "batch_size": 8, "micro_batch": 4, "augment": True}
    cpu_run = TrainConfig(
        (DATA_DIRECTORY / "datasets/lerobot_v3",), tmp_path / "cpu", device="cpu", precision="float32", **options
    )
    gpu_run = replace(cpu_run, out=tmp_path / "gpu", device="cuda", precision=None, compile=compile)
    losses = []
    for run in (cpu_run, gpu_run):
        run_training(run)
        losses.append(list(read_scalars(run, "loss/li").values()))
    assert len(losses[1]) == 30
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.05)
    assert Policy.load(gpu_run.out).device.type == "cuda"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.005), (torch.bfloat16, 0.05)])
def test_tracker_logits_match_the_cpu(dtype, tolerance, rng):
    """With random weights, so that it needs no network."""
    build_sam = pytest.importorskip("sam2.build_sam")
    from dvla.grounding.sam2_model import MemoryBank, StreamingSam2

    frames = rng.integers(0, 256, (2, 256, 256, 3), np.uint8)

    def compute_logits(device, dtype):
        torch.manual_seed(0)
        sam = build_sam.build_sam2("configs/sam2.1/sam2.1_hiera_t.yaml", device="cpu").requires_grad_(False)
        sam.sam_mask_decoder.pred_obj_score_head.layers[-1].bias.fill_(10)  # the object is visible
        network = StreamingSam2(sam, torch.device(device), dtype)
        network.set_input_size(256)
        features = network.encode_image(frames[0])
        clicked, _, pointers = network.segment_object(features, np.array([[0.5, 0.5]]), [1], None)
        encoded = network.encode_memory(features, torch.ones(1, 64, 64, device=device).tril())
        tracked, _ = network.track_objects(
            network.encode_image(frames[1]), [MemoryBank.from_prompted_frame(encoded[0], pointers[0])]
        )
        return clicked.cpu(), tracked.cpu()

    for actual, expected in zip(compute_logits("cuda", dtype), compute_logits("cpu", torch.float32), strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()
