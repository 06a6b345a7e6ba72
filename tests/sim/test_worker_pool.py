"""The order of results, and the errors, of `map_in_workers`. test_evaluation.py covers retries and batching."""

import os

import pytest
from support.common import wait_until

from dvla.errors import UserError
from dvla.sim.worker_pool import WorkerDiedError, map_in_workers


def finish_in_reverse_order(job):
    """Job 0 ends only after job 2 has started in the other worker, and so after job 1 has ended. Job 2 raises."""
    index, marker_path = job
    if index == 0:
        wait_until(marker_path.exists)
    if index == 2:
        marker_path.touch()
        raise UserError("job 2 is invalid")
    return index


def test_results_and_errors_arrive_in_submission_order(tmp_path):
    results = map_in_workers(finish_in_reverse_order, [(index, tmp_path / "marker") for index in range(3)], 2)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(UserError) as raised:
        next(results)
    assert str(raised.value) == "job 2 is invalid"
    assert "finish_in_reverse_order" in raised.value.__notes__[0]  # The worker's traceback.


def test_worker_death_suggests_fewer_workers():
    with pytest.raises(WorkerDiedError, match=r"exit code 3.*fewer --workers"):
        list(map_in_workers(os._exit, [3], 1))
