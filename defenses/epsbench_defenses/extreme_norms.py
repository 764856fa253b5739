"""Extreme-norms adversarial training (E-AT; Croce and Hein, 2022), for the union of L∞, L2 and L1.

Each batch is attacked in L∞ or in L1, with a probability proportional to that norm's running training error. The convex
hull of the two balls contains an L2 ball, so L2 needs no attack of its own.
"""

import torch
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import Classifier, Network, Objective, Setup
from epsbench.core.settings import Positive
from epsbench.core.threats import Threat
from epsbench_defenses.baselines import MultiStepDefense
from epsbench_defenses.minimax import Minimax, convert_to_probabilities
from epsbench_defenses.searches import HardBall


class EitherBall(HardBall):
    """Takes the step of the L1 ball while `uses_l1` is set. It selects on the device, so that it can be captured."""

    uses_l1: Tensor

    def __init__(self, threat: Threat, steps: int, step_size: float, l1_ratio: float) -> None:
        super().__init__(threat, steps, step_size)
        self.l1_ratio = l1_ratio
        self.register_buffer("uses_l1", torch.tensor(False), persistent=False)

    def get_l1_threat(self) -> Threat:
        """Return the L1 threat, whose radius follows any warm-up of the L∞ radius."""
        return self.threat.model_copy(update={"norm": "l1", "eps": self.threat.radius * self.l1_ratio})

    def step(self, points: Tensor, gradient: Tensor, images: Tensor) -> Tensor:
        l1_points = self.get_l1_threat().take_step(points, gradient, images, self.step_size)
        return l1_points.where(self.uses_l1, super().step(points, gradient, images))


class ExtremeNormsObjective(Minimax):
    search: EitherBall
    counts: Tensor
    """The misclassified and the attacked images of this epoch (rows), under L∞ and under L1 (columns)."""

    def __init__(self, setup: Setup, search: EitherBall, batch_statistics: bool) -> None:
        super().__init__(setup, search, batch_statistics)
        self.register_buffer("counts", torch.ones(2, 2))

    def start_epoch(self, epoch: int) -> None:
        self.counts.fill_(1)

    def start(self, images: Tensor) -> Tensor:
        return images.where(self.search.uses_l1, super().start(images))

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        error_rates = self.counts[0] / self.counts[1]
        self.search.uses_l1.copy_(torch.rand_like(error_rates[0]) * error_rates.sum() < error_rates[1])
        return super().perturb(net, batch)

    def losses(self, net: Classifier, batch: Batch, inputs: Tensor) -> Tensor:
        logits = net(inputs)
        self._logits = logits.detach()
        return self.cross_entropy(logits, batch.labels)

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        label_weights = convert_to_probabilities(batch.labels, self._logits)
        is_selected = torch.stack([~self.search.uses_l1, self.search.uses_l1])
        self.counts[0] += is_selected * (1 - label_weights.gather(1, self._logits.argmax(dim=1, keepdim=True))).sum()
        self.counts[1] += is_selected * len(batch)

    def metrics(self) -> dict[str, Tensor]:
        return {"share of L1 batches": self.search.uses_l1.float()}


class ExtremeNorms(MultiStepDefense):
    """PGD training in the L∞ ball of the threat or in an L1 ball, for their union (Croce and Hein, 2022)."""

    name = "e-at"
    norms = ("linf",)
    stays_in_ball = False
    presets = {"digits": {"l1_eps": 1.5}, "mnist": {"l1_eps": 10}, "fashion-mnist": {"l1_eps": 10}}

    l1_eps: Positive = 12.0
    """Radius of the L1 ball."""

    def objective(self, setup: Setup) -> Objective:
        l1_ratio = self.l1_eps / setup.threat.radius if setup.threat.radius else 0
        search = EitherBall(setup.threat, self.steps, self.resolved_step_size, l1_ratio)
        return ExtremeNormsObjective(setup, search, self.batchnorm == "train")
