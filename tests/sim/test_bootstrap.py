"""The selection of an OpenGL backend, and the checks of versions and assets."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.common import get_error_line, run_script

from dvla.errors import MissingDependencyError
from dvla.sim.libero import bootstrap, opengl
from dvla.sim.libero.assets import find_assets, verify_assets


@pytest.mark.parametrize("backend", ["", "egl"])
def test_missing_opengl_library_is_reported_in_one_line(tmp_path, backend):
    library_names = ["libEGL.so", "libEGL.so.1", "libOSMesa.so", *(f"libOSMesa.so.{version}" for version in range(10))]
    for name in library_names:
        (tmp_path / name).write_bytes(b"")  # The loader finds this first, and cannot load it.
    line = get_error_line(run_script("eval_sim.py", cwd=tmp_path, LD_LIBRARY_PATH=str(tmp_path), MUJOCO_GL=backend))
    assert "no working OpenGL library" in line
    assert "apt-get install" in line


@pytest.mark.parametrize(
    ("variables", "gpu_count", "expected_device"),
    [
        ({}, 8, None),
        ({"LOCAL_RANK": "3"}, 8, "3"),
        ({"LOCAL_RANK": "3"}, 2, "1"),
        ({"LOCAL_RANK": "3"}, 0, "3"),  # A CPU build of torch reports no GPU.
        ({"LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "4,6"}, 2, "6"),
        ({"CUDA_VISIBLE_DEVICES": "5"}, 1, "5"),
        ({"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, 1, None),
        ({"LOCAL_RANK": "3", "MUJOCO_EGL_DEVICE_ID": "0"}, 8, None),
    ],
)
def test_each_rank_renders_on_its_own_gpu(monkeypatch, variables, gpu_count, expected_device):
    monkeypatch.setattr(opengl.os, "environ", variables | {"MUJOCO_GL": "egl"})
    monkeypatch.setattr(opengl.torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(opengl, "_probe_rendering", lambda variables: None)
    assert opengl.find_opengl_variables().get("MUJOCO_EGL_DEVICE_ID") == expected_device


def test_rank_without_egl_device_renders_on_default_device(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "99")
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("MUJOCO_EGL_DEVICE_ID", raising=False)
    monkeypatch.setattr(opengl.torch.cuda, "device_count", lambda: 0)
    assert opengl.find_opengl_variables() == {"MUJOCO_GL": "egl"}


def test_missing_asset_is_named(tmp_path):
    with pytest.raises(OSError, match=r"basin_faucet\.xml is missing"):
        verify_assets(tmp_path)


def test_modified_asset_is_named(tmp_path):
    directory = tmp_path / "assets"
    shutil.copytree(find_assets(), directory, copy_function=lambda source, link: Path(link).symlink_to(source))
    (directory / "wall.xml").unlink()
    (directory / "wall.xml").write_text("<mujoco/>")
    with pytest.raises(OSError, match=r"wall\.xml differs"):
        verify_assets(directory)


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({"robosuite": "1.5.1"}, r"robosuite 1\.4\.0, found 1\.5\.1"),
        ({"mujoco": "3.4.0"}, r"mujoco 3\.3\.2, found 3\.4\.0"),
    ],
)
def test_unsupported_package_version_is_named(monkeypatch, versions, message):
    monkeypatch.setattr(bootstrap.metadata, "version", (bootstrap.PINNED_VERSIONS | versions).get)
    with pytest.raises(MissingDependencyError, match=message):
        bootstrap.initialize_libero.__wrapped__()


def test_unsupported_python_version_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MissingDependencyError, match=r"needs Python 3\.13"):
        patch.setattr(bootstrap.sys, "version_info", (3, 14, 0))
        bootstrap.initialize_libero.__wrapped__()


def test_torch_compiler_imports_after_rendering():
    code = """from dvla.sim.libero.bootstrap import initialize_libero
initialize_libero()
import mujoco
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
    import torch._dynamo"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
