"""A training step at π0's widths, beside its peers: two cameras, 12 tokens and one noise draw.

All have float32 weights, bf16 products, clipping, fused AdamW and a moving average. With fewer than 18 layers, the
vision tower and the vocabulary shrink in proportion. Each runs alone, in a process of its own.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from peers import (
    PIXELS,
    STATE,
    TOKEN_IDS,
    TOKENIZER,
    get_peak_memory,
    make_lerobot_inputs,
    make_transformers_inputs,
    randomize,
)
from stages import profile_kernels


def has_native_bf16(device):
    """An emulated backward pass would take minutes."""
    return device == "cuda" or torch.cpu._is_avx512_bf16_supported()


def make_dvla_step(args, compiled=False):
    """Uses the micro-batch size that train.py would choose. Also returns the memory estimate."""
    from dvla.checkpoints.checkpoint import Checkpoint
    from dvla.data.sampler import TrainingExample
    from dvla.embodiment import EMBODIMENTS
    from dvla.model.config import PRESETS
    from dvla.model.deictic_vla import DeicticVLA
    from dvla.preprocessing.preprocessor import ProcessedObservation
    from dvla.preprocessing.tokenizer import Tokenizer
    from dvla.training import distributed, memory_estimate, train_state
    from dvla.training.config import PAPER_HYPERPARAMETERS
    from dvla.training.trainer import reuse_freed_memory

    reuse_freed_memory()
    device = torch.device(args.device)
    full = PRESETS["pi0"]
    config = replace(
        full,
        vision=replace(full.vision, depth=args.vision_layers),
        vlm=replace(full.vlm, depth=args.layers, mlp=full.vlm.mlp // args.mlp_divisor),
        expert=replace(full.expert, depth=args.layers, mlp=full.expert.mlp // args.mlp_divisor),
        vocab=args.vocab,
        method="mp-late",
    )
    with torch.device("meta"):
        model = DeicticVLA(config)
    weights = randomize(model.to_empty(device=device)).state_dict()
    del model
    weights[train_state.EMBEDDING_NAME] = weights[train_state.EMBEDDING_NAME].cpu()
    tokenizer = Tokenizer(TOKENIZER.read_bytes())
    tokenizer.encode = lambda *_: TOKEN_IDS
    embodiment = EMBODIMENTS["libero"].with_statistics([(np.eye(8), np.eye(7)[[0] * 8, None])])
    plan = memory_estimate.ExecutionPlan(
        replace(config, vocab=200),
        replace(PAPER_HYPERPARAMETERS, batch_size=args.batch, augment=False),
        camera_count=2,
        prompt_token_count=len(TOKEN_IDS),
        bf16=has_native_bf16(args.device),
        recompute=args.recompute,
        fused_attention=args.device == "cuda",
    ).fit_micro_batch(memory_estimate.get_device_memory(device))
    print(plan.format_summary(memory_estimate.get_device_memory(device)), file=sys.stderr)
    initial = Checkpoint(config, weights, tokenizer, embodiment)
    trainer = train_state.TrainState(
        initial, plan, distributed.DistributedContext(device), sorted({*range(189), *TOKEN_IDS}), compiled=compiled
    )
    sample = ProcessedObservation(PIXELS, STATE, "", [PIXELS[0, ..., 0] > 250])
    examples = [TrainingExample(sample, np.zeros((50, 7)), "vi", None, None, 0)] * args.batch

    def run_step():
        trainer.accumulate_gradients(examples)
        trainer.step_optimizers(1e-8)

    return run_step, plan.estimate_total_bytes()


def shrink_config(config, args):
    """Takes a PaliGemma's or a Gemma's."""
    text = getattr(config, "text_config", config)
    text.num_hidden_layers = args.layers
    text.vocab_size = args.vocab
    text.intermediate_size //= args.mlp_divisor
    if text is not config:
        config.vision_config.num_hidden_layers = args.vision_layers
        config.image_token_index = args.vocab - 1
    return config


def make_plain_step(model, compute_loss, args):
    weights = list(randomize(model.to(args.device)).train().parameters())
    optimizer = torch.optim.AdamW(weights, 1e-8, fused=True)
    average = {}

    def run_step():
        for _ in range(args.batch // args.peer_micro_batch):
            with torch.autocast(args.device, torch.bfloat16, enabled=has_native_bf16(args.device)):
                loss = compute_loss()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).item()
        optimizer.step()
        average.update({x: x.detach().clone() for x in weights if x.grad is not None and x not in average})
        with torch.no_grad():
            torch._foreach_lerp_(list(average.values()), list(average), 0.01)
        optimizer.zero_grad()

    return run_step, None


def make_transformers_step(args):
    from transformers import PI0Config, PI0ForConditionalGeneration
    from transformers.initialization import no_init_weights

    config = PI0Config()
    shrink_config(config.vlm_config, args)
    shrink_config(config.dit_config, args)
    with no_init_weights():
        model = PI0ForConditionalGeneration(config)
    if args.recompute:
        model.gradient_checkpointing_enable()
    inputs = make_transformers_inputs(model, args.peer_micro_batch, args.device, torch.float32)
    return make_plain_step(model, lambda: model(**inputs, actions=-inputs["noise"]).loss, args)


def make_lerobot_step(args):
    """With the three camera slots and 48 token slots of its π0 checkpoints."""
    from lerobot.policies.pi0 import modeling_pi0 as pi0
    from transformers.initialization import no_init_weights

    def build_shrunk(model_class, config):
        return model_class(config=shrink_config(config, args))

    for name in ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM"):
        setattr(pi0, name, partial(build_shrunk, getattr(pi0, name)))
    with no_init_weights():
        model = pi0.PI0Pytorch(pi0.PI0Config(dtype=torch.float32, device=args.device))
    if args.recompute:
        model.gradient_checkpointing_enable()
    inputs = make_lerobot_inputs(args.peer_micro_batch, args.device)
    noise = torch.randn(args.peer_micro_batch, 50, 32, device=args.device)
    return make_plain_step(model, lambda: model(*inputs, -noise, noise, noise[:, 0, 0].sigmoid()).mean(), args)


TRAINERS = {
    "dvla, compiled": partial(make_dvla_step, compiled=True),
    "dvla": make_dvla_step,
    "transformers": make_transformers_step,
    "LeRobot": make_lerobot_step,
}


def measure_trainer(args):
    baseline = get_peak_memory()
    run_step, estimate = TRAINERS[args.run](args)
    times = []
    for _ in range(1 + args.rounds):
        start = time.perf_counter()
        run_step()
        torch.get_device_module(args.device).synchronize()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if args.device == "cuda" else get_peak_memory() - baseline
    if args.device == "cuda" and args.run == "dvla, compiled":
        print(f"\n{profile_kernels(run_step, 30)}\n", file=sys.stderr)
    print(json.dumps([args.batch / np.median(times[1:]), peak, estimate]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--lerobot", help="the Python of an environment that has LeRobot")
    parser.add_argument("--compiled", action="store_true", help="also time dvla under torch.compile")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--mlp-divisor", type=int, default=1, help="narrower MLPs, as a quick check")
    parser.add_argument("--peer-micro-batch", type=int, help="samples in each of a peer's passes; default: all")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    for name, default in {"layers": 3, "batch": 4, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    args.vision_layers = round(27 * args.layers / 18 + 0.25)
    args.vocab = 257_152 * args.layers // 18 // args.mlp_divisor
    args.peer_micro_batch = args.peer_micro_batch or args.batch
    if args.run:
        measure_trainer(args)
        return
    is_selected = {"dvla, compiled": args.compiled, "LeRobot": args.lerobot}
    results = {}
    for name in TRAINERS:
        if is_selected.get(name, True):
            python = args.lerobot if name == "LeRobot" else sys.executable
            output = subprocess.check_output([python, *sys.argv, "--run", name])
            results[name] = json.loads(output.splitlines()[-1])
    print("| trainer | samples a second | first row / it | peak memory, GB | estimate, GB |\n" + "|---" * 5 + "|")
    first_rate = next(iter(results.values()))[0]
    for name, (rate, peak, estimate) in results.items():
        estimate_text = f"{estimate / 1e9:.1f}" if estimate else ""
        print(f"| {name} | {rate:.3f} | {first_rate / rate:.2f} | {peak / 1e9:.1f} | {estimate_text} |")


if __name__ == "__main__":
    main()
