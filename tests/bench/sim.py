"""Compares rollouts per hour with the stock loop, for the same policy, scenes, resolution and number of processes.

The stock loop is openpi's: a hard reset for each episode, and both cameras rendered at every step. It has no masks, so
it runs in LI mode. Neither time includes starting a process or building a task's first scene.
"""

import hashlib
import itertools
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import tyro

from dvla import Policy
from dvla.policy_protocol import REPLAN_STEPS
from dvla.results.suites import STOCK_SUITES
from dvla.sim.evaluation.rollout import RolloutOptions, RolloutSpec, reset_for_trial, run_rollout
from dvla.sim.libero.environment import IDLE_ACTION, SETTLE_STEP_COUNT, get_bddl_path, load_initial_states
from dvla.sim.libero.layouts import SUITES
from dvla.sim.libero.sensors import CAMERAS
from dvla.sim.worker_pool import map_in_workers


class Measurement(NamedTuple):
    duration_s: float
    rows: list[dict]

    @property
    def step_duration_s(self):
        return self.duration_s / sum(row["steps"] for row in self.rows)


def run_stock_rollout(environment, policy, spec):
    from robosuite.utils.transform_utils import quat2axisangle

    environment.seed(spec.create_rng("scene", 0).integers(2**32))
    environment.reset()
    environment.set_init_state(load_initial_states(spec.definition)[spec.trial])
    for _ in range(SETTLE_STEP_COUNT):
        observation, *_ = environment.step(IDLE_ACTION)
    rng = spec.create_rng("noise", 0)
    actions = []
    step_count = 0
    is_done = False
    while not is_done and step_count < spec.definition.max_steps:
        if not actions:
            images = {camera: observation[f"{name}_image"][::-1] for camera, name in CAMERAS.items()}
            axis_angle = quat2axisangle(observation["robot0_eef_quat"])
            state = np.concatenate([observation["robot0_eef_pos"], axis_angle, observation["robot0_gripper_qpos"]])
            noise = rng.standard_normal(policy.noise_shape)
            actions = policy.act(images, state, spec.prompt_spec.prompt, noise=noise)[:REPLAN_STEPS].tolist()
        observation, _, is_done, _ = environment.step(actions.pop(0))
        step_count += 1
    end_state = hashlib.sha256(environment.get_sim_state().tobytes()).hexdigest()[:12]
    return {"steps": step_count, "end_state": end_state}


def time_rollouts(run, specs):
    start_time = time.perf_counter()
    rows = [run(spec) for spec in specs]
    return Measurement(time.perf_counter() - start_time, rows)


def measure_task(policy_source, trial_count, suite, task_id):
    """Returns a Measurement of the stock loop, of dvla's loop in LI mode, and of dvla's loop in VI mode."""
    policy = Policy.load(policy_source, device="cpu")
    li_specs = [RolloutSpec(suite, task_id, trial, "li", False) for trial in range(trial_count)]
    vi_specs = [spec._replace(mode="vi", masks=True) for spec in li_specs]
    reset_for_trial(li_specs[0], 0).render_images()
    run_dvla_rollout = partial(run_rollout, policy, options=RolloutOptions())
    li_measurement = time_rollouts(run_dvla_rollout, li_specs)
    vi_measurement = time_rollouts(run_dvla_rollout, vi_specs)

    from libero.libero.envs import OffScreenRenderEnv

    bddl_path = get_bddl_path(li_specs[0].definition)
    environment = OffScreenRenderEnv(bddl_file_name=str(bddl_path), camera_heights=256, camera_widths=256)
    stock_measurement = time_rollouts(partial(run_stock_rollout, environment, policy), li_specs)
    environment.close()
    return stock_measurement, li_measurement, vi_measurement


def merge_measurements(measurements):
    durations_s, row_lists = zip(*measurements, strict=True)
    return Measurement(sum(durations_s), list(itertools.chain(*row_lists)))


def main(policy: str = "small", workers: int = 2, trials: int = 1) -> None:
    print("| suite | stock, an hour | dvla, an hour | ratio | ratio per step with masks | same end state |")
    print("|---|---|---|---|---|---|")
    for suite in STOCK_SUITES:
        candidate_task_ids = list(SUITES[suite].tasks)[2::2]
        task_ids = itertools.islice(itertools.cycle(candidate_task_ids), workers)
        task_results = map_in_workers(partial(measure_task, policy, trials, suite), task_ids, workers)
        stock, li, vi = map(merge_measurements, zip(*task_results, strict=True))
        rollout_count = len(li.rows)
        row_pairs = zip(stock.rows, li.rows, strict=True)
        identical_count = sum(stock_row["end_state"] == row["end_state"] for stock_row, row in row_pairs)
        cells = [
            suite,
            f"{3600 * workers * rollout_count / stock.duration_s:.0f}",
            f"{3600 * workers * rollout_count / li.duration_s:.0f}",
            f"{stock.duration_s / li.duration_s:.1f}",
            f"{stock.step_duration_s / vi.step_duration_s:.1f}",
            f"{identical_count}/{rollout_count}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
