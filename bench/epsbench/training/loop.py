"""The epoch loop, with robust validation, epoch selection and checkpointing."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from epsbench.core.defense import Defense, Setup
from epsbench.core.errors import JobError
from epsbench.core.recipe import Recipe
from epsbench.core.records import Epoch
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.threats import Threat
from epsbench.data.split import Split
from epsbench.runtime.cost import CostMeter
from epsbench.runtime.precision import use_cudnn_benchmark
from epsbench.training.checkpoint import load_checkpoint, save_checkpoint
from epsbench.training.graphed_step import GraphedTrainStep
from epsbench.training.initial_model import build_initial_model, fit_normalization
from epsbench.training.sampling import BatchSampler
from epsbench.training.sharding import get_processes
from epsbench.training.step import TrainStep
from epsbench.training.validation import run_robust_validation, split_validation

VERSION = 1
"""Part of every training's cache key. Increment it when a change to the loop or an architecture changes weights."""


@dataclass(frozen=True)
class TrainingResult:
    """The weights of the selected epoch `kept_epoch`, which counts from 1, and the record of every epoch."""

    model: nn.Module
    history: list[Epoch]
    kept_epoch: int


class Trainer:
    """Trains one model on `data` with `defense` and `recipe`.

    If `recipe.world_size` exceeds 1, each process of torch's default group must make the same calls.
    """

    def __init__(
        self,
        defense: Defense,
        recipe: Recipe,
        data: Split,
        class_count: int,
        threat: Threat,
        seed: int,
        device: torch.device,
    ) -> None:
        self.defense, self.recipe, self.threat, self.seed, self.device = defense, recipe, threat, seed, device
        self.train_data, self.validation_data = split_validation(data, recipe)
        self.processes = get_processes(recipe.world_size)
        images = data.images
        setup = Setup(
            threat=threat,
            examples=len(self.train_data),
            shape=images.shape,
            classes=class_count,
            batch_size=recipe.batch_size,
            epochs=recipe.epochs,
            label_smoothing=defense.label_smoothing,
        )
        with fork_seeded_rng("initialise", seed):
            model = build_initial_model(recipe, images.shape, class_count)
            if recipe.standardize and not recipe.mean:
                fit_normalization(model, self.train_data)
            self.train_step = TrainStep(model, defense, recipe, setup, device, self.processes)
        uses_graph = device.type == "cuda" and self.train_step.objective.graph_safe and recipe.world_size == 1
        self._run_step: Callable[..., None] = GraphedTrainStep(self.train_step) if uses_graph else self.train_step
        self._sampler = BatchSampler(self.train_data, recipe, device, self.processes)
        self.history: list[Epoch] = []
        self._best_weights: dict[str, Tensor] = {}

    def fit(
        self,
        checkpoint_path: Path | None = None,
        on_progress: Callable[[float], None] = lambda epoch_count: None,
        after_epoch: Callable[[list[Epoch]], None] = lambda history: None,
        before_save: Callable[[], None] = lambda: None,
    ) -> TrainingResult:
        """Train for `recipe.epochs` epochs, resuming from `checkpoint_path` if that file exists.

        `on_progress` receives the number of epochs, usually a fraction, completed since its previous call. Each epoch
        ends with `before_save`, the checkpoint (which the last epoch skips) and `after_epoch`, in that order. Only the
        primary process validates and saves, so only its result is complete.
        """
        if checkpoint_path:
            self._resume_from_checkpoint(checkpoint_path, on_progress)
        while len(self.history) < self.recipe.epochs:
            epoch = self.train_epoch(len(self.history), on_progress)
            self.history.append(self.processes.run_on_primary(partial(self._add_validation_accuracy, epoch)))
            if self._select_epoch() == len(self.history):
                self._best_weights = copy.deepcopy(self.train_step.output_model.state_dict())
            before_save()
            if checkpoint_path and len(self.history) < self.recipe.epochs and self.processes.is_primary:
                save_checkpoint(
                    checkpoint_path,
                    learner=self.train_step.state_dict(),
                    history=[epoch.model_dump() for epoch in self.history],
                    best=self._best_weights,
                )
            after_epoch(self.history)
        model = self.train_step.output_model
        model.load_state_dict(self._best_weights)
        return TrainingResult(model.cpu().eval(), self.history, self._select_epoch())

    def train_epoch(self, epoch_index: int, on_progress: Callable[[float], None] = lambda epoch_count: None) -> Epoch:
        """Run the epoch `epoch_index`, which counts from 0, and return its record without validation accuracy.

        The generators are seeded from `epoch_index`, so resumed and uninterrupted runs make the same random draws.
        """
        train_step, objective = self.train_step, self.train_step.objective
        batch_count = len(self._sampler.batch_sizes)
        meter = CostMeter(train_step.network.passes, self.device)
        for total in train_step.metric_totals.values():
            total.zero_()
        with fork_seeded_rng("epoch", self.seed, epoch_index), torch.enable_grad(), use_cudnn_benchmark():
            train_step.set_progress(epoch_index)
            objective.start_epoch(epoch_index)
            for batch_index, batch_tensors in enumerate(self._sampler.iterate_batches()):
                train_step.set_progress(epoch_index + batch_index / batch_count)
                self._run_step(*batch_tensors)
                on_progress(1 / batch_count)
        cost = meter.get_cost()
        means = {
            name: total.item() / batch_count / objective.repeats for name, total in train_step.metric_totals.items()
        }
        has_finite_weights = all(tensor.isfinite().all() for tensor in train_step.model.state_dict().values())
        if not (has_finite_weights and all(map(math.isfinite, means.values()))):
            raise JobError(f"training diverged in epoch {epoch_index + 1}; try a recipe.lr below {self.recipe.lr:g}")
        self.processes.check_agreement(means["loss"], f"the loss of epoch {epoch_index + 1}")
        return Epoch(cost=cost, loss=means.pop("loss"), metrics=means, snapshot=objective.snapshot())

    def _resume_from_checkpoint(self, path: Path, on_progress: Callable[[float], None]) -> None:
        if state := load_checkpoint(path):
            self.train_step.load_state_dict(state["learner"])
            self.history, self._best_weights = [Epoch(**epoch) for epoch in state["history"]], state["best"]
            on_progress(len(self.history))

    def _add_validation_accuracy(self, epoch: Epoch) -> Epoch:
        if not len(self.validation_data):
            return epoch
        threat = self.threat if self.defense.uses_threat else None
        clean, robust = run_robust_validation(self.train_step.output_model, self.validation_data, threat, self.device)
        return epoch.model_copy(update={"clean": clean, "robust": robust})

    def _select_epoch(self) -> int:
        """Return the epoch, counting from 1, that `recipe.select` picks so far. Ties go to the later epoch."""
        if self.recipe.select == "last":
            return len(self.history)
        accuracies = [epoch.robust or 0 for epoch in self.history]
        return len(accuracies) - accuracies[::-1].index(max(accuracies))
