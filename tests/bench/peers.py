"""One contestant of model.py, in a process of its own. It answers each command on its input with a line of JSON.

Each imports only its own library, so LeRobot can run from its own environment.
"""

import json
import resource
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

TOKENIZER = Path(__file__).parent.parent / "data/tokenizer.model"
TOKEN_IDS = [2, *range(300, 310), 4]
rng = np.random.default_rng(0)
PIXELS = rng.integers(0, 256, (2, 224, 224, 3), np.uint8)
STATE = rng.standard_normal(8, np.float32)
NOISE = rng.standard_normal((1, 50, 32), np.float32)


def randomize(model):
    """Fills the weights from one block of random numbers, at a scale that keeps the activations in range."""
    block_size = 2**24 + 1
    block = torch.randn(block_size, generator=torch.Generator().manual_seed(0)).repeat(2)
    for index, (name, weight) in enumerate(model.named_parameters()):
        block = block.to(weight.device)
        scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        is_gain = ("layer_norm" in name or "post_layernorm" in name) and "weight" in name
        for part in weight.data.view(-1).split(block_size):
            part.copy_(block[7919 * index :][: len(part)] * scale + is_gain)
    return model


def write_checkpoint(directory, device):
    from transformers import PI0Config, PI0ForConditionalGeneration
    from transformers.initialization import no_init_weights

    torch.set_default_dtype(torch.bfloat16)
    with no_init_weights():
        model = PI0ForConditionalGeneration(PI0Config())
    randomize(model.to(device)).save_pretrained(directory, max_shard_size="2GB")


def load_dvla(directory, device, dtype):
    from stages import profile_stages

    import dvla
    from dvla.embodiment import NormalizationStats

    state_stats, action_stats = (NormalizationStats((0.0,) * size, (1.0,) * size, 0.0) for size in (8, 32))
    embodiment = dvla.Embodiment("bench", ("base", "wrist"), 8, 32, state_stats=state_stats, action_stats=action_stats)
    policy = dvla.Policy.load(directory, device=device, dtype=dtype, tokenizer=TOKENIZER, embodiment=embodiment)
    policy.tokenizer.encode = lambda *_: TOKEN_IDS
    observation = ({"base": PIXELS[0], "wrist": PIXELS[1]}, STATE, dvla.Instruction("stands for TOKEN_IDS"))
    return {
        "act": partial(policy.act, *observation, noise=NOISE[0]),
        "weight_bytes": lambda: sum(weight.nbytes for weight in policy.model.state_dict().values()),
        "profile": partial(profile_stages, policy, observation),
    }


def make_transformers_inputs(model, batch_size, device, dtype):
    image_token_ids = [model.config.vlm_config.image_token_index] * 512
    ids = torch.tensor([image_token_ids + TOKEN_IDS] * batch_size, device=device)
    pixels = torch.tensor(PIXELS, device=device).permute(0, 3, 1, 2) / 127.5 - 1
    floats = {
        "pixel_values": pixels[None],
        "state": torch.tensor(np.pad(STATE, (0, 24)))[None],
        "noise": torch.tensor(NOISE),
    }
    floats = {name: x.to(device, dtype).repeat_interleave(batch_size, 0) for name, x in floats.items()}
    return floats | {"input_ids": ids, "attention_mask": ids >= 0, "pixel_attention_mask": ids[:, :2] >= 0}


def make_lerobot_inputs(batch_size, device):
    pixels = torch.tensor(PIXELS[[0, 1, 1]], device=device).permute(0, 3, 1, 2) / 127.5 - 1
    images = list(pixels[:, None].repeat(1, batch_size, 1, 1, 1))
    is_present = list(torch.tensor([[True], [True], [False]], device=device).repeat(1, batch_size))
    ids = torch.tensor([TOKEN_IDS + [0] * 36] * batch_size, device=device)
    return images, is_present, ids, ids > 0, torch.zeros(batch_size, 32, device=device)


def load_transformers(directory, device, dtype, compiled=False):
    from transformers import PI0ForConditionalGeneration

    model = PI0ForConditionalGeneration.from_pretrained(directory, dtype=dtype).to(device)
    if compiled:
        for tower in (model.model.vlm.vision_tower, model.model.vlm.language_model, model.model.dit):
            tower.compile()
    inputs = make_transformers_inputs(model, 1, device, dtype)
    return {"act": lambda: model.sample_actions(**inputs)[0].float().cpu().numpy()}


def load_lerobot(directory, device, dtype):
    """With weights of its own, and its defaults: three camera slots and 48 token slots."""
    from lerobot.policies.pi0.configuration_pi0 import PI0Config
    from lerobot.policies.pi0.modeling_pi0 import PI0Pytorch
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = randomize(PI0Pytorch(PI0Config(dtype=torch.bfloat16, device=device))).to(device).eval()
    inputs = make_lerobot_inputs(1, device)
    return {"act": lambda: model.sample_actions(*inputs)[0].float().cpu().numpy()}


def load_realtime_vla(directory, device, dtype):
    """With random weights of its own. Its inputs are already on the device, and it includes no preprocessing."""
    from pi0_infer import Pi0Inference

    model = Pi0Inference({"language_embeds": torch.randn(len(TOKEN_IDS), 2048)}, num_views=2, chunk_size=50)
    for weight in model.weights.values():
        weight.normal_(std=0.02)
    inputs = [torch.tensor(x).to(device, dtype) for x in (PIXELS / 127.5 - 1, np.pad(STATE, (0, 24)), NOISE[0])]
    return {"act": lambda: model.forward(*inputs).cpu().float().numpy()}


LOADERS = {
    "dvla": load_dvla,
    "transformers": load_transformers,
    "transformers, compiled": partial(load_transformers, compiled=True),
    "LeRobot": load_lerobot,
    "realtime-vla": load_realtime_vla,
}


def get_peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def serve(name, directory, device, dtype):
    responses = sys.stdout
    sys.stdout = sys.stderr
    commands = {}

    def load():
        baseline = get_peak_memory()
        commands.update(LOADERS[name](directory, device, getattr(torch, dtype)))
        return get_peak_memory() - baseline

    commands["load"] = load
    for line in sys.stdin:
        start = time.perf_counter()
        result = commands[line.strip()]()
        response = {"seconds": time.perf_counter() - start, "result": result}
        print(json.dumps(response, default=np.ndarray.tolist), file=responses, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write_checkpoint(*sys.argv[2:])
    else:
        serve(*sys.argv[1:])
