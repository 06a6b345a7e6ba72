"""Cameras through OpenCV and RealSense. A thread reads each continuously, because their drivers queue old frames."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from dvla.errors import MissingDependencyError, UserError, format_install_hint
from dvla.robot.clock import get_clock
from dvla.robot.config_schema import DURATION, FREQUENCY, TomlTable, ValueRange
from dvla.robot.devices.polling_device import PollingDevice
from dvla.robot.protocol import Hold

# A camera is stale when its latest frame exceeds both ages.
MAX_READING_AGE_S = 0.2
MAX_READING_AGE_FRAMES = 3
REALSENSE_TIMEOUT_MS = 3000

PixelCount = Annotated[int, ValueRange(16, 4096)]


@dataclass(frozen=True)
class CameraConfig(TomlTable):
    """A [cameras.NAME] table of cell.toml. It sets either `source` or `realsense`.

    Attributes:
        source: The path of a V4L2 device or of a video file.
        realsense: A RealSense's serial number.
        width: In pixels.
        height: In pixels.
        rate: The frame rate, in Hz.
        delay: From the exposure to the frame's arrival, in seconds.
    """

    source: str = ""
    realsense: str = ""
    width: PixelCount = 640
    height: PixelCount = 480
    rate: Annotated[float, ValueRange(5, 120, FREQUENCY)] = 30
    delay: Annotated[float, ValueRange(0, 0.5, DURATION)] = 0

    @property
    def device_id(self) -> str:
        """The path or the serial number, whichever is set."""
        return self.source or self.realsense

    @property
    def is_video_file(self) -> bool:
        """Whether `source` is a regular file, and not a device."""
        return Path(self.source).is_file()

    def validate_settings(self, table_key: str) -> None:
        """Raises UserError for an unusable combination of settings. `table_key` is, for example, "cameras.base"."""
        if bool(self.source) == bool(self.realsense):
            raise UserError(
                f"{table_key} has source = {self.source!r} and realsense = {self.realsense!r}; "
                "set either a source or a realsense serial number"
            )
        if re.fullmatch(r"(/dev/video)?\d+", self.source):
            raise UserError(
                f"{table_key}.source is {self.source!r}, and device numbers can swap at any restart; "
                "use the camera's path in /dev/v4l/by-id"
            )
        if self.width % 2 != 0 or self.height % 2 != 0:
            raise UserError(f"{table_key} is {self.width}x{self.height}; give an even width and height")


class CameraDevice(PollingDevice[np.ndarray]):
    """A camera whose readings are RGB frames, (config.height, config.width, 3) uint8.

    Args:
        name: Its name in cell.toml, such as "base".
        config: Its table in cell.toml.
    """

    def __init__(self, name: str, config: CameraConfig) -> None:
        self.config = config
        super().__init__(f"the {name} camera", max(MAX_READING_AGE_S, MAX_READING_AGE_FRAMES / config.rate))

    @abstractmethod
    def read_frame(self) -> np.ndarray:
        """Blocks until the driver's next frame, and returns it as (height, width, 3) RGB."""

    def read_value(self) -> np.ndarray | None:
        """Returns the next frame, or None if it equals the last: a working sensor's noise never repeats."""
        image = self.read_frame()
        if image.shape != (self.config.height, self.config.width, 3):
            actual_size = f"{image.shape[1]}x{image.shape[0]}"
            expected_size = f"{self.config.width}x{self.config.height}"
            raise Hold(f"it delivers {actual_size}, and its configured width and height are {expected_size}")
        if self.has_reading and np.array_equal(image, self.latest_reading.value):
            return None
        return image


class OpenCVCamera(CameraDevice):
    """A V4L2 camera, or a video file, which plays in a loop at `config.rate`."""

    def __init__(self, name: str, config: CameraConfig) -> None:
        import cv2

        self.cv2 = cv2
        self.is_video_file = config.is_video_file
        self.next_frame_time = get_clock().get_time()
        if Path(config.source).exists():
            backend = cv2.CAP_FFMPEG if self.is_video_file else cv2.CAP_V4L2
            self.capture = cv2.VideoCapture(config.source, backend)
        else:
            self.capture = cv2.VideoCapture()
        if not self.capture.isOpened():
            raise Hold(f"the {name} camera, {config.source}, does not open; check that it is plugged in and not in use")
        if not self.is_video_file:
            # Two uncompressed streams can exceed the bandwidth of one USB bus.
            self.capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
            self.capture.set(cv2.CAP_PROP_FRAME_WIDTH, config.width)
            self.capture.set(cv2.CAP_PROP_FRAME_HEIGHT, config.height)
            self.capture.set(cv2.CAP_PROP_FPS, config.rate)
        super().__init__(name, config)

    def read_frame(self) -> np.ndarray:
        has_frame, image = self.capture.read()
        if self.is_video_file:
            if not has_frame and self.capture.open(self.config.source, self.cv2.CAP_FFMPEG):
                has_frame, image = self.capture.read()
            self._sleep_until_next_frame()
        if not has_frame:
            raise Hold("it is unplugged")
        return np.asarray(self.cv2.cvtColor(image, self.cv2.COLOR_BGR2RGB))

    def _sleep_until_next_frame(self) -> None:
        """Paces a video file. After a delay, the schedule lags by at most one period."""
        period_s = 1 / self.config.rate
        self.next_frame_time = max(self.next_frame_time + period_s, self.clock.get_time() - period_s)
        self.clock.sleep_until(self.next_frame_time)

    def release_resources(self) -> None:
        self.capture.release()


class RealSenseCamera(CameraDevice):
    """The color stream of an Intel RealSense."""

    def __init__(self, name: str, config: CameraConfig) -> None:
        try:
            import pyrealsense2 as rs
        except ModuleNotFoundError:
            raise MissingDependencyError(
                f"cameras.{name}.realsense needs pyrealsense2; {format_install_hint('realsense')}"
            ) from None
        try:
            self.pipeline = rs.pipeline()
            stream = rs.config()
            stream.enable_device(config.realsense)
            stream.enable_stream(rs.stream.color, config.width, config.height, rs.format.rgb8, round(config.rate))
            self.pipeline.start(stream)
        except RuntimeError as error:
            raise Hold(f"the {name} camera, RealSense {config.realsense}, does not open ({error})") from None
        super().__init__(name, config)

    def read_frame(self) -> np.ndarray:
        """Returns a copy, because the driver has a pool of 16 frames and stalls while they are all referenced."""
        frames = self.pipeline.wait_for_frames(REALSENSE_TIMEOUT_MS)
        return np.array(frames.get_color_frame().get_data())

    def release_resources(self) -> None:
        self.pipeline.stop()


def open_camera(name: str, config: CameraConfig) -> CameraDevice:
    """Opens the camera of the table [cameras.`name`] and waits for its first frame. Raises Hold on failure."""
    if config.realsense:
        return RealSenseCamera(name, config)
    return OpenCVCamera(name, config)
