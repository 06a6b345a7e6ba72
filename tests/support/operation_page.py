"""The operate page with a FakeRobot in real time, served in this process."""

import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from dvla.ui.operation import OperationSession
from support.fake_cell import FakeRobot
from support.fake_policy import FakePolicy
from support.fake_tracker import IMAGE_SHAPE, make_color_tracker
from support.web_client import serve_session


@contextmanager
def serve_operation_page():
    """Yields an object with the attributes `session`, `robot` and `link`."""
    robot = FakeRobot(time.monotonic)
    session = OperationSession(robot, make_color_tracker(), FakePolicy())
    # A browser on a loaded machine can miss heartbeats.
    with patch("dvla.ui.server.HEARTBEAT_TIMEOUT_S", 60), serve_session(session) as link:
        yield SimpleNamespace(session=session, robot=robot, link=link)


def get_mask_centers(session):
    """Returns each role's approximate centroid (x, y), as fractions of the image."""
    centers = {}
    for object_mask in session.get_masks():
        y, x = np.argwhere(object_mask.mask).mean(axis=0) / IMAGE_SHAPE
        centers[object_mask.role] = pytest.approx((x, y), abs=0.02)
    return centers
