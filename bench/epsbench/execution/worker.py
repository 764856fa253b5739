"""Runs one job in any process, and reports its failure as a status so that the other jobs continue."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from epsbench.config.inputs import DataSpec, RunData
from epsbench.config.plugin_digests import compute_plugin_source_digest
from epsbench.config.run_config import RunConfig
from epsbench.core.errors import InputError, JobError, TimeLimitReached, format_exception
from epsbench.core.files import compute_digest
from epsbench.core.plugin import Plugin
from epsbench.core.registry import Plugins
from epsbench.core.user_code.locations import is_built_in
from epsbench.execution.attack_job import run_attack_job
from epsbench.execution.environment import JobEnvironment, PassCounts
from epsbench.execution.process_group import GroupMember
from epsbench.execution.training_job import run_training_job
from epsbench.execution.workspace import Workspace
from epsbench.planning.jobs import AttackJob, Job, TrainingJob
from epsbench.runtime.backends.base import BackendOption
from epsbench.runtime.devices import use_device


@dataclass(frozen=True)
class JobStatus:
    error: str | None = None
    traceback: str | None = None
    """Set for an exception that is neither an InputError nor a JobError."""
    has_timed_out: bool = False


@dataclass(frozen=True)
class WorkerConfig:
    """All that another process needs to build a run's `JobEnvironment`."""

    data_spec: DataSpec
    plugin_files: tuple[Path, ...]
    defense_names: tuple[str, ...]
    attack_names: tuple[str, ...]
    workspace_directory: Path
    deadline: float | None
    backend: BackendOption
    writes_tensorboard: bool
    input_digest: str
    """The digest of the plugins' source files and the test images when the run was planned."""

    @classmethod
    def from_run_config(cls, config: RunConfig) -> Self:
        """Raise InputError if `config` has inputs that another process cannot load."""
        if config.has_in_memory_inputs:
            raise InputError("in-memory modules, tensors and functions cannot be sent to other processes; pass files")
        defense_names = tuple({each.spec.name for each in config.trainings})
        attack_names = tuple({each.spec.name for each in config.attacks if each.code_digest})
        digest = _compute_input_digest(config.plugins, defense_names, attack_names, config.data)
        directory, backend = config.execution.out, config.execution.backend
        return cls(
            config.data.spec,
            config.plugin_files,
            defense_names,
            attack_names,
            directory,
            config.deadline,
            backend,
            config.execution.tensorboard,
            digest,
        )

    def build_environment(self, device: torch.device) -> JobEnvironment:
        plugins, data = Plugins(self.plugin_files), self.data_spec.open_data()
        if _compute_input_digest(plugins, self.defense_names, self.attack_names, data) != self.input_digest:
            raise JobError("a plugin or the data changed after this run began; run the command again")
        workspace = Workspace(self.workspace_directory)
        return JobEnvironment(data, plugins, workspace, device, self.deadline, self.backend, self.writes_tensorboard)


def estimate_pass_counts(jobs: Sequence[Job], process_count: int = 1) -> PassCounts:
    """Return each process's share of the attack passes in `jobs`, which must repay the set-up of a model's backend."""
    totals, largest_counts = Counter[str](), Counter[str]()
    for job in jobs:
        if isinstance(job, AttackJob):
            fingerprint = job.source.info.fingerprint
            totals[fingerprint] += job.pass_count
            largest_counts[fingerprint] = max(largest_counts[fingerprint], job.pass_count)
    return {key: max(total // process_count, largest_counts[key]) for key, total in totals.items()}


def run_job(
    job: Job,
    get_environment: Callable[[], JobEnvironment],
    pass_counts: PassCounts,
    on_progress: Callable[[float], None] = lambda _: None,
    member: GroupMember | None = None,
) -> JobStatus:
    """Run `job`, as `member` of its process group if it has one. An error in `get_environment` also fails it."""
    try:
        # Standard output is reserved for the results, whatever a plugin or a model prints.
        with redirect_stdout(sys.stderr):
            environment = get_environment()
            with use_device(environment.device), member.join_group() if member else nullcontext():
                if isinstance(job, TrainingJob):
                    run_training_job(job, environment, on_progress)
                else:
                    run_attack_job(job, environment, pass_counts)
    except TimeLimitReached:
        return JobStatus(has_timed_out=True)
    except (InputError, JobError) as error:
        return JobStatus(format_exception(error))
    except Exception as error:
        return JobStatus(format_exception(error), traceback.format_exc())
    return JobStatus()


def _compute_input_digest(
    plugins: Plugins, defense_names: tuple[str, ...], attack_names: tuple[str, ...], data: RunData
) -> str:
    classes: list[type[Plugin]] = [plugins.defenses[name] for name in defense_names]
    classes += [plugins.attacks[name] for name in attack_names]
    source_digests = [compute_plugin_source_digest(cls) for cls in classes if not is_built_in(cls)]
    return compute_digest(source_digests, data.test.digest)
