"""Times each native op at π0's sizes, beside its eager and compiled reference and a plain copy of the same tensor."""

import argparse
import statistics
import time
from functools import partial

import torch

from dvla import ops

IMAGE_SIZE = 224
PATCH_SIZE = 14
WIDTH = 1152
CASES = [(0.05, 1), (0.05, 32), (1, 1), (1, 32)]  # the fraction of the image under the masks, and the batch size


def time_interleaved(functions, duration_s, device):
    """Returns each function's median time in µs. They alternate every five calls, so all meet the same load."""
    samples = [[] for _ in functions]
    deadline = time.perf_counter() + duration_s
    synchronize = torch.get_device_module(device).synchronize
    while time.perf_counter() < deadline or len(samples[0]) < 15:
        for function, durations in zip(functions, samples, strict=True):
            for _ in range(5):
                start = time.perf_counter()
                function()
                synchronize()
                durations.append(time.perf_counter() - start)
    return [1e6 * statistics.median(durations) for durations in samples]


def make_disc_masks(batch_size, coverage):
    """Returns two masks for each sample, which together cover the fraction `coverage` of the image."""
    if coverage == 1:
        return torch.ones(batch_size, 2, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.bool)
    y, x = torch.rand(2, batch_size, 2, 1, 1) * 60 + 26
    x[:, 1] += IMAGE_SIZE / 2
    axis = torch.arange(IMAGE_SIZE)
    return (axis[:, None] - 2 * y) ** 2 + (axis - x) ** 2 < coverage * IMAGE_SIZE**2 / 2 / torch.pi


def compute_weight_gradient(op, tokens, masks, weight):
    return torch.autograd.grad(op(tokens, masks, weight), weight, tokens)


def generate_inputs(batch_size, coverage):
    """Yields each op's name, the variant's label and the arguments."""
    masks = make_disc_masks(batch_size, coverage)
    images = torch.rand(batch_size, 3, IMAGE_SIZE, IMAGE_SIZE)
    tokens = torch.randn(batch_size, (IMAGE_SIZE // PATCH_SIZE) ** 2, WIDTH)
    weight = torch.randn(PATCH_SIZE**2, WIDTH)
    yield "mask_embed", "", (tokens, masks, weight)
    yield "mask_embed", ", bf16", (tokens.bfloat16(), masks, weight)
    yield "mask_embed", " + backward", (tokens, masks, weight.clone().requires_grad_())
    yield "draw_boxes", "", (images, masks, 2)
    yield "fade", "", (images, masks, make_disc_masks(batch_size, 0.2)[:, 0].contiguous())


def time_op(name, variant, inputs, args):
    """Returns the times in µs of the native op, the eager reference, the compiled reference and a copy."""
    torch.compiler.reset()
    inputs = [value.to(args.device) if torch.is_tensor(value) else value for value in inputs]
    reference = getattr(ops, f"{name}_reference")
    implementations = [getattr(ops, name), reference, torch.compile(reference, fullgraph=True, disable=args.quick)]
    if "backward" in variant:
        implementations = [partial(compute_weight_gradient, op) for op in implementations]
    functions = [partial(op, *inputs) for op in implementations]
    with torch.autocast(args.device, torch.bfloat16, enabled="bf16" in variant):
        for function in functions:
            function()
        return time_interleaved([*functions, inputs[0].clone], 0 if args.quick else args.seconds, args.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="only check that the benchmark runs")
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")
    print("| op | batch | coverage | native, µs | eager / native | compiled / native | native / copy |")
    print("|---" * 7 + "|")
    for coverage, batch_size in CASES[:1] if args.quick else CASES:
        for name, variant, inputs in generate_inputs(batch_size, coverage):
            native, eager, compiled, copy = time_op(name, variant, inputs, args)
            ratios = f"{eager / native:.1f} | {compiled / native:.1f} | {native / copy:.2f}"
            print(f"| {name}{variant} | {batch_size} | {coverage:.0%} | {native:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
