"""LeRobot's preprocessor and postprocessor pipelines, and which of their steps dvla reproduces."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dvla.utils.file_io import read_json

type ProcessorStep = dict[str, Any]  # an entry of "steps" in a pipeline's JSON file

RENAME_STEP = "rename_observations_processor"
NEWLINE_STEP = "pi0_new_line_processor"
TOKENIZER_STEP = "tokenizer_processor"
RELATIVE_STEP = "relative_actions_processor"
NORMALIZER_STEP = "normalizer_processor"
UNNORMALIZER_STEP = "unnormalizer_processor"
ABSOLUTE_STEP = "absolute_actions_processor"
STEP_ALIASES = {"delta_actions_processor": RELATIVE_STEP}
NO_OP_STEPS = ("device_processor", "to_batch_processor")  # These change no value.
SUPPORTED_INPUT_STEPS = (RENAME_STEP, NEWLINE_STEP, TOKENIZER_STEP, RELATIVE_STEP, NORMALIZER_STEP)
SUPPORTED_OUTPUT_STEPS = (UNNORMALIZER_STEP, ABSOLUTE_STEP)
REQUIRED_ORDER = (  # If a pipeline has both steps of a pair, they must be in this order.
    (NEWLINE_STEP, TOKENIZER_STEP),
    (RENAME_STEP, NORMALIZER_STEP),
    (RELATIVE_STEP, NORMALIZER_STEP),
    (UNNORMALIZER_STEP, ABSOLUTE_STEP),
)


def _get_step_name(step: ProcessorStep) -> str:
    """A step that is not in LeRobot's registry is stored under its class."""
    name = str(step.get("registry_name") or step["class"])
    return STEP_ALIASES.get(name, name)


def _has_effect(step: ProcessorStep) -> bool:
    name = _get_step_name(step)
    if name == RENAME_STEP:
        return bool(step.get("config", {}).get("rename_map"))
    if name in (RELATIVE_STEP, ABSOLUTE_STEP):
        return bool(step.get("config", {}).get("enabled"))
    return name not in NO_OP_STEPS


def _read_steps(path: Path) -> list[ProcessorStep]:
    if not path.is_file():
        return []
    return [step for step in read_json(path)["steps"] if _has_effect(step)]


def _find_step(steps: list[ProcessorStep], name: str) -> ProcessorStep:
    """Returns the first step called `name`, or an empty one."""
    return next((step for step in steps if _get_step_name(step) == name), {})


@dataclass(frozen=True)
class ProcessorPipelines:
    """The steps that have an effect, before and after the model. LeRobot 0.3 and earlier have none."""

    input_steps: list[ProcessorStep]
    output_steps: list[ProcessorStep]

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Reads both pipelines of the checkpoint in `directory`."""
        return cls(
            input_steps=_read_steps(directory / "policy_preprocessor.json"),
            output_steps=_read_steps(directory / "policy_postprocessor.json"),
        )

    @property
    def normalizer(self) -> ProcessorStep:
        """The step that normalizes the inputs; empty if there is none."""
        return _find_step(self.input_steps, NORMALIZER_STEP)

    @property
    def normalizer_config(self) -> Any:
        """The settings of `normalizer`, as a JSON object."""
        return self.normalizer.get("config", {})

    @property
    def unnormalizer(self) -> ProcessorStep:
        """The step that converts the actions to robot units; empty if there is none."""
        return _find_step(self.output_steps, UNNORMALIZER_STEP)

    @property
    def rename_map(self) -> dict[str, str]:
        """The model's feature key for each dataset key that is renamed."""
        step = _find_step(self.input_steps, RENAME_STEP)
        return dict(step.get("config", {}).get("rename_map", {}))

    def find_unsupported_step(self) -> str | None:
        """Describes the first difference from the processing that dvla implements, or returns None."""
        input_names = [_get_step_name(step) for step in self.input_steps]
        output_names = [_get_step_name(step) for step in self.output_steps]
        unknown_names = [name for name in input_names if name not in SUPPORTED_INPUT_STEPS]
        unknown_names += [name for name in output_names if name not in SUPPORTED_OUTPUT_STEPS]
        if unknown_names:
            return f"the processor step {', '.join(dict.fromkeys(unknown_names))}"
        names = input_names + output_names
        for name in names:
            if names.count(name) > 1:
                return f"a second {name}"
        for first, second in REQUIRED_ORDER:
            if first in names and second in names[: names.index(first)]:
                return f"{second} before {first}"
        if TOKENIZER_STEP in names and NEWLINE_STEP not in names:
            return f"{TOKENIZER_STEP} without {NEWLINE_STEP}"
        if ABSOLUTE_STEP in names and RELATIVE_STEP not in names:
            return f"{ABSOLUTE_STEP} without {RELATIVE_STEP}"
        return None

    def compute_delta_dims(self, source_config: dict[str, Any], action_dim: int) -> tuple[int, ...]:
        """Returns the action dimensions that are relative to the state. The pipeline overrides `source_config`."""
        if step := _find_step(self.input_steps, RELATIVE_STEP):
            action_names = step["config"].get("action_names")
            excluded_names = step["config"].get("exclude_joints")
        elif not self.input_steps and source_config.get("use_relative_actions"):
            action_names = source_config.get("action_feature_names")
            excluded_names = source_config.get("relative_exclude_joints")
        else:
            return ()
        excluded_substrings = [name.lower() for name in excluded_names or [] if name]
        absolute_dims = set()
        for index, name in enumerate(action_names or []):
            if any(substring in str(name).lower() for substring in excluded_substrings):
                absolute_dims.add(index)
        return tuple(index for index in range(action_dim) if index not in absolute_dims)
