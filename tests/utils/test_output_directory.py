"""The lock on an output directory, and the cleanup when a run resumes."""

import subprocess
import sys

import pytest

from dvla import UserError
from dvla.utils.file_io import write_json
from dvla.utils.output_directory import lock_output_directory

SETTINGS = {"version": 1, "seed": 0}


def test_output_directory_is_locked_until_its_process_exits(tmp_path):
    code = f"""import pathlib, sys
from dvla.utils.output_directory import lock_output_directory
with lock_output_directory(pathlib.Path(sys.argv[1]), "run.json", {SETTINGS}):
    print("locked", flush=True)
    sys.stdin.read()"""
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "locked\n"
        with (
            pytest.raises(UserError, match="another run is writing"),
            lock_output_directory(tmp_path, "run.json", SETTINGS),
        ):
            pass
        process.kill()
    with lock_output_directory(tmp_path, "run.json", SETTINGS):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_resuming_removes_only_the_temporary_files_of_atomic_writes(tmp_path):
    write_json(tmp_path / "run.json", SETTINGS)
    (tmp_path / ".rows.jsonl.4242.tmp").touch()
    (tmp_path / ".notes.tmp").touch()
    with lock_output_directory(tmp_path, "run.json", SETTINGS):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.tmp", "run.json"]
