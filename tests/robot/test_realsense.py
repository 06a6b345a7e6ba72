"""The RealSense camera, against a mock of its library."""

import sys
import time
from contextlib import closing
from unittest.mock import MagicMock

import numpy as np
from support.fake_tracker import make_frame

from dvla.robot.devices.cameras import CameraConfig, open_camera


def test_realsense_is_opened_by_serial_number_in_rgb_and_its_frames_are_copied(monkeypatch):
    frame_buffer = make_frame()

    def get_data():
        time.sleep(0.01)
        return frame_buffer

    library = MagicMock()
    library.pipeline().wait_for_frames().get_color_frame().get_data = get_data
    monkeypatch.setitem(sys.modules, "pyrealsense2", library)
    with closing(open_camera("base", CameraConfig(realsense="123", width=128, height=96))) as camera:
        image = camera.latest_reading.value
    assert np.array_equal(image, frame_buffer)
    assert not np.shares_memory(image, frame_buffer)
    library.config().enable_device.assert_called_with("123")
    library.config().enable_stream.assert_called_with(library.stream.color, 128, 96, library.format.rgb8, 30)
