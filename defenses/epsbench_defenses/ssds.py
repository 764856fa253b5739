"""Stochastic saddle-point dynamics (SSDS): Algorithm 1 of Esfandiari et al., arXiv:1910.08623.

Each training image has a perturbation u and a budget multiplier v. w are the weights, t is the epigraph variable, λ its
multiplier, and α the step size. One backward pass on the loss L gives both gradients, ∂w and ∂u.

    w ← w − lr λ ∂w
    u, v as in the SSDS attack
    t ← t + α (λ − 1)
    λ ← [λ + C₂ α (mean(L − v (‖u‖ − ε)) − t)]₊

The paper updates t and λ once an epoch, on the summed loss. That drives λ to 0, which stops all learning,
so here they are updated on every batch, with the mean loss, and the update of λ uses the new t.
"""

import math

import torch
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import Defense, Network, Objective, Setup
from epsbench.core.settings import NonNegative, Number
from epsbench_attacks.ssds import SsdsSettings
from epsbench_defenses.manifest import (
    FIRST_CHANGE_KEY,
    FIRST_MULTIPLIER_KEY,
    FIRST_NORM_KEY,
    FIRST_PERTURBATION,
    NORM_HISTOGRAM,
)

_HISTOGRAM_BIN_COUNT = 40
_MAX_THUMBNAIL_SIZE = 32


class PersistentPerturbation(Objective):
    """The base class of objectives that store a perturbation `u` per training image, in unaugmented coordinates."""

    graph_safe = True
    u: Tensor
    previous_first_u: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("u", torch.zeros(setup.examples, *setup.shape))
        self.register_buffer("previous_first_u", torch.zeros(setup.shape), persistent=False)

    def start_epoch(self, epoch: int) -> None:
        self.epoch_number = epoch + 1
        self.previous_first_u.copy_(self.u[0])

    def snapshot(self) -> dict[str, list[float]]:
        """Return a histogram of all perturbation norms, and the first perturbation's norm and change in this epoch.

        Epochs 1, 2, 4, 8, … and the last epoch add a thumbnail of that perturbation, quantized to integers in [−9, 9].
        """
        norms = torch.cat([self.threat.size(chunk) for chunk in self.u.split(512)]).cpu()
        upper_bound = max(norms.max().item(), self.threat.radius) * 1.0001 or 1.0
        snapshot = {
            NORM_HISTOGRAM.counts_key: norms.histc(_HISTOGRAM_BIN_COUNT, 0, upper_bound).tolist(),
            NORM_HISTOGRAM.upper_bound_key: [upper_bound],
            FIRST_NORM_KEY: [norms[0].item()],
            FIRST_CHANGE_KEY: [(self.u[0] - self.previous_first_u).norm().item()],
        }
        if self.epoch_number.bit_count() == 1 or self.epoch_number == self.setup.epochs:
            stride = math.ceil(max(self.setup.shape[1:]) / _MAX_THUMBNAIL_SIZE)
            thumbnail = self.u[0, 0, ::stride, ::stride]
            quantized = (9 * thumbnail / thumbnail.abs().max().clamp_min(1e-12)).round()
            snapshot |= {
                FIRST_PERTURBATION.values_key: quantized.flatten().tolist(),
                FIRST_PERTURBATION.width_key: [thumbnail.shape[1]],
            }
        return snapshot


class SsdsObjective(PersistentPerturbation):
    """Algorithm 1. The buffers have the names of the paper's symbols, and `multiplier` is λ."""

    v: Tensor
    t: Tensor
    multiplier: Tensor
    alpha: Tensor

    def __init__(self, setup: Setup, settings: "SsdsP") -> None:
        super().__init__(setup)
        self.settings = settings
        self.register_buffer("v", torch.full((setup.examples,), settings.v0))
        self.register_buffer("t", torch.tensor(settings.t0))
        self.register_buffer("multiplier", torch.tensor(settings.lambda0))
        self.register_buffer("alpha", torch.tensor(settings.alpha0))

    def start_epoch(self, epoch: int) -> None:
        super().start_epoch(epoch)
        self.alpha.fill_(self.settings.get_step_size(epoch))

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        self._batch_u = self.u.index_select(0, batch.indices)
        return (batch.augment(self._batch_u) + batch.images).clamp_(0, 1).requires_grad_()

    def step_scale(self) -> Tensor:
        return self.multiplier

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        assert inputs.grad is not None
        # The backward pass differentiated the batch's mean loss, but u needs the gradient of each example's loss.
        gradient = batch.restore(inputs.grad.mul_(len(batch)))
        v = self.v[batch.indices]
        u, self.v[batch.indices], excess = self.settings.take_step(self.threat, self._batch_u, v, gradient, self.alpha)
        self.u.index_copy_(0, batch.indices, self.threat.clip(u) if self.settings.stays_in_ball else u)
        self.t += self.alpha * (self.multiplier - 1)
        epigraph_violation = (losses - v * excess).mean() - self.t
        self.multiplier.add_(self.settings.c2 * self.alpha * epigraph_violation).clamp_min_(0)

    def metrics(self) -> dict[str, Tensor]:
        return {"λ": self.multiplier, "t": self.t}

    def snapshot(self) -> dict[str, list[float]]:
        return super().snapshot() | {FIRST_MULTIPLIER_KEY: [self.v[0].item()]}


class SsdsP(SsdsSettings, Defense):
    """SSDS with each perturbation projected onto the ball, in the paper's update order (arXiv:1910.08623)."""

    name = "ssds-p"

    c2: NonNegative = 0.01
    """C₂, the scale factor of the step size for λ."""
    lambda0: NonNegative = 4.0
    """Initial λ, which multiplies the learning rate."""
    t0: Number = 0.0
    """Initial value of the epigraph variable t."""

    def objective(self, setup: Setup) -> Objective:
        return SsdsObjective(setup, self)


class Ssds(SsdsP):
    """Saddle-point training in which only the multipliers enforce the budget (arXiv:1910.08623)."""

    name = "ssds"
    stays_in_ball = False
    # On 8×8 images the paper's step size moves u far outside the ball before v grows enough to constrain it.
    presets = {"digits": {"alpha0": 0.5, "c1": 0.2}}
