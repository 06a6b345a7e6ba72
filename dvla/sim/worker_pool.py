"""The process pool of evaluation and of demonstrations.

Each worker keeps its simulator between jobs, is replaced if it dies, and can send requests to the main process, which
handles them in batches. Messages from a worker are (kind, payload), and it blocks until the response.
"""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Literal

import torch

type RequestFn = Callable[[Any], Any]  # Sends a request to the main process, and returns or raises the response.

BATCH_TIMEOUT_S = 0.05  # How long an incomplete batch waits for another request.
WORKER_MEMORY_BYTES = 4 << 30


class WorkerDiedError(ChildProcessError):
    """A worker process exited during a job."""


def get_default_worker_count() -> int:
    """Returns the number of cores, limited by the memory, and divided among the local ranks of torchrun."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    worker_count = min(core_count, memory_bytes // WORKER_MEMORY_BYTES)
    return max(1, worker_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _initialize_worker() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The main process reports an interruption.
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Software OpenGL renders in this worker's own thread.
    torch.set_num_threads(1)


def _make_picklable(error: Exception) -> Exception:
    """Returns a copy of `error`, or a RuntimeError if it cannot be pickled, with the traceback as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a worker process:\n{''.join(traceback.format_exception(error))}")
    return copy


def _send_message(connection: Connection, kind: Literal["started", "request", "result"], payload: Any = None) -> Any:
    connection.send((kind, payload))
    response = connection.recv()
    if isinstance(response, Exception):
        raise response
    return response


def _run_worker(connection: Connection) -> None:
    _initialize_worker()
    send_request = partial(_send_message, connection, "request")
    with suppress(EOFError, ConnectionError):
        run_job, job = _send_message(connection, "started")
        while True:
            try:
                result = run_job(job, send_request)
            except Exception as error:
                result = _make_picklable(error)
            job = _send_message(connection, "result", result)


class WorkerPool[Job]:
    """Runs jobs in single-threaded worker processes, each with its own OpenGL context.

    Args:
        run_job: Called in a worker with a job and a RequestFn. It is pickled once for each worker.
        get_affinity: Returns a key for a job. A worker prefers a job with the same key as its previous one.
        handle_batch: Called in the main process with a list of requests. Returns a response for each.
        batch_size: The maximum number of requests in one call of `handle_batch`.
    """

    def __init__(
        self,
        run_job: Callable[[Job, RequestFn], Any],
        get_affinity: Callable[[Job], Hashable] = lambda job: None,
        handle_batch: Callable[[list[Any]], Iterable[Any]] = list,
        batch_size: int = 1,
    ) -> None:
        self._run_job = run_job
        self._get_affinity = get_affinity
        self._handle_batch = handle_batch
        self._batch_size = batch_size
        self._queues: dict[Hashable, deque[Job]] = {}  # By affinity. None of them is empty.
        # By the connection to each worker.
        self._processes: dict[Any, BaseProcess] = {}
        self._running_jobs: dict[Any, Job] = {}
        self._pending_requests: dict[Any, Any] = {}

    def submit_job(self, job: Job) -> None:
        """Queues `job`. Jobs with the same affinity start in the order of submission."""
        self._queues.setdefault(self._get_affinity(job), deque()).append(job)

    def run_jobs(self, worker_count: int) -> Generator[tuple[Job, Any]]:
        """Yields (job, its result or exception) as each job ends. The caller may submit jobs meanwhile.

        Closing the generator terminates the workers.
        """
        try:
            while self._queues or self._running_jobs:
                while self._queues and len(self._running_jobs) < worker_count:
                    self._spawn_worker()
                timeout_s = BATCH_TIMEOUT_S if self._pending_requests else None
                ready_connections = wait(list(self._running_jobs), timeout_s)
                for connection in ready_connections:
                    if completion := self._receive_message(connection):
                        yield completion
                self._handle_requests(has_timed_out=not ready_connections)
        finally:
            for connection in list(self._processes):
                self._terminate_worker(connection)

    def _pop_job(self, affinity: Hashable = None) -> Job:
        """Returns the next job with `affinity`, or else one with the affinity that has the fewest running jobs."""
        if affinity not in self._queues:
            running_counts = Counter(map(self._get_affinity, self._running_jobs.values()))
            affinity = min(self._queues, key=lambda key: running_counts[key])
        job = self._queues[affinity].popleft()
        if not self._queues[affinity]:
            del self._queues[affinity]
        return job

    def _spawn_worker(self) -> None:
        context = multiprocessing.get_context("spawn")
        connection, worker_connection = context.Pipe()
        process = context.Process(target=_run_worker, args=(worker_connection,))
        process.start()
        worker_connection.close()
        self._processes[connection] = process
        self._running_jobs[connection] = self._pop_job()

    def _terminate_worker(self, connection: Any) -> int | None:
        """Kills the worker if it is still running, and returns its exit code."""
        process = self._processes.pop(connection)
        process.kill()
        process.join()
        connection.close()
        return process.exitcode

    def _send_response(self, connection: Any, response: Any) -> None:
        with suppress(ConnectionError):  # The next read detects that the worker has died.
            connection.send(response)

    def _receive_message(self, connection: Any) -> tuple[Job, Any] | None:
        """Handles one message of a worker. Returns (job, its result or exception) if the worker's job has ended."""
        try:
            kind, payload = connection.recv()
        except (EOFError, OSError):
            self._pending_requests.pop(connection, None)
            exit_code = self._terminate_worker(connection)
            return self._running_jobs.pop(connection), WorkerDiedError(f"a worker died with exit code {exit_code}")
        if kind == "started":
            self._send_response(connection, (self._run_job, self._running_jobs[connection]))
            return None
        if kind == "request":
            self._pending_requests[connection] = payload
            return None
        job = self._running_jobs.pop(connection)
        # An exception may have left the worker's simulator in an invalid state, so that worker is replaced.
        if self._queues and not isinstance(payload, Exception):
            self._running_jobs[connection] = self._pop_job(self._get_affinity(job))
            self._send_response(connection, self._running_jobs[connection])
        else:
            self._terminate_worker(connection)
        return job, payload

    def _handle_requests(self, has_timed_out: bool) -> None:
        """Responds to each complete batch of requests, and also to an incomplete one if `has_timed_out`."""
        complete_size = min(self._batch_size, len(self._running_jobs))
        while self._pending_requests and (has_timed_out or len(self._pending_requests) >= complete_size):
            connections = list(self._pending_requests)[: self._batch_size]
            requests = [self._pending_requests.pop(connection) for connection in connections]
            for connection, response in zip(connections, self._handle_batch(requests), strict=True):
                self._send_response(connection, response)


def _run_indexed_job(function: Callable[[Any], Any], job: tuple[int, Any], send_request: RequestFn) -> Any:
    _, argument = job
    return function(argument)


def map_in_workers[Argument, Result](
    function: Callable[[Argument], Result], arguments: Iterable[Argument], worker_count: int
) -> Generator[Result]:
    """Yields `function(argument)` for each of `arguments` in order, computed in a WorkerPool.

    An exception is raised in place of its result. Closing the generator terminates the workers.
    """
    pool = WorkerPool[tuple[int, Argument]](partial(_run_indexed_job, function))
    for job in enumerate(arguments):
        pool.submit_job(job)
    buffered_results = {}
    next_index = 0
    with closing(pool.run_jobs(worker_count)) as completions:
        for (index, _), result in completions:
            buffered_results[index] = result
            while next_index in buffered_results:
                next_result = buffered_results.pop(next_index)
                if isinstance(next_result, WorkerDiedError):
                    raise WorkerDiedError(f"{next_result}, perhaps for lack of memory; resume with fewer --workers")
                if isinstance(next_result, Exception):
                    raise next_result
                yield next_result
                next_index += 1
