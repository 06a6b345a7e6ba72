"""Times a policy on one CPU core, from raw images and masks to actions, with its default settings."""

import argparse
import os
import time

import numpy as np
import torch

import dvla

CASES = [  # image shape, mode, batch size
    ((256, 256), "VI", 1),
    ((256, 256), "VLI", 1),
    ((256, 256), "LI", 1),
    ((480, 640), "VI", 1),
    ((1080, 1920), "VI", 1),
    ((256, 256), "VI", 32),
]


def time_act(policy, image_shape, mode, batch_size, call_count):
    """Returns the duration of each call in ms, including the construction of its instruction."""
    rng = np.random.default_rng(0)
    images = {camera: rng.integers(0, 256, (*image_shape, 3), np.uint8) for camera in policy.embodiment.cameras}
    state = np.array(policy.embodiment.state_stats.mean)
    target, goal = np.zeros((2, *image_shape), bool)
    target[100:130, 60:80] = True
    goal[100:160, 180:240] = True
    arguments_by_mode = {
        "LI": {"text": "pick up the milk and place it in the basket"},
        "VLI": {"text": "pick up this and place it in the basket", "target": target},
        "VI": {"target": target, "goal": goal},
    }
    durations_ms = []
    for _ in range(call_count):
        start = time.perf_counter()
        instruction = dvla.Instruction(**arguments_by_mode[mode])
        if batch_size == 1:
            policy.act(images, state, instruction)
        else:
            policy.act_batch([images] * batch_size, [state] * batch_size, instruction)
        durations_ms.append(1e3 * (time.perf_counter() - start))
    return durations_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="small")
    parser.add_argument("--quick", action="store_true", help="only check that the benchmark runs")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    load_policy = dvla.Policy.load  # The attribute access imports the core, which is not timed.
    start = time.perf_counter()
    policy = load_policy(args.policy, device="cpu")
    print(f"torch {torch.__version__}, one core; Policy.load took {1e3 * (time.perf_counter() - start):.0f} ms\n")
    print("| images | mode | batch | first call, ms | median, ms | 99th percentile, ms |\n" + "|---" * 6 + "|")
    for (height, width), mode, batch_size in CASES:
        call_count = 2 if args.quick else 20 + 300 // batch_size
        first_ms, *later_ms = time_act(policy, (height, width), mode, batch_size, call_count)
        timings = f"{first_ms:.1f} | {np.median(later_ms):.1f} | {np.percentile(later_ms, 99):.1f}"
        print(f"| {width}x{height} | {mode} | {batch_size} | {timings} |", flush=True)


if __name__ == "__main__":
    main()
