"""Installs the project as users do, and runs the documentation's Python examples."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support.common import ROOT, mark_slow


def run_command(*command, cwd=None, **variables):
    """Runs `command` with these extra environment variables, asserts that it succeeds, and returns its stdout."""
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository with the files of the working tree."""
    directory = tmp_path_factory.mktemp("repository")
    listing = run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for relative_path in listing.splitlines():
        destination = directory / relative_path
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / relative_path, destination)
    identity_flags = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command("git", *identity_flags, "commit", "-m", "test", cwd=directory)
    return directory


def build_wheel(repository, output_directory):
    """Builds a wheel from the source distribution. `make test-core` does so with build isolation and CUDA."""
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", output_directory, repository, DVLA_CUDA="0"
    )
    (wheel_path,) = output_directory.glob("*.whl")
    return wheel_path


def install_project(source, environment_directory, **variables):
    """Installs `source` into a new virtual environment, which imports the dependencies from the current one."""
    venv.create(environment_directory)
    (site_packages,) = environment_directory.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = environment_directory / "bin/python"
    run_command(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", source, **variables)


@pytest.mark.parametrize("source_kind", ["wheel", mark_slow("git, with no compiler")])
def test_installed_project_runs_outside_the_checkout(repository, tmp_path, monkeypatch, source_kind):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    environment_directory = tmp_path / "environment"
    is_wheel = source_kind == "wheel"
    if is_wheel:
        install_project(build_wheel(repository, tmp_path), environment_directory)
    else:
        install_project(f"git+file://{repository}", environment_directory, CXX="none")
    bin_directory = environment_directory / "bin"
    python = bin_directory / "python"

    output = run_command(python, "-c", "from dvla import ops; print(ops.__file__, ops.NATIVE_DEVICES)")
    assert output.startswith(str(tmp_path))
    assert ("'cpu'" in output) == is_wheel
    assert list(environment_directory.glob("lib/*/site-packages/dvla/ui/static/page.js"))

    install_hint = run_command(python, "-c", "from dvla import errors; print(errors.format_install_hint('convert'))")
    assert ("tensorstore" if is_wheel else f"dvla[convert] @ git+file://{repository}") in install_hint

    assert "--every" in run_command(bin_directory / "train.py", "demos", "--help")
    assert "cell.toml" in run_command(bin_directory / "run_robot.py", "init")
    flags = ["--mode", "vi", "--tasks", "7", "--trials", "1", "--workers", "1", "--draft", "--out", "out"]
    run_command(bin_directory / "eval_sim.py", *flags)
    assert json.loads((tmp_path / "out/episodes.jsonl").read_text())["grasped"] == "milk_1"
    run_command(bin_directory / "eval_sim.py", "report", "out")


@pytest.mark.parametrize(
    ("page", "expected_output"),
    [
        ("README.md", "(10, 7)"),
        ("docs/tutorial.md", "success: the orange juice has reached the basket"),
        ("docs/policy.md", "(10, 7)"),
        ("docs/pointing.md", "vi ok"),
        mark_slow("docs/embedding.md", "(10, 7)"),
    ],
)
def test_documented_python_runs(page, expected_output, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert expected_output in run_command(sys.executable, "-c", "\n".join(blocks), cwd=tmp_path)


@pytest.mark.slow
def test_act_benchmark_reports_a_latency_for_each_case():
    output = run_command(sys.executable, ROOT / "tests/bench/act.py", "--quick")
    rows = []
    for line in output.splitlines():
        if line.startswith("| "):
            rows.append([cell.strip() for cell in line.split("|")[1:-1]])
    assert [row[:3] for row in rows[1:]] == [
        ["256x256", "VI", "1"],
        ["256x256", "VLI", "1"],
        ["256x256", "LI", "1"],
        ["640x480", "VI", "1"],
        ["1920x1080", "VI", "1"],
        ["256x256", "VI", "32"],
    ]
    for row in rows[1:]:
        first_ms, median_ms, percentile_99_ms = map(float, row[3:])
        assert first_ms > 0
        assert 0 < median_ms <= percentile_99_ms
