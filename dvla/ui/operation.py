"""The page of `run_robot.py`: the operator types, clicks or does both, and a policy drives the robot."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dvla.errors import UserError
from dvla.grounding import Tracker
from dvla.policy_protocol import PolicyProtocol
from dvla.robot.control.instruction_validation import build_instruction, validate_instruction
from dvla.robot.control.policy_controller import PolicyController, warm_up_policy
from dvla.robot.control.status import StatusMessage
from dvla.robot.protocol import Observation, Robot, validate_embodiment
from dvla.ui.session import Button, FormField, RobotSession

if TYPE_CHECKING:
    from dvla.robot.simulated import SimulatedRobot

EXAMPLES_PER_MODE = 3
SCENE_VLI_EXAMPLE_COUNT = 2


class OperationSession(RobotSession):
    """Runs `policy` on `robot`, with masks from `tracker`. Raises UserError if the policy is for another robot."""

    title = "Tell the robot what to do"

    def __init__(self, robot: Robot, tracker: Tracker, policy: PolicyProtocol) -> None:
        metadata = policy.metadata
        validate_embodiment(metadata.embodiment, robot.embodiment)
        self.policy = policy
        self.roles = metadata.roles
        if metadata.roles and metadata.requires_robot_mask:
            self.roles = (*metadata.roles, "robot")
        self._policy_executor = ThreadPoolExecutor(1, "policy")
        warm_up_policy(policy, robot.observe(), self._policy_executor)
        super().__init__(robot, tracker)

    @property
    def text(self) -> str:
        """The instruction that the operator has typed."""
        return self.field_values.get("text", "")

    def validate_inputs(self) -> None:
        validate_instruction(self.policy, self.text, self.tracker.result)

    def create_controller(self) -> PolicyController:
        self.validate_inputs()
        controller = PolicyController(self.policy, self.robot, self.tracker, self.text, self._policy_executor)
        self.policy_controller = controller
        return controller

    def get_fields(self) -> dict[str, FormField]:
        return {"text": FormField("Instruction")}

    def get_buttons(self) -> dict[str, Button]:
        if not self.roles:
            return self.get_start_buttons()
        return {"clear": self.get_clear_button(), **self.get_start_buttons()}

    def get_example_prompts(self) -> list[str]:
        """Returns the prompts that the page suggests: the policy's shortest training prompts."""
        examples = []
        for mode in ("li", "vli"):
            prompts = [example.prompt for example in self.policy.metadata.examples if example.mode == mode]
            examples += sorted(prompts, key=len)[:EXAMPLES_PER_MODE]
        return examples

    def get_extra_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "validation_error": self.get_validation_error(),
            "examples": self.get_example_prompts(),
            "latency_ms": self._get_latencies_ms(),
        }
        with suppress(UserError):  # An empty instruction has no mode.
            instruction, _ = build_instruction(self.text, self.tracker.result)
            state["mode"] = instruction.mode
            state["prompt"] = instruction.prompt
        return state

    def close(self) -> None:
        super().close()
        self._policy_executor.shutdown(wait=False, cancel_futures=True)

    def _get_latencies_ms(self) -> dict[str, int]:
        latencies_s = {}
        if self.get_masks():
            latencies_s["tracker"] = self.tracker.latency_s
        if self.policy_controller:
            latencies_s["policy"] = self.policy_controller.latency_s
            if not self.robot.waits:
                latencies_s["action age"] = self.policy_controller.action_age_s
        return {name: round(1000 * latency_s) for name, latency_s in latencies_s.items() if latency_s}


class SimulationSession(OperationSession):
    """Adds a choice among `scenes`, and a button for a new layout."""

    robot: "SimulatedRobot"

    def __init__(self, robot: "SimulatedRobot", tracker: Tracker, policy: PolicyProtocol, scenes: list[str]) -> None:
        self._scenes = scenes
        super().__init__(robot, tracker, policy)
        self.field_values["scene"] = robot.scene

    def create_controller(self) -> PolicyController:
        self.robot.render_on_demand = bool(self.get_masks())
        return super().create_controller()

    def get_observation(self) -> Observation:
        """During a run with masks, returns the frame that they were computed from."""
        if self.is_running and self.get_masks():
            return self.tracker.result.observation
        return super().get_observation()

    def get_fields(self) -> dict[str, FormField]:
        return {**super().get_fields(), "scene": FormField("Scene", options=self._scenes)}

    def get_buttons(self) -> dict[str, Button]:
        return {"reset": Button("New layout", self._reset_scene), **super().get_buttons()}

    def get_example_prompts(self) -> list[str]:
        """Returns the shortest prompts of the scene's task."""
        prompts_by_mode = self.robot.environment.task.prompts_by_mode
        li_prompt = min((spec.prompt for spec in prompts_by_mode["li"]), key=len)
        if not self.roles:
            return [li_prompt]
        vli_prompts = [spec.prompt for spec in prompts_by_mode["vli"] if set(spec.roles) <= set(self.roles)]
        return [li_prompt, *sorted(vli_prompts, key=len)[:SCENE_VLI_EXAMPLE_COUNT]]

    def set_field(self, name: str, value: object) -> None:
        super().set_field(name, value)
        if self.field_values["scene"] != self.robot.scene:
            self._reset_scene()

    def _reset_scene(self) -> None:
        self.stop(StatusMessage())
        self.status = StatusMessage("laying out the scene")
        self.robot.reset(self.field_values["scene"])
        self.tracker.clear_objects(self.robot.observe())
        self.loop.refresh_observation()  # Before `scene_version` changes, so that no old frame gets the new version.
        self.scene_version += 1
        self.item_version += 1
        self.status = StatusMessage()
