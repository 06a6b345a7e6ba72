"""The paper's 25 LIBERO tasks: the object in each role, and the prompts of each instruction mode."""

from dataclasses import dataclass

from dvla.data.schema import PromptsByMode, PromptSpec
from dvla.instruction import VI_PROMPT
from dvla.results.suites import GOAL_TASK_NAMES, OBJECT_TASK_NAMES, SPATIAL_TASK_NAMES

MAX_STEPS = {"libero_object": 280, "libero_spatial": 220, "libero_goal": 300}  # As in openpi.

# Instance names in LIBERO's scenes.
BOWL = "akita_black_bowl_1"
CABINET = "wooden_cabinet_1"
COOKIES = "cookies_1"
PLATE = "plate_1"
RAMEKIN = "glazed_rim_porcelain_ramekin_1"
STOVE = "flat_stove_1"
WINE_BOTTLE = "wine_bottle_1"

# Each template takes a phrase for the target and a phrase for the goal.
PROMPT_TEMPLATES = ("put {} {}", "please place {} {}.", "grab {} and drop it {}", "take {}, then set it {}!")
TARGET_AND_GOAL_PROMPTS = ("put this there", "move that over here.", "pick this up and place it here")


@dataclass(frozen=True)
class Task:
    """A pick-and-place task.

    Attributes:
        family: The directory of LIBERO's task file.
        name: The stem of LIBERO's task file.
        target: The instance to move.
        goal: The instance to put it on or in. For a goal region, which has no pixels, the instance that has it.
        target_phrase: The target in words.
        goal_phrase: The goal in words, with its preposition.
        vli_prompts: The VLI prompts that are specific to the task's family. The first is the paper's.
        reference: The instances that the target's position is described by.
        bowl_regions: If not empty, a region for each bowl, in place of LIBERO's two. The first is the target's.
    """

    family: str
    name: str
    target: str
    goal: str
    target_phrase: str
    goal_phrase: str
    vli_prompts: tuple[PromptSpec, ...]
    reference: tuple[str, ...] = ()
    bowl_regions: tuple[str, ...] = ()

    @property
    def max_steps(self) -> int:
        """The number of control steps after which a rollout fails."""
        return MAX_STEPS[self.family]

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        """The instance names in each mask role."""
        return {"target": (self.target,), "goal": (self.goal,), "reference": self.reference}

    @property
    def prompts_by_mode(self) -> PromptsByMode:
        """The prompts of each mode. Evaluation uses the first, which is the paper's. Demonstrations store them all."""
        li_texts = [self.name.replace("_", " ")]
        li_texts += [template.format(self.target_phrase, self.goal_phrase) for template in PROMPT_TEMPLATES]
        target_texts = [template.format("this", self.goal_phrase) for template in PROMPT_TEMPLATES[:2]]
        return {
            "li": [PromptSpec(text) for text in dict.fromkeys(li_texts)],
            "vli": [
                *self.vli_prompts,
                *(PromptSpec(text, ("target",)) for text in target_texts),
                *(PromptSpec(text, ("target", "goal")) for text in TARGET_AND_GOAL_PROMPTS),
            ],
            "vi": [PromptSpec(VI_PROMPT, ("target", "goal"))],
        }


def _create_object_task(name: str) -> Task:
    item = name.removeprefix("pick_up_the_").removesuffix("_and_place_it_in_the_basket")
    vli_texts = ["pick up this and place it in the basket"]
    vli_texts += [template.format("that", "into the basket") for template in PROMPT_TEMPLATES[2:]]
    return Task(
        family="libero_object",
        name=name,
        target=f"{item}_1",
        goal="basket_1",
        target_phrase=f"the {item.replace('_', ' ')}",
        goal_phrase="in the basket",
        vli_prompts=tuple(PromptSpec(text, ("target",)) for text in vli_texts),
    )


def _create_spatial_task(name: str, relation: str, reference_phrase: str, *reference: str) -> Task:
    pronoun = "these" if len(reference) > 1 else "this"
    vli_texts = [f"pick up the black bowl {relation} {pronoun} and place it on the plate"]
    vli_texts += [template.format(f"the bowl {relation} {pronoun}", "on the plate") for template in PROMPT_TEMPLATES]
    return Task(
        family="libero_spatial",
        name=name,
        target=BOWL,
        goal=PLATE,
        target_phrase=f"the bowl {relation} {reference_phrase}",
        goal_phrase="on the plate",
        vli_prompts=tuple(PromptSpec(text, ("reference",)) for text in vli_texts),
        reference=reference,
    )


def _create_goal_task(name: str, target_phrase: str, goal_phrase: str, target: str, goal: str) -> Task:
    deictic_phrases = ("on this", "there", "on that", "here")  # Only the mask identifies the goal.
    vli_texts = [
        template.format(target_phrase, deictic_phrase)
        for template, deictic_phrase in zip(PROMPT_TEMPLATES, deictic_phrases, strict=True)
    ]
    return Task(
        family="libero_goal",
        name=name,
        target=target,
        goal=goal,
        target_phrase=target_phrase,
        goal_phrase=goal_phrase,
        vli_prompts=tuple(PromptSpec(text, ("goal",)) for text in vli_texts),
    )


# By LIBERO's task id.
OBJECT_TASKS = {task_id: _create_object_task(name) for task_id, name in OBJECT_TASK_NAMES.items()}
SPATIAL_TASKS = {
    0: _create_spatial_task(SPATIAL_TASK_NAMES[0], "between", "the plate and the ramekin", PLATE, RAMEKIN),
    1: _create_spatial_task(SPATIAL_TASK_NAMES[1], "next to", "the ramekin", RAMEKIN),
    3: _create_spatial_task(SPATIAL_TASK_NAMES[3], "on", "the cookie box", COOKIES),
    4: _create_spatial_task(SPATIAL_TASK_NAMES[4], "in", "the top drawer of the wooden cabinet", CABINET),
    5: _create_spatial_task(SPATIAL_TASK_NAMES[5], "on", "the ramekin", RAMEKIN),
    6: _create_spatial_task(SPATIAL_TASK_NAMES[6], "next to", "the cookie box", COOKIES),
    7: _create_spatial_task(SPATIAL_TASK_NAMES[7], "on", "the stove", STOVE),
    8: _create_spatial_task(SPATIAL_TASK_NAMES[8], "next to", "the plate", PLATE),
    9: _create_spatial_task(SPATIAL_TASK_NAMES[9], "on", "the wooden cabinet", CABINET),
}
GOAL_TASKS = {
    1: _create_goal_task(GOAL_TASK_NAMES[1], "the bowl", "on the stove", BOWL, STOVE),
    2: _create_goal_task(GOAL_TASK_NAMES[2], "the wine bottle", "on top of the cabinet", WINE_BOTTLE, CABINET),
    4: _create_goal_task(GOAL_TASK_NAMES[4], "the bowl", "on top of the cabinet", BOWL, CABINET),
    6: _create_goal_task(GOAL_TASK_NAMES[6], "the cream cheese", "in the bowl", "cream_cheese_1", BOWL),
    8: _create_goal_task(GOAL_TASK_NAMES[8], "the bowl", "on the plate", BOWL, PLATE),
    9: _create_goal_task(GOAL_TASK_NAMES[9], "the wine bottle", "on the rack", WINE_BOTTLE, "wine_rack_1"),
}
TASKS = (*OBJECT_TASKS.values(), *SPATIAL_TASKS.values(), *GOAL_TASKS.values())
OBJECT_TASKS_BY_TARGET = {task.target: task for task in OBJECT_TASKS.values()}

DRAWER_REGION = "wooden_cabinet_1_top_region"
BOWL_REGIONS = {  # The target's initial region in each Spatial task, as LIBERO's task files name it.
    0: "main_table_between_plate_ramekin_region",
    1: "main_table_next_to_ramekin_region",
    3: COOKIES,
    4: DRAWER_REGION,
    5: RAMEKIN,
    6: "main_table_next_to_box_region",
    7: "flat_stove_1_cook_region",
    8: "main_table_next_to_plate_region",
    9: "wooden_cabinet_1_top_side",
}
