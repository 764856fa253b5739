"""The training step on one batch, and all the state that it changes. It causes no host synchronization."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from epsbench.core.batch import Batch
from epsbench.core.defense import Defense, Setup
from epsbench.core.errors import JobError
from epsbench.core.recipe import Recipe
from epsbench.models.loading.trainable import is_custom_architecture
from epsbench.runtime.devices import prefers_bfloat16
from epsbench.training.augmentation import Augmenter
from epsbench.training.awp import apply_awp
from epsbench.training.ema import update_ema
from epsbench.training.network import TrainingModel, choose_memory_format
from epsbench.training.optimizers import build_optimizers
from epsbench.training.phases import get_phase
from epsbench.training.sampling import list_batch_sizes
from epsbench.training.sharding import SingleProcess


class TrainStep:
    """Each call augments a batch and takes `objective.repeats` optimizer steps on it.

    `metric_totals` sums the loss and the objective's metrics over those steps, until the caller zeroes it.
    """

    def __init__(
        self,
        model: nn.Module,
        defense: Defense,
        recipe: Recipe,
        setup: Setup,
        device: torch.device,
        processes: SingleProcess | None = None,
    ) -> None:
        self.defense, self.recipe, self.processes = defense, recipe, processes or SingleProcess()
        is_custom = is_custom_architecture(recipe.arch)
        memory_format = choose_memory_format(model, setup.shape) if is_custom else torch.channels_last
        self.model = model.to(device, memory_format=memory_format).train()  # type: ignore[call-overload]
        self.network = TrainingModel(self.model, prefers_bfloat16(device, setup.shape), memory_format, self.processes)
        self._eps, self._threat = setup.threat.eps, setup.threat.model_copy()
        self._gce_exponent = torch.full((), defense.gce, device=device) if defense.gce else None
        self.objective = defense.objective(replace(setup, threat=self._threat, gce_exponent=self._gce_exponent)).to(
            device
        )
        self.set_progress(0)
        self.ema_model = copy.deepcopy(self.model).requires_grad_(False) if defense.weight_averaging else None
        self.augmenter = Augmenter(recipe, setup.shape, setup.classes, device)
        self._call_loss = self.processes.wrap_loss(self.model, may_skip_parameters=is_custom)
        # The schedule, the step index and the learning rate are device tensors, so that a CUDA graph can update them.
        steps_per_epoch = len(list_batch_sizes(setup.examples, recipe.batch_size))
        step_count = setup.epochs * steps_per_epoch
        self._ema_start_index = round(defense.weight_averaging_start * steps_per_epoch)
        self.learning_rate_schedule = torch.tensor(
            [recipe.get_learning_rate(step_index, step_count) for step_index in range(step_count)], device=device
        )
        self.step_index = torch.zeros(1, dtype=torch.long, device=device)
        self.learning_rate = torch.zeros((), device=device)
        self.optimizers = build_optimizers(self.model, self.objective, recipe, self.network.dtype)
        self.metric_totals: dict[str, Tensor] = {}

    @property
    def output_model(self) -> nn.Module:
        """The model that is validated and saved: the EMA model if there is one, and otherwise `model`."""
        return self.model if self.ema_model is None else self.ema_model

    def set_progress(self, completed_epochs: float) -> None:
        """Enter the phase of the step that follows `completed_epochs`."""
        self.phase = get_phase(self.defense, self.recipe, completed_epochs)
        # An objective and its searches keep references to this private copy of the threat, so it changes in place.
        vars(self._threat)["eps"] = self._eps * self.phase.radius_scale

    def __call__(self, images: Tensor, labels: Tensor, indices: Tensor) -> None:
        if self._gce_exponent is not None:
            self._gce_exponent.copy_(self.defense.gce * (self.step_index[0] + 1) / len(self.learning_rate_schedule))
        batch = self.objective.transform_batch(self.augmenter(images, labels, indices))
        for _ in range(self.objective.repeats):
            self._train_on_batch(batch)
        self.step_index += 1

    def _train_on_batch(self, batch: Batch) -> None:
        inputs = self.objective.perturb(self.network, batch)
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()

        def compute_losses() -> Tensor:
            losses = self.objective.losses(self.network, batch, inputs)
            if losses.shape != (len(batch),):
                raise JobError(
                    f"{self.defense.name}: losses() must return one loss per example, "
                    f"with shape {(len(batch),)}, not {tuple(losses.shape)}"
                )
            return losses

        awp = apply_awp(self.model, lambda: compute_losses().mean(), self.defense.awp, self.processes)
        with awp if self.phase.uses_awp else nullcontext():
            losses = self._call_loss(compute_losses)
            loss = losses.mean()
            loss.backward()
        with torch.no_grad():
            self._update_parameters()
            self.objective.update(batch, inputs, losses.detach())
            if self.ema_model is not None:
                ema_step_index = self.step_index[0] - self._ema_start_index
                update_ema(self.ema_model, self.model, self.defense.weight_averaging, ema_step_index)
            for name, value in {**self.objective.metrics(), "loss": loss}.items():
                if name not in self.metric_totals:
                    self.metric_totals[name] = self.learning_rate.new_zeros(())
                self.metric_totals[name] += value

    def _update_parameters(self) -> None:
        if self.recipe.clip_grad:
            nn.utils.clip_grad_norm_([*self.model.parameters(), *self.objective.parameters()], self.recipe.clip_grad)
        self.learning_rate.copy_(self.learning_rate_schedule[self.step_index][0] * self.objective.step_scale())
        # Tests run the step on the meta device to detect host synchronization. Fused kernels do not support it.
        if self.learning_rate.is_meta:
            return
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate
            optimizer.step()

    def _get_stateful_components(self) -> dict[str, Any]:
        # Checkpoints store these keys.
        return {
            "model": self.model,
            "product": self.output_model,
            "objective": self.objective,
            **self.optimizers,
        }

    def state_dict(self) -> dict[str, Any]:
        state = {key: component.state_dict() for key, component in self._get_stateful_components().items()}
        return state | {"step": self.step_index}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, component in self._get_stateful_components().items():
            component.load_state_dict(state[key])
        self.step_index.copy_(state["step"])
