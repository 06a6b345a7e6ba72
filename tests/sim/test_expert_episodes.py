"""The scenes and the labels of scripted episodes, recorded in the test process."""

import json

import numpy as np

from dvla.sim.demonstrations.config import DemonstrationConfig
from dvla.sim.demonstrations.expert_episodes import record_episode, run_until_success
from dvla.sim.libero.environment import load_initial_states


def test_carried_bowl_is_relabeled_for_its_other_goals(tmp_path):
    config = DemonstrationConfig(tmp_path, suite="goal", episodes=6, every=10, relabel=True)
    episode = record_episode(config, episode_index=4)  # The bowl goes on the plate.
    alternatives = [json.loads(value) for value in episode.columns["deictic.alternatives"]]
    assert len(alternatives[0]) == 5
    action_sums = {}
    for alternative in alternatives[-2]:  # The bowl is in the gripper.
        prompt, _ = alternative["modes"]["li"][0]
        action_sums[prompt] = np.sum(alternative["actions"], 0)
    assert list(action_sums) == ["put the bowl on the stove", "put the bowl on top of the cabinet"]
    stove_sum, cabinet_sum = action_sums.values()
    assert stove_sum[0] < -1
    assert cabinet_sum[2] > 1
    assert stove_sum[6] == cabinet_sum[6] == 10


def test_demonstrations_never_start_from_benchmark_states(tmp_path):
    environment, task, steps = run_until_success(DemonstrationConfig(tmp_path, episodes=10), episode_index=0)
    assert environment.is_goal_satisfied(task.target)
    benchmark_joints = load_initial_states(environment.task)[:, 1:8]
    assert np.abs(benchmark_joints - steps[0].snapshot[1:8]).max(1).min() > 5e-3
