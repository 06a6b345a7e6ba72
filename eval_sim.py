#!/usr/bin/env python
"""Evaluate a policy in LIBERO, or merge results with `eval_sim.py report`. With no flags, run a short demo.

Each function imports its own modules, so that a missing optional package is reported as one line, and so that
`report` loads neither torch nor the simulator.
"""

import hashlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dvla import UserError, cli

if TYPE_CHECKING:
    from dvla import Policy
    from dvla.sim.evaluation.config import EvaluationConfig
    from dvla.sim.evaluation.runner import PolicyRuntime


def evaluate_policy(arguments: list[str]) -> None:
    """`eval_sim.py`: runs the rollouts that the flags select, and prints their success rates."""
    import tyro

    if not arguments:
        print("Running a short demo; see --help for the flags", flush=True)
    from dvla.sim.evaluation import planning, runner
    from dvla.sim.evaluation.config import DEMO_CONFIG, EvaluationConfig
    from dvla.sim.libero.bootstrap import initialize_libero

    config = tyro.cli(EvaluationConfig, prog="eval_sim.py", args=arguments) if arguments else DEMO_CONFIG
    config.validate()

    print(f"Loading the policy {config.policy}", flush=True)
    policy = load_policy(config)
    runtime = configure_runtime(config, policy)
    rollouts = planning.plan_rollouts(config, policy.metadata)
    rollouts = planning.select_shard(rollouts, config.shard_index, config.shard_count)

    print("Checking OpenGL and LIBERO's assets", flush=True)
    initialize_libero()

    print("Starting the simulators; each builds its scene before its first rollout", flush=True)
    directory = runner.run_evaluation(config, policy, runtime, rollouts)
    print_results(config, directory)


def report_results(arguments: list[str]) -> None:
    """`eval_sim.py report`: merges evaluations into one table, one HTML page and one CSV file."""
    import tyro

    from dvla.results.simulation_report import SimulationReportConfig, build_report

    config = tyro.cli(SimulationReportConfig, prog="eval_sim.py report", args=arguments)
    print(build_report(config))


def load_policy(config: "EvaluationConfig") -> "Policy":
    """Loads --policy on --device. The default device depends on the model's size, which only the checkpoint has."""
    import torch

    from dvla import Policy
    from dvla.model.config import ModelConfig

    def select_device(model_config: ModelConfig) -> str:
        uses_gpu = torch.cuda.is_available() and model_config.defaults.prefers_gpu
        name = config.device or ("cuda" if uses_gpu else "cpu")
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name

    policy = Policy.load(config.policy, device=select_device, tokenizer=config.tokenizer)
    policy.embodiment.require_statistics()
    if policy.embodiment.name != "libero":
        raise UserError(
            f"{config.policy} has the embodiment {policy.embodiment.name}; pass a policy trained for libero"
        )
    return policy


def configure_runtime(config: "EvaluationConfig", policy: "Policy") -> "PolicyRuntime":
    """Chooses the worker count and the batch size, and whether the workers share `policy` or each run a copy."""
    from dvla import Policy
    from dvla.sim.evaluation.runner import PolicyRuntime
    from dvla.sim.worker_pool import get_default_worker_count

    is_on_cpu = policy.device.type == "cpu"
    prefers_gpu = policy.config.defaults.prefers_gpu
    # On the CPU, a large model needs all the cores, and a small one is fastest as a copy in each worker.
    worker_count = config.workers or (1 if is_on_cpu and prefers_gpu else get_default_worker_count())
    batch_size = config.batch_size or (1 if is_on_cpu else (worker_count + 1) // 2)
    create_policy = None
    if is_on_cpu and not prefers_gpu and batch_size == 1:
        # The copies come from memory, because a training run may replace the checkpoint's files meanwhile.
        create_policy = partial(Policy, policy.to_checkpoint(), "cpu")
    return PolicyRuntime(
        device=str(policy.device),
        precision=f"{policy.device.type} {str(policy.dtype).removeprefix('torch.')}",
        tokenizer_sha256=hashlib.sha256(policy.tokenizer.model).hexdigest() if config.tokenizer else None,
        worker_count=worker_count,
        batch_size=batch_size,
        create_policy=create_policy,
    )


def print_results(config: "EvaluationConfig", directory: Path) -> None:
    """Prints the success rates in `directory` and the paths of its files. Exits if a rollout is unfinished."""
    from dvla.results import tables
    from dvla.results.evaluation_schema import ROWS_FILENAME, VIDEO_DIRECTORY
    from dvla.results.loading import merge_results
    from dvla.results.summary import EvaluationSummary

    (results,) = merge_results([directory])
    summary = EvaluationSummary(results)
    print(f"\n{tables.format_summary(summary)}\n")
    if "paper" in config.suite and config.shard_count == 1:
        print(f"{tables.format_paper_table([summary])}\n")
    print(f"Rollouts: {directory / ROWS_FILENAME}")
    if any(row["video"] for row in summary.rows):
        print(f"Videos:   {directory / VIDEO_DIRECTORY}")
    run_directory = directory if config.shard_count == 1 else directory.parent
    print(f"Report:   eval_sim.py report {cli.quote_argument(run_directory)}")
    if results.errors:
        sys.exit(f"error: {len(results.errors)} rollouts did not finish; repeat the command to retry them")


if __name__ == "__main__":
    cli.run_command(evaluate_policy, {"report": report_results})
