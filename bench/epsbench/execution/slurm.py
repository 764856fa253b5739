"""The executor for Slurm, through submitit and a workspace on a shared file system."""

import pickle
import re
import shlex
import subprocess
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from epsbench.config.options import ExecutionOptions
from epsbench.core.errors import InputError
from epsbench.execution.executors import JobListener
from epsbench.execution.process_group import GroupMember
from epsbench.execution.worker import JobStatus, WorkerConfig, estimate_pass_counts, run_job
from epsbench.planning.jobs import Job
from epsbench.runtime.devices import parse_device

_DEFAULT_PARAMETERS = {"name": "epsbench", "timeout_min": 240, "cpus_per_task": 1}
_GENERIC_PARAMETERS = {"name", "timeout_min", "cpus_per_task", "gpus_per_node", "mem_gb", "nodes", "tasks_per_node"}
"""submitit takes all other parameters with the prefix `slurm_`."""
_FINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_RESULT_TIMEOUT_SECONDS = 60
"""How long a shared file system may take to show the result file of a completed job."""
_MAX_ARRAY_SIZE = 1000
"""Slurm's default limit on the size of a job array."""


def build_submitit_parameters(
    options: ExecutionOptions, world_size: int = 1, has_groups: bool = False
) -> dict[str, Any]:
    """Return the parameters of a job with `world_size` tasks: the defaults, overridden by `options.slurm`.

    If the run `has_groups`, the requested nodes and GPUs are those of a group, and any other job gets one of each.
    """
    parameters: dict[str, Any] = dict(_DEFAULT_PARAMETERS)
    task_count = world_size // options.slurm_parameters.get("nodes", 1) if world_size > 1 else 1
    if options.device[0].startswith("cuda") and not options.has_slurm_gpu_request:
        parameters["gpus_per_node"] = task_count
    if options.executor == "slurm" and options.workers:
        parameters["array_parallelism"] = options.workers
    parameters |= options.slurm_parameters
    # submitit takes these as lists: shell lines, and the words of srun's command line.
    for key, split in (("setup", str.splitlines), ("teardown", str.splitlines), ("srun_args", shlex.split)):
        if isinstance(parameters.get(key), str):
            parameters[key] = split(parameters[key])
    if world_size > 1:
        parameters["tasks_per_node"] = task_count
        parameters["srun_args"] = ["--kill-on-bad-exit=1", *parameters.get("srun_args", [])]
    elif has_groups:
        parameters |= {key: 1 for key in ("nodes", "gpus_per_node") if parameters.get(key)}
        if "gres" in parameters:
            parameters["gres"] = re.sub(r"(gpu(?::[^:,]+)?):\d+(?=,|$)", r"\1:1", parameters["gres"])
    return parameters


@dataclass(frozen=True)
class _Task:
    job: Job
    config: WorkerConfig
    device_name: str
    thread_count: int

    def __call__(self) -> JobStatus:
        torch.set_num_threads(self.thread_count)
        member, device_name = self._get_group_member() if self.job.world_size > 1 else (None, self.device_name)
        pass_counts = estimate_pass_counts([self.job])
        return run_job(
            self.job, lambda: self.config.build_environment(parse_device(device_name)), pass_counts, member=member
        )

    def _get_group_member(self) -> tuple[GroupMember, str]:
        """Return this task's membership and its device. Across nodes, export the address of the first."""
        from submitit import JobEnvironment
        from submitit.helpers import TorchDistributedEnvironment

        task, store_path = JobEnvironment(), None
        if task.cluster == "local":
            store_path = task.paths.folder / f"{task.job_id}_store"
        else:
            TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        uses_gpu = self.device_name != "cpu" and torch.cuda.is_available()
        member = GroupMember(task.global_rank, task.num_tasks, "nccl" if uses_gpu else "gloo", store_path)
        if not uses_gpu:
            return member, self.device_name
        # With gpus_per_task, each task sees only its own GPU.
        return member, f"cuda:{task.local_rank if torch.cuda.device_count() > 1 else 0}"

    def checkpoint(self) -> Any:
        """submitit calls this on preemption or timeout. The requeued task resumes from the workspace."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class SubmititExecutor:
    """Implements `--executor slurm`, and `--executor submitit`, which runs the same tasks in local processes."""

    def __init__(self, config: WorkerConfig, options: ExecutionOptions, world_sizes: Collection[int] = ()) -> None:
        self._config, self._device_name = config, options.device[0]
        self._uses_slurm = options.executor == "slurm"
        self._max_array_size = _MAX_ARRAY_SIZE if self._uses_slurm else options.workers or 1
        has_groups = max(world_sizes, default=1) > 1
        parameters = {size: build_submitit_parameters(options, size, has_groups) for size in {1, *world_sizes}}
        self._thread_count = int(str(parameters[1]["cpus_per_task"]))
        self._executors = {size: self._create_executor(each) for size, each in parameters.items()}
        self._pending: dict[Any, Job] = {}
        """The unfinished jobs, by submitit's handle."""

    def _create_executor(self, parameters: dict[str, Any]) -> Any:
        try:
            import submitit
        except ImportError:
            raise InputError('--executor needs the slurm extra: pip install ".[slurm]" in the clone') from None
        try:
            directory = self._config.workspace_directory.expanduser().resolve() / "cluster"
            executor = submitit.AutoExecutor(
                directory, "slurm" if self._uses_slurm else "local", slurm_max_num_timeout=100
            )
            executor.update_parameters(
                **{key if key in _GENERIC_PARAMETERS else f"slurm_{key}": value for key, value in parameters.items()}
            )
        except (RuntimeError, ValueError, NameError, AssertionError, TypeError) as error:
            raise InputError(
                f"cannot use the {'slurm' if self._uses_slurm else 'submitit'} executor: {error}"
            ) from None
        return executor

    def run(self, jobs: Sequence[Job], listener: JobListener) -> None:
        for world_size, executor in self._executors.items():
            self._run_arrays(executor, [job for job in jobs if job.world_size == world_size], listener)

    def _run_arrays(self, executor: Any, jobs: Sequence[Job], listener: JobListener) -> None:
        for start in range(0, len(jobs), self._max_array_size):
            job_array = jobs[start : start + self._max_array_size]
            tasks = [_Task(job, self._config, self._device_name, self._thread_count) for job in job_array]
            try:
                self._pending = dict(zip(executor.submit_array(tasks), job_array, strict=True))
            except RuntimeError as error:
                raise InputError(f"the scheduler rejected the jobs: {error}") from None
            for job in job_array:
                listener.on_start(job)
            start_time = time.monotonic()
            while self._pending:
                # The polling interval grows, to limit the load on the scheduler.
                time.sleep(min(30, 0.5 + (time.monotonic() - start_time) / 20))
                for handle in [each for each in self._pending if each.num_tasks > 1]:
                    if failure := _find_failure(_read_task_statuses(handle)):  # The other ranks wait for that one.
                        handle.cancel(check=False)
                        listener.on_finish(self._pending.pop(handle), failure)
                for handle, state in self._poll_finished_jobs():
                    listener.on_finish(self._pending.pop(handle), _read_status(handle, state))

    def close(self) -> None:
        """Cancel the unfinished jobs, so that Ctrl-C leaves none in the queue."""
        for handle in self._pending:
            handle.cancel(check=False)

    def _poll_finished_jobs(self) -> list[tuple[Any, str]]:
        """Return the handle and the final state of each pending job that has ended.

        This queries squeue. submitit queries sacct, which never reports a killed job on a cluster without accounting.
        """
        if not self._uses_slurm:
            return [(handle, handle.state) for handle in self._pending if handle.done()]
        command = ["squeue", "--me", "--array", "--states=all", "--noheader", "--format=%i %T"]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:  # The controller is busy. The jobs keep running, and the next poll retries.
            return []
        listed_states = dict(line.split(maxsplit=1) for line in process.stdout.splitlines())
        states = {handle: listed_states.get(handle.job_id, "COMPLETED") for handle in self._pending}
        return [(handle, state) for handle, state in states.items() if state in _FINAL_STATES]


def _read_status(handle: Any, state: str) -> JobStatus:
    """Return the status that the job `handle` wrote, or a failure if it ended in `state` without writing one."""
    deadline = time.monotonic() + (_RESULT_TIMEOUT_SECONDS if state == "COMPLETED" else 0)
    while len(statuses := _read_task_statuses(handle)) < handle.num_tasks:
        if time.monotonic() >= deadline:
            return _find_failure(statuses) or _make_missing_status(handle, state)
        time.sleep(1)
    return _find_failure(statuses) or statuses[0]


def _read_task_statuses(handle: Any) -> list[JobStatus]:
    """Return the statuses that the tasks of `handle` have written so far, the earliest first."""
    tasks = [handle.task(index) for index in range(handle.num_tasks)]
    paths = [task.paths.result_pickle for task in tasks if task.paths.result_pickle.exists()]
    results = (pickle.loads(path.read_bytes()) for path in sorted(paths, key=lambda path: path.stat().st_mtime))
    return [status if kind == "success" else _make_missing_status(handle, "FAILED") for kind, status in results]


def _find_failure(statuses: list[JobStatus]) -> JobStatus | None:
    return next((status for status in statuses if status.error), None)


def _make_missing_status(handle: Any, state: str) -> JobStatus:
    return JobStatus(f"job {handle.job_id} ended as {state}, with no result; its log is {handle.paths.stderr}")
