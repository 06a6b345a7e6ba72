"""The page of `run_robot.py record`: GELLO demonstrations, with their clicks, masks and prompts, as a dataset."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dvla.data import schema
from dvla.data.writer import DatasetWriter, EpisodeData
from dvla.errors import UserError
from dvla.grounding import Tracker
from dvla.robot.control.instruction_validation import validate_masks
from dvla.robot.control.status import StatusKind, StatusMessage
from dvla.robot.control.teleoperation import ARM_JOINTS, TeleoperationController, TeleoperationRecorder
from dvla.robot.devices.gello import GelloDevice
from dvla.robot.protocol import Observation
from dvla.robot.ur5e.config import WorkcellConfig
from dvla.robot.ur5e.robot import UR5e
from dvla.ui.prompt_form import PROMPT_FIELDS, build_modes
from dvla.ui.session import ALL_ROLES, Button, FormField, RobotSession
from dvla.utils.output_directory import lock_output_directory

MAX_DROPPED_FRACTION = 0.1  # Above this, an episode plays back noticeably too fast, and is flagged.


@contextmanager
def open_dataset_directory(cell: WorkcellConfig, output_directory: Path) -> Iterator[None]:
    """Locks `output_directory`. Raises UserError unless it is empty or was recorded with the settings of `cell`."""
    for name, camera in cell.cameras.items():
        if camera.rate < cell.arm.rate:
            raise UserError(
                f"cameras.{name}.rate ({camera.rate:g} Hz) is below arm.rate ({cell.arm.rate:g} Hz), "
                "and each recorded step needs a new frame; raise the first or lower the second"
            )
    provenance = {
        "version": schema.VERSION,
        "source": "GELLO teleoperation",
        "embodiment": "ur5e",
        "rate": cell.arm.rate,
        "sizes": {name: [camera.width, camera.height] for name, camera in sorted(cell.cameras.items())},
        "servo": [cell.arm.lookahead, cell.arm.gain],
    }
    with lock_output_directory(output_directory, schema.PROVENANCE_PATH, provenance):
        yield


class RecordingSession(RobotSession):
    """Records teleoperated episodes on `robot`, and appends those that the operator keeps to `output_directory`.

    Attributes:
        recorder: The current episode, from Start until it is kept or discarded.
        fault: The reason why that episode is flagged, or "".
    """

    title = "Record demonstrations"
    ticks_per_step = 8  # The cameras pace the recording, so the loop polls them several times in each step.
    robot: UR5e

    def __init__(self, robot: UR5e, tracker: Tracker, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._step_hz = round(robot.cell.arm.rate)
        self._gello = GelloDevice(robot.cell.gello)
        self._gello.get_command()  # Raises now if GELLO is not calibrated.
        self._is_saving = False
        self.writer = self._open_writer()
        self.recorder: TeleoperationRecorder | None = None
        self.fault = ""
        super().__init__(robot, tracker)

    def validate_inputs(self) -> None:
        validate_masks(self.get_masks())
        self._build_modes()
        if not self._gello.is_stale:  # `start` reopens a stale device.
            self._gello.compute_wrap_offsets(self.get_observation().state[ARM_JOINTS])

    def get_validation_error(self) -> str | None:
        if self.recorder is None:
            return super().get_validation_error()
        try:
            self._build_modes()
        except UserError as error:
            return str(error)
        return None

    def start(self) -> None:
        if self._gello.is_stale:
            self._gello.close()
            self._gello = GelloDevice(self.robot.cell.gello)
        super().start()

    def create_controller(self) -> TeleoperationController:
        self.validate_inputs()
        controller = TeleoperationController(
            self._gello,
            self.tracker,
            self.robot.observe(),
            start_time=self.robot.now(),
            step_hz=self._step_hz,
            camera_hz=self.robot.cell.cameras["base"].rate,
        )
        self.fault = ""
        self.recorder = controller.recorder
        return controller

    def handle_click(self, observation: Observation, role: Any, tool: Any, coordinates: object) -> None:
        """An episode's objects are fixed at Start, so from then until it is kept or discarded a click only stops."""
        if self.recorder is None:
            super().handle_click(observation, role, tool, coordinates)
        else:
            self.stop(StatusMessage("stopped by a click"))

    def handle_run_end(self, status: StatusMessage) -> None:
        assert self.recorder is not None
        self.roles = ()
        dropped_count = self.recorder.count_dropped_steps()
        step_count = dropped_count + len(self.recorder.rows)
        if status.kind is StatusKind.FAULT:
            self.fault = status.text
        elif dropped_count > MAX_DROPPED_FRACTION * step_count:
            self.fault = f"{dropped_count} of {step_count} frames were dropped"

    def get_fields(self) -> dict[str, FormField]:
        return {} if self._is_saving else PROMPT_FIELDS

    def get_buttons(self) -> dict[str, Button]:
        recorder = self.recorder
        if recorder is None or self.is_running:
            return {"clear": self.get_clear_button(), **self.get_start_buttons("Start recording")}
        keep_label = "Keep the flagged episode" if self.fault else "Keep"
        can_keep = bool(recorder.rows) and not self.get_validation_error()
        return {
            "discard": Button("Discard", lambda: self._close_episode("discarded")),
            "redo": Button("Redo", self._redo_episode),
            "keep": Button(keep_label, self._keep_episode, can_keep, is_primary=True),
        }

    def get_extra_state(self) -> dict[str, Any]:
        progress = f"{self.writer.episode_count} episodes are in {self._output_directory}."
        recorder = self.recorder
        if recorder and self._is_saving:
            progress += f" Computing masks: frame {len(recorder.encoded_masks)} of {len(recorder.rows)}."
        elif recorder:
            duration_s = len(recorder.rows) // recorder.step_hz
            progress += f" This one has {duration_s} s, and {recorder.count_dropped_steps()} dropped frames."
        latency_ms = {"tracker": round(1000 * self.tracker.latency_s)} if self.get_masks() else {}
        return {"validation_error": self.get_validation_error(), "progress": progress, "latency_ms": latency_ms}

    def close(self) -> None:
        super().close()
        self._gello.close()

    def _open_writer(self) -> DatasetWriter:
        return DatasetWriter(self._output_directory, "ur5e", self._step_hz)

    def _build_modes(self) -> schema.PromptsByMode:
        """Uses the current field values. A recorded episode has the objects that were clicked before its Start."""
        recorder = self.recorder
        mask_roles = recorder.get_mask_roles() if recorder else [mask.role for mask in self.get_masks()]
        return build_modes(self.field_values, mask_roles)

    def _keep_episode(self) -> None:
        assert self.recorder is not None
        self._is_saving = True
        self.tracker.is_suspended = True  # Live frames would take half of the tracker's time.
        try:
            self.recorder.compute_masks()
            self._append_episode(self.recorder.build_episode(self._build_modes(), self.fault))
        finally:
            self._is_saving = False
            self.tracker.is_suspended = False
        self._close_episode(f"kept episode {self.writer.episode_count - 1}")

    def _append_episode(self, episode: EpisodeData) -> None:
        episode_index = self.writer.episode_count
        try:
            self.writer.append(episode)
        except OSError as error:
            self.writer = self._open_writer()  # Reloads the counts from the disk.
            if self.writer.episode_count == episode_index:
                raise OSError(f"the episode is not saved ({error}); free disk space, and keep it again") from None

    def _redo_episode(self) -> None:
        self._close_episode("discarded; the clicks and the words stay", keep_objects=True)

    def _close_episode(self, message: str, keep_objects: bool = False) -> None:
        assert self.recorder is not None
        with suppress(Exception):  # An encoder error must not prevent discarding its episode.
            self.recorder.finish_videos()
        if not keep_objects:
            self.tracker.clear_objects()
        self.recorder = None
        self.roles = ALL_ROLES
        self.item_version += 1
        self.status = StatusMessage(message, StatusKind.DONE)
