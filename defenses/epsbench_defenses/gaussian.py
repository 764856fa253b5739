"""Training on Gaussian noise, which prepares a model for randomized smoothing (Cohen et al., 2019)."""

import torch
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import Defense, Network, Objective, Setup
from epsbench.core.settings import Positive
from epsbench.core.threats import ALL_NORMS


class GaussianObjective(Objective):
    graph_safe = True

    def __init__(self, setup: Setup, sigma: float) -> None:
        super().__init__(setup)
        self.sigma = sigma

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        return torch.randn_like(batch.images).mul_(self.sigma).add_(batch.images)


class Gaussian(Defense):
    """Cross-entropy on images with unclipped Gaussian noise, for `--attack certify` (Cohen et al., 2019)."""

    name = "gaussian"
    norms = ALL_NORMS
    uses_threat = False
    stays_in_ball = False

    sigma: Positive = 0.25
    """Standard deviation of the noise. Certify with the same."""

    def objective(self, setup: Setup) -> Objective:
        return GaussianObjective(setup, self.sigma)
