"""Tracks the operator's clicked objects in a background thread, which always skips to the latest frame."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from dvla.data.schema import encode_masks
from dvla.errors import UserError
from dvla.grounding import TrackedObject, Tracker
from dvla.grounding.tracker import TrackerSnapshot
from dvla.robot.protocol import Observation

Tool = Literal["select", "another", "grow", "trim"]
MAX_UNDO_COUNT = 100
WARM_UP_MASK_SIZE_PX = 8


class ObjectMask(NamedTuple):
    """One object in one frame. `mask` is (height, width) bool, and `encoded_mask` is its run-length encoding."""

    role: str
    status: str
    mask: np.ndarray
    encoded_mask: str


class TrackingResult(NamedTuple):
    """Each object's mask, with the observation that it was computed from."""

    observation: Observation
    object_masks: list[ObjectMask]

    def get_masks_by_role(self) -> dict[str, list[np.ndarray]]:
        """Returns the (height, width) masks of each role that has an object."""
        masks: dict[str, list[np.ndarray]] = {}
        for object_mask in self.object_masks:
            masks.setdefault(object_mask.role, []).append(object_mask.mask)
        return masks


class Click(NamedTuple):
    """A click or a drag. `coordinates` is a point (x, y) or a box (left, top, right, bottom), in pixels."""

    role: str
    tool: Tool
    coordinates: list[float]


class HistoryEntry(NamedTuple):
    """A click, the object that it added or refined, and the tracker's state before it."""

    click: Click
    tracked_object: TrackedObject
    previous_snapshot: TrackerSnapshot


def _get_object_masks(snapshot: TrackerSnapshot) -> list[ObjectMask]:
    return [ObjectMask(state.role, state.status, state.mask, encode_masks([state.mask])) for state in snapshot.values()]


def _get_prompt(click: Click) -> dict[str, list[float]]:
    """Returns the keyword argument of `Tracker.add` or `Tracker.refine` for `click`."""
    if len(click.coordinates) == 4:
        return {"box": click.coordinates}
    if click.tool == "trim":
        return {"negative": click.coordinates}
    return {"point": click.coordinates}


def _measure_distance(tracked_object: TrackedObject, click: Click) -> float:
    """Returns the Manhattan distance in pixels from `click` to the mask, or -1 so that a lost object comes first."""
    if not tracked_object.mask.any():
        return -1
    column, row = click.coordinates[:2]
    return np.abs(np.argwhere(tracked_object.mask) - (row, column)).sum(axis=1).min()


class AsyncTracker:
    """Confines a `Tracker` to one thread. Only `submit_frame` returns without waiting for that thread.

    Args:
        tracker: A tracker without objects.
        initial_observation: Its base image warms up the tracker.

    Attributes:
        result: The latest masks. Any thread may read it.
        snapshot: The tracker's state as of `result`.
        history: The clicks that `undo_click` can revert, oldest first.
        latency_s: The duration of the latest update.
        is_suspended: Set it to make `submit_frame` drop every frame.
    """

    def __init__(self, tracker: Tracker, initial_observation: Observation) -> None:
        self.result = TrackingResult(initial_observation, [])
        self.snapshot: TrackerSnapshot = {}
        self.history: list[HistoryEntry] = []
        self.latency_s = 0.0
        self.is_suspended = False
        self._tracker = tracker
        self._executor = ThreadPoolExecutor(1, "tracker")
        self._pending_update: Future[None] | None = None
        self._run_job(lambda: self._warm_up(initial_observation.images["base"]))

    @property
    def clicks(self) -> list[Click]:
        """The clicks in `history`."""
        return [entry.click for entry in self.history]

    def submit_frame(self, observation: Observation) -> None:
        """Starts an update on `observation`, unless one is in progress. Raises the error of a failed earlier update."""
        update = self._pending_update
        if update is not None:
            if not update.done():
                return
            self._pending_update = None
            update.result()
        if not self.is_suspended and observation.number != self.result.observation.number:
            self._pending_update = self._submit_job(lambda: self._update_masks(observation), observation)

    def track_images(self, snapshot: TrackerSnapshot, images: Iterable[np.ndarray]) -> Iterator[list[ObjectMask]]:
        """Yields the masks of the objects of `snapshot` in every one of `images`. The live state does not change."""
        for image in images:
            snapshot = self._executor.submit(self._advance_snapshot, snapshot, image).result()
            yield _get_object_masks(snapshot)

    def add_objects(self, image: np.ndarray, role_masks: Sequence[tuple[str, np.ndarray]]) -> list[TrackedObject]:
        """Adds an object for each role and (height, width) mask of `image`. An empty mask gives a lost object."""

        def add_object(role: str, mask: np.ndarray) -> TrackedObject:
            if mask.any():
                return self._tracker.add(role, image, mask=mask)
            return self._tracker.add_lost_object(role, mask.shape)

        return self._run_job(lambda: [add_object(role, mask) for role, mask in role_masks])

    def apply_click(self, observation: Observation, click: Click) -> None:
        """Applies `click` to `observation`, the frame that the user saw. The next update moves on to the latest."""
        entry = self._run_job(lambda: self._segment_click(observation.images["base"], click))
        self.history.append(entry)
        del self.history[:-MAX_UNDO_COUNT]

    def undo_click(self) -> None:
        """Reverts the object of the latest click, if there is one. The other objects keep their current masks."""
        if self.history:
            entry = self.history.pop()
            self._run_job(lambda: self._revert_object(entry))

    def clear_objects(self, observation: Observation | None = None) -> None:
        """Removes all objects and clicks. If given, `observation` replaces that of `result`."""
        self.history = []
        self._run_job(lambda: self._tracker.restore_snapshot({}), observation)

    def close(self) -> None:
        """Waits for the current job, and cancels the others."""
        self._executor.shutdown(cancel_futures=True)

    def _submit_job[T](self, job: Callable[[], T], observation: Observation | None) -> Future[T]:
        """Queues `job`, and then the refresh of `snapshot` and `result`."""

        def run_and_publish() -> T:
            value = job()
            self.snapshot = self._tracker.create_snapshot()
            self.result = TrackingResult(observation or self.result.observation, _get_object_masks(self.snapshot))
            return value

        return self._executor.submit(run_and_publish)

    def _run_job[T](self, job: Callable[[], T], observation: Observation | None = None) -> T:
        return self._submit_job(job, observation).result()

    # The remaining methods run in the tracker's thread.

    def _warm_up(self, image: np.ndarray) -> None:
        mask = np.zeros(image.shape[:2], bool)
        mask[:WARM_UP_MASK_SIZE_PX, :WARM_UP_MASK_SIZE_PX] = True
        tracked_object = self._tracker.add("target", image, mask=mask)
        self._tracker.update(image)
        self._tracker.remove(tracked_object)

    def _update_masks(self, observation: Observation) -> None:
        start_time = time.perf_counter()
        self._tracker.update(observation.images["base"])
        self.latency_s = time.perf_counter() - start_time

    def _advance_snapshot(self, snapshot: TrackerSnapshot, image: np.ndarray) -> TrackerSnapshot:
        live_snapshot = self._tracker.create_snapshot()
        self._tracker.restore_snapshot(snapshot)
        try:
            self._tracker.update(image)
            return self._tracker.create_snapshot()
        finally:
            self._tracker.restore_snapshot(live_snapshot)

    def _segment_click(self, image: np.ndarray, click: Click) -> HistoryEntry:
        snapshot = self._tracker.create_snapshot()
        role_objects = [tracked_object for tracked_object in snapshot if tracked_object.role == click.role]
        if not role_objects and click.tool in ("grow", "trim"):
            raise UserError(f"there is no {click.role} to {click.tool}; select one first")
        if not role_objects or click.tool == "another":
            tracked_object = self._tracker.add(click.role, image, **_get_prompt(click))
        else:
            tracked_object = min(role_objects, key=lambda candidate: _measure_distance(candidate, click))
            self._tracker.refine(tracked_object, image, discard_mask=click.tool == "select", **_get_prompt(click))
        return HistoryEntry(click, tracked_object, snapshot)

    def _revert_object(self, entry: HistoryEntry) -> None:
        previous_state = entry.previous_snapshot.get(entry.tracked_object)
        if previous_state is None:
            self._tracker.remove(entry.tracked_object)
        else:
            self._tracker.restore_snapshot(self._tracker.create_snapshot() | {entry.tracked_object: previous_state})
