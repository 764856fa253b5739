"""Executes a run: plans it, trains, attacks, and stores the records."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import torch

from epsbench.config.external_models import ExternalModel
from epsbench.config.plugin_digests import ignore_state_changes
from epsbench.config.run_config import RunConfig
from epsbench.core.errors import InputError, JobError
from epsbench.core.files import write_text
from epsbench.core.records import Record
from epsbench.core.user_code.locations import is_built_in
from epsbench.execution import cpu_budget
from epsbench.execution.assembly import assemble_examples, assemble_record, find_available_models
from epsbench.execution.environment import JobEnvironment
from epsbench.execution.executors import Executor, HybridExecutor, InlineExecutor, ProcessExecutor
from epsbench.execution.group_executor import GroupExecutor
from epsbench.execution.progress import ProgressReporter
from epsbench.execution.slurm import SubmititExecutor
from epsbench.execution.worker import JobStatus, WorkerConfig
from epsbench.execution.workspace import Workspace
from epsbench.planning.jobs import Job
from epsbench.planning.planner import Plan, build_attack_jobs, build_plan
from epsbench.reporting.results import Results
from epsbench.runtime.devices import use_device

log = logging.getLogger(__name__)


@dataclass
class _PhaseListener:
    """Shows the events of one phase's jobs on `progress`, and collects their statuses and failure messages by key."""

    progress: ProgressReporter
    workspace: Workspace
    finished: dict[str, tuple[JobStatus, str | None]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def on_start(self, job: Job) -> None:
        with self._lock:
            self.progress.on_start(job)

    def on_progress(self, job: Job, fraction: float) -> None:
        with self._lock:
            self.progress.on_progress(job, fraction)

    def on_finish(self, job: Job, status: JobStatus) -> None:
        with self._lock:
            failure = _log_failure(job, status, self.workspace)
            self.finished[job.key] = status, failure
            self.progress.on_finish(job, failure, status.has_timed_out)


def execute_run(
    config: RunConfig, *, is_quiet: bool = False, inlines_tracebacks: bool = False, manages_cores: bool = False
) -> Results:
    """Run the jobs of `config` that its workspace lacks, and return all of its results.

    A failed job's traceback is written to the workspace. With `inlines_tracebacks`, which suits a temporary workspace,
    `Results.failures` holds the traceback in place of its path. With `manages_cores`, tiny models run on one thread and
    may be spread over processes, which needs a `__main__` guard: see `cpu_budget`.
    """
    workspace = Workspace(config.execution.out)
    plan = build_plan(config, workspace.list_training_keys())
    environment = JobEnvironment(
        config.data,
        config.plugins,
        workspace,
        config.devices[0],
        config.deadline,
        config.execution.backend,
        config.execution.tensorboard,
        config.on_epoch,
    )
    if config.execution.backend != "auto" and config.execution.executor == "local":
        _check_forced_backend(plan, environment)
    workspace.create_directories()
    failures: dict[str, str] = {}

    def run_phase(phase: str, jobs: Sequence[Job]) -> bool:
        """Run `jobs`, and return whether the time limit stopped any of them."""
        with ProgressReporter(phase, jobs, is_quiet) as progress:
            listener = _PhaseListener(progress, workspace)
            executor.run(jobs, listener)
        for job in jobs:
            status, failure = listener.finished[job.key]
            if failure:
                is_inlined = inlines_tracebacks and status.traceback
                failures[job.title] = f"{status.error}\n{status.traceback}" if is_inlined else failure
        return any(status.has_timed_out for status, _ in listener.finished.values())

    user_classes = [cls for cls in config.plugin_classes.values() if not is_built_in(cls)]
    with _open_executor(config, environment, manages_cores) as executor, ignore_state_changes(user_classes):
        training_jobs = [job for job in plan.training_jobs if not workspace.load_training(job.key)]
        has_timed_out = run_phase("Training", training_jobs)
        models, training_records = find_available_models(plan, workspace)
        has_timed_out |= run_phase("Attacking", build_attack_jobs(plan, models, workspace.has_shard))

    records: list[Record] = [*training_records]
    missing_titles, example_paths = [], []
    for evaluation in plan.evaluations:
        record = assemble_record(evaluation, models, config, workspace)
        if record is None:
            missing_titles.append(evaluation.title)
            continue
        records.append(record)
        if evaluation.saves_examples:
            example_paths.append(assemble_examples(evaluation, record, models, config, workspace))
    for each in records:
        workspace.save_record(each)
    return Results(records, failures, missing_titles, has_timed_out, example_paths)


def _check_forced_backend(plan: Plan, environment: JobEnvironment) -> None:
    """Raise InputError if the backend of `environment` does not apply to an external model that has jobs left."""
    models = {model: model.origin for model in plan.models if isinstance(model.origin, ExternalModel)}
    jobs = build_attack_jobs(plan, models, environment.workspace.has_shard)
    for model in {job.source.info.fingerprint: job.source for job in jobs}.values():
        try:
            with use_device(environment.device), environment.use_model_scope(model):
                environment.get_optimized_model(model)
        except InputError as error:
            raise InputError(f"{model.info.name}: {error}") from error


@contextmanager
def _open_executor(config: RunConfig, environment: JobEnvironment, manages_cores: bool) -> Iterator[Executor]:
    with ExitStack() as stack:
        core_count, worker_count = torch.get_num_threads(), config.execution.workers or len(config.devices)
        uses_one_thread = manages_cores and cpu_budget.prefers_one_thread(config)
        if uses_one_thread:
            stack.enter_context(cpu_budget.use_thread_count(1))
        executor: Executor
        if config.execution.executor != "local":
            world_sizes = {training.recipe.world_size for training in config.trainings}
            executor = SubmititExecutor(WorkerConfig.from_run_config(config), config.execution, world_sizes)
        elif worker_count > 1:
            environment.unload_models()
            executor = ProcessExecutor(WorkerConfig.from_run_config(config), config.devices, worker_count)
        elif uses_one_thread and cpu_budget.can_add_workers(config):
            executor = HybridExecutor(environment, WorkerConfig.from_run_config(config), core_count)
        else:
            executor = InlineExecutor(environment)
        if config.rank_devices:
            executor = GroupExecutor(executor, WorkerConfig.from_run_config(config), config.rank_devices)
        yield stack.enter_context(closing(executor))


def _log_failure(job: Job, status: JobStatus, workspace: Workspace) -> str | None:
    """Write any traceback of `job` to the workspace, and return its failure message, or None if it did not fail."""
    if status.traceback is None:
        return status.error
    path = workspace.get_log_path(job.key)
    try:
        write_text(path, status.traceback)
    except JobError as error:
        log.warning("%s\n%s", error, status.traceback)
        return status.error
    return f"{status.error} (traceback in {path.relative_to(workspace.directory)})"
