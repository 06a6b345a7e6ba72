"""Builds the extension, then checks and times everything that differs on a GPU. It needs no network.

Without a GPU it runs the same steps on the CPU, at a small size.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent.parent
TIMEOUT_S = 580  # for all the steps together
REQUIRED = ["hypothesis", "ninja", "pybind11", "pytest", "safetensors", "sentencepiece", "setuptools", "transformers"]


def make_test_command(path, selection=""):
    options = ["-q", "-rs", "--tb=short", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", *options, f"tests/{path}", "-k", selection]


def make_benchmark_command(arguments):
    return [sys.executable, *f"tests/bench/{arguments}".split()]


def make_sanitizer_command(tool):
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=dvla"]
    tests = make_test_command("ops", "cuda and (gradients or tight or untouched)")
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, *options, *tests]


def list_gpu_phases(args):
    """The steps of a phase run in parallel. Each timing has a phase to itself, after the checks."""
    yield {
        "ops": make_test_command("ops", "cuda or built"),
        "graph replay and parity": make_test_command("inference/test_cuda_graphs.py"),
        "eager training and the tracker": make_test_command("test_gpu.py", "not compiled"),
        "compiled training": make_test_command("test_gpu.py", "compiled"),
        "memcheck": make_sanitizer_command("memcheck"),
        "racecheck": make_sanitizer_command("racecheck"),
    }
    peer = ["--realtime-vla", args.realtime_vla] if args.realtime_vla else []
    yield {"inference": [*make_benchmark_command("model.py --rounds 20 --compiled"), *peer]}
    yield {"training": make_benchmark_command("training.py --layers 18 --batch 32 --peer-micro-batch 2 --compiled")}
    yield {"op timings": make_benchmark_command("ops.py --seconds 0.2")}
    if find_spec("sam2"):
        yield {"tracking": make_benchmark_command("tracker.py --speed-only")}


def list_cpu_phases():
    yield {"ops": make_test_command("ops", "built")}
    yield {"inference": make_benchmark_command("model.py --rounds 2 --small")}
    yield {"training": make_benchmark_command("training.py --layers 2 --batch 1 --rounds 1 --mlp-divisor 16")}
    yield {"op timings": make_benchmark_command("ops.py --quick")}


def run_step(name, command, deadline):
    """Prints the step's output once it ends, and returns its status."""
    start = time.monotonic()
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0)
        try:
            status = "FAILED" if process.wait(max(deadline - start, 0)) else "ok"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        print(f"\n## {name}\n\n{output.read()}", flush=True)
    return f"{status} ({time.monotonic() - start:.0f} s)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--realtime-vla", help="a checkout of Dexmal's realtime-vla, to time beside dvla")
    args = parser.parse_args()
    if missing := [name for name in REQUIRED if not find_spec(name)]:
        sys.exit(f"install {', '.join(missing)} first, or run make setup")
    has_gpu = torch.cuda.is_available()
    deadline = time.monotonic() + TIMEOUT_S
    build = {"build": [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]}
    statuses = {}
    for phase in [build, *(list_gpu_phases(args) if has_gpu else list_cpu_phases())]:
        with ThreadPoolExecutor(len(phase)) as pool:
            futures = {name: pool.submit(run_step, name, command, deadline) for name, command in phase.items()}
        statuses |= {name: future.result() for name, future in futures.items()}
    print(f"\n## {torch.cuda.get_device_name() if has_gpu else 'No GPU: nothing here ran on CUDA'}\n")
    for name, status in statuses.items():
        print(f"{name}: {status}")
    sys.exit(not all(status.startswith("ok") for status in statuses.values()))


if __name__ == "__main__":
    main()
