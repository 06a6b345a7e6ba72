"""Runs the rollouts of an evaluation in worker processes, and stores a row for each."""

import hashlib
import json
import pickle
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from tqdm import tqdm

from dvla.data.video import encode_video
from dvla.grounding.sam2_weights import find_weights
from dvla.policy_protocol import PolicyMetadata, PolicyProtocol
from dvla.results.evaluation_schema import (
    ERRORS_FILENAME,
    REQUIRED_FIELDS,
    ROWS_FILENAME,
    SETTINGS_FILENAME,
    UNFINISHED_OUTCOME,
    VERSION,
    VIDEO_DIRECTORY,
    RolloutKey,
    Row,
)
from dvla.sim.evaluation.config import EvaluationConfig
from dvla.sim.evaluation.policy_errors import format_error
from dvla.sim.evaluation.rollout import RolloutOptions, RolloutSpec, run_rollout
from dvla.sim.evaluation.shared_policy import PolicyProxy, handle_requests
from dvla.sim.evaluation.simulated_user import load_tracker
from dvla.sim.libero.bootstrap import PINNED_VERSIONS
from dvla.sim.libero.environment import CONTROL_HZ
from dvla.sim.worker_pool import RequestFn, WorkerDiedError, WorkerPool
from dvla.utils.file_io import append_jsonl, atomic_write, compute_sha256, read_jsonl, write_jsonl
from dvla.utils.output_directory import lock_output_directory

MAX_ROLLOUT_ATTEMPTS = 3


@dataclass(frozen=True)
class PolicyRuntime:
    """How a policy runs, which PolicyProtocol does not expose.

    Attributes:
        device: The torch device of the policy, and of SAM 2 in each worker.
        precision: The device type and the dtype, such as "cpu float32". It is stored with the results.
        tokenizer_sha256: The hash of a tokenizer that was supplied separately, or None. It is stored too.
        worker_count: The number of simulator processes.
        batch_size: The number of observations in each call of the policy that the workers share.
        create_policy: If given, each worker calls this picklable function and runs its own copy of the policy.
    """

    device: str
    precision: str
    tokenizer_sha256: str | None
    worker_count: int
    batch_size: int
    create_policy: Callable[[], PolicyProtocol] | None


@dataclass
class RolloutWorker:
    """The function that runs rollouts in a worker process. It keeps the worker's copy of the policy between them.

    Attributes:
        pickled_factory: `PolicyRuntime.create_policy`, or None. It is pickled in advance, because multiprocessing's
            own pickler would move its tensors to shared memory.
    """

    config: EvaluationConfig
    output_directory: Path
    metadata: PolicyMetadata
    tracker_device: str
    pickled_factory: bytes | None

    @cached_property
    def _local_policy(self) -> PolicyProtocol | None:
        if self.pickled_factory is None:
            return None
        create_policy: Callable[[], PolicyProtocol] = pickle.loads(self.pickled_factory)
        return create_policy()

    def _write_video(self, spec: RolloutSpec, frames: list[np.ndarray]) -> str:
        """Writes `frames`, with the last repeated for half a second. Returns the path within the output directory."""
        stem = f"{spec.suite}-task{spec.task}-trial{spec.trial}-{spec.mode}"
        if spec.wrong_mask:
            stem += "-wrong"
        elif spec.is_masks_off:
            stem += "-off"
        relative_path = f"{VIDEO_DIRECTORY}/{stem}.mp4"
        fps = max(round(CONTROL_HZ / self.config.video_every), 1)
        padding = [frames[-1]] * (fps // 2)
        with atomic_write(self.output_directory / relative_path) as temporary_path:
            temporary_path.write_bytes(encode_video(frames + padding, fps, is_preview=True))
        return relative_path

    def __call__(self, spec: RolloutSpec, send_request: RequestFn) -> Row:
        """Runs one rollout, and returns the outcome fields of its row."""
        config = self.config
        policy = self._local_policy or cast(PolicyProtocol, PolicyProxy(self.metadata, send_request))
        tracker = load_tracker(config.sam2, self.tracker_device) if config.grounding == "sam2" else None
        options = RolloutOptions(config.seed, config.mask_noise, tracker, config.draft)
        frames: list[np.ndarray] = []
        add_video_frame = frames.append if spec.trial < config.videos else None
        row = run_rollout(policy, spec, options, add_video_frame, config.video_every)
        return row | {"video": self._write_video(spec, frames) if frames else None}


def build_settings(config: EvaluationConfig, metadata: PolicyMetadata, runtime: PolicyRuntime) -> dict[str, Any]:
    """Returns everything that determines the rows. The default output directory depends on the order of the keys."""
    grounding: str | bool = False
    if config.grounding == "sam2":
        grounding = compute_sha256(find_weights(config.sam2))[:16]
    return {
        "version": VERSION,
        "policy": metadata.fingerprint,
        "tokenizer": runtime.tokenizer_sha256,
        "simulator": PINNED_VERSIONS,
        "arithmetic": runtime.precision,
        "seed": config.seed,
        "mask_noise": asdict(config.mask_noise),
        "grounding": grounding,
        "draft": config.draft,
        "suite": sorted(set(config.suite)),
        "mode": sorted(set(config.mode)),
        "masks": config.mask_control,
        "tasks": sorted(set(config.tasks)),
        "trials": config.trials,
        "shards": config.shard_count,
    }


def _resolve_output_directory(config: EvaluationConfig, settings: dict[str, Any]) -> Path:
    """Returns the directory for this shard's rows. Raises UserError if another shard has different `settings`."""
    settings_hash = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    run_directory = config.out or Path("runs") / f"eval-{settings_hash}"
    if config.shard_count == 1:
        return run_directory
    with lock_output_directory(run_directory, SETTINGS_FILENAME, settings, wait=True):
        return run_directory / f"shard-{config.shard_index}"


def _run_with_retries(
    pool: WorkerPool[RolloutSpec], rollouts: list[RolloutSpec], worker_count: int, errors_path: Path
) -> Generator[Row]:
    """Yields a row for each of `rollouts` as it ends.

    An error outside the policy is appended to `errors_path` and retried. After MAX_ROLLOUT_ATTEMPTS, the row is yielded
    as unfinished.
    """
    for spec in rollouts:
        pool.submit_job(spec)
    error_counts = Counter[RolloutSpec]()
    consecutive_error_count = 0
    with closing(pool.run_jobs(worker_count)) as completions:
        for spec, result in completions:
            if not isinstance(result, Exception):
                consecutive_error_count = 0
                yield spec._asdict() | result | {"error": None}
                continue
            message = str(result) if isinstance(result, WorkerDiedError) else format_error(result)
            row = spec._asdict() | UNFINISHED_OUTCOME | {"policy_error": None, "error": message}
            append_jsonl(errors_path, row)
            error_counts[spec] += 1
            if error_counts[spec] < MAX_ROLLOUT_ATTEMPTS:
                pool.submit_job(spec)
            else:
                yield row
            consecutive_error_count += 1
            if consecutive_error_count > MAX_ROLLOUT_ATTEMPTS * (worker_count + 1):
                raise OSError(
                    f"{consecutive_error_count} consecutive rollouts ended in errors ({message}); see {errors_path}"
                )


def run_evaluation(
    config: EvaluationConfig, policy: PolicyProtocol, runtime: PolicyRuntime, rollouts: list[RolloutSpec]
) -> Path:
    """Runs each of this shard's `rollouts` that has no finished row yet, and returns the directory of the rows."""
    metadata = policy.metadata
    settings = build_settings(config, metadata, runtime)
    directory = _resolve_output_directory(config, settings)
    pickled_factory = pickle.dumps(runtime.create_policy) if runtime.create_policy else None
    pool = WorkerPool[RolloutSpec](
        RolloutWorker(config, directory, metadata, runtime.device, pickled_factory),
        get_affinity=lambda spec: spec.definition,  # Building the scene of another task takes seconds.
        handle_batch=partial(handle_requests, policy, runtime.batch_size),
        batch_size=runtime.batch_size,
    )
    run_metadata = {
        "name": str(Path(config.policy)),
        "method": metadata.method,
        "trained_on": metadata.suites,
        "planned": len(rollouts),
    }
    rows_path = directory / ROWS_FILENAME
    with lock_output_directory(directory, SETTINGS_FILENAME, settings, run_metadata):
        stored_rows = read_jsonl(rows_path, REQUIRED_FIELDS)
        rows = {RolloutKey.from_row(row): row for row in stored_rows if row["error"] is None}
        write_jsonl(rows_path, rows.values())  # Removes the unfinished rows, which run again.
        remaining_rollouts = [spec for spec in rollouts if spec not in rows]
        new_rows = _run_with_retries(pool, remaining_rollouts, runtime.worker_count, directory / ERRORS_FILENAME)
        with closing(new_rows):
            for row in tqdm(new_rows, "evaluating", len(rollouts), initial=len(rows), unit="rollout", smoothing=0):
                rows[RolloutKey.from_row(row)] = row
                append_jsonl(rows_path, row)
        write_jsonl(rows_path, (rows[spec] for spec in rollouts))  # In the planned order.
    return directory
