"""An example file for `--plugin`: a defense, its ARMOR variant and an attack."""

from torch import Tensor

from epsbench import Attack, Batch, Defense, Network, Objective, Setup, Target, Threat
from epsbench.core.attack import margin_loss
from epsbench_defenses.armor import Armor


class NoiseObjective(Objective):
    def __init__(self, setup: Setup, scale: float) -> None:
        super().__init__(setup)
        self.scale = scale

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        return self.threat.project(batch.images + self.scale * self.threat.noise(batch.images), batch.images)


class Noise(Defense):
    """Train on random points of the ball."""

    name = "noise"

    scale: float = 2.0
    """Noise radius as a multiple of eps. Above 1, more points are projected onto the ball's boundary."""

    def objective(self, setup: Setup) -> Objective:
        return NoiseObjective(setup, self.scale)


class ArmorNoise(Armor, Noise):
    name = "armor-noise"


class MarginStep(Attack):
    """One ascent step of size eps on the margin loss."""

    name = "margin-step"

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        _, gradient = model.gradient(batch.images, margin_loss, batch.labels)
        return threat.project(batch.images + threat.radius * threat.direction(gradient), batch.images)
