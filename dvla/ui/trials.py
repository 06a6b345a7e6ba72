"""The page of `run_robot.py trials`: the paper's blind evaluation (Fig. 5). It never shows which policy is running."""

import io
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dvla.data.background_encoder import BackgroundVideoEncoder
from dvla.errors import UserError
from dvla.grounding import Tracker
from dvla.instruction import ROLES, VI_PROMPT
from dvla.policy_protocol import PolicyProtocol
from dvla.results.trial_schema import REQUIRED_FIELDS, ROWS_FILENAME, SETTINGS_FILENAME, VERSION
from dvla.robot.control.control_loop import Controller
from dvla.robot.control.instruction_validation import validate_masks
from dvla.robot.control.policy_controller import PolicyController, warm_up_policy
from dvla.robot.control.status import StatusKind, StatusMessage, log_if_bug
from dvla.robot.protocol import Hold, Observation, Robot, TaskFinished, validate_embodiment
from dvla.robot.trial_schedule import ScheduledTrial, TrialProtocol, build_schedule
from dvla.ui.server import encode_jpeg
from dvla.ui.session import Button, FormField, RobotSession
from dvla.utils.file_io import append_jsonl, atomic_write, read_jsonl, write_jsonl
from dvla.utils.output_directory import lock_output_directory

MAX_CAMERA_SHIFT_PX = 3


@contextmanager
def open_results_directory(
    protocol: TrialProtocol, fingerprints: Mapping[str, str], output_directory: Path
) -> Iterator[None]:
    """Locks `output_directory`. Raises UserError if it holds trials of another `protocol` or other weights.

    Args:
        protocol: The trials to run.
        fingerprints: Identifies the weights of each of the protocol's policies, by name.
        output_directory: Receives the log, the reference images and the videos.
    """
    policies = [[name, fingerprints[name], entry.modes] for name, entry in protocol.policies.items()]
    settings = {"version": VERSION, **asdict(protocol), "policies": policies}
    metadata = {"planned": len(build_schedule(protocol))}
    with lock_output_directory(output_directory, SETTINGS_FILENAME, settings, metadata):
        yield


def _compute_spectrum(image: np.ndarray, window: np.ndarray) -> np.ndarray:
    gray = image.mean(axis=2)
    return np.fft.rfft2(gray * window - gray.mean() * window)


def estimate_camera_shift(reference_image: np.ndarray, live_image: np.ndarray) -> float:
    """Returns the translation in pixels between two (height, width, 3) images.

    It uses phase correlation, so a few moved objects do not affect it.
    """
    height, width = live_image.shape[:2]
    window = np.outer(np.hanning(height), np.hanning(width))
    cross_power = _compute_spectrum(reference_image, window) * _compute_spectrum(live_image, window).conj()
    correlation = np.fft.irfft2(cross_power / (np.abs(cross_power) + 1e-6), (height, width))
    row, column = divmod(int(correlation.argmax()), width)
    return float(np.hypot(min(row, height - row), min(column, width - column)))  # The correlation is circular.


class TrialSession(RobotSession):
    """Runs the trials of `protocol` in order, from the first that `output_directory` has no score for.

    Args:
        robot: The robot to drive.
        tracker: Tracks the clicked objects.
        protocol: The trials to run.
        policies: Each of the protocol's policies by name, in the protocol's order.
        output_directory: A directory that `open_results_directory` has locked.

    Attributes:
        trial_index: The index of the current trial, which equals the number of scored trials.
        overlay: The current scene's reference image as a data URL, or None until it is captured.
    """

    title = "Trials"

    def __init__(
        self,
        robot: Robot,
        tracker: Tracker,
        protocol: TrialProtocol,
        policies: Mapping[str, PolicyProtocol],
        output_directory: Path,
    ) -> None:
        self._protocol = protocol
        self._policies = policies
        self._output_directory = output_directory
        self._schedule = build_schedule(protocol)
        self._policy_executor = ThreadPoolExecutor(1, "policy")
        self._video_executor = ThreadPoolExecutor(1, "video")
        for name, policy in policies.items():
            self._validate_policy(name, policy, robot)
            warm_up_policy(policy, robot.observe(), self._policy_executor)
        # If one policy needs the robot's mask, the page asks for it for all of them, which keeps the trials blind.
        self._requires_robot_mask = any(policy.metadata.requires_robot_mask for policy in policies.values())
        self._encoder: BackgroundVideoEncoder | None = None  # From the start of a run until it is scored.
        self._fault = ""
        self.overlay: str | None = None

        rows = read_jsonl(output_directory / ROWS_FILENAME, REQUIRED_FIELDS)
        write_jsonl(output_directory / ROWS_FILENAME, rows)  # Removes a last line that a crash has truncated.
        self.trial_index = sum(row["outcome"] in ("success", "failure") for row in rows)
        self._attempt_count = sum(row["outcome"] == "started" for row in rows)
        self._is_attempt_open = bool(rows) and rows[-1]["outcome"] == "started"
        self._void_open_attempt("the program ended during the trial")

        super().__init__(robot, tracker)
        self._prepare_trial()

    @property
    def trial(self) -> ScheduledTrial | None:
        """The current trial, or None once all are scored."""
        trial_index = self.trial_index
        return self._schedule[trial_index] if trial_index < len(self._schedule) else None

    def validate_inputs(self) -> None:
        if not self.overlay:
            raise Hold("arrange the scene, and capture its reference image")
        object_masks = self.get_masks()
        validate_masks(object_masks)
        clicked_roles = {object_mask.role for object_mask in object_masks}
        for role in self.roles:
            if role not in clicked_roles:
                raise Hold(f"match the scene to the overlay, and click the {role}")

    def start(self) -> None:
        """Logs the attempt before the robot moves, and voids it if no run begins."""
        self._void_open_attempt("it did not start")
        self._log_outcome("started")
        self._attempt_count += 1
        try:
            super().start()
        finally:
            if self._encoder is None:
                self._void_open_attempt("it did not start")

    def create_controller(self) -> Controller:
        self.validate_inputs()
        trial = self._schedule[self.trial_index]
        policy = self._policies[trial.policy_name]
        controller = PolicyController(policy, self.robot, self.tracker, trial.prompt, self._policy_executor)
        encoder = BackgroundVideoEncoder(round(controller.control_hz), is_preview=True)
        self.policy_controller = controller
        self._encoder = encoder
        self._fault = ""

        def control_and_record(observation: Observation, now: float) -> np.ndarray | TaskFinished | None:
            if now - controller.start_time > self._protocol.time_limit:
                return TaskFinished("the time is up")
            encoder.add_frames({"base": observation.images["base"]})
            return controller(observation, now)

        return control_and_record

    def handle_run_end(self, status: StatusMessage) -> None:
        """Begins to save the video, so that it is kept even if the run is never scored."""
        assert self._encoder is not None
        self._fault = status.text if status.kind is StatusKind.FAULT else ""
        self._video_executor.submit(self._write_video, self._encoder)

    def get_fields(self) -> dict[str, FormField]:
        if self._is_awaiting_score():
            return {"note": FormField("A note, or the reason for voiding")}
        return {}

    def get_buttons(self) -> dict[str, Button]:
        if self._is_awaiting_score():
            return {
                "success": Button("Success", lambda: self._score_trial("success")),
                "failure": Button("Failure", lambda: self._score_trial("failure")),
                "void": Button("Void", lambda: self._score_trial("void"), is_enabled=bool(self._get_note())),
            }
        trial = self.trial
        if trial is None:
            return {}
        is_new_scene = (
            self.trial_index == 0 or self._schedule[self.trial_index - 1].arrangement_index != trial.arrangement_index
        )
        can_capture = not self.overlay or (is_new_scene and not self.is_running)
        capture_button = Button("Capture reference", self._capture_reference, can_capture)
        return {"capture": capture_button, **self.get_start_buttons()}

    def get_extra_state(self) -> dict[str, Any]:
        trial = self.trial
        if trial is None:
            return {}
        position = f"Trial {self.trial_index + 1} of {len(self._schedule)}"
        state: dict[str, Any] = {
            "mode": trial.mode,
            "prompt": trial.prompt or VI_PROMPT,
            "progress": f"{position}: {trial.group.task}, {trial.group.condition}. {trial.scene}",
        }
        if self._encoder is None:
            state["validation_error"] = self.get_validation_error()
            state["overlay"] = self.overlay
        return state

    def close(self) -> None:
        super().close()
        self._policy_executor.shutdown(wait=False, cancel_futures=True)
        self._video_executor.shutdown()
        if self._encoder is not None:
            self._write_video(self._encoder)

    # Setup of a trial

    def _validate_policy(self, name: str, policy: PolicyProtocol, robot: Robot) -> None:
        trials = [trial for trial in self._schedule if trial.policy_name == name]
        instructions = dict.fromkeys((trial.mode, trial.roles, trial.prompt) for trial in trials)
        try:
            validate_embodiment(policy.metadata.embodiment, robot.embodiment)
            for mode, roles, text in instructions:
                policy.metadata.validate_mode(mode, roles)
                policy.validate_prompt(text)
        except UserError as error:
            raise UserError(f"the policy {name} does not fit the trials: {error}") from None

    def _prepare_trial(self) -> None:
        trial = self.trial
        reference_image = self._read_reference(trial.arrangement_index) if trial else None
        self.field_values["note"] = ""
        self.roles = self._get_required_roles(trial) if trial else ()
        self.overlay = None if reference_image is None else encode_jpeg(reference_image)
        self.tracker.clear_objects()
        self.item_version += 1
        if trial is None:
            message = f"all trials are done; see them with run_robot.py report {self._output_directory}"
            self.status = StatusMessage(message, StatusKind.DONE)
            return
        if reference_image is None:
            reference_image = self._read_reference(max(trial.arrangement_index - 1, 0))
        if reference_image is not None and self._has_camera_moved(reference_image):
            message = "the view has shifted since the reference image; was the base camera bumped?"
            self.status = StatusMessage(message, StatusKind.FAULT)

    def _get_required_roles(self, trial: ScheduledTrial) -> tuple[str, ...]:
        roles = [role for role in ROLES if role in trial.roles]
        if self._requires_robot_mask and trial.mode != "li":
            roles.append("robot")
        return tuple(roles)

    def _has_camera_moved(self, reference_image: np.ndarray) -> bool:
        live_image = self.get_observation().images["base"]
        if reference_image.shape != live_image.shape:
            return True
        return estimate_camera_shift(reference_image, live_image) > MAX_CAMERA_SHIFT_PX

    def _get_reference_path(self, bundle_index: int) -> Path:
        return self._output_directory / f"references/{bundle_index:04d}.png"

    def _read_reference(self, bundle_index: int) -> np.ndarray | None:
        path = self._get_reference_path(bundle_index)
        return np.asarray(Image.open(path).convert("RGB")) if path.is_file() else None

    def _capture_reference(self) -> None:
        assert self.trial is not None
        image = self.get_observation().images["base"]
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "png")
        with atomic_write(self._get_reference_path(self.trial.arrangement_index)) as temporary_path:
            temporary_path.write_bytes(buffer.getvalue())
        self.overlay = encode_jpeg(image)

    # Scoring

    def _is_awaiting_score(self) -> bool:
        return self._encoder is not None and not self.is_running

    def _get_note(self) -> str:
        """Returns the operator's note and the run's fault, either of which may be empty."""
        notes = [self.field_values.get("note", "").strip(), self._fault]
        return "; ".join(note for note in notes if note)

    def _score_trial(self, outcome: str) -> None:
        """A voided trial stays in the log, and runs again. After a failed write, the run can be scored again."""
        self._wait_for_video()
        self._log_outcome(outcome, self._get_note())
        if outcome != "void":
            self.trial_index += 1
        self._encoder = None
        self.status = StatusMessage()
        self._prepare_trial()

    def _log_outcome(self, outcome: str, note: str = "") -> None:
        """Appends one row, or raises OSError and changes nothing. Policies appear by index, to keep the log blind."""
        trial = self._schedule[self.trial_index]
        video_name = self._get_video_name()
        has_video = outcome != "started" and (self._output_directory / video_name).is_file()
        row = {
            "trial": self.trial_index,
            "bundle": trial.arrangement_index,
            "task": trial.group.task,
            "condition": trial.group.condition,
            "scene": trial.scene,
            "policy": list(self._policies).index(trial.policy_name),
            "mode": trial.mode,
            "outcome": outcome,
            "note": note,
            "video": video_name if has_video else None,
        }
        try:
            append_jsonl(self._output_directory / ROWS_FILENAME, row)
        except OSError as error:
            raise OSError(f"the trial is not logged ({error}); free disk space, and try again") from None
        self._is_attempt_open = outcome == "started"

    def _void_open_attempt(self, note: str) -> None:
        if self._is_attempt_open:
            self._log_outcome("void", note)

    # Videos

    def _get_video_name(self) -> str:
        return f"videos/{self.trial_index:04d}-{self._attempt_count:04d}.mp4"

    def _write_video(self, encoder: BackgroundVideoEncoder) -> None:
        """Does nothing if the file exists. If `encoder` has failed, the trial is scored without a video."""
        path = self._output_directory / self._get_video_name()
        try:
            video = encoder.finish().get("base")
        except Exception as error:
            log_if_bug(error)
            self._fault = f"the video could not be encoded ({error})"
            return
        if video and not path.is_file():
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(video)

    def _wait_for_video(self) -> None:
        """Waits for the write that `handle_run_end` began, and retries it if it failed."""
        assert self._encoder is not None
        try:
            self._video_executor.submit(self._write_video, self._encoder).result()
        except OSError as error:
            raise OSError(f"the video is not saved ({error}); free disk space, and try again") from None
