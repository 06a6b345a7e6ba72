"""Encodes the camera streams of a running episode on a thread, so that the control loop does not block."""

import io
import queue
import threading
from collections.abc import Iterator

import av
import numpy as np

from dvla.data.video import VideoEncoder

MAX_QUEUED_FRAMES = 300


def decode_frames(video: bytes) -> Iterator[np.ndarray]:
    """Yields each frame of the MP4 file `video` as (height, width, 3) uint8."""
    with av.open(io.BytesIO(video), "r") as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24")


class BackgroundVideoEncoder:
    """Encodes one video per camera. `VideoEncoder` describes the arguments.

    An exception on the thread is raised by the next call of `add_frames` or `finish`.
    """

    def __init__(self, fps: int, is_preview: bool = False) -> None:
        self._fps = fps
        self._is_preview = is_preview
        self._encoders: dict[str, VideoEncoder] = {}
        self._queue: queue.Queue[dict[str, np.ndarray] | None] = queue.Queue()  # None ends the thread.
        self._encoding_error: Exception | None = None
        self._thread = threading.Thread(target=self._encode_queued_frames, name="encoder", daemon=True)
        self._thread.start()

    def _encode_queued_frames(self) -> None:
        try:
            while images := self._queue.get():
                for camera, image in images.items():
                    if camera not in self._encoders:
                        self._encoders[camera] = VideoEncoder(image.shape, self._fps, self._is_preview)
                    self._encoders[camera].add_frame(image)
        except Exception as error:
            self._encoding_error = error

    def add_frames(self, images: dict[str, np.ndarray]) -> bool:
        """Queues one (height, width, 3) uint8 image per camera. Returns False, and drops them, if the queue is full."""
        if self._encoding_error:
            raise self._encoding_error
        if self._queue.qsize() >= MAX_QUEUED_FRAMES:
            return False
        self._queue.put(images)
        return True

    def finish(self) -> dict[str, bytes]:
        """Waits for the queued frames, and returns each camera's MP4 file. The call can be repeated."""
        self._queue.put(None)
        self._thread.join()
        if self._encoding_error:
            raise self._encoding_error
        return {camera: encoder.finish() for camera, encoder in self._encoders.items()}
