"""Full-size π0 with random weights, beside its peers: two cameras, 12 tokens, 10 steps, batch 1, bf16.

dvla stays loaded and alternates with each peer, so that both meet the same load on the machine. On a GPU, all
contestants load and compile at once. On the CPU, one peer is in memory at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

PEERS = Path(__file__).with_name("peers.py")
GFLOP = 2797  # the matrix products that one chunk cannot do without


class Contestant:
    """A process that runs peers.py. It starts with the first request."""

    def __init__(self, name, directory, device, dtype="bfloat16", python=sys.executable):
        self.name = name
        self.command = [python, PEERS, name, directory, device, dtype]
        self.process = None

    def start(self):
        if self.process is None:
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            print("load\nact", file=self.process.stdin, flush=True)

    def read_response(self):
        return json.loads(self.process.stdout.readline() or sys.exit(f"{self.name} failed"))

    @cached_property
    def startup(self):
        """The responses to loading and to the first `act`."""
        self.start()
        return {command: self.read_response() for command in ("load", "act")}

    def request(self, command):
        assert self.startup
        print(command, file=self.process.stdin, flush=True)
        return self.read_response()

    def time_act(self):
        return self.request("act")["seconds"]

    def close(self):
        if self.process:
            self.process.terminate()
            self.process.wait()


def time_floor(device):
    """Seconds for a chunk's products at this machine's best bf16 rate, measured on the VLM's MLP."""
    x, weight = (torch.randn(row_count, 2048, device=device).bfloat16() for row_count in (528, 16384))
    repeat_count = 20
    products = [lambda: torch.nn.functional.linear(x, weight)]
    if device == "cpu" and torch.cpu._is_avx512_bf16_supported():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 528)
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    elif device == "cpu":  # float32 is then faster
        x = x.float()
        weight = weight.float()
        repeat_count = 2

    def time_product(product):
        product().sum().item()
        start = time.perf_counter()
        for _ in range(repeat_count):
            result = product()
        result[0, 0].item()
        return (time.perf_counter() - start) / repeat_count

    return GFLOP * 1e9 * min(map(time_product, products)) / (2 * 528 * 2048 * 16384)


def print_comparison(title, time_dvla, time_peer, round_count):
    times = np.array([[time_dvla(), time_peer()] for _ in range(1 + round_count)])[1:]
    dvla_ms, peer_ms = 1e3 * np.median(times, 0)
    print(f"| {title} | {dvla_ms:.1f} | {peer_ms:.1f} | {np.median(times[:, 1] / times[:, 0]):.2f} |", flush=True)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def compare(args, directory, stack):
    def make_contestant(name, **options):
        contestant = stack.enter_context(closing(Contestant(name, directory, args.device, **options)))
        if args.device == "cuda":
            contestant.start()
        return contestant

    reference = make_contestant("transformers", dtype="float32")
    dvla = make_contestant("dvla")
    peers = [make_contestant("transformers")]
    if args.compiled:
        peers.append(make_contestant("transformers, compiled"))
    if args.lerobot:
        peers.append(make_contestant("LeRobot", python=args.lerobot))
    if args.realtime_vla:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(args.realtime_vla), os.environ.get("PYTHONPATH", "")])
        peers.append(make_contestant("realtime-vla"))
    expected = np.array(reference.startup["act"]["result"])
    reference.close()
    loading = dvla.startup["load"]
    assert all(peer.startup for peer in peers if peer.process)  # none compiles while another is timed
    print(f"torch {torch.__version__}, {args.device}. dvla loaded in {loading['seconds']:.1f} s", end="; ")
    print(f"its first call took {dvla.startup['act']['seconds']:.1f} s\n")
    print("| peer | dvla, ms | peer, ms | peer / dvla |\n|---|---|---|---|")
    if not args.small:
        print_comparison("the matrix-product floor", dvla.time_act, partial(time_floor, args.device), args.rounds)
    errors = {"dvla": compute_rms(dvla.request("act")["result"] - expected)}
    for peer in peers:
        print_comparison(peer.name, dvla.time_act, peer.time_act, args.rounds)
        if peer.name.startswith("transformers"):
            errors[peer.name] = compute_rms(peer.request("act")["result"] - expected)
        peer.close()
    print(f"\nRMS error against transformers in float32, on actions of RMS {compute_rms(expected):.2f}:", end=" ")
    print("; ".join(f"{name} {error:.4f}" for name, error in errors.items()))
    print(f"Loading peaked at {loading['result'] / dvla.request('weight_bytes')['result']:.2f}x the weights")
    if args.device == "cuda":
        print(f"\n{dvla.request('profile')['result']}")
    if not errors["dvla"] <= 1.5 * min(errors.values()):
        sys.exit("dvla's bf16 error is more than 1.5 times that of transformers")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="use the tests' tiny checkpoint")
    parser.add_argument("--checkpoint", type=Path, help="keep the 7 GB of random weights here, for the next run")
    parser.add_argument("--lerobot", help="the Python of an environment that has LeRobot")
    parser.add_argument("--realtime-vla", type=Path, help="a checkout of Dexmal's realtime-vla")
    parser.add_argument("--compiled", action="store_true", help="also time transformers under torch.compile")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        directory = args.checkpoint or Path(temporary_directory)
        if args.small:
            directory = PEERS.parent.parent / "data/transformers"
        if not (directory / "config.json").exists():
            subprocess.run([sys.executable, PEERS, "write", directory, args.device], check=True)
        compare(args, directory, stack)


if __name__ == "__main__":
    main()
