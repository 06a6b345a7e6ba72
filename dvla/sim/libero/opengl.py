"""Finds an OpenGL backend and device with which MuJoCo can render."""

import os
import subprocess
import sys

import torch

APT_PACKAGES = "libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libglib2.0-0"
EGL_DEVICE_VARIABLE = "MUJOCO_EGL_DEVICE_ID"
PROBE_SCRIPT = "import cv2, mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"


def _probe_rendering(variables: dict[str, str]) -> str | None:
    """Returns why rendering fails with these environment variables, or None if it works.

    The probe is a subprocess, because a backend that failed cannot be unloaded, and may crash.
    """
    command = [sys.executable, "-c", PROBE_SCRIPT]
    probe = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if probe.returncode == 0:
        return None
    errors = [line for line in probe.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
    return errors[0][:120] if errors else "crashed"


def _select_egl_device() -> str | None:
    """Returns the index of the visible GPU at LOCAL_RANK, or None to leave the choice to MuJoCo or the user."""
    devices = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    if EGL_DEVICE_VARIABLE in os.environ or not (devices or "LOCAL_RANK" in os.environ):
        return None
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if not devices:
        devices = [str(index) for index in range(torch.cuda.device_count())]
    if not devices:  # A CPU build of torch reports no GPU.
        return str(local_rank)
    device = devices[local_rank % len(devices)]
    return device if device.isdigit() else None  # EGL cannot select a GPU by its UUID.


def find_opengl_variables() -> dict[str, str]:
    """Returns the environment variables that select a working backend and device. Raises OSError if none works."""
    requested_backend = os.environ.get("MUJOCO_GL")
    if requested_backend:
        backends = [requested_backend]
    elif sys.platform == "darwin":
        backends = ["cgl"]
    else:
        backends = ["egl", "osmesa"]
    candidates = [{"MUJOCO_GL": backend} for backend in backends]
    if "egl" in backends and (device := _select_egl_device()):
        # EGL may list fewer devices than there are ranks, as with software rendering, so its default comes next.
        candidates.insert(0, {"MUJOCO_GL": "egl", EGL_DEVICE_VARIABLE: device})
    errors = {}
    for variables in candidates:
        error = _probe_rendering(variables)
        if error is None:
            return variables
        errors[variables["MUJOCO_GL"]] = error
    causes = "; ".join(f"{backend}: {error}" for backend, error in errors.items())
    hint = f"run sudo apt-get install {APT_PACKAGES}"
    if requested_backend:
        hint = f"unset MUJOCO_GL, or {hint}"
    raise OSError(f"the simulator found no working OpenGL library ({causes}); {hint}")
