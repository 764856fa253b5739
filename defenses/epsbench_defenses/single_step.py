"""Defenses that compute at most one input gradient for each training input."""

from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import Defense, Network, Objective, Setup
from epsbench.core.settings import Count, NonNegative, Positive
from epsbench.core.threats import DENSE_NORMS
from epsbench_attacks.iterative import take_ascent_step
from epsbench_defenses.minimax import Minimax
from epsbench_defenses.searches import HardBall, check_step_size


class UnprojectedPgd(HardBall):
    """Steepest ascent that clips to [0, 1] but does not project onto the ball."""

    def step(self, points: Tensor, gradient: Tensor, images: Tensor) -> Tensor:
        return take_ascent_step(self.threat, points, gradient, self.step_size).clamp_(0, 1)


class SingleStepObjective(Minimax):
    """CE(x̃), with a search that starts from uniform noise of radius `noise_scale` × eps."""

    def __init__(self, setup: Setup, search: HardBall, noise_scale: float, uses_batch_statistics: bool) -> None:
        super().__init__(setup, search, uses_batch_statistics)
        self.noise_scale = noise_scale

    def start(self, images: Tensor) -> Tensor:
        if not self.noise_scale:
            return images
        points = self.threat.noise(images).mul_(self.noise_scale).add_(images).clamp_(0, 1)
        # A step in a sparse ball needs a feasible start.
        return self.threat.project(points, images) if self.threat.is_sparse and self.noise_scale > 1 else points


class Fgsm(Defense):
    """Cross-entropy on FGSM examples (Goodfellow, Shlens and Szegedy, 2015)."""

    name = "fgsm"
    norms: ClassVar[tuple[str, ...]] = (*DENSE_NORMS, "l1")

    noise: NonNegative = 0.0
    """Radius of the uniformly random start, as a multiple of eps."""
    step_size: Positive = 1.0
    """Step size as a fraction of eps."""
    batchnorm: Literal["eval", "train"] = "eval"
    """BatchNorm mode of the attack's gradient. Neither mode updates the running statistics."""

    @model_validator(mode="after")
    def _check_step_size(self) -> Self:
        check_step_size(1, self.step_size)
        return self

    def objective(self, setup: Setup) -> Objective:
        search_class = HardBall if self.stays_in_ball else UnprojectedPgd
        search = search_class(setup.threat, 1, self.step_size)
        return SingleStepObjective(setup, search, self.noise, self.batchnorm == "train")

    def passes(self) -> int:
        return 2


class Fast(Fgsm):
    """FGSM from a random start (Wong, Rice and Kolter, 2020)."""

    name = "fast"

    noise: NonNegative = 1.0
    """Radius of the uniformly random start, as a multiple of eps."""
    step_size: Positive = 1.25
    """Step size as a fraction of eps."""


class NFgsm(Fgsm):
    """FGSM from strong noise, with no projection onto the ball (de Jorge et al., 2022)."""

    name = "n-fgsm"
    norms = DENSE_NORMS
    stays_in_ball = False

    noise: NonNegative = 2.0
    """Radius of the uniformly random start, as a multiple of eps."""


class FreeObjective(Objective):
    """Reuses each training backward pass for an ascent step on the perturbation, which persists across batches."""

    graph_safe = True
    delta: Tensor

    def __init__(self, setup: Setup, repeats: int) -> None:
        super().__init__(setup)
        self.repeats = repeats
        self.register_buffer("delta", torch.zeros(min(setup.batch_size, setup.examples), *setup.shape))

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        return (batch.images + self.delta[: len(batch)]).clamp_(0, 1).requires_grad_()

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        assert inputs.grad is not None
        delta = self.delta[: len(batch)]
        delta.copy_(self.threat.clip(take_ascent_step(self.threat, delta, inputs.grad, 1)))


class Free(Defense):
    """Free adversarial training (Shafahi et al., 2019). An epoch replays each batch, so it costs `replays` epochs."""

    name = "free"

    replays: Count = 4
    """Number of optimizer steps on each batch."""

    def objective(self, setup: Setup) -> Objective:
        return FreeObjective(setup, self.replays)

    def passes(self) -> int:
        return self.replays
