"""The immutable, validated description of a run. Planning needs nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from epsbench.config.external_models import ExternalModel
from epsbench.config.inputs import RunData
from epsbench.config.options import ExecutionOptions
from epsbench.config.plugin_resolution import ResolvedAttack, ResolvedDefense
from epsbench.config.training_inputs import RecipeInputs
from epsbench.core.epoch_report import EpochReport
from epsbench.core.plugin import Plugin
from epsbench.core.records import DataInfo
from epsbench.core.registry import Plugins
from epsbench.core.threats import Threat
from epsbench.runtime.backends.base import BackendOption


@dataclass(frozen=True)
class ImageRange:
    """The rows of an attack's test images that one shard covers."""

    start: int
    stop: int
    digest: str

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(ResolvedDefense):
    code_digest: str
    """The digest of a user's plugin, or "" for a built-in one."""
    data: DataInfo
    """The whole training set."""
    inputs: RecipeInputs
    threats: tuple[Threat, ...]
    """The threats under which the model is evaluated."""


@dataclass(frozen=True, kw_only=True)
class AttackConfig(ResolvedAttack):
    code_digest: str
    """The digest of a user's plugin, or "" for a built-in one."""
    input_digest: str
    """The result of `Attack.get_input_digest`."""
    image_ranges: tuple[ImageRange, ...]
    threats: tuple[Threat, ...]
    """The run's threats under which the attack runs."""
    backend: BackendOption = "auto"


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    title: str
    command: str
    """The command that reproduces the run, or "" if there is none."""
    threats: tuple[Threat, ...]
    train_threat: Threat | None
    """The threat of every training, or None if each is trained under the threat that it is evaluated under."""
    seeds: tuple[int, ...]
    trainings: tuple[TrainingConfig, ...]
    transfer_source: TrainingConfig | None
    """A natural training that is added only to generate transfer examples."""
    external_models: Mapping[Threat, tuple[ExternalModel, ...]]
    """A RobustBench name can select another checkpoint for each threat."""
    attacks: tuple[AttackConfig, ...]
    test_data: DataInfo

    execution: ExecutionOptions
    devices: tuple[torch.device, ...]
    rank_devices: tuple[torch.device, ...]
    """The device of each rank of the largest process group on this machine, or () if no training needs one."""
    on_epoch: Callable[[EpochReport], object] | None
    deadline: float | None
    """The `time.time()` at which `execution.time_limit` expires."""
    data: RunData
    plugins: Plugins
    plugin_files: tuple[Path, ...]
    has_in_memory_inputs: bool

    @property
    def plugin_classes(self) -> dict[tuple[str, str], type[Plugin]]:
        """The class of each plugin in the run, by its kind ("attack" or "defense") and its name."""
        trainings = filter(None, [*self.trainings, self.transfer_source])
        classes: dict[tuple[str, str], type[Plugin]] = {
            ("defense", training.plugin.name): type(training.plugin) for training in trainings
        }
        return classes | {("attack", attack.plugin.name): type(attack.plugin) for attack in self.attacks}
