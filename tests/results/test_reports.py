"""Reading, pooling and reporting stored evaluations and trials."""

import csv
import pkgutil
import shutil
import subprocess
import sys

import pytest
from support.common import DATA_DIRECTORY
from support.simulation import run_script_without

import dvla.results
from dvla import UserError
from dvla.embodiment import EMBODIMENTS
from dvla.instruction import MODES, ROLES
from dvla.policy_protocol import PolicyMetadata
from dvla.results import robot_report
from dvla.results.evaluation_schema import UNFINISHED_OUTCOME
from dvla.results.loading import merge_results
from dvla.results.simulation_report import SimulationReportConfig, build_report
from dvla.results.summary import EvaluationSummary
from dvla.results.tables import format_paper_table, format_summary
from dvla.sim.evaluation.config import EvaluationConfig
from dvla.sim.evaluation.planning import plan_rollouts
from dvla.utils.file_io import read_jsonl, write_json, write_jsonl

SETTINGS = {
    "version": 1,
    "policy": "abc",
    "tokenizer": None,
    "simulator": {"mujoco": "3.3.2"},
    "seed": 0,
    "shards": 1,
    "arithmetic": "cpu float32",
    "mask_noise": {"shift": 0},
    "grounding": False,
    "draft": False,
    "name": "mine",
    "method": None,
    "trained_on": [],
}
NAN_ERROR = "FloatingPointError: the policy's actions are not finite; check the state's units and the checkpoint"
TORCH_AND_SIMULATOR = ["torch", "mujoco", "robosuite", "libero", "dvla.sim"]


def write_run(directory, is_success=lambda spec: spec.masks, suite="paper", **settings):
    """Writes an evaluation of two trials of each task with masks on and off, and returns `directory`."""
    metadata = PolicyMetadata(EMBODIMENTS["libero"], noise_shape=(4, 8), modes=MODES, roles=ROLES)
    rows = []
    for spec in plan_rollouts(EvaluationConfig(suite=(suite,), masks="both", trials=2), metadata):
        success = bool(is_success(spec))
        outcome = {"success": success, "failure": None if success else "dropped", "slot": "A", "error": None}
        rows.append(spec._asdict() | UNFINISHED_OUTCOME | outcome)
    write_jsonl(directory / "episodes.jsonl", rows)
    write_json(directory / "evaluation.json", SETTINGS | {"planned": len(rows)} | settings)
    return directory


def summarize_run(directory):
    (results,) = merge_results([directory])
    return EvaluationSummary(results)


@pytest.fixture
def trials_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "release-0.1.0/trials", tmp_path / "trials")


def test_paper_table_averages_suites_and_not_rollouts(tmp_path):
    def is_success(spec):
        if spec.mode == "li":
            return spec.suite == "goal"
        return spec.masks or (spec.suite, spec.task) == ("spatial-zs", 4)

    summary = summarize_run(write_run(tmp_path, is_success))
    lines = format_paper_table([summary]).splitlines()
    assert " ".join(lines[2].split()) == "mine 33.3 100.0 100.0 77.8 +100.0 +100.0 +100.0 +100.0 +88.9 +88.9"
    assert lines[-1].split()[:5] == ["the", "paper's", "2S", "VP-BBox", "94.0"]
    differences = [row.metrics.difference.value for row in summary.summarize_suites() if row.subset == "without task 4"]
    assert differences == pytest.approx([100, 100])


def test_errors_are_excluded_and_incomplete_cells_are_marked(tmp_path):
    path = write_run(tmp_path, suite="goal") / "episodes.jsonl"
    rows = read_jsonl(path)
    write_jsonl(path, [rows[0], rows[1] | UNFINISHED_OUTCOME | {"error": "crash"}, *rows[2:-1]])
    summary = summarize_run(tmp_path)
    text = format_summary(summary)
    assert text.splitlines()[3].split()[:4] == ["goal", "VLI", "11", "100.0"]
    assert "1 rollouts ended in an error outside the policy" in text
    assert "59 of 60" in text
    table_cells = format_paper_table([summary]).splitlines()[2].split()[1:]
    assert table_cells == ["0.0*", "100.0*", "100.0*", "66.7*", "+100.0*", "+100.0*", "-", "-", "-", "-"]


@pytest.mark.parametrize(
    ("outcome", "is_failure"),
    [
        ({"success": False, "failure": "policy error", "policy_error": NAN_ERROR, "error": None}, True),
        ({"policy_error": None, "error": "ValueError: raised by the simulator"}, False),
        # Release 0.1.0's rows have no policy_error field.
        ({"error": NAN_ERROR}, True),
        ({"error": "ValueError: the prompt is too long"}, True),
        ({"error": "a worker died with exit code -9"}, False),
        ({"error": "OSError: [Errno 28] No space left on device"}, False),
        ({"error": "RuntimeError: no layout of put_the_bowl stayed in place in 50 attempts"}, False),
    ],
)
def test_policy_errors_count_as_failures(tmp_path, outcome, is_failure):
    path = write_run(tmp_path, lambda spec: True, "goal") / "episodes.jsonl"
    first_row, *other_rows = read_jsonl(path)
    write_jsonl(path, [first_row | UNFINISHED_OUTCOME | outcome, *other_rows])
    summary = summarize_run(tmp_path)
    rate = next(summary.summarize_suites()).metrics.success_rate
    assert (rate.scene_count, rate.value) == pytest.approx((12, 100 * 11 / 12) if is_failure else (11, 100))
    assert ("1 policy error" in format_summary(summary)) == is_failure
    assert bool(summary.results.errors) != is_failure


def test_stored_policy_error_is_not_counted_as_wrong_mask_grasp(tmp_path):
    path = write_run(tmp_path, suite="goal") / "episodes.jsonl"
    write_jsonl(path, [read_jsonl(path)[1] | UNFINISHED_OUTCOME | {"wrong_mask": True, "error": NAN_ERROR}])
    (row,) = summarize_run(tmp_path).summarize_suites()
    rate = row.metrics.wrong_mask_grasp_rate
    assert (rate.scene_count, rate.value) == (1, 0)


@pytest.mark.parametrize("change", [{"success": "false"}, {"task": "1"}, {"task": 99}, {"suite": "Goal"}, {"masks": 1}])
def test_row_with_invalid_value_is_rejected(tmp_path, change):
    path = write_run(tmp_path, suite="goal") / "episodes.jsonl"
    rows = read_jsonl(path)
    rows[1] |= change
    write_jsonl(path, rows)
    with pytest.raises(UserError, match=r"row 2 of .*episodes\.jsonl"):
        merge_results([tmp_path])


@pytest.mark.parametrize(
    ("field", "value"), [("outcome", "Success"), ("policy", "0"), ("task", "squares"), ("mode", "vi")]
)
def test_trial_with_invalid_value_is_rejected(trials_directory, field, value):
    path = trials_directory / "trials.jsonl"
    rows = read_jsonl(path)
    rows[1][field] = value
    write_jsonl(path, rows)
    with pytest.raises(UserError, match=rf"row 2 of .*trials\.jsonl .*{field}"):
        robot_report.build_report(trials_directory, unblind=True)


def test_trial_report_never_replaces_user_file(trials_directory):
    path = trials_directory / "report.csv"
    path.write_text("day,operator\n")
    with pytest.raises(FileExistsError, match=r"report\.csv exists"):
        robot_report.build_report(trials_directory, unblind=True)
    assert path.read_text() == "day,operator\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [("x.csv", "policy,suite\nmine,goal\n"), ("x.csv", ""), ("x.html", "<!doctype html><title>Thesis</title>")],
)
def test_report_never_replaces_user_file(tmp_path, name, content):
    run_directory = write_run(tmp_path / "run", suite="goal")
    (tmp_path / name).write_text(content)
    with pytest.raises(FileExistsError, match=f"{name} exists"):
        build_report(SimulationReportConfig((run_directory,), out=tmp_path / "x.html"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", name]
    assert (tmp_path / name).read_text() == content


def test_report_replaces_earlier_report_unless_user_added_column(tmp_path):
    config = SimulationReportConfig((write_run(tmp_path / "run", suite="goal"),), out=tmp_path / "x.html")
    build_report(config)
    path = tmp_path / "x.csv"
    expected = path.read_bytes()
    path.write_bytes(expected.replace(b",policy_error", b""))  # Release 0.1.0's header.
    build_report(config)
    assert path.read_bytes() == expected
    path.write_bytes(expected.replace(b",policy_error", b",policy_error,my notes"))
    with pytest.raises(FileExistsError):
        build_report(config)


def test_control_with_more_rollouts_shows_its_own_count(tmp_path):
    path = write_run(tmp_path, suite="goal") / "episodes.jsonl"
    write_jsonl(path, [row for row in read_jsonl(path) if row["trial"] == 0 or not row["masks"]])
    line = format_summary(summarize_run(tmp_path)).splitlines()[3]
    assert line.split()[:9] == ["goal", "VLI", "6", "100.0", "61", "to", "100", "0.0", "(n=12)"]


def test_runs_with_equal_settings_are_pooled(tmp_path):
    goal_run = write_run(tmp_path / "a", suite="goal")
    spatial_run = write_run(tmp_path / "b", suite="spatial", name="moved")
    (results,) = merge_results([goal_run, goal_run, spatial_run])
    assert len(results.finished_rows) == (6 + 9) * 2 * 5  # Tasks, trials, and pairs of a mode and a mask condition.


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ({"policy": "x"}, [], "differ in their weights"),
        ({"seed": 1}, [], "differ in their seed"),
        ({"simulator": {}}, [], "differ in their simulator"),
        ({"simulator": {}}, ["one", "two"], "differ in their simulator"),
        ({"draft": True}, ["one", "one"], "differ in their draft"),
    ],
)
def test_runs_with_different_settings_are_not_pooled(tmp_path, change, names, message):
    directories = [write_run(tmp_path / "a", suite="goal"), write_run(tmp_path / "b", suite="object", **change)]
    with pytest.raises(UserError, match=message):
        merge_results(directories, names)


def test_runs_with_conflicting_outcomes_are_not_pooled(tmp_path):
    directories = [write_run(tmp_path / "a", suite="goal"), write_run(tmp_path / "b", lambda spec: False, "goal")]
    with pytest.raises(UserError, match="another outcome"):
        merge_results(directories)


def test_default_names_identify_policy_and_condition(tmp_path):
    directories = [
        write_run(tmp_path / "a", suite="goal"),
        write_run(tmp_path / "b", policy="x", name="yours"),
        write_run(tmp_path / "c", mask_noise={"shift": 4}),
        write_run(tmp_path / "d", draft=True),
    ]
    names = [results.name for results in merge_results(directories)]
    assert names == ["mine", "yours", "mine (mask shift 4)", "mine (draft)"]


def test_report_command_escapes_names_and_needs_no_torch_or_simulator(tmp_path):
    name = "=1+1 <script>alert(1)</script> $\\x$"
    run_directory = write_run(tmp_path / "a", name=name)
    page_path = tmp_path / "r.html"
    result = run_script_without(TORCH_AND_SIMULATOR, "eval_sim.py", "report", run_directory, "--out", page_path)
    assert name in result.stdout, result.stderr
    page = page_path.read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script" in page
    assert 'src="data:image/svg' in page
    assert "http" not in page[:2000]
    assert "The paper's figures" in page
    assert "put the wine bottle on the rack" in page
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["policy"] for row in rows} == {f"'{name}"}
    expected_cells = {"mode": "vli", "sr": "100.0", "sr_masks_off": "0.0", "delta_sr_n": "50", "paired": "True"}
    assert {column: rows[1][column] for column in expected_cells} == expected_cells


def test_no_results_module_imports_torch_or_simulator():
    modules = [module.name for module in pkgutil.iter_modules(dvla.results.__path__, "dvla.results.")]
    code = f"import sys, {', '.join(modules)}; print(sorted(sys.modules.keys() & {TORCH_AND_SIMULATOR}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
