"""TRADES with the improved Kullback-Leibler divergence (IKL; Cui et al., 2024).

    loss = CE(x) + β CE(p(x̃), detached p(x)) + α/4 Σⱼₖ sⱼ sₖ ((zⱼ − zₖ) − (z̃ⱼ − z̃ₖ))²

z and z̃ are the logits of x and x̃. s is the mean of softmax(z / T) over the previous epoch's images of the same class,
and is uniform at first. The inner search ascends only the second term.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import FrozenNetwork, Objective, Setup
from epsbench.core.settings import NonNegative, Positive
from epsbench_defenses.baselines import MultiStepDefense
from epsbench_defenses.minimax import Regularized, compute_kl_divergence, convert_to_probabilities
from epsbench_defenses.searches import GradientFn


class IklLoss(Regularized):
    class_weights: Tensor
    """Row y is s for the class y."""
    probability_sums: Tensor

    def __init__(self, setup: Setup, settings: "Ikl") -> None:
        super().__init__(setup, settings.search(setup.threat), settings.batchnorm == "train", settings.beta)
        self.settings = settings
        self.register_buffer("class_weights", torch.full((setup.classes, setup.classes), 1 / setup.classes))
        self.register_buffer("probability_sums", torch.zeros(setup.classes, setup.classes))

    def start_epoch(self, epoch: int) -> None:
        image_counts = self.probability_sums.sum(dim=1, keepdim=True)
        self.class_weights.copy_(
            torch.where(image_counts > 0, self.probability_sums / image_counts, self.class_weights)
        )
        self.probability_sums.zero_()

    def ascent(self, model: FrozenNetwork, batch: Batch) -> GradientFn:
        with torch.no_grad():
            clean_logits = model(batch.images)
        return lambda points: model.gradient(points, compute_kl_divergence, clean_logits)[1]

    def compute_logit_losses(self, logits: Tensor, clean_logits: Tensor, labels: Tensor) -> Tensor:
        self._clean_logits = clean_logits.detach()
        weights, change = convert_to_probabilities(labels, logits) @ self.class_weights, logits - clean_logits
        # The sum over pairs of classes is twice the variance of the change under s.
        variance = (weights * (change - (weights * change).sum(dim=1, keepdim=True)).square()).sum(dim=1)
        soft_cross_entropy = F.cross_entropy(logits, self._clean_logits.softmax(dim=1), reduction="none")
        regularizer = self.beta * soft_cross_entropy + self.settings.alpha / 2 * variance
        return self.cross_entropy(clean_logits, labels) + regularizer

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        super().update(batch, inputs, losses)
        probabilities = (self._clean_logits / self.settings.temperature).softmax(dim=1)
        self.probability_sums += convert_to_probabilities(batch.labels, probabilities).T @ probabilities


class Ikl(MultiStepDefense):
    """TRADES with the divergence split into a soft cross-entropy and a class-weighted MSE (Cui et al., 2024)."""

    name = "ikl"

    alpha: NonNegative = 20.0
    """Weight of the mean squared error."""
    beta: NonNegative = 4.0
    """Weight of the soft cross-entropy."""
    temperature: Positive = 4.0
    """T, the temperature of the class weights."""
    awp: NonNegative = 0.005
    """Adversarial weight perturbation, as a fraction of each layer's norm. 0 disables it."""

    def objective(self, setup: Setup) -> Objective:
        return IklLoss(setup, self)

    def passes(self) -> int:
        return self.steps + (5 if self.awp else 3)
