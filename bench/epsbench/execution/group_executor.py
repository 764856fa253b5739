"""The executor for trainings with `--world-size` on one machine."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path

import torch

from epsbench.execution.executors import Executor, JobListener
from epsbench.execution.process_group import GroupMember, choose_group_backend
from epsbench.execution.worker import JobStatus, WorkerConfig
from epsbench.execution.worker_process import WorkerProcess
from epsbench.planning.jobs import Job


class GroupExecutor:
    """Runs each job that needs several processes in a new group on `devices`, and passes the rest to `executor`."""

    def __init__(self, executor: Executor, config: WorkerConfig, devices: Sequence[torch.device]) -> None:
        self._executor, self._config, self._devices = executor, config, devices
        self._workers: list[WorkerProcess] = []

    def run(self, jobs: Sequence[Job], listener: JobListener) -> None:
        for job in jobs:
            if job.world_size > 1:
                listener.on_start(job)
                listener.on_finish(job, self._run_in_group(job))
        self._close_workers()
        self._executor.run([job for job in jobs if job.world_size == 1], listener)

    def close(self) -> None:
        self._close_workers()
        self._executor.close()

    def _run_in_group(self, job: Job) -> JobStatus:
        """Return the first failure of any rank, which stops the others, or else the status that all share."""
        devices, thread_count = self._devices[: job.world_size], max(1, torch.get_num_threads() // job.world_size)
        if len(self._workers) != job.world_size:
            self._close_workers()
            self._workers = [WorkerProcess(self._config, device, thread_count) for device in devices]
        with tempfile.TemporaryDirectory() as directory:
            backend, store_path = choose_group_backend(devices), Path(directory, "store")
            workers = {
                worker.submit_job(job, {}, GroupMember(rank, job.world_size, backend, store_path)): worker
                for rank, worker in enumerate(self._workers)
            }
            for future in as_completed(workers):
                status = workers[future].wait_for_status(future)
                if status.error:
                    break
            if status != JobStatus():  # The group is still open.
                self._close_workers()
        return status

    def _close_workers(self) -> None:
        while self._workers:
            self._workers.pop().close()
