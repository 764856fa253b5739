"""ARMOR_D (Birrell and Ebrahimi, arXiv:2309.03791) as a wrapper around any per-example loss L.

    loss = t × mean CE(x) + (1 − t) × Σ wᵢ Lᵢ(x̃ᵢ)

The adversary chooses the weights w and the perturbed images x̃ so that the divergence D(w) from uniform weights and the
transport cost Σ wᵢ c(x̃ᵢ − xᵢ) sum to at most the radius r. λ is the multiplier of that constraint, and ρ that of
Σ wᵢ = 1.
"""

from functools import cache
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import Classifier, Defense, Network, Objective, Setup
from epsbench.core.errors import InputError
from epsbench.core.records import PluginInfo
from epsbench.core.settings import Count, NonNegative, Number, Positive, UnitInterval
from epsbench.core.threats import Threat
from epsbench_attacks.iterative import get_default_step_size
from epsbench_defenses.armor.divergences import KL, Alpha, Divergence, Renyi
from epsbench_defenses.armor.weightings import ExactWeighting, LearnedWeighting, Weighting
from epsbench_defenses.baselines import MultiStepDefense
from epsbench_defenses.minimax import Minimax
from epsbench_defenses.searches import NormPower, SoftBall, Transport, check_step_size

_DEFAULT_TRANSPORT_STEP_COUNT = 10


class _CachedClassifier:
    """Runs `net` once on each tensor, which hashes by identity, so the clean images need only one forward pass."""

    def __init__(self, net: Classifier) -> None:
        self._net, self._compute_logits = net, cache(net)

    def __call__(self, images: Tensor) -> Tensor:
        return self._compute_logits(images)

    def run_with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self._net.run_with_features(images)


class ArmorObjective(Objective):
    """Reweights the losses of the objective `base`. A soft or power transport cost also replaces its inner search."""

    def __init__(self, base: Objective, settings: "Armor") -> None:
        super().__init__(base.setup)
        self.base, self.settings, self.weighting = base, settings, settings.make_weighting()
        self.transport = settings.make_transport(self.threat)
        self.repeats, self.graph_safe = base.repeats, base.graph_safe

    def start_epoch(self, epoch: int) -> None:
        self.base.start_epoch(epoch)

    def transform_batch(self, batch: Batch) -> Batch:
        return self.base.transform_batch(batch)

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        if self.transport is None:
            return self.base.perturb(net, batch)
        # The search and the loss use the same multiplier μ. The soft ball takes sign steps, in which `cost_scale`
        # represents the gradient's magnitude, so it does not scale the multiplier there.
        uses_power_cost = isinstance(self.transport, NormPower)
        cost_scale = self.settings.cost_scale if uses_power_cost else 1
        self.transport.price.copy_(self.weighting.mu * cost_scale)
        if isinstance(self.base, Minimax):
            start = self.base.start(batch.images)
            make_gradient_fn = self.base.make_search_loss_gradient if uses_power_cost else self.base.ascent
            compute_gradient = make_gradient_fn(net.frozen(self.base.uses_batch_statistics), batch)
        else:
            start = self.threat.random_start(batch.images)
            compute_gradient = self.base.ascent(net.frozen(False), batch)
        return self.transport(compute_gradient, start, batch.images)

    def losses(self, net: Classifier, batch: Batch, inputs: Tensor) -> Tensor:
        cached_net = _CachedClassifier(net)
        losses = self.base.losses(cached_net, batch, inputs)
        self._base_losses, costs = losses.detach(), None
        if self.transport is not None:
            delta = inputs.detach() - batch.images
            costs = self.settings.cost_scale * self.transport.compute_cost(delta)
            if isinstance(self.weighting, ExactWeighting):
                # The dual can be unbounded unless each example also has a zero-cost candidate.
                zero_cost_inputs = batch.images + self.transport.project_to_zero_cost(delta)
                losses = torch.stack([losses, self.base.losses(cached_net, batch, zero_cost_inputs)], dim=1)
                costs = torch.stack([costs, torch.zeros_like(costs)], dim=1)
        # The training step averages over the batch, so the weights are n·w.
        weights = len(batch) * self.weighting(losses, costs).reshape(len(batch), -1)
        self._example_weights = weights.sum(dim=1)
        robust_losses = (weights * losses.reshape(len(batch), -1)).sum(dim=1)
        if not self.settings.clean_share:
            return robust_losses
        return robust_losses.lerp(self.cross_entropy(cached_net(batch.images), batch.labels), self.settings.clean_share)

    def step_scale(self) -> Tensor | float:
        return self.base.step_scale()

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        self.weighting.step()
        if self.transport is None:
            self.base.update(batch, inputs, self._base_losses)

    def metrics(self) -> dict[str, Tensor]:
        weights = self._example_weights
        return {f"{name} of the base": value for name, value in self.base.metrics().items()} | {
            "λ": self.weighting.duals[0],
            "ρ": self.weighting.duals[1],
            "spread of n·w": weights.std(correction=0),
            "effective sample share": weights.mean().square() / weights.square().mean().clamp_min(1e-30),
        }

    def snapshot(self) -> dict[str, list[float]]:
        return self.base.snapshot()


class Armor(Defense):
    """A mixin that reweights a defense's examples, and optionally transports them. List it first in the bases:

    class ArmorMine(Armor, Mine): name = "armor-mine"
    """

    divergence: Literal["alpha", "kl", "renyi"] = "alpha"
    """Divergence D(w) of the example weights from uniform weights."""
    order: Annotated[Number, Field(gt=1)] = 6.0
    """α, the order of the alpha and Rényi divergences."""
    radius: Positive = 0.5
    """r, the joint budget of reweighting and transport."""
    kappa: NonNegative = 0.0
    """κ, the lower bound of the multiplier μ = λ + κ."""
    clean_share: UnitInterval = 0.0
    """t, the weight of the cross-entropy on clean images."""
    duals: Literal["learned", "exact"] = "learned"
    """Learn λ and ρ by gradient steps, as the authors' runs do, or solve for them on every batch."""
    dual_rate: NonNegative = 4e-6
    """Learning rate of λ and ρ, if duals=learned."""
    rho0: Number = -0.35
    """Initial ρ, if duals=learned."""
    cost: Literal["hard", "soft", "power"] = "hard"
    """Transport cost: none within the base defense's own search, UDR's soft ball, or a power of ‖δ‖."""
    cost_scale: Positive = 0.1
    """Scale factor of the soft or power cost."""
    cost_norm: Literal["l2", "linf"] = "l2"
    """Norm of the power cost."""
    cost_power: Annotated[Number, Field(ge=1)] = 1.5
    """Exponent of the power cost."""
    lagged: bool = False
    """Penalize the previous iterate's excess, as the released code does. At μ = 1 this trains at 1.25 eps."""
    transport_steps: Count | None = None
    """Search steps under the soft or power cost. The default is the base defense's steps, or else 10."""

    @model_validator(mode="after")
    def _check_transport_step_size(self) -> Self:
        if self.cost != "hard" and self.transport_steps and isinstance(self, MultiStepDefense):
            check_step_size(self.transport_steps, self.step_size)
        return self

    def check_threat(self, threat: Threat) -> None:
        super().check_threat(threat)
        if self.cost != "hard" and threat.is_sparse:
            raise InputError(f"{self.name} supports norm={threat.norm} only with cost=hard, not cost={self.cost}")

    def get_info(self) -> PluginInfo:
        """Report `version` + 1 for the power cost only, so that baselines with other costs stay valid."""
        info = super().get_info()
        return info.model_copy(update={"version": info.version + 1}) if self.cost == "power" else info

    def make_divergence(self) -> Divergence:
        if self.divergence == "kl":
            return KL()
        return Alpha(self.order) if self.divergence == "alpha" else Renyi(self.order)

    def make_weighting(self) -> Weighting:
        if self.duals == "exact":
            return ExactWeighting(self.make_divergence(), self.radius, self.kappa)
        return LearnedWeighting(self.make_divergence(), self.radius, self.kappa, self.rho0, self.dual_rate)

    def make_transport(self, threat: Threat) -> Transport | None:
        """Return the inner search for `cost`, or None for the hard cost, which keeps the base defense's search."""
        if self.cost == "hard":
            return None
        base_step_count, base_step_size = _DEFAULT_TRANSPORT_STEP_COUNT, None
        if isinstance(self, MultiStepDefense):
            base_step_count, base_step_size = self.steps, self.step_size
        step_count = self.transport_steps or base_step_count
        step_size = base_step_size or get_default_step_size(step_count)
        if self.cost == "soft":
            return SoftBall(threat, step_count, step_size, lagged=self.lagged)
        return NormPower(threat, step_count, step_size, 2 if self.cost_norm == "l2" else torch.inf, self.cost_power)

    def passes(self) -> int:
        if self.cost != "hard" and self.transport_steps and isinstance(self, MultiStepDefense):
            return super().passes() - self.steps + self.transport_steps
        return super().passes()

    def objective(self, setup: Setup) -> Objective:
        return ArmorObjective(super().objective(setup), self)  # type: ignore[safe-super]
