"""The executors for one machine: in this process, in worker processes, or in both."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from typing import Protocol

import torch

from epsbench.core.errors import format_exception
from epsbench.execution.cpu_budget import choose_extra_worker_count
from epsbench.execution.environment import JobEnvironment, PassCounts
from epsbench.execution.worker import JobStatus, WorkerConfig, estimate_pass_counts, run_job
from epsbench.execution.worker_process import WorkerProcess
from epsbench.planning.jobs import Job

log = logging.getLogger(__name__)


class JobListener(Protocol):
    """Receives the events of jobs, possibly from several threads."""

    def on_start(self, job: Job) -> None: ...

    def on_progress(self, job: Job, fraction: float) -> None:
        """Called when a further `fraction` of `job` is complete."""

    def on_finish(self, job: Job, status: JobStatus) -> None: ...


class Executor(Protocol):
    def run(self, jobs: Sequence[Job], listener: JobListener) -> None:
        """Run `jobs`, and return when `listener` has received the status of each."""

    def close(self) -> None: ...


class InlineExecutor:
    def __init__(self, environment: JobEnvironment) -> None:
        self._environment = environment

    def run(self, jobs: Sequence[Job], listener: JobListener) -> None:
        _run_inline(jobs, self._environment, estimate_pass_counts(jobs), listener)

    def close(self) -> None:
        pass


class ProcessExecutor:
    """Runs jobs in `worker_count` processes, which are assigned to `devices` in turn and share this one's threads."""

    def __init__(self, config: WorkerConfig, devices: Sequence[torch.device], worker_count: int) -> None:
        thread_count = max(1, torch.get_num_threads() // worker_count)
        self._workers = [
            WorkerProcess(config, devices[index % len(devices)], thread_count) for index in range(worker_count)
        ]

    def run(self, jobs: Sequence[Job], listener: JobListener) -> None:
        queue, pass_counts = _make_queue(jobs), estimate_pass_counts(jobs, len(self._workers))
        idle_workers = self._workers[::-1]
        running: dict[Future[JobStatus], tuple[Job, WorkerProcess]] = {}
        while queue or running:
            while queue and idle_workers:
                job, worker = queue.popleft(), idle_workers.pop()
                listener.on_start(job)
                running[worker.submit_job(job, pass_counts)] = job, worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, worker = running.pop(future)
                idle_workers.append(worker)
                listener.on_finish(job, worker.wait_for_status(future))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class HybridExecutor:
    """Runs jobs in this process and, if they repay the start-up, in single-threaded workers on the other cores.

    A worker takes a job only once it has started, so the run never waits for a start-up.
    """

    def __init__(self, environment: JobEnvironment, config: WorkerConfig, core_count: int) -> None:
        self._environment, self._config, self._core_count = environment, config, core_count
        self._workers: list[WorkerProcess] = []

    def run(self, jobs: Sequence[Job], listener: JobListener) -> None:
        while len(self._workers) < choose_extra_worker_count(jobs, self._core_count):
            self._workers.append(WorkerProcess(self._config, self._environment.device, thread_count=1))
        queue = _make_queue(jobs) if self._workers else deque(jobs)
        pass_counts = estimate_pass_counts(jobs, len(self._workers) + 1)
        # A dispatcher holds its lock while it has jobs, but not while its worker starts.
        busy_locks = [threading.Lock() for _ in self._workers]

        def dispatch_jobs(worker: WorkerProcess, busy_lock: threading.Lock) -> None:
            try:
                worker.start().result()
            except Exception as error:
                log.info("continuing without a worker that did not start: %s", format_exception(error))
                return
            with busy_lock:
                for job in _drain_queue(queue):
                    try:
                        listener.on_start(job)
                        status = worker.wait_for_status(worker.submit_job(job, pass_counts))
                    except Exception as error:
                        status = JobStatus(format_exception(error))
                    if not is_interrupted.is_set():
                        listener.on_finish(job, status)

        is_interrupted = threading.Event()
        try:
            for arguments in zip(self._workers, busy_locks, strict=True):
                threading.Thread(target=dispatch_jobs, args=arguments, daemon=True).start()
            _run_inline(_drain_queue(queue), self._environment, pass_counts, listener)
            for lock in busy_locks:
                with lock:
                    pass
        except BaseException:
            is_interrupted.set()
            queue.clear()
            raise

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _run_inline(
    jobs: Iterable[Job], environment: JobEnvironment, pass_counts: PassCounts, listener: JobListener
) -> None:
    for job in jobs:
        listener.on_start(job)
        listener.on_finish(job, run_job(job, lambda: environment, pass_counts, partial(listener.on_progress, job)))


def _make_queue(jobs: Sequence[Job]) -> deque[Job]:
    """Return `jobs` with the longest first, which minimizes the time that processes are idle at the end."""
    return deque(sorted(jobs, key=lambda job: -job.pass_count))


def _drain_queue(queue: deque[Job]) -> Iterator[Job]:
    """Remove and yield jobs until `queue`, which other threads may drain too, is empty."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()
