"""The parts of one optimizer step: Muon, the schedule, LoRA, precision and the memory estimate."""

from dataclasses import replace

import pytest
import torch
from support.common import DATA_DIRECTORY, make_tiny_checkpoint

from dvla import Policy
from dvla.data.dataset import Dataset
from dvla.data.sampler import ExampleSampler, FrameLoader, index_episodes
from dvla.model.config import PRESETS
from dvla.training.config import PAPER_HYPERPARAMETERS
from dvla.training.distributed import DistributedContext
from dvla.training.memory_estimate import ExecutionPlan
from dvla.training.optimizers import Muon
from dvla.training.train_state import TrainState

DEMONSTRATIONS = DATA_DIRECTORY / "release-0.1.0/datasets/demonstrations"


def create_train_state(initial, bf16=True, **hyperparameter_overrides):
    hyperparameters = replace(PAPER_HYPERPARAMETERS, batch_size=2, **hyperparameter_overrides)
    plan = ExecutionPlan(
        initial.config,
        hyperparameters,
        camera_count=2,
        prompt_token_count=16,
        bf16=bf16,
        micro_batch=2,
        fused_attention=False,
    )
    return TrainState(initial, plan, DistributedContext(torch.device("cpu")), range(initial.config.vocab))


def sample_examples(state, cache_directory):
    episodes = index_episodes([Dataset(DEMONSTRATIONS, cache_directory)])
    sampler = ExampleSampler(episodes, FrameLoader(state.preprocessor, cache_directory, 0), {"vi": 1})
    return [sampler[0], sampler[1]]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-6), (torch.float32, 2e-3)])
def test_muon_matches_torch_muon(dtype, tolerance):
    torch.manual_seed(0)
    weights = [torch.randn(32, 48), torch.randn(48, 16)]
    reference_weights = [weight.clone() for weight in weights]
    optimizer = Muon(weights, 0.01, dtype)
    reference_optimizer = torch.optim.Muon(reference_weights, 0.01, 0.05, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for weight, reference_weight in zip(weights, reference_weights, strict=True):
            weight.grad = torch.randn_like(weight)
            reference_weight.grad = weight.grad.clone()
        optimizer.step()
        reference_optimizer.step()
    torch.testing.assert_close(weights, reference_weights, atol=tolerance, rtol=0)


def test_learning_rate_schedule_matches_the_paper():
    learning_rates = [PAPER_HYPERPARAMETERS.get_learning_rate(step, 30_000) for step in (0, 1000, 15_500, 30_000)]
    assert learning_rates == pytest.approx([2.5e-5 / 1001, 2.5e-5, 1.375e-5, 2.5e-6])


def test_final_learning_rate_still_changes_a_weight(tmp_path):
    """bfloat16 weights could not represent 0.02 + 2.5e-6."""
    state = create_train_state(make_tiny_checkpoint("mp-late"))
    weight = state.weights["pi0.vlm.blocks.0.qkv.weight"]
    torch.nn.init.constant_(weight, 0.02)
    state.accumulate_gradients(sample_examples(state, tmp_path))
    state.step_optimizers(2.5e-6)
    assert (weight - 0.02).abs().median().item() == pytest.approx(2.5e-6, rel=0.05)


def test_lora_trains_only_its_adapters_and_merges_them(tmp_path):
    initial = make_tiny_checkpoint("mp-late")
    initial_weights = {name: weight.clone() for name, weight in initial.weights.items()}
    state = create_train_state(initial, bf16=False, lora=2, ema=0)
    examples = sample_examples(state, tmp_path)
    for _ in range(3):
        state.accumulate_gradients(examples)
        state.step_optimizers(1e-2)
    merged = state.export_ema_checkpoint(initial)
    for name in ("vision.blocks.1.up.weight", "pi0.vlm.blocks.0.gate_up.weight", "pi0.expert.blocks.1.out.weight"):
        assert torch.linalg.matrix_rank(merged.weights[name] - initial_weights[name], atol=1e-5) == 2
    merged_state = create_train_state(merged, bf16=False)
    torch.testing.assert_close(merged_state.compute_losses(examples), state.compute_losses(examples))


@pytest.mark.parametrize("bf16", [True, False])
def test_activation_estimate_matches_the_saved_tensors(tmp_path, bf16):
    state = create_train_state(Policy.load("small", device="cpu").to_checkpoint(), bf16=bf16)
    example, _ = sample_examples(state, tmp_path)

    def measure_saved_bytes(batch_size):
        tensors_by_address = {}

        def record_tensor(tensor):
            return tensors_by_address.setdefault(tensor.untyped_storage().data_ptr(), tensor)

        with torch.autograd.graph.saved_tensors_hooks(record_tensor, id):
            state.loss_module(*state.build_batch([example] * batch_size, augment=False))
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors_by_address.values())

    bytes_per_sample = (measure_saved_bytes(4) - measure_saved_bytes(2)) / 2
    assert state.plan.estimate_activation_bytes() == pytest.approx(bytes_per_sample, rel=0.15)


def test_paper_batch_size_fits_common_gpus():
    plan = ExecutionPlan(
        replace(PRESETS["pi0"], vocab=200, method="mp-late"),
        PAPER_HYPERPARAMETERS,
        camera_count=2,
        prompt_token_count=24,
    )

    two_gpus = replace(plan, world_size=2, sharded=True).fit_micro_batch(80e9)
    assert two_gpus.estimate_total_bytes() < 70e9
    assert two_gpus.micro_batch >= 8

    one_gpu = plan.fit_micro_batch(80e9)
    assert one_gpu.estimate_total_bytes() < 70e9
    assert 2 <= one_gpu.micro_batch < 32

    small_gpu_with_lora = replace(plan, hyperparameters=replace(PAPER_HYPERPARAMETERS, lora=16)).fit_micro_batch(24e9)
    assert small_gpu_with_lora.estimate_total_bytes() < 21e9
    assert small_gpu_with_lora.micro_batch >= 2
