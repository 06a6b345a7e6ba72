"""The tasks, prompts and layouts of each suite, and the scripted expert's success on them."""

import itertools

import numpy as np
import pytest
from support.common import mark_slow
from support.simulation import reset_scene

from dvla.errors import UserError
from dvla.policy_protocol import REPLAN_STEPS
from dvla.results.suites import SHUFFLED_SUITES, SLOT_NAMES, STOCK_SUITES, TASK_NAMES_BY_SUITE
from dvla.sim.demonstrations.expert_episodes import list_possible_tasks, run_expert
from dvla.sim.libero.bootstrap import initialize_libero
from dvla.sim.libero.environment import GRIPPER_INDEX, load_initial_states
from dvla.sim.libero.grasp_planner import plan_grasp
from dvla.sim.libero.layouts import SUITES, get_slot
from dvla.sim.libero.scripted_expert import ScriptedExpert
from dvla.sim.libero.task_catalog import BOWL, BOWL_REGIONS, GOAL_TASKS, SPATIAL_TASKS, TASKS

DIFFICULT_TASKS = [("object", 3), ("spatial", 3), ("spatial", 8), ("spatial", 9)]  # Crowded, or far from the base.
DEFAULT_TASKS = [*DIFFICULT_TASKS, ("goal", 9), ("spatial-zs", 0)]  # The others are marked slow.
ALL_TASKS = [  # Tasks with the same scene are adjacent, so that it is built once.
    *itertools.product(["object"], SUITES["object"].tasks),
    *itertools.product(SHUFFLED_SUITES, [9]),
    *itertools.product(["spatial"], SUITES["spatial"].tasks),
    *itertools.product(["goal"], SUITES["goal"].tasks),
    ("spatial-zs", 0),
]
BOWL_POSITIONS = {  # The xy position of the target's region in each Spatial task.
    0: (-0.05, 0.2),
    1: (-0.18, 0.32),
    3: (0.07, 0.03),
    4: (0.09, -0.14),
    5: (-0.2, 0.2),
    6: (0.13, -0.07),
    7: (-0.26, -0.14),
    8: (0.01, 0.31),
    9: (0.02, -0.28),
}


def test_tasks_have_libero_names_ids_and_states():
    initialize_libero()
    from libero.libero.benchmark.libero_suite_task_map import libero_task_map

    for suite, task_count, state_size in zip(STOCK_SUITES, (10, 9, 6), (110, 92, 79), strict=True):
        assert len(SUITES[suite].tasks) == task_count
        for task_id, task in SUITES[suite].tasks.items():
            assert task.name == libero_task_map[f"libero_{suite}"][task_id]
            assert load_initial_states(task).shape == (50, state_size)
    vli_prompt = SPATIAL_TASKS[0].prompts_by_mode["vli"][0].prompt
    assert vli_prompt == "pick up the black bowl between these and place it on the plate"
    assert {task.prompts_by_mode["vli"][0].roles for task in TASKS} == {("target",), ("reference",), ("goal",)}


def test_suites_match_results_schema():
    assert list(SUITES) == list(TASK_NAMES_BY_SUITE)
    for name, suite in SUITES.items():
        assert {task_id: task.name for task_id, task in suite.tasks.items()} == TASK_NAMES_BY_SUITE[name]


def test_each_prompt_has_one_set_of_roles():
    prompt_specs = set()
    for task in TASKS:
        prompt_specs.update(*task.prompts_by_mode.values())
    assert len({spec.prompt for spec in prompt_specs}) == len(prompt_specs)


def test_vli_prompts_do_not_identify_goal():
    stove_prompts, cabinet_prompts, plate_prompts = (GOAL_TASKS[task_id].vli_prompts for task_id in (1, 4, 8))
    assert stove_prompts == cabinet_prompts == plate_prompts
    assert plate_prompts[0] == ("put the bowl on this", ("goal",))


def raycast_body_name(environment, row, column):
    """Returns the name of the body at a pixel of the upright base image, without OpenGL."""
    model = environment.model
    data = environment.observed_data
    camera = data.camera("agentview")
    focal_length = 128 / np.tan(np.radians(model.camera("agentview").fovy[0] / 2))
    direction = camera.xmat.reshape(3, 3) @ [(column - 127.5) / focal_length, (127.5 - row) / focal_length, -1]
    visual_groups = np.uint8([0, 1, 0, 0, 0, 0])
    geom_id = np.zeros(1, np.int32)
    environment.mujoco.mj_ray(model, data, camera.xpos, direction, visual_groups, 1, -1, geom_id)
    return model.body(model.geom_bodyid[geom_id[0]]).name


def run_expert_chunks(environment):
    """Executes the expert's predicted chunks, as a perfect policy would. Returns whether the task succeeded."""
    task = environment.task
    expert = ScriptedExpert.from_state(environment, task, plan_grasp(environment, task))
    for _ in range(task.max_steps // REPLAN_STEPS):
        for action in expert.predict_actions(REPLAN_STEPS).astype(float):
            environment.step(action)
            assert environment.data.qpos[3] < -0.95  # The elbow stays far from its singularity.
            if environment.is_goal_satisfied(task.target):
                return True
            expert = expert.advance(environment, task, action[GRIPPER_INDEX] > 0)
    return False


@pytest.mark.parametrize(
    ("suite", "task_id"), [case if case in DEFAULT_TASKS else mark_slow(*case) for case in ALL_TASKS]
)
def test_masks_cover_their_objects_and_expert_succeeds(suite, task_id, rng):
    environment = reset_scene(suite, task_id)
    task = environment.task
    _, target, goal = environment.libero.parsed_problem["goal_state"][0]
    assert task.target == target
    assert goal.startswith(task.goal)
    for name in task.reference:
        noun = name.split("_")[-2].removesuffix("s")
        assert noun in task.name.removesuffix("on_the_plate")
    assert bool(task.reference) == suite.startswith("spatial")

    for name, mask in environment.render_masks([*itertools.chain(*task.roles.values()), "robot"]).items():
        body_prefixes = ("robot0", "gripper0", "mount0") if name == "robot" else name
        assert mask.sum() > 40, name
        body_names = [raycast_body_name(environment, *pixel) for pixel in rng.choice(np.argwhere(mask), 20)]
        assert sum(body_name.startswith(body_prefixes) for body_name in body_names) >= 17, name
    with pytest.raises(UserError, match="no Panda0"):
        environment.render_masks(["Panda0"])

    assert (task.name, target) in [(other.name, other.target) for other in list_possible_tasks(environment)]
    if (suite, task_id) in DIFFICULT_TASKS:
        assert run_expert_chunks(reset_scene(suite, task_id, trial=44))
    else:
        for trial in range(3):
            assert run_expert(reset_scene(suite, task_id, trial), task, None)


@pytest.mark.parametrize(("suite", "task_id"), [("spatial-zs", 0), ("spatial-zs", 4), ("spatial-zs-nine", 5)])
def test_each_bowl_stays_in_its_region(suite, task_id):
    assert BOWL_POSITIONS.keys() == BOWL_REGIONS.keys()
    region_ids = list(BOWL_POSITIONS)
    has_bowl_in_drawer = task_id == 4 or suite == "spatial-zs-nine"
    expected_ids = [region_id for region_id in region_ids if region_id != 4 or has_bowl_in_drawer]
    for trial in range(3):
        environment = reset_scene(suite, task_id, trial)
        environment.settle()  # A second time.
        positions = np.array([environment.get_pose(name)[:2] for name in environment.objects if "bowl" in name])
        distances = np.linalg.norm(positions[:, None] - list(BOWL_POSITIONS.values()), axis=-1)
        occupied_ids = [region_ids[index] for index in distances.argmin(1)]
        assert distances.min(1).max() < 0.045
        assert occupied_ids[0] == task_id
        assert not environment.is_goal_satisfied(BOWL)
        assert sorted(occupied_ids) == expected_ids


def read_layout(suite, trial):
    """Returns the slot of each object of task 0, starting with the target, and the basket's xy position."""
    environment = reset_scene(suite, 0, trial)
    slots = [get_slot(environment, name) for name in environment.objects if name != "basket_1"]
    return slots, environment.get_pose("basket_1")[:2].copy()


def test_each_shuffle_moves_expected_objects():
    changes = {suite: set() for suite in SHUFFLED_SUITES}  # (the target moved, the others that moved, at most 2)
    for trial in range(8):
        stock_slots, stock_basket_position = read_layout("object", trial)
        assert stock_slots[0] == "A"
        for suite in SHUFFLED_SUITES:
            slots, basket_position = read_layout(suite, trial)
            assert sorted(slots) == list(SLOT_NAMES)
            assert np.allclose(stock_basket_position, basket_position, atol=1e-4)
            is_moved = [slot != stock_slot for slot, stock_slot in zip(slots, stock_slots, strict=True)]
            changes[suite].add((is_moved[0], min(sum(is_moved[1:]), 2)))
    assert changes["object-dist-shuffle"] == {(False, 2)}
    assert changes["object-target-swap"] == {(True, 1)}
    assert changes["object-swap-shuffle"] == {(True, 2)}
    assert changes["object-full-shuffle"] >= {(True, 2), (False, 2)}
