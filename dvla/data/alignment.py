"""Determines which video frame belongs to each row of an episode. docs/datasets.md lists the rules."""

import numpy as np

from dvla.data.metadata import VideoSegment
from dvla.data.video import VideoReader
from dvla.errors import UserError

EXACT_TOLERANCE_S = 1e-3
NOMINAL_TOLERANCE_PERIODS = 0.01  # A timestamp this close to a multiple of the frame period was computed, not measured.
MIN_UNIX_TIME_S = 1e6  # A larger first timestamp is a wall-clock time.
MAX_STEP_RATIO = 1.5  # A longer interval between rows, relative to the frame period, indicates a deleted row.
MAX_SURPLUS_FRAME_COUNT = 2  # Frames that a recorder writes after the last row.


def _normalize_timestamps(timestamps: np.ndarray, fps: float) -> np.ndarray:
    """Returns seconds since the start of the episode. Placeholder values imply one frame per row."""
    timestamps = np.where(np.isfinite(timestamps), timestamps, np.nan)
    is_constant = len(timestamps) > 1 and np.ptp(timestamps) == 0
    if np.isnan(timestamps).all() or is_constant:
        return np.arange(len(timestamps)) / fps
    if timestamps[0] > MIN_UNIX_TIME_S:
        return timestamps - timestamps[0]
    return timestamps


def _find_drift_offset(timestamps: np.ndarray, frame_count: int, fps: float) -> int | None:
    """Returns the first row's frame, if the rows are consecutive frames with timestamps from a drifting clock."""
    positions = timestamps * fps  # in frame periods
    is_nominal = np.allclose(positions, positions.round(), rtol=0, atol=NOMINAL_TOLERANCE_PERIODS)
    if is_nominal or len(positions) < 2:
        return None
    steps = np.diff(positions)
    median_step = np.median(steps)
    if not 1 / MAX_STEP_RATIO < median_step < MAX_STEP_RATIO:
        return None
    offset = round(positions[0] / median_step)
    surplus_count = frame_count - offset - len(positions)
    has_gaps = steps.max() >= MAX_STEP_RATIO and surplus_count > MAX_SURPLUS_FRAME_COUNT
    if offset < 0 or surplus_count < 0 or has_gaps:
        return None
    return offset


def _match_frames(timestamps: np.ndarray, frame_times: np.ndarray, frame_count: int, fps: float) -> np.ndarray | None:
    """Returns each row's frame index, or None if no rule applies.

    Args:
        timestamps: Of the rows, in seconds.
        frame_times: Of the video's frames up to the start of the next episode, in seconds.
        frame_count: How many of those frames belong to this episode.
        fps: The nominal rate of the rows, in Hz.
    """
    row_count = len(timestamps)
    midpoints = (frame_times[1:] + frame_times[:-1]) / 2
    nearest_frames = np.searchsorted(midpoints, timestamps)
    max_error_s = np.abs(frame_times[nearest_frames] - timestamps).max()
    is_in_segment = nearest_frames.max() < frame_count
    has_duplicates = len(np.unique(nearest_frames)) < row_count
    is_quantized = has_duplicates and frame_count == row_count
    if max_error_s <= EXACT_TOLERANCE_S and not is_quantized:  # LeRobot's rule
        return nearest_frames if is_in_segment else None
    if frame_count == row_count:
        return np.arange(row_count)
    if max_error_s <= 0.5 / fps + EXACT_TOLERANCE_S and is_in_segment and not has_duplicates:
        return nearest_frames
    offset = _find_drift_offset(timestamps, frame_count, fps)
    return None if offset is None else offset + np.arange(row_count)


def align_frames(
    video: VideoReader, segment: VideoSegment, timestamps: np.ndarray, fps: float
) -> tuple[int, np.ndarray]:
    """Returns the index of the segment's first frame in `video`, and each row's frame relative to that one.

    Args:
        video: The file that contains the episode.
        segment: The episode's interval in that file.
        timestamps: Of the rows, in seconds, (row count,).
        fps: The nominal rate of the rows, in Hz.

    Raises:
        UserError: If the segment is truncated, or its frames do not match `timestamps`.
    """
    row_count = len(timestamps)
    timestamps = _normalize_timestamps(timestamps, fps)
    first_frame = video.find_frame(segment.start_s)
    next_episode_frame = video.find_frame(segment.next_start_s)
    frame_times = video.read_times(first_frame, next_episode_frame) - segment.start_s
    listed_frame_count = max(video.find_frame(segment.end_s) - first_frame, 0)
    frame_count = min(len(frame_times), listed_frame_count)
    if frame_count + 1 == len(frame_times) == row_count:  # `to_timestamp` is the time of the last frame.
        frame_count = row_count
    if frame_count:
        # Removes the rounding error of `from_timestamp`, or the delay of a video whose first frame is not at 0 s.
        half_period_s = video.frame_period_s / 2
        if frame_times[0] < half_period_s or timestamps[0] < frame_times[0] - half_period_s:
            frame_times -= frame_times[0]
        indices = _match_frames(timestamps, frame_times, frame_count, fps)
        if indices is not None:
            return first_frame, indices
    if frame_count < row_count:
        raise UserError(f"its segment of {segment.path} is truncated, with {frame_count} frames for {row_count} rows")
    raise UserError(
        f"its timestamps, {timestamps[0]:.3f} to {timestamps[-1]:.3f} s, do not match the {frame_count} frames of its "
        f"segment of {segment.path}, {frame_times[0]:.3f} to {frame_times[frame_count - 1]:.3f} s"
    )
