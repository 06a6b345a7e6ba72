"""How the scripts select a subcommand and report errors, and the install hints in those errors."""

import json
import shlex
import sys
import tomllib
from importlib import metadata

import pytest
from support.common import ROOT

from dvla import cli, errors
from dvla.errors import MissingDependencyError, UserError, format_install_hint


@pytest.fixture
def run_failing_command(monkeypatch):
    """A function that runs a command which raises the given exception."""
    monkeypatch.setattr(sys, "argv", ["script.py"])
    monkeypatch.delenv("DVLA_DEBUG", raising=False)
    monkeypatch.setattr(cli, "_configure_logging", lambda: None)

    def run_command(error):
        def raise_error(arguments):
            raise error

        cli.run_command(raise_error, {})

    return run_command


@pytest.fixture
def distribution_directory(tmp_path, monkeypatch):
    """The metadata directory of a dvla that was installed from a wheel."""
    (tmp_path / "METADATA").write_text(
        "Name: dvla\n"
        "Requires-Dist: numpy>=2\n"
        'Requires-Dist: mujoco==3.3.2; python_version < "3.14" and extra == "sim"\n'
        'Requires-Dist: av>=19; extra == "sim"\n'
        'Requires-Dist: av>=19; extra == "train"\n'
        'Requires-Dist: onnx; extra == "onnx"\n'
    )
    monkeypatch.setattr(errors, "SOURCE_ROOT", tmp_path)
    monkeypatch.setattr(metadata, "distribution", lambda name: metadata.PathDistribution(tmp_path))
    return tmp_path


def parse_pip_arguments(hint):
    assert hint.startswith("run pip install ")
    return shlex.split(hint)[3:]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], ("default", [])),
        (["--out", "report"], ("default", ["--out", "report"])),
        (["report", "runs/a"], ("report", ["runs/a"])),
    ],
)
def test_first_argument_selects_the_subcommand(arguments, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "argv", ["script.py", *arguments])
    monkeypatch.setattr(cli, "_configure_logging", lambda: None)
    subcommands = {"report": lambda arguments: calls.append(("report", arguments))}
    cli.run_command(lambda arguments: calls.append(("default", arguments)), subcommands)
    assert calls == [expected]


@pytest.mark.parametrize("error_type", [UserError, FileNotFoundError, MissingDependencyError])
def test_user_error_exits_with_one_line_unless_debugging(error_type, run_failing_command, monkeypatch):
    with pytest.raises(SystemExit, match=r"^error: the cause; the remedy$"):
        run_failing_command(error_type("the cause; the remedy"))
    monkeypatch.setenv("DVLA_DEBUG", "1")
    with pytest.raises(error_type):
        run_failing_command(error_type("the cause; the remedy"))


def test_missing_optional_package_names_its_extra(run_failing_command):
    with pytest.raises(SystemExit, match=r"^error: cv2 is not installed; run pip install .*\[ur5e\]"):
        run_failing_command(ModuleNotFoundError(name="cv2"))


@pytest.mark.parametrize("error", [ValueError(), KeyError(), ImportError(), ModuleNotFoundError(name="dvla.absent")])
def test_bug_keeps_its_traceback(error, run_failing_command):
    with pytest.raises(type(error)):
        run_failing_command(error)


def test_optional_modules_name_existing_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert cli.OPTIONAL_MODULES.keys() <= project["optional-dependencies"].keys()


def test_install_hint_for_a_checkout_names_its_directory(monkeypatch):
    monkeypatch.setattr(errors, "SOURCE_ROOT", ROOT)
    assert parse_pip_arguments(format_install_hint("sim,assets")) == ["-e", f"{ROOT}[sim,assets]"]


def test_install_hint_for_a_git_url_names_the_installed_commit(distribution_directory):
    origin = {"url": "https://example.com/dvla.git", "vcs_info": {"vcs": "git", "commit_id": "abc123"}}
    (distribution_directory / "direct_url.json").write_text(json.dumps(origin))
    assert parse_pip_arguments(format_install_hint("sim")) == ["dvla[sim] @ git+https://example.com/dvla.git@abc123"]


def test_install_hint_for_a_wheel_lists_the_requirements(distribution_directory):
    expected = ['mujoco==3.3.2; python_version < "3.14"', "av>=19"]
    assert parse_pip_arguments(format_install_hint("sim,train")) == expected
