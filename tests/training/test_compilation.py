"""torch.compile is the default for long training runs and for large policies. It must not change the results."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.common import DATA_DIRECTORY, make_observation, make_tiny_checkpoint, read_scalars
from support.training import run_training
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

from dvla import Policy
from dvla.checkpoints import storage
from dvla.model.deictic_vla import DeicticVLA
from dvla.training import planning
from dvla.training.config import TrainConfig


def write_single_layer_checkpoint(directory):
    checkpoint = make_tiny_checkpoint(None)
    towers = {name: replace(getattr(checkpoint.config, name), depth=1) for name in ("vision", "vlm", "expert")}
    config = replace(checkpoint.config, **towers)
    storage.save_checkpoint(directory, replace(checkpoint, config=config, weights=DeicticVLA(config).state_dict()))
    return str(directory)


# A small model compiles as a whole. With `recompute`, each block compiles separately, as in a large model.
# aot_eager traces the forward and the backward pass as inductor does, but generates no C++.
@pytest.mark.parametrize(("recompute", "backend"), [(False, "inductor"), (True, "aot_eager")])
def test_compiled_training_equals_eager_training(tmp_path, monkeypatch, recompute, backend):
    initial = write_single_layer_checkpoint(tmp_path / "initial")
    eager = TrainConfig(
        data=(DATA_DIRECTORY / "release-0.1.0/datasets/recording",),
        out=tmp_path / "eager",
        init=initial,
        steps=4,
        batch_size=4,
        precision="float32",
        device="cpu",
        recompute=recompute,
    )
    torch.compiler.reset()
    counters.clear()
    run_training(eager)
    assert counters["stats"]["unique_graphs"] == 0

    monkeypatch.setattr(planning, "MIN_COMPILED_STEPS", eager.steps)
    compiled = replace(eager, out=tmp_path / "compiled")
    # Scalar C++ compiles in under half the time.
    with inductor_config.patch({"cpp.vec_isa_ok": False}), torch.compiler.set_stance(force_backend=backend):
        run_training(compiled)
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
    for tag in ("loss", "locating", "gradient_norm"):
        assert list(read_scalars(compiled, tag)) == [1, 2, 3, 4]
        assert read_scalars(compiled, tag) == pytest.approx(read_scalars(eager, tag), rel=1e-3)


def test_compiled_policy_equals_eager_policy_without_recompiling(tmp_path, rng):
    """A large policy on a GPU compiles its blocks by default."""
    directory = write_single_layer_checkpoint(tmp_path)
    eager = Policy.load(directory, device="cpu", compile=False)
    compiled = Policy.load(directory, device="cpu", compile=True)
    images, state = make_observation(rng)
    noise = rng.normal(size=eager.noise_shape)
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        compiled.act(images, state, "put")
        graph_count = counters["stats"]["unique_graphs"]
        for prompt in ("put this there", "a much longer prompt, mostly of bytes"):
            expected = eager.act(images, state, prompt, noise=noise)
            np.testing.assert_allclose(compiled.act(images, state, prompt, noise=noise), expected, atol=1e-4)
    assert counters["stats"]["unique_graphs"] == graph_count > 0
