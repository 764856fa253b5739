"""A worker process that runs one job at a time, and exits with its parent."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial

import torch

from epsbench.execution.environment import PassCounts
from epsbench.execution.process_group import GroupMember
from epsbench.execution.worker import JobStatus, WorkerConfig, run_job
from epsbench.planning.jobs import Job


class WorkerProcess:
    """Runs jobs on `device` with `thread_count` threads. The process starts on first use, and again after a crash.

    Each worker has a process pool of its own, because a process that crashes fails all the jobs of its pool.
    """

    def __init__(self, config: WorkerConfig, device: torch.device, thread_count: int) -> None:
        self._config, self._device, self._thread_count = config, device, thread_count
        self._pool: ProcessPoolExecutor | None = None
        self._worker_pipe, self._parent_pipe = multiprocessing.Pipe(duplex=False)
        self._lock = threading.Lock()

    def start(self) -> Future[None]:
        """Start the process. The future completes when it has imported its modules and opened the data."""
        with self._lock:
            return self._get_pool().submit(_prepare_worker, self._config, self._device)

    def submit_job(self, job: Job, pass_counts: PassCounts, member: GroupMember | None = None) -> Future[JobStatus]:
        with self._lock:
            return self._get_pool().submit(_run_in_worker, job, self._config, self._device, pass_counts, member)

    def wait_for_status(self, future: Future[JobStatus]) -> JobStatus:
        """Return the result of a `future` from `submit_job`, or a failure if the process died."""
        try:
            return future.result()
        except BrokenProcessPool:
            self._stop_pool()
            return JobStatus("the worker process died: it crashed or was killed, possibly for lack of memory")

    def close(self) -> None:
        """Stop the process at once, even if it is starting or running a job. No later job is accepted."""
        with self._lock:
            self._parent_pipe.close()
        self._stop_pool()

    def _stop_pool(self) -> None:
        with self._lock:
            pool, self._pool = self._pool, None
        if pool:
            # `ProcessPoolExecutor.kill_workers` does this from Python 3.14.
            for process in list(pool._processes.values()):
                process.kill()
            pool.shutdown()

    def _get_pool(self) -> ProcessPoolExecutor:
        if self._parent_pipe.closed:
            raise BrokenProcessPool("the worker is closed")
        if self._pool is None:
            context, arguments = multiprocessing.get_context("spawn"), (self._thread_count, self._worker_pipe)
            self._pool = ProcessPoolExecutor(1, context, _initialize_worker, arguments)
        return self._pool


def _initialize_worker(thread_count: int, pipe: multiprocessing.connection.Connection) -> None:
    """Make the worker exit when its parent closes the other end of `pipe` or dies, so that it is never an orphan."""
    torch.set_num_threads(thread_count)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        multiprocessing.connection.wait([pipe])
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()


_get_worker_environment = cache(WorkerConfig.build_environment)


def _prepare_worker(config: WorkerConfig, device: torch.device) -> None:
    _get_worker_environment(config, device)


def _run_in_worker(
    job: Job, config: WorkerConfig, device: torch.device, pass_counts: PassCounts, member: GroupMember | None
) -> JobStatus:
    return run_job(job, partial(_get_worker_environment, config, device), pass_counts, member=member)
