"""Checks the documentation's links and command lines. test_packaging.py runs its Python examples."""

import logging
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tyro
from support.common import ROOT

DOCUMENTATION_PATHS = sorted((ROOT / "docs").glob("*.md"))
PAGE_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "weights/README.md", *DOCUMENTATION_PATHS]

CODE_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```", re.DOTALL | re.MULTILINE)
INLINE_COMMAND = re.compile(r"`((?:python|torchrun|make|pip) [^`]+)`")
SCRIPT_COMMAND = re.compile(r"\b(?P<script>train\.py|eval_sim\.py|run_robot\.py) (?P<arguments>.+)")
LINK_TARGET = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)

for_each_page = pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: str(path.relative_to(ROOT)))


class FlagsParsed(BaseException):
    """Stops a script after it has parsed its flags, before it does any work."""


def read_prose(page_path: Path) -> str:
    """Returns a page's text without its code blocks."""
    return CODE_BLOCK.sub("", page_path.read_text(encoding="utf-8"))


def list_anchors(page_path: Path) -> list[str]:
    """Returns the anchor that GitHub generates for each heading."""
    headings = HEADING.findall(read_prose(page_path))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def split_commands(shell_code: str) -> list[str]:
    """Returns the individual commands of `shell_code`, without comments."""
    shell_code = shell_code.replace("\\\n", " ")
    shell_code = re.sub(r"#.*", "", shell_code)
    commands = re.split(r"\n|&&", shell_code)
    return [command.strip() for command in commands if command.strip()]


def list_commands(page_path: Path) -> list[str]:
    """Returns the commands in a page's shell blocks and inline code."""
    commands = [command.replace("\n", " ") for command in INLINE_COMMAND.findall(read_prose(page_path))]
    for block in CODE_BLOCK.finditer(page_path.read_text(encoding="utf-8")):
        if block["language"] == "sh":
            commands += split_commands(block["code"])
    return commands


def expand_arguments(arguments: str) -> list[str]:
    """Splits `arguments` as bash does, with brace, arithmetic and variable expansion."""
    shell_code = f"SLURM_ARRAY_TASK_ID=0; printf '%s\\n' {arguments}"
    return subprocess.check_output(["bash", "-c", shell_code], text=True).splitlines()


def list_make_recipe(*targets: str) -> str:
    """Returns the commands that `make` would run for `targets`, without running them."""
    return subprocess.check_output(["make", "--dry-run", "--always-make", *targets], cwd=ROOT, text=True)


@pytest.fixture
def parse_script_flags(monkeypatch, caplog, tmp_path):
    """A function that runs one of the three scripts until it has parsed its arguments. Invalid ones fail the test."""
    parse_flags = tyro.cli

    def parse_and_stop(*args, **kwargs):
        parse_flags(*args, **kwargs)
        raise FlagsParsed

    def run_until_parsed(script: str, arguments: str) -> None:
        monkeypatch.setattr(sys, "argv", [script, *expand_arguments(arguments)])
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except FlagsParsed:
            return
        except SystemExit as system_exit:
            if "--help" in sys.argv and not system_exit.code:
                return
        pytest.fail(f"{script} does not accept: {arguments}")

    monkeypatch.setattr(tyro, "cli", parse_and_stop)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "dvla")  # The scripts set this level, and caplog restores it.
    return run_until_parsed


@for_each_page
def test_relative_links_and_anchors_exist(page_path):
    for target in LINK_TARGET.findall(read_prose(page_path)):
        if "://" in target:
            continue
        relative_path, _, anchor = target.partition("#")
        target_path = page_path.parent / (relative_path or page_path.name)
        assert target_path.exists(), target
        if anchor:
            assert anchor in list_anchors(target_path), target


def test_readme_links_to_every_page():
    targets = LINK_TARGET.findall(read_prose(ROOT / "README.md"))
    for page_path in DOCUMENTATION_PATHS:
        assert f"docs/{page_path.name}" in targets


@for_each_page
def test_documented_commands_parse(page_path, parse_script_flags):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for command in list_commands(page_path):
        if match := SCRIPT_COMMAND.search(command):
            parse_script_flags(match["script"], match["arguments"])
        elif match := re.match(r"python (\S+\.py)", command):
            assert (ROOT / match[1]).is_file(), command
        elif match := re.match(r"make (?:-j\d+ )?([a-z-]+)", command):
            assert list_make_recipe(match[1])
        elif match := re.search(r'pip install "\.\[(.+)\]"', command):
            assert set(match[1].split(",")) <= project["optional-dependencies"].keys(), command


def test_makefile_commands_parse(parse_script_flags):
    commands = split_commands(list_make_recipe("click", "weights", "study"))
    matches = [match for match in map(SCRIPT_COMMAND.search, commands) if match]
    assert matches
    for match in matches:
        parse_script_flags(match["script"], match["arguments"])


def test_unknown_flag_fails_the_command_check(parse_script_flags):
    with pytest.raises(pytest.fail.Exception, match="--no-such-flag"):
        parse_script_flags("train.py", "--data data --out out --no-such-flag")


def test_torch_index_applies_to_torch_and_torchvision_only():
    recipe = list_make_recipe("click", "TORCH_INDEX_URL=file:///index")
    requirements = re.findall(r"--index-url file:///index (.+)", recipe)
    assert [requirement.partition("==")[0] for requirement in requirements] == ["torch", "torchvision"]
