"""FGSM with prior-guided initialization (FGSM-PGI, in its momentum form MEP; Jia et al., 2022).

Each training image has a perturbation u and a momentum m. With g the loss's gradient at x + u,

    x̃ = Π(x + u + ε × direction(g))
    m ← g / ‖g‖₁ + μ m,    u ← Π(u + ε × direction(m))
    loss = CE(x̃) + λ × mean((z(x̃) − z(x + u))²)

where z are the logits. u and m are stored in unaugmented coordinates, so they follow each epoch's crop and flip.
"""

import torch
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import Classifier, Defense, Network, Objective, Setup
from epsbench.core.settings import Count, NonNegative, UnitInterval
from epsbench_attacks.iterative import take_ascent_step
from epsbench_defenses.ssds import PersistentPerturbation

_RESET_CHUNK_SIZE = 512


class FgsmPgiObjective(PersistentPerturbation):
    momentum: Tensor

    def __init__(self, setup: Setup, settings: "FgsmPgi") -> None:
        super().__init__(setup)
        self.settings = settings
        self.register_buffer("momentum", torch.zeros_like(self.u))

    def start_epoch(self, epoch: int) -> None:
        super().start_epoch(epoch)
        if epoch % self.settings.reset_every == 0:
            self.momentum.zero_()
            for chunk in self.u.split(_RESET_CHUNK_SIZE):
                chunk.copy_(self.threat.direction(torch.randn_like(chunk)) * self.threat.radius)

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        self._start = self.threat.project(batch.augment(self.u[batch.indices]) + batch.images, batch.images)
        _, self._gradient = net.frozen().gradient(self._start, self.cross_entropy, batch.labels)
        return self.threat.project(take_ascent_step(self.threat, self._start, self._gradient, 1), batch.images)

    def losses(self, net: Classifier, batch: Batch, inputs: Tensor) -> Tensor:
        # A wrapper that replaces the search, as ARMOR's transport does, never calls `perturb`.
        start_logits = net(getattr(self, "_start", batch.images))
        logits = net(inputs)
        return self.cross_entropy(logits, batch.labels) + self.settings.beta * (logits - start_logits).square().mean(1)

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        gradient = batch.restore(self._gradient / self._gradient.abs().sum().clamp_min(1e-30))
        momentum = gradient.add_(self.momentum[batch.indices], alpha=self.settings.momentum)
        self.momentum[batch.indices] = momentum
        self.u[batch.indices] = self.threat.clip(take_ascent_step(self.threat, self.u[batch.indices], momentum, 1))


class FgsmPgi(Defense):
    """FGSM from each image's stored perturbation, with a penalty on the logits' change (Jia et al., 2022)."""

    name = "fgsm-pgi"

    beta: NonNegative = 10.0
    """λ, the weight of the penalty."""
    momentum: UnitInterval = 0.3
    """μ, the decay of each image's gradient momentum."""
    reset_every: Count = 40
    """Number of epochs between resets of all perturbations to random values."""

    def objective(self, setup: Setup) -> Objective:
        return FgsmPgiObjective(setup, self)

    def passes(self) -> int:
        return 3
