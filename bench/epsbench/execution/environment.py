"""The per-process state that jobs run against: data, plugins, workspace, device and loaded models."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache

import safetensors.torch
import torch
from torch import nn

from epsbench.config.external_models import ExternalModel
from epsbench.config.inputs import RunData
from epsbench.core.epoch_report import EpochReport
from epsbench.core.errors import JobError, TimeLimitReached
from epsbench.core.plugin import Plugin
from epsbench.core.registry import Plugins
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.user_code.file_reads import FileReads
from epsbench.core.user_code.imports import get_import_directory, use_import_scope
from epsbench.core.user_code.locations import get_package, is_built_in
from epsbench.execution.workspace import Workspace
from epsbench.models.architectures import build_model
from epsbench.models.loading import construction
from epsbench.models.loading.stored_architecture import read_stored_architecture
from epsbench.models.loading.trainable import is_custom_architecture, use_architecture_scope
from epsbench.models.loading.trained import restore_custom_model
from epsbench.models.loading.weights import compute_weights_digest
from epsbench.planning.jobs import AvailableModel, TrainedModel
from epsbench.runtime.backends.base import BackendOption
from epsbench.runtime.optimized import OptimizedModel, optimize_model
from epsbench.runtime.straight_through import WithSurrogate

type PassCounts = Mapping[str, int]
"""The estimated forward passes that one process runs on each attacked model, by the model's fingerprint."""

_LOADED_MODEL_COUNT = 2
"""Consecutive jobs mostly share their source and target, so this many recently used models stay loaded."""


class CorruptWeightsError(JobError):
    """The stored weights of the training `training_key` do not match the digest in its record."""

    def __init__(self, message: str, training_key: str) -> None:
        super().__init__(message)
        self.training_key = training_key


@dataclass(frozen=True)
class JobEnvironment:
    data: RunData
    plugins: Plugins
    workspace: Workspace
    device: torch.device
    deadline: float | None
    backend: BackendOption
    writes_tensorboard: bool = False
    on_epoch: Callable[[EpochReport], object] | None = None
    _loaded_models: dict[str, OptimizedModel] = field(default_factory=dict, init=False)

    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    def check_deadline(self) -> None:
        if self.is_past_deadline():
            raise TimeLimitReached

    def unload_models(self) -> None:
        self._loaded_models.clear()

    def get_optimized_model(self, model: AvailableModel, pass_counts: PassCounts | None = None) -> OptimizedModel:
        """Return `model` on this environment's device, and load it unless it was used recently."""
        loaded, fingerprint = self._loaded_models, model.info.fingerprint
        optimized = loaded.pop(fingerprint, None)
        if optimized is None:
            module = self._load_external(model) if isinstance(model, ExternalModel) else self._load_trained(model)
            probe = self.data.load_probe().to(self.device)
            optimized = optimize_model(
                module,
                probe,
                class_count=self.data.dataset.class_count,
                backend=self.backend,
                pass_count=None if pass_counts is None else pass_counts.get(fingerprint, 0),
            )
        loaded[fingerprint] = optimized
        if len(loaded) > _LOADED_MODEL_COUNT:
            del loaded[next(iter(loaded))]
        return optimized

    @contextmanager
    def use_model_scope(self, model: AvailableModel) -> Iterator[FileReads]:
        """Enter the import scope of `model`. A trained model runs its defense's `wrap`, which may read files."""
        if isinstance(model, ExternalModel):
            with use_import_scope(construction.get_import_directory(model.source.spec)):
                yield FileReads()
        else:
            defense = self.plugins.defenses.get_instance(model.job.defense)
            with use_architecture_scope(model.job.recipe.arch), use_plugin_scope(defense) as reads:
                yield reads

    def _load_external(self, model: ExternalModel) -> nn.Module:
        loaded = model.source.make_loader(self.data).load(model.inspection.variant)
        if model.source.module is None and not model.inspection.matches_model(loaded):
            raise JobError(f"{model.info.name} changed after this run began; run the command again")
        return loaded.reference.model

    def _load_trained(self, model: TrainedModel) -> nn.Module:
        job, path = model.job, self.workspace.get_weights_path(model.job.key)
        weights = safetensors.torch.load_file(path)
        if compute_weights_digest(weights) != model.info.weights_sha256:
            raise CorruptWeightsError(f"{path} is corrupt; run the command again to retrain it", job.key)
        defense, shape = self.plugins.defenses.get_instance(job.defense), self.data.test.images.shape
        with fork_seeded_rng("load"):
            if is_custom_architecture(job.recipe.arch) and (stored := read_stored_architecture(path)):
                module = restore_custom_model(job.recipe.arch, stored, weights, path)
            else:
                module = build_model(job.recipe.arch, shape, self.data.dataset.class_count, job.recipe.image_size)
                module.load_state_dict(weights)
            deployed, surrogate = defense.wrap(module), defense.surrogate(module)
        return deployed if surrogate is None else WithSurrogate(deployed, surrogate)


@contextmanager
def use_plugin_scope(plugin: Plugin) -> Iterator[FileReads]:
    """Enter the import scope of a user's `plugin`, and record the files that it reads."""
    cls = type(plugin)
    reads = _get_file_reads(cls)
    with use_import_scope(get_import_directory(cls)), nullcontext() if is_built_in(cls) else reads.track_files():
        yield reads


@cache
def _get_file_reads(cls: type[Plugin]) -> FileReads:
    """Reads accumulate over a process's jobs, since a plugin may read a file once and keep its contents."""
    return FileReads(get_package(cls.__module__))
