"""`eval_sim.py`: its flags, its workers, resuming and sharding."""

import json
import os
import runpy
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from support.common import ROOT, get_error_line, get_tiny_policy, run_script, start_script, wait_until
from support.simulation import list_outlined_roles, run_script_without

from dvla import UserError
from dvla.checkpoints import storage
from dvla.data.mask_noise import MaskNoise
from dvla.sim.evaluation import runner
from dvla.sim.evaluation.config import EvaluationConfig
from dvla.sim.evaluation.planning import plan_rollouts
from dvla.sim.evaluation.rollout import RolloutSpec
from dvla.sim.worker_pool import WorkerPool
from dvla.utils.file_io import read_jsonl

COMMON_FLAGS = ["--tasks", 2, "--mode", "vi", "--videos", 0]
eval_sim = SimpleNamespace(**runpy.run_path(str(ROOT / "eval_sim.py")))


def evaluate_in_process(*flags):
    eval_sim.evaluate_policy([str(flag) for flag in flags])


def read_rows(directory):
    return read_jsonl(directory / "episodes.jsonl")


def append_truncated_row(directory):
    with (directory / "episodes.jsonl").open("a") as file:
        file.write('{"suite": "obj')


def test_demo_runs_each_suite_in_each_mode_without_other_extras(tmp_path):
    result = run_script_without(["sam2", "aiohttp", "tensorboard", "dvla.training"], "eval_sim.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (directory,) = (tmp_path / "runs").iterdir()
    assert f"{directory.name}/videos" in result.stdout
    assert "not zero-shot" in result.stdout
    rows = read_rows(directory)
    assert [row["mode"] for row in rows] == ["li", "vli", "vi"] * 3
    assert [row["suite"] for row in rows[::3]] == ["spatial", "goal", "object-full-shuffle"]
    assert [(row["success"], row["grasped"]) for row in rows] == [(True, row["target"]) for row in rows]
    outlined_roles = [list_outlined_roles(directory / row["video"]) for row in rows[6:]]
    assert outlined_roles == [[], ["target"], ["target", "goal"]]


def test_killed_evaluation_resumes(tmp_path):
    flags = [*COMMON_FLAGS, "--suite", "object", "--trials", 2, "--draft", "--workers", 1, "--out", tmp_path]
    process = start_script("eval_sim.py", *flags)
    try:
        wait_until(lambda: read_rows(tmp_path) or process.poll() is not None, 600)
    finally:
        process.kill()
        _, stderr = process.communicate()  # The worker shares this pipe, so it has exited too.
    rows_before = read_rows(tmp_path)
    assert len(rows_before) == 1, stderr
    append_truncated_row(tmp_path)
    evaluate_in_process(*flags)
    rows = read_rows(tmp_path)
    assert rows[:1] == rows_before
    assert [(row["trial"], row["success"], row["error"]) for row in rows] == [(0, True, None), (1, True, None)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["episodes.jsonl", "evaluation.json"]


def list_workers(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_run_recovers_from_worker_death_and_kill_and_equals_its_shards(tmp_path):
    flags = [*COMMON_FLAGS, "--suite", "object-target-swap", "--trials", 3, "--draft"]
    directory = tmp_path / "unsharded"
    process = start_script("eval_sim.py", *flags, "--workers", 1, "--out", directory)
    wait_until(lambda: read_rows(directory))
    list_workers(process)[0].kill()
    wait_until(lambda: len(read_rows(directory)) == 2)
    workers = list_workers(process)
    process.kill()
    _, surviving_workers = psutil.wait_procs(workers, 10)
    assert not surviving_workers or workers[0].status() == psutil.STATUS_ZOMBIE
    (error_row,) = read_jsonl(directory / "errors.jsonl")
    assert "worker died" in error_row["error"]
    assert error_row["success"] is None

    append_truncated_row(directory)
    assert run_script("eval_sim.py", *flags, "--out", directory).returncode == 0
    rows = read_rows(directory)
    assert [(row["trial"], row["error"]) for row in rows] == [(0, None), (1, None), (2, None)]

    sharded_directory = tmp_path / "sharded"
    torchrun_variables = {"TORCHELASTIC_RUN_ID": "a", "RANK": "1", "WORLD_SIZE": "2"}
    shard_processes = [
        start_script("eval_sim.py", *flags, "--workers", 1, "--shards", 2, "--shard", 0, "--out", sharded_directory),
        start_script("eval_sim.py", *flags, "--out", sharded_directory, **torchrun_variables),
    ]
    assert [shard_process.wait() for shard_process in shard_processes] == [0, 0]
    assert read_rows(sharded_directory / "shard-0") == [rows[0], rows[2]]  # The rows include the end state's hash.
    assert read_rows(sharded_directory / "shard-1") == [rows[1]]
    assert "seed was 0, is now 1" in get_error_line(run_script("eval_sim.py", *flags, "--seed", 1, "--out", directory))


def test_shared_batched_policy_follows_wrong_mask(tmp_path):
    flags = [*COMMON_FLAGS, "--suite", "object", "--masks", "wrong", "--trials", 2, "--out", tmp_path]
    evaluate_in_process(*flags, "--workers", 2, "--batch-size", 2)
    rows = read_rows(tmp_path)
    assert len(rows) == 2
    for row in rows:
        assert row["wrong_mask"]
        assert row["grasped"] == row["target"] != "salad_dressing_1"
    get_tiny_policy("mp-late").save(tmp_path / "other")
    with pytest.raises(UserError, match="policy was"):
        evaluate_in_process(*flags, "--policy", tmp_path / "other")


def test_stored_fingerprint_is_that_of_loaded_weights(tmp_path):
    config = EvaluationConfig(policy=str(tmp_path))
    get_tiny_policy("mp-late").save(tmp_path)
    expected_fingerprint = storage.compute_fingerprint(tmp_path)
    policy = eval_sim.load_policy(config)
    get_tiny_policy("vp-bbox").save(tmp_path)
    settings = runner.build_settings(config, policy.metadata, eval_sim.configure_runtime(config, policy))
    assert settings["policy"] == expected_fingerprint != storage.compute_fingerprint(tmp_path)


def exit_process(spec, send_request):
    os._exit(3)


def test_rollout_that_always_crashes_is_unfinished_and_not_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_ROLLOUT_ATTEMPTS", 2)
    errors_path = tmp_path / "errors.jsonl"
    (row,) = runner._run_with_retries(
        WorkerPool(exit_process), [RolloutSpec("object", 2, 0, "vi", True)], 1, errors_path
    )
    assert row["success"] is None
    assert "exit code 3" in row["error"]
    assert read_jsonl(errors_path) == [row, row]


def test_paper_suite_plans_one_row_of_paper_table(caplog):
    config = EvaluationConfig(suite=("paper",))
    assert len(plan_rollouts(config, get_tiny_policy("vp-bbox").metadata)) == 25 * (25 * 5 + 49 * 4)
    text_only_metadata = get_tiny_policy(None).metadata
    assert {spec.mode for spec in plan_rollouts(config, text_only_metadata)} == {"li"}
    assert "never trained on masks" in caplog.text
    with pytest.raises(UserError, match="never trained on masks"):
        plan_rollouts(replace(config, mode=("vi",)), text_only_metadata)


def test_missing_policy_is_reported_in_one_line(tmp_path):
    assert "no policy at nowhere" in get_error_line(run_script("eval_sim.py", "--policy", "nowhere", cwd=tmp_path))
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("flag", ["--seed", "--videos", "--video-every", "--workers", "--batch-size", "--shards"])
@pytest.mark.parametrize("value", [-1, 10**20])
def test_evaluation_flag_outside_its_range_is_rejected(flag, value):
    with pytest.raises(UserError, match=f"{flag} must be at least .*; got {value}"):
        evaluate_in_process(flag, value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 51}, "1 to 50"),
        ({"suite": ("spatial",), "tasks": (2,)}, "no task 2"),
        ({"shard": 1}, "both --shards"),
        ({"mask_noise": MaskNoise(drop=float("nan"))}, "0 to 1"),
    ],
)
def test_invalid_evaluation_config_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        EvaluationConfig(**options).validate()


def test_rows_are_readable_after_text_editor_saves_them(tmp_path):
    path = tmp_path / "rows"
    path.write_text("\ufeff" + json.dumps({"a": 1}) + '\r\n\r\n{"a": 2}', encoding="utf-8")
    assert read_jsonl(path, ["a"]) == [{"a": 1}, {"a": 2}]
    path.write_text('{"a": 1}\n{"a"\n{"a": 2}\n')
    with pytest.raises(UserError, match="line 2"):
        read_jsonl(path)
