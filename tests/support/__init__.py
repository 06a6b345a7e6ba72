"""Fakes and fixtures that several test modules share."""

import os
from pathlib import Path

# Subprocesses run modules of this package.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
