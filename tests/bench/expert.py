"""Measures how often the scripted expert succeeds at each task, on randomized layouts."""

from functools import partial

import tyro

from dvla.sim.demonstrations.expert_episodes import randomize_scene, run_expert
from dvla.sim.libero.environment import get_environment
from dvla.sim.libero.layouts import SUITES, create_rng
from dvla.sim.worker_pool import get_default_worker_count, map_in_workers


def count_successes(trial_count, seed, is_perturbed, suite, task_id):
    environment = get_environment(SUITES[suite].tasks[task_id])
    success_count = 0
    for trial in range(trial_count):
        rng = create_rng("expert", suite, seed, task_id, trial)
        randomize_scene(environment, suite, rng)
        if run_expert(environment, environment.task, rng if is_perturbed else None):
            success_count += 1
    return success_count


def main(
    suites: tuple[str, ...] = ("object", "object-full-shuffle", "spatial", "spatial-zs", "goal"),
    trials: int = 20,
    seed: int = 0,
    disturbed: bool = False,
) -> None:
    for suite in suites:
        task_ids = list(SUITES[suite].tasks)
        count_task_successes = partial(count_successes, trials, seed, disturbed, suite)
        counts = map_in_workers(count_task_successes, task_ids, get_default_worker_count())
        print(suite, dict(zip(task_ids, counts, strict=True)), f"of {trials}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
