"""Helpers for the tests of dvla.sim and dvla.results."""

import subprocess
import sys

from dvla.sim.evaluation.rollout import RolloutSpec, reset_for_trial
from dvla.sim.evaluation.video_overlay import ROLE_COLORS
from support.common import ROOT, decode_video

IMPORT_BLOCKING_LAUNCHER = """
import runpy, sys

class ImportBlocker:
    def find_spec(self, name, path, target=None):
        if name in {blocked_modules}:
            raise ModuleNotFoundError(name + " is blocked", name=name)

sys.meta_path.insert(0, ImportBlocker())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def reset_scene(suite, task_id, trial=3, seed=0):
    """Returns this process's environment in the initial state of a trial."""
    return reset_for_trial(RolloutSpec(suite, task_id, trial, "vi", True), seed)


def list_outlined_roles(video_path):
    """Returns the roles whose color appears in the first frame of a video."""
    frame = next(decode_video(video_path)).astype(int)
    roles = []
    for role, color in ROLE_COLORS.items():
        has_color = abs(frame - color).max(2) < 70
        if has_color.sum() > 20:
            roles.append(role)
    return roles


def run_script_without(blocked_modules, script, *arguments, cwd=None):
    """Like `run_script`, but an import of any of `blocked_modules` raises ModuleNotFoundError."""
    code = IMPORT_BLOCKING_LAUNCHER.format(blocked_modules=list(blocked_modules))
    command = [sys.executable, "-c", code, ROOT / script, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)
